"""The launch runtime on a real card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import add_into, gemm
from tilelang_core.errors import ArgumentError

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
