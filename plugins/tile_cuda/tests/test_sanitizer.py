"""compute-sanitizer on ragged sizes, by both code paths. Run as a script, this file is the program under test."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import attention, gemm

PATHS = {"best": {}, "warp_wide": {"tl.disable_wgmma": True, "tl.disable_tma_lower": True}}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("path", PATHS)
def test_memcheck_finds_nothing(path, missing_tool):
    tool = shutil.which("compute-sanitizer") or missing_tool("compute-sanitizer")
    # Without torch's pool, every tensor is an allocation whose ends the tool knows.
    folders = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": folders}
    # cuda-python probes the driver for functions that it may lack, which the tool would count as errors.
    command = [tool, "--tool=memcheck", "--report-api-errors=no", "--error-exitcode=9", sys.executable, __file__, path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def run_ragged_sizes(configs):
    def build(program):
        return tilelang.compile(program, out_idx=[-1], target="cuda", pass_configs=configs)

    dynamic = build(gemm.get_tir(*map(T.dynamic, "mnk")))
    for m, n, k in [(1000, 1000, 1000), (129, 264, 72), (257, 131, 67), (1, 8, 8)]:
        a, b = (torch.randint(-1, 2, shape).half() for shape in ((m, k), (k, n)))
        for kernel in (dynamic, build(gemm.get_tir(m, n, k, stages=4))):
            assert torch.equal(kernel(a.cuda(), b.cuda()).cpu().float(), a.float() @ b.float())
    q, k, v = torch.randn(3, 1, 2, 333, 64).half()
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    actual = build(attention.get_tir(1, 2, 333, 64, True))(q.cuda(), k.cuda(), v.cuda())
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=5e-3)


if __name__ == "__main__":
    run_ragged_sizes(PATHS[sys.argv[1]])
