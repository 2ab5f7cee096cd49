"""Calls that torch must know about: it is recording or transforming them, or tracking their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tilelang_core.errors import UnsupportedError
from tilelang_core.runtime import gradients, torch_internals

if TYPE_CHECKING:
    from tilelang_core.runtime.compiled import CompiledKernel

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def refuse_unrecordable(label: str) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        raise UnsupportedError(
            f"torch.jit.trace cannot record {label}, and its graph would leave the results unwritten",
            fix="use torch.compile or torch.export",
        )
    if torch_internals.is_func_transforming():
        raise UnsupportedError(
            f"torch.func (vmap, grad, jvp, functionalize) cannot transform {label}",
            fix="call it outside the transform, or in a torch.autograd.Function that gives the rule",
        )


def intercepts(given: Any) -> bool:
    """Whether it is of a subclass that gives operators a meaning of its own. A mere wrapper is refused later."""
    if type(given) in _ORDINARY or not isinstance(given, torch.Tensor):
        return False
    has_rule = type(given).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_rule and (torch_internals.is_fake(given) or given.data_ptr() != 0)


def route(kernel: CompiledKernel, arguments: Sequence[Any]) -> Callable[[], Any] | None:
    """What to run instead of a plain launch, if anything."""
    refuse_unrecordable(kernel._signature.label)
    recorded, tracked = torch_internals.is_recording(), False
    for given in arguments:
        if type(given) in _ORDINARY or isinstance(given, torch.Tensor):
            recorded, tracked = recorded or intercepts(given), tracked or given.requires_grad
    if recorded:
        from tilelang_core.runtime.operators import record

        return functools.partial(record, kernel, arguments)
    if torch_internals.is_in_forward_ad():
        gradients.refuse_tangents(kernel, arguments)
    if tracked and torch.is_grad_enabled():
        return functools.partial(gradients.call, kernel, arguments)
    return None
