from tilelang.contrib import nvcc

__all__ = ["nvcc"]
