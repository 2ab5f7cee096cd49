"""A warp's matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction, Pointer, expand_sparse, multiply_add

WARP = 32
TYPES = {
    "f16": ir.FLOAT16,
    "bf16": ir.BFLOAT16,
    "tf32": ir.FLOAT32,
    "f32": ir.FLOAT32,
    "f64": ir.FLOAT64,
    "e4m3": ir.FLOAT8_E4M3,
    "e5m2": ir.FLOAT8_E5M2,
    "s8": ir.INT8,
    "u8": ir.UINT8,
    "s32": ir.INT32,
}
_FAMILIES = {"e4m3": "fp8", "e5m2": "fp8", "s8": "int8", "u8": "int8"}
_ACCUMULATORS = {"f16": "f16 f32", "bf16": "f32", "tf32": "f32", "fp8": "f16 f32", "int8": "s32", "f64": "f64"}
_SHAPES = {
    "f16": {(16, 8), (16, 16)},
    "bf16": {(16, 8), (16, 16)},
    "tf32": {(16, 4), (16, 8)},
    "fp8": {(16, 16), (16, 32)},
    "int8": {(8, 16), (16, 16), (16, 32)},
    "f64": {(8, 4), (16, 4), (16, 8), (16, 16)},
}
"""M and K. N is always 8."""
_SCALED_FORMS = {("32", "fp8", "1", "ue8m0"), ("64", "e2m1", "2", "ue8m0"), ("64", "e2m1", "4", "ue4m3")}
"""K, the inputs, and the number and type of a row's scales."""
_NARROW_FLOATS = {
    **dict.fromkeys(("e4m3", "ue4m3"), ml_dtypes.float8_e4m3fn),
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
_FLOAT8_SUM_BITS = 13
"""After the leading one."""
_NO_EXPONENT = -300

_GROUP, _IN_GROUP = np.divmod(np.arange(WARP)[:, None], 4)


def input_family(instruction: Instruction, c: str, a: str, b: str) -> str:
    family = _FAMILIES.get(a, a)
    if family != _FAMILIES.get(b, b) or c not in _ACCUMULATORS.get(family, "").split():
        instruction.fail("PTX has no such combination of types")
    return family


def _per_register(kind: str) -> int:
    return max(4 // TYPES[kind].bytes, 1)


@functools.cache
def a_elements(m: int, k: int, kind: str) -> Any:
    """The row-major position in A of each lane's elements. Registers go down by 8 rows, then along K."""
    packed = _per_register(kind)
    register, within = np.divmod(np.arange(m * k // WARP), packed)
    along, down = np.divmod(register, m // 8)
    return ((_GROUP + 8 * down) * k + (4 * along + _IN_GROUP) * packed + within).ravel()


@functools.cache
def _b_elements(k: int, kind: str) -> Any:
    packed = _per_register(kind)
    register, within = np.divmod(np.arange(k * 8 // WARP), packed)
    return (((4 * register + _IN_GROUP) * packed + within) * 8 + _GROUP).ravel()


@functools.cache
def c_elements(m: int, n: int) -> Any:
    """Pairs of neighbours go down by 8 rows, then along by 8 columns."""
    pair, within = np.divmod(np.arange(m * n // WARP), 2)
    along, down = np.divmod(pair, m // 8)
    return ((_GROUP + 8 * down) * n + 8 * along + 2 * _IN_GROUP + within).ravel()


def as_input(values: Any, kind: str) -> Any:
    """TF32 ignores the low 13 bits of a float32."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) if kind == "tf32" else values


def lossy_float8_sum(a: Any, b: Any, c: Any) -> Any:
    """`c + a @ b` as Hopper's `wgmma` sums float8: all terms, and the result, are cut to 14 bits of the largest."""
    wide_a, wide_b, wide_c = (values.astype(np.float64) for values in (a, b, c))
    # A product is not normalised, so its exponent is the sum of its factors'.
    exponents = (_exponent(a)[..., None] + _exponent(b)[..., None, :, :]).max(axis=-2)
    unit = np.ldexp(1.0, np.maximum(exponents, _exponent(c)) - _FLOAT8_SUM_BITS)
    products = wide_a[..., None] * wide_b[..., None, :, :]
    total = (np.trunc(products / unit[..., None, :]).sum(axis=-2) + np.trunc(wide_c / unit)) * unit
    last_place = np.ldexp(1.0, _exponent(total.astype(np.float32)) - _FLOAT8_SUM_BITS)
    return (np.trunc(total / last_place) * last_place).astype(np.float32)


def _exponent(values: Any) -> Any:
    """What the exponent field says. A zero's is below any other."""
    exponent = np.frexp(values.astype(np.float32))[1] - 1
    least = ml_dtypes.finfo(values.dtype).minexp  # type: ignore[no-untyped-call]
    return np.where(values == 0, _NO_EXPONENT, np.maximum(exponent, least))


def gather(registers: Pointer, kind: str, elements: Any, columns: int) -> Any:
    """Each warp's matrix."""
    held = registers.read(len(elements) // WARP, TYPES[kind]).reshape(-1, len(elements))
    matrices = np.empty_like(held)
    matrices[:, elements] = held
    return as_input(matrices, kind).reshape(len(held), -1, columns)


def scatter(registers: Pointer, elements: Any, matrices: Any) -> None:
    registers.write(matrices.reshape(-1, len(elements)).take(elements, axis=1))


def _mma(instruction: Instruction, c: Pointer, a: Pointer, b: Pointer) -> None:
    m, k = map(int, instruction.fields[:2])
    c_kind, a_kind, b_kind = instruction.fields[2:]
    if (m, k) not in _SHAPES[input_family(instruction, c_kind, a_kind, b_kind)]:
        instruction.fail("PTX has no such shape for these types")
    instruction.converge(WARP)
    left, right = gather(a, a_kind, a_elements(m, k, a_kind), k), gather(b, b_kind, _b_elements(k, b_kind), 8)
    old = gather(c, c_kind, c_elements(m, 8), 8)
    scatter(c, c_elements(m, 8), multiply_add(left, right, old, TYPES[c_kind]))


def _volta_mma(instruction: Instruction, c: Pointer, a: Pointer, b: Pointer) -> None:
    """Lanes 4q to 4q + 3 and those 16 later do product q. Here the four are stacked, as 32 rows."""
    a_order, b_order, kind = instruction.fields
    instruction.converge(WARP)
    lane, i = np.arange(WARP)[:, None], np.arange(8)
    top, later = lane // 4 % 4 * 8, lane // 16 * 4

    def lines(registers: Pointer, is_along_k: bool) -> Any:
        """A's rows, or B's columns."""
        line, k = (lane % 4, i[:4]) if is_along_k else (i[:4], lane % 4)
        return gather(registers, "f16", ((top + later + line) * 4 + k).ravel(), 4).reshape(-1, 8, 4)

    row, column = (lane % 4, i) if kind == "f16" else ((lane & 1) + (i & 2), (i & 4) + (lane & 2) + (i & 1))
    elements = ((top + later + row) * 8 + column).ravel()
    left, right = lines(a, a_order == "row"), lines(b, b_order == "col").swapaxes(1, 2)
    scatter(c, elements, multiply_add(left, right, gather(c, kind, elements, 8).reshape(-1, 8, 8), TYPES[kind]))


def _scaled_mma(instruction: Instruction, c: Pointer, a: Pointer, b: Pointer, of_a: Any, of_b: Any) -> None:
    """With selectors of 0, lanes 4g and 4g + 1 have the scales of rows g and g + 8, and lane 4g those of column g."""
    k, a_kind, b_kind, count, scale_kind = instruction.fields
    family = _FAMILIES.get(a_kind, a_kind)
    if (k, family, count, scale_kind) not in _SCALED_FORMS or _FAMILIES.get(b_kind, b_kind) != family:
        instruction.fail("PTX has no such block-scaled form")
    warps = instruction.converge(WARP)

    def scaled(lines: Any, kind: str, words: Any, lanes: Any) -> Any:
        """The bytes of A's rows or B's columns, as numbers times their scales."""
        if kind == "e2m1":
            lines = np.stack([lines & 15, lines >> 4], axis=-1).reshape(*lines.shape[:-1], -1)
        values = np.ascontiguousarray(lines).view(_NARROW_FLOATS[kind]).astype(np.float64)
        given = np.broadcast_to(words, warps * WARP).reshape(warps, WARP)[:, lanes, None]
        octets = (given >> 8 * np.arange(int(count)) & (127 if scale_kind == "ue4m3" else 255)).astype(np.uint8)
        return values * octets.view(_NARROW_FLOATS[scale_kind]).astype(np.float64).repeat(int(k) // int(count), axis=-1)

    rows = np.arange(16)
    left = scaled(gather(a, "u8", a_elements(16, 32, "u8"), 32), a_kind, of_a, rows % 8 * 4 + rows // 8)
    right = scaled(gather(b, "u8", _b_elements(32, "u8"), 8).swapaxes(1, 2), b_kind, of_b, rows[:8] * 4)
    total = gather(c, "f32", c_elements(16, 8), 8) + left @ right.swapaxes(1, 2)
    scatter(c, c_elements(16, 8), total.astype(np.float32))


def with_zeros(instruction: Instruction, kept: Any, metadata: Pointer) -> Any:
    """Each warp's 16 rows of a sparse A in full, for the sparsity selector 0."""
    # By warp, group of four lanes, lane of that group, and half of its register.
    halves = metadata.read(2, ir.UINT16).reshape(-1, 8, 4, 2)
    if kept.itemsize == 1:
        # Even lanes describe the group's row and odd ones that 8 below. The first two take the first half of K.
        upper, lower = (halves[:, :, parity::2].reshape(-1, 8, 4) for parity in (0, 1))
    else:
        # The first two lanes each take half of K: the group's row in their low bits, and that 8 below in the high.
        upper, lower = halves[:, :, :2, 0], halves[:, :, :2, 1]
    words = np.concatenate([upper, lower], axis=1)
    return expand_sparse(kept, words.reshape(*kept.shape[:-1], -1), instruction.fail)


def _sparse_mma(instruction: Instruction, c: Pointer, a: Pointer, b: Pointer, metadata: Pointer) -> None:
    k = int(instruction.fields[0])
    c_kind, a_kind, b_kind = instruction.fields[1:]
    if input_family(instruction, c_kind, a_kind, b_kind) == "f64" or k * TYPES[a_kind].bytes != 64:
        instruction.fail("only the deeper of PTX's two sparse shapes is modelled")
    instruction.converge(WARP)
    left = with_zeros(instruction, gather(a, a_kind, a_elements(16, k // 2, a_kind), k // 2), metadata)
    right, old = gather(b, b_kind, _b_elements(k, b_kind), 8), gather(c, c_kind, c_elements(16, 8), 8)
    scatter(c, c_elements(16, 8), multiply_add(left, right, old, TYPES[c_kind]))


def _split_mma(instruction: Instruction, c: Pointer, a: Pointer, b: Pointer) -> None:
    """The helper that multiplies float32 as three TF32 products."""
    instruction.converge(WARP)
    a_whole, a_high, a_low = _parts(gather(a, "f32", a_elements(16, 8, "tf32"), 8))
    b_whole, b_high, b_low = _parts(gather(b, "f32", _b_elements(8, "tf32"), 8))
    total = gather(c, "f32", c_elements(16, 8), 8)
    for left, right in ((a_low, b_high), (a_high, b_low), (a_whole, b_whole)):
        total = multiply_add(left, right, total, ir.FLOAT32)
    scatter(c, c_elements(16, 8), total)


def _parts(values: Any) -> tuple[Any, Any, Any]:
    finite = np.where(np.abs(values) < float.fromhex("0x1.ffep127"), values, np.float32(0))
    high = as_input((finite.view(np.uint32) + np.uint32(0x1000)).view(np.float32), "tf32")
    low = finite - high
    return as_input(values - low, "tf32"), high, as_input(low, "tf32")


@functools.cache
def _row_elements(count: int, transposed: bool) -> Any:
    """The position of each lane's 16-bit elements among `count` 8×8 matrices, a register for each."""
    matrix, within = np.divmod(np.arange(2 * count), 2)
    along = 2 * _IN_GROUP + within
    return (64 * matrix + (8 * along + _GROUP if transposed else 8 * _GROUP + along)).ravel()


def _move_matrices(instruction: Instruction, dst: Pointer, src: Pointer) -> None:
    direction, count, transposed = instruction.fields
    elements = _row_elements(int(count), bool(transposed))
    addressing = instruction.threads % WARP < 8 * int(count)
    warps = instruction.converge(WARP)
    if direction == "ld":
        scatter(dst, elements, src.where(addressing).read(8, ir.UINT16, alignment=16))
    else:
        rows = np.empty((warps, len(elements)), np.uint16)
        rows[:, elements] = src.read(2 * int(count), ir.UINT16).reshape(warps, -1)
        dst.where(addressing).write(rows, alignment=16)
    instruction.converge(WARP)


MEANINGS: dict[str, Any] = {
    "mma_m16n8k8_split_f32": _split_mma,
    r"mma_m8n8k4_(row|col)_(row|col)_(f16|f32)": _volta_mma,
    r"mma_scaled_m16n8k(\d+)_f32_([^_]+)_([^_]+)_(\d)x_([^_]+)": _scaled_mma,
    r"mma_m(\d+)n8k(\d+)_([^_]+)_([^_]+)_([^_]+)": _mma,
    r"mma_sp_m16n8k(\d+)_([^_]+)_([^_]+)_([^_]+)": _sparse_mma,
    r"(ld|st)matrix_x([124])(_trans)?": _move_matrices,
}
