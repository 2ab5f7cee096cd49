"""Lets a loop's elementwise work run while the matrix engine does the previous iteration's last gemm.

It needs addresses and signals, and leaves waits to `barriers.py`. The last gemm gets a lag of 1, with the signals
around it, and is issued right behind the next iteration's first. Waits go as late as they can, and that does the rest:

    for k in range(n):                     gemm(q, x[0], s); softmax(s, p)
        gemm(q, x[k], s)                   for k in range(n - 1):
        softmax(s, p)             ->           gemm(q, x[k + 1], s)
        gemm(p, v[k], o)                       gemm(p, v[k], o)
                                               softmax(s, p)
                                           gemm(p, v[n - 1], o)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines, registers
from tilelang_core.passes.common import software_pipeline
from tilelang_core.passes.common.software_pipeline import Part, Pipeline
from tilelang_core.passes.context import Context


def overlap_products(ctx: Context, body: ir.Block) -> ir.Block:
    def rule(stmt: ir.Stmt) -> ir.Block | None:
        return _overlapped(ctx, stmt) if isinstance(stmt, ir.For) and stmt.stages else None

    return ir.rewrite(body, stmt=rule)


def _overlapped(ctx: Context, loop: ir.For) -> ir.Block | None:
    main = engines.main_agent(ctx)
    others = set(agents_by_role(ctx, loop)) - {main}
    own_loop = loop_of(ctx, loop, main)
    gemms = [s for s in own_loop.body if isinstance(s, ir.Gemm) and engines.completion_of(ctx, s) == "counted"]
    if len(gemms) < 2 or len(others) > 1 or not can_stand_alone(ctx, own_loop):
        return None
    pipeline = _assign_lags(own_loop, gemms[0], gemms[-1])
    if pipeline is None or software_pipeline.violation(ctx, pipeline):
        return None
    if not registers.can_overlap_gemms(ctx, loop):
        ctx.remark(
            "schedule.no_overlap", "the products do not overlap the work between them: too few registers", loop.span
        )
        return None
    ctx.remark("schedule.overlap", "this product runs during the next iteration's elementwise work", gemms[-1].span)

    pipelined = software_pipeline.build(ctx, pipeline)
    # Another role's statements keep the loop as it is.
    unchanged = tuple(loop_of(ctx, loop, agent) for agent in others)
    return (*ir.clone(unchanged), *pipelined)


def agents_by_role(ctx: Context, loop: ir.For) -> list[str]:
    """One agent for each role that works in the loop. A role's agents share its program, and so its loop."""
    agents = (engines.agent_of(ctx, stmt.engine) for stmt in ir.walk(loop.body))
    return list({ctx.chip.engine(agent).role: agent for agent in agents}.values())


def loop_of(ctx: Context, loop: ir.For, agent: str) -> ir.For:
    """The loop with only the statements of an agent's role. Each role counts its own way round the rings."""
    body: list[ir.Stmt] = []
    for stmt in loop.body:
        if isinstance(stmt, ir.Advance):
            body.append(dataclasses.replace(stmt, engine=agent))
        elif isinstance(stmt, ir.Let) or ctx.chip.engine(stmt.engine).role == ctx.chip.engine(agent).role:
            body.append(stmt)
    return dataclasses.replace(loop, body=tuple(body))


def can_stand_alone(ctx: Context, loop: ir.For) -> bool:
    """Whether the main agent's loop can be taken apart from the other's, and is not yet pipelined in another way."""
    main = engines.main_agent(ctx)
    if any(engines.agent_of(ctx, stmt.engine) != main for stmt in ir.walk(loop.body)):
        return False
    # Both loops would need the variable or the extent, as it is at that point of the program.
    if any(buffer.replayed for buffer in ir.writes(loop.body)) or ir.loads_in(loop.extent):
        return False
    if dataflow.leaves_early(loop.body):
        return False
    frees_late = any(isinstance(stmt, ir.Signal) and stmt.when is not ir.TRUE for stmt in loop.body)
    return not frees_late and not dataflow.contains(loop.body, ir.Need)


def _assign_lags(loop: ir.For, first_gemm: ir.Gemm, last_gemm: ir.Gemm) -> Pipeline | None:
    """`None` unless the body is a head up to the first gemm, elementwise work, and a tail with just the last gemm."""
    work = [stmt for stmt in loop.body if not isinstance(stmt, ir.Advance)]
    start = work.index(last_gemm)
    while isinstance(work[start - 1], ir.Await):
        start -= 1
    tail = work[start:]
    if any(stmt is not last_gemm and not isinstance(stmt, ir.Await | ir.Signal) for stmt in tail):
        return None
    rest = [stmt for stmt in loop.body if stmt not in tail]
    split = rest.index(first_gemm) + 1
    head = rest[:split]
    middle = rest[split:]
    if not dataflow.contains(middle, ir.Parallel) or not _rings_have_room(head, tail):
        return None
    return Pipeline(loop, [Part(head), Part(tail, lag=1), Part(middle)])


def _rings_have_room(head: list[ir.Stmt], tail: list[ir.Stmt]) -> bool:
    """Whether the producer can go on loading although the tail's tiles are freed an iteration later."""
    if any(tile.ring for tile in ir.writes(head) & ir.reads(tail)):
        return False  # only slots that the threads merely read are held for longer
    awaited = {tile for stmt in tail if isinstance(stmt, ir.Await) for tile in stmt.buffers}
    for stmt in tail:
        if not isinstance(stmt, ir.Await | ir.Signal):
            continue
        for tile in stmt.buffers:
            # A tile that the head uses too is held for two iterations, and a third slot must be there to load into.
            if not tile.ring or (tile not in awaited and stmt.channel.ring.slots <= 2):
                return False
    return True
