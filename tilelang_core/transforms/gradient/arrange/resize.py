"""Changes the size of tiles along an axis.

If `step` and the points `j` along some dimensions appear only as `step * 128 + j`, and those dimensions are at most
summed over, then two steps of 64 do what one of 128 does.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import linear
from tilelang_core.transforms.gradient.arrange.axes import Axis, sides
from tilelang_core.transforms.gradient.flow import Carried, Flow, Loop, Node, Product, Write, with_tiles
from tilelang_core.transforms.gradient.space import Space


class _Mixed(Exception):
    """The index or a point along the axis is used apart from the other."""


def resized(space: Space, nodes: Flow, axis: Axis, size: int, var: ir.Var) -> Flow | None:
    """The flow with steps of `size`, which `var` counts. The caller sees to it that both cover the same elements."""
    if not axis.is_plain or not _Totals(axis).only_add_up(nodes):
        return None
    points = {each for each in axis.members if isinstance(each, ir.Var)}
    extent = ir.as_expr(size)
    names: dict[Any, Any] = {each: space.count(ir.Var(each.name), extent) for each in points}
    for tile in {each[0] for each in axis.members if isinstance(each, tuple)}:
        (number, *others) = axis.dimensions(tile)
        if others:
            return None
        names[tile] = dataclasses.replace(tile, shape=(*tile.shape[:number], extent, *tile.shape[number + 1 :]))

    def step(terms: linear.Terms) -> linear.Terms:
        factor = sum(terms.get(point, 0) for point in points)
        if terms.get(axis.var, 0) != factor * axis.size or (not factor and not points.isdisjoint(terms)):
            raise _Mixed
        return {
            var if part is axis.var else part: factor * size if part is axis.var else n for part, n in terms.items()
        }

    change = linear.sum_changer(step, points)

    def bound(expr: ir.Expr) -> ir.Expr:
        if axis.var in ir.vars_in(expr) and axis.size % size:
            raise _Mixed
        return ir.substitute(expr, {axis.var: var // max(axis.size // size, 1)})

    def rebuilt(node: Node) -> Node:
        if isinstance(node, Loop):
            carried = tuple(Carried(*(names.get(tile, tile) for tile in each)) for each in node.carried)
            node = dataclasses.replace(node, carried=carried, body=tuple(map(rebuilt, node.body)))
            start, stop = ir.substitute((bound(node.start), bound(node.extent)), names)
            if node.var is axis.var:
                times = axis.size // size
                return dataclasses.replace(node, var=var, start=start * times, extent=stop * times)
            return dataclasses.replace(node, start=start, extent=stop)
        if isinstance(node, Write):
            if len(points.intersection(node.vars)) > 1:
                raise _Mixed
            place = change(node.out[node.indices])
            assert isinstance(place, ir.Load)
            extents = tuple(extent if each in points else change(n) for each, n in node.points.items())
            node = dataclasses.replace(node, indices=place.indices, vars=ir.substitute(node.vars, names))
            node = dataclasses.replace(node, value=change(node.value), guard=change(node.guard), extents=extents)
        elif isinstance(node, Product):
            a, b = (ir.Region.whole(names[r.buffer]) if r.buffer in names else r for r in (node.a, node.b))
            (node,) = linear.map_expressions((dataclasses.replace(node, a=a, b=b),), change)
        return with_tiles(node, names)

    try:
        return tuple(map(rebuilt, nodes))
    except _Mixed:
        return None


def reduces(node: Node, axis: Axis) -> bool:
    if isinstance(node, Product):
        return sides(node.a, node.transpose_a)[1] in axis.members
    return isinstance(node, Write) and not axis.members.isdisjoint(set(node.vars) - ir.vars_in(node.indices))


class _Totals:
    """Checks that each step's total along the axis is only ever added, once, to the totals of the other steps."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self.shares: dict[ir.Buffer, tuple[ir.Buffer, ...]] = {}
        """The tiles that hold such a total, each with the carried tiles that it includes."""

    def only_add_up(self, nodes: Flow) -> bool:
        is_loop = any(isinstance(node, Loop) and node.var is self.axis.var for node in flow.walk(nodes))
        return all(map(self._around if is_loop else self._within, nodes))

    def _around(self, node: Node) -> bool:
        """Outside the axis's loop, nothing may be summed or stored along it."""
        if not isinstance(node, Loop):
            is_stored = isinstance(node, Write) and not node.defines and not self.axis.members.isdisjoint(node.vars)
            return not is_stored and not reduces(node, self.axis)
        if node.var is not self.axis.var:
            return all(map(self._around, node.body))
        self.shares |= {each.inner: (each.inner,) for each in node.carried}
        is_sound = not node.backwards and all(map(self._within, node.body))
        return is_sound and all(self.shares.get(each.next) == (each.inner,) for each in node.carried)

    def _within(self, node: Node) -> bool:
        shares = self.shares
        used = [each for each in node.uses if each in shares]
        if isinstance(node, Loop):
            return (node.is_branch or not used) and self._nested(node)
        if isinstance(node, Write | Product) and reduces(node, self.axis):
            is_sum = isinstance(node, Product) or (node.op == "add" and node.old not in flow.values_in(node.value))
            if not is_sum or used != [node.old] * (node.old is not None):
                return False
            shares.update(dict.fromkeys(node.defines, shares[node.old] if node.old else ()))
            return True
        if isinstance(node, Write) and used:
            return self._adds_totals(node)
        # A write to a tensor that has no points along the axis would happen more often, or less.
        return not used and (not isinstance(node, Write) or bool(node.defines) or self._runs_along(node))

    def _runs_along(self, write: Write) -> bool:
        return not self.axis.members.isdisjoint(write.vars)

    def _nested(self, loop: Loop) -> bool:
        """It must hand on what it was given, with at most more totals added."""
        given = {each: self.shares.get(each.init) for each in loop.carried}
        self.shares |= {
            tile: states for each, states in given.items() if states is not None for tile in (each.inner, each.result)
        }
        is_sound = self.shares.keys().isdisjoint(flow.values_in(loop.extent)) and all(map(self._within, loop.body))
        return is_sound and all(self.shares.get(each.next) == states for each, states in given.items())

    def _adds_totals(self, write: Write) -> bool:
        terms = _addends(write.value)
        totals = [each for each in terms if isinstance(each, ir.Load) and each.buffer in self.shares]
        if len(totals) < len(terms) or self._runs_along(write):
            return False
        if not self.shares.keys().isdisjoint(flow.values_in(write.guard, write.indices, [t.indices for t in totals])):
            return False
        included = tuple(state for each in totals for state in self.shares[each.buffer])
        if not write.defines:
            return write.op == "add" and not included
        self.shares[write.out] = included
        return write.is_dense and all(each.indices == write.indices for each in totals)


def _addends(value: ir.Expr) -> list[ir.Expr]:
    if isinstance(value, ir.Op) and value.op == "add":
        return [term for arg in value.args for term in _addends(arg)]
    return [value]
