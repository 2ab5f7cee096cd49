"""The keys of `pass_configs`."""

import enum
from fnmatch import fnmatchcase
from typing import Any, NoReturn, TypeVar

from tilelang_core.language.missing import config_key, tvm_name

__all__ = ["PassConfigKey", "simplify_prim_func"]
_Function = TypeVar("_Function")
_FOR_OTHER_PASSES = """
    TL_SIMPLIFY* TL_FORCE_LET_INLINE TL_*LOOP_UNSWITCHING* TL_DISABLE_SHUFFLE_ELECT TL_DISABLE_PRELOWER_SEMANTIC_CHECK
    TL_DEBUG_* TL_*_VERBOSE TL_*DUMP_IR* TL_PASS_PROFILE* TL_AST_PRINT_ENABLE TL_EMIT_LINE_DIRECTIVES TL_CPU_PARALLEL*
    TL_STORAGE_REWRITE_DETECT_INPLACE TL_ENABLE_AUTO_* TL_ENABLE_FP32X2_REDUCTION TL_LAYOUT_COST_MODEL
    TL_REDUCER_FORCE_BASELINE TIR_*CSE TIR_SIMPLIFY TIR_DISABLE_STORAGE_REWRITE TIR_USE_ASYNC_COPY TIR_MERGE_STATIC_SMEM
"""
"""Keys that steer passes which only the reference implementation has. They change no result, and are ignored."""


class _OpenToPlugins(enum.EnumMeta):
    def __getattr__(cls, name: str) -> Any:
        if not name.isupper() or name.startswith("_"):
            raise AttributeError(name)
        if any(fnmatchcase(name, pattern) for pattern in _FOR_OTHER_PASSES.split()):
            return name.lower().replace("_", ".", 1)
        return cls.__members__.get(name) or config_key(name, cls.__members__)


class PassConfigKey(str, enum.Enum, metaclass=_OpenToPlugins):
    """A key that a target has no use for is ignored."""

    # These change numbers.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_KEEP_TILES = "tl.keep_tiles"
    TL_EXACT_FLOAT32 = "tl.exact_float32"
    TL_FAST_FLOAT8_ACCUMULATION = "tl.fast_float8_accumulation"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"

    # These give up a guarantee. Only the first has an effect.
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"

    # These change only speed and resources.
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_DEPENDENT_LAUNCH = "tl.disable_dependent_launch"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"

    # These change only diagnostics.
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"


def simplify_prim_func(func: _Function) -> _Function:
    """Every program is simplified when it is compiled, so this decorator has nothing to add."""
    return func


def __getattr__(name: str) -> NoReturn:
    tvm_name("tilelang.transform", name)
