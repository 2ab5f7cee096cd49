"""Pipelines the loads that asynchronous engines do, by giving their tiles a ring of versions.

It needs copies that have their engines. A signalled engine runs ahead by itself, so its loads need only more slots
(`signalled_rings.py`). Loads on a counted engine hold up the threads that wait for them, so they get a negative lag:

    for k in range(n), 2 stages:           copy(A[0], a); commit
        copy(A[k], a)                      for k in range(n):
        gemm(a, b, c)               ->         need(a)
                                               if k + 1 < n: copy(A[k + 1], a one slot ahead)
                                               commit
                                               gemm(a, b, c)
                                               advance(stage)
                                           drained(stage)

`Need` and `Drained` tell the synchronise stage where to wait, and that nothing is left to wait for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.passes.common import software_pipeline, versions
from tilelang_core.passes.common.software_pipeline import Part, Pipeline, stages_of
from tilelang_core.passes.context import Context
from tilelang_core.passes.schedule.pipeliner import signalled_rings


def schedule(ctx: Context, body: ir.Block) -> ir.Block:
    plain = dataflow.plain_buffers(body)
    # By the loop's variable, since a loop is another object once those inside it have been rewritten.
    tiles: dict[ir.Var, list[ir.Buffer]] = {}
    for loop, path in dataflow.paths(body):
        if isinstance(loop, ir.For) and stages_of(ctx, loop) > 1:
            refilled = [tile for tile in _refilled(ctx, loop) if tile not in plain]
            tiles[loop.var] = [tile for tile in refilled if not dataflow.is_live_after(path, tile)]

    rings = signalled_rings.SignalledRings(ctx)

    def pipeline(stmt: ir.Stmt) -> ir.Block | None:
        if isinstance(stmt, ir.For) and stmt.var in tiles:
            return _load_ahead(ctx, rings.add_to(stmt, tiles[stmt.var]), tiles[stmt.var])
        return None

    body = ir.rewrite(body, stmt=pipeline)
    if ctx.chip.lanes and engines.loads_asynchronously(ctx):
        _report_waiting_loads(ctx, body)
    return body


def _refilled(ctx: Context, loop: ir.For) -> list[ir.Buffer]:
    """The buffers that an asynchronous copy fills in each iteration, before all of their uses in it."""
    found = []
    for buffer, ((first, path), *later) in engines.users(loop.body).items():
        if not isinstance(first, ir.Copy) or engines.completion_of(ctx, first) == "immediate":
            continue
        if buffer.memory == ir.GLOBAL and not buffer.workspace:
            continue
        if first.src.buffer.workspace:  # which has one slot
            continue
        # A ring that a producer fills stays in step if an iteration is left before its load. Nothing else does.
        exits = dataflow.exits(loop.body)
        if exits and not (ctx.chip.lanes and engines.is_produced(ctx, first.engine) and max(exits) < path[0][1]):
            continue
        in_no_inner_loop = all(isinstance(outer, ir.If) for outer in dataflow.enclosing(path))
        covers_all_uses = all(_is_in_block_of(ctx, use, use_path, path) for use, use_path in later)
        if in_no_inner_loop and covers_all_uses and dataflow.overwrites(first, buffer):
            found.append(buffer)
    return found


def _is_in_block_of(ctx: Context, use: ir.Stmt, path: dataflow.Path, load_path: dataflow.Path) -> bool:
    """Whether a use is in the same block of statements as the load, so that it never runs without that."""
    depth = len(load_path)
    if len(path) < depth or path[depth - 1][0] is not load_path[-1][0]:
        return False
    # With lanes, a ring's channels count laps, so a second load must also happen exactly once in each.
    is_load = isinstance(use, ir.Copy) and engines.completion_of(ctx, use) == "signalled"
    must_run_once = ctx.chip.lanes is not None and is_load
    return len(path) == depth or not must_run_once


def _load_ahead(ctx: Context, loop: ir.For, tiles: list[ir.Buffer]) -> ir.Block:
    """Pipelines the loads into `tiles` that counted engines do."""
    changing = dataflow.tainted(loop.body, dataflow.may_change(loop.body), results=True)
    copies = _early_copies(ctx, loop, tiles, changing)
    slots = int(min(stages_of(ctx, loop), ctx.prover.bounds(loop.extent)[1]))
    if not copies or slots < 2:
        return (loop,)

    ring = ir.Ring("stage", slots)
    storage = {copy.dst.buffer: versions.versioned(copy.dst.buffer, ring) for copy in copies}
    signalled_rings.announce(ctx, loop, list(storage), ring)
    # Each copy is its tile's first use and reads nothing that the loop writes, so the loads may open the body.
    loads = ir.clone(_slice(loop.body, copies, changing), storage)
    work = ir.substitute(ir.replace_statements(loop.body, dict.fromkeys(copies, ())), storage)
    parts = _assign_lags(ctx, loads, work, tuple(storage.values()), ring, ir.as_int(loop.extent) == slots)
    result = software_pipeline.build(ctx, Pipeline(dataclasses.replace(loop, body=(*loads, *work)), parts))

    is_reloaded = any(isinstance(stmt, ir.Copy) and stmt.dst.buffer.ring is ring for stmt in ir.walk(work))
    if not is_reloaded:
        result = (*result, ir.Drained(ring))
    ctx.prover.learn(result)
    return result


def _assign_lags(
    ctx: Context, loads: ir.Block, work: ir.Block, tiles: tuple[ir.Buffer, ...], ring: ir.Ring, is_short: bool
) -> list[Part]:
    reader = _counted_reader(ctx, work, tiles)
    # Such an engine is still reading the previous slot. Its fence may wait for loads, so they come just after it.
    distance = max(1, ring.slots - 2) if reader else ring.slots - 1
    # An iteration past the end still commits, so that waits can count on one group each.
    queues = dict.fromkeys(stmt.engine for stmt in ir.walk(loads) if isinstance(stmt, ir.Copy))
    loading = Part(loads, lag=-distance, always=[ir.Commit(queue) for queue in queues])
    # Waiting first lets one barrier both publish this slot and free the previous one.
    waiting = Part([ir.Need(tiles, engine=reader)])
    advancing = Part([ir.Advance(ring)])
    if is_short:  # Each iteration has a slot of its own, so all loads start at once, and the wait can come late.
        first = next((at for at, stmt in enumerate(work) if not ir.touches([stmt]).isdisjoint(tiles)), 0)
        return [Part(work[:first]), waiting, Part(work[first:]), loading._replace(lag=-ring.slots), advancing]
    if ring.slots > 2 and not reader:
        # With slots to spare the loads come last, where they fill the gaps between the work's final instructions.
        return [waiting, Part(work), loading, advancing]
    return [waiting, loading, Part(work), advancing]


def _counted_reader(ctx: Context, work: ir.Block, tiles: tuple[ir.Buffer, ...]) -> str:
    """The counted engine on which a gemm reads any of the tiles, or "" if there is none."""
    for stmt in ir.walk(work):
        is_counted_gemm = isinstance(stmt, ir.Gemm) and engines.completion_of(ctx, stmt) == "counted"
        if is_counted_gemm and ir.reads([stmt]).intersection(tiles):
            return stmt.engine
    return ""


def _early_copies(
    ctx: Context, loop: ir.For, tiles: list[ir.Buffer], changing: set[ir.Var | ir.Buffer]
) -> list[ir.Copy]:
    """Each tile's first copy or parts, if they are counted and an earlier iteration can tell what they would load."""
    bound_in_loop = {var for stmt in ir.walk([loop]) for var in ir.bound_by(stmt)}
    unseen = set(tiles)
    latest: dict[ir.Buffer, ir.Copy] = {}
    copies: list[ir.Copy] = []
    for copy, path in dataflow.paths(loop.body):
        if not isinstance(copy, ir.Copy):
            continue
        tile = copy.dst.buffer
        is_next_part = tile in latest and latest[tile].part == copy.part - 1 > 0 and latest[tile] in copies
        latest[tile] = copy
        if tile not in unseen and not is_next_part:
            continue
        unseen.discard(tile)
        if dataflow.depends_on((copy.src, *dataflow.enclosing(path)), changing):
            reason = "its source depends on the loop's writes; compute where it reads before the loop"
            ctx.remark(
                "schedule.not_loaded_ahead",
                f"{tile.name} is not loaded ahead: {reason}",
                copy.span,
                buffers=(tile.name,),
            )
        elif engines.completion_of(ctx, copy) == "counted" and not ir.vars_in(copy.src.buffer) & bound_in_loop:
            copies.append(copy)
    return copies


def _slice(block: ir.Block, copies: Collection[ir.Stmt], changing: set[ir.Var | ir.Buffer]) -> ir.Block:
    """`copies`, with the conditions and named values around them."""
    kept: list[ir.Stmt] = []
    for stmt in block:
        if stmt in copies or (isinstance(stmt, ir.Let) and stmt.var not in changing):
            kept.append(stmt)
        elif isinstance(stmt, ir.If) and any(inner in copies for inner in ir.walk([stmt])):
            kept.append(ir.map_blocks(stmt, lambda arm: _slice(arm, copies, changing)))
    return tuple(kept)


def _report_waiting_loads(ctx: Context, body: ir.Block) -> None:
    """Tells the author of each load in a pipelined loop that got no ring, unless a remark already says why."""
    explained = {remark.span for remark in ctx.remarks if remark.topic == "schedule"}
    for load, path in dataflow.paths(body):
        if not isinstance(load, ir.Copy | ir.Parallel) or load.span in explained:
            continue
        loops = [outer for outer in dataflow.enclosing(path) if isinstance(outer, ir.For) and outer.stages]
        if not loops or stages_of(ctx, loops[-1]) < 2 or ctx.prover.bounds(loops[-1].extent)[1] < 2:
            continue
        if not any(source.memory == ir.GLOBAL for source in ir.reads([load])):
            continue
        if any(source.ring for source in ir.reads([load])):
            continue  # It works on a tile that was loaded ahead.
        if dataflow.leaves_early(loops[-1].body):
            reason = "the loop may be left early; shorten its range, or put its body under an `if`"
        elif isinstance(load, ir.Parallel):
            reason = "threads load it through their registers; copy it unchanged in aligned rows, and compute later"
        elif isinstance(dataflow.enclosing(path)[-1], ir.If):
            reason = "it is used outside the branch that loads it; choose the tensor by comparing the step with a bound"
        else:
            reason = "each step must renew all of it before using it, and nothing may view it or read it after the loop"
        for tile in sorted(ir.writes([load]), key=lambda tile: tile.name):
            if tile.memory == ir.SHARED and not tile.ring:
                ctx.remark(
                    "schedule.not_loaded_ahead",
                    f"{tile.name} is not loaded ahead: {reason}",
                    load.span,
                    buffers=(tile.name,),
                )
