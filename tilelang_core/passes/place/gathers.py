"""Uncovers gathers: loops that fill a shared tile with pieces of a tensor's rows, such as patches or pages.

A gather can later become an asynchronous copy, if it is one store whose indices come straight from memory.
`separate_loads` gives each tile a loop of its own, and `look_through_indices` takes on-chip tables out of the indices:

    parallel(i): page[i] = Table[i]                 parallel(i): page[i] = Table[i]
    parallel(i, j):                         ->      parallel(i, j): k[i, j] = K[Table[i], j]
        k[i, j] = K[page[i], j]                     parallel(i, j): v[i, j] = V[Table[i], j]
        v[i, j] = V[page[i], j]
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow
from tilelang_core.passes.common import gather_loops, tile_loops
from tilelang_core.passes.context import Context
from tilelang_core.passes.place import narrow_loads

_Stmt = TypeVar("_Stmt", bound=ir.Stmt)
_Definitions = dict[ir.Buffer, ir.Store]
"""For some on-chip tables, the store that gave every element its present value. Its indices are loop variables."""


def separate_loads(ctx: Context, body: ir.Block) -> ir.Block:
    """Splits a loop that fills several tiles from tensors, if one of the parts is then a gather."""

    def split(loop: ir.Stmt) -> ir.Block | None:
        if not isinstance(loop, ir.Parallel):
            return None
        tiles = _independent_tiles(loop)
        if len(tiles) < 2:
            return None
        parts: ir.Block = ()
        for tile in tiles:
            parts += ir.clone((_part_that_fills(loop, tile),))
        ctx.prover.learn(parts)
        has_gather = any(isinstance(part, ir.Parallel) and _holds_gather(ctx, part) for part in parts)
        return parts if has_gather else None

    return ir.rewrite(body, stmt=split)


def _holds_gather(ctx: Context, loop: ir.Parallel) -> bool:
    return bool(gather_loops.as_gather(ctx, loop) or narrow_loads.split(ctx, loop))


def _independent_tiles(loop: ir.Parallel) -> list[ir.Buffer]:
    """The shared tiles that a loop stores to, if it has no other effect and reads none of them."""
    statements = list(ir.walk(loop.body))
    if not all(isinstance(stmt, ir.Let | ir.If | ir.Store) for stmt in statements):
        return []
    tiles = list(dict.fromkeys(stmt.buffer.storage for stmt in statements if isinstance(stmt, ir.Store)))
    is_independent = all(tile.memory == ir.SHARED for tile in tiles) and ir.reads([loop]).isdisjoint(tiles)
    return tiles if is_independent else []


def _part_that_fills(loop: ir.Parallel, tile: ir.Buffer) -> ir.Parallel:
    def drop_others(stmt: ir.Stmt) -> ir.Block | None:
        return () if isinstance(stmt, ir.Store | ir.If) and tile not in ir.writes([stmt]) else None

    return ir.rewrite(loop, stmt=drop_others)


def look_through_indices(ctx: Context, body: ir.Block) -> ir.Block:
    """Where a load is steered by a table that the kernel has read from tensors, it reads those tensors itself."""
    if not any(instruction.vector for instruction in ctx.chip.copy_instructions):
        return body
    direct = _look_through(ctx, body, dataflow.may_change(body), {})
    unread = (ir.reads(body) - ir.reads(direct)) & {each for each in ir.writes(direct) if each.memory == ir.SHARED}

    def drop_unread(stmt: ir.Stmt) -> ir.Block | None:
        store = _repeatable_definition(ctx, stmt, set())
        return () if store and store.buffer in unread else None

    return ir.rewrite(direct, stmt=drop_unread) if unread else direct


def _look_through(
    ctx: Context, block: ir.Block, written: set[ir.Buffer], known: _Definitions, is_pipelined: bool = False
) -> ir.Block:
    definitions = dict(known)
    result: list[ir.Stmt] = []
    for stmt in block:
        changed = ir.writes([stmt])
        lasting = {table: store for table, store in definitions.items() if table not in changed}
        if isinstance(stmt, ir.Parallel):
            usable = {table: store for table, store in definitions.items() if is_pipelined or table.memory != ir.SHARED}
            if ir.reads([stmt]) & usable.keys() and _holds_gather(ctx, direct := _inline(ctx, stmt, usable)):
                stmt = direct
        else:
            if is_pipelined and isinstance(stmt, ir.Let | ir.If | ir.Copy):
                shared = {table: store for table, store in definitions.items() if table.memory == ir.SHARED}
                stmt = _inline(ctx, stmt, shared)
            stmt = _look_into(ctx, stmt, written, lasting, is_pipelined)
        result.append(stmt)

        definitions = lasting
        if store := _repeatable_definition(ctx, stmt, written):
            definitions[store.buffer] = store
    return tuple(result)


def _look_into(
    ctx: Context, stmt: ir.Stmt, written: set[ir.Buffer], known: _Definitions, is_pipelined: bool
) -> ir.Stmt:
    if isinstance(stmt, ir.For) and stmt.stages > 1:
        is_pipelined = not ctx.launch.by_hand
        # Threads are better off with a table that is on the chip by then. Only a producer cannot read it.
        if ctx.chip.producer is None or not dataflow.contains(stmt.body, ir.Gemm):
            known = {table: store for table, store in known.items() if table.memory != ir.SHARED}
    return ir.map_blocks(stmt, lambda nested: _look_through(ctx, nested, written, known, is_pipelined))


def _inline(ctx: Context, stmt: _Stmt, definitions: _Definitions) -> _Stmt:
    """The statement with the tables' values in place of their elements. Only a `Parallel` has its body changed too."""
    holders = list(ir.walk([stmt])) if isinstance(stmt, ir.Parallel) else [stmt]
    values: dict[ir.Expr, ir.Expr] = {}
    for load in ir.loads_in(*holders):
        if load.buffer in definitions:
            store = definitions[load.buffer]
            pairs = zip(store.indices, load.indices, strict=True)
            point = {var: ir.cast(index, var.dtype) for var, index in pairs if isinstance(var, ir.Var)}
            exists = addressing.in_bounds(ctx, load.buffer, load.indices)
            values[load] = ir.select(exists, ir.substitute(store.value, point), ir.Const(0, load.dtype))
    if isinstance(stmt, ir.If):
        return dataclasses.replace(stmt, condition=ir.substitute(stmt.condition, values))
    return ir.substitute(stmt, values) if values else stmt


def _repeatable_definition(ctx: Context, stmt: ir.Stmt, written: set[ir.Buffer]) -> ir.Store | None:
    """The statement as one store, if it fills a table with values that any thread could compute again later."""
    if isinstance(stmt, ir.Copy) and _is_table(stmt.dst.buffer) and stmt.dst.is_whole:
        stmt = tile_loops.copy_loop(ctx, stmt.src, stmt.dst)
    store = gather_loops.only_store(stmt.body) if isinstance(stmt, ir.Parallel) else None
    if not isinstance(stmt, ir.Parallel) or store is None or not _is_table(store.buffer):
        return None
    if not dataflow.overwrites(stmt, store.buffer):
        return None
    sources = {load.buffer.storage for load in ir.loads_in(store.value)}
    if any(source.memory != ir.GLOBAL or source in written for source in sources):
        return None
    unknown_later = {ctx.launch.thread, *stmt.vars}.difference(store.indices)
    return store if unknown_later.isdisjoint(ir.vars_in(store.value)) else None


def _is_table(buffer: ir.Buffer) -> bool:
    holds_indices = buffer.memory == ir.SHARED and len(buffer.shape) == 1 and not buffer.dtype.is_float
    return buffer.base is None and (buffer.memory == ir.FRAGMENT or holds_indices)
