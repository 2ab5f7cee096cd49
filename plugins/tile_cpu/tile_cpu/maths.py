"""The float32 functions, as arithmetic without branches or tables, so that loops which use them vectorise."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from tilelang_core import ir

_ROUNDER = 1.5 * 2**23
"""Adding it rounds a float to a whole number, which the low bits of the sum then hold."""


def bits_of(value: ir.Expr) -> ir.Expr:
    return ir.apply("reinterpret", value, dtype=ir.INT32)


def from_bits(bits: ir.Expr) -> ir.Expr:
    return ir.apply("reinterpret", bits, dtype=ir.FLOAT32)


def _polynomial(x: ir.Expr, function: Callable[[float], float], low: float, high: float, degree: int) -> ir.Expr:
    """The polynomial that meets `function` at the Chebyshev points of an interval, which is nearly the best."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    *lower, highest = map(float, series.convert(kind=np.polynomial.Polynomial).coef)
    result: ir.Expr = ir.Const(highest, x.dtype)
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result


def _power_of_two(biased: ir.Expr) -> ir.Expr:
    return from_bits(ir.binary("shl", biased, 23))


def _power(base: float, x: ir.Expr, fast: bool = False) -> ir.Expr:
    """`base**x` is 2**n times `base**rest`, for a small rest. With `fast`, results near the least normal flush to 0."""
    octave = math.log(2, base)
    lowest, highest = (-126 if fast else -151) * octave, 129 * octave
    inside = ir.select(x < lowest, lowest, x)
    inside = ir.select(inside > highest, highest, inside)
    rounded = inside * (1 / octave) + _ROUNDER
    # The first part of the constant is so short that its product with n is exact.
    whole, coarse = rounded - _ROUNDER, round(octave * 512) / 512
    rest = inside - whole if base == 2 else inside - whole * coarse - whole * (octave - coarse)
    gain, reach = 2 if fast else 1, octave / 2
    slope = _polynomial(rest, lambda r: gain * math.expm1(r * math.log(base)) / r, -reach, reach * 1.01, 5 - fast)
    fraction = slope * rest + gain
    if fast:
        return fraction * _power_of_two(bits_of(rounded) + 126)
    n = bits_of(rounded) - bits_of(ir.Const(_ROUNDER, ir.FLOAT32))
    half = ir.binary("shr", n, 1)
    # Some processors take a hundred cycles to underflow, and masked scores would do it all the time.
    return fraction * _power_of_two(half + 127) * ir.select(x < lowest, 0, _power_of_two(n - half + 127))


def _logarithm(base: float, x: ir.Expr) -> ir.Expr:
    is_tiny, low = x < 2.0**-126, math.sqrt(0.5)
    bits = bits_of(ir.select(is_tiny, x * 2.0**23, x))
    exponent = ir.binary("shr", bits - bits_of(ir.Const(low, ir.FLOAT32)), 23)
    excess = from_bits(bits - ir.binary("shl", exponent, 23)) - 1
    bend = _polynomial(excess, lambda f: (math.log1p(f) - f) / f**2, low - 1, 2 * low - 1, 8)
    octaves = ir.cast(ir.select(is_tiny, exponent - 23, exponent), ir.FLOAT32)
    result = octaves * math.log(2, base) + (bend * (excess * excess) + excess) * (1 / math.log(base))
    result = ir.select(x < math.inf, result, x)
    return ir.select(x < 0, math.nan, ir.select(ir.equal(x, 0), -math.inf, result))


def _log1p(x: ir.Expr) -> ir.Expr:
    """The quotient makes up for what the sum has rounded away."""
    total = x + 1
    result = _logarithm(math.e, total) * ir.binary("div", x, total - 1)
    return ir.select(ir.apply("or", ir.equal(total, 1), ir.equal(x, math.inf)), x, result)


def _tanh(x: ir.Expr) -> ir.Expr:
    size, square = ir.apply("abs", x), x * x
    near = size + size * square * _polynomial(square, lambda s: (math.tanh(s**0.5) / s**0.5 - 1) / s, 0, 0.4, 5)
    far = 1 - ir.binary("div", 2, _power(math.e, size * 2) + 1)
    return ir.apply("copysign", ir.select(square < 0.4, near, far), x)


def _erf(x: ir.Expr) -> ir.Expr:
    size = ir.apply("abs", x)
    near = size + size * _polynomial(x * x, lambda s: math.erf(s**0.5) / s**0.5 - 1, 0, 1, 6)
    beyond = ir.select(size > 4, 4, size) - 1
    far = 1 - _power(math.e, _polynomial(beyond, lambda b: math.log(math.erfc(b + 1)), 0, 3, 8))
    return ir.apply("copysign", ir.select(size < 1, near, far), x)


def _turns_per_radian() -> list[float]:
    """1/2π, from Machin's formula, in parts so short that their products with a float32 are exact in float64."""

    def arctangent(inverse: int) -> Fraction:
        return sum((Fraction((-1) ** n, (2 * n + 1) * inverse ** (2 * n + 1)) for n in range(48)), Fraction())

    digits = int(2**196 / (32 * arctangent(5) - 8 * arctangent(239)))
    return [math.ldexp(digits >> shift & 2**28 - 1, shift - 196) for shift in range(168, -1, -28)]


def _wave(x: ir.Expr, is_sine: bool) -> ir.Expr:
    def fraction(value: ir.Expr) -> ir.Expr:
        return value - ir.apply("round_even", value)

    angle = ir.cast(ir.apply("abs", x), ir.FLOAT64)
    first, *others = (fraction(angle * part) for part in _turns_per_radian())
    turns = first
    for part in others:
        turns = fraction(turns + part)
    size = ir.apply("abs", turns)
    quarter = ir.apply("copysign", ir.select(size < 0.25, size, 0.5 - size), turns) if is_sine else 0.25 - size
    sine = quarter * _polynomial(quarter * quarter, lambda s: math.sin(math.tau * s**0.5) / s**0.5, 0, 1 / 16, 5)
    return ir.cast(sine, ir.FLOAT32) * (ir.apply("copysign", ir.Const(1, x.dtype), x) if is_sine else 1)


def functions(fast: bool) -> dict[str, Callable[[ir.Expr], ir.Expr]]:
    bases = {"": math.e, "2": 2, "10": 10}
    return {
        **{f"exp{suffix}": partial(_power, base, fast=fast) for suffix, base in bases.items()},
        **{f"log{suffix}": partial(_logarithm, base) for suffix, base in bases.items()},
        **{"log1p": _log1p, "tanh": _tanh, "erf": _erf},
        **{"sin": partial(_wave, is_sine=True), "cos": partial(_wave, is_sine=False)},
    }
