"""Turns, places and orders the operands of a loop's products as matrix units want them.

A left operand can stay in registers, unless it is transposed. So where a loop computes a tile and then multiplies by
its transpose, it computes the transpose instead: (a @ b)ᵀ is bᵀ @ aᵀ, and elementwise work does not care.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange.piece import products_in
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Product, Write, is_tensor, with_tiles

THREADS_PER_ROW = 2
"""Products are shared out by rows only if no more threads than this come to a row."""


def _computed(loop: Loop) -> dict[ir.Buffer, Node]:
    """The tiles that go through the products of one iteration, and owe nothing to the iterations before."""
    lasting: set[flow.Value] = {tile for each in loop.carried for tile in (each.inner, each.init)}
    for node in loop.body:
        is_whole = isinstance(node, Product) or (isinstance(node, Write) and node.is_dense)
        if not is_whole or not node.uses.isdisjoint(lasting):
            lasting.update(node.defines)
    own = {tile: node for node in loop.body for tile in node.defines if tile not in lasting}
    for each in loop.carried:
        own.pop(each.next, None)
    # A product may start from a mask or a bias.
    starts = {node.old for node in own.values() if isinstance(node, Product)}
    found: dict[ir.Buffer, Node] = {}
    for tile, node in own.items():
        if isinstance(node, Product) or tile in starts or not node.uses.isdisjoint(found):
            found[tile] = node
    return found


def temporaries(loop: Loop) -> list[ir.Buffer]:
    """The results of products that are needed only within an iteration."""
    products = {tile: node for tile, node in _computed(loop).items() if isinstance(node, Product)}
    return [tile for tile, node in products.items() if node.old not in products]


def turned(loop: Loop) -> Loop:
    computed, products = _computed(loop), products_in(loop.body)
    tiles = {tile for tile in computed if len(tile.shape) == 2}
    lefts = [each for each in products if each.a.buffer in tiles]
    if not lefts or not all(each.transpose_a for each in lefts) or not _are_plain(loop, tiles):
        return loop
    names = {tile: dataclasses.replace(tile, shape=tile.shape[::-1]) for tile in tiles}

    def load(part: ir.Expr) -> ir.Expr | None:
        return names[part.buffer][part.indices[::-1]] if isinstance(part, ir.Load) and part.buffer in names else None

    def operand(region: ir.Region, transposed: bool) -> tuple[ir.Region, bool]:
        return (
            (ir.Region.whole(names[region.buffer]), not transposed) if region.buffer in names else (region, transposed)
        )

    def turn(node: Node) -> Node:
        if isinstance(node, Product):
            (a, flip_a), (b, flip_b) = operand(node.a, node.transpose_a), operand(node.b, node.transpose_b)
            if node.out in names:
                a, b, flip_a, flip_b = b, a, not flip_b, not flip_a
            node = dataclasses.replace(node, a=a, b=b, transpose_a=flip_a, transpose_b=flip_b)
        elif isinstance(node, Write):
            node = flow.map_operands(node, lambda operands: ir.rewrite(operands, expr=load))
            assert isinstance(node, Write)
            if node.out in names:
                back: dict[str, Any] = {name: getattr(node, name)[::-1] for name in ("indices", "vars", "extents")}
                node = dataclasses.replace(node, **back)
        return node if isinstance(node, Loop) else with_tiles(node, names)

    return dataclasses.replace(loop, body=tuple(map(turn, loop.body)))


def _are_plain(loop: Loop, tiles: set[ir.Buffer]) -> bool:
    """Whether only writes and whole products of the loop's own body touch them, and update only one another."""
    for node in loop.body:
        if tiles.isdisjoint((*node.uses, *node.defines)):
            continue
        if not isinstance(node, Write | Product) or (
            node.old is not None and (node.old in tiles) != (node.out in tiles)
        ):
            return False
        if isinstance(node, Product) and not all(each.is_whole and len(each.extents) == 2 for each in (node.a, node.b)):
            return False
    return True


def placed(loop: Loop, threads: int) -> Loop:
    """Left operands stay in registers. Products start as early as they can, apart from those that only accumulate."""
    computed, products = _computed(loop), products_in(loop.body)
    lefts = {each.a.buffer for each in products if not each.transpose_a and each.a.buffer in computed}
    lefts -= {each.b.buffer for each in products} | {each.a.buffer for each in products if each.transpose_a}
    rows = min((ir.as_int(each.out.shape[0]) or 0 for each in products), default=0)
    if not lefts or rows * THREADS_PER_ROW < threads or flow.tapes_in(loop.body) or not _are_plain(loop, lefts):
        return loop
    names = {tile: dataclasses.replace(tile, memory=ir.FRAGMENT) for tile in lefts}
    body = [node if isinstance(node, Loop) else with_tiles(node, names) for node in loop.body]
    body = [dataclasses.replace(node, policy="rows") if isinstance(node, Product) else node for node in body]

    needed = set().union(*(node.uses for node in body))
    ranks: dict[Any, int] = {}
    for node in body:
        own = (3 if node.out not in needed else 1) if isinstance(node, Product) else 0 if node.defines else 2
        after = max((ranks.get(each, 0) for each in node.uses), default=0)
        ranks |= dict.fromkeys((node, *node.defines), max(own, 2 if after else 0))
    return dataclasses.replace(loop, body=tuple(sorted(body, key=ranks.__getitem__)))


def out_of_shared(nodes: Flow) -> Flow:
    """Tiles that are only made and stored need no shared memory, now that their products are in other launches."""
    made = {node.out for node in nodes if isinstance(node, Write) and node.is_dense and node.out.memory == ir.SHARED}
    for node in nodes:
        if not (isinstance(node, Write) and is_tensor(node.out) and node.op == "set"):
            made -= node.uses
    names = {tile: dataclasses.replace(tile, memory=ir.FRAGMENT) for tile in made}
    return tuple(node if isinstance(node, Loop) else with_tiles(node, names) for node in nodes)
