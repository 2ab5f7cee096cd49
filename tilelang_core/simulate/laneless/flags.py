"""One-bit events between the pipes of a core, and counters between cores."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

from tilelang_core import ir
from tilelang_core.simulate.laneless.order import Clock, Pipe, join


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
