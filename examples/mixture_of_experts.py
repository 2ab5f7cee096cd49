"""A mixture of experts: routing, a GEMM that gathers its tokens and applies SwiGLU, and one that scatters its rows.

Each token goes to `top` experts. `arrange` sorts those pairs by expert, and pads each expert's rows to whole tiles.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T

FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
TILE_ROWS = 128


@tilelang.jit(out_idx=[-2, -1])
def route(experts, top, bm=16):
    tokens = T.dynamic("tokens")

    @T.prim_func
    def main(
        Logits: T.Tensor((tokens, experts), "float32"),
        Chosen: T.Tensor((tokens, top), "int32"),
        Weights: T.Tensor((tokens, top), "float32"),
    ):
        with T.Kernel(T.ceildiv(tokens, bm), threads=128) as tile:
            x, places = T.alloc_fragment((bm, experts), "float32"), T.alloc_fragment((bm, experts), "int32")
            best, place = T.alloc_fragment((bm,), "float32"), T.alloc_fragment((bm,), "int32")
            kept, total = T.alloc_shared((bm, top), "float32"), T.alloc_shared((bm,), "float32")
            T.copy(Logits[tile * bm, 0], x)
            for rank in T.serial(top):
                T.reduce_max(x, best, dim=1)
                for i, e in T.Parallel(bm, experts):
                    places[i, e] = T.if_then_else(x[i, e] == best[i], e, experts)
                T.reduce_min(places, place, dim=1)
                for i, e in T.Parallel(bm, experts):
                    x[i, e] = T.if_then_else(e == place[i], -T.infinity("float32"), x[i, e])
                for i in T.Parallel(bm):
                    Chosen[tile * bm + i, rank] = place[i]
                    kept[i, rank] = best[i]
            for i in T.Parallel(bm):
                total[i] = 0.0
                for rank in T.serial(top):
                    total[i] += T.exp(kept[i, rank] - kept[i, 0])
            for i, rank in T.Parallel(bm, top):
                Weights[tile * bm + i, rank] = T.exp(kept[i, rank] - kept[i, 0]) / total[i]

    return main


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def gate_and_up(experts, hidden, inner, dtype="bfloat16", bn=128, bk=64, stages=4):
    """Tiles whose expert is negative are unused, and their rows of the result are left as they are."""
    tokens, rows, tiles = map(T.dynamic, ("tokens", "rows", "tiles"))
    bm = TILE_ROWS

    @T.prim_func
    def main(
        X: T.Tensor((tokens, hidden), dtype),
        W: T.Tensor((experts, 2 * inner, hidden), dtype),
        Token: T.Tensor((rows,), "int32"),
        Expert: T.Tensor((tiles,), "int32"),
        Y: T.Tensor((rows, inner), dtype),
    ):
        with T.Kernel(T.ceildiv(inner, bn), tiles, threads=256) as (col, tile):
            x = T.alloc_shared((bm, bk), dtype)
            w_gate, w_up = T.alloc_shared((bn, bk), dtype), T.alloc_shared((bn, bk), dtype)
            gate, up = T.alloc_fragment((bm, bn), "float32"), T.alloc_fragment((bm, bn), "float32")
            expert = Expert[tile]
            if expert >= 0:
                T.clear(gate)
                T.clear(up)
                for step in T.Pipelined(T.ceildiv(hidden, bk), num_stages=stages):
                    for i, j in T.Parallel(bm, bk):
                        x[i, j] = X[Token[tile * bm + i], step * bk + j]
                    T.copy(W[expert, col * bn, step * bk], w_gate)
                    T.copy(W[expert, inner + col * bn, step * bk], w_up)
                    T.gemm(x, w_gate, gate, transpose_B=True)
                    T.gemm(x, w_up, up, transpose_B=True)
                for i, j in T.Parallel(bm, bn):
                    up[i, j] = gate[i, j] * T.sigmoid(gate[i, j]) * up[i, j]
                T.copy(up, Y[tile * bm, col * bn])

    return main


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def down(pairs, experts, hidden, inner, dtype="bfloat16", bn=256, bk=64, stages=3):
    """Gives a weighted row for each of the `pairs` of a token and an expert, in the order of the tokens."""
    rows, tiles = T.dynamic("rows"), T.dynamic("tiles")
    bm = TILE_ROWS

    @T.prim_func
    def main(
        Y: T.Tensor((rows, inner), dtype),
        W: T.Tensor((experts, hidden, inner), dtype),
        Pair: T.Tensor((rows,), "int32"),
        Weight: T.Tensor((rows,), "float32"),
        Expert: T.Tensor((tiles,), "int32"),
        Out: T.Tensor((pairs, hidden), dtype),
    ):
        with T.Kernel(T.ceildiv(hidden, bn), tiles, threads=256) as (col, tile):
            y, w = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bn, bk), dtype)
            total = T.alloc_fragment((bm, bn), "float32")
            expert = Expert[tile]
            if expert >= 0:
                T.clear(total)
                for step in T.Pipelined(T.ceildiv(inner, bk), num_stages=stages):
                    T.copy(Y[tile * bm, step * bk], y)
                    T.copy(W[expert, col * bn, step * bk], w)
                    T.gemm(y, w, total, transpose_B=True)
                for i, j in T.Parallel(bm, bn):
                    if Pair[tile * bm + i] >= 0:
                        Out[Pair[tile * bm + i], col * bn + j] = total[i, j] * Weight[tile * bm + i]

    return main


class Rows(NamedTuple):
    pair: torch.Tensor
    """For each row, `token * top + rank`, or -1 if it is padding."""
    token: torch.Tensor
    weight: torch.Tensor
    expert: torch.Tensor
    """For each tile."""


def arrange(chosen, weights, experts):
    flat = chosen.flatten().long()
    order, counts = flat.argsort(), flat.bincount(minlength=experts)
    tiles = (counts + TILE_ROWS - 1) // TILE_ROWS
    padding = tiles * TILE_ROWS - counts
    pair = chosen.new_full((int(tiles.sum()) * TILE_ROWS,), -1)
    pair[torch.arange(len(flat), device=flat.device) + (padding.cumsum(0) - padding)[flat[order]]] = order.int()
    used = pair.clamp_min(0)
    return Rows(pair, used // chosen.shape[1], weights.flatten()[used], torch.repeat_interleave(tiles).int())


def by_expert(x, w, expert):
    """Each tile of rows times its expert's matrix, in float32."""
    tiles = zip(x.split(TILE_ROWS), expert.tolist(), strict=True)
    return torch.cat([tile.float() @ w[number].float().T for tile, number in tiles])


def gate_and_up_reference(x, w, rows):
    gate, up = by_expert(x[rows.token], w, rows.expert).chunk(2, 1)
    return F.silu(gate) * up


def down_reference(y, w, rows):
    weighted = by_expert(y, w, rows.expert) * rows.weight[:, None]
    return weighted[rows.pair.argsort()[int((rows.pair < 0).sum()) :]]


def check(device, tokens=70, experts=3, top=2, hidden=128, inner=64):
    logits, x = torch.randn(tokens, experts, device=device), torch.randn(tokens, hidden, device=device).bfloat16()
    chosen, weights = route(experts, top)(logits)
    best, expected = logits.topk(top)
    torch.testing.assert_close((chosen.long(), weights), (expected, best.softmax(1)))

    rows = arrange(chosen, weights, experts)
    w_in = (torch.randn(experts, 2 * inner, hidden, device=device) / hidden**0.5).bfloat16()
    w_out = (torch.randn(experts, hidden, inner, device=device) / inner**0.5).bfloat16()
    y = gate_and_up(experts, hidden, inner, bn=64)(x, w_in, rows.token, rows.expert)
    torch.testing.assert_close(y.float(), gate_and_up_reference(x, w_in, rows), rtol=1e-2, atol=1e-3)
    out = down(tokens * top, experts, hidden, inner, bn=128)(y, w_out, rows.pair, rows.weight, rows.expert)
    torch.testing.assert_close(out.float(), down_reference(y, w_out, rows), rtol=1e-2, atol=1e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
