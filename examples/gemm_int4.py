"""A linear layer with 4-bit weights, which are unpacked in registers on their way to the matrix unit.

A weight is (code - 8) × scale, with one scale for each group of 128 along K. A group takes 16 words, and its code k
is the hexadecimal digit k // 16 of word k % 16. As in `gemm_small_m.py`, the kernel computes W Xᵀ.
"""

import torch

import tilelang
import tilelang.language as T

GROUP = 128
WORDS = GROUP // 8


@tilelang.jit(out_idx=[-1])
def gemm_int4(M, N, K, dtype="bfloat16", bm=16, bn=64, stages=4, threads=128):
    if K % GROUP:
        raise ValueError(f"K must be a multiple of {GROUP}, but is {K}")

    @T.prim_func
    def main(
        X: T.Tensor((M, K), dtype),
        Packed: T.Tensor((N, K // 8), "uint32"),
        Scales: T.Tensor((K // GROUP, N), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            x = T.alloc_shared((bm, GROUP), dtype)
            packed = T.alloc_shared((bn, WORDS), "uint32")
            scale = T.alloc_shared((bn,), dtype)
            w = T.alloc_fragment((bn, GROUP), dtype)
            total = T.alloc_fragment((bn, bm), "float32")
            T.clear(total)
            for group in T.Pipelined(K // GROUP, num_stages=stages):
                T.copy(X[row * bm, group * GROUP], x)
                T.copy(Packed[col * bn, group * WORDS], packed)
                T.copy(Scales[group, col * bn], scale)
                for j, k in T.Parallel(bn, GROUP):
                    # Chips multiply floats faster than they shift integers, so the digit is converted in its place.
                    place = T.uint32(1) << T.uint32(k // WORDS * 4)
                    code = T.float32(packed[j, k % WORDS] & (place * 15)) / T.float32(place)
                    w[j, k] = (code - 8) * scale[j]
                T.gemm(w, x, total, transpose_B=True)
            for j, i in T.Parallel(bn, bm):
                Y[row * bm + i, col * bn + j] = total[j, i]

    return main


def quantise(w):
    """The codes, one to a byte, and the scales."""
    groups = w.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).to(w.dtype)
    return ((groups / scales).round() + 8).flatten(1).to(torch.uint8), scales.squeeze(2).T.contiguous()


def pack(codes):
    digits = codes.int().unflatten(1, (-1, 8, WORDS)).unbind(2)
    return sum(digit << 4 * place for place, digit in enumerate(digits)).flatten(1).view(torch.uint32)


def dequantise(codes, scales):
    return (codes.to(scales.dtype) - 8) * scales.T.repeat_interleave(GROUP, 1)


def reference(x, codes, scales):
    return x.float() @ dequantise(codes, scales).float().T


def check(device, M=13, N=104, K=640):
    x, w = (torch.randn(shape, device=device).bfloat16() for shape in ((M, K), (N, K)))
    codes, scales = quantise(w)
    result = gemm_int4(M, N, K)(x, pack(codes), scales)
    torch.testing.assert_close(result.float(), reference(x, codes, scales), rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
