"""Lets the one loop that reads a copy of a shared tile read the original, which spares a trip through the banks.

Needs tile operations as loops. Such copies come from tiles that are loaded ahead as they are stored:

    copy(x_stored, x)
    parallel(i): y[i] = x[i]        ->      parallel(i): y[i] = float32(x_stored[i])
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context


def forward_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    uses = dataflow.use_counts(body)
    plain = dataflow.plain_buffers(body)

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for previous, stmt in zip((None, *block), block, strict=False):
            if isinstance(previous, ir.Copy) and isinstance(stmt, ir.Parallel) and _is_read_once(previous, stmt):
                tile = previous.dst.buffer
                if tile.storage not in plain and uses[tile] == 2:
                    result[-1] = _reading_original(previous, stmt)
                    continue
            result.append(ir.map_blocks(stmt, visit))
        return tuple(result)

    return body if ctx.launch.by_hand else visit(body)


def _is_read_once(copy: ir.Copy, loop: ir.Parallel) -> bool:
    src, dst = copy.src.buffer, copy.dst.buffer
    is_whole = copy.src.is_whole and copy.dst.is_whole and src.shape == dst.shape
    if not is_whole or not src.memory == dst.memory == ir.SHARED or src.storage in ir.writes(loop.body):
        return False
    return loop.extents == copy.dst.shape and dst[copy.dst.at(loop.vars)] in ir.loads_in(*ir.walk(loop.body))


def _reading_original(copy: ir.Copy, loop: ir.Parallel) -> ir.Stmt:
    at = copy.dst.at(loop.vars)
    return ir.substitute(loop, {copy.dst.buffer[at]: ir.cast(copy.src.buffer[at], copy.dst.buffer.dtype)})
