"""The arithmetic that the plugin writes itself."""

import math

import numpy as np
import pytest

import tilelang
import tilelang.language as T
from tilelang_core import ir

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "tanh", "sin", "cos")},
    "exp10": lambda x: 10.0**x,
    "erf": np.vectorize(math.erf),
}


def apply(function, x, result_dtype, target="cpu", **settings):
    length, dtype = len(x), x.dtype.name

    @T.prim_func
    def main(X: T.Tensor((length,), dtype), Y: T.Tensor((length,), result_dtype)):
        with T.Kernel(1):
            for i in T.Parallel(length):
                Y[i] = function(X[i])

    return tilelang.compile(main, out_idx=1, target=target, **settings)(x)


def floats():
    """Every exponent, many everyday values, and the special ones."""
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, 60_000, np.uint32).view(np.float32)
    everyday = [rng.uniform(-reach, reach, 30_000) for reach in (2, 12, 160)]
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 127.99, -149, 2.0**-149, *np.arange(99) * np.pi / 2]
    return np.concatenate([anywhere, *everyday, special], dtype=np.float32)


def worst_error(name, smallest=0.0, **settings):
    """In units of the last place, where the exact result is at least `smallest`."""
    x = floats()
    with np.errstate(all="ignore"):
        actual, exact = apply(getattr(T, name), x, "float32", **settings), FUNCTIONS[name](x.astype(np.float64))
        nearest = exact.astype(np.float32)
        ordinary = np.isfinite(nearest) & (nearest != 0)
        np.testing.assert_array_equal(actual[~ordinary], nearest[~ordinary])
        return np.max((abs(actual - exact) / np.spacing(abs(nearest)))[ordinary & (abs(exact) >= smallest)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_three_units_of_the_last_place(name):
    assert worst_error(name) <= 3


@pytest.mark.parametrize("name", ["exp", "exp2"])
def test_fast_powers_lose_little(name):
    assert worst_error(name, 2.0**-125, pass_configs={"tl.enable_fast_math": True}) <= 4


@pytest.mark.parametrize(
    "dtype", [name for name, dtype in ir.DTYPES.items() if dtype.is_float and 8 <= dtype.bits < 32]
)
def test_narrow_floats_convert_as_the_reference_does(dtype):
    bits = ir.as_dtype(dtype).bits
    codes = np.arange(1 << bits, dtype=f"uint{bits}").view(ir.as_dtype(dtype).numpy)
    values = apply(lambda x: x, codes, "float32")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(values, codes.astype(np.float32))
        ties = values[:-1] / 2 + values[1:] / 2
        x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), floats()[:2000]])
        actual, expected = (apply(lambda x: x, x, dtype, target).astype(np.float32) for target in ("cpu", "reference"))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_floats_saturate_to_integers(dtype):
    edges = np.float32([2.0**31, 2.0**32, 2.0**63, 2.0**64, 0.5, 128])
    x = np.concatenate([edges, -edges, np.nextafter(edges, 0), np.float32([np.nan, np.inf, -np.inf]), floats()[:500]])
    np.testing.assert_array_equal(*(apply(lambda x: x, x, dtype, target) for target in ("cpu", "reference")))


def test_dividing_by_zero_does_not_end_the_process():
    divisors = np.array([0, -1, 7], np.int32)
    assert apply(lambda d: T.int32(-(2**31)) // d + T.int32(5) % d, divisors, "int32")[2] == -(2**31) // 7 + 5
