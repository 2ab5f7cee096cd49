"""Widens a gemm's operand in registers, where the program widens it from one shared tile into another.

Needs gemms that have their instructions. One that loads the operand into registers anyway converts it on the way. One
that would read it from memory, but can take it from registers too, gets a fragment.

    copy(k_stored, k)
    gemm(q, k, s)           ->      gemm(q, k_stored, s)
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from tilelang_core import ir
from tilelang_core.analysis import dataflow, matrix_tiling
from tilelang_core.analysis.matrix_tiling import INPUTS, Side
from tilelang_core.analysis.thread_groups import Threads, team_inside
from tilelang_core.passes.common import tile_loops
from tilelang_core.passes.context import Context

_MOST_CONVERSIONS = 2
"""Of one element. Each warp that multiplies by it converts it again, which soon costs more than a wide tile saves."""
_MOST_SLOTS = 64
"""Of such a fragment, which must fit beside the accumulator."""


def convert_in_registers(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand or ctx.chip.async_copy is None:
        return body
    return _forward(ctx, body, ctx.everyone, dataflow.use_counts(body))


def _forward(ctx: Context, block: ir.Block, team: Threads, uses: Counter[ir.Buffer]) -> ir.Block:
    result: list[ir.Stmt] = []
    rest = block
    while rest:
        stmt, rest = rest[0], rest[1:]
        if not isinstance(stmt, ir.Copy):
            inside = team_inside(stmt, team)
            result.append(ir.map_blocks(stmt, lambda nested, inside=inside: _forward(ctx, nested, inside, uses)))  # type: ignore[misc]
            continue
        narrow, wide = stmt.src.buffer, stmt.dst.buffer
        readers = _only_readers(ctx, stmt, rest, team, uses)
        if readers and all(_loads_it(ctx, gemm, side, team) for gemm, side in readers):
            rest = ir.substitute(rest, {wide: narrow})
        elif readers and all(_takes_fragment(ctx, gemm, side, team) for gemm, side in readers):
            fragment = _as_fragment(wide)
            result += ir.located([tile_loops.copy_loop(ctx, stmt.src, ir.Region.whole(fragment))], stmt)
            rest = ir.substitute(rest, {wide: fragment})
        else:
            result.append(stmt)
            continue
        text = f"{wide.name} stays {narrow.dtype} in shared memory, and is converted in registers"
        ctx.remark("instruction.converted_in_registers", text, stmt.span, buffers=(wide.name,))
    return tuple(result)


def _only_readers(
    ctx: Context, copy: ir.Copy, rest: ir.Block, team: Threads, uses: Counter[ir.Buffer]
) -> list[tuple[ir.Gemm, Side]]:
    """The gemms in `rest` that read a tile which the copy widens, if nothing else uses it."""
    narrow, wide = copy.src.buffer, copy.dst.buffer
    if (narrow.memory, wide.memory) != (ir.SHARED, ir.SHARED) or not 8 <= narrow.dtype.bits < wide.dtype.bits:
        return []
    if not (copy.src.is_whole and copy.dst.is_whole) or narrow.shape != wide.shape or narrow.base or wide.base:
        return []
    positions = [position for position, stmt in enumerate(rest) if wide in ir.touches([stmt])]
    if not positions or narrow in ir.writes(rest[: positions[-1] + 1]):
        return []

    readers: list[tuple[ir.Gemm, Side]] = []
    for gemm, threads in ctx.walk(rest, team):
        if isinstance(gemm, ir.Gemm) and threads == team and not (gemm.positions or gemm.scalings):
            readers += [(gemm, side) for side in INPUTS if matrix_tiling.region(gemm, side).buffer is wide]
    return readers if uses[wide] == len(readers) + 1 else []


def _loads_it(ctx: Context, gemm: ir.Gemm, side: Side, team: Threads) -> bool:
    """Whether the operand goes into registers, in the type that it has now and into few threads."""
    tiling = matrix_tiling.tiling_of(ctx, gemm, team)
    has_its_type = matrix_tiling.operand(tiling.row, side).dtype == matrix_tiling.region(gemm, side).buffer.dtype
    if not has_its_type or matrix_tiling.is_in_place(tiling.row, gemm, side):
        return False
    return tiling.layout(side).copies <= _MOST_CONVERSIONS


def _takes_fragment(ctx: Context, gemm: ir.Gemm, side: Side, team: Threads) -> bool:
    region = matrix_tiling.region(gemm, side)
    wanted = matrix_tiling.operand(matrix_tiling.instruction_of(ctx, gemm), side)
    if not (wanted.in_place and wanted.layout and ir.FRAGMENT in wanted.memories):
        return False
    if not region.is_whole or len(region.extents) != 2:
        return False
    gemm = matrix_tiling.with_region(gemm, side, ir.Region.whole(_as_fragment(region.buffer)))
    tiling = matrix_tiling.tiling_of(ctx, gemm, team)
    if tiling.is_transposed(side) or (tiling.row.refuses and tiling.row.refuses(ctx, tiling)):
        return False
    return _loads_it(ctx, gemm, side, team) and tiling.layout(side).slots <= _MOST_SLOTS


def _as_fragment(tile: ir.Buffer) -> ir.Buffer:
    return dataclasses.replace(tile, memory=ir.FRAGMENT, layout=None, strides=None)
