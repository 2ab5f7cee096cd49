"""Another path to the options of tile operations."""

from tilelang.tileop import base
from tilelang.tileop.base import GemmWarpPolicy

__all__ = ["GemmWarpPolicy", "base"]
