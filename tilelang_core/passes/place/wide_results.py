"""Moves to shared memory the left operand of a product whose result is too wide for one group of threads.

Needs gemms that have their instructions. Such groups each hold some columns of attention's scores, and each needs all
columns of the weights. Those would change layout through shared memory anyway, where the instruction can read them:

    weight: fragment                    weight: shared
    copy(score, weight)         ->      copy(score, weight)
    gemm(weight, v, out)                gemm(weight, v, out)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines, matrix_tiling
from tilelang_core.passes.common import arrangement
from tilelang_core.passes.context import Context


def share_left_operands(ctx: Context, body: ir.Block) -> ir.Block:
    teams = {stmt: team for stmt, team in ctx.walk(body) if isinstance(stmt, ir.Gemm)}
    by_columns = [gemm for gemm, team in teams.items() if team == ctx.everyone and _is_shared_by_columns(ctx, gemm)]
    if not by_columns or ctx.launch.by_hand:
        return body
    results = {gemm.c.buffer for gemm in by_columns}
    users, viewed = engines.users(body), dataflow.plain_buffers(body)
    tiles: dict[ir.Buffer, ir.Buffer] = {}
    for operand in dict.fromkeys(gemm.a.buffer for gemm in by_columns):
        if operand.memory != ir.FRAGMENT or operand.layout or operand.storage in viewed or operand in results:
            continue
        (writer, path), *readers = users[operand]
        loops = [outer for outer in dataflow.enclosing(path) if isinstance(outer, ir.Parallel)]
        if not (loops or isinstance(writer, ir.Copy)) or results.isdisjoint(ir.reads([writer])):
            continue
        tile = arrangement.arrange(ctx, dataclasses.replace(operand, memory=ir.SHARED))
        can_read = all(reader in by_columns and _reads_in_place(ctx, reader, operand, tile) for reader, _ in readers)
        if can_read and not dataflow.needs_old_value(body, operand):
            text = f"{operand.name} is kept in shared memory: each group of threads needs all of it"
            ctx.remark("conversion.kept_in_shared", text, operand.span, buffers=(operand.name,))
            tiles[operand] = tile
    return ir.replace_buffers(body, tiles)


def _is_shared_by_columns(ctx: Context, gemm: ir.Gemm) -> bool:
    return matrix_tiling.tiling_of(ctx, gemm, ctx.everyone).units[1] > 1


def _reads_in_place(ctx: Context, gemm: ir.Stmt, operand: ir.Buffer, tile: ir.Buffer) -> bool:
    assert isinstance(gemm, ir.Gemm)
    if gemm.a != ir.Region.whole(operand) or gemm.b.buffer is operand or gemm.positions or gemm.scalings:
        return False
    tiling = matrix_tiling.tiling_of(ctx, dataclasses.replace(gemm, a=ir.Region.whole(tile)), ctx.everyone)
    row = tiling.row
    is_readable = row.a.in_place and row.a.dtype == tile.dtype and tiling.is_exact
    return is_readable and not (row.refuses and row.refuses(ctx, tiling))
