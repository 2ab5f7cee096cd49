"""Decides which store to an element of a tensor gets that element's gradient: only the last, and only one.

Usually the indices show that no two stores meet. Otherwise each store gets a number that grows with time, and a launch
of its own finds the greatest at each element. That also shows which elements keep their old values.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow, rules, whole_tensors
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Site, Underivable, Value, Write
from tilelang_core.transforms.gradient.space import Space


def _counters(space: Space, site: Site) -> dict[ir.Var, ir.Expr]:
    """The indices of its blocks and loops, with their extents. A loop that blocks share out counts as one."""
    loops = {
        each.var: each.extent if each.part is None else space.extents[each.var]
        for each in site.loops
        if not each.is_branch
    }
    parts = {each.part for each in site.loops}
    return {var: extent for var, extent in space.blocks.items() if var not in parts} | loops


def is_exclusive(space: Space, site: Site) -> bool:
    """Whether no two of its points, iterations or blocks reach one element."""
    write = site.write
    outer = _counters(space, site)
    guard = ir.all_of([write.guard, *(loop.extent for loop in site.loops if loop.is_branch)])
    may_repeat = write.out.base is not None and write.out.strides is not None
    return not may_repeat and space.determined(write.indices, write.vars, outer, guard) == {*outer, *write.vars}


def are_exclusive(sites: Sequence[tuple[Space, Site]]) -> bool:
    """Whether each is, and a constant index sets them apart, as with the queries, keys and values of one tensor."""

    def are_apart(one: Write, other: Write) -> bool:
        pairs = zip(one.indices, other.indices, strict=False)
        return one.out is other.out and any(
            a is not b and ir.is_constant((a, b)) and ir.as_int(a) != ir.as_int(b) for a, b in pairs
        )

    pairs = itertools.combinations((site.write for _, site in sites), 2)
    return all(is_exclusive(*each) for each in sites) and all(are_apart(*pair) for pair in pairs)


def is_complete(space: Space, site: Site) -> bool:
    """Whether it reaches every element."""
    write, out = site.write, site.write.out
    if write.guard is not ir.TRUE or any(
        loop.is_branch or (loop.start is not ir.ZERO and loop.part is None) for loop in site.loops
    ):
        return False
    points = _counters(space, site) | write.points
    is_whole = out.base is None or (out.strides is None and out.size is out.storage.size)
    return is_whole and space.covers(write.indices, out.shape, points)


class Owners:
    def __init__(self, space: Space, nodes: Flow, active: Collection[Value]) -> None:
        self.space, self.nodes = space, nodes
        self.replaced: set[ir.Buffer] = set()
        """The tensors in which nothing of the old contents is left."""
        self.tables: dict[ir.Buffer, ir.Buffer] = {}
        """For a tensor, the number of the last store to each element, or 0."""
        self.numbers: dict[Write, ir.Expr] = {}
        self.lengths: dict[ir.Expr, int] = {}
        """The extents that only data bounds, each with its place in `longest`."""

        by_tensor: dict[ir.Buffer, list[Site]] = {}
        for site in flow.sites(nodes):
            by_tensor.setdefault(site.write.out.storage, []).append(site)
        self.contested = [tensor for tensor, sites in by_tensor.items() if self._needs_table(tensor, sites, active)]
        for site in (site for tensor in self.contested for site in by_tensor[tensor]):
            for extent in (*site.write.extents, *(loop.extent for loop in site.loops if not loop.is_branch)):
                if space.most(extent) is None:
                    self.lengths.setdefault(extent, len(self.lengths))
        self.longest = ir.Buffer("longest", (ir.as_expr(len(self.lengths)),), ir.INT64, ir.GLOBAL)

        self.dtype = ir.INT64
        total = ir.as_int(self._size(nodes) * ir.product(space.blocks.values()))
        if total is not None and total < ir.INT32.largest:
            self.dtype = ir.INT32
        block = ir.flatten([ir.cast(var, self.dtype) for var in space.blocks], list(space.blocks.values()))
        self._number(nodes, ir.cast(block, self.dtype) * self._size(nodes) + 1)
        self.tables = {each: whole_tensors.dense(f"{each.name}_writer", each, self.dtype) for each in self.contested}

    def _needs_table(self, tensor: ir.Buffer, sites: list[Site], active: Collection[Value]) -> bool:
        is_active = tensor in active or any(rules.active_parts(site.write.value, active) for site in sites)
        for write in (site.write for site in sites if is_active):
            if write.op not in ("set", "add"):
                raise Underivable(f"an atomic {write.op} does not tell which block's value won", write.span)
            if write.out.base and (write.out.dtype != tensor.dtype or tensor.strides):
                raise Underivable(f"{write.out.name} is a view with another type, or of a strided tensor", write.span)
        if not is_active or all(site.write.op == "add" for site in sites):
            return False
        is_clear = len(sites) == 1 and is_exclusive(self.space, sites[0])
        if is_clear and (tensor not in active or is_complete(self.space, sites[0])):
            self.replaced.add(tensor)
        return tensor not in self.replaced

    def _count(self, extent: ir.Expr) -> ir.Expr:
        most = self.space.most(extent)
        return ir.cast(self.longest[self.lengths[extent]] if most is None else most, self.dtype)

    def _size(self, nodes: Flow) -> ir.Expr:
        """How many numbers one run of `nodes` may take."""
        total: ir.Expr = ir.Const(0, self.dtype)
        for site in flow.sites(nodes):
            if site.write.out.storage in self.contested:
                count: ir.Expr = ir.Const(1, self.dtype)
                for extent in (*site.write.extents, *(loop.extent for loop in site.loops if not loop.is_branch)):
                    count *= self._count(extent)
                total += count
        return total

    def _number(self, nodes: Flow, start: ir.Expr) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                step = 0 if node.is_branch else ir.cast(node.var, self.dtype) * self._size(node.body)
                self._number(node.body, start + step)
            elif isinstance(node, Write) and node.out.storage in self.contested:
                point = [ir.cast(var, self.dtype) for var in node.vars]
                self.numbers[node] = start + ir.cast(
                    ir.flatten(point, list(map(self._count, node.extents))), self.dtype
                )
            start += self._size((node,))

    def counts(self, write: Write) -> ir.Expr:
        """Whether what it writes is still there at the end of the launch."""
        if write not in self.numbers:
            return ir.TRUE
        last = whole_tensors.seen_as(self.tables[write.out.storage], write.out)[write.indices]
        return ir.equal(last, self.numbers[write]) if write.op == "set" else last < self.numbers[write]

    def workspaces(self) -> list[ir.Buffer]:
        """They must start at zero."""
        return [*self.tables.values(), *([self.longest] if self.lengths else [])]

    def flows(self) -> Iterator[Flow]:
        """The launches that fill the tables."""
        if self.lengths:
            yield self._measuring(self.nodes)
        if self.tables:
            yield self._claiming(self.nodes)

    def _measuring(self, nodes: Flow) -> Flow:
        result: list[Node] = []
        for node in nodes:
            extents = (node.extent,) if isinstance(node, Loop) else node.extents if isinstance(node, Write) else ()
            for extent in filter(self.lengths.__contains__, extents):
                at = (ir.as_expr(self.lengths[extent]),)
                result.append(Write(self.longest, at, ir.cast(extent, ir.INT64), (), (), "max", span=node.span))
            if isinstance(node, Loop):
                result.append(dataclasses.replace(node, body=self._measuring(node.body)))
            elif node.defines:
                result.append(node)
        return tuple(result)

    def _claiming(self, nodes: Flow) -> Flow:
        def claim(write: Write) -> Iterator[Node]:
            if write in self.numbers and write.op == "set":
                table = whole_tensors.seen_as(self.tables[write.out.storage], write.out)
                yield dataclasses.replace(write, out=table, value=self.numbers[write], op="max")

        return flow.map_effects(nodes, claim)
