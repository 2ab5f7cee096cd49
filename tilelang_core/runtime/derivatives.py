"""The derived kernels of one kernel. Each is compiled when it is first needed."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilelang_core import forks, ir
from tilelang_core.errors import ArgumentError, CompilerBug, ResourceError, TileLangError, UnsupportedError
from tilelang_core.runtime.configs import options_of
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.transforms import gradient

FIX = "give it a backward kernel with set_backward, or detach its inputs if no gradient is wanted"


class Request(NamedTuple):
    """Parameters are named by their positions in the program."""

    of: tuple[int, ...]
    wrt: tuple[int, ...]
    deterministic: bool = False
    same: tuple[tuple[int, int], ...] = ()
    """Pairs of parameters that are given one tensor. The second stands for both."""
    is_saved: bool = False
    """The call ran `Derivatives.keeper`, whose further results the derived kernel takes after the gradients."""
    may_share: bool = False
    """Gradients that are equal may be one tensor."""


def _merged(launch: ir.Launch, tensors: Mapping[ir.Buffer, ir.Buffer]) -> ir.Launch:
    result = gradient.on(launch, tensors)
    for tensor in ir.reads(launch.body) & {*tensors, *tensors.values()}:
        if launch.safe_value(tensor) is not result.safe_value(tensors.get(tensor, tensor)):
            cause = "one tensor is given for parameters with different safe values"
            raise gradient.Underivable(cause, launch.span, "pass a clone for one of them")
    return result


class Derivatives:
    def __init__(self, kernel: JITKernel) -> None:
        self._program, self._target = kernel.prim_func, kernel.target
        self._forward_options = kernel._options
        self._options = kernel._options.model_copy(update={"barriers": True})
        self._made: dict[Request, JITKernel | TileLangError] = {}
        self.ready: dict[Request, tuple[JITKernel, Sequence[int]]] = {}
        """Each kernel that has been made, and which of its results each of `wrt` is."""
        self._making = threading.Lock()

    @functools.cached_property
    def read(self) -> set[int]:
        """The parameters whose old values may be needed."""
        tensors = gradient.values_read(self._program)
        return {position for position, param in enumerate(self._program.params) if param in tensors}

    @functools.cached_property
    def _saved(self) -> list[gradient.Saved]:
        # An author who places all barriers has placed none for these stores.
        can_save = self._forward_options.barriers and not self._program.pointers
        return gradient.worth_saving(self._program) if can_save else []

    @functools.cached_property
    def _keeper(self) -> JITKernel | None:
        if not self._saved:
            return None
        try:
            return JITKernel._of(gradient.keeping(self._program, self._saved), self._target, self._forward_options)
        except (ResourceError, UnsupportedError):
            return None

    def keeper(self) -> JITKernel | None:
        """A forward kernel that also returns what would cost too much to compute again, if there is any."""
        if "_keeper" in vars(self):
            return self._keeper
        with forks.delayed(), self._making:
            return self._keeper

    def _compiled(self, request: Request, rearranges: bool = True) -> JITKernel:
        derived = self._derived(request, rearranges)
        positions: Sequence[int] = range(len(request.wrt))
        if request.may_share:
            derived, positions = gradient.without_repeats(derived)
        try:
            kernel = JITKernel._of(derived, self._target, self._options)
        except (ResourceError, UnsupportedError):
            if not rearranges:
                raise
            return self._compiled(request, rearranges=False)
        if request.is_saved:
            kernel._standalone = functools.partial(self.kernel, request._replace(is_saved=False))
        self.ready[request] = kernel, positions
        return kernel

    def kernel(self, request: Request) -> JITKernel:
        if isinstance(ready := self._made.get(request), JITKernel):
            return ready
        with forks.delayed(), self._making:
            if request not in self._made:
                try:
                    self._made[request] = self._compiled(request)
                except gradient.Underivable as error:
                    cause = f"{self._program.name}, which has no derivative: {error.cause}"
                    fix = f"{error.fix}; or {FIX}" if error.fix else FIX
                    self._made[request] = UnsupportedError(cause, error.span or self._program.span, fix)
                except TileLangError as error:
                    if isinstance(error, CompilerBug):
                        raise
                    cause = f"{self._program.name}, whose derived program does not compile: {error.cause}"
                    self._made[request] = type(error)(cause, error.span or self._program.span, f"{error.fix or FIX}")
        made = self._made[request]
        if isinstance(made, TileLangError):
            raise type(made)(f"a gradient has reached {made.cause}", made.span, made.fix)
        return made

    def _derived(self, request: Request, rearranges: bool) -> ir.Program:
        program: Any = self._program
        params = program.params
        for param in (params[position] for position in (*request.of, *request.wrt)):
            if not gradient.is_differentiable(param):
                raise gradient.Underivable(f"{param.name} is of type {param.dtype}", program.span)
        merged = {params[one]: params[other] for one, other in request.same}
        program = dataclasses.replace(program, launches=tuple(_merged(each, merged) for each in program.launches))
        of, wrt = ([params[position] for position in chosen] for chosen in (request.of, request.wrt))
        saved = self._saved if request.is_saved else ()
        derived = gradient.derive(program, of, wrt, request.deterministic, saved, rearranges)
        # The author may have placed the forward program's barriers, but not these.
        configs = tuple(entry for entry in derived.pass_configs if options_of([entry], ()).barriers)
        return dataclasses.replace(derived, pass_configs=configs)

    def request(
        self, wrt: Iterable[str] | None, of: Iterable[str] | None, deterministic: bool, standalone: bool
    ) -> Request:
        """What `JITKernel.gradient` asks for."""
        program = self._program
        written = ir.writes(stmt for launch in program.launches for stmt in launch.body)
        floats = [param for param in program.params if gradient.is_differentiable(param)]
        inputs = [param for param in floats if param not in program.outputs]
        results = [*(each for each in program.outputs if each in floats), *(each for each in inputs if each in written)]
        read = [param for param in inputs if program.params.index(param) in self.read]

        def chosen(label: str, names: Iterable[str] | None, among: Sequence[Any], usual: Sequence[Any]) -> list[int]:
            by_name = {param.name: param for param in among}
            listed = [each.name for each in usual] if names is None else [names] if isinstance(names, str) else [*names]
            if not listed or len(set(listed)) < len(listed) or not by_name.keys() >= set(listed):
                choices = ", ".join(by_name) or f"nothing, for {program.name}"
                raise ArgumentError(f"{label} is {listed}, but must name one or more of: {choices}", program.span)
            index: Callable[[Any], int] = program.params.index
            return [index(by_name[name]) for name in listed]

        request = Request(tuple(chosen("of", of, results, results)), tuple(chosen("wrt", wrt, inputs, read)))
        is_saved = not standalone and self.keeper() is not None
        return request._replace(deterministic=deterministic, is_saved=is_saved, may_share=not standalone)
