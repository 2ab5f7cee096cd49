"""Eager style: the function under `@tilelang.jit` is itself the program."""

from __future__ import annotations

import ast
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, KernelError
from tilelang_core.language import builder
from tilelang_core.language.diagnostics import closest, invalid, user_facing
from tilelang_core.language.dtypes import DataType
from tilelang_core.language.functions import run_body
from tilelang_core.language.parameters import TensorType, declare, tensor_type
from tilelang_core.language.program import finished
from tilelang_core.language.rewriter import last_name, own_nodes
from tilelang_core.language.short_form import ImplicitLaunch
from tilelang_core.language.source import Source
from tilelang_core.language.trace import NotTracing, Trace
from tilelang_core.language.values import Value

_PYTHON_TYPES = ("int", "float", "bool", "str", "tuple", "list", "dict")
_SEQUENCES = (tuple, list)
PLAIN = frozenset({int, bool, str, type(None), DataType})
"""The types whose values are their own keys."""
Reads = Mapping[str, Iterable[str]]
"""For some parameters, whether they are `None`, and otherwise these parts of them, such as `.shape[0]`."""


def is_lazy(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `function` is a factory of programs. It is called to find out only where its text does not tell."""
    source = Source(function)
    try:
        nodes = list(own_nodes(source.tree.body))
    except KernelError:
        nodes = None  # a factory is plain Python, and needs no text
    if nodes is not None:
        if any(last_name(each) == "prim_func" for node in nodes for each in getattr(node, "decorator_list", ())):
            return True
        returns = any(isinstance(node, ast.Return) and node.value for node in nodes)
        if not returns or any(map(_is_launch, nodes)):
            return False
    try:
        return isinstance(source.call(function, args, kwargs), ir.Program | builder.Program)
    except NotTracing:
        return False
    except (TypeError, AttributeError):
        if nodes and any(isinstance(node, ast.Call) and last_name(node) in ("empty", "const") for node in nodes):
            return False
        raise


def _is_launch(node: ast.AST) -> bool:
    return isinstance(node, ast.withitem) and last_name(node.context_expr) == "Kernel"


def _is_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr") or _is_array(value)


def _is_array(value: object) -> bool:
    """NumPy's scalars have strides too, but unlike its arrays they cannot be changed."""
    return hasattr(value, "strides") and hasattr(value, "__array_interface__") and hasattr(value, "__setitem__")


def _strides_of(tensor: Any) -> tuple[int, ...]:
    return tuple(step // tensor.itemsize for step in tensor.strides) if _is_array(tensor) else tensor.stride()


def call_key(value: Any) -> tuple[Any, ...]:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind: Any = type(value)
    if kind in PLAIN or (kind.__eq__ is object.__eq__ and kind.__hash__ is not None):
        return kind, value
    if kind is float:
        return float, repr(value)
    if isinstance(value, _SEQUENCES):
        return kind, *map(call_key, value)
    if isinstance(value, dict):
        return kind, *map(call_key, value.items())
    if _is_frozen(value) and not hasattr(value, "__slots__"):
        # Its fields say all about it, so the key need not hold the object, and no call need watch it.
        return kind, *map(_attribute_key, vars(value).values())
    if isinstance(value, frozenset):
        return kind, frozenset(map(call_key, value))
    if isinstance(value, Value):
        # Sizes that are made anew for each call would otherwise never find their kernel again.
        return Value, value.expr.dtype, repr(value)
    if not isinstance(value, Hashable):
        fix = "Pass numbers, strings, dtypes or tuples of them."
        raise ArgumentError(f"A compile-time argument must be hashable, but {value!r} is not.", fix=fix)
    if isinstance(value, numbers.Number):
        return kind, repr(value)
    return kind, value, *map(_attribute_key, _attributes_of(value))


def argument_key(value: Any) -> Hashable:
    """It tells apart any two arguments that give different programs, for a parameter with no declaration."""
    if hasattr(value, "data_ptr"):
        return value.shape, value.dtype, value.stride(), value.device
    return _shape_of(value) if _is_array(value) else call_key(value)


def _is_frozen(value: Any) -> bool:
    parameters = getattr(type(value), "__dataclass_params__", None)
    return parameters is not None and parameters.frozen


def _attributes_of(value: Any) -> Iterable[Any]:
    """An object's own `==` may overlook some of them, and takes 1 for 1.0."""
    if is_dataclass(value):
        return [getattr(value, name, None) for name in value.__dataclass_fields__]
    return () if _is_tensor(value) else getattr(value, "__dict__", {}).values()


def _attribute_key(value: Any) -> Hashable:
    """It enters only what cannot lead back to the owner."""
    kind: Any = type(value)
    if kind in PLAIN or (kind.__eq__ is object.__eq__ and kind.__hash__ is not None):
        return kind, value
    if isinstance(value, tuple):
        return kind, *map(_attribute_key, value)
    if kind is float or _is_frozen(value) or isinstance(value, Value | numbers.Number):
        return call_key(value)
    return value if isinstance(value, Hashable) else _Unhashable(repr(value), value)


@dataclass(frozen=True)
class _Unhashable:
    """Stands for an attribute in a key, and leads `jit`'s guards to it."""

    text: str
    __wrapped__: Any = field(compare=False)


def _shape_of(tensor: Any) -> tuple[tuple[int, ...], Any, tuple[int, ...] | None]:
    if _is_array(tensor):
        return tensor.shape, tensor.dtype.name, None if tensor.flags.c_contiguous else _strides_of(tensor)
    # Under torch.compile an extent can be symbolic, and `int` is what makes torch specialise on it.
    strides = None if tensor.is_contiguous() else tuple(map(int, tensor.stride()))
    return tuple(map(int, tensor.shape)), tensor.dtype, strides


class _SignatureKnown(BaseException):
    """Stops the trace that only looks for the parameters' declarations."""


@dataclass
class _Run:
    """One trace of the function. Without `sizes` it is the first, which learns where each `T.const` is found."""

    declared_in_body: frozenset[str]
    sizes: Mapping[str, int] | None
    unknown: dict[str, ir.Var] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)

    def const(self, name: str) -> int | Value:
        self.seen.add(name)
        if self.sizes is None:
            return Value(self.unknown.setdefault(name, ir.Var(name)))
        if name not in self.sizes:
            raise invalid(
                f"The size `{name}` is not a whole dimension or stride of any tensor that was passed.",
                f"Use it alone in a parameter's shape, or pass it as the keyword `{name}=`.",
            )
        return self.sizes[name]

    def declare(self, name: str, annotation: object) -> object:
        value = declare(name, annotation)
        self.seen.add(name)
        if self.sizes is None and self.declared_in_body <= self.seen:
            raise _SignatureKnown
        return value

    def launching(self) -> None:
        if self.sizes is None:
            raise _SignatureKnown


@dataclass(frozen=True)
class _Place:
    """Where a call shows the value of a `T.const`."""

    parameter: str
    axis: int
    rank: int
    is_stride: bool
    bits: int
    """Of a declared element, where several are packed in each of the tensor's; otherwise 0."""

    def read(self, tensor: Any) -> int:
        shape = getattr(tensor, "shape", None)
        if shape is None or len(shape) != self.rank:
            found = f"a {type(tensor).__name__}" if shape is None else f"of shape {tuple(shape)}"
            raise ArgumentError(f"`{self.parameter}` must be a tensor with {self.rank} dimensions, but is {found}.")
        size = int((_strides_of(tensor) if self.is_stride else shape)[self.axis])
        return size * int(tensor.itemsize) * 8 // self.bits if self.bits else size

    def parts(self) -> list[str]:
        """What `read` depends on."""
        size = f".stride()[{self.axis}]" if self.is_stride else f".shape[{self.axis}]"
        return [size, ".itemsize"] if self.bits else [size]


class EagerFunction:
    """Splits each call into what is compiled in and what is passed at run time, and traces the program."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Source(function)
        self._places: dict[Hashable, dict[str, list[_Place]]] = {}

    def forget(self) -> None:
        """Drops what was learnt from earlier traces, for when a global that they read has changed."""
        self._places.clear()

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._source.function)

    @functools.cached_property
    def _declared_in_body(self) -> frozenset[str]:
        return frozenset(
            node.target.id
            for node in own_nodes(self._source.tree.body)
            if isinstance(node, ast.AnnAssign) and node.value is None and isinstance(node.target, ast.Name)
            if node.target.id in self._signature.parameters and last_name(node.annotation) not in _PYTHON_TYPES
        )

    @functools.cached_property
    def _annotated(self) -> dict[str, object]:
        annotations = self._source.annotations().items()
        return {name: each for name, each in annotations if isinstance(each, TensorType | DataType)}

    @functools.cached_property
    def _run_time(self) -> frozenset[str]:
        return self._declared_in_body.union(self._annotated)

    @functools.cached_property
    def _is_short_form(self) -> bool:
        nodes = list(own_nodes(self._source.tree.body))
        names_a_block = any(isinstance(node, ast.Name) and node.id in ("bx", "by", "bz") for node in nodes)
        return not any(map(_is_launch, nodes)) and (names_a_block or not self._run_time)

    @functools.cached_property
    def _layout(self) -> tuple[tuple[str, ...], dict[str, Any], bool]:
        """The names that can be given by position, every default, and whether there is a `*` or `**` parameter."""
        every = self._signature.parameters.values()
        positional = tuple(each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD)
        variadic = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in every)
        return positional, {each.name: each.default for each in every}, variadic

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The value of each parameter, in order, and the other keywords."""
        (positional, defaults, variadic), name = self._layout, self._source.function.__name__
        values = dict(defaults)
        extra: dict[str, Any] = {}
        if variadic:
            bound = self._signature.bind_partial(*args, **kwargs)
            bound.apply_defaults()
            values.update(bound.arguments)
        else:
            if len(args) > len(positional):
                raise ArgumentError(f"{name} takes {len(positional)} positional arguments, but is given {len(args)}.")
            values.update(zip(positional, args, strict=False))
            for keyword, value in kwargs.items():
                if keyword in positional[: len(args)]:
                    raise ArgumentError(f"{name} is given `{keyword}` twice.")
                (values if keyword in values else extra)[keyword] = value
        for parameter, value in values.items():
            if value is inspect.Parameter.empty:
                if not partial or parameter not in self._run_time:
                    raise ArgumentError(f"{name} is not given its argument `{parameter}`.")
                values[parameter] = None
        return values, extra

    def _run(self, values: Mapping[str, Any], sizes: Mapping[str, int] | None) -> tuple[Trace, Any]:
        trace = Trace(self._source.function.__name__, self._source.span)
        trace.eager = _Run(self._declared_in_body, sizes)
        with trace.active():
            arguments = self._signature.bind_partial()
            for name, value in values.items():
                if name in self._declared_in_body:
                    value = _Undeclared(name)
                elif name in self._annotated:
                    value = declare(name, self._annotated[name])
                elif _is_tensor(value):
                    value = declare(name, tensor_type(*_shape_of(value)))
                arguments.arguments[name] = value
            implicit = ImplicitLaunch(trace) if self._is_short_form else None
            try:
                returned = run_body(
                    self._source, arguments.args, arguments.kwargs, implicit.names if implicit else None
                )
            except _SignatureKnown:
                return trace, None
            if implicit:
                implicit.close()
            return trace, returned

    def _find_places(self, values: Mapping[str, Any]) -> dict[str, list[_Place]]:
        if not self._declared_in_body:
            return {}
        trace, _ = self._run(values, None)
        places: dict[str, list[_Place]] = {name: [] for name in trace.eager.unknown}
        for parameter, buffer in trace.params.items():
            if not isinstance(buffer, ir.Buffer):
                continue
            rank = len(buffer.shape)
            for is_stride, sizes in ((False, buffer.shape), (True, buffer.strides or ())):
                for axis, size in enumerate(sizes):
                    if isinstance(size, ir.Var) and trace.eager.unknown.get(size.name) is size:
                        packed = buffer.dtype.bits < 8 and (axis == rank - 1) != is_stride
                        places[size.name].append(_Place(parameter, axis, rank, is_stride, buffer.dtype.bits * packed))
        return places

    def _classify(self, values: Mapping[str, Any]) -> tuple[Hashable, list[str]]:
        """The key of what is compiled in, and the names of what is passed at run time."""
        run_time, key, passed = self._run_time, [], []
        for name, value in values.items():
            if name in run_time:
                passed.append(name)
            elif _is_tensor(value):
                passed.append(name)
                key.append(call_key(_shape_of(value)))
            else:
                key.append(call_key(value))
        return tuple(key), passed

    def _places_for(self, static: Hashable, values: Mapping[str, Any], afresh: bool = False) -> dict[str, list[_Place]]:
        found = self._places.get(static)
        if found is None or afresh:
            found = self._places[static] = self._find_places(values)
        return found

    def _analyse(
        self, values: dict[str, Any], extra: dict[str, Any], afresh: bool = False
    ) -> tuple[Hashable, dict[str, int], list[str]]:
        static, passed = self._classify(values)
        found = self._places_for(static, values, afresh)
        sizes = {}
        for name, places in found.items():
            for place in places:
                if name not in extra and values[place.parameter] is not None:
                    sizes[name] = place.read(values[place.parameter])
                    break
        sizes.update(extra)
        return (static, *sizes.items()), sizes, passed

    @user_facing
    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool = False
    ) -> tuple[Hashable, list[Any]]:
        """The key of the program that a call needs, and its run-time arguments. `partial` lets those be missing."""
        values, extra = self._bind(args, kwargs, partial)
        key, _, passed = self._analyse(values, extra)
        return key, [values[name] for name in passed]

    def reads(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reads:
        """What `split` reads of this call's run-time arguments."""
        values, extra = self._bind(args, kwargs, partial=False)
        reads: dict[str, set[str]] = {}
        for name, places in self._places_for(self._classify(values)[0], values).items():
            for place in () if name in extra else places:
                parts = reads.setdefault(place.parameter, set())
                if values[place.parameter] is not None:
                    parts.update(place.parts())
                    # Each `.shape` makes a new object.
                    if parts >= (whole := {f".shape[{axis}]" for axis in range(place.rank)}):
                        reads[place.parameter] = parts - whole | {".shape"}
                    break
        return reads

    @user_facing
    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ir.Program:
        """The program for a call. Its outputs are its last parameters."""
        values, extra = self._bind(args, kwargs, partial=True)
        _, sizes, passed = self._analyse(values, extra, afresh=True)
        trace, returned = self._run(values, sizes)
        for keyword in extra.keys() - trace.eager.seen:
            guess = closest(keyword, [*values, *trace.eager.seen])
            raise ArgumentError(f"{trace.name} has no parameter `{keyword}`.", fix=guess and f"Did you mean `{guess}`?")
        for name in passed:
            trace.params.setdefault(name, ir.Var(name, ir.HANDLE))  # declared only under a false condition
        return finished(trace, passed, returned, self._source)


class _Undeclared:
    """A run-time parameter before the statement that gives its type."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: object) -> Any:
        raise invalid(f"`{self._name}` is used before its annotation.", f"Put `{self._name}: T.Tensor(...)` first.")

    __getitem__ = __getattr__
