"""Arithmetic, functions and conversions, at the edges of each type."""

import math

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import FLOAT8S, FLOATS, INTEGERS, cases, close, rounded, same, small
from tilelang_core import ir

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, np.inf, -np.inf, np.nan]


def evaluate(trial, functions, x, y, dtype, result_type=None):
    """Each function of the table on the elements of x and y."""
    count, length = len(functions), len(x)

    @T.prim_func
    def main(
        X: T.Tensor((length,), dtype), Y: T.Tensor((length,), dtype), Z: T.Tensor((count, length), result_type or dtype)
    ):
        with T.Kernel(1, threads=64):
            for j in T.Parallel(length):
                for position, function in enumerate(functions.values()):
                    Z[position, j] = function(X[j], Y[j])

    return dict(zip(functions, trial.run(main, X=x, Y=y)["Z"], strict=True))


def pairs(rng, dtype):
    """Every pair of special values, and then ordinary ones."""
    x, y = (np.r_[grid.ravel(), rng.normal(0, 3, 112)] for grid in np.meshgrid(SPECIAL, SPECIAL))
    return rounded(x, dtype), rounded(y, dtype)


def unary(**functions):
    """By name: the language's function and NumPy's, each ignoring a second operand."""
    return {
        name: (lambda x, y, name=name: getattr(T, name)(x), lambda x, y, meaning=meaning: meaning(x))
        for name, meaning in functions.items()
    }


def both(**functions):
    return {name: (function, function) for name, function in functions.items()}


def traced(table):
    return {name: function for name, (function, _) in table.items()}


COMPARISONS = both(
    less=lambda x, y: x < y,
    at_most=lambda x, y: x <= y,
    equal=lambda x, y: x == y,
    unequal=lambda x, y: x != y,
    not_greater=lambda x, y: ~(x > y),
)
RING = both(add=lambda x, y: x + y, subtract=lambda x, y: x - y, multiply=lambda x, y: x * y)
EXACT = {
    1: {
        **RING,
        **COMPARISONS,
        **both(negate=lambda x, y: -x, cancel=lambda x, y: x - x, times_zero=lambda x, y: x * 0),
        **unary(abs=np.abs),
        "max": (T.max, np.fmax),
        "min": (T.min, np.fmin),
        "clamp": (lambda x, y: T.clamp(x, -1, y), lambda x, y: np.fmin(np.fmax(x, -1), y)),
        "choose": (lambda x, y: T.if_then_else(x < y, x, -y), lambda x, y: np.where(x < y, x, -y)),
    },
    2: {
        **unary(floor=np.floor, ceil=np.ceil, trunc=np.trunc, round=np.rint, nearbyint=np.rint),
        **unary(isnan=np.isnan, isinf=np.isinf, isfinite=np.isfinite),
        "copysign": (T.copysign, np.copysign),
        "away": (lambda x, y: T.round(x, "ties-away-from-zero"), lambda x, y: np.trunc(x + np.copysign(0.5, x))),
    },
}
INEXACT = {
    1: {
        **both(divide=lambda x, y: x / y),
        **unary(exp=np.exp, exp2=np.exp2, log=np.log, log2=np.log2, sqrt=np.sqrt, tanh=np.tanh),
        **unary(rsqrt=lambda x: 1 / np.sqrt(x), sigmoid=lambda x: 1 / (1 + np.exp(-x))),
    },
    2: {
        **unary(exp10=lambda x: 10**x, log10=np.log10, log1p=np.log1p, sin=np.sin, cos=np.cos),
        **unary(erf=np.vectorize(math.erf)),
        "pow": (T.pow, np.power),
        "cube": (lambda x, y: T.pow(x, 3), lambda x, y: x**3),
    },
}


def check_floats(trial, rng, dtype, tier):
    (x, y), table = pairs(rng, dtype), EXACT[tier] | INEXACT[tier]
    for name, got in evaluate(trial, traced(table), x, y, dtype).items():
        expected = rounded(table[name][1](x, y), dtype)
        if name in EXACT[tier]:
            same(got, expected, name)
        else:
            close(
                got, expected, dtype, 8 if dtype in ("float32", "float64") else 2, 2.0**-24 * (dtype == "float16"), name
            )


@cases("dtype", FLOATS, base=True)
def test_everyday_float_functions(trial, rng, dtype):
    check_floats(trial, rng, dtype, 1)


@cases("dtype", FLOATS, quick=3)
def test_other_float_functions(trial, rng, dtype):
    check_floats(trial, rng, dtype, 2)


@cases("dtype", INTEGERS, quick=5, base=True)
def test_integers(trial, rng, dtype):
    """Division rounds toward minus infinity for every sign. Signed overflow is unspecified, so it is avoided."""
    element = ir.as_dtype(dtype)
    table = RING | COMPARISONS | {"max": (T.max, max), "min": (T.min, min)}
    table |= both(quotient=lambda x, y: x // y, rest=lambda x, y: x % y, sevenths=lambda x, y: x // 7 + x % 8)
    table |= both(bits=lambda x, y: (x & y) ^ (~x | y), down=lambda x, y: x >> 3, up=lambda x, y: (x & 7) << 4)
    table |= {"not_greater": (COMPARISONS["not_greater"][0], lambda x, y: not x > y)}
    table |= both(wraps_early=lambda x, y: (x + x) >> 1)
    limit = element.largest if element.kind == "uint" else element.largest // 16
    x = rng.integers(-limit * (element.kind == "int"), limit, 128, element.numpy)
    y = rounded(np.resize([-13, 5, -1, 8, -4, 1, 9], 128), dtype)
    for name, got in evaluate(trial, traced(table), x, y, dtype).items():
        meaning = (lambda x, y: element.nearest(x + x) >> 1) if name == "wraps_early" else table[name][1]
        assert got.tolist() == [element.nearest(meaning(int(a), int(b))) for a, b in zip(x, y, strict=True)], name


@pytest.mark.base
def test_floor_division_of_indices_and_extremes(trial, rng):
    rules = [
        lambda a, j: a // 7,
        lambda a, j: a % -8,
        lambda a, j: a // -4 + a % 16,
        lambda a, j: a // (2 * j - 201) + a % (2 * j - 201),
        lambda a, j: (100 - j) // 3,
        lambda a, j: (j - 100) % 12 // -5,
        lambda a, j: (j - 9) // 4 * 4 + (j - 9) % 4,
    ]

    @T.prim_func
    def main(A: T.Tensor((256,), "int32"), Out: T.Tensor((len(rules), 256), "int32")):
        with T.Kernel(1, threads=64):
            for j in T.Parallel(256):
                for position, rule in enumerate(rules):
                    Out[position, j] = rule(A[j], j)

    a = np.r_[2**31 - 1, 1 - 2**31, 0, -1, small(rng, 252, limit=1000)]
    same(trial.run(main, A=a)["Out"], [rule(a, np.arange(256)) for rule in rules])


def test_truncating_division_and_bit_tricks(trial, rng):
    x, y = small(rng, 64, limit=2**30), rng.choice([-13, 5, -1, 8], 64)
    got = evaluate(trial, {"div": T.truncdiv, "mod": T.truncmod, "ones": lambda x, y: T.popcount(x)}, x, y, "int32")
    same(got["div"], np.trunc(x / y))
    same(got["mod"], np.fmod(x, y))
    same(got["ones"], [bin(each & 0xFFFFFFFF).count("1") for each in x.tolist()])


@cases("dtype", ["float16", "bfloat16", *FLOAT8S], base=True)
def test_narrowing_rounds_to_even(trial, rng, dtype):
    """Every tie of the narrow type, with its two neighbours. float8 saturates."""
    element = ir.as_dtype(dtype)
    codes = (
        np.arange(127, dtype=np.uint8) if element.bits == 8 else np.r_[0:20, 15300:15400, 31730:31743].astype(np.uint16)
    )
    ties = ((codes.view(element.numpy).astype(float) + (codes + 1).view(element.numpy).astype(float)) / 2).astype("f")
    x = np.r_[ties, -np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf)), 1e6, -1e6, SPECIAL]
    x = x if dtype != "bfloat16" else x[~(np.abs(x) < 1e-37)]  # a chip may flush float32's subnormals
    got = evaluate(trial, {"cast": lambda x, y: T.cast(x, dtype)}, x, x, "float32")
    same(got["cast"], rounded(x, dtype))


@cases("source", ["float32", "float16", "int32", "bfloat16", "float64", "int64", "uint8", "float8_e4m3fn"], quick=4)
def test_casts_between_kinds(trial, rng, source):
    names = ["bool", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
    x = rounded(np.r_[0, 0.75, rng.uniform(0 if source == "uint8" else -120, 120, 62)], source)
    got = evaluate(trial, {name: lambda x, y, name=name: T.cast(x, name) for name in names}, x, x, source, "float32")
    for name in names:
        same(got[name], rounded(x, name), name)


@pytest.mark.base
def test_promotion(trial):
    """A Python float is float32, while an int takes the other operand's type."""
    functions = {"float": lambda x, y: x * 3.0, "int": lambda x, y: x * 3, "steps": lambda x, y: (x + y) - x}
    x = np.array([2047.0, 40000.0, 2048.0, 683.0])
    got = evaluate(trial, functions, x, np.ones(4), "float16", "float32")
    same(got["float"], x * 3)
    same(got["int"], rounded(x * 3, "float16"))
    same(got["steps"], rounded(x + 1, "float16") - x)


def test_directed_rounding(trial):
    modes = {mode: lambda x, y, mode=mode: T.ieee_add(x, y, mode) for mode in ("rn", "rz", "ru", "rd")}
    got, up = evaluate(trial, modes, np.array([1, -1]), np.array([1e-10, -1e-10]), "float32"), 1 + 2.0**-23
    same(list(got.values()), [[1, -1], [1, -1], [up, -1], [1, -up]])


@cases("dtype", ["float32", "float64"], base=True)
def test_near_twins_are_not_confused(trial, dtype):
    """Kernels that differ in one nearly equal constant, as a cache might see them."""
    for factor in (-1.0, -2.0, 4.0, 4 + 2.0 ** (-21 if dtype == "float32" else -40), 0.0, -0.0, -1.0):
        x = 2.0 ** np.arange(8)
        got = evaluate(trial, {"scale": lambda x, y, factor=factor: x * T.dtype(dtype)(factor)}, x, x, dtype)["scale"]
        same(got, x * factor)
        same(np.signbit(got), np.signbit(factor))


def test_reinterpreting_and_exponents(trial, rng):
    functions = {
        "next": lambda x, y: T.reinterpret(T.reinterpret(x, "int32") + 1, "float32"),
        "exponent": lambda x, y: T.reinterpret(T.cast(T.reinterpret(x, "uint32") >> 23, "uint8"), "float8_e8m0fnu"),
        "select": lambda x, y: T.Select(T.And(x > 1, T.Not(x > 50)), x, T.max_value("float32")),
    }
    x = rounded(rng.uniform(0.01, 100, 64), "float32")
    got = evaluate(trial, functions, x, x, "float32")
    same(got["next"], np.nextafter(x.astype("f"), np.float32(np.inf)))
    same(got["exponent"], 2 ** np.floor(np.log2(x)))
    same(got["select"], np.where((x > 1) & (x <= 50), x, np.finfo("f").max))
