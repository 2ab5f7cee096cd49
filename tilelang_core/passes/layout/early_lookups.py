"""Has the work after a loop of products read what it needs for each row just once, and while the products run.

Needs layouts. Vendors' compilers repeat a guarded load for each element, and the matrix engine idles meanwhile.

    for k in pipelined(n): gemm(a, b, c)            parallel(i): looked_up[i] = Scale[top + i]
    parallel(i, j):                         ->      for k in pipelined(n): gemm(a, b, c)
        c[i, j] *= Scale[top + i]                   parallel(i, j): c[i, j] *= looked_up[i]
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import lookups
from tilelang_core.passes.context import Context

_MOST_ROWS = 4
"""Of one thread. With more, their values would crowd out the accumulator."""
_MOST_EARLY_SLOTS = 12
"""What a thread keeps throughout the loop."""


def look_up_early(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand:
        return body
    written = dataflow.may_change(body)

    def visit(block: ir.Block) -> ir.Block:
        block = tuple(stmt if isinstance(stmt, ir.Parallel) else ir.map_blocks(stmt, visit) for stmt in block)
        places = [at for at, stmt in enumerate(block) if dataflow.contains([stmt], ir.Gemm)]
        if not places or not _only_multiplies(block[places[-1]]):
            return block
        return (*block[: places[-1]], *_moved_up(_by_rows(ctx, block[places[-1] :], written), written))

    return visit(body)


def _only_multiplies(loop: ir.Stmt) -> bool:
    return isinstance(loop, ir.For) and all(isinstance(stmt, ir.Copy | ir.Gemm | ir.Let) for stmt in loop.body)


def _is_tile_work(stmt: ir.Stmt) -> bool:
    """Anything else may be a wait, before which a tensor does not hold its values yet."""
    return isinstance(stmt, ir.Parallel | ir.Copy | ir.Let) or (isinstance(stmt, ir.Barrier) and stmt.id is None)


def _by_rows(ctx: Context, block: ir.Block, written: set[ir.Buffer]) -> list[ir.Stmt]:
    tables = lookups.RowLookups(ctx, written)
    result: list[ir.Stmt] = []
    for stmt in block:
        if not _is_tile_work(stmt):
            tables = lookups.RowLookups(ctx, written)
        elif isinstance(stmt, ir.Parallel) and _has_few_long_rows(stmt):
            made = len(tables.loops)
            stmt = tables.take_from(stmt)
            result += tables.loops[made:]
        result.append(stmt)
    return result


def _has_few_long_rows(loop: ir.Parallel) -> bool:
    layout = loop.spread
    if len(layout.shape) != 2 or not layout.is_exact or loop.thread_map or dataflow.contains(loop.body, ir.Call):
        return False
    return layout.select([0]).slots <= min(_MOST_ROWS, layout.slots // _MOST_ROWS)


def _moved_up(block: list[ir.Stmt], written: set[ir.Buffer]) -> ir.Block:
    """The block starts with the loop. The lookups that can go ahead of that do."""
    early: list[ir.Stmt] = []
    slots = 0
    for position, stmt in enumerate(block[1:], 1):
        if not _is_tile_work(stmt):
            break
        match stmt:
            case ir.Parallel(body=(ir.Store(held, at, ir.Load() as load),)) if held.memory == ir.FRAGMENT:
                passed = block[:position]
                is_free = held.storage not in ir.touches(passed) and lookups.is_safe_anywhere(load)
                is_known = not dataflow.depends_on((load, at), {*written, *dataflow.bound_in(passed)})
                if is_free and is_known and slots + stmt.spread.slots <= _MOST_EARLY_SLOTS:
                    slots += stmt.spread.slots
                    early.append(stmt)
    return (*early, *(stmt for stmt in block if stmt not in early))
