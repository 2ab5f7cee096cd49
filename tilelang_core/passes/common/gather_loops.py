"""Recognises a gather: a loop that fills a shared tile with pieces of a tensor's rows.

A read outside a tensor gives zero, so a mask becomes part of the index:

    parallel(i, j):
        k[i, j] = select(i < n, K[Table[i], j], 0)      ->      copy(K[select(i < n, Table[i], -1), j], k)
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import addressing, regions
from tilelang_core.passes.common import corners
from tilelang_core.passes.context import Context

_MOST_STATEMENTS = 64
"""Each name is written out in all that follows it, which would take long in a long body."""
_MOST_RUNS = 16
"""One thread issues a copy for each. With more, it falls behind threads that copy a vector each."""

_FEWEST_ROWS = 16
"""Of each box, where a producer's threads could copy vectors instead. They do better with shorter runs."""


class Runs(NamedTuple):
    """A gather as a few boxes, each of consecutive rows."""

    boxes: int
    number: ir.Var
    box: ir.Copy
    """The plain copy of the run with this `number`."""

    @property
    def are_short(self) -> bool:
        return self.boxes > 1 and ir.as_ints(self.box.dst.shape)[0] < _FEWEST_ROWS


def as_gather(ctx: Context, loop: ir.Parallel) -> ir.Copy | None:
    """The loop as a copy. An instruction that moves boxes can carry it out only `as_runs`."""
    store = only_store(loop.body)
    if store is None or store.buffer.memory != ir.SHARED or loop.thread_map or ctx.launch.thread in ir.vars_in(store):
        return None
    load = _source(ctx, store)
    if load is None:
        return None
    dst = regions.swept_region(ctx, loop, store.buffer, store.indices)
    if dst is None or ir.loads_in(dst.origin):
        return None

    # The copy has variables of its own, one for each dimension of its shape.
    point: dict[ir.Var, ir.Expr] = {}
    moving: list[ir.Var] = []
    for var, extent in zip(loop.vars, loop.extents, strict=True):
        if extent is ir.ONE:
            point[var] = ir.Const(0, var.dtype)
        else:
            moving.append(ctx.index(var.name, extent))
            point[var] = moving[-1]
    src = ir.Region.point(load.buffer, ir.substitute(load.indices, point))
    return ir.Copy(src, dst, gather=tuple(moving)) if moving else None


def as_runs(ctx: Context, gather: ir.Copy) -> Runs | None:
    """The fewest boxes that make up a gather, such as the pages of a tile."""
    rows, *others = ir.as_ints(gather.dst.shape)
    for count in range(1, min(rows // 2, _MOST_RUNS) + 1):
        if rows % count:
            continue
        length = rows // count
        number = ctx.index("run", count)
        within = ctx.parallel((length, *others), lambda _: ())
        row, *rest = within.vars
        indices = gather.source_at((number * length + row, *rest))
        indices = tuple(addressing.lane_outside(ctx, index, row, length) for index in indices)
        if src := regions.swept_region(ctx, within, gather.src.buffer, indices):
            extents = list(gather.dst.extents)
            extents[gather.dst.axes[0]] = ir.as_expr(length)
            corner = gather.dst.at([number * length, *(ir.ZERO for _ in others)])
            dst = ir.Region(gather.dst.buffer, corner, tuple(extents)) if count > 1 else gather.dst
            return Runs(count, number, dataclasses.replace(gather, src=src, dst=dst, gather=()))
    return None


def away_from_edges(ctx: Context, gather: ir.Copy) -> tuple[ir.Expr, ir.Copy]:
    """A test that no mask or clamp changes any of a gather's indices, and what the gather is then."""
    points = ir.Parallel(gather.gather, gather.dst.shape, ())
    tests: list[ir.Expr] = []

    def moves(value: ir.Expr) -> bool:
        return not ir.vars_in(value).isdisjoint(gather.gather)

    def usual(value: ir.Expr) -> ir.Expr | None:
        match value:
            case ir.Op("select", (condition, then, _)) if moves(value):
                holds, result = condition, then
            case ir.Op("min" | "max" as op, (one, other)) if moves(one) != moves(other):
                result, limit = (one, other) if moves(one) else (other, one)
                holds = result <= limit if op == "min" else limit <= result
            case _:
                return None
        tests.append(corners.everywhere(ctx, points, holds, True))
        return result

    src = ir.rewrite(gather.src, expr=usual)
    return ir.all_of(tests), dataclasses.replace(gather, src=src)


def _source(ctx: Context, store: ir.Store) -> ir.Load | None:
    """The stored value as one load from a tensor with contiguous rows, if it can be said so."""
    condition, load = unless_zero(_one_load(ctx, store.value))
    if not isinstance(load, ir.Load):
        return None
    tensor = load.buffer
    if tensor.memory != ir.GLOBAL or tensor.storage.pointer is not None:
        return None
    if tensor.strides and (tensor.strides[-1] is not ir.ONE or ir.ONE in tensor.strides[:-1]):
        return None
    if not load.indices or load.indices[0].dtype.kind != "int":
        return None
    # The indices are now computed where the condition fails too, and only global loads are safe anywhere.
    readable = (ir.GLOBAL, ir.SHARED) if condition is ir.TRUE else (ir.GLOBAL,)
    for lookup in ir.loads_in(condition, load.indices):
        if lookup.buffer.memory == ir.LOCAL and ir.is_constant(lookup.indices):
            continue
        if lookup.buffer.memory not in readable or lookup.buffer.storage is store.buffer.storage:
            return None
    return ir.Load(tensor, (ir.select(condition, load.indices[0], -1), *load.indices[1:]))


def _one_load(ctx: Context, value: ir.Expr) -> ir.Expr:
    """A choice between two loads of one tensor, which masks may hide, as one masked load. Other values stay."""
    if not isinstance(value, ir.Op) or value.op != "select":
        return value
    choice, *arms = value.args
    (first_mask, first), (second_mask, second) = (unless_zero(_one_load(ctx, arm)) for arm in arms)
    if not (isinstance(first, ir.Load) and isinstance(second, ir.Load) and first.buffer is second.buffer):
        return value
    pairs = list(zip(first.indices, second.indices, strict=True))
    if any(one.dtype != other.dtype for one, other in pairs):
        return value
    indices = tuple(
        one if ctx.prover.proves(ir.equal(one, other)) else ir.select(choice, one, other) for one, other in pairs
    )
    mask = ir.apply("or", choice, second_mask) if first_mask is ir.TRUE else ir.select(choice, first_mask, second_mask)
    return ir.select(mask, ir.Load(first.buffer, indices), ir.Const(0, value.dtype))


def without_names(body: ir.Block) -> ir.Block:
    """The other statements, with each named value written out. Nothing that those values read may change."""
    values: dict[ir.Var, ir.Expr] = {}
    result: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Let):
            values[stmt.var] = ir.substitute(stmt.value, values)
        else:
            result.append(ir.substitute(stmt, values))
    return tuple(result)


def only_store(body: ir.Block) -> ir.Store | None:
    """One store that does all that `body` does."""
    if len(body) > _MOST_STATEMENTS:
        return None
    match body:
        case (ir.Store() as store,):
            return store
        case (ir.Let(var, value), *rest) if var not in ir.vars_in(ir.buffers_in(rest)):
            return only_store(ir.substitute(tuple(rest), {var: value}))
        case (ir.If(condition, then, otherwise),):
            one = only_store(then)
            other = only_store(otherwise)
            if one and other and one.buffer is other.buffer and one.indices == other.indices:
                return ir.Store(one.buffer, one.indices, ir.select(condition, one.value, other.value))
    return None


def unless_zero(value: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """A condition outside which `value` is all zero bits, and what it is inside."""
    match value:
        # As text, since -0.0 equals 0 but has a bit set.
        case ir.Op("select", (condition, inside, ir.Const(zero))) if str(zero) in ("0", "0.0"):
            return condition, inside
        case ir.Op("select", (condition, ir.Const(zero), inside)) if str(zero) in ("0", "0.0"):
            return ir.negate(condition), inside
        case ir.Op("cast", (wide,)) if wide.dtype == ir.FLOAT32 and value.dtype in (ir.FLOAT16, ir.BFLOAT16):
            # A literal `0.0` makes the whole choice float32.
            condition, inside = unless_zero(wide)
            if isinstance(inside, ir.Op) and inside.op == "cast" and inside.args[0].dtype == value.dtype:
                return condition, inside.args[0]
    return ir.TRUE, value
