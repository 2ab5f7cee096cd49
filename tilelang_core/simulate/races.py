"""Finds accesses to the same on-chip bytes that nothing orders.

A read must be ordered after the last write of each of its cells. A write must be, too, and also after every read since.
Atomic updates conflict with reads and writes, but not with one another.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.errors import SimulationError
from tilelang_core.simulate import numerics
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.order import Order

WIDEST_CELL = 16
"""In bytes: the widest access that one thread makes."""
_LONGEST_LOG = 1 << 18
"""Beyond this, it is worth sorting a log to drop what is repeated."""
Kind = Literal["reads", "writes", "updates"]


class Event(NamedTuple):
    """One statement's access to a buffer."""

    stmt: ir.Stmt
    buffer: ir.Buffer
    engine: str
    kind: Kind
    order: Order
    """That of the block whose threads made it. In a cluster, the buffer may be another block's."""


class _Log:
    """Accesses that no write has yet followed. A row each for their cells, agents and times."""

    def __init__(self) -> None:
        self._table = np.empty((3, 1024), np.int32)
        self._used = 0

    @property
    def entries(self) -> Value:
        return self._table[:, : self._used]

    def replace(self, entries: Value, spare: int = 0) -> None:
        self._used = entries.shape[1]
        if 2 * (self._used + spare) > self._table.shape[1]:
            self._table = np.empty((3, 4 * (self._used + spare)), np.int32)
        self._table[:, : self._used] = entries

    def add(self, cells: Value, agents: Value, times: Value) -> None:
        if self._used + cells.size > self._table.shape[1]:
            entries = self.entries[:, self.entries[0] >= 0]
            if entries.shape[1] > _LONGEST_LOG:
                # An agent's newest access to a cell stands for its earlier ones.
                newest_first = entries[:, ::-1]
                keys = newest_first[0].astype(np.int64) << 32 | newest_first[1]
                entries = newest_first[:, np.unique(keys, return_index=True)[1]]
            self.replace(entries, cells.size)
        added = self._table[:, self._used : self._used + cells.size].reshape(3, *cells.shape)
        added[0], added[1], added[2] = cells, agents, times
        self._used += cells.size

    def drop(self, positions: Value) -> None:
        """A dropped entry has the cell -1, until there are enough to be worth closing the gaps."""
        self._table[0, positions] = -1
        if 4 * len(positions) > self._used:
            self.replace(self.entries[:, self.entries[0] >= 0])


class History:
    """Who last wrote each cell of one memory, and who has used it since.

    Cells are as wide as the narrowest access so far, so that tiles which only move in wide pieces are cheap.
    """

    def __init__(self, size: int, block: tuple[int, ...]) -> None:
        self._block = block
        self.cell_size = WIDEST_CELL
        self._written = np.zeros((2, size // WIDEST_CELL), np.int32)
        """The agent and the time of each cell's last write."""
        self._reads, self._updates = _Log(), _Log()
        self._events: dict[int, Event] = {}
        self._visitor = np.full(size + 1, -1, np.int16)
        """Scratch: a thread of the current access for each of its cells, and -1 elsewhere."""

    def cells(self, addresses: Value, size: int) -> Value:
        """A row of cells for each address."""
        bits = int(np.bitwise_or.reduce(addresses)) | size | self.cell_size
        if (parts := self.cell_size // (bits & -bits)) > 1:
            self.cell_size //= parts
            self._written = np.repeat(self._written, parts, axis=1)
            for log in (self._reads, self._updates):
                entries = np.repeat(log.entries[:, log.entries[0] >= 0], parts, axis=1)
                entries[0] = entries[0] * parts + np.arange(entries.shape[1]) % parts
                log.replace(entries)
        return (addresses // self.cell_size)[:, None] + np.arange(size // self.cell_size)

    def forget(self, clock: Value) -> None:
        """Drops the accesses that every thread now knows to be finished."""
        for log in (self._reads, self._updates):
            cells, agents, times = log.entries
            log.replace(log.entries[:, (cells >= 0) & (clock[agents] < times)])

    def read(self, event: Event, cells: Value, threads: Value, agents: Value) -> None:
        """Records a read, or an atomic update."""
        time = self._begin(event)
        self._follow_writes(event, cells, threads)
        rivals, own = (self._updates, self._reads) if event.kind == "reads" else (self._reads, self._updates)
        self._follow_log(event, rivals, cells, threads)
        own.add(cells, agents[:, None], time)

    def write(self, event: Event, cells: Value, threads: Value, agents: Value, old: Value, new: Value) -> None:
        """`old` and `new` are the bytes of the cells. Threads may write one value to one cell with one statement."""
        time = self._begin(event)
        repeats = self._follow_writes(event, cells, threads, old, new)
        self._reads.drop(self._follow_log(event, self._reads, cells, threads))
        if repeats is None:
            self._updates.drop(self._follow_log(event, self._updates, cells, threads))
        else:
            self._updates.add(cells[repeats], *self._written[:, cells[repeats]])
        self._written[0, cells], self._written[1, cells] = agents[:, None], time
        if (shadowed := self._written[0][cells] != agents[:, None]).any():
            self._updates.add(cells[shadowed], np.broadcast_to(agents[:, None], cells.shape)[shadowed], time)

    def _begin(self, event: Event) -> int:
        time = event.order.tick()
        self._events[time] = event
        return time

    def _follow_writes(self, event: Event, cells: Value, threads: Value, old: Value = None, new: Value = None) -> Value:
        """Returns where a write repeats an unordered one of the same statement, if anywhere."""
        agents, times = self._written[0][cells], self._written[1][cells]
        late = event.order.unordered(threads[:, None], event.order.visible_to(event.engine, agents), times)
        if event.order.keeps_order(event.engine):
            late &= agents != event.order.agent(event.engine, threads[:, None])
        if not late.any():
            return None
        racing = late
        if old is not None and not isinstance(event.stmt, ir.Call):
            same = [time for time in np.unique(times[late]).tolist() if self._events[time].stmt is event.stmt]
            racing = late & ~(np.isin(times, same) & (old == new).reshape(*cells.shape, -1).all(axis=2))
        if racing.any():
            row, column = np.argwhere(racing)[0]
            raise self._race(event, cells[row, column], threads[row], agents[row, column], times[row, column])
        return late

    def _follow_log(self, event: Event, log: _Log, cells: Value, threads: Value) -> Value:
        """Checks the logged accesses to `cells`, and returns their positions in the log."""
        if not log.entries.size:
            return np.empty(0, np.intp)
        self._visitor[cells] = threads[:, None]
        positions = np.flatnonzero(self._visitor[log.entries[0]] >= 0)
        is_shared = positions.size and (self._visitor[cells] != threads[:, None]).any()
        self._visitor[cells] = -1
        if positions.size:
            logged, agents, times = log.entries[:, positions]
            asked = event.order.visible_to(event.engine, agents)
            for rows in numerics.turns(cells[:, 0]) if is_shared else [slice(None)]:
                self._visitor[cells[rows]] = threads[rows, None]
                visitors = self._visitor[logged]
                self._visitor[cells[rows]] = -1
                late = (visitors >= 0) & event.order.unordered(visitors, asked, times)
                if event.order.keeps_order(event.engine):
                    late &= agents != event.order.agent(event.engine, visitors)
                if late.any():
                    first = np.argmax(late)
                    raise self._race(event, logged[first], visitors[first], agents[first], times[first])
        return positions

    def _race(self, event: Event, cell: int, thread: int, agent: int, time: int) -> SimulationError:
        place = f"byte {cell * self.cell_size} of {event.buffer.memory} memory"
        if event.order.block != self._block:
            place += f" in block {self._block}"
        return race(place, event, thread, self._events[int(time)], agent, time)


def race(place: str, event: Event, thread: int, earlier: Event, agent: int, time: int) -> SimulationError:
    """The error for a thread's access, which is not ordered after the one that `agent` made at `time`."""
    order = event.order
    other = earlier.order.thread_of(agent)
    if not order.unordered(np.array([thread]), np.array([agent]), time).any():
        missing = f"no fence makes that visible to {event.engine}"
    elif other is None:
        missing = "nothing awaits that copy's signal"
    elif earlier.order.finished(earlier.engine, other) < time:
        missing = f"thread {other} has not waited for {earlier.engine}"
    else:
        missing = "no barrier or signal orders the two"
    names = dict.fromkeys(access.buffer.storage.name for access in (event, earlier))
    buffers = " and ".join(names)
    if len(names) > 1:
        buffers += ", which reuse the same bytes"
    accesses = f"{describe(event, thread)} at {place} after {describe(earlier, other)}"
    if earlier.order is not order:
        accesses += f" from block {earlier.order.block}"
    cause = f"race on {buffers}, in block {order.block}: {accesses}, and {missing}."
    return SimulationError(cause + both_lines(earlier.stmt, event.stmt), event.stmt.span)


def describe(event: Event, thread: int | None) -> str:
    who = f"thread {thread}" if thread is not None else "a copy"
    return f"{who} {event.kind} {event.buffer.storage.name} (engine {event.engine})"


def both_lines(earlier: ir.Stmt, later: ir.Stmt) -> str:
    """What goes between an error's cause and the line that it points at."""
    if earlier.span is None:
        return ""
    text = f"\nThe earlier access:\n{earlier.span.quote()}"
    return text if later.span is None else f"{text}\nThe later one:"
