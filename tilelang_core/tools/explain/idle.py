"""Why a launch leaves the chip idle: it has too few blocks for the cores, or it cannot start early."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.errors import Span
from tilelang_core.passes.lower.assemble import may_load_unseen
from tilelang_core.passes.shape import first_values, sums
from tilelang_core.tools.explain.recording import RecordedLaunch

_WORTH_ALL_CORES = 1 << 20
"""With fewer bytes in its tensors, a launch takes little longer than an empty one."""
_Found = Iterator[tuple[Span | None, str]]


def reasons(launch: RecordedLaunch) -> _Found:
    yield from _few_blocks(launch)
    yield from _late_start(launch)


def _few_blocks(launch: RecordedLaunch) -> _Found:
    ctx, written = launch.ctx, launch.ctx.written
    tensors = [buffer for buffer in ir.touches(written.body) if buffer.memory == ir.GLOBAL]
    size = sum((ir.as_int(tensor.size) or 0) * tensor.dtype.bytes for tensor in tensors)
    is_split = any(tensor.workspace for tensor in tensors)
    if not ir.is_constant(written.grid) or size < _WORTH_ALL_CORES or is_split:
        return
    # A pass may have shared each block's work among a cluster.
    blocks = max(math.prod(ir.as_ints(grid)) for grid in (written.grid, ctx.launch.grid) if ir.is_constant(grid))
    cores = ctx.chip.rates.cores
    if not 0 < blocks <= cores // 2 or any(remark.code == "schedule.recut" for remark in ctx.remarks):
        return
    yield written.span, f"only {blocks} of about {cores} cores get a block; use smaller tiles, or more blocks"
    if dataflow.contains(written.body, ir.Gemm) and (obstacle := _obstacle(launch)):
        yield obstacle.span or written.span, f"the idle cores cannot share the sum: {obstacle.text}"


def _obstacle(launch: RecordedLaunch) -> sums.Obstacle | None:
    ctx = launch.ctx
    if ctx.options.keep_tiles:
        return sums.Obstacle(None, "TL_KEEP_TILES forbids it")
    if not ctx.chip.rates.are_measured:
        return sums.Obstacle(None, f"the rates of {ctx.chip.name} have not been measured; split K in the grid yourself")
    normalised = next(body for name, body in launch.passes if name == "normalise")
    found = sums.examine(ctx.prover, first_values.added_last(ctx, dataclasses.replace(ctx.written, body=normalised)))
    return found if isinstance(found, sums.Obstacle) else None


def _late_start(launch: RecordedLaunch) -> _Found:
    if launch.kernel.dependent or not launch.ctx.chip.starts_early:
        return
    text = "the launch cannot overlap the end of the one before it"
    for stmt in ir.walk(launch.kernel.body):
        if isinstance(stmt, ir.Call) and stmt.operation == ir.operations.SYNC_GRID:
            yield stmt.span, f"{text}, since all its blocks must run at once; use two T.Kernel blocks instead"
        elif may_load_unseen(stmt) and not launch.kernel.cooperative:
            yield stmt.span, f"{text}, since foreign code gets an address here; pass values, or call T.pdl_sync()"
