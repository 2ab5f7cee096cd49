"""Which gemms may lose bits, and that the simulator shows the loss."""

import pytest
import torch

import tilelang
import tilelang.language as T

FAST_FLOAT8 = {tilelang.PassConfigKey.TL_FAST_FLOAT8_ACCUMULATION: True}
FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
EXACT = {tilelang.PassConfigKey.TL_EXACT_FLOAT32: True}


def product(dtype, k, step):
    @T.prim_func
    def main(A: T.Tensor((64, k), dtype), B: T.Tensor((8, k), dtype), C: T.Tensor((64, 8), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, step), dtype), T.alloc_shared((8, step), dtype)
            c = T.alloc_fragment((64, 8), "float32")
            for turn in T.Pipelined(k // step, num_stages=3):
                T.copy(A[0, turn * step], a)
                T.copy(B[0, turn * step], b)
                T.gemm(a[:, :], b[:, :], c, transpose_B=True)
            T.copy(c, C)

    return main


def through_identity(kernel):
    """2049 has one bit more than TF32."""
    return kernel(torch.full((64, 32), 2049.0), torch.eye(8, 32)).unique().item()


@pytest.fixture
def set_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("target", ["sim:sm_80", "sim:sm_90a"])
@pytest.mark.parametrize(
    ("dtype", "configs", "precision", "expected"),
    [
        ("float32", {}, "highest", 2049),
        ("tfloat32", {}, "highest", 2048),
        ("float32", FAST_MATH, "highest", 2048),
        ("float32", {}, "high", 2048),
        ("tfloat32", FAST_MATH | EXACT, "medium", 2049),
    ],
)
def test_tf32_only_where_it_is_asked_for(set_precision, target, dtype, configs, precision, expected):
    program = product(dtype, 32, 32)
    set_precision(precision)
    assert through_identity(tilelang.compile(program, [-1], target=target, pass_configs=configs)) == expected


def test_a_jit_function_follows_the_precision(set_precision):
    factory = tilelang.jit(product, out_idx=[-1], target="sim:sm_90a")
    for precision, expected in (("highest", 2049), ("high", 2048), ("highest", 2049)):
        set_precision(precision)
        assert through_identity(factory("float32", 32, 32)) == expected


@pytest.mark.parametrize(
    ("configs", "least", "most"), [({}, 0, 0.001), (FAST_MATH, 0, 0.001), (FAST_FLOAT8, 0.05, 0.08)]
)
def test_only_fast_accumulation_loses_much_of_a_float8_sum(configs, least, most):
    a, b = (torch.rand(rows, 4096).to(torch.float8_e4m3fn) for rows in (64, 8))
    whole = {**configs, "tl.keep_tiles": True}  # A split sum would lose less.
    kernel = tilelang.compile(product("float8_e4m3fn", 4096, 128), [-1], target="sim:sm_90a", pass_configs=whole)
    assert least <= 1 - kernel(a, b).sum() / (a.float() @ b.float().T).sum() <= most
