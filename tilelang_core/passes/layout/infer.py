"""Gives every fragment and every `Parallel` loop a layout.

Needs gemms with instructions, and all other work on fragments as `Parallel` loops of constant extents. Leaves no
view of a fragment. Where layouts disagree, the next pass converts between them.

Instructions and the author fix some layouts (`seeds.py`). Loops pass them on, the largest loop first, so that a row
statistic follows its tile and not the other way round. Where nothing is fixed, the largest loop left takes a layout
that coalesces (`coalesce.py`), and passes that on.

    gemm(q, k, s)                   # fixes s
    parallel(i, j):                 # takes the layout of s
        accumulate(m[i], s[i, j])   # m gets it without j: all threads that hold a part of row i have a replica
    parallel(i):                    # takes the layout of m
        scale[i] = exp(m[i])        # and so does scale
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.analysis import ownership, thread_groups
from tilelang_core.analysis.ownership import Touch
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, THREAD, Layout
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import coalesce, fragment_views
from tilelang_core.passes.layout.seeds import Seeds, find_seeds

_SMALL = 32
"""A fragment of up to this many elements is cheap for every thread to hold."""


def lay_out(ctx: Context, body: ir.Block) -> ir.Block:
    body, seeds = find_seeds(ctx, body)
    body = fragment_views.see_through_views(ctx, body)
    while True:
        inference = _Inference(ctx, body, seeds)
        inference.run()
        replicated = inference.sums_to_replicate()
        if not replicated:
            return inference.stamp(body)
        seeds.update(replicated)


@dataclass(eq=False)
class _Site:
    """A `Parallel` loop, with its threads, its accesses to fragments, and its layout once that is known."""

    loop: ir.Parallel
    team: Threads
    touches: list[Touch]
    layout: Layout | None = None

    @property
    def size(self) -> int:
        return math.prod(ir.as_ints(self.loop.extents))

    @property
    def transposes(self) -> bool:
        """Whether two of its fragments have their last two dimensions the other way round."""
        pairs = {
            touch.indices[-2:] for touch in self.touches if len(set(touch.indices[-2:]) & set(self.loop.vars)) == 2
        }
        return any(pair[::-1] in pairs for pair in pairs)

    @property
    def fragments(self) -> list[ir.Buffer]:
        return list(dict.fromkeys(touch.fragment for touch in self.touches))

    @property
    def broadcast(self) -> set[ir.Buffer]:
        """The fragments that are as large as the loop, although several of its iterations read one element."""
        reads = (touch for touch in self.touches if not touch.writes and math.prod(touch.fragment.dims) == self.size)
        return {touch.fragment for touch in reads if not ir.vars_in(touch.indices) >= set(self.loop.vars)}


class _Inference:
    """One attempt to lay out a body from some seeds. No decision is taken back."""

    def __init__(self, ctx: Context, body: ir.Block, seeds: Seeds) -> None:
        self.ctx = ctx
        self.layouts = dict(seeds)
        self.sites = [
            _Site(stmt, team, ownership.touches(stmt)) for stmt, team in ctx.walk(body) if isinstance(stmt, ir.Parallel)
        ]
        self.sites.sort(key=lambda site: -site.size)
        # The sites that may have a layout to inherit, as a heap of their positions, so that large ones go first.
        self.worklist = list(range(len(self.sites)))

        # The positions of the sites that touch each fragment.
        self.users: dict[ir.Buffer, list[int]] = defaultdict(list)
        # The dimensions that some loop indexes without its own variables. They are best kept whole in each thread.
        self.unshared: dict[ir.Buffer, set[int]] = defaultdict(set)
        # The fragments that are accumulated into. Only a loop that does so may decide their layout.
        self.sums: set[ir.Buffer] = set()
        for position, site in enumerate(self.sites):
            for fragment in site.fragments:
                self.users[fragment].append(position)
            for touch in site.touches:
                if touch.accumulates:
                    self.sums.add(touch.fragment)
                for dim, index in enumerate(touch.indices):
                    if ir.vars_in(index).isdisjoint(site.loop.vars) and touch.fragment.dims[dim] > 1:
                        self.unshared[touch.fragment].add(dim)

        # The fragments that are used outside `Parallel` loops, each with the first team that does so.
        self.used_outside: dict[ir.Buffer, Threads] = {}
        for stmt, team in thread_groups.thread_level(ctx, body):
            for region, _ in ir.own_accesses(stmt):
                if region.buffer.memory == ir.FRAGMENT:
                    self.used_outside.setdefault(region.buffer, team)

    def run(self) -> None:
        for site in self.sites:
            mapping = site.loop.thread_map
            if mapping and (layout := ownership.user_layout(mapping, ir.as_ints(site.loop.extents), site.team)):
                self.set_loop(site, layout)
        # A loop cannot follow the layout of a fragment that it broadcasts, so it chooses first.
        for site in sorted(self.sites, key=lambda site: (-site.size, not site.broadcast)):
            self.propagate()
            if site.layout is None:
                self.choose_for_loop(site)
        for fragment in (*self.users, *self.used_outside):
            if fragment not in self.layouts:
                self.choose_for_fragment(fragment)

    def sums_to_replicate(self) -> Seeds:
        """Where threads contribute to elements that they do not hold, each needs a whole partial result."""
        replicated: Seeds = {}
        for site in self.sites:
            assert site.layout is not None
            for touch in site.touches:
                if touch.accumulates and not self.is_local(site, site.layout, touch):
                    replicated[touch.fragment] = Layout.replicated(touch.fragment.dims, site.team.size)
        return replicated

    def stamp(self, body: ir.Block) -> ir.Block:
        """Writes the layouts into the IR."""
        loop_layouts = {site.loop.vars: site.layout for site in self.sites}

        def stamp_loop(stmt: ir.Stmt) -> ir.Stmt | None:
            return dataclasses.replace(stmt, layout=loop_layouts[stmt.vars]) if isinstance(stmt, ir.Parallel) else None

        fragments = {buffer: dataclasses.replace(buffer, layout=layout) for buffer, layout in self.layouts.items()}
        return ir.replace_buffers(ir.rewrite(body, stmt=stamp_loop), fragments)

    # Passing layouts on

    def set_fragment(self, fragment: ir.Buffer, layout: Layout) -> None:
        self.layouts[fragment] = layout
        for position in self.users[fragment]:
            heapq.heappush(self.worklist, position)

    def set_loop(self, site: _Site, layout: Layout) -> None:
        """Also lays out the loop's fragments that are still free, so that threads hold what they touch."""
        site.layout = layout
        for touch in site.touches:
            may_decide = touch.fragment not in self.layouts and (touch.accumulates or touch.fragment not in self.sums)
            if may_decide and (held := ownership.fragment_layout(self.ctx, site.loop, layout, site.team, touch)):
                self.set_fragment(touch.fragment, held)

    def propagate(self) -> None:
        while self.worklist:
            site = self.sites[heapq.heappop(self.worklist)]
            if site.layout is None and (layout := self.inherited_layout(site)):
                self.set_loop(site, layout)

    def inherited_layout(self, site: _Site) -> Layout | None:
        """Of the layouts that the loop's fragments suggest, the one that leaves the least to convert."""
        known = [touch for touch in site.touches if touch.fragment in self.layouts]
        offers: list[Layout] = []
        for touch in known:
            held = self.layouts[touch.fragment]
            # Any layout can read a replicated fragment, and following it would have every thread run every point.
            if not touch.writes and site.size > _SMALL and ownership.is_replicated(held):
                continue
            offer = ownership.loop_layout(self.ctx, site.loop, touch, held)
            if offer and offer not in offers:
                offers.append(offer)
        return self.cheapest(site, offers) if offers else None

    def cheapest(self, site: _Site, offers: list[Layout]) -> Layout:
        """The first of those that leave the least to convert."""
        known = [touch for touch in site.touches if touch.fragment in self.layouts]

        def elements_to_convert(layout: Layout) -> int:
            remote = [touch for touch in known if not self.is_local(site, layout, touch)]
            # What is written goes there and back.
            return sum(math.prod(touch.fragment.dims) * (2 if touch.writes else 1) for touch in remote)

        return min(offers, key=elements_to_convert) if len(offers) > 1 else offers[0]

    def is_local(self, site: _Site, layout: Layout, touch: Touch) -> bool:
        return ownership.is_local(self.ctx, site.loop, layout, site.team, touch, self.layouts[touch.fragment])

    # Choosing, where there is nothing to inherit

    def choose_for_loop(self, site: _Site) -> None:
        coalesced = self.coalesced_layout(site)
        for touch in site.touches:
            if self.goes_before_loop(site, coalesced, touch):
                self.choose_for_fragment(touch.fragment)
        offers = [coalesced, *self.extended_layouts(site, coalesced.slots)]
        self.set_loop(site, self.inherited_layout(site) or self.cheapest(site, offers))

    def extended_layouts(self, site: _Site, slots: int) -> list[Layout]:
        """Those that follow a fragment along some dimensions, and give each thread all of the others."""
        extents = ir.as_ints(site.loop.extents)
        found: list[Layout] = []
        for touch in site.touches:
            if (held := self.layouts.get(touch.fragment)) is None or held.copies > 1:
                continue
            dims = [touch.indices.index(var) if var in touch.indices else None for var in site.loop.vars]
            followed = held.select(dims)
            others = [(extents[axis], axis, 1) for axis in reversed(range(len(dims))) if dims[axis] is None]
            layout = Layout.registers(extents, followed.spec(THREAD), [*followed.spec(SLOT), *others])
            if layout.is_valid and layout.threads == site.team.size and layout.slots <= slots:
                found.append(layout)
        return found

    def goes_before_loop(self, site: _Site, layout: Layout, touch: Touch) -> bool:
        """Whether a free fragment is better laid out by itself, for the loop to follow, than after `layout`."""
        fragment = touch.fragment
        if fragment in self.layouts or fragment in self.sums:
            return False
        size = math.prod(fragment.dims)
        # No loop could pass a layout to it.
        only_in_parts = all(self.sites[position].size < size for position in self.users[fragment])
        if only_in_parts and not ownership.fragment_layout(self.ctx, site.loop, layout, site.team, touch):
            return True
        # Every thread will want to read it.
        return fragment in self.used_outside and max(size, site.size) <= _SMALL

    def choose_for_fragment(self, fragment: ir.Buffer) -> None:
        users = self.users[fragment]
        team = self.sites[users[0]].team if users else self.used_outside[fragment]
        if math.prod(fragment.dims) <= _SMALL:
            layout = Layout.replicated(fragment.dims, team.size)
        else:
            layout = coalesce.spread_layout(self.ctx, fragment.dims, team, self.unshared[fragment])
        self.set_fragment(fragment, layout)

    def coalesced_layout(self, site: _Site) -> Layout:
        """The layout that suits this loop and those that are likely to inherit it."""
        connected = self.connected(site)
        heirs = [other for other in connected if other.loop.extents == site.loop.extents]
        unshared: set[int] = set()
        for heir in heirs:
            for touch in heir.touches:
                for dim in self.unshared[touch.fragment]:
                    if touch.indices[dim] in heir.loop.vars:
                        unshared.add(heir.loop.vars.index(touch.indices[dim]))
        transposed = any(other.transposes for other in connected)
        loops = [loop for other in connected if (loop := _with_extents(other.loop, site.loop.extents))]
        return coalesce.loop_layout(self.ctx, loops, site.team, unshared, transposed)

    def connected(self, site: _Site) -> list[_Site]:
        """`site`, and the loops without a layout that fragments connect to it."""
        found = [site]
        seen = site.broadcast
        for member in found:  # It grows as we go.
            for fragment in member.fragments:
                if fragment not in seen:
                    seen.add(fragment)
                    users = (self.sites[position] for position in self.users[fragment])
                    found += [user for user in users if user.layout is None and user not in found]
        return found


def _with_extents(loop: ir.Parallel, extents: tuple[ir.Expr, ...]) -> ir.Parallel | None:
    """The loop with these extents, if its own differ only in dimensions of 1."""
    if loop.extents == extents:
        return loop
    moving = [(var, extent) for var, extent in zip(loop.vars, loop.extents, strict=True) if extent is not ir.ONE]
    if [extent for _, extent in moving] != [extent for extent in extents if extent is not ir.ONE]:
        return None
    own = (var for var, _ in moving)
    variables = tuple(ir.Var("i") if extent is ir.ONE else next(own) for extent in extents)
    return dataclasses.replace(loop, vars=variables, extents=extents)
