"""Takes the stages from several short loops in a row, where many small blocks would share a core without them.

Such a loop ends before its ring has gone round twice. The other blocks on the core hide its loads better, and the
rings would leave no memory for them. Only `For.stages` changes.
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import registers
from tilelang_core.passes.context import Context

_BLOCKS_ON_A_CORE = 4
"""So many must fit its registers, and the grid must have them."""


def drop_stages(ctx: Context, body: ir.Block) -> ir.Block:
    launch, lanes = ctx.launch, ctx.lanes
    loops = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For) and stmt.stages > 1]
    if len(loops) < 2 or launch.by_hand or ctx.options.keep_tiles or not ctx.chip.rates.are_measured:
        return body
    if any(ctx.prover.bounds(loop.extent)[1] > loop.stages + 1 for loop in loops):
        return body
    words = registers.peak_words(body) + lanes.instruction_margin * launch.threads
    blocks = ctx.prover.bounds(ir.product(launch.grid))[0]
    if words * _BLOCKS_ON_A_CORE > lanes.core_registers or blocks < _BLOCKS_ON_A_CORE * ctx.chip.rates.cores:
        return body

    def without_stages(loop: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(loop, ir.For) or loop.stages < 2:
            return None
        text = "the loop is too short for its stages, whose memory goes to more blocks; TL_KEEP_TILES keeps them"
        ctx.remark("schedule.no_stages", text, loop.span)
        return dataclasses.replace(loop, stages=0)

    return ir.rewrite(body, stmt=without_stages)
