"""Rows that are too long for a block's registers, or that start anywhere."""

import numpy as np

import tilelang.language as T
from tile_conformance.kit import allocate, cases, close, rounded, same, small

LENGTHS = [(1025, 128), (5003, 256), (20000, 128), (32768, 256), (50257, 256), (70001, 96), (131072, 256)]


@cases("length, threads, dtype", [(*row, dtype) for row in LENGTHS for dtype in ("float16", "float32")], quick=2)
def test_softmax(trial, rng, length, threads, dtype):
    @T.prim_func
    def main(X: T.Tensor((3, length), dtype), Y: T.Tensor((3, length), "float32"), Peaks: T.Tensor(3, "float32")):
        with T.Kernel(3, threads=threads) as row:
            x = T.alloc_fragment((1, length), "float32")
            peak, total = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32")
            T.copy(X[row, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(1, length):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(1, length):
                Y[row, j] = x[i, j] / total[i]
            Peaks[row] = peak[0]

    # A column beyond the end would count as zero, which is the largest here. The peaks lie where rows are cut.
    x = rounded(rng.uniform(-4, -2, (3, length)), dtype)
    x[[0, 1, 2], [length - 1, 0, length // 2]] = -1
    results = trial.run(main, X=x)
    weights = np.exp(x.astype(np.float64) + 1)
    same(results["Peaks"], [-1] * 3)
    close(results["Y"], weights / weights.sum(1, keepdims=True), "float32", ulps=4096)


@cases(
    "length, height, memory",
    [(n, height, memory) for n in (2049, 9001, 24576) for height in (1, 2) for memory in ("fragment", "shared")],
    quick=2,
)
def test_weights_positions_and_a_ragged_grid(trial, rng, length, height, memory):
    @T.prim_func
    def main(X: T.Tensor((3, length), "int8"), W: T.Tensor(length, "int32"), Y: T.Tensor((3, length), "int32")):
        with T.Kernel(T.ceildiv(3, height), threads=128) as block:
            loaded, x = allocate(memory, (height, length), "int8"), T.alloc_fragment((height, length), "int32")
            total = T.alloc_fragment(height, "int32")
            T.copy(X[block * height, 0], loaded)
            for i, j in T.Parallel(height, length):
                x[i, j] = loaded[i, j] * W[j] + j % 5
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(height, length):
                Y[block * height + i, j] = x[i, j] - total[i]

    x, w = small(rng, (3, length)), small(rng, length)
    scaled = x * w + np.arange(length) % 5
    same(trial.run(main, X=x, W=w)["Y"], scaled - scaled.sum(1, keepdims=True))


@cases("length", [3001, 40001, 60000], quick=1)
def test_rows_in_a_loop_and_a_count_for_each(trial, rng, length):
    @T.prim_func
    def main(X: T.Tensor((4, length), "int32"), Y: T.Tensor((4, length), "int32"), Sum: T.Tensor(1, "int32")):
        with T.Kernel(2, threads=128) as block:
            x, total = T.alloc_fragment(length, "int32"), T.alloc_fragment(1, "int32")
            for turn in T.serial(2):
                T.copy(X[turn * 2 + block, 0], x)
                T.reduce_sum(x, total, dim=0)
                for j in T.Parallel(length):
                    Y[turn * 2 + block, j] = x[j] + total[0]
                for i in T.Parallel(1):
                    T.atomic_add(Sum[i], total[i])

    x = small(rng, (4, length))
    results = trial.run(main, X=x, Sum=[7])
    same(results["Y"], x + x.sum(1, keepdims=True))
    same(results["Sum"], [x.sum() + 7])


@cases("length, shift", [(n, shift) for n in (3001, 40001) for shift in (0, 1)], quick=1)
def test_updates_in_place(trial, rng, length, shift):
    @T.prim_func
    def main(X: T.Tensor((2, length), "int32")):
        with T.Kernel(2, threads=256) as row:
            x, peak = T.alloc_fragment(length, "int32"), T.alloc_fragment(1, "int32")
            T.copy(X[row, 0], x)
            T.reduce_max(x, peak, dim=0)
            for j in T.Parallel(length):
                X[row, (j + shift) % length if shift else j] = x[j] - peak[0]

    x = small(rng, (2, length), limit=1000)
    same(trial.run(main, X=x)["X"], np.roll(x - x.max(1, keepdims=True), shift, 1))
