"""Pipelines loops on chips that have no asynchronous copy, by loading the next tiles into registers.

It needs loops that have their layouts. A tile's load is split into a *fetch* from global memory into registers and a
*store* from there into shared memory. Registers are one stage. With two stages, the store stays where the program
copied the tile:

    for k in range(n), 2 stages:           fetch(A[0], held)
        copy(A[k], a)                      for k in range(n):
        gemm(a, b, c)               ->         store(held, a)
                                               if k + 1 < n: fetch(A[k + 1], held)
                                               gemm(a, b, c)

With more, it goes to a second slot while the first is in use, which saves a barrier.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines, registers
from tilelang_core.passes.common import software_pipeline, tile_loads, versions
from tilelang_core.passes.common.software_pipeline import Part, Pipeline
from tilelang_core.passes.context import Context

_LARGEST_BATCH = 32
"""Registers for a load that is not pipelined. Nothing checks that these are free, so they are few."""
_MOST_STAGES = 3
"""Registers and two slots. A third slot would load nothing earlier."""


class _Load(NamedTuple):
    fetch: ir.Stmt
    store: ir.Stmt
    tile: ir.Buffer


def prefetch(ctx: Context, body: ir.Block) -> ir.Block:
    if engines.loads_asynchronously(ctx) or not ctx.options.barriers:
        return body
    private_tiles = _private_buffers(body)
    # Another block may be writing a tensor while this one waits for it.
    written_tensors = {buffer for buffer in ir.writes(body) if buffer.memory == ir.GLOBAL}

    def pipeline(loop: ir.Stmt) -> ir.Block | None:
        if not isinstance(loop, ir.For) or dataflow.leaves_early(loop.body):
            return None
        if software_pipeline.stages_of(ctx, loop) < 2 or ctx.prover.bounds(loop.extent)[1] < 2:
            return None
        return _load_ahead(ctx, loop, private_tiles[loop.var], written_tensors)

    body = ir.rewrite(body, stmt=pipeline)
    # Elsewhere registers still help: a tile's loads are all in flight before the first store waits for one.
    return ir.rewrite(body, stmt=lambda stmt: _split(ctx, stmt, _LARGEST_BATCH))


def _private_buffers(body: ir.Block) -> dict[ir.Var, set[ir.Buffer]]:
    """By the variable of each pipelined loop: the buffers that are used nowhere else, and that nothing views."""
    plain = dataflow.plain_buffers(body)
    everywhere = dataflow.use_counts(body)
    private = {}
    for loop in ir.walk(body):
        if isinstance(loop, ir.For) and loop.stages:
            inside = dataflow.use_counts(loop.body)
            private[loop.var] = {buffer for buffer in inside if inside[buffer] == everywhere[buffer]} - plain
    return private


def _split(ctx: Context, stmt: ir.Stmt, most_words: int) -> ir.Block:
    """A fetch and a store, if the statement loads a tile of which a thread's share fits so many registers."""
    found = tile_loads.tile_load(stmt)
    if found is None or not isinstance(stmt, ir.Parallel):
        return (stmt,)
    _, source = found
    if stmt.spread.slots * source.dtype.bits > most_words * registers.WORD_BITS:
        return (stmt,)
    return tile_loads.through_registers(ctx, stmt, stmt.spread, stmt.spread)


def _load_ahead(
    ctx: Context, given: ir.For, private_tiles: set[ir.Buffer], written_tensors: set[ir.Buffer]
) -> ir.Block | None:
    changing = dataflow.tainted(given.body, dataflow.may_change(given.body) | written_tensors, results=True)
    halves = [half for stmt in given.body for half in _split(ctx, stmt, ctx.lanes.registers)]
    loop = dataclasses.replace(given, body=tuple(halves))
    loads = _early_loads(ctx, loop, changing)
    if not loads:
        return None

    asked = software_pipeline.stages_of(ctx, loop)
    by_stages = {}
    if asked > 2 and all(load.tile in private_tiles and _renews_tile(loop, load) for load in loads):
        by_stages[3] = _with_two_slots(loop, loads)
    by_stages[2] = _with_one_slot(loop, loads)
    names = [stmt for stmt in loop.body if isinstance(stmt, ir.Let) and stmt.var not in changing]
    for stages, pipeline in by_stages.items():
        pipeline = pipeline._replace(names=names)
        if software_pipeline.violation(ctx, pipeline) is None:
            _announce(ctx, loop, loads, stages, asked)
            return software_pipeline.build(ctx, pipeline)
    return None


def _announce(ctx: Context, loop: ir.For, loads: list[_Load], stages: int, asked: int) -> None:
    names = ", ".join(load.tile.name for load in loads)
    ctx.remark(
        "schedule.loaded_ahead",
        f"{names}: loaded ahead into {stages} stages, the first of them registers",
        loop.span,
        count=stages,
    )
    if asked > _MOST_STAGES:
        ctx.remark(
            "fit.needless_stages",
            f"the loop has {stages} stages, not {asked}: more would load nothing earlier",
            loop.span,
        )


def _with_one_slot(loop: ir.For, loads: list[_Load]) -> Pipeline:
    """The next iteration's fetch follows as soon as a store has emptied the registers."""
    fetch_after = {load.store: load.fetch for load in loads}
    parts = []
    for stmt in loop.body:
        if stmt not in fetch_after.values():
            parts.append(Part([stmt]))
        if stmt in fetch_after:
            # Behind a branch, a fetch cannot be counted, so a wait for another tile would wait for it too.
            parts.append(Part([fetch_after[stmt]], lag=-1, repeats_last=len(loads) > 1))
    return Pipeline(loop, parts)


def _with_two_slots(loop: ir.For, loads: list[_Load]) -> Pipeline:
    """Stores are one iteration ahead of the work, and fetches two."""
    ring = ir.Ring("stage", 2)
    storage = {load.tile: versions.versioned(load.tile, ring) for load in loads}
    body = ir.substitute(loop.body, storage)
    in_ring = dict(zip(loop.body, body, strict=True))
    fetches = [in_ring[load.fetch] for load in loads]
    stores = [in_ring[load.store] for load in loads]
    work = [stmt for stmt in body if stmt not in fetches and stmt not in stores]
    parts = [
        # Waiting before the next store lets one barrier both publish this slot and free the other.
        Part([ir.Need(tuple(storage.values()))]),
        Part(stores, lag=-1),
        Part(fetches, lag=-2),
        Part([*work, ir.Advance(ring)]),
    ]
    return Pipeline(dataclasses.replace(loop, body=body), parts)


def _early_loads(ctx: Context, loop: ir.For, changing: set[ir.Var | ir.Buffer]) -> list[_Load]:
    """The loads whose fetch may run early, for as long as there are registers to hold them."""
    spare = registers.room_for_prefetches(ctx, loop)
    bound_in_loop = {var for stmt in ir.walk([loop]) for var in ir.bound_by(stmt)}
    loads = []
    for fetch, store in itertools.pairwise(loop.body):
        fetching = _only_store(fetch)
        storing = _only_store(store)
        if fetching is None or storing is None or not isinstance(fetching.value, ir.Load):
            continue
        source = fetching.value
        held = fetching.buffer
        tile = storing.buffer
        if source.buffer.memory != ir.GLOBAL or tile.memory != ir.SHARED:
            continue
        if not held.scratch or held not in ir.reads([store]):
            continue
        if dataflow.depends_on(source, changing) or ir.vars_in(source.buffer) & bound_in_loop:
            reason = "its source depends on what the kernel writes"
        elif registers.words([held]) > spare:
            reason = "the threads have too few registers left"
        else:
            loads.append(_Load(fetch, store, tile.storage))
            spare -= registers.words([held])
            continue
        ctx.remark(
            "schedule.not_loaded_ahead", f"{tile.name} is not loaded ahead: {reason}", fetch.span, buffers=(tile.name,)
        )
    return loads


def _only_store(stmt: ir.Stmt) -> ir.Store | None:
    """The store of a parallel loop that does nothing else."""
    match stmt:
        case ir.Parallel(body=(ir.Store() as store,)):
            return store
    return None


def _renews_tile(loop: ir.For, load: _Load) -> bool:
    """Whether its store alone fills all of the tile, before the iteration's other uses of it."""
    first, *later = (stmt for stmt in loop.body if load.tile in ir.touches([stmt]))
    return first is load.store and dataflow.overwrites(first, load.tile) and load.tile not in ir.writes(later)
