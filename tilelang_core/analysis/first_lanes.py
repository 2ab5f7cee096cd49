"""Finds the branches that only the first lanes of warps take, for chips that have a cheaper way to pick those."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilelang_core import ir

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context


def taken_by_first_lanes(ctx: Context, body: ir.Block) -> dict[ir.If, ir.Expr]:
    """Each branch that whole warps reach and only their first lanes take, with the test of `ctx.warp` that picks them.

    It is for the lowered code of a launch to which no threads were added.
    """
    thread, width = ctx.launch.thread, ctx.lanes.width
    if ctx.launch.threads % width:
        return {}
    uniformity = ctx.uniformity(body)
    warps = np.arange(ctx.launch.threads) // width
    found: dict[ir.If, ir.Expr] = {}
    for branch in ir.walk(body):
        if not isinstance(branch, ir.If) or branch.otherwise or ir.vars_in(branch.condition) != {thread}:
            continue
        if (table := uniformity.table(branch.condition)) is None:
            continue
        present = uniformity.present(branch)
        takers = np.flatnonzero(table.astype(bool) & present)
        if not takers.size or (takers % width).any():
            continue
        if all(uniformity.is_reached_together(branch, warps == warp) for warp in warps[takers]):
            test = ctx.prover.simplify(ir.substitute(branch.condition, {thread: ctx.warp * width}))
            found[branch] = ir.TRUE if set(warps[takers]) == set(warps[present]) else test
    return found
