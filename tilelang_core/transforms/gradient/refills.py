"""Clears a tile that an iteration fills in parts, so that it is seen to owe nothing to the iteration before.

Otherwise the gradient would save that tile in every iteration.

    for step:                                for step:
        for row in serial(64):       ->          fill(k, 0)
            copy(K[..], k[row, :])               for row in serial(64):
                                                     copy(K[..], k[row, :])
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.ir.facts import Facts

_MOST_POINTS = 1 << 20
_Box = tuple[tuple[ir.Expr, ...], tuple[ir.Expr, ...]]
"""An origin and extents."""


def with_clears(block: ir.Block, is_repeated: bool = False) -> ir.Block:
    result: list[ir.Stmt] = []
    for position, stmt in enumerate(block):
        written = ir.writes([stmt]) if is_repeated else ()
        for tile in (each for each in ir.buffers_in([stmt]) if each in written and each.memory != ir.GLOBAL):
            if tile.shape and not dataflow.overwrites(stmt, tile) and _is_filled(block[position:], tile):
                result.append(ir.Fill(ir.Region.whole(tile), ir.Const(0, tile.dtype), span=stmt.span))
        repeats = is_repeated or isinstance(stmt, ir.For)
        is_nest = isinstance(stmt, ir.For | ir.If)
        result.append(ir.map_blocks(stmt, lambda nested, r=repeats: with_clears(nested, r)) if is_nest else stmt)  # type: ignore[misc]
    return tuple(result)


def _is_filled(block: ir.Block, tile: ir.Buffer) -> bool:
    """Whether every element is written before any is read."""
    counts: dict[ir.Expr, int] = {}
    boxes = set(_surely_written(tuple(itertools.takewhile(lambda s: tile not in ir.reads([s]), block)), tile, counts))
    if not boxes or not ir.is_constant(tile.shape):
        return False
    is_written = np.zeros(tile.dims, bool)
    for box in boxes:
        _mark(is_written, box, counts)
    return bool(is_written.all())


def _surely_written(block: ir.Block, tile: ir.Buffer, counts: dict[ir.Expr, int]) -> Iterator[_Box]:
    """Each box is written for all values of the loops' variables, whose extents go into `counts`."""
    for stmt in block:
        match stmt:
            case ir.Store(buffer, indices) if buffer is tile:
                yield indices, (ir.ONE,) * len(indices)
            case ir.Copy(dst=dst) | ir.Fill(dst=dst) if dst.buffer is tile and ir.is_constant(dst.extents):
                yield dst.origin, dst.extents
            case ir.If(_, then, otherwise):
                yield from set(_surely_written(then, tile, counts)) & set(_surely_written(otherwise, tile, counts))
            case ir.For() | ir.Parallel():
                extents = [ir.as_int(n) or 0 for n in ((stmt.extent,) if isinstance(stmt, ir.For) else stmt.extents)]
                if min(extents) > 0:
                    counts.update(zip(ir.bound_by(stmt), extents, strict=True))
                    yield from _surely_written(stmt.body, tile, counts)


def _mark(is_written: np.ndarray, box: _Box, counts: dict[ir.Expr, int]) -> None:
    """Only indices that are linear in the loops' variables count."""
    sums, extents = [Facts().polynomial(start) for start in box[0]], ir.as_ints(box[1])
    terms = list({term for each in sums for term in each if term})
    if not all(len(term) == 1 and term[0] in counts for term in terms):
        return
    sizes = [*(counts[term[0]] for term in terms), *extents]
    if math.prod(sizes) > _MOST_POINTS:
        return
    points = np.indices(sizes).reshape(len(sizes), -1)
    values: dict[tuple[ir.Expr, ...], Any] = {(): 1, **dict(zip(terms, points, strict=False))}
    starts = (sum(values[term] * factor for term, factor in each.items()) for each in sums)
    at = np.array([start + offsets for start, offsets in zip(starts, points[len(terms) :], strict=True)])
    is_inside = ((at >= 0) & (is_written.shape > at.T).T).all(0)
    is_written[tuple(at[:, is_inside])] = True
