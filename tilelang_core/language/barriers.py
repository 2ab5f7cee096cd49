"""Roles, and the barriers through which they hand tiles to one another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.language.buffers import Buffer, Tile, region_of
from tilelang_core.language.diagnostics import here, invalid
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, constant, converted, index

_WARP = 32
_GROUP = 128
_MOST_ARRIVALS = (1 << 20) - 1
"""What the hardware's count holds."""


def ordered_by_hand() -> None:
    """Notes that the kernel being traced orders its own roles and asynchronous work."""
    current().kernel().by_hand = True


def alloc_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """An array of barriers in shared memory, one for each count. They are ready when the kernel starts.

    A barrier goes through phases, numbered from 0. One ends when `arrive_count` threads have arrived, and the copies
    that report to it have landed. An operand is an element, or the array itself for its first barrier.

    Args:
        arrive_count: How many arrivals end a phase, or a list of such counts.

    Examples:
        ```python
        @tilelang.jit
        def hand_over(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=256):
                tile = T.alloc_shared((32,), "float32")
                ready = T.alloc_barrier(128)
                with T.ws(0):
                    T.barrier_wait(ready, 0)
                    T.copy(tile, Y)
                with T.ws(1):
                    T.copy(X, tile)
                    T.barrier_arrive(ready)

        hand_over(x := torch.arange(32.0), y := torch.empty(32))
        assert torch.equal(x, y)
        ```
    """
    return _barriers(arrive_count, of_cluster=False)


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """`T.alloc_barrier`, except that where blocks multiply in pairs, the loads of both report to the first block's."""
    return _barriers(arrive_count, of_cluster=True)


def _barriers(arrive_count: int | Sequence[int], of_cluster: bool) -> Buffer:
    trace = current()
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = tuple(constant(count, "A barrier's count") for count in given)
    if not counts or min(counts) < 1 or max(counts) > _MOST_ARRIVALS:
        cause = f"Barriers cannot wait for {list(counts)} arrivals."
        raise invalid(cause, f"Give each a count from 1 to {_MOST_ARRIVALS}.")
    ordered_by_hand()
    state = ir.Buffer("barrier", ir.as_exprs([len(counts)]), ir.UINT64, ir.SHARED, span=here(), holds_signals=True)
    ring = ir.Ring("slots", len(counts))
    channel = ir.Channel("", ring, "", "", max(counts), state=state, counts=counts, of_cluster=of_cluster)
    trace.kernel().channels[trace.nameable(state)] = channel
    emit(ir.Open((channel,)))
    return Buffer(state)


def barrier_slot(barrier: Tile) -> tuple[ir.Channel, ir.Expr]:
    """The channel and the slot that a barrier operand stands for."""
    region = region_of(barrier)
    channel = current().kernel().channels.get(region.buffer)
    if channel is None:
        raise invalid(f"{region.buffer.name} is not a barrier of this kernel.", "Make one with T.alloc_barrier.")
    slot = ir.cast(region.origin[0], ir.INT32)
    if not 0 <= (ir.as_int(slot) or 0) < channel.ring.slots:
        cause = f"There is no barrier {slot} in {region.buffer.name}, which has {channel.ring.slots}."
        raise invalid(cause, "Give T.alloc_barrier a count for each barrier.")
    return channel, slot


def mbarrier_arrive(mbarrier: Tile, cta_id: Scalar | None = None) -> None:
    """Each thread that runs this arrives once, and publishes what it has written.

    With `cta_id`, it arrives at the same barrier in the cluster's block of that rank.
    """
    channel, slot = barrier_slot(mbarrier)
    emit(ir.Signal(channel, slot=slot, rank=None if cta_id is None else converted(cta_id, ir.INT32)))


def mbarrier_wait_parity(mbarrier: Tile, parity: Scalar) -> None:
    """Waits for as long as the barrier's phase has this parity. On a new barrier, waiting for 1 passes at once."""
    channel, slot = barrier_slot(mbarrier)
    emit(ir.Await(channel, slot, converted(parity, ir.INT32) % 2))


def signal_after_products(barrier: Tile, run: int = 0, rank: ir.Expr | None = None) -> None:
    """One thread arrives once its products are done: one of each `run` threads, or else of all."""
    channel, slot = barrier_slot(barrier)
    emit(ir.Signal(channel, slot=slot, rank=rank, leaders=run or math.prod(current().kernel().thread_shape)))


def named_barrier_arrive(barrier_id: Scalar, thread_count: Scalar) -> None:
    """Counts towards the barrier at which others wait with `T.sync_threads(barrier_id, thread_count)`, and goes on."""
    ordered_by_hand()
    emit(ir.Call(explicit.ARRIVE, (index(barrier_id), index(thread_count))))


class _Role:
    def __init__(self, condition: ir.Expr) -> None:
        self.condition, self.span = condition, here()

    def __enter__(self) -> None:
        current().open()

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            emit(ir.If(self.condition, current().close(), span=self.span))


def ws(*groups: int) -> AbstractContextManager[None]:
    """`with T.ws(0, 1):` is run by those groups of 128 threads alone. -1 selects all."""
    launch = current().kernel()
    x, y, z = launch.thread_shape
    numbers = sorted({constant(group, "A group's number") for group in groups})
    if not numbers or numbers[0] < -1 or numbers[-1] * _GROUP >= x * y * z:
        cause = f"A block of {x * y * z} threads does not have the groups {numbers} of {_GROUP}."
        raise invalid(cause, "Raise `threads`: T.ws adds none.")
    if numbers[0] == -1:
        return nullcontext()
    if numbers[-1] - numbers[0] >= len(numbers):
        raise invalid(f"The groups {numbers} are not neighbours.", "Give each run of groups its own T.ws block.")
    thread = launch.thread
    return _Role(ir.all_of([thread >= numbers[0] * _GROUP, thread < (numbers[-1] + 1) * _GROUP]))


def shuffle_elect(thread_extent: int) -> Value:
    """True in one thread of each run of `thread_extent`, rounded up to whole warps. With 0, in one of the block."""
    thread = current().kernel().thread
    run = -(-constant(thread_extent, "thread_extent") // _WARP) * _WARP
    return Value(ir.equal(thread % run if run > 0 else thread, 0))


def get_warp_group_idx(warp_size: Scalar | None = None, warps_per_group: Scalar | None = None) -> Value:
    """The number of the thread's group of four warps of 32, or of the sizes given."""
    lanes = _WARP if warp_size is None else warp_size
    warps = _GROUP // _WARP if warps_per_group is None else warps_per_group
    return Value(current().kernel().thread) // (lanes * warps)
