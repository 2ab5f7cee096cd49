"""A GEMM with its bias and activation applied while the result is still in registers."""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T


def gelu(x):
    """The tanh form. Any expression will do here."""
    return 0.5 * x * (1 + T.tanh(x * (0.7978845608 + 0.0356774081 * x * x)))


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def gemm_bias_gelu(M, N, K, dtype="float16", bm=128, bn=256, bk=64, stages=4, threads=256):
    @T.prim_func
    def main(
        A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), Bias: T.Tensor((N,), dtype), C: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, bk), dtype)
            b = T.alloc_shared((bk, bn), dtype)
            total = T.alloc_fragment((bm, bn), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[row * bm, step * bk], a)
                T.copy(B[step * bk, col * bn], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(bm, bn):
                C[row * bm + i, col * bn + j] = gelu(total[i, j] + Bias[col * bn + j])

    return main


def reference(a, b, bias):
    return F.gelu(a.float() @ b.float() + bias, approximate="tanh")


def check(device, M=200, N=264, K=136):
    a, b, bias = (torch.randn(shape, device=device).half() for shape in ((M, K), (K, N), (N,)))
    result = gemm_bias_gelu(M, N, K)(a, b, bias)
    torch.testing.assert_close(result.float(), reference(a, b, bias), rtol=5e-3, atol=5e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
