"""These read the saved trace, as Perfetto does."""

import collections
import itertools
import json
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.gemm_roles import gemm_roles
from examples.plain_kernels import gemm
from tilelang_core.errors import ArgumentError, UnsupportedError

ON_CARD = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="it needs a Hopper card"
)
TARGETS = ["sim:sm_90a", pytest.param("host:sm_90a", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_CARD)]
STEPS = 6


class Trace:
    def __init__(self, path):
        events = json.loads(Path(path).read_text())["traceEvents"]
        self.blocks = [event["args"]["name"] for event in events if event["name"] == "process_name"]
        self.names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
        self.slices = collections.defaultdict(list)
        ends = collections.defaultdict(dict)
        for event in events:
            if event["ph"] == "X":
                self.slices[event["tid"]].append(event)
            elif event["ph"] in "sf":
                ends[event["id"]][event["ph"]] = event
        self.arrows = [(pair["s"], pair["f"]) for pair in ends.values()]
        for slices in self.slices.values():
            for one, following in itertools.pairwise(slices):
                assert one["dur"] >= 0 and one["ts"] + one["dur"] == pytest.approx(following["ts"])
        assert all(start["ts"] <= finish["ts"] for start, finish in self.arrows)

    def of(self, name):
        return next(self.slices[tid] for tid, own in self.names.items() if own == name)

    def hand_overs(self, channel, receiver):
        """For each wait of the warp: the role that ended it, and which of its signals did."""
        for start, finish in self.arrows:
            if start["name"] == channel and self.names[finish["tid"]] == receiver:
                signals = [each["ts"] for each in self.slices[start["tid"]] if each["name"] == f"signals {channel}"]
                yield self.names[start["tid"]].split(",")[0], signals.index(start["ts"])


def traced(timeline, folder):
    timeline.save(folder / "new" / "trace.json")
    return Trace(folder / "new" / "trace.json")


def product(factory, target, folder, **tiles):
    kernel = tilelang.compile(
        factory.get_tir(128, 128, 64 * STEPS, bn=128, **tiles),
        factory.out_idx,
        target=target,
        pass_configs={"tl.keep_tiles": True},
    )
    a, b = torch.randn(2, 128, 64 * STEPS, device="cuda" if target == "cuda" else "cpu").half()
    timeline = kernel.timeline(a, b.T.contiguous(), blocks=1)
    torch.testing.assert_close(timeline.results.float(), a.float() @ b.float().T, rtol=5e-3, atol=5e-2)
    return traced(timeline, folder)


@pytest.mark.parametrize("target", TARGETS)
def test_the_compilers_roles_wait_for_one_another(target, tmp_path):
    trace = product(gemm, target, tmp_path)
    (ready,) = {start["name"] for start, _ in trace.arrows if start["name"].endswith("_ready")}
    loads = list(trace.hand_overs(ready, "main, warp 0"))
    assert loads and loads == [("producer", step) for step in range(len(loads))]
    assert sum("T.gemm(" in each["name"] for each in trace.of("main, warp 0")) == len(loads)
    assert not any("T.gemm(" in each["name"] for each in trace.of("producer, warp 8"))


@pytest.mark.parametrize("target", TARGETS)
def test_an_authors_roles_wait_for_one_another(target, tmp_path):
    trace = product(gemm_roles, target, tmp_path, stages=3)
    loader, multiplier = "threads 256 to 383", "threads 0 to 255"
    assert list(trace.hand_overs("full", f"{multiplier}, warp 5")) == [(loader, step) for step in range(STEPS)]
    # The first lap waits for nobody.
    assert list(trace.hand_overs("empty", f"{loader}, warp 8")) == [(multiplier, step) for step in range(STEPS - 3)]
    assert sum(each["name"].count("T.tma_copy(") for each in trace.of(f"{loader}, warp 8")) == 2 * STEPS


@tilelang.jit(target="sim:sm_80")
def reverse(X, Y):
    rows = T.dynamic("rows")
    X: T.Tensor((rows, 2, 64), "float32")
    Y: T.Tensor((rows, 2, 64), "float32")
    with T.Kernel(2, rows, threads=64) as (half, row):
        tile = T.alloc_shared((64,), "float32")
        if row == 1:
            T.thread_return()
        T.copy(X[row, half, :], tile)
        for i in T.Parallel(64):
            Y[row, half, i] = tile[63 - i]


def test_chosen_blocks_are_recorded_also_if_they_return_or_work_in_place(tmp_path):
    x = torch.randn(3, 2, 64)
    y = x.clone()
    trace = traced(reverse.compile().timeline(y, y, blocks=range(1, 9, 2)), tmp_path)
    assert torch.equal(y[::2], x[::2].flip(-1)) and torch.equal(y[1], x[1])
    assert trace.blocks == [f"reverse_kernel, block {block}" for block in (1, 3, 5)]
    waits = [sum(each["cat"] == "barrier" for each in slices) for slices in trace.slices.values()]
    assert waits[0] and waits == [waits[0]] * 2 + [0] * 2 + [waits[0]] * 2
    assert all(trace.names[start["tid"]] != trace.names[finish["tid"]] for start, finish in trace.arrows)


def test_events_beyond_the_limit_are_left_out_and_the_text_says_so(tmp_path):
    kernel, (x, y) = reverse.compile(), torch.randn(2, 1, 2, 64)
    cut = kernel.timeline(x, y, events=2)
    assert torch.equal(y, x.flip(-1)) and {len(slices) for slices in traced(cut, tmp_path).slices.values()} == {1}
    assert "`events`" in str(cut)


def test_what_cannot_be_recorded_is_refused():
    kernel, (x, y) = reverse.compile(), torch.randn(2, 1, 2, 64)
    for options in ({"blocks": 0}, {"blocks": range(7, 9)}, {"events": 0}, {"events": 2**30}):
        with pytest.raises(ArgumentError):
            kernel.timeline(x, y, **options)
    with pytest.raises(ArgumentError, match="takes 2 arg"):
        kernel.timeline(x)
    for target in ("reference", "sim:gfx942"):
        with pytest.raises(UnsupportedError):
            tilelang.compile(kernel.prim_func, target=target).timeline(x, y)


def test_the_command_writes_a_trace(cli):
    outcome = cli(f"tilelang timeline {__file__} -k reverse --size rows=2 --block 1")
    assert outcome.code == 0 and "waits for a barrier" in outcome.out
    assert Trace("reverse.timeline.json").blocks == ["reverse_kernel, block 1", "reverse_kernel, block 2"]
    assert cli(f"tilelang timeline {__file__} -k reverse -o k.py").code == 1
