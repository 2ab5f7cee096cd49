"""Positions of extremes, the first few in order, sorts, and the author's own combiners."""

from functools import reduce
from itertools import accumulate

import numpy as np

import tilelang.language as T
from tile_conformance.kit import allocate, cases, rounded, same, small
from tilelang_core import ir


def awkward(rng, shape, dtype):
    """Many ties, and the type's extremes."""
    element = ir.as_dtype(dtype)
    if element.is_float:
        pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, element.largest, element.lowest, *rng.normal(size=24)]
        values = rounded(rng.choice(pool, shape), dtype)
        values[0] = np.where(np.isnan(values[0]), -1, values[0])
        return values
    low, high = int(element.lowest), int(element.largest)
    return rng.choice(np.array([low, high, low + 1, high - 1, high // 2, high // 2 + 1, 0, 1], dtype), shape)


def order(values, dim, descending, length=None):
    """Stable, with NaN as the largest. What lies past `length` stays where it is."""

    def of_line(line):
        line = line.tolist()
        head = range(len(line))[:length]
        ranked = sorted(head, key=lambda j: (1, 0) if line[j] != line[j] else (0, line[j]), reverse=descending)
        return np.array([*ranked, *range(len(head), len(line))])

    return np.apply_along_axis(of_line, dim, values)


def resized(shape, dim, size):
    return tuple(size if axis == dim else extent for axis, extent in enumerate(shape))


@cases(
    "dtype, shape, dim, memory",
    [
        ("float32", (5, 100), 1, "fragment"),
        ("float16", (33, 6), 0, "shared"),
        ("int32", (3, 7, 4), 1, "fragment"),
        ("bfloat16", (2, 1000), 1, "fragment"),
        ("float64", (4, 9), 1, "shared"),
        ("uint32", (4, 40), 1, "fragment"),
        ("int8", (4, 1), 1, "fragment"),
    ],
    quick=0,
)
def test_positions_of_extremes(trial, rng, dtype, shape, dim, memory):
    kept = shape[:dim] + shape[dim + 1 :]

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Top: T.Tensor(kept, "int32"), Low: T.Tensor(kept, "int32")):
        with T.Kernel(1):
            x, top = allocate(memory, shape, dtype), allocate(memory, kept, "int32")
            T.copy(X, x)
            T.reduce_argmax(x, top, dim)
            T.copy(top, Top)
            T.reduce_argmin(x, Low, dim)

    x = awkward(rng, shape, dtype)
    got = trial.run(main, X=x)
    same(got["Top"], x.argmax(dim))
    same(got["Low"], x.argmin(dim))


@cases(
    "dtype, shape, dim, k, largest",
    [
        ("float32", (3, 72), 1, 6, True),
        ("int32", (20, 3), 0, 10, False),
        ("bfloat16", (2, 256), 1, 8, True),
        ("float16", (2, 100), 1, 40, False),
        ("uint8", (4, 30), 1, 15, True),
        ("int64", (2, 24), 1, 12, True),
        ("float32", (4, 5), 1, 1, False),
        ("int16", (1, 50), 1, 20, False),
        ("float32", (2, 700), 1, 50, True),
        ("float64", (130, 2), 0, 33, False),
    ],
    quick=1,
)
def test_the_first_few(trial, rng, dtype, shape, dim, k, largest):
    few = resized(shape, dim, k)

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), V: T.Tensor(few, dtype), At: T.Tensor(few, "int32"), n: T.int32):
        with T.Kernel(1, threads=64):
            x, v = T.alloc_fragment(shape, dtype), T.alloc_fragment(few, dtype)
            T.copy(X, x)
            T.topk(x, k, v, At, dim, largest, length=n)
            T.copy(v, V)

    x, kernel = awkward(rng, shape, dtype), trial.compile(main)
    for n in (shape[dim], k // 2):
        got, expected = kernel(X=x, n=n), order(x, dim, largest, n).take(range(k), dim)
        same(got["At"], expected)
        same(got["V"], np.take_along_axis(x, expected, dim))


@cases(
    "dtype, shape, dim, descending, memory",
    [
        ("float32", (2, 100), 1, True, "fragment"),
        ("float16", (3, 1024), 1, False, "shared"),
        ("int32", (19, 3), 0, False, "shared"),
        ("float64", (2, 33), 1, False, "fragment"),
        ("uint64", (2, 3, 2), 1, True, "shared"),
        ("int8", (1, 300), 1, True, "fragment"),
        ("float32", (3, 1), 1, True, "fragment"),
    ],
    quick=0,
)
def test_a_sort_in_place(trial, rng, dtype, shape, dim, descending, memory):
    @T.prim_func
    def main(X: T.Tensor(shape, dtype), V: T.Tensor(shape, dtype), At: T.Tensor(shape, "int32"), n: T.int32):
        with T.Kernel(1):
            x = allocate(memory, shape, dtype)
            T.copy(X, x)
            T.sort(x, x, At, dim, descending, length=n)
            T.copy(x, V)

    x, kernel = awkward(rng, shape, dtype), trial.compile(main)
    for n in (shape[dim], shape[dim] * 2 // 3):
        got, expected = kernel(X=x, n=n), order(x, dim, descending, n)
        values = np.take_along_axis(x, expected, dim)
        same(got["At"], expected)
        same(got["V"], values)
        same(np.signbit(got["V"][values == 0]), np.signbit(values[values == 0]))


def then(f, g):
    """Composes two maps `x * a + b`, which does not commute."""
    return f[0] * g[0], f[1] * g[0] + g[1]


@cases(
    "dtype, shape, dim, reverse, memory",
    [
        ("float32", (3, 75), 1, False, "fragment"),
        ("int32", (21, 4), 0, True, "shared"),
        ("float16", (2, 512), 1, True, "fragment"),
        ("float32", (4, 5), 1, False, "shared"),
        ("int32", (4, 1), 1, False, "fragment"),
    ],
    quick=0,
)
def test_a_combiner_that_does_not_commute(trial, rng, dtype, shape, dim, reverse, memory):
    kept = shape[1 - dim]

    @T.prim_func
    def main(
        A: T.Tensor(shape, dtype), B: T.Tensor(shape, dtype), H: T.Tensor(shape, dtype), Z: T.Tensor((2, kept), dtype)
    ):
        with T.Kernel(1):
            a, b = allocate(memory, shape, dtype), allocate(memory, shape, dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.associative_reduce((a, b), (Z[0, :], Z[1, :]), then, dim)
            T.associative_scan((a, b), (a, b), then, dim, reverse)
            T.copy(b, H)

    a, b = rng.choice([-1, 1], shape), small(rng, shape)
    got, steps = trial.run(main, A=a, B=b), list(zip(a.swapaxes(0, dim), b.swapaxes(0, dim), strict=True))
    same(got["Z"], reduce(then, steps))
    way = -1 if reverse else 1
    same(got["H"], np.stack([h for _, h in accumulate(steps[::way], then)][::way], dim))
