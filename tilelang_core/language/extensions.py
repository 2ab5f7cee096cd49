"""The names and keywords that plugins add to the language."""

from __future__ import annotations

import functools
import importlib
import json
import re
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar, cast

from tilelang_core.errors import TileLangError
from tilelang_core.language.diagnostics import NameNotSupported, closest, here, invalid
from tilelang_core.language.trace import tracing

_F = TypeVar("_F", bound=Callable[..., Any])


def plugin_name(name: str) -> Any:
    """What a plugin offers under `name`, or `None`. Discovery is loaded only now, since most programs never ask."""
    discovery = importlib.import_module("tilelang_core.plugin.discovery")
    try:
        found = discovery.language_name(name)
    except TileLangError as error:
        raise NameNotSupported(error.cause, here(), error.fix) from None
    if found is None:
        _require_owner(name, discovery.registry())
    return found


def _require_owner(name: str, registry: Any) -> None:
    """Says what to install, if `name` belongs to a known plugin that is missing."""
    for hint in json.loads(resources.files("tilelang_core.plugin").joinpath("install_hints.json").read_bytes()):
        kind = hint["kinds"][0]
        if kind in registry.plugins or not re.fullmatch(hint.get("language", ""), name):
            continue
        failure = registry.broken.get(kind)
        state = f"did not load: {failure}" if failure else "is not installed."
        cause = f"`{name.rpartition('.')[2]}` comes from the plugin {hint['package']}, which {state}"
        raise NameNotSupported(cause, here(), hint["install"])


def extensible(operation: _F) -> _F:
    """Hands a call with a keyword that `operation` lacks to the plugin that offers `"operation.keyword"`.

    Inside a plugin's own form of `T.Kernel`, every call goes to its `"operation.<target>"`, if it offers that.
    """
    code = operation.__code__
    known = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    @functools.wraps(operation)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        launch = trace.launch if (trace := tracing()) else None
        if launch and launch.dialect and (own := plugin_name(f"{operation.__name__}.{launch.dialect}")):
            return own(*args, **kwargs)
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
