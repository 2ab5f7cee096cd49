"""Chooses how many blocks share a sum: enough to fill the chip, and few enough that their atomics do not matter."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import sums
from tilelang_core.transforms.gradient.arrange.handover import Handover
from tilelang_core.transforms.gradient.arrange.piece import Piece, elements, products_in
from tilelang_core.transforms.gradient.build import At, Builder
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Points, Write, is_tensor
from tilelang_core.transforms.gradient.simplify import simplified
from tilelang_core.transforms.gradient.space import Space

STREAMING_BLOCKS = 512
"""Blocks that wait on memory share cores, and must come in several rounds to end together."""
BLOCKS_TO_MULTIPLY = 128
MOST_TURNS = 64
FEWEST_TURNS = 8
STAGES = 3
_THREADS, _SHARE = 256, 16
"""So many threads do best, where each then holds at most so many elements of a tile."""
_MOST_SUM_REGISTERS = 64
_MOST_STAGE_BYTES = 32 << 10
_ANY_POINT = (ir.Var("i"), ir.Var("j"))


def walked(space: Space, piece: Piece, deterministic: bool) -> list[Piece]:
    """Where all blocks along an axis add to the same elements, as for a norm's gain, each takes several turns."""
    if products_in(piece.nodes):
        return [piece]
    turns = ir.binary("min", ir.binary("max", piece.count // STREAMING_BLOCKS, 1), MOST_TURNS)
    for var, extent in piece.blocks.items():
        steady = [site.write for site in flow.sites(piece.nodes) if sums.is_steady(site, var)]
        size = sum(ir.as_int(ir.product(write.extents)) or 0 for write in steady)
        is_short = (ir.as_int(extent) or FEWEST_TURNS) < FEWEST_TURNS
        if steady and turns is not ir.ONE and not is_short and size <= _MOST_SUM_REGISTERS * piece.threads:
            piece = _with_fewer_threads(piece, size)
            body, span = _loaded_first(space, piece.nodes, var), steady[0].span
            part, count, loop = _in_parts(space, Loop(var, extent, (), body, STAGES, span=span), turns)
            piece = piece.with_axis(var, part, count, simplified(sums.summed_once(space, loop), final=True))
            return _added_in_order(space, piece, part) if deterministic else [piece]
    return [piece]


def _with_fewer_threads(piece: Piece, sums: int) -> Piece:
    """A block goes through its rows one after another, and every thread waits at each row's reductions."""
    largest = max((elements([tile]) for node in flow.walk(piece.nodes) for tile in node.defines), default=0)
    fits = largest <= _SHARE * _THREADS and sums <= _MOST_SUM_REGISTERS * _THREADS
    return dataclasses.replace(piece, threads=min(piece.threads, _THREADS)) if fits else piece


def _added_in_order(space: Space, piece: Piece, part: ir.Var) -> list[Piece]:
    """Each block stores its sums, and a later launch adds those up."""
    handover, result = Handover(space.with_blocks(piece.blocks), piece.nodes), list[Piece]()
    totals = [node for node in piece.nodes if isinstance(node, Write) and is_tensor(node.out)]
    others = {var: extent for var, extent in piece.blocks.items() if var is not part}
    for write in totals:
        loop = Loop(part, piece.blocks[part], (), handover.with_inputs((write,), ir.SHARED), STAGES, span=write.span)
        result.append(Piece(simplified(sums.summed_once(space, loop), final=True), others, piece.threads))
    nodes = handover.with_stores(node for node in piece.nodes if node not in totals)
    return [dataclasses.replace(piece, nodes=nodes), *result]


def spread(space: Space, piece: Piece) -> Piece:
    """Where a few blocks would each go through a long loop that only sums, more share it."""
    loop = next((node for node in piece.nodes if isinstance(node, Loop)), None)
    count = ir.as_int(piece.count)
    wanted = BLOCKS_TO_MULTIPLY if products_in(piece.nodes) else STREAMING_BLOCKS
    if loop is None or count is None or not 0 < 2 * count <= wanted or loop.start is not ir.ZERO:
        return piece
    if not space.is_host(loop.extent):
        return piece
    turns = ir.binary("max", ir.ceildiv(loop.extent, wanted // count), FEWEST_TURNS)
    part, parts, shorter = _in_parts(space, loop, turns)
    if (ir.as_int(parts) or 2) < 2:
        return piece
    nodes = tuple(shorter if node is loop else node for node in piece.nodes)
    return Piece(nodes, {**piece.blocks, part: parts}, piece.threads)


def _in_parts(space: Space, loop: Loop, turns: ir.Expr) -> tuple[ir.Var, ir.Expr, Loop]:
    count = ir.ceildiv(loop.extent, turns)
    part = space.count(ir.Var("part"), count)
    is_even = ir.as_int(loop.extent % turns) == 0
    stop = part * turns + turns if is_even else ir.binary("min", part * turns + turns, loop.extent)
    return part, count, dataclasses.replace(loop, start=part * turns, extent=stop, part=part)


def _loaded_first(space: Space, nodes: Flow, turn: ir.Var) -> Flow:
    """Reads each box of a tensor into a tile at the start, so that it can be loaded ahead, or once for all turns."""
    build, result, room = Builder(space), list[Node](), _MOST_STAGE_BYTES
    tapes = flow.tapes_in(nodes)
    boxes: dict[tuple[ir.Expr, ...], ir.Buffer] = {}
    for node in nodes:
        names: dict[ir.Expr, ir.Expr] = {}
        for load, points in _boxes_in(node):
            key = (_at(load, points, _ANY_POINT[: len(points)]), *points.values())
            moves = turn in ir.vars_in(load)
            memory = ir.SHARED if moves else ir.FRAGMENT
            tile = flow.tile(load.buffer.name.lower(), points.values(), load.dtype, memory)
            size = moves * elements([tile]) * load.dtype.bytes
            if key not in boxes and size <= room and load.buffer not in tapes:
                build.span, room = node.span, room - size
                boxes[key] = build.define(tile, functools.partial(_at, load, points))
            if key in boxes:
                names[load] = boxes[key][tuple(points)]
        result += flow.renamed((node,), names)
    return (*build.nodes, *result)


def _boxes_in(node: Node) -> Iterator[tuple[ir.Load, Points]]:
    """Its loads from tensors, each with the points that it depends on."""
    if isinstance(node, Write) and ir.is_constant(node.extents):
        for load in ir.loads_in(node.value):
            points = {var: extent for var, extent in node.points.items() if var in ir.vars_in(load)}
            is_box = 0 < len(points) <= len(_ANY_POINT) and not ir.loads_in(load.indices)
            if is_box and is_tensor(load.buffer) and load.dtype.bits >= 8:
                yield load, points


def _at(load: ir.Load, points: Points, at: At) -> ir.Expr:
    return ir.substitute(load, dict(zip(points, at, strict=True)))
