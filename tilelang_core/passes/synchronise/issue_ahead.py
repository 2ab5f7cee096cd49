"""Lets a matrix engine with a role of its own start the next iteration while the threads still work on this one.

It needs the signals. They order all that the roles share, so only the engine's loop changes: its last products get a
lag of 1. That is done if the roles cannot then come to wait for one another in a circle.

    for k in range(n):                        gemm(q, x[0], s)
        gemm(q, x[k], s); signal(s)           for k in range(n - 1):
        await(p); gemm(p, v[k], o)     ->         gemm(q, x[k + 1], s); signal(s)
                                                  await(p); gemm(p, v[k], o)
                                              await(p); gemm(p, v[n - 1], o)
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.passes.common import software_pipeline
from tilelang_core.passes.common.software_pipeline import Part, Pipeline
from tilelang_core.passes.context import Context
from tilelang_core.passes.synchronise.overlap import agents_by_role, can_stand_alone, loop_of

_Handover = ir.Signal | ir.Await


def issue_ahead(ctx: Context, body: ir.Block) -> ir.Block:
    def rule(stmt: ir.Stmt) -> ir.Block | None:
        return _ahead(ctx, stmt) if isinstance(stmt, ir.For) and stmt.stages else None

    return ir.rewrite(body, stmt=rule)


def _ahead(ctx: Context, loop: ir.For) -> ir.Block | None:
    gemms = [s for s in loop.body if isinstance(s, ir.Gemm) and engines.completion_of(ctx, s) == "signalled"]
    main = engines.main_agent(ctx)
    if len(gemms) < 2 or not can_stand_alone(ctx, loop_of(ctx, loop, main)):
        return None
    issuer = gemms[0].engine
    others = [loop_of(ctx, loop, agent) for agent in agents_by_role(ctx, loop) if agent != issuer]
    own = loop_of(ctx, loop, issuer)
    for last_ahead in reversed(gemms[:-1]):
        pipeline = _assign_lags(own, last_ahead, main)
        if pipeline and not software_pipeline.violation(ctx, pipeline) and _keeps_going(pipeline, others, main):
            text = "this product runs during the previous iteration's elementwise work"
            ctx.remark("schedule.overlap", text, last_ahead.span)
            loops = (
                *(stmt for other in others for stmt in ir.clone((other,))),
                *_without_first_waits(software_pipeline.build(ctx, pipeline), _implied(pipeline, others, main)),
            )
            ctx.prover.learn(loops)
            return loops
    return None


def _assign_lags(loop: ir.For, last_ahead: ir.Gemm, main: str) -> Pipeline | None:
    """`None` unless the products after `last_ahead` wait for the threads, and the two parts count their own phases."""
    work = [stmt for stmt in loop.body if not isinstance(stmt, ir.Advance | ir.Let)]
    split = work.index(last_ahead) + 1
    while isinstance(signal := work[split], ir.Signal) and ir.touches(work[:split]).issuperset(signal.buffers):
        split += 1
    head, tail = work[:split], work[split:]
    awaited = [stmt.channel for stmt in tail if isinstance(stmt, ir.Await)]
    if not any(channel.sender == main and not channel.primed for channel in awaited):
        return None
    behind = _counters(tail)
    if behind & _counters(head):
        return None
    names = [stmt for stmt in loop.body if isinstance(stmt, ir.Let)]
    advances = [stmt for stmt in loop.body if isinstance(stmt, ir.Advance)]
    tail += [stmt for stmt in advances if stmt.ring in behind]
    last = [stmt for stmt in advances if stmt.ring not in behind]
    return Pipeline(loop, [Part([*names, *head]), Part(tail, lag=1), Part(last)], names)


def _counters(block: Iterable[ir.Stmt]) -> set[ir.Ring]:
    """The rings that only count the phases of the block's channels, and give no buffer its versions."""
    handovers = (stmt for stmt in block if isinstance(stmt, _Handover))
    return {stmt.channel.ring for stmt in handovers if stmt.channel.ring is not stmt.buffers[0].ring}


def _implied(pipeline: Pipeline, others: Sequence[ir.For], main: str) -> set[ir.Channel]:
    """Those on which threads free a tile before they give the last products theirs, so that a loop leaves it free."""
    head, tail, _ = (part.statements for part in pipeline.parts)
    awaited = {stmt.channel for stmt in tail if isinstance(stmt, ir.Await) and not stmt.channel.primed}
    statements = (stmt for loop in others for stmt in _at_the_latest(loop.body, main))
    sent = [stmt.channel for stmt in statements if isinstance(stmt, ir.Signal) and stmt.channel.sender == main]
    last = max((position for position, channel in enumerate(sent) if channel in awaited), default=0)
    return {channel for channel in sent[:last] if channel.primed and channel.ring in _counters(head)}


def _without_first_waits(block: Sequence[ir.Stmt], channels: set[ir.Channel]) -> ir.Block:
    """Drops the waits for those channels that come before the steady loop."""
    steady = next((position for position, stmt in enumerate(block) if dataflow.contains([stmt], ir.For)), 0)
    before = tuple(block[:steady])
    before = ir.rewrite(
        before, stmt=lambda stmt: () if isinstance(stmt, ir.Await) and stmt.channel in channels else None
    )
    return (*before, *block[steady:])


def _keeps_going(pipeline: Pipeline, others: Sequence[ir.For], main: str) -> bool:
    """Plays through the roles' signals until every ring has gone round. No role has a choice, so once will do."""
    rounds = 2 + max(stmt.ring.slots for stmt in pipeline.loop.body if isinstance(stmt, ir.Advance))
    head, tail, _ = (part.statements for part in pipeline.parts)
    programs = [[*head, *[*head, *tail] * (rounds - 1), *tail]]
    programs += [_at_the_latest(loop.body, main) * rounds for loop in others]
    queues = [deque(stmt for stmt in program if isinstance(stmt, _Handover)) for program in programs]
    unanswered: Counter[ir.Channel] = Counter()

    def can_go(stmt: _Handover) -> bool:
        return (
            isinstance(stmt, ir.Signal) or unanswered[stmt.channel] + stmt.channel.primed * stmt.channel.ring.slots > 0
        )

    while ready := next((queue for queue in queues if queue and can_go(queue[0])), None):
        stmt = ready.popleft()
        unanswered[stmt.channel] += 1 if isinstance(stmt, ir.Signal) else -1
    return not any(queues)


def _at_the_latest(block: ir.Block, main: str) -> list[ir.Stmt]:
    """`barriers.py` may hold back the signals with which threads free a shared tile, until the iteration ends."""

    def may_be_held(stmt: ir.Stmt) -> bool:
        if not isinstance(stmt, ir.Signal):
            return False
        return stmt.channel.primed and stmt.channel.sender == main and stmt.buffers[0].memory == ir.SHARED

    return sorted(block, key=may_be_held)
