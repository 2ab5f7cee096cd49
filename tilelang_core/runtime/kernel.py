"""`compile`, which turns a program into a kernel."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tilelang_core import forks, ir
from tilelang_core.errors import ArgumentError, TargetError, TileLangError, TileLangWarning, describe
from tilelang_core.language import builder
from tilelang_core.language.extensions import plugin_name
from tilelang_core.language.settings import torch_truncates_float32
from tilelang_core.plugin.backend import Target
from tilelang_core.plugin.options import Options
from tilelang_core.plugin.targets import REFERENCE, TargetLike, plugin_of, resolve
from tilelang_core.report import Remark
from tilelang_core.runtime import tracing, variant
from tilelang_core.runtime.compiled import CompiledKernel, without_our_frames
from tilelang_core.runtime.configs import Flags, entries_of, options_of
from tilelang_core.runtime.log import logger
from tilelang_core.runtime.self_check.verdicts import trusted
from tilelang_core.runtime.signature import signature_of
from tilelang_core.runtime.supply import KernelParam, param_of
from tilelang_core.runtime.variant import Built

if TYPE_CHECKING:
    from tilelang_core.runtime.derivatives import Derivatives
    from tilelang_core.simulate.findings import Findings
    from tilelang_core.tools.explain import Explanation
    from tilelang_core.tools.timeline import Timeline

OutIdx = int | Sequence[int] | None
_Job = TypeVar("_Job")


class JITKernel(CompiledKernel):
    """A program compiled for one target. Call it with its arguments in order, leaving out its outputs."""

    config: dict[str, Any] | None = None
    """After tuning: the best configuration, its time in milliseconds, and that of the reference program."""
    latency: float | None = None
    ref_latency: float | None = None
    simulation: Findings | None = None
    """On a `"sim:"` target: what the simulator counted during the last call."""
    _instrument: variant.Instrument | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of `tilelang.compile`."""
        kernel = compile(*args, **kwargs)
        self._start(kernel.prim_func, kernel.target, kernel._options, kernel._variant, kernel._warned)

    @staticmethod
    def _of(program: ir.Program, target: Target, options: Options, built: Built | None = None) -> JITKernel:
        kernel = object.__new__(JITKernel)
        kernel._start(program, target, options, built.variant(target) if built else None, set())
        return kernel

    def _start(
        self, program: ir.Program, target: Target, options: Options, ready: variant.Variant | None, warned: set[Remark]
    ) -> None:
        self.prim_func, self.target, self._options = program, target, options
        self._signature = signature_of(program)
        self._warned = warned
        super().__init__(target, ready or self._build(general=False), functools.partial(self._build, general=True))

    def _listing_method(self, name: str) -> Any:
        """`show_x()` and `export_x(path)`, for each listing `x` that the target's plugin offers."""
        verb, _, kind = name.partition("_")
        if verb not in ("show", "export") or not (listing := plugin_name(f"listing.{self.target.kind}.{kind}")):
            return object.__getattribute__(self, name)  # It raises the usual error.

        def text() -> str:
            return str(listing(self.get_kernel_source(), self.binary, self.target, self._options))

        def export(path: str | os.PathLike[str]) -> None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text(), encoding="utf-8")

        return export if verb == "export" else lambda: print(text())

    if not TYPE_CHECKING:  # which would then accept any name
        __getattr__ = _listing_method

    def _adapted(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        if not self.prim_func.pointers:
            return launch
        from tilelang_core.runtime.addresses import as_tensors

        return lambda arguments, routed=False: launch(as_tensors(self.prim_func, self.target, arguments), routed)

    @property
    def params(self) -> list[KernelParam]:
        return [param_of(param) for param in self.prim_func.params]

    @functools.cached_property
    def _copyable(self) -> tuple[str, ...]:  # type: ignore[override]
        from tilelang_core.analysis.early_reads import read_before_any_write

        early = read_before_any_write(self.prim_func)
        params = zip(self.prim_func.params, self._signature.params, strict=True)
        return tuple(param.name for declared, param in params if declared in early)

    def get_tuner_result(self) -> dict[str, Any]:
        """`latency`, `config` and `ref_latency` as one dict."""
        if self.config is None:
            raise ArgumentError(
                f"{self._signature.label} was not tuned", fix="put @tilelang.autotune above its function"
            )
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def _call_again(self, arguments: Sequence[Any], refusal: TileLangError) -> Any:
        if not isinstance(refusal, ArgumentError) or not any(launch.dialect for launch in self.prim_func.launches):
            raise refusal
        from tilelang_core.runtime import loose_calls

        return loose_calls.call(self._launch, self._signature, len(self.prim_func.workspaces), arguments)

    def explain(self) -> Explanation:
        """What became of each line, and what the kernel takes of the chip. Print it, or save its `html()`."""
        from tilelang_core.tools.explain import explain

        return explain(self.prim_func, self.target, self._options, self.resources, self.report)

    def timeline(self, *arguments: Any, blocks: int | range = 2, events: int = 8192) -> Timeline:
        """Makes one call, and notes when each warp works on each line and whom it waits for. Print it, or `save` it.

        Args:
            *arguments: Those of the call. Without any, inputs are made up.
            blocks: How many blocks of each launch to record, or their numbers, which count along x first.
            events: The most to record of each warp. Later ones are left out.
        """
        from tilelang_core.tools.timeline import record

        try:
            return record(self, arguments, blocks, events)
        except TileLangError as error:
            raise without_our_frames(error)  # noqa: B904

    def gradient(
        self,
        wrt: Iterable[str] | None = None,
        of: Iterable[str] | None = None,
        deterministic: bool = False,
        standalone: bool = False,
    ) -> JITKernel:
        """The derived kernel, which autograd calls. Its program is `prim_func`, as for any other.

        It takes this kernel's inputs, as they were before the call, then the gradient of each of `of`, and then what
        `saving()` returns beyond this kernel's results. It returns the gradient of each of `wrt`. Those that are always
        equal, as for the terms of a sum, are one result with a name such as `dX_and_dY`.

        Args:
            wrt: The names of inputs. The default is the floating-point tensors that the kernel reads.
            of: The names of results. The default is the floating-point tensors that it returns, then those it writes.
            deterministic: Sums have one order, as under `torch.use_deterministic_algorithms`.
            standalone: It takes nothing that was saved, and so does that work again. Each of `wrt` has its own result.

        Examples:
            ```python
            @T.prim_func
            def square(X: T.Tensor((3,), "float32"), Y: T.Tensor((3,), "float32")):
                with T.Kernel(1):
                    for i in T.Parallel(3):
                        Y[i] = X[i] * X[i]

            backward = tilelang.compile(square, out_idx=-1).gradient()
            assert backward(torch.arange(3.0), torch.ones(3)).tolist() == [0, 2, 4]
            ```
        """
        try:
            return self._derivatives.kernel(self._derivatives.request(wrt, of, deterministic, standalone))
        except TileLangError as error:
            raise without_our_frames(error)  # noqa: B904

    def saving(self) -> JITKernel:
        """The forward kernel that autograd calls. After this one's results, it returns what `gradient()` needs saved.

        It is this kernel itself, unless a long loop of products would cost too much to run again.
        """
        return self._derivatives.keeper() or self

    @functools.cached_property
    def _derivatives(self) -> Derivatives:
        from tilelang_core.runtime.derivatives import Derivatives

        return Derivatives(self)

    @forks.delayed()
    def _build(self, general: bool) -> variant.Variant:
        started = time.perf_counter()
        request = self.prim_func, self._signature, self.target, self._options, general
        if self.target == REFERENCE:
            built = variant.reference(self.prim_func, self._signature, self._options)
        elif self.target.simulated:
            keep = functools.partial(setattr, self, "simulation")
            built = variant.simulated(*request, keep, self._instrument)
        else:
            built = variant.built(*request, self._instrument)
        verb, kind = "read" if built.from_cache else "compiled", "general" if general else "specialised"
        logger.info("%s the %s variant of %r in %.3f s", verb, kind, self, time.perf_counter() - started)
        for remark in built.remarks:
            if remark.topic == "warning" and remark not in self._warned:
                self._warned.add(remark)
                file, line = (remark.span.file, remark.span.line) if remark.span else (self.prim_func.name, 0)
                warnings.warn_explicit(describe(remark.text, remark.span), TileLangWarning, file, line)
        return built


def compile(
    func: Any = None,
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: TargetLike = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: Flags = None,
    workspace_idx: OutIdx = None,
    platform: str | None = None,
) -> JITKernel:
    """Compiles a program, or finds it in the disk cache, and returns a kernel to call on torch tensors.

    Compiling needs no device. A program that is invalid, or that the target cannot run, raises a `TileLangError` with
    its line, the cause and a fix.

    Args:
        func: A `@T.prim_func` or a `tilelang.Program`.
        out_idx: The positions of the parameters that each call allocates, uninitialised, and returns: one bare,
            several as a list. A negative position counts from the end.
        execution_backend: It has no effect.
        target: A backend such as `"cuda"`, an architecture such as `"sm_80"`, `"reference"` for the interpreter, or
            `"sim:sm_80"` for the simulator. The default is the best device present.
        target_host: It has no effect.
        verbose: Prints the kernel's report.
        pass_configs: Options, keyed by `tilelang.PassConfigKey` or its strings.
        compile_flags: For the vendor's compiler.
        workspace_idx: The positions of the parameters that each call allocates for the kernel's own use.
        platform: It has no effect.

    Examples:
        ```python
        @T.prim_func
        def square(X: T.Tensor((3,), "float32"), Y: T.Tensor((3,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(3):
                    Y[i] = X[i] * X[i]

        kernel = tilelang.compile(square, out_idx=-1)
        assert kernel(torch.arange(3.0)).tolist() == [0, 1, 4]
        ```
    """
    try:
        kernel = JITKernel._of(*request_of(func, out_idx, target, pass_configs, compile_flags, workspace_idx))
    except TileLangError as error:
        raise without_our_frames(error)  # noqa: B904
    if verbose:
        print(kernel, *kernel.report, sep="\n  ")
    return kernel


class Request(NamedTuple):
    """All that a compilation depends on."""

    program: ir.Program
    target: Target
    options: Options


def request_of(
    func: Any,
    out_idx: OutIdx,
    target: TargetLike,
    pass_configs: Mapping[Any, Any] | None,
    compile_flags: Flags,
    workspace_idx: OutIdx = None,
) -> Request:
    program = _with_workspaces(with_outputs(as_program(func), out_idx), workspace_idx)
    resolved = trusted(resolve(program.target or target if target in (None, "auto") else target))
    for launch in program.launches:
        if launch.dialect not in ("", resolved.kind):
            cause = f"this kernel is written for {launch.dialect}, and cannot be compiled for {resolved}"
            raise TargetError(cause, launch.span, f"use the target '{launch.dialect}' or 'sim:{launch.dialect}'")
    options = options_of(
        [*program.pass_configs, *entries_of(pass_configs)],
        [program.compile_flags, compile_flags],
        () if resolved == REFERENCE else plugin_of(resolved).backend.pass_configs,
    )
    if torch_truncates_float32() and any(gemm.a.buffer.dtype == ir.FLOAT32 for gemm in _gemms(program)):
        options = options.model_copy(update={"truncate_float32": True})
    if resolved != REFERENCE and _gemms(program):
        options = options.model_copy(update={"cores": plugin_of(resolved).ask("tilelang_cores", target=resolved)})
    return Request(program, resolved, options)


def _gemms(program: ir.Program) -> list[ir.Gemm]:
    return [stmt for launch in program.launches for stmt in ir.walk(launch.body) if isinstance(stmt, ir.Gemm)]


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


def _with_workspaces(program: ir.Program, workspace_idx: OutIdx) -> ir.Program:
    try:
        taken = with_outputs(dataclasses.replace(program, outputs=()), workspace_idx).outputs
    except ArgumentError as error:
        raise ArgumentError(error.cause.replace("out_idx", "workspace_idx"), error.span) from None
    if both := [buffer.name for buffer in taken if buffer in program.outputs]:
        raise ArgumentError(f"{both[0]} is named by both out_idx and workspace_idx", program.span)
    params = tuple(param for param in program.params if param not in taken)
    return dataclasses.replace(program, params=params, workspaces=(*program.workspaces, *taken))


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
    workspace_idx: OutIdx = None,
) -> list[JITKernel | None]:
    """Compiles several programs at once. With `ignore_error`, one that fails gives `None`."""

    def compile_one(func: Any) -> JITKernel:
        return compile(func, out_idx, None, target, None, verbose, pass_configs, compile_flags, workspace_idx)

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

    with ThreadPoolExecutor(workers or min(8, os.cpu_count() or 1), initializer=tracing.device_selector()) as pool:
        return list(pool.map(attempt, jobs))
