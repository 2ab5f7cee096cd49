"""A GEMM whose result has too few tiles to fill a chip, so several blocks share each tile's sum.

A second launch adds up their parts. Atomic additions would do too, but their rounding differs from run to run.
"""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def gemm_split_k(M, N, K, dtype="float16", splits=8, bm=128, bn=128, bk=64, stages=4, threads=256):
    steps = T.ceildiv(K, splits * bk)

    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        Parts = T.alloc_global((splits, M, N), "float32")

        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), splits, threads=threads) as (col, row, split):
            a = T.alloc_shared((bm, bk), dtype)
            b = T.alloc_shared((bk, bn), dtype)
            part = T.alloc_fragment((bm, bn), "float32")
            T.clear(part)
            for step in T.Pipelined(split * steps, (split + 1) * steps, num_stages=stages):
                T.copy(A[row * bm, step * bk], a)
                T.copy(B[step * bk, col * bn], b)
                T.gemm(a, b, part)
            T.copy(part, Parts[split, row * bm, col * bn])

        with T.Kernel(T.ceildiv(N, 128), T.ceildiv(M, 4), threads=128) as (col, row):
            for i, j in T.Parallel(4, 128):
                m, n = row * 4 + i, col * 128 + j
                C[m, n] = sum(Parts[split, m, n] for split in range(splits))

    return main


def reference(a, b):
    return a.float() @ b.float()


def check(device, M=100, N=136, K=1000):
    a, b = (torch.randn(shape, device=device).half() for shape in ((M, K), (K, N)))
    torch.testing.assert_close(gemm_split_k(M, N, K, splits=3)(a, b).float(), reference(a, b), rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
