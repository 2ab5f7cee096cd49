"""Questions about integers, answered by TVM's analyzer.

Signed 32- and 64-bit arithmetic is taken not to wrap. Everything else reaches TVM as an unknown value in its type's
range. Facts are about variables, and hold wherever the variable is in scope.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

from tilelang_core import ir

_NODES = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "floordiv": "FloorDiv", "floormod": "FloorMod", "min": "Min"},
    **{"max": "Max", "lt": "LT", "le": "LE", "eq": "EQ", "ne": "NE", "and": "And", "or": "Or", "not": "Not"},
    **{"select": "Select", "truncdiv": "Div", "truncmod": "Mod"},
}
_OPS = {node: op for op, node in _NODES.items()}
_INDEX_TYPES = (ir.INT32, ir.INT64)
# TVM multiplies bounds in 64 bits without checking, so it is told only of bounds whose products cannot overflow.
_LARGEST_BOUND = 1 << 31
_LARGEST_UNKNOWN = 1 << 20


@functools.cache
def _tvm() -> Any:
    hook = sys.excepthook
    import tvm.sym
    import tvm.tirx

    sys.excepthook = hook
    return tvm


def _masked(value: ir.Expr) -> tuple[int, int] | None:
    """The range of `x & mask`."""
    match value:
        case ir.Op("bitand", (_, ir.Const(mask))) if 0 <= mask < _LARGEST_UNKNOWN:
            return 0, int(mask)
    return None


class _Untranslatable(Exception):
    pass


class Prover:
    def __init__(self) -> None:
        self._tvm = _tvm()
        self._analyzer = self._tvm.sym.Analyzer()
        self._terms: dict[ir.Expr, Any] = {}
        self._leaves: dict[str, ir.Expr] = {}
        self._simplified: dict[tuple[ir.Expr, ir.DType], ir.Expr] = {}
        self._proofs: dict[tuple[ir.Expr, ...], bool] = {}
        self._known: set[ir.Var] = set()
        self.extents: dict[ir.Var, ir.Expr] = {}
        """The extent of each index variable."""

    def learn_value(self, var: ir.Var, low: float, high: float = math.inf, multiple: int = 1, offset: int = 0) -> None:
        """`var` lies in [low, high], and is `offset` more than a multiple of `multiple`."""
        if var not in self._known and var.dtype in _INDEX_TYPES and low <= high:
            self._known.add(var)
            self._bound(self._term(var), low, high)
            self._analyzer.update(self._term(var), self._tvm.sym.ModularSet(multiple, offset), True)

    def learn_index(self, var: ir.Var, extent: ir.Expr) -> None:
        if var not in self._known:
            self.extents[var] = extent
            self.learn_value(var, 0, self.bounds(extent)[1] - 1)

    def learn(self, block: Iterable[ir.Stmt]) -> None:
        """Takes in the variables that `block` binds."""
        for stmt in ir.walk(block):
            if isinstance(stmt, ir.For):
                self.learn_index(stmt.var, stmt.extent)
            elif isinstance(stmt, ir.Parallel):
                for var, extent in zip(stmt.vars, stmt.extents, strict=True):
                    self.learn_index(var, extent)
            elif isinstance(stmt, ir.Let) and (masked := _masked(stmt.value)) and stmt.var.dtype not in _INDEX_TYPES:
                self._bound(self._term(stmt.var), *masked)
            elif isinstance(stmt, ir.Let) and stmt.var.dtype in _INDEX_TYPES and stmt.var not in self._known:
                residue = self._analyzer.modular_set(self._term(stmt.value))
                self.learn_value(stmt.var, *self.bounds(stmt.value), residue.coeff, residue.base)

    def bounds(self, value: ir.Expr) -> tuple[float, float]:
        """The least and greatest values, which are infinite where unknown."""
        if isinstance(value, ir.Const):
            return value.value, value.value
        bound = self._analyzer.const_int_bound(self._term(value))
        low, high = bound.min_value, bound.max_value
        return -math.inf if low == bound.NEG_INF else low, math.inf if high == bound.POS_INF else high

    def divisor(self, value: ir.Expr) -> int:
        """The greatest number known to divide `value`; 0 if the value is 0."""
        if isinstance(value, ir.Const):
            return abs(int(value.value))
        residue = self._analyzer.modular_set(self._term(value))
        return math.gcd(residue.coeff, residue.base)

    def divides(self, factor: int, value: ir.Expr) -> bool:
        return self.divisor(value) % factor == 0

    def slope(self, value: ir.Expr, var: ir.Var) -> int | None:
        """How much `value` grows with each step of `var`, if that is constant."""
        start, second = (ir.substitute(value, {var: ir.Const(at, var.dtype)}) for at in (0, 1))
        slope = ir.as_int(self.simplify(second - start))
        return slope if slope is not None and self.proves(ir.equal(value, start + var * slope)) else None

    def proves(self, condition: ir.Expr, given: tuple[ir.Expr, ...] = ()) -> bool:
        """Whether `condition` always holds where all of `given` do."""
        if isinstance(condition, ir.Const) or condition in given:
            return condition is not ir.FALSE
        key = (condition, *given)
        if key not in self._proofs:
            # A run-time extent is a fact only here, where its index exists: elsewhere the loop may be empty.
            used = ir.vars_in(condition)
            indices = [part for part in ir.parts(condition) if isinstance(part, ir.Var) and part in self.extents]
            facts = [var < self.extents[var] for var in indices if not isinstance(self.extents[var], ir.Const)]
            facts += [fact for fact in given if used & ir.vars_in(fact)]
            with contextlib.ExitStack() as scopes:
                for fact in facts:
                    if not ir.loads_in(fact):
                        scopes.enter_context(self._analyzer.constraint_scope(self._term(fact)))
                self._proofs[key] = bool(self._analyzer.can_prove(self._term(condition)))
        return self._proofs[key]

    def simplify(self, value: ir.Expr, dtype: ir.DType | None = None) -> ir.Expr:
        """An equal, simpler integer or condition. With `dtype`, all of its arithmetic is done in that type."""
        if dtype is None and (not isinstance(value, ir.Op) or value.dtype not in (*_INDEX_TYPES, ir.BOOL)):
            return value
        wide = any(isinstance(part, ir.Expr) and part.dtype == ir.INT64 for part in ir.parts(value))
        arithmetic = dtype or (ir.INT64 if wide else ir.INT32)
        key = (value, arithmetic)
        if key not in self._simplified:
            try:
                self._simplified[key] = self._expr(self._analyzer.simplify(self._term(value)), arithmetic)
            except _Untranslatable:
                self._simplified[key] = value
        return ir.cast(self._simplified[key], dtype or value.dtype)

    def _bound(self, term: Any, low: float, high: float) -> None:
        kind = self._tvm.sym.ConstIntBound
        low = int(low) if abs(low) <= _LARGEST_BOUND else 0 if low > 0 else kind.NEG_INF
        high = int(high) if abs(high) <= _LARGEST_BOUND else kind.POS_INF
        self._analyzer.update(term, kind(low, high), True)

    def _term(self, value: ir.Expr) -> Any:
        if value not in self._terms:
            self._terms[value] = self._translate(value)
        return self._terms[value]

    def _translate(self, value: ir.Expr) -> Any:
        tirx, exact = self._tvm.tirx, value.dtype in _INDEX_TYPES
        match value:
            case ir.Const(number) if value.dtype == ir.BOOL or abs(number) < 1 << 62:
                return tirx.IntImm("bool" if value.dtype == ir.BOOL else "int64", int(number))
            case ir.Op("cast", (source,)) if exact and source.dtype.is_integer and source.dtype.bits < value.dtype.bits:
                return self._term(source)
            case ir.Op("neg", (source,)) if exact:
                return self._term(0 - source)
            case ir.Op("shl" | "shr" as op, (source, ir.Const(count))) if exact and 0 <= count < 31:
                return self._term(source * (1 << count) if op == "shl" else source // (1 << count))
            case ir.Op("bitand", (source, ir.Const(mask))) if exact and 0 <= mask < 1 << 30 and mask & (mask + 1) == 0:
                return self._term(source % (mask + 1))
            case ir.Op("floordiv" | "floormod" | "truncdiv" | "truncmod", (_, divisor)) if exact and self.bounds(
                divisor
            ) == (0, 0):
                pass
            case ir.Op(op, args) if op in _NODES and (args[-1].dtype in _INDEX_TYPES or op in ("and", "or", "not")):
                # Rewriting around a lazy operator could move a load out from under its guard.
                if op not in ("select", "and", "or") or not ir.loads_in(args[1:]):
                    return getattr(tirx, _NODES[op])(*map(self._term, args))
        name = f"v{len(self._leaves)}"
        self._leaves[name] = value
        leaf = tirx.Var(name, "bool" if value.dtype == ir.BOOL else "int64")
        if value.dtype.is_integer and not exact:
            largest = value.dtype.largest
            low, high = value.dtype.lowest, largest if largest < _LARGEST_UNKNOWN else math.inf
            self._bound(leaf, *_masked(value) or (low, high))
        return leaf

    def _expr(self, term: Any, dtype: ir.DType) -> ir.Expr:
        kind = type(term).__name__
        if kind == "IntImm":
            if str(term.ty.dtype) == "bool":
                return ir.Const(term.value, ir.BOOL)
            if dtype.lowest <= term.value <= dtype.largest:
                return ir.Const(term.value, dtype)
        elif kind == "Var":
            leaf = self._leaves[term.name]
            return leaf if leaf.dtype == ir.BOOL else ir.cast(leaf, dtype)
        elif kind == "Not":
            return ir.negate(self._expr(term.a, dtype))
        elif kind == "Select":
            return ir.select(*(self._expr(part, dtype) for part in (term.condition, term.true_value, term.false_value)))
        elif kind in ("GT", "GE"):
            return ir.apply("lt" if kind == "GT" else "le", self._expr(term.b, dtype), self._expr(term.a, dtype))
        elif kind in _OPS:
            return ir.apply(_OPS[kind], self._expr(term.a, dtype), self._expr(term.b, dtype))
        raise _Untranslatable
