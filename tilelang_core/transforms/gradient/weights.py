"""How the values of a flow change when some number t is added to an element of one tile, the gauge.

A value may stay as it is, be shifted by a·t, or be scaled by exp(a·t). Each element of the gauge has its own t, so a
weight also says which one it follows.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilelang_core import ir
from tilelang_core.ir.expr import APPROXIMATE
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.flow import Alias, Flow, Loop, Node, Product, Scan, Write, is_tensor
from tilelang_core.transforms.gradient.space import Space

_BASES = {"exp": 1.0, "exp2": math.log(2), "exp10": math.log(10)}
_LOGARITHMS = {"log": 1.0, "log2": math.log(2), "log10": math.log(10)}


class Plain(enum.Enum):
    STEADY = enum.auto()
    ZERO = enum.auto()
    """Steady, and also any scaling of itself."""
    INFINITE = enum.auto()
    """Steady, and also any shift of itself."""
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Moving:
    scales: bool
    rate: float
    factor: ir.Expr | None
    """A value that is the same throughout a block, by which `rate` is multiplied."""
    at: tuple[Any, ...]
    """The element of the gauge: as indices for an expression, and as its own axes for a tile."""

    def times(self, number: float) -> Moving:
        return dataclasses.replace(self, rate=self.rate * number)


Weight = Plain | Moving


def is_steady(weight: Weight) -> bool:
    return isinstance(weight, Plain) and weight is not Plain.UNKNOWN


def of_gauge(tile: ir.Buffer) -> Moving:
    return Moving(False, 1.0, None, ir.Region.whole(tile).axes)


class Weights:
    def __init__(self, space: Space, gauge: ir.Buffer, given: Mapping[ir.Buffer, Weight]) -> None:
        """The weights in `given` hold whatever defines those tiles."""
        self.space, self.gauge, self.given = space, gauge, {gauge: of_gauge(gauge), **given}
        self.tiles: dict[ir.Buffer, Weight] = dict(self.given)
        self.moves_a_tensor = False
        self.tests_infinity = False
        """Some weights then hold only while the gauge is finite."""
        # Authors round constants such as log2(e) to the gauge's type.
        self.tolerance = 1e-13 if gauge.dtype == ir.FLOAT64 else 3e-7

    def of(self, tile: ir.Buffer) -> Weight:
        return self.tiles.get(tile, Plain.STEADY)

    def follow(self, nodes: Flow) -> Weights:
        for node in nodes:
            if isinstance(node, Loop):
                self._loop(node)
            elif not node.defines:
                assert isinstance(node, Write)
                operands = (node.value, node.guard, *node.indices, *node.extents)
                self.moves_a_tensor |= not all(is_steady(self._value(each, {})) for each in operands)
            elif node.defines[0] not in self.given:
                self.tiles[node.defines[0]] = self._node(node)
        return self

    def _loop(self, loop: Loop) -> None:
        held = [self.of(each.init) for each in loop.carried]
        if not is_steady(self._value(loop.extent, {})):
            self.moves_a_tensor |= any(flow.sites(loop.body))
            held = [Plain.UNKNOWN] * len(held)
        before = None
        while held != before:
            before = held
            self.tiles.update((each.inner, weight) for each, weight in zip(loop.carried, held, strict=True))
            self.follow(loop.body)
            held = [self._join(weight, self.of(each.next)) for each, weight in zip(loop.carried, held, strict=True)]
        self.tiles.update(zip(loop.defines, held, strict=True))
        self.tiles.update(self.given)

    def _node(self, node: Node) -> Weight:
        match node:
            case Alias():
                return Plain.STEADY if node.standing_for is None else self.of(node.standing_for)
            case Write():
                return self._write(node)
            case Product():
                a = self._factor(node.a, -1 if node.transpose_a else -2, 0)
                b = self._factor(node.b, -2 if node.transpose_b else -1, 1)
                return self._sum(self._product(a, b, 1), Plain.ZERO if node.old is None else self.of(node.old), 1)
            case flow.Verbatim() if all(is_steady(self.of(each)) for each in node.olds):
                return Plain.STEADY
            case Scan() if is_steady(self.of(node.src)):
                return Plain.STEADY
        return Plain.UNKNOWN

    def _factor(self, region: ir.Region, axis: int, result_axis: int) -> Weight:
        weight, axis = self.of(region.buffer), axis % len(region.extents)
        if not all(is_steady(self._value(start, {})) for start in region.origin):
            return Plain.UNKNOWN
        if not isinstance(weight, Moving):
            return weight
        if weight.scales and weight.at in ((), (axis,)) and region.extents[axis] is region.buffer.shape[axis]:
            return dataclasses.replace(weight, at=(result_axis,) * len(weight.at))
        return Plain.UNKNOWN

    def _write(self, node: Write) -> Weight:
        known: dict[ir.Expr, Weight] = {}
        if not all(is_steady(self._value(each, known)) for each in (node.guard, *node.indices, *node.extents)):
            return Plain.UNKNOWN
        weight = self._value(node.value, known)
        if isinstance(weight, Moving):
            if not set(weight.at) <= set(node.indices) or (node.op == "add" and not weight.scales):
                return Plain.UNKNOWN
            weight = dataclasses.replace(weight, at=tuple(map(node.indices.index, weight.at)))
        if node.is_dense:
            return weight
        old = self._value(flow.identity(node.op, node.out.dtype), {}) if node.old is None else self.of(node.old)
        return self._sum(weight, old, 1) if node.op == "add" else self._join(weight, old)

    def _value(self, expr: ir.Expr, known: dict[ir.Expr, Weight]) -> Weight:
        if expr not in known:
            known[expr] = self._evaluate(expr, known)
        return known[expr]

    def _evaluate(self, expr: ir.Expr, known: dict[ir.Expr, Weight]) -> Weight:
        if isinstance(expr, ir.Const):
            return Plain.ZERO if expr.value == 0 else Plain.INFINITE if math.isinf(expr.value) else Plain.STEADY
        if isinstance(expr, ir.Load):
            if not all(is_steady(self._value(index, known)) for index in expr.indices):
                return Plain.UNKNOWN
            weight = Plain.STEADY if is_tensor(expr.buffer) else self.of(expr.buffer)
            if isinstance(weight, Moving):
                return dataclasses.replace(weight, at=tuple(expr.indices[axis] for axis in weight.at))
            return Plain.STEADY if weight is Plain.INFINITE else weight
        if not isinstance(expr, ir.Op):
            return Plain.STEADY
        operands = [self._value(arg, known) for arg in expr.args]
        if expr.op == "select":
            return self._select(expr.args[0], *operands)
        if Plain.UNKNOWN in operands:
            return Plain.UNKNOWN
        if all(map(is_steady, operands)):
            return operands[0] if expr.op in ("cast", "neg") else Plain.STEADY
        return self._operator(expr, operands[0], operands[-1])

    def _select(self, test: ir.Expr, condition: Weight, then: Weight, otherwise: Weight) -> Weight:
        if (holds := self._while_finite(test)) is not None:
            self.tests_infinity = True
            return then if holds else otherwise
        return self._join(then, otherwise) if is_steady(condition) else Plain.UNKNOWN

    def _while_finite(self, test: ir.Expr) -> bool | None:
        """What a test of the gauge itself gives, if that is the same for every finite value."""
        if not isinstance(test, ir.Op):
            return None
        if test.op == "not":
            holds = self._while_finite(test.args[0])
            return None if holds is None else not holds
        tested = (arg.args[0] if isinstance(arg, ir.Op) and arg.op == "abs" else arg for arg in test.args)
        is_gauge = [isinstance(arg, ir.Load) and arg.buffer is self.gauge for arg in tested]
        if test.op in ("isinf", "isfinite") and all(is_gauge):
            return test.op == "isfinite"
        numbers = [arg.value if isinstance(arg, ir.Const) else 0.0 for arg in test.args]
        if test.op in ir.COMPARISONS and any(is_gauge) and any(map(math.isinf, numbers)):
            return bool(ir.INTEGER_OPS[test.op](*numbers))
        return None

    def _operator(self, expr: ir.Op, a: Weight, b: Weight) -> Weight:
        op = APPROXIMATE.get(expr.op, expr.op)
        if op in ir.PREDICATES:
            self.tests_infinity = True
            return Plain.UNKNOWN if self._join(a, b) is Plain.UNKNOWN else Plain.STEADY
        if op in ("add", "sub"):
            return self._sum(a, b, 1 if op == "add" else -1)
        if op in ("max", "min"):
            return self._join(a, b)
        if op in ("mul", "div"):
            for shift, other in ((a, expr.args[1]), (b, expr.args[0]))[: 1 + (op == "mul")]:
                if isinstance(shift, Moving) and not shift.scales:
                    return self._stretched(shift, other, op)
            return self._product(a, b, 1 if op == "mul" else -1)
        if not isinstance(a, Moving) or len(expr.args) > 1 or not expr.dtype.is_float:
            return Plain.UNKNOWN
        if op == "cast" or (a.scales and op in ("neg", "abs")):
            return a
        if a.scales and op in ("sqrt", "rsqrt"):
            return a.times(0.5 if op == "sqrt" else -0.5)
        if a.scales and op in _LOGARITHMS:
            return dataclasses.replace(a, scales=False).times(1 / _LOGARITHMS[op])
        if not a.scales and op in _BASES:
            return dataclasses.replace(a, scales=True).times(_BASES[op])
        return a.times(-1) if op == "neg" else Plain.UNKNOWN

    def _stretched(self, shift: Moving, by: ir.Expr, op: str) -> Weight:
        if isinstance(by, ir.Const) and by.value and math.isfinite(by.value):
            return shift.times(by.value if op == "mul" else 1 / by.value)
        if self.space.is_settled(by) and is_steady(self._value(by, {})):
            factor = by if op == "mul" else ir.binary("div", 1, by)
            return dataclasses.replace(shift, factor=factor if shift.factor is None else shift.factor * factor)
        return Plain.UNKNOWN

    def _added(self, a: Weight, b: Weight, sign: int) -> Weight:
        """Adds the rates of two shifts, or of two scalings."""
        if not isinstance(b, Moving):
            return a if isinstance(a, Moving) else Plain.STEADY
        if not isinstance(a, Moving):
            return b.times(sign)
        if (a.factor, a.at) != (b.factor, b.at):
            return Plain.UNKNOWN
        cancels = math.isclose(a.rate, -sign * b.rate, rel_tol=self.tolerance)
        return Plain.STEADY if cancels else dataclasses.replace(a, rate=a.rate + sign * b.rate)

    def _sum(self, a: Weight, b: Weight, sign: int) -> Weight:
        if Plain.UNKNOWN in (a, b) or any(isinstance(each, Moving) and each.scales for each in (a, b)):
            return self._join(a, b)
        return self._added(a, b, sign)

    def _product(self, a: Weight, b: Weight, sign: int) -> Weight:
        if Plain.UNKNOWN in (a, b) or any(isinstance(each, Moving) and not each.scales for each in (a, b)):
            return Plain.UNKNOWN
        return self._added(a, b, sign)

    def _join(self, a: Weight, b: Weight) -> Weight:
        """A weight that both have."""
        if isinstance(a, Moving) and isinstance(b, Moving):
            is_same = a.scales == b.scales and self._added(a, b, -1) is Plain.STEADY
            return a if is_same else Plain.UNKNOWN
        for one, other in ((a, b), (b, a)):
            if isinstance(one, Moving):
                return one if other is (Plain.ZERO if one.scales else Plain.INFINITE) else Plain.UNKNOWN
        return a if a is b else Plain.UNKNOWN if Plain.UNKNOWN in (a, b) else Plain.STEADY
