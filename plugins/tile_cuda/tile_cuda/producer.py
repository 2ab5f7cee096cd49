"""Sizes the producer, and moves the registers that it does not need to the threads that compute.

A producer needs one thread, so one warp will do. But a launch gives every thread equally many registers, and only a
whole warpgroup can hand some over. So where the program's threads need more, the producer is a warpgroup. It is one too
where its threads copy a vector each.

    producer:  setmaxnreg.dec 24          the others:  setmaxnreg.inc 240
"""

from __future__ import annotations

import dataclasses

import numpy as np

from tile_cuda import ptx
from tile_cuda.ptx import WARP, WARPGROUP
from tilelang_core import ir
from tilelang_core.layout import tables
from tilelang_core.lowering import Context, fragment_registers, partial_sum_registers, taken_by_first_lanes

ROLE = "producer"

_STEP = 8
"""A thread's registers come in multiples of this."""
_FEWEST = 24
"""The least that `setmaxnreg` allows."""
_FOR_COPIERS = 40
"""Threads that copy hold the addresses of their rows."""
_FOR_ISSUER = 72
"""ptxas keeps the descriptors of a loop's products in registers."""
_BESIDE_FRAGMENTS = 24
"""The registers that copiers must leave the program's threads for addresses and temporaries."""
_MOST = 240
"""What two warpgroups can have beside a producer. No thread is given more."""


_ELECT = ptx.operation(
    "elect_one",
    "",
    "int elected;",
    ptx.asm("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}", ['"=r"(elected)'], memory=False),
    "return elected;",
    result="int",
)


def _by_elected(branch: ir.If) -> ir.Block:
    """The branch, taken by the first lane of each warp. Whole warps must reach it."""
    elected = ir.Var("elected")
    is_elected = ir.binary("ne", elected, 0)  # ptxas does not see through `elected > 0`.
    return ir.Call(_ELECT, (), elected), dataclasses.replace(branch, condition=is_elected)


def elect_issuer(ctx: Context, body: ir.Block) -> ir.Block:
    """Has a warp elect each added role's one thread. Unless ptxas sees that it is alone, it puts a loop round each TMA.

    It runs on lowered code:

        if thread == 256: ...       ->      if warp == 8: if elect_one(): ...
    """
    first = ctx.launch.threads

    def elect(branch: ir.Stmt) -> ir.Stmt | None:
        match branch:
            case ir.If(_, (ir.Team(start, 1),), ()) if start >= first and ctx.launch.roles:
                return ir.If(ir.equal(ctx.warp, start // WARP), _by_elected(branch))
            case ir.If(test, then, ()) if ctx.launch.roles and ir.vars_in(test) == {ctx.thread}:
                # The first of the copiers starts the boxes, and they all come here together.
                takers = tables.evaluate(test, {ctx.thread: first + np.arange(ctx.launch.added_threads)})
                if ir.descriptors_in(then) and takers is not None and np.flatnonzero(takers).tolist() == [0]:
                    return ir.If(ir.equal(ctx.warp, first // WARP), _by_elected(branch))
        return None

    return ir.rewrite(body, stmt=elect)


def elect_leaders(ctx: Context, body: ir.Block) -> ir.Block:
    """The same for the threads that start an author's copies."""
    if not ctx.launch.by_hand or not ir.descriptors_in(body):
        return body
    changes: dict[ir.Stmt, ir.Block] = {}
    for branch, in_warp in taken_by_first_lanes(ctx, body).items():
        if ir.descriptors_in(branch.then):
            changes[branch] = ir.when(in_warp, _by_elected(branch))
    return ir.rewrite(body, stmt=changes.get)


def plan(ctx: Context, body: ir.Block) -> tuple[int, ir.Block, ir.Block]:
    """How many threads to add, what they begin with, and what the program's own threads begin with."""
    loads = [stmt for stmt in ir.walk(body) if ctx.chip.engine(stmt.engine).role == ROLE]
    has_copiers = not all(ctx.chip.engine(stmt.engine).one_thread for stmt in loads)
    as_launched = (WARPGROUP if has_copiers else WARP, (), ())
    threads = ctx.launch.threads
    added = _beside_copiers(ctx, body) if has_copiers else WARPGROUP
    if threads % WARPGROUP or threads + added > ctx.lanes.max_threads:
        return as_launched
    at_launch = registers_at_launch(ctx, threads + added)
    if _registers_wanted(ctx, body) <= at_launch or at_launch == ctx.lanes.registers:
        return as_launched

    pool = at_launch * (threads + added)
    raised = _raised(ctx, _FOR_COPIERS if has_copiers else _FEWEST, added)
    if _has_issuer(ctx, body) and not has_copiers:
        raised = min(raised, max(_raised(ctx, _FOR_ISSUER, added), _rounded_down(_registers_wanted(ctx, body))))
    if has_copiers or any(isinstance(stmt, ir.Copy) and stmt.gather for stmt in loads):
        # Addresses that divide, as a convolution's do, need all that the others can spare.
        # Threads that leave their products to another warp need no more than their usual margin.
        spare = _BESIDE_FRAGMENTS if added == WARPGROUP else 0
        raised = min(raised, _rounded_down(_registers_wanted(ctx, body) + spare))
    if raised <= at_launch:
        return as_launched
    lowered = min(_rounded_down((pool - raised * threads) // added), at_launch)
    return added, set_limit("dec", lowered), set_limit("inc", raised)


def refuses_copiers(ctx: Context, copy: ir.Copy) -> str | None:
    threads, body = ctx.launch.threads, ctx.launch.body
    added = _beside_copiers(ctx, body)
    if threads % WARPGROUP or threads + added > ctx.lanes.max_threads:
        return "the block has no room for another warpgroup"
    needed = _registers_wanted(ctx, body) - ctx.lanes.producer_margin + _BESIDE_FRAGMENTS
    if needed > _raised(ctx, _FOR_COPIERS, added):
        return "another warpgroup would leave the others too few registers; use smaller fragments"
    return None


def _beside_copiers(ctx: Context, body: ir.Block) -> int:
    """The added threads, in whole warpgroups. The copiers fill one, so a warp that issues products starts another."""
    return 2 * WARPGROUP if _has_issuer(ctx, body) else WARPGROUP


def _has_issuer(ctx: Context, body: ir.Block) -> bool:
    return any(ctx.chip.engine(stmt.engine).role not in (ROLE, ctx.chip.engine("").role) for stmt in ir.walk(body))


def _raised(ctx: Context, kept: int, added: int) -> int:
    """The registers of each of the program's threads, beside added ones that keep so many."""
    threads = ctx.launch.threads
    pool = registers_at_launch(ctx, threads + added) * (threads + added)
    return min(_rounded_down((pool - kept * added) // threads), _MOST)


def _registers_wanted(ctx: Context, body: ir.Block) -> int:
    gemms = [(stmt, team) for stmt, team in ctx.walk(body) if isinstance(stmt, ir.Gemm)]
    partial_sums = max((partial_sum_registers(ctx, gemm, team) for gemm, team in gemms), default=0)
    return fragment_registers(ctx, body) + partial_sums


def registers_at_launch(ctx: Context, threads: int) -> int:
    """What each of a block's threads starts with, given whole warpgroups."""
    on_one_core = threads * ctx.launch.min_blocks_per_core
    return min(_rounded_down(ctx.lanes.core_registers // on_one_core), ctx.lanes.registers)


def _rounded_down(registers: int) -> int:
    return registers // _STEP * _STEP


def set_limit(direction: str, count: int) -> ir.Block:
    text = ptx.asm(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")
    return (ir.Call(ptx.operation(f"setmaxnreg_{direction}_{count}", "", text)),)
