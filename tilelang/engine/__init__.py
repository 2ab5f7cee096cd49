from tilelang.engine import param
from tilelang.engine.param import KernelParam

__all__ = ["KernelParam", "param"]
