"""Has a warp elect the thread that starts an author's copies. Unless ptxas sees that it is alone, it loops round each.

It runs on lowered code. A whole warp elects its first lane, so the thread is the one that the author named:

    if thread % 128 == 0:           ->      if warp % 4 == 0:
        tma_load(...)                           if elect_one(): tma_load(...)
"""

from __future__ import annotations

import numpy as np

from tile_cuda import producer
from tile_cuda.ptx import WARP
from tilelang_core import ir
from tilelang_core.lowering import Context


def elect_leaders(ctx: Context, body: ir.Block) -> ir.Block:
    if not ctx.launch.by_hand or ctx.launch.threads % WARP or not ir.descriptors_in(body):
        return body
    uniformity = ctx.uniformity(body)
    warps = np.arange(ctx.launch.threads) // WARP

    def elect(branch: ir.Stmt) -> ir.Block | None:
        if not isinstance(branch, ir.If) or branch.otherwise or not ir.descriptors_in(branch.then):
            return None
        table = uniformity.table(branch.condition)
        if table is None or ir.vars_in(branch.condition) != {ctx.launch.thread}:
            return None
        present = uniformity.present(branch)
        leaders = np.flatnonzero(table.astype(bool) & present)
        if not leaders.size or (leaders % WARP).any():
            return None
        if not all(uniformity.is_reached_together(branch, warps == warp) for warp in warps[leaders]):
            return None
        if set(warps[leaders]) == set(warps[present]):
            return producer.by_elected(branch)
        in_first_lane = ir.substitute(branch.condition, {ctx.launch.thread: ctx.warp * WARP})
        return ir.when(ctx.prover.simplify(in_first_lane), producer.by_elected(branch))

    # The analysis knows the statements as they are now.
    changes = {stmt: ir.located(elected, stmt) for stmt in ir.walk(body) if (elected := elect(stmt)) is not None}
    return ir.replace_statements(body, changes)
