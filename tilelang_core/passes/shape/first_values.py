"""Adds a sum's first value last. The sum then starts at zero, so blocks can share it.

copy(C[i, j], total)                    clear(total)
for k in range(n):              ->      for k in range(n):
    gemm(a, b, total)                       gemm(a, b, total)
                                        total += C[i, j]
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import tile_loops
from tilelang_core.passes.context import Context
from tilelang_core.passes.shape import sums


def added_last(ctx: Context, launch: ir.Launch) -> ir.Launch:
    """Needs a normalised body. The result is equal only if the launch makes no jumps, as none with a `Sum` does."""
    changes: dict[ir.Stmt, ir.Block] = {}
    for loop, path in dataflow.paths(launch.body):
        if not isinstance(loop, ir.For):
            continue
        block, position = path[-1]
        gemms = [stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Gemm)]
        cleared = {gemm.c.buffer for gemm in gemms if gemm.clear is not ir.FALSE}
        for total in dict.fromkeys(gemm.c.buffer for gemm in gemms):
            uses = [at for at in range(position) if total in ir.touches([block[at]])]
            if not uses or total in cleared or not sums.is_only_added_to(ctx.prover, loop, total):
                continue
            first, passed = block[uses[-1]], block[uses[-1] + 1 : position + 1]
            if ir.reads([first]).isdisjoint(ir.writes(passed)) and (adding := _as_addition(ctx, first, total)):
                changes[first] = ir.located([ir.Fill(ir.Region.whole(total), ir.Const(0, total.dtype))], first)
                changes[loop] = (*changes.get(loop, (loop,)), *ir.located([adding], first))
    return dataclasses.replace(launch, body=ir.replace_statements(launch.body, changes)) if changes else launch


def _as_addition(ctx: Context, stmt: ir.Stmt, total: ir.Buffer) -> ir.Stmt | None:
    """What adds to each element the value that `stmt` gives it, if it does just that."""
    match stmt:
        case ir.Copy(src, dst):
            stmt = tile_loops.copy_loop(ctx, src, dst)
        case ir.Fill(dst, value) if value is not ir.Const(0, total.dtype):
            stmt = tile_loops.fill_loop(ctx, dst, value)
    match stmt:
        case ir.Parallel(body=(ir.Store(buffer, at, value) as store,)) if buffer is total:
            if at == stmt.vars and stmt.extents == total.shape and value is not ir.Const(0, total.dtype):
                return dataclasses.replace(stmt, body=(dataclasses.replace(store, value=total[at] + value),))
    return None
