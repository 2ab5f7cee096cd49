"""Clamps and negations, which vendors' compilers fuse with their neighbours, and not always rightly."""

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import cases, same

COUNTS = {
    "max of min": lambda left: T.max(0, T.min(64, left)),
    "min of max": lambda left: T.min(T.max(left, 0), 64),
    "conditions": lambda left: T.if_then_else(T.if_then_else(left < 64, left, 64) > 0, T.min(left, 64), 0),
}


@pytest.mark.thread_level
@cases("form", COUNTS)
def test_a_product_stores_only_its_rows(trial, form):
    left = np.array([-5, 0, 13, 63, 64, 500])

    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), Left: T.Tensor((6,), "int32"), C: T.Tensor((6 * 64, 64), "float16")):
        with T.Kernel(6, threads=128) as group:
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            rows = COUNTS[form](Left[group])
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if i < rows:
                    C[group * 64 + i, j] = c[i, j]

    c = trial.run(main, A=np.ones((64, 16)), Left=left, C=np.zeros((6 * 64, 64)))["C"]
    same(c.reshape(6, 64, 64), 16 * (np.arange(64) < left[:, None])[:, :, None])


@cases("dtype", ["float32", "float16", "float64"], quick=1)
def test_a_clamp_to_the_unit_interval_skips_nan(trial, dtype):
    x = np.array([np.nan, -np.inf, -2, 0, 0.5, 1, 3, np.inf])

    @T.prim_func
    def main(X: T.Tensor((8,), dtype), Y: T.Tensor((2, 8), dtype)):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(8):
                Y[0, j] = T.max(0.0, T.min(X[j], 1.0))
                Y[1, j] = T.min(1.0, T.max(X[j], 0.0))

    same(trial.run(main, X=x)["Y"], [np.fmax(0, np.fmin(x, 1)), np.fmin(1, np.fmax(x, 0))])


@cases("dtype", ["float32", "float16", "float64"], quick=1)
def test_a_bound_that_is_nan_is_skipped_beside_a_value_that_cannot_be(trial, dtype):
    x = np.array([[np.nan, -2, 7, np.nan], [np.nan, np.nan, np.nan, 3]])

    @T.prim_func
    def main(X: T.Tensor((2, 4), dtype), Y: T.Tensor((3, 4), dtype)):
        with T.Kernel(4, threads=32) as j:
            Y[0, j] = T.min(T.max(X[0, j], 1.0), X[1, j])
            Y[1, j] = T.max(X[1, j], T.min(X[0, j], 1.0))
            Y[2, j] = T.min(T.cast(j, dtype), X[1, j])

    same(trial.run(main, X=x)["Y"], [[1, 1, 7, 1], [1, -2, 1, 3], [0, 1, 2, 3]])


@cases("dtype", ["int16", "int32", "int8", "int64"], quick=2)
def test_the_lowest_integer_is_its_own_negation(trial, dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, -7, 0], dtype)

    @T.prim_func
    def main(X: T.Tensor((4,), dtype), Y: T.Tensor((4, 4), dtype)):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(4):
                negated = -X[j]
                Y[0, j] = negated == X[j]
                Y[1, j] = negated // 100
                Y[2, j] = T.abs(X[j]) % 3
                Y[3, j] = T.if_then_else(X[j] < 0, negated, X[j]) % 3

    same(trial.run(main, X=x)["Y"], [-x == x, -x // 100, np.abs(x) % 3, np.abs(x) % 3])


def test_nan_fails_every_comparison_with_a_constant(trial):
    x = np.array([np.nan, -2, 0.5, 3])

    @T.prim_func
    def main(X: T.Tensor((4,), "float32"), Y: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(4):
                Y[0, j] = T.abs(X[j]) > -1.0
                Y[1, j] = T.abs(X[j]) >= 0.0
                Y[2, j] = X[j] * X[j] >= 0.0
                Y[3, j] = T.max(0.0, T.if_then_else(X[j] < 1.0, X[j], 1.0))

    same(trial.run(main, X=x)["Y"], [*[[0, 1, 1, 1]] * 3, [1, 0, 0.5, 1]])


def test_a_short_shift_keeps_a_sign_that_is_known(trial):
    x = np.array([4, 0, 2**31 - 1, -9], np.int32)

    @T.prim_func
    def main(X: T.Tensor((4,), "int32"), Y: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(4):
                negative = X[j] | T.int32(-(2**31))
                for n in T.unroll(3):
                    Y[n, j] = negative >> (n + 1) >= negative

    same(trial.run(main, X=x)["Y"], np.ones((3, 4)))


def test_an_extreme_of_three_keeps_a_negation(trial):
    x = np.array([[1, -7, 3, 0], [-5, 2, 9, -1], [2, -8, -4, 0]], np.int32)

    @T.prim_func
    def main(X: T.Tensor((3, 4), "int32"), Y: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(4):
                a, b, c = X[0, j], -X[1, j], X[2, j]
                Y[0, j] = T.max(T.max(a, b), c)
                Y[1, j] = T.min(T.min(a, b), c)
                first = T.if_then_else(c > -a, c, -a)
                Y[2, j] = T.if_then_else(first > b, first, b)

    same(trial.run(main, X=x)["Y"], [[5, -2, 3, 1], [1, -8, -9, 0], [5, 7, -3, 1]])


def test_a_choice_between_zeros_keeps_the_sign_of_its_arm(trial):
    x = np.array([-0.0, 0.0], np.float32)

    @T.prim_func
    def main(X: T.Tensor((2,), "float32"), Y: T.Tensor((4, 2), "float32")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(2):
                Y[0, j] = T.if_then_else(X[j] < 0.0, X[j], 0.0)
                Y[1, j] = T.if_then_else(X[j] < 0.0, 0.0, X[j])
                Y[2, j] = T.if_then_else(X[j] >= 0.0, X[j], 0.0)
                Y[3, j] = T.if_then_else(X[j] > 0.0, X[j], -0.0)

    same(np.signbit(trial.run(main, X=x)["Y"]), [[0, 0], [1, 0], [1, 0], [1, 1]])
