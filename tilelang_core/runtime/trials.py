"""The autotuner's search: compiles each configuration, checks it, times it, and keeps the fastest."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, TileLangError
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.runtime.log import logger
from tilelang_core.runtime.supply import KernelParam, TensorSupplyType

Config = dict[str, Any]
_Result = TypeVar("_Result")
_given_inputs: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("autotune_inputs", default=None)


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    """`warmup` and `rep` are milliseconds, and `timeout` is seconds for one trial.

    With `early_stop`, a configuration whose first calls take `early_stop_factor` times the best is timed no further.
    Inputs are always reused between trials, so `cache_input_tensors` has no effect.
    """

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str = "event"


@dataclass(frozen=True)
class AutotuneResult:
    """Times are in milliseconds."""

    kernel: JITKernel
    config: Config
    latency: float
    ref_latency: float | None

    def mark(self, kernel: JITKernel) -> JITKernel:
        kernel.config, kernel.latency, kernel.ref_latency = dict(self.config), self.latency, self.ref_latency
        return kernel


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Searches inside this block run on these arguments, given one by one or as a list. They are left unchanged."""
    token = _given_inputs.set(
        list(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)
    )
    try:
        yield
    finally:
        _given_inputs.reset(token)


class Search:
    def __init__(self, settings: TrialSettings, call_arguments: Sequence[Any] | None = None) -> None:
        self.settings = settings
        self.given = _given_inputs.get()
        if self.given is None and settings.supply_prog is None and call_arguments is not None:
            self.given = list(call_arguments)
        self.made: tuple[list[KernelParam], list[Any]] | None = None

    def run(self, build: Callable[[Config], JITKernel], configs: Sequence[Config]) -> AutotuneResult:
        if not configs:
            raise ArgumentError("the autotuner was given no configurations")
        # All compile before any is timed, so that compiling does not slow the launches.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            builds = [pool.submit(build, config) for config in configs]
        best: tuple[float, JITKernel, Config] | None = None
        failures: list[tuple[Config, Exception]] = []
        for config, built in zip(configs, builds, strict=True):
            try:
                kernel = built.result()
                trial = functools.partial(self._trial, kernel, self._inputs(kernel), best[0] if best else None)
                latency = _within(self.settings.timeout, trial)
            except Exception as error:
                logger.info("%s failed: %s", config, error)
                failures.append((config, error))
                continue
            logger.info("%s takes %.4f ms", config, latency)
            if best is None or latency < best[0]:
                best = latency, kernel, config
        if best is None:
            config, first = failures[0]
            raise TileLangError(f"all {len(configs)} configurations failed. The first, {config}: {first}") from first
        if failures:
            logger.warning(
                "%d of %d configurations failed. The first, %s: %s", len(failures), len(configs), *failures[0]
            )
        latency, kernel, config = best
        reference = self.settings.ref_prog and self._time(kernel, self._inputs(kernel), self.settings.ref_prog)
        result = AutotuneResult(kernel, config, latency, reference or None)
        result.mark(kernel)
        return result

    def _inputs(self, kernel: JITKernel) -> list[Any]:
        """Fresh copies of those that the kernel writes, so that no trial sees another's results."""
        import torch

        from tilelang_core.runtime.tensors import private_copy

        profiler = kernel.get_profiler(self.settings.supply_type)
        params = profiler._get_params()
        inputs = self.given
        if inputs is None:
            if self.made is None or self.made[0] != params:
                supply = self.settings.supply_prog
                self.made = params, list(supply(params) if supply else profiler._get_inputs())
            inputs = self.made[1]
        program = kernel.prim_func
        written = ir.writes(stmt for launch in program.launches for stmt in launch.body)
        declared = [param for param in program.params if param not in program.outputs]
        if len(inputs) != len(declared):
            raise ArgumentError(f"{program.name} takes {len(declared)} arguments, but the autotuner got {len(inputs)}")
        copies = [
            private_copy(given) if param in written and isinstance(given, torch.Tensor) else given
            for param, given in zip(declared, inputs, strict=True)
        ]
        # The trial's thread has a stream of its own.
        for device in {given.device for given in copies if isinstance(given, torch.Tensor)}:
            torch.get_device_module(device).synchronize()
        return copies

    def _trial(self, kernel: JITKernel, inputs: list[Any], best: float | None) -> float:
        settings, profiler = self.settings, kernel.get_profiler()
        if settings.ref_prog is not None and not settings.skip_check:
            if settings.manual_check_prog is not None:
                profiler.manual_assert_close(settings.ref_prog, inputs, settings.manual_check_prog)
            else:
                tolerances = settings.atol, settings.rtol, settings.max_mismatched_ratio
                profiler.assert_allclose(settings.ref_prog, inputs, *tolerances)
        if settings.early_stop and best is not None:
            estimate = self._time(kernel, inputs, n_warmup=1, n_repeat=3)
            if estimate > best * settings.early_stop_factor:
                return estimate
        return self._time(kernel, inputs)

    def _time(
        self, kernel: JITKernel, inputs: list[Any], func: Any = None, n_warmup: int = 0, n_repeat: int = 0
    ) -> float:
        budgets = self.settings.warmup, self.settings.rep, n_warmup, n_repeat
        return float(kernel.get_profiler().do_bench(func, *budgets, inputs, self.settings.backend))


def _within(seconds: float, work: Callable[[], _Result]) -> _Result:
    """Python cannot stop a thread, so one that overruns is abandoned."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"the trial took more than {seconds} s")
    return outcome.result()
