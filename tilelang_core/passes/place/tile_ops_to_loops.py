"""Says copies, fills, reductions and scans as `Parallel` loops, so that layouts need to understand only those.

Needs teams. Leaves gemms, `Finalize`, and the copies between memories, for which the chip may have instructions.
Every `Parallel` loop then has constant extents.

    reduce(s, m, axis=1, 'max')     ->      parallel(i): m_partial[i] = -inf
                                            parallel(i, j): accumulate(m_partial[i], s[i, j], 'max')
                                            finalize(m_partial, 'max')
                                            parallel(i): m[i] = m_partial[i]
"""

from __future__ import annotations

import math

from tilelang_core import ir
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.errors import UnsupportedError
from tilelang_core.passes.common import tile_loops
from tilelang_core.passes.context import Context

_Point = tuple[ir.Var, ...]


def to_loops(ctx: Context, body: ir.Block) -> ir.Block:
    return ir.rewrite(expand_tiles(ctx, body), stmt=lambda stmt: tile_loops.fix_extents(ctx, stmt))


def expand_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    """The same, but extents may stay run-time values."""

    def expand(stmt: ir.Stmt, team: Threads) -> list[ir.Stmt] | None:
        match stmt:
            case ir.Copy(src, dst) if src.buffer.storage is dst.buffer.storage and ir.is_constant(src.shape):
                # The regions may overlap, so everything is read before anything is written.
                held = ir.Region.whole(ctx.temporary("held", src.shape, src.buffer.dtype, ir.FRAGMENT))
                return [tile_loops.copy_loop(ctx, src, held), tile_loops.copy_loop(ctx, held, dst)]
            case ir.Copy(src, dst, instruction="") if ir.FRAGMENT in (src.buffer.memory, dst.buffer.memory):
                return [tile_loops.copy_loop(ctx, src, dst)]
            case ir.Fill(dst, value):
                return [tile_loops.fill_loop(ctx, dst, value)]
            case ir.Reduce():
                return _reduce(ctx, stmt)
            case ir.Scan():
                return _scan(ctx, stmt, team)
        return None

    return ctx.rewrite(body, expand)


def _working_dtype(result: ir.DType) -> ir.DType:
    """Narrow floats are combined in float32, and rounded once."""
    return ir.FLOAT32 if result.is_float and result.bits < 32 else result


def _element(src: ir.Region, at: _Point, result: ir.DType) -> ir.Expr:
    """An element to combine. The language converts it to the result's type first."""
    return ir.cast(ir.cast(src.buffer[src.at(at)], result), _working_dtype(result))


def _reduce(ctx: Context, stmt: ir.Reduce) -> list[ir.Stmt]:
    src = stmt.src
    dst = stmt.dst
    if not ir.is_constant(dst.shape):
        raise UnsupportedError("the result of a reduction has a run-time size", stmt.span, "give it a constant shape")
    dtype = dst.buffer.dtype
    wide = _working_dtype(dtype)
    partial = ctx.temporary(f"{dst.buffer.name}_partial", dst.shape, wide, ir.FRAGMENT)
    # `max` and `min` drop NaNs, so a second reduction looks out for them.
    saw_nan = None
    if stmt.propagate_nan and dtype.is_float and stmt.op != "add":
        saw_nan = ctx.temporary(f"{dst.buffer.name}_nan", dst.shape, ir.INT32, ir.FRAGMENT)

    def contribute(at: _Point) -> list[ir.Stmt]:
        kept = tuple(var for var, axis in zip(at, src.axes, strict=True) if axis != stmt.axis)
        element = _element(src, at, dtype)
        value = ir.apply("abs", element) if stmt.absolute else element
        body: list[ir.Stmt] = [ir.Accumulate(partial, kept, value, stmt.op)]
        if saw_nan:
            body.append(ir.Accumulate(saw_nan, kept, ir.cast(ir.apply("isnan", element), ir.INT32), "bitor"))
        return body

    def finish(at: _Point) -> list[ir.Stmt]:
        old = ir.cast(dst.buffer[dst.at(at)], wide)
        value = partial[at] if stmt.clear else ir.apply(stmt.op, old, partial[at])
        if saw_nan:
            was_nan = ir.FALSE if stmt.clear else ir.apply("isnan", old)
            value = ir.select(ir.apply("or", saw_nan[at] > 0, was_nan), math.nan, value)
        return [ir.Store(dst.buffer, dst.at(at), ir.cast(value, dtype))]

    start = ir.Const(0, wide) if stmt.absolute and stmt.op == "max" else tile_loops.identity(stmt.op, wide)
    fills = [tile_loops.fill_loop(ctx, ir.Region.whole(partial), start)]
    merges = [ir.Finalize(partial, stmt.op)]
    if saw_nan:
        fills.append(tile_loops.fill_loop(ctx, ir.Region.whole(saw_nan), ir.ZERO))
        merges.append(ir.Finalize(saw_nan, "bitor"))
    return [*fills, ctx.parallel(src.shape, contribute), *merges, ctx.parallel(dst.shape, finish)]


def _scan(ctx: Context, stmt: ir.Scan, team: Threads) -> list[ir.Stmt]:
    """In shared memory: threads scan segments of each line, and then add in the segments before their own."""
    src = stmt.src
    dst = stmt.dst
    if stmt.axis not in src.axes:
        return [tile_loops.copy_loop(ctx, src, dst)]
    if not ir.is_constant(src.shape):
        raise UnsupportedError("a scan has a run-time size", stmt.span, "scan a tile of constant shape")
    shape = ir.as_ints(src.shape)
    axis = src.axes.index(stmt.axis)
    length = shape[axis]
    lines = shape[:axis] + shape[axis + 1 :]
    segment = _segment_length(length, team.size // math.prod(lines))
    segments = math.ceil(length / segment)

    dtype = dst.buffer.dtype
    wide = _working_dtype(dtype)
    # The scanned dimension comes last in these, and always runs forwards.
    scanned = ctx.temporary("scanned", (*lines, segments * segment), wide, ir.SHARED)
    before = ctx.temporary("scanned_before", (*lines, segments), wide, ir.SHARED)
    running = ctx.temporary("running", (), wide, ir.LOCAL)

    def line_and_position(at: _Point) -> tuple[_Point, ir.Expr]:
        position = length - 1 - at[axis] if stmt.reverse else at[axis]
        return at[:axis] + at[axis + 1 :], position

    def restart() -> ir.Stmt:
        return ir.Store(running, (), tile_loops.identity(stmt.op, wide))

    def include(value: ir.Expr) -> ir.Stmt:
        return ir.Store(running, (), ir.apply(stmt.op, running[()], value))

    def load(at: _Point) -> list[ir.Stmt]:
        line, position = line_and_position(at)
        return [ir.Store(scanned, (*line, position), _element(src, at, dtype))]

    def scan_segment(at: _Point) -> list[ir.Stmt]:
        step = ctx.index("step", segment)
        position = at[-1] * segment + step
        element = (*at[:-1], position)
        update = ir.If(position < length, (include(scanned[element]), ir.Store(scanned, element, running[()])))
        return [restart(), ir.For(step, ir.as_expr(segment), (update,))]

    def scan_totals(line: _Point) -> list[ir.Stmt]:
        step = ctx.index("step", segments)
        total = scanned[(*line, ir.minimum(step * segment + segment - 1, length - 1))]
        update = (ir.Store(before, (*line, step), running[()]), include(total))
        return [restart(), ir.For(step, ir.as_expr(segments), update)]

    def store(at: _Point) -> list[ir.Stmt]:
        line, position = line_and_position(at)
        value = ir.apply(stmt.op, before[(*line, position // segment)], scanned[(*line, position)])
        return [ir.Store(dst.buffer, dst.at(at), ir.cast(value, dtype))]

    return [
        ctx.parallel(shape, load),
        ctx.parallel((*lines, segments), scan_segment),
        ctx.parallel(lines, scan_totals),
        ctx.parallel(shape, store),
    ]


def _segment_length(length: int, threads_per_line: int) -> int:
    # Both a segment and the segments' totals are scanned serially, so the square root balances them.
    segments = max(1, min(threads_per_line, math.isqrt(length)))
    # An odd length keeps the threads in different banks.
    return math.ceil(length / segments) | 1
