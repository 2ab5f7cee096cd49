"""Starts a short loop's guarded loads together. Behind a branch, each would wait for the one before it to be used.

Needs flat code. The tensors are those that the kernel never writes, so only the time of a load changes:

                                            for i in unrolled(4):
    for i in serial(4):                         if row + i < n: move(&X_batch[i * 8], &X[..], 8)
        if row + i < n:             ->      for i in unrolled(4):
            move(&x[0], &X[..], 8)              if row + i < n:
            use(x)                                  move(&x[0], &X_batch[i * 8], 8)
                                                    use(x)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower.fetches import ahead, fetches_in

BATCH_WORDS = 32
"""The registers that a thread spends on it. At half occupancy, that is more than memory needs to stay busy."""
_MOST_STATEMENTS = 1024
"""Of one batch, once its loops are unrolled."""
_SUMMED = (ir.FLOAT16, ir.BFLOAT16, ir.FLOAT32)


def batch_loads(ctx: Context, body: ir.Block) -> ir.Block:
    # Products need their registers, and hide latency in other ways.
    if dataflow.contains(ctx.written.body, ir.Gemm) or not ctx.options.vectorize:
        return body
    changing = dataflow.may_change(body)

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            batched = _batched(ctx, stmt, changing) if isinstance(stmt, ir.For) else None
            result += (ir.map_blocks(stmt, visit),) if batched is None else ir.located(batched, stmt)
        return tuple(result)

    return visit(ir.rewrite(body, stmt=_without_branch))


def _without_branch(stmt: ir.Stmt) -> ir.Stmt | None:
    """Adding -0 changes no float. A sum that does so need not keep each condition until its load has arrived."""
    match stmt:
        case ir.If(condition, (ir.Store(total, at, ir.Op("add", (old, term))) as store,), ()):
            load = term.args[0] if isinstance(term, ir.Op) and term.op == "cast" else term
            is_sum = total.memory == ir.LOCAL and total.dtype == ir.FLOAT32 and ir.is_constant(at) and old is total[at]
            if is_sum and isinstance(load, ir.Load) and load.buffer.memory == ir.GLOBAL and load.dtype in _SUMMED:
                padded = ir.select(condition, load, ir.Const(-0.0, load.dtype))
                return dataclasses.replace(store, value=old + ir.cast(padded, total.dtype))
    return None


def _batched(ctx: Context, loop: ir.For, changing: set[ir.Buffer]) -> ir.Block | None:
    extent = ir.as_int(loop.extent)
    if not extent or loop.unroll or not all(map(_is_plain, ir.walk(loop.body))):
        return None
    unknown: set[ir.Var | ir.Buffer] = {*ir.writes(loop.body), *(each for each in changing if each.memory != ir.LOCAL)}
    fetches = [fetch for fetch in fetches_in(loop.body, unknown) if not fetch.is_selected]
    if not any(fetch.conditions for fetch in fetches) or (loop.kind == "unrolled" and _only_moves(loop.body)):
        return None
    most = min(BATCH_WORDS // sum(fetch.words for fetch in fetches), _MOST_STATEMENTS // _size(loop.body))
    size = max((each for each in range(1, most + 1) if extent % each == 0), default=0)
    if size * sum(fetch.repeats for fetch in fetches) < 2:
        return None

    batch = ctx.index("batch", extent // size) if size < extent else ir.ZERO
    within = ctx.index(loop.var.name, size)
    loads: list[ir.Stmt] = []
    changes: dict[ir.Stmt, ir.Stmt] = {}
    for fetch in fetches:
        load, held = ahead(ctx, fetch, within, size)
        loads += load
        changes[fetch.stmt] = ir.substitute(changes.get(fetch.stmt, fetch.stmt), {fetch.written: held})
    indexing = {each.var for fetch in fetches for each in fetch.loops}

    def unroll(stmt: ir.Stmt) -> ir.Stmt | None:
        is_indexing = isinstance(stmt, ir.For) and stmt.var in indexing
        return dataclasses.replace(stmt, kind="unrolled") if is_indexing and isinstance(stmt, ir.For) else None

    uses = ir.rewrite(ir.replace_statements(loop.body, changes), stmt=unroll)
    point = {loop.var: ir.cast(batch * size + within, loop.var.dtype)}
    first, second = (
        ir.For(within, ir.as_expr(size), ir.substitute(tuple(each), point), "unrolled") for each in (loads, uses)
    )
    body = (*ir.clone((first,)), second)
    text = f"each thread starts {size * sum(fetch.repeats for fetch in fetches)} of this loop's loads at once"
    ctx.remark("schedule.batched_loads", text, loop.span)
    return (
        (dataclasses.replace(loop, var=batch, extent=ir.as_expr(extent // size), body=body),)
        if isinstance(batch, ir.Var)
        else body
    )


def _is_plain(stmt: ir.Stmt) -> bool:
    is_pure = isinstance(stmt, ir.Call) and (stmt.operation.pure or stmt.operation in ir.operations.HINTS)
    is_counted = isinstance(stmt, ir.For) and ir.as_int(stmt.extent) is not None
    return is_pure or is_counted or isinstance(stmt, ir.Let | ir.Store | ir.Move | ir.If)


def _only_moves(body: ir.Block) -> bool:
    """Whether no branch waits for a load, so that compilers turn them all into predicates."""
    under_branches = ir.walk(stmt for stmt in ir.walk(body) if isinstance(stmt, ir.If))
    values = (stmt.value for stmt in under_branches if isinstance(stmt, ir.Store | ir.Let))
    return not any(ir.loads_in(value) for value in values if isinstance(value, ir.Op) and value.op != "select")


def _size(block: ir.Block) -> int:
    def of(stmt: ir.Stmt) -> int:
        repeats = ir.as_ints([stmt.extent])[0] if isinstance(stmt, ir.For) else 1
        return repeats * sum(map(_size, ir.blocks_of(stmt))) or 1

    return sum(map(of, block))
