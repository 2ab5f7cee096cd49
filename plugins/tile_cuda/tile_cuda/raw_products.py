"""The tensor cores' instructions in `T`, one for one, on registers and descriptors that the author arranges.

Each is a row of a chip's tables, so a chip without that row refuses it.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from tile_cuda import mma, ptx, wgmma
from tilelang_core import dialect, ir
from tilelang_core.dialect import Buffer, Scalar, Value, constant, converted, emit, invalid, unsupported

_TYPES = {
    **{"fp16": ir.FLOAT16, "bf16": ir.BFLOAT16, "fp32": ir.FLOAT32, "tf32": ir.FLOAT32, "fp64": ir.FLOAT64},
    **{"e4m3": ir.FLOAT8_E4M3, "e5m2": ir.FLOAT8_E5M2, "int8": ir.INT8, "uint8": ir.UINT8, "int32": ir.INT32},
}
_SWIZZLES = (0, 128, 64, 32)
"""In bytes, for each `layout_type_` of a descriptor."""
_ANY_WGMMA = "wgmma.k16.f32.f16.f16"
"""The row that stands for the instructions which all of them need."""
_WORD_BITS = 32


def for_row(operation: ir.Operation, row: str) -> ir.Operation:
    return dataclasses.replace(operation, row=row)


def pointer(value: Buffer | Value, memory: str, what: str) -> ir.Address:
    address = value.data.expr if isinstance(value, Buffer) else getattr(value, "expr", None)
    if not isinstance(address, ir.Address) or address.buffer.memory != memory or not address.indices:
        raise invalid(f"{what} must point into {memory} memory.", f"Pass T.access_ptr or .data of a {memory} buffer.")
    return address


def _registers(array: Value, offset: Scalar, bits: int, mode: ir.Mode, what: str) -> ir.Address:
    """So many bits of a local buffer, from `offset` of its own elements past a pointer."""
    start = pointer(array, ir.LOCAL, what)
    buffer = start.buffer
    position = ir.flatten(start.indices, buffer.shape) + dialect.index(offset)
    count = bits // buffer.dtype.bits
    if not 0 <= (ir.as_int(position) or 0) <= ir.as_ints([buffer.size])[0] - count:
        raise invalid(f"{what} takes {count} elements of {buffer.name}, and passes its end.", "Make it longer.")
    return ir.Address(buffer, ir.unflatten(position, buffer.shape), mode, count)


def _shape(text: str) -> tuple[int, int, int]:
    if not (found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", text)):
        raise invalid(f"{text!r} is not an instruction's shape.", 'Write it like "m16n8k16".')
    return int(found[1]), int(found[2]), int(found[3])


def _types(*names: str) -> list[ir.DType]:
    for name in names:
        if name not in _TYPES:
            raise unsupported(f"No product of {name!r} is supported.", f"Use one of {', '.join(_TYPES)}.")
    return [_TYPES[name] for name in names]


def ptx_mma(
    dtype: object,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Value,
    a_index: Scalar,
    multiplicand_b: Value,
    b_index: Scalar,
    accumulator: Value,
    c_index: Scalar,
    saturate: bool = False,
) -> None:
    """One `mma.sync` by a whole warp. Each operand is a pointer into a local buffer, and an offset in its elements."""
    (m, n, k), (a, b, c) = _shape(shape), _types(A_dtype, B_dtype, C_dtype)
    if (A_layout, B_layout) != ("row", "col") or saturate:
        raise unsupported('T.ptx_mma takes only the layouts "row" and "col", and does not saturate.', "Use T.gemm.")
    operands = (
        _registers(accumulator, c_index, m * n * c.bits // ptx.WARP, "rw", "C"),
        _registers(multiplicand_a, a_index, m * k * a.bits // ptx.WARP, "r", "A"),
        _registers(multiplicand_b, b_index, n * k * b.bits // ptx.WARP, "r", "B"),
    )
    emit(ir.Call(for_row(mma.dense_operation((m, n, k), a, b, c), f"mma.{shape}.{mma.type_suffix(a, b, c)}"), operands))


def _move_matrices(loads: bool, transposed: Scalar, count: Scalar, tile: Value, registers: Value) -> None:
    matrices = constant(count, "The number of matrices")
    if matrices not in (1, 2, 4):
        raise invalid(f"One instruction cannot move {matrices} matrices.", "Move 1, 2 or 4.")
    operation = mma.move_operation(loads, matrices, bool(constant(transposed, "trans")))
    row = pointer(tile, ir.SHARED, "A matrix's row")
    row = ir.Address(row.buffer, row.indices, "r" if loads else "w")
    words = _registers(registers, 0, matrices * _WORD_BITS, "w" if loads else "r", "The instruction")
    emit(ir.Call(for_row(operation, operation.name), (words, row) if loads else (row, words)))


def ptx_ldmatrix(trans: bool, num: int, src_access_ptr: Value, dst_access_ptr: Value) -> None:
    """One `ldmatrix` of `num` matrices by a whole warp. Each lane names a row in shared memory, and gets registers."""
    _move_matrices(True, trans, num, src_access_ptr, dst_access_ptr)


def _stmatrix(trans: Scalar, num: Scalar, row: Value, *words: Scalar | str) -> None:
    values = [word for word in words if not isinstance(word, str)]
    if len(values) != constant(num, "num") or any(isinstance(word, str) and word != "m8n8" for word in words):
        raise invalid("tl.ptx_stmatrix takes one word for each matrix of 8 by 8.", "Pass `num` words.")
    registers = dialect.allocate((len(values),), ir.UINT32, ir.LOCAL)
    for position, value in enumerate(values):
        emit(ir.Store(registers.node, ir.as_exprs([position]), converted(value, ir.UINT32)))
    _move_matrices(False, trans, num, row, registers.data)


def _pack_halves(low: Value, high: Value) -> Value:
    if {low.expr.dtype.bits, high.expr.dtype.bits} != {16}:
        raise invalid("tl.pack_b16 joins two values of 16 bits.", "Cast them first.")
    first, second = (ir.cast(ir.apply("reinterpret", half.expr, dtype=ir.UINT16), ir.UINT32) for half in (low, high))
    return Value(ir.binary("bitor", first, ir.binary("shl", second, 16)))


def alloc_wgmma_desc(dtype: object = "uint64") -> Buffer:
    """A variable for the descriptor of a `wgmma` operand in shared memory."""
    # Offsets change only the first of its two words.
    return dialect.allocate((2,), ir.UINT32, ir.LOCAL)


def _words(descriptor: Buffer | Value) -> ir.Buffer:
    buffer = pointer(descriptor, ir.LOCAL, "A descriptor").buffer
    if buffer.dims != (2,) or buffer.dtype != ir.UINT32:
        raise invalid(f"{buffer.name} is not a descriptor.", "Make one with T.alloc_wgmma_desc.")
    return buffer


def initialize_wgmma_descriptor(
    descriptor: Buffer,
    start_address: Value,
    layout_type_: int = 0,
    leading_byte_offset: int = 0,
    stride_byte_offset: int = 0,
) -> None:
    """Points a descriptor at shared memory. Both offsets count 16 bytes.

    `layout_type_` is 0 for no swizzle, and 1, 2 or 3 for one of 128, 64 or 32 bytes.
    """
    if (kind := constant(layout_type_, "layout_type_")) not in range(len(_SWIZZLES)):
        raise invalid(f"A descriptor has no layout type {kind}.", "Use 0, 1, 2 or 3.")
    start, words = pointer(start_address, ir.SHARED, "A descriptor"), _words(descriptor)
    offsets = (16 * constant(each, "A descriptor's offset") for each in (leading_byte_offset, stride_byte_offset))
    arguments = ir.Address(start.buffer, start.indices, "r", 0), *ir.as_exprs([*offsets, _SWIZZLES[kind], 0])
    bits = ir.Var("descriptor", ir.UINT64)
    # No product names the tile, so this stands for their reading it.
    emit(ir.Call(for_row(wgmma.DESCRIPTOR, _ANY_WGMMA), arguments, bits, engine=wgmma.ENGINE))
    emit(ir.Store(words, (ir.ZERO,), ir.cast(bits, ir.UINT32)))
    emit(ir.Store(words, (ir.ONE,), ir.cast(ir.binary("shr", bits, _WORD_BITS), ir.UINT32)))


def increase_descriptor_offset(descriptor: Buffer, offset: Scalar) -> None:
    """Moves a descriptor on by `offset` bytes."""
    words = _words(descriptor)
    emit(ir.Store(words, (ir.ZERO,), words[0] + ir.binary("shr", converted(offset, ir.UINT32), 4)))


def _described(descriptor: Value, sixteens: Scalar) -> ir.Expr:
    words = _words(descriptor)
    low, high = (ir.cast(word, ir.UINT64) for word in (words[0] + converted(sixteens, ir.UINT32), words[1]))
    return ir.binary("bitor", low, ir.binary("shl", high, _WORD_BITS))


def warpgroup_arrive() -> None:
    """`wgmma.fence`, which goes between the threads' uses of registers and the products that use them."""
    emit(ir.Call(for_row(wgmma.FENCE, _ANY_WGMMA)))


def _start_product(
    shape: str,
    types: tuple[str, str, str],
    forms: str,
    operands: tuple[ir.Expr, ir.Expr],
    result: tuple[Value, Scalar],
    scales: tuple[Scalar, Scalar, Scalar],
) -> None:
    (m, n, k), (a, b, c) = _shape(shape), _types(*types)
    if m != 64 or n not in range(8, 257, 8) or (c == ir.INT32 and n > 32 and n % 16):
        raise invalid(f"wgmma has no shape {shape}.", "Use 64 rows, and a multiple of 8 columns up to 256.")
    if a.bits != 16 and not set(forms) <= {"r", "k"}:
        raise invalid(f"wgmma cannot transpose {a}.", "Store both operands with K last.")
    keeps_a, keeps_b = (bool(constant(scale, "An operand's scale")) for scale in scales[1:])
    if c == ir.INT32 and not (keeps_a and keeps_b):
        raise invalid("wgmma cannot negate integers.", "Pass True for both scales.")
    operation = wgmma.product(n, k, a, b, c, forms, sparse=False, negated=keeps_a != keeps_b)
    operation = for_row(operation, f"wgmma.k{k}.{mma.type_suffix(a, b, c)}")
    registers = _registers(*result, m * n * c.bits // ptx.WARPGROUP, "rw", "C")
    emit(ir.Call(operation, (registers, *operands, dialect.truth(scales[0])), engine=wgmma.ENGINE))


def ptx_wgmma_ss(
    dtype: object,
    wgmma_prefix: str,
    a_is_k_major: bool,
    b_is_k_major: bool,
    a_dtype_abbrv: str,
    b_dtype_abbrv: str,
    accum_dtype_abbrv: str,
    A_desc: Value,
    A_offset: Scalar,
    B_desc: Value,
    B_offset: Scalar,
    C_data: Value,
    C_offset: Scalar,
    scale_out: Scalar,
    scale_in_a: Scalar,
    scale_in_b: Scalar,
) -> None:
    """Starts one `wgmma` on two descriptors, whose offsets count 16 bytes. It adds to `C` if `scale_out`.

    An operand whose `scale_in` is false is negated. `T.warpgroup_arrive` goes before a run of these, and
    `T.warpgroup_commit_batch` after it.
    """
    _start_product(
        wgmma_prefix,
        (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv),
        ("k" if a_is_k_major else "m") + ("k" if b_is_k_major else "n"),
        (_described(A_desc, A_offset), _described(B_desc, B_offset)),
        (C_data, C_offset),
        (scale_out, scale_in_a, scale_in_b),
    )


def ptx_wgmma_rs(
    dtype: object,
    wgmma_prefix: str,
    b_is_k_major: bool,
    a_dtype_abbrv: str,
    b_dtype_abbrv: str,
    accum_dtype_abbrv: str,
    A_buf: Value,
    A_offset: Scalar,
    B_desc: Value,
    B_offset: Scalar,
    C_data: Value,
    C_offset: Scalar,
    scale_out: Scalar,
    scale_in_a: Scalar,
    scale_in_b: Scalar,
) -> None:
    """`T.ptx_wgmma_ss`, with `A` in four registers of a local buffer."""
    _start_product(
        wgmma_prefix,
        (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv),
        "rk" if b_is_k_major else "rn",
        (_registers(A_buf, A_offset, 4 * _WORD_BITS, "r", "A"), _described(B_desc, B_offset)),
        (C_data, C_offset),
        (scale_out, scale_in_a, scale_in_b),
    )


NAMES: dict[str, Any] = {
    "alloc_wgmma_desc": alloc_wgmma_desc,
    "call_intrin.tl.pack_b16": _pack_halves,
    "call_intrin.tl.ptx_stmatrix": _stmatrix,
    "increase_descriptor_offset": increase_descriptor_offset,
    "initialize_wgmma_descriptor": initialize_wgmma_descriptor,
    "ptx_ldmatrix": ptx_ldmatrix,
    "ptx_mma": ptx_mma,
    "ptx_wgmma_rs": ptx_wgmma_rs,
    "ptx_wgmma_ss": ptx_wgmma_ss,
    "warpgroup_arrive": warpgroup_arrive,
}
