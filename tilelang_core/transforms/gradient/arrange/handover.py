"""Passes tiles from one launch to a later one, through a tensor or by reading again what they were read from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange.axes import Axes
from tilelang_core.transforms.gradient.build import At, Builder
from tilelang_core.transforms.gradient.flow import Flow, Node, Write, is_tensor
from tilelang_core.transforms.gradient.space import Space


def can_hand_over(tile: ir.Buffer) -> bool:
    return ir.is_constant(tile.shape) and tile.dtype.bits >= 8 and tile.dtype != ir.BOOL


def place_for(space: Space, axes: Axes, tile: ir.Buffer, name: str) -> ir.Region:
    """A block's part of a new tensor. Tiles lie side by side as their sources do, so other sizes can read them."""
    counts = {var: n if space.facts.interval(n)[0] >= 0 else ir.binary("max", n, 0) for var, n in space.blocks.items()}
    stepping: dict[int, ir.Var] = {}
    for var in counts:
        if (axis := axes.along(var)) and (dimensions := axis.dimensions(tile)):
            stepping.setdefault(dimensions[0], var)
    places: list[tuple[ir.Expr, ir.Expr, ir.Expr]] = [
        (counts[var], var, ir.ONE) for var in reversed(counts) if var not in stepping.values()
    ]
    for number, size in enumerate(tile.shape):
        by = stepping.get(number)
        places.append((size, ir.ZERO, size) if by is None else (counts[by] * size, by * size, size))
    shape, origin, extents = zip(*places, strict=True)
    return ir.Region(ir.Buffer(name, shape, tile.dtype, ir.GLOBAL), origin, extents)


def element(place: ir.Region, at: At) -> ir.Load:
    return place.buffer[place.at(index for index in at if index is not ir.ZERO)]


class Handover:
    """For the tiles that the outermost nodes of a flow define."""

    def __init__(self, space: Space, nodes: Flow) -> None:
        self.space, self.axes = space, Axes(nodes)
        self.makers: dict[ir.Buffer, Node] = {tile: node for node in nodes for tile in node.defines}
        self.places: dict[ir.Buffer, ir.Region] = {}

    def needed_by(self, nodes: Flow) -> list[ir.Buffer]:
        """In the order in which they were made."""
        needed = flow.needs(nodes)
        return [tile for tile in self.makers if tile in needed]

    def with_inputs(self, nodes: Flow, memory: str | None = None) -> Flow:
        """Starts `nodes` with loads of the tiles that they need, into `memory` or where they were."""
        build, names = Builder(self.space), dict[ir.Buffer, ir.Buffer]()
        for tile in self.needed_by(nodes):
            build.span = self.makers[tile].span
            names[tile] = dataclasses.replace(
                tile, memory=memory if memory and tile.memory != ir.LOCAL else tile.memory
            )
            build.define(names[tile], functools.partial(self._source, tile))
        return (*build.nodes, *flow.renamed(nodes, names))

    def _source(self, tile: ir.Buffer, at: At) -> ir.Expr:
        if (original := self._as_read(tile[at])) is not None:
            return original
        if tile not in self.places:
            self.places[tile] = place_for(self.space, self.axes, tile, f"{tile.name}_passed")
        return element(self.places[tile], at)

    def _as_read(self, value: ir.Expr) -> ir.Expr | None:
        """The constant or the element of a tensor that it is a copy of."""
        if isinstance(value, ir.Op) and value.op == "cast" and value.dtype.is_float:
            inner = self._as_read(value.args[0])
            if isinstance(inner, ir.Op) and inner.dtype == ir.FLOAT32 and inner.args[0].dtype == value.dtype:
                return inner.args[0] if value.dtype.bits < 32 else None
            return None if inner is None else ir.cast(inner, value.dtype)
        if not isinstance(value, ir.Load):
            return value if isinstance(value, ir.Const) else None
        if is_tensor(value.buffer):
            return value if all(is_tensor(each.buffer) for each in ir.loads_in(value)) else None
        maker = self.makers.get(value.buffer)
        if not isinstance(maker, Write) or not maker.is_dense:
            return None
        names: Mapping[ir.Expr, ir.Expr] = {
            own: given for own, given in zip(maker.indices, value.indices, strict=True) if own is not ir.ZERO
        }
        return self._as_read(ir.substitute(maker.value, names))

    def with_stores(self, nodes: Iterable[Node]) -> Flow:
        """Stores each tile that a later launch has asked for, as soon as it is made."""
        build = Builder(self.space)
        for node in nodes:
            build.add(node)
            for tile in filter(self.places.__contains__, node.defines):
                build.span, (at, points) = node.span, self.space.over(tile.shape)
                place = element(self.places[tile], at)
                build.effect(place.buffer, place.indices, tile[at], points, "set", ir.TRUE)
        return tuple(build.nodes)
