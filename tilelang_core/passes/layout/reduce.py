"""Combines the partial results that the replicas of a fragment hold: by shuffles in a warp, by shared memory beyond.

Needs layouts. Leaves no `Finalize`, and the total in every replica. For replicas in 4 lanes of each of 2 warps:

    finalize(m, 'max')      ->      step():
                                        m[slot] = max(m[slot], shuffle_xor(m[slot], 1))
                                        m[slot] = max(m[slot], shuffle_xor(m[slot], 2))
                                    step():
                                        if lane % 4 == 0: m_board[warp, i] = m[slot]
                                    step():
                                        m[slot] = max(m_board[0, i], m_board[1, i])
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import THREAD, Layout
from tilelang_core.passes.context import Context


class _Groups(NamedTuple):
    """So many groups of replicas, each `step` threads after the last, that shuffles cannot reach across."""

    extent: int
    step: int


def all_reduce(ctx: Context, body: ir.Block) -> ir.Block:
    body, alike = _count_in_every_replica(ctx, body)

    def expand(stmt: ir.Stmt, team: Threads) -> list[ir.Stmt] | None:
        if not isinstance(stmt, ir.Finalize):
            return None
        reach = ctx.lanes.width if ctx.chip.has(ir.operations.SHUFFLE_XOR) else 1
        distances, groups = _split_replicas(_unlike(stmt.buffer.held, alike.get(stmt.buffer)) or [], team, reach)
        steps: list[ir.Stmt] = []
        if distances:
            steps.append(_by_shuffles(ctx, stmt, distances))
        if groups:
            posts = loop.is_first_copy(ctx.rank(team)) if (loop := alike.get(stmt.buffer)) else ir.TRUE
            steps += _through_shared(ctx, stmt, ctx.rank(team), posts, distances, groups)
        return steps

    return ctx.rewrite(body, expand)


def _count_in_every_replica(ctx: Context, body: ir.Block) -> tuple[ir.Block, dict[ir.Buffer, Layout]]:
    """Where several threads run each iteration of a reduction, all of them count it, and so need not be merged.

    Also gives the layout of that loop, for each such sum.
    """
    alike: dict[ir.Buffer, Layout] = {}
    changes: dict[ir.Stmt, ir.Stmt] = {}
    counts = Counter(stmt.buffer for stmt in ir.walk(body) if isinstance(stmt, ir.Accumulate | ir.Finalize))
    for stmt, path in dataflow.paths(body):
        block, position = path[-1]
        if not isinstance(stmt, ir.Finalize) or counts[stmt.buffer] != 2 or position == 0:
            continue
        match block[position - 1]:
            case ir.Parallel(body=(ir.Accumulate(partial, at, value, op) as update,)) as loop if partial is stmt.buffer:
                agree = all(load.buffer.memory == ir.FRAGMENT for load in ir.loads_in(update))
                agree = agree and ir.vars_in(update) <= set(loop.vars)
                if agree and loop.spread.copies > 1 and _unlike(partial.held, loop.spread) is not None:
                    alike[partial] = loop.spread
                    changes[update] = ir.Store(partial, at, ir.apply(op, partial[at], value))
    return ir.replace_statements(body, changes), alike


def _unlike(held: Layout, loop: Layout | None) -> list[_Groups] | None:
    """The replicas of a sum that do not run the same iterations. `None` if they make no groups."""
    replicas = [_Groups(digit.extent, digit.step) for digit in held.on(THREAD) if digit.dim is None]
    for extent, _, step, dim, _ in loop.on(THREAD) if loop else ():
        if dim is not None:
            continue
        around = [each for each in replicas if step % each.step == 0 and each.extent * each.step % (extent * step) == 0]
        if not around:
            return None
        (outer,) = around
        replicas.remove(outer)
        above = outer.extent * outer.step // (extent * step)
        replicas += (_Groups(step // outer.step, outer.step), _Groups(above, extent * step))
    return sorted((each for each in replicas if each.extent > 1), key=lambda each: each.step)


def _split_replicas(replicas: list[_Groups], team: Threads, width: int) -> tuple[list[int], list[_Groups]]:
    """The distances between lanes over which to shuffle, and the groups that then still hold different results."""
    in_whole_warps = team.first % width == 0 and team.size % width == 0
    distances: list[int] = []
    groups: list[_Groups] = []
    for extent, step in replicas:
        while in_whole_warps and extent % 2 == 0 and width % (2 * step) == 0:
            distances.append(step)
            extent //= 2
            step *= 2
        if extent > 1:
            groups.append(_Groups(extent, step))
    return distances, groups


def _merge(stmt: ir.Finalize, slot: ir.Expr, value: ir.Expr) -> ir.Stmt:
    partials = stmt.buffer.registers
    return ir.Store(partials, (slot,), ir.apply(stmt.op, partials[slot], value))


def _by_shuffles(ctx: Context, stmt: ir.Finalize, distances: list[int]) -> ir.Stmt:
    fragment = stmt.buffer
    width = ctx.lanes.width

    def butterfly(slot: ir.Expr) -> list[ir.Stmt]:
        steps: list[ir.Stmt] = []
        for distance in distances:
            other = ir.Var("other", fragment.dtype)
            arguments = (fragment.registers[slot], ir.Const(distance), ir.Const(width), ctx.lane_mask(0, width))
            steps.append(ir.Call(ir.operations.SHUFFLE_XOR, arguments, other))
            steps.append(_merge(stmt, slot, other))
        return steps

    return ir.Step(ctx.repeat("slot", fragment.held.slots, butterfly))


def _through_shared(
    ctx: Context, stmt: ir.Finalize, rank: ir.Expr, may_post: ir.Expr, distances: list[int], groups: list[_Groups]
) -> list[ir.Stmt]:
    """One thread of each group posts its result on a board, and all combine what is there in the same order."""
    fragment = stmt.buffer
    layout = fragment.held
    partials = fragment.registers
    extents = [each.extent for each in groups]
    count = math.prod(extents)
    board = ctx.temporary(f"{fragment.name}_board", (count, *fragment.shape), fragment.dtype, ir.SHARED)
    own_group = ir.flatten([rank // step % extent for extent, step in groups], extents)
    leads_group = ir.equal(ir.binary("bitand", rank, sum(distances)), 0) if distances else ir.TRUE

    def post(slot: ir.Expr) -> ir.Block:
        at = layout.coordinates(rank, slot)
        return ir.when(
            ir.all_of([may_post, leads_group, layout.holds(at)]), [ir.Store(board, (own_group, *at), partials[slot])]
        )

    def collect(slot: ir.Expr) -> ir.Block:
        at = layout.coordinates(rank, slot)
        rest = ctx.repeat("group", count - 1, lambda group: [_merge(stmt, slot, board[(group + 1, *at)])])
        return ir.when(layout.holds(at), [ir.Store(partials, (slot,), board[(0, *at)]), *rest])

    return [ir.Step(ctx.repeat("slot", layout.slots, post)), ir.Step(ctx.repeat("slot", layout.slots, collect))]
