"""Keeps clamps away from the forms that ptxas gets wrong.

From Hopper on, ptxas fuses `max(min(a, b), 0)` and `max(max(a, b), 0)` into one `VIMNMX.RELU`. Before CUDA 13.4 it may
then fuse a comparison of the result as well, or a second such instruction, and the outcome is wrong. So is that of a
comparison fused with a 16-bit minimum or maximum. Even 13.5 pairs a 16-bit clamp with an unrelated maximum, and clamps
both. The C++ compiler makes clamps out of conditions and loop bounds too, so only the machine code shows them all.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tilelang_core import ir

FENCE_MACRO = "TL_UNFUSED_CLAMPS"

EXTREMES = f"""
// ptxas before 13.4 miscompiles some fused clamps. With {FENCE_MACRO}, an identity that it keeps stops the fusion.
template <class T> TL_FUNCTION T tl_unfused(T value) {{
#ifdef {FENCE_MACRO}
  if (sizeof(T) <= 4) {{
    int word = value;
    asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(word));
    return word;
  }}
#endif
  return value;
}}
template <class T> TL_FUNCTION T tl_least(T a, T b) {{ return tl_unfused(a < b ? a : b); }}
template <class T> TL_FUNCTION T tl_greatest(T a, T b) {{ return tl_unfused(a < b ? b : a); }}"""

FLOAT_MINIMUM = """
// ptxas takes max(min(x, 1), 0) for a saturation, which gives 0 for NaN rather than 1. It leaves this form alone.
TL_FUNCTION float tl_fmin(float a, float b) {
  asm("max.f32 %0, %1, %2;" : "=f"(a) : "f"(-a), "f"(-b));
  return -a;
}
TL_FUNCTION double tl_fmin(double a, double b) {
  asm("max.f64 %0, %1, %2;" : "=d"(a) : "d"(-a), "d"(-b));
  return -a;
}"""

HIDDEN_ONE = """
// A 1 that ptxas cannot see. It forgets NaN where it knows the constant that a float is compared with.
__constant__ float tl_one = 1.0f;"""

_FIXED_IN = (13, 4)
_FIRST_WITH_FUSION = 90

# Fields of a 128-bit instruction, as nvdisasm decodes them.
_OPCODE_MASK, _VIMNMX = 0x1FF, 0x048
_PAIRS_BIT, _RELU_BIT = 73, 76
_PREDICATES_SHIFT, _NO_PREDICATES = 81, 0b111111

_EXECUTABLE_SECTION = 4


def is_risky_bound(comparison: ir.Op, position: int) -> bool:
    """Whether that operand is a constant from which ptxas would make a saturation, or decide that `-1 < abs(x)`."""
    bound = comparison.args[position]
    if comparison.op not in ("lt", "le") or not isinstance(bound, ir.Const) or not bound.dtype.is_float:
        return False
    is_below_magnitudes = bound.value < 0 or (bound.value == 0 and comparison.op == "le")
    return bool(bound.value == 1 or (position == 0 and is_below_magnitudes))


def may_be_fused(capability: int, nvrtc_version: tuple[int, int]) -> bool:
    return capability >= _FIRST_WITH_FUSION and nvrtc_version < _FIXED_IN


def is_faulty(cubin: bytes, capability: int, version: tuple[int, int]) -> bool:
    """Whether it has an instruction that this ptxas may have made wrongly."""
    for each in _extremes(cubin) if capability >= _FIRST_WITH_FUSION else ():
        clamps, has_halves = each >> _RELU_BIT & 1, each >> _PAIRS_BIT & 1
        compares = each >> _PREDICATES_SHIFT & _NO_PREDICATES != _NO_PREDICATES
        if (clamps and has_halves) or ((clamps or has_halves) and compares and may_be_fused(capability, version)):
            return True
    return False


def is_suspect(cubin: bytes, capability: int, version: tuple[int, int]) -> bool:
    """Whether it is faulty, or a clamp could depend on another."""
    may_chain = may_be_fused(capability, version) and sum(each >> _RELU_BIT & 1 for each in _extremes(cubin)) > 1
    return may_chain or is_faulty(cubin, capability, version)


def _extremes(cubin: bytes) -> Iterator[int]:
    """The integer minimum and maximum instructions."""
    for code in code_sections(cubin):
        for low, high in struct.iter_unpack("<QQ", code):
            instruction = high << 64 | low
            if instruction & _OPCODE_MASK == _VIMNMX:
                yield instruction


def code_sections(elf: bytes) -> Iterator[bytes]:
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", elf)
    for number in range(count):
        flags, offset, size = struct.unpack_from("<8xQ8xQQ", elf, table + number * entry_size)
        if flags & _EXECUTABLE_SECTION:
            yield elf[offset : offset + size]
