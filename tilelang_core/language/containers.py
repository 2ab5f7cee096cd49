"""Python's lists, dicts and objects are changed once, while compiling. This notices where that misleads."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterator
from typing import Any

from tilelang_core import ir
from tilelang_core.language.buffers import Buffer
from tilelang_core.language.values import Value, Variable

_MOST_ITEMS = 256


def scalars_in(value: object) -> tuple[Any, ...]:
    """The numbers that a container holds, and the IR of its values and buffers. Anything else holds none."""
    return tuple(
        item.expr if isinstance(item, Value) else item.node if isinstance(item, Buffer) else item
        for item in _items(value)
    )


def elements_in(value: object) -> set[ir.Buffer]:
    """The storage that the container's values read, which they do only where they are used."""
    values = [item.expr for item in _items(value) if isinstance(item, Value) and not isinstance(item, Variable)]
    return {load.buffer.storage for load in ir.loads_in(values)}


def _items(value: object) -> Iterator[Any]:
    return itertools.islice(_scalars(value, depth=3), _MOST_ITEMS)


def _scalars(container: Any, depth: int) -> Iterator[Any]:
    is_record = not (callable(container) or isinstance(container, types.ModuleType))
    if is_record and hasattr(container, "__dict__") and not type(container).__module__.startswith("tilelang"):
        container = vars(container)
    if depth and isinstance(container, tuple | list | set | dict):
        for item in container.values() if isinstance(container, dict) else container:
            yield from (item,) if isinstance(item, Value | Buffer | int | float) else _scalars(item, depth - 1)
