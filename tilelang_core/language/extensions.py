"""The names and keywords that plugins add to the language."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tilelang_core.errors import TileLangError
from tilelang_core.language.diagnostics import closest, here, invalid

_F = TypeVar("_F", bound=Callable[..., Any])


def plugin_name(name: str) -> Any:
    """What a plugin offers under `name`, or `None`. Discovery is loaded only now, since most programs never ask."""
    try:
        return importlib.import_module("tilelang_core.plugin.discovery").language_name(name)
    except TileLangError as error:
        error.span = error.span or here()
        raise


def extensible(operation: _F) -> _F:
    """Hands a call with a keyword that `operation` lacks to the plugin that offers `"operation.keyword"`."""
    code = operation.__code__
    known = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    @functools.wraps(operation)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if known.issuperset(kwargs):
            return operation(*args, **kwargs)
        extra = [keyword for keyword in kwargs if keyword not in known]
        for keyword in extra:
            if dialect := plugin_name(f"{operation.__name__}.{keyword}"):
                return dialect(*args, **kwargs)
        guess = closest(extra[0], known)
        fix = f"Did you mean `{guess}`?" if guess else f"Its parameters are {', '.join(sorted(known))}."
        raise invalid(f"T.{operation.__name__} has no parameter `{extra[0]}`.", fix)

    return cast(_F, dispatch)
