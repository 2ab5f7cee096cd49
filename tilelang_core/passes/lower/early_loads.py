"""Starts loads into registers long before their use, where a block has a core to itself and no other hides its waits.

Vendors' compilers move no load across a barrier. The pass needs flat code, and takes only tensors that the kernel never
writes. In a loop, the next iteration's load starts as soon as this one's has been used:

                                            move(&X_batch[0], &X[0], 8)
    for k in serial(n):                     for k in serial(n):
        barrier()                   ->          barrier()
        tile[..] = f(X[k * 8 ..])               tile[..] = f(X_batch[..])
        barrier()                               if k + 1 < n: move(&X_batch[0], &X[k * 8 + 8], 8)
        use(tile)                               barrier()
                                                use(tile)
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from tilelang_core import ir
from tilelang_core.analysis import dataflow, occupancy, registers
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower.fetches import Fetch, ahead, fetches_in

MOST_WORDS = 64
"""The registers that a thread spends on it."""
_MARGIN = 48
"""Those that it needs beside its arrays."""


def load_early(ctx: Context, body: ir.Block) -> ir.Block:
    if not occupancy.loads_early(ctx):
        return body
    lanes = ctx.lanes
    share = min(lanes.registers, lanes.core_registers // (ctx.launch.threads * ctx.launch.min_blocks_per_core))
    room = min(MOST_WORDS, share - registers.peak_array_words(body) - _MARGIN)
    changing = {each for each in dataflow.may_change(body) | ir.writes(ctx.written.body) if each.memory != ir.LOCAL}
    return _in_loops(ctx, body, changing, room)


def _in_loops(ctx: Context, block: ir.Block, changing: set[ir.Buffer], room: int) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.For) and _waits_in_each_turn(stmt):
            result += ir.located(_rotated(ctx, stmt, changing, room), stmt)
        else:
            result.append(ir.map_blocks(stmt, lambda nested: _in_loops(ctx, nested, changing, room)))
    return tuple(result)


def _waits_in_each_turn(loop: ir.For) -> bool:
    if loop.kind != "serial" or loop.extent is ir.ONE or ir.loads_in(loop.extent):
        return False
    statements = list(ir.walk(loop.body))
    # Until the launch ahead has ended, it may still write any tensor.
    if any(isinstance(stmt, ir.Call) and stmt.operation == explicit.AWAIT_LAUNCH for stmt in statements):
        return False
    return dataflow.contains(loop.body, ir.Barrier) and not dataflow.contains(loop.body, ir.Jump)


def _rotated(ctx: Context, loop: ir.For, changing: set[ir.Buffer], room: int) -> ir.Block:
    positions = {inner: position for position, stmt in enumerate(loop.body) for inner in ir.walk([stmt])}
    changes: dict[ir.Stmt, ir.Stmt] = {}
    firsts: list[ir.Stmt] = []
    nexts: dict[int, list[ir.Stmt]] = defaultdict(list)
    # A small load takes as long as a large one.
    for fetch in sorted(_movable(loop, changing), key=lambda each: each.words):
        if fetch.words > room:
            break
        room -= fetch.words
        load, held = ahead(ctx, fetch, ir.ZERO, 1)
        changes[fetch.stmt] = ir.substitute(changes.get(fetch.stmt, fetch.stmt), {fetch.written: held})
        firsts += ir.clone(load, {loop.var: ir.Const(0, loop.var.dtype)})
        if loop.var in ir.vars_in(*ir.walk(load)):
            nexts[positions[fetch.stmt]] += ir.clone(load, {loop.var: loop.var + 1})
    body: list[ir.Stmt] = []
    for position, stmt in enumerate(ir.replace_statements(loop.body, changes)):
        body += _in_loops(ctx, (stmt,), changing, room)
        if nexts[position]:
            body += ir.located(ir.when(loop.var + 1 < loop.extent, nexts[position]), stmt)
    rotated = dataclasses.replace(loop, body=tuple(body))
    if not firsts:
        return (rotated,)
    ctx.remark("schedule.early_loads", "threads load into registers what the next iteration will use", loop.span)
    return (*ir.when(loop.extent > 0, firsts), rotated)


def _movable(loop: ir.For, changing: set[ir.Buffer]) -> list[Fetch]:
    """The loads that depend on nothing but indices, and that are in no inner loop which stays one."""
    unknown: set[ir.Var | ir.Buffer] = {*ir.writes(loop.body), *changing}
    unknown |= dataflow.bound_in(stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Atomic))
    return [
        fetch
        for fetch in fetches_in(loop.body, unknown)
        if all(inner.kind == "unrolled" and ir.as_int(inner.extent) for inner in fetch.loops)
        and not ir.loads_in(fetch.indices, fetch.conditions)
    ]
