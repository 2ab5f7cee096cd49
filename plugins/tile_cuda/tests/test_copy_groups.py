"""`T.async_copy` in kernels that place their own waits and barriers."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import TileLangError

BY_HAND = {tilelang.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


def column_sums(rows, width, pending=1):
    @T.prim_func
    def main(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            staged = T.alloc_shared((2, 256), "float32")
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            T.async_copy(X[0, 0], staged[0, :])
            for row in T.serial(rows):
                T.async_copy(X[row + 1, 0], staged[(row + 1) % 2, :])
                T.ptx_wait_group(pending)
                T.sync_threads()
                for j in T.Parallel(256):
                    total[j] += staged[row % 2, 255 - j]
                T.sync_threads()
            T.copy(total, Y)

    return main


@pytest.mark.parametrize("width", [256, 200, 201])
@pytest.mark.parametrize("target", ["reference", "sim:sm_75", "sim:sm_90a", *["cuda"] * torch.cuda.is_available()])
def test_a_pipeline_by_hand_is_right(target, width):
    x = torch.randint(99, (5, width), device="cuda" if target == "cuda" else "cpu").float()
    sums = tilelang.compile(column_sums(5, width), -1, target=target, pass_configs=BY_HAND)(x)
    assert sums.flip(0).tolist() == x.sum(0).tolist() + [0] * (256 - width)


def test_the_copies_run_ahead_until_the_authors_wait():
    kernel = tilelang.compile(column_sums(5, 256), target="sm_80", pass_configs=BY_HAND)
    assert {remark.instruction for remark in kernel.report if remark.topic == "instruction"} == {"cp.async"}
    source = kernel.get_kernel_source()
    assert source.count("cp.async.commit_group") == 2 and source.count("cp.async.wait_group") == 1
    assert "cp.async.cg" in source and "cp.async.wait_group 1" in source


def test_a_wait_that_leaves_too_much_is_caught_unless_the_compiler_waits():
    program, x = column_sums(5, 256, pending=2), torch.ones(5, 256)
    assert tilelang.compile(program, -1, target="sim:sm_80")(x).eq(5).all()
    with pytest.raises(TileLangError, match="staged"):
        tilelang.compile(program, -1, target="sim:sm_80", pass_configs=BY_HAND)(x)
