"""First contact with a device: a failing target gives way to a proven one, and the verdict is kept."""

import os
import time

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import TargetError, TileLangWarning
from tilelang_core.plugin import targets
from tilelang_core.runtime.self_check import child, kernels, verdicts
from tilelang_core.runtime.self_check.verdicts import Verdict


@T.prim_func
def double(X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
    with T.Kernel(1):
        for i in T.Parallel(4):
            Y[i] = 2 * X[i]


@pytest.fixture
def card(monkeypatch, tmp_path):
    """An RTX 50 whose checks give the verdicts in this list, last first."""
    outcomes = []
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv(verdicts.SKIP_VARIABLE, raising=False)
    monkeypatch.delenv(targets.FORCE_VARIABLE, raising=False)
    monkeypatch.setattr("tile_cuda.architectures.current_card", lambda: (12, 0))
    monkeypatch.setattr("tile_cuda.first_contact._setup", lambda: "a card")
    monkeypatch.setattr(verdicts, "_check", lambda target: outcomes.pop())
    yield outcomes
    verdicts._remembered.cache_clear()


def in_a_new_process(target="cuda"):
    verdicts._remembered.cache_clear()
    return tilelang.compile(double, target=target).target.arch


def test_a_passing_device_is_checked_once(card):
    card.append(Verdict())
    assert [in_a_new_process(), in_a_new_process()] == ["sm_120a"] * 2 and not card


def test_a_failing_device_gets_the_proven_code_until_it_is_checked_again(card):
    card += Verdict(), Verdict(failure="attention: it hung")
    for target in ("cuda", "sm_120a"):
        with pytest.warns(TileLangWarning, match=r"(?s)attention: it hung.*tile-checkup"):
            assert in_a_new_process(target) == "sm_120"
    assert not verdicts.check_again(targets.parse("sm_120a")).failure
    assert in_a_new_process() == "sm_120a"


def test_a_check_that_could_not_run_is_not_kept(card):
    card += Verdict(), Verdict(failure="out of memory", has_run=False)
    with pytest.warns(TileLangWarning, match="out of memory"):
        assert in_a_new_process() == "sm_120"
    assert in_a_new_process() == "sm_120a"


def test_only_untried_code_for_the_device_present_is_checked(card, monkeypatch):
    assert [in_a_new_process(each) for each in ("sm_120", "sm_121a", "sim:sm_120a")] == ["sm_120", "sm_121a", "sm_120a"]
    monkeypatch.setenv(verdicts.SKIP_VARIABLE, "1")
    assert in_a_new_process() == "sm_120a"


def test_an_exported_kernel_is_refused_on_a_device_that_fails(card, monkeypatch, tmp_path):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv(verdicts.SKIP_VARIABLE, "1")
        tilelang.compile(double, target="sm_120a").export(tmp_path / "double.tilelang")
    card.append(Verdict(failure="attention: it hung"))
    with pytest.raises(TargetError, match=r"(?s)it hung.*target='sm_120'"):
        tilelang.load(tmp_path / "double.tilelang")


@pytest.mark.slow
def test_the_child_reports_a_wrong_result_a_crash_a_hang_and_a_kernel_that_does_not_build(monkeypatch):
    class Hangs(torch.Tensor):
        def __rsub__(self, other):
            time.sleep(600)

    def verdict(make):
        monkeypatch.setattr(kernels, "CASES", {"it": make})
        return child.check(targets.REFERENCE)

    monkeypatch.setattr(child, "_SECONDS", 5)
    ones = torch.ones(4)
    assert verdict(lambda rows: kernels.Case(double, [ones], 2 * ones)) == Verdict()
    assert verdict(lambda rows: kernels.Case(double, [ones], ones)).failure == "it: the result is wrong by up to 1"
    assert "exited" in verdict(lambda rows: os._exit(3)).failure
    assert "more than 5 s" in verdict(lambda rows: kernels.Case(double, [ones], ones.as_subclass(Hangs))).failure
    assert not verdict(lambda rows: 1 / 0).has_run


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sim:sm_100a", "sim:sm_120a"])
@pytest.mark.parametrize("name", kernels.CASES)
def test_the_checks_pass_in_the_simulator(name, target):
    assert child._prepare(kernels.CASES[name], 136, targets.parse(target), torch.device("cpu"))() == ""
