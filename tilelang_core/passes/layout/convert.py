"""Converts a fragment's layout wherever a thread needs an element that it does not hold.

Needs a layout on every fragment and `Parallel` loop. Afterwards threads touch only their own elements of fragments.

`convert_layouts` serves such a use by shuffles if that is cheaper (`shuffles.py`). Otherwise it gives it an exchange: a
tile in shared memory, where any thread can reach any element.

    for k in serial(n):                 convertlayout(x, x_exchange)
        parallel(i, j):           ->    for k in serial(n):
            y[i, j] += x[j, i]              parallel(i, j):
                                                y[i, j] += x_exchange[j, i]

`lower_conversions` then turns each `ConvertLayout` into a loop, in which threads move the elements that they hold.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow, ownership, thread_groups
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, tables
from tilelang_core.passes.common import arrangement, hoisting
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import shuffles

_Exchanges = dict[ir.Buffer, ir.Buffer]
"""The shared tile that stands in for each of some fragments."""


def convert_layouts(ctx: Context, body: ir.Block) -> ir.Block:
    body = ctx.rewrite(body, lambda stmt, team: _convert_for_loop(ctx, stmt, team))
    body = _join_exchanges(body)
    body = hoisting.hoist_invariant(ctx, body, _fills_exchange)
    return _convert_for_threads(ctx, _read_own_registers(ctx, body))


def lower_conversions(ctx: Context, body: ir.Block) -> ir.Block:
    def lower(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.ConvertLayout):
            return None
        fragment = stmt.src if stmt.src.memory == ir.FRAGMENT else stmt.dst
        return ctx.parallel(fragment.shape, lambda at: [ir.Store(stmt.dst, at, stmt.src[at])], fragment.held)

    return ir.rewrite(body, stmt=lower)


def _join_exchanges(block: ir.Block) -> ir.Block:
    """Where one loop after another writes a fragment through an exchange, it stays in the first."""
    result: list[ir.Stmt] = []
    for stmt in block:
        result.append(ir.map_blocks(stmt, _join_exchanges))
        match result[-4:]:
            case [ir.ConvertLayout(old, back), ir.ConvertLayout(out, new), ir.Parallel(), ir.ConvertLayout(last)]:
                if back is out and last is new and back.memory == ir.FRAGMENT:
                    result[-4:] = ir.substitute(result[-2:], {new: old})
    return tuple(result)


def _fills_exchange(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.ConvertLayout) and stmt.src.memory == ir.FRAGMENT


def _new_exchange(ctx: Context, fragment: ir.Buffer, user: ir.Stmt) -> ir.Buffer:
    text = f"{fragment.name} passes through shared memory, since other threads than its holders need it here"
    ctx.remark("conversion.through_shared", text, user.span)
    tile = ctx.temporary(f"{fragment.name}_exchange", fragment.shape, fragment.dtype, ir.SHARED)
    return arrangement.arrange(ctx, tile)


def _convert_for_loop(ctx: Context, loop: ir.Stmt, team: Threads) -> list[ir.Stmt] | None:
    """Lets a `Parallel` loop use exchanges in place of the fragments whose layouts disagree with its own."""
    if not isinstance(loop, ir.Parallel):
        return None
    layout = loop.spread
    # Then only one replica of each iteration runs, and the other threads must be told what it wrote.
    runs_once = layout.copies > 1 and ownership.replicas_would_disagree(loop)
    remote: dict[ir.Buffer, list[ownership.Touch]] = defaultdict(list)
    for touch in ownership.touches(loop):
        if (touch.writes and runs_once) or not ownership.is_local(ctx, loop, layout, team, touch, touch.fragment.held):
            remote[touch.fragment].append(touch)

    exchanges: _Exchanges = {}
    before: list[ir.Stmt] = []
    for fragment, touches in remote.items():
        if gathers := shuffles.gathers(ctx, loop, team, touches):
            text = f"{fragment.name} is shuffled, since other threads of each warp than its holders need it here"
            ctx.remark("conversion.by_shuffles", text, loop.span, buffers=(fragment.name,))
            before += (gather.step for gather in gathers.values())
            loop = ir.substitute(loop, {load: gather.element for load, gather in gathers.items()})
        else:
            exchanges[fragment] = _new_exchange(ctx, fragment, loop)

    after: list[ir.Stmt] = []
    for fragment, exchange in exchanges.items():
        if not dataflow.overwrites(loop, fragment):
            before.append(ir.ConvertLayout(fragment, exchange))
        if fragment in ir.writes(loop.body):
            after.append(ir.ConvertLayout(exchange, fragment))
    return [*before, ir.substitute(loop, exchanges), *after]


def _read_own_registers(ctx: Context, body: ir.Block) -> ir.Block:
    """Outside `Parallel` loops, threads often ask only for elements that they hold, as in `total[thread // 32]`."""
    in_loops = dataflow.in_parallel_loops(body)

    def register(load: ir.Load, team: Threads) -> ir.Load | None:
        held, ranks = load.buffer.held, np.arange(team.size)
        points = tables.evaluate_all(load.indices, {ctx.launch.thread: team.first + ranks}, ranks.shape)
        if points is None or team != ctx.everyone or held.threads != team.size:
            return None
        slots = np.unique(tables.position(held, SLOT, points))
        is_own = (tables.inside(points, held.shape) & tables.is_held(held, points, ranks)).all()
        return load.buffer.registers[int(slots[0])] if is_own and len(slots) == 1 else None

    changes: dict[ir.Stmt, ir.Stmt] = {}
    for stmt, team in ctx.walk(body):
        if isinstance(stmt, ir.Let | ir.Store) and stmt not in in_loops and (wanted := _distributed_reads([stmt])):
            found = {
                load: own
                for load in ir.loads_in(stmt)
                if load.buffer in wanted and (own := register(load, team)) is not None
            }
            changes[stmt] = ir.substitute(stmt, found)
    return ir.replace_statements(body, changes)


def _convert_for_threads(ctx: Context, block: ir.Block) -> ir.Block:
    """Serves the reads outside `Parallel` loops, from as far out as the fragment stays unchanged."""
    result: list[ir.Stmt] = []
    for stmt in block:
        outside_loops = [inner for inner, _ in thread_groups.thread_level(ctx, (stmt,))]
        wanted = _distributed_reads(outside_loops)
        if not wanted:
            result.append(stmt)
            continue
        written = ir.writes([stmt])
        # An exchange of a fragment that the statement changes is good only for the statement's own operands.
        throughout = {each: _new_exchange(ctx, each, stmt) for each in wanted if each not in written}
        at_entry = {each: _new_exchange(ctx, each, stmt) for each in _distributed_reads([stmt]) if each in written}
        for fragment, exchange in (throughout | at_entry).items():
            result.append(ir.ConvertLayout(fragment, exchange, span=stmt.span))
        stmt = _redirect_reads(stmt, throughout, at_entry)
        if not isinstance(stmt, ir.Parallel):
            stmt = ir.map_blocks(stmt, lambda nested: _convert_for_threads(ctx, nested))
        result.append(stmt)
    return tuple(result)


def _distributed_reads(statements: list[ir.Stmt]) -> list[ir.Buffer]:
    """The fragments that these statements' own operands read, and that not every thread holds whole."""
    read = dict.fromkeys(load.buffer for load in ir.loads_in(statements))
    return [buffer for buffer in read if buffer.memory == ir.FRAGMENT and not ownership.is_replicated(buffer.held)]


def _redirect_reads(stmt: ir.Stmt, throughout: _Exchanges, at_entry: _Exchanges) -> ir.Stmt:
    """Reads from exchanges in a statement's operands, and from those of `throughout` in its nested statements too."""
    if isinstance(stmt, ir.Parallel):
        return stmt
    exchanges = throughout | at_entry
    loads = [load for load in ir.loads_in(stmt) if load.buffer in exchanges]
    redirected: dict[ir.Expr, ir.Expr] = {}
    # A load may be part of another's index, so the inner ones go first.
    for load in sorted(loads, key=lambda load: len(ir.loads_in(load))):
        redirected[load] = exchanges[load.buffer][ir.substitute(load.indices, redirected)]
    nested = iter(ir.blocks_of(stmt))
    header = ir.substitute(ir.map_blocks(dataclasses.replace(stmt), lambda _: ()), redirected)
    return ir.map_blocks(header, lambda _: [_redirect_reads(inner, throughout, {}) for inner in next(nested)])
