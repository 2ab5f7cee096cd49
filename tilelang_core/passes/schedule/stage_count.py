"""Gives a kernel that only loads and multiplies more stages than it asks for, where the memory is there.

Such a loop has nothing else with which to hide its loads, and a shallow ring can halve its speed. So it is where
a block is alone on its core. The pass needs copies that have their engines, and
changes only `For.stages`, which the pipeliner then answers:

    for k in range(64), 2 stages:             for k in range(64), 4 stages:
        copy(A[k], a)                   ->        ...
        gemm(a, b, c)
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import buffer_sizes, dataflow, occupancy
from tilelang_core.passes.context import Context, Fit

_LONE_RING_BYTES = 128 << 10
_MOST_LONE_STAGES = 8


def deepen_loops(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.fit != Fit():
        return body  # memory is already short
    loops = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For) and stmt.stages]
    if len(loops) != 1:
        return body
    if dataflow.may_wait(body):
        return body  # with more memory each, the blocks that it waits for might not be resident
    loop = loops[0]
    if not _only_multiplies(ctx, loop):
        return _with_stages(ctx, body, loop, _stages_when_alone(ctx, body, loop))
    gemms = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm)]
    if not gemms or not set(gemms) <= set(ir.walk(loop.body)):
        return body

    # In a short loop the rest of the kernel matters more, and that gains from blocks that share a core.
    half_the_iterations = ctx.prover.bounds(loop.extent)[1] / 2
    stages = int(min(occupancy.stages_wanted(ctx.chip, gemms), half_the_iterations, _stages_that_fit(ctx, body, loop)))
    return _with_stages(ctx, body, loop, stages)


def _stages_when_alone(ctx: Context, body: ir.Block, loop: ir.For) -> int:
    """A block that has a core to itself may as well use its memory, whatever else the loop does."""
    copies = [stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Copy) and stmt.dst.buffer.memory == ir.SHARED]
    size = sum(ctx.prover.bounds(buffer_sizes.slot_bytes(ctx, copy.dst.buffer.storage))[1] for copy in copies)
    if loop.stages < 2 or not size or ctx.options.keep_tiles or not occupancy.owns_its_cores(ctx.launch, ctx.chip):
        return 0
    wanted = min(math.ceil(_LONE_RING_BYTES / size), _MOST_LONE_STAGES)
    return int(min(wanted, ctx.prover.bounds(loop.extent)[1], _stages_that_fit(ctx, body, loop)))


def _with_stages(ctx: Context, body: ir.Block, loop: ir.For, stages: int) -> ir.Block:
    if stages <= loop.stages:
        return body
    ctx.remark(
        "schedule.more_stages",
        f"the loop gets {stages} stages, since {loop.stages} would not hide its loads",
        loop.span,
        count=stages,
    )
    return ir.replace_statements(body, {loop: dataclasses.replace(loop, stages=stages)})


def _only_multiplies(ctx: Context, loop: ir.For) -> bool:
    """Whether the threads do nothing in the loop but gemms, while a producer does its copies."""
    main_role = ctx.chip.engine("").role
    for stmt in ir.walk(loop.body):
        is_produced = isinstance(stmt, ir.Copy) and ctx.chip.engine(stmt.engine).role != main_role
        if not is_produced and not isinstance(stmt, ir.Gemm | ir.Let | ir.If):
            return False
    return True


def _stages_that_fit(ctx: Context, body: ir.Block, loop: ir.For) -> int:
    """Even if no two buffers share their bytes."""
    memory = ctx.chip.memory(ir.SHARED)
    tiles = {buffer for buffer in ir.touches(body) if buffer.memory == ir.SHARED}
    sizes = {tile: ctx.prover.bounds(buffer_sizes.slot_bytes(ctx, tile))[1] for tile in tiles}
    stage_bytes = sum(sizes[tile] for tile in tiles & ir.writes(loop.body))
    if memory is None or not stage_bytes:
        return 0
    room = memory.capacity / ctx.launch.min_blocks_per_core - ctx.chip.ring_spare_bytes - sum(sizes.values())
    return 1 + int(max(room, 0) // stage_bytes)
