"""Which way long rows and other threads' elements take. The conformance suite has many more of their results."""

import re

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import softmax


def simulated(program, target="sm_90a"):
    return tilelang.compile(program, out_idx=-1, target=f"sim:{target}")


def codes(kernel):
    return {remark.code: remark for remark in kernel.report}


@pytest.mark.parametrize(
    "target, length, code, count",
    [
        ("sm_90a", 20001, "fit.rows_in_cluster", 2),
        ("gfx942", 120001, "fit.streamed_rows", 4),
        ("sm_80", 2049, "schedule.aligned_rows", None),
    ],
)
def test_long_rows_are_cut_and_move_as_vectors(target, length, code, count):
    kernel = simulated(softmax.get_tir(2, length), target)
    x = torch.randn(2, length).half()
    torch.testing.assert_close(kernel(x), x.float().softmax(1).half())
    assert codes(kernel)[code].count == count
    assert re.search(r"(move<16>|move_16)\(&Y\[", kernel.get_kernel_source())


def test_a_short_even_row_stays_whole():
    assert not codes(simulated(softmax.get_tir(2, 4096)))


def test_the_report_says_what_holds_a_row_together():
    @T.prim_func
    def main(X: T.Tensor((2, 65536), "float32"), Y: T.Tensor((2, 65536), "float32")):
        with T.Kernel(2, threads=1024) as row:
            x = T.alloc_fragment(65536, "float32")
            T.copy(X[row, 0], x)
            for j in T.Parallel(65536):
                Y[row, j] = x[j] + x[j ^ 1]

    assert "x is not indexed by the loop's own column" in codes(simulated(main))["fit.whole_rows"].text


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("distance, code", [(4, "conversion.by_shuffles"), (256, "conversion.through_shared")])
def test_only_elements_within_a_warp_are_shuffled(target, distance, code):
    @T.prim_func
    def main(X: T.Tensor(512, "float32"), Y: T.Tensor(512, "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(512, "float32")
            T.copy(X, x)
            for j in T.Parallel(512):
                Y[j] = x[j] - 2 * x[j ^ distance]

    kernel, x = simulated(main, target), torch.arange(512.0)
    assert torch.equal(kernel(x), x - 2 * x[torch.arange(512) ^ distance])
    assert set(codes(kernel)) == {code}


@pytest.mark.parametrize("target, dtype", [("sm_90a", "float16"), ("sm_90a", "float32"), ("gfx942", "float32")])
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_transposes_have_no_bank_conflicts(target, dtype, allocate):
    @T.prim_func
    def main(X: T.Tensor((64, 64), dtype), Y: T.Tensor((64, 64), dtype)):
        with T.Kernel(1, threads=128):
            x, y = allocate((64, 64), dtype), allocate((64, 64), dtype)
            T.copy(X, x)
            for i, j in T.Parallel(64, 64):
                y[i, j] = x[j, i]
            T.copy(y, Y)

    kernel, x = simulated(main, target), torch.randn(64, 64).to(getattr(torch, dtype))
    assert torch.equal(kernel(x), x.T)
    assert "conversion.swizzled" in codes(kernel) and not any(kernel.simulation.bank_conflicts.values())


def test_a_loop_follows_a_fragment_that_it_reads_down_the_columns():
    @T.prim_func
    def main(X: T.Tensor((4, 1024), "float32"), Y: T.Tensor((4, 1024), "float32")):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_fragment((4, 1024), "float32"), T.alloc_fragment((4, 1024), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(4, 1024):
                y[i, j] = 0
                for k in T.serial(4):
                    y[i, j] += x[k, j] * (i + k)
            T.copy(y, Y)

    kernel, x = simulated(main), torch.arange(4096.0).view(4, 1024)
    assert torch.equal(kernel(x), (torch.arange(4.0)[:, None] + torch.arange(4.0)) @ x) and not codes(kernel)


def test_replicas_of_a_small_tile_are_not_merged():
    @T.prim_func
    def main(X: T.Tensor((4, 4), "float32"), Y: T.Tensor(4, "float32")):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment(4, "float32")
            T.copy(X, x)
            T.reduce_sum(x, y, dim=1)
            T.copy(y, Y)

    kernel, x = simulated(main), torch.arange(16.0).view(4, 4)
    assert torch.equal(kernel(x), x.sum(1))
    source = kernel.get_kernel_source()
    assert source.count("__shfl_xor_sync") == 2 and "__syncthreads" not in source


def test_a_fragment_that_is_filled_in_quarters_is_exchanged_once():
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            x, a = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            y = T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            for top, left in ((0, 0), (0, 32), (32, 0), (32, 32)):
                for i, j in T.Parallel(32, 32):
                    a[top + i, left + j] = x[left + i, top + j]
            T.gemm(a, x, y, clear_accum=True)
            T.copy(y, Y)

    kernel, x = simulated(main), torch.randint(-2, 3, (64, 64)).half()
    a = x.view(2, 32, 2, 32).permute(2, 1, 0, 3).reshape(64, 64)
    assert torch.equal(kernel(x), a.float() @ x.float())
    assert kernel.get_kernel_source().count("ldmatrix_x4(&a") == 1


def test_an_odd_row_moves_as_vectors_in_a_loop_over_one_row():
    @T.prim_func
    def main(X: T.Tensor((3, 1201), "float16"), Y: T.Tensor((3, 1201), "float16")):
        with T.Kernel(3, threads=64) as row:
            x = T.alloc_fragment((1, 1201), "float32")
            largest = T.alloc_fragment((1,), "float32")
            for i, j in T.Parallel(1, 1201):
                x[i, j] = X[row + i, j]
            T.reduce_max(x, largest, dim=1)
            for i, j in T.Parallel(1, 1201):
                Y[row + i, j] = x[i, j] - largest[i]

    x = torch.randint(0, 99, (3, 1201)).half()
    assert torch.equal(tilelang.compile(main, out_idx=1, target="sim:sm_90a")(x), x - x.amax(1, keepdim=True))
    assert "tl_move<16>(&Y[" in tilelang.compile(main, target="sm_90a").get_kernel_source()
