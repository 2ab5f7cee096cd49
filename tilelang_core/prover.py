"""Questions about integers, answered by TVM's analyzer.

TVM's integers are unbounded and ours wrap. So it sees the signed 32- and 64-bit arithmetic that `Ranges` shows not to
wrap, and everything else as an unknown value. Sums and products that may wrap are still right in their low bits, which
is enough to simplify them and to tell that two are equal. Facts hold wherever their variables are in scope.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tilelang_core import ir
from tilelang_core.ir.ranges import DIVISIONS, MODULAR, Ranges

_NODES = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "floordiv": "FloorDiv", "floormod": "FloorMod", "min": "Min"},
    **{"max": "Max", "lt": "LT", "le": "LE", "eq": "EQ", "ne": "NE", "and": "And", "or": "Or", "not": "Not"},
    **{"select": "Select", "truncdiv": "Div", "truncmod": "Mod"},
}
_OPS = {node: op for op, node in _NODES.items()}
_INDEX_TYPES = (ir.INT32, ir.INT64)
# TVM multiplies bounds and constants in 64 bits without checking, so it is told nothing whose products could overflow.
_LARGEST_BOUND = 1 << 31
_LARGEST_UNKNOWN = 1 << 20
_LARGEST_PRODUCT = 1 << 60


@functools.cache
def _tvm() -> Any:
    hook = sys.excepthook
    import tvm.sym
    import tvm.tirx

    sys.excepthook = hook
    return tvm


class _Term(NamedTuple):
    node: Any
    largest: int = 1
    """No bound or coefficient that TVM derives for it is larger."""
    denominator: int = 1
    """Nor any divisor, when it joins nested divisions."""


class _Untranslatable(Exception):
    pass


def _without_remainders(value: ir.Expr, modulus: int) -> ir.Expr:
    """A value that is congruent to this one, modulo a power of two."""
    match value:
        case ir.Op("floormod", (dividend, ir.Const(divisor))) if divisor > 0 and divisor % modulus == 0:
            return _without_remainders(dividend, modulus)
        case ir.Op("add" | "sub" | "mul" | "cast" as op, args) if all(arg.dtype in _INDEX_TYPES for arg in args):
            return ir.apply(op, *(_without_remainders(arg, modulus) for arg in args), dtype=value.dtype)
    return value


class Prover:
    def __init__(self) -> None:
        self._tvm = _tvm()
        self._analyzer = self._tvm.sym.Analyzer()
        self._terms: dict[ir.Expr, _Term] = {}
        self._congruent_terms: dict[ir.Expr, _Term] = {}
        self._unknowns: dict[ir.Expr, _Term] = {}
        self._leaves: dict[str, ir.Expr] = {}
        self._simplified: dict[ir.Expr, ir.Expr] = {}
        self._proofs: dict[tuple[ir.Expr, ...], bool] = {}
        self._known: set[ir.Var] = set()
        self.ranges = Ranges()
        self.extents: dict[ir.Var, ir.Expr] = {}
        """The extent of each index variable."""

    def learn_range(self, value: ir.Expr, low: float, high: float, multiple: int = 1) -> None:
        """Any integer `value` lies in [low, high], and does not wrap."""
        if self.ranges.learn(value, low, high, multiple):
            for answers in (self._terms, self._congruent_terms, self._simplified):
                answers.clear()

    def learn_value(self, var: ir.Var, low: float, high: float = math.inf, multiple: int = 1, offset: int = 0) -> None:
        """`var` lies in [low, high], and is `offset` more than a multiple of `multiple`."""
        if var not in self._known and var.dtype in _INDEX_TYPES and low <= high:
            self.learn_range(var, low, high, math.gcd(multiple, offset))
            self._tell(var, low, high, multiple, offset)
            self._known.add(var)

    def learn_index(self, var: ir.Var, extent: ir.Expr) -> None:
        if var in self._known:
            return
        self.extents[var] = extent
        count = self.bounds(extent)[1]
        most = min(count, self.ranges.of(extent).high)
        if var.dtype in _INDEX_TYPES and most > 0:
            self.learn_range(var, 0, most - 1)
            self._tell(var, 0, count - 1)
            self._known.add(var)

    def learn(self, block: Iterable[ir.Stmt]) -> None:
        """Takes in the variables that `block` binds."""
        for stmt in ir.walk(block):
            if isinstance(stmt, ir.For):
                self.learn_index(stmt.var, stmt.extent)
            elif isinstance(stmt, ir.Parallel):
                for var, extent in zip(stmt.vars, stmt.extents, strict=True):
                    self.learn_index(var, extent)
            elif isinstance(stmt, ir.Let) and stmt.below is not None:
                self.learn_index(stmt.var, stmt.below)
            elif isinstance(stmt, ir.Let) and stmt.var.dtype.is_integer and stmt.var not in self._known:
                self._learn_name(stmt.var, stmt.value)

    def _learn_name(self, var: ir.Var, value: ir.Expr) -> None:
        self._known.add(var)
        found = self.ranges.of(value)
        if var.dtype not in _INDEX_TYPES:
            self.learn_range(var, *found)
            return
        (low, high), residue = self.bounds(value), self._analyzer.modular_set(self._term(value).node)
        if max(low, found.low) <= min(high, found.high):
            self.learn_range(var, max(low, found.low), min(high, found.high), found.step)
            self._tell(var, low, high, residue.coeff, residue.base)

    def bounds(self, value: ir.Expr) -> tuple[float, float]:
        """The least and greatest values, which are infinite where unknown."""
        if isinstance(value, ir.Const):
            return value.value, value.value
        bound = self._analyzer.const_int_bound(self._term(value).node)
        low, high = bound.min_value, bound.max_value
        return -math.inf if low == bound.NEG_INF else low, math.inf if high == bound.POS_INF else high

    def divisor(self, value: ir.Expr) -> int:
        """The greatest number known to divide `value`; 0 if the value is 0."""
        if isinstance(value, ir.Const):
            return abs(int(value.value))
        residue = self._analyzer.modular_set(self._term(value).node)
        return math.gcd(residue.coeff, residue.base)

    def divides(self, factor: int, value: ir.Expr) -> bool:
        """Whether `value` is always a multiple of `factor`."""
        if self.divisor(value) % factor == 0:
            return True
        # As in `start + -start % 8`.
        unreduced = _without_remainders(value, factor) if factor.bit_count() == 1 else value
        return unreduced is not value and self.divisor(self.simplify(unreduced)) % factor == 0

    def may_wrap(self, value: ir.Expr) -> bool:
        """Whether any operator in `value` may give an integer that its type cannot hold."""
        return self.ranges.wraps_within(value)

    def slope(self, value: ir.Expr, var: ir.Var) -> int | None:
        """How much each step of `var` adds to `value`, if that is constant. The sum may wrap: see `unbroken`."""
        start, second = (ir.substitute(value, {var: ir.Const(at, var.dtype)}) for at in (0, 1))
        slope = ir.as_int(self.simplify(second - start))
        if slope is None:
            return None
        return slope if self.proves(ir.equal(value, start + ir.cast(var, value.dtype) * slope)) else None

    def gain(self, left: ir.Expr, right: ir.Expr, var: ir.Var) -> int | None:
        """How much `left` gains on `right` with each step of `var`, as long as neither wraps."""
        slopes = self.slope(left, var), self.slope(right, var)
        if slopes[0] is not None and slopes[1] is not None:
            return slopes[0] - slopes[1]
        return None if self.ranges.wraps(left - right) else self.slope(left - right, var)

    def unbroken(self, value: ir.Expr, extents: dict[ir.Var, ir.Expr]) -> ir.Expr:
        """A test that passes only if `value` does not wrap as some variables, in which it is linear, count up."""
        moving = [var for var in extents if var in ir.vars_in(value)]
        if not moving or not self.ranges.wraps_within(value):
            return ir.TRUE
        least: dict[ir.Var, ir.Expr] = {}
        greatest: dict[ir.Var, ir.Expr] = {}
        distance = 0
        for var in moving:
            if (slope := self.slope(value, var)) is None:
                return ir.FALSE
            ends = ir.Const(0, var.dtype), ir.cast(extents[var] - 1, var.dtype)
            least[var], greatest[var] = ends if slope > 0 else ends[::-1]
            distance += abs(slope) * (self.ranges.of(extents[var]).high - 1)
        if distance >= 1 << value.dtype.bits:
            return ir.FALSE
        # It cannot go all the way round, so if it wraps it ends below where it began.
        start, end = (self.simplify(ir.substitute(value, corner)) for corner in (least, greatest))
        return ir.TRUE if self.ranges.of(start).high + distance <= value.dtype.largest else start <= end

    def proves(self, condition: ir.Expr, given: tuple[ir.Expr, ...] = ()) -> bool:
        """Whether `condition` always holds where all of `given` do."""
        if isinstance(condition, ir.Const) or condition in given:
            return condition is not ir.FALSE
        if self.ranges.of(condition).low or self._within_whole_tiles(condition):
            return True
        key = (condition, *given)
        if key not in self._proofs:
            # A run-time extent is a fact only here, where its index exists: elsewhere the loop may be empty.
            used = ir.vars_in(condition)
            indices = [part for part in ir.parts(condition) if isinstance(part, ir.Var) and part in self.extents]
            facts = [var < self.extents[var] for var in indices if not isinstance(self.extents[var], ir.Const)]
            facts += [fact for fact in given if used & ir.vars_in(fact)]
            # Translating simplifies, and remembers the results, so it must come before anything is assumed.
            claim, assumed = self._claim(condition), [self._term(fact) for fact in facts if not ir.loads_in(fact)]
            with contextlib.ExitStack() as scopes:
                for fact in assumed:
                    scopes.enter_context(self._analyzer.constraint_scope(fact.node))
                self._proofs[key] = bool(self._analyzer.can_prove(claim))
        return self._proofs[key]

    def _within_whole_tiles(self, condition: ir.Expr) -> bool:
        """Whether it is `index * tile + rest < size`, where the index counts the tiles, and they divide the size."""
        if not isinstance(condition, ir.Op) or condition.op != "lt" or not isinstance(condition.args[1], ir.Var):
            return False
        position, size = condition.args
        if size.dtype not in _INDEX_TYPES or (multiple := self.divisor(size)) <= 1:
            return False
        for index in ir.vars_in(position):
            match self.extents.get(index):
                case ir.Op("floordiv", (_, ir.Const(int(tile)))) as count if tile > 0 and multiple % tile == 0:
                    if self.proves(count <= size // tile) and not self.ranges.wraps_within(position):
                        rest = self.simplify(position - ir.cast(index, position.dtype) * tile)
                        return self.bounds(rest)[1] < tile
        return False

    def _claim(self, condition: ir.Expr) -> Any:
        """Something that implies `condition`."""
        match condition:
            case ir.Op("eq", (a, b)) if a.dtype in _INDEX_TYPES:
                return self._tvm.tirx.EQ(self._congruent(a).node, self._congruent(b).node)
        return self._term(condition).node

    def simplify(self, value: ir.Expr, dtype: ir.DType | None = None) -> ir.Expr:
        """An equal, simpler integer or condition. With `dtype`, its arithmetic is done in that type where it fits."""
        if dtype is None and (not isinstance(value, ir.Op) or value.dtype not in (*_INDEX_TYPES, ir.BOOL)):
            return value
        value = ir.cast(value, dtype or value.dtype)
        if value not in self._simplified:
            wide = any(isinstance(part, ir.Expr) and part.dtype == ir.INT64 for part in ir.parts(value))
            node = self._analyzer.simplify(self._congruent(value).node)
            try:
                self._simplified[value] = _Reader(self._leaves, self.ranges, wide).modulo(node, value.dtype)
            except _Untranslatable:
                self._simplified[value] = value
        return self._simplified[value]

    def _tell(self, value: ir.Expr, low: float, high: float, multiple: int = 1, offset: int = 0) -> None:
        """Gives TVM the range of an unknown."""
        kind, node = self._tvm.sym.ConstIntBound, self._unknown(value).node
        finite = [int(abs(end)) for end in (low, high) if abs(end) <= _LARGEST_BOUND]
        self._unknowns[value] = _Term(node, max([1, min(multiple, _LARGEST_BOUND), *finite]))
        low = int(low) if abs(low) <= _LARGEST_BOUND else 0 if low > 0 else kind.NEG_INF
        high = int(high) if abs(high) <= _LARGEST_BOUND else kind.POS_INF
        self._analyzer.update(node, kind(low, high), True)
        if multiple != 1 and multiple <= _LARGEST_BOUND:
            self._analyzer.update(node, self._tvm.sym.ModularSet(multiple, offset), True)

    def _unknown(self, value: ir.Expr) -> _Term:
        if value not in self._unknowns:
            name = f"v{len(self._leaves)}"
            self._leaves[name] = value
            self._unknowns[value] = _Term(self._tvm.tirx.Var(name, "bool" if value.dtype == ir.BOOL else "int64"))
            if value.dtype.is_integer:
                low, high, step = self.ranges.of(value)
                low = low if abs(low) < _LARGEST_UNKNOWN else 0 if low > 0 else -_LARGEST_PRODUCT
                high = high if abs(high) < _LARGEST_UNKNOWN else _LARGEST_PRODUCT
                if not isinstance(value, ir.Var) or value.dtype not in _INDEX_TYPES:
                    self._tell(value, low, high, min(step, _LARGEST_UNKNOWN))
        return self._unknowns[value]

    def _term(self, value: ir.Expr) -> _Term:
        """A term with the same value."""
        if value not in self._terms:
            self._terms[value] = self._translate(value) or self._unknown(value)
        return self._terms[value]

    def _congruent(self, value: ir.Expr) -> _Term:
        """A term with the same low bits, as many as the value has."""
        if value not in self._congruent_terms:
            term = None
            if isinstance(plain := _as_arithmetic(value), ir.Op) and value.dtype in _INDEX_TYPES:
                if plain.op in MODULAR:
                    term = self._joined(plain, self._congruent) or self._unknown(value)
                elif plain.op == "cast" and plain.args[0].dtype == ir.INT64:
                    term = self._congruent(plain.args[0])
            self._congruent_terms[value] = term or self._term(value)
        return self._congruent_terms[value]

    def _translate(self, value: ir.Expr) -> _Term | None:
        is_index = value.dtype in _INDEX_TYPES
        match _as_arithmetic(value):
            case ir.Const(number) if abs(number) < _LARGEST_PRODUCT:
                node = self._tvm.tirx.IntImm("bool" if value.dtype == ir.BOOL else "int64", int(number))
                return _Term(node, max(1, abs(int(number))))
            case ir.Op(op) if is_index and self.ranges.wraps(value):
                # In its simplest form it may not wrap, or be an unknown that TVM has met.
                return self._simplest(value) if op in MODULAR else None
            case ir.Op("cast", (source,)) if is_index and source.dtype.is_integer:
                return self._term(source)
            case ir.Op("floormod", (_, ir.Const(by))) as plain if is_index and by > 0 and by & (by - 1) == 0:
                return self._joined(plain, self._congruent)
            case ir.Op(op, args) if op in DIVISIONS and is_index and self.ranges.of(args[1]).holds(0):
                return self._unknown(ir.Op(op, tuple(map(self.simplify, args)), value.dtype))
            case ir.Op(op, args) as plain if op in _NODES and (
                args[-1].dtype in _INDEX_TYPES or op in ("and", "or", "not")
            ):
                # Rewriting around a lazy operator could move a load out from under its guard.
                if op not in ("select", "and", "or") or not ir.loads_in(args[1:]):
                    return self._joined(plain, self._term)
        return None

    def _simplest(self, value: ir.Expr) -> _Term:
        self._terms[value] = self._unknown(value)  # in case simplifying leads back here
        return self._term(self.simplify(value))

    def _joined(self, value: ir.Op, translate: Callable[[ir.Expr], _Term]) -> _Term | None:
        """The operator on its operands' terms, unless TVM's own arithmetic could overflow."""
        terms = [translate(arg) for arg in value.args]
        sizes, denominator = [term.largest for term in terms], max(term.denominator for term in terms)
        largest = math.prod(sizes) if value.op == "mul" else sum(sizes)
        if value.op in DIVISIONS:
            largest, denominator = max(sizes), denominator * sizes[1]
        if max(largest, denominator) > _LARGEST_PRODUCT:
            return None
        return _Term(getattr(self._tvm.tirx, _NODES[value.op])(*(term.node for term in terms)), largest, denominator)


def _as_arithmetic(value: ir.Expr) -> ir.Expr:
    """The same in the operators that TVM has."""
    if value.dtype in _INDEX_TYPES:
        match value:
            case ir.Op("neg", (source,)):
                return ir.Op("sub", (ir.Const(0, value.dtype), source), value.dtype)
            case ir.Op("shl" | "shr" as op, (source, ir.Const(count))) if 0 <= count < 31:
                return ir.Op(
                    "mul" if op == "shl" else "floordiv", (source, ir.Const(1 << count, value.dtype)), value.dtype
                )
            case ir.Op("bitand", (source, ir.Const(mask))) if 0 <= mask < 1 << 30 and mask & (mask + 1) == 0:
                return ir.Op("floormod", (source, ir.Const(mask + 1, value.dtype)), value.dtype)
    return value


class _Reader:
    """Turns TVM's terms back into expressions. TVM moves things about, so what is divided or compared may wrap."""

    def __init__(self, leaves: dict[str, ir.Expr], ranges: Ranges, may_widen: bool) -> None:
        self.leaves, self.ranges = leaves, ranges
        self.types = _INDEX_TYPES if may_widen else (ir.INT32,)
        self.wrapped = False
        """Whether anything read since this was reset may differ from its term."""

    def modulo(self, node: Any, dtype: ir.DType) -> ir.Expr:
        """An expression of `dtype` with the term's low bits, or a condition."""
        kind = type(node).__name__
        if kind == "IntImm":
            result: ir.Expr = ir.Const(node.value, dtype)
            self.wrapped |= ir.as_int(result) != node.value
            return result
        if kind == "Var":
            leaf = self.leaves[node.name]
            result = ir.cast(leaf, dtype)
            self.wrapped |= result is not leaf and not self.ranges.of(leaf).fits(dtype)
            return result
        if kind == "Not":
            return ir.negate(self.modulo(node.a, dtype))
        if kind == "Select":
            arms = (self.modulo(arm, dtype) for arm in (node.true_value, node.false_value))
            return ir.select(self.modulo(node.condition, ir.BOOL), *arms)
        if kind in ("GT", "GE"):
            return self.exactly("lt" if kind == "GT" else "le", node.b, node.a, dtype)
        if kind not in _OPS:
            raise _Untranslatable
        op = _OPS[kind]
        if op in ("and", "or") or op in MODULAR:
            a, b = self.modulo(node.a, dtype), self.modulo(node.b, dtype)
            self.wrapped |= self.ranges.wraps(ir.Op(op, (a, b), dtype))
            return ir.apply(op, a, b)
        return self.exactly(op, node.a, node.b, dtype)

    def exactly(self, op: str, left: Any, right: Any, dtype: ir.DType) -> ir.Expr:
        """An operator that needs all of its operands' bits, in the narrowest type that surely holds them."""
        before = self.wrapped
        for own in (dtype,) if dtype == ir.INT64 else self.types:
            self.wrapped = False
            b = self.modulo(right, own)
            by = 0 if self.wrapped else ir.as_int(b) or 0
            needs_low_bits = op == "floormod" and by > 0 and by & (by - 1) == 0
            a = self.modulo(left, own)
            overflows = op in DIVISIONS and self.ranges.wraps(ir.Op(op, (a, b), own))
            if needs_low_bits or not (self.wrapped or overflows):
                result = ir.apply(op, a, b)
                self.wrapped = before or not self.ranges.of(result).fits(dtype)
                return ir.cast(result, dtype)
        raise _Untranslatable
