"""The operations in `T` on Blackwell's tensor memory. Other targets keep such tiles in shared memory."""

from __future__ import annotations

from typing import Any

from tilelang_core import dialect, ir
from tilelang_core.dialect import Buffer, Scalar, Tile, invalid

_WARP = 32
_ALL_LANES = ir.Const(2**_WARP - 1, ir.UINT32)
_RUN = 128
"""The words of scales that one instruction copies."""


def alloc_tmem(shape: Any, dtype: object) -> Buffer:
    """A tile in tensor memory, which holds results of `T.tcgen05_gemm` and may hold its `A`. It starts unspecified.

    Whole warpgroups reach it, or slices of it, with `T.copy`, which is finished when it returns.
    """
    return dialect.allocate_held(shape, dtype)


def deallocate_tmem(tmem: Buffer) -> None:
    """Has no effect: a block keeps its tensor memory until it ends."""


def tcgen05_gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: int = 0,
    clear_accum: Scalar = False,
    *,
    mbar: Tile | None = None,
    use_2cta: bool = False,
    annotations: object = None,
) -> None:
    """Starts `C += A @ B`, where `C` is in tensor memory. The first of the threads that reach it does so for all.

    `mbar` gets one arrival when this product and that thread's earlier ones are done. Until then, leave `A`, `B` and
    `C` alone, except that further products may add to `C`. float32 inputs are cut to TF32.

    With `use_2cta`, the two blocks of a cluster multiply together, and only the first starts it. Each has its own rows
    of `A` and `C`, and half of the columns of `B`, so `C` is twice as wide as the `B` given. Both get the arrival.
    """
    _require_tensor_memory("T.tcgen05_gemm", C=C)
    dialect.start_product(A, B, C, (transpose_A, transpose_B), clear_accum, mbar, bool(use_2cta))


def tcgen05_gemm_blockscaled(
    A: Tile,
    B: Tile,
    C: Tile,
    SFA_tmem: Tile,
    SFB_tmem: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Scalar = False,
    wg_wait: int = 0,
    mbar: Tile | None = None,
    *,
    k_start: Scalar,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """`T.tcgen05_gemm` of float8 or float4 tiles, with the E8M0 scales that `T.tcgen05_cp_warpx4` has copied.

    Each row of `A` and each column of `B` has one word of four scales. Step `k` of the tiles takes its byte
    `(k_start + k) // granularity % 4`. The granularities and `k_start` are multiples of 32. With `use_2cta`, each block
    has the scales of all columns of `C`. `wg_wait` has no effect.
    """
    _require_tensor_memory("T.tcgen05_gemm_blockscaled", C=C, SFA=SFA_tmem, SFB=SFB_tmem)
    scales = dialect.Scales(SFA_tmem, SFB_tmem, sf_a_granularity_k, sf_b_granularity_k, k_start)
    dialect.start_product(A, B, C, (transpose_A, transpose_B), clear_accum, mbar, bool(use_2cta), scales)


def tcgen05_sf_warp_transpose(smem_src: Tile) -> None:
    """One warp reorders a shared vector with a word of scales for each line, as `T.tcgen05_cp_warpx4` needs it.

    In each run of 128 words, word `32 * i + j` moves to `4 * j + i`.
    """
    region = dialect.region_of(smem_src)
    count = ir.as_int(region.extents[-1]) if len(region.shape) == 1 else None
    if region.buffer.memory != ir.SHARED or not count or count % _RUN:
        raise invalid(f"{smem_src} is not a row of a shared tile, in runs of {_RUN}.", "Give each line one word.")
    lane = dialect.current().kernel().thread % _WARP
    places = [(run, i) for run in range(0, count, _RUN) for i in range(_RUN // _WARP)]
    words = [ir.Var("word", region.buffer.dtype) for _ in places]
    for word, (run, i) in zip(words, places, strict=True):
        dialect.emit(ir.Let(word, region.buffer[region.at([run + _WARP * i + lane])]))
    dialect.emit(ir.Call(ir.operations.SYNC_WARP, (_ALL_LANES,)))
    for word, (run, i) in zip(words, places, strict=True):
        dialect.emit(ir.Store(region.buffer, region.at([run + 4 * lane + i]), word))
    dialect.emit(ir.Call(ir.operations.SYNC_WARP, (_ALL_LANES,)))


def tcgen05_cp_warpx4(smem_src: Tile, tmem_dst: Tile, tmem_col_offset: Scalar = 0, *, use_2cta: bool = False) -> None:
    """Starts to copy such a vector to a tile of 128 rows of uint32 in tensor memory: each run to the next 4 columns.

    The first of the threads that reach it does so for all, in order with its products, and their arrivals cover it.
    With `use_2cta`, the first block of a pair starts it, and each copies its own vector.
    """
    dialect.hold_scales(smem_src, tmem_dst, tmem_col_offset, bool(use_2cta))


def _require_tensor_memory(operation: str, **tiles: Tile) -> None:
    for role, tile in tiles.items():
        if not dialect.region_of(tile).buffer.storage.held_by_engine:
            cause = f"{role} of {operation} must be in tensor memory, but {tile} is not."
            raise invalid(cause, "Allocate it with T.alloc_tmem.")


def tcgen05_mma_arrive(mbar: Tile, arrive_2cta: bool = False) -> None:
    """Each warp arrives once, when the products that it has started are done. With `arrive_2cta`, in both blocks."""
    dialect.arrive_after_products(mbar, _WARP, bool(arrive_2cta))


def tcgen05_before_thread_sync() -> None:
    """Has no effect: the compiler fences tensor memory before each barrier and arrival."""


def tcgen05_after_thread_sync() -> None:
    """Has no effect: the compiler fences tensor memory after each barrier and wait."""


NAMES: dict[str, Any] = {
    "alloc_tmem": alloc_tmem,
    "deallocate_tmem": deallocate_tmem,
    "tcgen05_after_thread_sync": tcgen05_after_thread_sync,
    "tcgen05_before_thread_sync": tcgen05_before_thread_sync,
    "tcgen05_cp_warpx4": tcgen05_cp_warpx4,
    "tcgen05_gemm": tcgen05_gemm,
    "tcgen05_gemm_blockscaled": tcgen05_gemm_blockscaled,
    "tcgen05_mma_arrive": tcgen05_mma_arrive,
    "tcgen05_sf_warp_transpose": tcgen05_sf_warp_transpose,
}
