"""Applies the memory layouts that a program can observe, by rewriting indices."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tilelang_core import ir
from tilelang_core.errors import KernelError, UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.language.layouts import Layout, SharedLayout
from tilelang_core.layout import algebra

_PIECE = 16
_SWIZZLED_ROWS = 8


def rearranged(body: ir.Block, layouts: Mapping[ir.Buffer, Layout | SharedLayout]) -> ir.Block:
    """A tensor's layout is seen by its owner, and a shared tile's through a pointer. Any other is only a hint."""
    if not layouts:
        return body
    pointed = {part.buffer: stmt for stmt in ir.walk(body) for part in ir.parts(stmt) if isinstance(part, ir.Address)}
    for buffer, layout in layouts.items():
        if buffer.memory != ir.GLOBAL and buffer not in pointed:
            if isinstance(layout, SharedLayout) and layout.swizzled and buffer.memory == ir.SHARED and not buffer.base:
                body = ir.replace_buffers(body, {buffer: dataclasses.replace(buffer, wants_swizzle=True)})
            continue
        if isinstance(layout, Layout):
            body = _apply(body, buffer, layout)
        elif layout.swizzled:
            stock = _swizzled(buffer, layout) if _is_seen_by_foreign_code_only(body, buffer) else None
            if stock is None:
                raise UnsupportedError(
                    f"The swizzled layout of {buffer.name} would be visible. Only foreign code may see one, in a "
                    "shared tile with no views, whose rows come in eights and fill whole panels.",
                    pointed[buffer].span if buffer in pointed else buffer.span,
                    "Spell the arrangement out with T.Layout(shape, function).",
                )
            body = ir.replace_buffers(body, {buffer: dataclasses.replace(buffer, layout=stock)})
    return body


def _is_seen_by_foreign_code_only(body: ir.Block, tile: ir.Buffer) -> bool:
    """Or by instructions that the author calls directly."""
    calls = {stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN}
    own = [stmt for stmt in ir.walk(body) if stmt not in calls and not explicit.is_raw(stmt)]
    is_pointed = any(isinstance(part, ir.Address) and part.buffer is tile for part in ir.parts(*own))
    return not is_pointed and not any(buffer.base is tile for buffer in ir.buffers_in(body))


def _swizzled(tile: ir.Buffer, layout: SharedLayout) -> algebra.Layout | None:
    """Each matrix is cut into panels of all its rows. A 16-byte piece's number is XORed with that of its line."""
    if tile.memory != ir.SHARED or tile.base or not ir.is_constant(tile.shape) or tile.dtype.bits not in (8, 16, 32):
        return None
    shape, size, last = tile.dims, tile.dtype.bytes, len(tile.shape) - 1
    panel = next((width for width in layout.widths if shape[-1] * size % width == 0), None)
    if panel is None or last < 1 or shape[-2] % _SWIZZLED_ROWS:
        return None
    width = panel // size
    matrix = [(width, last, 1), (shape[-2], last - 1, 1), (shape[-1] // width, last, width)]
    bits, base, shift = (count.bit_length() - 1 for count in (panel // _PIECE, _PIECE // size, _SWIZZLED_ROWS))
    stack = [(shape[dim], dim, 1) for dim in reversed(range(last - 1))]
    return algebra.Layout.memory(shape, [*matrix, *stack], algebra.Swizzle(bits, base, shift))


def _apply(body: ir.Block, buffer: ir.Buffer, layout: Layout) -> ir.Block:
    if len(layout.shape) != len(buffer.shape):
        cause = f"{buffer.name} has {len(buffer.shape)} dimensions, but its layout has {len(layout.shape)}."
        raise KernelError(cause, buffer.span, "Give T.Layout the buffer's shape.")
    stored, sizes = buffer, layout.get_output_shape()
    if all(isinstance(size, int) for size in sizes):
        needed = ir.product(sizes)
        if buffer.memory != ir.GLOBAL:
            stored = dataclasses.replace(buffer, shape=(needed,))

    def place(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        first, *rest = ir.unflatten(layout.position(indices), stored.shape)
        if buffer.memory == ir.GLOBAL:
            # An element outside the tensor must stay outside it.
            tests = (
                test for each, size in zip(indices, buffer.shape, strict=True) for test in (each >= 0, each < size)
            )
            first = ir.select(ir.all_of(tests), first, -1)
        return first, *rest

    def expand(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.TileOp) or all(access.region.buffer is not buffer for access in stmt.operands()):
            return None
        if not isinstance(stmt, ir.Copy | ir.Fill):
            cause = f"{buffer.name} has a visible layout, so it can only be copied, filled and indexed."
            raise UnsupportedError(cause, stmt.span, "Copy it to a tile without a layout first.")
        offsets = tuple(ir.Var("i") for _ in stmt.dst.shape)
        value = stmt.value if isinstance(stmt, ir.Fill) else ir.Load(stmt.src.buffer, stmt.src.at(offsets))
        store = ir.Store(stmt.dst.buffer, stmt.dst.at(offsets), ir.cast(value, stmt.dst.buffer.dtype))
        return ir.Parallel(offsets, stmt.dst.shape, (store,)) if offsets else store

    def read(expr: ir.Expr) -> ir.Expr | None:
        if isinstance(expr, ir.Load) and expr.buffer is buffer:
            return ir.Load(stored, place(expr.indices))
        if isinstance(expr, ir.Address) and expr.buffer is buffer:
            return ir.Address(stored, place(expr.indices), expr.mode)
        return None

    def write(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Store | ir.Atomic) and stmt.buffer is buffer:
            return dataclasses.replace(stmt, buffer=stored, indices=place(stmt.indices))
        return None

    return ir.rewrite(ir.rewrite(body, stmt=expand), expr=read, stmt=write)
