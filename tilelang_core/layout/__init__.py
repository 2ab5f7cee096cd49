"""The layout algebra."""

from tilelang_core.layout.algebra import ADDRESS, SLOT, THREAD, Digit, Layout, Swizzle

__all__ = ["ADDRESS", "SLOT", "THREAD", "Digit", "Layout", "Swizzle"]
