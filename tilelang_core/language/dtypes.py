"""Element types as users see them: strings that can be called to convert a value."""

from __future__ import annotations

import re
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from tilelang_core import ir
from tilelang_core.language.diagnostics import closest, invalid, require_one_of, unsupported, user_facing

if TYPE_CHECKING:
    from tilelang_core.language.values import Scalar, Value

_STORED_AS = {"float8_e4m3": ir.FLOAT8_E4M3, "tfloat32": ir.FLOAT32}
_ALIASES = {
    **{"half": "float16", "float": "float32", "double": "float64", "ptr": "handle"},
    **{"short": "int16", "int": "int32", "long": "int64", "uint": "uint32", "float4_e2m1fn_x2": "float4_e2m1fn"},
    "float4_e2m1_unpacked": "float4_e2m1fn",  # How a tile is stored is the compiler's choice.
}
_TORCH_NAMES = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "uint4": "uint8", "handle": "int64"}
_ABBREVIATIONS = {"fp": "float", "f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_LANES = {str(count) for count in range(2, 65)}
_known: dict[str, DataType] = {}
_vectors: dict[str, VectorType] = {}


class DataType(str):
    """An element type, from its name, a torch or NumPy dtype, or Python's `float`, `int` or `bool`."""

    element: ir.DType
    lanes = 1

    @user_facing
    def __new__(cls, name: object) -> DataType:
        return data_type(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return DataType, (str(self),)

    def __call__(self, value: Scalar | EllipsisType = ...) -> Value:
        """A constant of this type, or a conversion to it. With no argument, a new size like those of `T.dynamic`."""
        from tilelang_core.language.values import Value, converted

        if value is ...:
            return Value(ir.Var("size", self.element))
        return Value(converted(value, self.element))

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def bytes(self) -> int:
        return self.element.bytes

    itemsize = bytes

    def as_torch(self) -> Any:
        """The dtype of a torch tensor that holds such elements."""
        import torch

        return getattr(torch, _TORCH_NAMES.get(self.element, self.element))


class VectorType(DataType):
    """A scalar type's name with a number of lanes, such as `"float16x2"`. `bits` is one lane's."""

    scalar: DataType

    def __call__(self, *values: Any) -> Any:
        """A vector converted to this type, a scalar in every lane, or a scalar for each."""
        from tilelang_core.language.vectors import Vector, as_vector

        return as_vector(values[0] if len(values) == 1 else Vector.of(map(self.scalar, values)), self)

    @property
    def element(self) -> ir.DType:  # type: ignore[override]
        fix = f"Use {self.scalar}, and load vectors with a T.Ramp index or through T.view."
        raise unsupported(f"The vector dtype {self} is not supported here.", fix)

    @property
    def bits(self) -> int:
        return self.scalar.bits

    @property
    def bytes(self) -> int:
        return (self.bits * self.lanes + 7) // 8

    itemsize = bytes

    @property
    def is_packed(self) -> bool:
        """Whether its lanes are kept and computed on in pairs, each in a uint32."""
        return self.scalar.element in (ir.FLOAT16, ir.BFLOAT16) and self.lanes % 2 == 0

    @property
    def part(self) -> ir.DType:
        """The type of the scalars that hold a vector."""
        return ir.UINT32 if self.is_packed else self.scalar.element

    @property
    def parts(self) -> int:
        return self.lanes // 2 if self.is_packed else self.lanes

    def like(self, name: object) -> VectorType:
        """A vector type as it is, or a scalar type with these lanes."""
        dtype = data_type(name)
        return dtype if isinstance(dtype, VectorType) else vector_of(dtype, self.lanes)


def vector_of(scalar: object, lanes: int) -> VectorType:
    element = data_type(scalar)
    name = f"{element}x{lanes}"
    if name not in _vectors:
        vector = str.__new__(VectorType, name)
        vector.scalar, vector.lanes = element, lanes
        _vectors[name] = vector
    return _vectors[name]


def vector_named(name: str) -> VectorType | None:
    scalar, _, lanes = name.rpartition("x")
    is_vector = scalar in _known and _known[scalar] == scalar != ir.HANDLE and lanes in _LANES
    return vector_of(scalar, int(lanes)) if is_vector else None


def data_type(name: object) -> DataType:
    if isinstance(name, str) and name in _known:
        return _known[name]
    text = name.__name__ if isinstance(name, type) else str(name).removeprefix("torch.")
    if text in _known:
        return _known[text]
    if vector := vector_named(text):
        return vector
    if text.startswith("float6_"):
        raise unsupported(f"The dtype {text} is not supported yet.", "Keep the bits in uint8, and decode them.")
    spelt_out = re.sub(r"^(fp|bf|f|i|u)(?=\d)", lambda match: _ABBREVIATIONS[match[0]], text.lower())
    guess = closest(spelt_out, _known)
    raise invalid(f"{name!r} is not a dtype.", f"Did you mean {guess!r}?" if guess else 'Name one, such as "float16".')


def element_type(name: object) -> ir.DType:
    return data_type(name).element


def determine_fp8_type(fp8_format: str = "e4m3") -> DataType:
    """The float8 type of the format "e4m3" or "e5m2"."""
    require_one_of(fp8_format, ("e4m3", "e5m2"), "float8 format")
    return data_type("float8_e4m3fn" if fp8_format == "e4m3" else "float8_e5m2")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    """The torch dtype of the format "e4m3" or "e5m2"."""
    return determine_fp8_type(fp8_format).as_torch()


for _name, _element in {**ir.DTYPES, **_STORED_AS}.items():
    _known[_name] = str.__new__(DataType, _name)
    _known[_name].element = _element
_known.update({alias: _known[name] for alias, name in _ALIASES.items()})
