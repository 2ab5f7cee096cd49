"""Attention with a sliding window and capped scores. Only the forward pass is written: its gradient is derived."""

import torch

import tilelang
import tilelang.language as T

LOG2_E = 1.4426950408889634
BY_ROWS = T.GemmWarpPolicy.FullRow


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(batch, heads, seq, dim, window, cap, dtype="float16", bm=128, bn=128, stages=2, threads=256):
    """A query sees the last `window` keys up to its own. Scores are squeezed into ±`cap`."""
    Rows = T.Tensor((batch, heads, seq, dim), dtype)
    squeeze, scale = dim**-0.5 / cap, cap * LOG2_E

    @T.prim_func
    def main(Q: Rows, K: Rows, V: Rows, Out: Rows):
        with T.Kernel(T.ceildiv(seq, bm), heads, batch, threads=threads) as (tile, head, item):
            q = T.alloc_shared((bm, dim), dtype)
            k, v = (T.alloc_shared((bn, dim), dtype) for _ in range(2))
            score, weight = T.alloc_fragment((bm, bn), "float32"), T.alloc_fragment((bm, bn), dtype)
            out = T.alloc_fragment((bm, dim), "float32")
            peak, decay, total = (T.alloc_fragment((bm,), "float32") for _ in range(3))

            T.copy(Q[item, head, tile * bm, 0], q)
            T.fill(peak, -1)  # No squeezed score is lower. A row may see none of its first tile.
            first = T.max(tile * bm - window + 1, 0) // bn
            for step in T.Pipelined(first, T.ceildiv(T.min(seq, (tile + 1) * bm), bn), num_stages=stages):
                T.copy(K[item, head, step * bn, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.tanh(score[i, j] * squeeze)
                for i, j in T.Parallel(bm, bn):
                    back = tile * bm + i - (step * bn + j)
                    score[i, j] = T.if_then_else(T.And(back >= 0, back < window), score[i, j], -T.infinity("float32"))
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
                T.copy(V[item, head, step * bn, 0], v)
                T.gemm(weight, v, out, policy=BY_ROWS)
            for i, j in T.Parallel(bm, dim):
                Out[item, head, tile * bm + i, j] = out[i, j] / total[i]

    return main


def reference(q, k, v, window, cap):
    places = torch.arange(q.shape[-2], device=q.device)
    back = places[:, None] - places
    scores = cap * torch.tanh(q.float() @ k.float().mT * q.shape[-1] ** -0.5 / cap)
    return scores.masked_fill((back < 0) | (back >= window), -torch.inf).softmax(-1) @ v.float()


def check(device, seq=200, dim=64, window=70, cap=5.0):
    *inputs, d_out = (torch.randn(1, 1, seq, dim, device=device).half().requires_grad_() for _ in range(4))
    outs = attention(1, 1, seq, dim, window, cap, bm=64, bn=64, threads=128)(*inputs), reference(*inputs, window, cap)
    actual, expected = ([out.half(), *torch.autograd.grad(out.half(), inputs, d_out)] for out in outs)
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result and its gradients match torch's.")
