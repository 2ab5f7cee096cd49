"""A result that is stored under a mask leaves as whole rows wherever it can, and the mask still holds."""

import pytest
import torch

import tilelang
import tilelang.language as T


@pytest.mark.parametrize("rows", [0, 63, 64, 65, 150, 192])
def test_only_the_rows_under_the_mask_are_written(rows):
    @T.prim_func
    def main(A: T.Tensor((192, 64), "float16"), C: T.Tensor((192, 64), "float16"), count: T.int32):
        with T.Kernel(3) as tile:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(A[tile * 64, 0], a)
            T.copy(A[0, 0], b)
            T.gemm(a, b, total, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if tile * 64 + i < count:
                    C[tile * 64 + i, j] = total[i, j]

    kernel = tilelang.compile(main, target="sim:sm_90a")
    a, c = torch.randint(-2, 3, (192, 64)).half(), torch.full((192, 64), 999.0).half()
    kernel(a, c, rows)
    assert torch.equal(c[:rows], a[:rows] @ a[:64]) and (c[rows:] == 999).all()
    assert "tma.store" in {remark.instruction for remark in kernel.report}
