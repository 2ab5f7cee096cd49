"""What a rewritten function calls in place of Python's own assignment and control flow."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from tilelang_core import ir
from tilelang_core.language import control, loops
from tilelang_core.language.buffers import Buffer, Slice, assign
from tilelang_core.language.debugging import device_assert
from tilelang_core.language.diagnostics import invalid
from tilelang_core.language.kernel import Launcher
from tilelang_core.language.names import Binding, Names, ScopeKind
from tilelang_core.language.scalars import if_then_else
from tilelang_core.language.trace import current
from tilelang_core.language.values import Value, Variable, is_run_time, is_scalar, plain, truth


class SliceReference(Slice):
    """A slice passed as `T.Ref`: assigning to its name stores into it."""


class Frame:
    """One call of a kernel's body or of a macro."""

    def __init__(self, is_program: bool = False) -> None:
        self.trace, self.names = current(), Names()
        self._eager = self.trace.eager if is_program else None
        self._writes_seen = len(self.trace.written)

    def adopt(self, name: str, value: object) -> object:
        self.names.write(name, value)
        return value

    def is_parameter(self, name: str) -> bool:
        return self._eager is not None and name in self._eager.declared_in_body

    def declare(self, name: str, annotation: object) -> object:
        return self.adopt(name, self.trace.eager.declare(name, annotation))

    def read(self, name: str, default: object) -> object:
        self.names.overwritten(self.trace.written[self._writes_seen :])
        self._writes_seen = len(self.trace.written)
        value = self.names.read(name, default)
        # Only the name is the variable: `y = x` takes its value, and does not make `y` a second name for it.
        return Value(value.expr) if isinstance(value, Variable) else value

    def read_to_update(self, name: str, default: object) -> object:
        value = self.read(name, default)
        if isinstance(value, Buffer | Slice):
            raise invalid(f"`{name}` is a whole buffer, and has no arithmetic.", "Update its elements in T.Parallel.")
        return value

    def assign(self, name: str, value: object) -> object:
        old = self.names.bindings.get(name)
        if old and not old.lost_in and name != "_" and not isinstance(value, Variable):
            storable = is_scalar(value) or (isinstance(old.value, Slice) and isinstance(value, Slice))
            if storable and isinstance(old.value, Variable | SliceReference):
                assign(old.value, value)
                return old.value
        return self.bind(name, value, updates=True)

    def bind(self, name: str, value: object, updates: bool = False) -> object:
        value = self.snapshot(value)
        if isinstance(value, Value):
            self.trace.christen(value.element.buffer if isinstance(value, Variable) else value.expr, name)
        elif isinstance(value, Buffer):
            self.trace.christen(value.node, name)
        self.names.write(name, value, updates)
        return value

    def snapshot(self, value: object) -> object:
        return snapshot(value)

    def unpack(self, values: Any, count: int) -> list[object]:
        parts = [values] if isinstance(values, Value) else list(values)
        if count not in (-1, len(parts)):
            raise invalid(f"There are {count} names for {len(parts)} values.", "Give one name to each.")
        return [_snapshots(part) for part in parts]

    def branch(self, condition: object) -> _Decided | _Branch:
        return _Branch(self.names, truth(condition)) if is_run_time(condition) else _Decided(bool(condition))

    def range(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return loops.serial if function is builtins.range else function

    def iterate(self, iterable: Iterable[Any]) -> _Expanded | _Looped:
        if isinstance(iterable, loops.Loop) and self.trace.in_kernel():
            return _Looped(self.names, iterable, iterable.always_runs)
        return _Expanded(self.names, iterable)

    def repeat(self, condition: Callable[[], object]) -> _Looped:
        return _Looped(self.names, control.repeated(condition), False)

    def enter(self, context: Any) -> Any:
        if isinstance(context, Launcher):
            return _Scoped(self.names, context, "kernel")
        return _Scoped(self.names, context, "if") if isinstance(context, control.Then) else context

    def check(self, condition: Any, message: Callable[[], object] | None = None) -> None:
        if is_run_time(condition):
            device_assert(condition, str(message()) if message else "")
        elif not condition:
            raise AssertionError(message()) if message else AssertionError()

    def leave(self, value: object = None) -> object:
        if any(scope.kind != "kernel" for scope in self.names.scopes):
            raise invalid(
                "`return` cannot be under a run-time condition or loop.",
                "Store the result in a T.alloc_var and return that at the end; T.thread_return() ends a thread.",
            )
        return value

    def choose(self, condition: Any, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
        if is_run_time(condition):
            return control.choose(condition, then, otherwise)
        return then() if condition else otherwise()

    def guard(self, function: Any, condition: Any, then: Callable[[], object], otherwise: Callable[[], object]) -> Any:
        if function is if_then_else:
            return control.choose(condition, then, otherwise)
        return function(condition, then(), otherwise())

    def holds(self, operand: object) -> object:
        return Value(truth(operand)) if is_run_time(operand) else bool(operand)

    def both(self, left: Any, right: Callable[[], object]) -> object:
        return control.short_circuit("and", left, right) if is_run_time(left) else left and right()

    def either(self, left: Any, right: Callable[[], object]) -> object:
        return control.short_circuit("or", left, right) if is_run_time(left) else left or right()

    def contains(self, item: Any, items: Any) -> object:
        """`item in items`. Python would look a run-time value up in a set by its identity, and never find it."""
        if not _varies(item) and not (isinstance(items, tuple | list | set) and any(map(_varies, items))):
            return item in items
        return functools.reduce(operator.or_, (_equal(item, each) for each in items), False)

    def get(self, method: Any, key: object, *default: object) -> object:
        """`table.get(key)`, which would give the default for every run-time key."""
        table = getattr(method, "__self__", None)
        if isinstance(table, dict) and _varies(key) and table and not any(map(_varies, table)):
            cause = f"`{key}` is only known when the kernel runs, so it cannot be looked up in a dict."
            raise invalid(cause, "Choose with `a if key == 0 else b`, or keep the table in a buffer.")
        return method(key, *default)

    def negate(self, operand: object) -> object:
        return Value(ir.negate(truth(operand))) if is_run_time(operand) else not operand


def _varies(item: object) -> bool:
    return any(map(_varies, item)) if isinstance(item, tuple) else is_run_time(item)


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and functools.reduce(operator.and_, map(_equal, a, b), True)
    return a == b


def snapshot(value: object) -> object:
    """`value` as it is now, whatever is stored later."""
    trace = current()
    if isinstance(value, Slice):
        region = value.region
        return Slice(ir.Region(region.buffer, trace.frozen(region.origin), trace.frozen(region.extents)))
    if not isinstance(value, Value) or isinstance(value, Variable):
        return value
    if isinstance(value.expr, ir.Const):
        return plain(value.expr)
    return Value(trace.let(value.expr), value.element)


def _snapshots(value: object) -> object:
    return tuple(map(_snapshots, value)) if type(value) is tuple else snapshot(value)


class _Decided:
    """An `if` on a compile-time condition."""

    def __init__(self, holds: bool) -> None:
        self.holds = holds

    def then(self) -> bool:
        return self.holds

    def otherwise(self) -> bool:
        return not self.holds

    def end(self) -> None:
        pass


class _Branch:
    """An `if` on a run-time condition: both arms are traced, each from the names that held before it."""

    def __init__(self, names: Names, condition: ir.Expr) -> None:
        self.names, self.conditional = names, control.Conditional(condition)
        self.paths: list[dict[str, Binding]] = []

    def _open(self, arm: bool) -> bool:
        self.conditional.open(arm)
        self.names.open("if")
        return True

    def _close(self) -> None:
        self.conditional.close()
        self.paths.append(self.names.close())

    def then(self) -> bool:
        return self._open(True)

    def otherwise(self) -> bool:
        self._close()
        return self._open(False)

    def end(self) -> None:
        self._close()
        self.conditional.finish()
        self.names.merge("if", [*self.paths, {}][:2])


class _Expanded:
    """A Python loop, whose body is traced for each item."""

    def __init__(self, names: Names, items: Iterable[Any]) -> None:
        self.names, self.items, self.depth = names, items, len(names.scopes)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def jump(self, kind: str) -> bool:
        if any(scope.kind != "kernel" for scope in self.names.scopes[self.depth :]):
            cause = f"This loop is expanded while compiling, so a run-time condition cannot `{kind}` it."
            raise invalid(cause, "Loop with `range` or T.serial, or put the rest of the body under an `if`.")
        return True


class _Looped:
    """A run-time loop, whose body is traced once."""

    def __init__(self, names: Names, steps: Iterable[Any], completes: bool) -> None:
        self.names, self.steps, self.completes = names, steps, completes

    def __iter__(self) -> Iterator[Any]:
        trace, jumps = current(), current().jumps
        self.names.open("loop")
        yield from self.steps
        made = self.names.close()
        self.names.merge("loop", [made] if self.completes and trace.jumps == jumps else [made, {}])
        trace.jumps = jumps

    def jump(self, kind: Literal["break", "continue"]) -> bool:
        loops.jump(kind)
        return False


class _Scoped:
    """A `with` block that names do not outlive."""

    def __init__(self, names: Names, context: Any, kind: ScopeKind) -> None:
        self.names, self.context, self.kind = names, context, kind

    def __enter__(self) -> Any:
        self.names.open(self.kind)
        return self.context.__enter__()

    def __exit__(self, error: object, *details: object) -> None:
        self.context.__exit__(error, *details)
        if error is None:
            made = self.names.close()
            self.names.merge(self.kind, [made] if self.kind == "kernel" else [made, {}])
