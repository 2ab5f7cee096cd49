"""T.gemm at any size, on any type, and beside other operations."""

from itertools import product

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import MEMORIES, allocate, cases, close, rounded, same, small

POLICY = T.GemmWarpPolicy


def check_product(trial, rng, size, threads, a_type, c_type, flips=(False, False), memories=("shared", "shared")):
    """The accumulator starts from a bias, and the product is added twice."""
    m, n, k = size
    a_shape, b_shape = (k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)

    @T.prim_func
    def main(
        A: T.Tensor(a_shape, a_type),
        B: T.Tensor(b_shape, a_type),
        Bias: T.Tensor((n,), c_type),
        C: T.Tensor((m, n), c_type),
    ):
        with T.Kernel(1, threads=threads):
            a, b = allocate(memories[0], a_shape, a_type), allocate(memories[1], b_shape, a_type)
            c = T.alloc_fragment((m, n), c_type)
            for i, j in T.Parallel(m, n):
                c[i, j] = Bias[j]
            for _ in T.serial(2):
                T.copy(A, a)
                T.copy(B, b)
                T.gemm(a, b, c, *flips)
            T.copy(c, C)

    a, b, bias = small(rng, (m, k), a_type, 2), small(rng, (k, n), a_type, 2), np.arange(n)
    same(trial.run(main, A=a.T if flips[0] else a, B=b.T if flips[1] else b, Bias=bias)["C"], 2 * a @ b + bias)


SIZES = [
    ((64, 40, 32), 128),
    ((1, 7, 48), 128),
    ((48, 48, 24), 96),
    ((100, 7, 1), 64),
    ((7, 100, 40), 384),
    ((192, 24, 16), 384),
    ((16, 192, 8), 256),
    ((64, 64, 20), 128),
    ((20, 12, 9), 40),
    ((128, 8, 16), 256),
]
FLIPS = list(product((False, True), repeat=2))


@pytest.mark.base
@cases("size, threads, flips", [(*size, flips) for size in SIZES for flips in FLIPS], quick=8)
def test_awkward_sizes(trial, rng, size, threads, flips):
    check_product(trial, rng, size, threads, "float16", "float32", flips)


TYPES = [
    ("float16", "float16"),
    ("float32", "float32"),
    ("int32", "int32"),
    ("bfloat16", "float32"),
    ("int8", "int32"),
    ("uint8", "int32"),
    ("float64", "float64"),
    ("float8_e4m3fn", "float32"),
    ("float8_e5m2", "float16"),
    ("float8_e4m3fnuz", "float32"),
]


@cases("a_type, c_type, flips", [(*types, flips) for flips in FLIPS[::3] for types in TYPES], quick=7, base=True)
def test_every_type_at_a_ragged_size(trial, rng, a_type, c_type, flips):
    check_product(trial, rng, (24, 20, 40), 128, a_type, c_type, flips)


@pytest.mark.base
@cases("memories, size, flips", product(product(MEMORIES, repeat=2), ((64, 32, 32), (20, 36, 24)), FLIPS[::3]), 4)
def test_operands_in_registers(trial, rng, memories, size, flips):
    check_product(trial, rng, size, 128, "float16", "float32", flips, memories)


@pytest.mark.base
@cases(
    "policies, rows, threads, transposed",
    [(p, *shape, t) for p in product(POLICY, repeat=2) for shape in ((64, 128), (40, 96)) for t in (False, True)],
    quick=4,
)
def test_a_result_feeds_the_next_product(trial, rng, policies, rows, threads, transposed):
    """The two products may want the result in different threads."""
    middle = rows if transposed else 32

    @T.prim_func
    def main(
        A: T.Tensor((rows, 16), "float16"),
        B: T.Tensor((16, middle), "float16"),
        V: T.Tensor((middle, 48), "float16"),
        C: T.Tensor((rows, 48), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared(A.shape, "float16"), T.alloc_shared(B.shape, "float16")
            v, c = T.alloc_shared(V.shape, "float16"), T.alloc_fragment(C.shape, "float32")
            first, narrow = T.alloc_fragment((rows, middle), "float32"), T.alloc_fragment((rows, middle), "float16")
            peak = T.alloc_fragment((rows,), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.copy(V, v)
            T.gemm(a, b, first, clear_accum=True, policy=policies[0])
            T.reduce_max(first, peak, dim=1)
            T.copy(first, narrow)
            T.gemm(narrow, v, c, transpose_A=transposed, clear_accum=True, policy=policies[1])
            for i, j in T.Parallel(rows, 48):
                C[i, j] = c[i, j] - peak[i]

    a, b, v = small(rng, (rows, 16)), small(rng, (16, middle)), small(rng, (middle, 48))
    first = a @ b
    same(trial.run(main, A=a, B=b, V=v)["C"], (first.T if transposed else first) @ v - first.max(1, keepdims=True))


@pytest.mark.base
@cases("row, depth", [(3, 5), (8, 8), (64, 32), (1, 16)], quick=2)
def test_slices_at_run_time_offsets(trial, rng, row, depth):
    @T.prim_func
    def main(A: T.Tensor((128, 64), "float16"), B: T.Tensor((2, 64, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared(A.shape, "float16"), T.alloc_shared(B.shape, "float16")
            c = T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            for s in T.serial(2):
                i, k = s * row, s * depth
                T.gemm(a[i : i + 64, k : k + 32], b[s, k : k + 32, :], c)
            T.copy(c, C)

    a, b = small(rng, (128, 64)), small(rng, (2, 64, 32))
    expected = a[:64, :32] @ b[0, :32] + a[row : row + 64, depth : depth + 32] @ b[1, depth : depth + 32]
    same(trial.run(main, A=a, B=b)["C"], expected)


@pytest.mark.base
@cases("size", [(64, 32, 32), (20, 12, 24)])
def test_nan_stays_in_its_row_and_column(trial, rng, size):
    """Padding must not multiply an infinity by zero, and clear_accum must not multiply the old NaN."""
    m, n, k = size

    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((m, k), "float16"), T.alloc_shared((k, n), "float16")
            c = T.alloc_fragment((m, n), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, float("nan"))
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    a, b = rng.integers(1, 4, (m, k)).astype(float), rng.integers(1, 4, (k, n)).astype(float)
    a[1, 0], a[m - 1, k - 1], b[k - 1, 3] = np.nan, np.inf, -np.inf
    same(trial.run(main, A=a, B=b)["C"], (a[:, :, None] * b).sum(1))


@pytest.mark.base
def test_exact_float32(trial, rng):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 32), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    a = rounded(rng.uniform(1, 2, (64, 32)), "float32")
    close(trial.compile(main, {"tl.exact_float32": True})(A=a)["C"], a @ a.T, "float32", 16)


def test_int4(trial, rng):
    @T.prim_func
    def main(A: T.Tensor((32, 64), "int4"), C: T.Tensor((32, 32), "int32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((32, 64), "int4"), T.alloc_fragment((32, 32), "int32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    a = rng.integers(-8, 8, (32, 64))
    same(trial.run(main, A=a[:, ::2] & 15 | (a[:, 1::2] & 15) << 4)["C"], a @ a.T)
