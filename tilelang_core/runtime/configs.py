"""Turns `pass_configs` and `compile_flags` into `Options`."""

from __future__ import annotations

import difflib
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tilelang_core.errors import ArgumentError, TileLangWarning
from tilelang_core.plugin.options import Options

Flags = str | Iterable[str] | None

_FLAGS_KEY, _PRECISE_KEY = "tl.device_compile_flags", "tl.disable_fast_math"
_SWITCHES = {
    # key: the field, and its value when the key is true
    "tl.enable_fast_math": ("fast_math", True),
    "tl.exact_float32": ("exact_float32", True),
    "tl.fast_float8_accumulation": ("fast_float8_accumulation", True),
    "tl.keep_tiles": ("keep_tiles", True),
    "tl.disable_thread_storage_sync": ("barriers", False),
    "tirx.disable_vectorize": ("vectorize", False),
    "tir.disable_vectorize": ("vectorize", False),
    "tl.disable_warp_specialized": ("specialize", False),
    "tl.enable_async_copy": ("async_copy", True),
    "tl.disable_shared_memory_reuse": ("reuse_memory", False),
    "tl.disable_data_race_check": ("check_races", False),
}


def options_of(configs: Iterable[tuple[Any, Any]], flags: Iterable[Flags], plugin_keys: Iterable[str] = ()) -> Options:
    """A later entry of `configs` replaces an earlier one; flags are concatenated."""
    settings = {str(getattr(key, "value", key)): value for key, value in configs if value is not None}
    words = [word for group in (*flags, settings.pop(_FLAGS_KEY, None)) for word in _words(group)]
    fields: dict[str, Any] = {}
    for key, (field, when_true) in _SWITCHES.items():
        if key in settings:
            fields[field] = _switch(key, settings.pop(key)) == when_true
    if _switch(_PRECISE_KEY, settings.pop(_PRECISE_KEY, False)):
        fields["fast_math"] = False
    known = [*_SWITCHES, _FLAGS_KEY, _PRECISE_KEY, *plugin_keys]
    for key in settings:
        if key not in known and (nearest := difflib.get_close_matches(key.lower(), known, 1, cutoff=0.9)):
            warnings.warn(f"the pass config {key!r} has no effect; did you mean {nearest[0]!r}?", TileLangWarning, 2)
    rest = {key: value if isinstance(value, int | str) else repr(value) for key, value in sorted(settings.items())}
    return Options(flags=tuple(words), plugin=rest, **fields)


def entries_of(pass_configs: Mapping[Any, Any] | None) -> list[tuple[Any, Any]]:
    if pass_configs is not None and not isinstance(pass_configs, Mapping):
        raise ArgumentError(f"pass_configs must be a dict, but is {pass_configs!r}")
    return list((pass_configs or {}).items())


def _switch(key: str, value: object) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"the pass config {key!r} must be True or False, but is {value!r}")
    return bool(value)


def _words(flags: Flags) -> list[str]:
    try:
        return [word for text in ([flags] if isinstance(flags, str) else flags or ()) for word in shlex.split(text)]
    except (TypeError, AttributeError, ValueError):
        raise ArgumentError(f"compile flags must be a string or a list of strings, but are {flags!r}") from None
