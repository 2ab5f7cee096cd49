"""Lets a tile that is widened on its way in be loaded ahead, although no asynchronous copy can convert.

In a pipelined loop, the tile is loaded as it is stored and then converted. `narrow_operands.py` may then do away with
the wide tile.

    copy(K8[...], k)        ->      copy(K8[...], k_stored)
                                    copy(k_stored, k)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import copy_vectors, dataflow, regions
from tilelang_core.passes.common import arrangement, gather_loops, software_pipeline
from tilelang_core.passes.context import Context

_HAVE_ZERO = (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2, ir.INT8, ir.UINT8, ir.FLOAT16, ir.BFLOAT16)
"""Narrow types in which a mask's zero can be loaded."""


def load_unconverted(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand or not ctx.options.barriers:
        return body
    written = dataflow.may_change(body)
    changes: dict[ir.Stmt, ir.Block] = {}
    for stmt, path in dataflow.paths(body):
        loop = next((outer for outer in reversed(dataflow.enclosing(path)) if not isinstance(outer, ir.If)), None)
        if not isinstance(loop, ir.For) or software_pipeline.stages_of(ctx, loop) < 2:
            continue
        halves = split(ctx, stmt)
        # A load that could not run ahead would gain nothing.
        if halves and ir.reads(halves[:1]).isdisjoint(written) and not dataflow.leaves_early(loop.body):
            changes[stmt] = halves
    return ir.replace_statements(body, changes)


def split(ctx: Context, stmt: ir.Stmt) -> ir.Block | None:
    """A load that an asynchronous copy can do, and the rest, if the statement computes a shared tile from one."""
    if ctx.chip.async_copy is None:
        return None
    if isinstance(stmt, ir.Copy):
        return _split_copy(ctx, stmt)
    return _split_loop(ctx, stmt) if isinstance(stmt, ir.Parallel) else None


def can_run_ahead(ctx: Context, loop: ir.Parallel) -> bool:
    """Whether a loop is a gather that an asynchronous copy can do, perhaps once it is split."""
    gather = gather_loops.as_gather(ctx, loop)
    return _is_asynchronous(ctx, gather) if gather else split(ctx, loop) is not None


def _split_copy(ctx: Context, copy: ir.Copy) -> ir.Block | None:
    tensor, tile = copy.src.buffer, copy.dst.buffer
    if not _widens(tensor, tile) or not copy.dst.is_whole or not copy.dst.shape:
        return None
    stored = ir.Region.whole(_stored(ctx, tile, tensor))
    load = dataclasses.replace(copy, dst=stored)
    return (load, dataclasses.replace(copy, src=stored)) if _is_asynchronous(ctx, load) else None


def _split_loop(ctx: Context, loop: ir.Parallel) -> ir.Block | None:
    store = gather_loops.only_store(loop.body)
    if store is None or store.buffer.memory != ir.SHARED or ctx.launch.thread in ir.vars_in(store):
        return None
    tile = store.buffer
    sources = [load for load in ir.loads_in(store.value) if set(loop.vars) <= ir.vars_in(load.indices)]
    if len(sources) != 1 or not _widens(sources[0].buffer, tile) or tile in ir.reads([loop]):
        return None
    (source,) = sources
    if regions.swept_region(ctx, loop, tile, store.indices) != ir.Region.whole(tile):
        return None

    stored = _stored(ctx, tile, source.buffer)
    condition, inside = _masked(store.value)
    value: ir.Expr = source
    rest: ir.Stmt = dataclasses.replace(loop, body=(ir.substitute(store, {source: stored[store.indices]}),))
    if _converted(inside) is source and source.dtype in _HAVE_ZERO:
        value = ir.select(condition, source, ir.Const(0, source.dtype))
        rest = ir.Copy(ir.Region.whole(stored), ir.Region.whole(tile))
    load = dataclasses.replace(loop, body=(ir.Store(stored, store.indices, value, span=loop.span),))
    gather = gather_loops.as_gather(ctx, load)
    if gather is None or not _is_asynchronous(ctx, gather):
        return None
    halves = (load, *ir.clone((rest,)))
    ctx.prover.learn(halves)
    return halves


def _masked(value: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """A condition outside which a stored value is zero, and what it is inside, before its last conversion."""
    if isinstance(value, ir.Op) and value.op == "cast":
        value = value.args[0]
    return gather_loops.unless_zero(value)


def _converted(value: ir.Expr) -> ir.Expr:
    """What a value was converted from without loss."""
    match value:
        case ir.Op("cast", (source,)) if value.dtype.is_float and _holds(value.dtype, source.dtype):
            return _converted(source)
    return value


def _holds(wide: ir.DType, narrow: ir.DType) -> bool:
    return wide.bits > narrow.bits and wide.lowest <= narrow.lowest and narrow.largest <= wide.largest


def _widens(tensor: ir.Buffer, tile: ir.Buffer) -> bool:
    is_load = (tensor.memory, tile.memory) == (ir.GLOBAL, ir.SHARED)
    return is_load and 8 <= tensor.dtype.bits < tile.dtype.bits and ir.is_constant(tile.shape)


def _stored(ctx: Context, tile: ir.Buffer, tensor: ir.Buffer) -> ir.Buffer:
    return arrangement.arrange(ctx, ctx.temporary(f"{tile.name}_stored", tile.shape, tensor.dtype, ir.SHARED))


def _is_asynchronous(ctx: Context, load: ir.Copy) -> bool:
    assert ctx.chip.async_copy is not None
    if any(buffer.storage is load.src.buffer.storage.original for buffer, _ in ctx.launch.safe_values):
        return False
    return copy_vectors.vector_layout(ctx, load, ctx.chip.async_copy, ctx.everyone) is not None
