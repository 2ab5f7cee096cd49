"""Lets only the iterations that reach a boundary pay for a mask.

Needs layouts. Where a repeated loop over registers chooses by its indices, one test of the tile's worst corner can
show that the usual arm is taken everywhere:

    parallel(i, j):                                             if not k * 64 + 63 <= row:
        s[i, j] = select(k * 64 + j <= row + i,         ->          parallel(i, j):
                         s[i, j], -inf)                                 s[i, j] = select(...)
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common.corners import everywhere
from tilelang_core.passes.context import Context

_WORTH_A_BRANCH = 8
"""With fewer slots in each thread, the selects cost no more than the test."""
_EXTREME = 1e3
"""A constant beyond this is taken for a mask's stand-in for infinity."""


def skip_masks(ctx: Context, body: ir.Block) -> ir.Block:
    serial_loops = (stmt for stmt in ir.walk(body) if isinstance(stmt, dataflow.Loop))
    repeated = {stmt.vars for stmt in ir.walk(serial_loops) if isinstance(stmt, ir.Parallel)}

    def rule(stmt: ir.Stmt) -> ir.Block | None:
        return _branch_on_mask(ctx, stmt) if isinstance(stmt, ir.Parallel) and stmt.vars in repeated else None

    return ir.rewrite(body, stmt=rule)


def _branch_on_mask(ctx: Context, loop: ir.Parallel) -> ir.Block | None:
    in_registers = all(buffer.memory in (ir.FRAGMENT, ir.LOCAL) for buffer in ir.touches(loop.body))
    if not in_registers or loop.spread.slots < _WORTH_A_BRANCH:
        return None
    usual: dict[ir.Expr, ir.Expr] = {}
    tests: list[ir.Expr] = []
    for condition, truth in _masks(ctx, loop):
        test = everywhere(ctx, loop, condition, truth)
        if not isinstance(test, ir.Const):
            usual[condition] = ir.as_expr(truth)
            tests.append(test)
    if not tests:
        return None
    ctx.remark("schedule.mask_at_boundary", "the mask is applied only to tiles that reach its boundary", loop.span)
    return ir.when(ir.negate(ir.all_of(tests)), [loop], _unmasked(loop, usual))


def _masks(ctx: Context, loop: ir.Parallel) -> list[tuple[ir.Expr, bool]]:
    """The conditions on indices alone that choose between a usual and a rare value, each with its usual truth."""
    unknown_outside = {ctx.launch.thread, *dataflow.bound_in(loop.body)}
    found: list[tuple[ir.Expr, bool]] = []
    for part in ir.parts(*ir.walk(loop.body)):
        if isinstance(part, ir.Op) and part.op == "select":
            condition, then, otherwise = part.args
            by_indices = not ir.loads_in(condition) and ir.vars_in(condition).isdisjoint(unknown_outside)
            if by_indices and _rarity(then) != _rarity(otherwise):
                found.append((condition, _rarity(then) < _rarity(otherwise)))
    return found


def _rarity(arm: ir.Expr) -> int:
    """A mask's own arm is a constant, and the more extreme one if both are."""
    if not isinstance(arm, ir.Const):
        return 0
    return 2 if abs(arm.value) > _EXTREME or math.isnan(arm.value) else 1


def _unmasked(loop: ir.Parallel, usual: dict[ir.Expr, ir.Expr]) -> ir.Block:
    """A copy of the loop in which conditions have their usual values; nothing, if it then changes nothing."""
    (fresh,) = ir.clone((loop,))
    assert isinstance(fresh, ir.Parallel)
    body = ir.substitute(ir.clone(loop.body, usual), dict(zip(loop.vars, fresh.vars, strict=True)))
    body = tuple(stmt for stmt in body if not (isinstance(stmt, ir.Store) and stmt.value is stmt.buffer[stmt.indices]))
    return (dataclasses.replace(fresh, body=body),) if body else ()
