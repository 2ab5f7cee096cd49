"""What is saved, and how a derived program is cut into launches. `test_random_programs.py` checks many more values."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tilelang
import tilelang.language as T
from examples import flash_attention, gemm_bias_gelu, plain_kernels, window_attention
from tests.gradients.checks import as_if_large, assert_matches, gradients
from tilelang_core import ir
from tilelang_core.errors import ArgumentError, UnsupportedError

D, SLOW = "float64", pytest.mark.slow


@pytest.fixture(autouse=True)
def _made_for_reference(_targets_as_written, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "reference")


def as_autograd_asks(kernel, target="reference"):
    return tilelang.compile(kernel.prim_func, target=target, pass_configs=plain_kernels.FAST_MATH).gradient()


def statements_of(launch, kind):
    return [stmt for stmt in ir.walk(launch.body) if isinstance(stmt, kind)]


def statements(kernel, kind):
    return [stmt for launch in kernel.prim_func.launches for stmt in statements_of(launch, kind)]


LARGE = {
    "gemm": (lambda: gemm_bias_gelu.gemm_bias_gelu(4096, 14336, 4096), 2),
    "causal": (lambda: plain_kernels.attention(4, 16, 4096, 128, True), 7),
    "groups": (lambda: flash_attention.forward(2, 32, 8, T.dynamic("seq"), 128, False), 7),
    "window": (lambda: window_attention.attention(4, 16, 4096, 128, 1024, 50.0), 7),
}


@pytest.mark.parametrize("name", ["gemm", "causal", *(pytest.param(each, marks=SLOW) for each in ("groups", "window"))])
def test_no_product_is_done_again_needlessly_or_summed_by_atomics(name):
    make, products = LARGE[name]
    derived = as_autograd_asks(make())
    assert len(statements(derived, ir.Gemm)) == products
    assert {stmt.buffer.name for stmt in statements(derived, ir.Atomic)} <= {"dBias"}
    if name == "gemm":
        assert {stmt.sizes for stmt in statements(derived, ir.Gemm)} == {(128, 256, 64)}
    else:
        assert len(derived.prim_func.launches) == 3
        assert not any(stmt.transpose_a for stmt in statements(derived, ir.Gemm))


@SLOW
@pytest.mark.parametrize("name", ["gemm", "causal"])
def test_on_hopper_nothing_spills(name):
    derived = as_autograd_asks(LARGE[name][0](), "sm_90a")
    assert {figures["spill_bytes"] for figures in derived.resources.values()} == {0}
    assert [str(remark) for remark in derived.report if remark.topic in ("warning", "conversion")] == []


def test_a_block_of_a_norm_sums_many_rows_and_equal_gradients_are_stored_once():
    derived = as_autograd_asks(plain_kernels.add_layer_norm(32768, 4096))
    (loop,) = statements(derived, ir.For)
    assert not any(isinstance(stmt, ir.Atomic) for stmt in ir.walk(loop.body))
    assert [each.name for each in derived.prim_func.outputs] == ["dX_and_dResidual", "dGain", "dBias"]


def test_a_block_that_sums_many_rows_has_no_more_threads_than_it_needs():
    kernels = (plain_kernels.add_layer_norm(32768, width, threads=512).gradient() for width in (4096, 8192))
    assert [max(launch.threads for launch in each.prim_func.launches) for each in kernels] == [256, 512]


def test_repeatable_sums_of_a_norm_still_have_many_blocks():
    derived = plain_kernels.add_layer_norm(32768, 4096).gradient(deterministic=True)
    assert not statements(derived, ir.Atomic)
    assert [ir.as_int(launch.grid[0]) for launch in derived.prim_func.launches] == [512, 1, 1]


def test_two_passes_over_a_row_store_its_gradient_once():
    @T.prim_func
    def main(X: T.Tensor((3, 10), D), Y: T.Tensor((3, 10), D)):
        with T.Kernel(3) as b:
            squares, total = T.alloc_fragment((4,), D), T.alloc_fragment((1,), D)
            for step in T.serial(3):
                for j in T.Parallel(4):
                    squares[j] += X[b, step * 4 + j] * X[b, step * 4 + j]
            T.reduce_sum(squares, total, dim=0)
            for step in T.serial(3):
                for j in T.Parallel(4):
                    Y[b, step * 4 + j] = X[b, step * 4 + j] * T.rsqrt(total[0])

    kernel = tilelang.compile(main, -1)
    assert_matches(kernel, F.normalize, [torch.randn(3, 10).double()])
    assert len(kernel.gradient().prim_func.launches) == 1


def test_a_recurrence_within_each_step_keeps_its_own_states():
    @T.prim_func
    def main(A: T.Tensor((4, 2), D), B: T.Tensor((6, 2), D), C: T.Tensor((4, 2), D)):
        with T.Kernel(2) as row:
            a, b = (T.alloc_shared((2, 2), D) for _ in range(2))
            s, total = (T.alloc_fragment((2, 2), D) for _ in range(2))
            T.copy(A[row * 2, 0], a)
            for step in T.serial(3):
                T.copy(B[step * 2, 0], b)
                T.gemm(a, b, s, transpose_B=True, clear_accum=True)
                for _ in T.serial(2):
                    for i, j in T.Parallel(2, 2):
                        s[i, j] = T.sin(s[i, j])
                T.gemm(s, b, total)
            T.copy(total, C[row * 2, 0])

    inputs = [torch.randn(4, 2).double(), torch.randn(6, 2).double()]
    assert_matches(tilelang.compile(main, -1), lambda a, b: (a @ b.T).sin().sin() @ b, inputs)


def test_leaves_that_shared_a_gradient_accumulate_apart():
    x, residual, gain, bias = (torch.randn(shape).half().requires_grad_() for shape in ((2, 8), (2, 8), (8,), (8,)))
    plain_kernels.add_layer_norm(2, 8)(x, residual, gain, bias).square().sum().backward()
    before = residual.grad.clone()
    x.sum().backward()
    assert torch.equal(residual.grad, before) and torch.equal(x.grad, before + 1)


def layer(bend=T.sin):
    @T.prim_func
    def main(A: T.Tensor((T.dynamic("m"), 7), D), B: T.Tensor((7, 6), D), C: T.Tensor((T.dynamic("m"), 6), D)):
        with T.Kernel(2, T.ceildiv(A.shape[0], 4)) as (col, row):
            a, b, total = T.alloc_shared((4, 2), D), T.alloc_shared((2, 4), D), T.alloc_fragment((4, 4), D)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[row * 4, step * 2], a)
                T.copy(B[step * 2, col * 4], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(4, 4):
                C[row * 4 + i, col * 4 + j] = bend(total[i, j])

    return main


def factors(rows=9):
    return [torch.randn(rows, 7).double(), torch.randn(7, 6).double()]


WAYS = {
    "plain": lambda kernel: kernel,
    "checkpoint": lambda kernel: lambda *given: checkpoint(kernel, *given, use_reentrant=False),
    "compiled": lambda kernel: torch.compile(lambda a, b: kernel(a, b), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("way", ["plain", *(pytest.param(way, marks=SLOW) for way in ("checkpoint", "compiled"))])
def test_a_sum_is_saved_for_the_gradient_of_what_follows_it(way):
    kernel = tilelang.compile(layer(), -1)
    with as_if_large():
        for rows in (9, 0, 2):
            assert_matches(WAYS[way](kernel), lambda a, b: (a @ b).sin(), factors(rows))
    assert [request.is_saved for request in kernel._derivatives._made] == [True]


def test_the_kernels_that_users_get_are_those_that_train():
    kernel, (a, b) = tilelang.compile(layer(), -1), (each.requires_grad_() for each in factors())
    with as_if_large():
        expected = torch.autograd.grad(result := kernel(a, b), (a, b), d_result := torch.randn(9, 6).double())
    assert list(kernel._derivatives._made.values()) == [kernel.gradient()]
    again, *saved = kernel.saving()(a.detach(), b.detach())
    assert len(saved) == 1 and len(statements(kernel.gradient(), ir.Gemm)) == 2
    torch.testing.assert_close([again, *kernel.gradient()(a, b, d_result, *saved)], [result, *expected])
    torch.testing.assert_close(kernel.gradient(standalone=True)(a, b, d_result), expected)


def test_a_derived_kernel_never_gets_what_another_program_saved():
    sine, cosine = (tilelang.compile(layer(bend), -1) for bend in (T.sin, T.cos))
    with as_if_large():
        unlinked = tilelang.compile(sine.gradient().prim_func)
        other = cosine.saving().set_backward(unlinked)
    with pytest.raises(ArgumentError, match="attach it to saving"):
        gradients(other, factors())
    pair = sine.saving().set_backward(unlinked)
    assert_matches(lambda a, b: pair(a, b)[0], lambda a, b: (a @ b).sin(), inputs := factors())
    torch.testing.assert_close(gradients(cosine.set_backward(sine.gradient()), inputs)[1], gradients(sine, inputs)[1])


def test_a_result_that_two_inputs_share_can_be_attached():
    kernel = plain_kernels.add_layer_norm(2, 8)
    twin = tilelang.compile(kernel.prim_func)
    inputs = [torch.randn(shape).half() for shape in ((2, 8), (2, 8), (8,), (8,))]
    expected = gradients(twin, inputs)
    torch.testing.assert_close(gradients(twin.set_backward(kernel.gradient()), inputs), expected)


@pytest.mark.parametrize("columns", [3, T.dynamic("columns")], ids=["one_long_axis", "two"])
def test_a_long_axis_stays_first_when_it_changes_places_with_a_loop(columns):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, columns), D), B: T.Tensor((columns, 4), D), C: T.Tensor((rows, 4), D)):
        with T.Kernel(T.ceildiv(rows, 2), 2) as (row, col):
            a, b, total = T.alloc_shared((2, 2), D), T.alloc_shared((2, 2), D), T.alloc_fragment((2, 2), D)
            for step in T.serial(T.ceildiv(columns, 2)):
                T.copy(A[row * 2, step * 2], a)
                T.copy(B[step * 2, col * 2], b)
                T.gemm(a, b, total)
            T.copy(total, C[row * 2, col * 2])

    kernel = tilelang.compile(main, -1)
    assert_matches(kernel, torch.mm, [torch.randn(5, 3).double(), torch.randn(3, 4).double()])
    launches = kernel.gradient().prim_func.launches
    assert sum(bool(statements_of(each, ir.Gemm)) for each in launches) == 2
    assert all(ir.is_constant(each.grid[1:]) for each in launches)


def test_blocks_in_reverse_find_their_sums_whichever_results_are_used():
    Square = T.Tensor((4, 4), D)

    @T.prim_func
    def main(A: Square, B: Square, C: Square, Copy: Square):
        with T.Kernel(2) as block:
            a, b, total = T.alloc_shared((2, 2), D), T.alloc_shared((2, 4), D), T.alloc_fragment((2, 4), D)
            for step in T.serial(2):
                T.copy(A[(1 - block) * 2, step * 2], a)
                T.copy(B[step * 2, 0], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(2, 4):
                C[(1 - block) * 2 + i, j] = T.sin(total[i, j])
                Copy[block * 2 + i, j] = B[block * 2 + i, j]

    kernel = tilelang.compile(main, [2, 3])
    with as_if_large():
        assert_matches(lambda a, b: kernel(a, b)[0], lambda a, b: (a @ b).sin(), torch.randn(2, 4, 4).double())
    assert [request.is_saved for request in kernel._derivatives._made] == [True]


def test_nothing_is_saved_that_is_not_needed_or_is_cheap_to_make():
    assert tilelang.compile(layer(), -1)._derivatives.keeper() is None
    with as_if_large():
        assert tilelang.compile(layer(lambda total: total * 2), -1)._derivatives.keeper() is None


def test_a_second_derivative_does_not_go_through_what_was_saved():
    with as_if_large():
        inputs = [each.requires_grad_() for each in factors(2)]
        assert torch.autograd.gradgradcheck(tilelang.compile(layer(), -1), inputs, fast_mode=True)


@SLOW
def test_a_compiled_graph_never_saves_with_a_kernel_that_has_changed():
    bends = [T.sin]
    factory = tilelang.jit(lambda: layer(bends[0]), out_idx=-1)
    compiled = torch.compile(lambda a, b: factory()(a, b), fullgraph=True, backend="aot_eager")
    with as_if_large():
        assert_matches(compiled, lambda a, b: (a @ b).sin(), factors())
        bends[0] = T.cos
        with pytest.raises(UnsupportedError, match="has changed"):
            gradients(compiled, factors())


@SLOW
@pytest.mark.parametrize("target", ["cpu", "sim:sm_90a", "sim:sm_80", "sim:gfx942", "sim:ascend"])
def test_each_kind_of_chip_takes_the_arranged_programs(target):
    small = {"bm": 64, "bn": 64, "threads": 128}
    cases = [
        (gemm_bias_gelu.gemm_bias_gelu(200, 136, 144, bk=32, **small), gemm_bias_gelu.reference),
        (
            plain_kernels.attention(1, 2, 150, 64, True, **small),
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
        ),
        (plain_kernels.add_layer_norm(9, 256), lambda x, r, gain, bias: F.layer_norm(x + r, (256,), gain, bias)),
    ]
    for kernel, reference in cases:
        inputs = [torch.randn(each.dims).half() for each in kernel.prim_func.params[:-1]]
        with as_if_large(smallest_side=32):
            assert_matches(tilelang.compile(kernel.prim_func, target=target), reference, inputs, 4e-3)
