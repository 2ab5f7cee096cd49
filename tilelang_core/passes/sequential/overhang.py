"""Shrinks a product's tile to its tensors, where it is larger than they are and the kernel cannot tell.

One thread computes all of a tile, so a tile of 128 rows would make a product of one row take 128 times the work.
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.passes.context import Context
from tilelang_core.passes.shape import axes, sums


def trim_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    """Needs a normalised body."""
    found = None if ctx.options.keep_tiles else sums.find(ctx.prover, ctx.launch)
    lone = (block for block, count in zip(ctx.launch.blocks, ctx.launch.grid, strict=True) if count is ir.ONE)
    choices = (axes.find(ctx.prover, body, block, ir.ONE, (found.totals[0], 0)) for block in lone) if found else ()
    axis = next(filter(None, choices), None)
    if not axis or not axis.is_clipped or not 0 < (rows := ir.as_int(axis.length) or 0) < axis.size:
        return body
    text = f"tiles have {rows} of their {axis.size} rows, since the tensors have no more"
    ctx.remark("schedule.trimmed", text, ctx.launch.span, count=rows)
    return axes.resized(body, axis, rows, axis.counter)[0]
