"""A load that is widened must serve every use of the element."""

import numpy as np

import tilelang.language as T
from tile_cuda.chip import describe
from tile_cuda.semantics import SEMANTICS
from tilelang_core.passes.pipeline import lower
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
