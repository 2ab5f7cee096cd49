"""Notices shared work that hangs on a value which may differ between the threads that share it."""

from __future__ import annotations

import numpy as np

from tilelang_core import ir
from tilelang_core.layout import tables
from tilelang_core.passes import dataflow
from tilelang_core.passes.context import Context, Threads


def warn_of_disagreement(ctx: Context, body: ir.Block) -> None:
    """Not an error, since such a value may be the same in every thread."""
    thread, team_of = ctx.launch.thread, dict(ctx.walk(body))
    varying = dataflow.tainted(body, [thread])

    def may_differ(value: ir.Expr, team: Threads) -> bool:
        if dataflow.depends_on(value, varying - {thread}):
            return True
        if thread not in ir.vars_in(value):
            return False
        is_bound = value.dtype == ir.BOOL and len(ir.vars_in(value)) > 1  # one sample of the others says little
        return is_bound or differs(ctx, value, team) is not False

    for stmt, path in dataflow.paths(body):
        outer = dataflow.enclosing(path)
        if not dataflow.depends_on(stmt, varying) or any(isinstance(each, ir.Parallel) for each in outer):
            continue
        steered: list[ir.Stmt] = [stmt]
        if isinstance(stmt, ir.TileOp):
            values = [start for region, _ in stmt.operands() for start in region.origin]
        elif isinstance(stmt, ir.For | ir.While):
            values = [stmt.extent if isinstance(stmt, ir.For) else stmt.condition]
        elif isinstance(stmt, ir.If):
            values = dataflow.conjuncts(stmt.condition)
        else:
            continue
        if dataflow.leaves_early((stmt,)):
            loops: list[ir.Stmt] = [each for each in outer if isinstance(each, dataflow.Loop)]
            steered = loops[-1:]
            if any(isinstance(each, ir.Jump) and each.kind == "return" for each in ir.walk([stmt])):
                steered += (later for block, position in path for later in block[position + 1 :])
        elif isinstance(stmt, ir.If):  # the other terms have made teams
            values = [term for term in values if thread not in ir.vars_in(term)]
        if any(may_differ(value, team_of[stmt]) for value in values) and dataflow.contains(steered, ir.Collective):
            text = (
                "threads may disagree here, but tile operations and T.Parallel loops need all of them to agree: "
                "the share of any that do not is lost. Select threads with constants, as in `if tx < 32:`"
            )
            ctx.remark("warning", text, stmt.span)


def differs(ctx: Context, value: ir.Expr, team: Threads) -> bool | None:
    """Whether the threads of `team` compute different values, or `None` if that depends on data."""
    numbers = np.arange(team.first, team.first + team.size)
    found = tables.evaluate(value, {**dict.fromkeys(ir.vars_in(value), 1), ctx.launch.thread: numbers})
    return None if found is None else bool(found.min() != found.max())
