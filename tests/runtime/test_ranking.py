"""The cost model chooses what is timed. Where a test needs to know the times, it makes them up."""

import math
import random

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import gemm, softmax
from tests.runtime.test_autotune import QUICK, scale
from tilelang.autotuner import AutoTuner
from tilelang_core.errors import ArgumentError
from tilelang_core.runtime import variant
from tilelang_core.runtime.tuning import estimates, shortlist, store, trial
from tilelang_core.runtime.tuning.estimates import Estimate, Forecast


@pytest.fixture(autouse=True)
def _no_stored_results(monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_TUNING_DIR", str(tmp_path / "tuning"))


def tried(expected, times, doubt=""):
    ranking = {key: Forecast(Estimate({}, latency, doubt)) for key, latency in enumerate(expected)}
    latencies = {}
    while keys := shortlist.next_trials(ranking, latencies):
        latencies |= {key: times[key] for key in keys}
    return latencies


EXPECTED = [1.06**place for place in range(48)]


def test_a_model_that_is_about_right_saves_most_trials_and_never_the_best():
    for seed in range(100):
        noise = random.Random(seed)
        times = [1.2 * latency * noise.uniform(0.9, 1.1) for latency in EXPECTED]
        found = tried(EXPECTED, times)
        assert min(found.values()) == min(times) and len(found) <= 12


@pytest.mark.parametrize(
    "times",
    [EXPECTED[::-1], [5 * latency for latency in EXPECTED], [1.5] * 47 + [1.0]],
    ids=["reversed", "far off", "blind"],
)
def test_a_model_that_misses_what_matters_loses_its_say(times):
    assert min(tried(EXPECTED, times).values()) == min(times)


def test_doubts_ties_failures_and_what_seems_not_to_fit_are_all_tried():
    assert len(tried(EXPECTED, EXPECTED, doubt="it has no gemm")) == 48
    assert set(range(20)) <= tried([1] * 20 + [9] * 20, [1] * 20 + [9] * 20).keys()
    assert tried(EXPECTED, [None] * 30 + EXPECTED[30:])[30] == EXPECTED[30]
    assert tried([*EXPECTED, math.inf], [*EXPECTED, 0.5])[48] == 0.5


@pytest.fixture
def timed(monkeypatch):
    """The `rounds` of each trial. Both the model and the device take those for milliseconds."""
    found = []

    def measure(job, workload):
        found.append(int(job.request.program.launches[0].body[0].extent))
        return (
            trial.Outcome("wrong", reason="it differs") if found[-1] == 2 else trial.Outcome("timed", float(found[-1]))
        )

    monkeypatch.setattr(trial, "measure", measure)
    monkeypatch.setattr(estimates, "forecast", lambda config, *_: Forecast(Estimate(config, config["rounds"])))
    return found


def search(**settings):
    tuner = AutoTuner(scale, {"rounds": range(30, 1, -1), "factor": 2}, progress=False, **QUICK, **settings)
    return tuner.set_compile_args(out_idx=-1, target="reference").run()


def test_a_search_skips_the_hopeless_and_stores_only_what_it_timed(timed):
    result = search()
    assert result.config == {"rounds": 3, "factor": 2} and len(timed) < 12
    assert sum(each.status == "skipped" for each in result.trials) == 29 - len(timed)
    assert "skipped" not in store.files()[0].read_text()
    first = list(timed)
    assert search().trials == result.trials and timed == first
    assert search(search="all").config == result.config and sorted(timed) == list(range(2, 31))


def test_the_first_choice_runs_only_to_be_checked(timed):
    result = search(search="first")
    assert (result.config["rounds"], result.latency, timed) == (2, None, [])
    assert result.kernel(torch.ones(4)).tolist() == [2] * 4
    assert search(search="first", ref_prog=lambda x: 2 * x).config["rounds"] == 3 and timed == [2, 3]
    with pytest.raises(ArgumentError, match="search must be"):
        search(search="best")


def on_hopper(factory, configs, **settings):
    return tilelang.autotune(configs=configs, **settings)(tilelang.jit(out_idx=-1, target="sm_90a")(factory.func))


def test_tiles_are_ranked_without_compiling_and_the_first_needs_no_device(monkeypatch):
    tiles = {"bm": [0, 16, 128], "bn": [16, 128], "pass_configs": {"tl.keep_tiles": True}}
    tuned = on_hopper(gemm, tiles, search="first")
    with monkeypatch.context() as patch:
        patch.delattr(variant, "_lower")
        ranking = tuned.rank(4096, 4096, 4096)
    assert (ranking[0].config["bm"], ranking[0].config["bn"], ranking[0].doubt) == (128, 128, "")
    assert [each.latency for each in ranking] == sorted(each.latency for each in ranking)
    assert [each.config["bm"] for each in ranking if math.isinf(each.latency)] == [0, 0]
    assert tuned(4096, 4096, 4096).config == ranking[0].config


def test_configurations_that_are_recut_into_one_kernel_are_timed_once():
    def forecast(**tiles):
        return estimates.forecast(tiles, gemm._request((16, 4096, 4096), tiles, "sm_90a"), None)

    forecasts = {"small": forecast(bm=64, bn=64), "large": forecast(), "other": forecast(out_dtype="float32")}
    assert shortlist.next_trials(forecasts, {}) == ["small", "other"]
    assert shortlist.next_trials(forecasts, {"large": 1.0, "other": 1.0}) == []
    assert shortlist.next_trials(forecasts, {"small": None, "other": 1.0}) == ["large"]


def test_the_model_knows_what_it_cannot_see():
    @tilelang.jit(target="sm_90a")
    def ragged(A, Steps, from_data=False):
        rows = T.dynamic("rows")
        A: T.Tensor((rows, 4096), "float16")
        Steps: T.Tensor((1,), "int32")
        with T.Kernel(T.ceildiv(rows, 64)) as block:
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(Steps[0] if from_data else 64, num_stages=2):
                T.copy(A[block * 64, step * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, A[block * 64, 0])

    def ranked(from_data, rows=None):
        inputs = () if rows is None else (torch.empty(rows, 4096, device="meta"), torch.empty(1, device="meta"))
        return tilelang.autotune(configs={"from_data": from_data})(ragged).rank(*inputs)[0]

    assert not ranked(False, 64).doubt and ranked(False, 2**18).latency > 4 * ranked(False, 64).latency
    assert "rows" in ranked(False).doubt and "data" in ranked(True, 64).doubt
    assert "no gemm" in on_hopper(softmax, {"bm": 1}).rank(64, 64)[0].doubt
