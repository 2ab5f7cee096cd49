"""Happens-before among the pipes of one block, by vector clocks, and the accesses that it must order.

Work takes effect when it is issued. No correct kernel can tell, and every pair that could is reported.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.numerics import Value

Clock = dict["Pipe", int]
"""For each pipe, how much of its work is known to be done."""


def join(clock: Clock, other: Clock) -> None:
    for pipe, time in other.items():
        if time > clock.get(pipe, 0):
            clock[pipe] = time


class Pipe:
    """One engine of one core. Even its own work is in no order until it waits for that."""

    def __init__(self, name: str) -> None:
        self.name, self.time = name, 0
        self.knows: Clock = {}

    def done(self) -> Clock:
        """What is known once all of its work so far has ended."""
        return {**self.knows, self: self.time}


class Touch(NamedTuple):
    pipe: Pipe
    time: int
    writes: bool
    elements: Value
    stmt: ir.Stmt


class History:
    """The accesses to one memory or tensor."""

    def __init__(self) -> None:
        self._touches: dict[tuple[Pipe, bool], list[Touch]] = defaultdict(list)

    def rivals(self, pipe: Pipe, writes: bool, elements: Value, in_order: bool) -> list[Touch]:
        """The earlier accesses to any of these bytes that `pipe` has not waited for. One of each pair writes."""
        found = []
        for (other, wrote), touches in self._touches.items():
            if (writes or wrote) and not (in_order and other is pipe):
                known = pipe.knows.get(other, 0)
                for touch in reversed(touches):
                    if touch.time <= known:
                        break
                    if np.shares_memory(touch.elements, elements):
                        found.append(touch)
        return found

    def record(self, touch: Touch) -> None:
        self._touches[touch.pipe, touch.writes].append(touch)
