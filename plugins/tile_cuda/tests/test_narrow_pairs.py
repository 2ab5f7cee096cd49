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
