"""How a launch's blocks share the chip's cores."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.plugin.chip import Chip

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context

_FEWEST_CORES = 1 / 4
"""A launch that takes less of the chip probably runs beside others, which need the rest of each core."""


def owns_its_cores(launch: ir.Launch, chip: Chip, most_blocks: int = 1) -> bool:
    """Whether a core gets so few blocks that nothing is gained by sparing its registers and memory."""
    if not ir.is_constant(launch.grid):
        return False
    return _FEWEST_CORES < math.prod(ir.as_ints(launch.grid)) / chip.rates.cores <= most_blocks


def loads_early(ctx: Context) -> bool:
    """Whether threads may spend registers on what their loops will load next."""
    launch = ctx.launch
    if launch.by_hand or launch.roles or not ctx.options.vectorize or not owns_its_cores(ctx.written, ctx.chip):
        return False
    return not dataflow.may_wait(ctx.written.body) and not dataflow.calls_foreign_code(ctx.written.body)


def stages_wanted(chip: Chip, gemms: list[ir.Gemm]) -> int:
    """How many stages hide the loads of a loop that only multiplies."""
    row_bytes = max(gemm.sizes[2] * gemm.a.buffer.dtype.bits // 8 for gemm in gemms)
    fewest, most = chip.ring_stages
    return min(max(math.ceil(chip.ring_depth_bytes / row_bytes), fewest), most)
