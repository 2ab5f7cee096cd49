"""What a `simdgroup_matrix` product means, for the simulator.

It goes from the bits of a lane's number to its elements, and uses none of the compiler's tables.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction, Pointer, Semantics, multiply_add

SEMANTICS = Semantics()

_LANE, _ELEMENT = np.indices((32, 2))
_BIT = [_LANE >> position & 1 for position in range(5)]
_ROW = _BIT[1] + 2 * _BIT[2] + 4 * _BIT[4]
_COLUMN = _ELEMENT + 2 * _BIT[0] + 4 * _BIT[3]


def _matrices(registers: Pointer, dtype: ir.DType) -> Any:
    held = registers.read(2, dtype).reshape(-1, 32, 2)
    matrices = np.empty((len(held), 8, 8), held.dtype)
    matrices[:, _ROW, _COLUMN] = held
    return matrices


@SEMANTICS.means(r"simdgroup_8x8x8_(\w+)")
def _multiply(instruction: Instruction, c: Pointer, a: Pointer, b: Pointer) -> None:
    instruction.converge(32)
    dtype = ir.as_dtype(instruction.fields[0])
    result = multiply_add(_matrices(a, dtype), _matrices(b, dtype), _matrices(c, ir.FLOAT32), ir.FLOAT32)
    c.write(np.ascontiguousarray(result[:, _ROW, _COLUMN]).reshape(-1, 2))
