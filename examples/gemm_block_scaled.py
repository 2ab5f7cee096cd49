"""A float8 GEMM with a scale for every 1×128 piece of A and every 128×128 piece of B, as in DeepSeek-V3.

Each step's product is scaled as it joins a float32 total, which also keeps a long sum accurate.
"""

import torch

import tilelang
import tilelang.language as T

BLOCK = 128


@tilelang.jit(out_idx=[-1])
def gemm_block_scaled(M, N, K, dtype="float8_e4m3fn", out_dtype="bfloat16", bm=128, stages=4, threads=256):
    columns, steps = T.ceildiv(N, BLOCK), T.ceildiv(K, BLOCK)

    @T.prim_func
    def main(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScaleA: T.Tensor((steps, M), "float32"),
        ScaleB: T.Tensor((columns, steps), "float32"),
        C: T.Tensor((M, N), out_dtype),
    ):
        with T.Kernel(columns, T.ceildiv(M, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, BLOCK), dtype)
            b = T.alloc_shared((BLOCK, BLOCK), dtype)
            scale_a = T.alloc_shared((bm,), "float32")
            product = T.alloc_fragment((bm, BLOCK), "float32")
            total = T.alloc_fragment((bm, BLOCK), "float32")
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * bm, step * BLOCK], a)
                T.copy(B[col * BLOCK, step * BLOCK], b)
                T.copy(ScaleA[step, row * bm], scale_a)
                scale_b = ScaleB[col, step]
                T.gemm(a, b, product, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(bm, BLOCK):
                    total[i, j] += product[i, j] * (scale_a[i] * scale_b)
            T.copy(total, C[row * bm, col * BLOCK])

    return main


def inputs(device, M, N, K):
    a, b = (torch.randn(rows, K, device=device).to(torch.float8_e4m3fn) for rows in (M, N))
    columns, steps = tilelang.cdiv(N, BLOCK), tilelang.cdiv(K, BLOCK)
    return a, b, torch.rand(steps, M, device=device), torch.rand(columns, steps, device=device)


def dequantise(a, b, scale_a, scale_b):
    (N, K), scale_b = b.shape, scale_b.repeat_interleave(BLOCK, 0)
    scale_a, scale_b = (scale.repeat_interleave(BLOCK, 1)[:, :K] for scale in (scale_a.T, scale_b[:N]))
    return a.float() * scale_a, b.float() * scale_b


def reference(*operands):
    a, b = dequantise(*operands)
    return a @ b.T


def check(device, M=200, N=136, K=400):
    operands = inputs(device, M, N, K)
    result = gemm_block_scaled(M, N, K)(*operands)
    torch.testing.assert_close(result.float(), reference(*operands), rtol=1e-2, atol=5e-2)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
