"""Finds the dimensions of tiles that step through tensors with a block's or a loop's index, and changes their size.

If `step` and the points `j` along some dimensions appear only as `step * 128 + j`, and those dimensions are at most
summed over, then two steps of 64 do what one of 128 does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import linear
from tilelang_core.transforms.gradient.flow import Carried, Flow, Loop, Node, Product, Scan, Write, is_tensor
from tilelang_core.transforms.gradient.space import Space

Dimension = tuple[ir.Buffer, int]


class Axis(NamedTuple):
    var: ir.Var
    size: int
    members: frozenset[Dimension | ir.Var]
    """The dimensions of tiles, and the variables of points, that run along it."""
    is_plain: bool
    """Its dimensions are only ever swept whole."""

    def dimensions(self, tile: ir.Buffer) -> list[int]:
        return [number for number in range(len(tile.shape)) if (tile, number) in self.members]


class Axes:
    def __init__(self, nodes: Flow) -> None:
        self.groups: dict[Any, set[Any]] = {}
        self.odd: set[Dimension] = set()
        self.steps: dict[ir.Expr, tuple[ir.Var, int]] = {}
        """For an index that steps through a tensor: a point that fills its steps, and their size."""
        for node in flow.walk(nodes):
            self._note(node)

    def along(self, var: ir.Var) -> Axis | None:
        if var not in self.steps:
            return None
        point, size = self.steps[var]
        members = frozenset(self.groups.get(point, {point}))
        return Axis(var, size, members, self.odd.isdisjoint(members))

    def _join(self, *members: Any) -> None:
        first, *others = sorted((self.groups.setdefault(each, {each}) for each in members), key=len, reverse=True)
        for group in others:
            if group is not first:
                first |= group
                self.groups.update(dict.fromkeys(group, first))

    def _alike(self, *tiles: ir.Buffer | None) -> None:
        given = [tile for tile in tiles if tile is not None]
        for number in range(len(given[0].shape)):
            self._join(*((tile, number) for tile in given))

    def _note(self, node: Node) -> None:
        match node:
            case Write():
                self._write(node)
            case Product(out, a, b):
                self._alike(out, node.old)
                (m, k), (same, n) = _matrix(a, node.transpose_a), _matrix(b, node.transpose_b)
                self._join((out, 0), m)
                self._join((out, 1), n)
                self._join(k, same)
                if not (a.is_whole and b.is_whole and len(a.extents) == len(b.extents) == 2):
                    self.odd |= {m, n, k}
            case Scan():
                self._alike(node.out, node.src)
                self.odd.add((node.out, node.axis))
            case Loop():
                for each in node.carried:
                    self._alike(*each)
        # An index of a region or a loop is no point.
        for load in () if isinstance(node, Write) else ir.loads_in(flow.operands_of(node)):
            self.odd.update((load.buffer, number) for number in range(len(load.indices)))

    def _write(self, node: Write) -> None:
        points: dict[Any, ir.Expr] = node.points
        if not is_tensor(node.out):
            self._alike(node.out, node.old)
        for place in (node.out[node.indices], *ir.loads_in(flow.operands_of(node))):
            for number, index in enumerate(place.indices):
                if is_tensor(place.buffer):
                    terms = linear.terms_of(index)
                    sizes = {ir.as_int(points[part]): part for part in terms if part in points and terms[part] == 1}
                    for part, factor in terms.items():
                        if factor in sizes and isinstance(point := sizes[factor], ir.Var):
                            self._join(self.steps.setdefault(part, (point, factor))[0])
                            if self.steps[part][1] == factor:
                                self._join(self.steps[part][0], point)
                elif points.get(index) is place.buffer.shape[number]:
                    self._join((place.buffer, number), index)
                else:
                    self.odd.add((place.buffer, number))


def _matrix(region: ir.Region, transposed: bool) -> list[Dimension]:
    rank = len(region.extents)
    return [(region.buffer, number) for number in (rank - 2, rank - 1)][:: -1 if transposed else 1]


class _Mixed(Exception):
    """The index or a point along the axis is used apart from the other."""


def resized(space: Space, nodes: Flow, axis: Axis, size: int, var: ir.Var) -> Flow | None:
    """The flow with steps of `size`, which `var` counts. The caller sees to it that both cover the same elements."""
    if not axis.is_plain or not _only_sums(nodes, axis):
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


def with_tiles(node: Node, names: dict[Any, Any]) -> Node:
    """Renames what a node that is no loop uses, and what it defines."""
    (node,) = flow.renamed((node,), names)
    out = vars(node)["out"]
    return dataclasses.replace(node, **{"out": names.get(out, out)})


def is_summed(nodes: Iterable[Node], axis: Axis) -> bool:
    return any(_reduces(node, axis) for node in flow.walk(tuple(nodes)))


def _reduces(node: Node, axis: Axis) -> bool:
    if isinstance(node, Product):
        return _matrix(node.a, node.transpose_a)[1] in axis.members
    if not isinstance(node, Write):
        return False
    return not axis.members.isdisjoint(set(node.vars) - ir.vars_in(node.indices))


def _only_sums(nodes: Flow, axis: Axis) -> bool:
    """Whether each step's total along the axis is only ever added, once, to the totals of the other steps."""
    shares: dict[ir.Buffer, tuple[ir.Buffer, ...]] = {}
    """The tiles that hold such a total, each with the carried tiles that it includes."""

    def addends(value: ir.Expr) -> list[ir.Expr]:
        return (
            [x for arg in value.args for x in addends(arg)]
            if isinstance(value, ir.Op) and value.op == "add"
            else [value]
        )

    def holds(node: Node, in_steps: bool) -> bool:
        used = [each for each in node.uses if each in shares]
        if isinstance(node, Loop):
            if node.var is not axis.var:
                return (
                    not used
                    and all(holds(each, in_steps) for each in node.body)
                    and not any(each.next in shares for each in node.carried)
                )
            shares.update({each.inner: (each.inner,) for each in node.carried})
            is_sound = not used and not node.backwards and all(holds(each, True) for each in node.body)
            return is_sound and all(shares.get(each.next) == (each.inner,) for each in node.carried)
        if _reduces(node, axis):
            assert isinstance(node, Write | Product)
            if (isinstance(node, Write) and node.op != "add") or used != [node.old] * (node.old is not None):
                return False
            if isinstance(node, Write) and node.old in flow.values_in(node.value, node.guard, node.indices):
                return False
            shares.update(dict.fromkeys(node.defines, shares[node.old] if node.old else ()))
            return in_steps
        if used and isinstance(node, Write) and (node.is_dense or (not node.defines and node.op == "add")):
            tiles = [each.buffer for each in addends(node.value) if isinstance(each, ir.Load) and each.buffer in shares]
            included = tuple(state for tile in tiles for state in shares[tile])
            shares.update(dict.fromkeys(node.defines, included))
            is_sum = len(tiles) == len(addends(node.value)) and shares.keys().isdisjoint(
                flow.values_in(node.guard, node.indices)
            )
            is_in_place = all(
                each.indices == node.indices for each in ir.loads_in(node.value) if shares.get(each.buffer)
            )
            return in_steps and is_sum and is_in_place and (bool(node.defines) or not included)
        if isinstance(node, Write) and not node.defines:
            return not used and in_steps and not axis.members.isdisjoint(node.vars)
        return not used

    is_loop = any(isinstance(node, Loop) and node.var is axis.var for node in flow.walk(nodes))

    def outside(node: Node) -> bool:
        """Around a loop's axis, nothing may run along it."""
        if isinstance(node, Loop) and node.var is not axis.var:
            return all(map(outside, node.body))
        if isinstance(node, Loop):
            return holds(node, True)
        return not _reduces(node, axis) and (bool(node.defines) or axis.members.isdisjoint(vars(node)["vars"]))

    return all(outside(node) if is_loop else holds(node, True) for node in nodes)
