"""What each statement of a pipe computes."""

from __future__ import annotations

import numpy as np

from tilelang_core import ir
from tilelang_core.ir import pipes
from tilelang_core.simulate import numerics
from tilelang_core.simulate.numerics import Value

_MIRRORED = {"gt": "lt", "ge": "le"}
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "max": np.fmax, "min": np.fmin}


def as_matrix(elements: Value, region: ir.Region) -> Value:
    """A region's elements as rows, of which there may be one."""
    return elements.reshape(-1, elements.shape[region.axes[-1]] if region.axes else 1)


def apply(stmt: pipes.Apply, args: list[Value]) -> Value:
    """`args` are matrices and scalars."""
    (kind, _, op), dtype = stmt.op.partition("_"), stmt.dst.buffer.dtype
    last = stmt.args[-1]
    given = last.buffer.dtype if isinstance(last, ir.Region) else last.dtype
    if kind == "reduce":
        total = _REDUCTIONS[op].reduce(numerics.widen(args[0], dtype), axis=int(stmt.form == "rows"))
        return numerics.convert(total, dtype)
    if stmt.form == "rows":
        args[-1] = args[-1].reshape(-1, 1)
    if kind == "select":
        sides = args[2:][:: -1 if op in _MIRRORED else 1]
        return np.where(numerics.meaning(_MIRRORED.get(op, op), given)(*sides), args[0], args[1])
    if stmt.op in ("copy", "cast"):
        return numerics.convert(args[0], dtype)
    return numerics.meaning(stmt.op, given)(*args)


def transfer(stmt: ir.Copy, source: Value, old: Value) -> Value:
    dtype = stmt.dst.buffer.dtype
    if not isinstance(stmt, pipes.Transfer):
        return numerics.convert(source, dtype).reshape(old.shape)
    source = source.swapaxes(-1, -2) if stmt.transpose else source
    source = numerics.convert(np.maximum(source, 0) if stmt.relu else source, dtype).reshape(old.shape)
    return numerics.meaning("add", dtype)(old, source) if stmt.add else source
