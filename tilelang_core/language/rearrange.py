"""Applies the memory layouts that a program can observe, by rewriting indices."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tilelang_core import ir
from tilelang_core.errors import KernelError, UnsupportedError
from tilelang_core.language.layouts import Layout, SharedLayout


def rearranged(body: ir.Block, layouts: Mapping[ir.Buffer, Layout | SharedLayout]) -> ir.Block:
    """A tensor's layout is seen by its owner, and a shared tile's through a pointer. Any other is only a hint."""
    if not layouts:
        return body
    pointed = {part.buffer: stmt for stmt in ir.walk(body) for part in ir.parts(stmt) if isinstance(part, ir.Address)}
    for buffer, layout in layouts.items():
        if buffer.memory != ir.GLOBAL and buffer not in pointed:
            continue
        if isinstance(layout, Layout):
            body = _apply(body, buffer, layout)
        elif layout.swizzled:
            raise UnsupportedError(
                f"The swizzled layout of {buffer.name} would be visible, and stock swizzles are only hints here.",
                pointed[buffer].span if buffer in pointed else buffer.span,
                "Spell the arrangement out with T.Layout(shape, function).",
            )
    return body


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
