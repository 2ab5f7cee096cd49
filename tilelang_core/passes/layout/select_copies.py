"""Gives each copy between memories the best instruction of the chip's table, or else leaves it to the threads.

Needs the copies that touch fragments to be loops already, and results to be staged. Leaves every `Copy` with an
instruction, and the others as `Parallel` loops with layouts. A loop that gathers rows may become a `Copy`.

    copy(A[...], a)     ->      copy(A[...], a, instruction='...', engine='...')
    copy(B[...], b)             parallel(i, j):     # no instruction can convert
                                    b[i, j] = float16(B[...])

Some instructions are issued by a producer: added threads that run ahead of the program's own.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import copy_vectors, dataflow, engines
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import Layout
from tilelang_core.passes.common import gather_loops, producers, tile_loops
from tilelang_core.passes.common.software_pipeline import stages_of
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import coalesce, staging
from tilelang_core.passes.layout.copy_hazards import StoreHazards
from tilelang_core.plugin.chip import CopyInstruction


class _Choice(NamedTuple):
    instruction: CopyInstruction | None
    """`None` leaves the copy to the threads' loads and stores."""
    passed_over: tuple[str, ...]
    """The better instructions, each with the reason against it."""


def select_copies(ctx: Context, body: ir.Block) -> ir.Block:
    loops = _gathers(ctx, body)
    body = ir.replace_statements(body, {loop: gather for gather, loop in loops.items()})
    chooser = _Chooser(ctx, body)
    choices = chooser.choose_all(producers.why_none(ctx, body))
    producer_code = chooser.producer_code(choices)
    if producer_code and not any(isinstance(stmt, ir.For) and stmt.stages for stmt in producer_code):
        choices = chooser.choose_all("no pipelined loop would use a producer")
        producer_code = []

    changed = _stored_by_whole_block(ctx, body, choices)
    if producer_code:
        changed |= producers.replayed(body, producer_code)

    def apply(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        if not isinstance(stmt, ir.Copy) or stmt.instruction:
            return None
        instruction, passed_over = choices[stmt]
        name = instruction.name if instruction else "loads and stores"
        kind = "gather" if stmt.gather else "copy"
        text = f"the {kind} from {stmt.src.buffer.name} to {stmt.dst.buffer.name} uses {name}"
        ends = (stmt.src.buffer.name, stmt.dst.buffer.name)
        ctx.remark(f"instruction.{kind}", text, stmt.span, instruction=name, passed_over=passed_over, buffers=ends)
        if instruction is None:
            return (loops[stmt],) if stmt.gather else _as_loop(ctx, stmt, team)
        copy = dataclasses.replace(stmt, instruction=instruction.name, engine=instruction.engine)
        if copy.src.buffer.per_warp and copy.src.buffer not in changed:
            return _split_among_warps(ctx, copy, copy.src.buffer.per_warp)
        return (copy,)

    return ir.replace_buffers(ctx.rewrite(body, apply), changed)


def _as_loop(ctx: Context, copy: ir.Copy, team: Threads) -> ir.Block:
    def lay_out(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        return dataclasses.replace(stmt, layout=coalesce.loop_layout(ctx, [stmt], team))

    loop = tile_loops.copy_loop(ctx, copy.src, copy.dst)
    return ir.rewrite(tile_loops.fix_extents(ctx, loop) or (loop,), stmt=lay_out)


def _gathers(ctx: Context, body: ir.Block) -> dict[ir.Copy, ir.Parallel]:
    """The loops that a copy instruction might do, each by the copy that it would be."""
    if not engines.loads_asynchronously(ctx):
        return {}
    found: dict[ir.Copy, ir.Parallel] = {}
    for loop in ir.walk(body):
        if isinstance(loop, ir.Parallel) and (gather := gather_loops.as_gather(ctx, loop)):
            found[dataclasses.replace(gather, span=loop.span)] = loop
    return found


def _stored_by_whole_block(ctx: Context, body: ir.Block, choices: dict[ir.Copy, _Choice]) -> dict[ir.Buffer, ir.Buffer]:
    """Replacements for the staged results that warps cannot store separately after all.

    Only a copy that one thread issues can be left to each warp, and all copies from the buffer must be such.
    """
    changed: dict[ir.Buffer, ir.Buffer] = {}
    for copy, team in ctx.walk(body):
        if isinstance(copy, ir.Copy) and copy.src.buffer.per_warp:
            instruction = choices[copy].instruction
            by_one_thread = instruction is not None and ctx.chip.engine(instruction.engine).one_thread
            if not (by_one_thread and team == ctx.everyone and ctx.fit.producer) or ctx.launch.by_hand:
                changed[copy.src.buffer] = dataclasses.replace(copy.src.buffer, per_warp=None)
    return changed


def _split_among_warps(ctx: Context, copy: ir.Copy, layout: Layout) -> ir.Block:
    """Each warp sends out the rows that it wrote in `layout`, and need not wait for the others."""
    rows = staging.rows_of_warp(layout, ctx.lanes.width)
    warps = layout.threads // ctx.lanes.width

    def strip(region: ir.Region, first_row: ir.Expr) -> ir.Region:
        extents = list(region.extents)
        extents[region.axes[0]] = ir.as_expr(rows)
        return ir.Region(region.buffer, region.at([first_row, ir.ZERO]), tuple(extents))

    parts: list[ir.Stmt] = []
    for start in range(0, layout.shape[0], rows * warps):
        first_row = ctx.warp % warps * rows + start
        parts.append(dataclasses.replace(copy, src=strip(copy.src, first_row), dst=strip(copy.dst, first_row)))
    return tuple(parts)


class _Chooser:
    """Finds the first instruction of the table against which nothing speaks."""

    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        self.body = body
        self.paths = {stmt: path for stmt, path in dataflow.paths(body) if isinstance(stmt, ir.Copy)}
        self.written = ir.writes(body)
        self.hazards = StoreHazards(ctx, body)
        self.unknown_to_producer = producers.unknown_values(ctx, body)

    def choose_all(self, no_producer: str | None) -> dict[ir.Copy, _Choice]:
        """`no_producer` is the reason why the kernel cannot have one, if there is such a reason."""
        choices: dict[ir.Copy, _Choice] = {}
        for stmt, team in self.ctx.walk(self.body):
            if isinstance(stmt, ir.Copy) and not stmt.instruction:
                choices[stmt] = self.choose(stmt, team, no_producer)
        return choices

    def choose(self, copy: ir.Copy, team: Threads, no_producer: str | None) -> _Choice:
        passed_over: list[str] = []
        for instruction in self.candidates(copy):
            reason = None
            if engines.is_run_by_copiers(self.ctx, instruction.engine) and not self.is_worth_copiers(copy):
                continue
            if self.needs_producer(instruction):
                reason = no_producer or self.why_not_in_producer(copy)
            reason = reason or self.refusal(copy, instruction, team)
            if not reason:
                return _Choice(instruction, tuple(passed_over))
            passed_over.append(f"{instruction.name}: {reason}")
        return _Choice(None, tuple(passed_over))

    def candidates(self, copy: ir.Copy) -> list[CopyInstruction]:
        memories = (copy.src.buffer.memory, copy.dst.buffer.memory)
        return [each for each in self.ctx.chip.copy_instructions if (each.source, each.destination) == memories]

    def needs_producer(self, instruction: CopyInstruction) -> bool:
        return engines.is_produced(self.ctx, instruction.engine)

    def is_worth_copiers(self, copy: ir.Copy) -> bool:
        """Threads that wait for their own products can as well issue their loads. Others would stall an engine."""
        ctx = self.ctx
        loops = [outer for outer in dataflow.enclosing(self.paths[copy]) if isinstance(outer, dataflow.Loop)]
        if not loops or not isinstance(loops[-1], ir.For) or stages_of(ctx, loops[-1]) < 2:
            return False
        gemms = (stmt for stmt in ir.walk(loops[-1].body) if isinstance(stmt, ir.Gemm))
        return any(engines.completion_of(ctx, gemm) != "immediate" for gemm in gemms)

    def producer_code(self, choices: dict[ir.Copy, _Choice]) -> list[ir.Stmt]:
        """The copies that a producer would issue, and the loops and branches around them."""
        code: list[ir.Stmt] = []
        for copy, (instruction, _) in choices.items():
            if instruction and self.needs_producer(instruction):
                code += [copy, *dataflow.enclosing(self.paths[copy])]
        return code

    def refusal(self, copy: ir.Copy, instruction: CopyInstruction, team: Threads) -> str | None:
        """Why the instruction cannot do this copy, whoever issues it."""
        ctx = self.ctx
        src = copy.src.buffer
        dst = copy.dst.buffer
        by_hand = ctx.launch.by_hand
        # Such a kernel finishes its stores before it can tell anyone of them, and tests its slices when it runs.
        is_store_by_hand = by_hand and dst.memory == ir.GLOBAL and instruction.expand is not None
        if not ctx.options.async_copy or not (ctx.options.barriers or is_store_by_hand):
            return "the options forbid asynchronous copies"
        if src.dtype != dst.dtype:
            return "it cannot convert"
        if not ir.is_constant(copy.dst.shape) or not copy.dst.shape:
            return "the tile has no constant shape"
        if is_store_by_hand:
            return instruction.refuses(ctx, copy) if instruction.refuses else None
        at = [ctx.index("i", extent) for extent in copy.dst.shape]
        if any(tile_loops.on_chip_bounds(ctx, side, at) is not ir.TRUE for side in (copy.src, copy.dst)):
            return "the slice is not known to lie within its buffer"
        if any(buffer.storage is src.storage.original for buffer, _ in ctx.launch.safe_values):
            return "it pads with zeros only"
        if src.memory == ir.GLOBAL and src.storage in self.written:
            return f"the kernel also writes {src.name}"
        if dst.memory == ir.GLOBAL and self.hazards.may_come_back(copy):
            return f"the kernel may come back to this part of {dst.name} before it has landed"
        if instruction.vector and copy_vectors.vector_layout(ctx, copy, instruction, team) is None:
            return f"the rows are not known to be aligned to, and a multiple of, {min(instruction.vector_bytes)} bytes"
        if copy.gather and not instruction.vector:
            runs = gather_loops.as_runs(ctx, copy)
            if runs is None or not self.needs_producer(instruction):
                return "its rows are not known to come in a few runs of consecutive ones"
            copy = runs.box
        return instruction.refuses(ctx, copy) if instruction.refuses else None

    def why_not_in_producer(self, copy: ir.Copy) -> str | None:
        """Why a producer, which knows only what follows from the arguments, cannot issue the copy."""
        tile = copy.dst.buffer
        path = self.paths[copy]
        around = dataflow.enclosing(path)
        if not copy.dst.is_whole or tile.base is not None:
            return "it fills only part of a buffer"
        if dataflow.depends_on((copy.src, *around), self.unknown_to_producer):
            return "where or whether it reads depends on values that the kernel computes"
        if producers.cannot_follow(around):
            return "it is in a loop that may end early"
        block, position = path[-1]
        user = next((stmt for stmt in block[position + 1 :] if tile in ir.touches([stmt])), None)
        if user is None or not dataflow.needs_old_value([user], tile):
            return f"nothing beside it reads {tile.name}"
        return None
