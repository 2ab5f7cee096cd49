"""What the plugin's own operations do, for `sim:cpu`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile_cpu.runtime import PAUSE
from tilelang_core.simulate.semantics import Instruction, Pointer, Semantics, multiply_add

SEMANTICS = Semantics()
SEMANTICS.means(PAUSE.name)(lambda instruction: None)


@SEMANTICS.means(r"multiply\.\w+\.(\d+)x(\d+)x(\d+)\.(\d+)\.(\d+)\.(\d+)")
def _multiply(instruction: Instruction, a: Pointer, b: Pointer, c: Pointer, accumulate: Any) -> None:
    m, n, k, a_down, a_across, c_down = map(int, instruction.fields)
    dtype, rows = c.buffer.dtype, np.arange(m)[:, None]

    def elements(first: Pointer, offsets: Any) -> Pointer:
        return first.spread(first.addresses[:, None] + offsets.reshape(1, -1) * dtype.bytes)

    left = elements(a, rows * a_down + np.arange(k) * a_across).read(1).reshape(m, k)
    result = elements(c, rows * c_down)
    old = result.read(n) if accumulate[0] else None
    result.write(multiply_add(left, b.read(k * n).reshape(k, n), old, dtype))
