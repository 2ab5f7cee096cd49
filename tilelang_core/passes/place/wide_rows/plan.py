"""Decides how to cut a kernel's long rows.

Needs all work on fragments as `Parallel` loops. A row that would fill a core's registers is shared by a cluster, so
that several blocks fit on a core and one loads while another computes. Without clusters, or beyond their reach, it is
streamed. A row that may start anywhere has a *head* before its first vector boundary. That joins the columns that are
left over at the end, and all the others move as vectors:

    | head |    part 0    |    part 1    | tail |
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow, occupancy, registers
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context
from tilelang_core.passes.place.wide_rows import cluster, columns, stream
from tilelang_core.passes.place.wide_rows.columns import Entangled, Part, Rows
from tilelang_core.transforms import widen_block

BLOCKS_ON_A_CORE = 4
"""A cluster is made so large that each block's fragments take no more than one in so many of a core's registers."""
WORDS_IN_A_THREAD = 64
"""Where rows are cut, a block gets threads until none holds more."""
LARGEST_CLUSTER = 8
"""Larger ones leave cores idle, and not every card has them."""
_USABLE_REGISTERS = 3 / 4
_STREAMED_WORDS = 32
"""What each thread holds of a streamed row at a time."""
_LEFT_OVER_SLOTS = 2
"""So many single elements in each thread are cheaper than a vector that only some threads have."""


class _Start(NamedTuple):
    """Rows have `head` elements before the first that is a multiple of `unit` into its tensor."""

    unit: int
    head: ir.Expr


def cut_rows(ctx: Context, body: ir.Block) -> ir.Block | ir.Launch:
    launch, lanes = ctx.launch, ctx.lanes
    length = columns.longest_row(body)
    if length < 4 * launch.threads or launch.cluster > 1 or dataflow.contains(body, ir.Gemm | ir.Team):
        return body
    if widen_block.sees_threads(ctx.written):
        return body
    try:
        return _cut(ctx, columns.rows_of(ctx, body, length)) or body
    except Entangled as obstacle:
        if registers.peak_words(body) > lanes.core_registers * _USABLE_REGISTERS:
            text = f"rows of {length} overflow the registers, and stay whole because {obstacle}"
            ctx.remark("fit.whole_rows", text, obstacle.span)
        return body


def _cut(ctx: Context, rows: Rows) -> ir.Block | ir.Launch | None:
    start = _start(ctx, rows)
    words = _held_words(rows)
    room = ctx.lanes.core_registers * _USABLE_REGISTERS
    # A thread of each part should still have a vector.
    most_parts = max(1, rows.length // (ctx.launch.threads * start.unit))
    size = _cluster_size(ctx, words, most_parts)
    if words / size > room and most_parts > 1:
        return _streamed(ctx, rows, start, words)
    if size > 1:
        return _shared(ctx, rows, start, words, size)
    if start.head is ir.ZERO:
        return None
    width = _width(rows, start, 1, ctx.launch.threads, 1)
    text = "rows are cut at their first vector boundary, so that they move as vectors wherever they start"
    ctx.remark("schedule.aligned_rows", text, rows.loops[0].span)
    return cluster.in_parts(
        rows, [_part(ctx, rows, start, width, ir.ZERO), *_rest(ctx, rows, start, width, 1, ir.ZERO)]
    )


def _held_words(rows: Rows) -> int:
    """The most that must be in registers at once. Between two reductions, a tile gives way to the one made from it."""

    def words(tiles: Iterable[ir.Buffer]) -> int:
        return sum(math.prod(tile.dims) * tile.dtype.bits for tile in tiles) // registers.WORD_BITS

    merges = [path for stmt, path in dataflow.paths(rows.body) if isinstance(stmt, ir.Finalize)]
    held = [words(tile for tile in rows.tiles if dataflow.is_live_after(path, tile)) for path in merges]
    return max([*held, *(words([tile]) for tile in rows.tiles)])


def _cluster_size(ctx: Context, words: int, most_parts: int) -> int:
    lanes = ctx.lanes
    most = min(lanes.max_cluster, LARGEST_CLUSTER, most_parts)
    blocks = [ctx.prover.bounds(extent)[1] for extent in ctx.launch.grid]
    fits = all(count <= limit for count, limit in zip((blocks[0] * most, *blocks[1:]), lanes.max_grid, strict=True))
    # Where each core has one block and no more, none can load while another computes.
    is_alone = occupancy.owns_its_cores(ctx.launch, ctx.chip) and 2 * math.prod(blocks) > ctx.chip.rates.cores
    if is_alone and words <= min(lanes.core_registers // 2, 2 * WORDS_IN_A_THREAD * ctx.launch.threads):
        return 1
    size = 1
    if fits and ctx.chip.has(explicit.SEND_TO_BLOCK):
        while 2 * size <= most and words // size * BLOCKS_ON_A_CORE > lanes.core_registers:
            size *= 2
    return size


def _shared(ctx: Context, rows: Rows, start: _Start, words: int, size: int) -> ir.Launch:
    launch = ctx.launch
    threads = launch.threads
    while words // (size * threads) > WORDS_IN_A_THREAD and 2 * threads <= _most_threads(ctx):
        threads *= 2
    grid = launch.grid[0] * size
    block = ctx.index("block", grid)
    rank = block % size
    width = _width(rows, start, size, threads, size)
    parts = [_part(ctx, rows, start, width, rank), *_rest(ctx, rows, start, size * width, size, rank)]
    own_index = ir.Let(launch.blocks[0], block // size, below=launch.grid[0], span=launch.span)
    body = (own_index, *cluster.shared(ctx, rows, parts, rank, size))
    text = f"a cluster of {size} blocks, each of {threads} threads, shares each row of {rows.length}"
    ctx.remark("fit.rows_in_cluster", text, rows.loops[0].span, count=size)
    launch = dataclasses.replace(launch, grid=(grid, *launch.grid[1:]), blocks=(block, *launch.blocks[1:]))
    return _with_threads(ctx, dataclasses.replace(launch, body=body, cluster=size), threads)


def _streamed(ctx: Context, rows: Rows, start: _Start, words: int) -> ir.Launch:
    threads = max(ctx.launch.threads, min(_most_threads(ctx), 1 << (rows.length // start.unit // 2).bit_length() - 1))
    count = min(math.ceil(words / (threads * _STREAMED_WORDS)), rows.length // start.unit - 1)
    width = _width(rows, start, count, threads, 1)
    rest = _rest(ctx, rows, start, count * width, 1, ir.ZERO)
    body = stream.streamed(ctx, rows, count, lambda number: _part(ctx, rows, start, width, number), rest)
    text = f"rows of {rows.length} overflow the registers, so {threads} threads read them again for each sum"
    ctx.remark("fit.streamed_rows", text, rows.loops[0].span, count=count)
    return _with_threads(ctx, dataclasses.replace(ctx.launch, body=body), threads)


def _most_threads(ctx: Context) -> int:
    return min(ctx.lanes.max_threads, ctx.lanes.core_threads // ctx.launch.min_blocks_per_core)


def _with_threads(ctx: Context, launch: ir.Launch, threads: int) -> ir.Launch:
    if threads == launch.threads:
        return launch
    return dataclasses.replace(launch, thread_shape=(threads, 1, 1), thread=ctx.index("thread", threads))


def _width(rows: Rows, start: _Start, count: int, threads: int, blocks: int) -> int:
    """The columns in each of `count` parts, where so many blocks share those that are left over."""
    aligned = rows.length - (0 if start.head is ir.ZERO else start.unit - 1)
    even = aligned // count // (threads * start.unit) * (threads * start.unit)
    if even and rows.length - count * even <= _LEFT_OVER_SLOTS * threads * blocks:
        return even
    return aligned // count // start.unit * start.unit


def _part(ctx: Context, rows: Rows, start: _Start, width: int, number: ir.Expr) -> Part:
    return Part(ctx, rows, "", width, lambda j: start.head + number * width + j, is_ragged=False)


def _rest(ctx: Context, rows: Rows, start: _Start, taken: int, blocks: int, rank: ir.Expr) -> list[Part]:
    """One block's share of the head and the tail, if the parts leave any columns."""
    left = rows.length - taken
    width = math.ceil(left / blocks)

    def column(j: ir.Expr) -> ir.Expr:
        position = rank * width + j
        return position + (taken if start.head is ir.ZERO else ir.select(position < start.head, 0, taken))

    return [Part(ctx, rows, "_rest", width, column, is_ragged=width * blocks > left)] if left else []


def _start(ctx: Context, rows: Rows) -> _Start:
    """Any head gives the right result. This one aligns the first tensor whose rows need it."""
    first = next(position for position, stmt in enumerate(rows.body) if not rows.tiles.isdisjoint(ir.touches([stmt])))
    unknown = dataflow.bound_in(rows.body[first:])
    units = [1]
    offsets: list[ir.Expr] = []
    for loop in rows.loops:
        column = rows.column(loop)
        assert column is not None
        fixed = [var for var, extent in zip(loop.vars, loop.extents, strict=True) if var is column or extent is ir.ONE]
        for region, _ in ir.accesses(loop.body):
            tensor = region.buffer
            if tensor.memory != ir.GLOBAL or ir.loads_in(region.origin):
                continue
            offset = addressing.offset(ctx, tensor, region.origin)
            if ctx.alignment(tensor) >= ctx.lanes.vector_bytes and ctx.prover.slope(offset, column) == 1:
                units.append(ctx.lanes.vector_bytes * 8 // tensor.dtype.bits)
                offsets.append(ir.substitute(offset, {var: ir.Const(0, var.dtype) for var in fixed}))
    unit = max(units)
    is_long = ctx.options.vectorize and rows.length >= 4 * unit
    for offset in offsets if is_long else ():
        if unknown.isdisjoint(ir.vars_in(offset)) and not ctx.prover.divides(min(units[1:]), offset):
            return _Start(unit, ir.cast(ctx.prover.simplify((unit - 1) * (offset % unit) % unit), ir.INT32))
    return _Start(unit, ir.ZERO)
