"""A compiled kernel, and `compile`, which makes one."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, CompilerBug, TileLangError, TileLangWarning, describe
from tilelang_core.language import builder
from tilelang_core.language.diagnostics import users_frames
from tilelang_core.plugin.backend import Target
from tilelang_core.plugin.options import Options
from tilelang_core.plugin.targets import REFERENCE, TargetLike, plugin_of, resolve
from tilelang_core.report import Remark
from tilelang_core.runtime import variant
from tilelang_core.runtime.configs import Flags, entries_of, options_of
from tilelang_core.runtime.log import logger
from tilelang_core.runtime.signature import signature_of
from tilelang_core.runtime.supply import KernelParam, TensorSupplyType

if TYPE_CHECKING:
    from tilelang_core.runtime.profiler import Profiler
    from tilelang_core.simulate.findings import Findings

OutIdx = int | Sequence[int] | None
_Job = TypeVar("_Job")


class JITKernel:
    """A program compiled for one target. Call it with its arguments in order, leaving out its outputs."""

    config: dict[str, Any] | None = None
    """After tuning: the best configuration, its time in milliseconds, and that of the reference program."""
    latency: float | None = None
    ref_latency: float | None = None
    simulation: Findings | None = None
    """On a `"sim:"` target: what the simulator counted during the last call."""

    def __init__(self, program: ir.Program, target: Target, options: Options) -> None:
        self.prim_func, self.target, self._options = program, target, options
        self._signature = signature_of(program)
        self._warned: set[Remark] = set()
        self._building = threading.Lock()
        self._variant = self._build(general=False)
        self._launch: Callable[[Sequence[Any]], Any] = self._launch_first
        self._general: Callable[[Sequence[Any]], Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        """Launches on the tensors' device and its current stream. Returns one output bare, and otherwise a list."""
        try:
            return self._launch(arguments)
        except TileLangError as error:
            hide_our_frames(error)
            raise

    def __deepcopy__(self, memo: object) -> JITKernel:
        """Like a function, a kernel is shared by the copies of a model that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<JITKernel {self.prim_func.name} for {self.target}>"

    @property
    def out_idx(self) -> list[int]:
        return list(self._signature.outputs)

    @property
    def params(self) -> list[KernelParam]:
        return [KernelParam.of(param) for param in self.prim_func.params]

    @property
    def report(self) -> tuple[Remark, ...]:
        """What the compiler decided, by the lines of the source."""
        return self._variant.remarks

    @property
    def resources(self) -> dict[str, dict[str, int]]:
        """The toolchain's figures for each launch, such as `registers` and `spill_bytes`. Interpreters have none."""
        binary = self._variant.binary
        return {name: dict(figures) for name, figures in binary.resources.items()} if binary else {}

    @property
    def binary(self) -> bytes:
        """The machine code. Interpreters have none."""
        return self._variant.binary.code if self._variant.binary else b""

    @property
    def from_cache(self) -> bool:
        return self._variant.from_cache

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._variant.source() + ("" if kernel_only else "\n" + self.get_host_source())

    def get_host_source(self) -> str:
        """The Python function that checks and launches a call."""
        from tilelang_core.runtime.launcher import launcher_source

        return launcher_source(self._variant, self.target)

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        from tilelang_core.runtime.profiler import Profiler

        return Profiler(self, tensor_supply_type)

    def _build(self, general: bool) -> variant.Variant:
        started = time.perf_counter()
        if self.target == REFERENCE:
            built = variant.reference(self.prim_func, self._signature, self._options)
        elif self.target.simulated:
            keep = functools.partial(setattr, self, "simulation")
            built = variant.simulated(self.prim_func, self._signature, self.target, self._options, general, keep)
        else:
            built = variant.built(self.prim_func, self._signature, self.target, self._options, general)
        verb, kind = "read" if built.from_cache else "compiled", "general" if general else "specialised"
        logger.info("%s the %s variant of %r in %.3f s", verb, kind, self, time.perf_counter() - started)
        for remark in built.remarks:
            if remark.topic == "warning" and remark not in self._warned:
                self._warned.add(remark)
                file, line = (remark.span.file, remark.span.line) if remark.span else (self.prim_func.name, 0)
                warnings.warn_explicit(describe(remark.text, remark.span), TileLangWarning, file, line)
        return built

    def _launch_first(self, arguments: Sequence[Any]) -> Any:
        """Compiling needs no torch, so the launcher waits for the first call."""
        from tilelang_core.runtime.launcher import make_launcher

        with self._building:
            if self._launch == self._launch_first:
                self._launch = make_launcher(self._variant, self.target, self._launch_general)
        return self._launch(arguments)

    def _launch_general(self, arguments: Sequence[Any]) -> Any:
        if self._general is None:
            from tilelang_core.runtime.launcher import make_launcher

            with self._building:
                self._general = self._general or make_launcher(self._build(general=True), self.target, _unguarded)
        return self._general(arguments)


def _unguarded(arguments: Sequence[Any]) -> Any:
    raise CompilerBug("the general variant has guards, and this call fails them")


def compile(
    func: Any = None,
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: TargetLike = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: Flags = None,
) -> JITKernel:
    """Compiles a `@T.prim_func` or a `tilelang.Program`.

    `out_idx` gives the positions of the parameters that each call allocates and returns. `verbose` prints the
    kernel's report. `execution_backend` and `target_host` are accepted and have no effect.
    """
    try:
        program = with_outputs(as_program(func), out_idx)
        resolved = resolve(target)
        options = options_of(
            [*program.pass_configs, *entries_of(pass_configs)],
            [program.compile_flags, compile_flags],
            () if resolved == REFERENCE else plugin_of(resolved).backend.pass_configs,
        )
        kernel = JITKernel(program, resolved, options)
    except TileLangError as error:
        hide_our_frames(error)
        raise
    if verbose:
        print(kernel, *kernel.report, sep="\n  ")
    return kernel


def hide_our_frames(error: TileLangError) -> None:
    """A user's mistake shows only their own lines. Our bugs keep the whole traceback, for the report."""
    if not isinstance(error, CompilerBug):
        error.__traceback__ = users_frames(error.__traceback__)


def as_program(func: Any) -> ir.Program:
    if isinstance(func, ir.Program):
        return func
    if isinstance(func, builder.Program):
        return func.build()
    raise ArgumentError(
        f"{func!r} is not a program",
        fix="pass a function decorated with @T.prim_func; a factory must be called, and must return one",
    )


def with_outputs(program: ir.Program, out_idx: OutIdx) -> ir.Program:
    try:
        listed = out_idx if isinstance(out_idx, Iterable) else () if out_idx is None else (out_idx,)
        positions = [operator.index(position) for position in listed]
    except TypeError:
        raise ArgumentError(f"out_idx must be an int or a list of ints, but is {out_idx!r}") from None
    if not positions:
        return program
    if program.outputs:
        raise ArgumentError(f"{program.name} declares its outputs with T.empty", program.span, "remove out_idx")
    outputs: list[ir.Buffer] = []
    for position in positions:
        if not -len(program.params) <= position < len(program.params):
            cause = f"out_idx names position {position}, but {program.name} has {len(program.params)} parameters"
            raise ArgumentError(cause, program.span)
        param = program.params[position]
        if not isinstance(param, ir.Buffer):
            raise ArgumentError(f"out_idx names {param.name}, which is not a tensor", program.span)
        if param in outputs:
            raise ArgumentError(f"out_idx names {param.name} twice", program.span)
        outputs.append(param)
    return dataclasses.replace(program, outputs=tuple(outputs))


def par_compile(
    funcs: Iterable[Any],
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: TargetLike = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: Flags = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
) -> list[JITKernel | None]:
    """Compiles several programs at once. With `ignore_error`, one that fails gives `None`."""
    # The current device belongs to the calling thread, so the target is settled here.
    settings = {"target": resolve(target), "pass_configs": pass_configs, "compile_flags": compile_flags}
    compile_one = functools.partial(compile, out_idx=out_idx, verbose=verbose, **settings)  # type: ignore[arg-type]
    return compile_each(compile_one, funcs, num_workers, ignore_error)


def compile_each(
    compile_one: Callable[[_Job], JITKernel], jobs: Iterable[_Job], workers: int | None, ignore_error: bool
) -> list[JITKernel | None]:
    def attempt(job: _Job) -> JITKernel | None:
        try:
            return compile_one(job)
        except Exception as error:
            if not ignore_error:
                raise
            logger.warning("a kernel did not compile: %s", error)
            return None

    with ThreadPoolExecutor(workers or min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(attempt, jobs))
