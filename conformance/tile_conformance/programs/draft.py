"""A program while it is written: its text, its tiles, and how large their values can be."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tilelang_core import ir

_Choice = TypeVar("_Choice")
Shape = tuple[int, ...]

EXACT_UP_TO = {"float16": 2048, "float32": 2**24, "int32": 2**24, "bfloat16": 256, "int8": 127}
INPUTS = {"float16": "H", "float32": "F", "int32": "W", "bfloat16": "B", "int8": "Q"}
LARGEST_INPUT, LARGEST_INDEX = 3, 4


class Dice:
    """Turns drawn bytes into choices. Zero is the first option, so a case shrinks toward the options listed first."""

    def __init__(self, octets: bytes) -> None:
        self._octets, self._used = octets, 0

    def pick(self, options: Sequence[_Choice]) -> _Choice:
        lap, position = divmod(self._used, len(self._octets))
        self._used += 1
        return options[(self._octets[position] ^ (self._octets[position - lap] >> 1 if lap else 0)) % len(options)]

    def one_in(self, count: int) -> bool:
        return self.pick(range(count)) == count - 1


@dataclass(eq=False)
class Tile:
    name: str
    shape: Shape
    dtype: str
    memory: str
    bound: int = 0
    """No element's magnitude ever passes this."""
    is_unread: bool = False

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Limits:
    """What the target lets a program use."""

    dtypes: tuple[str, ...]
    has_lanes: bool
    threads: int
    shared_bytes: int


@dataclass
class Draft:
    limits: Limits
    sizes: Shape
    threads: int
    blocks: int
    is_tidy: bool
    """Its tensors and origins are aligned, as a chip's fastest instructions need."""
    lines: list[str] = field(default_factory=list)
    tiles: list[Tile] = field(default_factory=list)
    readable: list[Tile] = field(default_factory=list)
    """The tiles that hold defined values here."""
    outputs: list[Tile] = field(default_factory=list)
    inputs: set[str] = field(default_factory=set)
    counters: list[str] = field(default_factory=list)
    """The indices of the enclosing loops. None passes `LARGEST_INDEX`."""
    names: list[str] = field(default_factory=list)
    """The named scalars in scope."""
    is_split: bool = False
    """Only a range of the threads is here."""
    _depth: int = 0
    _growth: list[tuple[Tile, Callable[[], int]]] = field(default_factory=list)

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextlib.contextmanager
    def under(self, header: str, trips: int = 1) -> Iterator[None]:
        """A nested block, which runs at most so many times."""
        self.write(header + ":")
        first_line, first_growth, first_name = len(self.lines), len(self._growth), len(self.names)
        self._depth += 1
        yield
        if len(self.lines) == first_line:
            self.write("pass")
        self._depth -= 1
        del self.names[first_name:]
        for tile, bound in self._growth[first_growth:] * (trips - 1):
            self._raise_bound(tile, bound)

    def _raise_bound(self, tile: Tile, bound: Callable[[], int]) -> None:
        self._growth.append((tile, bound))
        tile.bound = max(tile.bound, min(bound(), 2**40))

    def grow(self, tile: Tile, bound: Callable[[], int]) -> None:
        """Records a write. The bound is asked again for each later round of a loop."""
        self._raise_bound(tile, bound)
        tile.is_unread = True
        if tile not in self.readable and tile.memory != "global":
            self.readable.append(tile)

    def allocate(self, shape: Shape, dtype: str, memory: str) -> Tile:
        if memory == "shared" and self._shared_bytes + math.prod(shape) * 4 > self.limits.shared_bytes:
            memory = "fragment"
        self.tiles.append(Tile(f"{memory[0]}{len(self.tiles)}", shape, dtype, memory))
        return self.tiles[-1]

    def output(self, shape: Shape, dtype: str, prefix: str = "Out") -> Tile:
        self.outputs.append(Tile(f"{prefix}{len(self.outputs)}", shape, dtype, "global"))
        return self.outputs[-1]

    def input(self, dtype: str) -> str:
        self.inputs.add(dtype)
        return INPUTS[dtype]

    @property
    def _shared_bytes(self) -> int:
        return sum(
            math.prod(each.shape) * ir.as_dtype(each.dtype).bytes for each in self.tiles if each.memory == "shared"
        )

    @property
    def is_exact(self) -> bool:
        return all(tile.bound <= EXACT_UP_TO[tile.dtype] for tile in (*self.tiles, *self.outputs))
