"""Gives two versions to tiles in the matrix engine's own memory, where there is room, so that it need not wait.

Threads then write the next step's operands during a product. And on a persistent grid, the engine multiplies for the
next block while they still take the result of the last:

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
    users = engines.users(body)
    taken = {tile: buffer_sizes.total_bytes(ctx, tile) for tile in users if _is_held(ctx, tile)}

    def double(loop: ir.For, tiles: list[ir.Buffer], name: str) -> ir.For | None:
        needed = ir.total([*taken.values(), *(taken[tile] for tile in tiles)])
        if not tiles or not ctx.prover.proves(needed <= buffer_sizes.share(ctx, tiles[0].memory)):
            return None
        taken.update({tile: 2 * taken[tile] for tile in tiles})
        ring = ir.Ring(name, 2)
        changed = ir.replace_buffers(loop.body, {tile: versions.versioned(tile, ring) for tile in tiles})
        return dataclasses.replace(loop, body=(*changed, ir.Advance(ring, span=loop.span)))

    def rule(loop: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(loop, ir.For):
            return None
        if not loop.over_blocks:
            return double(loop, [tile for tile in _operands(ctx, loop.body) if len(users[tile]) == 2], "operands")
        for tile in _results(ctx, loop.body):
            if doubled := double(loop, [tile], "result"):
                loop = doubled
                text = f"{tile.name} has two versions, so the next block's products overlap this one's epilogue"
                ctx.remark("schedule.two_accumulators", text, loop.span, buffers=(tile.name,))
        return loop

    # Inner loops come first, and so have the first claim.
    return ir.rewrite(body, stmt=rule) if taken else body


def _is_held(ctx: Context, tile: ir.Buffer) -> bool:
    memory = ctx.chip.memory(tile.memory)
    return memory is not None and memory.arrange is not None


def _operands(ctx: Context, block: ir.Block) -> list[ir.Buffer]:
    """Those that threads write for a gemm beside them, unless they must wait for its accumulator anyway."""
    copies = [stmt for stmt in ir.walk(block) if isinstance(stmt, ir.Copy)]
    written = {copy.dst.buffer for copy in copies if copy in block and _is_held(ctx, copy.dst.buffer)}
    gemms = [stmt for stmt in block if isinstance(stmt, ir.Gemm) and stmt.c.buffer not in ir.touches(copies)]
    return [tile for tile in ir.buffers_in(tuple(gemms)) if tile in written]


def _results(ctx: Context, block: ir.Block) -> list[ir.Buffer]:
    """The tiles that the engine sums up, and that threads then fetch once, at the block's own level."""
    found = []
    for tile, (*products, (last, path)) in engines.users(block).items():
        is_summed = all(isinstance(stmt, ir.Gemm) and stmt.c.buffer is tile for stmt, _ in products)
        if _is_held(ctx, tile) and products and is_summed and isinstance(last, ir.Copy) and len(path) == 1:
            found.append(tile)
    return found
