"""`redux.sync` over a whole warp."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilelang_core.simulate.semantics import Instruction

_FUNCTIONS: dict[str, Any] = {"min": np.minimum, "max": np.maximum, "add": np.add}


def _reduce(instruction: Instruction, values: Any) -> Any:
    op, kind = instruction.fields
    if kind == "f32":
        lanes = values.reshape(instruction.converge(32), 32)
        return (np.fmax if op == "max" else np.fmin).reduce(lanes, axis=1).repeat(32)
    warps = values.astype(np.int32 if kind == "s32" else np.uint32).reshape(instruction.converge(32), 32)
    return _FUNCTIONS[op].reduce(warps, axis=1, dtype=warps.dtype).repeat(32)


MEANINGS = {"tl_redux_(min|max|add)_(s32|u32|f32)": _reduce}
