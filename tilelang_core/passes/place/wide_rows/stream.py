"""Goes through a row a part at a time. Each sum, and each store, works out afresh the elements that it needs.

x[j] = X[j]                     for part: x[j] = X[part, j]; accumulate(m, x[j])
accumulate(m, x[j])     ->      finalize(m)
finalize(m)                     for part: x[j] = X[part, j]; x[j] -= m; Y[part, j] = x[j]
x[j] -= m
Y[j] = x[j]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context
from tilelang_core.passes.place.wide_rows.columns import Entangled, Part, Rows


def streamed(ctx: Context, rows: Rows, count: int, part_at: Callable[[ir.Expr], Part], rest: list[Part]) -> ir.Block:
    """The few columns of `rest` stay in registers throughout."""

    def block(statements: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(statements):
            if isinstance(stmt, ir.Finalize) and stmt.buffer in rows.tiles:
                raise Entangled("it also sums down the columns", stmt)
            if not isinstance(stmt, ir.Parallel) or rows.column(stmt) is None:
                result.append(ir.map_blocks(stmt, block))
                continue
            if any(map(rows.is_effect, ir.walk(stmt.body))):
                number = ctx.index("part", count)
                part = part_at(number)
                loops = tuple(map(part.loop, [*_sources(rows, statements[:position], stmt), stmt]))
                result.append(ir.For(number, ir.as_expr(count), loops, span=stmt.span))
            result += (each.loop(stmt) for each in rest)
        return tuple(result)

    return block(rows.body)


def _sources(rows: Rows, earlier: ir.Block, user: ir.Parallel) -> list[ir.Parallel]:
    """The loops that make the tiles that `user` needs, without their other effects."""
    needed = _needed(rows, user)
    changed = dataflow.may_change((user,))
    found: list[ir.Parallel] = []
    for stmt in reversed(earlier):
        changed |= dataflow.may_change((stmt,))
        if needed.isdisjoint(ir.writes([stmt])):
            continue
        if not isinstance(stmt, ir.Parallel):
            raise Entangled("the row is made under a branch or in a loop", stmt)
        loop = dataclasses.replace(stmt, body=ir.rewrite(stmt.body, stmt=lambda s: () if rows.is_effect(s) else None))
        inputs = ir.reads(loop.body) - rows.tiles
        if stale := {each for each in inputs if each in changed or each.pointer is not None}:
            raise Entangled(f"{min(each.name for each in stale)} may change before the row is done with", stmt)
        needed = {tile for tile in needed if not dataflow.overwrites(loop, tile)} | _needed(rows, loop)
        found.append(loop)
    if needed:
        raise Entangled(f"{min(tile.name for tile in needed)} comes from outside the loop or branch", user)
    return found[::-1]


def _needed(rows: Rows, loop: ir.Parallel) -> set[ir.Buffer]:
    return {tile for tile in ir.reads(loop.body) & rows.tiles if _is_read_first(loop, tile)}


def _is_read_first(loop: ir.Parallel, tile: ir.Buffer) -> bool:
    """Whether the loop reads what the tile held before it."""
    first = next(stmt for stmt in loop.body if tile in ir.touches([stmt]))
    return not dataflow.overwrites(dataclasses.replace(loop, body=(first,)), tile)
