"""Takes a call of a `jit` function straight to the kernel that an earlier call like it had.

Working out a call's sizes and compile-time arguments takes longer than a launch. So one generated function reads from
the arguments just what decided that before, and looks it up. The trace's guards are still tested at every call.
"""

from __future__ import annotations

import inspect
import operator
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tilelang_core import forks
from tilelang_core.language.eager import PLAIN, Reads, argument_key, call_key
from tilelang_core.runtime.captures import recording
from tilelang_core.runtime.captures.guards import Guards
from tilelang_core.runtime.kernel import JITKernel

Found = tuple[JITKernel, Sequence[Any] | None]
"""A kernel, and what to launch it with. A factory launches nothing."""
_Pick = Callable[[tuple[Any, ...]], Sequence[Any]]
_REMEMBERED = 4096
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _Omitted:
    """The default of every parameter. Leaving out a tuned argument is not the same as giving its default."""


_OMITTED = _Omitted()


class Shortcuts:
    def __init__(self, signature: inspect.Signature) -> None:
        self._parameters = list(signature.parameters.values())
        self._is_possible = not any(parameter.kind in _VARIADIC for parameter in self._parameters)
        self._names = {each.name for each in self._parameters if each.kind != each.POSITIONAL_ONLY}
        self._is_factory = False
        self._takes_sizes = False
        """Some call has given a `T.const` by its name."""
        self._learning = threading.Lock()
        self._reads: dict[str, frozenset[str]] | None = None
        self._table: dict[Hashable, tuple[Callable[[], bool], Guards, JITKernel, _Pick | None]] = {}
        """Without a `_Pick`, a kernel takes just the parameters that are declared to be passed at run time."""
        self._key: Callable[..., tuple[Hashable, tuple[Any, ...]]]
        self.find: Callable[..., Found | None] = _nothing
        """Takes a call's arguments. It may also raise, for a call that is unlike the earlier ones."""

    def learn(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        found: Found,
        guards: Guards,
        run_time: Collection[str],
        reads: Reads,
    ) -> None:
        """`reads` is all that this call's kernel depended on, of the parameters that are declared `run_time`."""
        if not self._is_possible:
            return
        with forks.delayed(), self._learning:
            kernel, arguments = found
            self._is_factory = arguments is None
            known = self._reads or {}
            wider = known | {name: known.get(name, frozenset()).union(parts) for name, parts in reads.items()}
            takes_sizes = self._takes_sizes or not kwargs.keys() <= self._names
            if (wider, takes_sizes) != (self._reads, self._takes_sizes):
                self._reads, self._takes_sizes, self._table = wider, takes_sizes, {}
                self._generate(run_time, wider)
            try:
                key, values = self._key(*args, **kwargs)
                hash(key)
            except (AttributeError, IndexError, TypeError):
                return
            if len(self._table) >= _REMEMBERED:
                self._table.clear()
            positions = [] if arguments is None else self._positions(values, arguments, run_time)
            if positions is not None:
                pick = None if positions == self._declared(run_time) else _picker(positions)
                self._table[key] = guards.surely_hold, guards, kernel, pick

    def _declared(self, run_time: Collection[str]) -> list[int]:
        return [position for position, parameter in enumerate(self._parameters) if parameter.name in run_time]

    def _positions(
        self, values: tuple[Any, ...], arguments: Sequence[Any], run_time: Collection[str]
    ) -> list[int] | None:
        """Where the kernel's arguments are among the values of all parameters, unless some come from elsewhere."""
        positions = [
            position
            for position, (parameter, value) in enumerate(zip(self._parameters, values, strict=True))
            if parameter.name in run_time or hasattr(value, "data_ptr") or hasattr(value, "__array_interface__")
        ]
        are_same = all(map(operator.is_, map(values.__getitem__, positions), arguments))
        return positions if are_same and len(positions) == len(arguments) else None

    def _generate(self, run_time: Collection[str], reads: Mapping[str, frozenset[str]]) -> None:
        parts, missing, defaults = [], [], []
        for position, parameter in enumerate(self._parameters):
            name = f"p{position}"
            has_own_default = parameter.name in run_time and parameter.default is not parameter.empty
            defaults.append(parameter.default if has_own_default else _OMITTED)
            if parameter.name not in run_time:
                other = f"({name}, kind) if (kind := type({name})) in plain else (argument_key({name}), kind)"
                parts.append(f"{name} if {name} is omitted or type({name}) is int else {other}")
            elif not has_own_default:
                missing.append(f"{name} is omitted")
            if parameter.name in reads:
                read = ", ".join(name + part for part in sorted(reads[parameter.name]))
                parts.append(f"None if {name} is None else ({read})")
        key = _tuple(parts)
        key = f"({key}, *sizes.items())" if self._takes_sizes else key
        values = _tuple(f"p{position}" for position in range(len(self._parameters)))
        declared = _tuple(f"p{position}" for position in self._declared(run_time))
        arguments = "None" if self._is_factory else f"pick({values}) if pick else {declared}"
        self._key = self._function([f"return {key}, {values}"], defaults)
        # Another function that is being traced must see what this one reads.
        doubts = " or ".join([*missing, "recording()", "not (surely_hold() or guards.hold())"])
        body = [
            f"surely_hold, guards, kernel, pick = table[{key}]",
            f"return None if {doubts} else (kernel, {arguments})",
        ]
        self.find = self._function(body, defaults)

    def _function(self, body: Sequence[str], defaults: Sequence[Any]) -> Any:
        """It has the user's parameters, so Python binds the arguments. In `body` they are `p0`, `p1` and so on."""
        numbered = [inspect.Parameter(f"p{at}", parameter.kind) for at, parameter in enumerate(self._parameters)]
        if self._takes_sizes:
            numbered.append(inspect.Parameter("sizes", inspect.Parameter.VAR_KEYWORD))
        heading = inspect.Signature(numbered)
        names: dict[str, Any] = {"table": self._table, "recording": recording.active.get, "omitted": _OMITTED}
        names |= {"plain": PLAIN, "argument_key": call_key if self._is_factory else argument_key}
        exec("\n    ".join([f"def function{heading}:", *body]), names)
        function, code = names["function"], names["function"].__code__
        # The user's names go in only now, so that they cannot hide any of ours.
        theirs = [parameter.name for parameter in self._parameters]
        ours = [f".{name}" for name in code.co_varnames[len(theirs) :]]
        function.__code__ = code.replace(co_varnames=(*theirs, *ours))
        function.__defaults__ = tuple(defaults[: code.co_argcount])
        function.__kwdefaults__ = dict(list(zip(theirs, defaults, strict=True))[code.co_argcount :])
        return function


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _picker(positions: Sequence[int]) -> _Pick:
    (first, *others) = positions
    return operator.itemgetter(*positions) if others else operator.itemgetter(slice(first, first + 1))


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
