"""What every kernel can do, whether it was compiled here or read from a bundle."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilelang_core import forks
from tilelang_core.errors import ArgumentError, CompilerBug, TileLangError, UnsupportedError
from tilelang_core.language.diagnostics import users_frames
from tilelang_core.plugin.backend import Target
from tilelang_core.report import Remark
from tilelang_core.runtime import bundle, tracing
from tilelang_core.runtime.supply import KernelParam, TensorSupplyType, params_in
from tilelang_core.runtime.variant import Built, Variant

if TYPE_CHECKING:
    from tilelang_core.runtime.backward import Authors
    from tilelang_core.runtime.gradients import Plan
    from tilelang_core.runtime.profiler import Profiler

_Path = str | os.PathLike[str]


class CompiledKernel:
    """Call it with its arguments in order, leaving out its outputs."""

    _made_by: Mapping[str, str] | None = None
    _copyable: tuple[str, ...] = ()
    """The inputs that it has read before it writes any argument."""
    _takes_overlap = False
    """It was compiled for the overlap that its calls have, so it need not look for any."""
    _is_superseded = False
    """It stands in a graph for a `jit` function, which has since given another kernel."""
    _backward: Callable[..., Any] | None = None
    _authors: Authors | None = None
    _standalone: Callable[[], CompiledKernel] | None = None
    """For a derived kernel that takes saved tensors: gives the one that takes none."""

    def __init__(self, target: Target, specialised: Variant, general: Callable[[], Variant]) -> None:
        self.target, self._variant, self._signature = target, specialised, specialised.plan.signature
        self._general_variant = functools.cache(general)
        self._building = threading.Lock()
        self._launch: Callable[..., Any] = self._launch_first
        self._general: Callable[..., Any] | None = None
        self._token = tracing.enrol(self)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        """How autograd has recorded calls, by the types of their arguments."""

    def __call__(self, *arguments: Any) -> Any:
        """Launches on the tensors' device and its current stream. Returns one output bare, and otherwise a list."""
        # Dynamo must not read on. Other tracers are noticed by the launcher.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from tilelang_core.runtime.torch_ops import call_kernel

            return call_kernel(self._token, *arguments)
        try:
            return self._launch(arguments)
        except TileLangError as error:
            refusal = error
        try:
            return self._call_again(arguments, refusal)
        except TileLangError as error:
            raise without_our_frames(error)  # noqa: B904

    def _call_again(self, arguments: Sequence[Any], refusal: TileLangError) -> Any:
        """A second chance for a call that failed, which costs the others nothing."""
        raise refusal

    def __reduce__(self) -> tuple[Any, ...]:
        from tilelang_core.runtime.pickling import reduce_kernel

        return reduce_kernel(self)

    def __copy__(self) -> CompiledKernel:
        return self

    def __deepcopy__(self, memo: object) -> CompiledKernel:
        """Like a function, a kernel is shared by the copies of a model that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._signature.label} for {self.target}>"

    @property
    def out_idx(self) -> list[int]:
        return list(self._signature.outputs)

    @property
    def params(self) -> list[KernelParam]:
        return params_in(self._signature)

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

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._variant.source() + ("" if kernel_only else "\n" + self.get_host_source())

    def get_host_source(self) -> str:
        """The Python function that checks and launches a call."""
        from tilelang_core.runtime.launcher import launcher_source

        return launcher_source(self._variant, self.target)

    def show_source(self, which: str = "kernel") -> None:
        """Prints the `"kernel"` source, the `"host"` source, or `"both"`."""
        if which not in ("kernel", "host", "both"):
            raise ArgumentError(f"which must be 'kernel', 'host' or 'both', but is {which!r}")
        print(self.get_host_source() if which == "host" else self.get_kernel_source(which == "kernel"))

    def export_sources(self, kernel_path: _Path | None = None, host_path: _Path | None = None) -> None:
        """Writes either source, or both, to files."""
        if kernel_path is None and host_path is None:
            raise ArgumentError("export_sources needs a kernel_path or a host_path")
        for path, source in ((kernel_path, self.get_kernel_source), (host_path, self.get_host_source)):
            if path is not None:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(source(), encoding="utf-8")

    def print_source_code(self, which: str = "kernel", file: _Path | None = None) -> None:
        self.show_source(which) if file is None else self.export_sources(file)

    def export_library(self, kernel_file: _Path) -> None:
        raise UnsupportedError(
            "a kernel is not a TVM module, so it cannot be written as a shared library",
            fix="write it with kernel.export(path), and open it with tilelang.load(path)",
        )

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        from tilelang_core.runtime.profiler import Profiler

        return Profiler(self, tensor_supply_type)

    def run_once(self) -> Any:
        """Calls it on made-up inputs."""
        return self.get_profiler().run_once()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `tilelang.load` opens without a compiler."""
        bundle.write(path, self._contents())

    def set_backward(self, backward: Callable[..., Any] | None) -> CompiledKernel:
        """Has autograd call `backward` in place of the derived kernel, and returns this kernel.

        Args:
            backward: A kernel or a function. Its parameters are matched by name: `X` is that input as it was before
                the call, or that output; `Y_after` is a written input after it; and `dY` is the gradient of a result.
                A kernel returns `dX` for an input `X`. A function returns the gradients of the floating-point input
                tensors in order, or a dict by their names. `None` brings the derived kernel back.
        """
        if backward is not None and not callable(backward):
            raise ArgumentError(f"a backward must be a kernel or a function, but is {backward!r}")
        if isinstance(backward, CompiledKernel) and backward._standalone:
            last_saved = backward._signature.inputs[-1].label
            if all(param.label != last_saved for param in self._signature.params):
                backward = backward._standalone()
        self._backward, self._authors, self._plans = backward, None, {}
        return self

    def _authors_backward(self) -> Authors | None:
        if self._backward is not None and self._authors is None:
            from tilelang_core.runtime.backward import Authors

            self._authors = Authors(self._signature, self._backward)
        return self._authors

    def _contents(self) -> bundle.Contents:
        plan = self._variant.plan
        variants = [self._variant, self._general_variant()] if plan.aligned or plan.conditions else [self._variant]
        built = [each for each in map(Built.of, variants) if each]
        if not built:
            raise UnsupportedError(
                f"{self._signature.label} has no machine code to export, because {self.target} is an interpreter",
                fix="compile it for a backend or an architecture, which needs no device",
            )
        made_by = bundle.installed_versions(self.target) if self._made_by is None else self._made_by
        return bundle.Contents(self.target, built, made_by, self._copyable)

    def _launch_first(self, arguments: Sequence[Any], routed: bool = False) -> Any:
        """Compiling needs no torch, so the launcher waits for the first call."""
        with forks.delayed(), self._building:
            from tilelang_core.runtime.launcher import make_launcher

            if self._launch == self._launch_first:
                self._launch = self._adapted(
                    make_launcher(self, self._variant, self._launch_general, not self._takes_overlap)
                )
        return self._launch(arguments, routed)

    def _in_its_place(self, other: CompiledKernel) -> CompiledKernel:
        """What a graph launches, where it has `other` do this kernel's work."""
        return other

    def _adapted(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        return launch

    def _launch_general(self, arguments: Sequence[Any]) -> Any:
        if self._general is None:
            from tilelang_core.runtime.launcher import make_launcher

            with forks.delayed(), self._building:
                self._general = self._general or make_launcher(self, self._general_variant(), _broken_promise, False)
        return self._general(arguments, True)


def _broken_promise(arguments: Sequence[Any]) -> Any:
    """The general variant has no other guards."""
    shapes = [tuple(each.shape) for each in arguments if hasattr(each, "shape")]
    cause = f"a T.assume on the kernel's sizes does not hold for tensors of the shapes {shapes}"
    raise ArgumentError(cause, fix="pass sizes that it allows, or take it out of the kernel")


def load(path: str | os.PathLike[str]) -> CompiledKernel:
    """Opens what `kernel.export` wrote. A bundle holds machine code, so open only those that you would run."""
    try:
        return opened(bundle.read(path))
    except TileLangError as error:
        raise without_our_frames(error)  # noqa: B904


def opened(contents: bundle.Contents) -> CompiledKernel:
    target, built, made_by, copyable = contents
    kernel = CompiledKernel(target, built[0].variant(target), lambda: built[-1].variant(target))
    kernel._made_by, kernel._copyable = made_by, copyable
    return kernel


def without_our_frames(error: TileLangError) -> TileLangError:
    """A user's mistake shows only their own lines. Our bugs keep the whole traceback, for the report.

    Raise the result by name: in Python 3.10, a bare `raise` brings the old traceback back.
    """
    return error if isinstance(error, CompilerBug) else error.with_traceback(users_frames(error.__traceback__))
