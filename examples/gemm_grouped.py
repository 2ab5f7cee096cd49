"""The GEMMs of a mixture of experts in one launch: rows Offsets[g] to Offsets[g + 1] of X meet the weights W[g].

The offsets stay on the device. Group g's tiles are numbered from Offsets[g] // bm + g, which leaves room for its
ragged end whatever the sizes are, and lets each block find its group alone.
"""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def gemm_grouped(groups, M, N, K, dtype="bfloat16", bm=128, bn=256, bk=64, stages=4, threads=256):
    @T.prim_func
    def main(
        X: T.Tensor((M, K), dtype),
        W: T.Tensor((groups, N, K), dtype),
        Offsets: T.Tensor((groups + 1,), "int32"),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, bn), M // bm + groups, threads=threads) as (col, tile):
            x = T.alloc_shared((bm, bk), dtype)
            w = T.alloc_shared((bn, bk), dtype)
            total = T.alloc_fragment((bm, bn), "float32")
            group = sum(T.if_then_else(Offsets[g] // bm + g <= tile, 1, 0) for g in range(1, groups))
            top = (tile - group) * bm + Offsets[group] % bm
            end = Offsets[group + 1]
            if top < end:
                T.clear(total)
                for step in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                    T.copy(X[top, step * bk], x)
                    T.copy(W[group, col * bn, step * bk], w)
                    T.gemm(x, w, total, transpose_B=True)
                for i, j in T.Parallel(bm, bn):
                    if top + i < end:
                        Y[top + i, col * bn + j] = total[i, j]

    return main


def inputs(device, sizes, N, K):
    x, w = (torch.randn(shape, device=device).bfloat16() for shape in ((sum(sizes), K), (len(sizes), N, K)))
    return x, w, torch.tensor([0, *sizes], device=device).cumsum(0).int()


def reference(x, w, offsets):
    pieces = x.float().split(offsets.diff().tolist())
    return torch.cat([rows @ weights.float().T for rows, weights in zip(pieces, w, strict=True)])


def check(device, sizes=(150, 0, 3, 128), N=200, K=136):
    operands = inputs(device, sizes, N, K)
    result = gemm_grouped(len(sizes), sum(sizes), N, K)(*operands)
    torch.testing.assert_close(result.float(), reference(*operands), rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
