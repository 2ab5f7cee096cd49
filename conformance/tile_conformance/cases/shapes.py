"""A compiler may recut a GEMM's tiles and split its sum. These shapes invite that, and no result may show it."""

import numpy as np

import tilelang.language as T
from tile_conformance.kit import cases, same, small

FREE = {"tl.keep_tiles": False}
EPILOGUES = (
    "copy",
    "bias",
    "masked",
    "added",
    "row sums",
    "tile sums",
    "by tile",
    "transposed",
    "in place",
    "read back",
)


def product(m, n, k, epilogue="copy", flips=(False, False), dtype="float16", covered=None, bm=64, bn=64, bk=32):
    """With `covered`, the grid stops after so many rows."""
    flips_a, flips_b = flips

    @T.prim_func
    def main(
        A: T.Tensor((k, m) if flips_a else (m, k), dtype),
        B: T.Tensor((n, k) if flips_b else (k, n), dtype),
        Bias: T.Tensor((n,), "float32"),
        C: T.Tensor((n, m) if epilogue == "transposed" else (m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(covered or m, bm), threads=128) as (x, y):
            a = T.alloc_shared((bk, bm) if flips_a else (bm, bk), dtype)
            b = T.alloc_shared((bn, bk) if flips_b else (bk, bn), dtype)
            total = T.alloc_fragment((bm, bn), "float32")
            sums = T.alloc_fragment((bm,), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=2):
                T.copy(A[step * bk, y * bm] if flips_a else A[y * bm, step * bk], a)
                T.copy(B[x * bn, step * bk] if flips_b else B[step * bk, x * bn], b)
                T.gemm(a, b, total, transpose_A=flips_a, transpose_B=flips_b)
            if epilogue in ("copy", "read back"):
                T.copy(total, C[y * bm, x * bn])
                if epilogue == "read back":
                    for i, j in T.Parallel(bm, bn):
                        total[i, j] += C[(y * bm + i) ^ 32, x * bn + j]
                    T.copy(total, C[y * bm, x * bn])
            else:
                if epilogue in ("row sums", "tile sums"):
                    T.reduce_sum(total, sums, dim=1)
                for i, j in T.Parallel(bm, bn):
                    row, column = y * bm + i, x * bn + j
                    if epilogue == "bias":
                        C[row, column] = T.max(total[i, j] + Bias[column], 0)
                    elif epilogue == "masked":
                        if row <= column:
                            C[row, column] = total[i, j]
                    elif epilogue == "added":
                        T.atomic_add(C[row % 3, column], total[i, j] + 1)
                    elif epilogue == "row sums":
                        C[row, column] = total[i, j] - sums[i]
                    elif epilogue == "tile sums":
                        if j == 0:
                            C[row, x] = sums[i]
                    elif epilogue == "by tile":
                        C[row, column] = total[i, j] + i + 100 * x
                    elif epilogue == "transposed":
                        C[column, row] = total[i, j]
                    else:
                        C[row, column] += total[i, j]

    return main


def expected(epilogue, full, bias, old, tile=64):
    m, n = full.shape
    rows, columns = np.indices((m, n))
    sums = np.add.reduceat(full, range(0, n, tile), axis=1)
    if epilogue == "added":
        # The rows of the last tile that hang over are added too.
        padded = np.pad(full, ((0, -m % tile), (0, 0))) + 1
        return old + np.pad([padded[row::3].sum(0) for row in range(3)], ((0, m - 3), (0, 0)))
    return {
        "copy": lambda: full,
        "bias": lambda: np.maximum(full + bias, 0),
        "masked": lambda: np.where(rows <= columns, full, old),
        "row sums": lambda: full - sums[rows, columns // tile],
        "tile sums": lambda: np.concatenate([sums, old[:, sums.shape[1] :]], axis=1),
        "by tile": lambda: full + rows % tile + 100 * (columns // tile),
        "transposed": lambda: full.T,
        "read back": lambda: full + np.pad(full, ((0, tile), (0, 0)))[rows ^ 32, columns],
        "in place": lambda: old + full,
    }[epilogue]()


def operands(rng, m, n, k, flips=(False, False)):
    a, b = small(rng, (m, k), limit=2), small(rng, (k, n), limit=2)
    return a @ b, {"A": a.T.copy() if flips[0] else a, "B": b.T.copy() if flips[1] else b, "Bias": small(rng, (n,))}


@cases("epilogue, m", [(epilogue, m) for epilogue in EPILOGUES for m in (5, 72)], quick=3)
def test_a_long_sum_with_any_epilogue(trial, rng, epilogue, m):
    n, k = 72, 2056
    full, given = operands(rng, m, n, k)
    old = small(rng, (n, m) if epilogue == "transposed" else (m, n))
    got = trial.compile(product(m, n, k, epilogue), FREE)(**given, C=old)
    same(got["C"], expected(epilogue, full, given["Bias"], old))


@cases("flips", [(False, True), (True, False), (True, True)], quick=1)
@cases("dtype, k", [("bfloat16", 1000), ("float16", 4096), ("float32", 1024)], quick=1)
def test_operands_that_lie_either_way(trial, rng, flips, dtype, k):
    full, given = operands(rng, 40, 136, k, flips)
    same(trial.compile(product(40, 136, k, flips=flips, dtype=dtype), FREE)(**given)["C"], full)


@cases("covered", [64, 192], quick=0)
def test_a_grid_that_covers_part_of_the_result(trial, rng, covered):
    full, given = operands(rng, 200, 64, 1024)
    old = small(rng, full.shape)
    got = trial.compile(product(200, 64, 1024, covered=covered), FREE)(**given, C=old)
    same(got["C"], np.concatenate([full[:covered], old[covered:]]))


@cases("sizes", ["m", "mnk"], quick=1)
def test_dynamic_sizes_split_some_calls(trial, rng, sizes):
    shape = [T.dynamic(name) if name in sizes else size for name, size in zip("mnk", (1, 72, 2048), strict=True)]
    kernel = trial.compile(product(*shape, "bias"), FREE)
    for m, n, k in [(3, 72, 2048), (70, 72, 2048), *[(9, 8, 40), (130, 64, 1544)] * (sizes == "mnk")]:
        full, given = operands(rng, m, n, k)
        same(kernel(**given, C=np.zeros((m, n)))["C"], np.maximum(full + given["Bias"], 0))


@cases("form", ["scaled", "decayed", "two totals", "chosen"], quick=1)
def test_a_loop_that_does_more_than_multiply(trial, rng, form):
    """A decay depends on the order of the steps, so that loop cannot be split."""
    m, n, steps, bk = 16, 64, 48, 32

    @T.prim_func
    def main(
        A: T.Tensor((2, m, steps * bk), "float16"),
        B: T.Tensor((2, n, steps * bk), "float16"),
        Scale: T.Tensor((steps,), "float32"),
        Choice: T.Tensor((2,), "int32"),
        C: T.Tensor((2, m, n), "float32"),
    ):
        with T.Kernel(2, threads=128) as item:
            a, b = T.alloc_shared((m, bk), "float16"), T.alloc_shared((n, bk), "float16")
            total, part = T.alloc_fragment((m, n), "float32"), T.alloc_fragment((m, n), "float32")
            chosen = Choice[item] if form == "chosen" else item
            if chosen >= 0:
                T.clear(total)
                T.clear(part)
                for step in T.Pipelined(steps, num_stages=2):
                    T.copy(A[item, 0, step * bk], a)
                    T.copy(B[chosen, 0, step * bk], b)
                    T.gemm(a, b, part if form == "scaled" else total, transpose_B=True)
                    if form == "scaled":
                        for i, j in T.Parallel(m, n):
                            total[i, j] += part[i, j] * Scale[step]
                        T.clear(part)
                    elif form == "decayed":
                        for i, j in T.Parallel(m, n):
                            total[i, j] *= Scale[step]
                    elif form == "two totals":
                        T.gemm(a, b, part, transpose_B=True)
                for i, j in T.Parallel(m, n):
                    C[item, i, j] = total[i, j] + 2 * part[i, j] if form == "two totals" else total[i, j]

    a, b = small(rng, (2, m, steps, bk), limit=2), small(rng, (2, n, steps, bk), limit=2)
    scale, old = rng.choice([-1, 1], steps), small(rng, (2, m, n))
    weights = {"scaled": scale, "decayed": np.cumprod(scale[::-1])[::-1], "two totals": np.full(steps, 3)}
    want = np.einsum("bmsk,bnsk,s->bmn", a, b[::-1] if form == "chosen" else b, weights.get(form, np.ones(steps)))
    if form == "chosen":
        want[1] = old[1]
    given = {"A": a.reshape(2, m, -1), "B": b.reshape(2, n, -1), "Scale": scale, "Choice": np.array([1, -1]), "C": old}
    same(trial.compile(main, FREE)(**given)["C"], want)


def stepped(grid=lambda count: 1, steps=lambda count: 64, form=""):
    """Block `y` sums the first steps of 32 columns. Its grid and their number are functions of a scalar."""

    @T.prim_func
    def main(
        A: T.Tensor((16, 2048), "float16"),
        B: T.Tensor((64, 2048), "float16"),
        C: T.Tensor((16, 64), "float32"),
        count: T.int32,
    ):
        with T.Kernel(grid(count), threads=128) as y:
            a, b, first_a, first_b = (T.alloc_shared((64, 32), "float16") for _ in range(4))
            total = T.alloc_fragment((64, 64), "float32")
            reused = T.alloc_var("int32", A.shape[1] // 32)
            if count != 0:
                for step in T.Pipelined(reused if form == "reused" else steps(count), num_stages=2):
                    if form == "reused":
                        reused = step
                    start = (reused if form == "reused" else step) * 32
                    T.copy(A[y * 64, start], a)
                    T.copy(B[0, start], b)
                    T.gemm(a, b, total, transpose_B=True)
                    if form == "repeated":
                        T.copy(A[y * 64, 0], first_a)
                        T.copy(B[0, 0], first_b)
                        T.gemm(first_a, first_b, total, transpose_B=True)
                T.copy(total, C[y * 64, 0])

    return main


def check_steps(kernel, rng, count, weights):
    """`weights` says how often each of the first steps counts."""
    a, b = small(rng, (16, 64, 32), limit=2), small(rng, (64, 64, 32), limit=2)
    want = np.einsum("msk,nsk,s->mn", a, b, np.pad(weights, (0, 64 - len(weights))))
    same(kernel(A=a.reshape(16, -1), B=b.reshape(64, -1), C=np.zeros((16, 64)), count=count)["C"], want)


@cases("form, first", [("reused", 1), ("repeated", 65)], quick=0)
def test_a_loop_that_shows_how_many_steps_it_has(trial, rng, form, first):
    """One assigns to the variable that gave their number, and one adds the same product in each."""
    check_steps(trial.compile(stepped(form=form), FREE), rng, 1, [first] + [1] * 63)


@cases("count", [1, -2], quick=0)
def test_a_grid_that_a_scalar_may_make_negative(trial, rng, count):
    check_steps(trial.compile(stepped(grid=lambda count: count), FREE), rng, count, [count > 0] * 64)


@cases("form, count, taken", [("divided", 1, 64), ("divided", 0, 0), ("bits", 31, 40), ("root", 3000, 54)], quick=0)
def test_steps_that_only_the_kernel_can_count(trial, rng, form, count, taken):
    steps = {
        "divided": lambda count: 64 // count,
        "bits": lambda count: T.popcount(count) * 8,
        "root": lambda count: T.cast(T.sqrt(T.cast(count, "float32")), "int32"),
    }[form]
    check_steps(trial.compile(stepped(steps=steps), FREE), rng, count, [1] * taken)
