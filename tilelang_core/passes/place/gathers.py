"""Uncovers gathers: loops that fill a shared tile with pieces of a tensor's rows, such as patches or pages.

A gather can later become an asynchronous copy, if it is one store whose indices come straight from memory.
`join_parts` makes one of a loop that copies a tile page by page. `separate_loads` gives each tile a loop of its own,
and `look_through_indices` takes fragments out of the indices:

    parallel(i): page[i] = Table[i]                 parallel(i): page[i] = Table[i]
    parallel(i, j):                         ->      parallel(i, j): k[i, j] = K[Table[i], j]
        k[i, j] = K[page[i], j]                     parallel(i, j): v[i, j] = V[Table[i], j]
        v[i, j] = V[page[i], j]
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import gather_loops
from tilelang_core.passes.context import Context
from tilelang_core.passes.place import narrow_loads

_Definitions = dict[ir.Buffer, ir.Store]
"""For some fragments, the store that gave every element its present value. Its indices are loop variables."""


def join_parts(ctx: Context, body: ir.Block) -> ir.Block:
    """Replaces a serial loop that only fills shared tiles from tensors, some rows at a time, by a gather for each."""
    if ctx.launch.by_hand:
        return body

    def join(loop: ir.Stmt) -> ir.Block | None:
        if not isinstance(loop, ir.For) or not all(isinstance(stmt, ir.Let | ir.Copy) for stmt in loop.body):
            return None
        copies = [stmt for stmt in gather_loops.without_names(loop.body) if isinstance(stmt, ir.Copy)]
        tiles = {copy.dst.buffer.storage for copy in copies}
        if not copies or len(tiles) < len(copies) or tiles & ir.reads([loop]):
            return None
        if ir.vars_in(ir.buffers_in(copies)) & dataflow.bound_in([loop]):
            return None
        joined = [_joined(ctx, loop, copy) for copy in copies]
        return None if None in joined else tuple(filter(None, joined))

    return ir.rewrite(body, stmt=join)


def _joined(ctx: Context, loop: ir.For, part: ir.Copy) -> ir.Parallel | None:
    """One loop for all iterations of a copy, if each fills the next rows of its tile and the last ends it."""
    src, dst = part.src, part.dst
    tile = dst.buffer
    parts = ir.as_int(loop.extent)
    if (src.buffer.memory, tile.memory) != (ir.GLOBAL, ir.SHARED) or ctx.launch.thread in ir.vars_in(part):
        return None
    if not parts or len(tile.shape) < 2 or not ir.is_constant((*tile.shape, *dst.extents)):
        return None
    (rows,) = ir.as_ints(dst.extents[:1])
    has_whole_rows = dst.extents[1:] == tile.shape[1:] and all(start is ir.ZERO for start in dst.origin[1:])
    is_next = ctx.prover.proves(ir.equal(dst.origin[0], loop.var * rows))
    if not (has_whole_rows and is_next and rows * parts == tile.dims[0]):
        return None

    def element(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
        offsets = (at[0] % rows, *at[1:])
        this_part = ir.substitute(src, {loop.var: ir.cast(at[0] // rows, loop.var.dtype)})
        value = src.buffer[this_part.at(offsets[axis] for axis in dst.axes)]
        return [ir.Store(tile, at, ir.cast(value, tile.dtype), span=part.span)]

    return dataclasses.replace(ctx.parallel(tile.shape, element), span=part.span)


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
    """Where a gather takes its rows from a fragment that was read from tensors, it reads those tensors itself."""
    if not any(instruction.vector for instruction in ctx.chip.copy_instructions):
        return body
    return _look_through(ctx, body, ir.writes(body))


def _look_through(ctx: Context, block: ir.Block, written: set[ir.Buffer]) -> ir.Block:
    definitions: _Definitions = {}
    result: list[ir.Stmt] = []
    for stmt in block:
        if not isinstance(stmt, ir.Parallel):
            stmt = ir.map_blocks(stmt, lambda nested: _look_through(ctx, nested, written))
        elif ir.reads([stmt]) & definitions.keys():
            direct = _inline(stmt, definitions)
            if _holds_gather(ctx, direct):
                stmt = direct
        result.append(stmt)

        for buffer in ir.writes([stmt]):
            definitions.pop(buffer, None)
        if isinstance(stmt, ir.Parallel) and (store := _repeatable_definition(ctx, stmt, written)):
            definitions[store.buffer] = store
    return tuple(result)


def _inline(loop: ir.Parallel, definitions: _Definitions) -> ir.Parallel:
    def inline_load(load: ir.Expr) -> ir.Expr | None:
        if not isinstance(load, ir.Load) or load.buffer not in definitions:
            return None
        store = definitions[load.buffer]
        pairs = zip(store.indices, load.indices, strict=True)
        point = {var: ir.cast(index, var.dtype) for var, index in pairs if isinstance(var, ir.Var)}
        return ir.substitute(store.value, point)

    return ir.rewrite(loop, expr=inline_load)


def _repeatable_definition(ctx: Context, loop: ir.Parallel, written: set[ir.Buffer]) -> ir.Store | None:
    """The loop's one store, if it fills a fragment with values that any thread could compute again later."""
    store = gather_loops.only_store(loop.body)
    if store is None or store.buffer.memory != ir.FRAGMENT or store.buffer.base is not None:
        return None
    if not dataflow.overwrites(loop, store.buffer):
        return None
    sources = {load.buffer.storage for load in ir.loads_in(store.value)}
    if any(source.memory != ir.GLOBAL or source in written for source in sources):
        return None
    unknown_later = {ctx.launch.thread, *loop.vars}.difference(store.indices)
    return store if unknown_later.isdisjoint(ir.vars_in(store.value)) else None
