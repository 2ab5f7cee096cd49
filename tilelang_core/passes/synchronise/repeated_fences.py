"""Drops a fence that follows another of its kind with only signals, and waits for products, between them.

for k in range(4):                      for k in range(4):
    gemm(q, x[k], s)                        gemm(q, x[k], s)
    fence; signal(x_free)       ->          fence; signal(x_free)
fence; signal(q_free)                   signal(q_free)
"""

from __future__ import annotations

from collections.abc import Sequence

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context


def drop_repeated(ctx: Context, body: ir.Block) -> ir.Block:
    kept: list[ir.Stmt] = []
    for stmt in body:
        if not (isinstance(stmt, ir.Fence) and _ends_fenced(ctx, kept, stmt.name)):
            kept.append(ir.map_blocks(stmt, lambda nested: drop_repeated(ctx, nested)))
    return tuple(kept)


def _ends_fenced(ctx: Context, block: Sequence[ir.Stmt], name: str) -> bool:
    last = next((stmt for stmt in reversed(block) if not _needs_no_fence(ctx, stmt)), None)
    if isinstance(last, ir.For) and ctx.prover.bounds(last.extent)[0] >= 1 and not dataflow.exits(last.body):
        return _ends_fenced(ctx, last.body, name)
    return isinstance(last, ir.Fence) and last.name == name


def _needs_no_fence(ctx: Context, stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Wait):
        return any(row.engine == stmt.queue for row in ctx.chip.matrix_instructions)
    return isinstance(stmt, ir.Signal | ir.Advance)
