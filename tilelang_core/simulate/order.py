"""Happens-before for one block, as vector clocks.

Every access has a time and an agent: one thread's work on one engine, or the copies that report to one slot of a
channel. A thread's clock gives, for each agent, the time up to which it knows that agent's accesses to be finished.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilelang_core.plugin.chip import Chip
from tilelang_core.simulate.numerics import Value

_ALWAYS = np.iinfo(np.int32).max
_GROUPS = 64
"""How many committed groups are told apart. A wait that leaves more than this pending waits for nothing."""


class Order:
    def __init__(self, chip: Chip, threads: int, slots: int) -> None:
        self.now = 0
        self._threads = threads
        # Agents come in planes of one for each thread: a plane for each engine, and one for each fence after it.
        self._planes = {engine.name: plane for plane, engine in enumerate(chip.engines)}
        rules = [(chip.engine(r.first).name, chip.engine(r.then).name, r.fence) for r in chip.sync_rules if r.fence]
        fences = dict.fromkeys((first, fence) for first, _, fence in rules)
        self._fences = {fence: len(self._planes) + number for number, fence in enumerate(fences)}
        planes = len(self._planes) + len(self._fences)
        self._first_of_planes = np.arange(planes)[:, None] * threads
        self.first_slot = planes * threads
        self.agents = self.first_slot + slots
        self._owner = np.concatenate([np.tile(np.arange(threads), planes), np.full(slots, -1)])
        self._own = np.zeros(self.agents, np.int32)
        """What each agent's own thread knows of it."""
        for engine in chip.engines:
            self._own[self.agent(engine.name, np.arange(threads))] = _ALWAYS * (engine.completion == "immediate")
        self._fenced: dict[str, Value] = {}
        for first, then, fence in rules:
            agents = self._fenced.setdefault(then, np.arange(self.agents))
            agents[self.agent(first, np.arange(threads))] = self._fences[first, fence] * threads + np.arange(threads)
        self._groups: dict[str, Value] = {}
        # Threads that have met have equal clocks, so they share a row.
        self._rows, self._used = np.zeros((32, self.agents), np.int32), 1
        self._row_of = np.zeros(threads, np.intp)

    def tick(self) -> int:
        self.now += 1
        return self.now

    def agent(self, engine: str, threads: Value) -> Value:
        return self._planes[engine] * self._threads + threads

    def thread_of(self, agent: int) -> int | None:
        return int(self._owner[agent]) if agent < self.first_slot else None

    def visible_to(self, engine: str, agents: Value) -> Value:
        """The agents to ask about accesses that `engine` is to follow: the fences after them, where it needs one."""
        return self._fenced[engine][agents] if engine in self._fenced else agents

    def unordered(self, threads: Value, agents: Value, times: Value) -> Value:
        """Where a thread does not know that an agent has finished what it began at a time."""
        late = self._rows.reshape(-1)[self._row_of[threads] * self.agents + agents] < times
        if late.any():
            late &= (self._owner[agents] != threads) | (self._own[agents] < times)
        return late

    def finished(self, engine: str, threads: Value) -> Value:
        """The time up to which each thread has waited for its own work on `engine`."""
        return self._own[self.agent(engine, threads)]

    def commit(self, engine: str, threads: Value) -> None:
        groups = self._groups.setdefault(engine, np.zeros((_GROUPS, self._threads), np.int32))
        groups[1:, threads] = groups[:-1, threads]
        groups[0, threads] = self.now

    def wait(self, engine: str, threads: Value, pending: int) -> None:
        if engine in self._groups and pending < _GROUPS:
            agents = self.agent(engine, threads)
            self._own[agents] = np.maximum(self._own[agents], self._groups[engine][pending, threads])
            self.tick()

    def fence(self, name: str, threads: Value) -> None:
        for (engine, fence), plane in self._fences.items():
            if fence == name:
                self._own[plane * self._threads + threads] = np.minimum(self.finished(engine, threads), self.now)
        self.tick()

    def release(self, threads: Value, engines: Iterable[str] = ()) -> Value:
        """A clock of all that these threads know. All their work on `engines` counts as finished too."""
        rows = self._row_of[threads]
        clock = self._rows[rows[0]].copy() if (rows == rows[0]).all() else self._rows[np.unique(rows)].max(axis=0)
        agents = self._first_of_planes + threads
        clock[agents] = np.maximum(clock[agents], np.minimum(self._own[agents], self.now))
        for engine in engines:
            clock[self.agent(engine, threads)] = self.now
        return clock

    def acquire(self, threads: Value, clock: Value) -> None:
        rows, group = np.unique(self._row_of[threads], return_inverse=True)
        self._assign(threads, group, np.maximum(self._rows[rows], clock))
        self.tick()

    def meet(self, threads: Value) -> Value:
        clock = self.release(threads)
        self._assign(threads, 0, clock[None])
        return clock

    def meet_in_groups(self, groups: Value) -> None:
        """The threads in each row of `groups` meet."""
        rows = self._row_of[groups]
        if (rows != rows[:, :1]).any():
            for threads in groups:
                self.meet(threads)
            return
        clocks, group = self._rows[rows[:, 0]], np.arange(len(groups))[:, None]
        agents = self._first_of_planes[:, None] + groups
        clocks[group, agents] = np.maximum(clocks[group, agents], np.minimum(self._own[agents], self.now))
        self._assign(groups, group, clocks)

    def _assign(self, threads: Value, group: Value, clocks: Value) -> None:
        if self._used + len(clocks) > len(self._rows):
            live, self._row_of = np.unique(self._row_of, return_inverse=True)
            kept, self._used = self._rows[live], len(live)
            if 4 * (self._used + len(clocks)) > len(self._rows):
                self._rows = np.empty((8 * (self._used + len(clocks)), self.agents), np.int32)
            self._rows[: self._used] = kept
        self._rows[self._used : self._used + len(clocks)] = clocks
        self._row_of[threads] = self._used + group
        self._used += len(clocks)
