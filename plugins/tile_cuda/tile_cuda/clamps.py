"""Keeps clamps away from the forms that ptxas gets wrong.

From Hopper on, ptxas fuses `max(min(a, b), 0)` and `max(max(a, b), 0)` into one `VIMNMX.RELU`. Before CUDA 13.4 it may
then fuse a comparison of the result as well, or a second such instruction, and the outcome is wrong. So is that of a
comparison fused with a 16-bit minimum or maximum. Even 13.5 pairs a 16-bit clamp with an unrelated maximum, and clamps
both. Before 13.4, `max(max(a, -b), c)` becomes one `VIMNMX3` that has lost the negation. The C++ compiler makes clamps
out of conditions and loop bounds too, so only the machine code shows them all.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator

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
// A 1 that the compilers cannot see. Where they know what a float is compared with, they forget NaN or the sign of 0.
__constant__ float tl_one = 1.0f;"""

_FIXED_IN = (13, 4)
_FIRST_WITH_FUSION = 90

# Fields of a 128-bit instruction, as nvdisasm decodes them.
_OPCODE_MASK, _VIMNMX, _VIMNMX3 = 0x1FF, 0x048, 0x00F
_PAIRS_BIT, _RELU_BIT = 73, 76
_PREDICATES_SHIFT, _NO_PREDICATES = 81, 0b111111

_EXECUTABLE_SECTION = 4


def is_risky_bound(comparison: ir.Op, position: int) -> bool:
    """Whether that operand is a constant from which a saturation could be made, or `-1 < abs(x)` decided.

    So is zero: `x < 0 ? x : 0` would become a minimum, which keeps the sign of -0.
    """
    bound = comparison.args[position]
    if comparison.op not in ("lt", "le") or not isinstance(bound, ir.Const) or not bound.dtype.is_float:
        return False
    return bool(bound.value in (0, 1) or (position == 0 and bound.value < 0))


def may_be_fused(capability: int, nvrtc_version: tuple[int, int]) -> bool:
    return capability >= _FIRST_WITH_FUSION and nvrtc_version < _FIXED_IN


def is_faulty(cubin: bytes, capability: int, version: tuple[int, int], ptx: Callable[[], str]) -> bool:
    """Whether it has an instruction that this ptxas may have made wrongly from that PTX."""
    if may_be_fused(capability, version) and any(_instructions(cubin, _VIMNMX3)) and _compares_negation(ptx()):
        return True
    for each in _instructions(cubin, _VIMNMX) if capability >= _FIRST_WITH_FUSION else ():
        clamps, has_halves = each >> _RELU_BIT & 1, each >> _PAIRS_BIT & 1
        compares = each >> _PREDICATES_SHIFT & _NO_PREDICATES != _NO_PREDICATES
        if (clamps and has_halves) or ((clamps or has_halves) and compares and may_be_fused(capability, version)):
            return True
    return False


def is_suspect(cubin: bytes, capability: int, version: tuple[int, int]) -> bool:
    """Whether it is faulty, or a clamp could depend on another, or ptxas could have found a negation to lose."""
    clamps = sum(each >> _RELU_BIT & 1 for each in _instructions(cubin, _VIMNMX))
    if may_be_fused(capability, version) and (clamps > 1 or any(_instructions(cubin, _VIMNMX3))):
        return True
    return is_faulty(cubin, capability, version, lambda: "")


def _compares_negation(ptx: str) -> bool:
    """Whether an integer minimum or maximum takes a negated register, or a copy of one."""
    negated = set(re.findall(r"\bneg\.s32\s+(%\w+)", ptx))
    copies = re.findall(r"\bmov\.[bsu]32\s+(%\w+),\s*(%\w+)", ptx)
    while more := {copy for copy, source in copies if source in negated} - negated:
        negated |= more
    operands = re.findall(r"\b(?:min|max)\.s32\s+%\w+,\s*([^,]+),\s*([^;]+);", ptx)
    return any(negated.intersection(pair) for pair in operands)


def _instructions(cubin: bytes, opcode: int) -> Iterator[int]:
    for code in code_sections(cubin):
        for low, high in struct.iter_unpack("<QQ", code):
            instruction = high << 64 | low
            if instruction & _OPCODE_MASK == opcode:
                yield instruction


def code_sections(elf: bytes) -> Iterator[bytes]:
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", elf)
    for number in range(count):
        flags, offset, size = struct.unpack_from("<8xQ8xQQ", elf, table + number * entry_size)
        if flags & _EXECUTABLE_SECTION:
            yield elf[offset : offset + size]
