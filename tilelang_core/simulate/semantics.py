"""How a plugin says what its instructions mean, and the meanings that follow from a chip's tables alone."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.layout.algebra import THREAD
from tilelang_core.plugin.chip import Chip, MatrixInstruction, RowMove
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.memories import Pointer
from tilelang_core.simulate.numerics import Value, convert
from tilelang_core.simulate.tile_operations import expand_sparse, multiply_add

if TYPE_CHECKING:
    from tilelang_core.simulate.machine import Core

__all__ = [
    "Instruction",
    "Pointer",
    "Semantics",
    "TensorMap",
    "convert",
    "copy_or_zero",
    "expand_sparse",
    "multiply_add",
]

Meaning = Callable[..., Any]
"""Takes the `Instruction` and the call's arguments, and returns its result if it has one.

An `Address` arrives as a `Pointer`, a descriptor as a `TensorMap`, and another expression as an array over the lanes.
"""
_Meaning = TypeVar("_Meaning", bound=Meaning)


class Semantics:
    """The meanings of a target's operations."""

    def __init__(self) -> None:
        self._meanings: dict[str, Meaning] = {}

    def means(self, pattern: str) -> Callable[[_Meaning], _Meaning]:
        """Decorates the meaning of the operations whose whole name matches a regular expression."""

        def register(meaning: _Meaning) -> _Meaning:
            self._meanings[pattern] = meaning
            return meaning

        return register

    def find(self, name: str) -> tuple[Meaning, tuple[str, ...]] | None:
        for pattern, meaning in self._meanings.items():
            if match := re.fullmatch(pattern, name):
                return meaning, match.groups("")
        return None


@dataclass(frozen=True, slots=True, eq=False)
class TensorMap:
    """What a launch encodes in a descriptor."""

    buffer: ir.Buffer
    elements: Value
    """The tensor's own memory, with its shape and strides. `Instruction.rows` gives checked access to it."""
    recipe: Mapping[str, Any]


class Instruction:
    """One execution of a `Call`, by all the threads that reach it together."""

    __slots__ = ("_core", "_lanes", "cluster", "definition", "fields", "name", "rank", "state", "threads")

    def __init__(self, core: Core, lanes: Lanes, operation: ir.Operation, fields: tuple[str, ...]) -> None:
        self._core = core
        self._lanes = lanes
        self.name = operation.name
        """That of the operation."""
        self.definition = operation.definition
        """Its source text, for a meaning that reads the assembly in it."""
        self.cluster = core.cluster.size
        """How many blocks run together. `Pointer.in_block` reaches the memory of the others."""
        self.rank = core.rank
        """The position of this block among them."""
        self.fields = fields
        """The groups of the pattern that matched the name."""
        self.threads: Value = lanes.threads
        """The numbers of the threads that run it, in the order of each argument's array."""
        self.state: dict[Any, Any] = core.plugin_state
        """The plugin's own, for as long as the block runs."""

    def fail(self, cause: str) -> NoReturn:
        """Stops the simulation with an error at the user's line."""
        self._core.fail(f"{self.name}: {cause}")

    def tick(self) -> int:
        """A time later than that of every access so far."""
        return self._core.order.tick()

    def require_started(self, rank: int) -> None:
        """Fails unless the threads know, as from a cluster barrier, that the block of that rank has started."""
        other = self._core.cluster.block(rank, self._core)
        if not self._core.order.release(self.threads)[other.order.agent(other.chip.engines[0].name, 0)]:
            self.fail(f"block {other.index} may not have started")

    def converge(self, count: int) -> int:
        """Requires whole, aligned groups of `count` threads, and returns how many. Each warp's lanes meet."""
        if ("whole", count) not in self._lanes.memo:
            expected = (self.threads[::count] // count * count)[:, None] + np.arange(count)
            if not np.array_equal(expected.ravel(), self.threads):
                self.fail(f"all {count} threads of a group must run it together")
            self._lanes.memo["whole", count] = True
        if count >= self._core.warp_size:
            self._core.whole_warps_meet(self.threads)
        return len(self.threads) // count

    def barrier(self, numbers: Value, count: int, waits: bool = True) -> object:
        """Each thread arrives at its numbered barrier, which is for `count`. A meaning must return the result."""
        return self._core.barrier_by_warps(self._lanes, numbers, count, waits)

    def pointer(self, memory: str, threads: Value, addresses: Value) -> Pointer:
        """A bulk pointer from plain numbers, with a row of addresses for each thread. They lie in one buffer."""
        buffer = self._core.on_chip[memory].buffer_at(int(addresses.flat[0]))
        if buffer is None:
            self.fail(f"out-of-bounds access: no buffer is at byte {addresses.flat[0]} of {memory} memory")
        return Pointer(self._core, buffer, threads, addresses[:, 0]).spread(addresses)

    def rows(self, tensor: TensorMap, thread: int, box: tuple[slice, ...]) -> Pointer:
        """One thread's bulk pointer to each row of a box within a tensor."""
        part = tensor.elements[box]
        rows = np.indices(part.shape[:-1]).reshape(part.ndim - 1, math.prod(part.shape[:-1]))
        addresses = part.ctypes.data + np.array(part.strides[:-1], np.int64) @ rows[:, : part.size]
        return Pointer(self._core, tensor.buffer, np.full(len(addresses), thread), addresses, bulk=True)


def copy_or_zero(size: int, instruction: Instruction, dst: Pointer, src: Pointer, valid: Value) -> None:
    """Each thread copies `size` aligned bytes, or writes zeros where not `valid`."""
    valid = valid.astype(bool)
    octets = np.zeros((len(valid), size), np.uint8)
    octets[valid] = src.where(valid).read(size, ir.UINT8, size)
    dst.write(octets, size)


def from_tables(chip: Chip, operation: ir.Operation) -> Meaning | None:
    """The meaning of an instruction in the chip's tables. It trusts the table, so it cannot show that to be wrong."""
    for matrix in chip.matrix_instructions:
        if matrix.name == operation.name and matrix.a.layout and matrix.b.layout and matrix.c.layout:
            return functools.partial(_multiply, matrix)
    for move in chip.row_moves:
        if move.operation == operation:
            return functools.partial(_move_rows, move)
    for copy in chip.copy_instructions:
        for size in copy.vector_bytes:
            if copy.vector and copy.vector(size) == operation:
                return functools.partial(copy_or_zero, size)
    return None


@functools.cache
def _elements(layout: Layout) -> Value:
    """The row-major position of the element in each slot of each thread."""
    threads, slots = np.indices((layout.threads, layout.slots))
    positions = np.zeros_like(threads)
    for digit in layout.digits:
        if digit.dim is not None:
            value = (threads if digit.axis == THREAD else slots) // digit.step % digit.extent
            positions += value * digit.stride * (layout.shape[1] if digit.dim == 0 else 1)
    return positions.ravel()


def _gather(instruction: Instruction, layout: Layout, registers: Value) -> Value:
    registers = registers.reshape(-1, layout.threads * layout.slots)
    tiles = np.empty((len(registers), layout.shape[0] * layout.shape[1]), registers.dtype)
    tiles[:, _elements(layout)] = registers
    if layout.copies > 1 and _spread(layout, tiles).tobytes() != registers.tobytes():
        instruction.fail("threads that must hold replicas of one element hold different values")
    return tiles.reshape(-1, *layout.shape)


def _spread(layout: Layout, tiles: Value) -> Value:
    return tiles.reshape(len(tiles), -1)[:, _elements(layout)].reshape(-1, layout.slots)


def _multiply(matrix: MatrixInstruction, instruction: Instruction, c: Pointer, a: Pointer, b: Pointer) -> None:
    instruction.converge(matrix.threads)
    tiles = []
    for pointer, operand in ((a, matrix.a), (b, matrix.b), (c, matrix.c)):
        assert operand.layout
        registers = pointer.read(operand.layout.slots, ir.as_dtype(operand.dtype))
        tiles.append(_gather(instruction, operand.layout, registers))
    assert matrix.c.layout
    c.write(_spread(matrix.c.layout, multiply_add(tiles[0], tiles[1], tiles[2], ir.as_dtype(matrix.c.dtype))))


def _move_rows(move: RowMove, instruction: Instruction, dst: Pointer, src: Pointer) -> None:
    layout, dtype = move.layout, ir.as_dtype(f"uint{move.bits}")
    rows, length = layout.shape
    instruction.converge(layout.threads)
    addressing = instruction.threads % layout.threads < rows
    if move.loads:
        tiles = src.where(addressing).read(length, dtype, length * dtype.bytes).reshape(-1, rows, length)
        dst.write(_spread(layout, tiles))
    else:
        dst.where(addressing).write(_gather(instruction, layout, src.read(layout.slots, dtype)), length * dtype.bytes)
    instruction.converge(layout.threads)
