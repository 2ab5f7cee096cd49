from tilelang_core.runtime.kernel import JITKernel

__all__ = ["JITKernel"]
