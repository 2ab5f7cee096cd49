"""The manual's Python runs as it stands."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.runtime.tuning import trial
from tilelang_core.tools import command

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CHECKED_BELOW = {"docs/architecture.md", "docs/language.md", "docs/shipping.md", "docs/tuning.md"}
"""Pages whose code has no assertion of its own."""


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


PROGRAMS = [page for page in PAGES if page not in CHECKED_BELOW and "".join(blocks(page)).startswith("import ")]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs blocks as one script, given the names that they take for granted, and returns its names."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def run(code, **names):
        (script := tmp_path / "page.py").write_text("\n".join(code), encoding="utf-8")
        return runpy.run_path(str(script), names, "__main__")

    return run


@T.prim_func
def product(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
    with T.Kernel(1):
        a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
        c = T.alloc_fragment((64, 64), "float32")
        T.copy(A, a)
        T.copy(B, b)
        T.gemm(a, b, c, clear_accum=True)
        T.copy(c, C)


def whole_numbers(*shape):
    return torch.randint(-2, 3, shape).half()


def test_the_first_pages_are_programs():
    assert {"README.md", "README.zh.md", "docs/tutorial.md", "docs/troubleshooting.md"} <= set(PROGRAMS)


@pytest.mark.parametrize("page", PROGRAMS)
def test_a_program_passes_its_own_checks(page, run):
    assert any("assert" in block for block in blocks(page)), "a page's program must check its result"
    run(blocks(page))


def test_the_readmes_command_explains_its_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    Path("matmul.py").write_text(blocks("README.md")[0])
    line = re.search(r"^tilelang (explain .*?) +#", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)[1]
    with pytest.raises(SystemExit, match="0"):
        command.main(line.replace("4096", "256").split())
    assert "wgmma" in Path("matmul.html").read_text(encoding="utf-8")


def test_the_architectures_gemm_is_shown_as_it_is_compiled(run):
    program = run(blocks("docs/architecture.md"))["gemm"]
    shown = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    taken = [remark.instruction for remark in tilelang.compile(program, target="sim:sm_90a").report]
    assert set(re.findall(r"instruction='(.*?)'", shown)) == set(filter(None, taken))


def test_the_language(run):
    assert run(blocks("docs/language.md"))["y"].sum() == 3000


def test_shipping(run):
    assert run(blocks("docs/shipping.md"))["kernel"].binary.startswith(b"\x7fELF")


@pytest.mark.parametrize(("slow", "fast"), [(256, 1024), (1024, 256)])
def test_tuning_picks_the_faster_block(run, monkeypatch, tmp_path, slow, fast):
    """The trials are real but for their times, which would make either answer right."""
    measure = trial.measure

    def with_set_times(job, workload):
        (launch,) = job.request.program.launches
        is_slow = launch.grid[0].value == 4096 // slow
        quick = dataclasses.replace(job.settings, isolate=False, warmup=0, rep=1)
        outcome = measure(dataclasses.replace(job, settings=quick), workload)
        return dataclasses.replace(outcome, latency=2.0 if is_slow else 1.0)

    monkeypatch.setattr(trial, "measure", with_set_times)
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "reference")
    monkeypatch.setenv("TILELANG_TUNING_DIR", str(tmp_path))
    kernel = run(blocks("docs/tuning.md"))["kernel"]
    assert kernel.config == {"block": fast}
    x = torch.arange(4096.0)
    assert torch.equal(kernel(x), 2 * x)


def test_compiling_calling_and_timing(run):
    a, b = whole_numbers(2, 64, 64).to(tilelang.utils.device.get_current_device())
    names = run(blocks("docs/runtime.md"), tilelang=tilelang, program=product, a=a, b=b)
    assert torch.equal(names["c"], a @ b)
    assert names["milliseconds"] > 0


def test_explaining(run):
    a, b = whole_numbers(2, 64, 64)
    run(blocks("docs/debugging.md"), Path=Path, kernel=tilelang.compile(product, -1, target="sim:sm_80"), a=a, b=b)
    assert "traceEvents" in Path("kernel.json").read_text(encoding="utf-8")
    assert "T.gemm(a, b, c" in Path("kernel.html").read_text(encoding="utf-8")


def test_simulating(run):
    a, b, c = whole_numbers(3, 64, 64)
    run(blocks("docs/simulator.md"), tilelang=tilelang, program=product, a=a, b=b, c=c)
    assert torch.equal(c, a @ b)


def test_the_layout_that_plugin_authors_are_shown():
    from tilelang_core.layout import Layout, tables

    rows, columns = tables.coordinates(eval(blocks("docs/plugins.md")[0], {"Layout": Layout}))
    lane = 5
    assert (rows[lane].tolist(), columns[lane].tolist()) == ([1, 1, 9, 9], [2, 3, 2, 3])
