"""Which block-scaled products take the RTX 50 series' instructions, and that all of them are right."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from examples.gemm_microscaled import gemm_microscaled

FLOAT4, FLOAT8 = "float4_e2m1fn", "float8_e4m3fn"
FORMATS = {"mxfp8": (FLOAT8, 32), "mxfp4": (FLOAT4, 32), "nvfp4": (FLOAT4, 16)}


def operand(random, rows, k, dtype, run):
    """Its elements' bytes, its scales' bytes, and its values."""
    codes = random.integers(0, 16, (rows, k), np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if dtype == FLOAT4 else values.astype(ml_dtypes.float8_e4m3fn)
    scales = random.choice([0.5, 1, 2], (rows, k // run))
    octets = scales.astype(ml_dtypes.float8_e4m3fn if run == 16 else ml_dtypes.float8_e8m0fnu).view(np.uint8)
    elements = torch.from_numpy(stored.view(np.uint8)).view(getattr(torch, dtype + "_x2" * (dtype == FLOAT4)))
    return elements, torch.from_numpy(octets), values * scales.repeat(run, 1)


def report_of_right_product(program, target, dtype, run, m, n, k):
    kernel, random = tilelang.compile(program, out_idx=-1, target=target), np.random.default_rng(0)
    (*left, a), (*right, b) = (operand(random, rows, k, dtype, run) for rows in (m, n))
    np.testing.assert_array_equal(kernel(*left, *right), a @ b.T)
    return {remark.instruction or remark.code for remark in kernel.report}


@pytest.mark.parametrize("target", ["host:sm_120a", pytest.param("sim:sm_120a", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_at_ragged_sizes(name, target):
    sizes = 72, 40, 320
    program = gemm_microscaled.get_tir(*sizes, *FORMATS[name], bm=64, bn=32, bk=128, threads=128)
    report = report_of_right_product(program, target, *FORMATS[name], *sizes)
    assert any(each.endswith(name) for each in report) and {"tma.load", "ldmatrix_x4"} <= report


def in_one_block(dtype, run, threads, bk, m=24, n=24, k=96):
    @T.prim_func
    def main(
        A: T.Tensor((m, k), dtype),
        SA: T.Tensor((m, k // run), "uint8"),
        B: T.Tensor((n, k), dtype),
        SB: T.Tensor((n, k // run), "uint8"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            a, c = T.alloc_shared((m, bk), dtype), T.alloc_fragment((m, n), "float32")
            for step in T.serial(k // bk):
                for i, j in T.Parallel(m, bk):
                    a[i, j] = A[i, step * bk + j]
                runs = {"sf_a_granularity_k": run, "sf_b_granularity_k": run}
                b = B[:, step * bk : step * bk + bk]
                T.gemm_blockscaled(a, b, c, SA, SB, transpose_B=True, k_start=step * bk, **runs)
            T.copy(c, C)

    return main


@pytest.mark.parametrize(
    "name, threads, bk, is_native",
    [("nvfp4", 64, 48, True), ("mxfp8", 32, 48, False), ("nvfp4", 16, 32, False)],
    ids=["padded, and written by threads", "a run that straddles tiles", "half a warp"],
)
def test_awkward_products(name, threads, bk, is_native):
    program = in_one_block(*FORMATS[name], threads, bk)
    report = report_of_right_product(program, "sim:sm_120a", *FORMATS[name], 24, 24, 96)
    assert ("instruction.scales_expanded" not in report) == is_native
