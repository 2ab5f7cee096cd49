"""Attention for one new token of each sequence, with the cache split among blocks so that they fill the chip.

The queries that share a key head are the rows of one tile. A second launch weighs the splits' results together.
"""

import functools

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

LOG2_E = 1.4426950408889634


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def split_kv_decoding(batch, heads, kv_heads, seq, dim, dtype="float16", splits=4, bm=64, bn=64, stages=3, threads=128):
    group, scale = heads // kv_heads, LOG2_E / dim**0.5
    if group > bm:
        raise ValueError(f"bm must be at least the {group} queries that share a key head, but is {bm}")
    steps = T.ceildiv(seq, splits * bn)
    splits = T.ceildiv(seq, steps * bn)  # none may be empty
    Queries, Cache = T.Tensor((batch, heads, dim), dtype), T.Tensor((batch, kv_heads, seq, dim), dtype)

    @T.prim_func
    def main(Q: Queries, K: Cache, V: Cache, Out: Queries):
        Parts = T.alloc_global((batch, kv_heads, splits, group, dim), "float32")
        LogSums = T.alloc_global((batch, kv_heads, splits, group), "float32")

        with T.Kernel(splits, kv_heads, batch, threads=threads) as (split, kv_head, item):
            q = T.alloc_shared((bm, dim), dtype)
            k, v = (T.alloc_shared((bn, dim), dtype) for _ in range(2))
            score = T.alloc_fragment((bm, bn), "float32")
            weight = T.alloc_fragment((bm, bn), dtype)
            out = T.alloc_fragment((bm, dim), "float32")
            peak, decay, total = (T.alloc_fragment((bm,), "float32") for _ in range(3))

            T.copy(Q[item, kv_head * group, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(split * steps, (split + 1) * steps, num_stages=stages):
                T.copy(K[item, kv_head, step * bn, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.if_then_else(step * bn + j < seq, score[i, j], -T.infinity("float32"))
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(bm):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    total[i] *= decay[i]
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                T.reduce_sum(score, total, dim=1, clear=False)
                for i, j in T.Parallel(bm, dim):
                    out[i, j] *= decay[i]
                T.copy(score, weight)
                T.copy(V[item, kv_head, step * bn, 0], v)
                T.gemm(weight, v, out, policy=T.GemmWarpPolicy.FullRow)
            # Rows past the group fall outside these tensors, and are dropped.
            for i, j in T.Parallel(bm, dim):
                Parts[item, kv_head, split, i, j] = out[i, j] / total[i]
            for i in T.Parallel(bm):
                LogSums[item, kv_head, split, i] = peak[i] * scale + T.log2(total[i])

        with T.Kernel(group, kv_heads, batch, threads=128) as (query, kv_head, item):
            log_sums = [LogSums[item, kv_head, split, query] for split in range(splits)]
            highest = functools.reduce(T.max, log_sums)
            shares = [T.exp2(log_sum - highest) for log_sum in log_sums]
            for j in T.Parallel(dim):
                parts = (share * Parts[item, kv_head, split, query, j] for split, share in enumerate(shares))
                Out[item, kv_head * group + query, j] = sum(parts) / sum(shares)

    return main


def reference(q, k, v):
    by_key_head = q.float().unflatten(1, (k.shape[1], -1))
    return F.scaled_dot_product_attention(by_key_head, k.float(), v.float()).flatten(1, 2)


def check(device, batch=1, heads=8, kv_heads=2, seq=300, dim=64):
    q = torch.randn(batch, heads, dim, device=device).half()
    k, v = torch.randn(2, batch, kv_heads, seq, dim, device=device).half()
    result = split_kv_decoding(batch, heads, kv_heads, seq, dim)(q, k, v)
    torch.testing.assert_close(result.float(), reference(q, k, v), rtol=2e-3, atol=1e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
