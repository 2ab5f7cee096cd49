"""What MFMA and WMMA mean, for the simulator and the host.

It goes from an element to its lane and register, as AMD's manuals do, and uses none of the compiler's tables.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.semantics import Instruction, Pointer, Semantics, multiply_add

_NAME = r"(mfma|wmma)_([a-z0-9]+)_(\d+)x\d+x(\d+)_?([a-z]+\d+)(?:_(fp8|bf8))?(?:_1k|_w32)?(_gfx12)?"
_TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "i32": "int32"}
_TYPES |= {"i8": "int8", "iu8": "int8"}


@dataclass(frozen=True)
class Product:
    """Each table gives, by lane and slot, the row-major position of an element: in M×K, in N×K, or in M×N."""

    m: int
    k: int
    kinds: tuple[str, str, str]
    inputs: Any
    results: Any

    def dtypes(self, arch: str) -> list[ir.DType]:
        """Of A, B and C. The same instruction reads float8 as fnuz on gfx942, and as OCP on later chips."""
        float8s = ("e4m3fnuz", "e5m2fnuz") if arch == "gfx942" else ("e4m3fn", "e5m2")
        names = {**_TYPES, "fp8": f"float8_{float8s[0]}", "bf8": f"float8_{float8s[1]}"}
        return [ir.as_dtype(names[kind]) for kind in self.kinds]


def _table(lanes: Any, slots: Any) -> Any:
    table = np.full((lanes.max() + 1, slots.max() + 1), -1)
    table[lanes, slots] = np.arange(lanes.size).reshape(lanes.shape)
    return table


@functools.cache
def product(name: str) -> Product:
    match = re.fullmatch(_NAME, name)
    assert match is not None
    family, c, size, depth, a, b, rdna4 = match.groups("")
    (i, k), (row, column) = np.indices((int(size), int(depth))), np.indices((int(size), int(size)))
    if family == "mfma":
        m, blocks = int(size), 64 // int(size)
        held, height = int(depth) // blocks, 1 if c == "f64" else 4
        inputs = _table(i + m * (k // held), k % held)
        results = _table(column + m * (row // height % blocks), row % height + height * (row // (height * blocks)))
    elif rdna4:
        inputs = _table(i + 16 * (k // 4 % 2), k // 8 * 4 + k % 4) if "16" in a else _table(i + 16 * (k // 8), k % 8)
        results = _table(column + 16 * (row // 8), row % 8)
    else:
        inputs, results = np.tile(_table(i, k), (2, 1)), _table(column + 16 * (row % 2), row // 2)
    return Product(int(size), int(depth), (a, b or a, c), inputs, results)


def _gather(instruction: Instruction, registers: Pointer, dtype: ir.DType, table: Any, rows: int) -> Any:
    """Each wave's matrix."""
    held = registers.read(table.shape[1], dtype).reshape(-1, table.size)
    matrices = np.empty((len(held), table.max() + 1), held.dtype)
    matrices[:, table.ravel()] = held
    if matrices.size < held.size and matrices.take(table.ravel(), axis=1).tobytes() != held.tobytes():
        instruction.fail("the two halves of a wave must hold the same operands")
    return matrices.reshape(len(held), rows, -1)


def _multiply(arch: str, instruction: Instruction, c: Pointer, a: Pointer, b: Pointer) -> None:
    found = product(instruction.name)
    instruction.converge(len(found.results))
    operands = zip((a, b, c), found.dtypes(arch), (found.inputs, found.inputs, found.results), strict=True)
    left, right, old = (_gather(instruction, *operand, found.m) for operand in operands)
    new = multiply_add(left, right.swapaxes(1, 2), old, found.dtypes(arch)[2])
    c.write(new.reshape(len(new), -1).take(found.results.ravel(), axis=1))


@functools.cache
def of(arch: str) -> Semantics:
    semantics = Semantics()
    semantics.means(_NAME)(functools.partial(_multiply, arch))
    return semantics
