"""Finds the neighbouring copies that together fill a tile, and numbers them as `Copy.part`.

Such a tile can be loaded ahead just as one that a single copy fills.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict

from tilelang_core import ir
from tilelang_core.passes.context import Context

_MOST_PARTS = 32
"""Each pair of them is compared."""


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
