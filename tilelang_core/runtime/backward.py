"""Computes the gradients of one call, with the derived kernel or the author's.

Tensors and gradients are keyed by the positions of their parameters in the signature.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, Span, TileLangError, UnsupportedError
from tilelang_core.language.diagnostics import here
from tilelang_core.runtime import torch_internals, tracing
from tilelang_core.runtime.compiled import CompiledKernel, without_our_frames
from tilelang_core.runtime.derivatives import FIX, Request
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.runtime.signature import Scalar, Signature, Tensor
from tilelang_core.transforms.gradient import AND, KEPT

Tensors = dict[int, torch.Tensor]
_library: Any = torch.library.Library("tilelang", "FRAGMENT")  # type: ignore[no-untyped-call,unused-ignore]


class Call(NamedTuple):
    kernel: CompiledKernel
    arguments: dict[int, Any]
    """The inputs as they were before the call. One whose values cannot matter may be uninitialised, or `None`."""
    same: tuple[tuple[int, int], ...]
    obstacle: str
    """Why this call has no derivative, even if its kernel has."""
    saved: Sequence[torch.Tensor] = ()
    """What the call has kept for the derived kernel, beside its inputs."""


def line_of(kernel: CompiledKernel) -> Span:
    """A kernel from a bundle has no source, so its caller's line stands in."""
    span = getattr(getattr(kernel, "prim_func", None), "span", None) or here()
    return span or Span(kernel._signature.label, 0)


def _is_zero(gradient: torch.Tensor) -> bool:
    """One with a history may only happen to be zero, and a second derivative would pass through it."""
    if gradient.requires_grad and torch.is_grad_enabled():
        return False
    return not (gradient if gradient.itemsize > 1 else gradient.float()).ne(0).any()


# The derived kernel


def derived(call: Call, arriving: Tensors, wanted: Sequence[int]) -> Tensors:
    if not torch_internals.is_recording() or torch.is_grad_enabled():
        return _derived(call, arriving, wanted, may_share=True)
    # torch.compile traces the backward pass ahead, whether or not that will ever run. So it gets one operator, which
    # derives and compiles only then.
    params = call.kernel._signature.params
    tensors = [
        given if isinstance(given := call.arguments.get(at), torch.Tensor) else None for at in range(len(params))
    ]
    numbers = {at: given for at, given in call.arguments.items() if given is not None and tensors[at] is None}
    floats = {at: float(numbers.pop(at)) for at in list(numbers) if ir.as_dtype(params[at].dtype).is_float}
    integers = [ir.INT64.nearest(n) if isinstance(n, int) else n for n in numbers.values()]
    results = torch.ops.tilelang.gradient(
        *(call.kernel._token, call.obstacle, [at for pair in call.same for at in pair], list(wanted), tensors),
        *([*numbers, *floats], integers, list(floats.values()), list(arriving), list(arriving.values())),
        list(call.saved),
    )
    return dict(zip(wanted, results, strict=True))


def _derived(call: Call, arriving: Tensors, wanted: Sequence[int], may_share: bool = False) -> Tensors:
    # What was saved has no history, so a second derivative would miss the way through it.
    saved = () if torch.is_grad_enabled() else call.saved
    is_ordered = torch.are_deterministic_algorithms_enabled()
    request = Request(tuple(arriving), tuple(wanted), is_ordered, call.same, bool(saved), may_share)
    try:
        kernel, positions = _kernel_for(call, request)
    except TileLangError as error:
        # Autograd also sends zeros, to results that the loss does not use. Those are no obstacle.
        others = {position: gradient for position, gradient in arriving.items() if not _is_zero(gradient)}
        if len(others) == len(arriving):
            raise without_our_frames(error)  # noqa: B904
        return _derived(call, others, wanted) if others else _blanks(call.arguments, wanted, torch.zeros)
    params = call.kernel._signature.params
    inputs = [_as_declared(params[position], given) for position, given in call.arguments.items()]
    results = kernel(*inputs, *[gradient.resolve_neg().contiguous() for gradient in arriving.values()], *saved)
    results = [results] if isinstance(results, torch.Tensor) else results
    return {
        at: results[number] if type(params[at]) is Tensor else _like(results[number], call.arguments[at])
        for at, number in zip(wanted, positions, strict=True)
    }


def _kernel_for(call: Call, request: Request) -> tuple[JITKernel, Sequence[int]]:
    kernel, obstacle = call.kernel, call.obstacle
    if kernel._is_superseded:
        cause = f"a gradient has reached {kernel._signature.label}, which has changed since torch traced this graph"
        raise UnsupportedError(cause, line_of(kernel), "call torch.compiler.reset()")
    if obstacle or not isinstance(kernel, JITKernel):
        reason = obstacle or "an exported kernel carries no program to derive one from"
        cause = f"a gradient has reached {kernel._signature.label}, which has no derivative: {reason}"
        raise UnsupportedError(cause, line_of(kernel), "pass torch tensors that share no memory" if obstacle else FIX)
    if ready := kernel._derivatives.ready.get(request):
        return ready
    with torch_internals.without_dispatch_modes():
        kernel._derivatives.kernel(request)
    return kernel._derivatives.ready[request]


def _as_declared(param: Tensor | Scalar, given: Any) -> Any:
    if isinstance(param, Tensor):
        return given.contiguous() if param.strides is None and isinstance(given, torch.Tensor) else given
    # An operator's integers are signed.
    return given % (1 << 64) if param.dtype == ir.UINT64 and isinstance(given, int) else given


def _like(gradient: torch.Tensor, scalar: torch.Tensor) -> torch.Tensor:
    return gradient.to(scalar.device, scalar.dtype).reshape(scalar.shape)


def _blanks(arguments: Any, wanted: Sequence[int], make: Callable[..., torch.Tensor]) -> Tensors:
    return {at: make(arguments[at].shape, dtype=arguments[at].dtype, device=arguments[at].device) for at in wanted}


def _run_operator(
    token: str,
    obstacle: str,
    same: list[int],
    wanted: list[int],
    tensors: list[torch.Tensor | None],
    numbered: list[int],
    integers: list[int],
    floats: list[float],
    of: list[int],
    gradients: list[torch.Tensor],
    saved: list[torch.Tensor],
) -> list[torch.Tensor]:
    kernel = tracing.enrolled(token)
    given = {**dict(enumerate(tensors)), **dict(zip(numbered, [*integers, *floats], strict=True))}
    arguments = {position: each for position, each in given.items() if position not in kernel._signature.outputs}
    call = Call(kernel, arguments, tuple(zip(same[::2], same[1::2], strict=True)), obstacle, saved)
    with torch.no_grad():
        return list(_derived(call, dict(zip(of, gradients, strict=True)), wanted).values())


def _fake_operator(token: str, obstacle: str, same: Any, wanted: Any, tensors: Any, *rest: Any) -> list[torch.Tensor]:
    return list(_blanks(tensors, wanted, torch.empty).values())


_library.define(
    "gradient(str token, str obstacle, int[] same, int[] wanted, Tensor?[] tensors, int[] numbered, SymInt[] integers,"
    " float[] floats, int[] of, Tensor[] gradients, Tensor[] saved) -> Tensor[]",
    tags=(torch_internals.KEEP_STRIDES,),
)
_library.impl("gradient", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake("tilelang::gradient", _fake_operator, lib=_library)


# The author's own


class Authors:
    """A backward kernel or function, whose parameters are matched with the kernel's by name."""

    def __init__(self, signature: Signature, function: Callable[..., Any]) -> None:
        self.signature, self.function = signature, function
        positions = {param.label: position for position, param in enumerate(signature.params)}
        written = [label for label, at in positions.items() if signature.params[at].name in signature.written]
        returned = [signature.params[at].label for at in signature.outputs]
        known = {label: ("after" if label in returned else "before", at) for label, at in positions.items()}
        known |= {f"{label}_after": ("after", positions[label]) for label in written}
        known = {f"d{label}": ("gradient", positions[label]) for label in (*returned, *written)} | known

        if isinstance(function, CompiledKernel):
            needed = dict.fromkeys((param.label for param in function._signature.inputs), True)
        else:
            parameters = inspect.signature(
                getattr(function, "func", function) if hasattr(function, "_bind") else function
            ).parameters
            needed = {name: each.default is each.empty for name, each in parameters.items()}
        if strangers := [name for name, is_needed in needed.items() if is_needed and name not in known]:
            cause = f"the backward of {signature.label} takes {strangers[0]}, which names nothing of that kernel"
            if KEPT in strangers[0]:
                fix = "attach it to saving() of the kernel that it came from, or derive it with standalone=True"
                raise ArgumentError(cause, fix=fix)
            raise ArgumentError(cause, fix=f"name its parameters from: {', '.join(known)}")
        self.takes = {name: known[name] for name in needed if name in known}

    def positions(self, kind: str) -> list[int]:
        return [position for each, position in self.takes.values() if each == kind]

    def __call__(self, call: Call, after: Tensors, arriving: Tensors, wanted: Sequence[int]) -> Tensors:
        """`arriving` must have every gradient that the function takes."""
        params, function = self.signature.params, self.function
        values = {
            "before": call.arguments,
            "after": after,
            "gradient": {at: d.contiguous() for at, d in arriving.items()},
        }
        given = {name: values[kind][position] for name, (kind, position) in self.takes.items()}
        results = function(*given.values()) if isinstance(function, CompiledKernel) else function(**given)
        found = self._by_position(results if isinstance(results, list | tuple | Mapping) else [results])

        span, label = line_of(call.kernel), self.signature.label
        missed = [
            (d, f"its backward takes no d{params[at].label}")
            for at, d in arriving.items()
            if at not in self.positions("gradient")
        ]
        lacks = [f"its backward gives no gradient of {params[at].label}" for at in wanted if at not in found]
        missed += [(d, reason) for reason in (*lacks, call.obstacle) if reason for d in arriving.values()]
        gradients = _blanks(call.arguments, [at for at in wanted if found.get(at) is None], torch.zeros)
        gradients |= {at: each for at in wanted if (each := found.get(at)) is not None}
        for gradient, reason in missed:
            zero = torch.ops.tilelang.no_derivative(gradient.detach(), f"{label}, but {reason}", span.file, span.line)
            gradients[wanted[0]] = gradients[wanted[0]] + zero.to(gradients[wanted[0]])
        return gradients

    def _by_position(self, results: Sequence[Any] | Mapping[str, Any]) -> dict[int, torch.Tensor | None]:
        params = self.signature.params
        inputs = {param.label: at for at, param in enumerate(params) if at not in self.signature.outputs}
        if isinstance(self.function, CompiledKernel):
            own = self.function._signature
            results = {
                name.removeprefix("d").removesuffix("_before"): gradient
                for at, gradient in zip(own.outputs, results, strict=True)
                for name in _names_in(own.params[at].label, inputs)
            }
        elif not isinstance(results, Mapping):
            floats = (
                name
                for name, at in inputs.items()
                if isinstance(params[at], Tensor) and ir.as_dtype(params[at].dtype).is_float
            )
            results = dict(zip(floats, results, strict=False))
        return {inputs[name]: gradient for name, gradient in results.items() if name in inputs}


def _names_in(label: str, inputs: Container[str]) -> list[str]:
    """One output may be the gradient of several inputs, as `dX_and_dY` is."""
    return [label] if label.removeprefix("d").removesuffix("_before") in inputs else re.split(f"{AND}(?=d)", label)


def _refuse(gradient: torch.Tensor, reason: str, file: str, line: int) -> torch.Tensor:
    if not _is_zero(gradient):
        raise UnsupportedError(f"a gradient has reached {reason}", Span(file, line))
    return gradient.new_zeros(())


_library.define("no_derivative(Tensor gradient, str reason, str file, int line) -> Tensor")
_library.impl("no_derivative", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("tilelang::no_derivative", lambda gradient, *_: gradient.new_zeros(()), lib=_library)
