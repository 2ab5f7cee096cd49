"""Finds the loops that fill a shared tile with pieces of a tensor's rows: patches, pages, rows chosen by an index."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.passes import dataflow, normalise
from tilelang_core.passes.context import Context

_MOST_STATEMENTS = 64


def as_gather(ctx: Context, loop: ir.Parallel) -> ir.Copy | None:
    """The loop as a copy, which only a per-thread instruction can carry out."""
    store = _only_store(loop.body)
    if store is None or store.buffer.memory != ir.SHARED or loop.thread_map or ctx.launch.thread in ir.vars_in(store):
        return None
    condition, value = _unless_zero(store.value)
    if not isinstance(value, ir.Load) or value.buffer.memory != ir.GLOBAL or value.buffer.strides or not value.indices:
        return None
    # The indices are now computed where the condition fails too, and only global loads are safe anywhere.
    readable = (ir.GLOBAL, ir.SHARED) if condition is ir.TRUE else (ir.GLOBAL,)
    lookups = ir.loads_in(condition, value.indices)
    if any(load.buffer.memory not in readable or load.buffer.storage is store.buffer.storage for load in lookups):
        return None
    dst = normalise.swept_region(ctx, loop, store.buffer, store.indices)
    if (
        dst is None
        or ir.loads_in(dst.origin)
        or value.buffer.storage.pointer is not None
        or value.indices[0].dtype.kind != "int"
    ):
        return None
    # A read outside the tensor gives zero.
    indices = (ir.select(condition, value.indices[0], -1), *value.indices[1:])
    point = {var: ctx.index(var.name, extent) for var, extent in zip(loop.vars, loop.extents, strict=True)}
    moving = tuple(point[var] for var, extent in zip(loop.vars, loop.extents, strict=True) if extent is not ir.ONE)
    places = {var: new if new in moving else ir.Const(0, var.dtype) for var, new in point.items()}
    src = ir.Region.point(value.buffer, ir.substitute(indices, places))
    return ir.Copy(src, dst, gather=moving) if moving else None


def separate_loads(ctx: Context, body: ir.Block) -> ir.Block:
    """Splits a loop that fills several tiles from tensors, so that each can be a gather."""

    def split(loop: ir.Stmt) -> ir.Block | None:
        if not isinstance(loop, ir.Parallel) or not all(
            isinstance(stmt, ir.Let | ir.If | ir.Store) for stmt in ir.walk(loop.body)
        ):
            return None
        tiles = dict.fromkeys(stmt.buffer.storage for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Store))
        if len(tiles) < 2 or ir.reads([loop]) & tiles.keys() or any(tile.memory != ir.SHARED for tile in tiles):
            return None
        parts = tuple(part for tile in tiles for part in ir.clone((_filling(loop, tile),)))
        ctx.prover.learn(parts)
        return parts if any(isinstance(part, ir.Parallel) and as_gather(ctx, part) for part in parts) else None

    return ir.rewrite(body, stmt=split)


def _filling(loop: ir.Parallel, tile: ir.Buffer) -> ir.Parallel:
    def rule(stmt: ir.Stmt) -> ir.Block | None:
        return () if isinstance(stmt, ir.Store | ir.If) and tile not in ir.writes([stmt]) else None

    return ir.rewrite(loop, stmt=rule)


def look_through_indices(ctx: Context, body: ir.Block) -> ir.Block:
    """Where a gather takes its rows from a fragment that was read from tensors, it reads those tensors itself."""
    written = ir.writes(body)

    def visit(block: ir.Block) -> ir.Block:
        definitions: dict[ir.Buffer, ir.Store] = {}

        def defined(value: ir.Expr) -> ir.Expr | None:
            if isinstance(value, ir.Load) and (store := definitions.get(value.buffer)):
                places = zip(store.indices, value.indices, strict=True)
                return ir.substitute(
                    store.value, {v: ir.cast(at, v.dtype) for v, at in places if isinstance(v, ir.Var)}
                )
            return None

        result = []
        for stmt in block:
            if not isinstance(stmt, ir.Parallel):
                stmt = ir.map_blocks(stmt, visit)
            elif ir.reads([stmt]) & definitions.keys() and as_gather(ctx, direct := ir.rewrite(stmt, expr=defined)):
                stmt = direct
            result.append(stmt)
            for buffer in ir.writes([stmt]):
                definitions.pop(buffer, None)
            store = _only_store(stmt.body) if isinstance(stmt, ir.Parallel) else None
            if store and store.buffer.memory == ir.FRAGMENT and dataflow.overwrites(stmt, store.buffer):
                sources = {load.buffer.storage for load in ir.loads_in(store.value)}
                others = {ctx.launch.thread, *ir.bound_by(stmt)}.difference(store.indices)
                is_steady = all(source.memory == ir.GLOBAL and source not in written for source in sources)
                if is_steady and store.buffer.base is None and not others & ir.vars_in(store.value):
                    definitions[store.buffer] = store
        return tuple(result)

    return visit(body) if any(row.vector for row in ctx.chip.copy_instructions) else body


def _only_store(body: ir.Block) -> ir.Store | None:
    """One store that does all that `body` does."""
    if len(body) > _MOST_STATEMENTS:
        return None
    match body:
        case (ir.Store() as store,):
            return store
        case (ir.Let(var, value), *rest) if var not in ir.vars_in(ir.buffers_in(rest)):
            return _only_store(ir.substitute(tuple(rest), {var: value}))
        case (ir.If(condition, then, otherwise),):
            one, other = _only_store(then), _only_store(otherwise)
            if one and other and (one.buffer, one.indices) == (other.buffer, other.indices):
                return ir.Store(one.buffer, one.indices, ir.select(condition, one.value, other.value))
    return None


def _unless_zero(value: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """A condition outside which `value` is all zero bits, and what it is inside."""
    match value:
        case ir.Op("select", (condition, inside, ir.Const(zero))) if str(zero) in ("0", "0.0"):
            return condition, inside
        case ir.Op("cast", (wide,)) if wide.dtype == ir.FLOAT32 and value.dtype in (ir.FLOAT16, ir.BFLOAT16):
            # A literal `0.0` makes the whole choice float32.
            condition, inside = _unless_zero(wide)
            if isinstance(inside, ir.Op) and inside.op == "cast" and inside.args[0].dtype == value.dtype:
                return condition, inside.args[0]
    return ir.TRUE, value
