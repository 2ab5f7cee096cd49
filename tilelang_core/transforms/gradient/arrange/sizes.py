"""Chooses the sizes of a launch's tiles. The author's forward tiles fit the chip, so they are the measure."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import axes, linear, operands, resize
from tilelang_core.transforms.gradient.arrange.piece import Piece, elements, products_in
from tilelang_core.transforms.gradient.flow import Flow, Loop, Write, is_tensor
from tilelang_core.transforms.gradient.space import Space

ENOUGH_BLOCKS = 128
"""To give each core of a large chip one."""
SMALLEST_SIDE = 32
LARGEST_SIDE = 256
MOST_REGISTERS = 224
"""For a thread's share of a loop's tiles."""
STREAMING_SHARE = 32
"""The elements of one tile that a thread holds where it only streams memory, so that many blocks share a core."""
_BLOCK_SIZES = (128, 256)


class Measure(NamedTuple):
    """What a loop takes of a block."""

    sums: int
    """The elements that it carries."""
    stage_bytes: int
    """What it loads into shared memory in one iteration."""

    @staticmethod
    def of(loop: Loop) -> Measure:
        loads = (node for node in flow.walk(loop.body) if isinstance(node, Write) and node.out.memory == ir.SHARED)
        tiles = [node.out for node in loads if any(is_tensor(each.buffer) for each in ir.loads_in(node.value))]
        sums = elements(each.inner for each in loop.carried)
        return Measure(sums, sum(elements([tile]) * tile.dtype.bits // 8 for tile in tiles))


def main_loop(nodes: Flow) -> Loop | None:
    """The only loop or branch whose own body has products."""
    loops = [node for node in flow.walk(nodes) if isinstance(node, Loop)]
    found = [loop for loop in loops if any(isinstance(node, flow.Product) for node in loop.body)]
    return found[0] if len(found) == 1 else None


def _changed(piece: Piece, change: Callable[[Loop], Loop]) -> Piece:
    target = main_loop(piece.nodes)

    def visit(node: flow.Node) -> flow.Node:
        if not isinstance(node, Loop):
            return node
        return change(node) if node is target else dataclasses.replace(node, body=tuple(map(visit, node.body)))

    return dataclasses.replace(piece, nodes=tuple(map(visit, piece.nodes)))


def for_products(space: Space, piece: Piece, forward: Measure) -> Piece:
    piece = _changed(piece, operands.turned)
    if (loop := main_loop(piece.nodes)) is None:
        return piece
    if operands.temporaries(loop):
        rows = min(ir.as_int(each.out.shape[0]) or 0 for each in products_in(loop.body))
        if (threads := rows * operands.THREADS_PER_ROW) in _BLOCK_SIZES:
            piece = dataclasses.replace(piece, threads=threads)
    else:
        piece = _widened(space, piece, forward.sums)

    while (loop := main_loop(piece.nodes)) and _is_too_large(loop, piece.threads, forward):
        around = (each for each in flow.walk(piece.nodes) if isinstance(each, Loop) and loop in flow.walk((each,)))
        steps = [each.var for each in around if not each.is_branch]
        axis = axes.Axes(piece.nodes).along(steps[-1]) if steps else None
        if axis is None or axis.size % SMALLEST_SIDE or axis.size == SMALLEST_SIDE:
            break
        var = space.count(ir.Var(axis.var.name), space.extents[axis.var] * 2)
        if (nodes := resize.resized(space, piece.nodes, axis, axis.size // 2, var)) is None:
            break
        piece = dataclasses.replace(piece, nodes=nodes)
    return _changed(piece, lambda each: operands.placed(each, piece.threads))


def _is_too_large(loop: Loop, threads: int, forward: Measure) -> bool:
    own, temporaries = Measure.of(loop), elements(operands.temporaries(loop))
    # Each product's result is narrowed to an operand of half its size.
    spills = temporaries > 0 and own.sums + 1.5 * temporaries > MOST_REGISTERS * threads
    # A row's statistics come on top of the operands.
    return spills or own.stage_bytes > 1.1 * forward.stage_bytes > 0


def _widened(space: Space, piece: Piece, most: int) -> Piece:
    """The first axis was a loop's, whose steps are short. A product needs both sides long to reuse what it loads."""
    while piece.blocks and (loop := main_loop(piece.nodes)) and 2 * Measure.of(loop).sums <= most:
        var, extent = next(iter(piece.blocks.items()))
        axis = axes.Axes(piece.nodes).along(var)
        is_plenty = (ir.as_int(piece.count) or 2 * ENOUGH_BLOCKS) >= 2 * ENOUGH_BLOCKS
        if axis is None or 2 * axis.size > LARGEST_SIDE or not is_plenty or not _may_overrun(space, piece, axis):
            break
        wider = _with_size(space, piece, axis, 2 * axis.size, ir.ceildiv(extent, 2))
        if wider is None:
            break
        piece = wider
    return piece


def _may_overrun(space: Space, piece: Piece, axis: axes.Axis) -> bool:
    """Whether the steps pair up, or one more would write only beyond the ends of tensors."""
    extent = piece.blocks[axis.var]
    if (ir.as_int(extent) or 1) % 2 == 0:
        return True

    def ends(write: Write) -> bool:
        points = [var for var in write.vars if var in axis.members]
        fits = {axis.var: axis.size, **dict.fromkeys(points, 1)}
        pairs = zip(write.indices, write.out.shape, strict=True)
        return any(linear.terms_of(index) == fits and space.spans(extent, axis.size, size) for index, size in pairs)

    is_summed = any(resize.reduces(node, axis) for node in flow.walk(piece.nodes))
    return not is_summed and all(ends(site.write) for site in flow.sites(piece.nodes))


def _with_size(space: Space, piece: Piece, axis: axes.Axis, size: int, extent: ir.Expr) -> Piece | None:
    var = space.count(ir.Var(axis.var.name), extent)
    nodes = resize.resized(space, piece.nodes, axis, size, var)
    return None if nodes is None else piece.with_axis(axis.var, var, extent, nodes)


def for_streaming(space: Space, piece: Piece) -> Piece:
    """What is left of a launch without its products holds tiles that are too large for work that waits on memory."""
    piece = dataclasses.replace(piece, nodes=operands.out_of_shared(piece.nodes))
    tiles = [tile for node in piece.nodes for tile in node.defines]
    if not tiles or any(isinstance(node, Loop | flow.Product) for node in piece.nodes):
        return piece
    largest, found = max(tiles, key=lambda tile: elements([tile])), axes.Axes(piece.nodes)
    for axis in filter(None, map(found.along, piece.blocks)):
        parts = 1
        while elements([largest]) > STREAMING_SHARE * piece.threads * parts and axis.size % (4 * parts) == 0:
            parts *= 2
        if parts > 1 and axis.dimensions(largest) == [0]:
            return _with_size(space, piece, axis, axis.size // parts, piece.blocks[axis.var] * parts) or piece
    return piece
