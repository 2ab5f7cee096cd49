"""Block scales: each row of a gemm's `a`, and each column of its `b`, has a scale for every few steps along K."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scaling:
    """How the scales of one of a gemm's inputs are read. Their region has a row of them for each line along K."""

    dtype: str
    """`float8_e8m0fnu`, or `float8_e4m3fn` without its sign. A region of integers holds their bytes, lowest first."""
    run: int
    """So many of the input's stored elements share a scale."""
    packed: bool = False
    """The input is stored as `uint8`, with two float4 along K in each, the first in the low half. K counts bytes."""
    chunked: bool = False
    """The region has 128 rows of 32-bit words, and word `w` of row `r` lies at `128 * w + 4 * (r % 32) + r // 32`."""
    held: bool = False
    """The region is a tile of 32-bit words beside the accumulator. Line `r` has one, at `[r % 32, r // 32]`."""
