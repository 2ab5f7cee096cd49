"""A whole warp reduces integers with one instruction."""

import pytest
import torch

import tilelang
import tilelang.language as T


@pytest.mark.parametrize(
    ("dtype", "columns", "count"),
    [("int32", 128, 2), ("uint32", 128, 2), pytest.param("int32", 8, 0, marks=pytest.mark.slow)],
)
def test_only_whole_warps_take_it(dtype, columns, count):
    @T.prim_func
    def main(X: T.Tensor((4, columns), dtype), Y: T.Tensor((2, 4), dtype)):
        with T.Kernel(1, threads=32 if columns == 8 else 128):
            x = T.alloc_fragment((4, columns), dtype)
            T.copy(X, x)
            T.reduce_min(x, Y[0, :])
            T.reduce_max(x, Y[1, :])

    x = torch.randint(-(2**31), 2**31, (4, columns)).to(getattr(torch, dtype))
    got = tilelang.compile(main, out_idx=1, target="sim:sm_90a")(x)
    assert torch.equal(got.long(), torch.stack([x.long().amin(1), x.long().amax(1)]))
    assert tilelang.compile(main, target="sm_90a").get_kernel_source().count("redux.sync") == count


@pytest.mark.parametrize("distances", [(16, 8, 4, 2, 1), (1, 2, 8, 16)])
def test_sums_that_go_together_keep_their_bits(distances):
    @T.prim_func
    def main(X: T.Tensor((64, 13), "float32"), Y: T.Tensor((64, 13), "float32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            sums = T.alloc_local((13,), "float32")
            for i in T.unroll(13):
                sums[i] = X[thread, i]
            for i in T.unroll(13):
                for distance in distances:
                    sums[i] += T.shfl_xor(sums[i], distance)
            for i in T.unroll(13):
                Y[thread, i] = sums[i]

    x = expected = torch.randn(64, 13)
    for distance in distances:
        expected = expected + expected[torch.arange(64) ^ distance]
    assert torch.equal(tilelang.compile(main, out_idx=1, target="sim:sm_90a")(x), expected)
    assert tilelang.compile(main, target="sm_90a").get_kernel_source().count("__shfl_sync") == 12
