"""The order in which a grid's blocks start, and the arithmetic that finds a block from its place in that order.

Both orders go by panels. A line is all the blocks along one axis, and a panel is a few neighbouring lines, which take
each step along that axis together. With panels of two rows, a grid of 3 by 4 starts in this order:

     4  2  0
     5  3  1
     6  8 10
     7  9 11
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context

_LARGE_SIZE = 1 << 14
"""What a run-time size is taken to be. An order changes only speed, so a guess will do."""
_ROUNDS_IN_PANEL = 4
"""A sorted panel lasts so many rounds of blocks, or dealing them would fall in step with its rise and fall."""


@dataclass(frozen=True)
class LongestFirst:
    """Blocks take longer as they rise (or fall) along `axis`. So many lines of that axis are sorted together."""

    axis: int
    rising: bool
    lines: ir.Expr


Order = ir.BlockOrder | LongestFirst


def longest_first(ctx: Context, uneven: list[ir.For | ir.If]) -> LongestFirst | None:
    """Where blocks differ only in the length of one loop, which follows one axis, as in causal attention."""
    if len(uneven) != 1:
        return None
    loop = uneven[0]
    if not isinstance(loop, ir.For) or ir.loads_in(loop.extent):
        return None
    axes = [axis for axis, block in enumerate(ctx.launch.blocks) if block in ir.vars_in(loop.extent)]
    if len(axes) != 1:
        return None
    axis = axes[0]

    # Sample the first block and the last.
    sizes = {var: ir.Const(_LARGE_SIZE, var.dtype) for var in ir.vars_in(loop.extent, ctx.launch.grid)}
    block = ctx.launch.blocks[axis]
    last = ir.substitute(ctx.launch.grid[axis] - 1, sizes)
    first_trips = ir.as_int(ir.substitute(loop.extent, {**sizes, block: last * 0}))
    last_trips = ir.as_int(ir.substitute(loop.extent, {**sizes, block: last}))
    if first_trips is None or last_trips is None or first_trips == last_trips:
        return None

    # A line's blocks read the same data. A panel takes as many lines as fill half of the cache, leaving room for the
    # next panel.
    line_bytes = max(first_trips, last_trips) * _shared_bytes_written(loop.body)
    fewest_blocks = _ROUNDS_IN_PANEL * ctx.chip.blocks_in_flight
    line_length = (ir.as_int(last) or 0) + 1
    lines = max(ctx.chip.cache_bytes // max(1, 2 * line_bytes), fewest_blocks / line_length, 1)
    panel = ir.as_expr(1 << math.ceil(math.log2(lines)))
    length = ir.cast(ctx.launch.grid[axis], ir.INT32)
    if not isinstance(length, ir.Const):
        panel = ir.binary("max", panel, ir.ceildiv(ir.as_expr(fewest_blocks), ir.binary("max", length, 1)))
    return LongestFirst(axis, last_trips > first_trips, panel)


def _shared_bytes_written(block: ir.Block) -> int:
    tiles = [tile for tile in ir.writes(block) if tile.memory == ir.SHARED and ir.is_constant(tile.shape)]
    return sum(math.prod(tile.dims) * tile.dtype.bits // 8 for tile in tiles)


def for_reuse(ctx: Context, body: ir.Block) -> ir.BlockOrder | None:
    """Where one gemm operand follows the grid's x and another its y: panels that balance the two."""
    if not dataflow.contains(body, ir.Gemm):
        return None
    loaded = [0, 0]  # The bytes that follow x alone, and y alone.
    for copy in ir.walk(body):
        if isinstance(copy, ir.Copy) and copy.src.buffer.memory == ir.GLOBAL and ir.is_constant(copy.dst.shape):
            follows = [axis for axis in range(2) if ctx.launch.blocks[axis] in ir.vars_in(copy.src)]
            if len(follows) == 1:
                loaded[follows[0]] += math.prod(ir.as_ints(copy.dst.shape)) * copy.src.buffer.dtype.bits // 8
    if not all(loaded):
        return None
    # The blocks in flight cover a rectangle, and load least when its rows and its columns load equally much.
    rows = math.sqrt(ctx.chip.blocks_in_flight * loaded[0] / loaded[1])
    # An even number lets blocks run in pairs.
    return ir.BlockOrder(2 * max(1, round(rows / 2)))


def locate(ctx: Context, number: ir.Expr, order: Order | None) -> ir.Block:
    """Binds the program's block indices for the block that runs as `number`."""
    grid = [ir.cast(extent, ir.INT32) for extent in ctx.launch.grid]
    lets: list[ir.Stmt] = []
    indices = _x_fastest(number, grid)
    if isinstance(order, LongestFirst):
        length = grid.pop(order.axis)
        lets, step, line = _in_panels(number, length, ir.product(grid), order.lines)
        indices = _x_fastest(line, grid)
        indices.insert(order.axis, length - 1 - step if order.rising else step)
    elif order:
        along, across = (0, 1) if order.along == "row" else (1, 0)
        in_plane = number if grid[2] is ir.ONE else number % (grid[0] * grid[1])
        lets, indices[along], indices[across] = _in_panels(in_plane, grid[along], grid[across], order.panel)
    for var, value, extent in zip(ctx.launch.blocks, indices, ctx.launch.grid, strict=True):
        lets.append(ir.Let(var, ir.cast(value, var.dtype), below=extent))
    return tuple(lets)


def _x_fastest(number: ir.Expr, extents: list[ir.Expr]) -> list[ir.Expr]:
    """The slowest axis that moves needs no remainder."""
    moving = max((axis + 1 for axis, extent in enumerate(extents) if extent is not ir.ONE), default=len(extents))
    return [*reversed(ir.unflatten(number, extents[:moving][::-1])), *[ir.ZERO] * (len(extents) - moving)]


def _in_panels(
    position: ir.Expr, length: ir.Expr, lines: ir.Expr, panel: ir.Expr | int
) -> tuple[list[ir.Stmt], ir.Expr, ir.Expr]:
    """For the block at `position` among `lines` lines of `length`: the values to name, its step and its line."""
    lets: list[ir.Stmt] = []
    panel = ir.minimum(ir.binary("max", lines, 1), panel)  # or a panel's blocks could be too many for 32 bits
    if not isinstance(panel, ir.Const):
        named = ir.Var("panel")
        lets.append(ir.Let(named, panel))
        panel = named
    number = position // (length * panel)
    within = position % (length * panel)

    first_line = ir.Var("panel_start")
    thickness = ir.Var("panel_size")  # The last panel may be thinner.
    lets.append(ir.Let(first_line, number * panel))
    lets.append(ir.Let(thickness, ir.minimum(ir.binary("max", lines - first_line, 1), panel)))

    # Panels go back and forth, the last one forwards, so that each starts where the one before it ended.
    backwards = ((lines - 1) // panel - number) % 2 > 0
    step = ir.select(backwards, length - 1 - within // thickness, within // thickness)
    return lets, step, first_line + within % thickness
