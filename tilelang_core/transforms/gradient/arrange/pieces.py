"""Cuts a reverse sweep into the launches that do it."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import exchange, merge, sizes, walk
from tilelang_core.transforms.gradient.arrange.handover import Handover, can_hand_over
from tilelang_core.transforms.gradient.arrange.piece import Piece, products_in
from tilelang_core.transforms.gradient.flow import Flow, Loop, Write
from tilelang_core.transforms.gradient.space import Space


def arranged(space: Space, whole: Piece, forward: Flow, deterministic: bool) -> list[Piece]:
    """They run in order. In all of them, a write that adds to a tensor still stands for adding to its gradient."""
    whole = dataclasses.replace(whole, nodes=flow.pruned(merge.merged(whole.nodes)))
    handover = Handover(space, whole.nodes)
    moved: list[Write] = []
    exchanged: list[Piece] = []
    for loop in whole.nodes:
        if isinstance(loop, Loop) and not loop.is_branch and loop.var.dtype == ir.INT32:
            for writes, piece in exchange.Exchange(space, handover, loop, whole.threads).pieces():
                moved += writes
                exchanged.append(piece)
    if not exchanged:
        return walk.walked(space, whole, deterministic)

    loops = (node for node in flow.walk(forward) if isinstance(node, Loop) and products_in(node.body))
    measure = max(map(sizes.Measure.of, loops), default=sizes.Measure(0, 0))
    head, tail = _cut(handover, flow.pruned(exchange.without(whole.nodes, moved), handover.places))
    first = sizes.for_streaming(space, Piece(flow.pruned(handover.with_stores(head)), whole.blocks, whole.threads))
    second = sizes.for_products(space, Piece(flow.pruned(tail), whole.blocks, whole.threads), measure)
    exchanged = [sizes.for_products(space, piece, measure) for piece in exchanged]
    exchanged = exchanged if deterministic else [walk.spread(space, piece) for piece in exchanged]
    pieces = (*walk.walked(space, first, deterministic), second, *exchanged)
    return [piece for piece in pieces if any(flow.sites(piece.nodes))]


def _cut(handover: Handover, nodes: Flow) -> tuple[Flow, Flow]:
    """What has handed its tiles over anyway ends a launch, so that the last loop starts with loads alone."""
    loops = [position for position, node in enumerate(nodes) if isinstance(node, Loop) and products_in(node.body)]
    if not loops:
        return nodes, ()
    head, tail = nodes[: loops[-1]], nodes[loops[-1] :]
    hands_over = any(tile in handover.places for node in tail for tile in node.defines)
    if hands_over or not all(map(can_hand_over, handover.needed_by(tail))):
        return nodes, ()
    return head, handover.with_inputs(tail)
