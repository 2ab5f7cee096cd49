"""A kernel in the autograd graph: its gradient is right however it is called, or `backward` is an error."""

import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tilelang
import tilelang.language as T
from tilelang_core import ir
from tilelang_core.errors import ArgumentError, UnsupportedError

N = T.dynamic("n")
Vector = T.Tensor((N,), "float32")


@T.prim_func
def square(X: Vector, Y: Vector, factor: T.float32):
    with T.Kernel(N, threads=1) as i:
        Y[i] = X[i] * X[i] * factor


@T.prim_func
def by_thread(X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
    with T.Kernel(1, threads=4):
        Y[T.get_thread_binding()] = X[T.get_thread_binding()] * 3


@pytest.fixture(scope="module")
def returning():
    return warmed(tilelang.compile(square, 1, target="cpu"), torch.ones(4), 1.0)


@pytest.fixture(scope="module")
def writing():
    return warmed(tilelang.compile(square, target="cpu"), torch.ones(4), torch.ones(4), 1.0)


@pytest.fixture(scope="module")
def refusing():
    return tilelang.compile(by_thread, 1, target="reference")


def warmed(kernel, *arguments):
    """Later calls meet the fast path first."""
    kernel(*arguments)
    return kernel


def torch_returning(x, factor):
    return x.clone().square() * factor


def torch_writing(x, y, factor):
    torch.ops.aten.alias(y).copy_(torch_returning(x, factor))


def into(kernel, x, y, whole):
    kernel(x, y, 3.0)
    return whole


def variable():
    return torch.tensor([1.0, -2, 3, 0.5], requires_grad=True)


def gradient(function):
    x = variable()
    result = function(x)
    return torch.autograd.grad((result * torch.arange(1, len(result) + 1)).sum() + x.sum(), x)[0]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


USES = {
    "returned": lambda returning, writing, x: returning(x, 3.0),
    "scalar": lambda returning, writing, x: returning(x + 1, x[1]),
    "written": lambda returning, writing, x: into(writing, x, y := torch.empty(4), y),
    "in place": lambda returning, writing, x: into(writing, y := x * 1, y, y),
    "overwritten": lambda returning, writing, x: into(writing, x + 1, y := x * 1, y),
    "slice": lambda returning, writing, x: into(writing, x, (y := x.repeat(2))[2:6], y),
    "halves": lambda returning, writing, x: into(writing, (y := x.repeat(2))[:4], y[4:], y),
    "checkpoint": lambda returning, writing, x: checkpoint(lambda x: returning(x.sin(), 3.0), x, use_reentrant=False),
    "checkpoint in place": lambda returning, writing, x: checkpoint(
        lambda x: into(writing, y := x.sin(), y, y), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", USES)
def test_the_gradient_is_torchs(returning, writing, use):
    expected = gradient(lambda x: USES[use](torch_returning, torch_writing, x))
    torch.testing.assert_close(gradient(lambda x: USES[use](returning, writing, x)), expected)


@pytest.mark.parametrize("use", USES)
def test_so_it_is_in_a_compiled_function(returning, writing, use):
    expected = gradient(lambda x: USES[use](torch_returning, torch_writing, x))
    torch.testing.assert_close(gradient(compiled(lambda x: USES[use](returning, writing, x))), expected)


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_write_to_a_compiled_functions_input_joins_its_history(writing, needs_grad):
    def use(function, x):
        y = x * 1 if needs_grad else torch.ones(4)
        return function(x + 1, y) + y

    expected = gradient(lambda x: use(lambda x, y: into(torch_writing, x, y, y) * 2, x))
    torch.testing.assert_close(gradient(lambda x: use(compiled(lambda x, y: into(writing, x, y, y) * 2), x)), expected)


def test_a_chunk_and_a_reentrant_checkpoint(returning, writing):
    x = variable()
    writing(x, (y := torch.zeros(8)).chunk(2)[1], 3.0)
    (y.sum() + checkpoint(returning, x, 1.0, use_reentrant=True).sum()).backward()
    torch.testing.assert_close(x.grad, 8 * x.detach())


def test_sizes_stay_symbolic(returning):
    torch.compiler.reset()
    function = torch.compile(lambda x: returning(x, 3.0).sum(), backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (5, 9):
        with torch.compiler.set_stance("default" if size == 5 else "fail_on_recompile"):
            function(x := torch.randn(size, requires_grad=True)).backward()
        torch.testing.assert_close(x.grad, 6 * x.detach())


def test_a_second_derivative(returning, writing):
    for function in (lambda x: returning(returning(x, 1.0), 1.0), lambda x: into(writing, y := x * x / 3**0.5, y, y)):
        x = variable()
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 12 * x.detach() ** 2)


def test_nothing_is_derived_before_backward():
    kernel = tilelang.compile(square, 1, target="reference")
    for function in (kernel, compiled(lambda x, factor: kernel(x, factor))):
        assert function(variable(), 2.0).requires_grad
    assert not kernel._derivatives._made


def test_an_input_that_changes_before_backward_is_noticed(returning):
    result = returning(y := variable() * 1, 3.0)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_tensors_that_partly_overlap_are_refused():
    kernel, y = tilelang.compile(square, target="reference"), variable().repeat(2)
    kernel(y[1:2], y.detach()[1:2], 3.0)
    kernel(y[:1], y[1:2], 3.0)
    with torch.no_grad():
        view = y[4:]
    kernel(y[:4], view, 3.0)
    with pytest.raises(UnsupportedError, match=r"view from torch\.no_grad"):
        y.sum().backward()

    @T.prim_func
    def first_half(X: T.Tensor((4,), "float32"), Y: T.Tensor((2,), "float32")):
        with T.Kernel(2, threads=1) as i:
            Y[i] = X[i] * X[i]

    y = variable() * 1
    tilelang.compile(first_half, target="reference")(y, y[:2])
    with pytest.raises(UnsupportedError, match="Y overlaps X"):
        y.sum().backward()


def test_a_result_that_the_loss_does_not_use_is_no_obstacle(refusing):
    def model(x):
        return (x * 2).sum(), refusing(x)

    for function in (model, compiled(model)):
        function(x := variable())[0].backward()
        assert x.grad.tolist() == [2] * 4
        with pytest.raises(UnsupportedError, match=r"(?s)a gradient has reached by_thread.*test_gradients\.py"):
            function(x)[1].sum().backward()


def test_an_exported_program_has_gradients(returning):
    class Model(torch.nn.Module):
        def forward(self, x):
            return returning(x, 3.0) + x

    torch.export.export(Model(), (torch.ones(4),)).module()(x := variable()).sum().backward()
    torch.testing.assert_close(x.grad, 6 * x.detach() + 1)


SETTINGS = {"factor": 2}


def test_a_graph_whose_function_has_changed_has_no_stale_gradient(monkeypatch):
    @tilelang.jit(target="reference")
    def scaled(X: Vector):
        Y = T.empty((N,), "float32")
        with T.Kernel(N, threads=1) as i:
            Y[i] = X[i] * SETTINGS["factor"]
        return Y

    function = compiled(lambda x: scaled(x))
    assert gradient(function).tolist() == [3, 5, 7, 9]
    monkeypatch.setitem(SETTINGS, "factor", 5)
    with pytest.raises(UnsupportedError, match="has changed since"):
        gradient(function)
    assert gradient(compiled(lambda x: scaled(x))).tolist() == [6, 11, 16, 21]


def test_sums_have_one_order_when_torch_asks():
    @T.prim_func
    def main(X: T.Tensor((4096, 8), "float32"), W: T.Tensor((8,), "float16"), Y: T.Tensor((4096, 8), "float32")):
        with T.Kernel(4096) as b:
            for j in T.Parallel(8):
                Y[b, j] = X[b, j] * W[j]

    kernel, x = tilelang.compile(main, -1, target="cpu"), torch.rand(4096, 8)
    w = torch.ones(8).half().requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        (found,) = torch.autograd.grad(kernel(x, w).sum(), w)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(found, sum(x.unbind()).half())
    ((request, derived),) = kernel._derivatives._made.items()
    statements = ir.walk(stmt for launch in derived.prim_func.launches for stmt in launch.body)
    assert request.deterministic and not any(isinstance(stmt, ir.Atomic) for stmt in statements)


def test_calls_of_the_same_types_keep_their_own_values(returning):
    x = torch.arange(4.0, requires_grad=True)
    results = [returning(x, factor) for factor in (1.0, 2.0, 3.0)]
    assert [torch.autograd.grad(each.sum(), x)[0][1].item() for each in results] == [2, 4, 6]

    factor = torch.tensor(2.0, requires_grad=True)
    returning(x.detach(), factor)
    with torch.inference_mode():
        unversioned = torch.arange(4.0)
    result = returning(unversioned, factor)
    with torch.inference_mode():
        unversioned.zero_()
    assert torch.autograd.grad(result.sum(), factor)[0].item() == 14


def test_the_derived_kernel_is_a_kernel(returning, tmp_path):
    derived, x = returning.gradient(wrt=["X", "factor"]), torch.arange(4.0)
    assert [each.tolist() for each in derived(x, 3.0, torch.ones(4))] == [[0, 6, 12, 18], [14]]
    assert "dX" in derived.prim_func.script() and "X[i] * X[i] * factor" in str(derived.explain())
    with pytest.raises(ArgumentError, match="one or more of: X, factor"):
        returning.gradient(wrt=["Y"])

    returning.export(tmp_path / "forward")
    returning.gradient().export(tmp_path / "backward")
    loaded = tilelang.load(tmp_path / "forward")
    with pytest.raises(UnsupportedError, match="exported kernel"):
        gradient(lambda x: loaded(x, 3.0))
    loaded.set_backward(tilelang.load(tmp_path / "backward"))
    for kernel in (loaded, pickle.loads(pickle.dumps(loaded))):
        torch.testing.assert_close(gradient(lambda x, k=kernel: k(x, 3.0)), gradient(lambda x: returning(x, 3.0)))


@tilelang.jit(target="reference")
def straight_through(dY: Vector, tile=4):
    dX = T.empty((N,), "float32")
    with T.Kernel(T.ceildiv(N, tile)) as b:
        T.copy(dY[b * tile : (b + 1) * tile], dX[b * tile])
    return dX


@tilelang.jit(target="reference", backward=straight_through)
def rounded(X: Vector):
    Y = T.empty((N,), "float32")
    with T.Kernel(N, threads=1) as i:
        Y[i] = T.floor(X[i])
    return Y


def test_the_authors_backward_takes_the_place_of_the_derived_one():
    for function in (rounded, compiled(lambda x: rounded(x))):
        assert gradient(function).tolist() == [2, 3, 4, 5]


def test_a_function_gets_tensors_by_name():
    kernel = tilelang.compile(square, target="reference")
    kernel.set_backward(lambda dY, X, Y_after: {"X": 2 * dY * Y_after / X})
    torch.testing.assert_close(
        gradient(lambda x: into(kernel, x, y := torch.empty(4), y)), gradient(lambda x: 3 * x * x)
    )
    with pytest.raises(UnsupportedError, match="gives no gradient of Y"):
        gradient(lambda x: into(kernel, x, y := x * 1, y))
    with pytest.raises(UnsupportedError, match="takes no dY"):
        gradient(lambda x: into(kernel.set_backward(lambda X: X), x, y := torch.empty(4), y))
    with pytest.raises(ArgumentError, match="takes grad, which names nothing"):
        kernel.set_backward(lambda grad: grad)(variable(), torch.empty(4), 1.0)


def test_inference_takes_parameters_in_every_mode(returning, writing):
    weight = torch.nn.Parameter(torch.ones(4))
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode) * 2:
        with mode():
            first, second = torch.zeros(2, 4).unbind()
            writing(weight, first, 2.0)
            writing(first, second, 2.0)
            result = returning(second, 2.0)
        assert (result.tolist(), result.requires_grad) == ([128] * 4, mode is torch.enable_grad)


def test_a_kernel_first_called_on_a_parameter_still_tracks_it():
    kernel, weight = tilelang.compile(square, 1, target="cpu"), torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        kernel(weight, 1.0)
    assert kernel(weight, 1.0).requires_grad


def test_a_leaf_is_written_only_with_autograd_off(writing):
    weight = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(ArgumentError, match="writes Y, which is a leaf that requires grad"):
        writing(torch.ones(4), weight[:4], 2.0)
    assert weight.eq(1).all()
    with torch.no_grad():
        writing(weight, weight, 2.0)
    assert weight.eq(2).all() and weight.is_leaf


def test_a_function_gives_the_rule_for_tangents(returning):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_forward(x)
            return returning(x, 1.0)

        @staticmethod
        def jvp(ctx, tangent):
            return 2 * ctx.saved_tensors[0] * tangent

    with forward_ad.dual_level():
        dual = Square.apply(forward_ad.make_dual(torch.ones(4), torch.ones(4)))
        assert forward_ad.unpack_dual(dual).tangent.tolist() == [2] * 4


def test_a_tangent_is_refused(returning):
    with forward_ad.dual_level(), torch.no_grad():
        assert returning(torch.ones(4), 2.0).tolist() == [2] * 4
        with pytest.raises(UnsupportedError, match=r"a tangent .* has reached square"):
            returning(forward_ad.make_dual(torch.ones(4), torch.ones(4)), 2.0)


def test_what_lies_at_a_bare_address_is_copied():
    @tilelang.jit(target="reference")
    def product(X: T.Tensor((4,), "float32"), W: T.ptr):
        W = T.make_tensor(W, (4,), "float32")
        Y = T.empty((4,), "float32")
        with T.Kernel(4, threads=1) as i:
            Y[i] = X[i] * W[i]
        return Y

    x, w = variable(), torch.arange(4.0)
    result = product.compile(x, w)(x, w.data_ptr())
    w.zero_()
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [0, 1, 2, 3]
