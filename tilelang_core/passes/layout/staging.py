"""When a tile of results gains from passing through shared memory, and the buffers and chunks in which it does."""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.layout import SLOT, THREAD, Layout
from tilelang_core.passes.common import arrangement
from tilelang_core.passes.context import Context

_WELL_COALESCED_BYTES = 64
"""A warp that stores so many adjacent bytes at once gains little from staging."""
_SMALLEST_TILE_BYTES = 2048
"""Below this, the barrier costs more than the scattered stores."""
_CHUNK_BYTES = 16384
"""Small enough that two chunks fit beside full-sized operand rings."""
SECTOR_BYTES = 32
"""The unit in which global memory is written. A chunk's rows are whole sectors."""
_SWIZZLE_ROWS = 8
"""The rows after which a staged tile's swizzle repeats. A warp's part must start at a multiple."""


def gains(layout: Layout, dtype: ir.DType, enough_bytes: int = _WELL_COALESCED_BYTES) -> bool:
    """Whether a tile is worth staging, unless a warp stores `enough_bytes` of a row at once as it is."""
    element_bytes = dtype.bits // 8
    # The neighbours in a row that one warp stores at once.
    adjacent = layout.run(SLOT, 1)
    lanes = next(iter(layout.on(THREAD)), None)
    if lanes and lanes.dim == 1 and lanes.stride == adjacent:
        adjacent *= lanes.extent
    is_scattered = adjacent < layout.shape[1] and adjacent * element_bytes < enough_bytes
    return is_scattered and math.prod(layout.shape) * element_bytes >= _SMALLEST_TILE_BYTES


def rows_of_warp(layout: Layout, width: int) -> int:
    """If each warp holds whole rows of a tile, and holds them alone, how many lie next to one another; else 0."""
    warp_digits = [digit for digit in layout.on(THREAD) if digit.step * digit.extent > width]
    if not layout.is_exact or layout.copies > 1 or len(warp_digits) != 1:
        return 0
    (warps,) = warp_digits
    return warps.stride if warps.dim == 0 and warps.step == width and warps.stride % _SWIZZLE_ROWS == 0 else 0


def buffer_for(ctx: Context, tensor: ir.Buffer, layout: Layout) -> ir.Buffer:
    staged = arrangement.arrange(ctx, ctx.temporary(f"{tensor.name}_staged", layout.shape, tensor.dtype, ir.SHARED))
    is_per_warp = ctx.chip.has(ir.operations.SYNC_WARP) and rows_of_warp(layout, ctx.lanes.width)
    return dataclasses.replace(staged, per_warp=layout) if is_per_warp else staged


def chunk(layout: Layout, element_bytes: int) -> tuple[int, Layout]:
    """A dimension along which the tile can be cut without moving an element to another thread, and one chunk's layout.

    A tile that cannot be cut is its own only chunk.
    """
    for dim in (1, 0):
        outermost = max((digit for digit in layout.digits if digit.dim == dim), key=lambda digit: digit.stride)
        if outermost.axis != SLOT or not layout.is_exact:
            continue
        for extent in reversed(range(1, outermost.extent)):
            shape = list(layout.shape)
            shape[dim] = extent * outermost.stride
            fits = math.prod(shape) * element_bytes <= _CHUNK_BYTES
            if outermost.extent % extent == 0 and fits and shape[1] * element_bytes % SECTOR_BYTES == 0:
                slots = layout.spec(SLOT)
                slots[layout.on(SLOT).index(outermost)] = (extent, dim, outermost.stride)
                return dim, Layout.registers(shape, layout.spec(THREAD), slots)
    return 0, layout
