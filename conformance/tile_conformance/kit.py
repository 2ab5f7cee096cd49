"""What the cases share: their parameters, inputs and comparisons."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.tensors import Array, widened
from tilelang_core import ir

BASE_TYPES = ("float16", "float32", "int32")
FLOATS = ("float16", "float32", "bfloat16", "float64")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
INTEGERS = ("int32", "int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64")
MEMORIES = ("shared", "fragment")


def cases(names: str, rows: Iterable[Any], quick: int | None = None, base: bool = False) -> pytest.MarkDecorator:
    """Parametrises a case. About `quick` of the rows, evenly spread, are in the quick tier; by default all are.

    With `base`, the rows that name only the base's types belong to the base.
    """
    listed = [row if "," in names else (row,) for row in rows]
    count = len(listed)
    # The golden ratio keeps the choice from falling in step with a product of parameters.
    chosen = sorted(range(count), key=lambda position: position * 0.6180339887 % 1)[:quick]
    params = []
    for position, row in enumerate(listed):
        is_base = base and all(value in BASE_TYPES for value in row if isinstance(value, str) and value in ir.DTYPES)
        marks = [pytest.mark.base] * is_base + [pytest.mark.full] * (position not in chosen)
        params.append(pytest.param(*row, marks=marks, id="-".join(map(_label, row))))
    return pytest.mark.parametrize(names, params)


def _label(value: Any) -> str:
    return "x".join(map(_label, value)) if isinstance(value, tuple) else str(getattr(value, "name", value))


def allocate(memory: str, shape: Any, dtype: str) -> Any:
    return getattr(T, f"alloc_{memory}")(shape, dtype)


def small(rng: np.random.Generator, shape: Any, dtype: str = "int32", limit: int = 3) -> Array:
    """Whole numbers that the type holds exactly, so that sums of them do not depend on their order."""
    element = ir.as_dtype(dtype)
    return np.asarray(
        rng.integers(max(-limit, int(max(element.lowest, -1e9))), int(min(limit, element.largest)) + 1, shape)
    )


def rounded(values: Any, dtype: str) -> Array:
    """The values as `T.cast` converts them."""
    element, values = ir.as_dtype(dtype), np.asarray(values)
    if element.is_float and element.bits <= 8:
        values = np.clip(values, element.lowest, element.largest)
    return widened(values.astype(element.numpy), element)


def padded(values: Array, origin: tuple[int, ...], shape: tuple[int, ...], fill: float = 0) -> Array:
    """The region of that shape and origin, with `fill` outside the array."""
    margin = max(abs(start) + extent for start, extent in zip(origin, shape, strict=True))
    window = tuple(slice(margin + start, margin + start + extent) for start, extent in zip(origin, shape, strict=True))
    return np.pad(values, margin, constant_values=fill)[window]


def same(actual: Any, expected: Any, label: str = "") -> None:
    __tracebackhide__ = True
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, np.shape(actual)), err_msg=label)


def close(actual: Any, expected: Any, dtype: str, ulps: float = 4, floor: float = 0, label: str = "") -> None:
    """Within so many units in the type's last place, or within `floor`."""
    __tracebackhide__ = True
    unit = 2.0 ** -{"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}[dtype]
    np.testing.assert_allclose(actual, expected, rtol=ulps * unit, atol=floor, err_msg=label)
