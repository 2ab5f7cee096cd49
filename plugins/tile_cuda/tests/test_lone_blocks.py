"""A block that has a core to itself spends the core's registers, memory and threads on hiding its own waits."""

import re

import pytest
import torch

import tilelang
import tilelang.language as T
from tile_cuda import launch_bounds, rates

STEPS = T.dynamic("steps")


@pytest.fixture(autouse=True)
def small_card(monkeypatch):
    monkeypatch.setattr(rates, "_HOPPER", rates._HOPPER.model_copy(update={"cores": 2}))


def simulated(program):
    return tilelang.compile(program, out_idx=-1, target="sim:sm_90a")


def counts(kernel, code):
    return [remark.count for remark in kernel.report if remark.code == code]


def reversed_sums(blocks, stages):
    @T.prim_func
    def main(X: T.Tensor((blocks, STEPS, 256), "float32"), Y: T.Tensor((blocks, 256), "float32")):
        with T.Kernel(blocks, threads=64) as block:
            tile = T.alloc_shared((256,), "float32")
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for k in T.serial(STEPS, annotations={"num_stages": stages}):
                T.copy(X[block, k, :], tile)
                for j in T.Parallel(256):
                    total[j] += tile[255 - j] * X[block, k + 1, 0]
            T.copy(total, Y[block, :])

    return main


@pytest.mark.parametrize(
    ("blocks", "stages", "code", "is_changed"),
    [(2, 0, "schedule.early_loads", True), (2, 2, "schedule.more_stages", True), (3, 0, "schedule.early_loads", False)],
)
def test_loads_run_further_ahead(blocks, stages, code, is_changed):
    kernel = simulated(reversed_sums(blocks, stages))
    assert bool(counts(kernel, code)) == is_changed
    for steps in (1, 10):
        x = torch.randint(0, 9, (blocks, steps, 256)).float()
        assert torch.equal(kernel(x), (x[:, :-1].flip(2) * x[:, 1:, :1]).sum(1))


def test_what_the_loop_stores_is_not_loaded_early():
    @T.prim_func
    def main(X: T.Tensor((2, 5, 64), "float32")):
        with T.Kernel(2, threads=64) as block:
            for k in T.serial(4):
                for j in T.Parallel(64):
                    X[block, k + 1, j] = X[block, k, 63 - j] + 1

    x = torch.zeros(2, 5, 64)
    tilelang.compile(main, target="sim:sm_90a")(x)
    assert torch.equal(x, torch.arange(5.0)[:, None].expand(2, 5, 64))


def test_a_large_gather_gets_more_threads():
    @T.prim_func
    def main(X: T.Tensor((1024,), "float16"), Y: T.Tensor((2, 128, 128), "float16")):
        with T.Kernel(2, threads=128) as block:
            for i, j in T.Parallel(128, 128):
                Y[block, i, j] = X[j * 5 + i + block]

    kernel, x = simulated(main), torch.randn(1024).half()
    assert counts(kernel, "fit.more_threads") == [256]
    assert torch.equal(kernel(x), x.as_strided((2, 128, 128), (1, 1, 5)))


def test_a_kernel_that_spills_is_offered_more_registers():
    source = "".join(f"__launch_bounds__({launch_bounds.offer(256)}) {name}() {{}}" for name in "abc")
    spills = {"a": {"spill_bytes": 0}, "b": {"spill_bytes": 4}, "c": {"spill_bytes": 2000}}
    assert re.findall(r"256, (\d)", launch_bounds.relaxed(source, spills)) == ["4", "3", "1"]


@pytest.mark.parametrize(("blocks", "load"), [(2, "tma.load"), (8, "cp.async")])
def test_short_loops_in_a_row_have_stages_only_where_blocks_are_few(blocks, load):
    @T.prim_func
    def main(X: T.Tensor((blocks, 4, 64, 64), "float16"), Y: T.Tensor((blocks, 64, 64), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            first, second = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[block, k, :, :], first)
                T.gemm(first, first, total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[block, k + 2, :, :], second)
                T.gemm(second, second, total)
            T.copy(total, Y[block, :, :])

    kernel, x = simulated(main), torch.randint(-2, 3, (blocks, 4, 64, 64)).half()
    assert torch.equal(kernel(x), (x.float() @ x.float()).sum(1))
    assert {each.instruction for each in kernel.report if each.code == "instruction.copy" and "X" in each.buffers} == {
        load
    }
