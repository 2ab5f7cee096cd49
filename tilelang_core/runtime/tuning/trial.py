"""One configuration's compilation, check and timing, on whichever machine is given the job."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import filelock

from tilelang_core import errors
from tilelang_core.plugin import discovery
from tilelang_core.plugin.targets import REFERENCE, device_type_of
from tilelang_core.runtime import isolation
from tilelang_core.runtime.kernel import JITKernel, Request
from tilelang_core.runtime.tuning.settings import TrialSettings
from tilelang_core.runtime.variant import Built

if TYPE_CHECKING:
    import torch

    from tilelang_core.runtime.tuning.workload import Workload

Status = Literal["timed", "too large", "invalid", "wrong", "crashed", "hung", "unavailable", "skipped"]
"""`unavailable` blames the machine, and `skipped` is only the cost model's opinion, so those are not stored."""


@dataclass(frozen=True)
class Job:
    request: Request
    settings: TrialSettings
    """Without the user's functions, which stay in the calling process."""
    plugin: object
    """For a process that would not discover it."""
    device_type: str
    device_index: int | None
    sends_results: bool = False
    threads: int | None = None
    """Those that torch uses in the calling process, if the job stays on its machine."""
    built: Built | None = None
    best: float | None = None


@dataclass(frozen=True)
class Outcome:
    status: Status
    latency: float | None = None
    reason: str = ""
    device: str = ""
    results: bytes | None = None


def failure(error: BaseException, otherwise: Status) -> Outcome:
    kinds: dict[Status, tuple[type[BaseException], ...]] = {
        "hung": (isolation.Hung,),
        "crashed": (isolation.Crashed,),
        "too large": (errors.ResourceError,),
        "invalid": (errors.KernelError, errors.UnsupportedError, errors.CompilerBug),
        "unavailable": (MemoryError, ImportError, pickle.PickleError, OSError, errors.ArgumentError),
    }
    status = next((status for status, types in kinds.items() if isinstance(error, types)), otherwise)
    is_ours = isinstance(error, errors.TileLangError | isolation.Hung | isolation.Crashed)
    return Outcome(status, reason=str(error) if is_ours else f"{type(error).__name__}: {error}")


def build(job: Job) -> Job | Outcome:
    """The passes refuse what cannot fit the chip, so that never reaches the toolchain."""
    if job.request.target == REFERENCE or job.request.target.simulated:
        return job
    try:
        with isolation.borrowed("build", job.settings.isolate) as worker:
            return replace(job, built=worker.run(_prepare_build, job, timeout=isolation.PATIENCE_SECONDS))
    except Exception as error:
        return failure(error, "unavailable")


def measure(job: Job, workload: Workload) -> Outcome:
    with isolation.borrowed("measure", job.settings.isolate) as worker:
        try:
            return worker.run(_prepare_measure, job, timeout=job.settings.timeout, shared=workload)
        except Exception as error:
            if job.device_type != "cpu":
                worker.close()  # After a fault, an accelerator refuses all further work from that process.
            return failure(error, "crashed")


def identify(device_type: str, index: int | None, isolate: bool) -> tuple[str, str]:
    """The device's model, and something that tells it from the machine's others."""
    with isolation.borrowed("measure", isolate) as worker:
        return worker.run(_prepare_identify, device_type, index, timeout=isolation.PATIENCE_SECONDS)


def run_anywhere(pickled_job: bytes, workload: Workload) -> Outcome:
    """What an executor runs. Jobs that share a device compile side by side, and take turns on it."""
    job = build(pickle.loads(pickled_job))
    if isinstance(job, Outcome):
        return job
    _, identity = _identify_once(job.device_type, job.device_index, job.settings.isolate)
    name = f"tilelang-trials-{os.getuid()}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.lock"
    with filelock.FileLock(Path(tempfile.gettempdir(), name)):
        return measure(job, workload)


_identify_once = functools.cache(identify)


@contextlib.contextmanager
def _plugin_present(job: Job) -> Iterator[None]:
    kind = job.request.target.kind
    borrows = job.plugin is not None and kind not in discovery.registry().plugins
    if borrows:
        discovery.register(job.plugin)
    try:
        yield
    finally:
        if borrows:
            discovery.unregister(kind)


def _prepare_build(job: Job) -> Callable[[], Built | None]:
    return _plugin_present(job)(lambda: Built.of(JITKernel._of(*job.request)._variant))


def _prepare_identify(device_type: str, index: int | None) -> Callable[[], tuple[str, str]]:
    from tilelang_core.runtime import devices

    device = devices.require(device_type, index)
    return lambda: (devices.model_of(device), devices.identity_of(device))


def _prepare_measure(job: Job, workload: Workload) -> Callable[[], Outcome]:
    import torch

    from tilelang_core.runtime import devices

    if job.threads and job.threads != torch.get_num_threads():
        torch.set_num_threads(job.threads)
    with _plugin_present(job):
        kernel = JITKernel._of(*job.request, job.built)
        device = devices.require(device_type_of(kernel.target), job.device_index)
    return functools.partial(_plugin_present(job)(_measure), job, workload, kernel, device)


def _measure(job: Job, workload: Workload, kernel: JITKernel, device: torch.device) -> Outcome:
    import torch

    from tilelang_core.runtime import devices

    try:
        with devices.selected(device):
            return replace(_check_and_time(job, workload, kernel, device), device=devices.model_of(device))
    except torch.OutOfMemoryError as error:
        return Outcome("unavailable", reason=str(error))
    finally:
        devices.release_memory(device)


def check(
    settings: TrialSettings, workload: Workload, kernel: JITKernel, inputs: list[Any], device: torch.device
) -> list[Any]:
    """Runs the kernel once, and gives its results. It raises `AssertionError` if they are not those expected."""
    from tilelang_core.runtime.expected import check_all, results_of, values_of
    from tilelang_core.runtime.tuning.workload import unpack

    signature = kernel._signature
    values = values_of(signature, inputs, kernel(*inputs))
    expected = unpack(workload.expected, device) if workload.expected else {}
    check_all(signature, values, expected, settings.rtol, settings.atol, settings.max_mismatched_ratio)
    return [values[position] for position in results_of(signature)]


def _check_and_time(job: Job, workload: Workload, kernel: JITKernel, device: torch.device) -> Outcome:
    from tilelang_core.runtime.tuning.workload import pack, unpack

    settings, profiler = job.settings, kernel.get_profiler(job.settings.supply_type)
    inputs = unpack(workload.inputs, device) if workload.inputs else profiler._get_inputs()
    try:
        values = check(settings, workload, kernel, inputs, device)
    except AssertionError as error:
        return Outcome("wrong", reason=str(error))
    results = pack(values) if job.sends_results else None

    def time(warmups: int = 0, repeats: int = 0) -> float:
        return float(profiler.do_bench(None, settings.warmup, settings.rep, warmups, repeats, inputs, settings.backend))

    if settings.early_stop and job.best and (estimate := time(1, 3)) > job.best * settings.early_stop_factor:
        return Outcome("timed", estimate, results=results)
    return Outcome("timed", time(), results=results)
