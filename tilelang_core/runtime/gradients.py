"""Joins a call to the autograd graph: one node for the kernel, and one for each tensor that it changes in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tilelang_core.errors import ArgumentError, UnsupportedError
from tilelang_core.runtime import backward, overlap, torch_internals
from tilelang_core.runtime.kernel import JITKernel
from tilelang_core.runtime.signature import Scalar, Tensor

if TYPE_CHECKING:
    from tilelang_core.runtime.compiled import CompiledKernel


class _Form(NamedTuple):
    """A tensor whose values are not kept."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> _Form:
        return _Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def zeros(self) -> torch.Tensor:
        """They take no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


class Plan(NamedTuple):
    """What the node knows of a call, values apart. Parameters are named by their positions in the signature."""

    kernel: CompiledKernel
    keeper: CompiledKernel | None
    authors: backward.Authors | None
    same: tuple[tuple[int, int], ...]
    obstacle: str
    numbers: dict[int, int]
    """Which argument each input is."""
    inputs: list[int]
    """The tensors that the node is given."""
    kept: list[int]
    others: list[int]
    """All that are not kept."""
    written: list[int]


class TileLangKernel(torch.autograd.Function):
    """Its results are what the kernel returns, and a stand-in for each tensor that it writes."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Sequence[Any], Callable[[], Any] | None], *inputs: torch.Tensor) -> Any:
        plan, arguments, launch = call
        results = launch() if launch and not plan.keeper else (plan.keeper or plan.kernel)._launch(arguments)
        results = [results] if isinstance(results, torch.Tensor) else results or ()
        returned = plan.kernel._signature.outputs
        results, saved = results[: len(returned)], results[len(returned) :]
        ctx.plan, ctx.others = plan, {at: _form_of(arguments[plan.numbers[at]]) for at in plan.others}
        ctx.set_materialize_grads(False)
        if plan.authors:
            after = dict(zip((*plan.numbers, *returned), (*arguments, *results), strict=True))
            ctx.forms = {at: _Form.of(after[at]) for at in plan.authors.positions("gradient")}
            saved = [after[at] if at in returned else _copy(after[at]) for at in plan.authors.positions("after")]
        kept = inputs if plan.kept == plan.inputs else [inputs[plan.inputs.index(at)] for at in plan.kept]
        ctx.save_for_backward(*kept, *saved)
        return (*results, *[_Form.of(arguments[plan.numbers[at]]).zeros() for at in plan.written])

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        plan: Plan = ctx.plan
        signature, arriving = plan.kernel._signature, {}
        for position, gradient in zip((*signature.outputs, *plan.written), arrived, strict=True):
            if gradient is not None and gradient.is_floating_point():
                if torch_internals.is_batch(gradient) and not plan.authors:
                    cause = f"a batch of gradients has reached {signature.label}, whose derivative takes one at a time"
                    raise UnsupportedError(cause, backward.line_of(plan.kernel), "drop is_grads_batched or vectorize")
                arriving[position] = gradient if gradient.layout is torch.strided else gradient.to_dense()
        wanted = tuple(itertools.compress(plan.inputs, ctx.needs_input_grad[1:]))
        if not arriving or not wanted:
            return (None,) * (1 + len(plan.inputs))

        saved = ctx.saved_tensors
        arguments: dict[int, Any] = dict(plan.numbers)
        arguments.update(zip(plan.kept, saved, strict=False))
        for position, form in ctx.others.items():
            arguments[position] = _stand_in(form, signature.params[position], position in wanted)
        for one, other in plan.same:
            arguments[one] = arguments[other]
        call = backward.Call(plan.kernel, arguments, plan.same, plan.obstacle, saved[len(plan.kept) :])

        if plan.authors:
            arriving = {at: form.zeros() for at, form in ctx.forms.items()} | arriving
            after = dict(zip(plan.authors.positions("after"), call.saved, strict=True))
            gradients = plan.authors(call, after, arriving, wanted)
        else:
            gradients = backward.derived(call, arriving, wanted)
        return None, *map(gradients.get, plan.inputs)


def _form_of(given: Any) -> Any:
    return _Form.of(given) if isinstance(given, torch.Tensor) else given


def _stand_in(form: Any, param: Tensor | Scalar, is_wanted: bool) -> Any:
    """A tensor that was not kept may be all that tells a dynamic size."""
    if not isinstance(form, _Form):
        return form
    is_fixed = isinstance(param, Tensor) and all(isinstance(n, int) for n in (*param.shape, *(param.strides or ())))
    return None if is_fixed and not is_wanted else form.empty()


class TileLangWrite(torch.autograd.Function):
    """Gives a written tensor the history of its stand-in. A node that changes a view can have no other result."""

    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Form.of(gradient).zeros() if ctx.needs_input_grad[0] else None, gradient


def _inputs(kernel: CompiledKernel, arguments: Sequence[Any]) -> dict[int, Any]:
    signature = kernel._signature
    return dict(zip((at for at in range(len(signature.params)) if at not in signature.outputs), arguments, strict=True))


def _used(kernel: CompiledKernel, arguments: Sequence[Any]) -> dict[int, torch.Tensor]:
    """The tensors whose values the kernel may get. A scalar may be given as one."""
    params = kernel._signature.params
    tensors = ((at, given) for at, given in _inputs(kernel, arguments).items() if isinstance(given, torch.Tensor))
    return {at: given for at, given in tensors if not getattr(params[at], "optional", False)}


def refuse_tangents(kernel: CompiledKernel, arguments: Sequence[Any]) -> None:
    duals = map(forward_ad.unpack_dual, _used(kernel, arguments).values())
    if any(dual.tangent is not None for dual in duals):
        cause = f"a tangent of forward-mode autograd has reached {kernel._signature.label}, which has no rule for one"
        raise UnsupportedError(cause, backward.line_of(kernel), "call it in a torch.autograd.Function that gives `jvp`")


def call(kernel: CompiledKernel, arguments: Sequence[Any], launch: Callable[[], Any] | None = None) -> Any:
    """Runs the kernel, or an operator's `launch` of it, and joins what that returns and writes to the graph."""
    kinds = (kernel._token, *map(type, arguments))
    if launch is None and (plan := kernel._plans.get(kinds)):
        tensors = [arguments[plan.numbers[at]] for at in plan.inputs]
        if not any(map(torch.Tensor.is_inference, tensors)):
            joined = TileLangKernel.apply((plan, arguments, None), *tensors)  # type: ignore[no-untyped-call,unused-ignore]
            return joined[0] if len(joined) == 1 else list(joined)

    signature, used = kernel._signature, _used(kernel, arguments)
    if not torch.is_grad_enabled() or not any(given.requires_grad for given in used.values()):
        return launch() if launch else kernel._launch(arguments, True)
    written = {at: given for at, given in used.items() if signature.params[at].name in signature.written}
    for position, given in written.items():
        if given.is_floating_point() and (reason := _why_not_writable(given)):
            label = signature.params[position].label
            raise ArgumentError(
                f"{signature.label}: the kernel writes {label}, which is {reason}, while autograd records",
                fix=f"call it under torch.no_grad(), or pass {label}.clone()",
            )
    same, obstacle = _sharing(kernel, arguments, written)
    authors = kernel._authors_backward()
    if authors:
        kept = set(authors.positions("before"))
        obstacle = obstacle or "one tensor is given for two parameters" * bool(same)
    else:
        kept = kernel._derivatives.read if isinstance(kernel, JITKernel) else set()
        kept = {same.get(at, at) for at in used if at in kept or not isinstance(signature.params[at], Tensor)}

    inputs = {at: given for at, given in used.items() if at not in same}
    for position in kept.intersection(inputs):
        given = inputs[position]
        if _has_no_version(kernel, position, given) or any(
            torch_internals.share_storage(given, other) for other in written.values()
        ):
            inputs[position] = _copy(given)
    changed = sorted({same.get(at, at) for at, given in written.items() if given.is_floating_point()})
    keeper = None if authors or same or obstacle else _keeper_of(kernel)
    numbers = {at: number for number, at in enumerate(_inputs(kernel, arguments))}
    held = [at for at in inputs if at in kept]
    others = [at for at in numbers if at not in held]
    plan = Plan(kernel, keeper, authors, tuple(same.items()), obstacle, numbers, list(inputs), held, others, changed)
    if launch is None and not written and not _takes_addresses(kernel):
        kernel._plans[kinds] = plan  # Only a write, or a bare address, lets it depend on more than the types.

    joined = TileLangKernel.apply((plan, arguments, launch), *inputs.values())  # type: ignore[no-untyped-call,unused-ignore]
    count = len(signature.outputs)
    for position, stand_in in zip(changed, joined[count:], strict=True):
        _show_write(used[position])
        TileLangWrite.apply(used[position], stand_in)  # type: ignore[no-untyped-call,unused-ignore]
    return joined[0] if count == 1 else list(joined[:count])


def _show_write(tensor: torch.Tensor) -> None:
    """A node runs under `no_grad`, and torch.compile leaves such writes to a graph's inputs out of their history."""
    if torch_internals.is_fake(tensor):
        with torch_internals.below_autograd():
            tensor.copy_(tensor)


def _keeper_of(kernel: CompiledKernel) -> CompiledKernel | None:
    """An exported graph is only the forward one, so it keeps nothing."""
    if not isinstance(kernel, JITKernel) or torch_internals.is_exporting():
        return None
    with torch_internals.without_dispatch_modes():
        keeper = kernel._derivatives.keeper()
    return keeper and kernel._in_its_place(keeper)


def _takes_addresses(kernel: CompiledKernel) -> bool:
    return isinstance(kernel, JITKernel) and bool(kernel.prim_func.pointers)


def _has_no_version(kernel: CompiledKernel, position: int, given: torch.Tensor) -> bool:
    """Autograd could not tell that it has changed, or that the memory at a bare address has been freed."""
    program = kernel.prim_func if isinstance(kernel, JITKernel) else None
    if program and program.params[position] in program.pointers and not torch_internals.is_recording():
        return not given.untyped_storage().resizable() or given.is_inference()
    return given.is_inference()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """It has the same strides, which the kernel may have declared."""
    if tensor.is_contiguous():
        return tensor.clone()
    span = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _sharing(
    kernel: CompiledKernel, arguments: Sequence[Any], written: Mapping[int, torch.Tensor]
) -> tuple[dict[int, int], str]:
    """For each parameter that is given the same tensor as an earlier one, that one. And any other kind of overlap."""
    params, used, same, obstacle = kernel._signature.params, _used(kernel, arguments), dict[int, int](), ""
    for position, given in _inputs(kernel, arguments).items():
        if isinstance(params[position], Tensor) and given is not None and not isinstance(given, torch.Tensor):
            obstacle = f"{params[position].label} is not a torch tensor"
    changing = {at for at, given in used.items() if any(_is_same(given, other) for other in written.values())}
    for position, given in used.items():
        label = params[position].label
        # torch forbids changing the views that `split` or `no_grad` gave, unless it can tell their gradients.
        is_changed = given._base is not None and any(given._base is _base(other) for other in written.values())
        if is_changed and not torch_internals.allow_changing(given):
            obstacle = f"{label} is a view from torch.no_grad() or a custom function, and the call changes its base"
        if position in written and not given.is_contiguous() and overlap.may_repeat(given):
            obstacle = f"{label} overlaps itself"
        for earlier, other in used.items():
            if earlier >= position or earlier in same or not (position in changing or earlier in changing):
                continue
            if _is_same(given, other):
                same.setdefault(position, earlier)
            elif _meet(given, other):
                obstacle = f"{label} overlaps {params[earlier].label} without being the same tensor"
    return same, obstacle


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they are the same elements, with the same history."""
    if one is other or _base(one) is not _base(other) or one.requires_grad != other.requires_grad:
        return one is other
    first, second = ((each.dtype, each.storage_offset(), each.shape, each.stride()) for each in (one, other))
    return first == second


def _meet(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not torch_internals.is_recording() and not torch_internals.is_fake(one):
        return overlap.share_elements(one, other)
    # These have no addresses, so any start will do for their storage.
    shares = torch_internals.share_storage(one, other)
    return shares and overlap.share_elements(
        one, other, address=lambda each: 64 + int(each.storage_offset()) * each.itemsize
    )


def _why_not_writable(tensor: torch.Tensor) -> str | None:
    """torch's own operators refuse the same."""
    base = _base(tensor)
    if base.is_leaf and (base.requires_grad or tensor.requires_grad):
        return "a leaf that requires grad, or a view of one"
    return "an inference tensor" if tensor.is_inference() else None
