"""What a call must supply, and how its dynamic sizes follow from that."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, StringConstraints

from tilelang_core import ir
from tilelang_core.errors import KernelError
from tilelang_core.plugin.chip import Model
from tilelang_core.runtime.formula import Formula, formula_of, is_linear, names_in


def _known_dtype(name: str) -> str:
    if name not in ir.DTYPES:
        raise ValueError(f"there is no dtype {name!r}")
    return str(name)


Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*_[0-9]+$")]
"""Unique in a plan, and safe as a variable of the launcher."""
DTypeName = Annotated[str, AfterValidator(_known_dtype)]


class Scalar(Model):
    name: Name
    label: str
    """What the user calls it."""
    dtype: DTypeName


class Tensor(Model):
    name: Name
    label: str
    dtype: DTypeName
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...] | None
    """`None` is dense row-major."""
    optional: bool = False
    """No kernel touches it, so it may be `None`."""


class Source(Model):
    """An extent or stride of an argument that equals `formula`, in which one size is unknown."""

    tensor: Name
    of: Literal["shape", "stride"]
    axis: int
    formula: Formula


class Size(Scalar):
    sources: tuple[Source, ...]
    """The first that can tell gives the value. If none can, it is 0."""


class Signature(Model):
    label: str
    params: tuple[Tensor | Scalar, ...]
    outputs: tuple[int, ...]
    """The positions of the parameters that the call allocates and returns."""
    sizes: tuple[Size, ...]
    """Each depends only on those before it."""
    written: tuple[Name, ...] = ()
    """The inputs that a call may write. An untyped pointer counts if it is used at all."""
    follows_pointers: bool = False
    """It reaches tensors that are not among its arguments, through a table of addresses."""

    @property
    def inputs(self) -> list[Tensor | Scalar]:
        return [param for position, param in enumerate(self.params) if position not in self.outputs]


def name_all(values: Iterable[ir.Buffer | ir.Var]) -> dict[Any, str]:
    def stem(value: ir.Buffer | ir.Var) -> str:
        return re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])|^$", "_", value.name)

    return {value: f"{stem(value)}_{position}" for position, value in enumerate(dict.fromkeys(values))}


def tensor_of(buffer: ir.Buffer, names: Mapping[Any, str], optional: bool = False) -> Tensor:
    def formulas(exprs: Sequence[ir.Expr]) -> tuple[Formula, ...]:
        return tuple(formula_of(expr, names, buffer.span) for expr in exprs)

    return Tensor(
        name=names[buffer.storage],
        label=buffer.name,
        dtype=buffer.dtype,
        shape=formulas(buffer.shape),
        strides=None if buffer.strides is None else formulas(buffer.strides),
        optional=optional,
    )


def signature_of(program: ir.Program) -> Signature:
    names = name_all([*program.params, *program.sizes])
    body = [stmt for launch in program.launches for stmt in launch.body]
    needed = ir.touches(body) | set(program.outputs)
    params = tuple(
        tensor_of(param, names, optional=param not in needed)
        if isinstance(param, ir.Buffer)
        else Scalar(name=names[param], label=param.name, dtype=param.dtype)
        for param in program.params
    )
    outputs = tuple(program.params.index(output) for output in program.outputs)
    inputs = [param for position, param in enumerate(params) if position not in outputs]
    unknown = {names[size]: size for size in program.sizes if size not in program.params}
    sizes = _solve(unknown, [param for param in inputs if isinstance(param, Tensor)], program)
    written = ir.writes(body) | _pointers_used(program, body)
    return Signature(
        label=program.name,
        params=params,
        outputs=outputs,
        sizes=tuple(sizes),
        written=tuple(names[param] for param in program.params if param in written and param not in program.outputs),
        follows_pointers=any(buffer.pointer is not None for buffer in needed),
    )


def _pointers_used(program: ir.Program, body: Sequence[ir.Stmt]) -> set[ir.Var]:
    pointers = {param for param in program.params if isinstance(param, ir.Var) and param.dtype == ir.HANDLE}
    return pointers and pointers.intersection(ir.parts(*ir.walk(body)))


def _solve(unknown: dict[str, ir.Var], tensors: Sequence[Tensor], program: ir.Program) -> Iterator[Size]:
    optional = {tensor.name for tensor in tensors if tensor.optional}
    aspects: tuple[Literal["shape", "stride"], ...] = ("shape", "stride")
    places = [
        Source(tensor=tensor.name, of=of, axis=axis, formula=formula)
        for tensor in tensors
        for of, formulas in zip(aspects, (tensor.shape, tensor.strides or ()), strict=True)
        for axis, formula in enumerate(formulas)
        if names_in(formula)
    ]

    def doubt(place: Source) -> tuple[bool, ...]:
        return place.tensor in optional, place.of == "stride", not isinstance(place.formula, str)

    places.sort(key=doubt)
    labels = {name: size.name for name, size in unknown.items()}
    while unknown:
        sources: dict[str, list[Source]] = {}
        for place in places:
            name, *others = names_in(place.formula).intersection(unknown) or {""}
            if name and not others and is_linear(place.formula, name):
                sources.setdefault(name, []).append(place)
        # A size that was made twice under one name is read from where its namesake stands alone.
        for name, size in () if sources else unknown.items():
            namesakes = [each for each in labels if labels[each] == size.name]
            if alike := [place.model_copy(update={"formula": name}) for place in places if place.formula in namesakes]:
                sources[name] = alike
        if not sources:
            raise KernelError(
                f"no input tensor gives the dynamic size {next(iter(unknown.values())).name}",
                program.span,
                "use it as a dimension or stride of an input, or make it a scalar parameter",
            )
        name, found = next(iter(sources.items()))
        size = unknown.pop(name)
        yield Size(name=name, label=size.name, dtype=size.dtype, sources=tuple(found))
