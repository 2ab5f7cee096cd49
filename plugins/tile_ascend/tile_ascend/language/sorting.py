"""The sorts of `T.tile`, largest first. They work on records of 8 bytes: a value, and at byte 4 its label."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile_ascend.language import operands
from tile_ascend.language.operands import size
from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Slice, Tile
from tilelang_core.ir import pipes

_RUN, _RECORD_BYTES, _WAYS, _LONGEST_MERGED = 32, 8, 4, 4095


def _row(length: int, dtype: ir.DType = ir.FLOAT32) -> ir.Region:
    return ir.Region.whole(ir.Buffer("sorted", ir.as_exprs([length]), dtype, "UB"))


def _part(row: ir.Region, first: ir.Expr | int, length: ir.Expr | int) -> ir.Region:
    return ir.Region(row.buffer, ir.as_exprs([first]), ir.as_exprs([length]))


def _length(tile: Tile, grain: int = 1) -> int:
    length = ir.as_int(size(dialect.region_of(tile)))
    if length is None or length % grain:
        raise dialect.invalid(f"The size of {tile} is not a constant multiple of {grain}.", "Pad it with -inf.")
    return length


def _move(dst: ir.Region, src: ir.Region, count: Scalar | None = None) -> None:
    operands.compute(Slice(dst), lambda x: x, Slice(src), count=count)


def _flat(tile: Tile) -> ir.Region:
    """A tile's elements, as one row."""
    region = dialect.region_of(tile)
    if region.axes == (pipes.column_axis(region.buffer),):
        return region
    _move(row := _row(_length(tile), region.buffer.dtype), region)
    return row


def _instruction(op: str, dst: ir.Region, args: Sequence[ir.Region]) -> pipes.Apply:
    dialect.current().require_collective("A sort")
    dtype, lists = dst.buffer.dtype, args if op == "merge" else args[:1]
    if dtype not in (ir.FLOAT16, ir.FLOAT32) or any(each.buffer.dtype != dtype for each in lists):
        raise dialect.invalid("Sorting needs tiles that are all float32, or all float16.", "Cast them first.")
    if op == "merge" and max(_length(Slice(each)) for each in lists) * dtype.bytes > _LONGEST_MERGED * _RECORD_BYTES:
        cause = f"A merge takes lists of at most {_LONGEST_MERGED} elements, so a sort takes at most 8192."
        raise dialect.unsupported(cause, "Keep the largest of each part, and merge those.")
    return pipes.Apply(op, dst, tuple(args), engine="vector.V")


def _into(dst: Tile, op: str, args: Sequence[ir.Region], length: int) -> None:
    region = dialect.region_of(dst)
    if _length(dst) < length:
        raise dialect.invalid(f"{dst} has {_length(dst)} elements, but {length} are needed.", "Make it larger.")
    apart = all(arg.buffer.storage is not region.buffer.storage for arg in args)
    if apart and region.axes == (pipes.column_axis(region.buffer),):
        return dialect.emit(_instruction(op, operands.leading(region, ir.as_expr(length)), args))
    dialect.emit(_instruction(op, row := _row(length, region.buffer.dtype), args))
    return _move(region, row, length)


def sort32(dst: Tile, src0: Tile, src1: Tile) -> None:
    """Makes records of the values `src0` and their 32-bit labels `src1`, and orders each 32 of them."""
    length, values = _length(src0, _RUN), _flat(src0)
    labels = operands.leading(_flat(src1), ir.as_expr(length))
    if labels.buffer.dtype.bits != 32 or size(labels) is not size(values):
        raise dialect.invalid(f"{src1} does not have a 32-bit label for each value.", "Allocate it as uint32.")
    _into(dst, "sort_32", (values, labels), length * _RECORD_BYTES // values.buffer.dtype.bytes)


def merge_sort(dst: Tile, src0: Tile, src1: Tile, src2: Tile | None = None, src3: Tile | None = None) -> None:
    """Merges ordered lists of records."""
    lists = [tile for tile in (src0, src1, src2, src3) if tile is not None]
    grain = _RECORD_BYTES // dialect.region_of(dst).buffer.dtype.bytes
    _into(dst, "merge", [_flat(tile) for tile in lists], sum(_length(tile, grain) for tile in lists))


def _ordered(src: Tile, actual_num: Scalar) -> ir.Region:
    """Pairs of a value and its position, both as float32. Beyond `actual_num`, values count as minus infinity."""
    count = dialect.current().frozen([dialect.index(actual_num)])[0]
    length = -(-min(ir.as_int(count) or _length(src), _length(src)) // _RUN) * _RUN
    values, labels, pairs = _row(length), _row(length), _row(2 * length)
    if ir.as_int(count) != length:
        dialect.fill(Slice(values), -math.inf)
    _move(values, dialect.region_of(src), dialect.Value(ir.binary("min", count, _length(src))))
    dialect.emit(operands.each_element(labels, lambda at: at[0]))
    dialect.emit(_instruction("sort_32", pairs, (values, labels)))
    run = 2 * _RUN
    while run < 2 * length:
        pairs, run = _merged(pairs, run), _WAYS * run
    return pairs


def _merged(pairs: ir.Region, run: int) -> ir.Region:
    """Joins each four of the ordered runs, which have `run` elements apart from the last."""
    result = _row(length := _length(Slice(pairs)))
    groups, rest = divmod(length, _WAYS * run)

    def merge(first: ir.Expr, total: int) -> ir.Stmt:
        lists = [_part(pairs, first + start, min(run, total - start)) for start in range(0, total, run)]
        joined = _part(result, first, total)
        return _instruction("merge", joined, lists) if len(lists) > 1 else ir.Copy(lists[0], joined)

    dialect.emit(pipes.Discard(result))
    if groups:
        group = dialect.new_variable(ir.INT32, groups)
        dialect.emit(ir.For(group, ir.as_expr(groups), (merge(group * (_WAYS * run), _WAYS * run),)))
    if rest:
        dialect.emit(merge(ir.as_expr(length - rest), rest))
    return result


def sort(dst: Tile, src: Tile, actual_num: Scalar) -> None:
    """Writes the first `actual_num` values of `src` in order, each followed by its position as a float."""
    pairs = _ordered(src, actual_num)
    _move(dialect.region_of(dst), pairs, min(_length(dst), _length(Slice(pairs))))


def topk(dst: Tile, src: Tile, K: Scalar, actual_num: Scalar) -> None:
    """The first `K` pairs of `sort`."""
    pairs = _ordered(src, actual_num)
    _move(dialect.region_of(dst), pairs, dialect.Value(ir.minimum(dialect.index(K) * 2, size(pairs))))
