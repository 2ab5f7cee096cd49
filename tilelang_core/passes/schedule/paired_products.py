"""Lets two neighbouring blocks that multiply by the same tile do one product together, and each load half of that.

Needs a body whose loads and products belong to added roles, before the grid is mapped. The memory that is saved goes
to more stages:

    copy(A[row * 128, k * 64], a)               copy(A[row * 128, k * 64], a)
    copy(B[k * 64, col * 256], b)       ->      copy(B[k * 64, col * 256 + row % 2 * 128], b)     # b is half as wide
    gemm(a, b, c_held)                          gemm(a, b, c_held, paired=True)

`synchronise/remote_signals.py` then joins the blocks' channels, and only the first block's engine gets a program.
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import buffer_sizes, dataflow, engines, matrix_tiling
from tilelang_core.passes.common import arrangement, versions
from tilelang_core.passes.context import Context

PAIR = 2


def pair(ctx: Context, body: ir.Block, order: ir.BlockOrder | None) -> tuple[ir.BlockOrder, ir.Block] | None:
    """An order in which blocks 2n and 2n + 1 are such neighbours, and the body for them."""
    products = [
        (stmt, path)
        for stmt, path in dataflow.paths(body)
        if isinstance(stmt, ir.Gemm) and engines.is_produced(ctx, stmt.engine)
    ]
    # A kernel's products are all paired, or none.
    if len(products) != 1:
        return None
    ((gemm, path),) = products
    loads = _loads(ctx, body, gemm)
    if loads is None or not matrix_tiling.instruction_of(ctx, gemm).pairs:
        return None
    for across in (1, 0):
        differing = dataflow.tainted(body, [ctx.launch.blocks[across]], results=True)
        steering = (loads[1], gemm, *dataflow.enclosing(path))
        if not ctx.prover.divides(PAIR, ctx.launch.grid[across]) or dataflow.depends_on(steering, differing):
            continue
        if paired := _paired(ctx, body, gemm, loads, ctx.launch.blocks[across] % PAIR):
            panel = order.panel + order.panel % PAIR if order else PAIR
            return ir.BlockOrder(panel, "row" if across else "column"), paired
    return None


def _loads(ctx: Context, body: ir.Block, gemm: ir.Gemm) -> tuple[ir.Copy, ir.Copy] | None:
    """Those of A and B, if one thread loads each into a ring of their own, for this gemm alone."""
    users = engines.users(body)
    tiles = {gemm.a.buffer, gemm.b.buffer}
    ring = gemm.a.buffer.ring
    if ring is None or len(tiles) != 2 or tiles != {tile for tile in users if tile.ring is ring}:
        return None
    found = []
    for operand in (gemm.a, gemm.b):
        (load, _), *readers = users[operand.buffer]
        if (
            not isinstance(load, ir.Copy)
            or load.gather
            or len(readers) != 1
            or not ctx.chip.engine(load.engine).one_thread
        ):
            return None
        found.append(load)
    return (found[0], found[1]) if gemm.b.is_whole and len(gemm.b.shape) == len(gemm.b.extents) else None


def _paired(
    ctx: Context, body: ir.Block, gemm: ir.Gemm, loads: tuple[ir.Copy, ir.Copy], rank: ir.Expr
) -> ir.Block | None:
    """`None` if the instructions refuse the halves."""
    a, b = gemm.a.buffer, gemm.b.buffer
    load = loads[1]
    along_n = int(not gemm.transpose_b)
    width = b.dims[along_n] // PAIR
    shape = tuple(ir.as_expr(width) if axis == along_n else extent for axis, extent in enumerate(b.shape))
    half = arrangement.arrange(ctx, dataclasses.replace(b, shape=shape, layout=None))

    kept, before, after = ir.as_ints([buffer_sizes.slot_bytes(ctx, tile) for tile in (a, b, half)])
    most = max(a.versions, ctx.chip.ring_stages[1])
    ring = ir.Ring("stage", min(a.versions * (kept + before) // (kept + after), most))
    half = versions.versioned(half, ring)

    corner = load.src.at(rank * width if axis == along_n else ir.ZERO for axis in range(2))
    axis = load.src.axes[along_n]
    extents = (*load.src.extents[:axis], ir.as_expr(width), *load.src.extents[axis + 1 :])
    half_load = dataclasses.replace(load, src=ir.Region(load.src.buffer, corner, extents), dst=ir.Region.whole(half))
    product = dataclasses.replace(gemm, b=half_load.dst, paired=True)
    tiling = matrix_tiling.tiling_of(ctx, product, ctx.everyone)
    copier = next(each for each in ctx.chip.copy_instructions if each.name == load.instruction)
    if (tiling.row.refuses and tiling.row.refuses(ctx, tiling)) or (copier.refuses and copier.refuses(ctx, half_load)):
        return None

    text = f"blocks multiply in pairs, and each loads half of {b.name}, into {ring.slots} stages"
    ctx.remark("schedule.paired_products", text, gemm.span, buffers=(b.name,), count=ring.slots)
    changes: dict[ir.Stmt, ir.Stmt] = {load: half_load, gemm: product}
    changes |= {
        stmt: ir.Advance(ring) for stmt in ir.walk(body) if isinstance(stmt, ir.Advance) and stmt.ring is a.ring
    }
    return ir.substitute(ir.replace_statements(body, changes), {a: versions.versioned(a, ring)})
