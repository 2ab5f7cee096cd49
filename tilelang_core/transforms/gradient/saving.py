"""Has the forward call keep the results of a loop, where running it again would cost more than their bytes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import handover, linear
from tilelang_core.transforms.gradient.arrange.axes import Axes
from tilelang_core.transforms.gradient.arrange.piece import elements, products_in
from tilelang_core.transforms.gradient.build import Builder
from tilelang_core.transforms.gradient.flow import Flow, Loop
from tilelang_core.transforms.gradient.space import Space, State

WORK_PER_BYTE = 128
"""Multiply-adds on a byte of operand that take about as long as storing one byte and loading it again."""
KEPT = "_kept_"
"""It joins the name of a tile and a digest of what it holds, since an attached backward takes tensors by name."""


class Saved(NamedTuple):
    launch: int
    state: State
    place: ir.Region
    """In the author's numbering of blocks. A sweep's own depends on which results have a gradient."""
    store: ir.Copy
    """What the forward launch does after the loop."""


def has_long_loop(launch: ir.Launch) -> bool:
    """A quick test of whether there may be anything to save."""
    return any(isinstance(each, ir.Gemm) for each in ir.walk(s for s in launch.body if isinstance(s, ir.For)))


def worth_saving(program: ir.Program, space: Space, nodes: Flow, launch: int) -> Iterator[Saved]:
    """`nodes` are the reverse sweep, with what it needs of the forward work. A later loop may be all that needs one."""
    axes, live, text = Axes(nodes), set[flow.Value](), ir.show(program)
    for node in reversed(nodes):
        if isinstance(node, Loop) and _pays(space, node, needed := [c for c in node.carried if c.result in live]):
            for number, each in enumerate(needed):
                state = space.states[each.inner]
                digest = hashlib.sha256(repr((text, launch, state.position, number)).encode()).hexdigest()[:6]
                place = handover.place_for(space, axes, each.result, state.buffer.name + KEPT + digest)
                place = _renumbered(space, place)
                yield Saved(launch, state, place, ir.Copy(ir.Region.whole(state.buffer), place, span=node.span))
        else:
            live = flow.needs(flow.pruned((node,), live), live)


def _renumbered(space: Space, place: ir.Region) -> ir.Region:
    """From the sweep's numbering of blocks to the author's, or back."""
    origin = ir.substitute(place.origin, space.mirrored)
    return dataclasses.replace(place, origin=tuple(map(linear.tidied, origin))) if space.mirrored else place


def _pays(space: Space, loop: Loop, needed: Sequence[flow.Carried]) -> bool:
    if not needed or not all(each.inner in space.states and handover.can_hand_over(each.inner) for each in needed):
        return False
    work = sum(
        elements([each.a.buffer]) * (ir.as_int(each.out.shape[1]) or 0) * each.a.buffer.dtype.bits // 8
        for each in products_in(loop.body)
    )
    if not work or any(flow.sites(loop.body)):
        return False
    most = space.most(loop.extent)
    steps = None if most is None else ir.as_int(most)
    size = sum(elements([each.inner]) * each.inner.dtype.bytes for each in needed)
    return steps is None or steps * work >= WORK_PER_BYTE * size


def restored(space: Space, nodes: Flow, saved: Sequence[Saved]) -> Flow:
    """Loads the results of loops that the forward call has kept."""
    places, build = {each.state: _renumbered(space, each.place) for each in saved}, Builder(space)
    for node in nodes:
        if not isinstance(node, Loop):
            build.nodes.append(node)
            continue
        kept = {each: places[state] for each in node.carried if (state := space.states.get(each.inner)) in places}
        carried = (each._replace(result=flow.like(each.result)) if each in kept else each for each in node.carried)
        build.span = node.span
        build.add(dataclasses.replace(node, carried=tuple(carried)))
        for each, place in kept.items():
            build.define(each.result, functools.partial(handover.element, place))
    return flow.pruned(tuple(build.nodes))


def keeping(program: ir.Program, saved: Sequence[Saved]) -> ir.Program:
    """The author's program, which also returns what is saved, after its own results."""

    def with_stores(number: int, launch: ir.Launch) -> ir.Launch:
        body: list[ir.Stmt] = []
        for position, stmt in enumerate(launch.body):
            body += (stmt, *(each.store for each in saved if (each.launch, each.state.position) == (number, position)))
        return dataclasses.replace(launch, body=tuple(body))

    tensors = tuple(each.place.buffer for each in saved)
    return dataclasses.replace(
        program,
        params=(*program.params, *tensors),
        outputs=(*program.outputs, *tensors),
        launches=tuple(with_stores(number, launch) for number, launch in enumerate(program.launches)),
    )
