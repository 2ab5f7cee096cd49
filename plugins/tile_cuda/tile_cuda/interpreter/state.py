"""What a running kernel consists of: a grid, its clusters, their blocks, and warps."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tile_cuda.interpreter.formats import Array

POISON = 0xFF
LANES = np.arange(32)
ALL_LANES = 2**32 - 1
RESERVED_SHARED_BYTES = 1024
"""A block's own shared memory starts here."""
RANK_SHIFT = 24
"""A shared address has its block's rank in the cluster above so many bits."""

Extents = tuple[int, int, int]


class Fault(Exception):
    """The kernel did what PTX forbids. The scheduler adds where."""


class Lanes:
    """Some of a warp's lanes, in each of the forms that instructions need."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.are_all = bits == ALL_LANES
        self.mask: Array = (bits >> LANES & 1).astype(bool)
        self.numbers: Array = LANES[self.mask]


lanes_of = functools.lru_cache(4096)(Lanes)


def bits_of(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@dataclass(frozen=True, slots=True)
class Wait:
    """What an instruction returns to stop its lanes until `is_over`."""

    is_over: Callable[[], bool]
    on: Sequence[object] = ()
    """The barriers that it concerns."""


@dataclass(slots=True, eq=False)
class Transfer:
    """Asynchronous work that reports to a barrier. It is done when no warp can go on without it."""

    barrier: object
    complete: Callable[[], None]

    @classmethod
    def arrival(cls, barrier: Mbarrier, work: Sequence[Callable[[], None]]) -> Transfer:
        """One that arrives once some work is done."""

        def complete() -> None:
            for each in work:
                each()
            barrier.update(arrivals=1)

        return cls(barrier, complete)


@dataclass(slots=True)
class Groups:
    """Asynchronous work that its issuer commits in groups. It is done when the issuer waits for it."""

    open: list[Callable[[], None]] = field(default_factory=list)
    committed: list[list[Callable[[], None]]] = field(default_factory=list)

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = []

    def wait(self, pending: int) -> None:
        while len(self.committed) > pending:
            for complete in self.committed.pop(0):
                complete()

    def unfinished(self) -> list[Callable[[], None]]:
        return [complete for group in (*self.committed, self.open) for complete in group]


class Meeting:
    """One use of a barrier that threads arrive at. A warp counts once its members have all arrived or exited."""

    def __init__(self, warps: Sequence[Warp], needed: int | None = None, members: int = ALL_LANES) -> None:
        self.warps, self.needed, self.members = warps, needed, members
        self.arrived: dict[Warp, int] = {}
        self._is_over = False

    def arrive(self, warp: Warp) -> None:
        if self.arrived.get(warp, 0) & warp.active.bits:
            raise Fault("a thread arrives twice at a barrier that has not completed")
        self.arrived[warp] = self.arrived.get(warp, 0) | warp.active.bits

    def is_over(self) -> bool:
        if not self._is_over:
            counted = self.warps if self.needed is None else self.arrived
            present = sum(not warp.live & self.members & ~self.arrived.get(warp, 0) for warp in counted)
            self._is_over = present >= (self.needed or len(self.warps))
        return self._is_over


@dataclass(slots=True, eq=False)
class Mbarrier:
    expected: int
    pending: int
    pending_bytes: int = 0
    phase: int = 0

    def update(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.pending -= arrivals
        self.pending_bytes += expected_bytes
        if self.pending < 0:
            raise Fault(f"an mbarrier gets more than its {self.expected} arrivals in one phase")
        if abs(self.pending_bytes) >= 2**20:
            raise Fault("an mbarrier's count of bytes overflows")
        if self.pending == 0 and self.pending_bytes == 0:
            self.pending = self.expected
            self.phase += 1


@dataclass(slots=True)
class Grid:
    blocks: Extents
    threads: Extents
    cluster: Extents
    static_shared_bytes: int
    dynamic_shared_bytes: int
    local_bytes: int
    registers: list[Array]
    """Those that a warp starts with."""
    find: Callable[[int, int], tuple[Array, int] | None]
    """The allocation of global memory that has all from one address to before another, and its own address."""
    workspace: int
    """The address that the driver gives a cooperative launch."""
    transfers: list[Transfer] = field(default_factory=list)
    last_stores: list[Callable[[], None]] = field(default_factory=list)
    """Writes to global memory that nobody has waited for."""


class TensorMemory:
    def __init__(self) -> None:
        self.cells: Array = np.full((128, 512), ALL_LANES, np.uint32)
        self.is_allocated: Array = np.zeros(512, bool)
        self.products: Array = np.zeros((128, 512), np.int16)
        """For each cell, how many products are yet to write it."""
        self.is_copied: Array = np.zeros(512, bool)
        """For each column, whether `tcgen05.cp` was the last to write it."""


class Cluster:
    def __init__(self, grid: Grid, index: Sequence[int]) -> None:
        self.index = index
        self.blocks = [Block(grid, self, rank) for rank in range(math.prod(grid.cluster))]
        self.warps = [warp for block in self.blocks for warp in block.warps]
        self.meeting = Meeting(self.warps)


class Block:
    def __init__(self, grid: Grid, cluster: Cluster, rank: int) -> None:
        self.grid, self.cluster, self.rank = grid, cluster, rank
        self.within = [int(each) for each in np.unravel_index(rank, grid.cluster, order="F")]
        self.index = tuple(cluster.index[axis] * grid.cluster[axis] + self.within[axis] for axis in range(3))
        size = RESERVED_SHARED_BYTES + grid.static_shared_bytes + grid.dynamic_shared_bytes
        self.shared: Array = np.full(size, POISON, np.uint8)
        self.unfenced: Array = np.zeros(len(self.shared), bool)
        """The bytes that threads have stored since the last proxy fence, which TMA and `wgmma` may not see."""
        self.mbarriers: dict[int, Mbarrier] = {}
        self.meetings: dict[int, Meeting] = {}
        self.warps = [Warp(self, number) for number in range(-(-math.prod(grid.threads) // 32))]

    @functools.cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory()

    @property
    def has_exited(self) -> bool:
        return not any(warp.live for warp in self.warps)


class Warp:
    def __init__(self, block: Block, number: int) -> None:
        grid = block.grid
        self.block, self.number = block, number
        self.threads: Array = 32 * number + LANES
        self.live = bits_of(self.threads < math.prod(grid.threads))
        self.active = lanes_of(self.live)
        """The lanes that run the present instruction."""
        self.registers = list(grid.registers)
        """A write replaces a register's array, so several registers can share one."""
        self.local: Array = np.full(32 * grid.local_bytes, POISON, np.uint8)
        self.carry: Array = np.zeros(32, bool)
        self.meetings: dict[int, Meeting] = {}
        self.cluster_meetings: dict[int, Meeting] = {}
        """For each lane, the one that it has arrived at and not yet waited for."""
        self.groups: dict[Hashable, Groups] = defaultdict(Groups)

        # Each live lane is either on a path, which is keyed by its next instruction, or parked.
        self.paths = {0: self.live}
        self.parked: list[tuple[int, int, Wait]] = []
        self.joins: dict[int, int] = {}
        """The lanes that parted at a branch, by the instruction at which they meet again."""
