"""Maps the program's blocks onto the hardware's: in an order that shares operands, and many to one where that pays."""

from __future__ import annotations

import math

from tilelang_core import ir
from tilelang_core.passes import dataflow, normalise
from tilelang_core.passes.context import Context

_BLOCKS_IN_FLIGHT = 128
"""Roughly how many blocks a large chip runs at once."""


def map_blocks(ctx: Context, body: ir.Block) -> ir.Block:
    launch, prover = ctx.launch, ctx.prover
    foreign = any(isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN for stmt in ir.walk(body))
    order = None if ir.ONE in launch.grid[:2] else launch.order or _order_for_reuse(ctx, body)
    persistent = _can_persist(ctx, body)
    too_tall = any(
        prover.bounds(extent)[1] > limit for extent, limit in zip(launch.grid[1:], ctx.lanes.max_grid[1:], strict=True)
    )
    if foreign or not (order or persistent or too_tall):
        return body

    extents = [extent if prover.proves(extent >= 0) else ir.binary("max", extent, 0) for extent in launch.grid]
    count = ir.cast(ir.product(extents), ir.INT32)
    block = ctx.index("block", count)
    ctx.blocks, ctx.grid = (block, ir.Var("block_y"), ir.Var("block_z")), (count, ir.ONE, ir.ONE)
    if order:
        ctx.remark("schedule", f"blocks run in panels of {order.panel} {order.along}s", launch.span)
    if not persistent:
        return (*_locate(ctx, block, order), *body)

    ctx.remark(
        "schedule", "each resident block runs many of the grid's, loading the next while it finishes one", launch.span
    )
    ctx.grid = (ir.minimum(count, ir.RESIDENT_BLOCKS), ir.ONE, ir.ONE)
    prover.learn_value(ctx.grid_size, 1)
    rounds = ir.ceildiv(count - block, ctx.grid_size)
    turn, tile = ctx.index("turn", rounds), ctx.index("tile", count)
    private = dict.fromkeys(b.storage for b in ir.buffers_in(body) if b.memory in (ir.LOCAL, ir.FRAGMENT))
    resets = normalise.zero_where_read(ctx, body, list(private))
    opening = (ir.Let(tile, turn * ctx.grid_size + block), *_locate(ctx, tile, order), *resets)
    return (ir.For(turn, rounds, (*opening, *body), span=launch.span),)


def _can_persist(ctx: Context, body: ir.Block) -> bool:
    """It pays when a producer can run on into the next block, and all blocks take equally long."""
    statements, main = list(ir.walk(body)), ctx.chip.engine("").role
    by_block = dataflow.tainted(body, ctx.launch.blocks)
    uneven = (s for s in statements if isinstance(s, ir.For | ir.If) and dataflow.depends_on(s, by_block))
    may_wait = (isinstance(s, ir.While) or (isinstance(s, ir.Atomic) and s.order != "relaxed") for s in statements)
    return (
        any(ctx.chip.engine(stmt.engine).role != main for stmt in statements)
        and not dataflow.contains(uneven, ir.Gemm)
        and not any(may_wait)
    )


def _order_for_reuse(ctx: Context, body: ir.Block) -> ir.BlockOrder | None:
    """Where one gemm operand follows the grid's x and another its y: panels that balance the two."""
    if not dataflow.contains(body, ir.Gemm):
        return None
    loaded = [0, 0]
    for copy in ir.walk(body):
        if isinstance(copy, ir.Copy) and copy.src.buffer.memory == ir.GLOBAL and ir.is_constant(copy.src.shape):
            follows = [axis for axis in range(2) if ctx.launch.blocks[axis] in ir.vars_in(copy.src)]
            if len(follows) == 1:
                loaded[follows[0]] += math.prod(ir.as_ints(copy.src.shape)) * copy.src.buffer.dtype.bits
    return ir.BlockOrder(max(1, round(math.sqrt(_BLOCKS_IN_FLIGHT * loaded[0] / loaded[1])))) if all(loaded) else None


def _locate(ctx: Context, number: ir.Expr, order: ir.BlockOrder | None) -> ir.Block:
    """Binds the program's block indices for the block that runs as `number`."""
    width, height, depth = (ir.cast(extent, ir.INT32) for extent in ctx.launch.grid)
    z, within = (ir.ZERO, number) if depth is ir.ONE else (number // (width * height), number % (width * height))
    lets: list[ir.Stmt] = []
    if order is None:
        x, y = within % width, within // width
    else:
        length, lines = (width, height) if order.along == "row" else (height, width)
        first, thickness, at = ir.Var("panel_start"), ir.Var("panel_size"), within % (length * order.panel)
        lets += [ir.Let(first, within // (length * order.panel) * order.panel)]
        lets += [ir.Let(thickness, ir.minimum(ir.binary("max", lines - first, 1), order.panel))]
        x, y = (at // thickness, first + at % thickness)[:: 1 if order.along == "row" else -1]
    indices = zip(ctx.launch.blocks, (x, y, z), strict=True)
    return (*lets, *(ir.Let(var, ir.cast(value, var.dtype)) for var, value in indices))
