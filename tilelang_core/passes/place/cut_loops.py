"""Cuts a pipelined loop in two where it turns from one tensor to another, so that each part's loads can run ahead.

for k in pipelined(n):                          for k in pipelined(clamp(m, 0, n)):
    if k < m: copy(Cache[k], a)                     copy(Cache[k], a); gemm(a, b, c)
    else: copy(New[k - m], a)          ->       for k in pipelined(clamp(m, 0, n), n):
    gemm(a, b, c)                                   copy(New[k - m], a); gemm(a, b, c)
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import lookups
from tilelang_core.passes.context import Context
from tilelang_core.passes.place import join_loads


class _Comparison(NamedTuple):
    condition: ir.Op
    slopes: tuple[int, int]
    """What each step adds to its left side, and to its right."""

    @property
    def gain(self) -> int:
        return self.slopes[0] - self.slopes[1]


class _Lap(NamedTuple):
    """Consecutive steps of a loop, among which its condition turns at most once."""

    start: ir.Expr
    length: ir.Expr


def cut_loops(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand or ctx.chip.async_copy is None:
        return body
    changes: dict[ir.Stmt, ir.Block] = {}
    for loop in ir.walk(body):
        if isinstance(loop, ir.For) and loop.stages > 1 and (parts := _cut(ctx, body, loop)):
            changes[loop] = parts
    return ir.replace_statements(body, changes) if changes else body


def _cut(ctx: Context, body: ir.Block, loop: ir.For) -> ir.Block | None:
    if dataflow.contains(loop.body, ir.Jump):
        return None
    values: dict[ir.Var, ir.Expr] = {}
    conditions: dict[ir.If, ir.Expr] = {}
    for stmt in loop.body:
        if isinstance(stmt, ir.Let):
            values[stmt.var] = ir.substitute(stmt.value, values)
        elif isinstance(stmt, ir.If):
            conditions[stmt] = ir.substitute(stmt.condition, values)

    changing = {*dataflow.bound_in(loop.body), *dataflow.may_change(loop.body)}
    for branch, condition in conditions.items():
        if not ir.writes(branch.then) & ir.writes(branch.otherwise) or not join_loads.only_loads(ctx, body, branch):
            continue
        is_known = not dataflow.depends_on(condition, changing) and lookups.is_safe_anywhere(condition)
        if not is_known or not (comparison := _as_comparison(ctx, loop, condition)):
            continue
        alike = [each for each, other in conditions.items() if other is condition]
        holding = ir.replace_statements(loop.body, {each: each.then for each in alike})
        failing = ir.replace_statements(loop.body, {each: each.otherwise for each in alike})
        ctx.remark("schedule.cut_loop", "the loop is cut in two where this condition turns", branch.span)
        early, late = (holding, failing) if comparison.gain > 0 else (failing, holding)
        return ir.located(_in_laps(ctx, loop, comparison, early, late), loop)
    return None


def _as_comparison(ctx: Context, loop: ir.For, condition: ir.Expr) -> _Comparison | None:
    if not isinstance(condition, ir.Op) or condition.op not in ("lt", "le"):
        return None
    if any(value.dtype != ir.INT32 for value in (*condition.args, loop.var)):
        return None
    left, right = (ctx.prover.slope(side, loop.var) for side in condition.args)
    return None if left is None or right is None or left == right else _Comparison(condition, (left, right))


def _in_laps(ctx: Context, loop: ir.For, comparison: _Comparison, early: ir.Block, late: ir.Block) -> ir.Block:
    """A side that wraps round would turn the condition again. Then each step is a lap of its own."""
    steps = ir.Var("steps")
    counting = ir.Let(steps, ir.binary("max", loop.extent, 0))
    ctx.prover.learn([counting])
    tests: list[ir.Expr] = []
    for side, slope in zip(comparison.condition.args, comparison.slopes, strict=True):
        if slope and ctx.prover.ranges.wraps_within(side):
            last = _wide(ir.substitute(side, {loop.var: ir.ZERO})) + _wide(steps - 1) * slope
            tests.append(last <= ir.INT32.largest if slope > 0 else last >= ir.INT32.lowest)
    if not tests:
        return (counting, *_in_two(ctx, loop, comparison, _Lap(ir.ZERO, steps), early, late))
    is_steady = ir.all_of(tests)
    laps = ir.select(is_steady, 1, steps)
    lap, length = ctx.index("lap", laps), ir.Var("length")
    names = (counting, ir.Let(length, ir.select(is_steady, steps, 1)))
    ctx.prover.learn(names)
    return (*names, ir.For(lap, laps, _in_two(ctx, loop, comparison, _Lap(lap, length), early, late)))


def _in_two(
    ctx: Context, loop: ir.For, comparison: _Comparison, lap: _Lap, early: ir.Block, late: ir.Block
) -> ir.Block:
    start, length = lap
    left, right = (_wide(ir.substitute(side, {loop.var: start})) for side in comparison.condition.args)
    # The condition holds where `gain * step < lead`.
    gain, lead = comparison.gain, right - left + int(comparison.condition.op == "le")
    turn = ir.ceildiv(lead, gain) if gain > 0 else (0 - lead) // -gain + 1
    cut = ir.Var("cut")
    result: list[ir.Stmt] = [ir.Let(cut, ir.cast(ir.binary("max", ir.minimum(turn, _wide(length)), 0), ir.INT32))]
    ctx.prover.learn(result)
    for first, extent, body in ((start, cut, early), (start + cut, length - cut, late)):
        step = ctx.index(loop.var.name, extent)
        numbered = (ir.Let(loop.var, first + step), *body)
        result += ir.clone((dataclasses.replace(loop, var=step, extent=extent, body=numbered),))
    return tuple(result)


def _wide(value: ir.Expr) -> ir.Expr:
    return ir.cast(value, ir.INT64)
