"""A linear layer applied to a few rows, as in decoding, where the time goes into reading the weights.

Matrix units want a tall left operand, so the kernel computes the transpose, W Xᵀ.
"""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def gemm_small_m(M, N, K, dtype="float16", bm=16, bn=64, bk=128, stages=4, threads=128):
    @T.prim_func
    def main(X: T.Tensor((M, K), dtype), W: T.Tensor((N, K), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            x = T.alloc_shared((bm, bk), dtype)
            w = T.alloc_shared((bn, bk), dtype)
            total = T.alloc_fragment((bn, bm), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(W[col * bn, step * bk], w)
                T.copy(X[row * bm, step * bk], x)
                T.gemm(w, x, total, transpose_B=True)
            for j, i in T.Parallel(bn, bm):
                Y[row * bm + i, col * bn + j] = total[j, i]

    return main


def reference(x, w):
    return x.float() @ w.float().T


def check(device, M=13, N=100, K=648):
    x, w = (torch.randn(shape, device=device).half() for shape in ((M, K), (N, K)))
    torch.testing.assert_close(gemm_small_m(M, N, K)(x, w).float(), reference(x, w), rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
