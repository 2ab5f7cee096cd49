"""Sends results whose layout would scatter their stores through shared memory, and out as whole rows.

Needs layouts. Leaves a `Copy` to the tensor, for which the next pass chooses an instruction.

    parallel(i, j):                             parallel(i, j):
        C[y + i, x + j] = c[i, j]       ->          C_staged[i, j] = c[i, j]
                                                copy(C_staged, C[y :+ 128, x :+ 128])

Where shared memory is short, the tile goes in chunks. Atomic additions go the same way, if the chip adds in bulk.
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow, regions
from tilelang_core.passes.common import corners
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import scatters, staging

_Update = ir.Store | ir.Atomic


def stage_output(ctx: Context, body: ir.Block) -> ir.Block:
    written = dataflow.may_change(body)

    def stage(stmt: ir.Stmt) -> ir.Block | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        if any(buffer.workspace for buffer in ir.writes([stmt])):
            return None  # Other blocks are waiting for it, and staging would delay them.
        return _stage(ctx, stmt) or _stage_unmasked(ctx, stmt) or scatters.stage(ctx, stmt, written)

    return ir.rewrite(body, stmt=stage) if ctx.fit.stage_output else body


def _stage(ctx: Context, loop: ir.Parallel) -> ir.Block | None:
    """Stages the first store of the loop that gains from it."""
    layout = loop.spread
    if len(layout.shape) != 2 or 1 in layout.shape or dataflow.leaves_early(loop.body):
        return None
    uses = dataflow.use_counts(loop.body)
    for store in loop.body:
        if not isinstance(store, ir.Store | ir.Atomic) or store.buffer.memory != ir.GLOBAL:
            continue
        # An addition counts as a read and a write.
        adds = isinstance(store, ir.Atomic)
        if uses[store.buffer.storage] > 1 + adds or (adds and not _may_add_in_bulk(ctx, store)):
            continue
        if adds and len(loop.body) == 1 and (tile := _whole_tile(ctx, loop, store.value)):
            target = _target(ctx, loop, store)
            return (ir.Copy(tile, target, adds=True),) if target else None
        if staging.gains(layout, store.buffer.dtype) and (target := _target(ctx, loop, store)):
            return _through_shared(ctx, loop, store, target)
    return None


def _may_add_in_bulk(ctx: Context, update: _Update) -> bool:
    is_plain = isinstance(update, ir.Atomic) and (update.op, update.result, update.order) == ("add", None, "relaxed")
    has_instruction = any(instruction.adds for instruction in ctx.chip.copy_instructions)
    return is_plain and has_instruction and update.buffer.dtype.is_float and not ctx.launch.by_hand


def _whole_tile(ctx: Context, loop: ir.Parallel, value: ir.Expr) -> ir.Region | None:
    """The shared tile that a loop reads element by element, if that is all that `value` is."""
    if not isinstance(value, ir.Load) or value.buffer.memory != ir.SHARED:
        return None
    swept = regions.swept_region(ctx, loop, value.buffer, value.indices)
    return swept if swept and swept.is_whole else None


def _stage_unmasked(ctx: Context, loop: ir.Parallel) -> ir.Block | None:
    """A loop that stores under a condition is staged in the tiles where that holds throughout."""
    mask = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(mask, ir.If) or mask.otherwise:
        return None
    # All threads must come to the same verdict.
    if ctx.launch.thread in ir.vars_in(mask.condition) or ir.loads_in(mask.condition):
        return None
    is_whole = corners.everywhere(ctx, loop, mask.condition, True)
    if is_whole is ir.FALSE:
        return None
    (unmasked,) = ir.clone((dataclasses.replace(loop, body=mask.then),))
    assert isinstance(unmasked, ir.Parallel)
    ctx.prover.learn([unmasked])
    staged = _stage(ctx, unmasked)
    return ir.when(is_whole, ir.located(staged, loop), [loop]) if staged else None


def _target(ctx: Context, loop: ir.Parallel, store: _Update) -> ir.Region | None:
    """The box of contiguous rows that a store fills, if all threads can still tell where it is after the loop."""
    target = regions.swept_region(ctx, loop, store.buffer, store.indices)
    if target is None or target.buffer.steps[target.axes[-1]] is not ir.ONE or ctx.launch.thread in ir.vars_in(target):
        return None
    written = ir.writes(loop.body)
    if any(load.buffer.memory != ir.GLOBAL or load.buffer in written for load in ir.loads_in(target.origin)):
        return None
    return target


def _through_shared(ctx: Context, loop: ir.Parallel, store: _Update, target: ir.Region) -> ir.Block:
    tensor = store.buffer
    dim, layout = staging.chunk(loop.spread, tensor.dtype.bytes) if ctx.fit.chunk_output else (0, loop.spread)
    chunks = loop.spread.shape[dim] // layout.shape[dim]
    # Two buffers, so that one fills while the other empties.
    buffers = [staging.buffer_for(ctx, tensor, layout) for _ in range(min(chunks, 2))]
    extents = list(target.extents)
    for axis, size in zip(target.axes, layout.shape, strict=True):
        extents[axis] = ir.as_expr(size)

    result: list[ir.Stmt] = []
    for chunk in range(chunks):
        staged = buffers[chunk % 2]
        start: list[ir.Expr] = [ir.ZERO, ir.ZERO]
        start[dim] = ir.as_expr(chunk * layout.shape[dim])
        piece = ctx.parallel(layout.shape, lambda _: (), layout)
        body = ir.replace_statements(loop.body, {store: ir.Store(staged, piece.vars, store.value)})
        shifted = {old: new + shift for old, new, shift in zip(loop.vars, piece.vars, start, strict=True)}
        result.append(dataclasses.replace(piece, body=ir.clone(body, shifted)))
        place = ir.Region(tensor, target.at(start), tuple(extents))
        result.append(ir.Copy(ir.Region.whole(staged), place, adds=isinstance(store, ir.Atomic)))
    ctx.prover.learn(result)
    return tuple(result)
