"""Chooses how tiles lie in shared memory, on chips whose instructions do not dictate it.

Needs the layouts of all loops that touch a tile. Leaves a layout on each tile that is better off not row-major.

The elements that a lane reads together, mostly neighbours along K, become adjacent. Then panels and swizzles are
tried against every access to the tile (`bank_conflicts.py`). Where the chip can transpose as it reads, rows stay as
they are. Elsewhere, a load that now has to transpose goes through registers:

    parallel(k, j):                     parallel(k, j):     # each thread loads short rows
        b[k, j] = B[k, j]       ->          held[k, j] = B[k, j]
    gemm(a, b, c)                       parallel(k, j):     # and stores short columns
                                            b[k, j] = held[k, j]
                                        gemm(a, b, c)
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow, matrix_tiling
from tilelang_core.analysis.matrix_tiling import Side, Tiling
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, THREAD, Layout, tables
from tilelang_core.layout.spread import spread
from tilelang_core.passes.common import tile_loads
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout.bank_conflicts import WarpAccess, best_layout, cost_of
from tilelang_core.plugin.chip import RowMove

_SAMPLED_SLOTS = 64
"""Later slots mostly repeat the pattern of these, and would only slow the search."""


def arrange_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    memory = ctx.chip.memory(ir.SHARED)
    if not (memory and memory.banks and ctx.chip.free_tiles):
        return body
    contiguous = _contiguous_dims(ctx, body)
    body = ctx.rewrite(body, lambda stmt, team: _transposing_load(ctx, stmt, team, contiguous))
    arranged: dict[ir.Buffer, ir.Buffer] = {}
    for tile, accesses in _accesses(ctx, body, set(contiguous)).items():
        layout = best_layout(
            tile.dims, tile.dtype.bytes, contiguous[tile], tuple(accesses), memory.banks, ctx.lanes.vector_bytes
        )
        if layout != _row_major(tile.dims) or ctx.chip.row_moves:  # Only a tile with a layout gets those.
            arranged[tile] = dataclasses.replace(tile, layout=layout)
    return ir.replace_buffers(body, arranged)


def arrange_crossed_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    """On any chip, a tile that only threads use is rearranged if their accesses collide, as those of a transpose do."""
    memory = ctx.chip.memory(ir.SHARED)
    # An author's asynchronous copies need their vectors whole.
    if not (memory and memory.banks) or ctx.launch.by_hand or dataflow.contains(body, ir.Defer):
        return body
    arranged: dict[ir.Buffer, ir.Buffer] = {}
    for tile, found in _accesses(ctx, body, _threads_own_tiles(ctx, body)).items():
        accesses, size = tuple(found), tile.dtype.bytes
        now = cost_of(tile.layout or _row_major(tile.dims), size, accesses, memory.banks)
        if not now.conflicts:
            continue
        layout = best_layout(tile.dims, size, len(tile.dims) - 1, accesses, memory.banks, ctx.lanes.vector_bytes)
        if cost_of(layout, size, accesses, memory.banks).cycles < now.cycles:
            arranged[tile] = dataclasses.replace(tile, layout=layout)
            text = f"{tile.name} is swizzled, since the threads that cross its rows would collide in its banks"
            ctx.remark("conversion.swizzled", text, tile.span or ctx.launch.span, buffers=(tile.name,))
    return ir.replace_buffers(body, arranged)


def _threads_own_tiles(ctx: Context, body: ir.Block) -> set[ir.Buffer]:
    in_loops = dataflow.in_parallel_loops(body)
    # Beside a gemm, copies and rows of 16 bits have instructions that count on the chip's own arrangement.
    multiplies = dataflow.contains(body, ir.Gemm)
    fixed = dataflow.plain_buffers(body)
    for stmt in ir.walk(body):
        if stmt not in in_loops and (multiplies or not isinstance(stmt, ir.Copy)):
            fixed |= {region.buffer.storage for region, _ in ir.own_accesses(stmt)}
    tiles = {tile for tile in ir.touches(body) - fixed if _is_free(tile)}
    moved = {move.bits for move in ctx.chip.row_moves} if multiplies else set()
    return {tile for tile in tiles if not (tile.layout and tile.dtype.bits in moved)}


def _is_free(tile: ir.Buffer) -> bool:
    is_matrix = len(tile.shape) > 1 and ir.is_constant(tile.shape)
    return tile.memory == ir.SHARED and tile.strides is None and is_matrix and tile.dtype.bits >= 8


def _row_major(shape: tuple[int, ...]) -> Layout:
    return Layout.memory(shape, [(shape[dim], dim, 1) for dim in reversed(range(len(shape)))])


def _contiguous_dims(ctx: Context, body: ir.Block) -> dict[ir.Buffer, int]:
    """The tiles that may be rearranged, each with the dimension along which its elements are to be adjacent."""
    wanted: dict[ir.Buffer, set[int]] = {buffer: set() for buffer in ir.buffers_in(body) if buffer.scratch}
    for stmt, team in ctx.walk(body):
        if isinstance(stmt, ir.Gemm):
            tiling = matrix_tiling.tiling_of(ctx, stmt, team)
            for side in matrix_tiling.INPUTS:
                tile = matrix_tiling.region(stmt, side).buffer
                keeps_rows = _reads_along_rows(tiling, side) or _transposing_move(ctx, tiling, side)
                dim = len(tile.shape) - (1 if keeps_rows else 2)
                wanted.setdefault(tile, set()).add(dim)

    row_major = dataflow.plain_buffers(body)
    contiguous: dict[ir.Buffer, int] = {}
    for tile, dims in wanted.items():
        if _is_free(tile) and tile.storage not in row_major:
            # Where gemms disagree, rows stay contiguous.
            contiguous[tile] = max(dims, default=len(tile.shape) - 1)
    return contiguous


def _reads_along_rows(tiling: Tiling, side: Side) -> bool:
    """Whether the elements that a lane reads together are neighbours in a row of the operand as it is stored."""
    if tiling.row.threads == 1:
        return True
    along: int | None = 1 if side == "a" else 0  # K
    layout = matrix_tiling.operand(tiling.row, side).layout
    if layout and layout.on(SLOT):
        along = layout.on(SLOT)[0].dim
    return (along == 1) != tiling.is_transposed(side)


def _transposing_move(ctx: Context, tiling: Tiling, side: Side) -> RowMove | None:
    """The instruction with which a warp can read an operand's columns out of its rows, where it wants columns."""
    if _reads_along_rows(tiling, side) or not tiling.layout(side).is_exact:
        return None
    bits = matrix_tiling.region(tiling.gemm, side).buffer.dtype.bits
    run = tiling.layout(side).on(SLOT)[0].extent
    moves = (move for move in ctx.chip.row_moves if move.loads and move.bits == bits and run % move.layout.slots == 0)
    return next((move for move in moves if move.layout.on(SLOT)[0].dim == 0), None)


def _transposing_load(ctx: Context, loop: ir.Stmt, team: Threads, contiguous: dict[ir.Buffer, int]) -> ir.Block | None:
    """Each thread loads a patch as short rows and stores it as short columns, so that both sides are wide."""
    found = tile_loads.tile_load(loop)
    if found is None or not isinstance(loop, ir.Parallel) or len(loop.vars) != 2:
        return None
    store, source = found
    if contiguous.get(store.buffer) != len(store.indices) - 2 or loop.vars[0] not in ir.vars_in(store.indices[-2]):
        return None

    rows, columns = ir.as_ints(loop.extents)
    height = math.gcd(rows, ctx.lanes.vector_bytes // store.buffer.dtype.bytes)
    width = addressing.vector_width(ctx, source.buffer, source.indices, loop.vars[1], columns)
    # Patches shrink until there is one for every thread.
    while height * width > max(1, rows * columns // team.size):
        if height >= width:
            height //= 2
        else:
            width //= 2
    patches = spread((rows // height, columns // width), team.size, ctx.lanes.width)

    def in_elements(axis: str) -> list[tuple[int, int | None, int]]:
        return [(extent, dim, stride * (width if dim else height)) for extent, dim, stride in patches.spec(axis)]

    along_row = (width, 1, 1)
    along_column = (height, 0, 1)
    loading = Layout.registers((rows, columns), in_elements(THREAD), [along_row, along_column, *in_elements(SLOT)])
    storing = Layout.registers((rows, columns), in_elements(THREAD), [along_column, along_row, *in_elements(SLOT)])
    return tile_loads.through_registers(ctx, loop, loading, storing)


def _accesses(ctx: Context, body: ir.Block, tiles: set[ir.Buffer]) -> dict[ir.Buffer, list[WarpAccess]]:
    """The accesses of loops, copies and gemms to each of `tiles`, as far as their indices can be worked out."""
    found: dict[ir.Buffer, list[WarpAccess]] = defaultdict(list)
    for stmt, team in ctx.walk(body):
        if isinstance(stmt, ir.Parallel):
            for region, writes in dict.fromkeys(ir.accesses(stmt.body)):
                if region.buffer in tiles and (access := _sample(ctx, region, stmt.vars, stmt.spread, writes)):
                    found[region.buffer].append(access)
        elif isinstance(stmt, ir.Copy):
            for region, writes in stmt.operands():
                if region.buffer in tiles and region.shape and ir.is_constant(region.shape):
                    at = tuple(ir.Var("i") for _ in region.shape)
                    run = ctx.lanes.vector_bytes // region.buffer.dtype.bytes
                    layout = spread(ir.as_ints(region.shape), team.size, ctx.lanes.width, max(run, 1))
                    if access := _sample(ctx, ir.Region.point(region.buffer, region.at(at)), at, layout, writes):
                        found[region.buffer].append(access)
        elif isinstance(stmt, ir.Gemm):
            i, j = ir.Var("i"), ir.Var("j")
            for side in matrix_tiling.INPUTS:
                operand = matrix_tiling.region(stmt, side)
                if operand.buffer not in tiles:
                    continue
                *leading, top, left = operand.origin
                element = ir.Region.point(operand.buffer, (*leading, top + i, left + j))
                tiling = matrix_tiling.tiling_of(ctx, stmt, team)
                if access := _sample(ctx, element, (i, j), tiling.layout(side), writes=False):
                    move = _transposing_move(ctx, tiling, side)
                    found[operand.buffer].append(_by_rows(access, len(element.origin), move) if move else access)
    return found


def _by_rows(access: WarpAccess, rank: int, move: RowMove) -> WarpAccess:
    """The same elements as the banks see them when `move` fetches them: each lane reads one row."""
    pattern = move.layout
    rows, length = pattern.shape
    runs = np.frombuffer(access.points, np.int64).reshape(rank, access.lanes, -1, pattern.slots).swapaxes(2, 3)
    first = (np.arange(rows), np.zeros(rows, np.int64))
    starts = runs[:, tables.position(pattern, THREAD, first), tables.position(pattern, SLOT, first)]
    points = starts.repeat(length, axis=2)
    points[-1] += np.arange(points.shape[2]) % length
    return access._replace(points=points.tobytes(), lanes=rows, run=length)


def _sample(
    ctx: Context, element: ir.Region, at: tuple[ir.Var, ...], layout: Layout, writes: bool
) -> WarpAccess | None:
    """The first warp's accesses to `element`, as `at` runs through `layout`. Other variables count as zero."""
    coordinates = tables.coordinates(layout)[:, : ctx.lanes.width, :_SAMPLED_SLOTS]
    _, lanes, slots = coordinates.shape
    known = {**dict.fromkeys(ir.vars_in(element.origin), 0), **dict(zip(at, coordinates, strict=False))}
    points = tables.evaluate_all(element.origin, known, (lanes, slots))
    if points is None:
        return None
    run = 1
    if layout.on(SLOT):
        run = math.gcd(layout.on(SLOT)[0].extent, ctx.lanes.vector_bytes // element.buffer.dtype.bytes)
    return WarpAccess(np.stack(points).astype(np.int64).tobytes(), lanes, run, layout.slots // slots, writes)
