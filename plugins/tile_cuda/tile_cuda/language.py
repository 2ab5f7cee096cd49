"""NVIDIA's own operations in `T`, for kernels whose authors order the asynchronous work by hand.

They record IR that names no chip, so other targets can do the same work at once.
"""

from __future__ import annotations

import os
from typing import Any

from tile_cuda import listings, raw_copies, raw_products, tensor_memory_language
from tilelang_core import dialect, ir
from tilelang_core.dialect import Buffer, Scalar, Tile, Value, constant, converted, emit, invalid
from tilelang_core.ir import explicit

dialect.hide_frames(os.path.dirname(__file__))

_WARP = 32
_REGISTER_COUNTS = range(24, 257, 8)


def tma_copy(
    src: Tile,
    dst: Tile,
    *,
    barrier: Tile | None = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: object = None,
) -> None:
    """Starts a copy between a tensor and shared memory. The first of the threads that reach it does so for all.

    A load keeps the phase of `barrier` open until it has landed; it neither arrives nor waits. A store is one group of
    that first thread, for `T.tma_store_wait`. Outside the tensor, a load reads zeros and a store writes nothing.

    Args:
        src: What is read.
        dst: What is written. It has the dtype and the constant shape of `src`.
        barrier: For a load, the barrier that it reports to.
        cluster_mask: The ranks of blocks that all make this load, from one source. One of them reads it for all.
        leader_scope_threads: Each run of so many threads makes a copy of its own.
        eviction_policy: As for `T.copy`.
        annotations: More hints.
    """
    group = constant(leader_scope_threads or 0, "leader_scope_threads")
    if group < 0 or group % _WARP:
        raise invalid(f"leader_scope_threads is {group}, which is not whole warps.", "Use a multiple of 32.")
    dialect.start_copy(src, dst, barrier, group, constant(cluster_mask or 0, "cluster_mask"), eviction_policy)
    if barrier is None:
        tma_store_arrive()


def tma_store_arrive() -> None:
    """Closes a group of the thread's stores."""
    emit(ir.Commit(explicit.ASYNC_STORES))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until at most `count` of the thread's groups of stores are pending.

    The others have then read their tiles, and with `read=False` they have also reached their tensors.
    """
    emit(ir.Wait(explicit.ASYNC_STORES, _pending(count), until_stored=not read))


def _pending(count: Scalar) -> int:
    pending = constant(count, "The number of pending groups")
    if pending < 0:
        raise invalid(f"A wait cannot leave {pending} groups pending.", "Pass 0 to wait for all.")
    return pending


def ptx_cp_async(dst_access_ptr: Value, src_access_ptr: Value, num_elems: int, predicate: Scalar | None = None) -> None:
    """The thread starts to copy `num_elems` neighbours from a tensor to shared memory, or zeros unless `predicate`.

    Both pointers come from `T.access_ptr`. Wait with `T.ptx_commit_group` and `T.ptx_wait_group`, or with
    `T.cp_async_barrier_noinc`. It runs ahead where the elements are 4, 8 or 16 aligned bytes.
    """
    valid = ir.TRUE if predicate is None else dialect.truth(predicate)
    dialect.start_fetch(src_access_ptr, dst_access_ptr, constant(num_elems, "num_elems"), valid)


def cp_async_barrier_noinc(barrier: Tile) -> None:
    """Each thread arrives at the barrier later, once its copies by `T.ptx_cp_async` have landed."""
    channel, slot = dialect.barrier_slot(barrier)
    emit(ir.Signal(channel, slot=slot, after=explicit.ASYNC_COPIES))


def mbarrier_expect_tx(mbarrier: Tile, tx: Scalar) -> None:
    """Each thread makes the barrier's phase wait for `tx` more bytes, which foreign code then delivers."""
    emit(explicit.Expect(*dialect.barrier_slot(mbarrier), converted(tx, ir.INT32)))


def mbarrier_arrive_expect_tx(mbarrier: Tile, tx: Scalar) -> None:
    """`T.mbarrier_expect_tx`, and then `T.mbarrier_arrive`."""
    mbarrier_expect_tx(mbarrier, tx)
    channel, slot = dialect.barrier_slot(mbarrier)
    emit(ir.Signal(channel, slot=slot))


def fence_proxy_async() -> None:
    """Orders the thread's accesses to shared memory before later ones by TMA and `wgmma`.

    The compiler places this fence wherever it sees the need, so only foreign code depends on it.
    """
    emit(ir.Fence("async_proxy"))


def wgmma_gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: int = 0,
    clear_accum: Scalar = False,
    annotations: object = None,
) -> None:
    """`T.gemm` without its wait. It is one group for `T.wait_wgmma`.

    Until then, leave `A`, `B` and `C` alone, except that further products may add to `C`. It sums as the instruction
    does: float32 inputs are cut to TF32, and a long float8 sum loses bits.
    """
    if dialect.region_of(C).buffer.memory != ir.FRAGMENT:
        raise invalid(f"C of T.wgmma_gemm must be a fragment, but {C} is not.", "Allocate it with T.alloc_fragment.")
    with dialect.deferring():
        dialect.gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    warpgroup_commit_batch()


def warpgroup_commit_batch() -> None:
    """Closes a group of products that foreign code or `T.ptx_wgmma_ss` has started."""
    emit(ir.Commit(explicit.ASYNC_PRODUCTS))


def wait_wgmma(id: int = 0) -> None:
    """Waits until at most `id` of the warpgroup's groups of products are pending. They finish in order."""
    emit(ir.Wait(explicit.ASYNC_PRODUCTS, _pending(id)))


def warpgroup_fence_operand(
    buffer_or_ptr: Buffer | Value, offset: Scalar = 0, num_regs: object = None, dtype: object = None
) -> None:
    """Keeps the uses of registers on their side of it. `T.wait_wgmma` does so itself, unless foreign code has them."""
    dialect.pin_registers(buffer_or_ptr)


def set_max_nreg(reg_count: int, is_inc: int = 0) -> None:
    """Asks for so many registers for each thread of the calling warpgroups, from those that others give up.

    It changes only speed. If the requests together cannot be met, all are ignored, and the report says so.
    """
    count = constant(reg_count, "The number of registers")
    if count not in _REGISTER_COUNTS:
        raise invalid(f"A thread cannot have {count} registers.", "Ask for a multiple of 8 from 24 to 256.")
    emit(ir.Call(explicit.REGISTER_BUDGET, (ir.as_expr(count),)))


NAMES: dict[str, Any] = {
    **listings.NAMES,
    **raw_copies.NAMES,
    **raw_products.NAMES,
    **tensor_memory_language.NAMES,
    "cp_async_barrier_noinc": cp_async_barrier_noinc,
    "dec_max_nreg": set_max_nreg,
    "fence_proxy_async": fence_proxy_async,
    "inc_max_nreg": set_max_nreg,
    "mbarrier_arrive_expect_tx": mbarrier_arrive_expect_tx,
    "mbarrier_expect_tx": mbarrier_expect_tx,
    "ptx_cp_async": ptx_cp_async,
    "set_max_nreg": set_max_nreg,
    "tma_copy": tma_copy,
    "tma_store_arrive": tma_store_arrive,
    "tma_store_wait": tma_store_wait,
    "wait_wgmma": wait_wgmma,
    "warpgroup_commit_batch": warpgroup_commit_batch,
    "warpgroup_fence_operand": warpgroup_fence_operand,
    "warpgroup_wait": wait_wgmma,
    "wgmma_gemm": wgmma_gemm,
}
