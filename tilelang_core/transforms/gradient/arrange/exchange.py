"""Exchanges a loop with the axes of the grid along which blocks add to the same elements.

    grid (row):                                grid (step):
        for step:                                  for row, where step is in its range:
            dB[step] += f(row, step)     ->            total += f(row, step)
                                                   dB[step] += total

Blocks then no longer meet. That is how the gradient of a GEMM becomes two GEMMs, and how attention gets a launch for
its keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.arrange import indexing, linear, sums
from tilelang_core.transforms.gradient.arrange.handover import Handover, can_hand_over
from tilelang_core.transforms.gradient.arrange.piece import Piece, products_in
from tilelang_core.transforms.gradient.flow import Flow, Loop, Site, Write
from tilelang_core.transforms.gradient.simplify import simplified
from tilelang_core.transforms.gradient.space import Space

FEWEST_MEETING = 64
"""With fewer blocks to each element and no product to gain from, atomics cost less than a second launch."""
_MOST_SUM_ELEMENTS = 1 << 15
"""What one block keeps in registers."""
_MOST_SUM_COLUMNS = 256
"""Few threads share a row of a product, however many the block has."""


class _Way(NamedTuple):
    shift: ir.Expr
    """What the indices add to the loop's variable, as where a window starts."""
    across: tuple[ir.Var, ...]
    """The axes to sum along."""


class Exchange:
    def __init__(self, space: Space, handover: Handover, loop: Loop, threads: int) -> None:
        self.space, self.handover, self.loop, self.threads = space, handover, loop, threads
        self.blocks: dict[ir.Var, ir.Expr] = {}
        self.digits: dict[ir.Expr, ir.Expr] = {}
        """An axis that is used in groups, as with `head // 4`, becomes two."""
        indices = [part for site in flow.sites(loop.body) for part in ir.parts(site.write.indices)]
        for var, extent in space.blocks.items():
            self._add_axis(var, extent, [part for part in indices if isinstance(part, ir.Op) and part.args[0] is var])

    def _add_axis(self, var: ir.Var, extent: ir.Expr, uses: list[ir.Op]) -> None:
        sizes = (ir.as_int(use.args[1]) for use in uses if use.op in ("floordiv", "floormod"))
        size, count = next(sizes, None), ir.as_int(extent)
        if size is None or count is None or not 1 < size <= count or count % size:
            self.blocks[var] = extent
            return
        low, high = (self.space.count(ir.Var(var.name), ir.as_expr(n)) for n in (size, count // size))
        group = high if size < count else ir.ZERO
        self.blocks |= {low: ir.as_expr(size)} | ({high: ir.as_expr(count // size)} if size < count else {})
        self.digits |= {var % size: low, var // size: group, var: group * size + low}

    def pieces(self) -> Iterator[tuple[list[Write], Piece]]:
        """Each with the writes that it takes over."""
        groups: dict[_Way, list[list[Write]]] = {}
        for site in flow.sites(self.loop.body):
            if (way := self._way(site)) and self._can_leave(flow.work_for(self.loop.body, [site.write]), way):
                own = groups.setdefault(way, [[]])
                if own[-1] and not _fit_together([*own[-1], site.write]):
                    own.append([])
                own[-1].append(site.write)
        for way, own in groups.items():
            for writes in own:
                if piece := self._piece(flow.work_for(self.loop.body, writes), way):
                    yield writes, piece

    def _way(self, site: Site) -> _Way | None:
        step, at = self.loop.var, ir.substitute(site.write.indices, self.digits)
        terms = next((each for each in map(linear.terms_of, at) if each.get(step, 0) > 0), None)
        if terms is None or not sums.is_steady(site) or not _fit_together([site.write]):
            return None
        moving = {part: factor for part, factor in terms.items() if not ir.vars_in(part).isdisjoint(self.blocks)}
        if any(factor % terms[step] or ir.vars_in(part) & {step, *site.write.vars} for part, factor in moving.items()):
            return None
        shift = linear.expression({part: factor // terms[step] for part, factor in moving.items()})
        used = ir.vars_in(list(map(self._unshifter(shift, step), at)))
        across = tuple(var for var in self.blocks if var not in used)
        return _Way(shift, across) if across else None

    def _unshifter(self, shift: ir.Expr, var: ir.Var) -> linear.Changer:
        """Says sums in terms of `var`, which is the loop's variable plus `shift`."""
        step, replacement = self.loop.var, linear.added({var: 1}, linear.terms_of(shift), -1)

        def change(terms: linear.Terms) -> linear.Terms:
            rest = {part: factor for part, factor in terms.items() if part is not step}
            return linear.added(linear.added({}, replacement, terms[step]), rest) if step in terms else terms

        return linear.sum_changer(change)

    def _can_leave(self, work: Flow, way: _Way) -> bool:
        meeting = ir.as_int(ir.product(self.blocks[var] for var in way.across))
        pays = meeting is None or meeting >= (2 if products_in(work) else FEWEST_MEETING)
        lasting = {*(each.inner for each in self.loop.carried), *flow.tapes_in(self.loop.body)}
        is_free = flow.needs(work).isdisjoint(lasting)
        return pays and is_free and all(map(can_hand_over, self.handover.needed_by(work)))

    def _piece(self, work: Flow, way: _Way) -> Piece | None:
        loop, space = self.loop, self.space
        count, stop = self._steps(linear.tidied(ir.substitute(loop.extent, self.digits) + way.shift))
        if count is None or ir.loads_in(stop, way.shift) or space.facts.interval(way.shift)[0] < 0:
            return None
        step = space.count(ir.Var(loop.var.name), count)
        inner, *outer = sorted(way.across, key=lambda var: var not in ir.vars_in(stop, way.shift))
        span = self._span(inner, step, way.shift, stop)
        if span is None:
            return None

        # Engines load shared memory ahead of the threads.
        work = self.handover.with_inputs(work, ir.SHARED if products_in(work) else None)
        work = linear.map_expressions(flow.renamed(work, self.digits), self._unshifter(way.shift, step))
        stages = max(loop.stages, 2) if products_in(work) else loop.stages
        nest = Loop(inner, span[1], (), work, stages, start=span[0], span=loop.span)
        for var in outer:
            nest = Loop(var, self.blocks[var], (), (nest,), span=loop.span)
        blocks = {step: count} | {var: extent for var, extent in self.blocks.items() if var not in way.across}
        nodes = simplified(sums.summed_once(space, nest), final=True)
        if count is ir.ONE:
            nodes = flow.renamed(nodes, {step: ir.ZERO})
        return Piece(nodes, {var: extent for var, extent in blocks.items() if extent is not ir.ONE}, self.threads)

    def _steps(self, stop: ir.Expr) -> tuple[ir.Expr | None, ir.Expr | None]:
        """How many steps any block may take, and what else ends its loop, if anything."""
        arms = stop.args if isinstance(stop, ir.Op) and stop.op == "min" else (stop,)
        for arm in filter(self.space.is_host, arms):
            count = arm if self.space.facts.interval(arm)[0] >= 0 else ir.binary("max", arm, 0)
            return count, next((other for other in arms if other is not arm), None)
        return self.space.most(stop), stop

    def _span(self, var: ir.Var, step: ir.Var, start: ir.Expr, stop: ir.Expr | None) -> tuple[ir.Expr, ir.Expr] | None:
        """The values of `var` whose loop reaches `step`: they end after it, and do not start after it."""
        extent = self.blocks[var]
        first = ir.ZERO if stop is None else linear.least_reaching(stop, var, step + 1, extent)
        last = linear.least_reaching(start, var, step + 1, extent)
        if first is None or last is None:
            return None
        return indexing.within(self.space, first, last, extent)


def _fit_together(writes: list[Write]) -> bool:
    sizes = [ir.as_ints(write.extents) for write in writes]
    columns = sum(each[-1] for each in sizes if len(each) > 1)
    return sum(map(math.prod, sizes)) <= _MOST_SUM_ELEMENTS and (len(writes) == 1 or columns <= _MOST_SUM_COLUMNS)


def without(nodes: Flow, writes: list[Write]) -> Flow:
    return flow.map_effects(nodes, lambda write: [write] * (write not in writes))
