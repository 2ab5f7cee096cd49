"""A tile as lines along one of its dimensions, for the operations that are written in terms of loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilelang_core import ir
from tilelang_core.language.buffers import Tile, region_of, shown
from tilelang_core.language.diagnostics import here, invalid
from tilelang_core.language.loops import each_point
from tilelang_core.language.reductions import axis_of
from tilelang_core.language.trace import current, emit

Line = Sequence[ir.Expr]
"""The indices along the other dimensions."""


@dataclass(frozen=True)
class Lines:
    region: ir.Region
    shape: tuple[int, ...]
    """The other extents, without those of 1."""
    length: int
    axis: int
    """How many of `shape` come before the dimension."""

    @staticmethod
    def of(tile: Tile, dim: int, what: str) -> Lines:
        current().require_collective(what)
        region = _operand(tile, what)
        axis = axis_of(region, dim, tile)
        if not ir.is_constant(region.extents) or ir.ZERO in region.extents:
            cause = f"{what} needs a constant size above 0, but {tile} is {shown(region.extents)}."
            raise invalid(cause, "Copy it into a tile of constant shape first.")
        extents = ir.as_ints(region.extents)
        others = [each for each in region.axes if each != axis]
        return Lines(region, tuple(extents[each] for each in others), extents[axis], sum(e < axis for e in others))

    def result(self, tile: Tile, length: int, what: str) -> Lines:
        """`tile` as the same lines, with another length."""
        lines = replace(self, region=_operand(tile, what), length=length)
        sizes = (*self.shape[: self.axis], *[length] * (length != 1), *self.shape[self.axis :])
        if lines.region.shape != (shape := tuple(map(ir.as_expr, sizes))):
            cause = f"{what} gives {shown(shape)} here, but {tile} is {shown(lines.region.extents)}."
            raise invalid(cause, f"Allocate {tile} with that shape, or check `dim`.")
        return lines

    def scratch(self, name: str, length: int, dtype: ir.DType, memory: str) -> Lines:
        """A new tile of the same lines."""
        buffer = ir.Buffer(name, tuple(map(ir.as_expr, (*self.shape, length))), dtype, memory, span=here())
        return Lines(ir.Region.whole(buffer), self.shape, length, len(self.shape))

    @property
    def dtype(self) -> ir.DType:
        return self.region.buffer.dtype

    def each(self, length: ir.Operand) -> Iterator[tuple[Line, ir.Expr]]:
        """Traces the caller's loop body in parallel, for so many positions of every line."""
        for *line, position in each_point(tuple(map(ir.as_expr, (*self.shape, length)))):
            yield line, position

    def load(self, line: Line, position: ir.Operand) -> ir.Load:
        along = [ir.as_expr(position)] * (self.length != 1)
        return self.region.buffer[self.region.at((*line[: self.axis], *along, *line[self.axis :]))]

    def store(self, line: Line, position: ir.Operand, value: ir.Expr) -> None:
        emit(ir.Store(self.region.buffer, self.load(line, position).indices, ir.cast(value, self.dtype)))


def _operand(tile: Tile, what: str) -> ir.Region:
    region = region_of(tile)
    if region.buffer.memory == ir.LOCAL:
        cause = f"{what} is shared among the block's threads, but each has its own {region.buffer.name}."
        raise invalid(cause, "Use a fragment, a shared tile or a tensor.")
    return replace(region, origin=current().frozen(region.origin))
