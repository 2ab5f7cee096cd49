"""Happens-before, as vector clocks.

Every access has a time and an agent: one thread's work on one engine, or the copies that report to one slot of a
channel. A thread's clock gives, for each agent, the time up to which it knows that agent's accesses to be finished.

The blocks of a cluster share one time and one numbering of agents, so that a clock can pass from one to another.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilelang_core.plugin.chip import Chip
from tilelang_core.simulate.numerics import Value

_ALWAYS = np.iinfo(np.int32).max
_GROUPS = 64
"""How many committed groups are told apart. A wait that leaves more than this pending waits for nothing."""
_FIRST_CLOCKS = 32
"""Room for different clocks at the start. It grows as needed."""


class Agents:
    """The numbers of a cluster's agents, and its time.

    Each block has a plane of agents for each engine and for each fence after an engine, with one for each thread.
    The slots of its channels follow those.
    """

    def __init__(self, chip: Chip, threads: int, slots: int, blocks: int) -> None:
        self.now = 0
        self.threads = threads
        self.engines = {engine.name: plane for plane, engine in enumerate(chip.engines)}
        """The plane of each engine."""
        self.immediate = [engine.name for engine in chip.engines if engine.completion == "immediate"]
        self.in_order = {rule.first for rule in chip.sync_rules if rule.in_order and rule.first == rule.then}
        """The engines that keep their own updates of an accumulator in order."""
        rules = [(chip.engine(r.first).name, chip.engine(r.then).name, r.fence) for r in chip.sync_rules if r.fence]
        self.fences: dict[tuple[str, str | None], int] = {}
        """The plane of each engine's accesses that a fence has followed."""
        for first, _, fence in rules:
            self.fences.setdefault((first, fence), len(self.engines) + len(self.fences))
        self.planes = len(self.engines) + len(self.fences)
        self.per_block = self.planes * threads + slots
        self.count = self.per_block * blocks

        self.fenced: dict[str, Value] = {}
        """For an engine that needs fences: the agent to ask in place of each."""
        everyone = np.arange(blocks)[:, None] * self.per_block + np.arange(threads)
        for first, then, fence in rules:
            asked = self.fenced.setdefault(then, np.arange(self.count))
            asked[everyone + self.engines[first] * threads] = everyone + self.fences[first, fence] * threads


class Order:
    """What the threads of one block know."""

    def __init__(self, agents: Agents, block: tuple[int, ...], rank: int) -> None:
        self._agents = agents
        self.block = block
        self._first = rank * agents.per_block
        self._first_of_planes = self._first + np.arange(agents.planes)[:, None] * agents.threads
        self.first_slot = self._first + agents.planes * agents.threads
        """The agent of the first slot of the block's first channel."""
        self.agents = agents.count

        threads = np.arange(agents.threads)
        self._owner = np.full(self.agents, -1)
        """The thread that each agent belongs to, if it is one of this block's."""
        self._owner[self._first_of_planes + threads] = threads
        self._own = np.zeros(self.agents, np.int32)
        """What each agent's own thread knows of it."""
        for engine in agents.immediate:
            self._own[self.agent(engine, threads)] = _ALWAYS
        self._groups: dict[str, Value] = {}
        """For each engine, when each thread committed its groups, newest first."""

        # Threads that have met have equal clocks, so they share a row.
        self._rows = np.zeros((_FIRST_CLOCKS, self.agents), np.int32)
        self._used = 1
        self._row_of = np.zeros(agents.threads, np.intp)

    @property
    def now(self) -> int:
        return self._agents.now

    def tick(self) -> int:
        self._agents.now += 1
        return self._agents.now

    def agent(self, engine: str, threads: Value) -> Value:
        return self._first + self._agents.engines[engine] * self._agents.threads + threads

    def thread_of(self, agent: int) -> int | None:
        """`None` for the copies that report to a slot."""
        return int(self._owner[agent]) if self._owner[agent] >= 0 else None

    def visible_to(self, engine: str, agents: Value) -> Value:
        """The agents to ask about accesses that `engine` is to follow: the fences after them, where it needs one."""
        fenced = self._agents.fenced
        return fenced[engine][agents] if engine in fenced else agents

    def keeps_order(self, engine: str) -> bool:
        return engine in self._agents.in_order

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
        groups = self._groups.setdefault(engine, np.zeros((_GROUPS, self._agents.threads), np.int32))
        groups[1:, threads] = groups[:-1, threads]
        groups[0, threads] = self.now

    def wait(self, engine: str, threads: Value, pending: int) -> None:
        if engine in self._groups and pending < _GROUPS:
            agents = self.agent(engine, threads)
            self._own[agents] = np.maximum(self._own[agents], self._groups[engine][pending, threads])
            self.tick()

    def fence(self, name: str, threads: Value) -> None:
        for (engine, fence), plane in self._agents.fences.items():
            if fence == name:
                agents = self._first_of_planes[plane] + threads
                self._own[agents] = np.minimum(self.finished(engine, threads), self.now)
        self.tick()

    def release(self, threads: Value, engines: Iterable[str] = ()) -> Value:
        """A clock of all that these threads know. All their work on `engines` counts as finished too."""
        rows = self._row_of[threads]
        clock = self._rows[rows[0]].copy() if (rows == rows[0]).all() else self._rows[np.unique(rows)].max(axis=0)
        agents = self._first_of_planes + threads
        clock[agents] = np.maximum(clock[agents], np.minimum(self._own[agents], self.now))
        for engine in engines:
            clock[self.agent(engine, threads)] = self.now
            for (first, _), plane in self._agents.fences.items():
                if first == engine:  # No thread is there to fence such work, so those who wait for it do.
                    clock[self._first_of_planes[plane] + threads] = self.now
        return clock

    def acquire(self, threads: Value, clock: Value) -> None:
        """These threads learn all that `clock` knows."""
        rows, group = np.unique(self._row_of[threads], return_inverse=True)
        self._assign(threads, group, np.maximum(self._rows[rows], clock))
        self.tick()

    def meet(self, threads: Value) -> Value:
        """Each of these threads learns all that the others know. Returns their common clock."""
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
        """Gives each thread the one of `clocks` that `group` says. Unused rows are dropped when room runs out."""
        if self._used + len(clocks) > len(self._rows):
            live, self._row_of = np.unique(self._row_of, return_inverse=True)
            kept, self._used = self._rows[live], len(live)
            if 4 * (self._used + len(clocks)) > len(self._rows):
                self._rows = np.empty((8 * (self._used + len(clocks)), self.agents), np.int32)
            self._rows[: self._used] = kept
        self._rows[self._used : self._used + len(clocks)] = clocks
        self._row_of[threads] = self._used + group
        self._used += len(clocks)
