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

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import Layout
from tilelang_core.passes.common import gather_loops, producers, tile_loops
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import coalesce, staging, steering
from tilelang_core.passes.layout.copy_choices import Choice, Chooser


def select_copies(ctx: Context, body: ir.Block) -> ir.Block:
    loops = _gathers(ctx, body)
    body = ir.replace_statements(body, {loop: gather for gather, loop in loops.items()})
    by_variables = {gather.gather: loop for gather, loop in loops.items()}
    chooser, choices, tellable = _choose(ctx, body)
    body = chooser.body

    changed = _stored_by_whole_block(ctx, body, choices)
    producer_code = chooser.producer_code(choices)
    if producer_code:
        changed |= producers.replayed(chooser.seen_by_producer, producer_code)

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
            return (by_variables[stmt.gather],) if stmt.gather else _as_loop(ctx, stmt, team)
        copy = dataclasses.replace(stmt, instruction=instruction.name, engine=instruction.engine)
        before: ir.Block = ()
        if chooser.hazards.must_wait_for_last_iteration(stmt):
            before = (ir.Wait(instruction.engine, 0, until_stored=True), ir.TeamBarrier())
        if copy.src.buffer.per_warp and copy.src.buffer not in changed:
            return (*before, *_split_among_warps(ctx, copy, copy.src.buffer.per_warp))
        return (*before, copy)

    body = ir.replace_buffers(ctx.rewrite(body, apply), changed)
    if told := tellable and tellable & dataflow.values_behind(chooser.seen_by_producer, producer_code):
        # Copiers are all of the producer's threads, so if there are any, they must all be told.
        loading = [stmt.engine for stmt in ir.walk(body) if engines.is_produced(ctx, stmt.engine)]
        body = steering.tell(ctx, body, told, max(loading, key=lambda name: engines.is_run_by_copiers(ctx, name)))
    return body


def _choose(ctx: Context, body: ir.Block) -> tuple[Chooser, dict[ir.Copy, Choice], set[ir.Var]]:
    """The choices for the chooser's body, and the values that they count on a producer's being told."""
    chooser = Chooser(ctx, body)
    choices = chooser.choose_all(producers.why_none(ctx, body))
    if chooser.lacks_values and (named := steering.Steering(ctx, body)).names:
        informed = Chooser(ctx, named.body, named.names)
        better = informed.choose_all(None)
        if _pipelined_loads(informed, better) > _pipelined_loads(chooser, choices):
            return informed, better, named.names
        # Telling would not help, so what speaks against the producer even then is the reason to report.
        for copy, hindsight in zip(list(choices), better.values(), strict=True):
            if hindsight.instruction is choices[copy].instruction:
                choices[copy] = hindsight
    if chooser.producer_code(choices) and not _pipelined_loads(chooser, choices):
        without = chooser.choose_all("no pipelined loop would use a producer")
        # Where something else spoke against the producer, that is the better reason to report.
        for copy, (instruction, _) in choices.items():
            if instruction and chooser.needs_producer(instruction):
                choices[copy] = without[copy]
    return chooser, choices, set()


def _pipelined_loads(chooser: Chooser, choices: dict[ir.Copy, Choice]) -> int:
    loops = [stmt for stmt in chooser.producer_code(choices) if isinstance(stmt, ir.For) and stmt.stages > 0]
    ctx = chooser.ctx
    engines = (ctx.chip.engine(each.engine) for each, _ in choices.values() if each and chooser.needs_producer(each))
    # Many loading threads take registers from other blocks, which a single step does not repay.
    fewest_steps = 1 if any(engine.one_thread for engine in engines) else 2
    return sum(ctx.prover.bounds(loop.extent)[1] >= fewest_steps for loop in loops)


def _as_loop(ctx: Context, copy: ir.Copy, team: Threads) -> ir.Block:
    def lay_out(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        return dataclasses.replace(stmt, layout=coalesce.loop_layout(ctx, [stmt], team))

    loop = _adding_loop(ctx, copy) if copy.adds else tile_loops.copy_loop(ctx, copy.src, copy.dst)
    return ir.rewrite(tile_loops.fix_extents(ctx, loop) or (loop,), stmt=lay_out)


def _adding_loop(ctx: Context, copy: ir.Copy) -> ir.Parallel:
    src, dst = copy.src, copy.dst
    return ctx.parallel(dst.shape, lambda at: [ir.Atomic("add", dst.buffer, dst.at(at), src.buffer[src.at(at)])])


def _gathers(ctx: Context, body: ir.Block) -> dict[ir.Copy, ir.Parallel]:
    """The loops that a copy instruction might do, each by the copy that it would be."""
    if not engines.loads_asynchronously(ctx):
        return {}
    found: dict[ir.Copy, ir.Parallel] = {}
    for loop in ir.walk(body):
        if isinstance(loop, ir.Parallel) and (gather := gather_loops.as_gather(ctx, loop)):
            found[dataclasses.replace(gather, span=loop.span)] = loop
    return found


def _stored_by_whole_block(ctx: Context, body: ir.Block, choices: dict[ir.Copy, Choice]) -> dict[ir.Buffer, ir.Buffer]:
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
