"""Moving and filling tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilelang_core import ir
from tilelang_core.language.buffers import Buffer, Slice, Tile, assign, move, region_of, shown, store, whole_buffer
from tilelang_core.language.diagnostics import invalid
from tilelang_core.language.extensions import extensible
from tilelang_core.language.layouts import Fragment
from tilelang_core.language.loops import Hints, each_point
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, converted, index

_DISTANCE = {ir.FRAGMENT: 0, ir.LOCAL: 0, ir.GLOBAL: 2}
"""How far a memory is from the registers; any other is 1."""


def _resized(region: ir.Region, axes: Sequence[int], shape: Sequence[ir.Expr]) -> ir.Region:
    sizes = dict(zip(axes, shape, strict=True))
    return dataclasses.replace(region, extents=tuple(sizes.get(axis, ir.ONE) for axis in range(len(region.origin))))


def _from_origin(point: ir.Region, other: ir.Region) -> ir.Region:
    rank = len(point.origin)
    extents = other.extents if len(other.extents) <= rank else other.shape
    if len(extents) > rank:
        raise invalid(
            f"{point.buffer.name} has {rank} dimensions, too few for a {shown(other.shape)} tile.",
            "A copy never reshapes: use T.reshape, or index the elements in T.Parallel.",
        )
    return _resized(point, range(rank - len(extents), rank), extents)


def _paired_axes(region: ir.Region, other: ir.Region) -> tuple[int, ...]:
    """`region.axes`, but an extent of 1 stays where it faces a run-time extent, and so may equal it."""
    missing = len(other.axes) - len(region.axes)
    shift = len(other.extents) - len(region.extents)
    facing = [
        axis
        for axis, extent in enumerate(region.extents)
        if extent is ir.ONE and axis + shift >= 0 and not isinstance(other.extents[axis + shift], ir.Const)
    ]
    return tuple(sorted((*region.axes, *facing))) if len(facing) == missing else region.axes


def matched_regions(source: Tile, destination: Tile) -> tuple[ir.Region, ir.Region]:
    """The regions of equal shape that a copy or an elementwise update pairs up."""
    src, dst = region_of(source), region_of(destination)
    if isinstance(source, Value):
        return _from_origin(src, dst), dst
    if isinstance(destination, Value):
        return src, _from_origin(dst, src)
    src_axes, dst_axes = _paired_axes(src, dst), _paired_axes(dst, src)
    src_shape, dst_shape = [src.extents[axis] for axis in src_axes], [dst.extents[axis] for axis in dst_axes]
    dst_decides = _DISTANCE.get(dst.buffer.memory, 1) < _DISTANCE.get(src.buffer.memory, 1)
    whole = isinstance(source, Buffer) and isinstance(destination, Buffer)
    excess = [ir.as_int(current().facts.difference(a, b)) or 0 for a, b in zip(src_shape, dst_shape, strict=False)]
    if len(src_shape) != len(dst_shape) or any(more != 0 if whole else more > 0 and dst_decides for more in excess):
        raise invalid(
            f"The source {source} is {shown(src.shape)}, but the destination {destination} is {shown(dst.shape)}.",
            "Give both the same shape, or name only the origin of the larger, as in `X[row, column]`. "
            "A copy never transposes, reshapes or broadcasts.",
        )
    shape = dst_shape if dst_decides else src_shape
    return _resized(src, src_axes, shape), _resized(dst, dst_axes, shape)


@extensible
def copy(
    src: Tile,
    dst: Tile,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    *,
    prefer_instruction: str | None = None,
    loop_layout: Fragment | None = None,
    annotations: Hints = None,
) -> None:
    """Copies a tile between any two memories, converting its dtype. The keywords are hints.

    Each side is a buffer, a slice, or an element that is the origin of a tile as large as the other side. What is
    outside a tensor is read as 0, and is not written.
    """
    source, destination = matched_regions(src, dst)
    one_element = not source.axes and "parallel" in current().loops
    if isinstance(src, Value) and isinstance(dst, Value):
        assign(dst, src)
    elif one_element or ir.LOCAL in (source.buffer.memory, destination.buffer.memory):
        move(source, destination)
    elif loop_layout is not None and loop_layout.shape == tuple(map(ir.as_int, source.shape)):
        for offsets in each_point(source.shape, layout=loop_layout):
            store(destination.buffer, destination.at(offsets), Value(ir.Load(source.buffer, source.at(offsets))))
    else:
        emit(ir.Copy(source, destination))


def async_copy(
    src: Tile,
    dst: Tile,
    *,
    coalesced_width: int | None = None,
    loop_layout: Fragment | None = None,
    annotations: Hints = None,
) -> None:
    """The same as `T.copy`: the compiler overlaps a copy with later work, and waits where its data is needed.

    With `TL_DISABLE_THREAD_STORAGE_SYNC`, each call is a group of its own, and the kernel must wait for it.
    """
    emit(ir.Call(ir.operations.COPY_GROUP, ("open",)))
    # A dialect's own copy may lack the keyword.
    hints: dict[str, Any] = {} if loop_layout is None else {"loop_layout": loop_layout}
    copy(src, dst, **hints)
    ptx_commit_group()


def ptx_commit_group() -> None:
    """Closes a group of `T.async_copy` calls. It matters only with `TL_DISABLE_THREAD_STORAGE_SYNC`."""
    emit(ir.Call(ir.operations.COPY_GROUP, ("close",)))


def ptx_wait_group(num: Scalar) -> None:
    """Waits for all but this thread's newest `num` groups. It matters only with `TL_DISABLE_THREAD_STORAGE_SYNC`."""
    emit(ir.Call(ir.operations.COPY_GROUP, ("wait", index(num))))


def fill(buffer: Tile, value: Scalar, *, annotations: Hints = None) -> None:
    """Sets a buffer, a slice or one element to `value`."""
    trace, region = current(), region_of(buffer)
    for start, extent, size in zip(region.origin, region.extents, region.buffer.shape, strict=True):
        if (ir.as_int(start + extent - size) or 0) > 0:
            cause = f"{buffer} reaches past the end of {region.buffer.name}, which is {shown(region.buffer.shape)}."
            raise invalid(cause, "Shorten the slice.")
    scalar = converted(value, region.buffer.dtype)
    if region.buffer.memory == ir.LOCAL or (not region.axes and "parallel" in trace.loops):
        assign(Slice(region), Value(scalar))
        return
    if reducer := trace.kernel().reducers.get(region.buffer):
        if region.is_whole:
            scalar = reducer.restart(scalar)
        reducer.gathering = True
    emit(ir.Fill(region, scalar))


def clear(buffer: Tile, *, annotations: Hints = None) -> None:
    """Sets a buffer, a slice or one element to zero."""
    fill(buffer, 0)


def transpose(src: Tile, dst: Tile, *, annotations: Hints = None) -> None:
    """`dst[j, i] = src[i, j]`."""
    source, destination = region_of(src), region_of(dst)
    if len(source.shape) > 2 or source.shape != destination.shape[::-1]:
        cause = f"{src} is {shown(source.shape)}, so its transpose is not {dst}, which is {shown(destination.shape)}."
        raise invalid(cause, "Transpose an M×N tile into an N×M one.")
    per_thread = ir.LOCAL in (source.buffer.memory, destination.buffer.memory)
    if source.buffer.storage is destination.buffer.storage:
        staged = ir.Buffer("staged", source.shape, source.buffer.dtype, ir.LOCAL if per_thread else ir.FRAGMENT)
        copy(src, Buffer(staged))
        source = ir.Region.whole(staged)
    for offsets in each_point(source.shape, per_thread):
        store(destination.buffer, destination.at(offsets[::-1]), Value(ir.Load(source.buffer, source.at(offsets))))


def im2col(
    img: Buffer,
    col: Tile,
    nhw_step: Scalar,
    c_step: Scalar,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Hints = None,
) -> None:
    """Loads tile `(nhw_step, c_step)` of a convolution's patch matrix from an NHWC image."""
    image, tile = whole_buffer(img), region_of(col)
    if len(image.shape) != 4 or len(tile.extents) < 2 or any(extent is not ir.ONE for extent in tile.extents[:-2]):
        raise invalid("T.im2col reads a four-dimensional image into a matrix.", "Pass an NHWC tensor and a 2-D tile.")
    count, height, width, channels = image.shape
    size, step, spread, border = (index(each) for each in (kernel, stride, dilation, pad))
    outputs = [(side + 2 * border - (size - 1) * spread - 1) // step + 1 for side in (height, width)]
    rows, columns = tile.extents[-2:]
    for i, j in each_point((rows, columns)):
        item, y, x = ir.unflatten(index(nhw_step) * rows + i, (count, *outputs))
        ky, kx, channel = ir.unflatten(index(c_step) * columns + j, (size, size, channels))
        pixel = ir.Load(image, (item, y * step + ky * spread - border, x * step + kx * spread - border, channel))
        ragged = ir.as_int(size * size * channels % columns) != 0
        place = (*tile.origin[:-2], tile.origin[-2] + i, tile.origin[-1] + j)
        store(tile.buffer, place, Value(ir.select(ky < size, pixel, 0) if ragged else pixel))
