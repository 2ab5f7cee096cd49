"""A 2-D convolution as a GEMM: a row for each output pixel, whose patch `T.im2col` gathers as it loads the tile.

Images are (batch, height, width, channels) and filters (count, size, size, channels): torch's `channels_last`.
"""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def convolution(
    batch, height, width, channels, filters, size, stride=1, pad=0, dtype="float16",
    bm=128, bn=256, bk=64, stages=4, threads=256,
):  # fmt: skip
    out_height, out_width = ((side + 2 * pad - size) // stride + 1 for side in (height, width))
    pixels, patch = batch * out_height * out_width, size * size * channels

    @T.prim_func
    def main(
        Image: T.Tensor((batch, height, width, channels), dtype),
        Filters: T.Tensor((filters, size, size, channels), dtype),
        Out: T.Tensor((batch, out_height, out_width, filters), dtype),
    ):
        with T.Kernel(T.ceildiv(filters, bn), T.ceildiv(pixels, bm), threads=threads) as (col, row):
            patches = T.alloc_shared((bm, bk), dtype)
            weights = T.alloc_shared((bn, bk), dtype)
            total = T.alloc_fragment((bm, bn), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(patch, bk), num_stages=stages):
                T.im2col(Image, patches, row, step, size, stride, 1, pad)
                T.copy(T.reshape(Filters, (filters, patch))[col * bn, step * bk], weights)
                T.gemm(patches, weights, total, transpose_B=True)
            T.copy(total, T.reshape(Out, (pixels, filters))[row * bm, col * bn])

    return main


def reference(image, filters, stride, pad):
    """Computes in the tensors' own type."""
    return F.conv2d(image.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), None, stride, pad).permute(0, 2, 3, 1)


def check(device, batch=2, height=9, width=10, channels=24, count=40, size=3, stride=1, pad=1):
    image = torch.randn(batch, height, width, channels, device=device).half()
    filters = torch.randn(count, size, size, channels, device=device).half()
    result = convolution(*image.shape, count, size, stride, pad)(image, filters)
    expected = reference(image.float(), filters.float(), stride, pad)
    torch.testing.assert_close(result.float(), expected, rtol=2e-3, atol=2e-3)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
