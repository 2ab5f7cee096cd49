"""TMA's im2col mode: one instruction loads the same channels of many pixels, as a convolution's patches need them.

It walks a window of an NHWC image in fixed strides, row by row and image by image, and shifts each pixel by the
filter's tap. Any gather that can be proven to do so takes it, whether `T.im2col` wrote the indices or the author did:

    a[i, j] = X[p // area, p // across % down + y, p % across + x, c + j]       where p = first + i
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tile_cuda import ptx, tiles, tma
from tilelang_core import ir
from tilelang_core.layout import tables
from tilelang_core.lowering import Context, lane_outside
from tilelang_core.plugin import CopyInstruction

# The limits of `cuTensorMapEncodeIm2col`, and of the instruction, for four dimensions.
_CORNERS = range(-128, 128)
_LONGEST_SHIFT = 255
_LONGEST_STRIDE = 8

_LOAD = ptx.operation(
    "tma_im2col",
    "const void* tile, const tl_tensor_map& map, void* barrier, int c, int x, int y, int n, int right, int down",
    ptx.asm(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};",
        (),
        [
            *('"r"(tl_shared(tile))', '"l"(&map)', '"r"(tl_shared(barrier))'),
            *(f'"r"({name})' for name in "cxyn"),
            *(f'"h"((unsigned short){name})' for name in ("right", "down")),
        ],
    ),
)


class _Walk(NamedTuple):
    """Along the height or the width, the gather visits so many `places`, `stride` apart, from `start` on."""

    start: ir.Expr
    stride: int
    places: int


class _Patches(NamedTuple):
    first: ir.Expr
    """The number of the tile's first pixel, among all that are visited."""
    walks: tuple[_Walk, _Walk]
    channel: ir.Expr
    panel: ir.Var
    """The walks' starts and the channel are those of this panel of the tile."""


def _patches(ctx: Context, copy: ir.Copy) -> _Patches | None:
    image = copy.src.buffer
    if len(copy.gather) != 2 or len(image.shape) != 4 or not ir.is_constant(image.shape[1:3]):
        return None
    box = tma.box_of(ctx, copy.dst)
    if box is None or (indices := _unmasked(ctx, image, copy.src.origin)) is None:
        return None
    row, column = copy.gather
    if (number := _pixel_number(ctx, indices[0], row)) is None:
        return None

    width = box[-1]
    pixel = ctx.index("pixel", ir.as_expr(int(ctx.prover.bounds(number)[1]) + 1))
    panel, lane = ctx.index("panel", copy.dst.shape[1] // width), ctx.index("lane", width)
    indices = ir.substitute(ir.substitute(indices, {number: pixel}), {column: panel * width + lane})
    item, y, x, channel = indices = tuple(lane_outside(ctx, index, lane, width) for index in indices)
    if row in ir.vars_in(indices) or (steps := _likely_steps(image, (item, y, x), pixel)) is None:
        return None

    _, top, left, first_channel = ir.substitute(indices, {pixel: ir.ZERO, lane: ir.ZERO})
    down, across = walks = _Walk(top, *steps[0]), _Walk(left, *steps[1])
    n, i, j = ir.unflatten(pixel, (0, down.places, across.places))
    expected = (n, top + i * down.stride, left + j * across.stride, first_channel + lane)
    if not all(ctx.prover.proves(ir.equal(*pair)) for pair in zip((item, y, x, channel), expected, strict=True)):
        return None
    return _Patches(ir.substitute(number, {row: ir.ZERO}), walks, first_channel, panel)


def _unmasked(ctx: Context, image: ir.Buffer, indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...] | None:
    """The indices without a mask that only keeps them in the image. Outside it, a load gives zeros anyway."""
    if any(index.dtype != ir.INT32 for index in indices):
        return None
    match indices[0]:
        case ir.Op("select", (mask, item, ir.Const(-1))):
            indices = (item, *indices[1:])
            sides = zip(indices, image.shape, strict=True)
            inside = tuple(test for index, size in sides for test in (index >= 0, index < size))
            return indices if _follows(ctx, mask, inside) else None
    return indices


def _follows(ctx: Context, mask: ir.Expr, facts: tuple[ir.Expr, ...]) -> bool:
    if isinstance(mask, ir.Op) and mask.op == "and":
        return all(_follows(ctx, part, facts) for part in mask.args)
    return ctx.prover.proves(mask, facts)


def _pixel_number(ctx: Context, item: ir.Expr, row: ir.Var) -> ir.Expr | None:
    """What is divided to find the image, if it counts up with the tile's rows."""
    number = item
    while isinstance(number, ir.Op) and number.op == "floordiv":
        number = number.args[0]
    if number is item or ctx.prover.slope(number, row) != 1 or ctx.prover.may_wrap(number):
        return None
    low, high = ctx.prover.bounds(number)
    return number if low >= 0 and high < ir.INT32.largest else None


def _likely_steps(image: ir.Buffer, indices: tuple[ir.Expr, ...], pixel: ir.Var) -> list[tuple[int, int]] | None:
    """Guesses each walk's stride and count from samples: it starts again where the index before its own moves on."""
    zeros = dict.fromkeys(ir.vars_in(indices), np.zeros(1, int))
    steps: list[tuple[int, int]] = []
    unit = 1
    for axis in (2, 1):
        samples = np.arange(ir.as_ints(image.shape[1:3])[axis - 1] + len(_CORNERS) + 1) * unit
        found = tables.evaluate_all(indices[: axis + 1], {**zeros, pixel: samples}, samples.shape)
        if found is None:
            return None
        *outer, own = (values - values[0] for values in found)
        count = int(np.any(outer, axis=0).argmax())
        if not count:
            return None
        steps.insert(0, (int(own[1]) if count > 1 else 1, count))
        unit *= count
    return steps


def _window(ctx: Context, walk: _Walk, size: ir.Expr) -> tuple[int, int]:
    """How far the first and the last place that the hardware visits lie past the image's first and last."""
    lower = int(ctx.prover.bounds(walk.start)[0])
    return lower, lower + (walk.places - 1) * walk.stride - (ir.as_ints([size])[0] - 1)


def _refusal(ctx: Context, copy: ir.Copy) -> str | None:
    patches = _patches(ctx, copy)
    assert patches is not None
    image = copy.src.buffer
    for walk, size in zip(patches.walks, image.shape[1:3], strict=True):
        low, high = ctx.prover.bounds(walk.start)
        if not 1 <= walk.stride <= _LONGEST_STRIDE:
            return f"its strides are from 1 to {_LONGEST_STRIDE}"
        if high - low > _LONGEST_SHIFT or not all(corner in _CORNERS for corner in _window(ctx, walk, size)):
            return f"the filter and the padding are not known to reach at most {_CORNERS[-1]} pixels"
    if not ctx.prover.proves(patches.channel >= 0):
        return "the first channel may be negative"
    # The rest is as for a box of the same size.
    box = ir.Region(image, (ir.ZERO, ir.ZERO, ir.ZERO, patches.channel), (ir.ONE, ir.ONE, *copy.dst.shape))
    return tma.refusal(ctx, dataclasses.replace(copy, src=box, gather=()))


def _expand(ctx: Context, copy: ir.Copy, signal: ir.Signal | None) -> Iterator[ir.Stmt]:
    """Each block of a pair loads its own patches, even where they are alike."""
    patches, box = _patches(ctx, copy), tma.box_of(ctx, copy.dst)
    assert patches is not None and box is not None and signal is not None and signal.channel.state is not None
    image, tile, (down, across) = copy.src.buffer, copy.dst, patches.walks
    (top, bottom), (left, right) = _window(ctx, down, image.shape[1]), _window(ctx, across, image.shape[2])
    window = {"lower": [top, left], "upper": [bottom, right], "strides": [down.stride, across.stride]}
    recipe = {"box": [1, 1, *box], "swizzle": tiles.panel_bytes(ctx, tile.buffer), "window": window}
    barrier = ir.Address(signal.channel.state, (signal.slot,), "rw", 1)

    rows, columns = ir.as_ints(tile.shape)
    for row, column in itertools.product(range(0, rows, box[0]), range(0, columns, box[1])):
        n, i, j = ir.unflatten(patches.first + row, (0, down.places, across.places))
        corner = (patches.channel, left + j * across.stride, top + i * down.stride, n)
        numbers = ir.substitute(
            (*corner, across.start - left, down.start - top), {patches.panel: ir.as_expr(column // box[1])}
        )
        start = ir.Address(tile.buffer, tile.at(ir.as_exprs((row, column))), "w", box[0] * box[1])
        args = (start, ir.describe(image, recipe), barrier, *map(ctx.prover.simplify, numbers))
        yield ir.Call(_LOAD, args, engine=copy.engine)


INSTRUCTION = CopyInstruction(
    name="tma.im2col",
    source=ir.GLOBAL,
    destination=ir.SHARED,
    engine=tma.LOAD_ENGINE,
    gathers=lambda ctx, copy: _patches(ctx, copy) is not None,
    refuses=_refusal,
    expand=_expand,
)
