"""Where an element is in its buffer, and how many neighbours one access can move with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.analysis.indices import exact, split_sum
from tilelang_core.layout import ADDRESS, Layout

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context


def arrangement(ctx: Context, buffer: ir.Buffer) -> Layout | None:
    """The layout of an addressed buffer that is not row-major."""
    return None if buffer.memory == ir.LOCAL else buffer.storage.layout


def offset(ctx: Context, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
    """The element's distance from the first, before any swizzle."""
    if layout := arrangement(ctx, buffer):
        return ctx.prover.simplify(layout.position(ADDRESS, indices), ir.INT32)
    is_vast = buffer.memory == ir.GLOBAL and buffer.storage not in ctx.compact
    dtype = ir.INT64 if is_vast or any(index.dtype == ir.INT64 for index in indices) else ir.INT32
    shape = [ir.cast(_size(ctx, extent), dtype) for extent in buffer.shape]
    strides = buffer.strides or [ir.product(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = [ir.cast(_size(ctx, stride), dtype) for stride in strides]
    terms = (_widened(ctx, index, dtype) * step for index, step in zip(indices, steps, strict=True))
    return ctx.prover.simplify(ir.total(terms), dtype)


def _size(ctx: Context, size: ir.Expr) -> ir.Expr:
    """An extent or stride, computed so that it cannot wrap."""
    return exact(size) if ctx.prover.ranges.wraps_within(size) else size


def _widened(ctx: Context, index: ir.Expr, dtype: ir.DType) -> ir.Expr:
    """An index that is in bounds, converted so that its neighbours are still seen to be such."""
    if (index.dtype, dtype) != (ir.INT32, ir.INT64) or not ctx.prover.ranges.wraps_within(index):
        return ir.cast(index, dtype)
    base, small = split_sum(index, ctx.prover.ranges)
    return sum(small, ir.cast(base, dtype))


def swizzled(ctx: Context, buffer: ir.Buffer, position: ir.Expr) -> ir.Expr:
    """Applies the buffer's swizzle, in a form that leaves whole rows outside the XOR, where compilers fold them."""
    layout = arrangement(ctx, buffer)
    if layout is None or layout.swizzle is None:
        return position
    bits, base, shift = layout.swizzle
    # The swizzle permutes the chunks of each row, by a key from higher bits of the position.
    chunk_size = 1 << base
    chunks = 1 << bits
    row_size = chunk_size * chunks
    simplify = ctx.prover.simplify
    row = simplify(position // row_size)
    chunk = simplify(position // chunk_size % chunks)
    key = simplify(position // (chunk_size << shift) % chunks)
    within_chunk = simplify(position % chunk_size)
    return row * row_size + (chunk ^ key) * chunk_size + within_chunk


def in_bounds(ctx: Context, buffer: ir.Buffer, indices: Sequence[ir.Expr], given: tuple[ir.Expr, ...] = ()) -> ir.Expr:
    """The tests of `indices` against the buffer's shape that cannot be proven, even with the facts in `given`."""
    tests = []
    for index, extent in zip(indices, buffer.shape, strict=True):
        signed = index if index.dtype in (ir.INT32, ir.INT64) else ir.cast(index, ir.INT64)
        tests += [signed >= 0, signed < _size(ctx, extent)]
    return ir.all_of(test for test in tests if not ctx.prover.proves(test, given))


def lane_outside(ctx: Context, index: ir.Expr, lane: ir.Var, count: int) -> ir.Expr:
    """Takes `lane` out of each quotient and remainder whose divisor an aligned vector cannot straddle."""

    def rule(value: ir.Expr) -> ir.Expr | None:
        match value:
            case ir.Op("floordiv" | "floormod" as op, (dividend, ir.Const(by))) if by > 0 and by % count == 0:
                start = ir.substitute(dividend, {lane: ir.Const(0, lane.dtype)})
                if start is not dividend and ctx.prover.divides(count, start) and ctx.prover.slope(dividend, lane) == 1:
                    return start // value.args[1] if op == "floordiv" else start % value.args[1] + lane
        return None

    return ir.rewrite(index, expr=rule) if ctx.prover.bounds(lane)[1] < count else index


def vector_axis(ctx: Context, buffer: ir.Buffer, indices: Sequence[ir.Expr], lane: ir.Var, count: int) -> int | None:
    """The dimension along which `indices` cover one aligned vector of `count` elements as `lane` counts, if any."""
    prover = ctx.prover
    bits = count * buffer.dtype.bits
    if bits % 8 or ctx.alignment(buffer) * 8 % bits:
        return None
    indices = [prover.simplify(lane_outside(ctx, index, lane, count)) for index in indices]
    moving = [axis for axis, index in enumerate(indices) if lane in ir.vars_in(index)]
    if len(moving) != 1:
        return None
    (axis,) = moving
    start = ir.substitute(tuple(indices), {lane: ir.Const(0, lane.dtype)})
    if not prover.proves(ir.equal(indices[axis], start[axis] + lane)):
        return None
    if layout := arrangement(ctx, buffer):
        is_vector = layout.run(ADDRESS, axis) % count == 0 and prover.divides(count, start[axis])
    else:
        is_vector = buffer.steps[axis] is ir.ONE and prover.divides(count, offset(ctx, buffer, start))
    return axis if is_vector else None


def vector_width(ctx: Context, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], var: ir.Var, extent: int) -> int:
    """How many elements one access can move, as `var` counts to `extent` in steps of that many."""
    if not ctx.options.vectorize or var not in ir.vars_in(indices):
        return 1
    largest_power_of_two = extent & -extent  # That divides it.
    count = min(largest_power_of_two, ctx.lanes.vector_bytes * 8 // buffer.dtype.bits)
    while count > 1:
        lane = ctx.index("lane", count)
        start = ir.cast(ctx.index("run", extent // count) * count + lane, var.dtype)
        if vector_axis(ctx, buffer, ir.substitute(indices, {var: start}), lane, count) is not None:
            break
        count //= 2
    return max(count, 1)


def is_whole_or_absent(
    ctx: Context, buffer: ir.Buffer, indices: Sequence[ir.Expr], axis: int, count: int, given: tuple[ir.Expr, ...] = ()
) -> bool:
    """Whether a vector that starts at `indices` can never straddle an end of its dimension."""
    prover = ctx.prover
    start = indices[axis]
    extent = _size(ctx, buffer.shape[axis])
    if prover.divides(count, start):
        return prover.divides(count, extent) or prover.proves(start <= extent - count, given)
    return prover.proves(start >= 0, given) and prover.proves(start <= extent - count, given)
