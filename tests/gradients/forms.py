"""Small float64 programs, each with the torch code that it means. Parameters from `Y` on are outputs."""

import torch
import torch.nn.functional as F

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

D = "float64"
Vector, Matrix, Rows = T.Tensor((10,), D), T.Tensor((7, 10), D), T.Tensor((7,), D)
Picks = T.Tensor((12,), "int32")
n = T.dynamic("n")
FORMS = {}


def means(reference, **given):
    """`given` has the arguments that are not random."""

    def register(function):
        FORMS[function.__name__] = (function, reference, given)

    return register


def picks(*values):
    return torch.tensor(values, dtype=torch.int32)


PICKS = picks(3, 0, 3, 6, 1, 1, 3, 5, 0, 2, 2, 6)


def torch_maths(x, w):
    p = x.abs() + 0.5
    terms = [x.exp(), x.exp2(), 10**x, p.log(), p.log2(), p.log10(), p.log1p(), p.sqrt(), p.rsqrt(), x.tanh(), x.sin()]
    terms += [x.cos(), x.erf(), x.sigmoid(), p**w, x.copysign(w), x.maximum(w), x.minimum(w), w / p, x.floor() * w]
    return sum(term * (number + 1) for number, term in enumerate(terms))


@means(torch_maths)
def maths(X: Vector, W: Vector, Y: Vector):
    with T.Kernel(1):
        for i in T.Parallel(10):
            x, w = X[i], W[i]
            p = T.abs(x) + 0.5
            terms = [T.exp(x), T.exp2(x), T.exp10(x), T.log(p), T.log2(p), T.log10(p), T.log1p(p), T.sqrt(p)]
            more = [T.rsqrt(p), T.tanh(x), T.sin(x), T.cos(x), T.erf(x), T.sigmoid(x), T.pow(p, w), T.copysign(x, w)]
            last = [T.max(x, w), T.min(x, w), w / p, T.floor(x) * w]
            Y[i] = sum(term * (number + 1) for number, term in enumerate(terms + more + last))


@means(lambda x: torch.where(x > 0, x.clamp(min=1e-30).log(), x * x) + (x * 1024).sigmoid())
def an_arm_that_is_not_taken_may_be_nan(X: Vector, Y: Vector):
    with T.Kernel(1):
        for i in T.Parallel(10):
            Y[i] = T.if_then_else(X[i] > 0, T.log(X[i]), X[i] * X[i]) + T.sigmoid(X[i] * 1024)


@means(lambda x, w: x / x.norm(dim=1, keepdim=True) * w)
def rows_of_padding_may_be_nan(X: Matrix, W: Vector, Y: Matrix):
    with T.Kernel(2) as b:
        x, square = T.alloc_fragment((4, 10), D), T.alloc_fragment((4, 10), D)
        total = T.alloc_fragment((4,), D)
        T.copy(X[b * 4, 0], x)
        for i, j in T.Parallel(4, 10):
            square[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(square, total, dim=1)
        for i, j in T.Parallel(4, 10):
            Y[b * 4 + i, j] = x[i, j] / T.sqrt(total[i]) * W[j]


@means(lambda x, w: x / x.sum(1, keepdim=True) @ w.T)
def padding_that_is_nan_stays_out_of_a_product(X: Matrix, W: Matrix, Y: T.Tensor((7, 7), D)):
    with T.Kernel(1):
        x, total = T.alloc_fragment((8, 10), D), T.alloc_fragment((8,), D)
        w, y = T.alloc_shared((7, 10), D), T.alloc_fragment((8, 7), D)
        T.copy(X[0, 0], x)
        T.copy(W, w)
        T.reduce_sum(x, total, dim=1)
        for i, j in T.Parallel(8, 10):
            x[i, j] /= total[i]
        T.gemm(x, w, y, transpose_B=True)
        T.copy(y, Y[0, 0])


@means(lambda x, s: x.square() * s, X=torch.linspace(-1, 2, 21).double(), s=torch.tensor(0.75).double())
def a_dynamic_size_and_a_scalar(X: T.Tensor((n,), D), s: T.float64, Y: T.Tensor((n,), D)):
    with T.Kernel(T.ceildiv(n, 8)) as b:
        for i in T.Parallel(8):
            Y[b * 8 + i] = X[b * 8 + i] * X[b * 8 + i] * s


@means(lambda x: x.sum(0), X=torch.ones(9, 10).double())
def a_size_that_only_an_unneeded_input_tells(X: T.Tensor((n, 10), D), Y: Vector):
    with T.Kernel(1):
        total = T.alloc_fragment((10,), D)
        for k in T.serial(n):
            for j in T.Parallel(10):
                total[j] += X[k, j]
        T.copy(total, Y)


@means(lambda x: x.amax(1) + 2 * x.amin(1) + 3 * x.abs().amax(1), X=(torch.arange(70).view(7, 10) % 4 - 2.0).double())
def terms_that_tie_share(X: Matrix, Y: Rows):
    with T.Kernel(1):
        x = T.alloc_fragment((7, 10), D)
        high, low, size = (T.alloc_fragment((7,), D) for _ in range(3))
        T.copy(X, x)
        T.reduce_max(x, high, dim=1)
        T.reduce_min(x, low, dim=1)
        T.reduce_absmax(x, size, dim=1)
        for i in T.Parallel(7):
            Y[i] = high[i] + 2 * low[i] + 3 * size[i]


@means(lambda x: (x * x).sum(1) + x.sin().amax(1))
def reducers(X: Matrix, Y: Rows):
    with T.Kernel(1):
        total, high = T.alloc_reducer((7,), D), T.alloc_reducer((7,), D, op="max")
        T.clear(total)
        T.reducer_init(high)
        for i, j in T.Parallel(7, 10):
            total[i] += X[i, j] * X[i, j]
            high[i] = T.max(high[i], T.sin(X[i, j]))
        T.finalize_reducer(total)
        T.finalize_reducer(high)
        for i in T.Parallel(7):
            Y[i] = total[i] + high[i]


@means(lambda x: x.cumsum(1) * x.flip(0).cummax(0)[0].flip(0) + x.cummax(1)[0])
def scans(X: Matrix, Y: Matrix):
    with T.Kernel(1):
        a, b, c = (T.alloc_fragment((7, 10), D) for _ in range(3))
        T.copy(X, a)
        T.cummax(a, b, dim=0, reverse=True)
        T.cummax(a, c, dim=1)
        T.cumsum(a, dim=1)
        for i, j in T.Parallel(7, 10):
            Y[i, j] = a[i, j] * b[i, j] + c[i, j]


@means(lambda x, p: x[p.long()].square(), P=PICKS)
def a_gather_of_rows(X: Matrix, P: Picks, Y: T.Tensor((12, 10), D)):
    with T.Kernel(3) as b:
        for i, j in T.Parallel(4, 10):
            Y[b * 4 + i, j] = X[P[b * 4 + i], j] * X[P[b * 4 + i], j]


@means(lambda x, p: x.exp()[p.long()], P=PICKS)
def a_gather_from_a_tile(X: Rows, P: Picks, Y: T.Tensor((12,), D)):
    with T.Kernel(1):
        x = T.alloc_shared((7,), D)
        for i in T.Parallel(7):
            x[i] = T.exp(X[i])
        for i in T.Parallel(12):
            Y[i] = x[P[i]]


@means(lambda x, p, total: total.index_add(0, p.long(), x.sin()), P=PICKS)
def atomic_sums_in_place(X: T.Tensor((12,), D), P: Picks, Total: Rows):
    with T.Kernel(3) as b:
        for i in T.Parallel(4):
            T.atomic_add(Total[P[b * 4 + i]], T.sin(X[b * 4 + i]))


@means(lambda x, total: total + 32 * x[:7])
def every_thread_does_an_atomic(X: Vector, Total: Rows):
    with T.Kernel(7, threads=32) as b:
        T.atomic_add(Total[b], X[b])


@means(lambda x, p: torch.zeros(7).double().index_add(0, p.long(), x).square(), P=PICKS)
def a_histogram_on_chip(X: T.Tensor((12,), D), P: Picks, Y: Rows):
    with T.Kernel(1):
        bins = T.alloc_shared((7,), D)
        T.clear(bins)
        for i in T.Parallel(12):
            bins[P[i]] += X[i]
        for i in T.Parallel(7):
            Y[i] = bins[i] * bins[i]


@means(lambda x, p: F.cross_entropy(x, p[:7].long(), reduction="none"), P=PICKS)
def an_equality_chooses_the_writer(X: Matrix, P: Picks, Y: Rows):
    with T.Kernel(1):
        x = T.alloc_fragment((7, 10), D)
        peak, total = T.alloc_fragment((7,), D), T.alloc_fragment((7,), D)
        chosen = T.alloc_shared((7,), D)
        T.copy(X, x)
        T.reduce_max(x, peak, dim=1)
        for i, j in T.Parallel(7, 10):
            if j == P[i]:
                chosen[i] = x[i, j]
            x[i, j] = T.exp(x[i, j] - peak[i])
        T.reduce_sum(x, total, dim=1)
        for i in T.Parallel(7):
            Y[i] = T.log(total[i]) + peak[i] - chosen[i]


@means(lambda x: x.sin())
def blocks_store_one_value_thrice(X: Vector, Y: Vector):
    with T.Kernel(3):
        for i in T.Parallel(10):
            Y[i] = T.sin(X[i])


@means(lambda x: x.sin())
def tiles_overlap(X: Vector, Y: Vector):
    with T.Kernel(3) as b:
        y = T.alloc_shared((3,), D)
        for half in T.serial(2):
            for i in T.Parallel(6):
                y[i // 2] = T.sin(X[b * 3 + half * 2 + i // 2])
            T.copy(y, Y[b * 3 + half * 2])


@means(lambda x: torch.cat([x[6, :3], x[1, 3:5] * 2, x[6, 5:]]))
def the_last_store_counts(X: Matrix, Y: Vector):
    with T.Kernel(1):
        for k in T.serial(7):
            T.copy(X[k, :], Y)
        for i in T.Parallel(2):
            Y[3 + i] = X[1, 3 + i] * 2


@means(lambda x: x.sum(0))
def a_store_and_then_sums(X: Matrix, Y: Vector):
    with T.Kernel(1):
        T.copy(X[0, :], Y)
        for k in T.serial(1, 7):
            for j in T.Parallel(10):
                Y[j] += X[k, j]


@means(lambda x, state: torch.cat([state[:2], (state * x).sin()[2:8], state[8:]]))
def part_of_a_tensor_in_place(X: Vector, State: Vector):
    with T.Kernel(1):
        for k in T.serial(2):
            for i in T.Parallel(3):
                State[2 + k * 3 + i] = T.sin(State[2 + k * 3 + i] * X[2 + k * 3 + i])


@means(lambda x, state: (state + x, (state + x).square()))
def a_residual_in_place(X: Vector, State: Vector, Y: Vector):
    with T.Kernel(3) as b:
        for i in T.Parallel(4):
            State[b * 4 + i] += X[b * 4 + i]
            Y[b * 4 + i] = State[b * 4 + i] * State[b * 4 + i]


def rotated(x, state):
    a, b = state[:, :5], state[:, 5:]
    return torch.cat([a * x[:5] - b * x[5:], a * x[5:] + b * x[:5]], 1)


@means(rotated)
def a_rotation_in_place(X: Vector, State: Matrix):
    with T.Kernel(7) as b:
        for j in T.Parallel(5):
            one, other = State[b, j], State[b, j + 5]
            State[b, j] = one * X[j] - other * X[j + 5]
            State[b, j + 5] = one * X[j + 5] + other * X[j]


def recurrence(x, w, count=7):
    state, rows = torch.zeros(10).double(), []
    for row in x[:count]:
        rows.append(state := (state * w + row).tanh())
    return torch.stack(rows)


@means(recurrence)
def a_recurrence(X: Matrix, W: Vector, Y: Matrix):
    with T.Kernel(2) as b:
        state = T.alloc_fragment((5,), D)
        for k in T.Pipelined(7, num_stages=2):
            for j in T.Parallel(5):
                state[j] = T.tanh(state[j] * W[b * 5 + j] + X[k, b * 5 + j])
            T.copy(state, Y[k, b * 5])


@means(recurrence)
def a_recurrence_in_each_iteration(X: Matrix, W: Vector, Y: Matrix):
    with T.Kernel(1):
        for j in T.Parallel(10):
            state = T.alloc_var(D)
            for k in T.serial(7):
                state = T.tanh(state * W[j] + X[k, j])
                Y[k, j] = state


@means(lambda x, w, p: recurrence(x, w, 6)[-1], P=PICKS)
def data_decides_the_length(X: Matrix, W: Vector, P: Picks, Y: Vector):
    with T.Kernel(1):
        state = T.alloc_fragment((10,), D)
        for k in T.serial(P[3]):
            for j in T.Parallel(10):
                state[j] = T.tanh(state[j] * W[j] + X[k, j])
            T.copy(state, Y)


@means(lambda x, p: torch.stack([x[i, : p[i]].prod() for i in range(7)]), P=PICKS)
def each_iteration_has_its_own_length(X: Matrix, P: Picks, Y: Rows):
    with T.Kernel(1):
        for i in T.Parallel(7):
            total = T.alloc_var(D, 1)
            for k in T.serial(P[i]):
                total *= X[i, k]
            Y[i] = total


@means(lambda x: x[0] * x[1] * x[3] * x[4])
def jumps(X: Matrix, Y: Vector):
    with T.Kernel(2) as b:
        total = T.alloc_fragment((10,), D)
        if b == 1:
            T.thread_return()
        T.fill(total, 1)
        for k in T.serial(7):
            if k == 2:
                continue
            if k == 5:
                break
            for j in T.Parallel(10):
                total[j] *= X[k, j]
        T.copy(total, Y)


def fibonacci(x):
    a, b = x[0], x[1]
    for row in x:
        for _ in range(2):
            a, b = b, (a * b + row).sin()
    return a - b


@means(fibonacci)
def states_change_places_in_nested_loops(X: Matrix, Y: Vector):
    with T.Kernel(1):
        a, b, c = (T.alloc_fragment((10,), D) for _ in range(3))
        T.copy(X[0, :], a)
        T.copy(X[1, :], b)
        for k in T.serial(7):
            for _ in T.serial(2):
                T.copy(a, c)
                T.copy(b, a)
                for j in T.Parallel(10):
                    b[j] = T.sin(c[j] * b[j] + X[k, j])
        for j in T.Parallel(10):
            Y[j] = a[j] - b[j]


@means(lambda x: x.prod(1))
def variables_of_the_block(X: Matrix, Y: Rows):
    with T.Kernel(7) as b:
        total, at = T.alloc_var(D, 1), T.alloc_var("int32")
        for _ in T.serial(10):
            total *= X[b, at]
            at = (at + 3) % 10
        if T.get_thread_binding() == 0:
            Y[b] = total


@means(lambda x: x.exp() / x.exp().sum(0) + x.sin().sum(0).cos())
def three_launches(X: Matrix, Y: Matrix):
    Totals, Sines = T.alloc_global((10,), D), T.alloc_global((10,), D)
    with T.Kernel(1):
        T.clear(Totals)
        T.clear(Sines)
    with T.Kernel(7) as b:
        for j in T.Parallel(10):
            T.atomic_add(Totals[j], T.exp(X[b, j]))
            T.atomic_add(Sines[j], T.sin(X[b, j]))
    with T.Kernel(7) as b:
        for j in T.Parallel(10):
            Y[b, j] = T.exp(X[b, j]) / Totals[j] + T.cos(Sines[j])


@means(lambda state: state.sin().flip(0).square())
def launches_change_one_tensor_twice(State: Vector):
    with T.Kernel(1):
        for i in T.Parallel(10):
            State[i] = T.sin(State[i])
    with T.Kernel(1):
        x = T.alloc_shared((10,), D)
        T.copy(State, x)
        for i in T.Parallel(10):
            State[i] = x[9 - i] * x[9 - i]


@means(lambda x: x.view(5, 14).T.reshape(70).square())
def views(X: Matrix, Y: T.Tensor((70,), D)):
    with T.Kernel(1):
        x = T.alloc_shared((14, 5), D)
        T.transpose(T.reshape(X, (5, 14)), x)
        flat = T.reshape(x, (70,))
        for i in T.Parallel(70):
            Y[i] = flat[i] * flat[i]


@means(
    lambda x, s: (
        F.pad(x, (1, 1), value=0).add(F.pad(torch.zeros(10).double(), (1, 1), value=1) * s).unfold(0, 3, 1).prod(1)
    ),
    s=torch.tensor(1.5).double(),
)
def a_safe_value(X: Vector, s: T.float64, Y: Vector):
    with T.Kernel(1):
        T.annotate_safe_value({X: s})
        for i in T.Parallel(10):
            Y[i] = X[i - 1] * X[i] * X[i + 1]


@means(lambda x, p: torch.cat([x[:6] * 2, x[:1] * 0]), P=PICKS)
def a_slice_that_data_ends(X: Matrix, P: Picks, Y: Matrix):
    with T.Kernel(1):
        x = T.alloc_shared((7, 10), D)
        T.copy(X[0 : P[3], :], x)
        for i, j in T.Parallel(7, 10):
            Y[i, j] = x[i, j] * 2


@means(lambda a, b: (a.T @ b)[:4] @ (b.T @ b)[:, :4] + (a.T @ b[:, :4])[:4])
def products_of_every_kind(A: Matrix, B: Matrix, Y: T.Tensor((4, 4), D)):
    with T.Kernel(1):
        a, b = T.alloc_shared((7, 10), D), T.alloc_shared((7, 10), D)
        left, right = T.alloc_fragment((4, 10), D), T.alloc_fragment((4, 10), D)
        y = T.alloc_fragment((4, 4), D)
        T.copy(A, a)
        T.copy(B, b)
        T.gemm(a[:, :4], b, left, transpose_A=True)
        T.gemm(b[:, :4], b, right, transpose_A=True)
        for k in T.serial(2):
            T.gemm(left, right, y, transpose_B=True, clear_accum=k == 1)
        T.gemm(a[:, :4], b[:, :4], y, transpose_A=True)
        T.copy(y, Y)


@means(lambda x: x.softmax(1))
def a_result_is_read_back(X: Matrix, Y: Matrix):
    with T.Kernel(7) as b:
        x, total = T.alloc_fragment((4,), D), T.alloc_fragment((1,), D)
        for k in T.serial(3):
            for j in T.Parallel(4):
                x[j] = T.if_then_else(k * 4 + j < 10, T.exp(X[b, k * 4 + j]), 0)
            T.reduce_sum(x, total, dim=0, clear=False)
            T.copy(x, Y[b, k * 4])
        for k in T.serial(3):
            for j in T.Parallel(4):
                Y[b, k * 4 + j] /= total[0]


@means(lambda x, state: torch.cat([state[:1], x[1:]]).cumprod(0))
def a_recurrence_through_a_tensor(X: Matrix, State: Matrix):
    with T.Kernel(3) as b:
        for k in T.serial(1, 7):
            for j in T.Parallel(4):
                State[k, b * 4 + j] = State[k - 1, b * 4 + j] * X[k, b * 4 + j]


def torch_rare_maths(x, w):
    s, p = x.sin() * 0.75, w.abs() + 1.25
    terms = [s.tan(), s.asin(), s.acos(), x.atan(), x.sinh(), x.cosh(), x.asinh(), p.acosh(), s.atanh(), x.atan2(w)]
    terms += [x.hypot(w), (x * 4).fmod(p), (x * 2).clamp(-p, p), x * w + s, x / p, p.sqrt(), x * w]
    return sum(term * (number + 1) for number, term in enumerate(terms))


@means(torch_rare_maths)
def rare_maths(X: Vector, W: Vector, Y: Vector):
    with T.Kernel(1):
        for i in T.Parallel(10):
            x, w = X[i], W[i]
            s, p = T.sin(x) * 0.75, T.abs(w) + 1.25
            terms = [T.tan(s), T.asin(s), T.acos(s), T.atan(x), T.sinh(x), T.cosh(x), T.asinh(x), T.acosh(p)]
            more = [T.atanh(s), T.atan2(x, w), T.hypot(x, w), T.fmod(x * 4, p), T.clamp_symmetric(x * 2, p)]
            last = [T.ieee_fmaf(x, w, s), T.ieee_fdiv(x, p), T.ieee_fsqrt(p), T.ieee_mul(x, w)]
            Y[i] = sum(term * (number + 1) for number, term in enumerate(terms + more + last))


@means(lambda x, state: (x, state.square() * x.sin()))
def a_condition_folds_to_a_value_from_before_a_store(X: Vector, State: Vector, Y: Vector):
    with T.Kernel(1) as b:
        sine = T.alloc_fragment((10,), D)
        for i in T.Parallel(10):
            old = State[i]
            State[i], sine[i] = X[i], T.sin(X[i])
            for k in T.serial(1):
                Y[i] = T.if_then_else(b + k == 0, old, 0) * old * T.if_then_else(k == 0, sine[i], 0)


@means(lambda x, w: x.sin() * w)
def a_persistent_grid(X: Matrix, W: Vector, Y: Matrix):
    with T.Kernel(3) as b:
        for row, column in T.Persistent([4, 2], 3, b):
            for i, j in T.Parallel(2, 5):
                Y[row * 2 + i, column * 5 + j] = T.sin(X[row * 2 + i, column * 5 + j]) * W[column * 5 + j]


@means(lambda x: x.square(), X=torch.randn(10, 7, generator=torch.Generator().manual_seed(1)).double().T)
def a_strided_input(X: T.StridedTensor((7, n), (1, 7), D), Y: T.Tensor((7, n), D)):
    with T.Kernel(n) as b:
        for i in T.Parallel(7):
            Y[i, b] = X[i, b] * X[i, b]


@means(lambda x: x.sin().flip(0))
def hints_change_nothing(X: T.Tensor((8, 16), D), Y: T.Tensor((8, 16), D)):
    with T.Kernel(1):
        x = T.alloc_shared((8, 16), D)
        T.annotate_layout({x: make_swizzled_layout(x)})
        T.pdl_sync()
        T.copy(X, x)
        T.pdl_trigger()
        for i, j in T.Parallel(8, 16):
            Y[i, j] = T.sin(x[7 - i, j])


@means(lambda x, starts: (x.tanh() * x,), Starts=picks(0, 3, 3, 7))
def rows_between_run_time_bounds_in_place(X: Matrix, Starts: T.Tensor((4,), "int32")):
    with T.Kernel(3) as b:
        x = T.alloc_fragment((10,), D)
        for row in T.serial(Starts[b], Starts[b + 1]):
            T.copy(X[row, :], x)
            for j in T.Parallel(10):
                X[row, j] = T.tanh(x[j]) * x[j]


@means(lambda x, loss: (loss + x[1:].sum(1).relu().square().sum(),))
def one_thread_adds_to_a_loss(X: Matrix, Loss: T.Tensor((1,), D)):
    with T.Kernel(7) as b:
        if T.get_thread_binding() == 0 and b > 0:
            total = T.alloc_var(D, 0)
            for j in T.serial(10):
                total += X[b, j]
            if total > 0:
                T.atomic_add(Loss[0], total * total)
            if T.get_thread_binding() == 1:
                T.atomic_add(Loss[0], total)
