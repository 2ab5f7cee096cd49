"""Hopper's instructions for four warps at once: `wgmma`, its descriptors and its fence."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from tile_cuda.semantics.copies import swizzled
from tile_cuda.semantics.matrices import (
    TYPES,
    WARP,
    a_elements,
    as_input,
    c_elements,
    gather,
    input_family,
    lossy_float8_sum,
    scatter,
    with_zeros,
)
from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction, Pointer, multiply_add

_WARPGROUP = 4 * WARP
_SWIZZLES = (0, 128, 64, 32)
"""The swizzle's span in bytes, for each value of a descriptor's top two bits."""
_K_BYTES = 32


def _encode(
    instruction: Instruction, start: Pointer, leading: Any, stride: Any, swizzle: Any, sixteens: Any = 0
) -> Any:
    start.require_aligned(16)
    if swizzle[0] not in _SWIZZLES or ((leading | stride) & ~0x3FFF0).any():
        instruction.fail("offsets must be multiples of 16 below 2**18, and the swizzle 0, 32, 64 or 128")
    fields = (start.addresses + 16 * sixteens, 0), (leading, 16), (stride, 32)
    bits = sum(((field.astype(np.int64) & 0x3FFFF) >> 4) << position for field, position in fields)
    return np.asarray(bits).astype(np.uint64) | np.uint64(_SWIZZLES.index(swizzle[0]) << 62)


@functools.lru_cache(maxsize=4096)
def _chunks(descriptor: int, rows: int, k_bytes: int, k_major: bool) -> Any:
    """The addresses of an operand's 16-byte pieces, in row-major order: as rows×K if `k_major`, else as K×rows."""
    start, leading, stride = ((descriptor >> position & 0x3FFF) << 4 for position in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if k_major:
        row, piece = np.ogrid[:rows, : k_bytes // 16]
        offsets = row // 8 * stride + row % 8 * (span or 16) + piece * (16 if span else leading)
    else:
        k, piece = np.ogrid[: k_bytes // 2, : rows // 8]
        if span:
            offsets = piece // (span // 16) * leading + piece % (span // 16) * 16 + k % 8 * span + k // 8 * stride
        else:
            offsets = piece * stride + k % 8 * 16 + k // 8 * leading
    return swizzled(start + offsets, span).ravel()


def _from_memory(instruction: Instruction, descriptors: Any, kind: str, rows: int, k: int, k_major: bool) -> Any:
    """Each warpgroup's rows×K operand. Every warp reads all of it, and waits for that on its own."""
    dtype, descriptors = TYPES[kind], descriptors.reshape(-1, _WARPGROUP)
    if (descriptors != descriptors[:, :1]).any():
        instruction.fail("the threads of a warpgroup give different descriptors")
    if not k_major and dtype.bits != 16:
        instruction.fail("only 16-bit operands can be transposed")
    if k_major and 0 < _SWIZZLES[int(descriptors[0, 0]) >> 62] < k * dtype.bytes:
        instruction.fail("one instruction's K does not fit the width of its operand's swizzle")
    matrices = []
    for threads, descriptor in zip(
        instruction.threads.reshape(-1, _WARPGROUP), descriptors[:, 0].tolist(), strict=True
    ):
        addresses = np.tile(_chunks(descriptor, rows, k * dtype.bytes, k_major), (4, 1))
        pieces = instruction.pointer(ir.SHARED, threads[::WARP], addresses).read(16 // dtype.bytes, dtype)
        first = as_input(pieces[: addresses.shape[1]], kind)
        matrices.append(first.reshape(rows, -1) if k_major else first.reshape(-1, rows).T)
    return np.stack(matrices)


def _fenced(instruction: Instruction) -> Any:
    """When each thread last passed a `wgmma.fence`."""
    return instruction.state.setdefault("wgmma_fence", np.zeros(1024, np.int64))


def _fence(instruction: Instruction) -> None:
    instruction.converge(_WARPGROUP)
    _fenced(instruction)[instruction.threads] = instruction.tick()


def _require_fence(instruction: Instruction, registers: Pointer, size: int) -> None:
    if (registers.last_touched(size) >= _fenced(instruction)[instruction.threads]).any():
        instruction.fail(f"race on the registers of {registers.buffer.storage.name}: no wgmma_fence precedes their use")


def _wgmma(
    instruction: Instruction, c: Pointer, a: Any, b: Any, accumulate: Any, metadata: Pointer | None = None
) -> None:
    n, k = map(int, instruction.fields[:2])
    kept = k // 2 if metadata else k
    c_kind, a_kind, b_kind, a_form, b_form, negated = instruction.fields[2:]
    family = input_family(instruction, c_kind, a_kind, b_kind)
    n_step = 16 if family == "int8" and n > 32 else 8
    if family == "f64" or kept * TYPES[a_kind].bytes != _K_BYTES or n % n_step or not 8 <= n <= 256:
        instruction.fail("PTX has no such shape for these types")
    groups = instruction.converge(_WARPGROUP)
    _require_fence(instruction, c, n // 2 * TYPES[c_kind].bytes)
    if a_form == "r":
        _require_fence(instruction, a, 16)
        left = gather(a, a_kind, a_elements(16, kept, a_kind), kept).reshape(groups, 64, kept)
    else:
        left = _from_memory(instruction, a, a_kind, 64, kept, a_form == "k")
    if metadata:
        _require_fence(instruction, metadata, 4)
        left = with_zeros(instruction, left, metadata)
    right = _from_memory(instruction, b, b_kind, n, k, b_form == "k").swapaxes(1, 2)
    left = -left if negated else left
    old = gather(c, c_kind, c_elements(16, n), n).reshape(groups, 64, n)
    old[accumulate[::_WARPGROUP] == 0] = 0
    is_lossy = family == "fp8" and c_kind == "f32"
    total = lossy_float8_sum(left, right, old) if is_lossy else multiply_add(left, right, old, TYPES[c_kind])
    scatter(c, c_elements(16, n), total)


def _set_register_count(instruction: Instruction) -> None:
    instruction.converge(_WARPGROUP)
    if int(instruction.fields[0]) not in range(24, 257, 8):
        instruction.fail("the count must be a multiple of 8 from 24 to 256")


def _numbered_barrier(instruction: Instruction, group: Any) -> Any:
    """The kind, the count and the number are read from the PTX, since no argument gives them."""
    ptx = re.search(r'bar\.(sync|arrive) %0, (\d+);" :: "r"\(group \+ (\d+)\)', instruction.definition)
    if ptx is None:
        instruction.fail("it is not defined as a numbered barrier")
    return instruction.barrier(group + int(ptx[3]), int(ptx[2]), waits=ptx[1] == "sync")


MEANINGS: dict[str, Any] = {
    "matrix_descriptor": _encode,
    r"wgmma(?:_sp)?_m64n(\d+)k(\d+)_([^_]+)_([^_]+)_([^_]+)_([rkm])([kn])(_negated)?": _wgmma,
    "wgmma_fence": _fence,
    r"(?:take|give)_turn": _numbered_barrier,
    r"pin_\w+": lambda instruction, registers: None,
    r"setmaxnreg_(?:inc|dec)_(\d+)": _set_register_count,
}
