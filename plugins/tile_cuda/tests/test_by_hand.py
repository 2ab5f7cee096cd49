"""Kernels that are ordered by hand get the instructions that they name, and the simulator finds their mistakes."""

import dataclasses
import re

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.gemm_roles import gemm_roles
from tile_conformance.programs.by_hand import KERNELS, ring
from tilelang_core import ir
from tilelang_core.errors import KernelError, SimulationError, UnsupportedError

M, N, K = 128, 64, 320


def multiplies(program, target="sim:sm_90a"):
    a, b, c = torch.randint(-2, 3, (M, K)).half(), torch.randint(-2, 3, (N, K)).half(), torch.empty(M, N)
    tilelang.compile(program, target=target)(a, b, c)
    return torch.equal(c, a.float() @ b.float().T)


def changed(program, old, *new):
    (launch,) = program.launches
    body = ir.replace_statements(launch.body, {old: new})
    return dataclasses.replace(program, launches=(dataclasses.replace(launch, body=body),))


def mistakes(program):
    """The program without each wait or arrival, and with each parity flipped."""
    for stmt in ir.walk(program.launches[0].body):
        if isinstance(stmt, ir.Signal | ir.Await | ir.Wait | ir.ClusterBarrier):
            yield stmt, changed(program, stmt)
        if isinstance(stmt, ir.Await):
            yield stmt, changed(program, stmt, dataclasses.replace(stmt, phase=stmt.phase ^ 1))


@pytest.mark.parametrize(("name", "count"), [("ring", 8), ("gathering", 6), ("paired", 8)])
def test_every_mistake_is_caught_and_shown_with_two_lines(name, count):
    program = KERNELS[name](M, N, K)
    assert multiplies(program)
    wrong = list(mistakes(program))
    assert len(wrong) == count
    for stmt, mutant in wrong:
        with pytest.raises(SimulationError) as caught:
            multiplies(mutant)
            pytest.fail(f"nothing is said of `{stmt}`")
        assert str(caught.value).count("by_hand.py:") >= 2, str(caught.value)


@pytest.mark.parametrize("count", [64, 160])
def test_a_wrong_count_is_caught(count):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            box, full = T.alloc_shared(128, "int32"), T.alloc_barrier(count)
            with T.ws(0):
                T.barrier_wait(full, 0)
                T.copy(box, X)
            with T.ws(1):
                T.fill(box, 1)
                T.barrier_arrive(full)

    with pytest.raises(SimulationError, match=r"full\[0\].*of \d+ signals"):
        tilelang.compile(main, target="sim:sm_90a")(torch.zeros(128, dtype=torch.int32))


def test_the_example_gets_what_it_asks_for_and_no_more():
    kernel = tilelang.compile(gemm_roles.get_tir(4096, 4096, 4096), target="sm_90a")
    taken = {remark.instruction for remark in kernel.report if remark.code in ("instruction.copy", "instruction.gemm")}
    assert taken == {"tma.load", "tma.store", "wgmma.k16.f32.f16.f16"}
    assert [remark for remark in kernel.report if remark.topic == "warning"] == []
    assert {figures["spill_bytes"] for figures in kernel.resources.values()} == {0}
    source = kernel.get_kernel_source()
    assert re.findall(r"setmaxnreg\.(\w+)\S+ (\d+)", source) == [("dec", "24"), ("inc", "240")]
    assert re.findall(r"wgmma\.wait_group\S+ (\d)", source) == ["1", "0"]


def test_budgets_that_would_hang_are_ignored():
    @T.prim_func
    def main(X: T.Tensor((384,), "int32")):
        with T.Kernel(1, threads=384):
            T.alloc_barrier(1)
            with T.ws(0, 1):
                T.inc_max_nreg(240)
            with T.ws(2):
                T.dec_max_nreg(40)
            T.fill(X, 1)

    kernel = tilelang.compile(main, target="sm_90a")
    assert "setmaxnreg" not in kernel.get_kernel_source()
    assert "schedule.no_budgets" in [remark.code for remark in kernel.report]


def test_a_thread_may_skip_its_own_share_of_a_loop():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Scale: T.Tensor((64,), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            T.alloc_barrier(1)
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            scale, moved = T.alloc_fragment(64, "float32"), T.alloc_var("int32")
            T.copy(A, a)
            T.gemm(a, a, total)
            T.copy(Scale, scale)
            for i in T.Parallel(64):
                if scale[i] != 1:
                    moved = 1
            if moved == 1:
                for i, j in T.Parallel(64, 64):
                    total[i, j] *= scale[i]
            T.copy(total, C)

    a, scale = torch.randint(-2, 3, (64, 64)).float(), torch.ones(64)
    scale[5], scale[40] = 2, -1
    for target in ("reference", "sim:sm_90a"):
        tilelang.compile(main, target=target)(a.half(), scale, c := torch.empty(64, 64))
        assert torch.equal(c, a @ a * scale[:, None])


def test_a_tensor_that_tma_and_threads_share_is_read_afresh_and_fenced():
    """A card read such a tensor ahead of the wait, when it was declared constant."""

    @T.prim_func
    def main(X: T.Tensor((32, 64), "float32"), Kept: T.Tensor((32, 64), "float32"), Y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, done = T.alloc_shared((32, 64), "float32"), T.alloc_barrier(128)
            T.copy(X, tile)
            T.copy(tile, Kept)
            T.barrier_arrive(done)
            T.barrier_wait(done, 0)
            for i, j in T.Parallel(32, 64):
                Y[i, j] = Kept[31 - i, j]
            T.sync_threads()
            T.copy(tile[0:8, :], Y[0:8, :])

    source = tilelang.compile(main, target="sm_90a").get_kernel_source()
    assert "    float* Kept," in source
    assert re.findall(r"^ +(fence_tensors|tma_store_2d)\(", source, re.MULTILINE) == [
        "tma_store_2d",
        "fence_tensors",
        "tma_store_2d",
    ]


def test_only_hopper_and_later_launch_dependently():
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            T.pdl_sync()
            T.copy(X, Y)
            T.pdl_trigger()

    source = tilelang.compile(main, target="sm_90a").get_kernel_source()
    assert re.findall(r"griddepcontrol\.(\w+)", source) == ["wait", "launch_dependents"]
    assert "griddepcontrol" not in tilelang.compile(main, target="sm_80").get_kernel_source()


def test_a_kernel_ordered_by_hand_awaits_the_launch_where_it_says():
    @T.prim_func
    def main(W: T.Tensor((128,), "int32"), X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            weights, full = T.alloc_shared(128, "int32"), T.alloc_barrier(128)
            T.tma_copy(W, weights, barrier=full)
            T.barrier_arrive(full)
            T.pdl_sync()
            T.barrier_wait(full, 0)
            for i in T.Parallel(128):
                Y[i] = X[i] * weights[i]

    w, x = torch.randint(99, (2, 128), dtype=torch.int32)
    for target in ("reference", "sim:sm_80", "host:sm_90a"):
        kernel = tilelang.compile(main, out_idx=2, target=target)
        assert torch.equal(kernel(w, x), w * x)
    body = kernel.get_kernel_source().partition("__global__")[2]
    assert re.findall(r"tma_load|griddepcontrol\.wait|X\[", body) == ["tma_load", "griddepcontrol.wait", "X["]


@pytest.mark.parametrize("target", ["sim:sm_75", "sim:sm_80", "sim:sm_120", "sim:sm_120a"])
def test_other_generations_take_a_slower_route(target):
    assert multiplies(ring(M, N, K), target)


def test_a_chip_without_clusters_says_so():
    with pytest.raises(UnsupportedError, match="sm_80 has no clusters"):
        tilelang.compile(KERNELS["paired"](M, N, K), target="sm_80")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda X, x, full: T.tma_copy(X, x), "needs a barrier"),
        (lambda X, x, full: T.tma_copy(x, X, barrier=full), "a store takes none"),
        (lambda X, x, full: T.tma_copy(X, x, barrier=x), "x is not a barrier"),
        (lambda X, x, full: T.tma_copy(X, x, barrier=full, cluster_mask=3), "outside a cluster of 1"),
        (lambda X, x, full: T.tma_copy(X[0:4, :], x, barrier=full), "constant shape"),
        (lambda X, x, full: T.barrier_wait(full[2], 0), "no barrier 2"),
        (lambda X, x, full: T.alloc_barrier(0), "cannot wait for"),
        (lambda X, x, full: T.set_max_nreg(100, 1), "cannot have 100 registers"),
        (lambda X, x, full: T.ws(1).__enter__(), "does not have the groups"),
    ],
)
def test_bad_operands_are_refused_at_their_line(mistake, cause):
    with pytest.raises(KernelError, match=cause) as caught:

        @T.prim_func
        def main(X: T.Tensor((8, 64), "float16")):
            with T.Kernel(1):
                x = T.alloc_shared((8, 64), "float16")
                mistake(X, x, T.alloc_barrier([1, 1]))

    assert caught.value.span.file == __file__
