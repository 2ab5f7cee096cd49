"""Element types."""

from __future__ import annotations

import math
import struct
from typing import Any, Literal

Kind = Literal["bool", "int", "uint", "float", "handle"]
DTYPES: dict[str, DType] = {}
"""Every dtype, by its name."""


class DType(str):
    """An element type. It is its own canonical name, so it compares and hashes as that string."""

    kind: Kind
    """`"bool"`, `"int"`, `"uint"`, `"float"` or `"handle"`."""
    bits: int
    """The width of an element."""
    largest: float
    """The largest finite value."""

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)

    @property
    def bytes(self) -> int:
        """That width, rounded up to whole bytes."""
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        """Whether it is a float of any width."""
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer, which `bool` is not."""
        return self.kind in ("int", "uint")

    @property
    def lowest(self) -> float:
        """The most negative finite value."""
        if self == "float8_e8m0fnu":
            return 2.0**-127
        return {"float": -self.largest, "int": -self.largest - 1}.get(self.kind, 0)

    @property
    def numpy(self) -> Any:
        """The NumPy type of one element; types narrower than a byte take a whole one."""
        import ml_dtypes
        import numpy

        return numpy.dtype("uint64" if self.kind == "handle" else getattr(ml_dtypes, self, str(self)))

    def nearest(self, value: float) -> float:
        """`value` converted to this type: integers wrap, and floats of 8 bits or fewer saturate."""
        if self.kind == "bool":
            return bool(value)
        if not self.is_float:
            lowest = int(self.lowest)
            return (int(value) - lowest) % (1 << self.bits) + lowest
        if self.bits == 64 or (self.bits >= 16 and not math.isfinite(value)) or (value == 0 and self.lowest < 0):
            return float(value)
        if self.bits == 32 and abs(value) <= self.largest:
            return float(struct.unpack("f", struct.pack("f", value))[0])
        import numpy

        if self == FLOAT4_E2M1 and math.isnan(value):
            return math.copysign(self.largest, value)
        if self.bits <= 8 and not math.isnan(value):
            value = min(max(value, self.lowest), self.largest)
        with numpy.errstate(all="ignore"):
            return float(numpy.float64(value).astype(self.numpy))


def as_dtype(name: str) -> DType:
    """The dtype of this name."""
    return DTYPES[name]


def _define(name: str, kind: Kind, bits: int, largest: float | None = None) -> DType:
    dtype = DTYPES[name] = DType(name)
    dtype.kind, dtype.bits = kind, bits
    dtype.largest = (1 << (bits - (kind == "int"))) - 1 if largest is None else largest
    return dtype


BOOL = _define("bool", "bool", 8, 1)
"""Truth values, stored in a byte each."""
HANDLE = _define("handle", "handle", 64)
"""Pointers and descriptors."""
INT4 = _define("int4", "int", 4)
"""Signed integers of 4 bits."""
INT8 = _define("int8", "int", 8)
"""Signed integers of 8 bits."""
INT16 = _define("int16", "int", 16)
"""Signed integers of 16 bits."""
INT32 = _define("int32", "int", 32)
"""Signed integers of 32 bits."""
INT64 = _define("int64", "int", 64)
"""Signed integers of 64 bits."""
UINT4 = _define("uint4", "uint", 4)
"""Unsigned integers of 4 bits."""
UINT8 = _define("uint8", "uint", 8)
"""Unsigned integers of 8 bits."""
UINT16 = _define("uint16", "uint", 16)
"""Unsigned integers of 16 bits."""
UINT32 = _define("uint32", "uint", 32)
"""Unsigned integers of 32 bits."""
UINT64 = _define("uint64", "uint", 64)
"""Unsigned integers of 64 bits."""
FLOAT16 = _define("float16", "float", 16, 65504.0)
"""IEEE half precision."""
BFLOAT16 = _define("bfloat16", "float", 16, (2 - 2.0**-7) * 2.0**127)
"""The upper half of a float32."""
FLOAT32 = _define("float32", "float", 32, (2 - 2.0**-23) * 2.0**127)
"""IEEE single precision."""
FLOAT64 = _define("float64", "float", 64, (2 - 2.0**-52) * 2.0**1023)
"""IEEE double precision."""
FLOAT8_E4M3 = _define("float8_e4m3fn", "float", 8, 448.0)
"""4 bits of exponent and 3 of mantissa, with NaN but no infinity."""
FLOAT8_E5M2 = _define("float8_e5m2", "float", 8, 57344.0)
"""The upper half of a float16."""
FLOAT8_E4M3FNUZ = _define("float8_e4m3fnuz", "float", 8, 240.0)
"""4 bits of exponent and 3 of mantissa, with no infinity, and NaN in place of -0."""
FLOAT8_E5M2FNUZ = _define("float8_e5m2fnuz", "float", 8, 57344.0)
"""5 bits of exponent and 2 of mantissa, with no infinity, and NaN in place of -0."""
FLOAT8_E8M0 = _define("float8_e8m0fnu", "float", 8, 2.0**127)
"""Powers of two, for scales."""
FLOAT4_E2M1 = _define("float4_e2m1fn", "float", 4, 6.0)
"""2 bits of exponent and 1 of mantissa, with neither infinity nor NaN."""
