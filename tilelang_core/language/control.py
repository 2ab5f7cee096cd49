"""Run-time conditions: branches, `while`, and operands that are evaluated only when needed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from tilelang_core import ir
from tilelang_core.language.diagnostics import here, invalid
from tilelang_core.language.dtypes import vector_of
from tilelang_core.language.plain_helpers import PlainScope
from tilelang_core.language.trace import current, tracing
from tilelang_core.language.values import Scalar, Value, expression, is_scalar, promoted, truth
from tilelang_core.language.vectors import Vector, as_vector, lanes_of


class Conditional:
    """An `if` on a run-time condition. Outside a kernel it decides whether the launches in its arms have any blocks."""

    def __init__(self, condition: ir.Expr) -> None:
        self.trace, self.condition, self.span = current(), condition, here()
        self.on_host = not self.trace.in_kernel()
        self.arms: dict[bool, ir.Block] = {}

    def open(self, arm: bool) -> None:
        self.arm = arm
        if self.on_host:
            self.trace.host_conditions.append(self.condition if arm else ir.negate(self.condition))
        else:
            self.trace.open()

    def close(self) -> None:
        if self.on_host:
            self.trace.host_conditions.pop()
        else:
            self.arms[self.arm] = self.trace.close()

    def finish(self) -> None:
        if isinstance(self.condition, ir.Const):
            self.trace.splice(self.arms.get(self.condition.value, ()))
        elif any(self.arms.values()):
            self.trace.emit(ir.If(self.condition, self.arms.get(True, ()), self.arms.get(False, ()), span=self.span))


class If:
    """An explicit run-time `if`: `with T.If(c):` holds `with T.Then():` and optionally `with T.Else():`."""

    def __init__(self, condition: Scalar) -> None:
        self.conditional = Conditional(truth(condition))

    def __enter__(self) -> None:
        current().explicit_ifs.append(self.conditional)

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            current().explicit_ifs.pop().finish()


class Then:
    """The arm of a `T.If` that runs where its condition holds."""

    arm = True

    def __enter__(self) -> None:
        if not current().explicit_ifs:
            raise invalid(f"T.{type(self).__name__} is outside any T.If.", "Put it in a `with T.If(condition)` block.")
        self.conditional: Conditional = current().explicit_ifs[-1]
        self.scope = PlainScope(sys._getframe(1))
        self.conditional.open(self.arm)

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.scope.check("`if`")
            self.conditional.close()


class Else(Then):
    """The arm of a `T.If` that runs where its condition does not hold."""

    arm = False


def While(condition: Scalar) -> Any:
    """`with T.While(condition):` is `while condition:`, in a kernel or a macro."""
    raise invalid(
        "T.While must stand in a `with` statement of a kernel or a macro, to be tested before each iteration.",
        "Write `while condition:`, and decorate a helper that has it with @T.macro.",
    )


def _recorded(operand: Callable[[], Any]) -> tuple[ir.Block, Any]:
    """An operand's value, and the statements that must run before it is used."""
    trace = tracing()
    if trace is None or not trace.in_kernel():
        return (), operand()
    trace.open()
    value = _detached(operand())
    return trace.close(), value


def _detached(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_detached, value))
    if isinstance(value, Vector):
        return Vector(value.dtype, map(_detached, value.parts))
    return value.detached() if isinstance(value, Value) else value


def _merge(condition: ir.Expr, blocks: tuple[ir.Block, ir.Block], values: tuple[ir.Expr, ...]) -> Value:
    trace = current()
    result = ir.Buffer("chosen", (), values[0].dtype, ir.LOCAL)
    then, otherwise = (
        (*block, ir.Store(result, (), value, span=here())) for block, value in zip(blocks, values, strict=True)
    )
    trace.emit(ir.If(condition, then, otherwise))
    return Value(trace.let(ir.Load(result, ())))


def choose(condition: Scalar, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """One of two operands. What either does, such as an atomic or a shuffle, happens only if it is the chosen one."""
    (first, a), (second, b) = _recorded(then), _recorded(otherwise)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b) and not first and not second:
        return tuple(Value(ir.select(truth(condition), *promoted(x, y))) for x, y in zip(a, b, strict=True))
    if isinstance(a, Vector) or isinstance(b, Vector):
        return _choose_vector(truth(condition), (first, second), a, b)
    values = promoted(a, b)
    if first or second:
        return _merge(truth(condition), (first, second), values)
    return Value(ir.select(truth(condition), *values))


def _choose_vector(condition: ir.Expr, blocks: tuple[ir.Block, ir.Block], a: Any, b: Any) -> Vector:
    lanes = (a if isinstance(a, Vector) else b).dtype.lanes
    dtype = vector_of(promoted(lanes_of(a, lanes)[0], lanes_of(b, lanes)[0])[0].dtype, lanes)
    if not any(blocks):
        pairs = zip(as_vector(a, dtype).stored, as_vector(b, dtype).stored, strict=True)
        return Vector(dtype, (Value(ir.select(condition, x.expr, y.expr)) for x, y in pairs))
    trace, arms = current(), []
    result = ir.Buffer("chosen", ir.as_exprs([dtype.parts]), dtype.part, ir.LOCAL)
    for block, value in zip(blocks, (a, b), strict=True):
        trace.open()
        trace.splice(block)
        for position, part in enumerate(as_vector(value, dtype).stored):
            trace.emit(ir.Store(result, ir.as_exprs([position]), part.expr))
        arms.append(trace.close())
    trace.emit(ir.If(condition, *arms))
    return Vector(dtype, (Value(result[position]) for position in range(dtype.parts)))


def short_circuit(op: str, left: Scalar, right: Callable[[], Any]) -> Value:
    """`left and right()`, or `left or right()`. Of numbers, as in Python, the result is one of the two."""
    block, value = _recorded(right)
    if is_scalar(value) and {expression(left).dtype, expression(value).dtype} != {ir.BOOL}:
        goes_on = truth(left) if op == "and" else ir.negate(truth(left))
        operands = promoted(value, left)
        return _merge(goes_on, (block, ()), operands) if block else Value(ir.select(goes_on, *operands))
    if not block:
        return Value(ir.apply(op, truth(left), truth(value)))
    needed, otherwise = (truth(left), ir.FALSE) if op == "and" else (ir.negate(truth(left)), ir.TRUE)
    return _merge(needed, (block, ()), (truth(value), otherwise))


def repeated(condition: Callable[[], Any]) -> Iterator[None]:
    """Traces the caller's loop body as that of a run-time `while`."""
    trace, span = current(), here()
    if not trace.in_kernel():
        if truth(condition()) is not ir.FALSE:
            trace.kernel()
        return
    trace.open_loop("serial")
    opening, test = _recorded(lambda: truth(condition()))
    if test is ir.FALSE:
        trace.close_loop()
        trace.splice(opening)
        return
    if opening:
        trace.splice(opening)
        trace.emit(ir.If(ir.negate(test), (ir.Jump("break", span=span),)))
    yield
    body = trace.close_loop()
    # Only the body could have shown that a name in the condition changes.
    if test is ir.TRUE and not _may_break(body):
        raise invalid(
            "The condition of this `while` is true at compile time, so nothing in the loop can change it.",
            "Keep the loop's state in a T.alloc_var, or leave it by `break`.",
        )
    trace.emit(ir.While(ir.TRUE if opening else test, body, span=span))


def _may_break(body: ir.Block) -> bool:
    """Whether a jump in it leaves the loop whose body this is."""
    branches = (arm for stmt in body if isinstance(stmt, ir.If) for arm in ir.blocks_of(stmt))
    return any(isinstance(stmt, ir.Jump) and stmt.kind != "continue" for stmt in body) or any(map(_may_break, branches))
