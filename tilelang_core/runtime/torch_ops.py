"""Calls of kernels and of `jit` functions under `torch.compile`.

Dynamo reads bytecode, and must not read the compiler's. It therefore records a call as one opaque node. The tracers
below it run that node on fake tensors, and see one of `operators`.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilelang_core.errors import UnsupportedError
from tilelang_core.language import dtypes
from tilelang_core.language.dtypes import DataType
from tilelang_core.runtime import torch_internals, tracing, transforms
from tilelang_core.runtime.compiled import CompiledKernel
from tilelang_core.runtime.operators import constant

_NAMESPACE = "tilelang"
_made = types.SimpleNamespace()
"""The kernels that factories returned while torch traced, by token."""
_followers: dict[str, CompiledKernel] = {}
_retired: list[CompiledKernel] = []
"""Graphs may still name these."""


def _call_kernel(token: str, *arguments: Any) -> Any:
    return tracing.enrolled(token)._launch(arguments)


def _follower(kernel: CompiledKernel, look_up: Callable[[Sequence[Any]], CompiledKernel]) -> CompiledKernel:
    """A twin of `kernel` that launches whichever kernel its function gives by then.

    Dynamo cannot guard what a trace has read, so it keeps its graph when a setting changes.
    """
    if kernel._token not in _followers:
        twin = object.__new__(type(kernel))

        def launch(arguments: Sequence[Any], routed: bool = False) -> Any:
            if not routed and (detour := transforms.route(twin, arguments)):
                return detour()
            current = look_up(arguments)
            if current is not kernel and current._signature != kernel._signature:
                raise UnsupportedError(
                    f"the parameters of {kernel._signature.label} have changed since torch traced this graph",
                    fix="call torch.compiler.reset(), or trace it again",
                )
            if current is not kernel and not twin._is_superseded:
                # A backward pass could no longer tell which kernel ran. The next trace gets a twin of its own.
                twin._is_superseded = True
                _retired.append(_followers.pop(kernel._token))
            return current._launch(arguments, True)

        def in_its_place(other: CompiledKernel) -> CompiledKernel:
            def unless_changed(arguments: Sequence[Any]) -> CompiledKernel:
                if look_up(arguments) is not kernel:
                    cause = f"{kernel._signature.label} has changed since torch traced this graph and its gradient"
                    raise UnsupportedError(cause, fix="call torch.compiler.reset()")
                return other

            return _follower(other, unless_changed)

        vars(twin).update(vars(kernel), _token=tracing.enrol(twin), _launch=launch, _in_its_place=in_its_place)
        _followers.setdefault(kernel._token, twin)
    return _followers[kernel._token]


def _call_eager(token: str, args: Sequence[Any], kwargs: dict[str, Any], follows: bool) -> Any:
    function = tracing.enrolled(token)
    args, kwargs = [_thawed(value) for value in args], {name: _thawed(value) for name, value in kwargs.items()}
    if not tracing.is_tracing():
        return function(*args, **kwargs)

    def is_passed(key: int | str, value: Any) -> bool:
        name = key if isinstance(key, str) else next(itertools.islice(function.signature.parameters, key, None), None)
        return name in function._run_time_names or isinstance(value, torch.Tensor)

    def bind(given: dict[Any, Any]) -> Any:
        keywords = {key: value for key, value in given.items() if isinstance(key, str)}
        return function._bind(tuple(given[position] for position in range(count)), keywords)

    count = len(args)
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    constants = {key: constant(value) for key, value in given.items() if not is_passed(key, value)}
    with torch_internals.without_dispatch_modes():
        kernel, arguments = bind({**given, **constants})
    if not follows:
        return kernel(*arguments)
    # The launch takes what is passed in the order of the parameters.
    names = list(function.signature.parameters)
    passed = [name for position, name in enumerate(names) if is_passed(name, given.get(position, given.get(name)))]
    keys = [names.index(name) if names.index(name) < count else name for name in passed]

    def look_up(arguments: Sequence[Any]) -> Any:
        return bind({**constants, **dict(zip(keys, arguments, strict=True))})[0]

    return _follower(kernel, look_up)(*arguments)


def _call_factory(token: str, args: Sequence[Any], kwargs: dict[str, Any], follows: bool) -> str:
    """The token of the factory's kernel, or nothing if the function is no factory."""
    function = tracing.enrolled(token)
    args, kwargs = tuple(map(_thawed, args)), {name: _thawed(value) for name, value in kwargs.items()}
    with torch_internals.without_dispatch_modes():
        kernel, arguments = function._bind(args, kwargs)
    if arguments is not None:
        return ""
    if follows:
        kernel = _follower(kernel, lambda _: function._bind(args, kwargs)[0])
    setattr(_made, kernel._token, kernel)
    return str(kernel._token)


_marks: Any = torch.compiler
call_kernel: Callable[..., Any] = _marks.allow_in_graph(_call_kernel)
_marks.allow_in_graph(_call_eager)
_marks.assume_constant_result(_call_factory)


def call_function(token: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call of a `jit` or `autotune` function. Dynamo reads this, so it is written in the Python that Dynamo knows."""
    args, kwargs = [_frozen(value) for value in args], {name: _frozen(value) for name, value in kwargs.items()}
    # A compiled function stands for its Python. The graphs of other tracers are records, and stay as they are.
    follows = torch.compiler.is_dynamo_compiling()
    if not any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
        constants = {name: constant(value) for name, value in kwargs.items()}
        if made := _call_factory(token, [constant(value) for value in args], constants, follows):
            return getattr(_made, made)
    return _call_eager(token, args, kwargs, follows)


def _frozen(value: Any) -> Any:
    """A graph cannot hold our dtypes."""
    return (_NAMESPACE, value._plain_name) if isinstance(value, DataType) else value  # type: ignore[attr-defined]


# In torch 2.9 and before, Dynamo can neither read nor guard the text of a subclass of str. An attribute, it can.
for _dtype in dtypes._known.values():
    vars(_dtype)["_plain_name"] = str(_dtype)


def _thawed(value: Any) -> Any:
    return DataType(value[1]) if type(value) is tuple and value[:1] == (_NAMESPACE,) else value
