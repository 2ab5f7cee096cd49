from tilelang_core.runtime.profiler import Profiler
from tilelang_core.runtime.supply import TensorSupplyType
from tilelang_core.runtime.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
