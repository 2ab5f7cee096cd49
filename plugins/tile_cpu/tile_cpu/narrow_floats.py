"""Conversions between float32 and the floats that processors lack, as integer arithmetic on their codes."""

from __future__ import annotations

import math

from tile_cpu.maths import bits_of, from_bits
from tilelang_core import ir

_FORMATS: dict[str, tuple[int, int, int | None]] = {
    # mantissa bits, exponent bias, and the code of NaN
    ir.FLOAT8_E4M3: (3, 7, 0x7F),
    ir.FLOAT8_E5M2: (2, 15, 0x7F),
    ir.FLOAT8_E4M3FNUZ: (3, 8, 0x80),
    ir.FLOAT8_E5M2FNUZ: (2, 16, 0x80),
    ir.FLOAT4_E2M1: (1, 1, None),
}


def _unsigned(dtype: ir.DType) -> ir.DType:
    return ir.as_dtype(f"uint{dtype.bits}")


def widen(value: ir.Expr) -> ir.Expr:
    dtype = value.dtype
    code = ir.cast(ir.apply("reinterpret", value, dtype=_unsigned(dtype)), ir.INT32)
    if dtype == ir.BFLOAT16:
        return from_bits(ir.binary("shl", code, 16))
    if dtype == ir.FLOAT8_E8M0:
        power = ir.select(ir.equal(code, 0), 2.0**-127, from_bits(ir.binary("shl", code, 23)))
        return ir.select(ir.equal(code, 255), math.nan, power)
    (mantissa, bias, nan), sign = _FORMATS[dtype], 1 << dtype.bits - 1
    magnitude = ir.binary("bitand", code, sign - 1)
    normal = from_bits(ir.binary("shl", magnitude + (127 - bias << mantissa), 23 - mantissa))
    size = ir.select(magnitude < 1 << mantissa, ir.cast(magnitude, ir.FLOAT32) * 2.0 ** (1 - bias - mantissa), normal)
    if dtype == ir.FLOAT8_E5M2:
        size = ir.select(magnitude < 0x7C, size, ir.select(magnitude > 0x7C, math.nan, ir.Const(math.inf, size.dtype)))
    elif nan is not None:
        size = ir.select(ir.equal(code if nan == sign else magnitude, nan), math.nan, size)
    return ir.select(code >= sign, ir.apply("neg", size), size)


def _rounded(bits: ir.Expr, dropped: int) -> ir.Expr:
    """`bits` without its lowest ones, to the nearest, and to even on a tie."""
    odd = ir.binary("bitand", ir.binary("shr", bits, dropped), 1)
    return ir.binary("shr", bits + odd + ((1 << dropped - 1) - 1), dropped)


def narrow(dtype: ir.DType, value: ir.Expr) -> ir.Expr:
    nan: int | None
    if dtype == ir.BFLOAT16:
        code, nan = _rounded(bits_of(value), 16), 0x7FFF
    elif dtype == ir.FLOAT8_E8M0:
        exponent = ir.minimum(ir.binary("shr", bits_of(value) + (1 << 22), 23), 254)
        code, nan = ir.select(value < 1.5 * 2.0**-127, 0, exponent), 255
    else:
        (mantissa, bias, nan), sign = _FORMATS[dtype], 1 << dtype.bits - 1
        size = ir.minimum(ir.apply("abs", value), dtype.largest)
        # Beside this number, float32 has the spacing of the subnormal codes.
        anchor = ir.Const(2.0 ** (24 - bias - mantissa), ir.FLOAT32)
        normal = _rounded(bits_of(size), 23 - mantissa) - (127 - bias << mantissa)
        code = ir.select(size < 2.0 ** (1 - bias), bits_of(size + anchor) - bits_of(anchor), normal)
        is_negative = ir.all_of([bits_of(value) < 0, code > 0 if nan == sign else ir.TRUE])
        code = ir.select(is_negative, code + sign, code)
    if nan is not None:
        code = ir.select(ir.apply("isnan", value), nan, code)
    return ir.apply("reinterpret", ir.cast(code, _unsigned(dtype)), dtype=dtype)
