"""The source of the files beside it, which stand for what users have stored. Never change or remake those files.

The text of `tuned_scale`, and of what it names, is part of the name of its stored search.
"""

import tilelang
import tilelang.language as T

FACTOR = 2


def twice(x):
    return FACTOR * x


@tilelang.autotune(configs=[{"rounds": 1000}, {"rounds": 1}, {"rounds": 0}], ref_prog=twice, isolate=False)
@tilelang.jit(out_idx=[-1], target="reference", pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def tuned_scale(n, dtype, rounds=None):
    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=1):
            T.clear(Y)
            for _ in T.serial(rounds):
                for i in T.Parallel(n):
                    Y[i] = X[i] * FACTOR

    return main


def scaled_product():
    """It has a dynamic size, a scalar, an output, a written input and, on some chips, guards and descriptors."""
    rows = T.dynamic("rows")

    @T.prim_func
    def scaled_product(
        A: T.Tensor((rows, 64), "float16"),
        B: T.Tensor((64, 16), "float16"),
        scale: T.float32,
        Calls: T.Tensor((1,), "int32"),
        C: T.Tensor((rows, 16), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, 64), threads=128) as tile:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 16), "float16")
            total = T.alloc_fragment((64, 16), "float32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[tile * 64, step * 32], a)
                T.copy(B[step * 32, 0], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(64, 16):
                C[tile * 64 + i, j] = total[i, j] * scale
        with T.Kernel(1, threads=1):
            Calls[0] += 1

    return scaled_product
