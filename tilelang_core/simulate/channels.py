"""Signals between engines: each slot counts arrivals and bytes, and hands on what its senders knew."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilelang_core import ir
from tilelang_core.errors import Span
from tilelang_core.ir import explicit
from tilelang_core.simulate.interpreter import Split
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.memories import Pointer
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.scheduler import Task

if TYPE_CHECKING:
    from tilelang_core.simulate.machine import Core

_STATE_BYTES = 8
"""Of each slot, where a chip keeps its channels in memory."""


@dataclass
class Slot:
    channel: ir.Channel
    number: int
    agent: int
    """It stands for all the copies that report here."""
    gathered: Value
    """The clock of all that has arrived."""
    released: Value
    """`gathered`, as it was when the last phase completed."""
    phases: int = 0
    arrivals: int = 0
    bytes_due: int = 0
    """Announced, less landed. Bytes may land first."""
    passed: list[tuple[Value, int, ir.Stmt]] = field(default_factory=list)
    """Who has awaited the last phase, when and where."""

    last_signal: Span | None = None

    def __str__(self) -> str:
        if self.channel.counts:
            return f"the barrier {self.channel.label}[{self.number}]"
        return f"slot {self.number} of channel {self.channel.name}"

    @property
    def count(self) -> int:
        """The arrivals that end a phase."""
        return self.channel.counts[self.number] if self.channel.counts else self.channel.arrivals

    def progress(self) -> str:
        """How far its phase has come."""
        text = f"has {self.arrivals} of {self.count} signals"
        if self.bytes_due:
            text += f" and {abs(self.bytes_due)} bytes {'fewer' if self.bytes_due > 0 else 'more'} than announced"
        if self.channel.counts and self.channel.state:
            text += f" in phase {self.phases}; its count is set at {self.channel.state.span}"
            text += f", and it was last signalled at {self.last_signal}" if self.last_signal else ""
        return text


class Channels:
    """One block's channels. A `sender` below is the block that acts on them, which may be another of the cluster."""

    def __init__(self, core: Core, channels: list[ir.Channel]) -> None:
        self._core = core
        agents = itertools.count(core.order.first_slot)
        blank = np.zeros(core.order.agents, np.int32)
        self._slots: dict[ir.Channel, list[Slot]] = {}
        for channel in channels:
            self._slots[channel] = [Slot(channel, at, next(agents), blank, blank) for at in range(channel.ring.slots)]

    def open(self, stmt: ir.Open, lanes: Lanes) -> None:
        for channel in stmt.channels:
            for slot in self._slots[channel]:
                slot.phases = slot.arrivals = slot.bytes_due = 0
                if state := self._state(slot, self._core, lanes.threads):
                    state.write(np.zeros((len(lanes), _STATE_BYTES), np.uint8), _STATE_BYTES)
        self._core.cluster.note_opening(self._core, lanes.threads)

    def signal(self, stmt: ir.Signal, lanes: Lanes) -> None:
        core = self._core
        when = core.evaluate(stmt.when, lanes)
        if not when.any():
            return
        if not when.all():
            lanes = lanes.where(when)
        for number, part in lanes.by(core.evaluate(stmt.slot, lanes)):
            if stmt.rank is not None:
                for rank, sending in part.by(core.evaluate(stmt.rank, part)):
                    core.cluster.block(rank, core).channels._arrive(stmt, number, core, sending.threads)
                continue
            for receiver in core.cluster.blocks if stmt.channel.remote else [core]:
                receiver.channels._arrive(stmt, number, core, part.threads)

    def expect(self, stmt: explicit.Expect, lanes: Lanes) -> None:
        core = self._core
        for number, part in lanes.by(core.evaluate(stmt.slot, lanes)):
            owner = core.cluster.block(0, core).channels if stmt.in_first_block else self
            slot = owner._use(stmt.channel, number, core, part.threads)
            slot.bytes_due += int(part.each(core.evaluate(stmt.bytes, part)).sum())
            owner._complete_if_due(slot, core)

    def wait(self, stmt: ir.Await, lanes: Lanes) -> Task:
        number, phase = self._core.evaluate_all((stmt.slot, stmt.phase), lanes)
        waits = {self._wait(stmt, *divmod(key, 2), part): part for key, part in lanes.by(number * 2 + phase % 2)}
        return Split(waits) if len(waits) > 1 else next(iter(waits))

    def _wait(self, stmt: ir.Await, number: int, phase: int, lanes: Lanes) -> Task:
        core = self._core
        slot = self._use(stmt.channel, number, core, lanes.threads)
        while slot.phases % 2 == phase:
            yield core.stall(stmt, lanes, f"awaiting {slot}, which {slot.progress()}")
        core.order.acquire(lanes.threads, slot.released)
        slot.passed.append((lanes.threads, core.order.now, stmt))
        core.grid.progress += 1

    def slot_at(self, pointer: Pointer) -> Slot:
        """The slot whose state a copy names as the place to report to."""
        for channel in self._slots:
            if channel.state is not None and channel.state.storage is pointer.buffer.storage:
                number = (int(pointer.addresses[0]) - self._core.origins[channel.state.storage]) // _STATE_BYTES
                return self._use(channel, number, pointer.core, pointer.threads)
        pointer.fail(0, "a copy reports to {}, which is not the state of a channel")

    def deliver(self, slot: Slot, size: int, sender: Core) -> None:
        """So many bytes of a copy have landed."""
        slot.bytes_due -= size
        self._complete_if_due(slot, sender)

    def _state(self, slot: Slot, sender: Core, threads: Value) -> Pointer | None:
        state = slot.channel.state
        if state is None:
            return None
        address = self._core.origins[state.storage] + slot.number * _STATE_BYTES
        return Pointer(sender, state, threads, np.full(len(threads), address), bulk=True).in_block(self._core.rank)

    def _use(self, channel: ir.Channel, number: int, sender: Core, threads: Value) -> Slot:
        """Using a slot reads its state, which must be initialised and not overlap anything alive."""
        if not 0 <= number < channel.ring.slots:
            sender.fail(f"out-of-bounds access to channel {channel.label}: slot {number} of {channel.ring.slots}")
        slot = self._slots[channel][number]
        if state := self._state(slot, sender, threads[self._is_first_of_warp(threads)]):
            with sender.issuing():
                state.read(1, ir.UINT64)
        return slot

    def _is_first_of_warp(self, threads: Value) -> Value:
        return np.diff(threads // self._core.warp_size, prepend=-1) > 0

    def _arrive(self, stmt: ir.Signal, number: int, sender: Core, threads: Value) -> None:
        """Each warp is one arrival, or each thread for an author. Any too many count towards the next phase."""
        slot = self._use(stmt.channel, number, sender, threads)
        counts_bytes = sender.chip.signals.counts_bytes
        engine = sender.chip.engine(stmt.channel.sender)
        # The signal queues behind its engine's work, and so vouches for all of it that reports no bytes to a slot.
        finished = [engine.name] if engine.completion == "signalled" else []
        finished += [stmt.after] if stmt.after else []
        each_thread = stmt.channel.counts or stmt.after
        warps = np.arange(1, len(threads) + 1) if each_thread else np.cumsum(self._is_first_of_warp(threads))
        slot.last_signal = stmt.span
        arrived = 0
        while arrived < warps[-1]:
            count = min(slot.count - slot.arrivals, warps[-1] - arrived)
            if not count:
                sender.fail(f"{slot} gets another signal while its phase waits for {slot.bytes_due} bytes")
            arriving = threads[(warps > arrived) & (warps <= arrived + count)]
            slot.gathered = np.maximum(slot.gathered, sender.order.release(arriving, finished))
            slot.arrivals += count
            if counts_bytes:
                slot.bytes_due += stmt.bytes * count
            arrived += count
            self._complete_if_due(slot, sender)

    def _complete_if_due(self, slot: Slot, sender: Core) -> None:
        core = self._core
        core.changes += 1
        if slot.arrivals < slot.count or slot.bytes_due:
            return
        for threads, time, wait in slot.passed:
            # A waiter that nothing holds this phase back for could be late, find the parity flipped again, and hang.
            known = slot.gathered[core.order.agent(core.chip.engines[0].name, threads)] >= time
            warps = threads // core.warp_size
            if late := set(warps.tolist()) - set(warps[known].tolist()):
                cause = f"race on {slot}: it can complete a phase before warp {min(late)} has seen the last one"
                sender.fail(cause + (f", for which it waits at {wait.span}" if wait.span else ""))
        slot.released = slot.gathered.copy()
        slot.released[slot.agent] = core.order.now
        slot.phases += 1
        slot.arrivals = 0
        slot.passed = []
        core.grid.progress += 1
