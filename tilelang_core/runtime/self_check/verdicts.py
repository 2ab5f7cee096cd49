"""Remembers the self-check's verdict, and chooses the architecture to compile for by that."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import threading
import warnings

from tilelang_core import forks
from tilelang_core.errors import TileLangWarning
from tilelang_core.plugin.backend import Fallback, Target
from tilelang_core.plugin.chip import Model
from tilelang_core.plugin.targets import REFERENCE, plugin_of
from tilelang_core.runtime import cache, variant

SKIP_VARIABLE = "TILELANG_SKIP_SELF_CHECK"
_lock = threading.Lock()


class Verdict(Model):
    failure: str = ""
    """What went wrong first."""
    has_run: bool = True
    """False if no kernel is to blame: the device could not be opened, or the kernels could not be built."""


def trusted(target: Target) -> Target:
    """The target itself, or the plugin's proven one if it fails on this machine's device."""
    found = first_contact(target)
    if found is None or not found[1].failure:
        return target
    fallback, verdict = found
    text = (
        f"{target} did not pass its self-check on this device, so kernels are compiled for the slower {fallback.arch}: "
        f"{verdict.failure}\nPlease run `tile-checkup` (pip install ./conformance), which also checks again, "
        "and attach its file to an issue in TileLang's repository."
    )
    warnings.warn(text, TileLangWarning, 1)  # From one line, so it is shown once.
    return target.model_copy(update={"arch": fallback.arch})


def first_contact(target: Target) -> tuple[Fallback, Verdict] | None:
    """`None` if the target needs no check here."""
    fallback = None if os.environ.get(SKIP_VARIABLE) == "1" else _fallback(target)
    if fallback is None:
        return None
    with forks.delayed(), _lock:
        return fallback, _remembered(target, fallback)


def check_again(target: Target) -> Verdict:
    """Checks any target now. If kernels depend on its verdict, this one takes the old one's place."""
    verdict = _check(target)
    if fallback := _fallback(target):
        _store(_key(target, fallback), verdict)
        _remembered.cache_clear()
    return verdict


def _fallback(target: Target) -> Fallback | None:
    if target == REFERENCE or target.simulated:
        return None
    found: Fallback | None = plugin_of(target).ask("tilelang_fallback", target=target)
    return found


@functools.cache
def _remembered(target: Target, fallback: Fallback) -> Verdict:
    key = _key(target, fallback)
    if entry := cache.read(key):
        with contextlib.suppress(ValueError):
            return Verdict.model_validate_json(entry.manifest)
    verdict = _check(target)
    _store(key, verdict)
    return verdict


def _key(target: Target, fallback: Fallback) -> str:
    parts = ["self-check", target.model_dump(), fallback.setup, variant.compiler_of(plugin_of(target))]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _store(key: str, verdict: Verdict) -> None:
    if verdict.has_run:  # A device that was merely full or busy gets another chance.
        cache.write(key, cache.Entry(verdict.model_dump_json().encode(), b""))


def _check(target: Target) -> Verdict:
    from tilelang_core.runtime.self_check import child

    return child.check(target)
