"""The loads and stores of serving kernels: pages, gathers, narrow caches, scatters, and grids that data steers."""

from itertools import product

import numpy as np

import tilelang.language as T
from tile_conformance.kit import allocate, cases, padded, rounded, same, small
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
        *product((16,), ("clamped", "values_masked"), ("float16",), (64,)),
        *product((16,), FILLS[:2], ("int8", "float8_e5m2"), (16,)),
    ],
    quick=1,
)
def test_a_paged_cache(trial, rng, page, fill, stored, queries):
    """Keys and values come by pages, some of which are missing, and may be widened on the way."""
    pages, each, length = 3 * ROWS // page, ROWS // page, STEPS * ROWS - 21

    @T.macro
    def load(tile, Pool, Table, b, step, masked):
        if fill == "copies":
            for p in T.serial(each):
                found = Table[b, step * each + p]
                T.copy(Pool[found, :, b, :], tile[p * page : (p + 1) * page, :])
        else:
            for i, j in T.Parallel(ROWS, 64):
                key = T.min(step * ROWS + i, length - 1) if fill == "clamped" else step * ROWS + i
                value = Pool[Table[b, key // page], key % page, b, j]
                tile[i, j] = T.if_then_else(step * ROWS + i < length, value, 0) if masked else value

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
                load(k, K, Table, b, step, fill == "masked")
                T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
                T.copy(s, p)
                load(v, V, Table, b, step, "masked" in fill)
                T.gemm(p, v, out, policy=T.GemmWarpPolicy.FullCol)
            T.copy(out, Out[b, :, :])

    q, (k, v) = small(rng, (queries, 64)), small(rng, (2, pages, page, 2, 64))
    table = rng.integers(-1, pages + 1, (2, STEPS * each))
    used = np.arange(length if "masked" in fill else STEPS * ROWS)
    if fill == "clamped":
        used = used.clip(max=length - 1)
    keys, values = ([rows_at(x, table[b])[:, :, b].reshape(-1, 64)[used] for b in range(2)] for x in (k, v))
    same(trial.run(main, Q=q, K=k, V=v, Table=table)["Out"], [q @ keys[b].T @ values[b] for b in range(2)])


@cases("stored, wide, rows", product(("float8_e4m3fn", "float8_e5m2"), ("bfloat16", "float16"), (16, 64)), quick=0)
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
    quick=1,
)
def test_experts_gather_and_scatter_their_rows(trial, rng, update, dtype, threads):
    """A gather beside a plain load, under a branch that some blocks skip, and rows that go where a table says."""
    height, tiles, tokens = threads // 2, 10, 70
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
    token, expert = rng.integers(-1, tokens + 1, tiles * height), np.array([2, -1, 0, -1, -1, 1, -1, -1, 1, 0])
    slot = rng.permutation(tiles * height) % outputs - 4
    expected = np.ones((outputs, 120))
    for row in np.flatnonzero((slot >= 0) & (expert.repeat(height) >= 0)):
        result = (w[expert[row // height]] @ rows_at(x, token[row : row + 1])[0])[:120] * sign[row]
        expected[slot[row]] = result + (expected[slot[row]] if update == "add" else 0)
    found = trial.run(main, X=x, W=w, Token=token, Slot=slot, Sign=sign, Expert=expert, Out=np.ones((outputs, 120)))
    same(found["Out"], rounded(expected, dtype))


@cases(
    "image, taps, strides, pads, dilation, depth, form",
    [
        ((3, 7, 10, 64), (3, 3), (1, 1), (1, 1), 1, 64, "im2col"),
        ((2, 11, 16, 32), (3, 3), (2, 2), (0, 0), 2, 32, "im2col"),
        ((2, 12, 9, 64), (2, 3), (1, 3), (3, 1), 1, 128, "masked"),
        ((5, 8, 8, 16), (3, 1), (2, 1), (0, 2), 2, 16, "masked"),
        ((40, 4, 4, 32), (3, 3), (1, 2), (0, 0), 1, 32, "plain"),
        ((2, 9, 19, 32), (1, 2), (1, 9), (0, 0), 1, 32, "plain"),
        ((2, 8, 9, 32), (3, 3), (1, 1), (1, 1), 1, 32, "holed"),
        ((2, 8, 9, 32), (3, 3), (1, 1), (1, 1), 1, 32, "mirrored"),
    ],
    quick=1,
)
def test_a_convolution(trial, rng, image, taps, strides, pads, dilation, depth, form):
    """Its patches come from `T.im2col`, or from indices by hand. The last two forms only look like patches."""
    count, height, width, channels = image
    sides = zip(image[1:3], taps, strides, pads, strict=True)
    down, across = ((side + 2 * pad - (tap - 1) * dilation - 1) // stride + 1 for side, tap, stride, pad in sides)
    pixels, patch = count * down * across, taps[0] * taps[1] * channels

    def place(p, k):
        y = p % (down * across) // across * strides[0] + k // (taps[1] * channels) * dilation - pads[0]
        x = p % across * strides[1] + k // channels % taps[1] * dilation - pads[1]
        return p // (down * across), y, (width - 1 - x if form == "mirrored" else x), k % channels

    @T.prim_func
    def main(X: T.Tensor(image, "float16"), W: T.Tensor((32, patch), "float16"), Y: T.Tensor((pixels, 32), "float32")):
        with T.Kernel(T.ceildiv(pixels, ROWS), threads=128) as b:
            a, w = T.alloc_shared((ROWS, depth), "float16"), T.alloc_shared((32, depth), "float16")
            c = T.alloc_fragment((ROWS, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(patch // depth, num_stages=2):
                if form == "im2col":
                    T.im2col(X, a, b, k, taps[0], strides[0], dilation, pads[0])
                else:
                    for i, j in T.Parallel(ROWS, depth):
                        n, y, x, z = place(b * ROWS + i, k * depth + j)
                        if form in ("masked", "holed"):
                            is_inside = y >= 0 and x >= 0 and y < height - (form == "holed") and x < width
                            a[i, j] = T.if_then_else(is_inside, X[n, y, x, z], 0)
                        else:
                            a[i, j] = X[n, y, x, z]
                T.copy(W[0, k * depth], w)
                T.gemm(a, w, c, transpose_B=True)
            T.copy(c, Y[b * ROWS, 0])

    x, w = small(rng, image), small(rng, (32, patch))
    n, rows, columns, z = place(*np.indices((pixels, patch)))
    exists = (rows >= 0) & (rows < height - (form == "holed")) & (columns >= 0) & (columns < width)
    same(trial.run(main, X=x, W=w)["Y"], (x[n, rows * exists, columns * exists, z] * exists) @ w.T)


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


GRIDS = ("persistent", "strided", "stolen", "stolen_with_break", "returned", "repeated")


@cases("grid, loads", [*product(GRIDS, ("plain",)), ("stolen", "gathered"), ("stolen_with_break", "gathered")], quick=1)
def test_blocks_that_find_their_own_tiles(trial, rng, grid, loads):
    """Two blocks share six tiles, by a loop of their own or by taking the next from a counter."""

    @T.macro
    def multiply(A, B, C, row, col):
        a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        T.clear(c)
        for k in T.Pipelined(3, num_stages=2):
            if loads == "gathered":
                for i, j in T.Parallel(64, 32):
                    a[i, j] = A[row * 64 + (i ^ 1), k * 32 + j]
            else:
                T.copy(A[row * 64, k * 32], a)
            T.copy(B[k * 32, col * 64], b)
            T.gemm(a, b, c)
        T.copy(c, C[row * 64, col * 64])

    @T.macro
    def take(Counter, taken):
        if T.get_thread_binding() == 0:
            taken[0] = T.atomic_add(Counter[0], 1, return_prev=True)
        T.sync_threads()

    @T.prim_func
    def main(
        A: T.Tensor((192, 96), "float16"),
        B: T.Tensor((96, 128), "float16"),
        Counter: T.Tensor((1,), "int32"),
        C: T.Tensor((192, 128), "float16"),
    ):
        with T.Kernel(8 if grid == "returned" else 2, threads=128) as block:
            if grid == "persistent":
                for row, col in T.Persistent([3, 2], 2, block):
                    multiply(A, B, C, row, col)
            elif grid == "strided":
                for tile in T.serial(block, 6, 2):
                    multiply(A, B, C, tile // 2, tile % 2)
            elif grid == "repeated":
                for turn in T.serial(6):
                    multiply(A, B, C, turn % 3, block)
            elif grid == "returned":
                if block >= 6 + Counter[0]:
                    T.thread_return()
                multiply(A, B, C, block // 2, block % 2)
            else:
                taken = T.alloc_shared((1,), "int32")
                if grid == "stolen":
                    take(Counter, taken)
                    while taken[0] < 6:
                        multiply(A, B, C, taken[0] // 2, taken[0] % 2)
                        T.sync_threads()
                        take(Counter, taken)
                else:
                    while block >= 0:
                        take(Counter, taken)
                        tile = taken[0]
                        if tile >= 6:
                            break
                        multiply(A, B, C, tile // 2, tile % 2)

    a, b = small(rng, (192, 96)), small(rng, (96, 128))
    same(trial.run(main, A=a, B=b, Counter=[0])["C"], (a[np.arange(192) ^ 1] if loads == "gathered" else a) @ b)


@cases("table, skips", product(("global", "shared", "shared_in_loop", "computed"), ("if", "continue")), quick=0)
def test_only_the_listed_tiles_are_multiplied(trial, rng, table, skips):
    """A table says which tile each step takes, if any."""

    @T.macro
    def step_on(A, a, b, c, tile):
        T.copy(A[tile * 64, 0], a)
        T.gemm(a, b, c)

    @T.prim_func
    def main(A: T.Tensor((256, 32), "float16"), List: T.Tensor((8,), "int32"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c, listed = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((4,), "int32")
            T.copy(A[0, 0], b)
            if table == "shared":
                T.copy(List[0], listed)
            elif table == "computed":
                T.copy(List[0], listed)
                T.cumsum(listed, dim=0)
            for k in T.Pipelined(6, num_stages=3):
                if table == "shared_in_loop":
                    T.copy(List[k], listed)
                tile = List[k] if table == "global" else listed[0] if table == "shared_in_loop" else listed[k * List[7]]
                if skips == "continue":
                    if tile < 0:
                        continue
                    step_on(A, a, b, c, tile)
                elif tile >= 0:
                    step_on(A, a, b, c, tile)
            T.copy(c, C)

    a, tiles = small(rng, (256, 32)), np.array([2, -3, 1, 3, -1, 2, 1, 1])
    # Past its end, the shared table reads as zero.
    taken = {"shared": [*tiles[:4], 0, 0], "computed": [*tiles[:4].cumsum(), 0, 0]}.get(table, tiles[:6])
    same(trial.run(main, A=a, List=tiles)["C"], sum(a[t * 64 : t * 64 + 64] for t in taken if t >= 0) @ a[:32])


@cases("cut, second", [*product(("columns", "rows"), ("aligned", "shifted", "narrow")), ("gap", "aligned")], quick=0)
def test_a_tile_is_filled_from_two_tensors(trial, rng, cut, second):
    """With a gap between the parts, what was there before the loop stays."""
    shift = 4 if second == "shifted" else 0

    @T.prim_func
    def main(
        X: T.Tensor((4, 64, 128), "float16"),
        Y: T.Tensor((4, 64, 136), "int8" if second == "narrow" else "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            tile, c = T.alloc_shared((64, 128), "float16"), T.alloc_fragment((64, 64), "float32")
            if cut == "gap":
                T.fill(tile, 1)
            for k in T.Pipelined(4, num_stages=3):
                if cut == "columns":
                    T.copy(X[k, :, :64], tile[:, :64])
                    T.copy(Y[k, :, shift : shift + 64], tile[:, 64:])
                else:
                    top = 8 if cut == "gap" else 16
                    T.copy(X[k, :top, :], tile[:top, :])
                    T.copy(Y[k, 16:, shift : shift + 128], tile[16:, :])
                T.gemm(tile, tile, c, transpose_B=True)
            T.copy(c, C)

    x, y = small(rng, (4, 64, 128)), small(rng, (4, 64, 136))
    tiles = x.copy()
    if cut == "columns":
        tiles[:, :, 64:] = y[:, :, shift : shift + 64]
    else:
        tiles[:, 16:] = y[:, 16:, shift : shift + 128]
        tiles[:, 8 if cut == "gap" else 16 : 16] = 1
    same(trial.run(main, X=x, Y=y)["C"], sum(tile @ tile.T for tile in tiles))


@cases("dtype, form", product(("float32", "float16", "bfloat16"), ("tile", "elements", "shared", "twice")), quick=1)
def test_blocks_add_their_tiles_up(trial, rng, dtype, form):
    """As the gradient of attention's queries is, in each step of a loop. The last tile passes the tensor's end."""

    @T.prim_func
    def main(A: T.Tensor((192, 32), "float16"), B: T.Tensor((2, 32, 64), "float16"), C: T.Tensor((150, 2, 64), dtype)):
        with T.Kernel(2, threads=128) as block:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c, held = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), dtype)
            T.copy(B[block, :, :], b)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k * 64, 0], a)
                T.gemm(a, b, c, clear_accum=True)
                if form == "elements":
                    for i, j in T.Parallel(64, 64):
                        T.atomic_add(C[k * 64 + i, 1, j], c[i, j])
                elif form == "shared":
                    T.copy(c, held)
                    T.atomic_add(C[k * 64 : k * 64 + 64, 1, :], held)
                else:
                    for _ in range(2 if form == "twice" else 1):
                        T.atomic_add(C[k * 64 : k * 64 + 64, 1, :], c)

    a, b, expected = small(rng, (192, 32), limit=1), small(rng, (2, 32, 64), limit=1), np.ones((150, 2, 64))
    expected[:, 1] += (a @ b.sum(0))[:150] * (2 if form == "twice" else 1)
    same(trial.run(main, A=a, B=b, C=np.ones((150, 2, 64)))["C"], expected)


@cases("converts", ("by_copy", "by_loop"), quick=0)
def test_two_groups_of_threads_share_a_wide_result(trial, rng, converts):
    """Each computes some columns of the first product, and needs all of them for the second."""

    @T.prim_func
    def main(Q: T.Tensor((64, 32), "float16"), K: T.Tensor((96, 256), "float16"), C: T.Tensor((64, 256), "float32")):
        with T.Kernel(1, threads=256):
            q, k = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 256), "float16")
            s, p = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float16")
            c = T.alloc_fragment((64, 256), "float32")
            T.copy(Q, q)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(K[step * 32, 0], k)
                T.gemm(q, k[:, :32], s, transpose_B=True, clear_accum=True)
                if converts == "by_copy":
                    T.copy(s, p)
                else:
                    for i, j in T.Parallel(64, 32):
                        p[i, j] = s[i, j]
                T.gemm(p, k, c)
            T.copy(c, C)

    q, k = small(rng, (64, 32)), small(rng, (96, 256))
    same(trial.run(main, Q=q, K=k)["C"], q @ k[:, :32].T @ k)


@cases("stored, threads, flipped", product(("int8", "float8_e4m3fn"), (128, 256), (False, True)), quick=0)
def test_narrow_weights_as_the_left_operand(trial, rng, stored, threads, flipped):
    @T.prim_func
    def main(W: T.Tensor((3, 64, 64), stored), X: T.Tensor((192, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=threads):
            w, x = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(W[k, :, :], w)
                T.copy(X[k * 64, 0], x)
                T.gemm(w, x, c, transpose_A=flipped)
            T.copy(c, C)

    w, x = small(rng, (3, 64, 64)), small(rng, (192, 32))
    same(trial.run(main, W=w, X=x)["C"], np.hstack(w.transpose(0, 2, 1) if flipped else w) @ x)


@cases("flipped, order", product((True, False), ("loads_first", "in_turn", "chained")), quick=0)
def test_a_gate_and_its_value(trial, rng, flipped, order):
    """Two products with one left operand, which a chip may join. When `chained`, the first result is read between."""
    shape = (64, 32) if flipped else (32, 64)

    @T.prim_func
    def main(
        X: T.Tensor((64, 96), "float16"), W: T.Tensor((2, 3, *shape), "float16"), Y: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            x, g, u = (
                T.alloc_shared((64, 32), "float16"),
                T.alloc_shared(shape, "float16"),
                T.alloc_shared(shape, "float16"),
            )
            gate, up = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(gate)
            T.fill(up, 0 if flipped else 1)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(W[0, k, :, :], g)
                T.copy(X[0, k * 32], x)
                if order == "loads_first":
                    T.copy(W[1, k, :, :], u)
                T.gemm(x, g, gate, transpose_B=flipped)
                if order == "chained":
                    T.copy(gate, up)
                if order != "loads_first":
                    T.copy(W[1, k, :, :], u)
                T.gemm(x, u, up, transpose_B=flipped)
            for i, j in T.Parallel(64, 64):
                up[i, j] = T.max(gate[i, j], 0) * up[i, j]
            T.copy(up, Y)

    x, w = small(rng, (64, 96)), small(rng, (2, 3, *shape))
    g, u = (w.transpose(0, 1, 3, 2) if flipped else w).reshape(2, 96, 64)
    up = x @ g + x[:, 64:] @ u[64:] if order == "chained" else x @ u + (not flipped)
    same(trial.run(main, X=x, W=w)["Y"], np.maximum(x @ g, 0) * up)


@cases("form", ("whole_or_masked", "two_places", "two_tensors", "row_by_row", "ones_at_the_edge"), quick=0)
def test_both_arms_of_a_branch_fill_the_tile(trial, rng, form):
    """A sequence starts where a table says, and ends within its third tile. A row of scales comes with each tile."""

    @T.prim_func
    def main(
        X: T.Tensor((256, 32), "float16"),
        Y: T.Tensor((256, 32), "float16"),
        Scale: T.Tensor((256,), "float32"),
        Span: T.Tensor((2,), "int32"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            x, scale = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64,), "float32")
            c, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            first = T.alloc_local((1,), "int32")
            if Span[0] > 0:
                first[0] = Span[0]
            for k in T.Pipelined(3, num_stages=2):
                top, left = first[0] + k * 64, Span[1] - k * 64
                if form == "row_by_row":
                    for r in T.serial(64):
                        if r < left:
                            T.copy(X[top + r, :], x[r, :])
                        else:
                            T.clear(x[r, :])
                elif left >= 64:
                    T.copy(X[top : top + 64, :], x)
                elif form in ("two_places", "two_tensors"):
                    T.copy((X if form == "two_places" else Y)[k : k + 64, :], x)
                else:
                    for i, j in T.Parallel(64, 32):
                        x[i, j] = T.if_then_else(i < left, X[first[0] + k * 64 + i, j], int(form == "ones_at_the_edge"))
                for i in T.Parallel(64):
                    scale[i] = T.if_then_else(i < left, Scale[top + i], 0)
                T.gemm(x, x, c, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += c[i, j] * (scale[j] + 1)
            T.copy(total, C)

    (x, y), scale = small(rng, (2, 256, 32)), small(rng, 256)
    rows, scales = x[5:197].copy(), scale[5:197] * (np.arange(192) < 150)
    rows[150:] = form == "ones_at_the_edge"
    if form in ("two_places", "two_tensors"):
        rows[128:] = (x if form == "two_places" else y)[2:66]
    expected = sum(
        tile @ tile.T * (each + 1) for tile, each in zip(np.split(rows, 3), np.split(scales, 3), strict=True)
    )
    same(trial.run(main, X=x, Y=y, Scale=scale, Span=[5, 150])["C"], expected)


@cases("memory", ("fragment", "shared"), quick=0)
def test_rows_go_where_the_kernel_has_worked_out(trial, rng, memory):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Slot: T.Tensor((64,), "int32"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            row = allocate(memory, (64,), "int32")
            for i in T.Parallel(64):
                row[i] = Slot[i] - 3
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if row[i] != 5:
                    C[row[i], j] = c[i, j]

    a, slot, expected = small(rng, (64, 64)), rng.permutation(64), np.ones((64, 64))
    is_stored = (slot >= 3) & (slot != 8)
    expected[slot[is_stored] - 3] = (a @ a)[is_stored]
    same(trial.run(main, A=a, Slot=slot, C=np.ones((64, 64)))["C"], expected)
