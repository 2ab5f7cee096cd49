"""How tiles lie in shared memory: in panels whose 16-byte pieces are swizzled.

A panel is all of a tile's rows, cut to a width of 32, 64 or 128 bytes. One arrangement is free of bank conflicts for
`ldmatrix`, and is also what TMA writes and `wgmma` reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilelang_core import ir
from tilelang_core.layout import ADDRESS, Layout, Swizzle
from tilelang_core.lowering import Context

SWIZZLED_ROWS = 8
"""The pattern repeats after so many rows of the widest panel, and `ldmatrix` reads so many at once."""
_PIECE_BYTES = 16
_WIDEST_PANEL_BYTES = 128
"""One pass over all 32 banks."""


def swizzled(tile: ir.Buffer) -> Layout | None:
    """The arrangement of a tile that tensor cores read, or `None` if its shape allows none."""
    shape = tile.dims
    element_bytes = tile.dtype.bits // 8
    if len(shape) < 2 or shape[-2] % SWIZZLED_ROWS or not element_bytes:
        return None
    panel = math.gcd(_WIDEST_PANEL_BYTES, shape[-1] * element_bytes)
    if panel < _PIECE_BYTES:
        return None

    last = len(shape) - 1
    rows = [(shape[dim], dim, 1) for dim in reversed(range(last))]
    if panel == _PIECE_BYTES:
        # An odd number of pieces in a row already spreads eight rows over all banks.
        return Layout.memory(shape, [(shape[-1], last, 1), *rows])
    # The number of a piece within its panel is XORed with the number of its 128-byte line.
    swizzle = Swizzle(
        bits=_log2(panel // _PIECE_BYTES),
        base=_log2(_PIECE_BYTES // element_bytes),
        shift=_log2(_WIDEST_PANEL_BYTES // _PIECE_BYTES),
    )
    width = panel // element_bytes
    return Layout.memory(shape, [(width, last, 1), *rows, (shape[-1] // width, last, width)], swizzle)


def is_plain_or_in_panels(tile: ir.Buffer) -> bool:
    """Whether it is row-major, arranged as above, or so in narrower panels or matrix by matrix, as authors may ask."""
    layout = tile.layout
    if layout is None or layout == swizzled(tile):
        return True
    if layout.swizzle is None or len(tile.dims) < 2 or tile.dims[-2] % SWIZZLED_ROWS:
        return False
    bits, base, shift = layout.swizzle
    last, width = len(tile.dims) - 1, 1 << bits + base
    is_known = tile.dtype.bytes << base == _PIECE_BYTES and 0 < bits <= shift == _log2(SWIZZLED_ROWS)
    return is_known and layout.spec(ADDRESS)[:2] == [(width, last, 1), (tile.dims[-2], last - 1, 1)]


def panel_bytes(ctx: Context, tile: ir.Buffer) -> int:
    """The length of a swizzled row; 0 for a plain tile."""
    layout = tile.storage.layout
    return _PIECE_BYTES << layout.swizzle.bits if layout and layout.swizzle else 0


def to_next_panel(ctx: Context, tile: ir.Buffer) -> int:
    """The bytes from a swizzled panel to the one beside it. A stock swizzle keeps each matrix of a stack together."""
    panel = panel_bytes(ctx, tile)
    elements = step(tile, len(tile.dims) - 1, panel // tile.dtype.bytes)
    return elements * tile.dtype.bytes or math.prod(tile.dims[:-1]) * panel


def step(tile: ir.Buffer, dim: int, stride: int) -> int:
    """How many elements apart two are in memory, if their indices along `dim` differ by `stride`; 0 if no two do."""
    digits = (each for each in tile.storage.held.on(ADDRESS) if each.dim == dim)
    found = (each.step * stride // each.stride for each in digits if each.stride <= stride < each.stride * each.extent)
    return next(found, 0)


def has_lone_rows(row_bytes: int, outer_sides: Sequence[int]) -> bool:
    """Whether a box's rows are short, and the bytes beside them another box's, as another head's are.

    `outer_sides` are the box's other extents, innermost first.
    """
    return row_bytes <= _WIDEST_PANEL_BYTES and len(outer_sides) > 1 and outer_sides[0] == 1


def _log2(power: int) -> int:
    return power.bit_length() - 1
