"""Clusters of blocks that run together, and launches that start before the one ahead of them has ended."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.language import barriers, copies
from tilelang_core.language.buffers import Tile
from tilelang_core.language.diagnostics import invalid
from tilelang_core.language.kernel import Kernel, Launcher
from tilelang_core.language.loops import each_point
from tilelang_core.language.multicast import senders_source
from tilelang_core.language.pairing import matched_regions, paired
from tilelang_core.language.threads import get_block_binding
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, constant, converted


def ClusterKernel(
    *blocks: Scalar,
    cluster_dims: Sequence[int] | int,
    threads: Sequence[int] | int | None = None,
    prelude: str | None = None,
    name: str | None = None,
) -> Launcher:
    """`T.Kernel` with `cluster_dims`: boxes of so many blocks run at once, and can wait for one another."""
    return Kernel(*blocks, threads=threads, prelude=prelude, cluster_dims=cluster_dims, name=name)


def get_cluster_size() -> int:
    """The number of blocks in a cluster."""
    return math.prod(current().kernel().cluster_shape)


def get_cluster_id(dim: int = 0) -> Value:
    """The index of the block's cluster along an axis of the grid."""
    return get_block_binding(dim) // current().kernel().cluster_shape[dim]


def block_rank_in_cluster() -> Value:
    """The block's position in its cluster, with x fastest."""
    launch = current().kernel()
    within = [block % size for block, size in zip(launch.blocks, launch.cluster_shape, strict=True)]
    return Value(ir.flatten(within[::-1], ir.as_exprs(launch.cluster_shape[::-1])))


def cluster_sync() -> None:
    """Waits for every thread of the cluster, and sees what they have written."""
    emit(ir.ClusterBarrier())


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`."""
    emit(ir.ClusterBarrier(waits=False))


def cluster_arrive_relaxed() -> None:
    """The first half of `T.cluster_sync`, but it publishes no writes."""
    emit(ir.ClusterBarrier(waits=False, publishes=False))


def cluster_wait() -> None:
    """The second half of `T.cluster_sync`."""
    emit(ir.ClusterBarrier(arrives=False))


def copy_cluster(
    src: Tile,
    dst: Tile,
    *,
    dst_block: Scalar | None = None,
    cluster_mask: int | None = None,
    remote_barrier: Tile | None = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    loop_layout: object = None,
) -> None:
    """Copies into the shared tile `dst` of the block of rank `dst_block`, and then arrives once at its barrier.

    Without `dst_block` it is `T.copy`: the blocks of `cluster_mask` each get the source that the lowest of them names.
    """
    if dst_block is None:
        _shared_load(src, dst, constant(cluster_mask or 0, "cluster_mask"))
        return
    source, destination = matched_regions(src, dst)
    if destination.buffer.memory != ir.SHARED:
        raise invalid(f"{dst} is not in shared memory, so no other block has it.", "Copy into a shared tile.")
    barriers.ordered_by_hand()
    trace = current()
    rank = trace.let(converted(dst_block, ir.INT32))
    for offsets in each_point(source.shape):
        value = ir.cast(source.buffer[source.at(offsets)], destination.buffer.dtype)
        target = ir.Address(destination.buffer, destination.at(offsets), "w", 1)
        with trace.when(copies.within_buffer(ir.Load(target.buffer, target.indices))):
            emit(ir.Call(explicit.STORE_IN_BLOCK, (target, rank, value)))
    if remote_barrier is not None:
        channel, slot = barriers.barrier_slot(remote_barrier)
        emit(ir.TeamBarrier())
        for _ in each_point((ir.ONE,)):
            emit(ir.Signal(channel, slot=slot, rank=rank))


def _shared_load(src: Tile, dst: Tile, mask: int) -> None:
    if mask.bit_count() < 2:
        copies.copy(src, dst)
        return
    pairing = paired(src, dst)
    if pairing.is_whole is not ir.TRUE:
        raise invalid(f"Blocks can share only the load of a whole tile, but {src} may not fill {dst}.", "Use T.copy.")
    source, destination = pairing.whole
    emit(ir.Copy(senders_source(source, mask), destination))


def pdl_sync() -> None:
    """Lets this launch start before the one ahead of it has ended. It waits for that before it touches memory.

    In a kernel that is ordered by hand, the calling threads wait here, and not before.
    """
    current().kernel().dependent = True
    emit(ir.Call(explicit.AWAIT_LAUNCH))


def pdl_trigger() -> None:
    """Lets a following launch that calls `T.pdl_sync` start, once every block has come here."""
    emit(ir.Call(explicit.RELEASE_LAUNCH))
