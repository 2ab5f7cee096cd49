"""Gradients through the operations that are written in terms of loops."""

import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from tests.gradients.checks import assert_matches
from tilelang_core import ir
from tilelang_core.simulate.philox import philox

ROWS, N = 3, 19


def then(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]


@T.macro
def routed(x, y):
    top = T.alloc_fragment((ROWS, 4), "float64")
    T.topk(x, 4, top)
    for i, j in T.Parallel(ROWS, 4):
        y[i, j] = T.exp(top[i, j])


@T.macro
def centred(x, y):
    at = T.alloc_fragment((ROWS,), "int32")
    T.reduce_argmin(x, at)
    for i, j in T.Parallel(ROWS, N):
        y[i, j] = x[i, j] * x[i, at[i]]


@T.macro
def dropped(x, y):
    for i, j in T.Parallel(ROWS, N):
        y[i, j] = T.if_then_else(T.random_uniform(5, i * N + j) < 0.5, 0, x[i, j] * 2)


def kept():
    index = np.arange(ROWS * N)
    words = philox(*(np.broadcast_to(each, index.shape).astype(np.uint64) for each in (index // 4, 0, 5)))
    return torch.from_numpy(words[index % 4, index] >= 2**31).view(ROWS, N)


def recurrence(x):
    states = [x[:, 0]]
    for j in range(1, N):
        states.append(states[-1] * x[:, j] + x[:, j])
    return torch.stack(states, 1)


def padded(x):
    return torch.nn.functional.pad(x, (0, N - x.shape[1]))


FORMS = {
    "dropout": (dropped, lambda x: x * 2 * kept()),
    "steps": (lambda x, y: T.copy(x[:, ::-2], y[:, 0:10]), lambda x: padded(x.flip(1)[:, ::2])),
    "mask": (lambda x, y: T.copy(x, y, mask=lambda i, j: j <= i), torch.tril),
    "topk": (routed, lambda x: padded(x.topk(4).values.exp())),
    "argmin": (centred, lambda x: x * x.amin(1, keepdim=True)),
    "sort": (lambda x, y: T.sort(x, y, descending=True), lambda x: x.sort(descending=True).values),
    "scan": (lambda x, y: T.associative_scan((x, x), (T.alloc_shared(x.shape, x.dtype), y), then), recurrence),
    "reduce": (lambda x, y: T.associative_reduce(x, y[:, 0], lambda a, b: a * b), lambda x: padded(x.prod(1, True))),
}


@pytest.mark.parametrize(
    "target", ["reference", *(pytest.param(each, marks=pytest.mark.slow) for each in ("cpu", "sim:sm_90a"))]
)
@pytest.mark.parametrize("name", FORMS)
def test_gradients_are_torchs(name, target):
    form, expected = FORMS[name]

    @T.prim_func
    def main(X: T.Tensor((ROWS, N), "float64"), Y: T.Tensor((ROWS, N), "float64")):
        with T.Kernel(1):
            x, y = T.alloc_fragment((ROWS, N), "float64"), T.alloc_fragment((ROWS, N), "float64")
            T.copy(X, x)
            form(x, y)
            T.copy(y, Y)

    x = torch.randn(ROWS, N, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert_matches(tilelang.compile(main, out_idx=1, target=target), expected, [x])


def test_the_comparisons_of_a_sort_are_printed_once_each():
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            T.sort(X, Y)

    source = tilelang.compile(main, target="sim:sm_90a").get_kernel_source()
    assert 48 <= source.count(" ? ") < 2 * 48  # Each of 24 has two choices. Inlined, there are many times more.


def test_a_sort_is_done_again_as_it_was_written():
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            T.sort(X, Y)

    kernel = tilelang.compile(main, out_idx=1, target="reference")
    assert_matches(kernel, lambda x: x.sort(stable=True).values, [torch.tensor([3.0, 1, 3, -2, 0, 7, 1, 1])], 1e-6)
    statements = ir.walk(stmt for launch in kernel.gradient().prim_func.launches for stmt in launch.body)
    stores = [
        [each for each in stmt.body if isinstance(each, ir.Store)]
        for stmt in statements
        if isinstance(stmt, ir.Parallel)
    ]
    assert max(map(len, stores)) == 8


@pytest.mark.parametrize("swap", [lambda y, x: T.atomic_exch(y, x), lambda y, x: T.atomic_cas(y, 0, x)])
def test_swaps_are_refused_with_their_line(swap):
    @T.prim_func
    def main(X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                swap(Y[i], X[i])

    tilelang.compile(main, target="reference")(torch.ones(4, requires_grad=True), y := torch.zeros(4))
    with pytest.raises(tilelang.TileLangError, match=r"T\.atomic_"):
        y.sum().backward()
