"""Frees together the tiles of a ring that threads read themselves, since each such signal needs a fence before it.

Needs signals. A slot is then held a little longer, so the ring must have slots to spare:

    use(scales); signal(scales_free)                use(scales)
    use(codes); signal(codes_free)          ->      use(codes); signal(scales_free); signal(codes_free)
    advance(stage)                                  advance(stage)

The loader waits for these only a whole lap later, so nothing that the threads await in between can depend on them.
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.passes.context import Context
from tilelang_core.passes.synchronise.barriers import read_by_threads

_FEWEST_SLOTS = 4


def free_together(ctx: Context, body: ir.Block) -> ir.Block:
    main, read = engines.main_agent(ctx), read_by_threads(body)

    def needs_fence(signal: ir.Signal) -> bool:
        channel = signal.channel
        rule = ctx.chip.rule(main, channel.receiver)
        frees = channel.primed and channel.sender == main and channel.ring.slots >= _FEWEST_SLOTS
        is_read = any(buffer.storage in read for buffer in signal.buffers)
        return frees and is_read and bool(rule and rule.fence) and signal.when is ir.TRUE

    def joined(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        waiting: list[ir.Signal] = []
        for stmt in block:
            if isinstance(stmt, ir.Signal) and needs_fence(stmt):
                waiting = [*(each for each in waiting if each.channel.ring is stmt.channel.ring), stmt]
                result = [*(each for each in result if each not in waiting), *waiting]
                continue
            if dataflow.contains([stmt], ir.Advance | ir.Jump):
                waiting = []
            result.append(ir.map_blocks(stmt, joined))
        return tuple(result)

    return joined(body)
