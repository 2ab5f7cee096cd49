from tilelang.profiler.bench import do_bench
from tilelang_core.runtime.profiler import Profiler
from tilelang_core.runtime.supply import TensorSupplyType

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
