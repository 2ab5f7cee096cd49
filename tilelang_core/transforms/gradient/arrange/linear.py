"""Integer expressions as sums of multiples of their other parts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import Any

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node

Terms = dict[ir.Expr, int]
"""The factor of each part. That of `ir.ONE` is the constant."""
Changer = Callable[[ir.Expr], ir.Expr]


def terms_of(expr: ir.Expr) -> Terms:
    if expr.dtype == ir.INT32:
        match expr:
            case ir.Const(value):
                return {ir.ONE: int(value)} if value else {}
            case ir.Op("add" | "sub" as op, (a, b)):
                return added(terms_of(a), terms_of(b), 1 if op == "add" else -1)
            case ir.Op("neg", (a,)):
                return added({}, terms_of(a), -1)
            case ir.Op("mul", (a, ir.Const(factor))) | ir.Op("mul", (ir.Const(factor), a)):
                return added({}, terms_of(a), int(factor))
    return {expr: 1}


def added(a: Terms, b: Terms, times: int = 1) -> Terms:
    terms = {part: a.get(part, 0) + times * b.get(part, 0) for part in (*a, *b)}
    return {part: factor for part, factor in terms.items() if factor}


def expression(terms: Terms) -> ir.Expr:
    result: ir.Expr = ir.ZERO
    for part, factor in sorted(terms.items(), key=lambda item: (item[1] < 0, item[0] is ir.ONE)):
        result = result + part * factor if factor > 0 else result - part * -factor
    return result


def tidied(expr: ir.Expr) -> ir.Expr:
    return expression(terms_of(expr))


def sum_changer(change: Callable[[Terms], Terms], exempt: Container[ir.Expr] = (), tidies: bool = False) -> Changer:
    """A function that applies `change` to each whole sum in an expression, but to no index of a tile in `exempt`."""

    @functools.cache
    def inside(part: ir.Expr) -> ir.Expr:
        if isinstance(part, ir.Op):
            return ir.apply(part.op, *map(whole, part.args), dtype=part.dtype)
        if isinstance(part, ir.Load):
            is_tile = not flow.is_tensor(part.buffer)
            return part.buffer[tuple(at if is_tile and at in exempt else whole(at) for at in part.indices)]
        return part

    @functools.cache
    def whole(expr: ir.Expr) -> ir.Expr:
        before, after = terms_of(expr), Terms()
        for part, factor in before.items():
            after = added(after, {inside(part): factor})
        after = change(after)
        if expr.dtype != ir.INT32:
            return next(iter(after))
        return expr if after == before and not tidies else expression(after)

    return whole


def map_expressions(nodes: Flow, change: Changer) -> Flow:
    """Applies `change` to each whole expression, at any depth."""

    def operand(each: Any) -> Any:
        if isinstance(each, tuple):
            return tuple(map(operand, each))
        if isinstance(each, ir.Region):
            return dataclasses.replace(each, origin=operand(each.origin))
        return change(each) if isinstance(each, ir.Expr) else each

    def node(each: Node) -> Node:
        if not isinstance(each, Loop):
            return flow.map_operands(each, operand)
        body = map_expressions(each.body, change)
        return dataclasses.replace(each, start=change(each.start), extent=change(each.extent), body=body)

    return tuple(map(node, nodes))


def least_reaching(rising: ir.Expr, var: ir.Var, level: ir.Expr, beyond: ir.Expr) -> ir.Expr | None:
    """The least `var` at which an expression that never falls is at least `level`, if that can be solved for.

    Any result up to 0 stands for always, and any from `beyond` on for never.
    """
    if rising is var:
        return level
    if var not in ir.vars_in(rising):
        return ir.select(rising >= level, 0, beyond)
    if isinstance(rising, ir.Op) and rising.op == "cast":
        narrow = _in_int32(rising)
        return None if narrow is None else least_reaching(narrow, var, level, beyond)
    terms = terms_of(rising)
    moving = [part for part in terms if var in ir.vars_in(part)]
    if len(moving) != 1 or terms[moving[0]] < 0:
        return None
    if (part := moving[0]) is not rising:
        factor = terms.pop(part)
        return least_reaching(part, var, _over(added(terms_of(level), terms, -1), factor), beyond)
    match rising:
        case ir.Op("floordiv", (whole, ir.Const(divisor))) if divisor > 0:
            return least_reaching(whole, var, tidied(level * divisor), beyond)
        case ir.Op("min" | "max" as op, args):
            one, other = (least_reaching(arg, var, level, beyond) for arg in args)
            return None if one is None or other is None else ir.binary("max" if op == "min" else "min", one, other)
    return None


def _in_int32(expr: ir.Expr) -> ir.Expr | None:
    """`T.ceildiv` works in int64 where it cannot tell that its operand is small."""
    match expr:
        case ir.Const(value) if expr.dtype == ir.INT64 and abs(value) < 1 << 20:
            return ir.Const(value, ir.INT32)
        case ir.Op("cast", (operand,)) if expr.dtype in (ir.INT32, ir.INT64):
            return operand if operand.dtype == ir.INT32 else _in_int32(operand)
        case ir.Op("add" | "sub" | "floordiv", (a, b)) if expr.dtype == ir.INT64:
            one, other = _in_int32(a), _in_int32(b)
            return None if one is None or other is None else ir.apply(expr.op, one, other)
    return None


def _over(terms: Terms, divisor: int) -> ir.Expr:
    """The quotient, rounded up."""
    exact = {part: factor // divisor for part, factor in terms.items() if factor % divisor == 0}
    rest = expression({part: factor for part, factor in terms.items() if part not in exact})
    return tidied(expression(exact) + (rest + (divisor - 1)) // divisor)
