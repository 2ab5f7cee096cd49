"""Sends rows that a table scatters, or that a mask picks, through shared memory, and out in whole vectors.

Needs layouts. It serves the stores and atomic additions that `epilogue.py` cannot make a copy of a box.

    parallel(i, j):                             parallel(i, j):     # as the accumulator lies
        if Slot[i] >= 0:                ->          Out_staged[i, j] = c[i, j]
            Out[Slot[i], j] = c[i, j]           parallel(i, j):     # along the rows
                                                    if Slot[i] >= 0: Out[Slot[i], j] = Out_staged[i, j]
"""

from __future__ import annotations

import dataclasses
import math
from typing import TypeVar

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow
from tilelang_core.layout import SLOT, Layout
from tilelang_core.layout.spread import spread
from tilelang_core.passes.common import gather_loops, lookups
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import staging

_Node = TypeVar("_Node")
_Update = ir.Store | ir.Atomic
_MOST_STATEMENTS = 16
"""Each name is written out in all that follows it, which would take long in a long body."""


def stage(ctx: Context, loop: ir.Parallel, written: set[ir.Buffer]) -> ir.Block | None:
    """`written` is all that the kernel may change."""
    found = _only_update(ctx, loop)
    if found is None:
        return None
    condition, update = found
    tensor = update.buffer
    # The threads still store it themselves, which gains little once they fill whole sectors.
    is_addition = isinstance(update, ir.Atomic)
    if not staging.gains(loop.spread, tensor.dtype, staging.SECTOR_BYTES * (2 if is_addition else 1)):
        return None
    if reason := _refusal(ctx, loop, condition, update):
        text = f"each thread stores its own few elements of {tensor.name}: {reason}"
        ctx.remark("instruction.narrow_stores", text, loop.span, buffers=(tensor.name,))
        return None

    # Beside a producer no memory is free for reuse, so each warp passes its rows through a little of its own.
    by_warps = ctx.chip.producer is not None and ctx.fit.producer and not ctx.launch.by_hand
    in_chunks = by_warps or ctx.fit.chunk_output
    dim, layout = staging.chunk(loop.spread, tensor.dtype.bytes) if in_chunks else (0, loop.spread)
    width = _width(ctx, loop, update, layout.shape[1])
    staged = staging.buffer_for(ctx, tensor, layout)
    draining = _rows_of_each_warp(ctx, layout, width) if by_warps and staged.per_warp else None
    if draining is None:
        staged = dataclasses.replace(staged, per_warp=None)
        draining = spread(layout.shape, layout.threads, ctx.lanes.width, width)

    shared_rows, places = _share_rows(ctx, loop, (condition, update.indices))
    condition = ir.substitute(condition, places)
    update = dataclasses.replace(update, indices=ir.substitute(update.indices, places))
    tables = lookups.RowLookups(ctx, written)
    passes: list[ir.Stmt] = []
    for start in range(0, loop.spread.shape[dim], layout.shape[dim]):
        filling = ctx.parallel(layout.shape, lambda _: (), layout)
        value = _shifted(update.value, loop, filling, dim, start)
        passes.append(tables.take_from(dataclasses.replace(filling, body=(ir.Store(staged, filling.vars, value),))))
        emptying = ctx.parallel(layout.shape, lambda _: (), draining)
        storing = ir.when(condition, [dataclasses.replace(update, value=staged[emptying.vars])])
        passes.append(
            tables.take_from(dataclasses.replace(emptying, body=_shifted(storing, loop, emptying, dim, start)))
        )
    text = f"the rows of {tensor.name} are staged, and go out in vectors of {width * tensor.dtype.bytes} bytes"
    ctx.remark("instruction.scatter", text, loop.span, buffers=(tensor.name,), count=width * tensor.dtype.bytes)
    return (*shared_rows, *tables.loops, *passes)


def _share_rows(ctx: Context, loop: ir.Parallel, steering: object) -> tuple[list[ir.Stmt], dict[ir.Load, ir.Load]]:
    """Other threads will store each row, so what a fragment says of it goes to shared memory too."""
    layout = loop.spread.select([0])
    loops: list[ir.Stmt] = []
    places: dict[ir.Load, ir.Load] = {}
    for load in ir.loads_in(steering):
        if load.buffer.memory == ir.FRAGMENT:
            table = ctx.temporary(f"{load.buffer.name}_staged", layout.shape, load.dtype, ir.SHARED)
            rows = ctx.parallel(layout.shape, lambda _: (), layout)
            loops.append(dataclasses.replace(rows, body=(ir.Store(table, rows.vars, load.buffer[rows.vars]),)))
            places[load] = table[load.indices]
    return loops, places


def _shifted(node: _Node, loop: ir.Parallel, chunk: ir.Parallel, dim: int, start: int) -> _Node:
    """A part of the loop's body, for the chunk that begins at `start` along `dim`."""
    point: list[ir.Expr] = list(chunk.vars)
    point[dim] += start
    return ir.substitute(node, dict(zip(loop.vars, point, strict=True)))


def _only_update(ctx: Context, loop: ir.Parallel) -> tuple[ir.Expr, _Update] | None:
    """The one store or addition to a tensor that a loop over a tile makes, and the condition for it."""
    shape = loop.spread.shape
    if loop.thread_map or len(shape) != 2 or 1 in shape or sum(1 for _ in ir.walk(loop.body)) > _MOST_STATEMENTS:
        return None
    if ir.vars_in(ir.buffers_in(loop.body)) & dataflow.bound_in([loop]):
        return None
    conditions: list[ir.Expr] = []
    body = gather_loops.without_names(loop.body)
    while len(body) == 1 and isinstance(body[0], ir.If) and not body[0].otherwise:
        conditions.append(body[0].condition)
        body = gather_loops.without_names(body[0].then)
    match body:
        case (ir.Store() | ir.Atomic("add", result=None, order="relaxed") as update,):
            is_read = update.buffer.storage in {load.buffer.storage for load in ir.loads_in(conditions, update)}
            if (
                update.buffer.memory == ir.GLOBAL
                and not is_read
                and ctx.launch.thread not in ir.vars_in(conditions, update)
            ):
                return ir.all_of(conditions), update
    return None


def _refusal(ctx: Context, loop: ir.Parallel, condition: ir.Expr, update: _Update) -> str | None:
    for load in ir.loads_in(condition, update.indices):
        is_by_thread = load.buffer.memory == ir.LOCAL and not ir.is_constant(load.indices)
        if is_by_thread or (load.buffer.memory == ir.FRAGMENT and load.indices != loop.vars[:1]):
            return "where or whether each element goes is in registers; keep one index for each row"
    # The value is now computed where the condition fails too.
    for load in ir.loads_in(update.value) if condition is not ir.TRUE else ():
        is_checked = load.buffer.memory == ir.GLOBAL and load.buffer.storage.pointer is None
        if not is_checked and addressing.in_bounds(ctx, load.buffer, load.indices) is not ir.TRUE:
            return f"only its condition keeps it within {load.buffer.name}; compute the value in a loop of its own"
    if _width(ctx, loop, update, loop.spread.shape[1]) <= loop.spread.run(SLOT, 1):
        return "no wider access is known to be aligned; make its rows contiguous, and a multiple of 16 bytes"
    return None


def _width(ctx: Context, loop: ir.Parallel, update: _Update, columns: int) -> int:
    """How many neighbours in a row one instruction can update."""
    width = addressing.vector_width(ctx, update.buffer, update.indices, loop.vars[1], loop.spread.shape[1])
    if isinstance(update, ir.Atomic):
        width = min(width, dict(ctx.lanes.wide_additions).get(update.buffer.dtype, 1))
    return math.gcd(width, columns)


def _rows_of_each_warp(ctx: Context, filled: Layout, width: int) -> Layout | None:
    """A layout in which each warp has the rows that it has in `filled`, and its lanes have vectors along them."""
    lanes = ctx.lanes.width
    height, columns = filled.shape
    rows = staging.rows_of_warp(filled, lanes)
    warps = filled.threads // lanes
    across = math.gcd(columns // width, lanes)
    down = lanes // across
    if rows % down:
        return None
    threads = [(across, 1, width), (down, 0, 1), (warps, 0, rows)]
    along_row = [(width, 1, 1), (columns // (across * width), 1, across * width)]
    slots = [*along_row, (rows // down, 0, down), (height // (rows * warps), 0, rows * warps)]
    return Layout.registers(filled.shape, threads, slots)
