"""Loads that are no boxes of an argument still take the asynchronous paths, with the same results."""

import pytest
import torch

import tilelang
import tilelang.language as T

ROWS, WIDTH, STEPS, BM = 50, 64, 3, 16


@T.macro
def by_index(tile, X, Index, step, i, j):
    row = Index[step * BM + i]
    tile[i, j] = X[row, j]


@T.macro
def masked_by_a_float(tile, X, Index, step, i, j):
    tile[i, j] = T.if_then_else(Index[step * BM + i] % 3 == 0, X[Index[step * BM + i], j], 0.0)


@T.macro
def masked_by_a_branch(tile, X, Index, step, i, j):
    if step * BM + i < 40:
        tile[i, j] = X[step * BM + i - 2, j]
    else:
        tile[i, j] = 0


@T.macro
def in_pieces(tile, X, Index, step, i, j):
    tile[i, j] = X[i + (step * WIDTH + j) // 24, (step * WIDTH + j) % 24 + 48]


@T.macro
def padded_with_ones(tile, X, Index, step, i, j):
    tile[i, j] = T.if_then_else(i < 9, X[Index[step * BM + i], j], 1)


@T.macro
def cut_inside_a_vector(tile, X, Index, step, i, j):
    tile[i, j] = T.if_then_else(j < 21, X[Index[step * BM + i], j], 0)


@T.macro
def misaligned(tile, X, Index, step, i, j):
    tile[i, j] = X[Index[step * BM + i], j + Index[0]]


def gather(element, pitch=WIDTH):
    @T.prim_func
    def main(
        X: T.StridedTensor((ROWS, WIDTH), (pitch, 1), "float16"),
        Index: T.Tensor((STEPS * BM,), "int32"),
        Y: T.Tensor((STEPS, WIDTH, BM), "float16"),
    ):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((BM, WIDTH), "float16")
            for step in T.Pipelined(STEPS, num_stages=2):
                for i, j in T.Parallel(BM, WIDTH):
                    element(tile, X, Index, step, i, j)
                for j, i in T.Parallel(WIDTH, BM):
                    Y[step, j, i] = tile[i, j]

    return main


def instructions_if_right(program, *inputs):
    expected, kernel = (tilelang.compile(program, -1, target=target) for target in ("reference", "sim:sm_90a"))
    assert torch.equal(kernel(*inputs), expected(*inputs))
    return {remark.instruction for remark in kernel.report}


@pytest.mark.parametrize(
    ("element", "is_asynchronous"),
    [
        *((element, True) for element in (by_index, masked_by_a_float, masked_by_a_branch, in_pieces)),
        *((element, False) for element in (padded_with_ones, cut_inside_a_vector, misaligned)),
    ],
)
def test_a_gather_of_whole_vectors_is_asynchronous(element, is_asynchronous):
    index = (torch.arange(STEPS * BM, dtype=torch.int32) * 7 + 5) % (ROWS + 8) - 4
    taken = instructions_if_right(gather(element), torch.randn(ROWS, WIDTH).half(), index)
    assert ("cp.async" in taken) == is_asynchronous


@pytest.mark.parametrize(("pitch", "is_asynchronous"), [(2 * WIDTH, True), (WIDTH + 1, False)])
def test_a_gather_from_a_view_is_asynchronous_if_its_rows_are_aligned(pitch, is_asynchronous):
    index = torch.arange(STEPS * BM, dtype=torch.int32) * 7 % (ROWS + 8) - 4
    taken = instructions_if_right(gather(by_index, pitch), torch.randn(ROWS, pitch).half()[:, :WIDTH], index)
    assert ("cp.async" in taken) == is_asynchronous


def test_tma_reaches_views_and_workspaces():
    @T.prim_func
    def main(X: T.Tensor((64, 2, 64), "float16"), Y: T.Tensor((64, 64), "float16")):
        Between = T.alloc_global((64, 128), "float16")
        with T.Kernel(1):
            whole = T.alloc_shared((64, 128), "float16")
            T.copy(T.reshape(X, (64, 128)), whole)
            T.copy(whole, Between)
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(T.reshape(X, (64, 128))[0, step * 64], a)
                T.copy(Between[0, step * 64], b)
                T.gemm(a, b, total)
            T.copy(total, Y)

    report = tilelang.compile(main, -1, target="sim:sm_90a").report
    assert [remark.instruction for remark in report].count("tma.load") == 2
    instructions_if_right(main, torch.randint(-2, 3, (64, 2, 64)).half())


@pytest.mark.parametrize("mask", [15, 255, 511])
def test_only_integers_that_bfloat16_holds_skip_its_rounding(mask):
    @T.prim_func
    def main(X: T.Tensor((512,), "uint16"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(512):
                code = X[i] & mask
                Y[i] = T.cast(code - 8, "bfloat16")

    instructions_if_right(main, torch.arange(512).to(torch.uint16))
    assert (
        "tl_to_bfloat16(" in tilelang.compile(main, target="sm_90a").get_kernel_source().split("__global__")[1]
    ) == (mask > 255)


@pytest.mark.parametrize("is_written", [False, True])
def test_an_epilogue_reads_its_rows_values_before_the_products_unless_they_change(is_written):
    @T.prim_func
    def main(A: T.Tensor((60, 128), "float16"), Scale: T.Tensor((60,), "float32"), C: T.Tensor((60, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[0, step * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            if is_written:
                T.fill(Scale, 3)
            for i, j in T.Parallel(64, 64):
                C[i, j] = c[i, j] * Scale[i]

    a, scale = torch.randint(-2, 3, (60, 128)).half(), torch.arange(60.0)
    kernel = tilelang.compile(main, -1, target="sim:sm_90a")
    expected = (a.float() @ a.float().T) * (3 if is_written else scale[:, None])
    assert torch.equal(kernel(a, scale)[:, :60], expected)
    body = kernel.get_kernel_source().split("__global__")[-1]
    assert (body.index("Scale[") < body.index("wgmma_m64")) != is_written
