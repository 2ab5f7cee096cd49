"""Converts floats of 16 bits or fewer to and from float32, by integer arithmetic.

Narrowing rounds to nearest, with ties to even. Floats of 8 bits or fewer saturate.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tilelang_core import ir
from tilelang_core.errors import UnsupportedError

if TYPE_CHECKING:
    from tilelang_core.emit.expressions import ExpressionPrinter

_FLOAT32_MANTISSA = 23
_FLOAT32_BIAS = 127


class _Format(NamedTuple):
    mantissa: int
    bias: int
    nan: int | None
    """The code that NaN becomes."""
    is_nan: str


_FORMATS: dict[str, _Format] = {
    ir.FLOAT8_E4M3: _Format(3, 7, 0x7F, "magnitude == 0x7F"),
    ir.FLOAT8_E5M2: _Format(2, 15, 0x7F, "magnitude > 0x7C"),
    ir.FLOAT8_E4M3FNUZ: _Format(3, 8, 0x80, "value.bits == 0x80"),
    ir.FLOAT8_E5M2FNUZ: _Format(2, 16, 0x80, "value.bits == 0x80"),
    ir.FLOAT4_E2M1: _Format(1, 1, None, "false"),
}


def bits_type(dtype: ir.DType) -> str:
    return "unsigned short" if dtype.bits == 16 else "unsigned char"


def bits_of(constant: ir.Const) -> int:
    import numpy

    return int(numpy.array(constant.value, constant.dtype.numpy).view(f"u{constant.dtype.bytes}"))


def widening(printer: ExpressionPrinter, dtype: ir.DType) -> str:
    """The name of the function from `dtype` to float32. C cannot overload it."""
    return f"tl_widen_{dtype}" if printer.language == "C" else "tl_widen"


def as_unsigned(printer: ExpressionPrinter, text: str) -> str:
    return f"(unsigned)({text})" if printer.language == "C" else f"unsigned({text})"


def conversions(printer: ExpressionPrinter, dtype: ir.DType) -> str:
    """Both functions. The lines that narrow `value` have its bits in `word`, and leave the result's in `code`."""
    if dtype == ir.BFLOAT16:
        widen, narrow = _bfloat16(printer)
    elif dtype == ir.FLOAT8_E8M0:
        widen, narrow = _power_of_two(printer)
    elif dtype in _FORMATS:
        widen = _widen_minifloat(printer, dtype)
        narrow = _narrow_float4(printer) if dtype == ir.FLOAT4_E2M1 else _narrow_minifloat(printer, dtype)
    else:
        fix = "the target's printer must name it in `types`, or define its `conversions`"
        raise UnsupportedError(f"this target cannot convert {dtype}", fix=fix)
    bits = f"({bits_type(dtype)})code"
    result = printer.from_bits(bits, dtype) if printer.language == "C" else f"{{{bits}}}"
    narrow = [f"unsigned word = {_as_word(printer, 'value')};", *narrow, f"return {result};"]
    return "\n".join(
        [
            f"TL_FUNCTION float {widening(printer, dtype)}(tl_{dtype} value) {{",
            *(f"  {line}" for line in widen),
            "}",
            f"TL_FUNCTION tl_{dtype} tl_to_{dtype}(float value) {{",
            *(f"  {line}" for line in narrow),
            "}",
        ]
    )


def _as_float(printer: ExpressionPrinter, word: str) -> str:
    return printer.bits_as(word, ir.UINT32, ir.FLOAT32)


def _as_word(printer: ExpressionPrinter, value: str) -> str:
    return printer.bits_as(value, ir.FLOAT32, ir.UINT32)


def _bfloat16(printer: ExpressionPrinter) -> tuple[list[str], list[str]]:
    """It is the upper half of a float32."""
    word = f"{as_unsigned(printer, 'value.bits')} << 16"
    rounded = "unsigned code = value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;"
    return [f"return {_as_float(printer, word)};"], [rounded]


def _power_of_two(printer: ExpressionPrinter) -> tuple[list[str], list[str]]:
    """It is the exponent of a float32, but that 0 is the subnormal 2^-127 and 255 is NaN."""
    word = "value.bits == 0 ? 1u << 22 : value.bits == 255 ? ~0u : value.bits << 23u"
    narrow = [
        "unsigned code = ((word & 0x7FFFFFFF) + (1u << 22)) >> 23;",
        "code = value != value ? 255 : word < 3u << 21 || word >> 31 ? 0 : code > 254 ? 254 : code;",
    ]
    return [f"return {_as_float(printer, word)};"], narrow


def _widen_minifloat(printer: ExpressionPrinter, dtype: ir.DType) -> list[str]:
    """A subnormal is a multiple of the smallest one. Any other magnitude needs only float32's bias and width."""
    mantissa, bias, _, is_nan = _FORMATS[dtype]
    sign = 1 << (dtype.bits - 1)
    rebias = (_FLOAT32_BIAS - bias) << mantissa
    normal = _as_float(printer, f"(magnitude + {rebias}) << {_FLOAT32_MANTISSA - mantissa}")
    lines = [
        f"unsigned magnitude = value.bits & {sign - 1:#x};",
        f"float size = magnitude < {1 << mantissa} ? magnitude * 0x1p{1 - bias - mantissa}f",
        f"                           : {normal};",
    ]
    if dtype == ir.FLOAT8_E5M2:  # Only this one has infinities.
        lines.append(f"if (magnitude == 0x7C) size = {_as_float(printer, '0x7F800000u')};")
    lines.append(f"return {is_nan} ? {_as_float(printer, '0x7FC00000u')} : value.bits & {sign:#x} ? -size : size;")
    return lines


def _narrow_float4(printer: ExpressionPrinter) -> list[str]:
    """The code is the least of 2x, x + 2, x / 2 + 4 and 7. Adding 2^23 rounds each, and leaves it in the low bits."""
    minimum, absolute = (printer.functions[op, ir.FLOAT32] for op in ("min", "abs"))
    return [
        f"float size = {minimum}({absolute}(value), 6.0f);",
        f"float sum = {minimum}({minimum}(size * 2 + 0x1p23f, size + 0x1.000004p23f), size * 0.5f + 0x1.000008p23f);",
        f"unsigned code = ({_as_word(printer, 'sum')} & 7) | (word >> 28 & 8);",
    ]


def _narrow_minifloat(printer: ExpressionPrinter, dtype: ir.DType) -> list[str]:
    mantissa, bias, nan, _ = _FORMATS[dtype]
    sign = 1 << (dtype.bits - 1)
    rebias = (_FLOAT32_BIAS - bias) << mantissa
    dropped = _FLOAT32_MANTISSA - mantissa
    under_half = (1 << (dropped - 1)) - 1  # With the last kept bit added to it, ties go to even.
    minimum, absolute, rounded = (printer.functions[op, ir.FLOAT32] for op in ("min", "abs", "round_even"))
    subnormal = as_unsigned(printer, f"{rounded}(size * 0x1p{bias - 1 + mantissa}f)")
    # Where the code of -0 means NaN, zero takes no sign.
    is_negative = "word >> 31 && code" if nan == sign else "word >> 31"
    lines = [
        f"float size = {minimum}({absolute}(value), {dtype.largest}f);",
        f"unsigned exact = {_as_word(printer, 'size')};",
        f"unsigned code = size < 0x1p{1 - bias}f ? {subnormal}",
        f"    : ((exact + {under_half:#x} + (exact >> {dropped} & 1)) >> {dropped}) - {rebias};",
        f"if ({is_negative}) code |= {sign:#x};",
    ]
    if nan is not None:
        lines.append(f"if (value != value) code = {nan:#x};")
    return lines
