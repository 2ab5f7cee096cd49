"""`@tilelang.jit`: compiles a function once for each set of compile-time arguments."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, TileLangError
from tilelang_core.language.eager import EagerFunction, call_key, is_lazy
from tilelang_core.language.source import Source
from tilelang_core.plugin import targets
from tilelang_core.plugin.targets import TargetLike
from tilelang_core.runtime import tracing
from tilelang_core.runtime.captures import recording
from tilelang_core.runtime.captures.guards import Guards
from tilelang_core.runtime.captures.walk import Unguarded, guards_for
from tilelang_core.runtime.compiled import without_our_frames
from tilelang_core.runtime.configs import Flags, entries_of
from tilelang_core.runtime.kernel import JITKernel, OutIdx, Request, as_program, compile, compile_each, request_of
from tilelang_core.runtime.log import logger
from tilelang_core.runtime.shortcuts import Shortcuts
from tilelang_core.runtime.variant import identity_of

_TARGET_VARIABLES = (targets.FORCE_VARIABLE, targets.DEFAULT_VARIABLE, targets.ARCH_VARIABLE)


@dataclass(frozen=True)
class _Traced:
    """What the last trace for some arguments gave."""

    kernel: JITKernel
    guards: Guards | None
    """Without any, every call traces again."""
    kernels: dict[str, JITKernel]
    """All that these arguments have given, by the identity of their programs."""
    unguarded_traces: int


class Decorated(abc.ABC):
    """What `jit` and `autotune` make of a function."""

    __qualname__: str

    def __init__(self, func: Callable[..., Any], out_idx: OutIdx, target: TargetLike) -> None:
        functools.update_wrapper(self, func)
        self.func, self.signature, self.out_idx, self.target = func, inspect.signature(func), out_idx, target or "auto"
        self._token = tracing.enrol(self)
        self._shortcuts = Shortcuts(self.signature)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        may_trace = "torch._dynamo" in sys.modules
        found = None
        # Dynamo must not read on. Other tracers are noticed by the launcher, once there is a kernel.
        if not (may_trace and sys.modules["torch"].compiler.is_dynamo_compiling()):
            try:  # noqa: SIM105 (a context manager would take as long as all the rest)
                found = self._shortcuts.find(*args, **kwargs) if kwargs else self._shortcuts.find(*args)
            except Exception:  # The long way says what is wrong with the call, if anything is.
                pass
        if found is None and may_trace and tracing.is_tracing():
            from tilelang_core.runtime.torch_ops import call_function

            return call_function(self._token, args, kwargs)
        try:
            kernel, arguments = found or self._bind(args, kwargs)
            return kernel if arguments is None else kernel._launch(arguments)
        except TileLangError as error:
            raise without_our_frames(error)  # noqa: B904

    def __copy__(self) -> Decorated:
        return self

    def __deepcopy__(self, memo: object) -> Decorated:
        """Like a function, it is shared by the copies of a model that holds it."""
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """It is pickled by its name where that leads to it, and otherwise with its code."""
        from tilelang_core.runtime.pickling import dump_code, is_importable

        if is_importable(self):
            return self.__qualname__
        return object.__new__, (type(self),), dump_code(self._constructor_arguments())

    def __setstate__(self, state: tuple[bytes, list[Any]]) -> None:
        from tilelang_core.runtime.pickling import load_code

        type(self).__init__(self, **load_code(*state))

    @abc.abstractmethod
    def _constructor_arguments(self) -> dict[str, Any]:
        """Stored pickles hold these, so their names must stay."""

    @abc.abstractmethod
    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel: ...

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    @abc.abstractmethod
    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITKernel, list[Any] | None]:
        """The kernel for a call, and what to launch it with. A factory launches nothing."""


class JITImpl(Decorated):
    """A function under `@tilelang.jit`.

    If it is a factory that returns a program, calling it gives the `JITKernel`. If it is itself the program,
    calling it launches that and gives its outputs.
    """

    def __init__(self, func: Callable[..., Any], debug_root_path: str | os.PathLike[str] | None, **settings: Any):
        if isinstance(func, ir.Program | Decorated) or not callable(func):
            raise ArgumentError(
                "@tilelang.jit goes on a plain function",
                fix="use tilelang.compile for a @T.prim_func, put autotune above jit, and give options by keyword",
            )
        super().__init__(func, settings["out_idx"], settings["target"])
        self._settings, self._debug_root_path, self.__jit_impl__ = settings, debug_root_path, self
        self._eager = EagerFunction(func)
        self._lazy: bool | None = None
        self._traced: dict[Hashable, _Traced] = {}

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments, without launching it."""
        try:
            return self._find(args, kwargs, partial=True)[0].kernel
        except TileLangError as error:
            raise without_our_frames(error)  # noqa: B904

    def get_tir(self, /, *args: Any, **kwargs: Any) -> ir.Program:
        """The program for these arguments."""
        self._is_lazy(args, kwargs)
        return self._trace(args, kwargs)

    def par_compile(
        self,
        configs: Iterable[Sequence[Any] | Mapping[str, Any]],
        num_workers: int | None = None,
        ignore_error: bool = False,
    ) -> list[JITKernel | None]:
        """Compiles for several tuples of positional arguments, or dicts of keywords, at once."""

        def compile_one(config: Sequence[Any] | Mapping[str, Any]) -> JITKernel:
            return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)

        return compile_each(compile_one, configs, num_workers, ignore_error)

    def _constructor_arguments(self) -> dict[str, Any]:
        return {"func": self.func, "debug_root_path": self._debug_root_path, **self._settings}

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITKernel, list[Any] | None]:
        traced, arguments = self._find(args, kwargs, partial=False)
        found = traced.kernel, arguments
        if traced.guards and arguments is not None:
            reads = self._eager.reads(args, kwargs)
            self._shortcuts.learn(args, kwargs, found, traced.guards, self._run_time_names, reads)
        elif traced.guards and not hasattr(self.func, "__wrapped__"):  # A wrapper's signature is not its own.
            self._shortcuts.learn(args, kwargs, found, traced.guards, (), {})
        return found

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: TargetLike) -> Request:
        return self._request_for(self.get_tir(*args, **kwargs), target)

    def _request_for(self, program: ir.Program, target: TargetLike) -> Request:
        options = (self._settings[name] for name in ("pass_configs", "compile_flags", "workspace_idx"))
        return request_of(program, self.out_idx, target, *options)

    @property
    def _run_time_names(self) -> frozenset[str]:
        """The parameters that are declared to be passed at the launch."""
        return self._eager._run_time

    def _with(self, pass_configs: Mapping[Any, Any] | None = None, **options: Any) -> JITImpl:
        """The same function with more pass configs, or other options, for the autotuner."""
        configs = dict([*entries_of(self._settings["pass_configs"]), *entries_of(pass_configs)]) or None
        settings = {**self._settings, "debug_root_path": self._debug_root_path, "pass_configs": configs, **options}
        return jit(**settings)(self.func)

    def _run_time_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """What a call would hand to its kernel, with `None` for any that is missing. A factory hands it nothing."""
        return None if self._is_lazy(args, kwargs) else self._eager.split(args, kwargs, partial=True)[1]

    def _is_lazy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._lazy is None:
            self._lazy = is_lazy(self.func, args, kwargs)
        return self._lazy

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ir.Program:
        if self._lazy:
            return as_program(Source(self.func).call(self.func, args, kwargs))
        return self._eager.trace(args, kwargs)

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any], partial: bool) -> tuple[Hashable, list[Any] | None]:
        if self._is_lazy(args, kwargs):
            return call_key((args, kwargs)), None
        return self._eager.split(args, kwargs, partial)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], partial: bool) -> tuple[_Traced, list[Any] | None]:
        """The kernel for a call, and its run-time arguments. `partial` lets those be missing."""
        try:
            key, arguments = self._split(args, kwargs, partial)
        except ArgumentError:
            key = None
        if key is None:
            # The declarations that the call does not fit may have changed since they were last traced.
            self._eager.forget()
            key, arguments = self._split(args, kwargs, partial)
        traced = self._traced.get(key)
        # Another function that is being traced must see what this one reads.
        if traced and traced.guards and traced.guards.hold() and not recording.active.get():
            return traced, arguments
        return self._trace_again(traced, args, kwargs), arguments

    def _trace_again(self, last: _Traced | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Traced:
        # A first trace may fill a cache from a file, and later ones read only that. So we try again, ever more rarely.
        count = last.unguarded_traces if last else 0
        tries_guards = count & (count - 1) == 0
        others = [each.guards for each in list(self._traced.values()) if each.guards and each.guards.hold()]
        try:
            with recording.record() if tries_guards else contextlib.nullcontext() as recorded:
                program = self._trace(args, kwargs)
        finally:
            # What the function itself changes, such as a count of its runs, does not make its kernels stale.
            for guards in others:
                if not guards.hold():
                    guards.accept_changes()
        key, _ = self._split(args, kwargs, partial=True)
        new_guards = self._guards(recorded, key) if recorded else None

        kernels = self._traced[key].kernels if key in self._traced else {}
        request = self._request_for(program, self._settings["target"])
        identity = identity_of(*request)
        if identity not in kernels:
            settings = {**self._settings, "target": request.target}
            backward = settings.pop("backward", None)
            if backward is not None and self._lazy:
                backward = backward(*args, **kwargs)
            kernel = kernels.setdefault(identity, compile(program, **settings))
            kernel.set_backward(backward)
            if self._debug_root_path is not None:
                _dump(kernel, Path(self._debug_root_path))
        traced = self._traced[key] = _Traced(kernels[identity], new_guards, kernels, 0 if new_guards else count + 1)
        return traced

    def _guards(self, recorded: recording.Recording, key: Hashable) -> Guards | None:
        function = self.func if self._lazy else self._eager._source
        options = self._settings["pass_configs"], self._settings["compile_flags"]
        try:
            return guards_for(recorded, (function, key, options), _TARGET_VARIABLES)
        except Unguarded as reason:
            logger.info("%s is traced at every call, because it may read %s", self.func, reason)
            return None


def _dump(kernel: JITKernel, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"\W", "_", kernel.prim_func.name)[:50]
    (folder / f"{name}.ir.txt").write_text(ir.show(kernel.prim_func), encoding="utf-8", errors="replace")
    (folder / f"{name}.{kernel.target.kind}.txt").write_text(kernel.get_kernel_source(), encoding="utf-8")


@overload
def jit(func: Callable[..., Any], /) -> JITImpl: ...
@overload
def jit(
    *,
    out_idx: OutIdx = None,
    target: TargetLike = None,
    target_host: object = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    debug_root_path: str | os.PathLike[str] | None = None,
    compile_flags: Flags = None,
    workspace_idx: OutIdx = None,
    platform: str | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], JITImpl]: ...
def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: OutIdx = None,
    target: TargetLike = None,
    target_host: object = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    debug_root_path: str | os.PathLike[str] | None = None,
    compile_flags: Flags = None,
    workspace_idx: OutIdx = None,
    platform: str | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Decorates a function, so that it is compiled once for each set of compile-time arguments.

    If the function is itself the program, calling it launches: parameters with a tensor, `T.ptr` or dtype annotation
    are passed at run time, and the others are compiled in. If it returns a `@T.prim_func`, calling it gives the
    kernel. It is traced again when a global, or anything else that it read, has changed.

    Args:
        func: The function, when the decorator has no arguments.
        out_idx: As for `compile`.
        target: As for `compile`.
        target_host: It has no effect.
        execution_backend: It has no effect.
        verbose: As for `compile`.
        pass_configs: As for `compile`.
        debug_root_path: A folder that gets each kernel's IR and generated source.
        compile_flags: As for `compile`.
        workspace_idx: As for `compile`.
        platform: It has no effect.
        backward: What autograd calls in place of the derived kernel: see `CompiledKernel.set_backward`. For a factory,
            it is a factory too, and gets the same arguments.

    Examples:
        ```python
        @tilelang.jit
        def scaled(X, factor: T.float32, tile=256):
            n = T.const("n")
            X: T.Tensor((n,), "float32")
            Y = T.empty((n,), "float32")
            with T.Kernel(T.ceildiv(n, tile)) as b:
                for i in T.Parallel(tile):
                    Y[b * tile + i] = X[b * tile + i] * factor
            return Y

        assert scaled(torch.ones(3), 2.0).tolist() == [2, 2, 2]
        ```
    """
    decorate = functools.partial(
        JITImpl,
        debug_root_path=debug_root_path,
        out_idx=out_idx,
        target=target,
        verbose=verbose,
        pass_configs=pass_configs,
        compile_flags=compile_flags,
        workspace_idx=workspace_idx,
        backward=backward,
    )
    return decorate if func is None else decorate(func)
