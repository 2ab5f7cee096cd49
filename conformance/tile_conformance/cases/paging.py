"""Attention over a cache, in the forms that serving engines give it."""

import numpy as np

import tilelang.language as T
from tile_conformance.cases.serving import rows_at
from tile_conformance.kit import cases, same, small

SIDE = 64
TILE = (SIDE, SIDE)


@T.macro
def attend(q, k, out):
    """Two products, as attention has, but no softmax, so that the result is exact."""
    score, weight = T.alloc_fragment(TILE, "float32"), T.alloc_fragment(TILE, "float16")
    T.gemm(q, k, score, transpose_B=True, clear_accum=True)
    T.copy(score, weight)
    T.gemm(weight, k, out)


def attended(q, keys):
    return q @ keys.T @ keys


CONDITIONS = {
    "steps": lambda step, cached: step < cached // SIDE,
    "rows": lambda step, cached: step * SIDE < cached,
    "rows_reversed": lambda step, cached: step * SIDE >= cached,
    "inclusive": lambda step, cached: step * SIDE <= cached,
    "strictly_after": lambda step, cached: step * SIDE > cached,
    "wrapping": lambda step, cached: step * 2**30 + cached < 100,
    "alternating": lambda step, cached: step % 2 == 0,
}


@cases("condition", CONDITIONS, quick=1)
def test_some_keys_are_cached_and_the_others_new(trial, rng, condition):
    """The loop turns from one tensor to the other before its start, within it, or after its end."""
    cached, steps = np.int32([128, 70, 0, -200, 2**31 - 1, 64]), np.array([4, 3, 2, 2, 3, 0])
    is_cached, count = CONDITIONS[condition], len(steps)

    @T.prim_func
    def main(
        Q: T.Tensor(TILE, "float16"),
        Cache: T.Tensor((4, *TILE), "float16"),
        New: T.Tensor((4 * SIDE, SIDE), "float16"),
        Cached: T.Tensor((count,), "int32"),
        Keys: T.Tensor((count,), "int32"),
        Out: T.Tensor((count, *TILE), "float32"),
    ):
        with T.Kernel(count, threads=128) as b:
            q, k = T.alloc_shared(TILE, "float16"), T.alloc_shared(TILE, "float16")
            out = T.alloc_fragment(TILE, "float32")
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(Keys[b], SIDE), num_stages=2):
                if is_cached(step, Cached[b]):
                    T.copy(Cache[3 - step, :, :], k)
                else:
                    T.copy(New[step * SIDE, 0], k)
                attend(q, k, out)
            T.copy(out, Out[b, :, :])

    q, cache, new = (small(rng, shape, limit=1) for shape in (TILE, (4, *TILE), (4, *TILE)))
    expected = np.zeros((count, *TILE))
    for b in range(count):
        for step, from_cache in enumerate(is_cached(np.arange(steps[b], dtype=np.int32), cached[b])):
            expected[b] += attended(q, cache[3 - step] if from_cache else new[step])
    found = trial.run(main, Q=q, Cache=cache, New=new.reshape(-1, SIDE), Cached=cached, Keys=steps * SIDE)
    same(found["Out"], expected)


@cases("form", ("plain", "reversed", "continue", "break", "branch", "counted", "long_indices"), quick=1)
def test_each_step_gathers_its_own_keys(trial, rng, form):
    """A table names each key, and the sequence's place in it is found by bisection."""
    starts = np.array([0, 4, 4, 7])

    @T.prim_func
    def main(
        Q: T.Tensor(TILE, "float16"),
        K: T.Tensor((90, SIDE), "float16"),
        Index: T.Tensor((7 * SIDE,), "int64" if form == "long_indices" else "int32"),
        Starts: T.Tensor((4,), "int32"),
        Out: T.Tensor((2, *TILE), "float32"),
    ):
        with T.Kernel(2, threads=128) as b:
            q, k = T.alloc_shared(TILE, "float16"), T.alloc_shared(TILE, "float16")
            out = T.alloc_fragment(TILE, "float32")
            low, high = T.alloc_var("int32", 0), T.alloc_var("int32", 3)
            while True:
                middle = (low + high) // 2
                if middle == low:
                    break
                if Starts[middle] <= b * 5:
                    low = middle
                else:
                    high = middle
            first, end = Starts[low], Starts[low + 1]
            counter = T.alloc_var("int32", first)
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(end - first, num_stages=2):
                tile = counter if form == "counted" else end - 1 - step if form == "reversed" else first + step
                if form == "continue" and Index[tile * SIDE] < 0:
                    continue
                if form == "break" and Index[tile * SIDE] < 0:
                    break
                if form != "branch" or Index[tile * SIDE] >= 0:
                    for i, j in T.Parallel(*TILE):
                        k[i, j] = K[Index[tile * SIDE + i], j]
                    attend(q, k, out)
                if form == "counted":
                    counter += 1
            T.copy(out, Out[b, :, :])

    q, k, index = small(rng, TILE, limit=1), small(rng, (90, SIDE), limit=1), rng.integers(0, 92, (7, SIDE))
    index[[1, 6], 0] = -1
    taken = {"continue": [0, 2, 3, 4, 5], "branch": [0, 2, 3, 4, 5], "break": [0, 4, 5]}.get(form, range(7))
    expected = np.zeros((2, *TILE))
    for tile in taken:
        expected[tile // 4] += attended(q, rows_at(k, index[tile]))
    same(trial.run(main, Q=q, K=k, Index=index.ravel(), Starts=starts)["Out"], expected)


@cases("dtype", ("int64", "uint32"), quick=0)
def test_a_wide_page_number_is_never_cut_short(trial, rng, dtype):
    """Cut to 32 bits, some of them would name pages that exist."""
    table = np.array([2, 2**32 + 1, -(2**32), 0] if dtype == "int64" else [2, 2**32 - 1, 2**31, 0])

    @T.prim_func
    def main(
        Q: T.Tensor(TILE, "float16"),
        K: T.Tensor((3, *TILE), "float16"),
        Table: T.Tensor((4,), dtype),
        Out: T.Tensor((3, *TILE), "float32"),
    ):
        with T.Kernel(4, threads=128) as b:
            q, k = T.alloc_shared(TILE, "float16"), T.alloc_shared(TILE, "float16")
            out = T.alloc_fragment(TILE, "float32")
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(K[Table[step], :, :], k)
                attend(q, k, out)
            T.copy(out, Out[Table[b], :, :])

    q, k = small(rng, TILE, limit=1), small(rng, (3, *TILE), limit=1)
    total = attended(q, k[2]) + attended(q, k[0])
    found = trial.run(main, Q=q, K=k, Table=table, Out=np.ones((3, *TILE)))
    same(found["Out"], np.stack([total, np.ones(TILE), total]))
