"""Finds the installed plugins. A broken one costs only its own targets."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from tilelang_core import forks
from tilelang_core.errors import KernelError, TargetError, UnsupportedError
from tilelang_core.plugin import hooks
from tilelang_core.plugin.backend import Backend


class Plugin:
    """One plugin's hooks. Each has a manager to itself, so that no answer depends on what else is installed."""

    def __init__(self, implementation: object) -> None:
        self.implementation = implementation
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        self._manager.register(implementation)
        backend = self._manager.hook.tilelang_backend()
        if not isinstance(backend, Backend):
            raise TargetError("its hook tilelang_backend does not return a Backend")
        if backend.contract > hooks.CONTRACT_VERSION:
            raise TargetError(
                f"it needs plugin contract {backend.contract}, and this core has {hooks.CONTRACT_VERSION}",
                fix="install a newer tilelang-core",
            )
        self._manager.check_pending()
        self.backend = backend

    def ask(self, hook: str, **arguments: Any) -> Any:
        """The hook's answer, or `None` if the plugin does not implement it."""
        with forks.delayed():
            return getattr(self._manager.hook, hook)(**arguments)

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def require(self, hook: str, **arguments: Any) -> Any:
        answer = self.ask(hook, **arguments)
        if answer is None:
            raise UnsupportedError(f"the {self.backend.kind} plugin does not implement {hook}")
        return answer


@dataclass
class Registry:
    plugins: dict[str, Plugin] = field(default_factory=dict)
    """By kind."""
    broken: dict[str, Exception] = field(default_factory=dict)
    """Why a plugin did not load, by the name of its entry point."""

    def add(self, implementation: object) -> Plugin:
        plugin = Plugin(implementation)
        kind = plugin.backend.kind
        if self.plugins.setdefault(kind, plugin).implementation is not implementation:
            raise TargetError(f"another plugin already provides the target {kind!r}")
        return plugin


_discovering = threading.RLock()


def registry() -> Registry:
    with forks.delayed(), _discovering:
        return _discover()


@functools.cache
def _discover() -> Registry:
    found = Registry()
    for entry_point in _entry_points():
        try:
            found.add(entry_point.load())
        except Exception as error:
            found.broken[entry_point.name] = error
    return found


def _entry_points() -> list[metadata.EntryPoint]:
    """As `metadata.entry_points` finds them, but without parsing the metadata of every package that is installed."""
    ours: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        if hooks.ENTRY_POINT_GROUP in (distribution.read_text("entry_points.txt") or ""):
            ours.setdefault(getattr(distribution, "_normalized_name", None) or distribution.name, distribution)
    return [point for each in ours.values() for point in each.entry_points.select(group=hooks.ENTRY_POINT_GROUP)]


def backends() -> list[Backend]:
    """Those of the plugins that loaded."""
    return [plugin.backend for plugin in registry().plugins.values()]


def register(implementation: object) -> None:
    """Adds a plugin that is not installed, such as one under test: a module or object with hook implementations."""
    registry().add(implementation)


def unregister(kind: str) -> None:
    """Removes the plugin with this `Backend.kind`."""
    del registry().plugins[kind]


def language_name(name: str) -> Any:
    """What the plugins mean by `T.<name>`, or `None` if none of them has it."""
    offers = {kind: plugin.ask("tilelang_language") or {} for kind, plugin in registry().plugins.items()}
    found = {kind: names[name] for kind, names in offers.items() if name in names}
    if len(found) > 1:
        raise KernelError(
            f"T.{name} is ambiguous: the plugins {' and '.join(found)} each define it",
            fix="import it from the plugin that you mean",
        )
    return next(iter(found.values()), None)
