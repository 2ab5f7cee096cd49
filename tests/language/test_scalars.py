"""Dtypes, literals and promotion."""

import functools
import math
import pickle

import pytest
import torch

import tilelang.language as T
from tilelang.tvm import DataType, tir
from tilelang_core.errors import KernelError


def of(dtype):
    return T.dynamic("x", dtype) if isinstance(dtype, str) else dtype


@pytest.mark.parametrize(
    ("a", "b", "common"),
    [
        ("float16", 2.0, "float32"),
        ("float16", 2, "float16"),
        ("float8_e4m3", "bfloat16", "bfloat16"),
        ("bfloat16", "float16", "float16"),
        ("int64", "float32", "float32"),
        ("uint8", 1, "int32"),
        ("uint32", "int64", "int64"),
        ("bool", 1, "int32"),
        ("int32", "uint32", "uint32"),
        ("int32", 2**31, "int64"),
    ],
)
def test_promotion(a, b, common):
    assert (of(a) + of(b)).dtype == (of(b) * of(a)).dtype == T.max(of(a), of(b)).dtype == common


def test_a_literal_in_a_bit_operation_takes_the_other_type():
    assert (of("uint8") << 4).dtype == (0xF & of("uint8")).dtype == "uint8"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: of("int32") & 0x80000000,
        lambda: of("uint32") + -1,
        lambda: -of("uint32"),
        lambda: of("int32") / 2,
        lambda: of("float32") // 2,
        lambda: of("float32") << 1,
        lambda: max(of("int32"), 1),
        lambda: T.reinterpret(of("float16"), "int32"),
    ],
)
def test_ill_typed_arithmetic_is_refused(mistake):
    with pytest.raises(KernelError, match="Fix:"):
        mistake()


def test_dtypes_are_their_names():
    assert T.half == "float16" and T.dtype("float") is T.float32 is T.dtype(float) is T.dtype(torch.float32)
    assert (T.float4_e2m1fn.bits, T.int64.bytes, DataType("uint8").itemsize) == (4, 8, 1)
    assert T.float8_e4m3.as_torch() is torch.float8_e4m3fn
    assert pickle.loads(pickle.dumps(T.bfloat16)) is T.bfloat16
    assert tir.const(3, "uint8").dtype == "uint8"


def test_the_real_tvm_builds_our_values_only_while_tracing(run):
    from tvm import tirx

    def nibble(packed: tirx.PrimExpr, position):
        bits = tirx.const(15, "uint8") & (packed >> (position * 4).astype("uint8"))
        return tirx.Cast("float32", tirx.Min(bits, tirx.const(9, "uint8")))

    @T.prim_func
    def main(X: T.Tensor(1, "uint8"), Y: T.Tensor(2)):
        with T.Kernel(1):
            for i in T.Parallel(2):
                Y[i] = nibble(X[0], i)

    assert run(main, torch.tensor([0xC3], dtype=torch.uint8)).tolist() == [3, 9]
    assert isinstance(tirx.Min(tirx.const(1, "int32"), tirx.const(2, "int32")), tirx.Min)


def test_constants_fold():
    assert T.ceildiv(torch.tensor([4, 5]), 2).tolist() == [2, 3]
    assert T.ceildiv(7, 2) == 4 and int(T.min(3, 9)) == 3
    assert float(T.max_value(T.float4_e2m1fn) * 0.5) == 3.0


def test_a_long_sum(run):
    dtype = "int32"

    @T.prim_func
    def main(X: T.Tensor(2000, dtype), start: dtype, Y: T.Tensor(1, dtype)):
        with T.Kernel(1, threads=1):
            Y[0] = sum((X[i] for i in range(2000)), start)

    assert run(main, torch.ones(2000, dtype=torch.int32), 5).item() == 2005


def test_functions(run):
    @T.prim_func
    def main(X: T.Tensor(1, "float64"), Y: T.Tensor(8, "float64")):
        with T.Kernel(1, threads=1):
            x = X[0]
            results = [x * 0.1, T.pow(x, 5), T.pow(x, 0.5), T.sigmoid(x), T.round(x), T.clamp(x, 3, 2)]
            for position, value in enumerate([*results, T.round(x, "ties-away-from-zero"), T.copysign(x, -1)]):
                Y[position] = value

    want = [2.5 * 0.1, 2.5**5, 2.5**0.5, 1 / (1 + math.exp(-2.5)), 2, 2, 3, -2.5]
    assert run(main, torch.tensor([2.5], dtype=torch.float64)).tolist() == pytest.approx(want, rel=1e-14)


def test_a_kernel_can_compile_another_while_it_is_traced(monkeypatch, run):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "sim:sm_80")

    @T.prim_func
    def capped(Y: T.Tensor(64, "int32")):
        with T.Kernel(2) as b:
            for i in T.Parallel(32):
                Y[T.max(T.min(b * 32 + i, 100), 0)] = i

    @T.prim_func
    def main(Y: T.Tensor(1, "int32")):
        with T.Kernel(1):
            Y[0] = int(run(capped).sum())

    assert run(main).item() == 31 * 32


def test_narrow_arithmetic_keeps_its_bits_until_it_is_named(run):
    @T.prim_func
    def main(U: T.Tensor(2, "uint8"), S: T.Tensor(1, "int8"), Y: T.Tensor(7, "int32")):
        with T.Kernel(1, threads=1):
            named = U[0] << 4
            Y[0] = named
            Y[1] = T.cast(U[0] << 20, "uint32") | T.cast(U[1], "uint32")
            Y[2] = U[0] << 8 | U[1]
            Y[3] = (U[1] - U[0]).astype("float32")
            Y[4] = S[0] * S[0] + 1
            Y[5] = T.cast(U[0] << 4, "uint8")
            Y[6] = (S[0] << 4) >> 4

    inputs = torch.tensor([0xAB, 1], dtype=torch.uint8), torch.tensor([0x4E], dtype=torch.int8)
    assert run(main, *inputs).tolist() == [0xB0, 0xAB00001, 0xAB01, 1 - 0xAB, 0x4E**2 + 1, 0xB0, -2]


def looked_up(x):
    result = 0
    for key in range(256):
        result = T.if_then_else(x == key, key * key, result)
    return result


def repeated(step, count):
    return lambda x: functools.reduce(lambda value, _: step(value), range(count), x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(looked_up, 49), (repeated(T.abs, 600), 7), (repeated(lambda x: (x + x) * 0.5, 50), 7)],
    ids=["selects", "calls", "shared operands"],
)
def test_helpers_can_build_large_expressions(monkeypatch, run, function, expected):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "sim:sm_80")

    @T.prim_func
    def main(X: T.Tensor(1), Y: T.Tensor(1)):
        with T.Kernel(1, threads=1):
            Y[0] = function(X[0])

    assert run(main, torch.tensor([7.0])).item() == expected
