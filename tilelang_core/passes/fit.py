"""What a kernel can give up when its buffers overflow an on-chip memory.

The driver compiles the kernel with each `Fit` in turn, and keeps the first that fits. So the lists below go from the
fastest kernel to the smallest. Stages go first, one at a time, since each holds a whole set of tiles.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Fit
from tilelang_core.plugin.chip import Chip

_MOST_SPLITS = 3
"""Each halves K. An eighth of a usual tile is as little as one matrix instruction takes."""


def concessions(chip: Chip, launch: ir.Launch) -> Iterator[Fit]:
    stages = max((stmt.stages for stmt in ir.walk(launch.body) if isinstance(stmt, ir.For)), default=0)
    multiplies = dataflow.contains(launch.body, ir.Gemm)
    if launch.by_hand:
        # Its stages and operands are the author's own.
        unstaged = Fit(stage_output=False)
        return iter([Fit(), Fit(chunk_output=True), unstaged, replace(unstaged, spill_scratch=True)])
    attempts = _with_lanes if chip.lanes else _without_lanes
    return attempts(_stage_limits(stages), multiplies)


def _stage_limits(asked: int) -> list[Fit]:
    """From the stages that were asked for down to a single one."""
    return [Fit(), *(Fit(stages=limit) for limit in range(asked - 1, 0, -1))]


def _with_lanes(limits: list[Fit], multiplies: bool) -> Iterator[Fit]:
    *pipelined, fit = limits
    if not pipelined:
        yield fit
    for staged in pipelined:
        yield staged
        if multiplies:
            yield replace(staged, chunk_output=True)
            yield replace(staged, stage_output=False)
    yield replace(fit, chunk_output=True)
    if multiplies:
        yield replace(fit, stage_output=False)
    fit = replace(fit, stage_output=False, producer=False)
    yield fit
    if multiplies:
        for splits in range(_MOST_SPLITS + 1):
            yield replace(fit, operands_in_registers=True, splits=splits)
    fit = replace(fit, spill_scratch=True)
    yield fit
    if multiplies:
        yield replace(fit, operands_in_registers=True, splits=_MOST_SPLITS)


def _without_lanes(limits: list[Fit], multiplies: bool) -> Iterator[Fit]:
    *pipelined, fit = limits
    if not pipelined:
        yield fit
        yield replace(fit, narrow_strips=True)
    for staged in pipelined:
        yield staged
        if multiplies:
            yield replace(staged, narrow_strips=True)
            yield replace(staged, narrow_strips=True, skew=False)
    fit = replace(fit, narrow_strips=True, skew=False)
    yield fit
    if multiplies:
        for splits in range(1, _MOST_SPLITS + 1):
            yield replace(fit, splits=splits)
    fit = replace(fit, broadcast_by_rows=True, honour_aliases=True)
    yield fit
    if multiplies:
        yield replace(fit, splits=_MOST_SPLITS)


def describe(fit: Fit) -> Iterator[tuple[str, str, int | None]]:
    """A remark's code, text and count for each thing that was given up."""
    if fit.stages is not None:
        stages = "1 stage" if fit.stages == 1 else f"{fit.stages} stages"
        yield "fit.fewer_stages", f"loops have at most {stages}", fit.stages
    if fit.splits:
        parts = 1 << fit.splits
        yield "fit.split_operands", f"operands are loaded and multiplied in up to {parts} parts", parts
    if fit.chunk_output:
        yield "fit.chunked_output", "results are staged in chunks", None
    if not fit.stage_output:
        yield "fit.unstaged_output", "results are stored without staging", None
    if not fit.producer:
        yield "fit.no_producer", "no warps load ahead", None
    if fit.operands_in_registers:
        yield "fit.operands_in_registers", "left operands that never change stay in registers", None
    if fit.spill_scratch:
        yield "fit.spilled_scratch", "fragments change layout, and scans run, through global memory", None
    if fit.narrow_strips:
        yield "fit.narrow_strips", "loops and reductions go in narrow strips", None
    if not fit.skew:
        yield "fit.no_skew", "the cores take turns", None
    if fit.broadcast_by_rows:
        yield "fit.broadcast_by_rows", "rows are broadcast one by one", None
    if fit.honour_aliases:
        yield "fit.overlapping_tiles", "tiles overlap as annotated", None
