"""Element types."""

from __future__ import annotations

import math
import struct
from typing import Any, Literal

Kind = Literal["bool", "int", "uint", "float", "handle"]
DTYPES: dict[str, DType] = {}


class DType(str):
    """An element type. It is its own canonical name, so it compares and hashes as that string."""

    kind: Kind
    bits: int
    largest: float
    """The largest finite value."""

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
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

        if self.bits <= 8 and not math.isnan(value):
            value = min(max(value, self.lowest), self.largest)
        with numpy.errstate(all="ignore"):
            return float(numpy.float64(value).astype(self.numpy))


def as_dtype(name: str) -> DType:
    return DTYPES[name]


def _define(name: str, kind: Kind, bits: int, largest: float | None = None) -> DType:
    dtype = DTYPES[name] = DType(name)
    dtype.kind, dtype.bits = kind, bits
    dtype.largest = (1 << (bits - (kind == "int"))) - 1 if largest is None else largest
    return dtype


BOOL = _define("bool", "bool", 8, 1)
HANDLE = _define("handle", "handle", 64)
INT4, INT8, INT16, INT32, INT64 = (_define(f"int{bits}", "int", bits) for bits in (4, 8, 16, 32, 64))
UINT4, UINT8, UINT16, UINT32, UINT64 = (_define(f"uint{bits}", "uint", bits) for bits in (4, 8, 16, 32, 64))
FLOAT16 = _define("float16", "float", 16, 65504.0)
BFLOAT16 = _define("bfloat16", "float", 16, (2 - 2.0**-7) * 2.0**127)
FLOAT32 = _define("float32", "float", 32, (2 - 2.0**-23) * 2.0**127)
FLOAT64 = _define("float64", "float", 64, (2 - 2.0**-52) * 2.0**1023)
FLOAT8_E4M3 = _define("float8_e4m3fn", "float", 8, 448.0)
FLOAT8_E5M2 = _define("float8_e5m2", "float", 8, 57344.0)
FLOAT8_E4M3FNUZ = _define("float8_e4m3fnuz", "float", 8, 240.0)
FLOAT8_E5M2FNUZ = _define("float8_e5m2fnuz", "float", 8, 57344.0)
FLOAT8_E8M0 = _define("float8_e8m0fnu", "float", 8, 2.0**127)
FLOAT4_E2M1 = _define("float4_e2m1fn", "float", 4, 6.0)
