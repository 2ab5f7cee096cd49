"""Finds the copies that feed each gemm: those that it can do without, and those that its loop makes again next time.

One thread gains nothing from a tile that it fills only to read it once. So a gemm reads such an operand at its source:

    copy(B[k * 64, 0], b)
    gemm(a, b, c)               ->      gemm(a, B[k * 64 :+ 64, 0 :+ 64], c)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow

_HARMLESS = ir.Let | ir.TileOp | ir.Parallel | ir.Store | ir.If | ir.For | ir.Accumulate


class Feeds(NamedTuple):
    a: ir.Copy | None
    b: ir.Copy | None
    """The copy that fills the operand, if nothing else uses that, and its source is still the same at the gemm."""
    upcoming: tuple[ir.Region, ...]
    """What the copies since the last gemm will read of tensors in their loop's next iteration."""


def feeds_of(body: ir.Block) -> dict[ir.Stmt, Feeds]:
    uses = dataflow.use_counts(body)
    found: dict[ir.Stmt, Feeds] = {}
    for gemm, path in dataflow.paths(body):
        if isinstance(gemm, ir.Gemm):
            block, position = path[-1]
            a, b = (_only_copy(block[:position], gemm, operand, uses.__getitem__) for operand in (gemm.a, gemm.b))
            loop = next(reversed(dataflow.enclosing(path)), None)
            found[gemm] = Feeds(a, b, tuple(_upcoming(loop, position)) if isinstance(loop, ir.For) else ())
    return found


def _only_copy(before: ir.Block, gemm: ir.Gemm, operand: ir.Region, uses: Callable[[ir.Buffer], int]) -> ir.Copy | None:
    tile = operand.buffer
    if not operand.is_whole or len(tile.shape) != 2 or tile.memory == ir.GLOBAL or uses(tile.storage) != 2:
        return None
    for position, copy in enumerate(before):
        if isinstance(copy, ir.Copy) and copy.dst == operand and (copy.src.is_whole or _is_of_tensor(copy)):
            between = [*ir.walk(before[position + 1 :]), gemm]
            written = ir.writes(between)
            # A tensor that is reached through an address may be any other.
            is_changed = written & ir.reads([copy]) or any(each.memory == ir.GLOBAL for each in written)
            return None if is_changed or not all(isinstance(stmt, _HARMLESS) for stmt in between) else copy
    return None


def _is_of_tensor(copy: ir.Copy) -> bool:
    return copy.src.buffer.memory == ir.GLOBAL


def _upcoming(loop: ir.For, position: int) -> Iterator[ir.Region]:
    following: dict[ir.Expr, ir.Expr] = {loop.var: loop.var + 1}
    regions: list[ir.Region] = []
    for stmt in loop.body[:position]:
        if isinstance(stmt, ir.Let):
            following[stmt.var] = ir.substitute(stmt.value, following)
        elif isinstance(stmt, ir.Gemm):
            regions = []
        elif isinstance(stmt, ir.Copy) and _is_of_tensor(stmt) and ir.is_constant(stmt.src.extents):
            origin = ir.substitute(stmt.src.origin, following)
            if origin != stmt.src.origin and not ir.loads_in(origin):
                regions.append(ir.Region(stmt.src.buffer, origin, stmt.src.extents))
    return (region for region in regions if region.axes and region.buffer.steps[region.axes[-1]] is ir.ONE)
