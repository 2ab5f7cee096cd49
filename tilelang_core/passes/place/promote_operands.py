"""Keeps in registers the left operands that a loop multiplies but never changes.

That saves shared memory, so it is done where the kernel would not fit otherwise. It also saves reading them again, so
a chip with registers to spare may ask for it. Attention's queries are the usual case:

    q: shared                       q: fragment
    copy(Q, q)                      copy(Q, q)
    for k in serial(n):       ->    for k in serial(n):
        gemm(q, keys, scores)           gemm(q, keys, scores)
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from tilelang_core import ir
from tilelang_core.analysis import dataflow, registers
from tilelang_core.passes.context import Context


def promote_operands(ctx: Context, body: ir.Block) -> ir.Block:
    if not (ctx.fit.operands_in_registers or ctx.lanes.keeps_operands):
        return body
    uses = dataflow.use_counts(body)
    loaded = {stmt.dst.buffer for stmt in body if isinstance(stmt, ir.Copy) and stmt.dst.is_whole}
    fragments: dict[ir.Buffer, ir.Buffer] = {}
    for tile, products in _left_operands_in_loops(body).items():
        # Its one other use must be the load.
        if tile.memory == ir.SHARED and tile in loaded and uses[tile] == products + 1:
            fragments[tile] = dataclasses.replace(tile, memory=ir.FRAGMENT)
    if ctx.fit.operands_in_registers:
        return _promoted(body, fragments)

    gemms = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm)]
    unsuited = {gemm.a.buffer for gemm in gemms if not _warps_take_own_rows(ctx, gemm)}
    unsuited |= {tile for tile in fragments if tile.layout or tile.base}
    fragments = {tile: fragment for tile, fragment in fragments.items() if tile not in unsuited}
    if not fragments:
        return body
    promoted = _promoted(body, fragments)
    available = min(ctx.lanes.registers * ctx.launch.threads, ctx.lanes.core_registers)
    return promoted if 2 * registers.peak_words(promoted) <= available else body


def _promoted(body: ir.Block, fragments: dict[ir.Buffer, ir.Buffer]) -> ir.Block:
    def mark(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Gemm) and stmt.a.buffer in fragments:
            return dataclasses.replace(stmt, a_is_kept=True)
        return None

    return ir.substitute(ir.rewrite(body, stmt=mark), fragments)


def _warps_take_own_rows(ctx: Context, gemm: ir.Gemm) -> bool:
    """Whether a matrix instruction will do the gemm, with no element of the left operand in two warps."""
    rows, _, depth = gemm.sizes
    warps, stray_threads = divmod(ctx.launch.threads, ctx.lanes.width)
    if gemm.policy != "rows" or gemm.transpose_a or gemm.positions or gemm.scalings or stray_threads:
        return False
    dtypes = (gemm.a.buffer.dtype, gemm.b.buffer.dtype)
    shapes = (each.shape for each in ctx.chip.matrix_instructions if (each.a.dtype, each.b.dtype) == dtypes)
    return any(rows % (m * warps) == 0 and depth % k == 0 for m, _, k in shapes)


def _left_operands_in_loops(body: ir.Block) -> Counter[ir.Buffer]:
    """For each tile, how many gemms in the outermost loops take all of it as their left operand."""
    loops = [stmt for stmt in body if isinstance(stmt, dataflow.Loop)]
    return Counter(stmt.a.buffer for stmt in ir.walk(loops) if isinstance(stmt, ir.Gemm) and stmt.a.is_whole)
