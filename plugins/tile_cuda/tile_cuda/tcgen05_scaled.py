"""The block-scaled forms of `tcgen05`. They read their scales from tensor memory.

A cell there has four scales of one line. An instruction takes one, two or all of them, from a byte that it names.
Threads put them there for each tile, unless the kernel's author has the engine copy them from shared memory.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools

from tile_cuda import mma, ptx, tcgen05, tensor_memory
from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.lowering import Context, MatrixTile, Tiling
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

_FORMATS = {
    "nvfp4": (ir.Scaling(ir.FLOAT8_E4M3, 8, packed=True), "mxf4nvf4"),
    "mxfp4": (ir.Scaling(ir.FLOAT8_E8M0, 16, packed=True), "mxf4"),
    "mxfp8": (ir.Scaling(ir.FLOAT8_E8M0, 32), "mxf8f6f4"),
}
"""The scales that each takes, and its kind of instruction."""
_TYPES = {ir.FLOAT8_E4M3: 0, ir.FLOAT8_E5M2: 1, ir.UINT8: 1}
"""Bytes stand for two float4."""
_SCALES_IN_CELL = 4
_BYTE_OF_A, _BYTE_OF_B = 29, 4
"""Where the descriptor names the first scale to take."""


def instruction_descriptor(m: int, n: int, a: str, b: str, scale: str, a_is_k_major: bool, b_is_k_major: bool) -> int:
    """For the first byte of each cell."""
    types = _TYPES[ir.as_dtype(a)] << 7 | _TYPES[ir.as_dtype(b)] << 10 | (scale == ir.FLOAT8_E8M0) << 23
    return types | (not a_is_k_major) << 15 | (not b_is_k_major) << 16 | n // 8 << 17 | m // 16 << 24


@functools.cache
def _operation(kind: str, run: int, count: int, blocks: int) -> ir.Operation:
    """It takes `count` scales of each line, each for a `run` of elements."""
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

    def spelt(size: str) -> str:
        text = f"tcgen05.mma.cta_group::{blocks}.kind::{kind}.block_scale.{size} [%0], %1, %2, %3, [%5], [%6], p;"
        return ptx.asm(f"{{.reg .pred p; setp.ne.b32 p, %4, 0; {text}}}", (), inputs)

    return ptx.operation(
        f"tcgen05_mma_{kind}_block{run}{'_paired' * (blocks > 1)}",
        f"{parameters}, unsigned of_a, unsigned of_b",
        # They give the same machine code. CUDA 12.8 knows only the first, and later ones prefer the second.
        "#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9",
        spelt(f"scale_vec::{count}X"),
        "#else",
        spelt(f"block{run}"),
        "#endif",
    )


def _expand(kind: str, ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    row, gemm = tile.row, tile.gemm
    blocks = 2 if gemm.paired else 1
    assert row.scaling is not None
    statements, a, b = tcgen05.inputs(ctx, tile)
    types, majors = (row.a.dtype, row.b.dtype, row.scaling.dtype), (not gemm.transpose_a, gemm.transpose_b)
    form: ir.Expr = ir.as_expr(instruction_descriptor(blocks * row.shape[0], tile.n, *types, *majors))
    cells = []
    for side, field in enumerate((_BYTE_OF_A, _BYTE_OF_B)):
        cell, number = _scale(tile, side)
        cells.append(cell)
        form = form + number % _SCALES_IN_CELL * (1 << field)
    arguments = (tensor_memory.BASE, tile.c, a, b, ir.cast(form, ir.UINT32), tile.accumulate, *cells)
    run = row.scaling.run * (2 if row.scaling.packed else 1)
    operation = _operation(kind, run, row.shape[2] // row.scaling.run, blocks)
    return [*statements, ir.Call(operation, arguments, engine=tcgen05.ENGINE)]


def _scale(tile: MatrixTile, side: int) -> tuple[ir.Address, ir.Expr]:
    """The cell of the instruction's first line of A or of B, and the number of its first scale."""
    gemm, part = tile.gemm, tile.scales[side]
    whole = (gemm.scales_a, gemm.scales_b)[side]
    assert isinstance(part, ir.Region) and whole and gemm.scalings
    line, number = (index - first for index, first in zip(part.origin, whole.origin, strict=True))
    if gemm.scalings[side].held:
        cell = ir.Address(part.buffer, (ir.ZERO, whole.origin[1] + line // ptx.WARP), "r", 0)
        return cell, (gemm.k_start + number * tile.row.shape[2]) // gemm.scalings[side].run
    return ir.Address(part.buffer, (line, number // _SCALES_IN_CELL * _SCALES_IN_CELL), "r", 0), number


@functools.cache
def _copy(blocks: int) -> ir.Operation:
    """The words are 32 rows of 16 bytes with no swizzle, so each 8 rows start 128 bytes after the last."""
    text = f"tcgen05.cp.cta_group::{blocks}.32x128b.warpx4 [%0], %1;"
    return ptx.operation(
        f"tcgen05_cp_32x128b_warpx4{'_paired' * (blocks > 1)}",
        "unsigned base, unsigned cell, const void* words",
        f"unsigned long long rows = (tl_shared(words) & 0x3FFFF) >> 4 | {128 // 16 << 32 | tcgen05.VERSION:#x}ull;",
        ptx.asm(text, (), ['"r"(base + cell)', '"l"(rows)']),
    )


def copy_scales(ctx: Context, body: ir.Block) -> ir.Block:
    """Gives an author's copies of scales their instruction. It runs on lowered code."""

    def copy(stmt: ir.Stmt) -> ir.Stmt | None:
        match stmt:
            case ir.Call(explicit.HOLD_SCALES, (ir.Address() as cells, ir.Address() as words, paired)):
                units = (_SCALES_IN_CELL, words), (_SCALES_IN_CELL * tensor_memory.LANES, cells)
                if not all(ctx.prover.divides(unit, end.indices[0]) for unit, end in units):
                    cause = "these scales are not known to start on 16 bytes, and to go to a multiple of 4 columns"
                    raise UnsupportedError(cause, stmt.span, "write both positions as multiples of 4")
                operation = _copy(2 if paired is ir.TRUE else 1)
                return dataclasses.replace(stmt, operation=operation, args=(tensor_memory.BASE, cells, words))
        return None

    return ir.rewrite(body, stmt=copy) if ctx.launch.by_hand else body


def _refusal(ctx: Context, tiling: Tiling) -> str | None:
    if tiling.width < tiling.gemm.sizes[1] and tiling.width % tensor_memory.LANES:
        return f"it would take the scales of B {tiling.width} at a time, and they come in {tensor_memory.LANES}s"
    gemm, depth = tiling.gemm, tiling.row.shape[2]
    if not ctx.prover.divides(depth, gemm.k_start):
        return f"k_start is not known to be a multiple of {depth}"
    if not all(each and ctx.prover.divides(_SCALES_IN_CELL, each.origin[1]) for each in (gemm.scales_a, gemm.scales_b)):
        return f"its scales are not known to start at a multiple of {_SCALES_IN_CELL} columns"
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
