"""Fragments stay in registers wherever a layout can serve all of their loops, and the report says when none can."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import KernelError, TileLangWarning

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


def test_collective_work_needs_a_range_of_threads():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() % 2 == 0:
                T.clear(X)

    with pytest.raises(KernelError, match="contiguous range") as caught:
        tilelang.compile(main, target="sim:sm_80")
    assert "% 2 == 0" in caught.value.span.text


def test_a_conflict_where_no_barrier_can_go_is_a_warning():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            seen, thread = T.alloc_shared((64,), "int32"), T.get_thread_binding()
            if X[thread] > 0:
                seen[thread] = 1
                X[thread] = seen[63 - thread]

    with pytest.warns(TileLangWarning, match="may conflict over seen"):
        tilelang.compile(main, target="sim:sm_80")
