"""Finds where a launch may read back what it has written to a tensor, so that its reads could not be done again.

The block then works on a copy of its part of the tensor, and stores what it has changed at the end.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.errors import Span
from tilelang_core.ir.facts import Polynomial
from tilelang_core.transforms.gradient.flow import Underivable, is_tensor
from tilelang_core.transforms.gradient.space import Space

_LARGEST_BOX = 8192


class Touch(NamedTuple):
    element: ir.Load
    moment: int
    """One `Parallel` or tile operation is one moment. In it, a read knows of its own point's writes."""
    around: tuple[ir.Expr, ...]
    """The variables of the loops, and the conditions of the branches, that it is in."""
    span: Span | None
    combines: bool = False
    """It is an update that other blocks may join in."""


class Box(NamedTuple):
    """All that a block reaches of a tensor."""

    origin: tuple[Polynomial, ...]
    values: ir.Buffer
    is_written: ir.Buffer

    def within(self, space: Space, indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        def offset(index: ir.Expr, start: Polynomial) -> ir.Expr:
            terms = space.facts.polynomial(index)
            return _expression({term: terms.get(term, 0) - start.get(term, 0) for term in (*terms, *start)})

        return tuple(map(offset, indices, self.origin))

    def outside(self, offsets: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(_expression(start) + offset for start, offset in zip(self.origin, offsets, strict=True))


def _expression(terms: Polynomial) -> ir.Expr:
    return ir.total(ir.product((*term, factor)) for term, factor in terms.items() if factor)


def boxes(space: Space, reads: list[Touch], writes: list[Touch]) -> dict[ir.Buffer, Box]:
    """One for each tensor that is read back."""
    result: dict[ir.Buffer, Box] = {}
    for read in reads:
        tensor = read.element.buffer.storage
        own = [write for write in writes if write.element.buffer.storage is tensor]
        if read.element.buffer not in result and any(_may_see(space, read, write) for write in own):
            box = _box(space, [each for each in (*reads, *own) if each.element.buffer.storage is tensor])
            if box is None:
                cause = f"it may read back what the same launch has written to {tensor.name}, over more than a tile"
                raise Underivable(cause, read.span, "keep the value in a tile, or read it in a later T.Kernel")
            result[read.element.buffer] = box
    return result


def _box(space: Space, touches: list[Touch]) -> Box | None:
    view = touches[0].element.buffer
    if any(each.element.buffer is not view or each.combines for each in touches) or (view.base and view.strides):
        return None
    origin, shape = [], []
    for indices in zip(*(each.element.indices for each in touches), strict=True):
        first, *others = reaches = [space.reach(index, space.blocks) for index in indices]
        low, high = min(each.own[0] for each in reaches), max(each.own[1] for each in reaches)
        reads_tile = any(not is_tensor(load.buffer) for load in ir.loads_in(list(first.shared)))
        if reads_tile or any(each.shared != first.shared for each in others) or not high - low < _LARGEST_BOX:
            return None
        origin.append({**first.shared, (): int(low)})
        shape.append(int(high - low) + 1)
    if math.prod(shape) > _LARGEST_BOX:
        return None
    values = ir.Buffer(view.name, ir.as_exprs(shape), view.dtype, ir.SHARED)
    return Box(tuple(origin), values, ir.Buffer(f"{view.name}_written", values.shape, ir.INT32, ir.SHARED))


def _may_see(space: Space, read: Touch, write: Touch) -> bool:
    loops = [each for each in read.around if each in write.around and each in space.extents]
    common = [var for var in loops if isinstance(var, ir.Var)]
    excluded = any(ir.negate(one) is other for one in write.around if one.dtype == ir.BOOL for other in read.around)
    comes_first = write.moment < read.moment and not excluded
    if not common and not comes_first:
        return False
    if read.element.buffer is not write.element.buffer:
        return True

    # Blocks that meet in one element have a race, so only one block's accesses matter.
    fixed = [*common, *space.blocks]
    in_step = space.determined_by_all([read.element.indices, write.element.indices], common, space.blocks) >= set(
        common
    )
    if read.element is write.element and read.moment == write.moment:
        in_step = in_step or space.determined(read.element.indices, space.extents, fixed) >= set(common)
    for one, other in zip(read.element.indices, write.element.indices, strict=True):
        a, b = (space.reach(index, fixed if in_step else space.blocks) for index in (one, other))
        is_steady = in_step or not ir.loads_in(list(a.shared))
        if a.shared == b.shared and is_steady and (a.own[1] < b.own[0] or b.own[1] < a.own[0]):
            return False
    return comes_first or not in_step
