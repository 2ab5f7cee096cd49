"""Loads and multiplies a gemm's operands in halves along K, so that the halves can use the same shared memory.

It runs only where the kernel would not fit otherwise, and as many times as that takes.

    copy(A[0 :+ 128, k :+ 64], a)           copy(A[0 :+ 128, k :+ 32], a'1)
    gemm(a, b, c)                     ->    gemm(a'1, b[0 :+ 32, 0 :+ 128], c)
                                            copy(A[0 :+ 128, k + 32 :+ 32], a'2)
                                            gemm(a'2, b[32 :+ 32, 0 :+ 128], c)
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context

_DEPTH_MULTIPLE = 16
"""A half's K stays a multiple of this, the usual depth of a matrix instruction."""


def split_k(ctx: Context, body: ir.Block) -> ir.Block:
    for _ in range(ctx.fit.splits):
        body = _halve_gemms(body, dataflow.use_counts(body))
    return body


def _halve_gemms(block: ir.Block, uses: Counter[ir.Buffer]) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.Gemm) and (loads := _own_loads(stmt, result, uses)):
            del result[-len(loads) :]
            result += _half(stmt, loads, 0)
            result += _half(stmt, loads, 1)
        else:
            result.append(ir.map_blocks(stmt, lambda nested: _halve_gemms(nested, uses)))
    return tuple(result)


def _own_loads(gemm: ir.Gemm, before: list[ir.Stmt], uses: Counter[ir.Buffer]) -> list[ir.Copy]:
    """The copies just before a gemm that load operands for it alone. There are none if it cannot be halved."""
    if gemm.positions or gemm.scalings or gemm.sizes[2] % (2 * _DEPTH_MULTIPLE):
        return []
    loads: list[ir.Copy] = []
    for stmt in reversed(before):
        if not (isinstance(stmt, ir.Copy) and stmt.dst in (gemm.a, gemm.b) and _loads_for_one_use(stmt, uses)):
            break
        loads.insert(0, stmt)
    return loads


def _loads_for_one_use(copy: ir.Copy, uses: Counter[ir.Buffer]) -> bool:
    tile = copy.dst.buffer
    fills_matrix = copy.dst.is_whole and len(tile.shape) == len(copy.dst.shape) == 2
    return fills_matrix and uses[tile] == 2 and copy.src.buffer.memory == ir.GLOBAL and tile.memory == ir.SHARED


def _half(gemm: ir.Gemm, loads: list[ir.Copy], part: int) -> list[ir.Stmt]:
    """The loads and the gemm for half number `part`. An operand without a load of its own is sliced."""
    depth = gemm.sizes[2] // 2

    def cut(region: ir.Region, axis: int) -> ir.Region:
        origin = list(region.origin)
        origin[axis] += part * depth
        extents = list(region.extents)
        extents[axis] = ir.as_expr(depth)
        return ir.Region(region.buffer, tuple(origin), tuple(extents))

    copies: list[ir.Stmt] = []

    def halved(operand: ir.Region, k_axis: int) -> ir.Region:
        half = cut(operand, k_axis)
        for load in loads:
            if load.dst == operand:
                tile = ir.Region.whole(dataclasses.replace(operand.buffer, shape=half.extents))
                copies.append(dataclasses.replace(load, src=cut(load.src, load.src.axes[k_axis]), dst=tile))
                return tile
        return half

    a = halved(gemm.a, -2 if gemm.transpose_a else -1)
    b = halved(gemm.b, -1 if gemm.transpose_b else -2)
    clear = gemm.clear if part == 0 else ir.FALSE
    return [*copies, dataclasses.replace(gemm, a=a, b=b, clear=clear)]
