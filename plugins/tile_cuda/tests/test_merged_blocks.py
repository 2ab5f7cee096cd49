"""A block does the work of several that load the same weights, and every result stays as it was."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tile_cuda import rates

ROWS = T.dynamic("rows")
K, N = 512, 8


@pytest.fixture(autouse=True)
def small_card(monkeypatch):
    monkeypatch.setattr(rates, "_HOPPER", rates._HOPPER.model_copy(update={"cores": 1}))


def projection(rows, finish="store"):
    @T.prim_func
    def main(X: T.Tensor((rows, K), "float32"), W: T.Tensor((N, K), "float32"), Y: T.Tensor((rows, N), "float32")):
        with T.Kernel(rows, threads=128) as row:
            x = T.alloc_shared((K,), "float32")
            products = T.alloc_fragment((N, K), "float32")
            y = T.alloc_fragment((N,), "float32")
            T.copy(X[row, :], x)
            for n, k in T.Parallel(N, K):
                products[n, k] = x[K - 1 - k] * W[n, k]
            T.reduce_sum(products, y, dim=1)
            for n in T.Parallel(N):
                if finish == "store":
                    Y[row, n] = y[n]
                elif finish == "update":
                    Y[row, n] += y[n]
                else:
                    T.atomic_add(Y[row, n], y[n])

    return main


def factors(kernel):
    return [remark.count for remark in kernel.report if remark.code == "schedule.merged_blocks"]


def check(kernel, rows, adds=False):
    x, w, y = (torch.randint(-4, 5, shape).float() for shape in ((rows, K), (N, K), (rows, N)))
    expected = x.flip(1) @ w.T + y * adds
    kernel(x, w, y)
    assert torch.equal(y, expected)


@pytest.mark.parametrize("finish", ["store", "update", "atomic"])
def test_each_row_is_done_once_at_any_size(finish):
    kernel = tilelang.compile(projection(ROWS, finish), target="sim:sm_90a")
    assert factors(kernel) == [4]
    for rows in (1, 12, 13):
        check(kernel, rows, adds=finish != "store")


def test_a_small_grid_stays_and_the_option_keeps_any():
    assert not factors(tilelang.compile(projection(3), target="sim:sm_90a"))
    assert not factors(tilelang.compile(projection(64), target="sim:sm_90a", pass_configs={"tl.keep_tiles": True}))


@pytest.mark.slow
def test_the_printed_code_and_the_explanation():
    tilelang.disable_cache()
    try:
        kernel = tilelang.compile(projection(13), target="host:sm_90a")
    finally:
        tilelang.enable_cache()
    assert factors(kernel) == [4]
    check(kernel, 13)
    assert "work of 4" in tilelang.compile(projection(ROWS), target="sim:sm_90a").explain()
