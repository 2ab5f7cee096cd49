"""Signals between engines: each slot counts arrivals and bytes, and hands on what its senders knew."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.memories import Pointer
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.scheduler import Task

if TYPE_CHECKING:
    from tilelang_core.simulate.machine import Core

_STATE_BYTES = 8


@dataclass
class Slot:
    channel: ir.Channel
    number: int
    agent: int
    gathered: Value
    """The clock of all that has arrived."""
    released: Value
    """`gathered`, as it was when the last phase completed."""
    phases: int = 0
    arrivals: int = 0
    bytes_due: int = 0
    passed: list[tuple[Value, int]] = field(default_factory=list)
    """Who has awaited the last phase, and when."""

    def __str__(self) -> str:
        return f"slot {self.number} of channel {self.channel.name}"


class Channels:
    def __init__(self, core: Core, channels: list[ir.Channel]) -> None:
        self._core = core
        agents, blank = itertools.count(core.order.first_slot), np.zeros(core.order.agents, np.int32)
        self._slots = {
            channel: [Slot(channel, number, next(agents), blank, blank) for number in range(channel.ring.slots)]
            for channel in channels
        }

    def open(self, stmt: ir.Open, lanes: Lanes) -> None:
        for channel in stmt.channels:
            for slot in self._slots[channel]:
                slot.phases = slot.arrivals = slot.bytes_due = 0
                if state := self._state(slot, lanes.threads):
                    state.write(np.zeros((len(lanes), _STATE_BYTES), np.uint8), _STATE_BYTES)

    def _state(self, slot: Slot, threads: Value) -> Pointer | None:
        state = slot.channel.state
        if state is None:
            return None
        address = self._core.origins[state.storage] + slot.number * _STATE_BYTES
        return Pointer(self._core, state, threads, np.full(len(threads), address), bulk=True)

    def _use(self, channel: ir.Channel, number: int, threads: Value) -> Slot:
        """Using a slot reads its state, which must be initialised and not overlap anything alive."""
        if not 0 <= number < channel.ring.slots:
            self._core.fail(f"out-of-bounds access to channel {channel.name}: slot {number} of {channel.ring.slots}")
        slot = self._slots[channel][number]
        if state := self._state(slot, self._leaders(threads)):
            with self._core.issuing():
                state.read(1, ir.UINT64)
        return slot

    def _leaders(self, threads: Value) -> Value:
        return threads[np.diff(threads // self._core.warp_size, prepend=-1) > 0]

    def slot_at(self, pointer: Pointer) -> Slot:
        for channel in self._slots:
            if channel.state is not None and channel.state.storage is pointer.buffer.storage:
                number = (int(pointer.addresses[0]) - self._core.origins[channel.state.storage]) // _STATE_BYTES
                return self._use(channel, number, pointer.threads)
        pointer.fail(0, "a copy reports to {}, which is not the state of a channel")

    def deliver(self, slot: Slot, size: int) -> None:
        slot.bytes_due -= size
        self._complete(slot)

    def signal(self, stmt: ir.Signal, lanes: Lanes) -> None:
        core = self._core
        when = core.evaluate(stmt.when, lanes)
        if not when.any():
            return
        lanes = lanes if when.all() else lanes.where(when)
        slot = self._use(stmt.channel, int(core.uniform(stmt.slot, lanes)), lanes.threads)
        sender = core.chip.engine(stmt.channel.sender)
        queued = [sender.name] if sender.completion == "signalled" and not core.chip.signals.counts_bytes else []
        warps = np.cumsum(np.diff(lanes.threads // core.warp_size, prepend=-1) > 0)
        arrived = 0
        while arrived < warps[-1]:
            count = min(stmt.channel.arrivals - slot.arrivals, warps[-1] - arrived)
            if not count:
                core.fail(f"{slot} gets another signal while its phase waits for {slot.bytes_due} bytes")
            threads = lanes.threads[(warps > arrived) & (warps <= arrived + count)]
            slot.gathered = np.maximum(slot.gathered, core.order.release(threads, queued))
            slot.arrivals += count
            slot.bytes_due += stmt.bytes * count * core.chip.signals.counts_bytes
            arrived += count
            self._complete(slot)

    def _complete(self, slot: Slot) -> None:
        core = self._core
        core.changes += 1
        if slot.arrivals < slot.channel.arrivals or slot.bytes_due:
            return
        for threads, time in slot.passed:
            # A waiter that nothing holds this phase back for could be late, find the parity flipped again, and hang.
            known = slot.gathered[core.order.agent(core.chip.engines[0].name, threads)] >= time
            if unknown := set((threads // core.warp_size).tolist()) - set((threads[known] // core.warp_size).tolist()):
                core.fail(f"race on {slot}: it can complete a phase before warp {min(unknown)} has seen the last one")
        slot.released = slot.gathered.copy()
        slot.released[slot.agent] = core.order.now
        slot.phases, slot.arrivals, slot.passed = slot.phases + 1, 0, []
        core.grid.progress += 1

    def wait(self, stmt: ir.Await, lanes: Lanes) -> Task:
        core = self._core
        slot = self._use(stmt.channel, int(core.uniform(stmt.slot, lanes)), lanes.threads)
        phase = int(core.uniform(stmt.phase, lanes)) % 2
        while slot.phases % 2 == phase:
            reason = f"awaiting {slot}, which has {slot.arrivals} of {slot.channel.arrivals} signals"
            if slot.bytes_due:
                reason += f" and {abs(slot.bytes_due)} bytes {'fewer' if slot.bytes_due > 0 else 'more'} than announced"
            yield core.stall(stmt, lanes, reason)
        core.order.acquire(lanes.threads, slot.released)
        slot.passed.append((lanes.threads, core.order.now))
        core.grid.progress += 1
