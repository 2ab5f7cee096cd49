"""A load that is widened must serve every use of the element."""

import re

import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from tile_cuda.chip import describe
from tile_cuda.semantics import SEMANTICS
from tilelang_core.passes.driver import lower
from tilelang_core.plugin import Options
from tilelang_core.simulate import machine


def test_a_load_under_one_condition_does_not_serve_a_loop_under_another():
    row = T.Tensor((1024,), "float32")

    @T.prim_func
    def main(A: row, Mode: T.Tensor((1,), "int32"), C: row):
        with T.Kernel(1, threads=128):
            mode = Mode[0]
            for i in T.Parallel(1024):
                C[i] = 1
                if mode > 0:
                    C[i] = A[i]
                else:
                    for _ in T.serial(3):
                        C[i] += A[i]

    a, c, chip = np.arange(1024, dtype=np.float32), np.zeros(1024, np.float32), describe("sm_80", Options())
    arguments = dict(zip(main.params, (a, np.zeros(1, np.int32), c), strict=True))
    machine.run(lower(main, chip, Options(), False), chip, SEMANTICS, arguments)
    np.testing.assert_array_equal(c, 1 + 3 * a)


@pytest.mark.parametrize("columns", [2048, 2040])
@pytest.mark.parametrize("form", ["pairs", "rotated in place", "halves", "every other", "summed in a variable"])
def test_loops_that_hide_their_vectors(form, columns):
    @T.prim_func
    def main(X: T.Tensor((4, columns), "float16"), Y: T.Tensor(1024, "float16")):
        with T.Kernel(1):
            for j in T.Parallel(1024):
                if form == "rotated in place":
                    even, odd = X[1, 2 * j], X[1, 2 * j + 1]
                    X[1, 2 * j], X[1, 2 * j + 1] = odd, even - odd
                elif form == "summed in a variable":
                    first, total = X[0, j], T.alloc_var("float32", 1)
                    for k in T.serial(1, 4):
                        total += X[k, j] * first
                    Y[j] = total - first
                else:
                    at = {"pairs": 2 * j + 1, "halves": j // 2, "every other": 2 * j}[form]
                    Y[j] = X[1, at] * (X[1, 2 * j] if form == "pairs" else 3)

    torch.manual_seed(0)
    ours = torch.randint(-9, 9, (4, columns)).half(), torch.zeros(1024).half()
    expected = [tensor.clone() for tensor in ours]
    tilelang.compile(main, target="sim:sm_80")(*ours)
    tilelang.compile(main, target="reference")(*expected)
    assert all(map(torch.equal, ours, expected))
    source = tilelang.compile(main, target="sm_80").get_kernel_source()
    wide_loads = len(re.findall(r"tl_move<\d+>\([^,]*, &X\[", source))
    assert wide_loads == {"every other": 0, "summed in a variable": 2}.get(form, 1)


@pytest.mark.parametrize("target", ["sim:sm_90a", pytest.param("host:sm_90a", marks=pytest.mark.slow)])
def test_halves_that_start_anywhere_are_shifted_into_place(target):
    @T.prim_func
    def main(X: T.Tensor((267,), "float16"), Y: T.Tensor((12, 256), "float16")):
        with T.Kernel(12, threads=32) as row:
            for j in T.Parallel(256):
                Y[row, j] = X[row + j]

    x = torch.randn(267).half()
    assert torch.equal(tilelang.compile(main, out_idx=1, target=target)(x), x.unfold(0, 256, 1))
    assert "X_around" in tilelang.compile(main, target="sm_90a").get_kernel_source()
