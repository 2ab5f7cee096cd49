"""Block-scaled products whose authors put the scales in tensor memory. They mean the same on targets that have none."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import SimulationError, TileLangError

M, K, DEPTH = 256, 384, 64
FLOAT8, FLOAT4 = "float8_e4m3fn", "float4_e2m1fn"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def with_roles(n=128, blocks=1, runs=(32, 64), b_is_nk=True, b_dtype=FLOAT8, waits=True, first=0):
    """One warp loads, one reorders the scales and one multiplies. A word has the scales of a line for four runs."""
    share, paired = n // blocks, blocks == 2
    words = [-(-K // (4 * run)) for run in runs]

    @T.prim_func
    def main(
        A: T.Tensor((M, K), FLOAT8),
        SA: T.Tensor((words[0] * M,), "uint32"),
        B: T.Tensor((n, K) if b_is_nk else (K, n), b_dtype),
        SB: T.Tensor((words[1] * n,), "uint32"),
        C: T.Tensor((M, n), "float32"),
    ):
        with T.Kernel(M // 128, threads=256, cluster_dims=blocks) as row:
            a = T.alloc_shared((2, 128, DEPTH), FLOAT8)
            stored = T.float4_e2m1_unpacked if b_dtype == FLOAT4 else b_dtype
            b = T.alloc_shared((2, share, DEPTH) if b_is_nk else (2, DEPTH, share), stored)
            sa, sb = T.alloc_shared((2, 128), "uint32"), T.alloc_shared((2, n), "uint32")
            total = T.alloc_tmem((128, n), "float32")
            of_a, of_b = T.alloc_tmem((128, 4), "uint32"), T.alloc_tmem((128, n // 32), "uint32")
            loaded, ready = T.alloc_barrier([32, 32]), T.alloc_cluster_barrier([32 * blocks] * 2)
            empty, done = T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            tx, left = T.get_thread_binding(), row % blocks * share
            if tx < 32:
                for k in T.serial(K // DEPTH):
                    slot = k % 2
                    T.barrier_wait(empty[slot], k // 2 + 1)
                    T.tma_copy(A[row * 128, k * DEPTH], a[slot, :, :], barrier=loaded[slot])
                    corner = B[left, k * DEPTH] if b_is_nk else B[k * DEPTH, left]
                    T.tma_copy(corner, b[slot, :, :], barrier=loaded[slot])
                    T.tma_copy(SA[k * DEPTH // (4 * runs[0]) * M + row * 128], sa[slot, :], barrier=loaded[slot])
                    T.tma_copy(SB[k * DEPTH // (4 * runs[1]) * n], sb[slot, :], barrier=loaded[slot])
                    T.barrier_arrive(loaded[slot])
            elif tx < 64:
                for k in T.serial(K // DEPTH):
                    T.barrier_wait(loaded[k % 2], k // 2)
                    T.tcgen05_sf_warp_transpose(sa[k % 2, :])
                    T.tcgen05_sf_warp_transpose(sb[k % 2, :])
                    T.fence_proxy_async()
                    T.mbarrier_arrive(ready[k % 2], 0 if paired else None)
            elif tx < 96:
                if row % blocks == 0:
                    for k in T.serial(K // DEPTH):
                        slot = k % 2
                        T.barrier_wait(ready[slot] if waits else loaded[slot], k // 2)
                        if k * DEPTH % (4 * runs[0]) == 0:
                            T.tcgen05_cp_warpx4(sa[slot, :], of_a, use_2cta=paired)
                        if k * DEPTH % (4 * runs[1]) == 0:
                            T.tcgen05_cp_warpx4(sb[slot, :], of_b, use_2cta=paired)
                        T.tcgen05_gemm_blockscaled(
                            *(a[slot, :, :], b[slot, :, :], total, of_a, of_b),
                            transpose_B=b_is_nk,
                            clear_accum=k == 0,
                            mbar=empty[slot],
                            k_start=first + k * DEPTH,
                            sf_a_granularity_k=runs[0],
                            sf_b_granularity_k=runs[1],
                            use_2cta=paired,
                        )
                    T.tcgen05_mma_arrive(done, arrive_2cta=paired)
            elif tx >= 128:
                T.barrier_wait(done, 0)
                T.copy(total, C[row * 128, 0])

    return main


def in_step():
    """All threads do everything, and `T.gemm_blockscaled` waits for itself. The scales share a tile."""

    @T.prim_func
    def main(
        A: T.Tensor((M, K), FLOAT8),
        SA: T.Tensor((M,), "uint32"),
        B: T.Tensor((128, K), FLOAT8),
        SB: T.Tensor((128,), "uint32"),
        C: T.Tensor((M, 128), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((M, 128), FLOAT8), T.alloc_shared((128, 128), FLOAT8)
            words, done = T.alloc_shared((M + 128,), "uint32"), T.alloc_barrier(1)
            total, scales = T.alloc_tmem((M, 128), "float32"), T.alloc_tmem((128, 12), "uint32")
            T.copy(SA, words[:M])
            T.copy(SB, words[M:])
            if T.get_thread_binding() < 32:
                T.tcgen05_sf_warp_transpose(words)
            T.tcgen05_cp_warpx4(words[:M], scales)
            T.tcgen05_cp_warpx4(words[M:], scales, 8)
            for k in T.serial(K // 128):
                T.copy(A[0, k * 128], a)
                T.copy(B[0, k * 128], b)
                runs = {"k_start": k * 128, "sf_a_granularity_k": 128, "sf_b_granularity_k": 128}
                T.gemm_blockscaled(a, b, total, scales[:, :8], scales[:, 8:], False, True, 0, k == 0, mbar=done, **runs)
            T.copy(total, C)

    return main


def check(program, target, runs=(32, 64), b_is_nk=True):
    random, arguments, values = np.random.default_rng(0), [], []
    for param, run, lines in zip(program.params[0:4:2], runs, program.params[-1].dims, strict=True):
        elements = random.integers(-4, 5, (lines, K)).astype(str(param.dtype))
        octets = elements.view(np.uint8)
        octets = octets[:, 0::2] | octets[:, 1::2] << 4 if param.dtype == FLOAT4 else octets
        stored = torch.from_numpy(octets).view(T.dtype(param.dtype).as_torch())
        scales = random.choice([0.5, 1, 2], (lines, -(-K // (4 * run)) * 4))
        words = scales.astype(ml_dtypes.float8_e8m0fnu).view(np.uint32).T.flatten()
        arguments += [stored if b_is_nk or not arguments else stored.T.contiguous(), torch.from_numpy(words)]
        values.append(elements.astype(float) * scales.repeat(run, 1)[:, :K])
    kernel = tilelang.compile(program, out_idx=-1, target=target)
    np.testing.assert_array_equal(kernel(*arguments), values[0] @ values[1].T)
    used = {remark.instruction for remark in kernel.report if remark.code == "instruction.gemm"}
    assert (used == {"tcgen05.k32.f32.e4m3.e4m3.mxfp8"}) == target.endswith(("sm_100a", "sm_103a"))


@pytest.mark.parametrize("target", ["sim:sm_100a", *map(slow, ["reference", "host:sm_100a", "sim:sm_90a", "cpu"])])
def test_roles(target):
    check(with_roles(), target)


@pytest.mark.parametrize("target", [slow("sim:sm_100a"), "reference", "host:sm_103a"])
def test_a_pair_of_blocks(target):
    check(with_roles(256, blocks=2, runs=(128, 32), b_is_nk=False), target, (128, 32), b_is_nk=False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sim:sm_100a", "reference", "host:sm_100a"])
def test_float4_beside_float8(target):
    check(with_roles(blocks=2, b_dtype=FLOAT4), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sim:sm_100a", "reference", "host:sm_100a"])
def test_a_product_that_waits_for_itself(target):
    check(in_step(), target, (128, 128))


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 2])
def test_it_builds(blocks):
    (figures,) = tilelang.compile(with_roles(blocks=blocks), target="sm_100a").resources.values()
    assert figures["registers"] and not figures["spill_bytes"]


@pytest.mark.slow
def test_scales_that_are_copied_too_soon_are_found():
    with pytest.raises(SimulationError, match=r"race on s[ab]"):
        check(with_roles(waits=False), "sim:sm_100a")


@pytest.mark.parametrize(
    "mistake, cause",
    [({"runs": (16, 32)}, "every 16 steps"), ({"n": 192}, "runs of 128"), slow({"first": 16}, "k_start is not known")],
)
def test_mistakes_are_refused(mistake, cause):
    with pytest.raises(TileLangError, match=cause):
        tilelang.compile(with_roles(**mistake), target="sim:sm_100a")
