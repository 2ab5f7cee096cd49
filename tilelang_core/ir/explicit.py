"""What only a kernel that is ordered by hand has: copies that its author starts, and later waits for.

Such a kernel also holds the channels, groups and waits of `lowered.py`, which passes add to other kernels.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tilelang_core.ir import lowered
from tilelang_core.ir.expr import TRUE, ZERO, Buffer, Expr
from tilelang_core.ir.lowered import Await, Channel, Signal
from tilelang_core.ir.rewriting import walk
from tilelang_core.ir.stmt import Access, Atomic, Barrier, Call, Gemm, Operation, Region, Stmt

ASYNC_COPIES = lowered.ASYNC_COPIES
"""In traced IR, the queue of whichever engine the chip has for a `Fetch`."""
ASYNC_STORES = "async_stores"
"""In traced IR, the queue of whichever engine the chip has for storing tiles from shared memory."""
ASYNC_PRODUCTS = "async_products"
"""In traced IR, the queue of the chip's asynchronous matrix instructions."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Transfer(Stmt):
    """One thread, the leader, starts a copy between a tensor and shared memory. The regions have one constant shape.

    A load keeps the phase of its channel's slot open until it has landed. A store belongs to the leader's next group.
    """

    src: Region
    dst: Region
    channel: Channel | None = None
    slot: Expr = ZERO
    group: int = 0
    """If set, each aligned run of so many threads has a leader, and a copy of its own. Otherwise the team has one."""
    multicast: int = 0
    """A mask of ranks in the cluster, which all name the same source. The lowest may load it for all of them."""
    eviction: str = ""
    """As for a `Copy`."""
    instruction: str = field(default="", kw_only=True)
    """The name of its `CopyInstruction`. Without one, the leader copies element by element."""

    def operands(self) -> Iterable[Access]:
        return Access(self.src, False), Access(self.dst, True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Fetch(Stmt):
    """Each thread starts to copy a few neighbours in a row from a tensor to shared memory, or zeros unless `valid`."""

    src: Region
    dst: Region
    valid: Expr = TRUE

    def operands(self) -> Iterable[Access]:
        return Access(self.src, False), Access(self.dst, True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Expect(Stmt):
    """Each thread tells a slot that its phase must wait for so many more bytes."""

    channel: Channel
    slot: Expr
    bytes: Expr
    in_first_block: bool = False
    """The slot is that of the cluster's first block."""


def is_raw(stmt: Stmt) -> bool:
    """Whether its author calls one of a chip's instructions directly."""
    return isinstance(stmt, Call) and bool(stmt.operation.row)


def is_awaited_by_author(stmt: Stmt) -> bool:
    """Whether it starts work for which the compiler adds no wait."""
    if is_raw(stmt):
        return bool(stmt.engine)
    return isinstance(stmt, Transfer | Fetch) or (isinstance(stmt, Gemm) and stmt.deferred) or holds_scales(stmt)


def holds_scales(stmt: Stmt) -> bool:
    return isinstance(stmt, Call) and stmt.operation == HOLD_SCALES


def _nothing(*arguments: object) -> None:
    """What a hint means."""


ARRIVE = Operation("arrive")
"""`(number, count)` counts the thread towards a numbered barrier for `count` threads, and does not wait there."""
STORE_IN_BLOCK = Operation("store_in_block")
"""`(address, rank, value)` stores at that address in the shared memory of another block of the cluster."""
SEND_TO_BLOCK = Operation("send_to_block")
"""`(address, rank, value, state)` does that for 32 or 64 bits, and reports the bytes to that block's channel slot."""
HOLD_SCALES = Operation("hold_scales")
"""`(cells, words, paired)` copies 32 rows of 4 words from shared memory into each 32 rows of a held tile of 128.

It runs in order with the thread's products. If `paired`, it does so in both blocks of the cluster.
"""
REGISTER_BUDGET = Operation("register_budget", simulate=_nothing)
"""`(count)` asks that the calling threads have so many registers from here on."""
PIN_REGISTERS = Operation("pin_registers", simulate=_nothing)
"""`(address)` keeps the uses of a thread's array on their side of it, for work that foreign code has started."""
AWAIT_LAUNCH = Operation("await_launch", simulate=_nothing)
"""`()` waits until the launch before this one has ended. It opens a `dependent` kernel, unless an author placed it."""
RELEASE_LAUNCH = Operation("release_launch", simulate=_nothing)
"""`()` lets a dependent launch that follows this one start."""

HINTS = (REGISTER_BUDGET, PIN_REGISTERS, AWAIT_LAUNCH, RELEASE_LAUNCH)
"""Those that are dropped where the chip does not declare them."""


def shakes_hands(block: Iterable[Stmt]) -> bool:
    """Whether the threads that run it order themselves with others."""
    for stmt in walk(block):
        match stmt:
            case Signal() | Await() | Barrier(id=Expr()):
                return True
            case Call(operation) if operation == ARRIVE:
                return True
            case Atomic(buffer=buffer) if buffer.holds_signals:
                return True
    return False


def waits_for(block: Iterable[Stmt], other: Iterable[Stmt]) -> bool:
    """Whether the first waits at a barrier at which the other arrives."""
    return not _barriers(block, waiting=True).isdisjoint(_barriers(other, waiting=False))


def _barriers(block: Iterable[Stmt], waiting: bool) -> set[Channel | Buffer]:
    """Those at which it waits, or else arrives: channels, or the counters that stand for them."""
    found: set[Channel | Buffer] = set()
    for stmt in walk(block):
        if isinstance(stmt, Await | Signal) and isinstance(stmt, Await) == waiting:
            found.add(stmt.channel)
        elif isinstance(stmt, Atomic) and stmt.buffer.holds_signals and (stmt.op == "load") == waiting:
            found.add(stmt.buffer)
    return found
