"""The sums of a ragged last round are split. A chip of few cores keeps these grids small."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tile_cuda import rates
from tilelang_core import ir
from tilelang_core.passes.shape.tail import Tail

CORES = 6


@pytest.fixture(autouse=True)
def few_cores(monkeypatch):
    """Its meetings cost nothing, so that short sums are split."""
    changes = {"cores": CORES, "meeting": 1, "latency": 1, "store_bytes": 4096, "cluster_shares": (1.0,) * 3}
    monkeypatch.setattr(rates, "_HOPPER", rates._HOPPER.model_copy(update=changes))


def product(batch, m, n, k, by_tile=False):
    """`by_tile` shows where tiles end, so that they cannot change."""

    @T.prim_func
    def main(
        A: T.Tensor((batch, m, k), "float16"), B: T.Tensor((n, k), "float16"), C: T.Tensor((batch, m, n), "float32")
    ):
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, 64), batch, threads=128) as (x, y, z):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
                T.copy(A[z, y * 64, step * 64], a)
                T.copy(B[x * 64, step * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                C[z, y * 64 + i, x * 64 + j] += total[i, j] + (i + j if by_tile else 1)

    return main


def check(kernel, batch, m, n, k, by_tile=False):
    a, b, c = (torch.randint(-2, 3, shape).float() for shape in ((batch, m, k), (n, k), (batch, m, n)))
    want = c + a @ b.T + (torch.arange(m)[:, None] % 64 + torch.arange(n) % 64 if by_tile else 1)
    kernel(a.half(), b.half(), c)
    assert torch.equal(c, want)


@pytest.mark.parametrize(
    ("grid", "dim", "first"),
    [((7, 2, 1), 0, 6), ((2, 4, 1), 1, 3), ((1, 1, 13), 2, 12), ((2, 2, 1), 1, 0), ((3, 2, 1), 0, 3)],
)
def test_the_head_fills_whole_rounds(grid, dim, first):
    assert Tail.of(ir.as_exprs(grid), CORES) == Tail(dim, ir.as_expr(first))


@pytest.mark.parametrize("sizes", [(1, 420, 64), (1, 40, 400), (7, 24, 56)], ids=["rows", "columns", "batch"])
def test_constant_sizes(sizes):
    kernel = tilelang.compile(product(*sizes, 1536, by_tile=True), target="sim:sm_90a")
    assert any("each sum of the last round" in remark.text for remark in kernel.report)
    check(kernel, *sizes, 1536, by_tile=True)


@pytest.mark.parametrize("dynamic", ["m", pytest.param("bmnk", marks=pytest.mark.slow)])
def test_dynamic_sizes(dynamic, monkeypatch):
    from tilelang_core.simulate import machine

    calls, run = [], machine.run

    def watched(lowered, chip, semantics, arguments):
        calls.append({size.name: arguments[size] for size in lowered.derived})
        return run(lowered, chip, semantics, arguments)

    monkeypatch.setattr(machine, "run", watched)
    sizes = [T.dynamic(name) if name in dynamic else size for name, size in zip("bmnk", (1, 0, 56, 1536), strict=True)]
    kernel = tilelang.compile(product(*sizes), target="sim:sm_90a")
    if dynamic == "m":
        for m in (400, 9, 330):
            check(kernel, 1, m, 56, 1536)
        assert [call["unshared"] for call in calls] == [6, 0, 2**31 - 1]
    else:
        for shape in [(7, 24, 56, 1536), (2, 70, 72, 1544), (1, 9, 8, 1600), (4, 100, 8, 1536), (1, 400, 8, 8)]:
            check(kernel, *shape)
        assert [call["unshared"] for call in calls] == [6, 2**31 - 1, 0, 3, 2**31 - 1]
