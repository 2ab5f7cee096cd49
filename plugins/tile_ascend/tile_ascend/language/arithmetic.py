"""The elementwise operations of `T.tile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tile_ascend.language import operands
from tile_ascend.language.operands import compute
from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Tile


def _operator(op: str, *args: ir.Expr) -> ir.Expr:
    if op.startswith(("bit", "sh")) and args[0].dtype.is_float:
        raise dialect.invalid(f"Bitwise operations need integers, not {args[0].dtype}.", "Cast the tile first.")
    return ir.apply("truncdiv" if op == "div" and not args[0].dtype.is_float else op, *args)


def _real(op: str, *args: ir.Expr) -> ir.Expr:
    return ir.apply(op, *(x if x.dtype.is_float else ir.cast(x, ir.FLOAT32) for x in args))


def _unary(function: Callable[[ir.Expr], ir.Expr]) -> Callable[..., None]:
    """The dialect calls the operand `src0` in some operations, and `src` in others."""
    return lambda dst, src0=None, *, src=None: compute(
        dst, function, dialect.Slice(dialect.region_of(src0 if src is None else src))
    )


def _binary(op: str) -> Callable[[Tile, Tile, Any], None]:
    return lambda dst, src0, src1: compute(dst, functools.partial(_operator, op), src0, src1)


def _shift(op: str) -> Callable[[Tile, Tile, Scalar], None]:
    return lambda dst, src0, scalarValue: _binary(op)(dst, src0, scalarValue)


def _over_one_plus_exp(numerator: ir.Expr | int, x: ir.Expr) -> ir.Expr:
    return ir.binary("div", numerator, _real("exp", x * -1) + 1)


add, sub, mul, div, max, min, pow = map(_binary, ("add", "sub", "mul", "div", "max", "min", "pow"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitand", "bitor", "bitxor"))
bitwise_lshift, bitwise_rshift = map(_shift, ("shl", "shr"))
exp, ln, sqrt, rsqrt, sin, cos = (
    _unary(functools.partial(_real, op)) for op in ("exp", "log", "sqrt", "rsqrt", "sin", "cos")
)
abs, bitwise_not = (_unary(functools.partial(_operator, op)) for op in ("abs", "bitnot"))
relu = _unary(lambda x: ir.binary("max", x, 0))
reciprocal = _unary(lambda x: ir.binary("div", 1, x))
sigmoid = _unary(lambda x: _over_one_plus_exp(1, x))
silu = _unary(lambda x: _over_one_plus_exp(x, x))


def fill(buffer: Tile, value: Scalar) -> None:
    dialect.fill(buffer, value)


def clear(buffer: Tile) -> None:
    dialect.fill(buffer, 0)


def leaky_relu(dst: Tile, src0: Tile, scalar_value: Scalar) -> None:
    compute(dst, lambda x, slope: ir.select(x < 0, x * slope, x), src0, scalar_value)


def axpy(dst: Tile, src0: Tile, scalar_value: Scalar) -> None:
    """`dst += src0 * scalar_value`."""
    compute(dst, lambda old, x, factor: old + x * factor, dst, src0, scalar_value)


def mul_add_dst(dst: Tile, src0: Tile, src1: Tile) -> None:
    """`dst += src0 * src1`."""
    compute(dst, lambda old, a, b: old + a * b, dst, src0, src1)


def round(out: Tile, buffer: Tile, count: Scalar | None = None) -> None:
    """To the nearest whole number, and ties to the even one."""
    compute(out, functools.partial(_real, "round_even"), buffer, count=count)


def clamp_min(out: Tile, buffer: Tile, scalar_value: Scalar, count: Scalar | None = None) -> None:
    compute(out, functools.partial(ir.apply, "max"), buffer, scalar_value, count=count)


def clamp_max(out: Tile, buffer: Tile, scalar_value: Scalar, count: Scalar | None = None) -> None:
    compute(out, ir.minimum, buffer, scalar_value, count=count)


def clamp(out: Tile, buffer: Tile, min_scalar: Scalar, max_scalar: Scalar, count: Scalar | None = None) -> None:
    compute(
        out, lambda x, low, high: ir.minimum(ir.apply("max", x, low), high), buffer, min_scalar, max_scalar, count=count
    )


def sub_experiment(dst: Tile, src0: Tile, src1: Tile, count: Scalar) -> None:
    compute(dst, functools.partial(ir.apply, "sub"), src0, src1, count=count)


def abs_experiment(dst: Tile, src: Tile, count: Scalar) -> None:
    compute(dst, functools.partial(ir.apply, "abs"), src, count=count)


def mins_experiment(dst: Tile, src: Tile, scalarValue: Scalar, count: Scalar) -> None:
    clamp_max(dst, src, scalarValue, count)


def _by_rows(op: str) -> Callable[..., None]:
    """`dst[i, j] = op(src0[i, j], src1[i])`. `src1` may repeat each value along a row, as `brcb_experiment` does."""

    def operation(dst: Tile, src0: Tile, src1: Tile, tmp: Tile | None = None) -> None:
        region, factors = dialect.region_of(dst), dialect.region_of(src1)
        if len(region.shape) != 2 or factors.shape[:1] != region.shape[:1]:
            raise dialect.invalid(f"{src1} does not have a value for each row of {dst}.", "Give it M or M×1 elements.")
        read, rest = operands.reader(src0, region.shape, region.buffer.dtype), [ir.ZERO] * (len(factors.shape) - 1)

        def element(at: operands.At) -> ir.Expr:
            return _operator(op, read(at), ir.cast(factors.buffer[factors.at([at[0], *rest])], region.buffer.dtype))

        dialect.emit(operands.each_element(region, element))

    return operation


row_expand_mul = row_expand_mul_experiment = _by_rows("mul")
row_expand_sub_experiment, row_expand_div_experiment = _by_rows("sub"), _by_rows("div")


def arith_progression(buffer: Tile, first_value: Scalar, diff_value: Scalar, count: Scalar | None = None) -> None:
    """Counts from `first_value` in steps of `diff_value`, in row-major order."""
    region = dialect.region_of(buffer)
    limit = operands.size(region) if count is None else dialect.index(count)
    region, dtype = operands.leading(region, limit), region.buffer.dtype
    start, step = (operands.reader(value, region.shape, dtype) for value in (first_value, diff_value))

    def element(at: operands.At) -> ir.Expr:
        # A term for each dimension, since a function of one index alone is worked out only once.
        terms = [ir.cast(index * ir.product(region.shape[axis + 1 :]), dtype) for axis, index in enumerate(at)]
        value = sum(terms[1:], terms[0] if terms else ir.Const(0, dtype)) * step(at) + start(at)
        whole = len(at) < 2 or limit is operands.size(region)
        return value if whole else ir.select(ir.flatten(at, region.shape) < limit, value, region.buffer[region.at(at)])

    dialect.emit(operands.each_element(region, element))


def createvecindex(dst: Tile, firstValue: Scalar) -> None:
    arith_progression(dst, firstValue, 1)
