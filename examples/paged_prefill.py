"""Causal attention for a batch of prompts of different lengths, whose keys and values lie in the pages of a cache.

Queries are packed one sequence after another, and `Starts` says where each begins. `Table` lists each sequence's
pages. Several query heads share a key head, and a `window` limits how far back a query looks.
"""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = 1.4426950408889634
BY_ROWS = T.GemmWarpPolicy.FullRow


@tilelang.jit(out_idx=[-2], pass_configs=FAST_MATH)
def paged_prefill(heads, key_heads, dim, page, window=0, dtype="bfloat16", bm=128, bn=128, stages=2, threads=256):
    tokens, pages, batch, bounds, slots = map(T.dynamic, ("tokens", "pages", "batch", "bounds", "slots"))
    scale = LOG2_E / dim**0.5

    @T.macro
    def load(tile, Cache, Table, item, head, start):
        for j, d in T.Parallel(bn, dim):
            tile[j, d] = Cache[Table[item, (start + j) // page], (start + j) % page, head, d]

    @T.prim_func
    def main(
        Q: T.Tensor((tokens, heads, dim), dtype),
        K: T.Tensor((pages, page, key_heads, dim), dtype),
        V: T.Tensor((pages, page, key_heads, dim), dtype),
        Table: T.Tensor((batch, slots), "int32"),
        Starts: T.Tensor((bounds,), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((tokens, heads, dim), dtype),
        longest: T.int32,
    ):
        with T.Kernel(T.ceildiv(longest, bm), heads, batch, threads=threads) as (tile, head, item):
            q = T.alloc_shared((bm, dim), dtype)
            k, v = T.alloc_shared((bn, dim), dtype), T.alloc_shared((bn, dim), dtype)
            score, weight = T.alloc_fragment((bm, bn), "float32"), T.alloc_fragment((bm, bn), dtype)
            out = T.alloc_fragment((bm, dim), "float32")
            peak, decay, total, part = (T.alloc_fragment((bm,), "float32") for _ in range(4))
            base = Starts[item]
            queries = Starts[item + 1] - base
            keys = Lengths[item]
            key_head = head // (heads // key_heads)
            if tile * bm < queries:
                position = keys - queries + tile * bm
                first = T.max(position - window + 1, 0) // bn if window else 0
                last = T.ceildiv(T.min(position + bm, keys), bn)
                T.copy(Q[base + tile * bm : base + (tile + 1) * bm, head, :], q)
                T.clear(out)
                T.clear(total)
                T.fill(peak, -1e30)
                for step in T.Pipelined(last - first, num_stages=stages):
                    start = (first + step) * bn
                    load(k, K, Table, item, key_head, start)
                    T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                    for i, j in T.Parallel(bm, bn):
                        is_past = start + j <= position + i
                        is_seen = is_past & (start + j > position + i - window) if window else is_past
                        score[i, j] = T.if_then_else(is_seen, score[i, j], -T.infinity("float32"))
                    T.copy(peak, decay)
                    T.reduce_max(score, peak, dim=1, clear=False)
                    for i in T.Parallel(bm):
                        decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    for i, j in T.Parallel(bm, bn):
                        score[i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                    T.reduce_sum(score, part, dim=1)
                    for i in T.Parallel(bm):
                        total[i] = total[i] * decay[i] + part[i]
                    for i, d in T.Parallel(bm, dim):
                        out[i, d] *= decay[i]
                    T.copy(score, weight)
                    load(v, V, Table, item, key_head, start)
                    T.gemm(weight, v, out, policy=BY_ROWS)
                for i, d in T.Parallel(bm, dim):
                    if tile * bm + i < queries:
                        Out[base + tile * bm + i, head, d] = out[i, d] / total[i]

    return main


def inputs(device, lengths, heads, key_heads, dim, page):
    """Random tensors, with the pages in random order. Each sequence has them to the end of a tile of 128."""
    slots = -(-max(lengths) // 128) * 128 // page
    table = torch.randperm(len(lengths) * slots, device=device).int().view(-1, slots)
    k, v = torch.randn(2, table.numel(), page, key_heads, dim, device=device, dtype=torch.bfloat16)
    q = torch.randn(sum(lengths), heads, dim, device=device, dtype=torch.bfloat16)
    counts = torch.tensor([0, *lengths], device=device)
    return q, k, v, table, counts.cumsum(0).int(), counts[1:].int(), max(lengths)


def reference(q, k, v, table, lengths, window=0):
    """Computes in the tensors' own type."""
    results = []
    for queries, pages in zip(q.split(lengths), table.long(), strict=True):
        count = len(queries)
        cached = (x[pages].flatten(0, 1)[:count].repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (k, v))
        gap = torch.arange(count, device=q.device)[:, None] - torch.arange(count, device=q.device)
        by_head = (x.transpose(0, 1)[None] for x in (queries, *cached))
        results.append(F.scaled_dot_product_attention(*by_head, (gap >= 0) & (gap < (window or count)))[0])
    return torch.cat(results, 1).transpose(0, 1)


def check(device, lengths=(150, 37), page=16, window=70):
    q, k, v, table, *rest = inputs(device, lengths, 2, 1, 64, page)
    result = paged_prefill(2, 1, 64, page, window, bm=64, bn=64, threads=128)(q, k, v, table, *rest)
    expected = reference(q.float(), k.float(), v.float(), table, lengths, window)
    torch.testing.assert_close(result.float(), expected, rtol=2e-2, atol=1e-2)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
