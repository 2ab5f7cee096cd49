"""Code that each thread runs for itself."""

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import cases, same, small

pytestmark = pytest.mark.thread_level


def test_a_name_keeps_the_value_that_it_was_given(trial):
    @T.macro
    def step(pair, rounds: T.Ref):
        divisor = pair[1]
        pair[1] = pair[0] % divisor
        pair[0] = divisor
        rounds = rounds + 1

    @T.prim_func
    def main(Pairs: T.Tensor((5, 2), "int32"), Out: T.Tensor((5, 2), "int32")):
        with T.Kernel(1, threads=5):
            p = T.get_thread_binding()
            pair, rounds = T.alloc_local((2,), "int32"), T.alloc_var("int32", 10)
            T.copy(Pairs[p, :], pair)
            rounds_before = rounds + 1
            while pair[1] != 0:
                step(pair, rounds)
            Out[p, 0] = pair[0]
            Out[p, 1] = rounds - rounds_before

    pairs = [(1071, 462), (17, 0), (0, 5), (610, 987), (48, 48)]
    same(trial.run(main, Pairs=pairs)["Out"], [(21, 2), (17, -1), (5, 0), (1, 14), (48, 0)])


def test_loops_that_diverge_and_threads_that_return(trial, rng):
    @T.prim_func
    def main(X: T.Tensor((96, 8), "int32"), Y: T.Tensor((96,), "int32")):
        with T.Kernel(1, threads=(8, 4, 3)):
            t = T.get_thread_binding(0) + 8 * T.get_thread_binding(1) + 32 * T.get_thread_binding(2)
            if t % 7 == 3:
                T.thread_return()
            row, total = T.alloc_local((8,), "int32"), T.alloc_var("int32")
            for k in T.vectorized(8):
                row[k] = X[t, k]
            for k in T.serial(t % 8, -1, -1):
                if row[k] == 0:
                    break
                if row[k] < 0:
                    continue
                total = total * 3 + row[k]
            Y[t] = total

    def digest(values):
        kept = [value for value in values[: [*values, 0].index(0)] if value > 0]
        return sum(value * 3**power for power, value in enumerate(reversed(kept)))

    x = small(rng, (96, 8), limit=5)
    expected = [-7 if t % 7 == 3 else digest(x[t, t % 8 :: -1].tolist()) for t in range(96)]
    same(trial.run(main, X=x, Y=np.full(96, -7))["Y"], expected)


@cases("threads", [256, 96, 1024], quick=2)
def test_a_tree_needs_no_barriers_from_the_user(trial, rng, threads):
    @T.prim_func
    def main(X: T.Tensor((threads,), "int32"), Y: T.Tensor((threads,), "int32")):
        with T.Kernel(1, threads=threads):
            t, s = T.get_thread_binding(), T.alloc_shared((threads,), "int32")
            s[t] = X[t]
            for level in T.serial(10):
                if t + (512 >> level) < threads and t < 512 >> level:
                    s[t] += s[t + (512 >> level)]
            total = s[0]
            s[threads - 1 - t] = total + t
            Y[t] = s[t]

    x = small(rng, threads, limit=999)
    same(trial.run(main, X=x)["Y"], x.sum() + np.arange(threads)[::-1])


@cases("split, threads", [(128, 256), (32, 128), (64, 192), (40, 100)], quick=3)
def test_ranges_of_threads_do_different_jobs(trial, rng, split, threads):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=threads):
            sums, product = T.alloc_shared((64,), "float32"), T.alloc_shared((64, 64), "float32")
            if T.get_thread_binding() < split:
                x, total = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64,), "float32")
                T.copy(A, x)
                T.reduce_sum(x, total, dim=1)
                T.copy(total, sums)
            else:
                a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
                T.copy(A, a)
                T.gemm(a, a, c, transpose_B=True, clear_accum=True)
                T.copy(c, product)
            for i, j in T.Parallel(64, 64):
                C[i, j] = product[j, i] + sums[j]

    a = small(rng, (64, 32))
    same(trial.run(main, A=a)["C"], a @ a.T + a.sum(1))


@pytest.mark.warp_level
@cases("dtype", ["float32", "float16", "int64", "int8"], quick=2)
def test_shuffles(trial, rng, dtype):
    @T.prim_func
    def main(X: T.Tensor((128,), dtype), Y: T.Tensor((7, 128), dtype)):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            x = X[t]
            Y[0, t] = T.shfl_sync(x, 3)
            Y[1, t] = T.shfl_xor(x, 5)
            Y[2, t] = T.shfl_down(x, 2, width=8)
            Y[3, t] = T.shfl_up(x, 1)
            Y[4, t] = T.warp_reduce_sum(x)
            Y[5, t] = T.warp_reduce_max(x)
            Y[6, t] = T.get_lane_idx() + T.get_warp_idx()

    x, t = small(rng, 128), np.arange(128)
    moved = [x[source] for source in (t // 32 * 32 + 3, t ^ 5, t + 2 * (t % 8 < 6), t - (t % 32 > 0))]
    reduced = [each(x.reshape(4, 32), 1).repeat(32) for each in (np.sum, np.max)]
    same(trial.run(main, X=x)["Y"], [*moved, *reduced, t % 32 + t // 32])


@pytest.mark.warp_level
def test_votes(trial):
    @T.prim_func
    def main(X: T.Tensor((96,), "int32"), Y: T.Tensor((96,), "int32")):
        with T.Kernel(1, threads=96):
            t = T.get_thread_binding()
            T.sync_warp()
            Y[t] = T.any_sync(X[t] > 0) + 2 * T.all_sync(X[t] > 0)

    same(trial.run(main, X=np.arange(96) - 40)["Y"], np.repeat([0, 1, 3], 32))


@cases("shape", [(32, 4), (8, 12), (128, 1)], quick=2)
def test_allreduce_along_one_thread_axis(trial, rng, shape):
    @T.prim_func
    def main(X: T.Tensor(shape, "float32"), Y: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=shape):
            tx, ty, out = T.get_thread_binding(0), T.get_thread_binding(1), T.alloc_local((1,), "float32")
            reducer = T.comm_reducer(lambda a, b: a + b, [T.float32(0)])
            with T.attr(reducer, "reduce_scope", T.reinterpret(T.uint64(0), "handle")):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[tx, ty], True, out[0], tx, dtype="handle"))
            Y[tx, ty] = out[0]

    x = small(rng, shape, limit=99)
    same(trial.run(main, X=x)["Y"], x.sum(0))


def test_dp4a_and_local_reductions(trial, rng):
    @T.prim_func
    def main(X: T.Tensor((64, 8), "int8"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t, x, y = T.get_thread_binding(), T.alloc_local((8,), "int8"), T.alloc_local((1,), "int32")
            T.copy(X[t, :], x)
            T.reduce_max(x, y, dim=0)
            T.dp4a(x[0], x[4], y[0])
            Y[t] = y[0]

    x = small(rng, (64, 8), limit=127)
    same(trial.run(main, X=x)["Y"], x.max(1) + (x[:, :4] * x[:, 4:]).sum(1))


@pytest.mark.warp_level
def test_numbered_barriers(trial):
    @T.prim_func
    def main(Y: T.Tensor((128,), "int32"), Z: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            Y[t] = t
            if t < 64:
                T.sync_threads(1, 64)
            else:
                T.sync_threads(2, 64)
            Z[t] = Y[t ^ 63]

    same(trial.run(main)["Z"], np.arange(128) ^ 63)


def test_grid_barrier(trial):
    @T.prim_func
    def main(Y: T.Tensor((2, 64), "int32"), Z: T.Tensor((2, 64), "int32")):
        with T.Kernel(2, threads=64) as b:
            t = T.get_thread_binding()
            Y[b, t] = b * 64 + t
            T.sync_grid()
            Z[b, t] = Y[1 - b, 63 - t]

    same(trial.run(main)["Z"].ravel(), np.arange(128)[::-1])


def test_random_numbers(trial):
    """The first four are the published answer of Philox4x32-10 for a zero key and counter."""

    @T.prim_func
    def main(Bits: T.Tensor((256, 4), "uint32"), Draws: T.Tensor((2, 256), "float32")):
        with T.Kernel(2, threads=128) as b:
            t = b * 128 + T.get_thread_binding()
            T.rng_init(0)
            for k in T.serial(4):
                Bits[t, k] = T.rng_rand()
            Draws[0, t] = T.rng_rand_float()
            Draws[1, t] = T.rng_rand_float(dist="normal")

    got = trial.run(main)
    same(got["Bits"][0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    assert len(np.unique(got["Bits"])) == 1024
    np.testing.assert_allclose([got["Draws"].mean(1), got["Draws"].std(1)], [[0.5, 0], [0.29, 1]], atol=0.15)


def test_every_kind_of_loop(trial):
    @T.prim_func
    def main(Y: T.Tensor((40,), "int32"), step: T.int32):
        with T.Kernel(1, threads=40):
            for t in T.thread_binding(40, thread="threadIdx.x"):
                total = T.alloc_var("int32")
                for i, j in T.grid(2, 3):
                    total = total * 2 + i * j
                for k in T.unroll(7, 0, -3):
                    total += k * t
                for k in T.serial(t, 30, step):
                    fresh = T.alloc_var("int32", k)
                    fresh += 1
                    total += fresh
                Y[t] = total

    same(trial.run(main, step=7)["Y"], [4 + 12 * t + sum(k + 1 for k in range(t, 30, 7)) for t in range(40)])


def test_a_loop_layout_says_which_thread(trial):
    @T.prim_func
    def main(Y: T.Tensor((4, 64), "int32")):
        with T.Kernel(1, threads=128):
            layout = T.Fragment((4, 64), forward_fn=lambda i, j: (j // 2 * 4 + i, j % 2))
            for i, j in T.Parallel(4, 64, loop_layout=layout):
                Y[i, j] = T.get_thread_binding()

    i, j = np.indices((4, 64))
    same(trial.run(main)["Y"], j // 2 * 4 + i)


def test_a_fragment_serves_as_a_local_buffer(trial, rng):
    @T.prim_func
    def main(X: T.Tensor((64, 4), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t, total = T.get_thread_binding(), T.alloc_fragment((1,), "int32")
            T.clear(total)
            for k in T.serial(4):
                total[0] += X[t, k]
            Y[t] = total[0]

    x = small(rng, (64, 4))
    same(trial.run(main, X=x)["Y"], x.sum(1))
