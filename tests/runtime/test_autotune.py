"""On `reference`, a kernel's time grows with its `rounds`, which makes the winner certain."""

import threading

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.autotuner import AutoTuner, set_autotune_inputs
from tilelang_core.errors import ArgumentError, TileLangError

QUICK = {"warmup": 0, "rep": 1}
SLOW, FAST = {"rounds": 3000}, {"rounds": 1}
TRACED = []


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
    return tilelang.autotune(configs=configs, **QUICK, **settings)(tilelang.jit(out_idx=-1, target="reference")(scale))


def test_the_fastest_right_configuration_wins_and_is_remembered():
    right = {"rounds": 20, "pass_configs": {"tl.enable_fast_math": True}}
    factory = tuned(
        [SLOW, {"rounds": 0}, {"rounds": 1, "factor": 30}, right], ref_prog=lambda x: 2 * x, early_stop=True
    )
    kernel = factory(8)
    assert kernel.config == right and kernel.latency > kernel.ref_latency > 0
    assert factory(n=8).config == right and factory(8) is kernel
    assert TRACED.count(3000) == 1


def test_giving_a_tuned_argument_skips_the_search():
    assert tuned([SLOW, FAST])(8, 5).config is None
    assert TRACED == [5]


def test_arguments_can_share_a_search():
    factory = tuned(lambda n: [SLOW, FAST], do_not_specialize=["n"])
    assert [factory(n).params[0].shape for n in (4, 6)] == [[4], [6]]
    assert sorted(TRACED) == [1, 1, 3000]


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


def test_the_object_form_takes_given_inputs():
    x, seen = torch.arange(4.0), []
    tuner = AutoTuner.from_kernel(scale, [SLOW, FAST]).set_compile_args(out_idx=[-1], target="reference")
    tuner.set_profile_args(ref_prog=lambda x: x, manual_check_prog=lambda ours, theirs: seen.append(ours[0].tolist()))
    with set_autotune_inputs([x]):
        result = tuner.run(**QUICK)
    assert result.config == FAST and seen == [[0, 2, 4, 6]] * 2
    assert result.kernel(x).equal(2 * x)


def test_mistakes_and_failures():
    with pytest.raises(ArgumentError, match="did you mean 'rounds'"):
        tuned([{"round": 1}])
    with pytest.raises(TileLangError, match="all 2 configurations failed"):
        tuned([{"rounds": 0}, {"rounds": -1}])()
    released = threading.Event()
    with pytest.raises(TileLangError, match=r"took more than 0\.05 s"):
        tuned([FAST], timeout=0.05, ref_prog=lambda x: released.wait())()
    released.set()
