"""Counts bank conflicts by simulating a launch's first block on made-up arguments."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Any, NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.errors import SimulationError, Span, UnsupportedError
from tilelang_core.plugin.targets import plugin_of
from tilelang_core.simulate.cluster import Cluster
from tilelang_core.simulate.findings import Findings
from tilelang_core.simulate.launch import Launch
from tilelang_core.simulate.machine import Core
from tilelang_core.simulate.scheduler import Grid, Task
from tilelang_core.simulate.semantics import Semantics
from tilelang_core.tools.explain.recording import RecordedLaunch, Recording

SECONDS = 20
_DYNAMIC_SIZE = 256
_ALIGNMENT = 1024
_UNWANTED = (ir.operations.PRINT, ir.operations.ASSERT, ir.operations.ASSUME)


class Conflicts(NamedTuple):
    turns: dict[Span | None, int]
    method: str
    """How they were counted, or why they were not."""


def count(recording: Recording, recorded: RecordedLaunch) -> Conflicts:
    chip, kernel = recorded.ctx.chip, recorded.kernel
    banked = {memory.name for memory in chip.memories if memory.banks}
    if not any(buffer.memory in banked for buffer in kernel.addresses):
        return Conflicts({}, "")
    findings, sizes = Findings(), _sizes(recording.program, kernel)
    semantics = plugin_of(recording.target).ask("tilelang_semantics", target=recording.target) or Semantics()
    try:
        arguments = _arguments(kernel, sizes)  # The simulator keeps only their addresses.
        launch = Launch(_for_one_block(kernel), chip, semantics, arguments)
        _run_first_block(launch, findings)
    except (SimulationError, UnsupportedError, MemoryError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or "there is not enough memory"
        method = f"Bank conflicts in {kernel.name} are counted only up to where its simulation stopped: {cause}."
        return Conflicts(findings.bank_conflicts, method)
    given = ", ".join(f"{var.name}={value}" for var, value in sizes.items())
    outcome = "Bank conflicts are those of" if findings.bank_conflicts else "There are no bank conflicts in"
    method = f"{outcome} the first block of {kernel.name}, simulated on tensors of zeros{given and f' with {given}'}."
    return Conflicts(findings.bank_conflicts, method)


def _run_first_block(launch: Launch, findings: Findings) -> None:
    """The rest of its cluster must run too, but is not counted."""

    def make_block(cluster: Cluster, index: tuple[int, ...]) -> Core:
        return _HurriedCore(cluster, index, findings if index[0] == 0 else Findings())

    grid = Grid((1, 1, 1))
    grid.run(lambda first: Cluster(launch, grid).run(first, make_block))


class _HurriedCore(Core):
    def run_kernel(self) -> Task:
        self._deadline = time.monotonic() + SECONDS
        return super().run_kernel()

    def space(self, buffer: ir.Buffer) -> Any:
        if time.monotonic() > self._deadline:
            raise SimulationError(f"it took more than {SECONDS} s")
        return super().space(buffer)


def _for_one_block(kernel: ir.Kernel) -> ir.Kernel:
    """With every block resident, one of a persistent grid has a single tile. Checks would fail on made-up data."""
    grid = ir.substitute(kernel.grid, {ir.RESIDENT_BLOCKS: ir.Const(2**30)})
    body = ir.rewrite(kernel.body, stmt=lambda s: () if isinstance(s, ir.Call) and s.operation in _UNWANTED else None)
    return dataclasses.replace(kernel, grid=grid, body=body)


def _tensors(kernel: ir.Kernel) -> list[ir.Buffer]:
    given = (each.tensor.storage if isinstance(each, ir.Descriptor) else each for each in kernel.arguments)
    return [each for each in given if isinstance(each, ir.Buffer)]


def _sizes(program: ir.Program, kernel: ir.Kernel) -> dict[ir.Var, int]:
    in_shapes = ir.vars_in(*program.params) - set(program.params) | ir.vars_in(*_tensors(kernel))
    scalars = (each for each in (*program.params, *program.sizes) if isinstance(each, ir.Var))
    return {var: _DYNAMIC_SIZE if var in in_shapes else 1 for var in scalars}


def _arguments(kernel: ir.Kernel, sizes: dict[ir.Var, int]) -> dict[Any, Any]:
    """Untouched zeros cost no memory, however large the tensor."""
    known = {var: ir.Const(value, var.dtype) for var, value in sizes.items() if var.dtype.is_integer}
    for var, value in kernel.derived:
        known[var] = ir.Const(ir.as_ints([ir.substitute(value, known)])[0])
    arguments: dict[Any, Any] = {**sizes, **{var: size.value for var, size in known.items()}}
    for tensor in _tensors(kernel):
        shape = ir.as_ints(ir.substitute(tensor.shape, known))
        strides = ir.as_ints(ir.substitute(tensor.strides or (), known))
        reach = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if strides else math.prod(shape)
        size = -(-max(reach, 0) * tensor.dtype.bits // 8)
        octets = np.zeros(size + _ALIGNMENT, np.uint8)
        arguments[tensor] = octets[-octets.ctypes.data % _ALIGNMENT :][:size]
    return arguments
