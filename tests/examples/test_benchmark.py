"""The benchmark's own machinery, at sizes that the interpreter can take."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time

import pytest
import torch

import tilelang
import tilelang.language as T
from benchmarks import contest, document, kernels, plain, ranking, report, rivals, timing, training
from benchmarks.__main__ import isolated
from benchmarks.work import tiles
from tilelang_core.runtime import isolation


@pytest.fixture(autouse=True)
def _on_the_interpreter(_targets_as_written, monkeypatch):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "reference")


@tilelang.jit(out_idx=[-1])
def idle_after(M, N, K, rows):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(1):
            total = T.alloc_fragment((rows, N), "float32")
            a, b = T.alloc_shared((rows, K), "float16"), T.alloc_shared((K, N), "float16")
            T.copy(A[0, 0], a)
            T.copy(B, b)
            T.gemm(a, b, total, clear_accum=True)
            T.copy(total, C[0, 0])

    return main


@pytest.mark.parametrize(
    "work",
    [
        plain.gemm_sm80(64, 64, 64),
        plain.gemm_float8(64, 64, 64),
        plain.attention(1, 1, 64, 64, True),
        plain.add_layer_norm(4, 256),
        plain.softmax(4, 256),
        kernels.bias_gelu(32, 32, 64),
        kernels.split_k(32, 32, 64),
        kernels.small_m(16, 32, 64),
        kernels.int4(16, 32, 128),
        kernels.block_scaled(32, 128, 128),
        kernels.grouped((8, 24), 32, 64),
        kernels.attention_forward(1, 2, 1, 64, 64),
        kernels.attention_backward(1, 2, 1, 64, 64),
        kernels.split_kv(1, 4, 2, 128, 64),
        kernels.mla(1, 8, 64),
        kernels.rms(4, 256),
        kernels.convolution_3x3(1, 8, 8, 16),
        training.bias_gelu(32, 32, 64),
        ranking.topk("routing", 4, 16, 2, tiles("bm threads", (4, 128))),
    ],
    ids=lambda work: work.name,
)
def test_a_row_is_measured_beside_its_rival(work, monkeypatch):
    monkeypatch.setattr(rivals, "compiled", functools.partial)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    result = contest.contest(dataclasses.replace(work, tiles=work.tiles[:1]), "cpu", rounds=1)
    assert result.failures == []
    assert result.speed() == result.ms[result.rival] / result.ms[contest.OURS]


def test_on_rocm_no_rival_is_nvidias(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.3")
    for work in (plain.gemm(32, 32, 32, False), plain.attention(1, 1, 64, 64, True)):
        problem = work.problem("cpu")
        assert list(problem.rivals) == ["torch"]
        torch.testing.assert_close(problem.rivals["torch"]().float(), problem.expected, rtol=4e-3, atol=4e-3)


def test_a_tile_that_leaves_output_unwritten_fails_alone():
    work = dataclasses.replace(plain.gemm(32, 32, 32, False), factory=idle_after, tiles=tiles("rows", [32], [16]))
    result = contest.contest(work, "cpu", rounds=1)
    assert result.chosen[contest.OURS] == "32"
    assert len(result.failures) == 1 and "wrong in 512 of 1024" in result.failures[0]


def test_the_autotuners_first_choice_stands_beside_the_best_tile():
    work = dataclasses.replace(plain.gemm(32, 32, 32, False), factory=idle_after, tiles=tiles("rows", [32], [64]))
    assert work.first_choice() == {"rows": 32}
    result = contest.contest(work, "cpu", rounds=1, first={"rows": 64})
    assert result.chosen[contest.FIRST] == "64"
    assert (result.speed(contest.FIRST) == result.speed()) == (result.chosen[contest.OURS] == "64")


def test_only_times_of_one_round_are_compared():
    times = {abs: iter([1, 2, 30]), len: iter([2, 40, 60])}
    assert timing.paired_rounds(abs, len, 3, lambda runner: next(times[runner])) == (0.5, 2, 40)


def test_the_fastest_rival_that_is_right_sets_the_pace():
    work = plain.gemm(32, 32, 32, False)

    def problem(device):
        a, b = (given := work.problem(device)).inputs
        rivals = {"slow": lambda: time.sleep(0.01) or a @ b, "right": lambda: a @ b, "wrong": lambda: a, "broken": abs}
        return dataclasses.replace(given, rivals=rivals)

    result = contest.contest(dataclasses.replace(work, problem=problem, tiles=work.tiles[:1]), "cpu", rounds=1)
    assert (result.rival, result.failures) == ("right", [])
    assert [reason.split()[0] for reason in result.absent] == ["wrong", "broken"]


def test_a_family_is_summed_up_by_its_least_and_its_mean():
    results = [contest.Result("gemm", "", 1, "", "cuBLAS", {"cuBLAS": ms, contest.OURS: 1}) for ms in (0.9, 1.6)]
    assert list(report.summary(results)) == ["gemm: least 0.900; geometric mean of 2 1.200"]
    failed = contest.Result("gemm", "", 1, "")
    assert list(report.summary([results[1], failed])) == ["gemm: no mean, since a row failed"]


def test_the_page_is_rewritten_from_a_runs_figures(tmp_path, monkeypatch):
    rows = [
        contest.Result(work.family, work.shape, 1, "", "cuBLAS", {"cuBLAS": 7, contest.OURS: 1}, {contest.OURS: "64"})
        for work in plain.WORKS[:2]
    ]
    cost = {"what": "launch", "value": 9, "unit": "s"}
    run = {"machine": {"device": "a card"}, "rows": list(map(dataclasses.asdict, rows)), "host": [cost]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    page = tmp_path / "page.md"
    page.write_bytes(document.PAGE.read_bytes())
    monkeypatch.setattr(document, "PAGE", page)
    monkeypatch.setattr(report, "plot", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["document", str(tmp_path / "run.json")])
    document.main()
    text = page.read_text(encoding="utf-8")
    assert all(part in text for part in ("on a card.", "**7.000**", "mean of 2 7.000", "- launch: 9.00 s"))


def test_figures_replace_only_their_part_of_the_page():
    result = contest.Result("gemm", "8x8", 2e9, "TFLOP/s", "cuBLAS", {"cuBLAS": 1, "Triton": 2, contest.OURS: 0.8})
    result.chosen[contest.OURS] = "64/64"
    old = "above\n<!-- table -->\nstale\n<!-- end -->\n<!-- host -->\nkept\n<!-- end -->\n"
    row = "| `gemm` | 8×8 | cuBLAS | 2 TFLOP/s | **1.250** | 64/64 | Triton 0.50 |"
    assert document.fill(old, "table", list(document.speeds([result]))[2:]) == old.replace("stale", row)
    with pytest.raises(ValueError, match="no part marked 'means'"):
        document.fill(old, "means", [])


def test_the_worker_outlives_a_crash_and_a_hang():
    with isolation.borrowed("test") as worker:
        with pytest.raises(isolation.Crashed):
            isolated(worker, 60, os._exit, 1)
        with pytest.raises(isolation.Hung):
            isolated(worker, 0.1, time.sleep, 60)
        assert isolated(worker, 60, abs, -3) == 3


def test_the_command_writes_its_figures(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--only", "launch", "--json", tmp_path / "figures.json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    first, *_ = json.loads((tmp_path / "figures.json").read_text())["host"]
    assert f"launch with three tensors: {first['value']:.2f} × torch.add" in output
