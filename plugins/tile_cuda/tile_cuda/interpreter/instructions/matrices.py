"""A warp's matrix instructions: `mma`, `ldmatrix` and `stmatrix`.

All are built of 8 by 4 registers, in which lane `4 * g + t` has part `t` of row `g`. Sums are rounded once for each
instruction, so the bits that tensor cores drop from them are not modelled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from tile_cuda.interpreter import spaces
from tile_cuda.interpreter.decoding import Instruction, Reader, Step, Table
from tile_cuda.interpreter.formats import TYPES, Array
from tile_cuda.interpreter.instructions.conversions import TF32_DROPPED_BITS
from tile_cuda.interpreter.instructions.memory import rows_of
from tile_cuda.interpreter.state import LANES, Fault, Warp


def numbers(octets: Array, kind: str) -> Array:
    """Rows of an operand's bytes, as float64."""
    octets = np.ascontiguousarray(octets)
    if kind == "e2m1":
        nibbles = np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(octets), -1)
        return np.asarray(nibbles.view(ml_dtypes.float4_e2m1fn), np.float64)
    if kind == "tf32":
        octets = octets.view(np.uint32) >> TF32_DROPPED_BITS << TF32_DROPPED_BITS
    return octets.view(TYPES[kind]).astype(np.float64)


def operand_rows(registers: Sequence[Array], rows: int) -> Array:
    """The bytes of A's rows, or of B's columns. Registers go down the rows first, and then along K."""
    octets = np.stack(registers).view(np.uint8).reshape(-1, rows, 4 * registers[0].itemsize)
    return octets.transpose(1, 0, 2).reshape(rows, -1)


def accumulator(registers: Sequence[Array], kind: str, rows: int) -> Array:
    """As a matrix. A lane has two neighbours in each 8 by 8 piece, and pieces go down the rows first."""
    elements = np.stack(registers, axis=1).view(TYPES[kind]).reshape(8, 4, -1, rows // 8, 2)
    return elements.transpose(3, 0, 2, 1, 4).reshape(rows, -1).astype(np.float64)


def accumulator_registers(matrix: Array, kind: str, saturates: bool = False) -> Array:
    """The reverse, with a row for each register."""
    if kind == "s32":
        matrix = (np.clip(matrix, -(2**31), 2**31 - 1) if saturates else matrix).astype(np.int64)
    pieces = matrix.astype(TYPES[kind]).reshape(len(matrix) // 8, 8, -1, 4, 2)
    elements = np.ascontiguousarray(pieces.transpose(1, 3, 2, 0, 4)).reshape(32, -1)
    return elements.view(TYPES[register_type(kind)]).T


def register_type(kind: str) -> str:
    return "b64" if kind == "f64" else "b32"


def expanded(kept: Array, kind: str, metadata: Array, selector: int) -> Array:
    """The bytes of 16 sparse rows, with their zeros. Two bits place each unit among four. TF32 takes two units."""
    unit = min(2, TYPES[kind].itemsize)
    units = np.ascontiguousarray(kept).view(f"u{unit}")
    places: Array = (metadata[:, None] >> np.arange(0, 32, 2) & 3).reshape(8, 4, 16)
    givers = units.shape[1] // 8  # So many of a row's four lanes hold metadata.
    if (selector + 1) * givers > 4:
        raise Fault(f"the sparsity selector cannot be {selector}")
    places = places[:, selector * givers : (selector + 1) * givers]
    # With 8-bit elements, lanes take turns at rows g and g + 8. Otherwise each has half a word for either.
    places = places.reshape(8, -1, 2, 16 if unit == 1 else 8).transpose(2, 0, 1, 3).reshape(16, -1)
    dense = np.zeros((16, 2 * units.shape[1]), units.dtype)
    np.put_along_axis(dense, np.arange(units.shape[1]) // 2 * 4 + places, units, axis=1)
    return dense.view(np.uint8)


def require_all_lanes(warp: Warp) -> None:
    if not warp.active.are_all:
        raise Fault("a matrix instruction needs all 32 lanes")


def _multiply(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    is_sparse = instruction.take("sp", "sp::ordered_metadata")
    m, k = map(int, instruction.take_matching(r"m(8|16)n8k(\d+)").groups())
    if (m, k) == (8, 4) and "f16" in instruction.types:
        return _multiply_by_quads(instruction)
    instruction.take_matching("row")
    instruction.take_matching("col")
    if not is_sparse and instruction.take("block_scale"):
        return _multiply_with_scales(instruction, k)
    saturates = bool(instruction.take("satfinite"))
    if len(instruction.types) != 4:
        raise instruction.unknown()
    d_type, a_type, b_type, c_type = instruction.types
    d, a, b, c, *sparsity = instruction.operands
    writes = instruction.writers(d)
    reads = [instruction.readers(operand, register_type(d_type)) for operand in (a, b, c)]
    read_metadata = instruction.reader(sparsity[0], "b32") if is_sparse else None
    selector = instruction.number(sparsity[1]) if is_sparse else 0

    def step(warp: Warp) -> None:
        require_all_lanes(warp)
        left, right, addend = ([read(warp) for read in each] for each in reads)
        rows = operand_rows(left, m)
        if read_metadata:
            rows = expanded(rows, a_type, read_metadata(warp), selector)
        product = numbers(rows, a_type) @ numbers(operand_rows(right, 8), b_type).T
        results = accumulator_registers(product + accumulator(addend, c_type, m), d_type, saturates)
        for write, values in zip(writes, results, strict=True):
            write(warp, values)

    return step


def _multiply_with_scales(instruction: Instruction, k: int) -> Step:
    """A selector picks the bytes of a scale register, and which of a row's four lanes give them."""
    instruction.take_matching("kind::(mxf8f6f4|mxf4|mxf4nvf4)")
    count = int(instruction.take_matching("scale_vec::([124])X")[1])
    is_e8m0 = instruction.take_matching("ue8m0|ue4m3")[0] == "ue8m0"
    kinds = [instruction.take_matching("e2m1")[0] for _ in "ab"] if k == 64 else instruction.types[1:-1]
    if len(kinds) != 2:
        raise instruction.unknown("these types")
    d, a, b, c, of_a, a_selector, of_b, b_selector = instruction.operands
    writes = instruction.writers(d)
    reads = [instruction.readers(operand, "b32") for operand in (a, b, c)]

    def scales(register: str, selector: str, rows: int) -> Callable[[Warp], Array]:
        read = instruction.reader(register, "b32")
        read_byte, read_thread = instruction.readers(selector, "u16")

        def values(warp: Warp) -> Array:
            byte, first = int(read_byte(warp)[0]), int(read_thread(warp)[0]) * rows // 8
            words = read(warp).reshape(8, 4)[:, first : first + rows // 8].T
            octets = np.ascontiguousarray(words).view(np.uint8).reshape(rows, 4)[:, byte : byte + count]
            factors = np.where(octets == 255, np.nan, 2 ** (octets - 127.0)) if is_e8m0 else numbers(octets, "e4m3")
            return factors.repeat(k // count, axis=1)

        return values

    a_scales, b_scales = scales(of_a, a_selector, 16), scales(of_b, b_selector, 8)

    def step(warp: Warp) -> None:
        require_all_lanes(warp)
        left, right, addend = ([read(warp) for read in each] for each in reads)
        rows = numbers(operand_rows(left, 16), kinds[0]) * a_scales(warp)
        columns = numbers(operand_rows(right, 8), kinds[1]) * b_scales(warp)
        results = accumulator_registers(rows @ columns.T + accumulator(addend, "f32", 16), "f32")
        for write, values in zip(writes, results, strict=True):
            write(warp, values)

    return step


def _multiply_by_quads(instruction: Instruction) -> Step:
    """Volta's. Lane `16 * h + 4 * q + t` works on half `h` of product `q`."""
    a_order, b_order = (instruction.take_matching("row|col")[0] for _ in "ab")
    d_type, *_, c_type = instruction.types
    if d_type != c_type:
        raise instruction.unknown("two types of accumulator")
    d, *operands = instruction.operands
    writes, reads = instruction.writers(d), [instruction.readers(operand, "b32") for operand in operands]
    # The axes of the result's product, row and column, among those of h, q, the bits of t, and the bits of an element.
    order = (1, 0, 2, 3, 4, 5, 6) if d_type == "f16" else (1, 0, 5, 3, 4, 2, 6)

    def lines(warp: Warp, registers: list[Reader], is_along_k: bool) -> Array:
        held = numbers(rows_of(warp, registers), "f16").reshape(2, 4, 4, 4)
        return held.transpose((1, 0, 2, 3) if is_along_k else (1, 0, 3, 2)).reshape(4, 8, 4)

    def step(warp: Warp) -> None:
        require_all_lanes(warp)
        products = lines(warp, reads[0], a_order == "row") @ lines(warp, reads[1], b_order == "col").swapaxes(1, 2)
        by_lane = products.reshape(4, *[2] * 6).transpose(np.argsort(order)).reshape(32, 8)
        results = (by_lane + numbers(rows_of(warp, reads[2]), c_type)).astype(TYPES[d_type]).view(np.uint32)
        for write, values in zip(writes, results.T, strict=True):
            write(warp, values)

    return step


def _move_matrices(instruction: Instruction) -> Step:
    """Lane `8 * i + r` gives the address of row `r` of matrix `i`."""
    instruction.needs_whole_warp()
    instruction.take_matching("m8n8")
    count = int(instruction.take_matching("x([124])")[1])
    transposes, space = instruction.take("trans"), instruction.space()
    loads = instruction.name == "ldmatrix"
    registers, location = instruction.operands if loads else reversed(instruction.operands)
    address, givers = instruction.address(location, space), LANES[: 8 * count]

    def oriented(matrices: Array) -> Array:
        halves = np.ascontiguousarray(matrices).view(np.uint16).reshape(count, 8, 8)
        return np.ascontiguousarray(halves.transpose(0, 2, 1)) if transposes else halves

    def load(warp: Warp) -> None:
        require_all_lanes(warp)
        matrices = oriented(spaces.load(warp, space, address(warp), givers, 16)[: 8 * count])
        for write, values in zip(writes, matrices.view(np.uint32).reshape(count, 32), strict=True):
            write(warp, values)

    def store(warp: Warp) -> None:
        require_all_lanes(warp)
        matrices = oriented(rows_of(warp, reads).view(np.uint32).T)
        spaces.store(warp, space, address(warp), givers, matrices.view(np.uint8).reshape(-1, 16))

    writes = instruction.writers(registers) if loads else []
    reads = [] if loads else instruction.readers(registers, "b32")
    return load if loads else store


TABLE: Table = {"mma": _multiply, "ldmatrix": _move_matrices, "stmatrix": _move_matrices}
