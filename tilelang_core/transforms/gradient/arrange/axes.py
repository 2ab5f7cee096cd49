"""Finds the dimensions of tiles that step through tensors together with a block's or a loop's index."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import linear
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Product, Scan, Write, is_tensor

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
                (m, k), (same, n) = sides(a, node.transpose_a), sides(b, node.transpose_b)
                self._join((out, 0), m)
                self._join((out, 1), n)
                self._join(k, same)
                if not (a.is_whole and b.is_whole and len(a.extents) == len(b.extents) == 2):
                    self.odd |= {m, n, k}
            case Scan():
                self._alike(node.out, node.src)
                self.odd.add((node.out, node.axis))
            case flow.Verbatim():
                self.odd.update((tile, n) for tile in (node.out, *node.olds) for n in range(len(tile.shape)))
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


def sides(region: ir.Region, transposed: bool) -> list[Dimension]:
    """The rows and the columns of a product's operand."""
    rank = len(region.extents)
    return [(region.buffer, number) for number in (rank - 2, rank - 1)][:: -1 if transposed else 1]
