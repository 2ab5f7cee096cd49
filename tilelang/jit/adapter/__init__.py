from tilelang.jit.adapter.base import BaseKernelAdapter

__all__ = ["BaseKernelAdapter"]
