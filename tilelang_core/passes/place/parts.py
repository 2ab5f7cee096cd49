"""Finds the tiles that are filled in parts, which can be loaded ahead just as those that one copy fills.

A loop of copies becomes one gather. Neighbouring copies stay, and get their numbers as `Copy.part`.

    for p in serial(4):                                 parallel(i, j):
        copy(K[Table[p]], k[p * 16 :+ 16, :])    ->         k[i, j] = K[Table[i // 16], i % 16, j]
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import gather_loops
from tilelang_core.passes.context import Context

_MOST_PARTS = 32
"""Each pair of them is compared."""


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


def number_parts(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand:
        return body
    numbered: dict[ir.Stmt, ir.Stmt] = {}
    for block in [body, *(nested for stmt in ir.walk(body) for nested in ir.blocks_of(stmt))]:
        for _, run in itertools.groupby(block, key=_only_loads):
            by_tile: dict[ir.Buffer, list[ir.Copy]] = defaultdict(list)
            for stmt in run:
                if isinstance(stmt, ir.Copy) and _only_loads(stmt):
                    by_tile[stmt.dst.buffer].append(stmt)
            for tile, copies in by_tile.items():
                if _fill_exactly(tile, [copy.dst for copy in copies]):
                    numbered |= {copy: dataclasses.replace(copy, part=n) for n, copy in enumerate(copies, 1)}
    return ir.replace_statements(body, numbered) if numbered else body


def _only_loads(stmt: ir.Stmt) -> bool:
    is_load = isinstance(stmt, ir.Copy) and stmt.dst.buffer.memory == ir.SHARED
    reads_no_tile = all(source.memory in (ir.GLOBAL, ir.LOCAL) for source in ir.reads([stmt]))
    return (is_load or isinstance(stmt, ir.Let)) and reads_no_tile


def _fill_exactly(tile: ir.Buffer, parts: list[ir.Region]) -> bool:
    if not 1 < len(parts) <= _MOST_PARTS or tile.base is not None:
        return False
    if not all(ir.is_constant((*tile.shape, *part.origin, *part.extents)) for part in parts):
        return False
    boxes = [
        [
            range(start, start + size)
            for start, size in zip(ir.as_ints(part.origin), ir.as_ints(part.extents), strict=True)
        ]
        for part in parts
    ]
    for box in boxes:
        if any(side.start < 0 or side.stop > size for side, size in zip(box, tile.dims, strict=True)):
            return False
    for one, other in itertools.combinations(boxes, 2):
        if all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True)):
            return False
    return sum(math.prod(map(len, box)) for box in boxes) == math.prod(tile.dims)
