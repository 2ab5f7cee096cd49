"""Maps the program's blocks onto the hardware's: in an order that shares operands, and many to one where that pays.

Needs the loads to have their engines and rings. Where it changes anything, it leaves a grid of one dimension, and a
body that works out the program's own block indices. A persistent grid has only as many blocks as run at once:

    kernel(grid=(n, m), blocks=(x, y)):          kernel(grid=min(n * m, resident_blocks), blocks=(block,)):
        work(x, y)                         ->        for turn in serial(ceildiv(n * m - block, grid_size)):
                                                         tile = turn * grid_size + block
                                                         x, y = the block that comes as number `tile`
                                                         work(x, y)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import zeroing
from tilelang_core.passes.context import Context
from tilelang_core.passes.schedule import block_order, clusters, neighbours, paired_products
from tilelang_core.passes.schedule.block_order import LongestFirst, Order

_MOST_RESIDENT_BLOCKS = 1 << 20
"""More than any chip runs at once."""
_SHIFTS = 4
"""Where blocks may skip their work, fixed shares could be far from equal. With smaller shares for so many times as
many blocks, the hardware evens that out."""


def map_blocks(ctx: Context, body: ir.Block) -> ir.Block | ir.Launch:
    if dataflow.calls_foreign_code(body):
        _remark_on_persistence(ctx, body, [])
        return body  # the author's own code may read the hardware's indices
    if ctx.launch.cluster > 1:
        return body  # the author has chosen which blocks run together
    if ctx.launch.one_round:
        return _at_once(ctx, body)
    uneven = _uneven_work(ctx, body)
    # A block may wait for those before it, and they must then have started.
    may_reorder = not dataflow.may_wait(body)
    order = _choose_order(ctx, body, uneven, may_reorder)

    # The author's channels count their phases from the start of a hardware block.
    may_persist = may_reorder and not ctx.launch.by_hand
    # Both of these give each block or chiplet a fixed share, so the work must be even, or sorted.
    if may_persist and _has_producer(ctx, body) and (not uneven or isinstance(order, LongestFirst)):
        return _persistent(ctx, body, order)
    if may_persist and _has_producer(ctx, body) and not _varying_work(body, uneven):
        return _persistent(ctx, body, order, _SHIFTS)
    _remark_on_persistence(ctx, body, _varying_work(body, uneven))
    if may_reorder and ctx.chip.chiplets > 1 and dataflow.contains(body, ir.Gemm) and not uneven:
        return _by_chiplet(ctx, body, order)

    if order is None and may_reorder and (axis := neighbours.interleaved_axis(ctx, body)) is not None:
        return neighbours.in_pairs(ctx, body, _flat(ctx), axis)
    if order is None and _grid_fits(ctx):
        return body
    flat = _flat(ctx)
    return dataclasses.replace(flat, body=(*block_order.locate(ctx, flat.blocks[0], order), *body))


def _remark_on_persistence(ctx: Context, body: ir.Block, uneven: list[ir.For | ir.If]) -> None:
    """Names the statement that keeps a producer from running on into the next block."""
    if ctx.launch.by_hand or not _has_producer(ctx, body):
        return
    leaves = [stmt for stmt in ir.walk(body) if not ir.blocks_of(stmt)]
    foreign = [stmt for stmt in leaves if dataflow.calls_foreign_code((stmt,))]
    waiting = [stmt for stmt in ir.walk(body) if dataflow.may_wait((ir.map_blocks(stmt, lambda _: ()),))]
    if dataflow.contains(waiting, ir.Gemm):
        return  # The block has its own loop over tiles.
    waiting = waiting if dataflow.may_wait(body) else []
    obstacles: list[tuple[Sequence[ir.Stmt], str]] = [
        (foreign, "foreign code may read the hardware's block index; write it as a T.macro"),
        (waiting, "a block may wait for others here; use a `for` loop and relaxed atomics, if none does"),
        (uneven, "blocks differ here in how much they multiply; let that rise or fall with one block index"),
    ]
    for statements, why in obstacles:
        if statements:
            text = f"the grid is not persistent, so each block starts with nothing loaded: {why}"
            ctx.remark("schedule.not_persistent", text, statements[0].span)
            return


def _uneven_work(ctx: Context, body: ir.Block) -> list[ir.For | ir.If]:
    """The loops and branches that make some blocks multiply more than others."""
    by_block = dataflow.tainted(body, ctx.launch.blocks)
    control = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For | ir.If)]
    return [stmt for stmt in control if dataflow.depends_on(stmt, by_block) and dataflow.contains([stmt], ir.Gemm)]


def _varying_work(body: ir.Block, uneven: list[ir.For | ir.If]) -> list[ir.For | ir.If]:
    """Those that do more than decide whether a block works at all."""
    in_loops = set(ir.walk(stmt for stmt in ir.walk(body) if isinstance(stmt, dataflow.Loop)))
    return [stmt for stmt in uneven if stmt in in_loops]


def _choose_order(ctx: Context, body: ir.Block, uneven: list[ir.For | ir.If], may_reorder: bool) -> Order | None:
    launch = ctx.launch
    if may_reorder and (by_length := block_order.longest_first(ctx, uneven)):
        ctx.remark("schedule.longest_first", "the blocks with the longest loops start first", launch.span)
        return by_length
    if ir.ONE in launch.grid[:2]:
        return None
    panels = launch.order
    if panels is None and may_reorder:
        panels = block_order.for_reuse(ctx, body)
    if panels:
        text = f"blocks run in panels of {panels.panel} {panels.along}s"
        ctx.remark("schedule.panels", text, launch.span, count=panels.panel)
    return panels


def _has_producer(ctx: Context, body: ir.Block) -> bool:
    """A persistent grid pays when one can run on into the next block."""
    main = ctx.chip.engine("").role
    return any(ctx.chip.engine(stmt.engine).role != main for stmt in ir.walk(body))


def _grid_fits(ctx: Context) -> bool:
    """Chips allow fewer blocks along y and z than along x."""
    limits = zip(ctx.launch.grid[1:], ctx.lanes.max_grid[1:], strict=True)
    return all(ctx.prover.bounds(extent)[1] <= limit for extent, limit in limits)


def _flat(ctx: Context) -> ir.Launch:
    """The launch with all of its blocks along x. Its body has yet to bind the program's indices."""
    extents = [extent if ctx.prover.proves(extent >= 0) else ir.binary("max", extent, 0) for extent in ctx.launch.grid]
    count = ir.cast(ir.product(extents), ir.INT32)
    blocks = (ctx.index("block", count), ir.Var("block_y"), ir.Var("block_z"))
    return dataclasses.replace(ctx.launch, blocks=blocks, grid=(count, ir.ONE, ir.ONE))


def _at_once(ctx: Context, body: ir.Block) -> ir.Block | ir.Launch:
    """When all blocks start together, their order matters only for which of them make a pair."""
    order = ctx.launch.order
    if order is None or not order.pairs:
        return body
    cluster, body = clusters.pair_blocks(ctx, body, order)
    flat = _flat(ctx)
    return dataclasses.replace(flat, body=(*block_order.locate(ctx, flat.blocks[0], order), *body), cluster=cluster)


def _by_chiplet(ctx: Context, body: ir.Block, order: Order | None) -> ir.Launch:
    """The hardware deals consecutive blocks to different chiplets. This gives each one stretch of the order instead."""
    flat = _flat(ctx)
    block, count = flat.blocks[0], flat.grid[0]
    chiplets = ctx.chip.chiplets
    ctx.remark("schedule.chiplets", f"neighbouring blocks share one of {chiplets} chiplets", flat.span)
    tile = ctx.index("tile", count)
    chiplet = block % chiplets
    # The first `count % chiplets` stretches are one longer.
    start = chiplet * (count // chiplets) + ir.minimum(chiplet, count % chiplets)
    number = ir.Let(tile, start + block // chiplets, below=count)
    return dataclasses.replace(flat, body=(number, *block_order.locate(ctx, tile, order), *body))


def _persistent(ctx: Context, body: ir.Block, order: Order | None, shifts: int = 1) -> ir.Launch:
    """Each resident block runs one of the program's blocks in each round. So many `shifts` of them take turns."""
    flat = _flat(ctx)
    block, count = flat.blocks[0], flat.grid[0]
    size = ctx.grid_size
    text = "each resident block runs many of the grid's, loading for the next early"
    ctx.remark("schedule.persistent", text, flat.span)
    ctx.prover.learn_value(size, 1, _MOST_RESIDENT_BLOCKS)
    cluster = 1
    if shifts == 1 and not isinstance(order, LongestFirst) and (paired := paired_products.pair(ctx, body, order)):
        cluster, (order, body) = paired_products.PAIR, paired
    elif shifts == 1 and isinstance(order, ir.BlockOrder):
        cluster, body = clusters.pair_blocks(ctx, body, order)

    def place_in(round_number: ir.Expr) -> ir.Expr:
        if not isinstance(order, LongestFirst):
            return block
        # Sorted work is dealt back and forth, so that no block always gets the longest.
        return ir.select(ir.equal(round_number % 2, 0), block, size - 1 - block)

    rounds = ir.ceildiv(count - place_in(count // size), size)
    this_round = ctx.index("turn", rounds)
    tile = ctx.index("tile", count)
    # Each of the program's blocks starts with its registers at zero.
    private = dict.fromkeys(each.storage for each in ir.buffers_in(body) if each.memory in (ir.LOCAL, ir.FRAGMENT))
    resets = zeroing.zero_where_read(ctx, body, list(private))
    number = ir.Let(tile, this_round * size + place_in(this_round), below=count)
    one_block = (number, *block_order.locate(ctx, tile, order), *resets, *body)
    loop = ir.For(this_round, rounds, one_block, span=flat.span, over_blocks=True)
    resident = ir.RESIDENT_BLOCKS * shifts
    if cluster > 1:
        # A device may have room for an odd number of blocks, but launches only whole clusters.
        resident = ir.binary("max", resident // cluster, 1) * cluster
    grid = (ir.minimum(count, resident), ir.ONE, ir.ONE)
    return dataclasses.replace(flat, grid=grid, body=(loop,), cluster=cluster)
