"""`@tilelang.autotune` and `AutoTuner`: choose compile-time arguments by timing them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tilelang_core.errors import ArgumentError
from tilelang_core.language.diagnostics import closest
from tilelang_core.language.eager import call_key
from tilelang_core.plugin.targets import resolve
from tilelang_core.runtime import tracing
from tilelang_core.runtime.jit import JITImpl, jit
from tilelang_core.runtime.kernel import JITKernel, Request
from tilelang_core.runtime.tuning.naming import describe
from tilelang_core.runtime.tuning.settings import Config, TrialSettings, given_inputs

if TYPE_CHECKING:
    from tilelang_core.runtime.tuning.search import AutotuneResult

Configs = Iterable[Mapping[str, Any]] | Callable[..., Iterable[Mapping[str, Any]]]
_PASS_CONFIGS = "pass_configs"
_OPTIONS = ("out_idx", _PASS_CONFIGS, "compile_flags")


class Tuned:
    """A function under `@tilelang.autotune`. It is called like the `@tilelang.jit` function inside it."""

    def __init__(self, impl: JITImpl, configs: Configs, settings: TrialSettings, unspecialised: Iterable[str]) -> None:
        if not isinstance(impl, JITImpl):
            raise ArgumentError("@tilelang.autotune goes directly above @tilelang.jit")
        functools.update_wrapper(self, impl, updated=())
        self._impl, self._settings = impl, settings
        self.signature, self.out_idx = impl.signature, impl.out_idx
        self._configs = configs if callable(configs) else self._checked(configs)
        self._not_in_key = {unspecialised} if isinstance(unspecialised, str) else set(unspecialised)
        self._results: dict[Hashable, AutotuneResult | None] = {}
        self._impls: dict[Hashable, JITImpl] = {}
        self._token = tracing.enrol(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and tracing.is_tracing():
            from tilelang_core.runtime.torch_ops import call_function

            return call_function(self._token, args, kwargs)
        kernel, arguments = self._bind(args, kwargs)
        return kernel if arguments is None else kernel(*arguments)

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The best kernel for these arguments."""
        impl, kwargs, result = self._settled(args, kwargs)
        kernel = impl.compile(*args, **kwargs)
        return result.mark(kernel) if result else kernel

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Any:
        impl, kwargs, _ = self._settled(args, kwargs)
        return impl.get_tir(*args, **kwargs)

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    @property
    def _run_time_names(self) -> frozenset[str]:
        return self._impl._run_time_names

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITKernel, list[Any] | None]:
        impl, kwargs, result = self._settled(args, kwargs)
        kernel, arguments = impl._bind(args, kwargs)
        return result.mark(kernel) if result else kernel, arguments

    def _checked(self, configs: Iterable[Mapping[str, Any]]) -> list[Config]:
        listed, parameters = [dict(config) for config in configs], self.signature.parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in {key for config in listed for key in config} - {*parameters, _PASS_CONFIGS}:
                guess = closest(str(key), parameters)
                cause = f"a configuration names {key!r}, which is no parameter of {self._impl.func.__name__}"
                raise ArgumentError(cause, fix=guess and f"did you mean {guess!r}?")
        return listed

    def _applied(self, config: Config, kwargs: dict[str, Any]) -> tuple[JITImpl, dict[str, Any]]:
        keywords = {**kwargs, **config}
        if _PASS_CONFIGS not in config or _PASS_CONFIGS in self.signature.parameters:
            return self._impl, keywords
        extra = keywords.pop(_PASS_CONFIGS) or {}
        if (key := call_key(extra)) not in self._impls:
            self._impls[key] = self._impl._with_configs(extra)
        return self._impls[key], keywords

    def _settled(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[JITImpl, dict[str, Any], AutotuneResult | None]:
        given = {**dict(zip(self.signature.parameters, args, strict=False)), **kwargs}
        key = self._key(given)
        if key in self._results:
            result = self._results[key]
        else:
            result = self._search(args, kwargs, given)
            self._results[self._key(given)] = result
        return *self._applied(result.config if result else {}, kwargs), result

    def _key(self, given: Mapping[str, Any]) -> Hashable:
        return frozenset(
            (name, (*map(int, value.shape), value.dtype, value.device) if _is_tensor(value) else call_key(value))
            for name, value in given.items()
            if name not in self._not_in_key
        )

    def _search(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any]) -> AutotuneResult | None:
        configs = self._checked(self._configs(*args, **kwargs)) if callable(self._configs) else self._configs
        if any(name in given for config in configs for name in config):
            return None

        from tilelang_core.runtime.tensors import real
        from tilelang_core.runtime.tuning.search import Search, Subject

        target = resolve(self._impl._settings["target"])

        def trace(config: Config) -> Request:
            impl, keywords = self._applied(config, kwargs)
            return impl._request(args, keywords, target)

        def compile(config: Config) -> JITKernel:
            impl, keywords = self._applied(config, kwargs)
            return impl.compile(*args, **keywords)

        inputs = given_inputs.get()
        arguments = self._run_time_arguments(args, kwargs, configs)
        if arguments is not None:
            # A run-time scalar's value needs no new search.
            passed = (name for name in self._run_time_names if given.get(name) is not None)
            self._not_in_key.update(name for name in passed if not _is_tensor(given[name]))
            if inputs is None and self._settings.supply_prog is None and any(map(_is_tensor, arguments)):
                inputs = list(map(real, arguments))
        specialised = {name: real(value) for name, value in given.items() if name not in self._not_in_key}
        identity = {
            "source": describe(self._impl.func),
            "arguments": describe(specialised),
            "options": describe({name: self._impl._settings[name] for name in _OPTIONS}),
            "inputs": describe([value for value in given_inputs.get() or () if _is_tensor(value)]),
        }
        name = getattr(self._impl.func, "__name__", "kernel")
        return Search(Subject(name, identity, target, inputs, trace, compile), self._settings, configs).run()

    def _run_time_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], configs: list[Config]) -> Any:
        """Finding them may trace the function, which a bad configuration must not prevent."""
        for config in configs:
            with contextlib.suppress(Exception):
                return self._impl._run_time_arguments(args, self._applied(config, kwargs)[1])
        return None


def _is_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr")


def autotune(
    *, configs: Configs, do_not_specialize: Iterable[str] | None = None, **settings: Any
) -> Callable[[JITImpl], Tuned]:
    """Goes above `@tilelang.jit`, and picks the fastest of `configs` for each set of arguments.

    `configs` is a list of dicts of compile-time arguments, or a function from the call's arguments to one. A call
    that gives any of those arguments itself is compiled as it stands. Arguments named in `do_not_specialize` share
    one search. The other keywords are the fields of `TrialSettings`.
    """
    return functools.partial(
        Tuned, configs=configs, settings=TrialSettings(**settings), unspecialised=do_not_specialize or ()
    )


class AutoTuner:
    """The autotuner as an object, for a function that takes a configuration and returns a program."""

    def __init__(self, fn: Callable[..., Any], configs: Configs, **settings: Any) -> None:
        self._fn, self._configs = fn, configs
        self._compile_args: dict[str, Any] = {}
        self._settings = TrialSettings(**{"timeout": 180, **settings})

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs, **settings: Any) -> AutoTuner:
        return cls(kernel, configs, **settings)

    def set_compile_args(self, out_idx: Any = None, **options: Any) -> AutoTuner:
        """Takes the options of `tilelang.compile`."""
        self._compile_args = {"out_idx": out_idx, **options}
        return self

    def set_profile_args(self, **settings: Any) -> AutoTuner:
        """Takes the fields of `TrialSettings`."""
        self._settings = dataclasses.replace(self._settings, **settings)
        return self

    def run(
        self, warmup: float | None = None, rep: float | None = None, timeout: float | None = None, **more: Any
    ) -> AutotuneResult:
        """Takes the fields of `TrialSettings`, such as `executor`, for this run alone."""
        budgets: dict[str, Any] = {"warmup": warmup, "rep": rep, "timeout": timeout, **more}
        settings = dataclasses.replace(self._settings, **{name: n for name, n in budgets.items() if n is not None})
        impl = self._fn if isinstance(self._fn, JITImpl) else jit(**self._compile_args)(self._fn)
        result = Tuned(impl, self._configs, settings, ())._search((), {}, {})
        assert result is not None  # With no arguments given, there is always a search.
        return result
