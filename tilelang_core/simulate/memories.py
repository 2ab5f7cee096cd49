"""The simulator's addressed memories, and the pointers through which instructions reach them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from tilelang_core import ir
from tilelang_core.plugin.chip import Memory
from tilelang_core.simulate import banks, numerics
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.races import WIDEST_CELL, Event, History, Kind

if TYPE_CHECKING:
    from tilelang_core.simulate.machine import Core


class Space(Protocol):
    def read(self, pointer: Pointer, size: int, kind: Kind, agent: int | None) -> Value: ...

    def write(self, pointer: Pointer, octets: Value, kind: Kind, agent: int | None) -> None: ...


@dataclass(slots=True)
class Pointer:
    """An address for each of some threads. Reading and writing through it is checked, on the statement's engine."""

    core: Core
    buffer: ir.Buffer
    """What it points into."""
    threads: Value
    """The thread that holds each address."""
    addresses: Value
    """In bytes: from the start of an on-chip memory or a local buffer, or the host's own for global memory."""
    bulk: bool = False
    """An engine makes these accesses in an order of its own, so they have no bank conflicts."""
    remote: Core | None = None
    """The block whose on-chip memory it points into, if that is not the threads' own."""

    @property
    def home(self) -> Core:
        return self.remote or self.core

    def in_block(self, rank: int) -> Pointer:
        """The same addresses, in the on-chip memory of the cluster's block of this rank."""
        home = self.core.cluster.block(rank, self.core)
        return dataclasses.replace(self, remote=None if home is self.core else home)

    def where(self, chosen: Value) -> Pointer:
        """The pointers of the threads that a mask or an index array picks."""
        return dataclasses.replace(self, threads=self.threads[chosen], addresses=self.addresses[chosen])

    def spread(self, addresses: Value) -> Pointer:
        """A bulk pointer to the same buffer, with a row of addresses for each thread."""
        threads = np.repeat(self.threads, addresses.shape[1])
        return Pointer(self.core, self.buffer, threads, addresses.ravel(), True, self.remote)

    def require_aligned(self, alignment: int) -> None:
        """Stops the simulation with an error, unless `alignment` divides every address."""
        if self.buffer.memory != ir.LOCAL and (misaligned := self.addresses % alignment).any():
            first = np.argmax(misaligned != 0)
            self.fail(
                first, f"misaligned access to {{}}: its address is {misaligned[first]} past a multiple of {alignment}"
            )

    def read(
        self, count: int, dtype: ir.DType | None = None, alignment: int = 0, reports_to: Pointer | None = None
    ) -> Value:
        """A row of `count` adjacent elements for each thread. `reports_to` is the channel slot that tells its end."""
        dtype = dtype or self.buffer.dtype
        if not len(self.threads):
            return np.empty((0, count), numerics.numpy_type(dtype))
        self.require_aligned(alignment or dtype.bytes)
        agent = reports_to.home.channels.slot_at(reports_to).agent if reports_to else None
        octets = self.home.space(self.buffer).read(self, count * dtype.bytes, "reads", agent)
        return octets.view(numerics.numpy_type(dtype))

    def write(
        self, values: Value, alignment: int = 0, reports_to: Pointer | None = None, releases: bool = False
    ) -> None:
        """Stores the bytes of each thread's row. `reports_to` is the state of the channel slot that counts them.

        If it `releases`, those who wait there also see what the threads did before.
        """
        if not len(self.threads):
            return
        self.require_aligned(alignment or values.itemsize)
        octets = np.ascontiguousarray(values).reshape(len(self.threads), -1).view(np.uint8)
        slot = reports_to.home.channels.slot_at(reports_to) if reports_to else None
        self.home.space(self.buffer).write(self, octets, "writes", slot.agent if slot else None)
        if reports_to and slot:
            if releases:
                slot.gathered = np.maximum(slot.gathered, self.core.order.release(self.threads))
            reports_to.home.channels.deliver(slot, octets.size, self.core)

    def add(self, values: Value) -> None:
        """Adds each thread's row to what is there, atomically. The rows must not overlap."""
        if not len(self.threads):
            return
        rows = np.ascontiguousarray(values).reshape(len(self.threads), -1).view(numerics.numpy_type(self.buffer.dtype))
        space = self.home.space(self.buffer)
        total = space.read(self, rows[0].nbytes, "updates", None).view(rows.dtype) + rows
        space.write(self, total.view(np.uint8), "updates", None)

    def last_touched(self, size: int) -> Value:
        """For registers: the `Instruction.tick` since which each thread has not used these bytes itself."""
        return self.core.registers.last_touched(self, size)

    def fail(self, position: Any, cause: str) -> NoReturn:
        self.core.fail(f"{cause.format(self.buffer.storage.name)}, in thread {self.threads[position]}")

    def require_within(self, first: int, extent: int, size: int) -> Value:
        """Returns the offsets of the addresses from `first`."""
        offsets = self.addresses - first
        if offsets.min() < 0 or offsets.max() + size > extent:
            position = np.argmax((offsets < 0) | (offsets + size > extent))
            start = offsets[position]
            self.fail(position, f"out-of-bounds access to {{}}: bytes {start} to {start + size - 1} of its {extent}")
        return offsets


class OnChipMemory:
    def __init__(
        self, block: tuple[int, ...], memory: Memory, size: int, extents: dict[ir.Buffer, tuple[int, int]]
    ) -> None:
        """`extents` gives the address and the size of each buffer."""
        size = -(-size // WIDEST_CELL) * WIDEST_CELL
        self._banks = memory.banks
        self.extents = extents
        self._buffers = list(extents)
        self._octets = np.zeros(size, np.uint8)
        self._holder = np.zeros(size, np.uint8 if len(extents) < 255 else np.uint16)
        """For each byte, one more than the number of the buffer whose data it holds."""
        self.history = History(size, block)

    def buffer_at(self, address: int) -> ir.Buffer | None:
        if 0 <= address < len(self._holder) and self._holder[address]:
            return self._buffers[int(self._holder[address]) - 1]
        return next((buffer for buffer, (first, size) in self.extents.items() if 0 <= address - first < size), None)

    def _begin(self, pointer: Pointer, size: int, kind: Kind) -> tuple[Event, Value]:
        core = pointer.core
        pointer.require_within(*self.extents[pointer.buffer.storage], size)
        if self._banks and not pointer.bulk:
            writes = kind != "reads"
            extra = banks.conflicts(self._banks, core.warp_size, pointer.threads, pointer.addresses, size, writes)
            core.findings.count_conflicts(core.stmt.span, extra)
        event = Event(core.stmt, pointer.buffer, core.engine.name, kind, core.order)
        return event, self.history.cells(pointer.addresses, size)

    def _agents(self, pointer: Pointer, agent: int | None) -> Value:
        """Who makes an access that is about to be recorded."""
        agents = pointer.core.issue(pointer.threads, agent)
        if pointer.remote:
            pointer.core.cluster.visit(pointer, agents)
        return agents

    def _gather(self, array: Value, cells: Value) -> Value:
        return array.reshape(-1, self.history.cell_size).take(cells, axis=0).reshape(len(cells), -1)

    def _scatter(self, array: Value, cells: Value, values: Value) -> None:
        whole = np.dtype((np.void, self.history.cell_size * array.itemsize))
        array.view(whole)[cells] = values.view(whole)

    def read(self, pointer: Pointer, size: int, kind: Kind, agent: int | None) -> Value:
        event, cells = self._begin(pointer, size, kind)
        self.history.read(event, cells, pointer.threads, self._agents(pointer, agent))
        holders = self._holder[:: self.history.cell_size][cells]
        if (foreign := holders != self._buffers.index(pointer.buffer.storage) + 1).any():
            row, column = np.argwhere(foreign)[0]
            offset = cells[row, column] * self.history.cell_size - self.extents[pointer.buffer.storage][0]
            holder = holders[row, column]
            state = f"holds data of {self._buffers[holder - 1].name}" if holder else "has not been written"
            pointer.fail(row, f"uninitialised read of {{}}: its byte {offset} {state}")
        return self._gather(self._octets, cells)

    def write(self, pointer: Pointer, octets: Value, kind: Kind, agent: int | None) -> None:
        if kind == "updates":
            self._scatter(self._octets, self.history.cells(pointer.addresses, octets.shape[1]), octets)
            return
        event, cells = self._begin(pointer, octets.shape[1], kind)
        agents = self._agents(pointer, agent)
        self.history.write(event, cells, pointer.threads, agents, self._gather(self._octets, cells), octets)
        self._scatter(self._octets, cells, octets)
        number = self._buffers.index(pointer.buffer.storage) + 1
        self._scatter(self._holder, cells, np.full(self.history.cell_size, number, self._holder.dtype))
        if (lost := self._gather(self._octets, cells) != octets).any():
            pointer.fail(np.argwhere(lost)[0, 0], "race on {}: two threads write different values to one element")
