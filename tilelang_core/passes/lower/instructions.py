"""Expands each gemm and copy into the instruction that was chosen for it.

Needs an instruction on each, and the signals in place. Leaves calls, and `Parallel` loops that are still to be
distributed. An instruction that copies a vector for each thread becomes:

    copy(X[top : top + 64, :], x)      ->      for i, j in parallel(64, 8):
                                                   copy_16(&x[i, j * 8], &X[top + i, j * 8], top + i < m)
"""

from __future__ import annotations

import dataclasses
import itertools

from tilelang_core import ir
from tilelang_core.analysis import addressing, copy_vectors, dataflow, matrix_tiling
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import Layout
from tilelang_core.layout.spread import spread
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower import products
from tilelang_core.plugin.chip import CopyInstruction

_STEPS_AT_ONCE = 4
"""A loop that waits for each of its products has its own counting on the critical path, so it is unrolled."""


def expand_instructions(ctx: Context, body: ir.Block) -> ir.Block:
    signals = _signals_of_copies(body)
    body = ir.rewrite(body, stmt=lambda stmt: _unroll_waiting_loop(ctx, stmt))
    needless = _commits_of_finished_gemms(ctx, body)

    def expand(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        if stmt in needless:
            return ()
        if isinstance(stmt, ir.Gemm):
            statements = products.expand(ctx, stmt, team)
            is_alone = team.size == 1 or not ctx.chip.engine(stmt.engine).one_thread
            return statements if is_alone else ir.when(ir.equal(ctx.rank(team), 0), statements)
        if isinstance(stmt, ir.Copy):
            return _expand_copy(ctx, stmt, team, signals[stmt])
        return None

    return ctx.rewrite(body, expand)


def _signals_of_copies(body: ir.Block) -> dict[ir.Copy, ir.Signal | None]:
    """The signal that announces each copy: the next in its block that hands on its destination."""
    found: dict[ir.Copy, ir.Signal | None] = {}
    for copy, path in dataflow.paths(body):
        if isinstance(copy, ir.Copy):
            block, position = path[-1]
            later = [stmt for stmt in ir.walk(block[position:]) if isinstance(stmt, ir.Signal)]
            found[copy] = next((signal for signal in later if copy.dst.buffer in signal.buffers), None)
    return found


def _waits_for_itself(ctx: Context, stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.Gemm) or ctx.chip.engine(stmt.engine).completion != "counted":
        return False
    return matrix_tiling.sums_in_parts(ctx, matrix_tiling.instruction_of(ctx, stmt), stmt)


def _unroll_waiting_loop(ctx: Context, loop: ir.Stmt) -> ir.For | None:
    if not isinstance(loop, ir.For) or dataflow.contains(loop.body, ir.Parallel | ir.For):
        return None
    if not any(_waits_for_itself(ctx, stmt) for stmt in loop.body):
        return None
    return dataclasses.replace(loop, unroll=_STEPS_AT_ONCE)


def _commits_of_finished_gemms(ctx: Context, body: ir.Block) -> set[ir.Stmt]:
    """A gemm that is summed in parts waits for itself, and an empty group would queue behind other warps' work."""
    pairs = itertools.pairwise(ir.walk(body))
    return {following for stmt, following in pairs if isinstance(following, ir.Commit) and _waits_for_itself(ctx, stmt)}


def instruction_of(ctx: Context, copy: ir.Copy) -> CopyInstruction:
    return next(each for each in ctx.chip.copy_instructions if each.name == copy.instruction)


def _expand_copy(ctx: Context, copy: ir.Copy, team: Threads, signal: ir.Signal | None) -> ir.Block:
    instruction = instruction_of(ctx, copy)
    if not instruction.expand:
        plan = copy_vectors.vector_layout(ctx, copy, instruction, team)
        return (copy_in_vectors(ctx, copy, *plan) if plan else _copy_at_once(ctx, copy, team),)
    statements = tuple(instruction.expand(ctx, copy, signal))
    if instruction.registers:
        return ir.substitute(statements, {ctx.warp: ctx.warp - team.first // ctx.lanes.width})
    if not ctx.chip.engine(instruction.engine).one_thread or team.size == 1:
        return statements
    rank = ctx.rank(team) % ctx.lanes.width if copy.src.buffer.per_warp else ctx.rank(team)
    return ir.when(ir.equal(rank, 0), statements)


def _copy_at_once(ctx: Context, copy: ir.Copy, team: Threads) -> ir.Parallel:
    """For a load that a pipeline has moved to steps at which an edge might cut its vectors short."""
    assert ctx.chip.engine(copy.engine).completion == "counted"
    shape = ir.as_ints(copy.dst.shape)

    def element(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
        return [ir.Store(copy.dst.buffer, copy.dst.at(at), copy.src.buffer[copy.source_at(at)])]

    return ctx.parallel(shape, element, spread(shape, team.size, ctx.lanes.width))


def copy_in_vectors(ctx: Context, copy: ir.Copy, layout: Layout, count: int) -> ir.Parallel:
    """`layout` is that of the vectors, which have `count` elements."""
    instruction = instruction_of(ctx, copy)
    assert instruction.vector is not None
    operation = instruction.vector(count * copy.src.buffer.dtype.bits // 8)

    def issue(vector: tuple[ir.Var, ...]) -> list[ir.Stmt]:
        at = (*vector[:-1], vector[-1] * count)
        source = copy.source_at(at)
        dst = ir.Address(copy.dst.buffer, copy.dst.at(at), "w", count)
        src = ir.Address(copy.src.buffer, source, "r", count)
        return [ir.Call(operation, (dst, src, addressing.in_bounds(ctx, src.buffer, source)), engine=copy.engine)]

    return ctx.parallel(layout.shape, issue, layout)
