"""Starts together the blocks that stream the short rows beside one another's, as the heads of a narrow cache do.

Memory is slower in pieces of one cache line. Two blocks that run as a cluster ask for neighbouring lines at about the
same time, so each can fetch the other's with its own.
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.passes.context import Context
from tilelang_core.passes.schedule import block_order

_LINE_BYTES = 128
_PAIR = 2


def interleaved_axis(ctx: Context, body: ir.Block) -> int | None:
    """The axis of the grid that picks one short row among its neighbours, in all that the producer loads ahead."""
    if ctx.chip.multicast_pays is None or ctx.launch.by_hand:
        return None
    copies = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Copy) and engines.is_produced(ctx, stmt.engine))
    loads = [copy.src for copy in copies if copy.dst.buffer.ring]
    picking = {_picks_short_row(load) for load in loads}
    if len(picking) != 1 or (block := picking.pop()) not in ctx.launch.blocks:
        return None
    # Blocks that read the same tiles gain more from staying together.
    for other, extent in zip(ctx.launch.blocks, ctx.launch.grid, strict=True):
        if extent is not ir.ONE and not dataflow.depends_on(loads, dataflow.tainted(body, [other])):
            return None
    axis = next(axis for axis, each in enumerate(ctx.launch.blocks) if each is block)
    return axis if ctx.prover.divides(_PAIR, ctx.launch.grid[axis]) else None


def _picks_short_row(load: ir.Region) -> ir.Expr | None:
    tensor = load.buffer
    if len(tensor.shape) < 3 or load.extents[-2] is not ir.ONE:
        return None
    pitch = ir.as_int(tensor.steps[-2] * tensor.dtype.bytes)
    return load.origin[-2] if pitch is not None and pitch <= _LINE_BYTES else None


def in_pairs(ctx: Context, body: ir.Block, flat: ir.Launch, axis: int) -> ir.Launch:
    """`flat` is the launch with all of its blocks along x."""
    launch = ctx.launch
    text = f"blocks start in pairs along {launch.blocks[axis].name}, since their rows lie side by side"
    ctx.remark("schedule.neighbours", text, launch.span)
    order = [axis, *(other for other in range(len(launch.grid)) if other != axis)]
    blocks, grid = tuple(launch.blocks[at] for at in order), tuple(launch.grid[at] for at in order)
    turned = dataclasses.replace(ctx, launch=dataclasses.replace(launch, blocks=blocks, grid=grid))
    return dataclasses.replace(flat, body=(*block_order.locate(turned, flat.blocks[0], None), *body), cluster=_PAIR)
