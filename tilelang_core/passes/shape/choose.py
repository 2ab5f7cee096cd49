"""Chooses how to cut a sum of products among the chip's cores, by the cost model.

The author's tiles stay, unless others are clearly faster. A loop that only loads and multiplies may get any tiles, and
any other sum may be split. With dynamic sizes the tiles stay, and each call works out into how many parts to split.
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import cost, dataflow, occupancy
from tilelang_core.analysis.work import work_of
from tilelang_core.ir.ranges import DIVISIONS
from tilelang_core.passes.context import Context
from tilelang_core.passes.shape import candidates, cuts, first_values, recut, split, sums
from tilelang_core.passes.shape.cuts import Cut
from tilelang_core.passes.shape.sums import Sum
from tilelang_core.passes.shape.tail import MOST_ROUNDS, Tail
from tilelang_core.transforms import widen_block

_WORTH_CHANGING = 1.03
_LEAST_GAIN = 800
"""Clocks. About half a microsecond, which is within the model's error."""
_PLAIN_OPERATORS = ("add", "sub", "mul", "neg", "min", "max", "cast", "select", "lt", "le", "eq", "ne")
_SIZES = ("rows", "columns", "depth", "threads", "stages")
_KEEPING = "TL_KEEP_TILES keeps them as written"


def may_recut(ctx: Context) -> bool:
    """A quick test, which spares other kernels the search."""
    launch = ctx.launch
    if ctx.options.keep_tiles or not ctx.chip.rates.are_measured or widen_block.sees_threads(launch):
        return False
    # The variant for awkward calls assumes too little to be worth it.
    tensors = {buffer for buffer in ir.touches(launch.body) if buffer.memory == ir.GLOBAL}
    return dataflow.contains(launch.body, ir.Gemm) and tensors <= ctx.compact and bool(ctx.aligned)


def recut_launch(ctx: Context) -> list[ir.Launch]:
    """The launches that take the place of a normalised one, or none if it stays."""
    launch = first_values.added_last(ctx, ctx.launch)
    found = sums.find(ctx.prover, launch)
    if found is None or any(1 in gemm.sizes for gemm in found.gemms):
        return []
    if launch is ctx.launch:
        return _recut_sum(ctx, found)
    # This pays even if the tiles stay: a vendor's compiler may serialise products whose result was loaded.
    ctx.remark(
        "schedule.first_value", "the sum's first value is added last; TL_KEEP_TILES keeps it first", found.loop.span
    )
    return _recut_sum(dataclasses.replace(ctx, written=launch), found) or [recut.renewed(ctx.prover, launch)]


def _recut_sum(ctx: Context, found: Sum) -> list[ir.Launch]:
    if not ir.is_constant(ctx.launch.grid) or _depends_on_sizes(found):
        return _by_sizes(ctx, found)
    choices = candidates.Candidates(ctx, found)
    written = Cut.as_written(found)
    best = min(choices.all(), key=choices.clocks)
    # A tile that stays gets more stages later, but not as many as a recut may give.
    kept = choices.deepened(written)
    stages = min(kept.stages, max(written.stages, occupancy.stages_wanted(ctx.chip, found.gemms)))
    before, after = choices.clocks(dataclasses.replace(kept, stages=stages)), choices.clocks(best)
    if before <= max(after * _WORTH_CHANGING, after + _LEAST_GAIN):
        return []
    _report(ctx, found, written, best)
    return cuts.launches(ctx.prover, found, best)


def _depends_on_sizes(found: Sum) -> bool:
    return bool(ir.vars_in(found.loop.extent) - set(found.launch.blocks) - dataflow.bound_in(found.launch.body))


def _is_plain_arithmetic(value: ir.Expr) -> bool:
    """Whether the launcher can work it out for any call, and gets what the kernel does."""
    match value:
        case ir.Op(op, (whole, divisor)) if op in DIVISIONS:
            return bool(ir.as_int(divisor)) and _is_plain_arithmetic(whole)
        case ir.Op(op, args):
            return op in _PLAIN_OPERATORS and not value.dtype.is_float and all(map(_is_plain_arithmetic, args))
    return isinstance(value, ir.Const | ir.Var) and value.dtype.is_integer


def _by_sizes(ctx: Context, found: Sum) -> list[ir.Launch]:
    """The launch as it is, and a split one for its last round. A call may need either, or both."""
    launch, rates = found.launch, ctx.chip.rates
    steps = found.loop.extent
    if ir.vars_in(steps) & {*launch.blocks, *dataflow.bound_in(launch.body)}:
        return []  # The launcher cannot know.
    if not all(each.dtype == ir.INT32 and _is_plain_arithmetic(each) for each in (*launch.grid, steps)):
        return []
    if ctx.prover.ranges.wraps_within(steps):
        return []  # The launcher's integers would not.
    work = work_of(launch, ctx.chip, {})
    if not work.loops:
        return []
    # A part must take a few times as long as the meeting of the parts.
    step = cost.step_clocks(work.loops[-1].each, work.threads, 1, rates)
    fewest_steps = math.ceil(candidates.meeting_clocks(ctx.chip, candidates.total_bytes(found), False) / step)
    derived: dict[ir.Var, ir.Expr] = {}

    def named(name: str, value: ir.Expr, least: int, most: int) -> ir.Expr:
        """Kernels get it from the launcher."""
        if isinstance(value, ir.Const):
            return value
        derived[size := ir.Var(name)] = value
        ctx.prover.learn_value(size, least, most)
        return size

    tail = Tail.of(launch.grid, rates.cores)
    tail = Tail(tail.dim, named("first_shared", tail.first, 0, MOST_ROUNDS * rates.cores))
    # Dividing by one extent after another keeps their product from overflowing.
    parts: ir.Expr = ir.as_expr(rates.cores)
    for extent in tail.grid(launch.grid):
        parts //= ir.binary("max", extent, 1)
    parts = ir.minimum(ir.minimum(parts, steps // fewest_steps), candidates.MOST_PARTS)
    if ctx.prover.bounds(parts)[1] < 2:
        return []
    text = f"where a call's last round has too few tiles for {rates.cores} cores, several blocks share each one's sum"
    ctx.remark("schedule.split_sum", f"{text}; {_KEEPING}", found.loop.span)
    parts = named("parts", ir.binary("max", parts, 1), 1, candidates.MOST_PARTS)
    # After a head, the steps that are saved must also pay for starting again.
    repays = steps - steps // parts > 2 * fewest_steps + math.ceil(candidates.relaunch_clocks(ctx.chip) / step)
    pays = ir.select(tail.first < launch.grid[tail.dim], ir.select(tail.first > 0, repays, parts > 1), ir.FALSE)
    endless = int(ir.INT32.largest)
    head = Tail(tail.dim, named("unshared", ir.select(pays, tail.first, endless), 0, endless))
    is_split = head.first < endless
    summing, finishing = split.in_two_launches(ctx.prover, cuts.prepared(ctx.prover, found), parts, tail, is_split)
    shared = (dataclasses.replace(summing, one_round=True), finishing)
    launches = [recut.renewed(ctx.prover, dataclasses.replace(each, runs=is_split)) for each in shared]
    whole = dataclasses.replace(head.head_of(ctx.written), runs=head.first > 0)
    return [dataclasses.replace(each, derived=tuple(derived.items())) for each in (whole, *launches)]


def _report(ctx: Context, found: Sum, written: Cut, cut: Cut) -> None:
    span = found.loop.span
    if dataclasses.replace(written, **{name: getattr(cut, name) for name in _SIZES}) != written:
        tile = f"{cut.rows}×{cut.columns}×{cut.depth}"
        text = f"tiles are {tile}, with {cut.threads} threads and {cut.stages} stages, which suits the cores better"
        ctx.remark("schedule.recut", f"{text}; {_KEEPING}", span)
    if cut.swapped:
        ctx.remark("schedule.swapped", "the operands are exchanged, so that tiles can have few or odd rows", span)
    if cut.parts > 1:
        where = "in a cluster" if cut.in_cluster else "by a second launch"
        which = "each tile's sum" if cut.tail.first is ir.ZERO else "each sum of the last round"
        text = f"{cut.parts} blocks share {which}, and their parts are added {where}"
        ctx.remark("schedule.split_sum", f"{text}; {_KEEPING}", span, count=cut.parts)
