"""Brings the ways in which authors order blocks and skip iterations to one form, before the sweep is derived."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis.dataflow import conjuncts
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange.linear import (
    least_reaching,
    map_expressions,
    sum_changer,
    terms_of,
    tidied,
)
from tilelang_core.transforms.gradient.flow import Flow, Loop
from tilelang_core.transforms.gradient.space import Space

_SAFE = 1 << 29
"""Sums of a few such numbers cannot wrap."""


def regular(space: Space, nodes: Flow) -> Flow:
    return tuple(_bounded(space, node) if isinstance(node, Loop) else node for node in _with_rising_axes(space, nodes))


def _with_rising_axes(space: Space, nodes: Flow) -> Flow:
    """Numbers blocks from the other end, where an author has done so to start the longest first."""
    loads = ir.loads_in([flow.operands_of(node) for node in flow.walk(nodes)])
    sums = [terms_of(index) for load in loads if flow.is_tensor(load.buffer) for index in load.indices]
    for var, extent in space.blocks.items():
        factors = [terms[var] for terms in sums if var in terms]
        if factors and max(factors) < 0:
            space.mirrored[var] = extent - 1 - var
    if not space.mirrored:
        return nodes
    return map_expressions(flow.renamed(nodes, space.mirrored), sum_changer(lambda terms: terms, tidies=True))


def _bounded(space: Space, loop: Loop) -> Loop:
    """A loop that skips its first and last iterations by a test of its index, as one that does not have them."""
    inner, condition = flow.unwrapped(loop)
    if loop.is_branch or condition is ir.TRUE or loop.var.dtype != ir.INT32 or ir.loads_in(condition, loop.extent):
        return loop
    first, last = ir.as_expr(0), loop.extent
    for test in conjuncts(condition):
        if not isinstance(test, ir.Op) or test.op not in ("lt", "le") or test.args[0].dtype != ir.INT32:
            return loop
        low, high = test.args
        margin = tidied(high - low - int(test.op == "lt"))
        if not all(abs(end) < _SAFE for each in (low, high) for end in space.facts.interval(each)):
            return loop
        if (start := least_reaching(margin, loop.var, ir.ZERO, loop.extent)) is not None:
            first = ir.binary("max", start, first)
        elif (stop := least_reaching(tidied(0 - margin), loop.var, ir.ONE, loop.extent)) is not None:
            last = ir.binary("min", stop, last)
        else:
            return loop
    first, last = within(space, first, last, loop.extent)
    if space.most(last - first) is None:
        return loop
    var = space.count(ir.Var(loop.var.name), last - first)
    return dataclasses.replace(
        inner, var=var, extent=last - first, body=flow.renamed(inner.body, {loop.var: first + var})
    )


def within(space: Space, first: ir.Expr, last: ir.Expr, extent: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The part of a range that lies between 0 and `extent`, without the tests whose outcome is known."""

    def decided(part: ir.Expr) -> ir.Expr | None:
        match part:
            case ir.Op("select", (ir.Op("le", (a, b)), then, otherwise)):
                low, high = space.facts.interval(b - a)
                return then if low >= 0 else otherwise if high < 0 else None
            case ir.Op("min" | "max" as op, (a, b)):
                low, high = space.facts.interval(space.facts.difference(a, b))
                return (b, a)[op == "max"] if low >= 0 else (a, b)[op == "max"] if high <= 0 else None
        return None

    return ir.rewrite((ir.binary("max", first, 0), ir.binary("min", last, extent)), expr=decided)
