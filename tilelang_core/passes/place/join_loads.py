"""Makes one gather of the loops and branches that fill a shared tile from a tensor, so that it can be loaded ahead.

for p in serial(4):                                 parallel(i, j):
    copy(K[Table[p]], k[p * 16 :+ 16, :])    ->         k[i, j] = K[Table[i // 16], i % 16, j]

if is_whole: copy(K[top, 0], k)                     parallel(i, j):
else: parallel(i, j):                        ->         k[i, j] = select(is_whole, K[top + i, j],
    k[i, j] = select(i < n, K[top + i, j], 0)                            select(i < n, K[top + i, j], 0))
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow, regions
from tilelang_core.passes.common import gather_loops
from tilelang_core.passes.context import Context
from tilelang_core.passes.place import narrow_loads

_MOST_STATEMENTS = 64
"""Each name is written out in all that follows it, which would take long in a long body."""


class _Filling(NamedTuple):
    """Each point `at` of a part of a tile gets `value`."""

    dst: ir.Region
    at: tuple[ir.Var, ...]
    value: ir.Expr
    stmt: ir.Stmt

    def value_at(self, offsets: tuple[ir.Expr, ...]) -> ir.Expr:
        return ir.substitute(self.value, dict(zip(self.at, offsets, strict=True)))


def join_loads(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand:
        return body
    pipelined = set(ir.walk(stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For) and stmt.stages > 1))

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            joined = None
            is_candidate = isinstance(stmt, ir.For) or (isinstance(stmt, ir.If) and stmt in pipelined)
            if is_candidate and only_loads(ctx, body, stmt):
                joined = _rows_joined(ctx, stmt) if isinstance(stmt, ir.For) else _arms_joined(ctx, stmt)
            result += joined or [stmt if isinstance(stmt, ir.Parallel) else ir.map_blocks(stmt, visit)]
        return tuple(result)

    return visit(body)


def only_loads(ctx: Context, body: ir.Block, control: ir.Stmt) -> bool:
    """Whether its statements fill shared tiles from tensors, alike for all threads, and so may come in any order."""
    statements = list(ir.walk([control]))
    if len(statements) > _MOST_STATEMENTS or not dataflow.contains(statements, ir.Copy | ir.Parallel):
        return False
    if any(tile.memory != ir.SHARED for tile in ir.writes([control])):
        return False
    if any(source.memory not in (ir.GLOBAL, ir.LOCAL) for source in ir.reads([control])):
        return False
    if ir.vars_in(ir.buffers_in([control])) & dataflow.bound_in([control]):
        return False
    outside = {part.storage if isinstance(part, ir.Buffer) else part for part in ir.parts(*statements)}
    inside = {*dataflow.bound_in([control]), *ir.writes([control])}
    return (outside - inside).isdisjoint({ctx.launch.thread, *ctx.uniformity(body).varying})


def _fillings(ctx: Context, block: ir.Block) -> dict[ir.Buffer, _Filling] | None:
    """By their tiles, if each statement fills a part of a tile of its own."""
    found: dict[ir.Buffer, _Filling] = {}
    for stmt in gather_loops.without_names(block):
        own = _in_both_arms(ctx, stmt) if isinstance(stmt, ir.If) else _of_statement(ctx, stmt)
        if not own or any(each.dst.buffer.storage in found for each in own):
            return None
        found |= {each.dst.buffer.storage: each for each in own}
    return found


def _of_statement(ctx: Context, stmt: ir.Stmt) -> list[_Filling]:
    if isinstance(stmt, ir.Copy | ir.Fill) and ir.is_constant(stmt.dst.extents):
        if isinstance(stmt, ir.Copy) and stmt.src.buffer.memory != ir.GLOBAL:
            return []
        at = tuple(ctx.index("i", extent) for extent in stmt.dst.shape)
        value = stmt.src.buffer[stmt.src.at(at)] if isinstance(stmt, ir.Copy) else stmt.value
        return [_Filling(stmt.dst, at, ir.cast(value, stmt.dst.buffer.dtype), stmt)]
    if isinstance(stmt, ir.Parallel) and ir.is_constant(stmt.extents) and ir.ONE not in stmt.extents:
        store = gather_loops.only_store(stmt.body)
        dst = store and not stmt.thread_map and regions.swept_region(ctx, stmt, store.buffer, store.indices)
        if store and dst:
            return [_Filling(dst, stmt.vars, store.value, stmt)]
    return []


def _in_both_arms(ctx: Context, branch: ir.If) -> list[_Filling]:
    then, otherwise = (_fillings(ctx, arm) for arm in (branch.then, branch.otherwise))
    if not then or not otherwise or then.keys() != otherwise.keys():
        return []
    if any(one.dst != otherwise[tile].dst for tile, one in then.items()):
        return []
    return [
        one._replace(value=ir.select(branch.condition, one.value, otherwise[tile].value_at(one.at)))
        for tile, one in then.items()
    ]


def _arms_joined(ctx: Context, branch: ir.Stmt) -> list[ir.Stmt] | None:
    fillings = _fillings(ctx, (branch,))
    if ctx.chip.async_copy is None or not fillings or not all(each.dst.is_whole for each in fillings.values()):
        return None
    loops = [_loop(ctx, each, functools.partial(_in_whole_tile, each)) for each in fillings.values()]
    return [*loops] if all(narrow_loads.can_run_ahead(ctx, loop) for loop in loops) else None


def _rows_joined(ctx: Context, loop: ir.For) -> list[ir.Stmt] | None:
    fillings = _fillings(ctx, loop.body)
    if not fillings or not all(_fills_next_rows(ctx, loop, each.dst) for each in fillings.values()):
        return None
    return [_loop(ctx, each, functools.partial(_in_its_iteration, loop, each)) for each in fillings.values()]


def _fills_next_rows(ctx: Context, loop: ir.For, dst: ir.Region) -> bool:
    """Whether each iteration fills the next rows of a tile, and the last ends it."""
    tile = dst.buffer
    parts = ir.as_int(loop.extent)
    if not parts or len(tile.shape) < 2 or not ir.is_constant(tile.shape):
        return False
    (rows,) = ir.as_ints(dst.extents[:1])
    has_whole_rows = dst.extents[1:] == tile.shape[1:] and all(start is ir.ZERO for start in dst.origin[1:])
    return (
        has_whole_rows and rows * parts == tile.dims[0] and ctx.prover.proves(ir.equal(dst.origin[0], loop.var * rows))
    )


def _in_its_iteration(loop: ir.For, filling: _Filling, at: tuple[ir.Var, ...]) -> ir.Expr:
    rows = filling.dst.extents[0]
    offsets = (at[0] % rows, *at[1:])
    value = filling.value_at(tuple(offsets[axis] for axis in filling.dst.axes))
    return ir.substitute(value, {loop.var: ir.cast(at[0] // rows, loop.var.dtype)})


def _in_whole_tile(filling: _Filling, at: tuple[ir.Var, ...]) -> ir.Expr:
    return filling.value_at(tuple(at[axis] for axis in filling.dst.axes))


def _loop(ctx: Context, filling: _Filling, value: Callable[[tuple[ir.Var, ...]], ir.Expr]) -> ir.Parallel:
    tile, span = filling.dst.buffer, filling.stmt.span
    return dataclasses.replace(
        ctx.parallel(tile.shape, lambda at: [ir.Store(tile, at, value(at), span=span)]), span=span
    )
