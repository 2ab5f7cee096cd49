"""T.Pipelined is the serial loop, and shared memory needs no barrier from the user."""

from itertools import product

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import cases, padded, same, small

pytestmark = pytest.mark.base
TRIPS = [1, 0, 5, 2, 0, 3]


@cases("stages, trips", [(3, "loaded"), *product((2, 4, 1), ("loaded", 0, 1, 2))], quick=4)
def test_short_trip_counts(trial, rng, stages, trips):
    @T.prim_func
    def main(
        A: T.Tensor((64, 160), "float16"),
        B: T.Tensor((160, 64), "float16"),
        Trips: T.Tensor((6,), "int32"),
        C: T.Tensor((6, 64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for job in T.serial(6):
                T.clear(c)
                for k in T.Pipelined(Trips[job] if trips == "loaded" else trips, num_stages=stages):
                    T.copy(A[0, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm(a, b, c)
                T.copy(c, C[job, :, :])

    a, b, counts = small(rng, (64, 160)), small(rng, (160, 64)), TRIPS if trips == "loaded" else [trips] * 6
    same(trial.run(main, A=a, B=b, Trips=TRIPS)["C"], [a[:, : 32 * n] @ b[: 32 * n] for n in counts])


HAZARDS = ("linked", "stored", "skipped", "stale", "patched", "continued", "broken", "kept", "refilled", "nested")


@cases("hazard, multiplies, stages", product(HAZARDS, (True, False), (2, 3)), quick=12)
def test_what_must_not_be_fetched_early(trial, rng, hazard, multiplies, stages):
    """Each hazard makes an early copy wrong. With a gemm in the loop, a chip may use other engines."""

    @T.prim_func
    def main(X: T.Tensor((8, 64, 32), "float16"), Link: T.Tensor((8,), "int32"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            x, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            cursor = T.alloc_var("int32", 0)
            for i, j in T.Parallel(32, 32):
                w[i, j] = T.if_then_else(i == j, 1, 0)
            if hazard in ("skipped", "stale"):
                T.copy(X[7, :, :], x)
            for k in T.Pipelined(6, num_stages=stages):
                if hazard == "stale":
                    for i, j in T.Parallel(64, 32):
                        c[i, j] += 2 * x[63 - i, j]
                if hazard == "continued" and Link[k] % 2 == 0:
                    continue
                if hazard != "skipped" or Link[k] % 2 == 0:
                    T.copy(X[cursor if hazard == "linked" else k, :, :], x)
                if hazard == "patched":
                    T.fill(x[3:9, 8:24], k)
                if hazard == "broken" and Link[k] == 1:
                    break
                if hazard == "refilled":
                    for i, j in T.Parallel(64, 32):
                        c[i, j] += 2 * x[63 - i, j]
                    T.copy(X[k + 1, :, :], x)
                for _ in T.Pipelined(2, num_stages=2) if hazard == "nested" else [0]:
                    if multiplies:
                        T.gemm(x, w, c)
                    else:
                        for i, j in T.Parallel(64, 32):
                            c[i, j] += x[i, j]
                if hazard == "stored":
                    T.copy(c, X[k + 1, :, :])
                    T.sync_threads()
                if hazard == "linked":
                    cursor = Link[cursor]
            if hazard == "kept":
                for i, j in T.Parallel(64, 32):
                    c[i, j] += 2 * x[63 - i, j]
            T.copy(c, C)

    x, link = small(rng, (8, 64, 32), limit=9), np.array([5, 7, 6, 1, 0, 3, 4, 2])
    expected = {
        "linked": x[[0, 5, 3, 1, 7, 2]].sum(0),
        "stored": 32 * x[0],
        "skipped": x[[7, 7, 2, 2, 4, 4]].sum(0),
        "stale": x[:6].sum(0) + 2 * x[[7, 0, 1, 2, 3, 4], ::-1].sum(0),
        "patched": np.where(np.pad(np.ones((6, 16)), ((3, 55), (8, 8))), 15, x[:6].sum(0)),
        "continued": x[[0, 1, 3, 5]].sum(0),
        "broken": x[:3].sum(0),
        "kept": x[:6].sum(0) + 2 * x[5, ::-1],
        "refilled": x[1:7].sum(0) + 2 * x[:6, ::-1].sum(0),
        "nested": 2 * x[:6].sum(0),
    }
    same(trial.run(main, X=x, Link=link)["C"], expected[hazard])


@cases("stages", [2, 3], quick=1)
def test_bounds_from_the_block_and_a_store_each_round(trial, rng, stages):
    @T.prim_func
    def main(A: T.Tensor((256, 32), "float16"), C: T.Tensor((256, 256), "float16")):
        with T.Kernel(4, threads=128) as row:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c, staged = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float16")
            T.copy(A[row * 64, 0], a)
            for column in T.Pipelined(row + 1, 4, num_stages=stages):
                T.copy(A[column * 64, 0], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=True)
                T.copy(c, staged)
                T.copy(staged, C[row * 64, column * 64])

    a, (i, j) = small(rng, (256, 32)), np.indices((256, 256)) // 64
    same(trial.run(main, A=a)["C"], np.where(j > i, a @ a.T, np.nan))


@cases("threads", [256, 96], quick=1)
def test_shared_memory_is_exchanged_and_reused(trial, rng, threads):
    """Each round reads what other threads wrote, and the two phases may share their bytes."""

    @T.prim_func
    def main(X: T.Tensor((3, 48, 48), "int32"), Y: T.Tensor((3, 48, 48), "int32")):
        with T.Kernel(1, threads=threads):
            held = T.alloc_fragment((48, 48), "int32")
            for r in T.serial(3):
                first, second = T.alloc_shared((48, 48), "int32"), T.alloc_shared((2304,), "int32")
                T.copy(X[r, :, :], first)
                for i, j in T.Parallel(48, 48):
                    held[i, j] += first[j, i]
                for i, j in T.Parallel(48, 48):
                    second[i * 48 + j] = held[i, j]
                for i, j in T.Parallel(48, 48):
                    Y[r, i, j] = second[2303 - i * 48 - j]

    x = small(rng, (3, 48, 48), limit=999)
    same(trial.run(main, X=x)["Y"], x.cumsum(0).swapaxes(1, 2)[:, ::-1, ::-1])


@cases("way", ["variable", "fused", "fragment", "reshaped", "tail", "pages"], quick=2)
def test_ways_to_fill_a_tile(trial, rng, way):
    """Each way loads the same rows. There are more blocks than the simulator keeps resident."""
    rows = T.Tensor((256, 32), "float16")

    @T.prim_func
    def main(A: rows, B: rows, Steps: T.Tensor((4,), "int32"), C: T.Tensor((3, 64, 64), "float32")):
        with T.Kernel(3, threads=128) as block:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c, picked = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "int32")
            position = T.alloc_var("int32")
            for k in T.Pipelined(3, num_stages=2):
                start = Steps[k + 1] + block
                if way != "fused":
                    T.copy(B[start, 0], b)
                if way == "variable":
                    position += Steps[k + 1] - Steps[k]
                    T.copy(A[position + block, 0], a)
                elif way == "fused":
                    for i, j in T.Parallel(64, 32):
                        a[i, j] = A[start + i, j]
                        b[i, j] = B[start + i, j]
                elif way == "fragment":
                    for i in T.Parallel(64):
                        picked[i] = start + 63 - i
                    for i, j in T.Parallel(64, 32):
                        a[i, j] = A[picked[63 - i], j]
                elif way == "reshaped":
                    for page, i, j in T.Parallel(4, 16, 32):
                        T.reshape(a, (4, 16, 32))[page, i, j] = A[start + page * 16 + i, j]
                elif way == "pages":
                    for page in T.serial(4):
                        T.copy(A[start + page * 16, 0], a[page * 16 : page * 16 + 16, :])
                elif start + 64 <= 256:
                    T.copy(A[start, 0], a)
                else:
                    for i, j in T.Parallel(64, 32):
                        a[i, j] = T.if_then_else(start + i < 256, A[start + i, j], 0)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[block, :, :])

    a, b, steps = small(rng, (256, 32)), small(rng, (256, 32)), np.array([0, 70, 200, 9])
    products = [
        [padded(a, (at, 0), (64, 32)) @ padded(b, (at, 0), (64, 32)).T for at in steps[1:] + n] for n in range(3)
    ]
    same(trial.run(main, A=a, B=b, Steps=steps)["C"], np.sum(products, axis=1))


@pytest.mark.full
def test_a_load_that_would_cross_an_edge_only_after_the_last_step(trial, rng):
    @T.prim_func
    def main(X: T.Tensor((50, 31), "float16"), Y: T.Tensor((3, 8), "float16")):
        with T.Kernel(1, threads=64):
            row = T.alloc_shared((1, 8), "float16")
            for step in T.Pipelined(3, num_stages=3):
                T.copy(X[step * 8 - 8, step * 8 - 8], row)
                T.copy(row, Y[step, 0])

    x = small(rng, (50, 31))
    same(trial.run(main, X=x)["Y"], [np.zeros(8), x[0, :8], x[8, 8:16]])
