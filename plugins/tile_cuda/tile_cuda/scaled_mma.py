"""The RTX 50 series' `mma.sync` with block scales. The registers of its data are those of the 8-bit `mma.sync`."""

from __future__ import annotations

import functools

from tile_cuda import mma, ptx
from tilelang_core import ir
from tilelang_core.lowering import Context, MatrixTile
from tilelang_core.plugin import MatrixInstruction

_MXFP8 = "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
_ONE = 127
"""As E8M0."""


@functools.cache
def _operation(name: str, opcode: str) -> ir.Operation:
    """The selectors are 0: the lowest bytes count, of the first two lanes in four for A, and of the first for B."""
    accumulator = ptx.operands(0, 4)
    text = (
        f"mma.sync.aligned.{opcode} {accumulator}, {ptx.operands(4, 4)}, {ptx.operands(8, 2)}, {accumulator}, "
        "%10, {0, 0}, %11, {0, 0};"
    )
    inputs = [*ptx.registers("r", "a", 4), *ptx.registers("r", "b", 2), '"r"(scales_a)', '"r"(scales_b)']
    return ptx.operation(
        name,
        "void* result, const void* left, const void* right, unsigned scales_a, unsigned scales_b",
        "float* c = (float*)result;",
        "const unsigned *a = (const unsigned*)left, *b = (const unsigned*)right;",
        ptx.asm(text, ptx.registers("+f", "c", 4), inputs, memory=False),
        pure=True,
    )


def _mxfp8_operation(row: MatrixInstruction) -> ir.Operation:
    types = mma.type_suffix(row.a.dtype, row.b.dtype, row.c.dtype)
    return _operation(f"mma_scaled_m16n8k32_{types.replace('.', '_')}_1x_ue8m0", f"{_MXFP8}.{types}.f32.ue8m0")


def _expand_with_ones(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    assert isinstance(tile.a, ir.Address) and isinstance(tile.b, ir.Address)
    one = ir.Const(_ONE, ir.UINT32)
    return [ir.Call(_mxfp8_operation(tile.row), (tile.c, tile.a, tile.b, one, one))]


def at_full_rate(row: MatrixInstruction) -> MatrixInstruction:
    """These cards halve the rate of plain float8 products with float32 sums, so those get scales of 1."""
    if row.a.dtype not in mma.FLOAT8S:
        return row
    return row.model_copy(update={"name": f"{row.name}.unit_scales", "expand": _expand_with_ones})
