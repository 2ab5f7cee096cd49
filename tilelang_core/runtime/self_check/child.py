"""Runs the self-check's kernels in a child process, where a fault or a hang does no harm."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from tilelang_core.plugin.backend import Target
from tilelang_core.plugin.options import Options
from tilelang_core.plugin.targets import device_type_of
from tilelang_core.runtime import isolation
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.runtime.log import logger
from tilelang_core.runtime.self_check import kernels
from tilelang_core.runtime.self_check.verdicts import Verdict
from tilelang_core.runtime.tensors import current_device, torch_dtype

_SECONDS = 30.0
"""For one kernel, which takes a millisecond."""
_ROWS = 7900
"""The gemms then have more tiles than any device has cores, so that a resident block runs several."""


def check(target: Target) -> Verdict:
    logger.info("checking %s on this device", target)
    with isolation.borrowed("self-check") as worker, contextlib.closing(worker):
        for name, make in kernels.CASES.items():
            try:
                device = current_device(device_type_of(target))
                failure = worker.run(_prepare, make, _ROWS, target, device, timeout=_SECONDS)
            except (isolation.Hung, isolation.Crashed) as error:
                return Verdict(failure=f"{name}: {error}")
            except Exception as error:
                return Verdict(failure=f"{name} could not be tried: {error}", has_run=False)
            if failure:
                return Verdict(failure=f"{name}: {failure}")
    return Verdict()


def _prepare(make: Callable[[int], kernels.Case], rows: int, target: Target, device: torch.device) -> Callable[[], str]:
    torch.manual_seed(0)
    case = make(rows)
    kernel = JITKernel._of(case.program, target, Options())
    inputs = [each.to(device) for each in case.inputs]
    result = torch.zeros(case.expected.shape, dtype=torch_dtype(case.program.params[-1].dtype), device=device)

    def run() -> str:
        try:
            kernel(*inputs, result)
            error = (result.cpu().float() - case.expected).abs().max().item()
        except Exception as fault:
            if "out of memory" in str(fault).lower().replace("_", " "):
                raise
            return str(fault).partition("\n")[0] or repr(fault)
        return "" if error <= case.tolerance else f"the result is wrong by up to {error:.3g}"

    return run
