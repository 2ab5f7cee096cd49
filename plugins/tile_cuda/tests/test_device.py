"""The launch runtime on a real card."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import add_into, gemm
from tests.runtime.released import kernels as released
from tile_cuda import first_contact
from tilelang.autotuner import AutoTuner
from tilelang_core.errors import ArgumentError, TileLangWarning
from tilelang_core.plugin import targets
from tilelang_core.runtime.self_check import kernels, verdicts

pytestmark = pytest.mark.skipif(not (torch.version.cuda and torch.cuda.is_available()), reason="needs an NVIDIA GPU")


def test_work_is_queued_on_the_current_stream():
    kernel, stream = add_into(4096), torch.cuda.Stream()
    a, c = torch.zeros(2, 4096, device="cuda").unbind()
    kernel(a, a, c)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        a.fill_(1)
        kernel(a, a, c)
    torch.cuda.synchronize()
    assert c.eq(2).all()


def test_a_launch_can_be_captured_in_a_graph():
    kernel, graph = gemm(256, 256, 128, bm=64, bn=128, threads=128), torch.cuda.CUDAGraph()
    a, b = torch.ones(256, 128, device="cuda").half(), torch.ones(128, 256, device="cuda").half()
    kernel(a, b)
    with torch.cuda.graph(graph):
        c = kernel(a, b)
    a.fill_(2)
    graph.replay()
    assert c.eq(256).all()


def test_threads_launch_one_kernel_at_once():
    kernel = add_into(4096)
    steps = [torch.full((4096,), float(number), device="cuda") for number in range(4)]
    totals = [torch.zeros(2, 4096, device="cuda") for _ in steps]

    def count(step, total):
        for turn in range(200):
            kernel(total[turn % 2], step, total[1 - turn % 2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, steps, totals))
    assert [total[0].unique().tolist() for total in totals] == [[0], [200], [400], [600]]


def test_a_misaligned_view_takes_the_general_variant():
    a, c = torch.arange(4100.0, device="cuda"), torch.zeros(4100, device="cuda")
    add_into(4096)(a[1:4097], a[2:4098], c[3:4099])
    assert c[3:4099].equal(a[1:4097] + a[2:4098]) and c[:3].sum() + c[-1] == 0


def test_a_cpu_tensor_is_refused():
    on_card = torch.zeros(4096, device="cuda")
    with pytest.raises(ArgumentError, match="B is on cpu"):
        add_into(4096)(on_card, on_card.cpu(), on_card)


def test_scalars_arrive_and_an_empty_grid_does_nothing():
    rows = T.dynamic("rows")

    @T.prim_func
    def total(small: T.int8, half: T.bfloat16, wide: T.int64, single: T.float32, Out: T.Tensor((rows,), "float64")):
        with T.Kernel(rows, threads=1) as row:
            Out[row] = T.float64(small) + T.float64(half) + T.float64(wide) + T.float64(single)

    kernel, out = tilelang.compile(total), torch.zeros(3, dtype=torch.float64, device="cuda")
    kernel(-3, 1.5, 2**40, 0.25, out[:2])
    kernel(0, 0, 0, 0, out[:0])
    assert out.tolist() == [2**40 - 1.25] * 2 + [0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_need_not_be_current():
    a, c = torch.ones(2, 4096, device="cuda:1").unbind()
    add_into(4096)(a, a, c)
    assert c.eq(2).all() and torch.cuda.current_device() == 0


def test_the_profilers_backends_agree():
    profiler = add_into(2**24).get_profiler()
    times = [profiler.do_bench(warmup=2, rep=5, backend=name) for name in ("event", "cupti", "cudagraph", "wall")]
    assert 0 < min(times) <= max(times) < 3 * min(times)


def test_a_launch_finds_its_context_when_another_is_current():
    """Another context of the same card stands in for another card's."""
    from cuda.bindings import driver

    from tile_cuda.driver import call

    kernel, (a, c) = add_into(4096), torch.zeros(2, 4096, device="cuda").unbind()
    kernel(a, a, c)
    card = call(driver.cuDeviceGet, 0)
    other = call(driver.cuCtxCreate, *[None] * (driver.CUDA_VERSION >= 13000), 0, card)
    try:
        call(driver.cuCtxPopCurrent)
        torch.cuda._sleep(200_000_000)  # A launch in the other context would overtake this.
        a.fill_(1)
        call(driver.cuCtxPushCurrent, other)
        kernel(a, a, c)
        assert int(call(driver.cuCtxPopCurrent)) == int(other)
        assert c.eq(2).all()
    finally:
        call(driver.cuCtxDestroy, other)


def test_a_first_call_may_come_during_capture():
    kernel, graph = add_into(1234), torch.cuda.CUDAGraph()
    a, c = torch.ones(2, 1234, device="cuda").unbind()
    with torch.cuda.graph(graph):
        kernel(a, a, c)
    a.fill_(3)
    graph.replay()
    assert c.eq(6).all() and c._version > 0


def check_product(kernel):
    calls, b = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.randn(64, 16, device="cuda").half()
    for offset in (0, 1):
        a = torch.randn(200 * 64 + offset, device="cuda").half()[offset:].view(200, 64)
        torch.testing.assert_close(kernel(a, b, 0.5, calls), 0.5 * a.float() @ b.float(), rtol=1e-2, atol=1e-2)
    assert calls.item() == 2


def test_an_exported_kernel_runs(tmp_path):
    tilelang.compile(released.scaled_product(), out_idx=-1).export(tmp_path / "product.tilelang")
    check_product(tilelang.load(tmp_path / "product.tilelang"))


@pytest.mark.parametrize("path", sorted(Path(released.__file__).parent.glob("*-sm_90a.tilelang")))
def test_released_bundles_run(path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    check_product(tilelang.load(path))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_orders_writes_and_replays_graphs(mode):
    def model(x, w):
        total = torch.empty(256 * 256, device="cuda")
        product = gemm(256, 256, 128, bm=64, bn=128, threads=128)(x.t().contiguous(), w + 1).float().flatten()
        add_into(256 * 256)(product, product, total)
        return total - 1

    torch.compiler.reset()
    fast = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(4):
        x, w = torch.randint(-2, 3, (2, 128, 256), device="cuda").half()
        assert fast(x, w).equal(2 * (x.t().float() @ (w + 1).float()).flatten() - 1)


def test_a_kernel_that_faults_or_hangs_the_card_costs_only_its_trial():
    def program(mishap):
        size = 2**20 if mishap == "too large" else 32

        @T.prim_func
        def main(X: T.Tensor((size,), "int32"), Y: T.Tensor((size,), "int32")):
            with T.Kernel(1, threads=32):
                staged = T.alloc_shared((size,), "int32")
                T.copy(X, staged)
                if mishap == "crashed":
                    T.device_assert(X[0] > 100)
                if mishap == "hung":
                    for _ in T.serial(2 * 10**8):  # A minute or so: a tuner that fails leaves the card usable.
                        if T.atomic_add(Y[0], 0, return_prev=True) == 123456789:
                            T.loop_break()
                for i in T.Parallel(size):
                    Y[i] = staged[size - 1 - i] + (5 if mishap == "wrong" else 0)

        return main

    mishaps = ("too large", "crashed", "wrong", "hung", "timed")
    tuner = AutoTuner(program, [{"mishap": mishap} for mishap in mishaps]).set_compile_args(out_idx=-1)
    result = tuner.run(warmup=1, rep=2, timeout=3, ref_prog=lambda x: x.flip(0))
    assert {trial.config["mishap"]: trial.status for trial in result.trials} == {name: name for name in mishaps}
    x = torch.arange(32, dtype=torch.int32, device="cuda")
    assert result.kernel(x).equal(x.flip(0))


def test_the_self_check_passes_and_a_failure_falls_back(monkeypatch, tmp_path):
    """This card stands in for an untried one."""
    target = targets.parse("cuda")
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv(verdicts.SKIP_VARIABLE, raising=False)
    monkeypatch.setattr(first_contact, "_PROVEN_KIN", {target.arch: "compute_75"})
    assert verdicts.check_again(target) == verdicts.Verdict() and verdicts.trusted(target) == target

    right = kernels.CASES["attention"]
    monkeypatch.setattr(
        kernels, "CASES", {"attention": lambda rows: right(rows)._replace(expected=torch.ones(rows, 64))}
    )
    assert "wrong" in verdicts.check_again(target).failure
    with pytest.warns(TileLangWarning, match="compute_75"):
        kernel = tilelang.compile(gemm.get_tir(256, 256, 128, bm=64, bn=128, threads=128), out_idx=-1)
    verdicts._remembered.cache_clear()
    ones = torch.ones(256, 128, device="cuda").half()
    assert kernel.target.arch == "compute_75" and kernel(ones, ones.T.contiguous()).eq(128).all()
