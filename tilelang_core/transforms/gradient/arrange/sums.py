"""Keeps in registers what each iteration of a loop adds to the same elements of a tensor, and adds it once."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.build import Builder
from tilelang_core.transforms.gradient.flow import Carried, Flow, Loop, Product, Site, Write, is_tensor
from tilelang_core.transforms.gradient.space import Space


def is_steady(site: Site, *along: ir.Var) -> bool:
    """Whether it adds to the same elements in all iterations of its loops, and for all values of `along`."""
    write = site.write
    if write.op != "add" or not ir.is_constant(write.extents):
        return False
    moves = not ir.vars_in(write.indices).isdisjoint((*along, *(loop.var for loop in site.loops)))
    return not moves and all(is_tensor(load.buffer) for load in ir.loads_in(write.indices))


def summed_once(space: Space, loop: Loop) -> Flow:
    build = Builder(space, loop.span)
    writes = [site.write for site in flow.sites((loop,)) if is_steady(site)]
    zeros = {each: build.zeros(flow.tile(f"d_{each.out.name}", each.extents, each.value.dtype)) for each in writes}
    for write, total in _carry(build, loop, zeros).items():
        build.add(dataclasses.replace(write, value=total[write.vars or (ir.ZERO,)], guard=ir.TRUE))
    return tuple(build.nodes)


def _carry(outside: Builder, loop: Loop, before: Mapping[Write, ir.Buffer]) -> dict[Write, ir.Buffer]:
    """Adds the loop, with a sum in the place of each of these writes. Gives the sums after it."""
    inner = {write: flow.like(total) for write, total in before.items()}
    now, build = dict(inner), Builder(outside.space, loop.span)
    for node in loop.body:
        if isinstance(node, Loop) and (own := [each.write for each in flow.sites(node.body) if each.write in now]):
            now |= _carry(build, node, {write: now[write] for write in own})
        elif isinstance(node, Write) and node in now:
            now[node] = _add(build, node, now[node], loop)
        else:
            build.nodes.append(node)
    carried = {write: Carried(before[write], inner[write], now[write], flow.like(now[write])) for write in before}
    outside.add(dataclasses.replace(loop, carried=(*loop.carried, *carried.values()), body=tuple(build.nodes)))
    return {write: each.result for write, each in carried.items()}


def _add(build: Builder, write: Write, total: ir.Buffer, loop: Loop) -> ir.Buffer:
    at, build.span = write.vars or (ir.ZERO,), write.span
    products = {each.out: each for each in loop.body if isinstance(each, Product)}
    value, chain = write.value, list[Product]()
    link: ir.Buffer | None
    link = value.buffer if isinstance(value, ir.Load) and value.indices == at and write.guard is ir.TRUE else total
    while link is not None and link in products and link.shape == total.shape:
        chain.append(products[link])
        if (link := products[link].old) is None:
            # The products that start from nothing are dropped later, unless something else needs them.
            for product in reversed(chain):
                build.add(dataclasses.replace(product, out=(result := flow.like(total)), old=total))
                total = result
            return total
    return build.update(total, total, at, value, write.points, "add", write.guard)
