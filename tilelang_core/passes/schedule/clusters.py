"""Runs the blocks of a persistent grid in clusters of two, which load the tiles that they have in common only once.

Needs a body whose loads belong to a producer, before the grid is mapped. Leaves a mask on each common load:

    copy(A[row * 64, k * 64], a)            copy(A[row * 64, k * 64], a)
    copy(B[k * 64, col * 64], b)     ->     copy(B[k * 64, col * 64], b, multicast=0b11)

`synchronise/remote_signals.py` then has both blocks free each slot, and `lower/roles.py` adds the cluster's barriers.
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context

_PAIR = 2
_BOTH_BLOCKS = 0b11


def pair_blocks(ctx: Context, body: ir.Block, order: ir.BlockOrder) -> tuple[int, ir.Block]:
    """The size of a cluster, which is 1 where pairs are impossible or would not pay, and the body for it."""
    if ctx.chip.multicast_pays is None:
        return 1, body
    common = _common_loads(ctx, body, order)
    if not common or not (order.pairs or ctx.chip.multicast_pays(common)):
        return 1, body
    names = tuple(tile.name for tile in dict.fromkeys(load.dst.buffer.storage for load in common))
    text = f"blocks run in pairs, which share the loads of {', '.join(names)}"
    ctx.remark("schedule.pairs", text, ctx.launch.span, buffers=names)
    masked: dict[ir.Stmt, ir.Stmt] = {load: dataclasses.replace(load, multicast=_BOTH_BLOCKS) for load in common}
    return _PAIR, ir.replace_statements(body, masked)


def _common_loads(ctx: Context, body: ir.Block, order: ir.BlockOrder) -> list[ir.Copy]:
    """The loads into tiles that blocks 2n and 2n + 1 fill with the same data, at the same steps."""
    # The two are neighbours across a panel, if every panel has an even number of lines.
    across = 1 if order.along == "row" else 0
    if order.panel % _PAIR or not ctx.prover.divides(_PAIR, ctx.launch.grid[across]):
        return []
    differing = dataflow.tainted(body, [ctx.launch.blocks[across]], results=True)

    main = ctx.chip.engine("").role
    loads: list[ir.Stmt] = []
    around: set[ir.Stmt] = set()
    for stmt, path in dataflow.paths(body):
        if ctx.chip.engine(stmt.engine).role != main:
            loads.append(stmt)
            around.update(dataflow.enclosing(path))

    # Each block waits for the other's signals, so both must go round one ring, in one loop of the same length.
    rings = {tile.ring for tile in ir.writes(loads)}
    if len(rings) != 1 or None in rings or len(around) != 1:
        return []
    if not all(ctx.chip.engine(load.engine).one_thread for load in loads):
        return []
    if dataflow.depends_on(around.pop(), differing):
        return []

    private = ir.writes(load for load in loads if dataflow.depends_on(load, differing))
    return [load for load in loads if isinstance(load, ir.Copy) and load.dst.buffer.storage not in private]
