from tilelang_core.runtime.supply import KernelParam

__all__ = ["KernelParam"]
