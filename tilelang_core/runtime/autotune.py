"""`@tilelang.autotune` and `AutoTuner`: choose compile-time arguments by timing them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tilelang_core import forks
from tilelang_core.errors import ArgumentError
from tilelang_core.language.diagnostics import closest
from tilelang_core.language.eager import call_key
from tilelang_core.plugin.targets import resolve
from tilelang_core.runtime.captures.guards import Guards
from tilelang_core.runtime.jit import Decorated, JITImpl, jit
from tilelang_core.runtime.kernel import JITKernel, Request
from tilelang_core.runtime.tracing import size_of
from tilelang_core.runtime.tuning.naming import describe
from tilelang_core.runtime.tuning.settings import Config, TrialSettings, given_inputs

if TYPE_CHECKING:
    from tilelang_core.runtime.tuning.estimates import Estimate
    from tilelang_core.runtime.tuning.search import AutotuneResult, Subject

Choices = Iterable[Mapping[str, Any]] | Mapping[str, Any]
"""Configurations, or the values that each argument may take."""
Configs = Choices | Callable[..., Choices]
_PASS_CONFIGS = "pass_configs"
_OPTIONS = ("out_idx", _PASS_CONFIGS, "compile_flags")


class _Choice(NamedTuple):
    kernel: JITKernel
    arguments: list[Any] | None
    config: Config
    guards: Guards | None


class Tuned(Decorated):
    """A function under `@tilelang.autotune`. It is called like the `@tilelang.jit` function inside it."""

    def __init__(self, impl: JITImpl, configs: Configs, settings: TrialSettings, unspecialised: Iterable[str]) -> None:
        if not isinstance(impl, JITImpl):
            raise ArgumentError("@tilelang.autotune goes directly above @tilelang.jit")
        super().__init__(impl.func, impl.out_idx, impl.target)
        self._impl, self._settings = impl, settings
        self._configs: Configs = configs if callable(configs) else self._checked(configs)
        self._not_in_key = {unspecialised} if isinstance(unspecialised, str) else set(unspecialised)
        self._results: dict[Hashable, list[AutotuneResult]] = {}
        self._impls: dict[Hashable, JITImpl] = {}
        self._locks: dict[int, threading.RLock] = {}

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The best kernel for these arguments."""
        return self._find(args, kwargs, partial=True).kernel

    def rank(self, /, *args: Any, **kwargs: Any) -> list[Estimate]:
        """Each configuration with the cost model's `latency` for these arguments, the best first. None is compiled."""
        from tilelang_core.runtime.tuning.search import rank

        configs = self._configs_for(args, kwargs)
        return rank(self._subject(args, kwargs, self._given(args, kwargs), configs), self._settings, configs)

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Any:
        choices = self._choices_for(args, kwargs)
        impl, keywords = self._applied(choices[0].config if choices else {}, kwargs)
        return impl.get_tir(*args, **keywords)

    @property
    def _run_time_names(self) -> frozenset[str]:
        return self._impl._run_time_names

    def _constructor_arguments(self) -> dict[str, Any]:
        settings = dataclasses.replace(self._settings, executor=None)
        return {"impl": self._impl, "configs": self._configs, "settings": settings, "unspecialised": self._not_in_key}

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITKernel, list[Any] | None]:
        kernel, arguments, config, guards = self._find(args, kwargs, partial=False)
        if arguments is not None and guards and self._run_time_names.isdisjoint(config):
            impl, keywords = self._applied(config, kwargs)
            reads = dict(impl._eager.reads(args, keywords))
            given = self._given(args, kwargs)
            for name in self._run_time_names - self._not_in_key:
                searched_by = (".shape", ".dtype", ".device") if _is_tensor(given.get(name)) else ()
                reads[name] = {*reads.get(name, ()), *searched_by}
            self._shortcuts.learn(args, kwargs, (kernel, arguments), guards, self._run_time_names, reads)
        elif arguments is None and guards and not hasattr(self.func, "__wrapped__"):
            self._shortcuts.learn(args, kwargs, (kernel, None), guards, (), {})
        return kernel, arguments

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], partial: bool) -> _Choice:
        results = self._choices_for(args, kwargs)
        if not results:
            traced, arguments = self._impl._find(args, kwargs, partial)
            return _Choice(traced.kernel, arguments, {}, traced.guards)
        for result in results:
            impl, keywords = self._applied(result.config, kwargs)
            traced, arguments = impl._find(args, keywords, partial)
            # The winner was checked as one program. Once its arguments give another, that check proves nothing.
            is_changed = traced.kernel is not result.kernel and result.kernel in traced.kernels.values()
            if not (is_changed and self._settings.checks):
                return _Choice(result._mark(traced.kernel), arguments, result.config, traced.guards)
        with self._searching():
            found = self._search(args, kwargs, self._given(args, kwargs))
        if found:
            results.insert(0, found)
        config = found.config if found else {}
        impl, keywords = self._applied(config, kwargs)
        traced, arguments = impl._find(args, keywords, partial)
        return _Choice(found._mark(traced.kernel) if found else traced.kernel, arguments, config, traced.guards)

    def _configs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Config]:
        return self._checked(self._configs(*args, **kwargs) if callable(self._configs) else self._configs)

    def _checked(self, configs: Choices) -> list[Config]:
        if isinstance(configs, Mapping):
            configs = _combinations(configs)
        try:
            listed, parameters = [dict(config) for config in configs], self.signature.parameters
        except (TypeError, ValueError):
            raise ArgumentError(f"configs must be a list of dicts or a dict of lists, but is {configs!r}") from None
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in {key for config in listed for key in config} - {*parameters, _PASS_CONFIGS}:
                guess = closest(str(key), parameters)
                cause = f"a configuration names {key!r}, which is no parameter of {self.func.__name__}"
                raise ArgumentError(cause, fix=guess and f"did you mean {guess!r}?")
        return listed

    def _applied(self, config: Config, kwargs: dict[str, Any]) -> tuple[JITImpl, dict[str, Any]]:
        keywords = {**kwargs, **config}
        if _PASS_CONFIGS not in config or _PASS_CONFIGS in self.signature.parameters:
            return self._impl, keywords
        extra = keywords.pop(_PASS_CONFIGS) or {}
        if (key := call_key(extra)) not in self._impls:
            self._impls[key] = self._impl._with(extra)
        return self._impls[key], keywords

    def _choices_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[AutotuneResult]:
        """The result of each search with these arguments, the latest first. There is none if they need no search."""
        given = self._given(args, kwargs)
        if (key := self._key(given)) not in self._results:
            with self._searching():
                if (key := self._key(given)) not in self._results:
                    result = self._search(args, kwargs, given)
                    self._results[key := self._key(given)] = [result] if result else []
        return self._results[key]

    def _searching(self) -> threading.RLock:
        """Two searches at once would spoil each other's times. A forked child must not wait for its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.signature.parameters, args, strict=False)), **kwargs}

    def _key(self, given: Mapping[str, Any]) -> Hashable:
        return frozenset((name, _value_key(value)) for name, value in given.items() if name not in self._not_in_key)

    def _search(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any]) -> AutotuneResult | None:
        configs = self._configs_for(args, kwargs)
        placeholders = self._not_in_key & kwargs.keys()
        if any(name in given and name not in placeholders for config in configs for name in config):
            return None

        with forks.delayed():
            from tilelang_core.runtime.tuning.search import Search, first_choice

        subject, settings = self._subject(args, kwargs, given, configs), self._settings
        if settings.search == "first" and not settings.checks:
            return first_choice(subject, settings, configs)
        return Search(subject, settings, configs).run()

    def _subject(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any], configs: list[Config]
    ) -> Subject:
        with forks.delayed():
            from tilelang_core.runtime.tensors import real
            from tilelang_core.runtime.tuning.search import Subject

        target = resolve(self._impl._settings["target"])

        def trace(config: Config) -> Request:
            impl, keywords = self._applied(config, kwargs)
            return impl._request(args, keywords, target)

        def compile(config: Config) -> JITKernel:
            impl, keywords = self._applied(config, kwargs)
            return impl.compile(*args, **keywords)

        inputs = fixed = None if (chosen := given_inputs.get()) is None else list(map(real, chosen))
        arguments = self._run_time_arguments(args, kwargs, configs)
        if arguments is not None:
            # A run-time scalar's value needs no new search.
            passed = (name for name in self._run_time_names if given.get(name) is not None)
            self._not_in_key.update(name for name in passed if not _is_tensor(given[name]))
            if inputs is None and self._settings.supply_prog is None and any(map(_is_tensor, arguments)):
                inputs = list(map(real, arguments))
        specialised = {name: real(value) for name, value in given.items() if name not in self._not_in_key}
        name, identity = getattr(self.func, "__name__", "kernel"), self._identity(specialised, fixed)
        return Subject(name, identity, target, inputs, trace, compile, inputs_are_live=inputs is not fixed)

    def _identity(self, specialised: Mapping[str, Any], inputs: list[Any] | None) -> dict[str, Any]:
        return {
            "source": describe(self.func),
            "arguments": describe(specialised),
            "options": describe({name: self._impl._settings[name] for name in _OPTIONS}),
            "inputs": describe([value for value in inputs or () if _is_tensor(value)]),
        }

    def _run_time_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], configs: list[Config]) -> Any:
        """Finding them may trace the function, which a bad configuration must not prevent."""
        for config in configs:
            with contextlib.suppress(Exception):
                return self._impl._run_time_arguments(args, self._applied(config, kwargs)[1])
        return None


def _combinations(ranges: Mapping[str, Any]) -> list[Config]:
    return [dict(zip(ranges, chosen, strict=True)) for chosen in itertools.product(*map(_listed, ranges.values()))]


def _listed(values: Any) -> Iterable[Any]:
    """The values that an argument may take. What is no collection of them is a single one."""
    if isinstance(values, set):
        return sorted(values, key=repr)  # The order settles ties, so it must be the same in every process.
    if _is_tensor(values) and values.ndim == 1:
        return list(values.tolist())
    return values if isinstance(values, list | tuple | range | Iterator) else [values]


def _is_tensor(value: object) -> bool:
    """NumPy's arrays count, but not its scalars."""
    return hasattr(value, "data_ptr") or (hasattr(value, "__array_interface__") and hasattr(value, "__setitem__"))


def _value_key(value: Any) -> Hashable:
    if _is_tensor(value):
        return *map(size_of, value.shape), value.dtype, getattr(value, "device", None)
    return call_key(value)


def autotune(
    *, configs: Configs, do_not_specialize: Iterable[str] | None = None, **settings: Any
) -> Callable[[JITImpl], Tuned]:
    """Goes above `@tilelang.jit`, and picks the fastest of `configs` for each set of arguments.

    The first call searches, on copies of its inputs. A configuration that is refused, wrong, crashes or hangs is passed
    over, and it is an error if none is left. A call that gives a tuned argument itself is compiled as it stands.

    Args:
        configs: A list of dicts of compile-time arguments; a dict of lists or ranges, for all their combinations; or
            a function from the call's arguments to either.
        do_not_specialize: The names of arguments whose values share one search. A tuned one is searched for even if
            a call gives it by keyword.
        **settings: `ref_prog` is the function to check results against, and `warmup` and `rep` are the milliseconds
            for each trial. `search="first"` takes the cost model's first choice, and times nothing. The manual's page
            on tuning lists the others.

    Examples:
        ```python
        @tilelang.autotune(configs=[{"block": 32}, {"block": 64}], ref_prog=lambda x: 2 * x, warmup=1, rep=1)
        @tilelang.jit(out_idx=-1)
        def double(n, block=None):
            @T.prim_func
            def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
                with T.Kernel(T.ceildiv(n, block)) as b:
                    for i in T.Parallel(block):
                        Y[b * block + i] = 2 * X[b * block + i]

            return main

        assert double(100).config["block"] in (32, 64)
        ```
    """
    chosen = TrialSettings().changed(settings)
    return functools.partial(Tuned, configs=configs, settings=chosen, unspecialised=do_not_specialize or ())


class AutoTuner:
    """The autotuner as an object, for a function that takes a configuration and returns a program."""

    def __init__(self, fn: Callable[..., Any], configs: Configs, **settings: Any) -> None:
        self._fn, self._configs = fn, configs
        self._compile_args: dict[str, Any] = {}
        self._settings = TrialSettings(timeout=180).changed(settings)

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs, **settings: Any) -> AutoTuner:
        return cls(kernel, configs, **settings)

    def set_compile_args(self, out_idx: Any = None, **options: Any) -> AutoTuner:
        """Takes the options of `tilelang.compile`."""
        self._compile_args = options if out_idx is None else {"out_idx": out_idx, **options}
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        """Takes the keywords of `autotune` that check and time."""
        self._settings = self._settings.changed(settings)
        return self

    def run(
        self, warmup: float | None = None, rep: float | None = None, timeout: float | None = None, **more: Any
    ) -> AutotuneResult:
        """Takes the same keywords as `set_profile_args`, for this run alone."""
        budgets: dict[str, Any] = {"warmup": warmup, "rep": rep, "timeout": timeout, **more}
        settings = self._settings.changed({name: n for name, n in budgets.items() if n is not None})
        result = self._tuned(settings)._search((), {}, {})
        assert result is not None  # With no arguments given, there is always a search.
        return result

    def rank(self) -> list[Estimate]:
        """Each configuration with the cost model's `latency`, the best first. None is compiled."""
        return self._tuned(self._settings).rank()

    def _tuned(self, settings: TrialSettings) -> Tuned:
        impl = (self._fn if isinstance(self._fn, JITImpl) else jit(self._fn))._with(**self._compile_args)
        return Tuned(impl, self._configs, settings, ())
