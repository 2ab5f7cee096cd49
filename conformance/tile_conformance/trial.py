"""Compiles and runs the kernels of one case."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pytest

import tilelang
from tile_conformance.calls import Caller, Launch, patience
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

    def __init__(self, compiled: JITKernel, subject: Subject):
        self.compiled = compiled
        self._caller = None if subject.settings.build_only else Caller(subject, compiled)
        self._written = {each.name for each in ir.writes(s for one in compiled.prim_func.launches for s in one.body)}

    @property
    def instructions(self) -> list[str]:
        return [remark.instruction for remark in self.compiled.report if remark.instruction]

    def __call__(self, **given: Any) -> dict[str, Array]:
        params = self.compiled.prim_func.params
        assert given.keys() <= {param.name for param in params}
        if self._caller is None:
            if self.compiled.prim_func.sizes or any(isinstance(each, View) for each in given.values()):
                self.compiled._build(general=True)
            raise Built
        memories = {}
        for param in params:
            if isinstance(param, ir.Buffer):
                values = given[param.name] if param.name in given else blank(param.dims, param.dtype)
                memories[param.name] = Guarded(values, param.dtype)
        names = [param.name for param in params]
        scalars = {name: given[name] for name in names if name not in memories}
        tensor_names = list(memories)

        def launch(kernel: JITKernel, *tensors: Any) -> None:
            arguments = scalars | dict(zip(tensor_names, tensors, strict=True))
            kernel(*(arguments[name] for name in names))

        self.launch(launch, *memories.values())
        return {name: memory.collect(name, name in self._written) for name, memory in memories.items()}

    def launch(self, function: Launch, *memories: Guarded) -> None:
        """For arguments that arrays cannot express. `function` gets the compiled kernel, and a tensor for each memory.

        It may run in another process, so only the memories show what it did.
        """
        if self._caller is None:
            raise Built
        self._caller.call(function, memories)


class Trial:
    def __init__(self, subject: Subject, marks: Collection[str] = ()) -> None:
        self.subject, self.chip, self._marks = subject, subject.chip, marks

    def compile(self, source: Any, pass_configs: Mapping[str, Any] | None = None) -> Kernel:
        """Ends the case as declined if the chip rightly refuses the program."""
        subject, program = self.subject, as_program(source)
        # Most cases are about the tiles that they name. `shapes.py` lets the compiler choose.
        configs = {"tl.keep_tiles": True, **subject.settings.pass_configs, **(pass_configs or {})}
        with self._declining(program), patience():
            compiled = tilelang.compile(program, target=subject.target, pass_configs=configs)
        return Kernel(compiled, subject)

    def run(self, source: Any, **given: Any) -> dict[str, Array]:
        return self.compile(source)(**given)

    def place(self, values: Array | View, dtype: str) -> Guarded:
        """A memory for `Kernel.launch`."""
        return Guarded(values, ir.as_dtype(dtype))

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
