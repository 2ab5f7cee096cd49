"""What each operator and conversion means, on NumPy arrays and scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate import rounding

Value = Any
"""A NumPy array with one entry for each lane, or a NumPy scalar that holds for them all."""


@functools.cache
def numpy_type(dtype: ir.DType) -> Any:
    return dtype.numpy


def scalar(value: float, dtype: ir.DType) -> Value:
    return np.array(dtype.nearest(value)).astype(numpy_type(dtype))[()]


def _is_narrow_float(dtype: ir.DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _is_nibble(dtype: ir.DType) -> bool:
    return dtype.is_integer and dtype.bits < 8


def _odd_float32(value: Value) -> Value:
    """Rounds an inexact value to the neighbour with an odd last bit, so that rounding again does no harm."""
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        low = value & value.dtype.type(0x7FF)
        sticky = (value - low) | (low != 0).astype(value.dtype) << value.dtype.type(11)
        value = np.where(np.abs(value.astype(np.float64)) < 2.0**53, value, sticky)
    wide = np.asarray(value, np.float64)
    nearest = wide.astype(np.float32)
    toward_zero = np.where(np.abs(nearest) > np.abs(wide), np.nextafter(nearest, np.float32(0)), nearest)
    return (toward_zero.view(np.uint32) | (toward_zero != wide)).view(np.float32)


def convert(value: Value, dtype: ir.DType) -> Value:
    """`cast`. A float that does not fit an integer type gives that type's limit, and NaN gives 0."""
    target = numpy_type(dtype)
    if value.dtype == target:
        return value
    if value.dtype.kind not in "biuf" or value.dtype.name.startswith("float8"):
        value = value.astype(np.int8 if "int" in value.dtype.name else np.float32)
    if _is_narrow_float(dtype):
        exact = value.dtype == np.float32 or value.dtype.itemsize <= 2
        value = value.astype(np.float32) if exact else _odd_float32(value)
        if dtype == ir.FLOAT4_E2M1:  # It has no NaN, so that saturates too.
            value = np.copysign(np.fmin(np.abs(value), np.float32(dtype.largest)), value)
        elif dtype.bits <= 8:
            value = np.clip(value, np.float32(dtype.lowest), np.float32(dtype.largest))
    elif dtype.is_integer and value.dtype.kind == "f":
        wide = np.nan_to_num(value.astype(np.float64))
        whole = np.clip(wide, float(dtype.lowest), float(dtype.largest)).astype(np.int8 if dtype.bits < 8 else target)
        value = np.where(wide >= float(dtype.largest), whole.dtype.type(dtype.largest), whole)
    return value.astype(target)[()]


def reinterpret(value: Value, dtype: ir.DType) -> Value:
    return np.asarray(value).view(numpy_type(dtype))[()]


def widen(value: Value, dtype: ir.DType) -> Value:
    """`value`, which is of `dtype`, in a type in which long sums lose nothing that matters."""
    return value.astype(np.float64 if dtype.is_float else np.uint64 if dtype.kind == "uint" else np.int64)


def _truncdiv(a: Value, b: Value) -> Value:
    return (a - np.fmod(a, b)) // b


def _popcount(value: Value) -> Value:
    octets = np.ascontiguousarray(value).view(np.uint8).reshape(*np.shape(value), -1)
    return np.unpackbits(octets, axis=-1).sum(axis=-1).astype(value.dtype)


def _ordinal(value: Value) -> Value:
    size = np.asarray(np.where(np.isnan(value), np.nan, np.abs(value)), value.dtype).view(f"i{value.itemsize}")
    return np.where(value < 0, -size, size)


def _leading_zeros(value: Value) -> Value:
    lengths = np.vectorize(lambda word: int(word).bit_length(), otypes=[value.dtype])(value)
    return value.dtype.type(8 * value.itemsize) - lengths


def _first_set(value: Value) -> Value:
    return np.vectorize(lambda word: (int(word) & -int(word)).bit_length(), otypes=[value.dtype])(value)[()]


def _clamp_symmetric(value: Value, limit: Value) -> Value:
    return np.copysign(np.minimum(abs(value), abs(limit)), value) * np.copysign(limit.dtype.type(1), limit)


def _round_away(value: Value) -> Value:
    whole = np.trunc(value)
    return np.where(np.abs(value - whole) >= 0.5, whole + np.sign(value), whole)


def with_signed_zeros(op: str, result: Value, values: Value, among: Callable[[Value], Value]) -> Value:
    """`result`, a max or min of some `values`, with -0 counted below +0. `among` says if a test holds for one."""
    if result.dtype.kind != "f" or op not in ("max", "min") or not (result == 0).any():
        return result
    winner = result.dtype.type(0.0 if op == "max" else -0.0)
    found = among((values == 0) & (np.signbit(values) == np.signbit(winner)))
    return np.where(result == 0, np.where(found, winner, -winner), result)[()]


def _extreme(op: str, a: Value, b: Value) -> Value:
    result = np.fmax(a, b) if op == "max" else np.fmin(a, b)
    if result.dtype.kind != "f" or result.all():
        return result
    return with_signed_zeros(op, result, np.stack(np.broadcast_arrays(a, b)), lambda holds: holds.any(axis=0))


def _power(base: Value, exponent: Value) -> Value:
    return np.float_power(base.astype(np.float64), exponent.astype(np.float64))


_BASIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg", "abs", *ir.COMPARISONS)},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "copysign", "floor", "ceil", "trunc")},
    **dict.fromkeys(("and", "bitand"), operator.and_),
    **dict.fromkeys(("or", "bitor"), operator.or_),
    "div": operator.truediv,
    "floormod": operator.mod,
    "truncdiv": _truncdiv,
    "truncmod": np.fmod,
    "min": functools.partial(_extreme, "min"),
    "max": functools.partial(_extreme, "max"),
    "not": np.logical_not,
    "bitnot": operator.invert,
    "bitxor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "popcount": _popcount,
    "clz": _leading_zeros,
    "ordinal": _ordinal,
    "ffs": _first_set,
    "fmod": np.fmod,
    "clamp_symmetric": _clamp_symmetric,
}
_IN_FLOAT64: dict[str, Callable[..., Value]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "tanh", "sin")},
    **{name: getattr(np, name) for name in ("cos", "tan", "sinh", "cosh", "hypot")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "fast_rcp": np.reciprocal,
    "exp10": lambda value: np.power(10.0, value),
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "round_even": np.rint,
    "round_away": _round_away,
    "pow": _power,
}

_TRANSFERS: dict[str, Callable[..., Value]] = {
    "load": lambda old, new: old,
    **dict.fromkeys(("store", "exchange", "cas"), lambda old, new: new),
}


def _on_pairs(op: str, dtype: ir.DType, *words: Value) -> Value:
    def half(shift: Value) -> Value:
        result = meaning(op, dtype)(*(reinterpret((word >> shift).astype(np.uint16), dtype) for word in words))
        return reinterpret(result, ir.UINT16).astype(np.uint32) << shift

    return half(np.uint32(0)) | half(np.uint32(16))


@functools.cache
def meaning(op: str, dtype: ir.DType) -> Callable[..., Value]:
    """The function for an operator whose operands are of `dtype`, other than `select` and the conversions."""
    if op.startswith("checked_"):
        return meaning(op.removeprefix("checked_"), dtype)
    if op in ir.APPROXIMATE:
        return meaning(ir.APPROXIMATE[op], dtype)
    if op in ir.PACKED:
        return functools.partial(_on_pairs, *ir.PACKED[op])
    if op == "ieee_fma_rn":
        return lambda a, b, c: convert(rounding.fused(a, b, c), dtype)
    if op.startswith("ieee_"):
        _, name, mode = op.split("_")
        if mode == "rn":
            return meaning(name, dtype)
        return functools.partial(rounding.directed, name, mode, meaning(f"ieee_{name}_rn", dtype))
    work: Any
    if op in _IN_FLOAT64:
        function, work = _IN_FLOAT64[op], np.float64
    elif _is_narrow_float(dtype) or _is_nibble(dtype) or (dtype == ir.BOOL and op in ("add", "sub", "neg")):
        # float32 has over twice the digits of any narrower float, so rounding twice equals rounding once.
        function, work = _BASIC[op], np.float32 if dtype.is_float else np.int8
    else:
        return _BASIC[op]
    if op == "popcount":
        return lambda value: convert(function(value.astype(np.int8) & np.int8(15)), dtype)
    result = ir.BOOL if op in ir.PREDICATES else dtype
    return lambda *operands: convert(function(*(operand.astype(work) for operand in operands)), result)[()]


def combine_in_turn(
    op: str, dtype: ir.DType, old: Value, places: Value, values: Value, expected: Value | None = None
) -> tuple[Value, Value]:
    """Applies the lanes' atomic updates in lane order. Lanes with equal `places` update one element, now `old`.

    Returns what each lane found, and what its element holds in the end.
    """
    function = _TRANSFERS.get(op) or meaning(op, dtype)
    _, first, element = np.unique(places, return_index=True, return_inverse=True)
    current, found = old[first], np.empty_like(old)
    for lanes in turns(element):
        found[lanes] = current[element[lanes]]
        if expected is not None:
            word = f"u{dtype.bytes}"
            lanes = lanes[found[lanes].view(word) == expected[lanes].view(word)]
        current[element[lanes]] = function(found[lanes], values[lanes])
    return found, current[element]


def turns(keys: Value) -> list[Value]:
    """Splits positions into the fewest groups that repeat no key, keeping the order of those that share one."""
    order = np.argsort(keys, kind="stable")
    rank = np.empty(len(keys), np.int64)
    rank[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return np.split(np.argsort(rank, kind="stable"), np.cumsum(np.bincount(rank))[:-1])
