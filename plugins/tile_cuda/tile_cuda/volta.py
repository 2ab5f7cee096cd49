"""Volta's `mma.m8n8k4`, in which each pair of quads, lanes 4q to 4q + 3 and those 16 later, has its own product.

The four pairs take 16 by 16 results, and two instructions take 8 steps of K, so that a lane reads 16 bytes at once.
There is no `ldmatrix`, but the instruction takes each operand along either of its dimensions.

Digits are as in `mma.py`. A lane's are: its place in its quad, the pair's rows, the pair's columns, and which quad.
"""

from __future__ import annotations

import functools

from tile_cuda import mma, ptx
from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.lowering import Context, MatrixTile
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

_SIDE, _DEPTH = 16, 8
_STEP = 4
"""The K of one instruction."""


def _input_layout(is_left: bool, along_k: bool) -> Layout:
    """With K as the last dimension. A lane has a run along K, or a run along the other dimension for one k."""
    pairs: list[tuple[int, int | None, int]] = [(2, 0, 4), (2, None, 0)]
    pairs = pairs if is_left else pairs[::-1]
    if along_k:
        return Layout.registers((_SIDE, _DEPTH), [(4, 0, 1), *pairs, (2, 0, 8)], [(_DEPTH, 1, 1)])
    return Layout.registers((_SIDE, _DEPTH), [(4, 1, 1), *pairs, (2, 0, 8)], [(4, 0, 1), (2, 1, _STEP)])


def _result_layout(dtype: str) -> Layout:
    pairs = [(2, 0, 4), (2, 1, 4), (2, 0, 8)]
    if dtype == ir.FLOAT16:
        return Layout.registers((_SIDE, _SIDE), [(4, 0, 1), *pairs], [(4, 1, 1), (2, 1, 8)])
    return Layout.registers((_SIDE, _SIDE), [(2, 0, 1), (2, 1, 2), *pairs], [(2, 1, 1), (2, 0, 2), (2, 1, 8)])


def _operation(c: str, a_order: str, b_order: str) -> ir.Operation:
    result, constraint, count = mma.register_form(c, 8)
    kind = f"f{ir.as_dtype(c).bits}"
    accumulator = ptx.operands(0, count)
    text = (
        f"mma.sync.aligned.m8n8k4.{a_order}.{b_order}.{kind}.f16.f16.{kind} "
        f"{accumulator}, {ptx.operands(count, 2)}, {ptx.operands(count + 2, 2)}, {accumulator};"
    )
    inputs = [*ptx.registers("r", "a", 2), *ptx.registers("r", "b", 2)]
    return ptx.operation(
        f"mma_m8n8k4_{a_order}_{b_order}_{kind}",
        "void* result, const void* left, const void* right",
        f"{result}* c = ({result}*)result;",
        "const unsigned *a = (const unsigned*)left, *b = (const unsigned*)right;",
        ptx.asm(text, ptx.registers(f"+{constraint}", "c", count), inputs, memory=False),
        pure=True,
    )


@functools.cache
def _instruction(c: str, a_along_k: bool = True, b_along_k: bool = True) -> MatrixInstruction:
    operation = _operation(c, "row" if a_along_k else "col", "col" if b_along_k else "row")

    def part(registers: ir.Address | ir.Region, first: int) -> ir.Address:
        assert isinstance(registers, ir.Address)
        return ir.Address(registers.buffer, (registers.indices[0] + first,), "r", _STEP)

    def expand(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
        return [ir.Call(operation, (tile.c, part(tile.a, k), part(tile.b, k))) for k in range(0, _DEPTH, _STEP)]

    return MatrixInstruction(
        name=f"mma.m8n8k4.{mma.type_suffix(ir.FLOAT16, ir.FLOAT16, c)}",
        shape=(_SIDE, _SIDE, _DEPTH),
        threads=ptx.WARP,
        a=MatrixOperand(dtype=ir.FLOAT16, layout=_input_layout(True, a_along_k)),
        b=MatrixOperand(dtype=ir.FLOAT16, layout=_input_layout(False, b_along_k).select([1, 0])),
        c=MatrixOperand(dtype=c, memories=(ir.FRAGMENT,), layout=_result_layout(c)),
        adapt=lambda gemm: _instruction(c, not gemm.transpose_a, gemm.transpose_b),
        expand=expand,
    )


def instructions() -> list[MatrixInstruction]:
    return [_instruction(ir.FLOAT32), _instruction(ir.FLOAT16)]
