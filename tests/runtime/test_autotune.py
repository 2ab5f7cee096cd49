"""On `reference`, a kernel's time grows with its `rounds`, which makes the winner certain.

Trials run in this process here, for speed. test_autotune_processes.py has the rest.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.autotuner import AutoTuner, set_autotune_inputs
from tilelang_core.errors import ArgumentError, TargetError, TileLangError, TileLangWarning
from tilelang_core.runtime.tuning import naming, search, store, trial

QUICK = {"warmup": 0, "rep": 1, "isolate": False}
SLOW, FAST = {"rounds": 1000}, {"rounds": 1}
TRACED = []


@pytest.fixture(autouse=True)
def _no_stored_results(monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_TUNING_DIR", str(tmp_path / "tuning"))


@pytest.fixture
def measured(monkeypatch):
    """The jobs that were timed."""
    jobs, measure = [], trial.measure
    monkeypatch.setattr(trial, "measure", lambda job, workload: jobs.append(job) or measure(job, workload))
    return jobs


def scale(n=4, rounds=None, factor=2):
    TRACED.append(rounds)
    assert rounds > 0

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=1):
            for _ in T.serial(rounds):
                T.copy(X, Y)
            for i in T.Parallel(n):
                Y[i] *= factor

    return main


def tuned(configs, **settings):
    TRACED.clear()
    return tilelang.autotune(configs=configs, **{**QUICK, **settings})(
        tilelang.jit(out_idx=-1, target="reference")(scale)
    )


def test_the_fastest_right_configuration_wins_and_is_remembered():
    right = {"rounds": 20, "pass_configs": {"tl.enable_fast_math": True}}
    factory = tuned(
        [SLOW, {"rounds": 0}, {"rounds": 1, "factor": 30}, right], ref_prog=lambda x: 2 * x, early_stop=True
    )
    kernel = factory(8)
    assert kernel.config == right and kernel.latency is not None and kernel.ref_latency is not None
    assert factory(n=8).config == right and factory(8) is kernel
    assert TRACED.count(1000) == 1


def test_giving_a_tuned_argument_skips_the_search():
    assert tuned([SLOW, FAST])(8, 5).config is None
    assert TRACED == [5]


def test_arguments_can_share_a_search():
    factory = tuned(lambda n: [SLOW, FAST], do_not_specialize=["n"])
    assert [factory(n).params[0].shape for n in (4, 6)] == [[4], [6]]
    assert TRACED.count(1000) == 1


def test_an_eager_kernel_is_tuned_on_copies_and_launched_once():
    @tilelang.autotune(configs=[SLOW, FAST], **QUICK)
    @tilelang.jit(target="reference")
    def add(X: T.Tensor((4,), "int32"), step: T.int32, rounds):
        with T.Kernel(1, threads=1):
            for turn in T.serial(rounds):
                T.fill(X[0:1], turn)
            X[1] += step

    x = torch.zeros(4, dtype=torch.int32)
    add(x, 5)
    add(x, 7)
    assert x.tolist() == [0, 12, 0, 0]
    assert add.compile(x, 9).config == FAST and len(add._results) == 1
    add(x.numpy(), 1)
    assert x.tolist() == [0, 13, 0, 0]


def test_threads_share_a_search(measured):
    factory = tuned([SLOW, FAST])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(factory, (4, 4))
    assert first is second and len(measured) == 2


def test_compile_arguments_reach_a_function_that_is_under_jit_already():
    tuner = AutoTuner(tilelang.jit(out_idx=-1, target="sm_80")(scale), [FAST]).set_compile_args(target="reference")
    assert tuner.run(**QUICK).kernel(torch.ones(4)).tolist() == [2] * 4


def test_the_object_form_takes_given_inputs():
    x, seen = torch.arange(4.0), []
    tuner = AutoTuner.from_kernel(scale, [SLOW, FAST]).set_compile_args(out_idx=[-1], target="reference")
    tuner.set_profile_args(ref_prog=lambda x: x, manual_check_prog=lambda ours, theirs: seen.append(ours[0].tolist()))
    with set_autotune_inputs([x]):
        result = tuner.run(**QUICK)
    assert result.config == FAST and seen == [[0, 2, 4, 6]] * 2
    assert result.kernel(x).equal(2 * x)


def test_a_kernel_without_outputs_is_checked_by_what_it_writes():
    def statuses(reference):
        tuner = AutoTuner(scale, [{"rounds": 1, "factor": 9}, {"rounds": 2}]).set_compile_args(target="reference")
        with set_autotune_inputs(x, y):
            return [(t.config["rounds"], t.status) for t in tuner.run(ref_prog=reference, **QUICK).trials]

    def in_place(x, y):
        y.copy_(2 * x)

    x, y = torch.ones(4), torch.zeros(4)
    assert statuses(lambda x, y: 2 * x) == statuses(in_place) == [(2, "timed"), (1, "wrong")]
    assert y.eq(0).all()


def test_a_table_of_addresses_is_tuned_in_this_process():
    @tilelang.autotune(configs=[{"value": 3}], warmup=0, rep=1)
    @tilelang.jit(target="reference")
    def fill(Table: T.Tensor((1,), T.ptr), value):
        with T.Kernel(1, threads=1):
            T.make_tensor(Table[0], (1,), "float32")[0] = value

    real, scratch = torch.zeros(1), torch.zeros(1)
    with pytest.raises(ArgumentError, match="writes through addresses"):
        fill.compile(torch.tensor([real.data_ptr()]))
    with tilelang.autotuner.set_autotune_inputs(torch.tensor([scratch.data_ptr()])):
        fill.compile(torch.tensor([real.data_ptr()]))
    assert (real.item(), scratch.item()) == (0, 3)


def test_progress_and_the_table_name_the_best_and_each_kind_of_failure(capsys):
    tuned([SLOW, FAST, {"rounds": 0}, {"rounds": 1, "factor": 9}], ref_prog=lambda x: 2 * x)()
    shown = capsys.readouterr()
    assert shown.out == "" and "timing 3/3" in shown.err and "2 timed, 1 invalid, 1 wrong" in shown.err
    assert shown.err.index("rounds=1 ") < shown.err.index("rounds=1000") < shown.err.index("ref_prog")
    assert "wrong, such as rounds=1, factor=9: 4 of 4 elements of Y differ" in shown.err
    tuned([FAST], progress=False)()
    assert capsys.readouterr().err == ""


def test_mistakes_and_failures():
    with pytest.raises(ArgumentError, match="did you mean 'rounds'"):
        tuned([{"round": 1}])
    with pytest.raises(ArgumentError, match="did you mean 'warmup'"):
        tuned([FAST], warmups=1)
    with pytest.raises(ArgumentError, match="must be a list of dicts"):
        tuned([1, 2])
    with pytest.raises(ArgumentError, match="get_executor"):
        tuned([FAST], executor="127.0.0.1")
    with pytest.raises(ArgumentError, match="has 1 results, but the reference returns 2"):
        tuned([FAST], ref_prog=lambda x: (x, x))()
    with pytest.raises(TileLangError, match="all 2 configurations failed"):
        tuned([{"rounds": 0}, {"rounds": -1}])()
    with pytest.raises(TileLangError, match=r"took more than 0\.01 s"):
        tuned([SLOW], timeout=0.01)()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_search_needs_its_device():
    with pytest.raises(TargetError, match="sm_80 runs kernels, but torch sees no cuda device"):
        AutoTuner(scale, [FAST]).set_compile_args(target="sm_80").run()


def test_an_interrupted_search_resumes_and_a_finished_one_is_free(measured, capsys):
    def check(ours, theirs):
        if len(measured) == 2:
            raise KeyboardInterrupt

    configs, settings = [SLOW, {"rounds": 0}, FAST], {"ref_prog": torch.relu, "manual_check_prog": check}
    with pytest.raises(KeyboardInterrupt):
        tuned(configs, **settings)()
    first = tuned(configs, **settings)()
    assert len(measured) == 3 and 0 not in TRACED
    capsys.readouterr()
    again = tuned(configs, **settings)()
    assert (again.config, again.latency, again.ref_latency) == (FAST, first.latency, first.ref_latency)
    assert (len(measured), TRACED, capsys.readouterr().err) == (3, [1], "")
    assert tuned([*configs, {"rounds": 500}], **settings)().config == FAST and len(measured) == 4


def test_results_are_kept_apart_by_shape_device_check_and_closure(measured, monkeypatch):
    def closed_over(n):
        return tilelang.autotune(configs=[FAST], **QUICK)(
            tilelang.jit(target="reference")(lambda rounds: scale(n, rounds))
        )

    for _ in range(2):
        tuned([FAST])(4), tuned([FAST])(8), tuned([FAST], ref_prog=lambda x: 2 * x)(4)
        closed_over(4)(), closed_over(8)()
        with monkeypatch.context() as patch:
            patch.setattr(search.devices, "model_of", lambda device: "another model")
            tuned([FAST])(4)
        assert len(measured) == len(store.files()) == 6


NAMED = """
import functools, math, types
import tilelang.language as T
SIZES, UNUSED, i = types.SimpleNamespace(rows=1, other=1), 1, 1
def keep(configs, ref_prog):
    return lambda function: (function, ref_prog)
@T.macro
def helper(x):
    return x + 1
def outer(depth):
    @keep(configs=[1], ref_prog=lambda x: 1 * x)
    def factory(n, dtype=T.float16, step=1):
        return [functools.partial(helper, i) for i in range(SIZES.rows * depth)], math.pi
    return factory
subject = [*outer(1), T.dynamic("n") * 2, T.float16, {3, 1}, 1e999]
"""


@pytest.mark.parametrize(
    ("old", "new", "is_the_same_search"),
    [
        *((old, old.replace("1", "2"), True) for old in ("configs=[1]", "other=1", "), 1, 1")),
        *((old, old.replace("1", "2"), False) for old in ("1 * x", "x + 1", "rows=1", "outer(1)", "step=1")),
    ],
)
def test_a_searchs_name_follows_what_the_function_reads_and_never_changes(old, new, is_the_same_search, tmp_path):
    (path := tmp_path / "named.py").write_text(NAMED.replace(old, new))
    exec(compile(path.read_text(), path, "exec"), names := {"__name__": "named"})
    released = ["factory 58cfa5e97aee9795", "<lambda> 3e087689f296f694", "n * 2", "float16", [1, 3], "inf"]
    assert (naming.describe(names["subject"]) == released) == is_the_same_search


def test_results_for_a_program_that_has_changed_are_not_used(measured):
    slowest = {"name": "a"}

    def factory(name):
        return scale(4, 1000 if name == slowest["name"] else 1)

    def winner():
        return (
            AutoTuner(factory, [{"name": "a"}, {"name": "b"}]).set_compile_args(target="reference").run(**QUICK).config
        )

    assert winner() == {"name": "b"}
    slowest["name"] = "b"
    assert winner() == winner() == {"name": "a"} and len(measured) == 4


def test_a_torn_line_costs_only_its_trial(measured):
    tuned([FAST, SLOW])()
    (file,) = store.files()
    file.write_bytes(file.read_bytes()[:-9])
    for _ in range(2):
        with pytest.warns(TileLangWarning, match="1 damaged line"):
            assert tuned([FAST, SLOW])().config == FAST
    assert len(measured) == 3


def test_a_newer_file_is_left_alone():
    tuned([FAST])()
    (file,) = store.files()
    file.write_text(newer := file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.warns(TileLangWarning, match="format version 2"):
        assert tuned([FAST, SLOW])().config == FAST
    assert file.read_text() == newer


def test_a_search_goes_on_where_nothing_can_be_stored(monkeypatch, tmp_path):
    (tmp_path / "tuning").touch()
    with pytest.warns(TileLangWarning, match="TILELANG_TUNING_DIR"):
        assert tuned([SLOW, FAST])().config == FAST
    monkeypatch.setenv("TILELANG_TUNING_DIR", str(tmp_path / "unused"))
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    assert tuned([FAST])().config == FAST and store.files() == []


@pytest.mark.parametrize(
    "released", sorted(Path(__file__).parent.glob("released/tuning-*")), ids=lambda path: path.name
)
def test_results_of_every_released_format_are_found_and_used(released, measured, monkeypatch):
    from tests.runtime.released.kernels import tuned_scale

    shutil.copytree(released, store.directory())
    monkeypatch.setattr(search.devices, "model_of", lambda device: "some processor")
    kernel = tuned_scale(8, dtype=T.float32)
    _, *records = map(json.loads, store.files()[0].read_text().splitlines())
    assert measured == [] and kernel.config == {"rounds": 1}
    assert kernel.latency == min(record["trial"].get("latency", 1e9) for record in records if "trial" in record)
    assert kernel.ref_latency == next(record["ref_latency"] for record in records if "ref_latency" in record)
