"""Turns serial loops over a tile's rows into work on the whole tile, which is faster, and which cores can share."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.passes.context import Context


def join_rows(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.cores.trusts_author:  # whose flags are for the pipes that would run it as it is written
        return body
    return ir.rewrite(body, stmt=lambda stmt: _joined(ctx, stmt) if isinstance(stmt, ir.For) else None)


def _joined(ctx: Context, loop: ir.For) -> ir.Block | None:
    """Each row must be its own iteration's, so that every statement can be done for all rows before the next."""
    written, inner = ir.writes(loop.body), {var for stmt in ir.walk([loop]) for var in ir.bound_by(stmt)}
    is_plain = all(isinstance(stmt, ir.Let | ir.Parallel) for stmt in loop.body) and ir.is_constant([loop.extent])
    if not is_plain or not written or loop.stages > 1 or any(buffer.memory == ir.LOCAL for buffer in written):
        return None
    shared: dict[ir.Buffer, set[object]] = {}
    for region in (region for region, _ in ir.accesses(loop.body) if region.buffer.storage in written):
        starts = enumerate(ctx.prover.simplify(index - loop.var) for index in region.origin[:-1])
        rows: set[object] = {
            (region.buffer, *start)
            for start in starts
            if inner.isdisjoint(ir.vars_in(start)) and not ir.loads_in(start)
        }
        shared[region.buffer.storage] = shared.get(region.buffer.storage, rows) & rows
    if not all(shared.values()):
        return None
    values: dict[ir.Var, ir.Expr] = {}
    joined: list[ir.Stmt] = []
    for stmt in loop.body:
        stmt = ir.substitute(stmt, values)
        if isinstance(stmt, ir.Let) and written.isdisjoint(ir.reads([stmt])):
            values[stmt.var] = stmt.value
        elif isinstance(stmt, ir.Parallel) and len(stmt.vars) == 1 and ir.is_constant(stmt.extents):
            row = ctx.index(loop.var.name, loop.extent)
            body = ir.substitute(stmt.body, {loop.var: row})
            joined.append(ir.Parallel((row, *stmt.vars), (loop.extent, *stmt.extents), body, span=stmt.span))
        else:
            return None
    return tuple(joined)
