"""The operations in `T` on Blackwell's tensor memory. Other targets keep such tiles in shared memory."""

from __future__ import annotations

from typing import Any

from tilelang_core import dialect
from tilelang_core.dialect import Buffer, Scalar, Tile, invalid

_WARP = 32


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
    if not dialect.region_of(C).buffer.storage.held_by_engine:
        raise invalid(
            f"C of T.tcgen05_gemm must be in tensor memory, but {C} is not.", "Allocate it with T.alloc_tmem."
        )
    dialect.start_product(A, B, C, (transpose_A, transpose_B), clear_accum, mbar, bool(use_2cta))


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
    "tcgen05_gemm": tcgen05_gemm,
    "tcgen05_mma_arrive": tcgen05_mma_arrive,
}
