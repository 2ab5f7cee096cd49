"""Happens-before among the pipes of one block, by vector clocks, and the accesses that it must order.

Work takes effect when it is issued. No correct kernel can tell, and every pair that could is reported.
"""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.host_memory import address_of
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


@dataclass
class Event:
    setter: ir.Stmt | None = None
    clock: Clock = field(default_factory=dict)
    cleared: int = 0
    """The time of its last wait, on the receiving pipe."""


Events = defaultdict[tuple[Pipe, Pipe, int], Event]


class Counter:
    """Goes up, on each core that it reaches, when all of `senders` have posted once more."""

    def __init__(self, senders: int) -> None:
        self._senders = senders
        self._posts: dict[object, deque[Clock]] = defaultdict(deque)

    def post(self, sender: object, clock: Clock) -> Clock | None:
        """What is known at the rise that this post completes, if it does."""
        self._posts[sender].append(clock)
        if sum(map(bool, self._posts.values())) < self._senders:
            return None
        known: Clock = {}
        for posts in self._posts.values():
            join(known, posts.popleft())
        return known

    @property
    def is_balanced(self) -> bool:
        return not any(self._posts.values())


class Touch(NamedTuple):
    pipe: Pipe
    time: int
    writes: bool
    elements: Value
    stmt: ir.Stmt


class History:
    """The accesses to one memory or tensor."""

    def __init__(self) -> None:
        self._touches: dict[tuple[Pipe, bool], list[tuple[int, int, Touch]]] = defaultdict(list)

    def rivals(self, pipe: Pipe, writes: bool, elements: Value, in_order: bool) -> list[Touch]:
        """The earlier accesses to any of these bytes that `pipe` has not waited for. One of each pair writes."""
        found = []
        for (other, wrote), touches in self._touches.items():
            known = pipe.knows.get(other, 0)
            if (writes or wrote) and touches[-1][2].time > known and not (in_order and other is pipe):
                low, high = _bounds(elements)
                unordered = touches[bisect.bisect(touches, known, key=lambda entry: entry[2].time) :]
                near = [touch for first, end, touch in unordered if first < high and low < end]
                found += [touch for touch in near if np.shares_memory(touch.elements, elements)]
        return found

    def record(self, touch: Touch) -> None:
        self._touches[touch.pipe, touch.writes].append((*_bounds(touch.elements), touch))


def _bounds(elements: Value) -> tuple[int, int]:
    first = address_of(elements)
    reach = sum((size - 1) * step for size, step in zip(elements.shape, elements.strides, strict=True))
    return first, first + reach + elements.itemsize
