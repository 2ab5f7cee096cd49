"""T.copy and T.fill, between all memories, of all types, and past every edge."""

from itertools import product

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import (
    BASE_TYPES,
    FLOAT8S,
    FLOATS,
    INTEGERS,
    MEMORIES,
    allocate,
    cases,
    padded,
    rounded,
    same,
    small,
)
from tile_conformance.tensors import blank
from tilelang_core import ir

SHAPES = [((7, 48), 96), ((1, 1000), 128), ((100, 7), 384), ((3, 192), 64), ((1, 1), 32), ((32, 64), 128)]


def relay(dtype, tile, threads, shape):
    """Takes each tile of X over every edge of the graph of memories."""

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor((3, *shape), dtype)):
        with T.Kernel(T.ceildiv(shape[0], tile[0]), T.ceildiv(shape[1], tile[1]), threads=threads) as (p, q):
            s, t = T.alloc_shared(tile, dtype), T.alloc_shared(tile, dtype)
            f, g = T.alloc_fragment(tile, dtype), T.alloc_fragment(tile, dtype)
            i, j = p * tile[0], q * tile[1]
            T.copy(X[i, j], s)
            T.copy(s, t)
            T.copy(t, f)
            T.copy(f, Y[0, i, j])
            T.copy(X[i, j], g)
            T.copy(g, f)
            T.copy(f, s)
            T.copy(s, Y[1, i, j])
            T.copy(X[i : i + tile[0], j : j + tile[1]], Y[2, i : i + tile[0], j : j + tile[1]])

    return main


@cases("dtype, tile, threads", [(dtype, *shape) for shape in SHAPES for dtype in BASE_TYPES], quick=6, base=True)
def test_awkward_tiles(trial, rng, dtype, tile, threads):
    x = small(rng, (tile[0] + 2, tile[1] + 5), limit=2000)
    same(trial.run(relay(dtype, tile, threads, x.shape), X=x)["Y"], x)


@cases("dtype", [*FLOATS, *FLOAT8S, *INTEGERS, "bool"], base=True)
def test_every_type(trial, rng, dtype):
    octets = rng.integers(0, 2 if dtype == "bool" else 256, (20, 80 * T.dtype(dtype).bytes), np.uint8)
    x = rounded(octets.view(ir.as_dtype(dtype).numpy).astype(float if "float" in dtype else dtype), dtype)
    same(trial.run(relay(dtype, (16, 64), 128, x.shape), X=x)["Y"], x)


@cases(
    "source, destination, memory",
    [
        (*pair, memory)
        for pair in product((*BASE_TYPES, "bfloat16", "int8", "float8_e4m3fn"), repeat=2)
        if pair[0] != pair[1]
        for memory in MEMORIES
    ],
    quick=6,
    base=True,
)
def test_converting(trial, rng, source, destination, memory):
    @T.prim_func
    def main(X: T.Tensor((12, 48), source), Y: T.Tensor((2, 12, 48), destination)):
        with T.Kernel(1, threads=96):
            early, late = allocate(memory, (12, 48), destination), allocate(memory, (12, 48), source)
            T.copy(X, early)
            T.copy(early, Y[0, :, :])
            T.copy(X, late)
            T.copy(late, Y[1, :, :])

    x = rounded(rng.uniform(-100, 100, (12, 48)), source)
    same(trial.run(main, X=x)["Y"], rounded(x, destination))


@cases("dtype, memory", product(BASE_TYPES, MEMORIES), quick=3, base=True)
def test_run_time_origins_past_each_edge(trial, rng, dtype, memory):
    corners = np.array([(0, 0), (-3, -5), (15, 30), (1, 1), (-8, 0), (20, 40), (4, -1), (16, 8)])

    @T.prim_func
    def main(
        X: T.Tensor((20, 40), dtype),
        At: T.Tensor((8, 2), "int32"),
        Read: T.Tensor((8, 8, 16), dtype),
        Written: T.Tensor((8, 20, 40), dtype),
    ):
        with T.Kernel(8, threads=64) as b:
            tile = allocate(memory, (8, 16), dtype)
            T.copy(X[At[b, 0], At[b, 1]], tile)
            T.copy(tile, Read[b, :, :])
            T.copy(tile, Written[b, At[b, 0], At[b, 1]])

    x = small(rng, (20, 40), limit=999)
    got = trial.run(main, X=x, At=corners)
    for (i, j), read, written in zip(corners, got["Read"], got["Written"], strict=True):
        same(read, padded(x, (i, j), (8, 16)))
        same(written, np.where(padded(np.ones((8, 16)), (-i, -j), (20, 40)), x, blank(x.shape, dtype)))


@cases("dtype, memory", product(BASE_TYPES, MEMORIES), quick=3, base=True)
def test_slices_and_fills(trial, rng, dtype, memory):
    @T.prim_func
    def main(X: T.Tensor((2, 24, 3, 40), dtype), Y: T.Tensor((24, 40), dtype), Z: T.Tensor((3, 24), dtype)):
        with T.Kernel(1, threads=128):
            tile = allocate(memory, (24, 40), dtype)
            T.fill(tile, 7)
            T.copy(X[1, 2:18, 2, 8:32], tile[4:20, 3:27])
            T.clear(tile[5:9, 10:40])
            T.fill(tile[23, 39], -2)
            T.copy(X[0, :, 1, 5], tile[:, 0])
            T.copy(tile, Y)
            T.fill(Z, 1)
            T.sync_threads()
            T.copy(tile[:, 4], Z[1, :])

    x, y, z = small(rng, (2, 24, 3, 40), limit=999), np.full((24, 40), 7), np.ones((3, 24))
    y[4:20, 3:27] = x[1, 2:18, 2, 8:32]
    y[5:9, 10:], y[23, 39], y[:, 0] = 0, -2, x[0, :, 1, 5]
    z[1] = y[:, 4]
    got = trial.run(main, X=x)
    same(got["Y"], y)
    same(got["Z"], z)


@cases("memory", MEMORIES)
def test_safe_value(trial, rng, memory):
    @T.prim_func
    def main(X: T.Tensor((10, 24), "float32"), Y: T.Tensor((16, 32), "float32")):
        with T.Kernel(1, threads=64):
            T.annotate_safe_value({X: -9})
            tile = allocate(memory, (16, 32), "float32")
            T.copy(X[0, 0], tile)
            for i, j in T.Parallel(16, 32):
                Y[i, j] = tile[i, j] + X[i - 1, j]

    x = small(rng, (10, 24), limit=99)
    same(trial.run(main, X=x)["Y"], padded(x, (0, 0), (16, 32), -9) + padded(x, (-1, 0), (16, 32), -9))


@cases("dtype, shape", product(("float16", "int32", "int8"), ((32, 64), (7, 100))), quick=2)
def test_transpose(trial, rng, dtype, shape):
    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(shape[::-1], dtype)):
        with T.Kernel(1, threads=96):
            x, y = T.alloc_shared(shape, dtype), T.alloc_shared(shape[::-1], dtype)
            T.copy(X, x)
            T.transpose(x, y)
            T.copy(y, Y)

    x = small(rng, shape, limit=99)
    same(trial.run(main, X=x)["Y"], x.T)


@cases("memory", MEMORIES)
def test_reshape_and_view(trial, rng, memory):
    @T.prim_func
    def main(X: T.Tensor((8, 48), "float32"), Sums: T.Tensor((8, 3), "float32"), Bits: T.Tensor((8, 48), "int32")):
        with T.Kernel(1, threads=128):
            x, sums = allocate(memory, (8, 48), "float32"), T.alloc_fragment((8, 3), "float32")
            T.copy(X, x)
            T.reduce_sum(T.reshape(x, (8, 3, 16)), sums, dim=2)
            T.copy(sums, Sums)
            T.copy(T.view(x, dtype="int32"), Bits)

    x = small(rng, (8, 48), limit=99)
    got = trial.run(main, X=x)
    same(got["Sums"], x.reshape(8, 3, 16).sum(2))
    same(got["Bits"], x.astype(np.float32).view(np.int32))


@cases("stride, dilation, pad", [(1, 1, 1), (2, 2, 0)], quick=1)
def test_im2col(trial, rng, stride, dilation, pad):
    side = (9 + 2 * pad - 2 * dilation - 1) // stride + 1

    @T.prim_func
    def main(X: T.Tensor((2, 9, 9, 16), "float16"), Y: T.Tensor((2 * side * side, 144), "float16")):
        with T.Kernel(T.ceildiv(2 * side * side, 32), threads=128) as b:
            patch = T.alloc_shared((32, 16), "float16")
            for k in T.Pipelined(9, num_stages=2):
                T.im2col(X, patch, b, k, 3, stride, dilation, pad)
                T.copy(patch, Y[b * 32, k * 16])

    x = small(rng, (2, 9, 9, 16), limit=99)
    framed = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    taps = [framed[:, y * dilation :: stride, z * dilation :: stride][:, :side, :side] for y, z in np.ndindex(3, 3)]
    same(trial.run(main, X=x)["Y"], np.concatenate(taps, 3).reshape(-1, 144))


@pytest.mark.thread_level
def test_explicitly_asynchronous(trial, rng):
    @T.prim_func
    def main(X: T.Tensor((32, 64), "float16"), Y: T.Tensor((64, 32), "float16")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((32, 64), "float16")
            T.async_copy(X, x)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            for i, j in T.Parallel(64, 32):
                Y[i, j] = x[j, i]

    x = small(rng, (32, 64), limit=999)
    same(trial.run(main, X=x)["Y"], x.T)


@cases("dtype, memory", product(("int4", "float4_e2m1fn"), MEMORIES), quick=2)
def test_types_narrower_than_a_byte(trial, rng, dtype, memory):
    @T.prim_func
    def main(X: T.Tensor((6, 64), dtype), Wide: T.Tensor((6, 64), "float32"), Y: T.Tensor((6, 64), dtype)):
        with T.Kernel(1, threads=128):
            x, wide = allocate(memory, (6, 64), dtype), T.alloc_fragment((6, 64), "float32")
            T.copy(X, x)
            T.copy(x, wide)
            T.copy(wide, Wide)
            for i, j in T.Parallel(6, 64):
                Y[5 - i, j] = wide[i, j]

    x, magnitudes = rng.integers(0, 256, (6, 32)), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    table = np.r_[0:8, -8:0] if dtype == "int4" else np.r_[magnitudes, -magnitudes]
    got = trial.run(main, X=x, Y=blank((6, 32), "uint8"))
    same(got["Wide"], table[np.stack([x & 15, x >> 4], 2).reshape(6, 64)])
    same(got["Y"], x[::-1])
