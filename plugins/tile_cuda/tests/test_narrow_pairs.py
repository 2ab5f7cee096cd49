"""Neighbours become narrow floats in one instruction, unless that would change what the loop does."""

import pytest
import torch

import tilelang
import tilelang.language as T


def neighbours(codes, x, e):
    codes[e + 2] = x


def from_an_odd_index(codes, x, e):
    codes[e + 1] = x


def reading_the_last(codes, x, e):
    codes[e + 2] = x + codes[e + 1]


@pytest.mark.parametrize(
    ("step", "is_paired"), [(neighbours, True), (from_an_odd_index, False), (reading_the_last, False)]
)
def test_pairs_give_the_same_codes(step, is_paired):
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((10,), "float8_e4m3fn")):
        with T.Kernel(1, threads=1):
            codes = T.alloc_local((10,), "float8_e4m3fn")
            for e in T.unroll(8):
                step(codes, X[e], e)
            T.copy(codes, Y)

    x = torch.tensor([0.3, -1.06, 17.0, float("inf"), -1e6, 0.002, -0.0, float("nan")])
    got, expected = (tilelang.compile(main, out_idx=1, target=target)(x) for target in ("sim:sm_90a", "reference"))
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))
    assert ("tl_to_e4m3x2(" in tilelang.compile(main, target="sm_90a").get_kernel_source()) == is_paired


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_rounded_in_pairs_and_widened_from_their_words(dtype):
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=1):
            halves = T.alloc_local((8,), dtype)
            for e in T.unroll(8):
                halves[e] = X[e]
            for e in T.unroll(8):
                Y[e] = halves[7 - e]

    x = torch.tensor([0.3, -1.00390625, 1e-7, float("inf"), -1e6, 65519.0, -0.0, 1e-40])
    expected = x.to(getattr(torch, dtype)).float().flip(0)
    for target in ("sim:sm_90a", "host:sm_90a"):
        kernel = tilelang.compile(main, out_idx=1, target=target)
        assert torch.equal(kernel(x).view(torch.int32), expected.view(torch.int32))
    source = kernel.get_kernel_source()
    assert f"tl_to_{dtype}x2(" in source and ("tl_widen_at(" in source) == (dtype == "bfloat16")


def every_half(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype))
    return values.where(~values.isnan(), 0)


@pytest.mark.parametrize("target", ["sim:sm_90a", pytest.param("host:sm_90a", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_half_rounds_to_the_nearest_float4(dtype, target):
    @T.prim_func
    def main(X: T.Tensor((2**16,), dtype), Y: T.Tensor((2**16,), "float4_e2m1fn")):
        with T.Kernel(8, threads=1024) as block:
            for i in T.Parallel(2**13):
                Y[block * 2**13 + i] = X[block * 2**13 + i]

    x = every_half("float16" if dtype == "float32" else dtype)
    if dtype == "float32":  # Just beside each tie.
        x = x.float().nextafter(torch.tensor([float("inf"), 0.0]).repeat(2**15)[torch.randperm(2**16)])
    kernel = tilelang.compile(main, out_idx=1, target=target)
    expected = tilelang.compile(main, out_idx=1, target="reference")(x)
    assert torch.equal(kernel(x).view(torch.uint8), expected.view(torch.uint8))
    if target.startswith("host"):
        assert ("x2_to_e2m1(" in kernel.get_kernel_source()) == (dtype != "float32")


@pytest.mark.parametrize("target", ["reference", "sim:sm_90a"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nan_saturates_to_float4(dtype, target):
    @T.prim_func
    def main(X: T.Tensor((8,), dtype), Y: T.Tensor((9,), "float32")):
        with T.Kernel(1, threads=1):
            codes = T.alloc_local((8,), "float4_e2m1fn")
            for e in T.vectorized(8):
                codes[e] = X[e]
            for e in T.serial(8):
                Y[e] = codes[e]
            Y[8] = T.cast(float("nan"), "float4_e2m1fn")

    x = torch.full((8,), float("nan"), dtype=getattr(torch, dtype))
    assert tilelang.compile(main, out_idx=1, target=target)(x).abs().tolist() == [6] * 9


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_maxima_of_halves_are_taken_in_pairs(dtype):
    @T.prim_func
    def main(X: T.Tensor((2, 8), dtype), Y: T.Tensor((8,), dtype)):
        with T.Kernel(1, threads=1):
            for e in T.vectorized(8):
                Y[e] = T.max(X[0, e], T.abs(X[1, e]))

    nan, inf = float("nan"), float("inf")
    x = torch.tensor([[1, -1, nan, 3, -inf, 5, 1e-40, -2], [-2, 0, -4, nan, -inf, 1, 0, 1e-7]]).to(
        getattr(torch, dtype)
    )
    assert torch.equal(tilelang.compile(main, out_idx=1, target="sim:sm_90a")(x), torch.fmax(x[0], x[1].abs()))
    assert f"tl_max_{dtype}x2(" in tilelang.compile(main, target="sm_90a").get_kernel_source()
