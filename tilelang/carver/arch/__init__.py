from tilelang.carver.arch import driver

__all__ = ["driver"]
