"""Describes values as JSON that is the same in every process, so that a stored search can be found again.

These descriptions name the stored files. A change to one loses every user's results, unless the old name is tried too.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from tilelang_core.runtime.watch import Watch

_DEEPEST = 6


def describe(value: Any, depth: int = 0) -> JsonValue:
    inner = functools.partial(describe, depth=depth + 1)
    if depth > _DEEPEST:
        return type(value).__name__
    if isinstance(value, enum.Enum):
        return str(value.value) if isinstance(value, str) else f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else repr(value)
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "data_ptr") and not isinstance(value, type):
        strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, tuple | list):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, Mapping):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType | types.MethodType):
        return f"{value.__name__} {_digest(value)}"
    if inspect.isroutine(value) or isinstance(value, type):
        return str(value.__name__)
    if " at 0x" in repr(value) and hasattr(value, "__dict__"):
        return {type(value).__name__: inner(vars(value))}
    return repr(value)


def describe_config(config: Mapping[str, Any]) -> dict[str, JsonValue]:
    return {str(name): describe(value) for name, value in config.items()}


def _digest(function: Any) -> str:
    """Of its text, its helpers' text, and the constants that they read. Lists and dicts are taken for scratch."""
    watch = Watch(function)
    texts = sorted(_text(helper) for helper in watch.functions)
    constants = sorted(f"{name}={describe(value)}" for name, value in watch.named if _is_constant(value))
    defaults = [describe(value) for value in function.__defaults__ or () if _is_constant(value)]
    return hashlib.sha256(repr([texts, constants, defaults]).encode()).hexdigest()[:16]


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str | enum.Enum) or type(value).__name__ == "dtype"


def _text(function: types.FunctionType) -> str:
    """Without decorators: a longer list of configurations is still the same search."""
    try:
        text = inspect.getsource(function.__code__)
    except (OSError, TypeError):
        return function.__code__.co_code.hex() + repr([c for c in function.__code__.co_consts if _is_constant(c)])
    start = re.search(r"^\s*def\s", text, re.MULTILINE)
    return " ".join(text[start.start() if start else 0 :].split())
