"""Elements that other threads hold: neighbours in a fragment, and transposes."""

from itertools import product

import numpy as np

import tilelang.language as T
from tile_conformance.kit import cases, rounded, same, small

PLACES = {
    "pairs": lambda i, j, m, n: (i, j ^ 1),
    "halves": lambda i, j, m, n: (i, (j + n // 2) % n),
    "reversed": lambda i, j, m, n: (i, n - 1 - j),
    "previous": lambda i, j, m, n: (i, j - 1),
    "first": lambda i, j, m, n: (i, j // 8 * 8),
    "diagonal": lambda i, j, m, n: (i, i % n + 0 * j),
    "rows": lambda i, j, m, n: (i ^ 1, j),
}
SHAPES = [((8, 32), 64), ((16, 64), 128), ((6, 24), 128), ((4, 4), 64), ((2, 512), 128)]


@cases("place, shape, threads, dtype", [(p, *s, d) for p, s, d in product(PLACES, SHAPES, ("float16", "int32"))], 6)
def test_neighbours_in_a_fragment(trial, rng, place, shape, threads, dtype):
    m, n = shape

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=threads):
            x, y = T.alloc_fragment(shape, dtype), T.alloc_fragment(shape, dtype)
            T.copy(X, x)
            for i, j in T.Parallel(m, n):
                row, column = PLACES[place](i, j, m, n)
                y[i, j] = x[i, j] + 2 * T.if_then_else(column >= 0, x[row, column], 0)
            T.copy(y, Y)

    x = small(rng, shape, limit=300)
    row, column = PLACES[place](*np.indices(shape), m, n)
    same(trial.run(main, X=x)["Y"], x + 2 * np.where(column >= 0, x[row, column], 0))


@cases("size, threads", [(4, 32), (8, 64), (16, 128)], quick=1)
def test_a_column_for_each_step(trial, rng, size, threads):
    @T.prim_func
    def main(X: T.Tensor((16, size), "int32"), Y: T.Tensor((16, size), "int32")):
        with T.Kernel(1, threads=threads):
            x, y = T.alloc_fragment((16, size), "int32"), T.alloc_fragment((16, size), "int32")
            T.copy(X, x)
            for k in T.serial(size):
                for i, j in T.Parallel(16, size):
                    y[i, j] = x[i, j] - x[i, k] * (j % 2)
                T.copy(y, x)
            T.copy(x, Y)

    x = expected = small(rng, (16, size))
    for k in range(size):
        expected = expected - expected[:, k : k + 1] * (np.arange(size) % 2)
    same(trial.run(main, X=x)["Y"], expected)


TILES = [((64, 64), "float16"), ((32, 128), "float32"), ((128, 64), "int8"), ((24, 40), "float32")]


@cases("way, shape, dtype", [(way, *tile) for way in ("read", "write", "tiles", "fragments") for tile in TILES], 4)
def test_transposes(trial, rng, way, shape, dtype):
    m, n = shape

    @T.prim_func
    def main(X: T.Tensor((m, 2 * n), dtype), Y: T.Tensor((2 * n, m), dtype)):
        with T.Kernel(2, threads=128) as block:
            allocate = T.alloc_fragment if way == "fragments" else T.alloc_shared
            x, y = allocate((m, n), dtype), allocate((n, m), dtype)
            if way != "write":
                T.copy(X[0, block * n], x)
            if way == "tiles":
                T.transpose(x, y)
            else:
                for j, i in T.Parallel(n, m):
                    if way == "read":
                        Y[block * n + j, i] = x[i, j]
                    else:
                        y[j, i] = X[i, block * n + j] if way == "write" else x[i, j]
            if way != "read":
                T.copy(y, Y[block * n, 0])

    x = small(rng, (m, 2 * n), limit=100)
    same(trial.run(main, X=x)["Y"], x.T)


@cases("dtype, source", product(("float16", "bfloat16"), ("float32", "float8_e4m3fn", "float8_e5m2")), quick=2)
def test_neighbours_are_rounded_alike(trial, rng, dtype, source):
    @T.prim_func
    def main(
        X: T.Tensor((8, 256), source), B: T.Tensor(256, dtype), S: T.Tensor(8, dtype), Y: T.Tensor((8, 256), dtype)
    ):
        with T.Kernel(1, threads=64):
            x, bias = T.alloc_fragment((8, 256), dtype), T.alloc_fragment(256, dtype)
            T.copy(B, bias)
            for i, j in T.Parallel(8, 256):
                x[i, j] = T.cast(X[i, j], "float32") * 1.7
            for i, j in T.Parallel(8, 256):
                x[i, j] = (x[i, j] - bias[j]) * S[i]
                x[i, j] += T.max(T.abs(bias[j]), -x[i, j])
            T.copy(x, Y)

    x, b, s = (rounded(rng.normal(size=size), kind) for size, kind in (((8, 256), source), (256, dtype), (8, dtype)))
    y = rounded(rounded(rounded(rounded(x * np.float32(1.7), "float32"), dtype) - b, dtype) * s[:, None], dtype)
    same(trial.run(main, X=x, B=b, S=s)["Y"], rounded(y + np.maximum(np.abs(b), -y), dtype))
