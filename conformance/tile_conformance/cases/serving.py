"""The loads and stores of serving kernels: pages, gathers, narrow caches, scatters, and grids that data steers."""

from itertools import product

import numpy as np

import tilelang.language as T
from tile_conformance.kit import cases, padded, rounded, same, small
from tilelang_core import ir

ROWS, STEPS = 64, 5


def rows_at(pool, index):
    """The pool's entries, with zeros for those that it does not have."""
    exists = (index >= 0) & (index < len(pool))
    return pool[np.where(exists, index, 0)] * exists.reshape(-1, *[1] * (pool.ndim - 1))


FILLS = ("elements", "copies", "masked")


@cases(
    "page, fill, stored, queries",
    [
        *product((16, 1, 8, 64), FILLS, ("float16",), (64, 16)),
        *product((16, 1, 64), FILLS, ("float8_e4m3fn",), (16, 64)),
        *product((16,), FILLS[:2], ("int8", "float8_e5m2"), (16,)),
    ],
    quick=3,
)
def test_a_paged_cache(trial, rng, page, fill, stored, queries):
    """Keys and values come by pages, some of which are missing, and may be widened on the way."""
    pages, each, length = 3 * ROWS // page, ROWS // page, STEPS * ROWS - 21

    @T.macro
    def load(tile, Pool, Table, b, step):
        if fill == "copies":
            for p in T.serial(each):
                found = Table[b, step * each + p]
                T.copy(Pool[found, :, b, :], tile[p * page : (p + 1) * page, :])
        else:
            for i, j in T.Parallel(ROWS, 64):
                value = Pool[Table[b, (step * ROWS + i) // page], i % page, b, j]
                tile[i, j] = T.if_then_else(step * ROWS + i < length, value, 0) if fill == "masked" else value

    @T.prim_func
    def main(
        Q: T.Tensor((queries, 64), "float16"),
        K: T.Tensor((pages, page, 2, 64), stored),
        V: T.Tensor((pages, page, 2, 64), stored),
        Table: T.Tensor((2, STEPS * each), "int32"),
        Out: T.Tensor((2, queries, 64), "float32"),
    ):
        with T.Kernel(2, threads=128) as b:
            q, p = T.alloc_shared((queries, 64), "float16"), T.alloc_shared((queries, ROWS), "float16")
            k, v = T.alloc_shared((ROWS, 64), "float16"), T.alloc_shared((ROWS, 64), "float16")
            s, out = T.alloc_fragment((queries, ROWS), "float32"), T.alloc_fragment((queries, 64), "float32")
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(STEPS, num_stages=2):
                load(k, K, Table, b, step)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
                T.copy(s, p)
                load(v, V, Table, b, step)
                T.gemm(p, v, out, policy=T.GemmWarpPolicy.FullCol)
            T.copy(out, Out[b, :, :])

    q, (k, v) = small(rng, (queries, 64)), small(rng, (2, pages, page, 2, 64))
    table = rng.integers(-1, pages + 1, (2, STEPS * each))
    used = length if fill == "masked" else STEPS * ROWS
    keys, values = ([rows_at(x, table[b])[:, :, b].reshape(-1, 64)[:used] for b in range(2)] for x in (k, v))
    same(trial.run(main, Q=q, K=k, V=v, Table=table)["Out"], [q @ keys[b].T @ values[b] for b in range(2)])


@cases("stored, wide, rows", product(("float8_e4m3fn", "float8_e5m2"), ("bfloat16", "float16"), (16, 64)), quick=1)
def test_every_float8_is_widened_exactly(trial, stored, wide, rows):
    """Each column of the product sees one code. Among them are subnormals, NaNs and any infinities."""

    @T.prim_func
    def main(A: T.Tensor((rows, 32), wide), B: T.Tensor((2, 32, 128), stored), C: T.Tensor((2, rows, 128), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((rows, 32), wide), T.alloc_shared((32, 128), wide)
            c = T.alloc_fragment((rows, 128), "float32")
            T.copy(A, a)
            for half in T.Pipelined(2, num_stages=2):
                T.copy(B[half, :, :], b)
                T.gemm(a, b, c, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
                T.copy(c, C[half, :, :])

    codes = np.arange(256, dtype=np.uint8).view(ir.as_dtype(stored).numpy).astype(np.float32).reshape(2, 128)
    b = np.zeros((2, 32, 128), np.float32)
    b[:, np.arange(128) % 32, np.arange(128)] = codes
    same(trial.run(main, A=np.ones((rows, 32)), B=b)["C"], codes[:, None, :])


@cases("rows", (64, 16), quick=0)
def test_a_narrow_tile_with_a_scale_for_each_row(trial, rng, rows):
    @T.prim_func
    def main(
        A: T.Tensor((rows, 192), "float16"),
        W: T.Tensor((64, 192), "int8"),
        Scale: T.Tensor((64,), "float32"),
        C: T.Tensor((rows, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, w = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((rows, 64), "float32")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 64], a)
                for i, j in T.Parallel(64, 64):
                    w[i, j] = W[i, k * 64 + j] * Scale[i]
                T.gemm(a, w, c, transpose_B=True)
            T.copy(c, C)

    a, w, scale = small(rng, (rows, 192)), small(rng, (64, 192)), small(rng, 64)
    same(trial.run(main, A=a, W=w, Scale=scale)["C"], a @ (w * scale[:, None]).T)


@cases(
    "update, dtype, threads",
    product(("store", "add"), ("float16", "float32", "bfloat16"), (128, 256)),
    quick=2,
)
def test_experts_gather_and_scatter_their_rows(trial, rng, update, dtype, threads):
    """A gather beside a plain load, under a branch that some blocks skip, and rows that go where a table says."""
    height, tiles, tokens = threads // 2, 5, 70
    outputs = tokens if update == "add" else tiles * height

    @T.prim_func
    def main(
        X: T.Tensor((tokens, 96), "float16"),
        W: T.Tensor((3, 128, 96), "float16"),
        Token: T.Tensor((tiles * height,), "int32"),
        Slot: T.Tensor((tiles * height,), "int32"),
        Sign: T.Tensor((tiles * height,), "float32"),
        Expert: T.Tensor((tiles,), "int32"),
        Out: T.Tensor((outputs, 120), dtype),
    ):
        with T.Kernel(tiles, threads=threads) as m:
            x, w = T.alloc_shared((height, 32), "float16"), T.alloc_shared((128, 32), "float16")
            c = T.alloc_fragment((height, 128), "float32")
            e = Expert[m]
            if e >= 0:
                T.clear(c)
                for k in T.Pipelined(3, num_stages=3):
                    for i, j in T.Parallel(height, 32):
                        x[i, j] = X[Token[m * height + i], k * 32 + j]
                    T.copy(W[e, 0, k * 32], w)
                    T.gemm(x, w, c, transpose_B=True)
                for i, j in T.Parallel(height, 128):
                    row = Slot[m * height + i]
                    if row >= 0:
                        if update == "add":
                            T.atomic_add(Out[row, j], c[i, j] * Sign[m * height + i])
                        else:
                            Out[row, j] = c[i, j] * Sign[m * height + i]

    x, w, sign = (
        small(rng, (tokens, 96), limit=1),
        small(rng, (3, 128, 96), limit=1),
        small(rng, tiles * height, limit=1),
    )
    token, expert = rng.integers(-1, tokens + 1, tiles * height), np.array([2, -1, 0, 1, -1])
    slot = rng.permutation(tiles * height) % outputs - 4
    expected = np.ones((outputs, 120))
    for row in np.flatnonzero((slot >= 0) & (expert.repeat(height) >= 0)):
        result = (w[expert[row // height]] @ rows_at(x, token[row : row + 1])[0])[:120] * sign[row]
        expected[slot[row]] = result + (expected[slot[row]] if update == "add" else 0)
    found = trial.run(main, X=x, W=w, Token=token, Slot=slot, Sign=sign, Expert=expert, Out=np.ones((outputs, 120)))
    same(found["Out"], rounded(expected, dtype))


@cases("step", (64, 24), quick=0)
def test_a_product_is_stored_at_a_corner_from_a_table(trial, rng, step):
    """Some tiles start before the tensor, and some end after it."""

    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), At: T.Tensor((4,), "int32"), C: T.Tensor((4, 100, 64), "float16")):
        with T.Kernel(4, threads=128) as b:
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            top = At[b] * step
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C[b, top : top + 64, :])

    a, at = small(rng, (64, 64)), [-1, 0, 1, -3]
    expected = [padded(a @ a, (-place * step, 0), (100, 64), 7) for place in at]
    same(trial.run(main, A=a, At=at, C=np.full((4, 100, 64), 7))["C"], expected)
