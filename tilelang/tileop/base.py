"""Another path to `T.GemmWarpPolicy`."""

from tilelang_core.language.matrices import GemmWarpPolicy

__all__ = ["GemmWarpPolicy"]
