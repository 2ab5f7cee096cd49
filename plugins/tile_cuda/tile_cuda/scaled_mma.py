"""The RTX 50 series' `mma.sync` with block scales. The registers of its data are those of the 8-bit `mma.sync`."""

from __future__ import annotations

import functools
import itertools

from tile_cuda import mma, ptx
from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.lowering import Context, MatrixTile
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

_DEPTH_BYTES = 32
_MXFP8 = ir.Scaling(ir.FLOAT8_E8M0, 32)
_MXFP4 = ir.Scaling(ir.FLOAT8_E8M0, 16, packed=True)
_NVFP4 = ir.Scaling(ir.FLOAT8_E4M3, 8, packed=True)
_KINDS = {_MXFP8: "mxf8f6f4", _MXFP4: "mxf4", _NVFP4: "mxf4nvf4"}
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


def _operation_for(row: MatrixInstruction, scaling: ir.Scaling) -> ir.Operation:
    count = _DEPTH_BYTES // scaling.run
    shape, types = "m16n8k32", mma.type_suffix(row.a.dtype, row.b.dtype, row.c.dtype)
    if scaling.packed:
        shape, types = "m16n8k64", "f32.e2m1.e2m1"
    scale = "ue8m0" if scaling.dtype == ir.FLOAT8_E8M0 else "ue4m3"
    opcode = f"{shape}.row.col.kind::{_KINDS[scaling]}.block_scale.scale_vec::{count}X.{types}.f32.{scale}"
    return _operation(f"mma_scaled_{shape}_{types.replace('.', '_')}_{count}x_{scale}", opcode)


def _word(scales: ir.Address | ir.Region) -> ir.Expr:
    """A thread's bytes as one register."""
    assert isinstance(scales, ir.Address) and scales.count
    octets = (ir.cast(scales.buffer[scales.indices[0] + n], ir.UINT32) for n in range(scales.count))
    shifted = (ir.binary("shl", octet, 8 * n) for n, octet in enumerate(octets))
    return functools.reduce(lambda low, high: ir.binary("bitor", low, high), shifted)


def _expand(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    assert isinstance(tile.a, ir.Address) and isinstance(tile.b, ir.Address)
    scales = [_word(each) for each in tile.scales] or [ir.Const(_ONE, ir.UINT32)] * 2
    return [ir.Call(_operation_for(tile.row, tile.row.scaling or _MXFP8), (tile.c, tile.a, tile.b, *scales))]


def _instruction(name: str, scaling: ir.Scaling, a: str, b: str) -> MatrixInstruction:
    count = _DEPTH_BYTES // scaling.run
    of_a = Layout.registers((16, count), [(2, 0, 8), (2, None, 0), (8, 0, 1)], [(count, 1, 1)])
    of_b = Layout.registers((8, count), [(4, None, 0), (8, 0, 1)], [(count, 1, 1)])
    dense = mma.instruction(16, _DEPTH_BYTES, a, b, ir.FLOAT32)
    changes = {
        "name": f"mma.m16n8k64.{name}" if scaling.packed else f"{dense.name}.{name}",
        "scaling": scaling,
        "scales_a": MatrixOperand(dtype=ir.UINT8, memories=(ir.FRAGMENT,), layout=of_a),
        "scales_b": MatrixOperand(dtype=ir.UINT8, memories=(ir.FRAGMENT,), layout=of_b),
        "expand": _expand,
    }
    return dense.model_copy(update=changes)


def instructions() -> list[MatrixInstruction]:
    """float4 that cannot be read as bytes is widened for the float8 forms."""
    return [
        _instruction("nvfp4", _NVFP4, ir.UINT8, ir.UINT8),
        _instruction("mxfp4", _MXFP4, ir.UINT8, ir.UINT8),
        *(_instruction("mxfp8", _MXFP8, a, b) for a, b in itertools.product(mma.FLOAT8S, repeat=2)),
    ]


def at_full_rate(row: MatrixInstruction) -> MatrixInstruction:
    """These cards halve the rate of plain float8 products with float32 sums, so those get scales of 1."""
    if row.a.dtype not in mma.FLOAT8S:
        return row
    return row.model_copy(update={"name": f"{row.name}.unit_scales", "expand": _expand})
