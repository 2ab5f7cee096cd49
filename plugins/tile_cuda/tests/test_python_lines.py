"""NVIDIA's tools name the Python line of a running kernel. Run as a script, this file is the program under test."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T

pytestmark = pytest.mark.skipif(not (torch.version.cuda and torch.cuda.is_available()), reason="needs an NVIDIA GPU")


@tilelang.jit(out_idx=-1)
def roots_at_an_address():
    """The compiler tests every bound that it knows, so a fault takes an address and a false size."""

    @T.prim_func
    def roots(Table: T.Tensor((1,), T.ptr), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            X = T.make_tensor(Table[0], (32,), "float32")
            i = T.get_thread_binding()
            x = X[i]
            Y[i] = T.sqrt(x)

    return roots


def line_of(statement):
    return [line.strip() for line in Path(__file__).read_text().splitlines()].index(statement) + 1


@pytest.fixture
def run(missing_tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    return lambda tool, *arguments: (
        subprocess.run(
            [shutil.which(tool) or missing_tool(tool), *map(str, arguments)], capture_output=True, text=True
        ).stdout
    )


def test_the_sanitizer_names_the_line_that_reads_out_of_bounds(run):
    report = run("compute-sanitizer", "--report-api-errors=no", sys.executable, __file__, 31)
    fault = report.partition("Invalid __global__ read")[2].partition("Saved host backtrace")[0]
    assert f"{Path(__file__).name}:{line_of('x = X[i]')}\n" in fault, report


def test_the_profiler_puts_instructions_under_their_lines(run, tmp_path):
    profile = tmp_path / "roots.ncu-rep"
    options = "--clock-control none --section SourceCounters --import-source yes --kernel-name regex:roots"
    log = run("ncu", *options.split(), "--export", profile, sys.executable, __file__, 32)
    if "ERR_NVGPUCTRPERM" in log:
        pytest.skip("needs permission to read the GPU's counters")
    page = run("ncu", "--import", profile, "--page", "source", "--print-source", "cuda,sass", "--csv")
    instructions, statement = {}, None
    for row in (row for row in csv.reader(page.splitlines()) if len(row) > 3):
        statement = row[1].strip() if row[0] else statement
        instructions[statement] = instructions.get(statement, "") + row[3]
    assert "LD" in instructions.get("x = X[i]", ""), log + page
    assert "STG" in instructions["Y[i] = T.sqrt(x)"]


if __name__ == "__main__":
    source = torch.ones(int(sys.argv[1]), device="cuda")
    roots_at_an_address()(torch.tensor([source.data_ptr()], device="cuda")).cpu()
