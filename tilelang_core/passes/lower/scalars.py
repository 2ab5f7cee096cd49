"""Leaves only the arithmetic that every target has.

Narrow floats are computed on as float32 and rounded after each operation, which gives the same results as native
arithmetic. So a printer needs nothing for them but conversions to and from float32, unless its chip asks for more.

    a_half * b_half      ->      float16(float32(a_half) * float32(b_half))
    i // 8, i % n        ->      i >> 3, truncmod(i, n)      # the second only where neither can be negative
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.passes.context import Context

_EXACT = {ir.FLOAT16: 2048, ir.BFLOAT16: 256}
"""The type holds every integer up to this."""


def is_narrow_float(dtype: ir.DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def legalise(ctx: Context, body: ir.Block) -> ir.Block:
    return ir.rewrite(body, expr=lambda value: _operator(ctx, value), stmt=_shuffle)


def _operator(ctx: Context, value: ir.Expr) -> ir.Expr | None:
    if not isinstance(value, ir.Op):
        return None
    op = value.op
    args = value.args
    source = args[-1].dtype
    if op == "cast":
        return _cast(_unrounded(ctx, args[0]), value.dtype)
    if op == "ordinal":
        return _ordinal(args[0], value.dtype)
    if op in ("add", "sub", "mul") and ctx.chip.lanes and source in ctx.chip.lanes.narrow_arithmetic:
        return None
    if is_narrow_float(source) and op not in ("select", "reinterpret"):
        if op.startswith("ieee") and not op.endswith("rn"):
            raise UnsupportedError(f"{source} has no directed rounding", ctx.launch.span, "compute in float32")
        if op == "ieee_fma_rn":
            return _fused(*args)
        return ir.cast(ir.apply(op, *(ir.cast(_unrounded(ctx, arg), ir.FLOAT32) for arg in args)), value.dtype)
    if op in ("floordiv", "floormod"):
        return _division(ctx, op, *args)
    return None


def _ordinal(value: ir.Expr, dtype: ir.DType) -> ir.Expr:
    infinity, nan = (0x7F8 << 20, 0x7FC << 20) if dtype == ir.INT32 else (0x7FF0 << 48, 0x7FF8 << 48)
    bits = ir.apply("reinterpret", value, dtype=dtype)
    size = ir.binary("bitand", bits, int(dtype.largest))
    return ir.select(size > infinity, nan, ir.select(bits < 0, ir.apply("neg", size), size))


def _fused(*operands: ir.Expr) -> ir.Expr:
    """By way of float32 it would be rounded twice, so it is the low half of a packed one."""
    dtype = operands[0].dtype
    words = (ir.cast(ir.apply("reinterpret", operand, dtype=ir.UINT16), ir.UINT32) for operand in operands)
    return ir.apply("reinterpret", ir.cast(ir.apply(f"fma_{dtype}x2", *words), ir.UINT16), dtype=dtype)


def _division(ctx: Context, op: str, dividend: ir.Expr, divisor: ir.Expr) -> ir.Expr | None:
    """A cheaper equivalent of a quotient or remainder that rounds down."""
    constant = ir.as_int(divisor) or 0
    if constant > 0 and constant.bit_count() == 1:
        if op == "floordiv":
            return ir.binary("shr", _without_remainder(ctx, dividend, constant), constant.bit_length() - 1)
        return ir.binary("bitand", dividend, constant - 1)
    if divisor.dtype.kind == "uint" or all(ctx.prover.bounds(arg)[0] >= 0 for arg in (dividend, divisor)):
        return ir.apply(op.replace("floor", "trunc"), dividend, divisor)
    return None


def _without_remainder(ctx: Context, dividend: ir.Expr, divisor: int) -> ir.Expr:
    """Drops the `e` from `(row * 4 + e) // 4`, so that the vendor's compiler sees what a run's elements share."""

    def terms(value: ir.Expr) -> list[ir.Expr]:
        if isinstance(value, ir.Op) and value.op == "add":
            return [term for arg in value.args for term in terms(arg)]
        return [value]

    def is_multiple(term: ir.Expr) -> bool:
        factors = term.args if isinstance(term, ir.Op) and term.op == "mul" else (term,)
        return any(isinstance(each, ir.Const) and each.value % divisor == 0 for each in factors)

    match [term for term in terms(dividend) if not is_multiple(term)]:
        case [ir.Var() as rest] if rest is not dividend:
            low, high = ctx.prover.bounds(rest)
            if low >= 0 and high < divisor:
                return functools.reduce(operator.add, filter(is_multiple, terms(dividend)))
    return dividend


def _unrounded(ctx: Context, value: ir.Expr) -> ir.Expr:
    """Skips the rounding of a value that the narrow float holds exactly, as when weights are unpacked."""
    match value:
        case ir.Op("cast", (wide,)) if value.dtype in _EXACT and _is_picked_from(value.dtype, wide):
            return wide
        case ir.Op("cast", (ir.Op("cast", (whole,)) as wide,)) if value.dtype in _EXACT and whole.dtype.is_integer:
            if wide.dtype == ir.FLOAT32 and max(map(abs, ctx.prover.bounds(whole))) <= _EXACT[value.dtype]:
                return wide
    return value


def _is_picked_from(dtype: ir.DType, value: ir.Expr) -> bool:
    """Whether a float32 is one of some values of this type, but for its sign."""
    match value:
        case ir.Op("cast", (narrow,)):
            return narrow.dtype == dtype
        case ir.Op("abs" | "neg" | "max" | "min", args):
            return all(_is_picked_from(dtype, arg) for arg in args)
    return False


def _cast(value: ir.Expr, dtype: ir.DType) -> ir.Expr:
    """Narrow floats convert by way of float32, and a float saturates on its way to an integer."""
    if is_narrow_float(value.dtype) or is_narrow_float(dtype):
        value = ir.cast(value, ir.FLOAT32)
    if isinstance(value, ir.Const) and value.dtype.is_float and dtype.is_integer:
        # To a C compiler, a constant that does not fit converts to anything at all.
        return ir.Const(0 if math.isnan(value.value) else min(max(value.value, dtype.lowest), dtype.largest), dtype)
    if value.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        value = ir.minimum(ir.binary("max", ir.cast(value, ir.INT32), dtype.lowest), dtype.largest)
    return ir.cast(value, dtype)


def _shuffle(stmt: ir.Stmt) -> ir.Block | None:
    """Shuffles move whole registers."""
    if not isinstance(stmt, ir.Call) or stmt.operation not in ir.operations.SHUFFLES or stmt.result is None:
        return None
    value = stmt.args[0]
    dtype = stmt.result.dtype
    if dtype.bits >= 32 or not isinstance(value, ir.Expr):
        return None
    word = ir.Var("word", ir.FLOAT32 if dtype.is_float else ir.INT32)
    widened = dataclasses.replace(stmt, args=(ir.cast(value, word.dtype), *stmt.args[1:]), result=word)
    return widened, ir.Let(stmt.result, ir.cast(word, dtype))
