"""Finds the threads that reach each statement: a condition on the thread index alone narrows them to a `Team`."""

from __future__ import annotations

import dataclasses

import numpy as np

from tilelang_core import ir
from tilelang_core.errors import KernelError
from tilelang_core.layout import tables
from tilelang_core.passes import dataflow
from tilelang_core.passes.context import Context, Threads


def find_teams(ctx: Context, body: ir.Block) -> ir.Block:
    return _narrow(ctx, body, ctx.everyone)


def _narrow(ctx: Context, block: ir.Block, team: Threads) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.If) and ctx.launch.thread in ir.vars_in(stmt.condition):
            result.append(_branch(ctx, stmt, team))
        elif isinstance(stmt, ir.Parallel):
            result.append(stmt)
        else:
            result.append(ir.map_blocks(stmt, lambda nested: _narrow(ctx, nested, team)))
    return tuple(result)


def _branch(ctx: Context, branch: ir.If, team: Threads) -> ir.If:
    thread, numbers = ctx.launch.thread, np.arange(team.first, team.first + team.size)
    terms = dataflow.conjuncts(branch.condition)
    by_thread = [term for term in terms if thread in ir.vars_in(term)]
    chosen = tables.evaluate(ir.all_of(by_thread), {thread: numbers})

    def arm(block: ir.Block, members: tables.Table | None) -> ir.Block:
        if members is not None and not members.size:
            return ()
        if members is not None and members[-1] - members[0] + 1 == members.size:
            inner = Threads(int(members[0]), members.size)
            narrowed = _narrow(ctx, block, inner)
            return (ir.Team(*inner, narrowed, span=branch.span),) if block and inner != team else narrowed
        if dataflow.contains(block, ir.Collective):
            raise KernelError(
                "a tile operation or T.Parallel loop is reached by threads that are not one fixed, contiguous range",
                branch.span,
                "select the threads with constants alone, as in `if tx < 32:`, or move the operation out of the `if`",
            )
        return block

    then = arm(branch.then, None if chosen is None else numbers[chosen])
    exact = chosen is not None and by_thread == terms
    otherwise = arm(branch.otherwise, numbers[~chosen] if chosen is not None and exact else None)
    return dataclasses.replace(branch, then=then, otherwise=otherwise)
