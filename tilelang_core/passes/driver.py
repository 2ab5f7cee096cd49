"""Runs a chip's passes on each launch, checks their contracts, and tries again until the kernel fits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from tilelang_core import ir
from tilelang_core.analysis import indices
from tilelang_core.errors import CompilerBug, ResourceError, Span, TileLangError, UnsupportedError
from tilelang_core.ir.stages import STAGES, Stage
from tilelang_core.passes import fit
from tilelang_core.passes.check import guards, limits
from tilelang_core.passes.context import Context, Fit, Pass
from tilelang_core.passes.lower import assemble, merge_blocks
from tilelang_core.passes.place.canonicalise import normalise
from tilelang_core.passes.result import Lowered
from tilelang_core.passes.sequential import streams
from tilelang_core.passes.shape import choose
from tilelang_core.passes.strategies import strategy_of
from tilelang_core.passes.synchronise import allocate
from tilelang_core.plugin.chip import Chip
from tilelang_core.plugin.options import Options
from tilelang_core.report import Remark
from tilelang_core.transforms import author_sync, widen_block

Observer = Callable[[Pass, Context], None]
"""Sees the launch that each pass leaves. Every attempt to fit a launch has its own `Context.grid_size`."""


def lower(program: ir.Program, chip: Chip, options: Options, general: bool, observe: Observer | None = None) -> Lowered:
    """Unless `general`, the result holds only for calls that pass its guards."""
    with _blaming_the_compiler(program.span):
        return _lower(program, chip, options, general, observe)


@contextlib.contextmanager
def _blaming_the_compiler(span: Span | None) -> Iterator[None]:
    try:
        yield
    except (TileLangError, ImportError, MemoryError, OSError):
        raise
    except RecursionError:
        fix = "Keep the running value in a T.alloc_var, or loop with `range` rather than over a Python list."
        raise ResourceError("A chain of values or statements is too long to compile.", span, fix) from None
    except Exception as error:
        raise CompilerBug(f"a pass failed with {error!r}", span) from error


def _lower(program: ir.Program, chip: Chip, options: Options, general: bool, observe: Observer | None) -> Lowered:
    ir.verify(program)
    program = author_sync.bind(program, chip, options)
    program = limits.check(program, chip, options)
    prover, assumed, compact = guards.assume(program, chip, general)
    # The launcher allocates workspaces, so they need no guard.
    aligned = dict(assumed.aligned) | {each: chip.lanes.vector_bytes for each in program.workspaces if chip.lanes}
    lowered: list[Context] = []
    for given in program.launches:
        given = indices.widen_indices(given, compact, prover.ranges)
        start = Context(chip, options, given, given, prover, aligned, compact)
        lowered += _recut(start, observe) or merge_blocks.merge_blocks(_through_stages(start, given, observe))

    program = dataclasses.replace(program, launches=tuple(ctx.written for ctx in lowered))
    kernels = tuple(assemble.kernel_of(ctx, program, number) for number, ctx in enumerate(lowered))
    added = [each for kernel in kernels for each in kernel.arguments if isinstance(each, ir.Buffer) and each.workspace]
    remarks = tuple(remark for ctx in lowered for remark in ctx.remarks)
    return Lowered(kernels, tuple(dict.fromkeys([*program.workspaces, *added])), assumed, remarks)


def with_final_tiles(program: ir.Program, chip: Chip, options: Options) -> ir.Program:
    """The program with the launches that `lower` would make of its own. It runs no stage, so it is quick."""
    with _blaming_the_compiler(program.span):
        program = limits.check(author_sync.bind(program, chip, options), chip, options)
        prover, assumed, compact = guards.assume(program, chip, general=False)
        launches: list[ir.Launch] = []
        for given in program.launches:
            given = indices.widen_indices(given, compact, prover.ranges)
            ctx = Context(chip, options, given, given, prover, dict(assumed.aligned), compact)
            recut = choose.may_recut(ctx) and choose.recut_launch(_apply(normalise.normalise, _with_blocks(ctx), None))
            launches += [widen_block.widened(launch, chip) for launch in recut or [given]]
        return dataclasses.replace(program, launches=tuple(launches))


def _recut(start: Context, observe: Observer | None) -> list[Context]:
    """The lowered launches that do this one's work with other tiles, or none if the author's are best."""
    chooser = streams if start.chip.lanes and start.chip.lanes.sequential else choose
    if not chooser.may_recut(start):
        return []
    ctx = _apply(normalise.normalise, _with_blocks(start.attempt(Fit())), None)
    try:
        lowered = [_through_stages(start, launch, observe) for launch in chooser.recut_launch(ctx)]
    except (ResourceError, UnsupportedError):
        return []  # Only the author's own tiles can be their mistake.
    if lowered:
        lowered[0].remarks[:0] = ctx.remarks
    return lowered


def _through_stages(start: Context, given: ir.Launch, observe: Observer | None) -> Context:
    launch = widen_block.widened(given, start.chip)
    added = [each for each in ir.buffers_in(launch.body) if each.workspace]
    aligned = {**start.aligned, **dict.fromkeys(added, start.lanes.vector_bytes)} if added else start.aligned
    start = dataclasses.replace(start, launch=launch, written=launch, aligned=aligned, compact=start.compact | {*added})
    # Only now is the number of threads settled, and the prover never forgets a range.
    start.prover.learn_index(launch.thread, ir.as_expr(launch.threads))
    ctx = _run(_fitted(_with_blocks(start), observe), "lower", observe)
    if launch is not given:
        text = f"the block has {launch.threads} threads, since {given.threads} would spill or leave the core waiting"
        ctx.remarks.insert(0, Remark.of("fit.more_threads", text, launch.span, count=launch.threads))
    return ctx


def _with_blocks(ctx: Context) -> Context:
    """Tells the prover the ranges of the blocks' indices."""
    for block, extent in zip(ctx.launch.blocks, ctx.launch.grid, strict=True):
        ctx.prover.learn_index(block, extent)
    return ctx


def _run(ctx: Context, stage: Stage, observe: Observer | None) -> Context:
    """Runs a stage's passes and then the plugin's, and checks the stage's contract after each of those."""
    strategy = strategy_of(ctx.chip, ctx.launch)
    for step in strategy.passes[stage]:
        ctx = _apply(step, ctx, observe)
    ir.verify_stage(ctx.launch, stage, strategy.waived)
    for after, step in ctx.chip.passes:
        if after == stage:
            with _blaming_the_plugin(step, ctx):
                ctx = _with_distinct_statements(_apply(step, ctx, observe))
                ir.verify_stage(ctx.launch, stage, strategy.waived)
    return ctx


def _with_distinct_statements(ctx: Context) -> Context:
    """The core tells statements apart by identity, so one that a plugin has put in two places must become two."""
    seen: set[ir.Stmt] = set()

    def separate(stmt: ir.Stmt) -> ir.Stmt | None:
        if stmt in seen:
            return dataclasses.replace(stmt)
        seen.add(stmt)
        return None

    body = ir.rewrite(ctx.launch.body, stmt=separate)
    return dataclasses.replace(ctx, launch=dataclasses.replace(ctx.launch, body=body))


@contextlib.contextmanager
def _blaming_the_plugin(step: Pass, ctx: Context) -> Iterator[None]:
    try:
        with _blaming_the_compiler(ctx.launch.span):
            yield
    except CompilerBug as error:
        name = getattr(step, "__name__", repr(step))
        raise CompilerBug(f"in {ctx.chip.name}'s own pass {name}: {error.cause}", error.span) from error


def _apply(step: Pass, ctx: Context, observe: Observer | None) -> Context:
    result = step(ctx, ctx.launch.body)
    if result is None:
        raise CompilerBug("a pass must return statements or a launch, but returned None", ctx.launch.span)
    launch, body = (result, result.body) if isinstance(result, ir.Launch) else (ctx.launch, result)
    # A plugin may give a list or a generator.
    launch = dataclasses.replace(launch, body=tuple(body))
    ctx = dataclasses.replace(ctx, launch=launch)
    ctx.prover.learn(launch.body)
    if observe:
        observe(step, ctx)
    return ctx


def _fitted(start: Context, observe: Observer | None) -> Context:
    """Runs all stages but the last, giving up one thing after another until the kernel fits its memories."""
    errors: list[ResourceError] = []
    for choices in fit.concessions(start.chip, start.launch):
        ctx = start.attempt(choices)
        for stage in STAGES[:-1]:
            ctx = _run(ctx, stage, observe)
        if (error := allocate.overflow(ctx)) is None:
            if errors:
                for code, text, count in fit.describe(choices):
                    ctx.remark(code, f"to fit {ctx.chip.name}'s memory, {text}", ctx.launch.span, count=count)
            return ctx
        errors.append(error)
    raise errors[0]
