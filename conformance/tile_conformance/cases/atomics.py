"""Atomics land once, on exactly their elements."""

from itertools import product

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import BASE_TYPES, MEMORIES, allocate, cases, padded, same, small
from tile_conformance.trial import DECLINED

TYPES = (*BASE_TYPES, "bfloat16", "float64", "int64", "uint32")


@cases("dtype, memory", product(TYPES, MEMORIES), quick=5, base=True)
def test_overlapping_frames_at_odd_offsets(trial, rng, dtype, memory):
    @T.prim_func
    def main(Frames: T.Tensor((6, 256), dtype), Start: T.Tensor((6,), "int32"), Signal: T.Tensor((3, 300), dtype)):
        with T.Kernel(6, threads=64) as f:
            frame = allocate(memory, (256,), dtype)
            T.copy(Frames[f, :], frame)
            start = Start[f]
            for j in T.Parallel(256):
                T.atomic_add(Signal[0, start + j], frame[j])
            T.atomic_add(Signal[1, start], frame)
            T.atomic_add(Signal[2, 8], frame)

    frames, starts = small(rng, (6, 256), dtype, 9), [0, 1, -3, 6, 43, 101]
    overlaid = sum(padded(frame, (-start,), (300,)) for frame, start in zip(frames, starts, strict=True))
    got = trial.run(main, Frames=frames, Start=starts, Signal=np.zeros((3, 300)))
    same(got["Signal"], [overlaid, overlaid, padded(frames.sum(0), (-8,), (300,))])


@cases("dtype", TYPES, quick=3, base=True)
def test_a_shared_histogram_is_reused(trial, rng, dtype):
    @T.prim_func
    def main(Keys: T.Tensor((4, 600), "int32"), Seen: T.Tensor((4, 600), dtype)):
        with T.Kernel(1, threads=256):
            counts = T.alloc_shared((37,), dtype)
            for r in T.serial(4):
                T.clear(counts)
                for j in T.Parallel(600):
                    T.atomic_add(counts[Keys[r, j]], 1)
                for j in T.Parallel(600):
                    Seen[r, j] = counts[Keys[r, j]]

    keys = rng.integers(0, 37, (4, 600))
    same(trial.run(main, Keys=keys)["Seen"], [np.bincount(row)[row] for row in keys])


@cases("dtype", TYPES, quick=3)
def test_maximum_and_minimum(trial, rng, dtype):
    @T.prim_func
    def main(X: T.Tensor((3, 5, 7), dtype), Top: T.Tensor((7,), dtype), Low: T.Tensor((7,), dtype)):
        with T.Kernel(3, threads=96) as b:
            low = T.alloc_shared((7,), dtype)
            T.fill(low, 100)
            for i, j in T.Parallel(5, 7):
                T.atomic_max(Top[j], X[b, i, j])
                T.atomic_min(low[j], X[b, i, j])
            T.atomic_min(Low, low)

    x = small(rng, (3, 5, 7), dtype, 20) + (0 if dtype == "uint32" else np.arange(-60, 80, 20))
    got = trial.run(main, X=x, Top=x[0, 0], Low=x[0, 0])
    same(got["Top"], x.max((0, 1)))
    same(got["Low"], x.min((0, 1)))


def test_previous_values_are_tickets(trial):
    @T.prim_func
    def main(Counter: T.Tensor((1,), "int32"), Tickets: T.Tensor((2, 3, 100), "int32")):
        with T.Kernel(3, threads=64) as b:
            for j in T.Parallel(100):
                Tickets[0, b, j] = T.atomic_add(Counter[0], 1, return_prev=True)
                Tickets[1, b, j] = T.atomic_add(Counter[b + 1], 1, return_prev=True)

    tickets = trial.run(main, Counter=[5])["Tickets"]
    same(np.sort(tickets[0], axis=None), np.arange(5, 305))
    same(tickets[1], 0)


@pytest.mark.thread_level
@cases("dtype", ["float32", "float16", "bfloat16"], quick=2)
def test_each_thread_adds_vectors(trial, rng, dtype):
    @T.prim_func
    def main(X: T.Tensor((32, 4), dtype), Y: T.Tensor((8,), dtype), Flag: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            T.atomic_addx4(Y[0], X[tx, 0])
            T.atomic_addx2(Y[4], X[tx, 2])
            T.atomic_add(Y[7], 1, memory_order="acq_rel")
            if tx == 0:
                T.atomic_store(Flag[1], T.atomic_load(Flag[0], "acquire") + 1, "release")

    x = small(rng, (32, 4))
    got = trial.run(main, X=x, Y=np.zeros(8), Flag=[41, 0])
    same(got["Y"], [*x.sum(0), *x.sum(0)[2:], 0, 32])
    same(got["Flag"], [41, 42])


@cases("dtype", ["float32", "float16"], quick=1, base=True)
def test_split_k(trial, rng, dtype):
    @T.prim_func
    def main(A: T.Tensor((70, 96), "float16"), B: T.Tensor((96, 35), "float16"), C: T.Tensor((70, 35), dtype)):
        with T.Kernel(2, 3, threads=128) as (p, k):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 40), "float16")
            c = T.alloc_fragment((64, 40), "float32")
            T.copy(A[p * 64, k * 32], a)
            T.copy(B[k * 32, 0], b)
            T.gemm(a, b, c, clear_accum=True)
            T.atomic_add(C[p * 64, 0], c)

    a, b = small(rng, (70, 96)), small(rng, (96, 35))
    same(trial.run(main, A=a, B=b, C=np.ones((70, 35)))["C"], a @ b + 1)


@cases("memory", ("global", "shared"), quick=2, base=True)
def test_plain_updates_that_data_makes_collide(trial, rng, memory):
    @T.prim_func
    def main(Keys: T.Tensor((256,), "int32"), Counts: T.Tensor((8,), "int32"), Threes: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            counts = T.alloc_shared((8,), "int32") if memory == "shared" else Counts
            T.clear(counts)
            for i in T.Parallel(256):
                counts[Keys[i]] += 1
                if Keys[i] == 3:
                    Threes[0] += 1
            if memory == "shared":
                T.copy(counts, Counts)

    keys = rng.integers(0, 8, 256)
    got = trial.run(main, Keys=keys, Threes=[0])
    same(got["Counts"], np.bincount(keys, minlength=8))
    same(got["Threes"], [(keys == 3).sum()])


def test_plain_updates_of_rows_and_offsets_that_repeat(trial, rng):
    @T.prim_func
    def main(
        X: T.Tensor((32, 64), "float32"),
        Keys: T.Tensor((32,), "int32"),
        Rows: T.Tensor((4, 64), "float32"),
        Counts: T.Tensor((36,), "int32"),
    ):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(32, 64):
                Rows[Keys[i], j] += X[i, j]
            for i in T.Parallel(32):
                Counts[i + Keys[i]] += 1

    x, keys = small(rng, (32, 64)), rng.integers(0, 4, 32)
    got = trial.run(main, X=x, Keys=keys, Rows=np.zeros((4, 64)), Counts=np.zeros(36))
    same(got["Rows"], [x[keys == row].sum(0) for row in range(4)])
    same(got["Counts"], np.bincount(np.arange(32) + keys, minlength=36))


@cases("dtype", ("int32", "uint32", "int64", "uint8"), quick=0)
def test_bitwise_updates(trial, rng, dtype):
    @T.prim_func
    def main(X: T.Tensor((3, 2, 7), dtype), Y: T.Tensor((3, 7), dtype)):
        with T.Kernel(3, threads=64) as b:
            flipped = T.alloc_shared((7,), dtype)
            T.clear(flipped)
            for i, j in T.Parallel(2, 7):
                T.atomic_or(Y[0, j], X[b, i, j] & 0x55)
                T.atomic_and(Y[1, j], X[b, i, j] | 0x55)
                T.atomic_xor(flipped[j], X[b, i, j])
            T.atomic_xor(Y[2, :], flipped)

    x = rng.integers(0, 256, (6, 7))
    got = trial.run(main, X=x.reshape(3, 2, 7), Y=np.repeat([[0], [255], [0]], 7, 1))
    same(got["Y"], [np.bitwise_or.reduce(x & 0x55), np.bitwise_and.reduce(x | 0x55), np.bitwise_xor.reduce(x)])


@cases("dtype, memory", product(("int32", "float32", "int64", "float64"), ("global", "shared")), quick=1)
def test_one_swap_wins_and_exchanges_lose_nothing(trial, dtype, memory):
    @T.prim_func
    def main(Cells: T.Tensor((2, 5), dtype), Free: T.Tensor((5,), dtype), Found: T.Tensor((2, 20, 5), dtype)):
        with T.Kernel(1, threads=64):
            cells = Cells if memory == "global" else T.alloc_shared((2, 5), dtype)
            if memory == "shared":
                T.copy(Cells, cells)
            for i, j in T.Parallel(20, 5):
                Found[0, i, j] = T.atomic_cas(cells[0, j], Free[j], i + 1)
                Found[1, i, j] = T.atomic_exch(cells[1, j], i + 1)
            if memory == "shared":
                T.copy(cells, Cells)

    got = trial.run(main, Cells=np.full((2, 5), -3), Free=[-3, -3, -3, -3, 77])
    (swapped, exchanged), (claims, olds) = got["Cells"], got["Found"]
    same(claims[:, :4], np.where(np.arange(1, 21)[:, None] == swapped[:4], -3, swapped[:4]))
    same([*claims[:, 4], swapped[4]], -3)
    same(np.sort([*olds, exchanged], axis=0).T, [-3, *range(1, 21)])


@pytest.mark.full
def test_blocks_take_turns_under_a_lock(trial):
    if trial.chip and trial.chip.lanes and trial.chip.lanes.progress == "none":
        pytest.skip(DECLINED + "waiting for another block")

    @T.prim_func
    def main(Lock: T.Tensor((1,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(4, threads=32):
            for _ in T.Parallel(1):
                while T.atomic_cas(Lock[0], 0, 1, "acquire") != 0:
                    pass
                Total[0] = Total[0] * 2 + 1
                T.atomic_exch(Lock[0], 0, "release")

    got = trial.run(main, Lock=[0], Total=[0])
    same([*got["Lock"], *got["Total"]], [0, 15])


@pytest.mark.thread_level
def test_a_local_array_is_added_once_unless_threads_differ(trial, rng):
    @T.prim_func
    def main(X: T.Tensor((2, 3), "int32"), Y: T.Tensor((3, 2, 3), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            common, own = T.alloc_local((2, 3), "int32"), T.alloc_local((2, 3), "int32")
            T.copy(X, common)
            for i, j in T.grid(2, 3):
                own[i, j] = X[i, j] + thread
            T.atomic_add(Y[0, :, :], common)
            T.atomic_add(Y[1 + thread // 64, :, :], own)
            if thread < 5:
                T.atomic_add(Y[2, :, :], common)

    x = small(rng, (2, 3), "int32", 9)
    same(trial.run(main, X=x, Y=np.zeros((3, 2, 3)))["Y"], [x, 64 * x + 2016, 5 * x])


@pytest.mark.parametrize("items", [126, 128])
@pytest.mark.thread_level
def test_threads_add_their_own_counts_even_if_all_are_equal(trial, items):
    @T.prim_func
    def main(Y: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=64):
            counts = T.alloc_local((2,), "int32")
            for _ in T.serial(T.get_thread_binding(), items, 64):
                counts[0] += 1
            T.atomic_add(Y, counts)

    same(trial.run(main, Y=np.zeros(2))["Y"], [items, 0])


@pytest.mark.thread_level
def test_a_wide_addition_takes_ramps(trial):
    @T.prim_func
    def main(X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            T.atomic_addx2(Y[T.Ramp(2, 1, 2)], X[T.Ramp(0, 1, 2)])

    same(trial.run(main, X=[1, 2, 3, 4], Y=np.ones(4))["Y"], [1, 1, 33, 65])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.thread_level
def test_a_wide_addition_adds_what_a_ramp_has_loaded(trial, dtype):
    @T.prim_func
    def main(X: T.Tensor((2,), dtype), Y: T.Tensor((2,), dtype)):
        with T.Kernel(1, threads=1):
            taken = X[T.Ramp(0, 1, 2)]
            X[T.Ramp(0, 1, 2)] = 0
            T.atomic_addx2(Y[0], taken)

    same(trial.run(main, X=[3, 4], Y=np.ones(2))["Y"], [4, 5])
