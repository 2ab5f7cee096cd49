"""The private interfaces of torch that calls depend on, each with its reason. There is no fallback for any.

Most of these questions have no public form. `tracing.is_tracing` asks one more itself, since Dynamo reads its code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_torch: Any = torch
"""Their annotations differ from one version to the next."""

KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
"""The tag of an operator whose tensors Inductor may not lay out anew. Older versions have only the second name."""

mark_written: Callable[[Sequence[torch.Tensor]], None] = _torch._C._increment_version
"""Raises version counters, by which autograd notices that a saved tensor has changed. It is on the path of every call,
and the public `increment_version` takes twice as long."""

dispatch_modes: Callable[[], int] = _torch._C._len_torch_dispatch_stack
"""How many dispatch modes are active, apart from those before autograd."""

below_autograd: Callable[[], AbstractContextManager[object]] = _torch._C._AutoDispatchBelowAutograd
"""Lets an operator's autograd kernel call the operator. The public `register_autograd` refuses any that write."""

is_func_transforming: Callable[[], bool] = _torch._C._are_functorch_transforms_active
"""Whether `vmap`, `grad` or another transform of `torch.func` is running."""

is_batch: Callable[[torch.Tensor], bool] = _torch._C._functorch.is_legacy_batchedtensor
"""Whether a gradient stands for several, as `is_grads_batched` and `vectorize` make them."""

share_storage: Callable[[object, object], bool] = _torch._C._is_alias_of
"""It also serves fake tensors, which have no addresses to compare."""


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Taking none off the stack would cost every call that autograd records several microseconds."""
    return _python_dispatch._disable_current_modes() if is_recording() else nullcontext()  # type: ignore[no-untyped-call,unused-ignore]


def is_recording() -> bool:
    """Whether a dispatch mode must see every operator. Those before autograd are on a stack of their own."""
    if dispatch_modes():
        return True
    is_early = _torch._C._dispatch_tls_is_dispatch_key_included(_torch._C.DispatchKey.PreDispatch)
    return bool(is_early and _torch._ops._len_torch_dispatch_stack_pre_dispatch())


def is_in_forward_ad() -> bool:
    """The public way is to unpack every argument. Launchers ask the same, inline."""
    return forward_ad._current_level >= 0


def allow_changing(view: torch.Tensor) -> bool:
    """Lifts autograd's ban on changing the views that `split`, `no_grad` or a custom function gave.

    Autograd then takes it for a plain view of its base. The result says whether that keeps its gradient as it was.
    """
    autograd = _torch._C._autograd
    is_plain = autograd._get_creation_meta(view) in (
        autograd.CreationMeta.DEFAULT,
        autograd.CreationMeta.MULTI_OUTPUT_NODE,
    )
    autograd._set_creation_meta(view, autograd.CreationMeta.DEFAULT)
    return bool(is_plain or not (view.requires_grad or view._base.requires_grad))  # type: ignore[union-attr]


def matcher(examples: Sequence[torch.Tensor], fixed: Sequence[bool]) -> Callable[..., bool]:
    """A test for tensors of these ones' class, type, device, rank and flags, met in the same state of torch.

    Those that are `fixed` must also have the same shape and strides. It may say no wrongly. It is the guard of
    `torch.compile`, which takes a quarter of the time that Python would, and keeps no tensor alive.
    """
    pairs = list(zip(examples, fixed, strict=True))
    sizes = [list(example.shape) if is_fixed else [None] * example.dim() for example, is_fixed in pairs]
    strides = [list(example.stride()) if is_fixed else [None] * example.dim() for example, is_fixed in pairs]
    guards = _torch._C._dynamo.guards
    guard = guards.TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    matches: Callable[..., bool] = guard.check
    return matches


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`(shape, strides, dtype)` gives an empty contiguous tensor as Inductor does, in a third of `torch.empty`'s time.

    That way knows only the current device, and leaves out the filling that deterministic algorithms ask for.
    """
    quick = getattr(_torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    is_deterministic, current = _torch._C._get_deterministic_algorithms, _torch._C._accelerator_getDeviceIndex
    is_alone = quick is None or device.index is None or torch.get_device_module(device).device_count() == 1
    index = device.index

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if quick and (is_alone or current() == index) and not is_deterministic():
            return quick(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty(shape, dtype=dtype, device=device)

    return allocate


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. torch 2.6 does not tell."""
    return bool(getattr(torch.compiler, "is_exporting", bool)())
