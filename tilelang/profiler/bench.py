from tilelang_core.runtime.timing import do_bench

__all__ = ["do_bench"]
