"""Gives a persistent grid two of each accumulator that an engine holds, where there is room.

The engine then multiplies for the next block while the threads still take the result of the last:

    for turn in blocks:                     for turn in blocks:
        for k in serial(n):                     for k in serial(n):
            gemm(a, b, c_held)         ->           gemm(a, b, c_held)      # c_held has 2 versions
        copy(c_held, c)                         copy(c_held, c)
                                                advance(result)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import buffer_sizes, engines
from tilelang_core.passes.common import versions
from tilelang_core.passes.context import Context


def alternate(ctx: Context, body: ir.Block) -> ir.Block:
    def rule(loop: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(loop, ir.For) or not loop.over_blocks:
            return None
        for tile in _results(ctx, loop.body):
            neighbours = [each for each in ir.touches(loop.body) if each.memory == tile.memory]
            needed = ir.total(buffer_sizes.total_bytes(ctx, each) for each in (tile, *neighbours))
            if ctx.prover.proves(needed <= buffer_sizes.share(ctx, tile.memory)):
                ring = ir.Ring("result", 2)
                changed = ir.replace_buffers(loop.body, {tile: versions.versioned(tile, ring)})
                loop = dataclasses.replace(loop, body=(*changed, ir.Advance(ring, span=loop.span)))
                text = f"{tile.name} has two versions, so the next block's products overlap this one's epilogue"
                ctx.remark("schedule.two_accumulators", text, loop.span, buffers=(tile.name,))
        return loop

    return ir.rewrite(body, stmt=rule)


def _results(ctx: Context, block: ir.Block) -> list[ir.Buffer]:
    """The tiles that a signalled engine sums up, and that threads then fetch once, at the block's own level."""
    found = []
    for tile, (*products, (last, path)) in engines.users(block).items():
        is_summed = all(isinstance(stmt, ir.Gemm) and stmt.c.buffer is tile for stmt, _ in products)
        is_fetched = isinstance(last, ir.Copy) and len(path) == 1
        if products and is_summed and is_fetched and engines.completion_of(ctx, products[0][0]) == "signalled":
            found.append(tile)
    return found
