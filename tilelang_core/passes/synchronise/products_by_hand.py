"""Makes an author's waits for products true to the instructions that those were given.

Needs gemms with their instructions and layouts. A product stays the author's to wait for only if it is asynchronous
and works on the author's own tiles. Each wait then names the registers that it hands back to the threads:

    gemm(q, k, s, deferred); commit                 gemm(q, k, s, deferred); commit
    gemm(p, v, o, deferred); commit        ->       gemm(p, v, o, deferred); commit
    wait(1)                                         wait(1, settles=(s))
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context

_OLDEST = 8
"""Groups are counted up to this. No kernel leaves so many pending."""

_InFlight = dict[ir.Buffer, tuple[int, int]]
"""For each fragment that a product may still use: the fewest and the most commits since."""


def settle_products(ctx: Context, body: ir.Block) -> ir.Block:
    matrix_engines = (ctx.chip.engine(each.engine) for each in ctx.chip.matrix_instructions)
    queues = {engine.name for engine in matrix_engines if engine.completion == "counted"}
    body = ir.rewrite(body, stmt=lambda stmt: _left_to_compiler(ctx, stmt))
    teams = {team for stmt, team in ctx.walk(body) if _starts_product(stmt, queues)}
    if dataflow.calls_foreign_code(body):
        teams |= {team for stmt, team in ctx.walk(body) if isinstance(stmt, ir.Wait) and stmt.queue in queues}

    def fit_groups(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        has_products = any(team.first < other.end and other.first < team.end for other in teams)
        if isinstance(stmt, ir.Commit | ir.Wait) and stmt.queue in queues and not has_products:
            return ()
        if isinstance(stmt, ir.Gemm) and stmt.engine in queues and not stmt.deferred:
            # A plain product is finished when it returns, with all before it. Authors budget their registers so.
            return stmt, ir.Commit(stmt.engine), ir.Wait(stmt.engine, 0)
        return None

    body = ctx.rewrite(body, fit_groups)
    tracker = _Tracker(queues)
    tracker.block(body, {})
    return ir.replace_statements(body, tracker.waits)


def _starts_product(stmt: ir.Stmt, queues: set[str]) -> bool:
    return stmt.deferred if isinstance(stmt, ir.Gemm) else explicit.is_raw(stmt) and stmt.engine in queues


def _left_to_compiler(ctx: Context, gemm: ir.Stmt) -> ir.Gemm | None:
    """The author knows nothing of the copies of operands that passes have made."""
    if not isinstance(gemm, ir.Gemm) or not gemm.deferred or gemm.c.buffer.held_by_engine:
        return None
    if engines.completion_of(ctx, gemm) == "counted" and not any(each.scratch for each in ir.touches([gemm])):
        return None
    ctx.remark("schedule.product_awaited", "this product is finished when it returns", gemm.span)
    return dataclasses.replace(gemm, deferred=False)


def _merge(one: _InFlight, other: _InFlight) -> _InFlight:
    merged = dict(one)
    for fragment, (fewest, most) in other.items():
        low, high = one.get(fragment, (fewest, most))
        merged[fragment] = min(low, fewest), max(high, most)
    return merged


class _Tracker:
    """Follows the control flow. What it last notes of a wait holds on every path to it."""

    def __init__(self, queues: set[str]) -> None:
        self.queues = queues
        self.waits: dict[ir.Stmt, ir.Stmt | ir.Block] = {}
        self.at_jumps: _InFlight = {}

    def block(self, block: ir.Block, state: _InFlight) -> _InFlight:
        for stmt in block:
            state = self.statement(stmt, state)
        return state

    def statement(self, stmt: ir.Stmt, state: _InFlight) -> _InFlight:
        match stmt:
            case ir.Gemm() if stmt.engine in self.queues:
                return state | {each: (0, 0) for each in ir.buffers_in([stmt]) if each.memory == ir.FRAGMENT}
            case ir.Call(_, args) if stmt.engine in self.queues:
                arrays = (arg.buffer.storage for arg in args if isinstance(arg, ir.Address))
                return state | {each: (0, 0) for each in arrays if each.memory == ir.LOCAL}
            case ir.Commit(queue) if queue in self.queues:
                return {each: (min(low + 1, _OLDEST), min(high + 1, _OLDEST)) for each, (low, high) in state.items()}
            case ir.Wait(queue) if queue in self.queues:
                return self.wait(stmt, state)
            case ir.Jump():
                self.at_jumps = _merge(self.at_jumps, state)
            case ir.If(_, then, otherwise):
                return _merge(self.block(then, state), self.block(otherwise, state))
            case ir.Team(body=body):
                return self.block(body, state)
            case ir.For(body=body) | ir.While(body=body):
                return self.loop(body, state)
        return state

    def loop(self, body: ir.Block, entry: _InFlight) -> _InFlight:
        outer, self.at_jumps = self.at_jumps, {}
        while (merged := _merge(_merge(entry, self.block(body, entry)), self.at_jumps)) != entry:
            entry = merged
        self.at_jumps = outer
        return entry

    def wait(self, wait: ir.Wait, state: _InFlight) -> _InFlight:
        finished = [each for each, (fewest, _) in state.items() if fewest > wait.pending]
        doubtful = [each for each, (fewest, most) in state.items() if fewest <= wait.pending < most]
        self.waits[wait] = dataclasses.replace(wait, settles=_registers(finished), may_settle=_registers(doubtful))
        return {each: (low, min(high, wait.pending)) for each, (low, high) in state.items() if each not in finished}


def _registers(fragments: list[ir.Buffer]) -> tuple[ir.Address, ...]:
    arrays = (each.registers if each.memory == ir.FRAGMENT else each for each in fragments)
    return tuple(ir.Address(each, (ir.ZERO,) * len(each.shape), "rw", ir.as_int(each.size)) for each in arrays)
