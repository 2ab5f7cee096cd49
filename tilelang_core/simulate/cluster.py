"""The blocks that run together and reach one another's on-chip memory. Most clusters are a single block."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tilelang_core import ir
from tilelang_core.errors import Span
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.launch import Launch
from tilelang_core.simulate.memories import Pointer
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.order import Agents
from tilelang_core.simulate.scheduler import Grid, Task, together

if TYPE_CHECKING:
    from tilelang_core.simulate.machine import Core


class Cluster:
    def __init__(self, launch: Launch, grid: Grid) -> None:
        self.launch = launch
        self.grid = grid
        self.size = launch.kernel.cluster
        slots = sum(channel.ring.slots for channel in launch.channels)
        self.agents = Agents(launch.chip, len(launch.threads), slots, self.size)
        self.blocks: list[Core] = []
        self._ended: set[Core] = set()
        self._last_lines: dict[Core, Span | None] = {}
        self._openings: dict[Core, Value] = {}
        self._visits: dict[tuple[Core, Core, ir.Buffer], Value] = {}
        """For a block, another that visits it, and a buffer: when each agent last did."""
        self._counts: dict[Core, Value] = {}
        """How often each thread of a block has arrived at the cluster's barrier, and how often waited there."""
        self._clocks: dict[int, Value] = {}
        """For each use of that barrier: all that the threads which have arrived know."""

    def run(self, first: tuple[int, ...], make_block: Callable[[Cluster, tuple[int, ...]], Core]) -> Task:
        """Runs the blocks from the index `first` on."""
        for rank in range(self.size):
            self.blocks.append(make_block(self, (first[0] + rank, *first[1:])))
        return together([self._run_block(block) for block in self.blocks])

    def block(self, rank: int, asking: Core) -> Core:
        if not 0 <= rank < self.size:
            asking.fail(f"out-of-bounds access to the block of rank {rank}: the cluster has {self.size}")
        return self.blocks[rank]

    def visit(self, pointer: Pointer, agents: Value) -> None:
        """Notes an access to another block's memory, which lasts only as long as that block runs."""
        if pointer.home in self._ended:
            last = self._last_lines[pointer.home]
            cause = f"{pointer.buffer.storage.name} is accessed in block {pointer.home.index}, which has ended"
            pointer.core.fail(cause + (f" after {last}" if last else ""), "end the kernel with T.cluster_sync()")
        key = (pointer.home, pointer.core, pointer.buffer.storage)
        times = self._visits.setdefault(key, np.zeros(self.agents.count, np.int32))
        times[agents] = pointer.core.order.tick()

    def _run_block(self, block: Core) -> Task:
        block.order.tick()  # So that a clock shows whether it has started.
        yield from block.run_kernel()
        for (home, visitor, buffer), times in self._visits.items():
            if home is block and (times > block.order.release(self.launch.threads)).any():
                block.fail(f"the kernel ends while block {visitor.index} may still access its {buffer.name}")
        self._ended.add(block)
        self._last_lines[block] = block.stmt.span
        self.grid.progress += 1

    def note_opening(self, block: Core, threads: Value) -> None:
        """Opening channels ends in a fence, so even an arrival that publishes nothing else tells of them."""
        if self.size > 1:
            self._openings[block] = block.order.release(threads)

    def barrier(self, block: Core, stmt: ir.ClusterBarrier, lanes: Lanes) -> Task:
        """Threads that have left the kernel count as having arrived."""
        arrivals, waits = self._counts.setdefault(block, np.zeros((2, len(self.launch.threads)), int))
        threads = lanes.threads
        if ((arrivals[threads] > waits[threads]) == stmt.arrives).any():
            block.fail("a thread must arrive at the cluster's barrier and wait there by turns")
        number = int(waits[threads[0]])
        if stmt.arrives:
            arrivals[threads] += 1
            clock = self._clocks.setdefault(number, np.zeros(self.agents.count, np.int32))
            if stmt.publishes:
                np.maximum(clock, block.order.release(threads), out=clock)
            elif block in self._openings:
                np.maximum(clock, self._openings[block], out=clock)
        self.grid.progress += 1
        if not stmt.waits:
            return
        while missing := self._missing(number):
            yield block.stall(stmt, lanes, f"at a cluster barrier that {missing} threads do not reach")
        waits[threads] += 1
        block.order.acquire(threads, self._clocks[number])
        self.grid.progress += 1

    def _missing(self, number: int) -> int:
        """How many threads have yet to arrive at this use of the barrier."""
        missing = 0
        for block in set(self.blocks) - self._ended:
            arrivals = self._counts[block][0] if block in self._counts else 0
            missing += int(np.count_nonzero(~block.returned & (arrivals <= number)))
        return missing
