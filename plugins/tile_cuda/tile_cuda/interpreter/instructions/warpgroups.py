"""`wgmma`. Each warp of the four computes its own 16 rows, when it waits for them.

Until then the result registers hold arrays of poison, which the wait fills in place. So a register can be moved, or be
the next product's accumulator, as ptxas allows, but whatever is computed from it is spoilt.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from tile_cuda.interpreter import spaces
from tile_cuda.interpreter.decoding import Instruction, Step, Table
from tile_cuda.interpreter.formats import TYPES, Array
from tile_cuda.interpreter.instructions import matrices
from tile_cuda.interpreter.state import ALL_LANES, POISON, Block, Fault, Warp
from tile_cuda.interpreter.tensor_maps import swizzled

_QUEUE = "wgmma"
_SWIZZLES = (0, 128, 64, 32)
_RESERVED_BITS = ~(0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62)
"""With the base offset, which only tiles that are not aligned to their swizzle need."""


@dataclass(frozen=True, slots=True)
class Descriptor:
    """Of a matrix in shared memory. All are in bytes."""

    start: int
    leading: int
    stride: int
    swizzle: int

    @classmethod
    def decode(cls, word: int) -> Descriptor:
        if word & _RESERVED_BITS:
            raise Fault(f"the descriptor {word:#018x} has a base offset or a reserved bit")
        start, leading, stride = (16 * (word >> shift & 0x3FFF) for shift in (0, 16, 32))
        return cls(start, leading, stride, _SWIZZLES[word >> 62])


@functools.lru_cache(256)
def addresses(descriptor: Descriptor, first: int, rows: int, depth: int, is_transposed: bool, size: int = 2) -> Array:
    """Of `depth` bytes along K, for some of A's rows or B's columns. If transposed, elements have `size` bytes."""
    row, byte = first + np.arange(rows)[:, None], np.arange(depth)
    width, leading, stride = descriptor.swizzle or 16, descriptor.leading, descriptor.stride
    if not is_transposed:
        offsets = row % 8 * width + row // 8 * stride + byte % width + byte // width * leading
    else:
        across, k = size * row + byte % size, byte // size
        if not descriptor.swizzle:
            leading, stride = stride, leading
        offsets = across % width + across // width * leading + k % 8 * width + k // 8 * stride
    return swizzled(descriptor.start + offsets, descriptor.swizzle)


class SharedOperand:
    """It may be read at any time from the issue to the wait, so a byte that changes in between is poison."""

    def __init__(self, block: Block, offsets: Array) -> None:
        spaces.check_shared(block, int(offsets.min()), int(offsets.max()) + 1)
        self._block, self._offsets = block, offsets
        self._at_issue = spaces.seen_by_engines(block, offsets)

    def read(self) -> Array:
        return np.where(self._block.shared[self._offsets] == self._at_issue, self._at_issue, np.uint8(POISON))


def _multiply(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    is_sparse, saturates = instruction.take("sp"), bool(instruction.take("satfinite"))
    n, k = map(int, instruction.take_matching(r"m64n(\d+)k(\d+)").groups())
    if len(instruction.types) != 3:
        raise instruction.unknown()
    d_type, a_type, b_type = instruction.types
    depth = k * TYPES[b_type].itemsize
    d, a, b, *rest = instruction.operands
    read_metadata = instruction.reader(rest.pop(0), "b32") if is_sparse else None
    selector = instruction.number(rest.pop(0)) if is_sparse else 0
    read_adds = instruction.uniform(rest.pop(0), "pred")
    flags = [instruction.number(operand) for operand in rest]
    sign = flags[0] * flags[1] if flags else 1
    a_is_transposed, b_is_transposed = map(bool, [0, 0, *flags[2:]][-2:])

    writes, read_d = instruction.writers(d), instruction.readers(d, "b32")
    read_a = instruction.readers(a, "b32") if a.startswith("{") else []
    read_a_descriptor = None if read_a else instruction.uniform(a, "b64")
    read_b_descriptor = instruction.uniform(b, "b64")

    def step(warp: Warp) -> None:
        matrices.require_all_lanes(warp)
        block = warp.block
        if warp.number // 4 * 4 + 4 > len(block.warps):
            raise Fault("a warpgroup needs four warps")
        left = None
        if read_a_descriptor:
            descriptor = Descriptor.decode(read_a_descriptor(warp))
            left = SharedOperand(block, addresses(descriptor, warp.number % 4 * 16, 16, 32, a_is_transposed))
        descriptor = Descriptor.decode(read_b_descriptor(warp))
        right = SharedOperand(block, addresses(descriptor, 0, n, depth, b_is_transposed))
        registers = [read(warp) for read in read_a]
        addend = [read(warp) for read in read_d] if read_adds(warp) else None
        metadata = read_metadata(warp) if read_metadata else None
        results = np.full((len(writes), 32), ALL_LANES, np.uint32)

        def complete() -> None:
            rows = left.read() if left else matrices.operand_rows(registers, 16)
            if metadata is not None:
                rows = matrices.expanded(rows, a_type, metadata, selector)
            product = sign * matrices.numbers(rows, a_type) @ matrices.numbers(right.read(), b_type).T
            if addend:
                product += matrices.accumulator(addend, d_type, 16)
            results[:] = matrices.accumulator_registers(product, d_type, saturates)

        for write, values in zip(writes, results, strict=True):
            write(warp, values)
        warp.groups[_QUEUE].open.append(complete)

    return step


def _fence(instruction: Instruction) -> Step:
    """It orders physical registers, which PTX does not show."""
    instruction.needs_whole_warp()
    return lambda warp: None


def _commit(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    return lambda warp: warp.groups[_QUEUE].commit()


def _wait(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    pending = instruction.number(instruction.operands[0])
    return lambda warp: warp.groups[_QUEUE].wait(pending)


TABLE: Table = {
    "wgmma.mma_async": _multiply,
    "wgmma.fence": _fence,
    "wgmma.commit_group": _commit,
    "wgmma.wait_group": _wait,
}
