"""Moving and filling tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilelang_core import ir
from tilelang_core.language import selective_copies
from tilelang_core.language.buffers import (
    Buffer,
    Slice,
    SteppedSlice,
    Tile,
    assign,
    move,
    region_of,
    shown,
    store,
    whole_buffer,
)
from tilelang_core.language.diagnostics import invalid, unsupported
from tilelang_core.language.extensions import extensible
from tilelang_core.language.layouts import Fragment
from tilelang_core.language.loops import Hints, each_point
from tilelang_core.language.overlaps import safe_pieces
from tilelang_core.language.pairing import Pairing, paired
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, converted, index


@extensible
def copy(
    src: Tile | SteppedSlice,
    dst: Tile | SteppedSlice,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    *,
    prefer_instruction: str | None = None,
    loop_layout: Fragment | None = None,
    annotations: Hints = None,
    mask: selective_copies.Mask | None = None,
) -> None:
    """Copies a tile between any two memories, converting its dtype.

    Each side is a buffer, a slice, or an element that is the origin of a tile as large as the other side. Extents of 1
    are dropped and the rest paired in order: it never transposes, reshapes or broadcasts. What is outside a tensor or a
    slice is read as 0, and is not written. The two sides may overlap: all is read before anything is written.

    Args:
        src: What is read. A slice on either side may have a constant step.
        dst: What is written.
        coalesced_width: A hint. No hint changes the result.
        disable_tma: A hint.
        eviction_policy: A hint: what a load reads should leave the cache first (`"evict_first"`) or last
            (`"evict_last"`).
        prefer_instruction: A hint.
        loop_layout: Which thread moves each element.
        annotations: More hints.
        mask: Which elements are copied: a tile of the copy's shape, one condition for all, or a function of a position
            in the side with fewer dimensions. The others count as outside the tensor.

    Examples:
        ```python
        @tilelang.jit
        def tail(X: T.Tensor((6,), "float16"), Y: T.Tensor((4,), "float32")):
            with T.Kernel(1) as b:
                tile = T.alloc_shared((4,), "float32")
                T.copy(X[b + 4], tile)  # Two elements lie past the end.
                T.copy(tile, Y)

        tail(torch.arange(6.0).half(), y := torch.empty(4))
        assert y.tolist() == [4, 5, 0, 0]
        ```
    """
    if mask is not None or isinstance(src, SteppedSlice) or isinstance(dst, SteppedSlice):
        selective_copies.copy(src, dst, mask, loop_layout)
        return
    pairing = paired(src, dst)
    if isinstance(src, Value) and isinstance(dst, Value):
        assign(dst, src)
        return
    if pairing.is_load and pairing.is_whole is not ir.TRUE:
        _load_part(pairing, loop_layout)
        return
    for source, destination in pairing.cases():
        _copy(source, destination, loop_layout, eviction(eviction_policy))


def eviction(policy: str | None) -> str:
    return {"evict_first": "first", "evict_last": "last"}.get(policy or "", "")


def _is_per_thread(*regions: ir.Region) -> bool:
    one_element = not regions[0].axes and "parallel" in current().loops
    return one_element or any(region.buffer.memory == ir.LOCAL for region in regions)


def _load_part(pairing: Pairing, layout: Fragment | None) -> None:
    """What the source's slice leaves of the tile is padded, like what is outside a tensor."""
    trace, (src, dst) = current(), pairing.whole
    safe = trace.kernel().safe_values.get(src.buffer, ir.Const(0, src.buffer.dtype))
    padding = converted(Value(safe), dst.buffer.dtype)

    def padded(offsets: Sequence[ir.Expr], element: ir.Expr) -> Value:
        along = dict(zip(dst.axes, offsets, strict=True))
        lengths = enumerate(zip(pairing.cut[1].extents, dst.extents, strict=True))
        inside = ir.all_of(along.get(axis, ir.ZERO) < kept for axis, (kept, full) in lengths if kept is not full)
        return Value(ir.select(inside, ir.cast(element, dst.buffer.dtype), padding))

    if _is_per_thread(src, dst):
        for offsets in each_point(dst.shape, per_thread=True):
            store(dst.buffer, dst.at(offsets), padded(offsets, src.buffer[src.at(offsets)]))
        return
    # Only a whole tile can be loaded ahead by the chip's engines, so the excess is loaded too, and then wiped.
    _copy(src, dst, layout)
    with trace.when(ir.negate(pairing.is_whole)):
        for offsets in each_point(dst.shape):
            element = dst.buffer[dst.at(offsets)]
            with trace.when(within_buffer(element)):
                store(element.buffer, element.indices, padded(offsets, element))


def within_buffer(element: ir.Load) -> ir.Expr:
    tests: list[ir.Expr] = []
    for position, size in zip(element.indices, element.buffer.shape, strict=True):
        low, high = current().facts.interval(position)
        if low < 0 or high >= (ir.as_int(size) or 0):
            tests += position >= 0, position < size
    return ir.all_of(tests)


def _copy(source: ir.Region, destination: ir.Region, layout: Fragment | None, eviction: str = "") -> None:
    if _is_per_thread(source, destination):
        move(source, destination)
    elif layout is not None and layout.shape == tuple(map(ir.as_int, source.shape)):
        for src, dst in safe_pieces(source, destination, per_thread=False):
            for offsets in each_point(src.shape, layout=layout):
                store(dst.buffer, dst.at(offsets), Value(ir.Load(src.buffer, src.at(offsets))))
    elif ir.is_constant(source.shape):
        # If they overlap, each target knows best where to hold the source.
        emit(ir.Copy(source, destination, eviction=eviction))
    else:
        for src, dst in safe_pieces(source, destination, per_thread=False):
            emit(ir.Copy(src, dst))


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
    emit(ir.Defer(ir.ASYNC_COPIES))
    # A dialect's own copy may lack the keyword.
    hints: dict[str, Any] = {} if loop_layout is None else {"loop_layout": loop_layout}
    copy(src, dst, **hints)
    ptx_commit_group()


def ptx_commit_group() -> None:
    """Closes a group of `T.async_copy` calls. It matters only with `TL_DISABLE_THREAD_STORAGE_SYNC`."""
    emit(ir.Commit(ir.ASYNC_COPIES))


def ptx_wait_group(num: Scalar) -> None:
    """Waits for all but this thread's newest `num` groups. It matters only with `TL_DISABLE_THREAD_STORAGE_SYNC`."""
    # The hardware takes only a constant, and waiting for every group is always enough.
    emit(ir.Wait(ir.ASYNC_COPIES, max(0, ir.as_int(index(num)) or 0)))


def fill(buffer: Tile, value: Scalar, *, annotations: Hints = None) -> None:
    """Sets a buffer, a slice or one element to `value`.

    Args:
        buffer: What is set. A slice that provably ends past its buffer is refused.
        value: It is evaluated once, before anything is written, and converted to the buffer's type.
        annotations: Hints, which have no effect.

    Examples:
        ```python
        @tilelang.jit
        def mask(X: T.Tensor((4,), "float32")):
            with T.Kernel(1):
                T.fill(X[2:4], -T.infinity("float32"))

        mask(x := torch.ones(4))
        assert x.tolist() == [1, 1, -torch.inf, -torch.inf]
        ```
    """
    trace, region = current(), region_of(buffer)
    for start, extent, size in zip(region.origin, region.extents, region.buffer.shape, strict=True):
        if (ir.as_int(start + extent - size) or 0) > 0:
            cause = f"{buffer} reaches past the end of {region.buffer.name}, which is {shown(region.buffer.shape)}."
            raise invalid(cause, "Shorten the slice.")
    scalar = converted(value, region.buffer.dtype)
    if _is_per_thread(region):
        assign(Slice(region), Value(scalar))
        return
    if reducer := trace.kernel().reducers.get(region.buffer):
        if region.is_whole:
            scalar = reducer.restart(scalar)
        reducer.gathering = True
    emit(ir.Fill(region, scalar))


def clear(buffer: Tile, *, annotations: Hints = None) -> None:
    """Sets a buffer, a slice or one element to zero, as `T.fill(buffer, 0)` does.

    Args:
        buffer: What is set.
        annotations: Hints, which have no effect.

    Examples:
        ```python
        @tilelang.jit
        def drop_first_row(X: T.Tensor((2, 2), "float32")):
            with T.Kernel(1):
                T.clear(X[0, :])

        drop_first_row(x := torch.ones(2, 2))
        assert x.tolist() == [[0, 0], [1, 1]]
        ```
    """
    fill(buffer, 0)


def transpose(src: Tile, dst: Tile, *, annotations: Hints = None) -> None:
    """`dst[j, i] = src[i, j]`."""
    source, destination = region_of(src), region_of(dst)
    if len(source.shape) > 2 or source.shape != destination.shape[::-1]:
        cause = f"{src} is {shown(source.shape)}, so its transpose is not {dst}, which is {shown(destination.shape)}."
        raise invalid(cause, "Transpose an M×N tile into an N×M one.")
    per_thread = ir.LOCAL in (source.buffer.memory, destination.buffer.memory)
    source, destination = current().read_first((source, destination), destination.buffer, per_thread)
    if source.buffer.storage is destination.buffer.storage:
        if not ir.is_constant(source.shape):
            raise unsupported(f"{src} has a run-time size, and may overlap {dst}.", "Transpose into another tile.")
        staged = ir.Buffer("staged", source.shape, source.buffer.dtype, ir.LOCAL if per_thread else ir.FRAGMENT)
        copy(Slice(source), Buffer(staged))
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
    tile, row_step, column_step = current().read_first((tile, index(nhw_step), index(c_step)), tile.buffer)
    rows, columns = tile.extents[-2:]
    for i, j in each_point((rows, columns)):
        item, y, x = ir.unflatten(row_step * rows + i, (count, *outputs))
        ky, kx, channel = ir.unflatten(column_step * columns + j, (size, size, channels))
        pixel = ir.Load(image, (item, y * step + ky * spread - border, x * step + kx * spread - border, channel))
        ragged = ir.as_int(size * size * channels % columns) != 0
        place = (*tile.origin[:-2], tile.origin[-2] + i, tile.origin[-1] + j)
        store(tile.buffer, place, Value(ir.select(ky < size, pixel, 0) if ragged else pixel))
