"""A repeated call skips the work of finding its kernel, and must still get the right one."""

import numpy
import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import ArgumentError

OFFSET = 0


def describe(X, table=None, type=1, *, Other=None, scale: T.float32 = 1.0):
    """Its result shows what it was compiled for. Two of its names are also those of the generated code."""
    rows, step, other = T.const("rows, step, other")
    X: T.StridedTensor((rows, T.dynamic("columns")), (step, 1), "float32")
    Other: T.Tensor((other,), "float32")
    Out = T.empty((6,), "float32")
    with T.Kernel(1, threads=1):
        Out[0], Out[1], Out[2] = rows, step, other
        Out[3] = -1 if table is None else table.shape[0]
        Out[4] = (isinstance(type, bool) + 2 * isinstance(type, float)) * 100 + type + OFFSET
        Out[5] = scale
    return Out


@pytest.fixture
def function(monkeypatch):
    function = tilelang.jit(target="reference")(describe)
    function.long_ways = 0
    bind = function._bind

    def counted(args, kwargs):
        function.long_ways += 1
        return bind(args, kwargs)

    monkeypatch.setattr(function, "_bind", counted)
    return function


def test_calls_that_take_turns_each_get_their_own_kernel(function):
    x, other = torch.zeros(2, 4), torch.zeros(3)
    calls = [
        ((x,), {"Other": other}, [2, 4, 3, -1, 1, 1]),
        ((x[:1],), {"Other": other, "scale": 2.0}, [1, 4, 3, -1, 1, 2]),
        ((torch.zeros(2, 8)[:, :4],), {"Other": other[:2]}, [2, 8, 2, -1, 1, 1]),
        ((x, torch.zeros(5)), {"Other": other}, [2, 4, 3, 5, 1, 1]),
        ((x, torch.zeros(6), True), {"Other": other}, [2, 4, 3, 6, 101, 1]),
        ((), {"type": 1.0, "X": x, "Other": other}, [2, 4, 3, -1, 201, 1]),
        ((x,), {"other": 3, "Other": other}, [2, 4, 3, -1, 1, 1]),
    ]
    for _ in range(3):
        before = function.long_ways
        for args, kwargs, want in calls:
            assert function(*args, **kwargs).tolist() == want
    assert function.long_ways == before
    assert function(x[:, :3], Other=other, scale=5.0).tolist() == [2, 4, 3, -1, 1, 5]  # run-time values only
    assert function.long_ways == before
    assert function(numpy.zeros((2, 5), "float32"), Other=other.numpy()).tolist() == [2, 5, 3, -1, 1, 1]


def test_a_repeated_call_sees_a_changed_global(function, monkeypatch):
    x, other = torch.zeros(2, 4), torch.zeros(3)
    for offset in (0, 7, 0):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert [function(x, Other=other)[4] for _ in range(2)] == [1 + offset] * 2


def test_a_declaration_sees_a_changed_global_beside_its_own_sizes(monkeypatch):
    @tilelang.jit(target="reference")
    def last(X):
        rows = T.const("rows")
        X: T.Tensor((rows, 2 + OFFSET), "float32")
        Out = T.empty((1,), "float32")
        with T.Kernel(1, threads=1):
            Out[0] = X[0, X.shape[1] - 1]
        return Out

    for offset in (0, 0, 1):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert last(torch.arange(2.0 + offset)[None]) == 1 + offset


def test_a_bad_call_after_a_good_one_is_refused(function):
    x, other = torch.zeros(2, 4), torch.zeros(3)
    function(x, Other=other)
    for args, kwargs in [((), {}), ((x,), {"X": x}), ((x,), {"typo": 1}), ((x.double(),), {}), (([1],), {})]:
        with pytest.raises(ArgumentError):
            function(*args, Other=other, **kwargs)


def test_a_tuned_function_searches_for_each_shape_and_obeys_a_given_argument():
    searched = []

    def configs(X):
        searched.append(len(X))
        return [{"block": len(X)}]

    @tilelang.autotune(configs=lambda X, block=None: [{"block": 0}] if block else configs(X), warmup=0, rep=0)
    @tilelang.jit(target="reference")
    def chosen(X, block=9):
        X: T.Tensor((T.dynamic("n"),), "float32")
        Out = T.empty((1,), "int32")
        with T.Kernel(1, threads=1):
            Out[0] = block
        return Out

    for _ in range(3):
        assert [chosen(torch.zeros(2)), chosen(torch.zeros(3)), chosen(torch.zeros(2), block=9)] == [2, 3, 9]
    assert searched == [2, 3]
    assert chosen._shortcuts.find(torch.zeros(3))


@pytest.mark.parametrize("values", [{4}, numpy.array([4]), torch.tensor([4]), iter([4])])
def test_a_tuned_factory_is_found_again_and_follows_a_global(values, monkeypatch):
    @tilelang.autotune(configs={"block": values}, search="first")
    @tilelang.jit(out_idx=0, target="reference")
    def factory(n, block=9):
        @T.prim_func
        def main(Out: T.Tensor((1,), "int32")):
            with T.Kernel(1, threads=1):
                Out[0] = n * block + OFFSET

        return main

    for offset in (0, 0, 1):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert [factory(1)() - offset, factory(2)() - offset, factory(2, block=9)() - offset] == [4, 8, 18]
    assert factory._shortcuts.find(2) == (factory(2), None)
