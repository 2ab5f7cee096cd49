"""Asynchronous copies: `cp.async`, and the tensor memory accelerator."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction, Pointer, TensorMap, copy_or_zero


def swizzled(addresses: Any, span: int) -> Any:
    """The hardware XORs the number of a 16-byte piece in its span with the number of its 128-byte line."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4 if span else addresses


def _cp_async(instruction: Instruction, dst: Pointer, src: Pointer, valid: Any, wanted: Any = None) -> None:
    if (src.buffer.memory, dst.buffer.memory) != (ir.GLOBAL, ir.SHARED):
        instruction.fail("it only copies from global to shared memory")
    if wanted is not None:
        if not wanted.any():
            return
        chosen = wanted.astype(bool)
        dst, src, valid = dst.where(chosen), src.where(chosen), valid[chosen]
    copy_or_zero(int(instruction.fields[0]), instruction, dst, src, valid)


def _check_map(instruction: Instruction, tensor: TensorMap) -> None:
    """The limits of `cuTensorMapEncodeTiled`."""
    if tensor in instruction.state:
        return
    elements, box, span = tensor.elements, tensor.recipe["box"], tensor.recipe["swizzle"]
    row_bytes = box[-1] * elements.itemsize
    rules = {
        "one box extent for each of 1 to 5 dimensions": 1 <= elements.ndim <= 5 and len(box) == elements.ndim,
        "an address that is a multiple of 16": elements.ctypes.data % 16 == 0,
        "dimensions from 1 to 2**32": all(1 <= extent <= 2**32 for extent in elements.shape),
        "a dense last dimension": elements.strides[-1] == elements.itemsize or elements.shape[-1] == 1,
        "strides that are multiples of 16 bytes": all(s % 16 == 0 and s < 2**40 for s in elements.strides[:-1]),
        "box extents from 1 to 256": all(1 <= extent <= 256 for extent in box),
        "box rows that are multiples of 16 bytes": row_bytes % 16 == 0,
        "box rows as wide as their swizzle of 32, 64 or 128 bytes": not span or row_bytes == span in (32, 64, 128),
    }
    for rule, holds in rules.items():
        if not holds:
            instruction.fail(f"the descriptor of {tensor.buffer.name}, with box {box}, must have {rule}")
    instruction.state[tensor] = True


def _box(instruction: Instruction, tile: Pointer, tensor: TensorMap, corner: list[int]) -> tuple[Pointer, Any, Any]:
    """One thread's box: its pieces in shared memory, and the part that is inside the tensor, in each of the two."""
    _check_map(instruction, tensor)
    box, elements = tensor.recipe["box"], tensor.elements
    if not int(instruction.fields[0]) == len(corner) == elements.ndim:
        instruction.fail(f"{tensor.buffer.name} has {elements.ndim} dimensions")
    if corner[-1] * elements.itemsize % 16:
        instruction.fail(f"misaligned access to {tensor.buffer.name}: a box must start at a multiple of 16 bytes")
    tile.require_aligned(128)
    pieces = tile.addresses[:, None] + np.arange(0, math.prod(box) * elements.itemsize, 16)
    in_box, in_tensor = [], []
    for start, extent, limit in zip(corner, box, elements.shape, strict=True):
        first = max(start, 0)
        last = max(min(start + extent, limit), first)
        in_box.append(slice(first - start, last - start))
        in_tensor.append(slice(first, last))
    return tile.spread(swizzled(pieces, tensor.recipe["swizzle"])), tuple(in_box), tuple(in_tensor)


def _corners(coordinates: tuple[Any, ...]) -> Any:
    """For each thread, outermost first."""
    return enumerate(np.stack(coordinates[::-1], axis=1).tolist())


def _load_box(
    instruction: Instruction,
    dst: Pointer,
    tensor: TensorMap,
    slot: Pointer,
    corner: list[int],
    ranks: list[int],
    group: int = 1,
) -> None:
    """One thread's box lands at the same address in each of these blocks. The first of its `group` counts it."""
    pieces, in_box, in_tensor = _box(instruction, dst, tensor, corner)
    box = np.zeros(tensor.recipe["box"], tensor.elements.dtype)
    inside = box[in_box]
    rows = instruction.rows(tensor, dst.threads[0], in_tensor)
    loaded = rows.read(
        inside.shape[-1], ir.as_dtype(box.dtype.name), reports_to=slot.in_block(ranks[0] // group * group)
    )
    inside[...] = loaded.reshape(inside.shape)
    for rank in ranks:
        pieces.in_block(rank).write(box, reports_to=slot.in_block(rank // group * group))


def _tma_load(instruction: Instruction, dst: Pointer, tensor: TensorMap, channel: Pointer, *coordinates: Any) -> None:
    for lane, corner in _corners(coordinates):
        _load_box(instruction, dst.where([lane]), tensor, channel.where([lane]), corner, [instruction.rank])


def _tma_paired(instruction: Instruction, dst: Pointer, tensor: TensorMap, channel: Pointer, *coordinates: Any) -> None:
    for lane, corner in _corners(coordinates):
        _load_box(instruction, dst.where([lane]), tensor, channel.where([lane]), corner, [instruction.rank], group=2)


def _tma_multicast(instruction: Instruction, dst: Pointer, tensor: TensorMap, channel: Pointer, *rest: Any) -> None:
    """Every block calls it, and the last argument picks the one that sends."""
    mask = 0b11 if instruction.fields[1] == "both" else int(instruction.fields[1])
    ranks = [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
    for lane, corner in _corners(rest[:-1]):
        if (rest[-1][lane] + instruction.rank) % instruction.cluster == 0:
            _load_box(instruction, dst.where([lane]), tensor, channel.where([lane]), corner, ranks)


def _tma_to_blocks(instruction: Instruction, dst: Pointer, tensor: TensorMap, channel: Pointer, *corner: Any) -> None:
    """One block calls it for all those of the mask."""
    mask = int(instruction.fields[1])
    ranks = [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
    for lane, start in _corners(corner):
        _load_box(instruction, dst.where([lane]), tensor, channel.where([lane]), start, ranks)


def _tma_im2col(instruction: Instruction, dst: Pointer, tensor: TensorMap, channel: Pointer, *numbers: Any) -> None:
    """It walks the descriptor's window from a pixel in it, and reads so far below and beside each place."""
    _check_map(instruction, tensor)
    dst.require_aligned(128)
    elements, window, (*_, pixels, width) = tensor.elements, tensor.recipe["window"], tensor.recipe["box"]
    sides = zip(window["lower"], window["upper"], window["strides"], elements.shape[1:3], strict=True)
    rows, columns = (range(lower, size + upper, stride) for lower, upper, stride, size in sides)
    for lane, (down, right, item, y, x, first) in _corners(numbers):
        if y not in rows or x not in columns or min(down, right, first) < 0 or first * elements.itemsize % 16:
            instruction.fail(f"a walk over {tensor.buffer.name} cannot start at {y}, {x}, {first}")
        start = (item * len(rows) + rows.index(y)) * len(columns) + columns.index(x)
        tile, slot = dst.where([lane]), channel.where([lane])
        box = np.zeros((pixels, width), elements.dtype)
        for row in range(pixels):
            item, place = divmod(start + row, len(rows) * len(columns))
            pixel = (item, rows[place // len(columns)] + down, columns[place % len(columns)] + right)
            if all(0 <= at < size for at, size in zip((*pixel, first), elements.shape, strict=True)):
                count = min(width, elements.shape[-1] - first)
                part = (*(slice(at, at + 1) for at in pixel), slice(first, first + count))
                source = instruction.rows(tensor, tile.threads[0], part)
                box[row, :count] = source.read(count, ir.as_dtype(box.dtype.name), reports_to=slot)
        pieces = tile.addresses[:, None] + np.arange(0, box.nbytes, 16)
        tile.spread(swizzled(pieces, tensor.recipe["swizzle"])).write(box, reports_to=slot)


def _tma_store(instruction: Instruction, src: Pointer, tensor: TensorMap, *coordinates: Any) -> None:
    for lane, corner in _corners(coordinates):
        if min(corner) < 0:
            instruction.fail(f"out-of-bounds access to {tensor.buffer.name}: a stored box cannot start at {corner}")
        pieces, in_box, in_tensor = _box(instruction, src.where([lane]), tensor, corner)
        box = pieces.read(16, ir.UINT8).view(tensor.elements.dtype).reshape(tensor.recipe["box"])
        rows = instruction.rows(tensor, src.threads[lane], in_tensor)
        if "_add_" not in instruction.name:
            rows.write(box[in_box])
        elif tensor.recipe.get("adds"):
            rows.add(box[in_box])
        else:
            instruction.fail(f"the descriptor of {tensor.buffer.name} does not give the type to add in")


def _send(instruction: Instruction, dst: Pointer, ranks: Any, values: Any, slot: Pointer) -> None:
    for lane, rank in enumerate(ranks.tolist()):
        dst.where([lane]).in_block(rank).write(
            values[[lane]], reports_to=slot.where([lane]).in_block(rank), releases=True
        )


def _fetch(instruction: Instruction, start: Pointer, size: Any) -> None:
    """It changes nothing, but the bytes must be the tensor's."""
    start.read(int(size[0]), ir.UINT8, 16)


def _fetch_line(instruction: Instruction, start: Pointer) -> None:
    start.read(1, ir.UINT8, 1)


def _elect(instruction: Instruction) -> Any:
    warps = instruction.converge(32)
    return (np.arange(warps * 32) % 32 == 0).astype(np.int32)


MEANINGS: dict[str, Any] = {
    "cp_async_(4|8|16)(?:_if)?": _cp_async,
    r"tma_load_(\d)d(?:_evict_first|_evict_last)?": _tma_load,
    r"tma_load_(\d)d_paired": _tma_paired,
    r"tma_load_(\d)d_for_(both|\d+)": _tma_multicast,
    r"tma_load_(\d)d_to_(\d+)": _tma_to_blocks,
    "tma_im2col": _tma_im2col,
    r"tma_(?:store|add)_(\d)d": _tma_store,
    "elect_one": _elect,
    "fence_tensors": lambda instruction: None,
    "send_to_block": _send,
    "fetch_to_l2": _fetch,
    "fetch_line_to_l2": _fetch_line,
    "prefetch_descriptor": _check_map,
}
