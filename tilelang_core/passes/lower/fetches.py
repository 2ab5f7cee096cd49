"""Finds the loads in flat code that could start earlier, and splits them from their uses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow, registers
from tilelang_core.passes.context import Context

_Read = ir.Load | ir.Address
_DEEPEST_CHOICE = 2


class Fetch(NamedTuple):
    """A load, with the loops and conditions round it. Those and its indices use nothing that the loop computes."""

    stmt: ir.Stmt
    written: ir.Load | ir.Address
    indices: tuple[ir.Expr, ...]
    loops: tuple[ir.For, ...]
    conditions: tuple[ir.Expr, ...]
    is_selected: bool
    """It is one arm of a choice within its statement."""

    @property
    def length(self) -> int:
        return (self.written.count or 1) if isinstance(self.written, ir.Address) else 1

    @property
    def repeats(self) -> int:
        return math.prod(ir.as_ints([loop.extent for loop in self.loops]))

    @property
    def words(self) -> int:
        return self.repeats * math.ceil(self.length * self.written.buffer.dtype.bits / registers.WORD_BITS)


def fetches_in(block: ir.Block, unknown: set[ir.Var | ir.Buffer]) -> Iterator[Fetch]:
    """Those that depend on nothing `unknown`, to which the results of the block's calls are added."""
    return _fetches(block, unknown, {}, (), ())


def _fetches(
    block: ir.Block,
    unknown: set[ir.Var | ir.Buffer],
    named: Mapping[ir.Var, ir.Expr],
    loops: tuple[ir.For, ...],
    conditions: tuple[ir.Expr, ...],
) -> Iterator[Fetch]:
    def is_known(value: ir.Expr | tuple[ir.Expr, ...]) -> bool:
        in_registers = all(load.buffer.memory == ir.LOCAL for load in ir.loads_in(value))
        return in_registers and not dataflow.depends_on(value, unknown)

    for stmt in block:
        for written, choices in _reads(stmt):
            tensor = written.buffer.storage
            if tensor.memory != ir.GLOBAL or tensor.pointer is not None or tensor in unknown:
                continue
            indices, tests = ir.substitute((written.indices, choices), named)
            if is_known((*indices, *tests)):
                yield Fetch(stmt, written, indices, loops, (*conditions, *tests), is_selected=bool(choices))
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


def _reads(stmt: ir.Stmt) -> list[tuple[_Read, tuple[ir.Expr, ...]]]:
    """Each with the conditions under which the statement makes it. One that it makes in several ways is left out."""
    if isinstance(stmt, ir.Move):
        return [] if stmt.adds else [(stmt.src, ())]
    ways: dict[_Read, set[tuple[ir.Expr, ...]]] = defaultdict(set)
    seen: set[tuple[ir.Expr, tuple[ir.Expr, ...]]] = set()

    def visit(value: ir.Expr, under: tuple[ir.Expr, ...]) -> None:
        if (value, under) in seen or len(under) > _DEEPEST_CHOICE:
            unfollowed.update(ir.loads_in(value) if len(under) > _DEEPEST_CHOICE else ())
            return
        seen.add((value, under))
        if isinstance(value, ir.Load):
            ways[value].add(under)
            unfollowed.update(ir.loads_in(value.indices))
        elif isinstance(value, ir.Op) and value.op in ("select", "and", "or"):
            test, *arms = value.args
            visit(test, under)
            for position, arm in enumerate(arms):
                visit(arm, (*under, ir.negate(test) if position == 1 or value.op == "or" else test))
        elif isinstance(value, ir.Op):
            for arg in value.args:
                visit(arg, under)

    if not isinstance(stmt, ir.Let | ir.Store):
        return []
    unfollowed: set[_Read] = set(ir.loads_in(stmt.indices) if isinstance(stmt, ir.Store) else ())
    visit(stmt.value, ())
    followed = (load for load, found in ways.items() if () in found or (len(found) == 1 and load not in unfollowed))
    return [(load, min(ways[load], key=len)) for load in followed]


def ahead(ctx: Context, fetch: Fetch, within: ir.Expr, size: int) -> tuple[ir.Block, ir.Expr]:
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
