"""Blackwell's `tcgen05`: allocations of tensor memory, threads' loads and stores there, and products."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import ml_dtypes
import numpy as np

from tile_cuda.semantics.copies import swizzled
from tile_cuda.semantics.matrices import TYPES, WARP, as_input
from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction, Pointer, multiply_add

_MEMORY = "tensor"
_LANES = 128
_COLUMN_BYTES = 4 * _LANES
_K_BYTES = 32
_SWIZZLES = {2: 128, 4: 64, 6: 32}
_OPERAND_TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    **{kind: {0: "e4m3", 1: "e5m2"} for kind in ("f8f6f4", "mxf8f6f4")},
    **{kind: {1: "e2m1"} for kind in ("mxf4", "mxf4nvf4")},
}
_RESULT_TYPES = {1: ir.FLOAT32, 2: ir.INT32}


def _field(word: int, first: int, bits: int) -> int:
    return word >> first & (1 << bits) - 1


def _allocate(instruction: Instruction, word: Pointer) -> None:
    columns = int(instruction.fields[0])
    if instruction.converge(WARP) != 1 or columns not in (32, 64, 128, 256, 512) or _MEMORY in instruction.state:
        instruction.fail("one warp must allocate, once, a power of two from 32 to 512 columns")
    if instruction.fields[1]:
        instruction.require_started(instruction.rank ^ 1)
    instruction.state[_MEMORY] = columns, {}
    word.where([0]).write(np.zeros(1, np.uint32))


def _free(instruction: Instruction, base: Any) -> None:
    """It counts as writing all that was used, since another block may then have the columns."""
    allocated, used = instruction.state.pop(_MEMORY)
    if instruction.converge(WARP) != 1 or int(instruction.fields[0]) != allocated:
        instruction.fail(f"one warp must free the {allocated} columns that were allocated")
    for addresses in used.values():
        instruction.pointer(_MEMORY, instruction.threads[:1], addresses.reshape(1, -1)).write(addresses.ravel() * 0)


def _cells(instruction: Instruction, start: Pointer, offsets: Any) -> Pointer:
    """So many bytes past each thread's address."""
    allocated, used = instruction.state.get(_MEMORY, (0, {}))
    addresses = start.addresses[:, None] + offsets
    if addresses.max() >= allocated * _COLUMN_BYTES:
        instruction.fail(f"out-of-bounds access to {start.buffer.name}: the block has {allocated} columns")
    used[int(addresses.flat[0]), addresses.size] = addresses.astype(np.int32)
    return start.spread(addresses)


def _move(instruction: Instruction, registers: Pointer, base: Any, start: Pointer) -> None:
    direction, bits, repeats = instruction.fields
    warps = instruction.converge(WARP)
    start = dataclasses.replace(start, addresses=start.addresses + 4 * (base >> 16) + _COLUMN_BYTES * (base & 0xFFFF))
    addresses = start.addresses.reshape(warps, WARP)
    first_lanes = addresses[:, 0] % _COLUMN_BYTES // 4 - instruction.threads[::WARP] // WARP % 4 * WARP
    if (addresses != addresses[:, :1]).any() or not set(first_lanes.tolist()) <= {0, 16 * (bits != "32")}:
        instruction.fail("a warp must name one address, in its own quarter of the lanes")
    lane, register = instruction.threads[:, None] % WARP, np.arange(int(repeats) * max(1, int(bits) // 64))
    if bits == "32":
        row, column = np.broadcast_arrays(lane, register)
    elif bits == "256":
        row, column = lane // 4 + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * (lane % 4) + register % 2
    else:
        row, column = lane // 4 + 8 * (register % 2), 4 * (register // 2) + lane % 4
    cells = _cells(instruction, start, 4 * row + _COLUMN_BYTES * column)
    if direction == "ld":
        registers.write(cells.read(1, ir.UINT32).reshape(row.shape))
    else:
        cells.write(registers.read(len(register), ir.UINT32).ravel())


@functools.cache
def _matrix_offsets(rows: int, columns: int) -> Any:
    """With 64 rows, each quarter of the lanes has 16."""
    row = np.arange(rows)[:, None]
    lane = row if rows == _LANES else row // 16 * 32 + row % 16
    return (4 * lane + _COLUMN_BYTES * np.arange(columns)).ravel()


def _matrix(instruction: Instruction, start: Pointer, rows: int, columns: int) -> Pointer:
    if start.addresses[0] % _COLUMN_BYTES // 4 not in (0, 16 * (rows < _LANES)):
        instruction.fail("a matrix must start at lane 0, or with 64 rows at lane 16")
    return _cells(instruction, start, _matrix_offsets(rows, columns))


@functools.lru_cache(maxsize=4096)
def _pieces(descriptor: int, rows: int, element_bytes: int, k_major: bool) -> Any:
    """The addresses of an operand's 16-byte pieces, in row-major order: as rows×K if `k_major`, else as K×rows."""
    start, leading, stride = (16 * _field(descriptor, first, 14) for first in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 61]
    if k_major:
        row, byte = np.ogrid[:rows, :_K_BYTES:16]
        offsets = row % 8 * span + row // 8 * stride + byte
    else:
        k, byte = np.ogrid[: _K_BYTES // element_bytes, : rows * element_bytes : 16]
        offsets = byte % span + byte // span * leading + k % 8 * span + k // 8 * stride
    return swizzled(start + offsets, span).reshape(1, -1)


def _from_shared(instruction: Instruction, descriptor: int, kind: str, rows: int, k_major: bool, rank: int) -> Any:
    dtype = TYPES.get(kind, ir.UINT8)
    if _field(descriptor, 46, 15) != 1 or descriptor >> 61 not in _SWIZZLES or not (k_major or dtype.bits < 32):
        instruction.fail(f"the descriptor {descriptor:#018x} has another version, or a swizzle that does not suit")
    pieces = instruction.pointer(ir.SHARED, instruction.threads, _pieces(descriptor, rows, dtype.bytes, k_major))
    values = pieces.in_block(rank).read(16 // dtype.bytes, dtype)
    if kind == "e2m1":
        return np.stack([values & 15, values >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).reshape(rows, -1)
    values = as_input(values, kind)
    return values.reshape(rows, -1) if k_major else values.reshape(-1, rows).T


def _scaled(
    instruction: Instruction, values: Any, start: Pointer, rank: int, first: int, block: int, is_e8m0: bool
) -> Any:
    """Line r has a word at lane r % 32 and column r // 32, in each quarter of the lanes."""
    lines, depth = values.shape
    quarter, line = np.ogrid[:4, :lines]
    start.require_aligned(_COLUMN_BYTES)
    offsets = 4 * (WARP * quarter + line % WARP) + _COLUMN_BYTES * (line // WARP)
    words = _cells(instruction, start, offsets.ravel()).in_block(rank).read(4, ir.UINT8).reshape(4, lines, 4)
    if (words != words[0]).any() or first % (depth // block):
        instruction.fail("the quarters of the lanes have different scales, or the first scale is not aligned")
    scales = words[0, :, first : first + depth // block]
    kind = ml_dtypes.float8_e8m0fnu if is_e8m0 else ml_dtypes.float8_e4m3fn
    return values.astype(np.float64) * scales.view(kind).astype(np.float64).repeat(block, axis=1)


def _copy(instruction: Instruction, base: Any, start: Pointer, words: Pointer) -> None:
    """32 rows of four words go to each quarter of the lanes. A pair's first block copies in both."""
    ranks = (0, 1) if instruction.fields[0] else (instruction.rank,)
    if len(instruction.threads) != 1 or instruction.rank != ranks[0]:
        instruction.fail("one thread must issue it, in the first block of a pair")
    words.require_aligned(16)
    for rank in ranks:
        rows = words.spread(words.addresses[:, None] + 16 * np.arange(WARP)).in_block(rank).read(4, ir.UINT32)
        _matrix(instruction, start, _LANES, 4).in_block(rank).write(np.tile(rows.ravel(), _LANES // WARP))


def _multiply(
    instruction: Instruction, base: Any, c: Pointer, a: Any, b: Any, forms: Any, accumulate: Any, *scales: Pointer
) -> None:
    """A pair's first block multiplies for both. Each has its own rows of A and of the result, and half of B."""
    kind, block, paired = instruction.fields
    form, ranks = int(forms[0]), (0, 1) if paired else (instruction.rank,)
    m, n = 16 * _field(form, 24, 5) // len(ranks), 8 * _field(form, 17, 6)
    a_kind, b_kind = (_OPERAND_TYPES[kind].get(_field(form, first, 3)) for first in (7, 10))
    dtype = ir.FLOAT32 if scales else _RESULT_TYPES.get(_field(form, 4, 2))
    if len(instruction.threads) != 1 or instruction.rank != ranks[0]:
        instruction.fail("one thread must issue it, in the first block of a pair")
    has_shape = m in ((128,) if paired or scales else (64, 128)) and n in range(0, 257, 16 * len(ranks))[1:]
    if not (a_kind and b_kind and dtype and has_shape):
        instruction.fail(f"the simulator knows no such instruction descriptor: {form:#010x}")

    halves = [_from_shared(instruction, int(b[0]), b_kind, n // len(ranks), not _field(form, 16, 1), r) for r in ranks]
    for rank in ranks:
        right = np.concatenate(halves)
        if isinstance(a, Pointer):
            left = _matrix(instruction, a, m, _K_BYTES // 4).in_block(rank).read(2, TYPES[a_kind]).reshape(m, -1)
        else:
            left = _from_shared(instruction, int(a[0]), a_kind, m, not _field(form, 15, 1), rank)
        if scales:
            how = int(block), bool(_field(form, 23, 1))
            left = _scaled(instruction, left, scales[0], rank, _field(form, 29, 2), *how)
            right = _scaled(instruction, right, scales[1], rank, _field(form, 4, 2), *how)
        cells = _matrix(instruction, c, m, n).in_block(rank)
        old = cells.read(1, dtype).reshape(m, n) if accumulate[0] else None
        cells.write(multiply_add(left, right.T, old, dtype).ravel())


MEANINGS: dict[str, Any] = {
    r"tcgen05_alloc_(\d+)(_paired)?": _allocate,
    r"tcgen05_dealloc_(\d+)(?:_paired)?": _free,
    r"tcgen05_(ld|st)_(?:16|32)x(32|128|256)b_x(\d+)_\w+": _move,
    r"tcgen05_cp_32x128b_warpx4(_paired)?": _copy,
    r"tcgen05_mma_([^_]+)_(?:[st]s|block(\d+))(_paired)?": _multiply,
}
