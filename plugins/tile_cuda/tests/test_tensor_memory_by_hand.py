"""Kernels whose authors use tensor memory themselves. They mean the same on targets that have none."""

import functools

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import SimulationError, TileLangError

M, N, K = 200, 64, 160
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TARGETS = ["sim:sm_100a", "reference", *map(slow, ["host:sm_100a", "sim:sm_90a", "sim:sm_80", "cpu"])]


def with_roles(waits=True):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, 128), threads=384) as row:
            a, b = T.alloc_shared((2, 128, 32), "float16"), T.alloc_shared((2, N, 32), "float16")
            total = T.alloc_tmem((128, N), "float32")
            full, empty, done = T.alloc_barrier([32, 32]), T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            tx = T.get_thread_binding()
            if tx < 32:
                for k in T.serial(K // 32):
                    T.barrier_wait(empty[k % 2], k // 2 + 1)
                    T.tma_copy(A[row * 128, k * 32], a[k % 2, :, :], barrier=full[k % 2])
                    T.tma_copy(B[0, k * 32], b[k % 2, :, :], barrier=full[k % 2])
                    T.barrier_arrive(full[k % 2])
            elif tx < 64:
                for k in T.serial(K // 32):
                    T.barrier_wait(full[k % 2], k // 2)
                    left, right = a[k % 2, :, :], b[k % 2, :, :]
                    T.tcgen05_gemm(left, right, total, transpose_B=True, clear_accum=k == 0, mbar=empty[k % 2])
                T.tcgen05_mma_arrive(done)
            elif tx >= 128:
                if waits:
                    T.barrier_wait(done, 0)
                T.copy(total, C[row * 128, 0])

    return main


def in_pairs(cluster=2, barrier=T.alloc_cluster_barrier):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(2, threads=256, cluster_dims=cluster) as row:
            a, b = T.alloc_shared((2, 128, 32), "float16"), T.alloc_shared((2, N // 2, 32), "float16")
            total = T.alloc_tmem((128, N), "float32")
            full, empty, done = barrier([64, 64]), T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            tx = T.get_thread_binding()
            if tx < 32:
                for k in T.serial(K // 32):
                    T.barrier_wait(empty[k % 2], k // 2 + 1)
                    T.tma_copy(A[row * 128, k * 32], a[k % 2, :, :], barrier=full[k % 2])
                    T.tma_copy(B[row * (N // 2), k * 32], b[k % 2, :, :], barrier=full[k % 2])
                    T.mbarrier_arrive(full[k % 2], 0)
            elif tx < 64:
                if row == 0:
                    for k in T.serial(K // 32):
                        T.barrier_wait(full[k % 2], k // 2)
                        left, right = a[k % 2, :, :], b[k % 2, :, :]
                        T.tcgen05_gemm(left, right, total, False, True, 0, k == 0, mbar=empty[k % 2], use_2cta=True)
                    T.tcgen05_mma_arrive(done, arrive_2cta=True)
            elif tx >= 128:
                T.barrier_wait(done, 0)
                T.copy(total, C[row * 128, 0])

    return main


def in_slices(tiles=2, threads=128):
    """A comes from tensor memory, plain gemms wait for themselves, and the results are a stack."""

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, 64), threads=threads) as row:
            a, b = T.alloc_tmem((64, K), "float16"), T.alloc_shared((N, K), "float16")
            halves, sums = T.alloc_tmem((tiles, 64, N), "float32"), T.alloc_fragment((tiles, 64, N), "float32")
            T.copy(A[row * 64, 0], a)
            T.copy(B, b)
            T.clear(sums)
            T.copy(sums, halves)
            for k in T.serial(K // 32):
                T.gemm(a[:, k * 32 : k * 32 + 32], b[:, k * 32 : k * 32 + 32], halves[k % 2, :, :], transpose_B=True)
            T.copy(halves, sums)
            for i, j in T.Parallel(64, N):
                C[row * 64 + i, j] = sums[0, i, j] + sums[1, i, j]

    return main


def in_step():
    """Nothing of the author's keeps the first warp from ending two phases before another has seen one."""

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, 128), threads=128) as row:
            a, b = T.alloc_shared((128, K), "float16"), T.alloc_shared((N, K), "float16")
            total, done = T.alloc_tmem((128, N), "float32"), T.alloc_barrier(1)
            T.copy(A[row * 128, 0], a)
            T.copy(B, b)
            for k in T.serial(K // 32):
                left, right = a[:, k * 32 : k * 32 + 32], b[:, k * 32 : k * 32 + 32]
                T.tcgen05_gemm(left, right, total, transpose_B=True, clear_accum=k == 0, mbar=done)
                T.barrier_wait(done, k)
            T.copy(total, C[row * 128, 0])

    return main


def crowded():
    """Three tiles of 64 rows by 256 columns fit only if two share their columns."""

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, 64), threads=128) as row:
            a, b = T.alloc_shared((64, K), "float16"), T.alloc_shared((N, K), "float16")
            x, y, z = (T.alloc_tmem((64, 256), "float32") for _ in range(3))
            total, part = T.alloc_fragment((64, N), "float32"), T.alloc_fragment((64, N), "float32")
            done = T.alloc_barrier(1)
            T.copy(A[row * 64, 0], a)
            T.copy(B, b)
            T.tcgen05_gemm(a[:, :32], b[:, :32], x[:, 64:128], transpose_B=True, clear_accum=True)
            T.tcgen05_gemm(a[:, 32:96], b[:, 32:96], y[:, 64:128], transpose_B=True, clear_accum=True)
            T.tcgen05_gemm(a[:, 96:], b[:, 96:], z[:, 64:128], transpose_B=True, clear_accum=True, mbar=done)
            T.barrier_wait(done, 0)
            for tile in (x, y, z):
                T.copy(tile[:, 64:128], part)
                for i, j in T.Parallel(64, N):
                    total[i, j] += part[i, j]
            T.copy(total, C[row * 64, 0])

    return main


def check(program, target):
    kernel = tilelang.compile(program, out_idx=-1, target=target)
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, (rows, K), generator=generator).half() for rows in (M, N))
    assert torch.equal(kernel(a, b), a.float() @ b.float().T)
    used = {remark.instruction for remark in kernel.report if remark.code == "instruction.gemm"}
    assert (used == {"tcgen05.k16.f32.f16.f16"}) == target.endswith("sm_100a")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kernel", [with_roles, slow(in_slices), slow(in_step)])
def test_results(kernel, target):
    check(kernel(), target)


@pytest.mark.parametrize("target", ["sim:sm_100a", slow("host:sm_100a")])
def test_tiles_of_64_rows_share_columns(target):
    check(crowded(), target)


@pytest.mark.parametrize("target", ["sim:sm_100a", "reference", slow("host:sm_100a")])
def test_a_pair_of_blocks(target):
    check(in_pairs(), target)


@pytest.mark.slow
def test_mistakes_with_pairs():
    with pytest.raises(SimulationError, match=r"race|uninitialised"):
        check(in_pairs(barrier=T.alloc_barrier), "sim:sm_100a")
    with pytest.raises(TileLangError, match="clusters of two"):
        check(in_pairs(cluster=1), "sim:sm_100a")
    with pytest.raises(TileLangError, match="sm_90a cannot do this product"):
        check(in_pairs(), "sim:sm_90a")


def test_a_missing_wait_is_found():
    with pytest.raises(SimulationError, match="total"):
        check(with_roles(waits=False), "sim:sm_100a")


@pytest.mark.parametrize(
    "program, cause",
    [(in_slices(threads=96), "cannot share this copy"), (in_slices(tiles=8), "bytes of tensor memory")],
)
def test_what_the_hardware_cannot_do_is_refused(program, cause):
    with pytest.raises(TileLangError, match=cause):
        tilelang.compile(program, target="sim:sm_100a")
