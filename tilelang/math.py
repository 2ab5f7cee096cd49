"""Integer helpers for tile sizes."""

from tilelang_core.language.scalars import ceildiv as cdiv
from tilelang_core.language.scalars import next_power_of_2

__all__ = ["cdiv", "next_power_of_2"]
