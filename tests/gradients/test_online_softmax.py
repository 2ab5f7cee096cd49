"""A running maximum is understood by its algebra. However the loop is written, the gradient is right."""

import math

import pytest
import torch

import tilelang
import tilelang.language as T
from tests.gradients.checks import assert_matches, saved_elements

D = "float64"
SEQ, DIM, BM, BN = 21, 4, 8, 4
Rows = T.Tensor((SEQ, DIM), D)
NOTHING = -math.inf


def attention(
    sees=lambda row, column: column <= row,
    change=lambda score, tanh: score,
    start=NOTHING,
    gauge=lambda peak: peak,
    decay=lambda old, new: T.exp(old - new),
    finish=lambda out, total, peak, log: out / total,
    ranges=((0, 6),),
    skips=False,
    rise=T.max,
    reference_peak=lambda scores: scores.amax(1, keepdim=True),
):
    @T.prim_func
    def main(Q: Rows, K: Rows, V: Rows, scale: T.float64, Out: Rows):
        with T.Kernel(T.ceildiv(SEQ, BM)) as b:
            q, k, v = T.alloc_shared((BM, DIM), D), T.alloc_shared((BN, DIM), D), T.alloc_shared((BN, DIM), D)
            score, out = T.alloc_fragment((BM, BN), D), T.alloc_fragment((BM, DIM), D)
            peak, highest, factor, total = (T.alloc_fragment((BM,), D) for _ in range(4))
            T.copy(Q[b * BM, 0], q)
            T.fill(peak, start)
            for first, last in ranges:
                for step in T.Pipelined(first, last, num_stages=2):
                    if not skips or step != 2:
                        T.copy(K[step * BN, 0], k)
                        T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                        for i, j in T.Parallel(BM, BN):
                            is_seen = T.And(sees(b * BM + i, step * BN + j), step * BN + j < SEQ)
                            score[i, j] = T.if_then_else(is_seen, change(score[i, j], T.tanh) * scale, NOTHING)
                        T.reduce_max(score, highest, dim=1)
                        for i in T.Parallel(BM):
                            new = rise(peak[i], highest[i])
                            factor[i] = decay(peak[i], new)
                            peak[i] = new
                            total[i] *= factor[i]
                        for i, j in T.Parallel(BM, BN):
                            score[i, j] = T.exp(score[i, j] - gauge(peak[i]))
                        T.reduce_sum(score, total, dim=1, clear=False)
                        for i, j in T.Parallel(BM, DIM):
                            out[i, j] *= factor[i]
                        T.copy(V[step * BN, 0], v)
                        T.gemm(score, v, out)
            for i, j in T.Parallel(BM, DIM):
                Out[b * BM + i, j] = finish(out[i, j], total[i], peak[i], T.log)

    def reference(q, k, v, scale):
        row, column = torch.arange(SEQ)[:, None], torch.arange(SEQ)
        is_seen = sees(row, column) & ~((column // BN == 2) & skips)
        scores = (change(q @ k.T, torch.tanh) * scale).masked_fill(~is_seen, NOTHING)
        peak = reference_peak(scores)
        weights = (scores - peak).exp()
        return finish(weights @ v, weights.sum(1, keepdim=True), peak, torch.log)

    return main, reference


def finite(peak):
    return T.if_then_else(peak == NOTHING, 0, peak)


WINDOW = {"sees": lambda row, column: (column <= row) & (row - column < 5)}
GUARDED = {"gauge": finite, "decay": lambda old, new: T.exp(old - finite(new))}
LATEST = {"sees": lambda row, column: row + column >= 0, "rise": lambda old, new: new}
VARIANTS = {
    "causal": {},
    "capped scores": {"change": lambda score, tanh: 2 * tanh(score / 2)},
    "a window from a finite start": {**WINDOW, "start": -1e30},
    "a window with a guard": {**WINDOW, **GUARDED},
    "a logarithm of the sum": {"finish": lambda out, total, peak, log: out / total + log(total) + peak},
    "sums that are not normalised": {"finish": lambda out, total, peak, log: out + total * peak},
    "an epsilon": {"finish": lambda out, total, peak, log: out / (total + 0.125)},
    "two loops": {"ranges": ((0, 2), (2, 6))},
    "two guarded loops": {**WINDOW, **GUARDED, "ranges": ((0, 2), (2, 6))},
    "two loops, not normalised": {"ranges": ((0, 3), (3, 6)), "finish": lambda out, total, peak, log: out + peak},
    "a maximum with a floor": {**WINDOW, "rise": lambda old, new: T.max(T.max(old, new), -1e30)},
    "the latest tile's maximum": LATEST,
    "the latest tile's, far below the others": {**LATEST, "change": lambda score, tanh: score * 16, "start": 0},
    "the latest tile's, not normalised": {
        **LATEST,
        "finish": lambda out, total, peak, log: out + total * peak,
        "reference_peak": lambda scores: scores[:, 20:],
    },
    "blocks that are skipped": {"skips": True},
}
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("cpu", "sim:sm_90a")]


def inputs():
    torch.manual_seed(0)
    return [*torch.randn(3, SEQ, DIM).double(), torch.tensor(0.75).double()]


@pytest.mark.parametrize("target", ["reference", *SLOW])
@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_saves_nothing(variant, target):
    program, reference = attention(**VARIANTS[variant])
    kernel = tilelang.compile(program, -1, target=target)
    assert_matches(kernel, reference, inputs())
    assert saved_elements(kernel) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"decay": lambda old, new: T.exp(2 * (old - new))},
        {"decay": lambda old, new: T.exp(old - new) * 0 + 0.5},
        {"gauge": lambda peak: peak / 2},
        {**WINDOW, "gauge": finite, "decay": lambda old, new: T.if_then_else(old == new, 1, T.exp(old - finite(new)))},
    ],
)
def test_a_loop_that_only_looks_like_one_is_a_recurrence(settings):
    kernel = tilelang.compile(attention(**settings)[0], -1, target="reference")
    assert torch.autograd.gradcheck(kernel, [each.requires_grad_() for each in inputs()], fast_mode=True)
    assert saved_elements(kernel) > 0


def test_a_start_that_is_learned():
    @T.prim_func
    def main(X: T.Tensor((3, 8), D), Sink: T.Tensor((3,), D), Y: T.Tensor((3,), D)):
        with T.Kernel(1):
            peak, total = T.alloc_fragment((3,), D), T.alloc_fragment((3,), D)
            T.copy(Sink, peak)
            T.fill(total, 1)
            for step in T.serial(8):
                for i in T.Parallel(3):
                    new = T.max(peak[i], X[i, step])
                    total[i] = total[i] * T.exp(peak[i] - new) + T.exp(X[i, step] - new)
                    peak[i] = new
            for i in T.Parallel(3):
                Y[i] = T.log(total[i]) + peak[i] * 2

    def reference(x, sink):
        both = torch.cat([x, sink[:, None]], 1)
        return both.logsumexp(1) + both.amax(1)

    kernel = tilelang.compile(main, -1, target="reference")
    assert_matches(kernel, reference, [torch.randn(3, 8).double(), torch.tensor([-3.0, 0.5, 9]).double()])
    assert saved_elements(kernel) == 0


@pytest.mark.parametrize("target", ["reference", *SLOW])
def test_two_passes_with_variables(target):
    @T.prim_func
    def main(X: T.Tensor((3, 22), D), Y: T.Tensor((3, 22), D)):
        with T.Kernel(3) as b:
            x, one = T.alloc_fragment((8,), D), T.alloc_fragment((1,), D)
            peak, total = T.alloc_var(D, NOTHING), T.alloc_var(D)
            for step in T.serial(3):
                for j in T.Parallel(8):
                    x[j] = T.if_then_else(step * 8 + j < 22, X[b, step * 8 + j], NOTHING)
                T.reduce_max(x, one, dim=0)
                new = T.max(peak, one[0])
                for j in T.Parallel(8):
                    x[j] = T.exp(x[j] - new)
                T.reduce_sum(x, one, dim=0)
                total = total * T.exp(peak - new) + one[0]
                peak = new
            for step in T.serial(3):
                for j in T.Parallel(8):
                    Y[b, step * 8 + j] = T.exp(X[b, step * 8 + j] - peak) / total

    kernel = tilelang.compile(main, -1, target=target)
    assert_matches(kernel, lambda x: x.softmax(1), [torch.randn(3, 22).double()])
    assert saved_elements(kernel) == 0


def test_a_maximum_that_gets_its_floor_in_a_later_loop():
    @T.prim_func
    def main(X: T.Tensor((3, 12), D), Y: T.Tensor((3,), D)):
        with T.Kernel(1):
            x, (peak, before, total) = T.alloc_fragment((3, 4), D), (T.alloc_fragment((3,), D) for _ in range(3))
            T.fill(peak, NOTHING)
            for step in T.serial(3):
                for i, j in T.Parallel(3, 4):
                    x[i, j] = T.if_then_else(step >= i, X[i, step * 4 + j], NOTHING)
                T.copy(peak, before)
                T.reduce_max(x, peak, dim=1)
                for i in T.Parallel(3):
                    peak[i] = T.max(peak[i], before[i])
                for i in T.Parallel(3):
                    peak[i] = T.max(peak[i], -1e38)
                    total[i] *= T.exp(before[i] - peak[i])
                for i, j in T.Parallel(3, 4):
                    x[i, j] = T.exp(x[i, j] - peak[i])
                T.reduce_sum(x, total, dim=1, clear=False)
            for i in T.Parallel(3):
                Y[i] = T.log(total[i]) + 2 * peak[i]

    def reference(x):
        x = x.masked_fill(torch.arange(12) // 4 < torch.arange(3)[:, None], NOTHING)
        return x.logsumexp(1) + x.amax(1)

    kernel = tilelang.compile(main, -1, target="reference")
    assert_matches(kernel, reference, [torch.randn(3, 12).double()])
    assert saved_elements(kernel) == 0


@pytest.mark.parametrize("target", ["reference", *SLOW])
@pytest.mark.parametrize(("rows", "has_else"), [(4, True), (3, True), (4, False)])
def test_a_tile_that_is_gathered_row_by_row_is_saved_only_if_old_rows_can_remain(rows, has_else, target):
    @T.prim_func
    def main(X: T.Tensor((6, 4), D), Picks: T.Tensor((3, 4), "int32"), Y: T.Tensor((4, 4), D)):
        with T.Kernel(1):
            x, total = T.alloc_shared((4, 4), D), T.alloc_fragment((4, 4), D)
            T.copy(X[0, 0], x)
            for step in T.serial(3):
                for row in T.serial(rows):
                    if Picks[step, row] >= 0:
                        T.copy(X[Picks[step, row], :], x[row, :])
                    elif has_else:
                        T.fill(x[row, :], 0)
                T.gemm(x, x, total)
            T.copy(total, Y)

    def reference(x, picks):
        held, total = list(x[:4]), 0
        for step in picks.tolist():
            for row, pick in enumerate(step[:rows]):
                held[row] = x[pick] if pick >= 0 else held[row] * (not has_else)
            total = total + torch.stack(held) @ torch.stack(held)
        return total

    kernel = tilelang.compile(main, -1, target=target)
    picks = torch.tensor([[5, -1, 2, 2], [-1, 0, 4, 1], [3, 3, -1, -1]], dtype=torch.int32)
    assert_matches(kernel, reference, [torch.randn(6, 4).double(), picks])
    assert (saved_elements(kernel) == 0) == (rows == 4 and has_else)


@pytest.mark.parametrize("moves", [False, True])
def test_the_exponent_may_have_a_loaded_scale_if_it_is_the_same_in_each_step(moves):
    @T.prim_func
    def main(X: T.Tensor((2, 5), D), Scale: T.Tensor((2, 5), D), Y: T.Tensor((2,), D)):
        with T.Kernel(2) as b:
            peak, total, out = T.alloc_var(D, -4), T.alloc_var(D), T.alloc_var(D)
            own = Scale[b, 0] * Scale[b, 1]
            for step in T.serial(5):
                x, scale = X[b, step], Scale[b, step if moves else 2]
                new = T.max(peak, x)
                decay, weight = (T.exp((each - new) * own * scale) for each in (peak, x))
                total = total * decay + weight
                out = out * decay + weight * x
                peak = new
            Y[b] = out / total

    kernel = tilelang.compile(main, -1, target="reference")
    given = [each.double().requires_grad_() for each in (torch.randn(2, 5), torch.rand(2, 5) + 0.5)]
    assert torch.autograd.gradcheck(kernel, given, fast_mode=True)
    assert (saved_elements(kernel) > 0) == moves
