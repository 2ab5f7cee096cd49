"""The interpreter and a Hopper card run the same kernels on the same inputs, and agree."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples import plain_kernels
from tile_conformance.programs import by_hand
from tile_cuda import architectures
from tilelang.utils.sparse import compress
from tilelang_core.runtime.self_check.kernels import CASES

pytestmark = pytest.mark.skipif(architectures.detect() != "sm_90a", reason="needs a Hopper GPU")
M, N, K = 72, 136, 328


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_both(program, inputs, out_idx=-1, arch="sm_90a", **options):
    """The interpreter's results, and the card's."""
    interpreted, real = (tilelang.compile(program, out_idx, target=each, **options) for each in (f"host:{arch}", arch))
    results = real(*(each.cuda() for each in inputs))
    return interpreted(*inputs), [each.cpu() for each in results] if isinstance(results, list) else results.cpu()


def whole_numbers(*shape):
    return torch.randint(-2, 3, shape).half()


@pytest.mark.parametrize("name", by_hand.KERNELS)
def test_roles_and_clusters(name):
    assert torch.equal(*on_both(by_hand.KERNELS[name](M, N, K), [whole_numbers(M, K), whole_numbers(N, K)]))


@pytest.mark.parametrize("name", CASES)
def test_products_of_each_type_and_attention(name):
    case = CASES[name](136)
    torch.testing.assert_close(*on_both(case.program, case.inputs), atol=case.tolerance / 20, rtol=0)


def test_a_product_that_rounds():
    """Tensor cores cut their sums, so a float16 result may differ in its last bit."""
    program = plain_kernels.gemm.get_tir(M, N, K, bm=64, bn=128, bk=32, stages=2, threads=128)
    interpreted, real = on_both(program, [torch.randn(M, K).half(), torch.randn(K, N).half()])
    torch.testing.assert_close(interpreted, real, atol=1e-4, rtol=2**-10)
    assert interpreted.eq(real).float().mean() > 0.98


@pytest.mark.parametrize("total", ["float16", "float32"])
def test_the_instruction_of_volta(total):
    program = plain_kernels.gemm.get_tir(M, N, 64, out_dtype=total, bm=64, bn=64, bk=32, stages=2, threads=128)
    inputs = [whole_numbers(M, 64), whole_numbers(64, N)]
    assert torch.equal(*on_both(program, inputs, arch="compute_75", pass_configs={"tl.lower_as": "sm_70"}))


@pytest.mark.parametrize("threads", [128, 64], ids=["wgmma.sp", "mma.sp"])
def test_a_sparse_product(threads):
    kept = torch.rand(64, 16, 4).argsort(2).lt(2).flatten(1)
    values, positions = compress(whole_numbers(64, 64) * kept)
    e_type = str(positions.dtype).removeprefix("torch.")

    @T.prim_func
    def main(
        A: T.Tensor((64, 32), "float16"),
        E: T.Tensor(tuple(positions.shape), e_type),
        B: T.Tensor((64, 32), "float16"),
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm_sp(a, E, b, c, clear_accum=True)
            T.copy(c, C)

    assert torch.equal(*on_both(main, [values, positions, whole_numbers(64, 32)]))


def test_arithmetic_and_conversions_bit_for_bit():
    size, narrow = 4096, ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")

    @T.prim_func
    def main(
        X: T.Tensor((2, size), "float32"),
        W: T.Tensor((2, size), "int32"),
        Floats: T.Tensor((12, size), "float32"),
        Words: T.Tensor((8, size), "int32"),
    ):
        with T.Kernel(size // 256, threads=256) as block:
            for i in T.Parallel(256):
                at = block * 256 + i
                x, y, a, b = X[0, at], X[1, at], W[0, at], W[1, at]
                half = T.cast(x, "float16") * T.cast(y, "float16")
                floats = [x + y, x * y, x / y, T.sqrt(T.abs(x)), T.fma(x, y, x), T.floor(x), T.cast(a, "float32"), half]
                for row, value in enumerate([*floats, *(T.cast(x, dtype) for dtype in narrow)]):
                    Floats[row, at] = value
                words = [a * b, a // b, a % b, a >> (b & 31), T.min(a, b), T.popcount(a), T.clz(a), T.cast(x, "int32")]
                for row, value in enumerate(words):
                    Words[row, at] = value

    floats = torch.randn(2, size) * 2.0 ** torch.randint(-20, 20, (2, size))
    words = (torch.randint(-(2**31), 2**31, (2, size)) >> torch.randint(32, (2, size))).int()
    for interpreted, real in zip(*on_both(main, [floats, words], out_idx=[2, 3]), strict=True):
        torch.testing.assert_close(interpreted, real, atol=0, rtol=0, equal_nan=True)
