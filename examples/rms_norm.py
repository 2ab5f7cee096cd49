"""RMSNorm. A row stays in registers between its sum and its scaling, so memory is read once."""

import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def rms_norm(M, N, dtype="float16", eps=1e-6, bm=1, threads=256):
    @T.prim_func
    def main(X: T.Tensor((M, N), dtype), Gain: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as tile:
            x, square = (T.alloc_fragment((bm, N), "float32") for _ in range(2))
            total = T.alloc_fragment((bm,), "float32")
            T.copy(X[tile * bm, 0], x)
            for i, j in T.Parallel(bm, N):
                square[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(square, total, dim=1)
            for i, j in T.Parallel(bm, N):
                Y[tile * bm + i, j] = x[i, j] * T.rsqrt(total[i] / N + eps) * Gain[j]

    return main


def reference(x, gain):
    """Computes in the tensors' own type."""
    return F.rms_norm(x, gain.shape, gain, eps=1e-6)


def check(device, M=5, N=1000):
    x, gain = (torch.randn(shape, device=device).half() for shape in ((M, N), (N,)))
    result = rms_norm(M, N)(x, gain)
    torch.testing.assert_close(result.float(), reference(x.float(), gain.float()), rtol=2e-3, atol=1e-4)


if __name__ == "__main__":
    check(tilelang.utils.device.get_current_device())
    print("The result matches torch's.")
