"""Turns each `Parallel` loop into a loop over one thread's slots, and each fragment into that thread's registers.

Needs a layout on every loop and fragment. Slots that are neighbours in memory form a *run*, whose inner loop is marked
for `vectorise`. With 128 threads that each have runs of 4:

    for i in parallel(1024):        ->      for slot in unrolled(2):
        x[i] = X[i]                             for e in vectorized(4):
                                                    x[slot * 4 + e] = X[slot * 512 + thread * 4 + e]
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow, ownership
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, Layout, tables
from tilelang_core.passes.common import on_chip
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower import row_moves

_LONGEST_RUN = 32
"""So many of the narrowest elements, of 4 bits, fill a vector of 16 bytes."""
_MOST_UNROLLED_RUNS = 32
"""More would grow the code for little gain. A loop that indexes registers is unrolled all the same."""
_LONGEST_REGISTER_LOOP = 128
"""A longer serial loop over a fragment is not worth its code, and is left to the vendor's compiler."""


def distribute_loops(ctx: Context, body: ir.Block) -> ir.Block:
    # An index outside a fragment would give the slot of some other element.
    body = on_chip.guard_elements(ctx, body, lambda buffer, _: buffer.memory == ir.FRAGMENT)
    body = ctx.rewrite(body, lambda stmt, team: _distribute(ctx, stmt, team) if isinstance(stmt, ir.Parallel) else None)
    return _unroll_register_loops(_in_registers(body, {}))


def _distribute(ctx: Context, loop: ir.Parallel, team: Threads) -> ir.Block:
    layout = loop.spread
    move = row_moves.match(ctx, loop, layout, team)
    length = move.instruction.layout.slots if move else _run_length(loop, layout)
    runs = layout.slots // length
    takes_part, body = _without_repeated_effects(loop, layout.is_first_copy(ctx.rank(team)))
    loop = dataclasses.replace(loop, body=body)
    # Only the runs that hang over the tile's end pay for its mask.
    whole = 0 if move or layout.is_exact or dataflow.leaves_early(body) else _whole_slots(layout) // length
    result: list[ir.Stmt] = []
    if whole:
        twin = dataclasses.replace(loop, body=ir.clone(body))
        ctx.prover.learn(twin.body)
        result += _runs(ctx, twin, team, range(whole), length, None, is_masked=False)
    result += _runs(ctx, loop, team, range(whole, runs), length, move, is_masked=True)
    return ir.when(takes_part, result)


def _whole_slots(layout: Layout) -> int:
    """How many of the first slots hold an element in every thread."""
    last_thread = tables.coordinates(layout).max(axis=1)
    return int(np.argmin(tables.inside(last_thread, layout.shape)))


def _runs(
    ctx: Context,
    loop: ir.Parallel,
    team: Threads,
    runs: range,
    length: int,
    move: row_moves.Match | None,
    is_masked: bool,
) -> ir.Block:
    layout = loop.spread
    # A jump needs a loop to leave, even one of a single iteration.
    run = ctx.index("slot", len(runs)) if len(runs) > 1 or dataflow.leaves_early(loop.body) else ir.ZERO
    within_run = ctx.index("e", length) if length > 1 else ir.ZERO

    def point_of(thread: ir.Expr) -> dict[ir.Var, ir.Expr]:
        coordinates = layout.coordinates(thread, (run + runs.start) * length + within_run)
        return {var: ctx.prover.simplify(value, var.dtype) for var, value in zip(loop.vars, coordinates, strict=True)}

    before, body, after = move.around(loop.body, run, within_run) if move else ((), loop.body, ())
    point = point_of(ctx.rank(team))
    body = ir.substitute(_in_registers(body, point_of(ir.ZERO)), point)
    if is_masked:
        mask = layout.holds(list(point.values()))
        body = ir.when(ctx.prover.simplify(mask) if runs.start else mask, body)
    if isinstance(within_run, ir.Var):
        body = (ir.For(within_run, ir.as_expr(length), body, "vectorized"),)
    body = (*before, *body, *after)
    if isinstance(run, ir.Var):
        is_unrolled = len(runs) <= _MOST_UNROLLED_RUNS or ownership.touches(loop)
        body = (ir.For(run, ir.as_expr(len(runs)), body, "unrolled" if is_unrolled else "serial"),)
    return body


def _run_length(loop: ir.Parallel, layout: Layout) -> int:
    fastest = next(iter(layout.on(SLOT)), None)
    uses_memory = any(buffer.memory in (ir.GLOBAL, ir.SHARED) for buffer in ir.touches(loop.body))
    return math.gcd(fastest.extent, _LONGEST_RUN) if fastest and fastest.stride == 1 and uses_memory else 1


def _without_repeated_effects(loop: ir.Parallel, is_first_replica: ir.Expr) -> tuple[ir.Expr, ir.Block]:
    """Where several threads have the same iteration, all must update their own registers, and one does the rest.

    Returns the condition on the whole body, and the body.
    """
    nested = list(ir.walk(loop.body))
    writes_registers = any(isinstance(s, ir.Store) and s.buffer.memory in (ir.FRAGMENT, ir.LOCAL) for s in nested)
    may_need_whole_warp = any(isinstance(stmt, ir.Call) and stmt.operation.pure for stmt in nested)
    needs_all_replicas = writes_registers or may_need_whole_warp
    if is_first_replica is ir.TRUE or not needs_all_replicas or ownership.replicas_would_disagree(loop):
        return is_first_replica, loop.body

    def guard(stmt: ir.Stmt) -> ir.Block | None:
        stores = isinstance(stmt, ir.Store) and stmt.buffer.memory in (ir.GLOBAL, ir.SHARED)
        acts = isinstance(stmt, ir.Atomic | ir.Accumulate) or (isinstance(stmt, ir.Call) and not stmt.operation.pure)
        return ir.when(is_first_replica, [stmt]) if stores or acts else None

    return ir.TRUE, ir.rewrite(loop.body, stmt=guard)


def _in_registers(body: ir.Block, first_threads_point: dict[ir.Var, ir.Expr]) -> ir.Block:
    """Turns elements of fragments into slots. All threads use the same slot, so the first one's is computed."""

    def register(fragment: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Load:
        if not ownership.is_replicated(fragment.held):
            indices = ir.substitute(indices, first_threads_point)
        return fragment.registers[fragment.held.position(SLOT, indices)]

    def load(value: ir.Expr) -> ir.Expr | None:
        if isinstance(value, ir.Load) and value.buffer.memory == ir.FRAGMENT:
            return register(value.buffer, value.indices)
        return None

    def store(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Store | ir.Accumulate) or stmt.buffer.memory != ir.FRAGMENT:
            return None
        target = register(stmt.buffer, stmt.indices)
        value = stmt.value if isinstance(stmt, ir.Store) else ir.apply(stmt.op, target, stmt.value)
        return ir.Store(target.buffer, target.indices, value)

    return ir.rewrite(body, expr=load, stmt=store)


def _unroll_register_loops(body: ir.Block) -> ir.Block:
    """Registers cannot be indexed at run time."""
    slots = [region.origin for region, _ in ir.accesses(body) if region.buffer.storage.memory == ir.FRAGMENT]
    slot_vars = ir.vars_in(slots)

    def unroll(loop: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(loop, ir.For) or loop.kind != "serial" or loop.var not in slot_vars:
            return None
        is_short = (ir.as_int(loop.extent) or math.inf) <= _LONGEST_REGISTER_LOOP
        return dataclasses.replace(loop, kind="unrolled") if is_short else None

    return ir.rewrite(body, stmt=unroll)
