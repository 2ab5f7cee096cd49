"""A language model's last layer together with its loss, which never stores the logits.

The forward kernel keeps only running sums of exponentials. The backward one computes the logits again, and stores
their gradient, from which two plain GEMMs give those of the activations and the weights.
"""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def partial_log_sums(words, hidden, dtype="bfloat16", per=4, bm=128, bn=256, bk=64, stages=3, threads=256):
    """For each token, the log-sum-exp of each group of `per` tiles of its logits."""
    tokens, groups = T.dynamic("tokens"), -(-words // (per * bn))

    @T.prim_func
    def main(
        X: T.Tensor((tokens, hidden), dtype),
        W: T.Tensor((words, hidden), dtype),
        LogSums: T.Tensor((groups, tokens), "float32"),
    ):
        with T.Kernel(T.ceildiv(tokens, bm), groups, threads=threads) as (tile, group):
            x, w = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bn, bk), dtype)
            logits = T.alloc_fragment((bm, bn), "float32")
            peak, before, total, part = (T.alloc_fragment((bm,), "float32") for _ in range(4))
            T.fill(peak, -1e30)
            T.clear(total)
            for col in T.serial(per):
                first = (group * per + col) * bn
                T.clear(logits)
                for step in T.Pipelined(T.ceildiv(hidden, bk), num_stages=stages):
                    T.copy(X[tile * bm, step * bk], x)
                    T.copy(W[first, step * bk], w)
                    T.gemm(x, w, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(bm, bn):
                    logits[i, j] = T.if_then_else(first + j < words, logits[i, j], -T.infinity("float32"))
                T.copy(peak, before)
                T.reduce_max(logits, peak, dim=1, clear=False)
                for i, j in T.Parallel(bm, bn):
                    logits[i, j] = T.exp(logits[i, j] - peak[i])
                T.reduce_sum(logits, part, dim=1)
                for i in T.Parallel(bm):
                    total[i] = total[i] * T.exp(before[i] - peak[i]) + part[i]
            for i in T.Parallel(bm):
                LogSums[group, tile * bm + i] = peak[i] + T.log(total[i])

    return main


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def logit_gradients(words, hidden, dtype="bfloat16", bm=128, bn=256, bk=64, stages=3, threads=256):
    tokens = T.dynamic("tokens")

    @T.prim_func
    def main(
        X: T.Tensor((tokens, hidden), dtype),
        W: T.Tensor((words, hidden), dtype),
        LogSum: T.Tensor((tokens,), "float32"),
        Target: T.Tensor((tokens,), "int64"),
        Gradient: T.Tensor((tokens, words), dtype),
    ):
        with T.Kernel(T.ceildiv(tokens, bm), T.ceildiv(words, bn), threads=threads) as (tile, col):
            x, w = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bn, bk), dtype)
            logits = T.alloc_fragment((bm, bn), "float32")
            T.clear(logits)
            for step in T.Pipelined(T.ceildiv(hidden, bk), num_stages=stages):
                T.copy(X[tile * bm, step * bk], x)
                T.copy(W[col * bn, step * bk], w)
                T.gemm(x, w, logits, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                is_target = Target[tile * bm + i] == col * bn + j
                logits[i, j] = T.exp(logits[i, j] - LogSum[tile * bm + i]) - T.if_then_else(is_target, 1.0, 0.0)
            T.copy(logits, Gradient[tile * bm, col * bn])

    return main


@tilelang.jit(out_idx=[-1])
def product(m, n, k, transposed, dtype="bfloat16", bm=128, bn=256, bk=64, stages=3, threads=256):
    """`A @ B`, or `A.T @ B`."""

    @T.prim_func
    def main(
        A: T.Tensor((k, m) if transposed else (m, k), dtype), B: T.Tensor((k, n), dtype), C: T.Tensor((m, n), dtype)
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (col, row):
            a, b = T.alloc_shared((bk, bm) if transposed else (bm, bk), dtype), T.alloc_shared((bk, bn), dtype)
            total = T.alloc_fragment((bm, bn), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages):
                if transposed:
                    T.copy(A[step * bk, row * bm], a)
                else:
                    T.copy(A[row * bm, step * bk], a)
                T.copy(B[step * bk, col * bn], b)
                T.gemm(a, b, total, transpose_A=transposed)
            T.copy(total, C[row * bm, col * bn])

    return main


def check(device, tokens=40, words=152, hidden=64):
    tiles = {"bm": 64, "bn": 64, "threads": 128}
    x = torch.randn(tokens, hidden, device=device).bfloat16()
    w = (torch.randn(words, hidden, device=device) / hidden**0.5).bfloat16()
    target = torch.randint(words, (tokens,), device=device)
    log_sum = partial_log_sums(words, hidden, per=2, **tiles)(x, w).logsumexp(0)
    gradient = logit_gradients(words, hidden, **tiles)(x, w, log_sum, target)
    loss = log_sum - (x.float() * w[target].float()).sum(1)
    for_x = product(tokens, hidden, words, False, **tiles)(gradient, w)
    for_w = product(words, hidden, tokens, True, **tiles)(gradient, x)

    wide_x, wide_w = x.float().requires_grad_(), w.float().requires_grad_()
    expected = F.cross_entropy(wide_x @ wide_w.T, target, reduction="none")
    expected.sum().backward()
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close((for_x.float(), for_w.float()), (wide_x.grad, wide_w.grad), rtol=2e-2, atol=2e-2)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
