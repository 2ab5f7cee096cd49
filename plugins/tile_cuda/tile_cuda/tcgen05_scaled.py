"""The block-scaled forms of `tcgen05`. They read their scales from tensor memory, where threads put them for each tile.

A cell there has four scales of one line. An instruction takes one, two or all of them, from a byte that it names.
"""

from __future__ import annotations

import functools
import itertools

from tile_cuda import mma, ptx, tcgen05, tensor_memory
from tilelang_core import ir
from tilelang_core.lowering import Context, MatrixTile, Tiling
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

_FORMATS = {
    "nvfp4": (ir.Scaling(ir.FLOAT8_E4M3, 8, packed=True), "mxf4nvf4.block_scale.block16"),
    "mxfp4": (ir.Scaling(ir.FLOAT8_E8M0, 16, packed=True), "mxf4.block_scale.block32"),
    "mxfp8": (ir.Scaling(ir.FLOAT8_E8M0, 32), "mxf8f6f4.block_scale.block32"),
}
"""The scales that each takes, and its kind of instruction."""
_TYPES = {ir.FLOAT8_E4M3: 0, ir.FLOAT8_E5M2: 1, ir.UINT8: 1}
"""Bytes stand for two float4."""
_SCALES_IN_CELL = 4
_BYTE_OF_A, _BYTE_OF_B = 29, 4
"""Where the descriptor names the first scale to take."""


def instruction_descriptor(n: int, a: str, b: str, scale: str) -> int:
    """For 128 rows, K-major operands and the first byte of each cell."""
    types = _TYPES[ir.as_dtype(a)] << 7 | _TYPES[ir.as_dtype(b)] << 10 | (scale == ir.FLOAT8_E8M0) << 23
    return types | n // 8 << 17 | tensor_memory.LANES // 16 << 24


@functools.cache
def _operation(kind: str) -> ir.Operation:
    text = f"tcgen05.mma.cta_group::1.kind::{kind} [%0], %1, %2, %3, [%5], [%6], p;"
    inputs = [
        '"r"(base + c)',
        '"l"(a)',
        '"l"(b)',
        '"r"(form)',
        '"r"(accumulate)',
        '"r"(base + of_a)',
        '"r"(base + of_b)',
    ]
    parameters = "unsigned base, unsigned c, unsigned long long a, unsigned long long b, unsigned form, int accumulate"
    return ptx.operation(
        f"tcgen05_mma_{kind.replace('.block_scale.', '_')}",
        f"{parameters}, unsigned of_a, unsigned of_b",
        ptx.asm(f"{{.reg .pred p; setp.ne.b32 p, %4, 0; {text}}}", (), inputs),
    )


def _expand(kind: str, ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    row = tile.row
    assert row.scaling is not None
    statements, a, b = tcgen05.inputs(ctx, tile)
    form: ir.Expr = ir.as_expr(instruction_descriptor(tile.n, row.a.dtype, row.b.dtype, row.scaling.dtype))
    cells = []
    for scales, field in zip(tile.scales, (_BYTE_OF_A, _BYTE_OF_B), strict=True):
        assert isinstance(scales, ir.Region)
        line, number = scales.origin
        cells.append(ir.Address(scales.buffer, (line, number // _SCALES_IN_CELL * _SCALES_IN_CELL), "r", 0))
        form = form + number % _SCALES_IN_CELL * (1 << field)
    arguments = (tensor_memory.BASE, tile.c, a, b, ir.cast(form, ir.UINT32), tile.accumulate, *cells)
    return [*statements, ir.Call(_operation(kind), arguments, engine=tcgen05.ENGINE)]


def _refusal(ctx: Context, tiling: Tiling) -> str | None:
    if tiling.width < tiling.gemm.sizes[1] and tiling.width % tensor_memory.LANES:
        return f"it would take the scales of B {tiling.width} at a time, and they come in {tensor_memory.LANES}s"
    return tcgen05.refusal(ctx, tiling)


def _scales_in(memory: str) -> dict[str, MatrixOperand]:
    return dict.fromkeys(("scales_a", "scales_b"), MatrixOperand(dtype=ir.UINT8, memories=(memory,)))


def _instruction(name: str, a: str, b: str) -> MatrixInstruction:
    """Scales are gathered into a fragment, which then moves on."""
    scaling, kind = _FORMATS[name]
    dense = tcgen05.instruction(a, b, ir.FLOAT32)
    changes = {
        "name": f"tcgen05.k64.{name}" if scaling.packed else f"{dense.name}.{name}",
        "scaling": scaling,
        "pairs": False,
        "refuses": _refusal,
        "expand": functools.partial(_expand, kind),
    }
    placed = dense.model_copy(update={**changes, **_scales_in(tensor_memory.NAME)})
    return placed.model_copy(update={**_scales_in(ir.FRAGMENT), "adapt": lambda gemm: placed})


def instructions() -> list[MatrixInstruction]:
    return [
        *(_instruction(name, ir.UINT8, ir.UINT8) for name in ("nvfp4", "mxfp4")),
        *(_instruction("mxfp8", a, b) for a, b in itertools.product(mma.FLOAT8S, repeat=2)),
    ]
