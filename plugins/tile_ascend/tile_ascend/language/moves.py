"""Allocations in named memories, and the dialect's copies, products and reductions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tile_ascend.language import tile
from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Slice, Tile, Value
from tilelang_core.ir import pipes


def allocate(memory: str, shape: Any, dtype: object) -> dialect.Buffer:
    """A tile in that memory. Its contents start unspecified."""
    return dialect.allocate(shape, dtype, memory)


def _regions(src: Tile, dst: Tile, transpose: bool) -> tuple[ir.Region, ir.Region]:
    source, destination = dialect.region_of(src), dialect.region_of(dst)
    if transpose:
        turned = (*[ir.ONE] * (len(source.extents) - 2), *destination.extents[:-3:-1])
        if len(destination.extents) < 2 or not (isinstance(src, Value) or source.extents == turned):
            raise dialect.invalid(f"{dst} is not the transpose of {src}.", "Transpose an M×N tile into an N×M one.")
        return dataclasses.replace(source, extents=turned), destination

    def first_rows(whole: Tile, origin: Tile) -> Tile:
        """A tensor with fewer dimensions than the tile fills, or takes, only its first row."""
        region, rank = dialect.region_of(whole), len(dialect.region_of(origin).extents)
        if not isinstance(origin, Value) or len(region.axes) <= rank:
            return whole
        return Slice(
            dataclasses.replace(region, extents=(*[ir.ONE] * (len(region.extents) - rank), *region.extents[-rank:]))
        )

    return dialect.matched_regions(first_rows(src, dst), first_rows(dst, src))


def copy(
    src: Tile,
    dst: Tile,
    enable_relu: bool = False,
    transpose: bool = False,
    pad_value: Scalar | None = None,
) -> None:
    """Copies along the path between the two memories. What is outside a tensor reads as `pad_value`, or 0."""
    source, destination = _regions(src, dst, transpose)
    dtype, padded = destination.buffer.dtype, pad_value is not None and source.buffer.memory == ir.GLOBAL
    if ir.LOCAL in (source.buffer.memory, destination.buffer.memory) or "parallel" in dialect.current().loops:
        dialect.copy.__wrapped__(src, dst)  # type: ignore[attr-defined]
    elif enable_relu or transpose:
        dialect.emit(pipes.Transfer(source, destination, transpose=bool(transpose), relu=bool(enable_relu)))
    elif padded and (padding := dialect.converted(pad_value, dtype)) is not ir.Const(0, dtype):

        def element(at: Sequence[ir.Expr]) -> ir.Expr:
            indices = source.at(at)
            tests = (test for i, size in zip(indices, source.buffer.shape, strict=True) for test in (i >= 0, i < size))
            return ir.select(ir.all_of(tests), ir.cast(source.buffer[indices], dtype), padding)

        dialect.emit(tile.each_element(destination, element))
    else:
        dialect.emit(ir.Copy(source, destination))


def gemm_v0(
    A: Tile, B: Tile, C: Tile, transpose_A: bool = False, transpose_B: bool = False, init: Scalar = False
) -> None:
    """`C += A @ B` from L1 into L0C, or `C = A @ B` where `init` holds."""
    dialect.gemm(A, B, C, transpose_A, transpose_B, clear_accum=init)


def mma(A: Tile, B: Tile, C: Tile, init: Scalar = False) -> None:
    """The same for operands that are in L0A and L0B."""
    dialect.gemm(A, B, C, clear_accum=init)


def reduce(
    op: str, buffer: Tile, out: Tile, dim: int = -1, clear: bool = True, real_shape: Sequence[Scalar] | None = None
) -> None:
    """Reduces a matrix, or its first `real_shape` rows and columns, into the first elements of `out`."""
    src, dst = dialect.region_of(buffer), dialect.region_of(out)
    if real_shape and len(real_shape) <= len(src.extents):
        sizes = tuple(map(dialect.index, real_shape))
        src = dataclasses.replace(src, extents=(*src.extents[: -len(sizes)], *sizes))
    if isinstance(buffer, Slice) and dim >= 0 and len(src.axes) == 2:
        dim = src.axes[min(dim, 1)]
    kept = [src.extents[axis] for axis in src.axes if axis != dim % len(src.extents)]
    if len(dst.axes) == 1 and len(kept) <= 1 and real_shape:
        extents = ((kept or [ir.ONE])[0] if axis in dst.axes else extent for axis, extent in enumerate(dst.extents))
        dst = dataclasses.replace(dst, extents=tuple(extents))
    dialect.reduce(Slice(src), Slice(dst), op, dim, clear)
