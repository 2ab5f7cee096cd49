"""Why a loop's threads reach a tensor with accesses narrower than the chip's widest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow
from tilelang_core.errors import Span
from tilelang_core.layout import SLOT
from tilelang_core.passes.context import Context
from tilelang_core.tools.explain.recording import RecordedLaunch


class _Use(NamedTuple):
    """An access that each iteration of a loop makes to an element of its own."""

    loop: ir.Parallel | ir.For
    stmt: ir.Stmt
    tensor: ir.Buffer
    indices: tuple[ir.Expr, ...]
    extents: Mapping[ir.Var, int]


def reasons(
    launch: RecordedLaunch, widest: Mapping[tuple[Span | None, str], float]
) -> Iterator[tuple[Span | None, str]]:
    """`widest` has the bytes that each line moves of each buffer at a time."""
    ctx = launch.ctx
    if any(buffer.workspace for buffer in ir.touches(ctx.written.body)):
        return  # The compiler has split this launch and chosen its tiles, so its author can change none of this.
    for use in _uses(launch.before_lowering):
        name = use.tensor.storage.name
        if widest.get((use.stmt.span, name), ctx.lanes.vector_bytes) < ctx.lanes.vector_bytes and (
            why := _why(ctx, use)
        ):
            yield use.stmt.span, f"{name} is not moved {ctx.lanes.vector_bytes} bytes at a time: {why}"


def _uses(body: ir.Block) -> Iterator[_Use]:
    for loop in ir.walk(body):
        if isinstance(loop, ir.Parallel):
            axes = list(zip(loop.vars, loop.extents, strict=True))
        elif isinstance(loop, ir.For) and loop.kind == "vectorized":
            axes = [(loop.var, loop.extent)]
        else:
            continue
        extents = {var: count for var, extent in axes if (count := ir.as_int(extent) or 0) > 1}
        named: dict[ir.Expr, ir.Expr] = {}
        for stmt in ir.walk(loop.body):
            if isinstance(stmt, ir.Let):
                named[stmt.var] = ir.substitute(stmt.value, named)
            for region, _ in ir.own_accesses(stmt):
                indices = ir.substitute(region.origin, named)
                if region.buffer.memory == ir.GLOBAL and extents and extents.keys() <= ir.vars_in(indices):
                    yield _Use(loop, stmt, region.buffer, indices, extents)


def _why(ctx: Context, use: _Use) -> str | None:
    tensor, loop = use.tensor, use.loop
    full = ctx.lanes.vector_bytes * 8 // tensor.dtype.bits
    if isinstance(loop, ir.Parallel) and loop.spread.slots == 1 and len(use.extents) == 1:
        return None  # One value for each row, or the like, is little beside the rest.
    if not ctx.options.vectorize:
        return "vectors are turned off; drop TIR_DISABLE_VECTORIZE"
    axis = next((axis for axis in reversed(range(len(tensor.shape))) if tensor.steps[axis] is ir.ONE), None)
    if axis is None:
        return "none of its strides is the constant 1; declare the last one so"
    along = [var for var in use.extents if ctx.prover.slope(use.indices[axis], var) == 1]
    along = [var for var in along if sum(var in ir.vars_in(index) for index in use.indices) == 1]
    if not along:
        if any(ir.vars_in(load.indices) & use.extents.keys() for load in ir.loads_in(use.indices)):
            return "its index comes from data for each element; gather whole rows, with the last index a loop's"
        return "no index of the loop steps through neighbours in it; copy a whole tile, and pick from that"
    var = along[-1]
    if addressing.vector_width(ctx, tensor, use.indices, var, use.extents[var]) < full:
        return _misalignment(ctx, use, axis, var, full)
    if isinstance(use.stmt, ir.Atomic):
        return f"{ctx.chip.name} has no atomic so wide for this operation and type, or its result is used"
    if isinstance(loop, ir.Parallel) and (run := loop.spread.run(SLOT, loop.vars.index(var))) < full:
        if loop.spread.slots < full:
            return f"a thread has only {loop.spread.slots} of the loop's elements; use fewer threads, or a larger tile"
        fragments = sorted({each.name for each in ir.touches(loop.body) if each.memory == ir.FRAGMENT})
        source = (
            f"the layout of {', '.join(fragments)}" if fragments else "the loop's layout, which suits another access,"
        )
        return f"{source} gives a thread runs of {run}; go through a shared tile"
    if dataflow.contains(loop.body, ir.If) or any(
        isinstance(part, ir.Op) and part.op == "select" for part in ir.parts(use.stmt)
    ):
        return (
            "it is under a condition that may differ between neighbours; make the access always, and select the value"
        )
    return "the loop uses it again, or reaches it in an inner loop; copy it to a fragment first, or from one afterwards"


def _misalignment(ctx: Context, use: _Use, axis: int, var: ir.Var, full: int) -> str:
    tensor, divides = use.tensor, ctx.prover.divides
    if ctx.alignment(tensor) < ctx.lanes.vector_bytes:
        return "its address is not known to be aligned; pass it as a tensor of its own"
    start = ir.substitute(use.indices, dict.fromkeys([var], ir.Const(0, var.dtype)))
    for other, step in enumerate(tensor.steps):
        if other != axis and not divides(full, start[other] * step):
            return f"its rows are {ir.show(step)} elements apart; pad them to a multiple of {full}"
    if use.extents[var] % full:
        return f"the loop's extent {use.extents[var]} is no multiple of {full}; round the tile up"
    first = ir.show(ctx.prover.simplify(start[axis]))
    return f"`{first}` is not known to be a multiple of {full}; if it is one, write it as `... // {full} * {full}`"
