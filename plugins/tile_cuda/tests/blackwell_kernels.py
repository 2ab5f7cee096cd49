"""Kernels that take an accumulator between the threads and tensor memory in every way. Each returns C = A @ B.T."""

import tilelang.language as T


def product(steps, m=200, n=136, k=288, bm=128, bn=64, bk=32, threads=128, dtype="float16", result="float32"):
    """`steps` leaves the product in `c`."""

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), result)):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, bk), dtype)
            b = T.alloc_shared((bn, bk), dtype)
            c = T.alloc_fragment((bm, bn), result)
            steps(A, B, a, b, c, row * bm, col * bn, T.ceildiv(k, bk))
            T.copy(c, C[row * bm, col * bn])

    return main


@T.macro
def load(A, B, a, b, top, left, step):
    T.copy(A[top, step * a.shape[1]], a)
    T.copy(B[left, step * a.shape[1]], b)


@T.macro
def plain(A, B, a, b, c, top, left, count):
    T.clear(c)
    for step in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, top, left, step)
        T.gemm(a, b, c, transpose_B=True)


@T.macro
def unpipelined(A, B, a, b, c, top, left, count):
    for step in T.serial(count):
        load(A, B, a, b, top, left, step)
        T.gemm(a, b, c, transpose_B=True)


@T.macro
def from_registers(A, B, a, b, c, top, left, count):
    held = T.alloc_fragment(a.shape, a.dtype)
    T.clear(c)
    for step in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, top, left, step)
        T.copy(a, held)
        T.gemm(held, b, c, transpose_B=True)


@T.macro
def written_by_threads(A, B, a, b, c, top, left, count):
    negated = T.alloc_shared(b.shape, b.dtype)
    T.fill(c, 3)
    for step in T.Pipelined(count, num_stages=3):
        load(A, B, a, b, top, left, step)
        for i, j in T.Parallel(*b.shape):
            negated[i, j] = -b[i, j]
        T.gemm(a, negated, c, transpose_B=True)
    for i, j in T.Parallel(*c.shape):
        c[i, j] = 3 - c[i, j]


@T.macro
def summed_by_threads(A, B, a, b, c, top, left, count):
    part = T.alloc_fragment(c.shape, c.dtype)
    for step in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, top, left, step)
        T.gemm(a, b, part, transpose_B=True)
        if step % 2 == 0:
            for i, j in T.Parallel(*c.shape):
                c[i, j] += part[i, j]
            T.clear(part)
    for i, j in T.Parallel(*c.shape):
        c[i, j] += part[i, j]


@T.macro
def rescaled(A, B, a, b, c, top, left, count):
    """One row changes its sign in each step, and gets negated terms until then."""
    factor = T.alloc_fragment((c.shape[0],), c.dtype)
    negated = T.alloc_fragment(a.shape, a.dtype)
    scores = T.alloc_fragment(c.shape, c.dtype)
    for step in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, top, left, step)
        T.gemm(a, b, scores, transpose_B=True, clear_accum=True)
        for i in T.Parallel(c.shape[0]):
            factor[i] = T.if_then_else(i == 11 * step, -1, 1)
        for i, j in T.Parallel(*c.shape):
            c[i, j] *= factor[i]
        for i, j in T.Parallel(*a.shape):
            negated[i, j] = T.if_then_else(i % 11 == 0 and step < i // 11 < count, -a[i, j], a[i, j])
        for i, j in T.Parallel(*a.shape):
            negated[i, j] *= T.if_then_else(scores[i, 0] > 1e6, 0, 1)
        T.gemm(negated, b, c, transpose_B=True)


@T.macro
def in_branches(A, B, a, b, c, top, left, count):
    """The engine's warp must count `seen` for itself, and the second half of each step is in an inner loop."""
    seen = T.alloc_var("int32")
    half = a.shape[1] // 2
    for step in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, top, left, step)
        if seen % 3 == 0:
            T.gemm(a, b, c, transpose_B=True)
        else:
            for part in T.serial(2):
                T.gemm(
                    a[:, part * half : (part + 1) * half], b[:, part * half : (part + 1) * half], c, transpose_B=True
                )
                for i, j in T.Parallel(*c.shape):
                    c[i, j] += 2 * part - 1
        seen += 2


@T.macro
def also_read_by_threads(A, B, a, b, c, top, left, count):
    """Two loops load alike, but only the second one's tiles go on to the threads."""
    corner = T.alloc_fragment((c.shape[0],), c.dtype)
    for step in T.Pipelined(count // 2, num_stages=2):
        load(A, B, a, b, top, left, step)
        T.gemm(a, b, c, transpose_B=True)
    for step in T.Pipelined(count // 2, count, num_stages=2):
        load(A, B, a, b, top, left, step)
        for i in T.Parallel(c.shape[0]):
            corner[i] = a[i, 0]
        T.gemm(a, b, c, transpose_B=True)
        for i, j in T.Parallel(*c.shape):
            c[i, j] += corner[i] - a[i, 0]


@T.macro
def never_read(A, B, a, b, c, top, left, count):
    unused = T.alloc_fragment(c.shape, c.dtype)
    plain(A, B, a, b, c, top, left, count)
    load(A, B, a, b, top, left, 0)
    T.gemm(a, b, unused, transpose_B=True)


@T.macro
def steered_by_data(A, B, a, b, c, top, left, count):
    for step in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, top, left, step)
        if a[0, 0] < 100:
            T.gemm(a, b, c, transpose_B=True)


WAYS = {
    "plain": plain,
    "unpipelined": unpipelined,
    "from_registers": from_registers,
    "written_by_threads": written_by_threads,
    "summed_by_threads": summed_by_threads,
    "rescaled": rescaled,
    "in_branches": in_branches,
    "also_read_by_threads": also_read_by_threads,
    "never_read": never_read,
}
