"""Kernels as torch's custom operators, for `torch.compile`, `torch.export` and anything else that traces.

Dynamo reads bytecode, and must not read the compiler's. It therefore records a call as one opaque node. The tracers
below it run that node on fake tensors, and see an operator that declares what it writes and returns.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import re
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.language import dtypes
from tilelang_core.language.dtypes import DataType
from tilelang_core.runtime import tracing
from tilelang_core.runtime.arguments import Checker
from tilelang_core.runtime.compiled import CompiledKernel
from tilelang_core.runtime.launcher import make_dry_run
from tilelang_core.runtime.signature import Scalar, Signature, Tensor

_NAMESPACE = "tilelang"
_library: Any = torch.library.Library(_NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call,unused-ignore]
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_defining = threading.Lock()
_operators: dict[str, Callable[[Sequence[Any]], Any]] = {}
"""By token. torch never forgets an operator, so these keep their kernels alive."""
_made = types.SimpleNamespace()
"""The kernels that factories returned while Dynamo traced, by token."""


def _call_kernel(token: str, *arguments: Any) -> Any:
    kernel = tracing.enrolled(token)
    if not tracing.is_tracing():
        return kernel._launch(arguments)
    with _defining:
        if token not in _operators:
            _operators[token] = _define(kernel)
    return _operators[token](arguments)


def _call_eager(token: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = tracing.enrolled(token)
    args, kwargs = [_thawed(value) for value in args], {name: _thawed(value) for name, value in kwargs.items()}
    if not tracing.is_tracing():
        return function(*args, **kwargs)

    def settled(name: str | None, value: Any) -> Any:
        return value if name in function._run_time_names else _constant(value)

    names = itertools.chain(function.signature.parameters, itertools.repeat(None))
    args, kwargs = list(map(settled, names, args)), {name: settled(name, value) for name, value in kwargs.items()}
    with _disable_current_modes():  # type: ignore[no-untyped-call,unused-ignore]
        kernel, arguments = function._bind(tuple(args), kwargs)
    return kernel(*arguments)


def _call_factory(token: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """The token of the factory's kernel, or nothing if the function is no factory."""
    args, kwargs = tuple(map(_thawed, args)), {name: _thawed(value) for name, value in kwargs.items()}
    with _disable_current_modes():  # type: ignore[no-untyped-call,unused-ignore]
        kernel, arguments = tracing.enrolled(token)._bind(args, kwargs)
    setattr(_made, kernel._token, kernel)
    return str(kernel._token) if arguments is None else ""


_marks: Any = torch.compiler
call_kernel: Callable[..., Any] = _marks.allow_in_graph(_call_kernel)
_marks.allow_in_graph(_call_eager)
_marks.assume_constant_result(_call_factory)


def call_function(token: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call of a `jit` or `autotune` function. Dynamo reads this, so it is written in the Python that Dynamo knows."""
    args, kwargs = [_frozen(value) for value in args], {name: _frozen(value) for name, value in kwargs.items()}
    if not any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
        constants = {name: _constant(value) for name, value in kwargs.items()}
        if made := _call_factory(token, [_constant(value) for value in args], constants):
            return getattr(_made, made)
    return _call_eager(token, args, kwargs)


def _constant(value: Any) -> Any:
    """Makes torch specialise on a number that it holds as a symbol. Dynamo shows those as `int` and `float`."""
    if type(value) in (tuple, list, torch.Size):
        return (list if type(value) is list else tuple)(_constant(item) for item in value)
    if type(value) in (int, torch.SymInt):
        return operator.index(value)
    if type(value) in (float, torch.SymFloat):
        return math.ldexp(value, 0)  # Dynamo would keep `float(value)` symbolic, and torch 2.7's lacks `guard_scalar`.
    return bool(value) if type(value) is torch.SymBool else value


def _frozen(value: Any) -> Any:
    """A graph cannot hold our dtypes."""
    return (_NAMESPACE, value._plain_name) if isinstance(value, DataType) else value  # type: ignore[attr-defined]


# In torch 2.9 and before, Dynamo can neither read nor guard the text of a subclass of str. An attribute, it can.
for _dtype in dtypes._known.values():
    vars(_dtype)["_plain_name"] = str(_dtype)


def _thawed(value: Any) -> Any:
    return DataType(value[1]) if type(value) is tuple and value[:1] == (_NAMESPACE,) else value


def _define(kernel: CompiledKernel) -> Callable[[Sequence[Any]], Any]:
    signature, checker = kernel._signature, Checker(kernel._signature, kernel.target)
    if signature.follows_pointers:
        raise UnsupportedError(
            f"{signature.label} follows a table of addresses, so it cannot tell torch which tensors it touches",
            fix="call it from a function under @torch.compiler.disable",
        )
    name, dry_run = _name(signature), make_dry_run(kernel._variant, kernel.target)
    _library.define(name + _schema(signature), tags=(_KEEP_STRIDES, torch.Tag.pt2_compliant_tag))

    def returned(outputs: Any) -> Any:
        """As the schema has it: nothing, one tensor, or a tuple."""
        if isinstance(outputs, torch.Tensor):
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    _library.impl(name, lambda *arguments: returned(kernel._launch(arguments)), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # As in a plain call, no gradient flows.
    torch.library.register_fake(f"{_NAMESPACE}::{name}", lambda *arguments: returned(dry_run(arguments)), lib=_library)
    op = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def call(arguments: Sequence[Any]) -> Any:
        checker.kinds(arguments)
        outputs = op(*(_fitted(checker, *pair) for pair in zip(signature.inputs, arguments, strict=True)))
        return outputs if isinstance(outputs, torch.Tensor) else list(outputs or ())

    return call


def _name(signature: Signature) -> str:
    """torch caches compiled graphs on disk by their operators' names, so a name must fix the shapes and effects."""
    digest = hashlib.sha256(signature.model_dump_json().encode()).hexdigest()[:12]
    stem = f"{re.sub(r'[^A-Za-z0-9_]|^(?=[0-9])', '_', signature.label)}_{digest}"
    names = (stem + f"_{number}" * (number > 0) for number in itertools.count())
    return next(name for name in names if not hasattr(getattr(torch.ops, _NAMESPACE), name))


def _schema(signature: Signature) -> str:
    def kind(position: int, param: Tensor | Scalar) -> str:
        tensor = f"Tensor(a{position}!)" if param.name in signature.written else "Tensor"
        if isinstance(param, Tensor):
            return tensor + "?" * param.optional
        return f"{tensor}?" if param.dtype == ir.HANDLE else "float" if ir.as_dtype(param.dtype).is_float else "SymInt"

    inputs = ", ".join(f"{kind(position, param)} {param.name}" for position, param in enumerate(signature.inputs))
    outputs = ", ".join(["Tensor"] * len(signature.outputs))
    return f"({inputs}) -> {outputs if len(signature.outputs) == 1 else f'({outputs})'}"


def _fitted(checker: Checker, param: Tensor | Scalar, given: Any) -> Any:
    """An argument as the schema takes it."""
    if isinstance(param, Tensor) or isinstance(given, torch.SymInt):
        return given
    if param.dtype == ir.HANDLE:
        if given is None or isinstance(given, torch.Tensor):
            return given
        raise checker.error(f"{param.label} is a bare address, which torch cannot follow", "pass the tensor")
    value = checker.scalar(param, _constant(given) if isinstance(given, _SYMBOLIC) else given)
    return value if ir.as_dtype(param.dtype).is_float else ir.INT64.nearest(int(value))
