"""Spells out a producer's gathers, and has it look up where to read before it waits for room.

Needs the roles split. Leaves plain copies for instructions that move boxes, and loops for those that move vectors.

    await(k_free)                                   first = Table[0]; second = Table[1]
    copy(K[Table[i // 16], i % 16, j], k)    ->     await(k_free)
                                                    copy(K[first, :, :], k[:16]); copy(K[second, :, :], k[16:])

A gather that only a mask or a clamp keeps from being boxes is tested when it runs, and is boxes away from the edge.
Copiers look their rows up before a loop, and again at the end of each iteration if the next has other rows.
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import copy_vectors, engines
from tilelang_core.analysis.thread_groups import Threads, team_inside
from tilelang_core.ir import explicit
from tilelang_core.layout import Layout
from tilelang_core.passes.common import gather_loops, lookups
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower import instructions

_LINE_BYTES = 128
"""Neighbouring threads take so much of a row. More would not coalesce better, and would give each more rows."""
_MOST_LOOKUPS = 8
"""Of one copy, in flight at a time. A producer has few registers."""


def spell_out(ctx: Context, body: ir.Block) -> ir.Block:
    if not ctx.launch.roles or ctx.launch.by_hand:
        return body
    held: set[ir.Buffer] = set()
    return ir.rewrite(_in_block(ctx, body, ctx.everyone, held), stmt=lambda loop: lookups.make_ahead(loop, held))


def _in_block(ctx: Context, block: ir.Block, team: Threads, held: set[ir.Buffer]) -> ir.Block:
    """Adds to `held` the fragments in which copiers keep what they look up."""
    result: list[ir.Stmt] = []
    by_rows = lookups.RowLookups(ctx, set())
    for place, stmt in enumerate(block):
        if not isinstance(stmt, ir.Copy) or not engines.is_produced(ctx, stmt.engine):
            inside = team_inside(stmt, team)
            result.append(ir.map_blocks(stmt, lambda nested, inside=inside: _in_block(ctx, nested, inside, held)))  # type: ignore[misc]
            if any(buffer.memory == ir.LOCAL for buffer in ir.writes([stmt])):
                by_rows = lookups.RowLookups(ctx, set())
            continue
        if not engines.is_run_by_copiers(ctx, stmt.engine):
            early, copies = _in_boxes(ctx, stmt)
        elif either := _in_boxes_if_possible(ctx, stmt, block[place:], team):
            early, copies = [], [either]
        else:
            early, copies = _in_vectors(ctx, stmt, team, by_rows)
            held.update(ir.writes(early))
        position = len(result) - 1 if result and _only_waits(result[-1]) else len(result)
        result[position:position] = ir.located(early, stmt)
        result += ir.located(copies, stmt)
    return tuple(result)


def _only_waits(stmt: ir.Stmt) -> bool:
    return all(isinstance(each, ir.Await | ir.If) for each in ir.walk([stmt]))


def _in_boxes(ctx: Context, copy: ir.Copy) -> tuple[list[ir.Stmt], list[ir.Stmt]]:
    """The lookups that go ahead of the wait, and the rest."""
    boxes = [copy]
    if copy.gather and not instructions.instruction_of(ctx, copy).gathers:
        runs = gather_loops.as_runs(ctx, copy)
        assert runs is not None
        boxes = [ir.substitute(runs.box, {runs.number: ir.as_expr(number)}) for number in range(runs.boxes)]

    early: list[ir.Stmt] = []
    rest: list[ir.Stmt] = []
    for first in range(0, len(boxes), _MOST_LOOKUPS):
        batch = boxes[first : first + _MOST_LOOKUPS]
        loads = lookups.outermost_loads([box.src.origin for box in batch])
        names = {load: ir.Var("looked_up", load.dtype) for load in loads if lookups.is_always_safe(load)}
        (rest if first else early).extend(ir.Let(name, load) for load, name in names.items())
        rest += [dataclasses.replace(box, src=ir.substitute(box.src, names)) for box in batch]
    return early, rest


def _in_boxes_if_possible(ctx: Context, copy: ir.Copy, rest: ir.Block, team: Threads) -> ir.Stmt | None:
    """One copier then issues the boxes, and has the channel wait for their bytes as well as for all arrivals."""
    if not copy.gather or not ctx.chip.signals.counts_bytes:
        return None
    is_inside, unmasked = gather_loops.away_from_edges(ctx, copy)
    runs = None if isinstance(is_inside, ir.Const) else gather_loops.as_runs(ctx, unmasked)
    if runs is None or runs.are_short:
        return None
    loaders = (each for each in ctx.chip.copy_instructions if each.expand and each.source == ir.GLOBAL)
    loader = next((each for each in loaders if engines.is_produced(ctx, each.engine) and not each.gathers), None)
    if loader is None or loader.expand is None or (loader.refuses and loader.refuses(ctx, runs.box)):
        return None
    text = f"away from its edges, the gather from {copy.src.buffer.name} to {copy.dst.buffer.name} uses {loader.name}"
    ctx.remark("instruction.gather_in_boxes", text, copy.span, instruction=loader.name)

    signal = next(stmt for stmt in rest if isinstance(stmt, ir.Signal) and copy.dst.buffer in stmt.buffers)
    size = ir.product(copy.dst.extents) * copy.dst.buffer.dtype.bytes
    early, boxes = _in_boxes(ctx, dataclasses.replace(unmasked, instruction=loader.name, engine=loader.engine))
    issue = [*early, explicit.Expect(signal.channel, signal.slot, size)]
    for stmt in boxes:
        issue += loader.expand(ctx, stmt, signal) if isinstance(stmt, ir.Copy) else [stmt]
    early, vectors = _in_vectors(ctx, copy, team, lookups.RowLookups(ctx, set()))
    return ir.If(is_inside, ir.when(ir.equal(ctx.rank(team), 0), issue), (*early, *vectors))


def _in_vectors(
    ctx: Context, copy: ir.Copy, team: Threads, by_rows: lookups.RowLookups
) -> tuple[list[ir.Stmt], list[ir.Stmt]]:
    """The lookups that `by_rows` has not made yet, and the rest."""
    instruction = instructions.instruction_of(ctx, copy)
    plan = copy_vectors.vector_layout(ctx, copy, instruction, team)
    assert plan is not None
    layout, count = plan
    if len(layout.shape) != 2:
        return [], [instructions.copy_in_vectors(ctx, copy, layout, count)]

    rows, vectors = layout.shape
    across = math.gcd(vectors, _LINE_BYTES * 8 // (count * copy.src.buffer.dtype.bits))
    down = team.size // across
    if rows % down == 0:
        slots = [(vectors // across, 1, across), (rows // down, 0, down)]
        layout = Layout.registers(layout.shape, [(across, 1, 1), (down, 0, 1)], slots)
    loop = instructions.copy_in_vectors(ctx, copy, layout, count)
    if layout.select([0]).slots > _MOST_LOOKUPS:
        return [], [loop]
    made = len(by_rows.loops)
    loop = by_rows.take_from(loop)
    return by_rows.loops[made:], [loop]
