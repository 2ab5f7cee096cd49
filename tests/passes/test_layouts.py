"""Fragments stay in registers wherever a layout can serve all of their loops, and the report says when none can."""

import pytest
import torch

import tilelang
import tilelang.language as T

SHAPE = (4, 1024)


@T.macro
def row_by_row(x, y):
    for i in T.serial(4):
        for j in T.Parallel(1024):
            y[i, j] = x[i, j] * 2


@T.macro
def in_groups(x, y):
    for i, group, j in T.Parallel(4, 32, 32):
        y[i, group * 32 + j] = x[i, group * 32 + j] * 2


@T.macro
def in_pairs(x, y):
    for i, j in T.Parallel(4, 512):
        for half in T.serial(2):
            y[i, 2 * j + half] = x[i, 2 * j + half] * 2


@T.macro
def mirrored(x, y):
    for i, j in T.Parallel(*SHAPE):
        y[i, j] = x[i, j] + x[i, 1023 - j]


@pytest.mark.parametrize("body", [row_by_row, in_groups, in_pairs, mirrored])
def test_only_a_real_conflict_is_converted(body):
    @T.prim_func
    def main(X: T.Tensor(SHAPE, "float32"), Y: T.Tensor(SHAPE, "float32")):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_fragment(SHAPE, "float32"), T.alloc_fragment(SHAPE, "float32")
            T.copy(X, x)
            body(x, y)
            T.copy(y, Y)

    kernel, x = tilelang.compile(main, out_idx=-1, target="sim:sm_80"), torch.randn(SHAPE)
    assert torch.equal(kernel(x), x + (x.flip(1) if body is mirrored else x))
    assert any(remark.topic == "conversion" for remark in kernel.report) == (body is mirrored)


def test_a_row_that_a_loop_broadcasts_is_held_by_all_who_read_it():
    @T.prim_func
    def main(X: T.Tensor((4, 16), "float32"), Y: T.Tensor((4, 16), "float32")):
        with T.Kernel(1, threads=128):
            rows, sums = T.alloc_fragment((4, 16), "float32"), T.alloc_fragment((4, 16), "float32")
            T.copy(X, rows)
            for k in T.unroll(15):
                for i, j in T.Parallel(4, 16):
                    sums[i, j] += rows[i, k] * j
            T.copy(sums, Y)

    kernel, x = tilelang.compile(main, out_idx=-1, target="sim:sm_80"), torch.randint(9, (4, 16)).float()
    assert torch.equal(kernel(x), x[:, :15].sum(1, keepdim=True) * torch.arange(16))
    assert not any(remark.topic == "conversion" for remark in kernel.report)
