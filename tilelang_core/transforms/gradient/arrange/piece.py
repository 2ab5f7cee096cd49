"""A flow with a grid of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.flow import Flow, Node, Product


@dataclasses.dataclass(frozen=True)
class Piece:
    nodes: Flow
    blocks: dict[ir.Var, ir.Expr]
    """The axes of the grid, the fastest first."""
    threads: int

    @property
    def count(self) -> ir.Expr:
        return ir.product(self.blocks.values())

    def with_axis(self, old: ir.Var, new: ir.Var, extent: ir.Expr, nodes: Flow) -> Piece:
        blocks = dict((new, extent) if var is old else (var, count) for var, count in self.blocks.items())
        return Piece(nodes, blocks, self.threads)


def products_in(nodes: Iterable[Node]) -> list[Product]:
    return [node for node in flow.walk(tuple(nodes)) if isinstance(node, Product)]


def elements(tiles: Iterable[ir.Buffer]) -> int:
    return sum(ir.as_int(tile.size) or 0 for tile in tiles)
