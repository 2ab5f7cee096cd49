"""Joins what a block adds to the same elements of a tensor, so that a gradient can be stored and needs no atomics.

A kernel that reads a tensor twice, as one that goes through a long row in two passes does, has two such writes.
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import linear
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Write, is_tensor, with_tiles


def merged(nodes: Flow) -> Flow:
    """Tiles never change, so the earlier write can always wait for the later."""
    result: list[Node] = []
    for node in nodes:
        for position, earlier in reversed(list(enumerate(result))):
            if isinstance(node, Loop) and isinstance(earlier, Loop):
                result[position], node = _moved_on(earlier, node)
            elif isinstance(node, Write) and isinstance(earlier, Write) and _are_twins(earlier, node, {}):
                value = ir.substitute(earlier.value, dict(zip(earlier.vars, node.vars, strict=True)))
                node = dataclasses.replace(node, value=value + node.value)
                del result[position]
        result.append(dataclasses.replace(node, body=merged(node.body)) if isinstance(node, Loop) else node)
    return tuple(result)


def _are_twins(earlier: Write, later: Write, names: dict[ir.Expr, ir.Expr]) -> bool:
    """Whether each point of one adds to the same element as that point of the other."""
    are_sums = all(each.op == "add" and each.guard is ir.TRUE and is_tensor(each.out) for each in (earlier, later))
    if not are_sums or earlier.out is not later.out or earlier.extents != later.extents:
        return False
    indices = ir.substitute(earlier.indices, names | dict(zip(earlier.vars, later.vars, strict=True)))
    return list(map(linear.terms_of, indices)) == list(map(linear.terms_of, later.indices))


def _moved_on(earlier: Loop, later: Loop) -> tuple[Loop, Loop]:
    """Moves elementwise writes, with their work, to a later loop of the same length that has their twins."""
    if earlier.is_branch or earlier.extent is not later.extent:
        return earlier, later
    names: dict[ir.Expr, ir.Expr] = {earlier.var: later.var}
    for write in [node for node in earlier.body if isinstance(node, Write)]:
        if not any(isinstance(twin, Write) and _are_twins(write, twin, names) for twin in later.body):
            continue
        work = flow.work_for(earlier.body, [write])
        is_free = flow.needs(work).isdisjoint(each.inner for each in earlier.carried)
        if is_free and all(isinstance(node, Write) for node in work):
            # Two loops may define the same tiles.
            fresh = {tile: flow.like(tile) for node in work for tile in node.defines}
            moved = (with_tiles(node, {**names, **fresh}) for node in work)
            later = dataclasses.replace(later, body=(*moved, *later.body))
            earlier = dataclasses.replace(earlier, body=tuple(node for node in earlier.body if node is not write))
    return earlier, later
