"""Compiles and runs the kernels of one case."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import pytest

import tilelang
from tile_conformance.crashes import patience
from tile_conformance.subject import Subject
from tile_conformance.tensors import Array, Guarded, View, blank
from tilelang_core import ir
from tilelang_core.errors import ResourceError, UnsupportedError
from tilelang_core.runtime.kernel import JITKernel, as_program

DECLINED, TOO_LATE = "declined: ", "not started in time"


class Built(Exception):
    """Ends a case that has passed, where it would first run a kernel under --build-only."""


class Kernel:
    """Takes its arguments by name, as arrays, and returns what it writes. An output that is left out is poisoned."""

    def __init__(self, compiled: JITKernel, device: str | None, watch: Callable[[], AbstractContextManager[None]]):
        self.compiled, self._device, self._watch = compiled, device, watch
        self._written = {each.name for each in ir.writes(s for one in compiled.prim_func.launches for s in one.body)}

    @property
    def instructions(self) -> list[str]:
        return [remark.instruction for remark in self.compiled.report if remark.instruction]

    def __call__(self, **given: Any) -> dict[str, Array]:
        params = self.compiled.prim_func.params
        assert given.keys() <= {param.name for param in params}
        if self._device is None:
            if self.compiled.prim_func.sizes or any(isinstance(each, View) for each in given.values()):
                self.compiled._build(general=True)
            raise Built
        tensors = {}
        for param in params:
            if isinstance(param, ir.Buffer):
                values = given[param.name] if param.name in given else blank(param.dims, param.dtype)
                tensors[param.name] = Guarded(values, param.dtype, self._device)
        with self._watch():
            self.compiled(*(tensors[p.name].tensor if p.name in tensors else given[p.name] for p in params))
            return {name: tensor.collect(name, name in self._written) for name, tensor in tensors.items()}


class Trial:
    def __init__(
        self,
        subject: Subject,
        marks: Collection[str] = (),
        watch: Callable[[], AbstractContextManager[None]] = patience,
    ) -> None:
        self.subject, self.chip, self._marks, self._watch = subject, subject.chip, marks, watch

    def compile(self, source: Any, pass_configs: Mapping[str, Any] | None = None) -> Kernel:
        """Ends the case as declined if the chip rightly refuses the program."""
        subject, program = self.subject, as_program(source)
        configs = {**subject.settings.pass_configs, **(pass_configs or {})}
        with self._declining(program), patience():
            compiled = tilelang.compile(program, target=subject.target, pass_configs=configs)
        return Kernel(compiled, None if subject.settings.build_only else subject.device, self._watch)

    def run(self, source: Any, **given: Any) -> dict[str, Array]:
        return self.compile(source)(**given)

    def place(self, values: Array | View, dtype: str) -> Guarded:
        """A tensor that is no argument, for a kernel to reach by its address."""
        if self.subject.settings.build_only:
            raise Built
        return Guarded(values, ir.as_dtype(dtype), self.subject.device)

    @contextlib.contextmanager
    def _declining(self, program: ir.Program) -> Iterator[None]:
        lacking = self.subject.lacks(program)
        try:
            yield
        except (UnsupportedError, ResourceError):
            reason = lacking or self.subject.excuse(program, self._marks)
            if reason is None or "base" in self._marks:
                raise
            pytest.skip(DECLINED + reason)
        assert lacking is None, f"the chip does not declare {lacking}, yet a kernel that needs it was not refused"
