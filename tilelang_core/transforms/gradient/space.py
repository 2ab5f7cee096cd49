"""Questions about the indices of one launch. An answer of no means only that there is no proof."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis.dataflow import conjuncts
from tilelang_core.ir.facts import Facts, Interval, Polynomial
from tilelang_core.transforms.gradient.flow import Points, is_tensor

_LARGEST_GUESS = 1 << 12
"""A bound that comes only from an integer's type or a mask is too loose to allocate by, beyond this."""


class Reach(NamedTuple):
    """What an access reaches along one axis: a part that it shares with others, plus something from a range."""

    shared: Polynomial
    own: Interval


class State(NamedTuple):
    """One of the author's buffers, as it is after the loop at some position in the launch's body."""

    position: int
    buffer: ir.Buffer


class Space:
    def __init__(self, program: ir.Program, launch: ir.Launch) -> None:
        self.facts = Facts()
        self.extents: dict[ir.Var, ir.Expr] = {}
        self.bounds: dict[ir.Expr, ir.Expr] = {}
        """For the greatest of some values, which a tile holds: the expression of those values."""
        self.states: dict[ir.Buffer, State] = {}
        """By the `inner` tile of what such a loop carries."""
        self.settled: set[ir.Buffer] = set()
        """The tiles that are defined outside all loops."""
        self.mirrored: dict[ir.Var, ir.Expr] = {}
        """For an axis whose blocks the flow numbers from the other end: either number, from the other."""
        self.host = {*program.sizes, *(param for param in program.params if isinstance(param, ir.Var))}
        """The variables that are known before the launch."""
        for size in program.sizes:
            self.facts.count(size, ir.Var("unbounded"))
        grid = zip(launch.blocks, launch.grid, strict=True)
        self.blocks = {var: extent for var, extent in grid if extent is not ir.ONE}
        for var, extent in self.blocks.items():
            self.count(var, extent)

    def with_blocks(self, blocks: dict[ir.Var, ir.Expr]) -> Space:
        """For a launch with another grid, whose variables this one has counted."""
        other = copy.copy(self)
        other.blocks = blocks
        return other

    def count(self, var: ir.Var, extent: ir.Expr) -> ir.Var:
        self.extents[var] = extent
        self.facts.count(var, extent)
        return var

    def over(self, shape: Iterable[ir.Expr]) -> tuple[tuple[ir.Expr, ...], dict[ir.Var, ir.Expr]]:
        """Indices that run through a shape, and their points. An extent of 1 needs no variable."""
        indices: list[ir.Expr] = []
        points: dict[ir.Var, ir.Expr] = {}
        for extent in shape:
            if extent is ir.ONE:
                indices.append(ir.ZERO)
            else:
                indices.append(var := self.count(ir.Var("ij"[len(points) % 2], extent.dtype), extent))
                points[var] = extent
        return tuple(indices), points

    def inside(self, indices: Sequence[ir.Expr], shape: Sequence[ir.Expr]) -> ir.Expr:
        tests: list[ir.Expr] = []
        for index, size in zip(indices, shape, strict=True):
            low, high = self.facts.interval(index)
            if low < 0:
                tests.append(index >= 0)
            counts_to_size = isinstance(index, ir.Var) and self.extents.get(index) is size
            if not counts_to_size and high >= self.facts.interval(size)[0]:
                tests.append(index < size)
        return ir.all_of(tests)

    def is_host(self, expr: ir.Expr) -> bool:
        return not ir.loads_in(expr) and ir.vars_in(expr) <= self.host

    def is_settled(self, expr: ir.Expr) -> bool:
        """Whether it has one value for all points and iterations of a block."""
        loaded = (load.buffer for load in ir.loads_in(expr))
        is_indexed_alike = ir.vars_in(expr) <= {*self.host, *self.blocks}
        return is_indexed_alike and all(is_tensor(each) or each in self.settled for each in loaded)

    def most(self, extent: ir.Expr) -> ir.Expr | None:
        """A positive bound on an extent, which the host can compute."""
        high = self._bound(extent, True)
        return None if high is None else ir.binary("max", high, 1)

    def _bound(self, expr: ir.Expr, upper: bool) -> ir.Expr | None:
        if self.is_host(expr):
            return expr
        if upper and expr in self.bounds:
            return self._bound(self.bounds[expr], True)
        if (found := self._bound_by_parts(expr, upper)) is not None:
            return found
        known = self.facts.interval(expr)[upper]
        return ir.as_expr(int(known)) if abs(known) <= _LARGEST_GUESS else None

    def _bound_by_parts(self, expr: ir.Expr, upper: bool) -> ir.Expr | None:
        if isinstance(expr, ir.Var) and expr in self.extents:
            high = self._bound(self.extents[expr], True)
            return ir.ZERO if not upper else None if high is None else high - 1
        if not isinstance(expr, ir.Op) or expr.dtype not in (ir.INT32, ir.INT64):
            return None
        if expr.op == "cast":
            return self._bound(expr.args[0], upper) if expr.args[0].dtype in (ir.INT32, ir.INT64) else None
        left, right = expr.args[-2:] if len(expr.args) > 1 else expr.args * 2
        a, b = self._bound(left, upper), self._bound(right, upper != (expr.op == "sub"))
        if expr.op == ("min" if upper else "max") and (a is None or b is None):
            return b if a is None else a
        if a is None or b is None:
            return None
        if expr.op in ("add", "sub", "min", "max"):
            return ir.binary(expr.op, a, b)
        if expr.op == "select":
            return ir.binary("max" if upper else "min", a, b)
        scales = [self.is_host(each) and self.facts.interval(each)[0] >= 0 for each in (left, right)]
        is_monotone = (expr.op == "mul" and any(scales)) or (expr.op == "floordiv" and (ir.as_int(right) or 0) > 0)
        return ir.binary(expr.op, a, b) if is_monotone else None

    def determined(
        self,
        indices: Iterable[ir.Expr],
        points: Collection[ir.Var],
        outer: Collection[ir.Var] = (),
        guard: ir.Expr = ir.TRUE,
    ) -> set[ir.Var]:
        """The variables in which two accesses to one element agree. Tiles may differ along those of `outer`."""
        tests = (test for test in conjuncts(guard) if isinstance(test, ir.Op) and test.op == "eq")
        zeros = [test.args[0] - test.args[1] for test in tests if test.args[0].dtype in (ir.INT32, ir.INT64)]
        return self._determined([self.facts.polynomial(index) for index in (*indices, *zeros)], points, outer)

    def _determined(self, sums: list[Polynomial], points: Collection[ir.Var], outer: Collection[ir.Var]) -> set[ir.Var]:
        known: set[ir.Expr] = set()
        variables = {*points, *outer}

        def is_open(factor: ir.Expr) -> bool:
            reads_tile = any(not is_tensor(load.buffer) for load in ir.loads_in(factor))
            depends = (ir.vars_in(factor) & variables) | (set(outer) if reads_tile else set())
            return factor not in known and not depends <= known

        count = -1
        while count != len(known):
            count = len(known)
            for terms in list(sums):
                moving = {term: abs(factor) for term, factor in terms.items() if any(map(is_open, term))}
                # As with the digits of a number, a term is known if all the smaller ones cannot make up for it.
                while moving and len(top := max(moving, key=moving.__getitem__)) == 1:
                    step = moving.pop(top)
                    low, high = self.facts.span(moving)
                    if not step > high - low:
                        break
                    known.add(top[0])
                    match top[0]:
                        case ir.Op("floordiv" | "floormod", (whole, ir.Const(size) as divisor)) if size > 0:
                            if {whole // divisor, whole % divisor} <= known:
                                sums.append(self.facts.polynomial(whole))
        return {var for var in variables if var in known}

    def reach(self, index: ir.Expr, common: Collection[ir.Var]) -> Reach:
        """Splits off the terms with variables other than `common` and the host's."""
        terms = self.facts.polynomial(index)
        own = {term: factor for term, factor in terms.items() if not term or ir.vars_in(term) - {*common} - self.host}
        return Reach({term: factor for term, factor in terms.items() if term not in own}, self.facts.span(own))

    def determined_by_all(
        self, accesses: Sequence[Sequence[ir.Expr]], common: Collection[ir.Var], given: Collection[ir.Var] = ()
    ) -> set[ir.Var]:
        """Those of `common` in which any two accesses agree, if they are to one element and agree in `given`."""
        sums = []
        offsets = []
        for indices in zip(*accesses, strict=True):
            first, *others = reaches = [self.reach(index, {*common, *given}) for index in indices]
            width = max(each.own[1] for each in reaches) - min(each.own[0] for each in reaches) + 1
            if math.isfinite(width) and all(each.shared == first.shared for each in others):
                offsets.append(self.count(ir.Var("offset", ir.INT64), ir.as_expr(int(width))))
                sums.append({**first.shared, (offsets[-1],): 1})
        return self._determined(sums, offsets, common).intersection(common)

    def covers(self, indices: Sequence[ir.Expr], shape: Sequence[ir.Expr], points: Points) -> bool:
        """Whether the indices reach every element as the points run through their extents."""
        unused: dict[ir.Expr, ir.Expr] = dict(points.items())
        if not all(map(self.is_host, unused.values())):
            return False
        for index, size in zip(indices, shape, strict=True):
            step, extent = 1, ir.as_expr(1)
            for term, factor in sorted(self.facts.polynomial(index).items(), key=lambda item: item[1]):
                if len(term) != 1 or term[0] not in unused or factor != step * (ir.as_int(extent) or 0):
                    return False
                step, extent = factor, unused.pop(term[0])
            if not self.spans(extent, step, size):
                return False
        return all((ir.as_int(extent) or 0) > 0 for extent in unused.values())

    def spans(self, count: ir.Expr, step: int, size: ir.Expr) -> bool:
        """Whether `count * step >= size`."""
        if isinstance(count, ir.Const) and isinstance(size, ir.Const):
            return bool(count.value * step >= size.value)
        match count:
            case ir.Op("cast", (inner,)) if count.dtype in (ir.INT32, ir.INT64):
                return self.spans(inner, step, size)
            case ir.Op("max", args) if any(self.spans(each, step, size) for each in args):
                return True
            case ir.Op("mul", (inner, ir.Const(times))) if times > 0 and self.spans(inner, step * int(times), size):
                return True
            case ir.Op("floordiv", (ir.Op("add", (inner, ir.Const(rest))), ir.Const(divisor))):
                if rest == divisor - 1 and step % divisor == 0 and self.spans(inner, step // int(divisor), size):
                    return True
        if isinstance(count, ir.Op) and count.op == "floordiv" and ir.as_int(count.args[1]) == step:
            return ir.as_int(self.facts.difference(count.args[0], size)) == step - 1
        return count is size
