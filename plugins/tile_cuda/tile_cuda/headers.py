"""The headers that an author's own CUDA may include."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from cuda import pathfinder

from tilelang_core.errors import TargetError, TileLangError, UnsupportedError

_FROM_LIBCUDACXX = """algorithm array atomic bit bitset cassert cfloat climits cmath complex concepts cstddef cstdint
cstdlib cstring functional initializer_list iterator limits numbers numeric optional ratio span tuple type_traits
utility variant"""
_REFERENCE = re.compile(rb'^#include [<"](tl_templates/[\w/.]+)', re.MULTILINE)
_C_NAMES = "assert float limits math stddef stdint stdio stdlib string"


def _standard(name: str) -> str:
    own = f"<cuda/std/{name}>"
    # An old libcu++ lacks some. For C's, NVRTC declares the functions itself.
    included = f"#if __has_include({own})\n#include {own}\n#endif" if name.startswith("c") else f"#include {own}"
    return f"#pragma once\n#include <cuda/std/cstddef>\n{included}\nnamespace std {{ using namespace ::cuda::std; }}\n"


def _macros(prefix: str, values: dict[str, str]) -> str:
    return "".join(f"#ifndef {prefix}{name}\n#define {prefix}{name} {text}\n#endif\n" for name, text in values.items())


STANDARD = {
    **{name: _standard(name) for name in (*_FROM_LIBCUDACXX.split(), "cstdio")},
    **{f"{name}.h": f"#pragma once\n#include <c{name}>\n" for name in _C_NAMES.split()},
}
"""NVRTC has no standard library, so each of its headers is made from libcu++'s."""
_FLOAT_LIMITS = {"MAX": "0x1.fffffep127f", "MIN": "0x1p-126f", "EPSILON": "0x1p-23f"}
_DOUBLE_LIMITS = {"MAX": "0x1.fffffffffffffp1023", "MIN": "0x1p-1022", "EPSILON": "0x1p-52"}
_MATH_MACROS = {"INFINITY": "__int_as_float(0x7f800000)", "NAN": "__int_as_float(0x7fffffff)", "M_PI": repr(math.pi)}
STANDARD["cfloat"] += _macros("FLT_", _FLOAT_LIMITS) + _macros("DBL_", _DOUBLE_LIMITS)
STANDARD["cmath"] += _macros("", _MATH_MACROS)
STANDARD["cstring"] += "namespace std { using ::memcpy; using ::memset; }\n"
STANDARD["cstdio"] += "namespace std { using ::printf; }\n"
STANDARD["algorithm"] = _standard("algorithm").replace("std/algorithm", "std/__algorithm_")

FLAGS = (
    "--device-as-default-execution-space",
    "--define-macro=__builtin_memcpy=memcpy",
    "--define-macro=__builtin_memset=memset",
)
"""Headers that were written for nvcc declare host functions, and use the host compiler's builtins."""


@functools.cache
def _toolkit() -> list[str]:
    found = (pathfinder.find_nvidia_header_directory(library) for library in ("cudart", "cccl", "nvcc", "curand"))
    return list(dict.fromkeys(folder for folder in found if folder))


def _cutlass() -> list[str]:
    """From a checkout that CUTLASS's own variable names, or from NVIDIA's package."""
    if checkout := os.environ.get("CUTLASS_PATH"):
        return [str(Path(checkout, "include"))]
    package = importlib.util.find_spec("cutlass_library")
    return [str(Path(package.origin).parent / "source" / "include")] if package and package.origin else []


def folders() -> list[str]:
    return [*_toolkit(), *_cutlass()]


def _of_reference(name: str, where: str) -> UnsupportedError:
    cause = f"{name} is one of the reference implementation's own headers, which are not supported:\n{where}"
    fix = "include CUDA's or CUTLASS's headers instead, or write the function with T.copy, T.gemm and inline PTX"
    return UnsupportedError(cause, fix=fix)


def refuse_those_of_reference(flags: Sequence[str]) -> None:
    """Code for those headers also counts on the reference's registers, so a pass would else complain of that first."""
    if any(flag.startswith(("-I", "--include-path", "-isystem")) for flag in flags):
        return  # The author may have headers of those names.
    for flag, path in itertools.pairwise(flags):
        if flag == "-include" and Path(path).is_file() and (found := _REFERENCE.search(Path(path).read_bytes())):
            raise _of_reference(found[1].decode(), f"{path} includes it")


def missing(errors: str, cuda: int) -> TileLangError:
    """The error for a log which says that a header was not found."""
    name = next(iter(re.findall(r'open source file "([^"]*)"', errors)), "")
    if name.startswith("tl_templates/"):
        return _of_reference(name, errors)
    if name.startswith(("cutlass/", "cute/")):
        fix = "pip install --no-deps nvidia-cutlass, or set CUTLASS_PATH to a checkout"
    else:
        fix = f"pip install './plugins/tile_cuda[cu{cuda}]' for CUDA's headers, or give -I in compile_flags"
    return TargetError(f"a header is missing:\n{errors}", fix=fix)
