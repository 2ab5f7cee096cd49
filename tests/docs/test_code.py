"""The manual's Python runs as it stands."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.tools import command

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RUN_BESIDE_THEIR_SUBJECTS = {"docs/language.md", "docs/pytorch.md", "docs/shipping.md", "docs/tuning.md"}


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


PROGRAMS = [
    page for page in PAGES if page not in RUN_BESIDE_THEIR_SUBJECTS and "".join(blocks(page)).startswith("import ")
]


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


def test_compiling_calling_and_timing(run):
    a, b = whole_numbers(2, 64, 64).to(tilelang.utils.device.get_current_device())
    names = run(blocks("docs/runtime.md"), tilelang=tilelang, program=product, a=a, b=b)
    assert torch.equal(names["c"], a @ b)
    assert names["milliseconds"] > 0


def test_explaining(run):
    run(blocks("docs/debugging.md"), Path=Path, kernel=tilelang.compile(product, target="sim:sm_80"))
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
