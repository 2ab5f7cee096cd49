"""What the plugin's own operations do, for `sim:cpu`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile_cpu.runtime import PAUSE, PREFETCH
from tilelang_core.simulate.semantics import Instruction, Pointer, Semantics, multiply_add

SEMANTICS = Semantics()
SEMANTICS.means(PAUSE.name)(lambda instruction: None)
SEMANTICS.means(PREFETCH.name)(lambda instruction, line: None)


@SEMANTICS.means(r"multiply\.\w+\.(\d+)x(\d+)x(\d+)\.(\d+)\.(\d+)\.(\d+)(?:_\d+)*")
def _multiply(instruction: Instruction, a: Pointer, b: Pointer, c: Pointer, accumulate: Any, *ahead: Pointer) -> None:
    m, n, k, a_down, a_across, c_down = map(int, instruction.fields)
    dtype, rows = c.buffer.dtype, np.arange(m)[:, None]

    def elements(first: Pointer, offsets: Any) -> Pointer:
        return first.spread(first.addresses[:, None] + offsets.reshape(1, -1) * dtype.bytes)

    left = elements(a, rows * a_down + np.arange(k) * a_across).read(1).reshape(m, k)
    result = elements(c, rows * c_down)
    old = result.read(n) if accumulate[0] else None
    result.write(multiply_add(left, b.read(k * n).reshape(k, n), old, dtype))


@SEMANTICS.means(r"transpose\.(\d+)\.(\d+)\.(\d+)")
def _transpose(instruction: Instruction, dst: Pointer, src: Pointer) -> None:
    side, dst_step, src_step = map(int, instruction.fields)

    def rows(first: Pointer, step: int) -> Pointer:
        return first.spread(first.addresses[:, None] + np.arange(side) * step * first.buffer.dtype.bytes)

    rows(dst, dst_step).write(rows(src, src_step).read(side).T.copy())
