"""Eager style, the short form and the builder."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core import ir
from tilelang_core.errors import ArgumentError, KernelError


@tilelang.jit
def scale(X, factor: T.float32, offset=0, dtype="float32"):
    rows, step = T.const("rows, step")
    columns = T.dynamic("columns")
    assert rows % 2 == 0, "odd"
    X: T.StridedTensor[(rows, columns), (step, 1), dtype]
    Y = T.empty(rows, columns, dtype=X.dtype)
    Size = T.empty((1,), "int32")
    with T.Kernel(min(rows, 64)) as b:
        for j in T.Parallel(columns):
            Y[b, j] = X[b, j] * factor + offset
        Size[0] = step
    return Size, Y


def test_eager_sizes_come_from_the_tensors():
    x = torch.randn(4, 9)
    size, y = scale(x[:, :5], 2.0, offset=1)
    assert size.item() == 9 and torch.equal(y, x[:, :5] * 2 + 1)
    assert scale.compile(x[:, :7], 3.0, offset=1) is scale.compile(rows=4, step=9, offset=1)
    assert scale.compile(x, 3.0, offset=1) is not scale.compile(x, 3.0, offset=1.0)


def test_eager_mistakes():
    with pytest.raises(AssertionError, match="odd"):
        scale(torch.randn(3, 2), 1.0)
    with pytest.raises(ArgumentError, match="Did you mean `offset`"):
        scale(torch.randn(2, 2), 1.0, ofset=1)
    with pytest.raises(ArgumentError, match="`X` must be a tensor with 2 dimensions"):
        scale(torch.randn(2), 1.0)
    with pytest.raises(KernelError, match="`rows` is not a whole dimension"):
        scale.compile(step=3)


def test_a_packed_size_counts_elements():
    @tilelang.jit
    def unpack(X):
        n = T.const("n")
        X: T.Tensor[[n], T.int4]
        Y = T.empty(n, "int8")
        with T.Kernel(1):
            T.copy(X, Y)
        return Y

    assert unpack(torch.tensor([0x21, 0x7F], dtype=torch.int8)).tolist() == [1, 2, -1, 7]


def test_a_factory_may_delegate():
    def build(n):
        @T.prim_func
        def main(Y: T.Tensor(n)):
            with T.Kernel(1):
                T.fill(Y, n)

        return main

    @tilelang.jit(out_idx=0)
    def factory(n):
        return build(n)

    assert factory(2)().tolist() == [2, 2]


def test_the_short_form_covers_what_it_writes():
    @tilelang.jit
    def double(X, Y, tile):
        for i, j in T.Parallel(tile, 4):
            Y[by * tile + i, bx * 4 + j] = 2 * X[by * tile + i, bx * 4 + j]  # noqa: F821

    x, y = torch.randn(17, 8), torch.zeros(17, 8)
    double(x, y, 8)
    assert torch.equal(y, 2 * x)
    assert ir.as_ints(double.get_tir(x, y, 8).launches[0].grid) == (2, 3, 1)


def test_the_short_form_reads_a_named_element_at_once():
    @tilelang.jit
    def take(X, Y):
        old = X[bx]  # noqa: F821
        X[bx] = 0  # noqa: F821
        Y[bx] = old  # noqa: F821

    take(torch.ones(3), y := torch.zeros(3))
    assert y.tolist() == [1, 1, 1]


def test_the_short_form_refuses_a_grid_that_it_cannot_derive():
    @tilelang.jit
    def total(X, Y):
        T.atomic_add(Y[0], X[bx])  # noqa: F821

    with pytest.raises(KernelError, match=r"(?s)along `bx` cannot be derived.*T.Kernel"):
        total(torch.ones(4), torch.zeros(1))


def test_the_builder():
    p = tilelang.Program(grid=(tilelang.cdiv(20, 16),), block=(16, 16))
    a, b = p.tensor("A", (20, 32), "float16"), p.tensor("B", (32, 16), "float16")
    c, d = p.tensor("C", (20, 16), "float32"), p.tensor("D", (10,), "float16")
    rows, columns = p.pid(0) * 16 + tilelang.arange(0, 16), tilelang.arange(16)
    for start in tilelang.range(0, 32, 16):
        product = tilelang.dot(p.load(a, [rows, start + columns]), p.load(b, [start + columns, columns]))
        p.atomic_add(c, [rows, columns], product)
    p.store(d, [rows], p.load(a, [rows * 2, 3]) * 2 + 1)

    x, y = torch.randint(-3, 4, (20, 32)).half(), torch.randint(-3, 4, (32, 16)).half()
    product, column = torch.zeros(20, 16), torch.zeros(10).half()
    tilelang.compile(p)(x, y, product, column)
    assert torch.equal(product, x.float() @ y.float()) and torch.equal(column, x[::2, 3] * 2 + 1)
