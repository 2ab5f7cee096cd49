"""The instruction sets, best first."""

from __future__ import annotations

from typing import NamedTuple


class Architecture(NamedTuple):
    family: str
    processor: str
    """LLVM's name for the least processor that has it."""
    features: frozenset[str]
    """What the host must report to run it."""
    result_rows: int
    result_row_bytes: int
    """The block of a matrix product that stays in registers. It leaves room for one row of B and an element of A."""
    tuning: tuple[str, ...] = ()


_SSE4 = frozenset({"sse4.2", "popcnt", "cx16"})
_AVX2 = _SSE4 | {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

ARCHITECTURES = {
    # With DQ, LLVM 22's `minimumnum` returns a NaN wherever it knows that the other operand is none.
    "avx512": Architecture("x86_64", "x86-64-v4", _AVX512, 6, 256, ("-prefer-256-bit", "-avx512dq")),
    "avx2": Architecture("x86_64", "x86-64-v3", _AVX2, 6, 64),
    "x86_64": Architecture("x86_64", "x86-64-v2", _SSE4, 6, 32),
    "aarch64": Architecture("aarch64", "generic", frozenset(), 6, 64),
}
