"""A call is checked against the kernel's signature, by name, on every target alike."""

import traceback

import numpy
import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import ArgumentError, KernelError
from tilelang_core.runtime.torch_internals import matcher


def scaled_copy(rows=None, **settings):
    rows = rows or T.dynamic("rows")

    @T.prim_func
    def scale(X: T.Tensor((rows, 4), "float32"), Y: T.Tensor((rows, 4), "float32"), factor: T.float32, shift: T.int8):
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(4):
                Y[row, j] = X[row, j] * factor + shift

    return tilelang.compile(scale, target="reference", **settings)


X = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X, 1.0), r"takes 4 arguments \(X, Y, factor, shift\), but got 3"),
        ((X, None, 1.0, 0), "Y is None, but the kernel uses it"),
        ((None, X, 1.0, 0), "X is None, but the kernel uses it"),
        ((X.tolist(), X, 1.0, 0), "X must be a torch tensor, but is of type list"),
        ((X, [1], 1.0, 0), "Y must be a torch tensor, but is of type list"),
        ((X, X.half(), 1.0, 0), "Y must be torch.float32, but is torch.float16"),
        ((torch.tensor(1.0), X, 1.0, 0), r"X must have 2 dimensions, but has shape \(\)"),
        ((X, X[None], 1.0, 0), "Y must have 2 dimensions"),
        ((X, torch.ones(2, 4), 1.0, 0), r"Y must have shape \(3, 4\), but has \(2, 4\) \(rows is read from X\)"),
        ((torch.ones(3, 5), X, 1.0, 0), r"X must have shape \(3, 4\), but has \(3, 5\)"),
        ((torch.ones(4, 3).T, X, 1.0, 0), "X must be contiguous"),
        ((X.to_sparse(), X, 1.0, 0), "X is a torch.sparse_coo tensor"),
        ((X, X.to("meta"), 1.0, 0), "Y is on meta, but the target reference takes cpu tensors"),
        ((X.to("meta"), X, 1.0, 0), "X is on meta"),
        ((X.to("meta"), X.to("meta"), 1.0, 0), "X is on meta"),
        ((X, X, "2", 0), "factor must be a number"),
        ((X, X, 1.0, 1.5), "shift must be an integer"),
        ((torch.ones(1, 4).expand(2**31, 4), X, 1.0, 0), "rows is 2147483648, which int32 cannot hold"),
    ],
)
def test_a_bad_call_names_the_argument(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        scaled_copy()(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: setattr(y, "data", y.int()), "Y must be torch.float32"),
        (lambda y: y.resize_(2, 4), "Y must have shape"),
        (lambda y: y.unsqueeze_(2), "Y must have 2 dimensions"),
        (lambda y: y.as_strided_((3, 4), (1, 3)), "Y must be contiguous"),
        (lambda y: y.untyped_storage().resize_(0), "Y has no memory"),
    ],
)
def test_a_tensor_that_changes_after_a_good_call_is_checked_again(change, message):
    kernel, y = scaled_copy(rows=3), torch.ones(3, 4)
    kernel(X, y, 1.0, 0)
    change(y)
    with pytest.raises(ArgumentError, match=message):
        kernel(X, y, 1.0, 0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused_also_after_a_good_call():
    kernel = scaled_copy(rows=3)
    kernel(X, X.clone(), 1.0, 0)
    with pytest.raises(ArgumentError, match="Y is a nested tensor"):
        kernel(X, torch.nested.nested_tensor(list(X)), 1.0, 0)


def test_only_tensors_like_the_first_skip_the_checks():
    matches = matcher([X], [True])
    assert matches(torch.zeros(3, 4))
    others = [None, X.numpy(), X.to("meta"), X.to_sparse(), X._neg_view(), X.half(), X[:2], torch.ones(4, 3).T]
    assert not any(map(matches, others))


def test_a_bad_call_shows_no_frames_from_inside():
    with pytest.raises(ArgumentError) as caught:
        scaled_copy()(X, X.half(), 1.0, 0)
    assert not [frame for frame in traceback.extract_tb(caught.tb) if frame.filename.endswith("runtime/arguments.py")]


def test_passing_an_output_says_to_leave_it_out():
    with pytest.raises(ArgumentError, match="leave out Y"):
        scaled_copy(out_idx=1)(X, X, 1.0, 0)


@pytest.mark.parametrize(
    ("factor", "shift", "want"),
    [(2, 1, 3), (True, True, 2), (numpy.float32(0.5), numpy.int64(2), 2.5), (float("inf"), -128, float("inf"))],
)
def test_scalars_convert_to_their_declared_width(factor, shift, want):
    assert scaled_copy(out_idx=1)(X, factor, shift).unique().tolist() == [want]


def test_outputs_come_bare_or_as_a_list_in_the_order_asked():
    order = [-3, 0]
    both = scaled_copy(out_idx=[1])
    assert both(X, 2.0, 0).equal(X * 2) and both.out_idx == [1]
    assert scaled_copy()(X, X.clone(), 1.0, 0) == []

    @T.prim_func
    def pair(A: T.Tensor((2,), "int32"), B: T.Tensor((3,), "bool"), unused: T.int32, other: T.int32):
        with T.Kernel(1):
            T.fill(A, 5)
            T.fill(B, True)

    b, a = tilelang.compile(pair, order, target="reference")(0, 0)
    assert (a.tolist(), b.tolist(), order) == ([5, 5], [True] * 3, [-3, 0])


@pytest.mark.parametrize(
    ("out_idx", "message"),
    [(4, "has 4 parameters"), (-1, "shift, which is not a tensor"), ([1, -3], "Y twice"), ("Y", "an int")],
)
def test_a_bad_out_idx_is_refused(out_idx, message):
    with pytest.raises(ArgumentError, match=message):
        scaled_copy(out_idx=out_idx)


def test_a_size_is_solved_from_a_linear_extent():
    n = T.dynamic("n")

    @T.prim_func
    def gaps(Posts: T.Tensor((2 * n + 1,), "int32"), Out: T.Tensor((n - 1,), "int32")):
        with T.Kernel(n, threads=32) as i:
            Out[i] = Posts[2 * i + 2] + n

    kernel = tilelang.compile(gaps, -1, target="reference")
    assert kernel(torch.arange(7, dtype=torch.int32)).tolist() == [5, 7]
    with pytest.raises(ArgumentError, match=r"Posts must have shape \(5,\), but has \(6,\)"):
        kernel(torch.arange(6, dtype=torch.int32))
    with pytest.raises(ArgumentError, match=r"give Out the shape \(-1,\)"):
        kernel(torch.arange(1, dtype=torch.int32))


def test_a_size_that_no_input_gives_is_refused_at_compile_time():
    n = T.dynamic("n")

    @T.prim_func
    def square(X: T.Tensor((n * n,), "int32")):
        with T.Kernel(1):
            X[0] = n

    with pytest.raises(KernelError, match="no input tensor gives the dynamic size n"):
        tilelang.compile(square, target="reference")


def test_an_untouched_tensor_may_be_none_and_its_size_comes_from_elsewhere():
    n = T.dynamic("n")

    @T.prim_func
    def length(A: T.Tensor((n,), "int32"), B: T.Tensor((n,), "int32"), Out: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            Out[0] = n

    kernel, five = tilelang.compile(length, -1, target="reference"), torch.zeros(5, dtype=torch.int32)
    assert [kernel(*pair).item() for pair in ((five, None), (None, five), (None, None))] == [5, 5, 0]
    with pytest.raises(ArgumentError, match="B must have shape"):
        kernel(five, five[1:])


def test_a_negated_view_is_refused():
    @T.prim_func
    def main(X: T.StridedTensor((4,), (2,)), Y: T.Tensor(4)):
        with T.Kernel(1):
            T.copy(X, Y)

    kernel, z = tilelang.compile(main, out_idx=-1, target="reference"), torch.full((4,), 1j)
    assert kernel(z.imag).tolist() == [1] * 4
    with pytest.raises(ArgumentError, match="resolve_neg"):
        kernel(z.conj().imag)


def test_strides_are_checked_except_along_an_extent_of_one():
    a, b, pitch = T.dynamic("a, b, pitch")

    @T.prim_func
    def first_column(
        A: T.StridedTensor((a, 2), (pitch, 1), "float32"),
        B: T.StridedTensor((b, 2), (pitch, 1), "float32"),
        Out: T.Tensor((b,), "float32"),
    ):
        with T.Kernel(b, threads=32) as i:
            Out[i] = A[0, 0] + B[i, 0]

    kernel, wide = tilelang.compile(first_column, -1, target="reference"), torch.arange(15.0).view(3, 5)
    assert kernel(torch.ones(1, 2), wide[:, :2]).tolist() == [1, 6, 11]
    with pytest.raises(ArgumentError, match=r"B must have strides \(2, 1\), but has \(5, 1\)"):
        kernel(torch.ones(2, 2), wide[:, :2])


@pytest.mark.parametrize("storage", [torch.uint8, torch.int8, torch.int32])
def test_a_packed_tensor_counts_logical_elements(storage):
    n = T.dynamic("n")

    @T.prim_func
    def unpack(Packed: T.Tensor((1, n), "int4"), Out: T.Tensor((n,), "int32"), Again: T.Tensor((n,), "int4")):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                Out[i] = Packed[0, i]
                Again[i] = Packed[0, i]

    data = torch.tensor([[0x21, 0x43, 0x65, 0xF7]], dtype=torch.uint8)
    out, again = tilelang.compile(unpack, [1, 2], target="reference")(data.view(storage))
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7, -1]
    assert again.view(torch.uint8).equal(data[0])


def test_bool_takes_bytes_but_float8_takes_only_its_own_encoding():
    @T.prim_func
    def masked(Mask: T.Tensor((2,), "bool"), X: T.Tensor((2,), "float8_e4m3"), Out: T.Tensor((2,), "bfloat16")):
        with T.Kernel(1):
            for i in T.Parallel(2):
                Out[i] = T.if_then_else(Mask[i], T.cast(X[i], "float32"), 0.0)

    kernel, mask = tilelang.compile(masked, -1, target="reference"), torch.tensor([0, 1], dtype=torch.int8)
    x = torch.tensor([2.0, 3.0])
    assert kernel(mask, x.to(torch.float8_e4m3fn)).tolist() == [0, 3]
    with pytest.raises(ArgumentError, match=r"X must be torch\.float8_e4m3fn"):
        kernel(mask, x.to(torch.float8_e4m3fnuz))


def test_names_that_the_launcher_uses_are_free_for_parameters():
    @T.prim_func
    def clash(device: T.Tensor((1,), "int32"), arguments: T.int32, 长度: T.int32, 宽度: T.int32):
        with T.Kernel(1):
            device[0] = arguments + 长度 * 宽度

    assert tilelang.compile(clash, 0, target="reference")(1, 2, 3).item() == 7


@pytest.mark.parametrize("form", ["plain", "named", "beside an index"])
def test_a_call_that_breaks_an_assumption_on_its_sizes_is_refused(form):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            if form == "named":
                vectors = n // 4
                T.assume(vectors * 4 == n)
            else:
                T.assume((n > 0 if form == "plain" else block < n) and n % 4 == 0)
            T.fill(X[block * 32 : block * 32 + 32], 1)

    kernel = tilelang.compile(main, target="cpu")
    kernel(torch.zeros(0))
    kernel(x := torch.zeros(8))
    assert x.sum() == 8
    with pytest.raises(ArgumentError, match=r"T.assume .* \[\(6,\)\]"):
        kernel(x := torch.zeros(6))
    assert not x.any()


def test_an_untested_assumption_on_a_size_drops_no_bounds_test():
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), wanted: T.int32):
        with T.Kernel(1, threads=32):
            for i in T.serial(32):
                if wanted > 0:
                    T.assume(i < wanted and n >= 32 and n % 32 == 0)
                    X[i] = 1

    memory = torch.zeros(32)
    tilelang.compile(main, target="host:sm_90a")(memory[:6], 32)
    assert memory.tolist() == [1] * 6 + [0] * 26
