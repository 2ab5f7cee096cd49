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
            if not self._are_identical() and not self._are_same():
                return False
            for container, items in self._contents:
                if len(container) != len(items):
                    return False
                if items and not all(map(operator.is_, container, items)) and not all(map(_same, container, items)):
                    return False
        except Exception:  # An entry or a cell was emptied, or another thread is changing a container.
            return False
        return True

    @functools.cached_property
    def _are_identical(self) -> Callable[[], bool]:
        return _identity_test(self._entries, self._values)

    def _are_same(self) -> bool:
        if not all(_same(table.get(key, MISSING), old) for table, key, old in self._entries):
            return False
        return all(_same(read(), old) for read, old in self._values)

    def accept_changes(self) -> None:
        """Makes them hold for the values that are there now."""
        self._entries = [(table, key, table.get(key, MISSING)) for table, key, _ in self._entries]
        with contextlib.suppress(Exception):
            self._values = [(read, read()) for read, _ in self._values]
            self._contents = [(container, tuple(container)) for container, _ in self._contents]
        self._are_identical = _identity_test(self._entries, self._values)


def _identity_test(
    entries: list[tuple[Mapping[Any, Any], Any, Any]], values: list[tuple[Callable[[], Any], Any]]
) -> Callable[[], bool]:
    """One long expression tests them much faster than a loop."""
    if len(entries) + len(values) > _MOST_COMPILED:
        return lambda: False
    names: dict[str, Any] = {"same": _same}
    for number, (table, key, value) in enumerate(entries):
        names |= {f"table{number}": table, f"key{number}": key, f"value{number}": value}
    for number, (read, value) in enumerate(values):
        names |= {f"read{number}": read, f"old{number}": value}
    test: Callable[[], bool] = eval(_compiled(tuple(value is MISSING for *_, value in entries), len(values)), names)
    return test


@functools.lru_cache(256)
def _compiled(missing: tuple[bool, ...], values: int) -> CodeType:
    tests = [
        f"key{n} not in table{n}" if absent else f"table{n}[key{n}] is value{n}" for n, absent in enumerate(missing)
    ]
    tests += [f"((new := read{n}()) is old{n} or same(new, old{n}))" for n in range(values)]
    return compile(f"lambda: {' and '.join(['True', *tests])}", "<guards>", "eval")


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
