"""Serves a loop's read of a fragment by shuffles, where every element comes from the reader's own warp.

The elements are gathered into a fragment that has the loop's layout. Each lane names the lane that it reads from. Where
lanes want different registers, each of those is shuffled, and a lane keeps its own:

    parallel(j):                        step():
        y[j] = x[j ^ 1]         ->          x_shuffled[slot] = shuffle(x[slot], lane ^ 1)
                                        parallel(j):
                                            y[j] = x_shuffled[j]
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow, ownership, registers
from tilelang_core.analysis.ownership import Touch
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, THREAD, Layout, tables
from tilelang_core.passes.context import Context

_BARRIERS = 12
"""The barriers round an exchange through shared memory take about as long as so many shuffles."""
_MOST_CHOICES = 256
"""Each pair of a wanted and a held register is a statement, so more would slow compilation."""


class Gather(NamedTuple):
    """After `step`, the loop finds in `element` what it read from the fragment."""

    step: ir.Step
    element: ir.Load


def gathers(ctx: Context, loop: ir.Parallel, team: Threads, touches: list[Touch]) -> dict[ir.Load, Gather] | None:
    """For all the remote accesses to one fragment, if that is cheaper than an exchange through shared memory."""
    fragment = touches[0].fragment
    width = ctx.lanes.width
    if not ctx.chip.has(ir.operations.SHUFFLE) or team.first % width or team.size % width:
        return None
    if fragment.dtype.bits not in (16, 32) or fragment in ir.writes(loop.body) or fragment.held.threads != team.size:
        return None
    routes = [_route(ctx, loop, team, touch) for touch in touches]
    found = [route for route in routes if route]
    if len(found) < len(routes) or sum(len(each) for route in found for each in route.sources) > _MOST_CHOICES:
        return None
    # The banks serve a shuffle as they do a word from each lane.
    slots = fragment.held.slots + sum(route.layout.slots for route in found)
    through_shared = slots * fragment.dtype.bits / registers.WORD_BITS + _BARRIERS
    if sum(travels for route in found for each in route.sources for _, travels in each) > through_shared:
        return None
    return {fragment[route.touch.indices]: _gather(ctx, team, route) for route in found}


class _Route(NamedTuple):
    touch: Touch
    vars: tuple[ir.Var, ...]
    """Those of the loop's variables on which the element depends."""
    layout: Layout
    """The loop's, along those."""
    sources: list[list[tuple[int, bool]]]
    """For each of its slots: the fragment's slots that some thread wants there, and whether from another thread."""


def _route(ctx: Context, loop: ir.Parallel, team: Threads, touch: Touch) -> _Route | None:
    held = touch.fragment.held
    used = ir.vars_in(touch.indices)
    if not used.isdisjoint(dataflow.bound_in(loop.body)):
        return None
    dims = [dim for dim, var in enumerate(loop.vars) if var in used] or [0]
    at, layout = tuple(loop.vars[dim] for dim in dims), loop.spread.select(dims)
    points = ownership.tabulate(ctx, at, layout, team, touch.indices)
    if points is None or layout.threads != team.size:
        return None
    happens = tables.inside(tables.coordinates(layout)[..., None], layout.shape) & tables.inside(points, held.shape)
    reader = np.arange(team.size)[:, None, None]
    replica = sum(reader // each.step % each.extent * each.step for each in held.on(THREAD) if each.dim is None)
    holder = np.broadcast_to(tables.position(held, THREAD, points) + replica, happens.shape)
    if (happens & (holder // ctx.lanes.width != reader // ctx.lanes.width)).any():
        return None
    slots = np.broadcast_to(tables.position(held, SLOT, points), happens.shape)
    travels = happens & (holder != reader)
    sources = []
    for slot in range(layout.slots):
        remote = set(slots[:, slot][travels[:, slot]].tolist())
        sources.append([(each, each in remote) for each in np.unique(slots[:, slot][happens[:, slot]]).tolist()])
    return _Route(touch, at, layout, sources)


def _gather(ctx: Context, team: Threads, route: _Route) -> Gather:
    fragment, layout = route.touch.fragment, route.layout
    held, width, rank = fragment.held, ctx.lanes.width, ctx.rank(team)
    result = ctx.temporary(f"{fragment.name}_shuffled", layout.shape, fragment.dtype, ir.FRAGMENT, layout)
    replica = ir.total(held.value(digit, rank) * digit.step for digit in held.on(THREAD) if digit.dim is None)
    body: list[ir.Stmt] = []
    for slot, sources in enumerate(route.sources):
        point = zip(route.vars, layout.coordinates(rank, ir.as_expr(slot)), strict=True)
        indices = ir.substitute(route.touch.indices, {var: ir.cast(value, var.dtype) for var, value in point})
        at = [ir.cast(index, ir.INT32) for index in indices]
        lane = (held.position(THREAD, at) + replica) % width
        value: ir.Expr | None = None
        for source, travels in sources:
            choice: ir.Expr = fragment.registers[source]
            if travels:
                arguments = (choice, lane, ir.Const(width), ctx.lane_mask(0, width))
                choice = other = ir.Var("other", fragment.dtype)
                body.append(ir.Call(ir.operations.SHUFFLE, arguments, other))
            value = choice if value is None else ir.select(ir.equal(held.position(SLOT, at), source), choice, value)
        zero = ir.Const(0, fragment.dtype)
        value = zero if value is None else ir.select(addressing.in_bounds(ctx, fragment, indices), value, zero)
        body.append(ir.Store(result.registers, (ir.as_expr(slot),), value))
    return Gather(ir.Step(tuple(body)), result[route.vars])
