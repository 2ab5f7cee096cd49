"""What a function's names denote, given that run-time branches and loops are traced exactly once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from tilelang_core import ir
from tilelang_core.language.buffers import Buffer, Slice
from tilelang_core.language.containers import elements_in, scalars_in
from tilelang_core.language.diagnostics import invalid, warn
from tilelang_core.language.values import Value, is_run_time, is_scalar

ScopeKind = Literal["if", "loop", "kernel"]
_USE_A_VARIABLE = "Declare `{0} = T.alloc_var(dtype, init=...)` before the {1}; assignments then store into it."
_KEEP_IN_A_BUFFER = "Keep run-time state in a T.alloc_var or a T.alloc_local, or give each value a name."


@dataclass(slots=True)
class Binding:
    value: Any
    lost_in: ScopeKind | None = None
    """Set once the value depends on the run-time course of a scope that has ended."""
    last_read: int = -1
    replaced: tuple[_Scope, object] | None = None
    """A loop that has assigned to the name, and the value. The other arm of an `if` there can still read this one."""
    doubt: str | None = None
    """Why the next read of a container may not give what Python would."""


@dataclass(slots=True)
class _Scope:
    kind: ScopeKind
    opened: int
    hidden: dict[str, Binding | None] = field(default_factory=dict)
    """What each name that was assigned in the scope denoted before it."""
    found: dict[str, tuple[Binding, tuple[Any, ...]]] = field(default_factory=dict)
    """The names from outside that were read in the scope, each with the scalars that it held at first."""


def _same(a: object, b: object) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a.expr is b.expr
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _outlives(value: object, kind: ScopeKind) -> bool:
    if isinstance(value, Buffer):
        return kind != "kernel" or value.node.memory == ir.GLOBAL
    return not is_run_time(value) and not isinstance(value, Slice)


def _not_carried(name: str, old: object, new: object) -> None:
    if isinstance(old, Buffer) and is_scalar(new):
        return  # The name is only reused.
    cause = f"`{name}` is read and then assigned in a run-time loop, but every iteration sees its first value."
    if is_scalar(new) and not is_run_time(new) and not is_run_time(old):
        raise invalid(cause, _USE_A_VARIABLE.format(name, "loop"))
    warn(cause, _USE_A_VARIABLE.format(name, "loop") + " If that is not meant, choose a new name.")


class Names:
    def __init__(self) -> None:
        self.bindings: dict[str, Binding] = {}
        self.scopes: list[_Scope] = []
        self._clock = 0
        self._readers: dict[ir.Buffer, list[tuple[str, Binding]]] = {}

    def read(self, name: str, default: object) -> Any:
        binding = self.bindings.get(name)
        if binding is None:
            return default
        if binding.lost_in == "kernel":
            raise invalid(f"`{name}` belongs to a T.Kernel that has ended.", "Define it again here.")
        if binding.lost_in:
            place = "`if`" if binding.lost_in == "if" else "loop"
            raise invalid(
                f"`{name}` was assigned inside a run-time {place}, and a plain name cannot carry a value out of one.",
                _USE_A_VARIABLE.format(name, place),
            )
        if binding.replaced and any(scope is binding.replaced[0] for scope in self.scopes):
            _not_carried(name, binding.value, binding.replaced[1])
        binding.last_read = self._clock
        if not isinstance(binding.value, Value | Buffer | int | float | str):
            self._watch(name, binding)
        return binding.value

    def _watch(self, name: str, binding: Binding) -> None:
        if binding.doubt:
            warn(binding.doubt, _KEEP_IN_A_BUFFER)
            binding.doubt = None
        for scope in reversed(self.scopes):
            if name in scope.hidden or name in scope.found:
                return
            if scope.kind != "kernel":
                scope.found[name] = binding, scalars_in(binding.value)

    def overwritten(self, buffers: Iterable[ir.Buffer]) -> None:
        for buffer in buffers:
            for name, binding in self._readers.pop(buffer, ()):
                binding.doubt = f"`{name}` reads {buffer.name} where it is used, and {buffer.name} has changed since."

    def write(self, name: str, value: object, updates: bool = False) -> None:
        """`updates` is for an assignment, whose author may expect it to be seen by a loop's next iteration."""
        old = self.bindings.get(name)
        if updates and old and not old.lost_in and not _same(old.value, value):
            self._check_carried(name, old, value)
        if self.scopes:
            self.scopes[-1].hidden.setdefault(name, old)
        self.bindings[name] = Binding(value)
        for buffer in elements_in(value) if updates and isinstance(value, tuple | list | dict) else ():
            self._readers.setdefault(buffer, []).append((name, self.bindings[name]))

    def _check_carried(self, name: str, old: Binding, value: object) -> None:
        for scope in reversed(self.scopes):
            if name in scope.hidden:
                return
            if scope.kind == "loop" and old.last_read >= scope.opened:
                _not_carried(name, old.value, value)
                return
            if scope.kind == "loop":
                old.replaced = scope, value

    def open(self, kind: ScopeKind) -> None:
        self._clock += 1
        self.scopes.append(_Scope(kind, self._clock))

    def close(self) -> dict[str, Binding]:
        """Undoes the innermost scope's assignments, and returns them."""
        made, scope = {}, self.scopes.pop()
        for name, (binding, before) in scope.found.items():
            if (now := scalars_in(binding.value)) != before:
                binding.doubt = f"`{name}` was changed in a run-time {scope.kind}, which Python does exactly once."
                pairs = zip(before, now, strict=False)
                stepped = (type(old) is type(new) in (int, ir.Buffer) and old != new for old, new in pairs)
                if scope.kind == "loop" and any(stepped):
                    self._watch(name, binding)
        for name, old in scope.hidden.items():
            made[name] = self.bindings.pop(name)
            if old:
                self.bindings[name] = old
        return made

    def merge(self, kind: ScopeKind, paths: list[dict[str, Binding]]) -> None:
        """Goes on after a scope, given the assignments along each way through it."""
        for name in {name: None for path in paths for name in path}:
            old = self.bindings.get(name)
            live = old if old and not old.lost_in else None
            first, *others = (binding for path in paths if (binding := path.get(name, live)))
            unchanged = live and _same(live.value, first.value)
            agree = all(not each.lost_in and _same(each.value, first.value) for each in (first, *others))
            self.write(name, first.value)
            if not agree or not (unchanged or _outlives(first.value, kind)):
                self.bindings[name].lost_in = first.lost_in or kind
