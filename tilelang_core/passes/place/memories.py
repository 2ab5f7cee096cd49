"""The graph of a chip's memories, which says by what way a value gets to where an instruction wants it.

Its edges are the chip's copy instructions. Besides those, a `Parallel` loop can move a value between any two memories
that are `within_reach`. For example:

    with lanes       [global, shared, fragment]      fragment <-> accumulators
    without lanes    [global, workbench]      global -> buffer -> operand      accumulator -> global
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.plugin.chip import Chip, CopyInstruction, MatrixOperand


def within_reach(chip: Chip) -> tuple[str, ...]:
    """The memories that elementwise work can read and write."""
    if chip.elementwise_memory and not chip.lanes:
        return ir.GLOBAL, chip.elementwise_memory
    return ir.GLOBAL, ir.SHARED, ir.FRAGMENT


def sources(chip: Chip, memory: str) -> list[str]:
    """The memories from which an instruction copies to `memory`, the best first."""
    return [copy.source for copy in chip.copy_instructions if copy.destination == memory]


def mover(chip: Chip, source: str, destination: str) -> CopyInstruction | None:
    """The instruction with which threads move a fragment to a memory out of their reach, or back."""
    rows = (each for each in chip.copy_instructions if each.registers)
    return next((each for each in rows if (each.source, each.destination) == (source, destination)), None)


def copy(chip: Chip, src: ir.Region, dst: ir.Region) -> ir.Copy:
    """It has its instruction already if that decides the layout of a fragment."""
    found = mover(chip, src.buffer.memory, dst.buffer.memory)
    return ir.Copy(src, dst, found.name, engine=found.engine) if found else ir.Copy(src, dst)


def way_to(chip: Chip, memory: str) -> list[str]:
    """The memories in which a tensor's value stops on its way to `memory`, which is the last of them."""
    previous = sources(chip, memory)
    if memory in within_reach(chip) or ir.GLOBAL in previous or not previous:
        return [memory]
    return [*way_to(chip, previous[0]), memory]


def entrance(chip: Chip, memory: str) -> str:
    """The memory in which a load on its way to `memory` lands."""
    return way_to(chip, memory)[0]


def stops(chip: Chip, memory: str, operand: MatrixOperand) -> list[str]:
    """The memories to which a value in `memory` must be copied, one after another, to become this operand."""
    if memory in operand.memories:
        return []
    way = way_to(chip, operand.memories[0])
    return way[way.index(memory) + 1 :] if memory in way else way
