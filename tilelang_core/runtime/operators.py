"""Kernels as torch's custom operators, which declare what they write and return, for anything that records a graph."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilelang_core import forks, ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.runtime import gradients, overlap, torch_internals
from tilelang_core.runtime.arguments import Checker
from tilelang_core.runtime.compiled import CompiledKernel
from tilelang_core.runtime.dry_run import dry_run
from tilelang_core.runtime.signature import Scalar, Signature, Tensor

_NAMESPACE = "tilelang"
_library: Any = torch.library.Library(_NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call,unused-ignore]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_defining = threading.Lock()
_operators: dict[tuple[str, str], Any] = {}
"""By token and schema. torch never forgets an operator, so these keep their kernels alive."""


def record(kernel: CompiledKernel, arguments: Sequence[Any]) -> Any:
    """Calls the kernel through its operator."""
    signature, checker = kernel._signature, Checker(kernel._signature, kernel.target)
    checker.kinds(arguments)
    fitted = {
        param.name: _fitted(checker, param, given) for param, given in zip(signature.inputs, arguments, strict=True)
    }
    # torch may hand an operator copies of what it writes. Tensors that share memory stay together only if all count.
    written = set(signature.written)
    for one, other in overlap.suspects(signature):
        if torch_internals.share_storage(fitted[one.name], fitted[other.name]):
            written |= {one.name, other.name}
    if signature.follows_pointers:
        raise UnsupportedError(
            f"{signature.label} follows a table of addresses, so it cannot tell torch which tensors it touches",
            fix="call it from a function under @torch.compiler.disable",
        )
    if torch_internals.is_exporting() and kernel._variant.binary:
        from tilelang_core.runtime import carried  # It is built on this module.

        outputs = carried.call(kernel, [*fitted.values()], written)
    else:
        outputs = _operator_of(kernel, _schema(signature, fitted, written))(*fitted.values())
    return outputs if isinstance(outputs, torch.Tensor) else list(outputs or ())


def _operator_of(kernel: CompiledKernel, schema: str) -> Any:
    with forks.delayed(), _defining:
        if (kernel._token, schema) not in _operators:
            name = _name(kernel._signature, schema)
            _operators[kernel._token, schema] = define(name, schema, lambda *arguments: (kernel, arguments))
    return _operators[kernel._token, schema]


def constant(value: Any) -> Any:
    """Makes torch specialise on a number that it holds as a symbol. Dynamo shows those as `int` and `float`."""
    if type(value) in (tuple, list, torch.Size):
        return (list if type(value) is list else tuple)(constant(item) for item in value)
    if type(value) in (int, torch.SymInt):
        return operator.index(value)
    if type(value) in (float, torch.SymFloat):
        return math.ldexp(value, 0)  # Dynamo would keep `float(value)` symbolic, and torch 2.7's lacks `guard_scalar`.
    return bool(value) if type(value) is torch.SymBool else value


def define(name: str, schema: str, resolve: Callable[..., tuple[CompiledKernel, Sequence[Any]]]) -> Any:
    """A new operator. From its arguments, `resolve` gives the kernel and those of the kernel."""
    _library.define(name + schema, tags=(torch_internals.KEEP_STRIDES, torch.Tag.pt2_compliant_tag))
    op = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def launch(*given: Any) -> Any:
        kernel, signed = resolve(*given)
        pairs = zip(kernel._signature.inputs, signed, strict=True)
        arguments = [each % (1 << 64) if isinstance(each, int) and _is_uint64(param) else each for param, each in pairs]
        return _returned(kernel._launch(arguments, True))

    def launch_with_autograd(*given: Any) -> Any:
        def below() -> Any:
            with torch_internals.below_autograd():
                return op(*given)

        kernel, arguments = resolve(*given)
        if torch_internals.is_in_forward_ad():
            gradients.refuse_tangents(kernel, arguments)
        tracked = any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments)
        return _returned(gradients.call(kernel, arguments, below)) if tracked else below()

    def launch_fake(*given: Any) -> Any:
        kernel, arguments = resolve(*given)
        return _returned(dry_run(Checker(kernel._signature, kernel.target), arguments))

    _library.impl(name, launch, "CompositeExplicitAutograd")
    _library.impl(name, launch_with_autograd, "Autograd")
    torch.library.register_fake(op, launch_fake, lib=_library)
    return op


def _returned(outputs: Any) -> Any:
    """As the schema has it: nothing, one tensor, or a tuple."""
    if outputs is None or isinstance(outputs, torch.Tensor):
        return outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def results(count: int) -> str:
    """So many tensors, in a schema."""
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def _name(signature: Signature, schema: str) -> str:
    """torch caches compiled graphs on disk by their operators' names, so a name must fix the shapes and effects."""
    digest = hashlib.sha256((signature.model_dump_json() + schema).encode()).hexdigest()[:12]
    stem = f"{re.sub(r'[^A-Za-z0-9_]|^(?=[0-9])', '_', signature.label)}_{digest}"
    names = (stem + f"_{number}" * (number > 0) for number in itertools.count())
    return next(name for name in names if not hasattr(getattr(torch.ops, _NAMESPACE), name))


def _schema(signature: Signature, arguments: Mapping[str, Any], written: set[str]) -> str:
    def kind(position: int, param: Tensor | Scalar) -> str:
        tensor = f"Tensor(a{position}!)" if param.name in written else "Tensor"
        if isinstance(param, Tensor):
            return tensor + "?" * param.optional
        if param.dtype == ir.HANDLE:
            return f"{tensor}?"
        if isinstance(arguments[param.name], torch.Tensor):
            return tensor
        return "float" if ir.as_dtype(param.dtype).is_float else "SymInt"

    inputs = ", ".join(f"{kind(position, param)} {param.name}" for position, param in enumerate(signature.inputs))
    return f"({inputs}) -> {results(len(signature.outputs))}"


def _is_uint64(param: Tensor | Scalar) -> bool:
    """A schema's integers are signed, so such a scalar travels as its bits."""
    return isinstance(param, Scalar) and param.dtype == ir.UINT64


def _fitted(checker: Checker, param: Tensor | Scalar, given: Any) -> Any:
    """An argument as the schema takes it."""
    if isinstance(param, Tensor) or isinstance(given, torch.Tensor):
        return given
    if param.dtype == ir.HANDLE:
        if given is None:
            return given
        raise checker.error(f"{param.label} is a bare address, which torch cannot follow", "pass the tensor")
    if isinstance(given, torch.SymInt):
        if _is_uint64(param):
            torch._check(given >= 0)  # type: ignore[no-untyped-call,unused-ignore]
        return given
    value = checker.scalar(param, constant(given) if isinstance(given, _SYMBOLIC) else given)
    return value if ir.as_dtype(param.dtype).is_float else ir.INT64.nearest(int(value))
