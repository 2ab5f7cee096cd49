"""What reductions, scans and matrix products mean on whole arrays. Sums are taken wide and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.numerics import Value, convert, meaning, scalar, widen, with_signed_zeros

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "max": np.fmax,
    "min": np.fmin,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}


def _identity(op: ir.Combiner, dtype: ir.DType) -> Value:
    lowest, largest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.largest)
    return scalar({"max": lowest, "min": largest, "bitand": -1}.get(op, 0), dtype)


def reduce(stmt: ir.Reduce, source: Value, old: Value | None) -> Value:
    dtype = stmt.dst.buffer.dtype
    values = convert(source, dtype)
    values = meaning("abs", dtype)(values) if stmt.absolute else values
    combiner = _COMBINERS[stmt.op]
    if stmt.propagate_nan:
        combiner = {"max": np.maximum, "min": np.minimum}.get(stmt.op, combiner)
    start = scalar(0, dtype) if stmt.absolute and stmt.op == "max" else _identity(stmt.op, dtype)
    values = widen(values, dtype)
    first = np.full((*values.shape[: stmt.axis], 1, *values.shape[stmt.axis + 1 :]), widen(start, dtype))
    earlier = [] if old is None else [widen(old, dtype).reshape(first.shape)]
    values = np.concatenate([first, *earlier, values], axis=stmt.axis)
    result = combiner.reduce(values, axis=stmt.axis)
    return convert(with_signed_zeros(stmt.op, result, values, lambda holds: holds.any(axis=stmt.axis)), dtype)


def scan(stmt: ir.Scan, source: Value) -> Value:
    dtype = stmt.dst.buffer.dtype
    flipped = (stmt.axis,) if stmt.reverse else ()
    values = np.flip(widen(convert(source, dtype), dtype), flipped)
    result = _COMBINERS[stmt.op].accumulate(values, axis=stmt.axis)
    result = with_signed_zeros(stmt.op, result, values, lambda holds: np.logical_or.accumulate(holds, axis=stmt.axis))
    return convert(np.flip(result, flipped), dtype)


def multiply_add(a: Value, b: Value, c: Value | None, dtype: ir.DType) -> Value:
    """`c + a @ b` in `dtype`, over any leading dimensions."""
    if dtype.is_float or max(a.itemsize, b.itemsize) <= 2:
        product = widen(a.astype(np.float64) @ b.astype(np.float64), dtype if dtype.is_float else ir.INT64)
    else:
        product = a.astype(np.int64) @ b.astype(np.int64)
    return convert(product if c is None else product + c.astype(product.dtype), dtype)


def scaled(lines: Value, held: Value, numbers: Value) -> Value:
    """Each line times its E8M0 scales, which are `held` as `ir.Scaling` says. Step `k` takes scale `numbers[k]`."""
    line = np.arange(len(lines))[:, None]
    octets = held[line % 32, line // 32].astype(np.int64) >> numbers % 4 * 8 & 255
    return lines.astype(np.float64) * np.where(octets == 255, np.nan, 2.0 ** (octets - 127))


def expand_sparse(kept: Value, words: Value, fail: Callable[[str], object]) -> Value:
    """The dense rows, given the elements that they keep and their positions in 16-bit words."""
    is_wide = kept.itemsize == 4
    groups = kept.shape[-1] // (1 if is_wide else 2)
    fields = words[..., None] >> np.arange(0, 16, 2, dtype=np.uint16) & 3
    pairs = fields.reshape(*kept.shape[:-1], -1, 2)[..., :groups, :].astype(np.intp)
    first, second = pairs[..., 0], pairs[..., 1]
    if (invalid := (first % 2 == 1) | (second != first + 1) if is_wide else first >= second).any():
        rule = "0b0100 or 0b1110" if is_wide else "two positions in rising order"
        fail(f"a group of a sparse matrix has the metadata {(first + 4 * second)[invalid][0]:#06b}, and not {rule}")
    places = first[..., None] // 2 if is_wide else pairs
    dense = np.zeros((*first.shape, 2 if is_wide else 4), kept.dtype)
    np.put_along_axis(dense, places, kept.reshape(places.shape), axis=-1)
    return dense.reshape(*kept.shape[:-1], -1)
