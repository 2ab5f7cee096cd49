"""The tests that a `jit` function makes at every call."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from types import CodeType
from typing import Any

MISSING = object()
_BY_VALUE = (int, str, bytes)
_MOST_COMPILED = 500
_USUAL_ATTRIBUTES = [("__code__",), ("__defaults__",), ("__kwdefaults__",), ("cell_contents",)]


class Guards:
    """They hold while every place that a trace could read still has the value that it had."""

    def __init__(self) -> None:
        self._entries: list[tuple[Mapping[Any, Any], Any, Any]] = []
        self._values: list[tuple[Callable[[], Any], Any]] = []
        self._contents: list[tuple[Collection[Any], tuple[Any, ...]]] = []

    def add_entry(self, table: Mapping[Any, Any], key: Any) -> Any:
        value = table.get(key, MISSING)
        self._entries.append((table, key, value))
        return value

    def add_value(self, read: Callable[[], Any], value: Any) -> None:
        self._values.append((read, value))

    def add_contents(self, container: Collection[Any]) -> tuple[Any, ...]:
        items = tuple(container)
        self._contents.append((container, items))
        return items

    def hold(self) -> bool:
        try:
            return self.surely_hold() or self._are_same()
        except Exception:  # An entry or a cell was emptied, or another thread is changing a container.
            return False

    @functools.cached_property
    def surely_hold(self) -> Callable[[], bool]:
        """A quicker test, which may raise, or fail although they hold. One long expression beats a loop by far."""
        if len(self._entries) + len(self._values) + len(self._contents) > _MOST_COMPILED:
            return lambda: False
        names: dict[str, Any] = {"same": _same, "is_": operator.is_}
        tests = ["True"]
        for n, (table, key, value) in enumerate(self._entries):
            names |= {f"table{n}": table, f"key{n}": key, f"value{n}": value}
            tests.append(f"key{n} not in table{n}" if value is MISSING else f"table{n}[key{n}] is value{n}")
        for n, (read, old) in enumerate(self._values):
            owner, attribute = _attribute_read_by(read)
            names |= {f"read{n}": read, f"owner{n}": owner, f"old{n}": old}
            reading = f"owner{n}.{attribute}" if attribute else f"read{n}()"
            tests.append(f"((new := {reading}) is old{n} or same(new, old{n}))")
        for n, (container, items) in enumerate(self._contents):
            names |= {f"container{n}": container, f"items{n}": items}
            tests.append(f"len(container{n}) == len(items{n}) and all(map(is_, container{n}, items{n}))")
        # As globals, the names would be slow to read wherever two functions share this code.
        enclose = eval(_compiled(f"lambda {', '.join(names)}: lambda: {' and '.join(tests)}"), {})
        test: Callable[[], bool] = enclose(*names.values())
        return test

    def _are_same(self) -> bool:
        return (
            all(_same(table.get(key, MISSING), old) for table, key, old in self._entries)
            and all(_same(read(), old) for read, old in self._values)
            and all(len(now) == len(items) and all(map(_same, now, items)) for now, items in self._contents)
        )

    def accept_changes(self) -> None:
        """Makes them hold for the values that are there now."""
        self._entries = [(table, key, table.get(key, MISSING)) for table, key, _ in self._entries]
        with contextlib.suppress(Exception):
            self._values = [(read, read()) for read, _ in self._values]
            self._contents = [(container, tuple(container)) for container, _ in self._contents]
        vars(self).pop("surely_hold", None)


def _attribute_read_by(read: Callable[[], Any]) -> tuple[object, str]:
    """The owner and the name, if it just reads one of the attributes that every trace depends on."""
    if isinstance(read, functools.partial) and read.func is getattr and read.args[1:] in _USUAL_ATTRIBUTES:
        return read.args[0], read.args[1]
    return None, ""


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<guards>", "eval")


def _same(new: Any, old: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and True, and 0.0 from -0.0, and runs none of the user's code."""
    if new is old:
        return True
    kind = type(new)
    if kind is not type(old):
        return False
    if kind is tuple:
        return len(new) == len(old) and all(map(_same, new, old))
    if kind is float:
        return repr(new) == repr(old)
    return kind in _BY_VALUE and bool(new == old)
