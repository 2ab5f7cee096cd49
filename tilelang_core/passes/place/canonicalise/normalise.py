"""Brings the many ways of saying a thing to the one that later passes look for.

Needs only traced IR. Leaves indices written out and no wider than they need be, and no branch that ranges decide.

    row = block * 64
    if block >= 0:                          ->      copy(A[block * 64 :+ 64, 0 :+ 32], a)
        parallel(i, j):
            a[i, j] = A[row + i, j]
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from tilelang_core import ir
from tilelang_core.analysis import dataflow, regions
from tilelang_core.analysis.indices import narrowed
from tilelang_core.ir.ranges import DIVISIONS
from tilelang_core.passes.common import on_chip
from tilelang_core.passes.context import Context

_INLINED_NODES = 40
"""A larger expression keeps its name, or a chain of names could grow without bound."""


def normalise(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand:  # Other launches may yet be cut into other tiles, which their blocks' indices show.
        lone = (block for block, extent in zip(ctx.launch.blocks, ctx.launch.grid, strict=True) if extent is ir.ONE)
        body = ir.substitute(body, {block: ir.Const(0, block.dtype) for block in lone})
    body = _inline_indices(body)
    body = ir.rewrite(body, expr=_as_remainder)
    ctx.prover.learn(body)
    body = ir.rewrite(body, stmt=lambda stmt: _narrow_counter(ctx, stmt))
    body = ir.rewrite(body, expr=lambda value: narrowed(value, ctx.prover.ranges))
    ctx.prover.learn(body)
    body = ir.rewrite(body, stmt=lambda stmt: _simplify(ctx, stmt))
    body = ir.rewrite(body, stmt=lambda stmt: _as_copy(ctx, stmt))
    body = on_chip.guard_gemms(ctx, body)
    return _skip_staging(body, dataflow.use_counts(body))


def _inline_indices(body: ir.Block) -> ir.Block:
    """Puts small index expressions in place of their names, where layouts and the prover can see through them."""
    outermost = set(body)
    values: dict[ir.Var, ir.Expr] = {}
    in_loops, loaded = dataflow.in_parallel_loops(body), set[ir.Var]()
    for stmt in ir.walk(body):
        if not isinstance(stmt, ir.Let) or stmt.var.dtype.is_float:
            continue
        value = ir.substitute(stmt.value, values)
        parts = list(ir.parts(value))
        # Nothing sees through a run-time divisor, and each address would divide again, often in 64 bits.
        if stmt in outermost and any(map(_divides_at_run_time, parts)):
            continue
        # Nor through a choice between loaded values. The comparisons of a sort would double in size at each stage.
        if stmt in in_loops and (isinstance(value, ir.Load) or _chooses_among(value, loaded)):
            loaded.add(stmt.var)
        elif len(parts) <= _INLINED_NODES and not any(isinstance(part, ir.Load) for part in parts):
            values[stmt.var] = value

    # Substitution does not reach the shapes and addresses of buffers, so the names in those stay.
    in_buffers = ir.vars_in(ir.buffers_in(body))
    inlined = {var: value for var, value in values.items() if var not in in_buffers}
    body = ir.rewrite(body, stmt=lambda stmt: () if isinstance(stmt, ir.Let) and stmt.var in inlined else None)
    return ir.substitute(body, inlined)


def _chooses_among(value: ir.Expr, names: set[ir.Var]) -> bool:
    return isinstance(value, ir.Op) and value.op == "select" and names.issuperset(value.args[1:])


def _divides_at_run_time(part: object) -> bool:
    return isinstance(part, ir.Op) and part.op in DIVISIONS and not isinstance(part.args[1], ir.Const)


def _as_remainder(value: ir.Expr) -> ir.Expr | None:
    """`a - a // n * n` is `a % n`, whose range is plain."""
    match value:
        case ir.Op("sub", (whole, ir.Op("mul", factors))) if value.dtype.is_integer:
            for quotient, divisor in (factors, factors[::-1]):
                if (ir.as_int(divisor) or 0) > 0 and quotient is whole // divisor:
                    return whole % divisor
    return None


def _narrow_counter(ctx: Context, loop: ir.Stmt) -> ir.Stmt | None:
    """Tracing counts in 64 bits where it cannot tell that 32 will do."""
    if not isinstance(loop, ir.For) or loop.var.dtype != ir.INT64 or loop.var in ir.vars_in(ir.buffers_in(loop.body)):
        return None
    low, high, _ = ctx.prover.ranges.of(loop.extent)
    if high > ir.INT32.largest:
        return None
    extent = ir.cast(loop.extent if low >= ir.INT32.lowest else ir.binary("max", loop.extent, 0), ir.INT32)
    var = ctx.index(loop.var.name, extent)
    body = ir.substitute(loop.body, {loop.var: ir.cast(var, ir.INT64)})
    return dataclasses.replace(loop, var=var, extent=extent, body=body)


def _simplify(ctx: Context, stmt: ir.Stmt) -> ir.Block | None:
    """Drops what does nothing, and settles the conditions that ranges alone decide."""
    if _is_empty(ctx, stmt):
        return ()
    if isinstance(stmt, ir.While):
        return _test_in_body(stmt)
    if isinstance(stmt, ir.If):
        if ctx.prover.proves(stmt.condition):
            return stmt.then
        if ctx.prover.proves(ir.negate(stmt.condition)):
            return stmt.otherwise
    if isinstance(stmt, ir.Store | ir.Let):
        stmt = ir.rewrite(stmt, expr=lambda value: _settle_select(ctx, value))
        stores_old_value = isinstance(stmt, ir.Store) and stmt.value is stmt.buffer[stmt.indices]
        return () if stores_old_value else (stmt,)
    return None


def _is_empty(ctx: Context, stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.For):
        return ctx.prover.bounds(stmt.extent)[1] <= 0
    if isinstance(stmt, ir.Parallel):
        return not stmt.body or any(ctx.prover.bounds(extent)[1] <= 0 for extent in stmt.extents)
    if isinstance(stmt, ir.TileOp):
        return any(ir.ZERO in region.extents for region, writes in stmt.operands() if writes)
    return False


def _test_in_body(loop: ir.While) -> ir.Block | None:
    """What orders the condition's loads goes at the end of the body, which a `continue` would skip."""
    reads_memory = any(load.buffer.memory != ir.LOCAL for load in ir.loads_in(loop.condition))
    continues = any(isinstance(stmt, ir.Jump) and stmt.kind == "continue" for stmt in ir.walk(loop.body))
    if not (reads_memory and continues):
        return None
    test = ir.If(ir.negate(loop.condition), (ir.Jump("break"),))
    return (ir.While(ir.TRUE, (test, *loop.body)),)


def _settle_select(ctx: Context, value: ir.Expr) -> ir.Expr | None:
    match value:
        case ir.Op("select", (condition, then, _)) if ctx.prover.proves(condition):
            return then
    return None


def _as_copy(ctx: Context, loop: ir.Stmt) -> ir.Stmt | None:
    """A loop that only copies a tile from global to shared memory is a `Copy`, and can be asynchronous."""
    match loop:
        case ir.Parallel(body=(ir.Store(tile, indices, ir.Load(tensor, at)),), thread_map=None):
            if tensor.memory != ir.GLOBAL or tile.memory != ir.SHARED or ctx.launch.thread in ir.vars_in(at, indices):
                return None
            src = regions.swept_region(ctx, loop, tensor, at)
            dst = regions.swept_region(ctx, loop, tile, indices)
            return ir.Copy(src, dst) if src and dst else None
    return None


def _skip_staging(block: ir.Block, uses: Counter[ir.Buffer]) -> ir.Block:
    """Joins fragment → shared → global into one copy. A later pass stages it again as the chip and its space allow."""
    result: list[ir.Stmt] = []
    for stmt in block:
        previous = result[-1] if result else None
        if isinstance(previous, ir.Copy) and isinstance(stmt, ir.Copy) and _only_stages(previous, stmt, uses):
            result[-1] = dataclasses.replace(stmt, src=previous.src)
        else:
            result.append(ir.map_blocks(stmt, lambda nested: _skip_staging(nested, uses)))
    return tuple(result)


def _only_stages(first: ir.Copy, second: ir.Copy, uses: Counter[ir.Buffer]) -> bool:
    fragment, tile, tensor = first.src.buffer, first.dst.buffer, second.dst.buffer
    if first.dst != second.src or (fragment.memory, tile.memory, tensor.memory) != (ir.FRAGMENT, ir.SHARED, ir.GLOBAL):
        return False
    # A tile of a third type would round on the way.
    return uses[tile.storage] == 2 and tile.dtype in (fragment.dtype, tensor.dtype)
