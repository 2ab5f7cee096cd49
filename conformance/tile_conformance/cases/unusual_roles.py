"""Kernels that are ordered by hand, with roles, leaders and tiles of less usual shapes."""

import pytest

import tilelang.language as T
from tile_conformance.kit import cases, same, small

needs_names = pytest.mark.skipif(not hasattr(T, "tma_copy"), reason="tile-cuda brings these operations")
ROWS = T.Tensor((4, 128), "int32")


def reverses_rows(trial, rng, main):
    x = small(rng, (4, 128), limit=99)
    same(trial.run(main, X=x)["Y"], x[:, ::-1])


@cases("start", ["fill in role", "fill", "load", "load from a tile"], quick=2)
def test_each_role_that_writes_a_fragment_has_its_own(trial, rng, start):
    @T.prim_func
    def main(X: ROWS, Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            total, both = T.alloc_fragment(128, "int32"), T.alloc_barrier(256)
            if start == "fill":
                T.fill(total, 1)
            elif start == "load":
                T.copy(X[3, :], total)
            elif start == "load from a tile":
                tile = T.alloc_shared(128, "int32")
                T.copy(X[3, :], tile)
                T.copy(tile, total)
            for role in [0, 1]:
                with T.ws(role):
                    if start == "fill in role":
                        T.fill(total, 1)
                    for i in T.Parallel(128):
                        total[i] += X[role, i]
                    T.barrier_arrive(both)
                    T.barrier_wait(both, 0)
                    T.copy(total, Y[role, :])

    x = small(rng, (4, 128), limit=99)
    same(trial.run(main, X=x)["Y"], x[:2] + (x[3] if "load" in start else 1))


@cases("is_nested", [False, True], quick=1)
def test_a_role_returns_ahead_of_the_next(trial, rng, is_nested):
    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(1, threads=256):
            box, full, empty = T.alloc_shared(128, "int32"), T.alloc_barrier(128), T.alloc_barrier(128)
            t = T.get_thread_binding()
            if X[0, 0] < 100 if is_nested else True:
                if t >= 128:
                    for k in T.serial(4):
                        T.barrier_wait(empty, k + 1)
                        box[t - 128] = X[k, t - 128]
                        T.barrier_arrive(full)
                    T.thread_return()
                for k in T.serial(4):
                    T.barrier_wait(full, k)
                    Y[k, t] = box[127 - t]
                    T.barrier_arrive(empty)

    reverses_rows(trial, rng, main)


def test_each_role_stands_in_a_loop_of_its_own(trial, rng):
    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(1, threads=256):
            rows, box = T.alloc_shared((4, 128), "int32"), T.alloc_shared(128, "int32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.copy(X, rows)
            for k in T.serial(4):
                with T.ws(0):
                    T.barrier_wait(full, k)
                    T.copy(box, Y[k, :])
                    T.barrier_arrive(empty)
            for k in T.serial(4):
                lap = k + 1
                with T.ws(1):
                    T.barrier_wait(empty, lap)
                    for i in T.Parallel(128):
                        box[i] = rows[k, 127 - i]
                    T.barrier_arrive(full)

    reverses_rows(trial, rng, main)


def test_a_role_is_entered_twice_before_the_one_that_it_waits_for(trial, rng):
    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(1, threads=256):
            box, kept = T.alloc_shared((4, 128), "int32"), T.alloc_shared((4, 128), "int32")
            full = T.alloc_barrier(128)
            with T.ws(0):
                T.barrier_wait(full, 0)
                T.copy(box, kept)
            with T.ws(0):
                for k, i in T.Parallel(4, 128):
                    Y[k, i] = kept[k, 127 - i]
            with T.ws(1):
                T.copy(X, box)
                T.barrier_arrive(full)

    reverses_rows(trial, rng, main)


@needs_names
def test_the_first_thread_that_reaches_a_copy_starts_it(trial, rng):
    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(1, threads=256):
            rows, landed = T.alloc_shared((4, 128), "int32"), T.alloc_barrier(256)
            if T.get_thread_binding() // 64 % 2 == 1:
                T.tma_copy(X, rows, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            for k, i in T.Parallel(4, 128):
                Y[k, i] = rows[k, 127 - i]

    reverses_rows(trial, rng, main)


@needs_names
@cases("shape, cut", [((32, 128), 16), ((4, 16, 64), 2), ((64, 64), 4)], quick=3)
def test_an_operand_is_loaded_in_two_slices(trial, rng, shape, cut):
    """The first two are of reshaped views. The last do not start where the pattern of a swizzle does."""
    rest = [slice(None)] * (len(shape) - 1)

    @T.prim_func
    def main(A: T.Tensor(shape, "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, landed = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            view, c = a if shape == (64, 64) else T.reshape(a, shape), T.alloc_fragment((64, 64), "float32")
            T.tma_copy(A[(slice(0, cut), *rest)], view[(slice(0, cut), *rest)], barrier=landed)
            T.tma_copy(A[(slice(cut, None), *rest)], view[(slice(cut, None), *rest)], barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    a = small(rng, (64, 64))
    same(trial.run(main, A=a.reshape(shape))["C"], a @ a)


@needs_names
@cases("reader", ["copy", "loop"], quick=2)
def test_a_stored_tile_is_read_back_at_once(trial, rng, reader):
    @T.prim_func
    def main(X: ROWS, Kept: ROWS, Y: ROWS):
        with T.Kernel(1, threads=128):
            rows, again = T.alloc_shared((4, 128), "int32"), T.alloc_shared((4, 128), "int32")
            landed = T.alloc_barrier(128)
            T.copy(X, rows)
            if reader == "loop":
                T.tma_copy(rows, Kept)
                T.tma_store_wait(0, read=False)
            else:
                T.copy(rows, Kept)
                T.tma_copy(Kept, again, barrier=landed)
                T.barrier_arrive(landed)
                T.barrier_wait(landed, 0)
            for k, i in T.Parallel(4, 128):
                Y[k, i] = (again if reader == "copy" else Kept)[k, 127 - i]

    reverses_rows(trial, rng, main)


def test_a_run_time_barrier_number_keeps_its_low_bits(trial, rng):
    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(1, threads=256):
            rows = T.alloc_shared((4, 128), "int32")
            with T.ws(0):
                for k in T.serial(4):
                    T.copy(X[k, :], rows[k, :])
                    T.named_barrier_arrive(108 + k, 256)
            with T.ws(1):
                for k in T.serial(4):
                    T.sync_threads(108 + k, 256)
                    for i in T.Parallel(128):
                        Y[k, i] = rows[k, 127 - i]

    reverses_rows(trial, rng, main)


@cases("mask", [0b0110, 0b1111], quick=1)
def test_blocks_that_share_a_load_get_what_the_lowest_names(trial, rng, mask):
    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(4, threads=32, cluster_dims=4) as row:
            box = T.alloc_shared(128, "int32")
            T.copy_cluster(X[row, :], box, cluster_mask=mask)
            T.copy(box, Y[row, :])

    x = small(rng, (4, 128), limit=99)
    same(trial.run(main, X=x)["Y"], x[[0, 1, 1, 3] if mask == 0b0110 else [0] * 4])


@cases("way", ["in turn", "in arms", "by a shuffle"], quick=2)
def test_a_role_runs_ahead_in_a_loop_that_roles_share(trial, rng, way):
    @T.macro
    def produce(X, rows, full, k):
        T.copy(X[k, :], rows[k, :])
        T.barrier_arrive(full[k])

    @T.macro
    def consume(Y, rows, full, k):
        T.barrier_wait(full[3 - k], 0)
        for i in T.Parallel(128):
            Y[3 - k, i] = rows[3 - k, 127 - i]

    @T.prim_func
    def main(X: ROWS, Y: ROWS):
        with T.Kernel(1, threads=384):
            rows, full = T.alloc_shared((4, 128), "int32"), T.alloc_barrier([128] * 4)
            group = T.get_thread_binding() // 128
            role = T.shfl_sync(group, 0) if way == "by a shuffle" else group
            for k in T.serial(4):
                if way == "in turn":
                    with T.ws(0):
                        consume(Y, rows, full, k)
                    with T.ws(1):
                        produce(X, rows, full, k)
                elif role == 0:
                    consume(Y, rows, full, k)
                elif role == 1:
                    produce(X, rows, full, k)

    reverses_rows(trial, rng, main)
