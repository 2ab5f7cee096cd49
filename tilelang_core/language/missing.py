"""What to say about a name that `T` does not have."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from tilelang_core.language.diagnostics import NameNotSupported, NoSuchName, closest, here
from tilelang_core.language.extensions import plugin_name

_PORTABLE_WAYS = {
    "tma_* alloc_descriptor": "Use T.copy or T.tma_copy: the compiler builds the descriptors.",
    "*wgmma* warpgroup_* tcgen05_* *_tmem *IntrinEmitter": (
        "Use T.gemm or T.wgmma_gemm: the compiler picks the instruction."
    ),
    "mbarrier_init create_list_of_mbarrier get_mbarrier": "Use T.alloc_barrier, and index what it gives.",
    "clc_*": "Claim tiles with T.atomic_add, or use T.Persistent.",
    "ptx_* prefetch_* CUDASourceCodeKernel": "Use T.copy, T.gemm, T.vectorized or T.call_extern.",
    "float6_*": "Keep the bits in uint8, and decode them with shifts and T.reinterpret.",
    "match_buffer decl_buffer sblock_alloc_buffer launch_thread env_thread": (
        "Use T.Kernel, T.Tensor parameters and the T.alloc_* functions: programs are not TVM IR."
    ),
    "annotate_host_mapped_buffers": "Copy the tensors to the device.",
}
_FROM_OTHER_LANGUAGES = {
    **{"dot": "gemm", "matmul": "gemm", "load": "copy", "store": "copy", "where": "if_then_else", "sum": "reduce_sum"},
    **{"zeros": "alloc_fragment", "range": "serial", "arange": "Parallel", "program_id": "get_block_binding"},
    **{"maximum": "max", "minimum": "min", "syncthreads": "sync_threads", "trans": "transpose"},
}
_PACKAGE_WAYS = {
    "lower": "Use tilelang.compile(...).get_kernel_source(), or .explain() for the IR after each pass.",
    "tools": "Use kernel.explain(), or the `tilelang explain` command.",
}


def resolve(name: str, known: Iterable[str]) -> Any:
    """A plugin's addition to `T`, or else an error that says what to write instead."""
    if name.startswith("_") and (name.endswith("_") or not name.startswith("__")):
        raise AttributeError(f"module 'tilelang.language' has no attribute {name!r}")
    if (found := plugin_name(name)) is not None:
        return found
    for patterns, fix in _PORTABLE_WAYS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            raise NameNotSupported(f"T.{name} is not supported yet.", here(), fix)
    guess = _FROM_OTHER_LANGUAGES.get(name) or _misspelt(name, known)
    fix = f"Did you mean T.{guess}?" if guess else "See dir(tilelang.language) for the names that there are."
    raise NoSuchName(f"There is no T.{name}.", here(), fix)


def _misspelt(name: str, known: Iterable[str]) -> str | None:
    """The public name that `name` is a slip of the hand for. Short names are alike by chance, so the bar is high."""
    public = {each.lower(): each for each in known if not each.startswith("_")}
    return next((public[each] for each in get_close_matches(name.lower(), public, 1, cutoff=0.8)), None)


def package_name(name: str) -> NoReturn:
    """The error for a name that `tilelang` does not have."""
    if name in _PACKAGE_WAYS:
        raise NameNotSupported(f"tilelang.{name} is not supported yet.", here(), _PACKAGE_WAYS[name])
    raise AttributeError(f"module 'tilelang' has no attribute {name!r}")


def offered(module: str, name: str) -> Any:
    """A plugin's addition to a module of `tilelang`."""
    if not name.startswith("_") and (found := plugin_name(f"{module}.{name}")) is not None:
        return found
    raise AttributeError(f"no plugin adds {name!r} to tilelang's module {module!r}")


def config_key(name: str, known: Iterable[str]) -> Any:
    """A plugin's addition to `PassConfigKey`, or else an error."""
    if (found := plugin_name(f"PassConfigKey.{name}")) is not None:
        return found
    guess = closest(name, known)
    raise NoSuchName(f"There is no PassConfigKey.{name}.", here(), f"Leave it out, or use {guess or 'another key'}.")


def no_emitters(what: str) -> NameNotSupported:
    return NameNotSupported(f"{what} is not supported.", here(), "Use T.gemm: the compiler picks the instruction.")


def no_reference_headers(what: str) -> NameNotSupported:
    cause = f"{what} needs the reference implementation's C++ headers, which are no part of this one."
    return NameNotSupported(cause, here(), "Use the language's own operation, or put a function of yours in `prelude`.")


def not_tvm(what: str) -> NameNotSupported:
    fix = "Change the kernel's source, or add a pass in a plugin. `kernel.explain()` shows the IR after each pass."
    return NameNotSupported(f"{what} is not supported, because programs are not TVM IR.", here(), fix)


def tvm_name(module: str, name: str) -> NoReturn:
    """The error for a name of TVM's IR or passes."""
    raise AttributeError(name) if name.startswith("_") else not_tvm(f"{module}.{name}")
