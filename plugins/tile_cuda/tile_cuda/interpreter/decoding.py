"""What a decoder sees of one instruction: its modifiers, and readers and writers for its operands."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile_cuda.interpreter import formats, syntax
from tile_cuda.interpreter.formats import TYPES, Array
from tile_cuda.interpreter.spaces import SPACES, WINDOWS
from tile_cuda.interpreter.state import ALL_LANES, LANES, RANK_SHIFT, Fault, Wait, Warp
from tilelang_core.errors import UnsupportedError

Reader = Callable[[Warp], Array]
Writer = Callable[[Warp, Array], None]
Step = Callable[[Warp], Wait | None]


@dataclass(frozen=True, slots=True)
class Symbol:
    space: str
    place: int
    """A register's number, or a variable's address."""
    bits: int = 0


def _special_registers() -> dict[str, Callable[[Warp], Any]]:
    vectors: dict[str, Callable[[Warp], Any]] = {
        "tid": lambda warp: np.unravel_index(
            warp.threads % math.prod(warp.block.grid.threads), warp.block.grid.threads, order="F"
        ),
        "ntid": lambda warp: warp.block.grid.threads,
        "ctaid": lambda warp: warp.block.index,
        "nctaid": lambda warp: warp.block.grid.blocks,
        "clusterid": lambda warp: warp.block.cluster.index,
        "nclusterid": lambda warp: np.floor_divide(warp.block.grid.blocks, warp.block.grid.cluster),
        "cluster_ctaid": lambda warp: warp.block.within,
        "cluster_nctaid": lambda warp: warp.block.grid.cluster,
    }

    readings = itertools.count(1)  # Time is the order in which the clocks are read.

    def component(vector: Callable[[Warp], Any], axis: int) -> Callable[[Warp], Any]:
        return lambda warp: vector(warp)[axis]

    return {
        **{f"%{name}.{'xyz'[axis]}": component(vector, axis) for name, vector in vectors.items() for axis in range(3)},
        "%laneid": lambda warp: LANES,
        "%lanemask_lt": lambda warp: (1 << LANES) - 1,
        "%cluster_ctarank": lambda warp: warp.block.rank,
        "%cluster_nctarank": lambda warp: len(warp.block.cluster.blocks),
        "%dynamic_smem_size": lambda warp: warp.block.grid.dynamic_shared_bytes,
        "%envreg1": lambda warp: warp.block.grid.workspace >> 32,
        "%envreg2": lambda warp: warp.block.grid.workspace % 2**32,
        "%clock": lambda warp: next(readings) % 2**32,
        "%globaltimer": lambda warp: next(readings),
        "WARP_SZ": lambda warp: 32,
    }


_SPECIAL = _special_registers()


class Instruction:
    """A decoder takes the modifiers that it implements. Any that it leaves make the instruction unknown."""

    def __init__(self, statement: syntax.Statement, symbols: Mapping[str, Symbol]) -> None:
        self.statement, self.symbols = statement, symbols
        self.operands = statement.operands
        words = statement.opcode.split(".")
        self.name = ""
        self.types = [word for word in words if word in TYPES]
        self.modifiers = [word for word in words if word not in TYPES]
        self.members: Callable[[Warp], int] | None = None
        """The lanes that must all be at this instruction before it runs."""
        self.polls = False
        """It may be spinning on what another warp will do."""

    @property
    def type(self) -> str:
        if not self.types:
            raise self.unknown()
        return self.types[-1]

    def unknown(self, part: str = "") -> UnsupportedError:
        what = f"{part} in " if part else ""
        statement = self.statement
        return UnsupportedError(
            f"the PTX interpreter does not know {what}`{statement.opcode}` (line {statement.line}: {statement.text})"
        )

    def take(self, *options: str) -> str:
        """Removes and returns the first modifier that is one of the options, or returns ''."""
        found = next((word for word in self.modifiers if word in options), "")
        if found:
            self.modifiers.remove(found)
        return found

    def take_matching(self, pattern: str) -> re.Match[str]:
        for word in self.modifiers:
            if match := re.fullmatch(pattern, word):
                self.modifiers.remove(word)
                return match
        raise self.unknown()

    def ignore(self, *options: str) -> None:
        self.modifiers = [word for word in self.modifiers if word not in options]

    def ignore_ordering(self) -> None:
        """Memory here is sequentially consistent, and has no caches."""
        self.ignore("weak", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys")
        self.modifiers = [word for word in self.modifiers if not word.startswith(("L1::", "L2::"))]

    def space(self) -> str:
        return SPACES.get(self.take(*SPACES), "generic")

    def needs_whole_warp(self) -> None:
        self.ignore("sync", "aligned")
        self.members = lambda warp: ALL_LANES

    def needs_members(self, operand: str) -> Reader:
        """For a `.sync` instruction with a mask of lanes. Returns the mask's reader."""
        self.ignore("sync")
        read = self.reader(operand, "b32")
        self.members = lambda warp: int(np.bitwise_or.reduce(read(warp)[warp.active.numbers]))
        return read

    def elements(self, operand: str) -> list[str]:
        """Those of a vector or a list. Anything else is its own only element."""
        return syntax.split(operand[1:-1]) if operand[0] in "{([" else [operand]

    def number(self, operand: str) -> int:
        value = formats.literal(operand, TYPES["s64"])
        if value is None:
            raise self.unknown(f"the operand {operand}, which is no number,")
        return int(value[0])

    def reader(self, operand: str, kind: str) -> Reader:
        """Gives 32 values of that type, of which those of inactive lanes may be anything."""
        dtype = TYPES[kind]
        if operand.startswith("!"):
            positive = self.reader(operand[1:], kind)
            return lambda warp: ~positive(warp)
        if operand in _SPECIAL:
            special = _SPECIAL[operand]
            return lambda warp: np.full(32, special(warp)).astype(dtype)
        if symbol := self.symbols.get(operand):
            return self._symbol_reader(symbol, dtype)
        value = formats.literal(operand, dtype)
        if value is None:
            raise self.unknown(f"the operand {operand}")
        constant = value.repeat(32)
        return lambda warp: constant

    def _symbol_reader(self, symbol: Symbol, dtype: np.dtype[Any]) -> Reader:
        place = symbol.place
        if symbol.space != "reg":
            is_shared = symbol.space == "shared"
            return lambda warp: np.full(32, place + (warp.block.rank << RANK_SHIFT if is_shared else 0)).astype(dtype)
        held = formats.unsigned(symbol.bits)
        if held == dtype:
            return lambda warp: warp.registers[place]
        if held.itemsize == dtype.itemsize:
            return lambda warp: warp.registers[place].view(dtype)
        word = formats.unsigned(8 * dtype.itemsize)
        return lambda warp: warp.registers[place].astype(word).view(dtype)

    def readers(self, operand: str, kind: str) -> list[Reader]:
        return [self.reader(element, kind) for element in self.elements(operand)]

    def uniform(self, operand: str, kind: str) -> Callable[[Warp], int]:
        """Reads an operand on which the active lanes must agree."""
        read = self.reader(operand, kind)

        def read_once(warp: Warp) -> int:
            values = read(warp)[warp.active.numbers]
            if (values != values[0]).any():
                raise Fault(f"the lanes of a warp differ in {operand}")
            return int(values[0])

        return read_once

    def address(self, operand: str, space: str) -> Reader:
        base, _, offset = operand.strip("[] ").replace(" ", "").partition("+")
        read = self.reader(base, "s64")
        shift = self.number(offset or "0")
        if space == "generic" and base in self.symbols:
            shift += WINDOWS.get(self.symbols[base].space, 0)
        return (lambda warp: read(warp) + shift) if shift else read

    def writer(self, operand: str) -> Writer:
        """Sets a register in the active lanes. A narrower integer is extended as its own type asks."""
        if operand in ("_", ""):
            return lambda warp, values: None
        symbol = self.symbols.get(operand)
        if symbol is None or symbol.space != "reg":
            raise self.unknown(f"the register {operand}")
        place, held = symbol.place, formats.unsigned(symbol.bits)

        def write(warp: Warp, values: Array) -> None:
            if values.itemsize == held.itemsize:
                values = values.view(held)
            elif values.dtype.kind in "iub":
                values = values.astype(held)
            else:
                values = values.view(f"u{values.itemsize}").astype(held)
            active = warp.active
            warp.registers[place] = values if active.are_all else np.where(active.mask, values, warp.registers[place])

        return write

    def writers(self, operand: str) -> list[Writer]:
        return [self.writer(element) for element in self.elements(operand)]

    def computes(self, function: Callable[..., Array], *kinds: str) -> Step:
        """Sets the first operand to a function of the others. Unless `kinds` are given, they have the last type."""
        write = self.writer(self.operands[0])
        sources = self.operands[1:]
        if kinds and len(kinds) != len(sources):
            raise self.unknown(f"{len(sources)} sources")
        reads = [self.reader(*each) for each in zip(sources, kinds or [self.type] * len(sources), strict=True)]
        return lambda warp: write(warp, function(*[read(warp) for read in reads]))


Decoder = Callable[[Instruction], Step]
Table = dict[str, Decoder]
"""Decoders by the words that their opcodes start with."""
