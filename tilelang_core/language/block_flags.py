"""Gives a flag that one `T.Parallel` loop gathers, and a later one tests, the value that a serial loop would leave.

Each thread's own flag would speak for whichever iterations it happened to run, and then steer others.

    parallel(i):                            fill(fine_partial, 1)
        fine = fine and x[i] > 0     ->     parallel(i): accumulate(fine_partial[0], x[i] > 0, 'bitand')
    parallel(i):                            finalize(fine_partial, 'bitand')
        if not fine: y[i] = ...             fine = fine and fine_partial[0] != 0
"""

from __future__ import annotations

from tilelang_core import ir

_COMBINERS: dict[str, tuple[ir.Combiner, ir.Expr]] = {"and": ("bitand", ir.ONE), "or": ("bitor", ir.ZERO)}


def for_whole_block(body: ir.Block, threads: int) -> ir.Block:
    loops = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Parallel) and not stmt.thread_map]
    changed: dict[tuple[ir.Var, ...], ir.Block] = {}
    for position, loop in enumerate(loops):
        for store in (stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Store) and _gathers(loop, stmt)):
            if any(_tests(later, store.buffer, threads) for later in loops[position + 1 :]):
                changed[loop.vars] = _reduced(loop, store)
    if not changed:
        return body
    return ir.rewrite(body, stmt=lambda stmt: changed.get(stmt.vars) if isinstance(stmt, ir.Parallel) else None)


def _gathers(loop: ir.Parallel, store: ir.Store) -> bool:
    """Whether it is `flag = flag and x`, or the same with `or`, and the loop has no other use of the flag."""
    flag, value = store.buffer, store.value
    if flag.memory != ir.LOCAL or flag.dtype != ir.BOOL or not ir.is_constant(store.indices):
        return False
    if not isinstance(value, ir.Op) or value.op not in _COMBINERS or value.args[0] is not flag[store.indices]:
        return False
    rest = ir.replace_statements(loop.body, {store: ()})
    return flag not in ir.touches(rest) and all(load.buffer is not flag for load in ir.loads_in(value.args[1]))


def _tests(loop: ir.Parallel, flag: ir.Buffer, threads: int) -> bool:
    """With up to one iteration for each thread, a loop collects the threads' own flags."""
    branches = (stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.If))
    steered = (each for each in branches if any(load.buffer is flag for load in ir.loads_in(each.condition)))
    has_effect = any(buffer.memory != ir.LOCAL for buffer in ir.writes(steered))
    return has_effect and (ir.as_int(ir.product(loop.extents)) or 0) > threads


def _reduced(loop: ir.Parallel, store: ir.Store) -> ir.Block:
    assert isinstance(store.value, ir.Op)
    old, term = store.value.args
    op, identity = _COMBINERS[store.value.op]
    partial = ir.Buffer(f"{store.buffer.name}_partial", (ir.ONE,), ir.INT32, ir.FRAGMENT)
    contribution = ir.Accumulate(partial, (ir.ZERO,), ir.cast(term, ir.INT32), op, span=store.span)
    whole = ir.apply(store.value.op, old, ir.negate(ir.equal(partial[0], 0)))
    reducing = ir.replace_statements(loop, {store: contribution})
    steps = ir.Fill(ir.Region.whole(partial), identity), reducing, ir.Finalize(partial, op)
    return ir.located((*steps, ir.Store(store.buffer, store.indices, whole)), store)
