"""Gives each block of a cluster a part of the row. All do the rest of the work alike, and the first one stores it.

finalize(m, 'max')      ->      finalize(m, 'max')
                                for other in range(4): m_blocks[rank] = m, in the block of rank `other`
                                clusterbarrier()
                                m = max(m_blocks[0], ..., m_blocks[3])
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context
from tilelang_core.passes.place.wide_rows.columns import Part, Rows


def in_parts(rows: Rows, parts: Sequence[Part]) -> ir.Block:
    """Each wide statement, once for each part."""

    def rule(stmt: ir.Stmt) -> list[ir.Stmt] | None:
        if isinstance(stmt, ir.Finalize) and stmt.buffer in rows.tiles:
            return [dataclasses.replace(stmt, buffer=part.tiles[stmt.buffer]) for part in parts]
        if isinstance(stmt, ir.Parallel) and rows.column(stmt) is not None:
            return [part.loop(stmt) for part in parts]
        return None

    return ir.rewrite(rows.body, stmt=rule)


def shared(ctx: Context, rows: Rows, parts: Sequence[Part], rank: ir.Expr, size: int) -> ir.Block:
    along_row = set(ir.walk(rows.loops))
    repeated = set(ir.walk(stmt for stmt in ir.walk(rows.body) if isinstance(stmt, ir.For)))
    changes: dict[ir.Stmt, ir.Stmt | ir.Block] = {}
    sums = rows.sums
    for stmt in ir.walk(rows.body):
        if isinstance(stmt, ir.Finalize) and stmt.buffer in sums:
            changes[stmt] = (stmt, *_exchange(ctx, stmt, rank, size, stmt in repeated))
        elif stmt not in along_row and not ir.blocks_of(stmt) and _stores_to_tensor(stmt):
            changes[stmt] = ir.when(ir.equal(rank, 0), [stmt])
    body = in_parts(dataclasses.replace(rows, body=ir.replace_statements(rows.body, changes)), parts)
    return _once_all_have_started(body)


def _stores_to_tensor(stmt: ir.Stmt) -> bool:
    return any(buffer.memory == ir.GLOBAL for buffer in ir.writes([stmt]))


def _exchange(ctx: Context, merge: ir.Finalize, rank: ir.Expr, size: int, is_repeated: bool) -> list[ir.Stmt]:
    """All blocks combine the results in one order, so they get the same bits.

    The results are counted as they land. A barrier would wait for all the block's stores, and empty its cache.
    """
    partial = merge.buffer
    dtype = partial.dtype if partial.dtype.bits >= 32 else ir.FLOAT32 if partial.dtype.is_float else ir.INT32
    # The channel alone orders it, and other blocks may write it at any time.
    board = ir.Buffer(
        f"{partial.name}_blocks", (ir.as_expr(size), *partial.shape), dtype, ir.SHARED, holds_signals=True
    )
    state = ir.Buffer(f"{partial.name}_landed", (ir.ONE,), ir.UINT64, ir.SHARED, holds_signals=True)
    channel = ir.Channel("", ir.Ring("slots", 1), "", "", 1, state=state, counts=(1,))
    phase = ir.Buffer("phase", (), ir.INT32, ir.LOCAL)[()] if is_repeated else ir.ZERO

    def post(at: tuple[ir.Var, ...]) -> ir.Block:
        place, counter = ir.Address(board, (rank, *at), "w", 1), ir.Address(state, (ir.ZERO,), "rw", 1)
        value = ir.cast(partial[at], dtype)
        return ctx.repeat(
            "other", size, lambda other: [ir.Call(explicit.SEND_TO_BLOCK, (place, other, value, counter))]
        )

    def collect(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
        results = [ir.cast(board[(other, *at)], partial.dtype) for other in range(size)]
        return [ir.Store(partial, at, functools.reduce(lambda a, b: ir.apply(merge.op, a, b), results))]

    expect = [explicit.Expect(channel, ir.ZERO, board.size * dtype.bytes), ir.Signal(channel)]
    steps: list[ir.Stmt] = [ir.Open((channel,)), ctx.parallel(partial.shape, post), ctx.parallel((), lambda _: expect)]
    steps += ir.Await(channel, phase=phase), ctx.parallel(partial.shape, collect)
    if isinstance(phase, ir.Load):
        # The next round's results must wait until this one's have been read.
        steps += ir.Store(phase.buffer, (), phase ^ 1), ir.ClusterBarrier()
    return steps


def _once_all_have_started(body: ir.Block) -> ir.Block:
    """A block's memory exists only once it runs. The wait for that comes late, and so costs nothing."""
    for position, stmt in enumerate(body):
        if any(isinstance(inner, ir.Open) for inner in ir.walk([stmt])):
            arrive = ir.ClusterBarrier(waits=False, publishes=False, span=stmt.span)
            return (arrive, *body[:position], ir.ClusterBarrier(arrives=False, span=stmt.span), *body[position:])
    return body
