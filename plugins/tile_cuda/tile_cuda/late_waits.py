"""Drops the wait or the fence after a move of tensor memory, where a later one does its work.

Each move comes with both. But a fence is needed only before the thread tells others to go on, and the wait for a store
only before that, or before its cells or registers are used again:

    store(o); wait; fence               store(o)
    store(p); wait; fence      ->       store(p); wait; fence
    signal(ready)                       signal(ready)
"""

from __future__ import annotations

from typing import NamedTuple

from tile_cuda.tensor_memory import FENCE, NAME, STORE_ENGINE
from tilelang_core import ir
from tilelang_core.lowering import Context


class _Ahead(NamedTuple):
    """What surely comes before the thread next tells others to go on."""

    fence: bool = False
    wait: bool = False
    """For its stores."""
    used: frozenset[ir.Buffer] = frozenset()
    """The buffers that may be used before that wait."""

    def either(self, other: _Ahead) -> _Ahead:
        return _Ahead(self.fence and other.fence, self.wait and other.wait, self.used | other.used)


def drop_repeated(ctx: Context, body: ir.Block) -> ir.Block:
    """It runs on lowered code. An author's roles may tell one another in ways that no pass sees."""
    if ctx.launch.by_hand or ctx.launch.allocation.memory_use[NAME] is ir.ZERO:
        return body
    return _backwards(ctx, body, _Ahead())[0]


def _backwards(ctx: Context, block: ir.Block, ahead: _Ahead) -> tuple[ir.Block, _Ahead]:
    """Given what follows the block: the statements that stay, and what follows its start."""
    kept: list[ir.Stmt] = []
    rest = list(block)
    while rest:
        stmt = rest.pop()
        match stmt:
            case ir.Fence(name) if name == FENCE:
                if ahead.fence:
                    continue
                ahead = _Ahead(fence=True)
            case ir.Wait(queue) if queue == STORE_ENGINE:
                if ahead.wait and not _conflict(ctx, _unfinished(rest), ahead.used):
                    rest.pop()  # Its commit.
                    continue
                ahead = _Ahead(ahead.fence, wait=True)
            case ir.If() | ir.For() | ir.While() | ir.Team():
                stmt, ahead = _nested(ctx, stmt, ahead)
            case _ if _may_hand_over(stmt):
                ahead = _Ahead()
            case _:
                ahead = ahead._replace(used=ahead.used | ir.touches([stmt]))
        kept.append(stmt)
    return tuple(reversed(kept)), ahead


def _nested(ctx: Context, stmt: ir.Stmt, after: _Ahead) -> tuple[ir.Stmt, _Ahead]:
    at_end = after
    while True:
        results = {block: _backwards(ctx, block, at_end) for block in ir.blocks_of(stmt)}
        first, *others = (ahead for _, ahead in results.values())
        if not isinstance(stmt, ir.For | ir.While) or at_end.either(first) == at_end:
            break
        at_end = at_end.either(first)
    surely_runs = isinstance(stmt, ir.If) or (isinstance(stmt, ir.For) and ctx.prover.bounds(stmt.extent)[0] >= 1)
    before = first.either(others[0] if others else first if surely_runs else after)
    used = before.used | {region.buffer.storage for region, _ in ir.own_accesses(stmt)}
    return ir.map_blocks(stmt, lambda block: results[block][0]), before._replace(used=used)


def _unfinished(before: list[ir.Stmt]) -> set[ir.Buffer]:
    """The tiles and registers of the block's stores so far."""
    return ir.touches(stmt for stmt in ir.walk(before) if stmt.engine == STORE_ENGINE)


def _conflict(ctx: Context, some: set[ir.Buffer], others: frozenset[ir.Buffer]) -> bool:
    return any(ctx.launch.allocation.overlap(one, other) for one in some for other in others)


def _may_hand_over(stmt: ir.Stmt) -> bool:
    """Or jump, which is not followed."""
    if isinstance(stmt, ir.Signal):
        return not stmt.buffers or any(buffer.memory == NAME for buffer in stmt.buffers)
    return isinstance(stmt, ir.Barrier | ir.ClusterBarrier | ir.Jump)
