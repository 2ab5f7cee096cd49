"""Expert mode: the names and keywords that the plugin adds to `T`."""

from __future__ import annotations

import functools
import os
from typing import Any

from tile_ascend.language import flags, kernel, moves, tile
from tilelang_core import dialect

dialect.hide_frames(os.path.dirname(__file__))

_REDUCTIONS = {f"reduce_{op}": functools.partial(moves.reduce, op) for op in ("sum", "max", "min")}

NAMES: dict[str, Any] = {
    "Kernel.is_npu": kernel.Kernel,
    "Scope": kernel.Scope,
    "annotate_address": kernel.annotate_address,
    "reinterpretcast": kernel.reinterpretcast,
    "use_swizzle.ascend": kernel.use_swizzle,
    "Pipelined.cross_interval": kernel.Pipelined,
    **{
        f"alloc_{name}": functools.partial(moves.allocate, name.upper())
        for name in ("L1", "L0A", "L0B", "L0C", "ub", "UB")
    },
    "copy.ascend": moves.copy,
    **{f"{name}.ascend": function for name, function in _REDUCTIONS.items()},
    "gemm_v0": moves.gemm_v0,
    "mma": moves.mma,
    "tile": tile,
    **{name: getattr(flags, name) for name in flags.__all__},
}
