"""A search: recalls what is stored, then traces, compiles, checks and times the rest, and keeps the fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from cloudpickle import dumps

from tilelang_core import forks, ir
from tilelang_core.errors import ArgumentError, TargetError, TileLangError, TileLangWarning
from tilelang_core.plugin.backend import Target
from tilelang_core.plugin.targets import REFERENCE, device_type_of, plugin_of
from tilelang_core.runtime import cache, devices, isolation
from tilelang_core.runtime.kernel import JITKernel, Request
from tilelang_core.runtime.log import logger
from tilelang_core.runtime.signature import Signature, signature_of
from tilelang_core.runtime.tuning import trial
from tilelang_core.runtime.tuning.display import Display
from tilelang_core.runtime.tuning.naming import describe, describe_config
from tilelang_core.runtime.tuning.settings import Config, TrialSettings
from tilelang_core.runtime.tuning.store import Store, Trial, canonical
from tilelang_core.runtime.tuning.trial import Job, Outcome
from tilelang_core.runtime.tuning.workload import Supplier, pack, unpack

if TYPE_CHECKING:
    from tilelang_core.runtime.tuning.estimates import Estimate

_MOST_BUILDERS = 16
_LEAST_SECONDS_TO_TRACE = 10
_USUAL_RATIO = 0.01
"""Stands for the default in the names of stored searches."""


@dataclass(frozen=True)
class AutotuneResult:
    """Times are in milliseconds. `trials` has every configuration, the fastest first."""

    kernel: JITKernel
    config: Config
    latency: float | None
    ref_latency: float | None
    trials: tuple[Trial, ...] = ()

    def _mark(self, kernel: JITKernel) -> JITKernel:
        kernel.config, kernel.latency, kernel.ref_latency = dict(self.config), self.latency, self.ref_latency
        return kernel


@dataclass(frozen=True)
class Subject:
    """What is tuned: one function, for one set of arguments."""

    name: str
    identity: Mapping[str, Any]
    """All that tells it from other subjects, apart from its name and target."""
    target: Target
    inputs: Sequence[Any] | None
    trace: Callable[[Config], Request]
    compile: Callable[[Config], JITKernel]
    inputs_are_live: bool = False
    """They are the arguments of a call, which is launched after the search."""

    def traced(self, config: Config, settings: TrialSettings) -> Request:
        return isolation.within(max(settings.timeout, _LEAST_SECONDS_TO_TRACE), functools.partial(self.trace, config))


def rank(subject: Subject, settings: TrialSettings, configs: Sequence[Config]) -> list[Estimate]:
    """The most promising first. Those that tie keep their order."""
    with forks.delayed():
        from tilelang_core.runtime.tuning import estimates

    found = []
    for config in configs:
        try:
            request = subject.traced(config, settings)
        except Exception as error:
            found.append(estimates.invalid(config, error))
        else:
            found.append(estimates.forecast(config, request, subject.inputs).estimate)
    return sorted(found, key=lambda each: each.latency)


def first_choice(subject: Subject, settings: TrialSettings, configs: Sequence[Config]) -> AutotuneResult:
    """The most promising configuration that compiles. Nothing runs, so it needs no device."""
    if not configs:
        raise ArgumentError("the autotuner was given no configurations")
    failures: list[Trial] = []
    for config, *_ in rank(subject, settings, configs):
        try:
            result = AutotuneResult(subject.compile(config), config, None, None, tuple(failures))
        except Exception as error:
            outcome = trial.failure(error, "invalid")
            failures.append(Trial(config=describe_config(config), status=outcome.status, reason=outcome.reason))
        else:
            result._mark(result.kernel)
            return result
    raise _all_failed(subject, failures)


def _all_failed(subject: Subject, trials: Sequence[Trial]) -> TileLangError:
    first = f"The first, {trials[0].config} ({trials[0].status}): {trials[0].reason}"
    return TileLangError(f"all {len(trials)} configurations failed for {subject.name}. {first}")


class Search:
    def __init__(self, subject: Subject, settings: TrialSettings, configs: Sequence[Config]) -> None:
        if not configs:
            raise ArgumentError("the autotuner was given no configurations")
        self.subject, self.settings = subject, settings
        self.configs = {canonical(describe_config(config)): config for config in configs}
        self.device_type = device_type_of(subject.target)
        self.device, self.model = self._find_device()
        self.supplier = Supplier(settings, subject.inputs, self.device)
        self.store = Store(self._identity())
        self.display = Display(f"Tuning {subject.name}", settings.progress)
        self.trials = {key: stored for key, stored in self.store.trials.items() if self._stands(key, stored)}
        self.jobs: dict[str, Job] = {}

    def run(self) -> AutotuneResult:
        if not self._recall_holds():
            self.trials, self.store.ref_latency = {}, None
        stored = len(self.trials)
        if stored < len(self.configs):
            self._try_missing()
        has_tried = sum(each.status != "skipped" for each in self.trials.values()) > stored
        trials = sorted((self.trials[key] for key in self.configs), key=lambda t: (t.latency is None, t.latency or 0))
        if trials[0].latency is None:
            raise _all_failed(self.subject, trials)
        config = self.configs[canonical(trials[0].config)]
        kernel, ref_latency = self.subject.compile(config), self.store.ref_latency
        if ref_latency is None and (ref_latency := self.supplier.time_reference(kernel.prim_func)) is not None:
            self.store.add_reference(ref_latency)
        if has_tried:
            self.display.results(trials, ref_latency)
        result = AutotuneResult(kernel, config, trials[0].latency, ref_latency, tuple(trials))
        result._mark(kernel)
        return result

    def _try_missing(self) -> None:
        """In rounds, since each round's times say which others still have a chance."""
        with forks.delayed():
            from tilelang_core.runtime.tuning import estimates, shortlist

        search = self.settings.search
        ranks = search == "first" or (search == "promising" and len(self.configs) > shortlist.ALWAYS_TIMED)
        # The times that are stored also show how far the model errs.
        self._trace([key for key in self.configs if key not in self.trials or (ranks and self.trials[key].latency)])
        if not ranks:
            self._try(self.jobs)
            return
        inputs = self.subject.inputs
        forecasts = {key: estimates.forecast(self.configs[key], job.request, inputs) for key, job in self.jobs.items()}
        expected = {key: each.estimate for key, each in forecasts.items()}
        if search == "first":
            for key in sorted(expected, key=lambda key: expected[key].latency):
                if self._best() is None and key not in self.trials:
                    self._try([key])
        else:
            while keys := shortlist.next_trials(forecasts, {key: each.latency for key, each in self.trials.items()}):
                self._try(keys)
        for key in expected.keys() - self.trials.keys():
            reason = f"the cost model expects {expected[key].latency:.4f} ms, so it would beat none that was timed"
            self.trials[key] = Trial(config=describe_config(self.configs[key]), status="skipped", reason=reason)

    def _try(self, keys: Iterable[str]) -> None:
        if jobs := {key: self.jobs[key] for key in keys}:
            self._spread(jobs, self.settings.executor) if self.settings.executor else self._run_here(jobs)

    def _find_device(self) -> tuple[torch.device, str]:
        """Where inputs are made, and the model that the results hold for. With an executor, that may be elsewhere."""
        given = (value.device for value in self.subject.inputs or () if isinstance(value, torch.Tensor))
        index = next((device.index for device in given if device.type == self.device_type), None)
        try:
            device = devices.require(self.device_type, index)
        except TargetError as error:
            if self.settings.executor is None:
                fix = "tune on a machine that has one, or reach such a machine through executor="
                raise TargetError(
                    f"tuning for {self.subject.target} runs kernels, but {error.cause}", fix=fix
                ) from None
            asked = self.settings.executor.submit(trial.identify, self.device_type, None, self.settings.isolate)
            return torch.device("cpu"), asked.result()[0]
        return device, devices.model_of(device)

    def _identity(self) -> dict[str, Any]:
        subject, settings = self.subject, self.settings
        ratio = settings.max_mismatched_ratio
        tolerances = settings.rtol, settings.atol, _USUAL_RATIO if ratio is None else ratio
        return {
            "kernel": subject.name,
            **subject.identity,
            "target": str(subject.target),
            "device": self.model,
            "supply": None if subject.inputs else describe(settings.supply_prog or settings.supply_type),
            "check": describe(
                [settings.ref_prog, settings.manual_check_prog or tolerances] if settings.checks else None
            ),
            "timer": settings.backend,
        }

    def _stands(self, key: str, stored: Trial) -> bool:
        """One that hung gets another try when it has more time."""
        return key in self.configs and (stored.timeout is None or stored.timeout >= self.settings.timeout)

    def _best(self) -> Trial | None:
        return min(
            (t for t in self.trials.values() if t.latency is not None), key=lambda t: t.latency or 0, default=None
        )

    def _best_latency(self) -> float | None:
        return best.latency if (best := self._best()) else None

    def _recall_holds(self) -> bool:
        """The file's name cannot cover all that a kernel depends on, so the stored winner's program is compared."""
        best = self._best()
        if best is None:
            return len(self.trials) < len(self.configs)
        try:
            kernel = self.subject.compile(self.configs[canonical(best.config)])
        except Exception:
            return False
        if best.compiler == _compiler():
            return best.program == _digest(kernel.prim_func)
        return self._is_still_right(best, kernel)

    def _is_still_right(self, best: Trial, kernel: JITKernel) -> bool:
        """Another release's programs cannot be compared, and its checks may have been laxer. So we check once more."""
        settings, program = self.settings, kernel.prim_func
        if not settings.checks or self.device.type != self.device_type:
            return True
        self._require_harmless(program)
        workload = self.supplier.workload(program)
        assert workload.inputs is not None
        try:
            results = trial.check(settings, workload, kernel, unpack(workload.inputs, self.device), self.device)
            if settings.manual_check_prog is not None:
                self.supplier.check_manually(program, pack(results))
        except Exception:
            return False
        self.store.add(best.model_copy(update={"program": _digest(program), "compiler": _compiler()}))
        return True

    def _require_harmless(self, program: ir.Program) -> None:
        """Trials run on copies of the tensors, but what an address leads to cannot be copied."""
        if not self.subject.inputs_are_live:
            return
        signature = signature_of(program)
        written = ir.writes([stmt for launch in program.launches for stmt in launch.body])
        addresses = [param for param in self._addresses(signature) if param.name in signature.written]
        if addresses or any(buffer.pointer is not None for buffer in written):
            raise ArgumentError(
                f"{program.name} writes through addresses, so timing it would overwrite what this call points to",
                program.span,
                "give the search addresses of scratch tensors, with set_autotune_inputs or supply_prog",
            )

    def _addresses(self, signature: Signature) -> list[Any]:
        """The parameters that are given bare addresses."""
        given = zip(signature.inputs, self.subject.inputs or (), strict=False)
        return [param for param, value in given if param.dtype == ir.HANDLE and isinstance(value, int)]

    def _trace(self, keys: Sequence[str]) -> None:
        """Tracing runs the user's Python, which stays in this process. Only programs travel."""
        target, settings = self.subject.target, self.settings
        portable = dataclasses.replace(settings, ref_prog=None, supply_prog=None, manual_check_prog=None, executor=None)
        plugin = None if target == REFERENCE else plugin_of(target).implementation
        index, threads = (None, None) if settings.executor else (self.device.index, torch.get_num_threads())
        for key in keys:
            try:
                request = self.subject.traced(self.configs[key], settings)
                signature = signature_of(request.program)
            except Exception as error:
                self._record(key, trial.failure(error, "invalid"))
                continue
            # Addresses mean nothing to another process.
            has_addresses = signature.follows_pointers or bool(self._addresses(signature))
            if has_addresses and settings.executor:
                raise ArgumentError(
                    f"{signature.label} takes addresses, which cannot travel", fix="leave out executor="
                )
            self._require_harmless(request.program)
            own = dataclasses.replace(portable, isolate=False) if has_addresses else portable
            manual = settings.checks and settings.manual_check_prog is not None
            self.jobs[key] = Job(request, own, plugin, self.device_type, index, manual, threads)

    def _run_here(self, jobs: Mapping[str, Job]) -> None:
        """All compile before any is timed, so that compiling does not disturb the timing."""
        first = next(iter(jobs.values()))
        built: dict[str, Job] = {}
        pool = ThreadPoolExecutor(self.settings.num_workers or min(_cores(), _MOST_BUILDERS))
        try:
            builds = {pool.submit(trial.build, job): key for key, job in jobs.items()}
            # Meanwhile, a mistake in the inputs shows itself, and the process that measures gets going.
            self.supplier.workload(first.request.program)
            trial.identify(self.device_type, first.device_index, first.settings.isolate)
            for key, result in self._completed("compiling", builds):
                if isinstance(result, Job):
                    built[key] = result
                else:
                    self._record(key, result)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        with self.display.stage("timing", len(built)) as advance:
            for key in filter(built.__contains__, jobs):
                job = dataclasses.replace(built[key], best=self._best_latency())
                self._record(key, trial.measure(job, self.supplier.workload(job.request.program)))
                advance()

    def _spread(self, jobs: Mapping[str, Job], executor: Executor) -> None:
        futures = {}
        try:
            for key, job in jobs.items():
                pickled = dumps(dataclasses.replace(job, best=self._best_latency()))
                futures[executor.submit(trial.run_anywhere, pickled, self.supplier.workload(job.request.program))] = key
            for key, outcome in self._completed("compiling and timing", futures):
                if outcome.device not in ("", self.model):
                    warnings.warn(f"trials for {self.model} are timed on {outcome.device}", TileLangWarning, 2)
                self._record(key, outcome)
        finally:
            for future in futures:
                future.cancel()

    def _completed(self, stage: str, futures: Mapping[Future[Any], str]) -> Iterator[tuple[str, Any]]:
        with self.display.stage(stage, len(futures)) as advance:
            for future in as_completed(futures):
                try:
                    result = future.result()
                except Exception as error:
                    result = Outcome("unavailable", reason=f"{type(error).__name__}: {error}")
                yield futures[future], result
                advance()

    def _record(self, key: str, outcome: Outcome) -> None:
        program = self.jobs[key].request.program if key in self.jobs else None
        if program is not None and outcome.results is not None:
            try:
                self.supplier.check_manually(program, outcome.results)
            except Exception as error:
                outcome = Outcome("wrong", reason=f"{type(error).__name__}: {error}")
        self.trials[key] = Trial(
            config=describe_config(self.configs[key]),
            status=outcome.status,
            latency=outcome.latency,
            reason=outcome.reason,
            timeout=self.settings.timeout if outcome.status == "hung" else None,
            program=_digest(program) if program else "",
            compiler=_compiler(),
        )
        logger.info("%s: %s %s", self.configs[key], outcome.status, outcome.reason or f"{outcome.latency:.4f} ms")
        if outcome.status != "unavailable":
            self.store.add(self.trials[key])


def _digest(program: ir.Program) -> str:
    return hashlib.sha256(ir.show(program).encode()).hexdigest()[:16]


def _compiler() -> str:
    return cache.fingerprint(__name__)[:16]


def _cores() -> int:
    with contextlib.suppress(AttributeError):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
