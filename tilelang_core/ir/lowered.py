"""What passes add to the IR, and the form in which a kernel leaves them.

Authors and passes synchronise in the same terms: traced IR may hold channels, groups, waits and fences too. An author's
`Signal` and `Await` give their own slot and phase, and name no buffers.

In a `Kernel` every buffer has one dimension (none, for a variable) and no access is checked. On a target with
lanes no collective statement or fragment is left.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilelang_core.ir.dtypes import HANDLE, INT32
from tilelang_core.ir.expr import LOCAL, TRUE, ZERO, Address, Buffer, Expr, Var, _intern
from tilelang_core.ir.rewriting import parts, walk
from tilelang_core.ir.stmt import Access, Block, Region, Stmt


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Team(Stmt):
    """Says that just the `count` threads from `first` on are here. It guards nothing; an enclosing `If` does."""

    first: int
    count: int
    body: Block
    role: str = ""
    """Set on the outermost team of each role, when a kernel has several."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Step(Stmt):
    """Per-thread code that is part of one collective operation, so that threads do not conflict inside it."""

    body: Block


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ConvertLayout(Stmt):
    """Collectively gives `dst` the elements of `src`, which has the same shape and type but lies otherwise.

    One is a fragment, and the other a shared tile that stands in for it. It exists only within the layout stage.
    """

    src: Buffer
    dst: Buffer

    def operands(self) -> Iterable[Access]:
        return Access(Region.whole(self.src), False), Access(Region.whole(self.dst), True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Move(Stmt):
    """One wide access: `dst.count` adjacent elements. Outside local buffers, they are aligned to their total size."""

    dst: Address
    src: Address
    adds: bool = False
    """It is a relaxed atomic addition to each element. Only chips with `Lanes.wide_additions` get these."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TeamBarrier(Stmt):
    """The threads that reach it wait for one another. Lowering picks the primitive."""

    within_warps: bool = False
    """Each waits only for the rest of its warp."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ClusterBarrier(Stmt):
    """Every thread of every block in the cluster waits for all the others. It may come in two halves."""

    arrives: bool = True
    """The thread counts towards the barrier."""
    waits: bool = True
    """It waits until all have arrived."""
    publishes: bool = True
    """Those who wait see what it wrote before it arrived."""


ASYNC_COPIES = "async_copies"
"""In traced IR, the queue of whichever engine the chip has for a thread's copies into shared memory."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Defer(Stmt):
    """Lets the copies from here to the next `Commit` go to `queue`, and stay unfinished until a `Wait` for them."""

    queue: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Commit(Stmt):
    """Closes a group: all that this thread has given to the counted engine `queue` since the last commit."""

    queue: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Wait(Stmt):
    """This thread waits until only its newest `pending` groups on `queue` may be unfinished."""

    queue: str
    pending: int
    settles: tuple[Address, ...] = ()
    """Registers that the finished groups used. A printer keeps other uses of them behind the wait."""
    may_settle: tuple[Address, ...] = ()
    """Registers that it may or may not hand back. Their uses stay behind it too, but it must not touch them."""
    until_stored: bool = False
    """A store from shared memory must have reached its tensor, and not only have read its source."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Fence(Stmt):
    """The fence that a sync rule names, for this thread's finished accesses."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Ring:
    """A counter that goes round `slots` versions of some buffers. Its phase flips each time round."""

    name: str
    slots: int
    slot: Expr = field(init=False)
    """The current slot: a variable of each role, once lowering has turned `Advance` into arithmetic."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "slot", Buffer(self.name, (), INT32, LOCAL)[()] if self.slots > 1 else ZERO)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Advance(Stmt):
    """Moves a ring to its next slot. Lowering turns it into arithmetic."""

    ring: Ring


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Need(Stmt):
    """Does nothing, but counts as its engine's reading `buffers`, so that synchronisation for them comes here."""

    buffers: tuple[Buffer, ...]

    def operands(self) -> Iterable[Access]:
        return (Access(Region.whole(buffer), False) for buffer in self.buffers)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Drained(Stmt):
    """Does nothing, but promises that every load into the ring's buffers has been consumed."""

    ring: Ring


@dataclass(frozen=True, slots=True, eq=False)
class Channel:
    """One-way signals from the engine `sender` to the engine `receiver`, with a slot for each of the ring's.

    A slot completes a phase when it has had `arrivals` signals, and all the bytes that they announced have landed.
    """

    name: str
    ring: Ring
    sender: str
    receiver: str
    arrivals: int
    primed: bool = False
    """The first wait on each slot passes without a signal."""
    state: Buffer | None = None
    """One element a slot, where the target keeps its signals in memory."""
    remote: bool = False
    """Each signal arrives in every block of the cluster, so `arrivals` counts those of all its blocks."""
    counts: tuple[int, ...] = ()
    """Only on an author's channel, where each thread that signals is one arrival: the arrivals of each slot."""
    of_cluster: bool = False
    """Only on an author's. Where gemms are `paired`, the loads of both blocks report to the first block's slots."""

    @property
    def label(self) -> str:
        """What messages call it. An author names its state."""
        return self.state.name if self.counts and self.state else self.name


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Open(Stmt):
    """Initialises channels that live in memory. One thread runs it, and a barrier follows.

    In traced IR it only declares an author's channels, which lowering opens at the start of the kernel.
    """

    channels: tuple[Channel, ...]

    def operands(self) -> Iterable[Access]:
        return (Access(Region.whole(each.state), True) for each in self.channels if each.counts and each.state)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Signal(Stmt):
    """Hands `buffers` on, once the sender's earlier work is done. Each warp that runs it is one arrival."""

    channel: Channel
    buffers: tuple[Buffer, ...] = ()
    bytes: int = 0
    """How much the sender's copies since its last signal deliver, on targets that count it."""
    when: Expr = TRUE
    slot: Expr = ZERO
    rank: Expr | None = None
    """If set, it arrives in that block of the cluster."""
    after: str = ""
    """If set, an engine. Each thread goes on at once, and is one arrival when its earlier work there is done."""
    leaders: int = 0
    """Only in traced IR. If set, one of each run of so many threads arrives, once its products are done."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Await(Stmt):
    """Waits until the slot has completed the phase of parity `phase`. A fresh slot has completed parity 1."""

    channel: Channel
    slot: Expr = ZERO
    phase: Expr = ZERO
    buffers: tuple[Buffer, ...] = ()


Ordering = Defer | Commit | Wait | Fence | Signal | Await | ClusterBarrier
"""With `Barrier`, the statements that an author may synchronise by."""


@dataclass(frozen=True, slots=True, eq=False)
class Descriptor:
    """A kernel argument that the launch runtime encodes from a tensor's address, shape and strides, and `recipe`."""

    var: Var
    tensor: Buffer
    recipe: Mapping[str, Any]
    """Plain JSON, which only the plugin reads."""


class _DescriptorVar(Var):
    __slots__ = ("descriptor",)
    descriptor: Descriptor


def describe(tensor: Buffer, recipe: Mapping[str, Any]) -> Var:
    """The kernel argument that the runtime encodes from `tensor` and `recipe`. Equal ones are one variable."""
    key = (_DescriptorVar, tensor, json.dumps(recipe, sort_keys=True))
    var = _intern(_DescriptorVar, key, name=f"{tensor.name}_map", dtype=HANDLE)
    var.descriptor = Descriptor(var, tensor, recipe)
    return var


def descriptors_in(block: Iterable[Stmt]) -> list[Descriptor]:
    """In order of appearance."""
    return [part.descriptor for part in parts(*walk(block)) if isinstance(part, _DescriptorVar)]


RESIDENT_BLOCKS = Var("resident_blocks")
"""In a kernel's grid: how many of its blocks the device runs at once. The runtime finds it at load."""


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """A lowered launch. Its indices are the hardware's own."""

    name: str
    """That of its function."""
    arguments: tuple[Buffer | Var | Descriptor, ...]
    """Buffers here are the program's parameters and workspaces; the body reaches them through flat views."""
    grid: tuple[Expr, ...]
    """The number of blocks along x, y and z."""
    blocks: tuple[Var, ...]
    """The block's index along each of those."""
    grid_size: Var
    """The first extent of the grid, as the kernel sees it."""
    thread_shape: tuple[int, int, int]
    """The extents of a block."""
    thread: Var
    """The thread's number in its block, with x fastest."""
    warp: Var
    """`thread` divided by the lanes in a warp, in a form that the vendor's compiler knows to be uniform."""
    body: Block
    addresses: Mapping[Buffer, Expr] = field(default_factory=dict)
    """The byte offset of each on-chip `Buffer.storage` in its memory."""
    memory_use: Mapping[str, Expr] = field(default_factory=dict)
    """Bytes of each on-chip memory."""
    cooperative: bool = False
    """All blocks must be resident at once."""
    min_blocks_per_core: int = 1
    """How many blocks the author wants to fit on one core."""
    prelude: str = ""
    """The author's own source, which goes ahead of the kernel."""
    cluster: int = 1
    """So many consecutive blocks along x run at once, and can reach one another's on-chip memory."""
    dependent: bool = False
    """It may start before the launch ahead of it has ended, and opens with a wait for that."""
    stored_by_engines: tuple[Buffer, ...] = ()
    """The tensors that it writes through descriptors, which no statement of its body shows."""
    derived: tuple[tuple[Var, Expr], ...] = ()
    """See `Launch.derived`."""
