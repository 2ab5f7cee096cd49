"""What a block-scaled gemm means, said without its scales.

gemm(a, b, c, scales_a=s, scales_b=t)     ->     parallel(i, k): a_scaled[i, k] = a[i, k] * s[i, k // run]
                                                 parallel(k, j): b_scaled[k, j] = b[k, j] * t[j, k // run]
                                                 gemm(a_scaled, b_scaled, c)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from tilelang_core import ir

_WORKING = ir.BFLOAT16
"""It holds exactly a float8 times a power of two, and a float4 times a float8."""
_CHUNK_ROWS = 128
_FLOAT4_HALVES = 0xC8643210
"""Twice the magnitude of each float4, a hexadecimal digit each."""


class ScaledInput(NamedTuple):
    """`a` or `b`. A line is a row of `a`, or a column of `b`."""

    values: ir.Region
    is_k_last: bool
    scales: ir.Region
    scaling: ir.Scaling
    k_start: ir.Expr

    @property
    def lines(self) -> int:
        return ir.as_ints(self.values.extents[-2:])[0 if self.is_k_last else 1]

    def stored_scale(self, line: ir.Expr, k: ir.Expr) -> ir.Expr:
        """The scale of a stored element: its byte, as an int32."""
        scales, is_held = self.scales, self.scaling.held
        axes = (0, 1) if is_held else axes_of_scales(scales, self.lines)
        assert axes is not None
        per_element = scales.buffer.dtype.bytes
        in_row = ir.ONE if is_held else ir.product(scales.extents[axis] for axis in axes[1:])
        number = (self.k_start + k) // self.scaling.run % (in_row * per_element)
        place: tuple[ir.Expr, ...] = (line % 32, line // 32) if is_held else (line, number // per_element)
        if self.scaling.chunked:
            place = tuple(ir.unflatten(_CHUNK_ROWS * place[1] + line % 32 * 4 + line // 32, (self.lines, in_row)))
        offsets = dict(zip(axes, place, strict=False))
        stored: ir.Expr = scales.buffer[tuple(first + offsets.get(axis, 0) for axis, first in enumerate(scales.origin))]
        if stored.dtype.is_float:
            stored = ir.apply("reinterpret", stored, dtype=ir.UINT8)
        return ir.binary("bitand", ir.cast(ir.binary("shr", stored, number % per_element * 8), ir.INT32), 255)


def inputs_of(gemm: ir.Gemm) -> tuple[ScaledInput, ScaledInput]:
    assert gemm.scales_a and gemm.scales_b and gemm.scalings
    return (
        ScaledInput(gemm.a, not gemm.transpose_a, gemm.scales_a, gemm.scalings[0], gemm.k_start),
        ScaledInput(gemm.b, gemm.transpose_b, gemm.scales_b, gemm.scalings[1], gemm.k_start),
    )


def axes_of_scales(scales: ir.Region, lines: int) -> tuple[int, ...] | None:
    """The dimension that counts the lines, and the one along a line unless that has a single element."""
    rank = len(scales.extents)
    for first in (rank - 2, rank - 1):
        if first >= 0 and [ir.as_int(extent) for extent in scales.extents[: first + 1]] == [*[1] * first, lines]:
            return tuple(range(first, rank))
    return None


def expand_all(body: ir.Block) -> ir.Block:
    """But for the products of a pair of blocks, which one of them does for both."""

    def expand(stmt: ir.Stmt) -> ir.Block | None:
        return expanded(stmt) if isinstance(stmt, ir.Gemm) and stmt.scalings and not stmt.paired else None

    return ir.rewrite(body, stmt=expand)


def expanded(
    gemm: ir.Gemm, arrange: Callable[[ir.Buffer], ir.Buffer] = lambda tile: tile
) -> tuple[ir.Parallel, ir.Parallel, ir.Gemm]:
    (first, a), (second, b) = (_scaled(each, arrange) for each in inputs_of(gemm))
    plain = dataclasses.replace(gemm, a=a, b=b, scales_a=None, scales_b=None, scalings=None, k_start=ir.ZERO)
    return first, second, plain


def _scaled(given: ScaledInput, arrange: Callable[[ir.Buffer], ir.Buffer]) -> tuple[ir.Parallel, ir.Region]:
    """The input times its scales, stored the same way round."""
    source = given.values
    packing = 2 if given.scaling.packed else 1
    order = 1 if given.is_k_last else -1
    line, k = ir.Var("i"), ir.Var("k")
    shape = ir.as_exprs((given.lines, source.extents[-2:][::order][1] * packing))[::order]
    result = arrange(ir.Buffer(f"{source.buffer.name}_scaled", shape, _WORKING, ir.SHARED))

    *outer, top, left = source.origin
    down, across = (line, k // packing)[::order]
    element: ir.Expr = source.buffer[(*outer, top + down, left + across)]
    element = _float4(element, k % 2) if given.scaling.packed else ir.cast(element, ir.FLOAT32)
    stored, scale = given.stored_scale(line, k // packing), ir.Var("scale")
    factor = _e4m3(scale) if given.scaling.dtype == ir.FLOAT8_E4M3 else _e8m0(scale)
    at = (line, k)[::order]
    body = ir.Let(scale, stored), ir.Store(result, at, ir.cast(element * factor, _WORKING))
    return ir.Parallel(at, shape, body), ir.Region.whole(result)


def _float4(octet: ir.Expr, half: ir.Expr) -> ir.Expr:
    code = ir.binary("shr", ir.cast(octet, ir.INT32), half * 4)
    halves = ir.binary("shr", ir.Const(_FLOAT4_HALVES, ir.UINT32), ir.cast(code % 8 * 4, ir.UINT32)) % 16
    return ir.cast(halves, ir.FLOAT32) * ir.select(code % 16 < 8, ir.Const(0.5, ir.FLOAT32), -0.5)


def _power_of_two(biased_exponent: ir.Expr) -> ir.Expr:
    return ir.apply("reinterpret", biased_exponent * (1 << 23), dtype=ir.FLOAT32)


def _e8m0(octet: ir.Expr) -> ir.Expr:
    """From its bits, since few chips have the type."""
    value = ir.select(ir.equal(octet, 0), ir.Const(2.0**-127, ir.FLOAT32), _power_of_two(octet))
    return ir.select(ir.equal(octet, 255), math.nan, value)


def _e4m3(octet: ir.Expr) -> ir.Expr:
    """A scale has no sign."""
    exponent, fraction = octet // 8 % 16, octet % 8
    whole = ir.cast(ir.select(exponent > 0, fraction + 8, fraction), ir.FLOAT32)
    value = whole * _power_of_two(ir.binary("max", exponent, 1) + (127 - 10))
    return ir.select(ir.equal(octet % 128, 127), math.nan, value)
