"""Which GEMMs are recut or split. The conformance suite checks that their results stay the same."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import gemm

CHANGES = {"schedule.recut", "schedule.swapped", "schedule.split_sum"}


def changes(program, target="sim:sm_90a", **options):
    report = tilelang.compile(program, target=target, **options).report
    return {remark.code.removeprefix("schedule.") for remark in report if remark.code in CHANGES}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((4096, 4096, 4096), set()),
        ((777, 4096, 4096), {"recut", "swapped"}),
        ((256, 256, 16384), {"recut", "swapped", "split_sum"}),
        (tuple(map(T.dynamic, "mnk")), {"split_sum"}),
    ],
)
def test_only_tiles_that_leave_cores_idle_change(sizes, expected):
    assert changes(gemm.get_tir(*sizes, stages=4)) == expected


def test_a_small_tile_is_judged_by_the_stages_that_it_would_get():
    program = gemm.get_tir(4096, 4096, 4096, bm=128, bn=128, bk=32, stages=3, threads=128)
    report = tilelang.compile(program, target="sim:sm_90a").report
    assert any("128×256×64, with 256 threads and 4 stages" in remark.text for remark in report)


def test_a_split_loop_of_unknown_length_is_not_serialised(recwarn):
    tilelang.compile(gemm.get_tir(T.dynamic("m"), 512, 4096, stages=4), target="sm_90a")
    assert not recwarn


def test_tiles_stay_where_asked_and_where_rates_are_only_nominal():
    program = gemm.get_tir(8, 256, 4096, bm=64, bn=64, threads=128)
    assert not changes(program, pass_configs={tilelang.PassConfigKey.TL_KEEP_TILES: True})
    assert not changes(program, "sim:sm_80")


def test_a_loop_whose_length_may_wrap_is_not_split_by_the_launcher():
    def program(steps):
        @T.prim_func
        def main(A: T.Tensor((64, 4096), "float16"), C: T.Tensor((64, 64), "float32"), n: T.int32):
            with T.Kernel(1):
                a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                T.clear(total)
                for step in T.Pipelined(steps(n), num_stages=2):
                    T.copy(A[0, step * 64], a)
                    T.gemm(a, a, total, transpose_B=True)
                T.copy(total, C)

        return main

    assert changes(program(lambda n: n)) == {"split_sum"}
    assert not changes(program(lambda n: n * 3))


def test_a_block_that_keeps_its_tile_may_still_get_more_threads():
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float64"), B: T.Tensor((128, 32), "float64"), C: T.Tensor((128, 128), "float64")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 32), "float64"), T.alloc_shared((128, 32), "float64")
            total = T.alloc_fragment((128, 128), "float64")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, total, transpose_B=True, clear_accum=True)
            T.copy(total, C)

    kernel = tilelang.compile(main, -1, target="sim:sm_90a")
    a, b = (torch.randint(-2, 3, (128, 32)).double() for _ in "ab")
    assert torch.equal(kernel(a, b), a @ b.T)
    assert "fit.more_threads" in {remark.code for remark in kernel.report}


@pytest.mark.parametrize(
    "start", ["in place", pytest.param("bias", marks=pytest.mark.slow), "cleared again", "changed"]
)
def test_a_sum_that_starts_from_a_value_is_shared_too(start):
    m, n, k = 24, 40, 4096

    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(1, 1) as (column, row):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            if start == "bias":
                for i, j in T.Parallel(64, 64):
                    total[i, j] = B[0, column * 64 + j]
            elif start == "changed":
                T.copy(B[0, 0], b)
                T.copy(b, total)
            else:
                T.copy(C[row * 64, column * 64], total)
            for step in T.Pipelined(k // 64, num_stages=2):
                T.copy(A[row * 64, step * 64], a)
                T.copy(B[step * 64, column * 64], b)
                T.gemm(a, b, total, clear_accum=start == "cleared again" and step == 0)
            T.copy(total, C[row * 64, column * 64])

    kernel = tilelang.compile(main, target="sim:sm_90a")
    a, b, c = (torch.randint(-2, 3, shape).float() for shape in ((m, k), (k, n), (m, n)))
    expected = a @ b + {"in place": c, "bias": b[0], "cleared again": 0, "changed": b[:m]}[start]
    kernel(a.half(), b.half(), c)
    assert torch.equal(c, expected)
    assert ("schedule.split_sum" in {remark.code for remark in kernel.report}) == (start in ("in place", "bias"))
