"""The fragment layouts that are fixed before inference: by the author, by per-thread code, or by a gemm."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import matrix_tiling, ownership, thread_groups
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.errors import UnsupportedError
from tilelang_core.layout import Layout
from tilelang_core.passes.common import tile_loops
from tilelang_core.passes.context import Context

Seeds = dict[ir.Buffer, Layout]


def find_seeds(ctx: Context, body: ir.Block) -> tuple[ir.Block, Seeds]:
    """The fixed layouts, and the body with copies wherever a gemm needs another layout than the one fixed first."""
    seeds = _annotated(ctx, body)
    _replicate_for_threads(ctx, body, seeds)
    body = ctx.rewrite(body, lambda stmt, team: _for_gemm(ctx, stmt, team, seeds) or _for_copy(ctx, stmt, team, seeds))
    return body, seeds


def _annotated(ctx: Context, body: ir.Block) -> Seeds:
    seeds: Seeds = {}
    loops = [(stmt, team) for stmt, team in ctx.walk(body) if isinstance(stmt, ir.Parallel)]
    for fragment, mapping in ctx.launch.thread_maps:
        team = next((team for loop, team in loops if fragment in ir.touches([loop])), None)
        if team and (layout := ownership.user_layout(mapping, fragment.dims, team)):
            seeds[fragment] = layout
    return seeds


def _replicate_for_threads(ctx: Context, body: ir.Block, seeds: Seeds) -> None:
    """Every thread holds all of a fragment that is written outside `Parallel` loops, or that a `While` tests."""
    for stmt, team in thread_groups.thread_level(ctx, body):
        if not isinstance(stmt, ir.Store | ir.Accumulate | ir.While):
            continue
        for region, writes in ir.own_accesses(stmt):
            fragment = region.buffer.storage
            if region.buffer.memory != ir.FRAGMENT or not (writes or isinstance(stmt, ir.While)):
                continue
            # A write overrules the author's layout. A read can be served by a conversion.
            if fragment not in seeds or (writes and not ownership.is_replicated(seeds[fragment])):
                seeds[fragment] = Layout.replicated(fragment.dims, team.size)


def _for_gemm(ctx: Context, gemm: ir.Stmt, team: Threads, seeds: Seeds) -> list[ir.Stmt] | None:
    """Leaves each register operand a whole fragment of the instruction's type and layout, by a copy if need be."""
    if not isinstance(gemm, ir.Gemm):
        return None
    tiling = matrix_tiling.tiling_of(ctx, gemm, team)
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    # The accumulator has the first claim, since it would have to be copied both ways.
    for side in reversed(matrix_tiling.sides(gemm)):
        given = matrix_tiling.region(gemm, side)
        if side in matrix_tiling.INPUTS and given.buffer.memory != ir.FRAGMENT:
            continue
        if matrix_tiling.is_in_place(tiling.row, gemm, side):
            continue
        dtype = ir.as_dtype(matrix_tiling.operand(tiling.row, side).dtype)
        wanted = tiling.layout(side)
        aliases_result = side != "c" and given.buffer is gemm.c.buffer
        if _claim(given, dtype, wanted, seeds) and not aliases_result:
            continue

        stand_in = ctx.temporary(f"{given.buffer.name}_{side}", wanted.shape, dtype, ir.FRAGMENT)
        seeds[stand_in] = wanted
        used = ir.Region(stand_in, (ir.ZERO, ir.ZERO), given.extents[-2:])
        if not used.is_whole:
            # K is padded to whole instructions, and zeros add nothing to the product.
            before.append(tile_loops.fill_loop(ctx, ir.Region.whole(stand_in), ir.Const(0, dtype)))
        is_read = ir.negate(gemm.clear) if side == "c" else ir.TRUE
        before += ir.when(is_read, [tile_loops.copy_loop(ctx, given, used)])
        if side == "c":
            after.append(tile_loops.copy_loop(ctx, used, given))
        gemm = matrix_tiling.with_region(gemm, side, used)
    return [*before, gemm, *after]


def _for_copy(ctx: Context, copy: ir.Stmt, team: Threads, seeds: Seeds) -> list[ir.Stmt] | None:
    """The same for an instruction that moves a fragment to another memory, or back."""
    if not isinstance(copy, ir.Copy) or not copy.instruction:
        return None
    instruction = next(each for each in ctx.chip.copy_instructions if each.name == copy.instruction)
    loads = instruction.destination == ir.FRAGMENT
    given, tile = (copy.dst, copy.src) if loads else (copy.src, copy.dst)
    assert instruction.registers is not None
    wanted = instruction.registers(ctx, tile, team.size)
    if wanted is None or team.first % instruction.threads:
        cause = f"threads {team.first} to {team.end - 1} cannot share this copy of {tile.buffer.name}"
        fix = f"copy it with aligned groups of {instruction.threads} threads, and slice it only as its products would"
        raise UnsupportedError(cause, copy.span, fix)
    if _claim(given, tile.buffer.dtype, wanted, seeds):
        return None
    stand_in = ctx.temporary(f"{given.buffer.name}_moving", wanted.shape, tile.buffer.dtype, ir.FRAGMENT)
    seeds[stand_in] = wanted
    used = ir.Region.whole(stand_in)
    if loads:
        return [dataclasses.replace(copy, dst=used), tile_loops.copy_loop(ctx, used, given)]
    return [tile_loops.copy_loop(ctx, given, used), dataclasses.replace(copy, src=used)]


def _claim(operand: ir.Region, dtype: ir.DType, wanted: Layout, seeds: Seeds) -> bool:
    """Gives an operand the wanted layout unless it has one. Returns whether the instruction can use it as it is."""
    fragment = operand.buffer
    is_whole_fragment = fragment.memory == ir.FRAGMENT and operand.is_whole and fragment.base is None
    if not is_whole_fragment or fragment.dtype != dtype or fragment.dims[-2:] != wanted.shape:
        return False
    leading = [None] * (len(fragment.shape) - 2)
    layout = wanted.select([*leading, 0, 1])
    return seeds.setdefault(fragment, layout) == layout
