"""Starts a short loop's guarded loads together. Behind a branch, each would wait for the one before it to be used.

Needs flat code. The tensors are those that the kernel never writes, so only the time of a load changes:

                                            for i in unrolled(4):
    for i in serial(4):                         if row + i < n: move(&X_batch[i * 8], &X[..], 8)
        if row + i < n:             ->      for i in unrolled(4):
            move(&x[0], &X[..], 8)              if row + i < n:
            use(x)                                  move(&x[0], &X_batch[i * 8], 8)
                                                    use(x)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow, registers
from tilelang_core.passes.context import Context

BATCH_WORDS = 32
"""The registers that a thread spends on it. At half occupancy, that is more than memory needs to stay busy."""
_MOST_STATEMENTS = 1024
"""Of one batch, once its loops are unrolled."""


class _Fetch(NamedTuple):
    """A load, with the loops and conditions round it. Those and its indices use nothing that the loop computes."""

    stmt: ir.Stmt
    written: ir.Load | ir.Address
    indices: tuple[ir.Expr, ...]
    loops: tuple[ir.For, ...]
    conditions: tuple[ir.Expr, ...]

    @property
    def length(self) -> int:
        return (self.written.count or 1) if isinstance(self.written, ir.Address) else 1

    @property
    def repeats(self) -> int:
        return math.prod(ir.as_ints([loop.extent for loop in self.loops]))

    @property
    def words(self) -> int:
        return self.repeats * math.ceil(self.length * self.written.buffer.dtype.bits / registers.WORD_BITS)


def batch_loads(ctx: Context, body: ir.Block) -> ir.Block:
    # Products need their registers, and hide latency in other ways.
    if dataflow.contains(ctx.written.body, ir.Gemm) or not ctx.options.vectorize:
        return body
    changing = dataflow.may_change(body)

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            batched = _batched(ctx, stmt, changing) if isinstance(stmt, ir.For) else None
            result += (ir.map_blocks(stmt, visit),) if batched is None else ir.located(batched, stmt)
        return tuple(result)

    return visit(body)


def _batched(ctx: Context, loop: ir.For, changing: set[ir.Buffer]) -> ir.Block | None:
    extent = ir.as_int(loop.extent)
    if not extent or loop.unroll or not all(map(_is_plain, ir.walk(loop.body))):
        return None
    unknown: set[ir.Var | ir.Buffer] = {*ir.writes(loop.body), *(each for each in changing if each.memory != ir.LOCAL)}
    fetches = list(_fetches(loop.body, unknown, {}, (), ()))
    if not any(fetch.conditions for fetch in fetches) or (loop.kind == "unrolled" and _only_moves(loop.body)):
        return None
    most = min(BATCH_WORDS // sum(fetch.words for fetch in fetches), _MOST_STATEMENTS // _size(loop.body))
    size = max((each for each in range(1, most + 1) if extent % each == 0), default=0)
    if size * sum(fetch.repeats for fetch in fetches) < 2:
        return None

    batch = ctx.index("batch", extent // size) if size < extent else ir.ZERO
    within = ctx.index(loop.var.name, size)
    loads: list[ir.Stmt] = []
    changes: dict[ir.Stmt, ir.Stmt] = {}
    for fetch in fetches:
        load, held = _ahead(ctx, fetch, within, size)
        loads += load
        changes[fetch.stmt] = ir.substitute(changes.get(fetch.stmt, fetch.stmt), {fetch.written: held})
    indexing = {each.var for fetch in fetches for each in fetch.loops}

    def unroll(stmt: ir.Stmt) -> ir.Stmt | None:
        is_indexing = isinstance(stmt, ir.For) and stmt.var in indexing
        return dataclasses.replace(stmt, kind="unrolled") if is_indexing and isinstance(stmt, ir.For) else None

    uses = ir.rewrite(ir.replace_statements(loop.body, changes), stmt=unroll)
    point = {loop.var: ir.cast(batch * size + within, loop.var.dtype)}
    first, second = (
        ir.For(within, ir.as_expr(size), ir.substitute(tuple(each), point), "unrolled") for each in (loads, uses)
    )
    body = (*ir.clone((first,)), second)
    text = f"each thread starts {size * sum(fetch.repeats for fetch in fetches)} of this loop's loads at once"
    ctx.remark("schedule.batched_loads", text, loop.span)
    return (
        (dataclasses.replace(loop, var=batch, extent=ir.as_expr(extent // size), body=body),)
        if isinstance(batch, ir.Var)
        else body
    )


def _is_plain(stmt: ir.Stmt) -> bool:
    is_pure = isinstance(stmt, ir.Call) and (stmt.operation.pure or stmt.operation in ir.operations.HINTS)
    is_counted = isinstance(stmt, ir.For) and ir.as_int(stmt.extent) is not None
    return is_pure or is_counted or isinstance(stmt, ir.Let | ir.Store | ir.Move | ir.If)


def _only_moves(body: ir.Block) -> bool:
    """Whether no branch waits for a load, so that compilers turn them all into predicates."""
    under_branches = ir.walk(stmt for stmt in ir.walk(body) if isinstance(stmt, ir.If))
    values = (stmt.value for stmt in under_branches if isinstance(stmt, ir.Store | ir.Let))
    return not any(ir.loads_in(value) for value in values if isinstance(value, ir.Op) and value.op != "select")


def _size(block: ir.Block) -> int:
    def of(stmt: ir.Stmt) -> int:
        repeats = ir.as_ints([stmt.extent])[0] if isinstance(stmt, ir.For) else 1
        return repeats * sum(map(_size, ir.blocks_of(stmt))) or 1

    return sum(map(of, block))


def _fetches(
    block: ir.Block,
    unknown: set[ir.Var | ir.Buffer],
    named: Mapping[ir.Var, ir.Expr],
    loops: tuple[ir.For, ...],
    conditions: tuple[ir.Expr, ...],
) -> Iterator[_Fetch]:
    def is_known(value: ir.Expr | tuple[ir.Expr, ...]) -> bool:
        in_registers = all(load.buffer.memory == ir.LOCAL for load in ir.loads_in(value))
        return in_registers and not dataflow.depends_on(value, unknown)

    for stmt in block:
        for written in _certain_reads(stmt):
            indices = ir.substitute(written.indices, named)
            tensor = written.buffer.storage
            if tensor.memory == ir.GLOBAL and tensor.pointer is None and tensor not in unknown and is_known(indices):
                yield _Fetch(stmt, written, indices, loops, conditions)
        match stmt:
            case ir.Let(var, value):
                named = {**named, var: ir.substitute(value, named)}
            case ir.Call(result=ir.Var() as result):
                unknown.add(result)
            case ir.For():
                yield from _fetches(stmt.body, unknown, named, (*loops, stmt), conditions)
            case ir.If(condition, then, otherwise) if is_known(test := ir.substitute(condition, named)):
                yield from _fetches(then, unknown, named, loops, (*conditions, test))
                # Where a vector is cut by an edge, its elements are loaded singly. That is too rare to spend on.
                if not dataflow.contains(then, ir.Move):
                    yield from _fetches(otherwise, unknown, named, loops, (*conditions, ir.negate(test)))


def _certain_reads(stmt: ir.Stmt) -> list[ir.Load | ir.Address]:
    """Those that happen whenever the statement does."""

    def of(value: ir.Expr) -> list[ir.Load | ir.Address]:
        if isinstance(value, ir.Op):
            args = value.args[:1] if value.op in ("select", "and", "or") else value.args
            return [load for arg in dict.fromkeys(args) for load in of(arg)]
        return [value] if isinstance(value, ir.Load) else []

    if isinstance(stmt, ir.Move):
        return [] if stmt.adds else [stmt.src]
    return list(dict.fromkeys(of(stmt.value))) if isinstance(stmt, ir.Let | ir.Store) else []


def _ahead(ctx: Context, fetch: _Fetch, within: ir.Var, size: int) -> tuple[ir.Block, ir.Expr]:
    """The statements that load into a batch, and what stands for the load afterwards."""
    tensor = fetch.written.buffer
    held = ctx.temporary(f"{tensor.name}_batch", [size * fetch.repeats * fetch.length], tensor.dtype, ir.LOCAL)
    counters = [within, *(ir.cast(loop.var, ir.INT32) for loop in fetch.loops)]
    extents = ir.as_exprs([size, *ir.as_ints([loop.extent for loop in fetch.loops])])
    at = (ir.flatten(counters, extents) * fetch.length,)
    load: ir.Stmt
    replacement: ir.Expr
    if isinstance(fetch.written, ir.Address):
        load = ir.Move(ir.Address(held, at, "w", fetch.length), ir.Address(tensor, fetch.indices, "r", fetch.length))
        replacement = ir.Address(held, at, "r", fetch.length)
    else:
        load, replacement = ir.Store(held, at, tensor[fetch.indices]), held[at]
    nest = ir.when(ir.all_of(fetch.conditions), [load])
    for loop in reversed(fetch.loops):
        nest = (ir.For(loop.var, loop.extent, nest, "unrolled"),)
    return ir.clone(ir.located(nest, fetch.stmt)), replacement
