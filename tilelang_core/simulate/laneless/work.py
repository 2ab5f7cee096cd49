"""What each statement of a pipe computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.ir import pipes
from tilelang_core.simulate import numerics, tile_operations
from tilelang_core.simulate.laneless.core import GARBAGE, Core
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.numerics import Value

_RUN = 32
_MIRRORED = {"gt": "lt", "ge": "le"}
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "max": np.fmax, "min": np.fmin}


def _as_matrix(elements: Value, region: ir.Region) -> Value:
    """A region's elements as rows, of which there may be one."""
    return elements.reshape(-1, elements.shape[region.axes[-1]] if region.axes else 1)


def _sorted(args: list[Value], labelled: bool) -> Value:
    dtype = args[0].dtype
    if labelled:
        records = np.zeros((args[0].size // _RUN, _RUN, 8 // dtype.itemsize), dtype)
        records[..., 0] = args[0].reshape(-1, _RUN)
        records.view(np.uint32)[..., 1] = args[1].view(np.uint32).reshape(-1, _RUN)
    else:
        records = np.concatenate(args, axis=1).reshape(1, -1, 8 // dtype.itemsize)
    order = np.argsort(-records[..., :1], axis=1, kind="stable")
    return np.take_along_axis(records, order, axis=1).reshape(1, -1)


def _rounded(values: Value, given: ir.DType, dtype: ir.DType, rounding: str) -> Value:
    if dtype.is_integer:
        return numerics.convert(numerics.meaning(rounding, given)(values), dtype)
    nearest, exact = numerics.convert(values, dtype), values.astype(np.float64)
    error = exact - nearest.astype(np.float64)
    other = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    outwards = error * exact > 0
    takes_other = {
        "round_away": outwards & (other.astype(np.float64) - exact == error),
        "floor": error < 0,
        "ceil": error > 0,
        "trunc": ~outwards,
        "odd": nearest.view(f"u{dtype.bytes}") % 2 == 0,
    }[rounding]
    return np.where(takes_other & (abs(error) > 0), other, nearest)


def _result(stmt: pipes.Apply, args: list[Value]) -> Value:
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
    if kind in ("sort", "merge"):
        return _sorted(args, labelled=kind == "sort")
    if kind == "cast" and op:
        return _rounded(args[0], given, dtype, op)
    if stmt.op in ("copy", "cast"):
        return numerics.convert(args[0], dtype)
    return numerics.meaning(stmt.op, given)(*args)


def _transferred(stmt: ir.Copy, source: Value, old: Value) -> Value:
    dtype = stmt.dst.buffer.dtype
    if not isinstance(stmt, pipes.Transfer):
        return numerics.convert(source, dtype).reshape(old.shape)
    source = source.swapaxes(-1, -2) if stmt.transpose else source
    source = numerics.convert(np.maximum(source, 0) if stmt.relu else source, dtype).reshape(old.shape)
    return numerics.meaning("add", dtype)(old, source) if stmt.add else source


def _copy(core: Core, stmt: ir.Copy, lanes: Lanes) -> None:
    pipe, dst = core.begin(stmt), core.view(stmt.dst)
    new = _transferred(stmt, core.read(pipe, stmt.src), dst)
    memory = core.chip.memory(stmt.dst.buffer.memory)
    if memory and memory.name == core.chip.elementwise_memory:  # a load ends each row with zeros, to the alignment
        rows = _as_matrix(dst, stmt.dst)
        shape = (len(rows), rows.shape[1] + -rows.shape[1] % (memory.alignment // dst.itemsize))
        padded = np.lib.stride_tricks.as_strided(rows, shape, (rows.strides[0], dst.itemsize))
        core.write(pipe, stmt.dst, padded, np.zeros((), dst.dtype))
    core.write(pipe, stmt.dst, dst, new)


def _pad(core: Core, stmt: pipes.Pad, lanes: Lanes) -> None:
    pipe = core.begin(stmt)
    matrix = core.array(stmt.dst.buffer)[tuple(map(core.number, stmt.dst.origin[:-2]))]
    for part in (matrix[core.number(stmt.rows) :], matrix[:, core.number(stmt.columns) :]):
        core.write(pipe, stmt.dst, part, np.zeros((), matrix.dtype))


def _gemm(core: Core, stmt: ir.Gemm, lanes: Lanes) -> None:
    pipe, c = core.begin(stmt), core.view(stmt.c)
    a, b = (core.read(pipe, side) for side in (stmt.a, stmt.b))
    old = None if core.evaluate(stmt.clear, lanes) else c
    core.write(pipe, stmt.c, c, tile_operations.multiply_add(a, b, old, stmt.c.buffer.dtype))


def _apply(core: Core, stmt: pipes.Apply, lanes: Lanes) -> None:
    pipe, dst = core.begin(stmt), core.view(stmt.dst)
    args = [
        _as_matrix(core.read(pipe, arg), arg) if isinstance(arg, ir.Region) else core.evaluate(arg, lanes)
        for arg in stmt.args
    ]
    if stmt.scratch:
        core.write(pipe, stmt.scratch, core.view(stmt.scratch), np.uint8(GARBAGE))
    rows = _as_matrix(dst, stmt.dst)
    core.write(pipe, stmt.dst, dst, np.broadcast_to(_result(stmt, args), rows.shape).reshape(dst.shape))


HANDLERS: dict[type, Callable[..., Any]] = {
    ir.Copy: _copy,
    pipes.Transfer: _copy,
    pipes.Pad: _pad,
    ir.Gemm: _gemm,
    pipes.Apply: _apply,
}
