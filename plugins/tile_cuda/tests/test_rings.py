"""Rings of tiles that TMA fills: shared by loops that follow one another, and never out of phase."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import attention, gemm

SQUARE = T.Tensor((256, 256), "float16")


def operands():
    torch.manual_seed(0)
    return torch.randint(-2, 3, (2, 256, 256)).half()


@pytest.mark.parametrize("first", [0, 1, 3])
def test_loops_in_a_row_keep_all_their_stages(first):
    @T.prim_func
    def main(A: SQUARE, B: SQUARE, split: T.int32, C: T.Tensor((128, 256), "float32")):
        with T.Kernel(1, threads=256):
            total = T.alloc_fragment((128, 256), "float32")
            for start, stop in [(0, split), (split, 4)]:
                a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 256), "float16")
                for k in T.Pipelined(start, stop, num_stages=3):
                    T.copy(A[0, k * 64], a)
                    T.copy(B[k * 64, 0], b)
                    T.gemm(a, b, total)
            T.copy(total, C)

    kernel, (a, b) = tilelang.compile(main, out_idx=-1, target="sim:sm_90a"), operands()
    assert not [remark for remark in kernel.report if remark.code == "fit.fewer_stages"]
    assert 3 in slots_of(kernel)
    assert torch.equal(kernel(a, b, first), a[:128].float() @ b.float())


@pytest.mark.parametrize("again", ["beside", "in a loop", "in some steps"])
def test_a_tile_that_is_loaded_again_within_a_step(again):
    @T.prim_func
    def main(A: SQUARE, B: SQUARE, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, total)
                for part in T.serial(1, 3) if again == "in a loop" else [1]:
                    if again != "in some steps" or k % 3 == 0:
                        T.copy(A[part * 64, k * 32], a)
                        T.gemm(a, b, total)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[192, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, total)
            T.copy(total, C)

    a, b = operands()
    parts = a.float().view(4, 64, 256).clone()
    parts[2] *= again == "in a loop"
    parts[1] *= (torch.arange(256) // 32 % 3 == 0) | (again != "in some steps")
    assert torch.equal(tilelang.compile(main, out_idx=-1, target="sim:sm_90a")(a, b), parts.sum(0) @ b[:, :64].float())


def slots_of(kernel):
    return {remark.count for remark in kernel.report if remark.code == "schedule.loaded_ahead"}


@pytest.mark.parametrize(
    ("depth", "tile", "asked", "given"),
    [
        (1024, (128, 128, 32), 3, 8),
        (1024, (128, 128, 64), 1, 4),
        (1024, (128, 128, 64), 5, 5),
        (1024, (128, 256, 64), 2, 3),  # a fourth would not fit beside the result
        (128, (128, 128, 32), 3, 3),
    ],
)
def test_a_shallow_ring_is_deepened_where_that_costs_nothing_else(depth, tile, asked, given):
    program = gemm.get_tir(128, 256, depth, bm=tile[0], bn=tile[1], bk=tile[2], stages=asked)
    kernel = tilelang.compile(program, -1, target="sim:sm_90a", pass_configs={"tl.keep_tiles": True})
    assert slots_of(kernel) == {given} and not [remark for remark in kernel.report if remark.topic == "fit"]
    a, b = torch.randint(-1, 2, (128, depth)).half(), torch.randint(-1, 2, (depth, 256)).half()
    assert torch.equal(kernel(a, b), a @ b)


def test_other_loops_keep_the_stages_that_they_ask_for():
    assert slots_of(tilelang.compile(attention.get_tir(1, 1, 4096, 64, False), target="sim:sm_90a")) == {2}
    assert slots_of(tilelang.compile(gemm.get_tir(128, 256, 1024, bk=32), target="sim:sm_80")) == {3}


@pytest.mark.parametrize(("waits", "slots"), [(False, 4), (True, 2)])
def test_blocks_that_wait_for_one_another_keep_their_small_rings(waits, slots):
    @T.prim_func
    def main(A: SQUARE, Done: T.Tensor((1,), "int32"), C: T.Tensor((256, 64), "float32")):
        with T.Kernel(4, threads=128) as row:
            a, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[row * 64, k * 32], a)
                T.gemm(a, a, total, transpose_B=True, clear_accum=k == 0)
            T.copy(total, C[row * 64, 0])
            if waits:
                while T.atomic_load(Done[0], memory_order="acquire") < row:
                    pass

    assert slots_of(tilelang.compile(main, target="sim:sm_90a")) == {slots}
