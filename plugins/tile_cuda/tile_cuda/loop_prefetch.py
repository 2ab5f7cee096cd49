"""Has each iteration of a loop round products fetch into L2 what the next will read, so that loads wait half as long.

It runs on lowered code. No load moves across a barrier, so such a loop waits for its loads one after another, and has
too few warps to hide that. All the threads' loads from one tensor are taken together, as a few runs of bytes:

    for k in serial(n):                         for k in serial(n):
        barrier()                       ->          if thread == 0 and k < n - 1: fetch_to_l2(&X[(k + 1) * 4096], 8192)
        move(&x[..], &X[k * 4096 + ..])             barrier()
                                                    move(&x[..], &X[k * 4096 + ..])

A fetch changes no result, so a load's conditions are ignored unless they depend on data.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from tile_cuda import cp_async, l2_prefetch, ptx
from tilelang_core import ir
from tilelang_core.layout import tables
from tilelang_core.lowering import Context

ITERATION_BYTES = 65536
"""The most that an iteration may read."""
LINE_BYTES = 128
_UNIT_BYTES = 16
"""The bulk instruction's address and size are multiples of this."""
_BULK_BYTES = 1024
"""A shorter run is fetched by lines."""
_MOST_POINTS = 1 << 16
_FETCH_LINE = ptx.operation(
    "fetch_line_to_l2", "const void* start", ptx.asm("prefetch.global.L2 [%0];", (), ['"l"(start)'], memory=False)
)


@dataclasses.dataclass(frozen=True)
class _Read:
    tensor: ir.Buffer
    index: ir.Expr
    count: int
    loops: tuple[ir.For, ...]


@dataclasses.dataclass(frozen=True)
class _Runs:
    """So many runs of `length` elements of a flat tensor, `pitch` apart."""

    tensor: ir.Buffer
    start: ir.Expr
    length: int
    count: int
    pitch: int

    @property
    def bytes(self) -> int:
        return self.count * self.length * self.tensor.dtype.bytes


def fetch_next_iteration(ctx: Context, body: ir.Block) -> ir.Block:
    written = ctx.written.body
    if ctx.launch.by_hand or ctx.launch.roles:
        return body
    unwritten = {tensor for tensor in ir.reads(written) - ir.writes(written) if _is_plain(tensor)}
    return _for_next_iterations(ctx, body, unwritten)


def _is_plain(tensor: ir.Buffer) -> bool:
    return tensor.memory == ir.GLOBAL and tensor.pointer is None and tensor.dtype.bits >= 8


def _for_next_iterations(ctx: Context, body: ir.Block, unwritten: set[ir.Buffer]) -> ir.Block:
    def visit(block: ir.Block, named: Mapping[ir.Var, ir.Expr]) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Let) and not ir.loads_in(value := ir.substitute(stmt.value, named)):
                named = {**named, stmt.var: value}
            if isinstance(stmt, ir.For) and stmt.kind == "serial" and _waits_for_loads(ctx, stmt):
                stmt = _with_fetches(ctx, stmt, unwritten, named)
            else:
                stmt = ir.map_blocks(stmt, lambda nested, named=named: visit(nested, named))  # type: ignore[misc]
            result.append(stmt)
        return tuple(result)

    return visit(body, {})


def _waits_for_loads(ctx: Context, loop: ir.For) -> bool:
    """Loops without products have the warps to hide their loads, unless their author has asked for stages."""
    statements = list(ir.walk(loop.body))
    written = (stmt for stmt in ir.walk(ctx.written.body) if isinstance(stmt, ir.For) and stmt.var is loop.var)
    if any(each.stages > 1 for each in (loop, *written)):
        return not any(stmt.engine == cp_async.ENGINE for stmt in statements)
    multiplies = any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(ctx.written.body))
    return multiplies and any(isinstance(stmt, ir.Barrier) for stmt in statements)


def _with_fetches(ctx: Context, loop: ir.For, unwritten: set[ir.Buffer], outer: Mapping[ir.Var, ir.Expr]) -> ir.For:
    by_thread = {var: value for var, value in outer.items() if ctx.launch.thread in ir.vars_in(value)}
    found = [runs for runs in _runs_read(ctx, loop.body, unwritten, by_thread) if loop.var in ir.vars_in(runs.start)]
    if any(extent is not ir.ONE for extent in ctx.launch.grid):
        # What all blocks read is in the cache after the first, and their fetches would queue at one place.
        found = [runs for runs in found if ir.vars_in(runs.start) != {loop.var}]
    if not 0 < sum(runs.bytes for runs in found) <= ITERATION_BYTES or ir.loads_in(loop.extent):
        return loop
    ctx.remark("schedule.l2_prefetch", "each iteration fetches into L2 what the next will read", loop.span)
    fetches = ir.when(loop.var < loop.extent - 1, _fetches(ctx, found, {loop.var: loop.var + 1}))
    return dataclasses.replace(loop, body=(*ir.located(fetches, loop), *loop.body))


def _reads(block: ir.Block, named: Mapping[ir.Var, ir.Expr], loops: tuple[ir.For, ...]) -> Iterator[_Read]:
    """With their indices in terms of what is known outside the block, and of the loops around them."""
    for stmt in block:
        for part in ir.parts(stmt):
            if isinstance(part, ir.Load | ir.Address) and part.buffer.memory == ir.GLOBAL and len(part.indices) == 1:
                count = part.count if isinstance(part, ir.Address) else 1
                yield _Read(part.buffer, ir.substitute(part.indices[0], named), count or 0, loops)
        match stmt:
            case ir.Let(var, value):
                named = {**named, var: ir.substitute(value, named)}
            case ir.For() if ir.as_int(stmt.extent) is not None:
                yield from _reads(stmt.body, named, (*loops, stmt))
            case ir.If(condition) if not ir.loads_in(ir.substitute(condition, named)):
                if any(isinstance(inner, ir.Jump) for inner in ir.walk([stmt])):
                    return
                for nested in ir.blocks_of(stmt):
                    yield from _reads(nested, named, loops)
            case ir.Team():
                yield from _reads(stmt.body, named, loops)
            case _ if any(isinstance(inner, ir.Jump) for inner in ir.walk([stmt])):
                return


def _runs_read(
    ctx: Context, block: ir.Block, tensors: set[ir.Buffer], named: Mapping[ir.Var, ir.Expr] | None = None
) -> list[_Runs]:
    bound = {var for stmt in ir.walk(block) for var in ir.bound_by(stmt)}
    offsets: dict[tuple[ir.Buffer, ir.Expr], list[tables.Table]] = defaultdict(list)
    for read in dict.fromkeys(_reads(block, named or {}, ())):
        if read.tensor.storage not in tensors or not read.count or ir.loads_in(read.index):
            continue
        extents = {ctx.launch.thread: ctx.launch.threads} | {
            each.var: ir.as_ints([each.extent])[0] for each in read.loops
        }
        extents = {var: extent for var, extent in extents.items() if var in ir.vars_in(read.index)}
        if math.prod(extents.values()) * read.count > _MOST_POINTS:
            continue
        terms = list(_terms(read.index, 1))
        within = [term for term in terms if ir.vars_in(term) <= extents.keys()]
        corner = sum((term for term in terms if term not in within), ir.Const(0, read.index.dtype))
        points = dict(zip(extents, np.indices(tuple(extents.values())), strict=True))
        table = _evaluate(sum(within, ir.Const(0, read.index.dtype)), points)
        if table is None or not ir.vars_in(corner).isdisjoint({*bound, ctx.launch.thread, ctx.thread, ctx.warp}):
            continue
        offsets[read.tensor, corner].append((table.reshape(-1, 1) + np.arange(read.count)).ravel())
    found = (_as_runs(tensor, corner, np.concatenate(parts)) for (tensor, corner), parts in offsets.items())
    return [runs for runs in found if runs]


def _terms(value: ir.Expr, factor: int) -> Iterator[ir.Expr]:
    match value:
        case ir.Op("add", args):
            for arg in args:
                yield from _terms(arg, factor)
        case ir.Op("mul", (inner, ir.Const(by))):
            yield from _terms(inner, factor * int(by))
        case _:
            yield value * factor


def _evaluate(index: ir.Expr, known: Mapping[ir.Var, tables.Table]) -> tables.Table | None:
    def floored(value: ir.Expr) -> ir.Expr | None:
        is_truncated = isinstance(value, ir.Op) and value.op in ("truncdiv", "truncmod")
        return (
            ir.apply(value.op.replace("trunc", "floor"), *value.args)
            if is_truncated and isinstance(value, ir.Op)
            else None
        )

    return tables.evaluate(ir.rewrite(index, expr=floored), known)


def _as_runs(tensor: ir.Buffer, corner: ir.Expr, offsets: tables.Table) -> _Runs | None:
    offsets = np.unique(offsets)
    gaps = np.flatnonzero(np.diff(offsets) * tensor.dtype.bytes > LINE_BYTES // 4)
    firsts, lasts = offsets[np.r_[0, gaps + 1]], offsets[np.r_[gaps, -1]]
    pitches = np.unique(np.diff(firsts))
    if len(pitches) > 1:
        return None
    length = int((lasts - firsts).max()) + 1
    return _Runs(tensor, corner + int(firsts[0]), length, len(firsts), int(pitches.sum()))


def _fetches(ctx: Context, found: list[_Runs], later: Mapping[ir.Var, ir.Expr]) -> list[ir.Stmt]:
    return [stmt for runs in found for stmt in _fetch(ctx, runs, ir.substitute(runs.start, later))]


def _fetch(ctx: Context, runs: _Runs, start: ir.Expr) -> ir.Block:
    """Each thread fetches a whole run, or one line of it."""
    tensor = runs.tensor
    unit = _UNIT_BYTES // tensor.dtype.bytes
    is_aligned = ctx.alignment(tensor) % _UNIT_BYTES == 0 and runs.pitch % unit == 0 and ctx.prover.divides(unit, start)
    in_bulk = is_aligned and runs.length * tensor.dtype.bytes >= _BULK_BYTES
    step = runs.length // unit * unit if in_bulk else LINE_BYTES // tensor.dtype.bytes
    pieces = 1 if in_bulk else math.ceil(runs.length / step)
    storage = tensor.storage
    ends = ((extent - 1) * stride for extent, stride in zip(storage.shape, storage.steps, strict=True))
    size = (ir.total(ir.cast(end, start.dtype) for end in ends) + 1) * storage.dtype.bytes // tensor.dtype.bytes

    def one(turn: ir.Expr) -> ir.Block:
        number = turn * ctx.launch.threads + ctx.launch.thread
        run = (
            ir.ZERO if runs.count == 1 else number if pieces == 1 else ir.apply("truncdiv", number, ir.as_expr(pieces))
        )
        index = start + run * runs.pitch + (0 if pieces == 1 else (number - run * pieces) * step)
        address = ir.Address(tensor, (index,), "r", 0)
        call = (
            ir.Call(l2_prefetch.FETCH, (address, ir.as_expr(step * tensor.dtype.bytes)))
            if in_bulk
            else ir.Call(_FETCH_LINE, (address,))
        )
        is_inside = [number < runs.count * pieces, index >= 0, index <= size - (step if in_bulk else 1)]
        return ir.when(ir.all_of(is_inside), [call])

    return ctx.repeat("turn", math.ceil(runs.count * pieces / ctx.launch.threads), one)
