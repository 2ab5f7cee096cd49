"""Attention for one new token of each sequence, over a paged cache that may be stored in float8.

A block takes the query heads that share a key head, and one part of the keys. A second launch combines the parts.
The kernel simply copies the cache into bfloat16 tiles: the compiler keeps them narrow for as long as it can.
"""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = 1.4426950408889634
BY_COLUMNS = T.GemmWarpPolicy.FullCol


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def paged_decoding(heads, key_heads, dim, page, stored="bfloat16", splits=4, bn=64, stages=2):
    pages, batch, slots = map(T.dynamic, ("pages", "batch", "slots"))
    group, bm = heads // key_heads, 16
    if group > bm:
        raise ValueError(f"at most {bm} query heads can share a key head, not {group}")
    scale = LOG2_E / dim**0.5

    @T.macro
    def load(tile, Cache, Table, item, head, start):
        for j, d in T.Parallel(bn, dim):
            tile[j, d] = Cache[Table[item, (start + j) // page], (start + j) % page, head, d]

    @T.prim_func
    def main(
        Q: T.Tensor((batch, heads, dim), "bfloat16"),
        K: T.Tensor((pages, page, key_heads, dim), stored),
        V: T.Tensor((pages, page, key_heads, dim), stored),
        Table: T.Tensor((batch, slots), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, heads, dim), "bfloat16"),
    ):
        Part = T.alloc_global((batch, heads, splits, dim), "float32")
        LogSum = T.alloc_global((batch, heads, splits), "float32")
        with T.Kernel(splits, key_heads, batch, threads=128) as (split, key_head, item):
            q, weight = T.alloc_shared((bm, dim), "bfloat16"), T.alloc_shared((bm, bn), "bfloat16")
            k, v = T.alloc_shared((bn, dim), "bfloat16"), T.alloc_shared((bn, dim), "bfloat16")
            score, out = T.alloc_fragment((bm, bn), "float32"), T.alloc_fragment((bm, dim), "float32")
            peak, decay, total, part = (T.alloc_fragment((bm,), "float32") for _ in range(4))
            keys = Lengths[item]
            each = T.ceildiv(T.ceildiv(keys, bn), splits)
            steps = T.max(T.min(each, T.ceildiv(keys, bn) - split * each), 0)
            for i, d in T.Parallel(bm, dim):
                q[i, d] = Q[item, key_head * group + i % group, d]
            T.clear(out)
            T.clear(total)
            T.fill(peak, -1e30)
            for step in T.Pipelined(steps, num_stages=stages):
                start = (split * each + step) * bn
                load(k, K, Table, item, key_head, start)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=BY_COLUMNS)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.if_then_else(start + j < keys, score[i, j], -T.infinity("float32"))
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
                T.gemm(weight, v, out, policy=BY_COLUMNS)
            for i, d in T.Parallel(bm, dim):
                if i < group:
                    Part[item, key_head * group + i, split, d] = out[i, d] / T.max(total[i], 1e-30)
            for i in T.Parallel(bm):
                if i < group:
                    LogSum[item, key_head * group + i, split] = T.log2(T.max(total[i], 1e-30)) + peak[i] * scale

        with T.Kernel(heads, batch, threads=128) as (head, item):
            combined = T.alloc_fragment((dim,), "float32")
            top, norm = T.alloc_var("float32", -1e38), T.alloc_var("float32", 0)
            T.clear(combined)
            for split in T.serial(splits):
                top = T.max(top, LogSum[item, head, split])
            for split in T.serial(splits):
                share = T.exp2(LogSum[item, head, split] - top)
                norm += share
                for d in T.Parallel(dim):
                    combined[d] += share * Part[item, head, split, d]
            for d in T.Parallel(dim):
                Out[item, head, d] = combined[d] / norm

    return main


def inputs(device, lengths, heads, key_heads, dim, page, stored):
    """Random tensors, with the pages in random order. Each sequence has them to the end of a tile of 64."""
    slots = -(-max(lengths) // 64) * 64 // page
    table = torch.randperm(len(lengths) * slots, device=device).int().view(-1, slots)
    shape = (table.numel(), page, key_heads, dim)
    k, v = (torch.randn(shape, device=device, dtype=torch.bfloat16).to(getattr(torch, stored)) for _ in range(2))
    q = torch.randn(len(lengths), heads, dim, device=device, dtype=torch.bfloat16)
    return q, k, v, table, torch.tensor(lengths, device=device, dtype=torch.int32)


def reference(q, k, v, table, lengths):
    """Computes in the type of `q`."""
    keys, values = (x.to(q.dtype)[table.long()].flatten(1, 2).transpose(1, 2) for x in (k, v))
    exists = torch.arange(keys.shape[2], device=q.device) < lengths[:, None, None, None]
    grouped = q.unflatten(1, (k.shape[2], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, exists).flatten(1, 2)


def check(device, lengths=(3, 200), page=16, stored="float8_e4m3fn"):
    q, *cache = inputs(device, lengths, 4, 1, 128, page, stored)
    result = paged_decoding(4, 1, 128, page, stored, splits=2)(q, *cache)
    torch.testing.assert_close(result.float(), reference(q.float(), *cache), rtol=2e-2, atol=1e-2)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
