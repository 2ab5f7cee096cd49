"""Multi-head latent attention for one new token of each sequence, as in DeepSeek-V2.

All heads share one cache. A token's key is its latent vector followed by a rotary part, and its value is that latent
vector again, so one tile serves both products. The result is wide, so the warps divide it by columns.
"""

import torch

import tilelang
import tilelang.language as T

LOG2_E = 1.4426950408889634
BY_COLUMNS = T.GemmWarpPolicy.FullCol


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def mla_decoding(batch, heads, seq, latent=512, rotary=64, dtype="float16", bm=64, bn=64, stages=2, threads=256):
    dim = latent + rotary
    scale = LOG2_E / dim**0.5

    @T.prim_func
    def main(
        Q: T.Tensor((batch, heads, dim), dtype),
        Cache: T.Tensor((batch, seq, dim), dtype),
        Out: T.Tensor((batch, heads, latent), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, bm), batch, threads=threads) as (tile, item):
            q = T.alloc_shared((bm, dim), dtype)
            cache = T.alloc_shared((bn, dim), dtype)
            weight = T.alloc_shared((bm, bn), dtype)
            score = T.alloc_fragment((bm, bn), "float32")
            out = T.alloc_fragment((bm, latent), "float32")
            peak, decay, total = (T.alloc_fragment((bm,), "float32") for _ in range(3))

            T.copy(Q[item, tile * bm, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(seq, bn), num_stages=stages):
                T.copy(Cache[item, step * bn, 0], cache)
                T.gemm(q, cache, score, transpose_B=True, clear_accum=True, policy=BY_COLUMNS)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.if_then_else(step * bn + j < seq, score[i, j], -T.infinity("float32"))
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(bm):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    total[i] *= decay[i]
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                T.copy(score, weight)
                T.reduce_sum(score, total, dim=1, clear=False)
                for i, j in T.Parallel(bm, latent):
                    out[i, j] *= decay[i]
                T.gemm(weight, cache[:, :latent], out, policy=BY_COLUMNS)
            for i, j in T.Parallel(bm, latent):
                Out[item, tile * bm + i, j] = out[i, j] / total[i]

    return main


def reference(q, cache, latent=512):
    """Computes in the tensors' own type."""
    return (q * q.shape[2] ** -0.5 @ cache.mT).softmax(2) @ cache[:, :, :latent]


def check(device, batch=1, heads=40, seq=150):
    q, cache = (torch.randn(batch, rows, 576, device=device).half() for rows in (heads, seq))
    result = mla_decoding(batch, heads, seq)(q, cache)
    torch.testing.assert_close(result.float(), reference(q.float(), cache.float()), rtol=2e-3, atol=1e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
