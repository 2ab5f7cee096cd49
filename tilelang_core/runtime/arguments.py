"""The careful half of argument checking. A launcher tests cheaply, and comes here when it has a doubt."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, ResourceError, TileLangWarning, UnsupportedError, describe
from tilelang_core.language.diagnostics import here
from tilelang_core.plugin.backend import Target
from tilelang_core.plugin.targets import REFERENCE, device_type_of, packages_for
from tilelang_core.runtime import tensors
from tilelang_core.runtime.formula import names_in
from tilelang_core.runtime.plan import Launch
from tilelang_core.runtime.signature import Scalar, Signature, Tensor


class Checker:
    """Each method returns if the argument is acceptable after all, and otherwise says what is wrong with it."""

    def __init__(self, signature: Signature, target: Target) -> None:
        self.signature, self.target = signature, target
        self.device_type = device_type_of(target)
        self.are_familiar: Callable[..., bool] = lambda *given: False
        """Whether tensors are like those of a call that passed every check."""
        self._has_warned = False

    def error(self, cause: str, fix: str | None = None) -> ArgumentError:
        return ArgumentError(f"{self.signature.label}: {cause}", fix=fix)

    def kinds(self, arguments: Sequence[Any]) -> None:
        """Checks all that does not depend on sizes: the count, and each tensor's presence, kind of device and rank."""
        inputs = self.signature.inputs
        if len(arguments) != len(inputs):
            outputs = ", ".join(self.signature.params[position].label for position in self.signature.outputs)
            expected = f"{len(inputs)} argument{'s' * (len(inputs) != 1)}"
            raise self.error(
                f"takes {expected} ({', '.join(param.label for param in inputs)}), but got {len(arguments)}",
                f"leave out {outputs}, which the call allocates and returns"
                if len(arguments) == len(self.signature.params)
                else None,
            ) from None
        for param, given in zip(inputs, arguments, strict=True):
            if isinstance(param, Tensor) and not (given is None and param.optional):
                self._kind(param, given)
            elif param.dtype == ir.HANDLE and isinstance(given, torch.Tensor):
                self._device_type(param, given)

    def _kind(self, param: Tensor, given: Any) -> None:
        if given is None:
            raise self.error(f"{param.label} is None, but the kernel uses it") from None
        if not isinstance(given, torch.Tensor):
            raise self.error(f"{param.label} must be a torch tensor, but is of type {type(given).__name__}") from None
        if given.is_nested:
            raise self.error(f"{param.label} is a nested tensor", "pass its values, or pad it") from None
        if given.layout != torch.strided:
            raise self.error(f"{param.label} is a {given.layout} tensor", f"pass {param.label}.to_dense()") from None
        if given.is_neg():
            raise self.error(f"{param.label} is a negated view", f"pass {param.label}.resolve_neg()") from None
        self._device_type(param, given)
        if given.dim() != len(param.shape):
            raise self.error(
                f"{param.label} must have {len(param.shape)} dimensions, but has shape {tuple(given.shape)}"
            ) from None

    def _device_type(self, param: Tensor | Scalar, given: torch.Tensor) -> None:
        if given.device.type == self.device_type:
            return
        fix = f"pass {param.label}.to({self.device_type!r}), or compile for another target"
        if self.target == REFERENCE and (packages := packages_for(given.device.type)):
            fix += f"; that device's plugin is {' or '.join(packages)}"
        elif given.device.type == "cpu" and not self.target.simulated:
            fix += f", such as 'reference' or 'sim:{self.target}', which run on CPU tensors"
        raise self.error(
            f"{param.label} is on {given.device}, but the target {self.target} takes {self.device_type} tensors", fix
        ) from None

    def device(self, arguments: Sequence[Any]) -> torch.device:
        """The first tensor's device, else the current one."""
        self.kinds(arguments)
        for param, given in zip(self.signature.inputs, arguments, strict=True):
            if isinstance(given, torch.Tensor) and (isinstance(param, Tensor) or param.dtype == ir.HANDLE):
                return given.device
        return tensors.current_device(self.device_type)

    def tensor(
        self, param: Tensor, given: Any, device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...] | None
    ) -> None:
        self._kind(param, given)
        self._same_device(param, given, device)
        if not tensors.accepts(param.dtype, given.dtype):
            wanted = tensors.torch_dtype(param.dtype)
            raise self.error(
                f"{param.label} must be {wanted}, but is {given.dtype}", f"pass {param.label}.to({wanted})"
            )
        actual_shape, actual_strides = tensors.geometry(given, param.dtype)
        packed = tensors.is_packed(param.dtype)
        ends_inside_byte = packed and len(shape) == 1 and shape[0] % 2 == 1 and actual_shape == (shape[0] + 1,)
        if actual_shape != shape and not ends_inside_byte:
            unit = f" in {param.dtype} elements" * packed
            raise self.error(
                f"{param.label} must have shape {shape}{unit}, but has {actual_shape}{self._origins(param.shape)}"
            )
        if strides is None:
            if not given.is_contiguous():
                raise self.error(
                    f"{param.label} must be contiguous, but has shape {actual_shape} and strides {actual_strides}",
                    f"pass {param.label}.contiguous(), or declare it as a T.StridedTensor",
                )
        elif given.numel() and any(n > 1 and a != b for n, a, b in zip(shape, strides, actual_strides, strict=True)):
            origins = self._origins(param.strides or ())
            raise self.error(f"{param.label} must have strides {strides}, but has {actual_strides}{origins}")

    def _same_device(self, param: Tensor | Scalar, given: torch.Tensor, device: torch.device) -> None:
        if given.device != device:
            raise self.error(f"{param.label} is on {given.device}, but other tensors of the call are on {device}")

    def _origins(self, formulas: Sequence[Any]) -> str:
        used = {name for formula in formulas for name in names_in(formula)}
        labels = {param.name: param.label for param in self.signature.params}
        notes = [
            f"{size.label} is read from {labels[size.sources[0].tensor]}"
            for size in self.signature.sizes
            if size.name in used
        ]
        return f" ({'; '.join(notes)})" if notes else ""

    def scalar(self, param: Scalar, given: Any) -> float:
        """The value in the parameter's type. Integers wrap."""
        dtype = ir.as_dtype(param.dtype)
        try:
            if dtype.is_float and not isinstance(given, str | bytes):
                return dtype.nearest(float(given))
            return dtype.nearest(bool(given) if type(given).__name__ in ("bool", "bool_") else operator.index(given))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            wanted = "a number" if dtype.is_float else "an integer"
            raise self.error(f"{param.label} must be {wanted} ({dtype}), but is {given!r}") from None

    def pointer(self, param: Scalar, given: Any, device: torch.device) -> int:
        if isinstance(given, torch.Tensor):
            self._same_device(param, given, device)
            if param.name in self.signature.written:
                tensors.mark_written((given,))
            return given.data_ptr()
        if given is None or isinstance(given, int):
            return int(ir.HANDLE.nearest(given or 0))
        raise self.error(f"{param.label} must be a tensor, an address or None, but is of type {type(given).__name__}")

    def _used(self, arguments: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for param, given in zip(self.signature.inputs, arguments, strict=True):
            if isinstance(param, Tensor) and not param.optional:
                yield param.label, given

    def memory(self, arguments: Sequence[Any]) -> None:
        for label, given in self._used(arguments):
            if given.numel() and not given.data_ptr():
                cause = f"{label} has no memory: its storage was freed, or it only wraps other tensors"
                raise self.error(cause, "pass the tensor that holds the data, such as a DTensor's to_local()")

    def gradients(self, arguments: Sequence[Any]) -> None:
        """Only a warning, and only one: programs pass parameters for inference, and leave autograd on."""
        if not self._has_warned:
            self._has_warned = True
            label = next(label for label, given in self._used(arguments) if given.requires_grad)
            cause = f"{self.signature.label}: {label} requires grad, but no gradient flows through a kernel"
            fix = f"call it in a torch.autograd.Function; if none is wanted, use torch.no_grad() or {label}.detach()"
            span = here()
            assert span is not None
            warnings.warn_explicit(describe(cause, fix=fix), TileLangWarning, span.file, span.line)

    def untraceable(self) -> NoReturn:
        raise UnsupportedError(
            f"torch.jit.trace cannot record {self.signature.label}, and its graph would leave the results unwritten",
            fix="use torch.compile or torch.export",
        )

    def oversize(self, size: Scalar, value: int) -> NoReturn:
        raise self.error(
            f"the dynamic size {size.label} is {value}, which {size.dtype} cannot hold",
            f'declare it as T.dynamic("{size.label}", "int64")',
        )

    def allocate(
        self, param: Tensor, device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...] | None
    ) -> torch.Tensor:
        if any(value < 0 for value in (*shape, *(strides or ()))):
            raise self.error(f"these arguments give {param.label} the shape {shape}{self._origins(param.shape)}")
        return tensors.allocate(shape, strides, param.dtype, device)

    def overflow(self, launch: Launch, grid: tuple[int, int, int], shared_bytes: int) -> NoReturn:
        needs = f"{self.signature.label}: with these arguments, {launch.entry_point.name} needs"
        if shared_bytes > launch.max_shared_bytes:
            raise ResourceError(
                f"{needs} {shared_bytes} bytes of shared memory, but {self.target} has {launch.max_shared_bytes}",
                fix="give the shared buffers a constant size, and loop over the data",
            )
        raise ResourceError(
            f"{needs} a grid of {grid}, but {self.target} allows at most {launch.max_grid}",
            fix="put the longest extent first in T.Kernel, or give each block more work",
        )
