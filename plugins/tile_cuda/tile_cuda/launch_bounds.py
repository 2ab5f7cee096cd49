"""Tells ptxas how many blocks to fit on a core.

Left to itself, it saves registers by using each load before it starts the next, which can take three times as long.
So a kernel without products is offered 64 registers, which is half of a core's threads, and more if it then spills.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

_CORE_REGISTERS = 65536
_BUDGETS = (64, 80, 128, 256)
_NOTE = "/* unless it spills */"
_OFFER = re.compile(rf"__launch_bounds__\((\d+), (\d+) {re.escape(_NOTE)}\) (\w+)\(")


def offer(threads: int, registers: int = _BUDGETS[0]) -> str:
    """The arguments of `__launch_bounds__`."""
    blocks = _CORE_REGISTERS // (threads * registers)
    return f"{threads}, {blocks} {_NOTE}" if blocks > 1 else f"{threads}, 1"


def relaxed(source: str, resources: Mapping[str, Mapping[str, int]]) -> str:
    """The source with a better offer for each kernel that has spilled."""

    def better(found: re.Match[str]) -> str:
        threads, name = int(found[1]), found[3]
        spilled = resources.get(name, {}).get("spill_bytes", 0)
        if not spilled:
            return found[0]
        offered = _CORE_REGISTERS // (threads * int(found[2]))
        # A register that has spilled may be stored more than once.
        wanted = offered + math.ceil(spilled / 16)
        budget = next((each for each in _BUDGETS if each >= wanted), _BUDGETS[-1])
        return f"__launch_bounds__({offer(threads, budget)}) {name}("

    return _OFFER.sub(better, source)
