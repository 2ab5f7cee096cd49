"""FlashAttention with grouped queries, forward and backward, and the autograd function that joins them.

Tensors are (batch, heads, seq, dim). The backward pass makes the weights again from each row's logarithm of its
softmax's denominator. It has one launch for dQ and one for dK and dV, so it needs no atomics and is repeatable.
"""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = 1.4426950408889634
BY_ROWS = T.GemmWarpPolicy.FullRow


def masked(score, query, key, seq, causal):
    return T.if_then_else(key <= query if causal else key < seq, score, -T.infinity("float32"))


@tilelang.jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def forward(batch, heads, kv_heads, seq, dim, causal, dtype="float16", bm=128, bn=128, stages=2, threads=256):
    Queries, Keys = T.Tensor((batch, heads, seq, dim), dtype), T.Tensor((batch, kv_heads, seq, dim), dtype)
    group, scale = heads // kv_heads, LOG2_E / dim**0.5

    @T.prim_func
    def main(Q: Queries, K: Keys, V: Keys, Out: Queries, LogSum: T.Tensor((batch, heads, seq), "float32")):
        with T.Kernel(T.ceildiv(seq, bm), heads, batch, threads=threads) as (tile, head, item):
            q = T.alloc_shared((bm, dim), dtype)
            k, v = (T.alloc_shared((bn, dim), dtype) for _ in range(2))
            score = T.alloc_fragment((bm, bn), "float32")
            weight = T.alloc_fragment((bm, bn), dtype)
            out = T.alloc_fragment((bm, dim), "float32")
            peak, decay, total = (T.alloc_fragment((bm,), "float32") for _ in range(3))

            T.copy(Q[item, head, tile * bm, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(T.min(seq, (tile + 1) * bm) if causal else seq, bn), num_stages=stages):
                T.copy(K[item, head // group, step * bn, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = masked(score[i, j], tile * bm + i, step * bn + j, seq, causal)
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
                T.copy(V[item, head // group, step * bn, 0], v)
                T.gemm(weight, v, out, policy=BY_ROWS)
            for i, j in T.Parallel(bm, dim):
                Out[item, head, tile * bm + i, j] = out[i, j] / total[i]
            for i in T.Parallel(bm):
                LogSum[item, head, tile * bm + i] = peak[i] * scale + T.log2(total[i])

    return main


@tilelang.jit(out_idx=[-3, -2, -1], pass_configs=FAST_MATH)
def backward(batch, heads, kv_heads, seq, dim, causal, dtype="float16", bm=128, bn=64, bq=64, stages=3, threads=256):
    """A block owns `bm` rows of a gradient, and goes through the keys `bn` at a time, or the queries `bq`."""
    Queries, Keys = T.Tensor((batch, heads, seq, dim), dtype), T.Tensor((batch, kv_heads, seq, dim), dtype)
    Rows = T.Tensor((batch, heads, seq), "float32")
    group, scale = heads // kv_heads, dim**-0.5

    @T.prim_func
    def main(Q: Queries, K: Keys, V: Keys, Out: Queries, LogSum: Rows, dOut: Queries, dQ: Queries, dK: Keys, dV: Keys):
        Mean = T.alloc_global((batch, heads, seq), "float32")  # of a row's d_weight, under its weights

        with T.Kernel(T.ceildiv(seq, 32), heads, batch, threads=128) as (tile, head, item):
            terms = T.alloc_fragment((32, dim), "float32")
            mean = T.alloc_fragment((32,), "float32")
            T.copy(Out[item, head, tile * 32, 0], terms)
            for i, j in T.Parallel(32, dim):
                terms[i, j] *= dOut[item, head, tile * 32 + i, j]
            T.reduce_sum(terms, mean, dim=1)
            T.copy(mean, Mean[item, head, tile * 32])

        with T.Kernel(T.ceildiv(seq, bm), heads, batch, threads=threads) as (tile, head, item):
            q, d_out = (T.alloc_shared((bm, dim), dtype) for _ in range(2))
            k, v = (T.alloc_shared((bn, dim), dtype) for _ in range(2))
            log_sum, mean = (T.alloc_fragment((bm,), "float32") for _ in range(2))
            score, d_weight = (T.alloc_fragment((bm, bn), "float32") for _ in range(2))
            d_score = T.alloc_fragment((bm, bn), dtype)
            d_q = T.alloc_fragment((bm, dim), "float32")

            T.copy(Q[item, head, tile * bm, 0], q)
            T.copy(dOut[item, head, tile * bm, 0], d_out)
            T.copy(LogSum[item, head, tile * bm], log_sum)
            T.copy(Mean[item, head, tile * bm], mean)
            T.clear(d_q)
            for step in T.Pipelined(T.ceildiv(T.min(seq, (tile + 1) * bm) if causal else seq, bn), num_stages=stages):
                T.copy(K[item, head // group, step * bn, 0], k)
                T.copy(V[item, head // group, step * bn, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                T.gemm(d_out, v, d_weight, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = masked(score[i, j], tile * bm + i, step * bn + j, seq, causal)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.exp2(score[i, j] * (scale * LOG2_E) - log_sum[i])
                for i, j in T.Parallel(bm, bn):
                    d_score[i, j] = score[i, j] * (d_weight[i, j] - mean[i])
                T.gemm(d_score, k, d_q, policy=BY_ROWS)
            for i, j in T.Parallel(bm, dim):
                dQ[item, head, tile * bm + i, j] = d_q[i, j] * scale

        # Here the scores are transposed: a row for each key.
        with T.Kernel(T.ceildiv(seq, bm), kv_heads, batch, threads=threads) as (tile, kv_head, item):
            k, v = (T.alloc_shared((bm, dim), dtype) for _ in range(2))
            q, d_out = (T.alloc_shared((bq, dim), dtype) for _ in range(2))
            log_sum, mean = (T.alloc_shared((bq,), "float32") for _ in range(2))
            score, d_weight = (T.alloc_fragment((bm, bq), "float32") for _ in range(2))
            weight, d_score = (T.alloc_fragment((bm, bq), dtype) for _ in range(2))
            d_k, d_v = (T.alloc_fragment((bm, dim), "float32") for _ in range(2))

            T.copy(K[item, kv_head, tile * bm, 0], k)
            T.copy(V[item, kv_head, tile * bm, 0], v)
            T.clear(d_k)
            T.clear(d_v)
            first = tile * bm // bq * group if causal else 0
            for step in T.Pipelined(first, T.ceildiv(seq, bq) * group, num_stages=stages):
                head, top = kv_head * group + step % group, step // group * bq
                T.copy(Q[item, head, top, 0], q)
                T.copy(dOut[item, head, top, 0], d_out)
                T.copy(LogSum[item, head, top], log_sum)
                T.copy(Mean[item, head, top], mean)
                T.gemm(k, q, score, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                T.gemm(v, d_out, d_weight, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(bm, bq):
                    score[i, j] = masked(score[i, j], top + j, tile * bm + i, seq, causal)
                for i, j in T.Parallel(bm, bq):
                    score[i, j] = T.exp2(score[i, j] * (scale * LOG2_E) - log_sum[j])
                for i, j in T.Parallel(bm, bq):
                    weight[i, j] = score[i, j]
                    d_score[i, j] = score[i, j] * (d_weight[i, j] - mean[j])
                T.gemm(weight, d_out, d_v, policy=BY_ROWS)
                T.gemm(d_score, q, d_k, policy=BY_ROWS)
            for i, j in T.Parallel(bm, dim):
                dK[item, kv_head, tile * bm + i, j] = d_k[i, j] * scale
            T.copy(d_v, dV[item, kv_head, tile * bm, 0])

    return main


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal):
        ctx.problem = (*q.shape[:2], *k.shape[1:], causal, T.dtype(q.dtype))
        out, log_sum = forward(*ctx.problem)(q, k, v)
        ctx.save_for_backward(q, k, v, out, log_sum)
        return out

    @staticmethod
    def backward(ctx, d_out):
        return *backward(*ctx.problem)(*ctx.saved_tensors, d_out.contiguous()), None


def reference(q, k, v, causal):
    k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    return F.scaled_dot_product_attention(q.float(), k, v, is_causal=causal)


def check(device, heads=2, kv_heads=1, seq=200, dim=64, causal=True):
    q, k, v, d_out = (torch.randn(1, n, seq, dim, device=device).half() for n in (heads, kv_heads, kv_heads, heads))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    outs = Attention.apply(*inputs, causal), reference(*inputs, causal).half()
    actual, expected = ([out, *torch.autograd.grad(out, inputs, d_out)] for out in outs)
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
