"""How `T.tile` reads its operands. An operation is a `T.Parallel` loop over its destination."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Tile

At = Sequence[ir.Expr]
Reader = Callable[[At], ir.Expr]


def loop(shape: At, body: Callable[[At], ir.Stmt]) -> ir.Parallel:
    dialect.current().require_collective("An operation on a whole tile")
    at = tuple(ir.Var("ijkl"[axis % 4], extent.dtype) for axis, extent in enumerate(shape or (ir.ONE,)))
    return ir.Parallel(at, tuple(shape) or (ir.ONE,), (body(at[: len(shape)]),))


def each_element(dst: ir.Region, value: Reader) -> ir.Parallel:
    return loop(dst.shape, lambda at: ir.Store(dst.buffer, dst.at(at), ir.cast(value(at), dst.buffer.dtype)))


def size(region: ir.Region) -> ir.Expr:
    return ir.product(region.shape)


def nth(region: ir.Region, position: ir.Expr) -> ir.Load:
    """An element, counted in row-major order."""
    return region.buffer[region.at(ir.unflatten(position, region.shape) if region.shape else ())]


def paired(region: ir.Region, shape: At, at: At) -> ir.Load:
    """The element that goes with a point of `shape`. Tiles of other shapes pair up in row-major order."""
    alike = len(region.shape) == len(shape) and region.shape[1:] == tuple(shape[1:])
    return region.buffer[region.at(at)] if alike else nth(region, ir.flatten(at, shape))


def reader(operand: Any, shape: At, dtype: ir.DType | None = None) -> Reader:
    """How to get an operand's value for each point of `shape`. A scalar or a single element serves them all."""
    if not isinstance(operand, dialect.Buffer | dialect.Slice):
        scalar = dialect.current().let(dialect.converted(operand, dtype or ir.FLOAT32))
        return lambda at: scalar
    region = dialect.region_of(operand)
    if not region.shape and shape:
        return reader(dialect.Value(region.buffer[region.origin]), shape, dtype or region.buffer.dtype)
    have, want = ir.as_int(size(region)), ir.as_int(ir.product(shape))
    if have is not None and want is not None and have < want:
        raise dialect.invalid(f"{operand} has {have} elements, but {want} are needed.", "Use T.tile.broadcast first.")
    return lambda at: ir.cast(paired(region, shape, at), dtype or region.buffer.dtype)


def leading(region: ir.Region, count: ir.Expr) -> ir.Region:
    """The fewest rows of a region, or elements of its only row, that hold its first `count` elements."""
    if not region.axes or (len(region.axes) > 1 and ir.as_int(count) is None):
        return region
    extents, first = list(region.extents), region.axes[0]
    extents[first] = ir.minimum(extents[first], ir.ceildiv(count, ir.product(region.shape[1:])))
    cut = dataclasses.replace(region, extents=tuple(extents))
    return cut if cut.axes == region.axes else leading(cut, count)


def compute(
    dst: Tile, function: Callable[..., ir.Expr], *operands: Any, count: Scalar | None = None, convert: bool = True
) -> None:
    """Sets `dst`, or its first `count` elements. With `convert`, the operands are first given its type."""
    region = dialect.region_of(dst)
    limit = size(region) if count is None else dialect.current().frozen([dialect.index(count)])[0]
    if (ir.as_int(limit - size(region)) or 0) > 0 and not region.is_whole:
        raise dialect.invalid(f"{dst} has fewer than {count} elements.", "Pass a slice that holds them all.")
    region = region if count is None else leading(region, limit)
    tiles = [dialect.region_of(each) for each in operands if isinstance(each, dialect.Buffer | dialect.Slice)]
    # A row can be read as part of a matrix, but a matrix only slowly as one long row.
    shape = max((each.shape for each in (region, *tiles) if size(each) is size(region)), key=len)
    readers = [reader(operand, shape, region.buffer.dtype if convert else None) for operand in operands]
    all_of_it = len(region.axes) == 1 or limit is size(region) or (ir.as_int(limit - size(region)) or 0) > 0

    def store(at: At) -> ir.Stmt:
        old, new = paired(region, shape, at), ir.cast(function(*(read(at) for read in readers)), region.buffer.dtype)
        counted = ir.TRUE if all_of_it else ir.flatten(at, shape) < limit
        return ir.Store(old.buffer, old.indices, ir.select(counted, new, old))

    dialect.emit(loop(shape, store))
