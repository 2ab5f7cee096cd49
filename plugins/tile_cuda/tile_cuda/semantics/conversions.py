"""`cvt` of two floats at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction


def _to_float8_pair(instruction: Instruction, low: Any, high: Any) -> Any:
    dtype = ir.FLOAT8_E4M3 if instruction.fields[0] == "e4m3" else ir.FLOAT8_E5M2
    both = np.clip(np.stack([low, high], axis=1), -dtype.largest, dtype.largest)
    return both.astype(dtype.numpy).view("<u2")[:, 0]


def _to_halves(instruction: Instruction, low: Any, high: Any) -> Any:
    both = np.stack([low, high], axis=1).astype(np.float32)
    return both.astype(ir.as_dtype(instruction.fields[0]).numpy).view("<u4")[:, 0]


def _widen_float8_word(instruction: Instruction, codes: Any) -> Any:
    dtype = ir.FLOAT8_E4M3 if instruction.fields[0] == "e4m3" else ir.FLOAT8_E5M2
    return codes.astype("<u2").view(dtype.numpy).astype(np.float16).view("<u4")


def _widen_float8_pair(instruction: Instruction, codes: Any) -> Any:
    halves = _widen_float8_word(instruction, codes).view(np.float16)
    return halves.astype(np.float32).astype(ir.as_dtype(instruction.fields[1]).numpy).view("<u4")


def _to_float4_pair(instruction: Instruction, halves: Any) -> Any:
    both = halves.astype("<u4").view(ir.as_dtype(instruction.fields[0]).numpy).astype(np.float32).reshape(-1, 2)
    limited = np.copysign(np.fmin(np.abs(both), ir.FLOAT4_E2M1.largest), both)
    codes = limited.astype(ir.FLOAT4_E2M1.numpy).view(np.uint8).astype(np.uint32)
    return codes[:, 0] | codes[:, 1] << 4


MEANINGS = {
    "tl_(b?float16)x2_to_e2m1": _to_float4_pair,
    "tl_to_(e4m3|e5m2)x2": _to_float8_pair,
    "tl_(e4m3|e5m2)x2_to_(b?float16)": _widen_float8_pair,
    "tl_to_(b?float16)x2": _to_halves,
    "tl_from_(e4m3|e5m2)x2": _widen_float8_word,
}
