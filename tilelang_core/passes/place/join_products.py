"""Makes one product of two that have the same left operand, as a gate and its value do.

An instruction that reads both operands from shared memory is bound by that memory unless it is wide. So the right
operands become halves of one tile, and the results halves of one fragment:

    copy(G[k], g); copy(U[k], u)                copy(G[k], g_u[:128]); copy(U[k], g_u[128:])
    gemm(x, g, gate); gemm(x, u, up)     ->     gemm(x, g_u, gate_up)
"""

from __future__ import annotations

import dataclasses
import itertools

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow, engines
from tilelang_core.passes.context import Context

_Places = dict[ir.Buffer, tuple[ir.Buffer, tuple[int, int]]]
"""For each of some buffers, the one of which it becomes a half, and its corner there."""


def join_products(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand or ctx.launch.thread_maps or dataflow.contains(body, ir.Team):
        return body
    for loop in [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For) and stmt.stages]:
        gemms = [stmt for stmt in loop.body if isinstance(stmt, ir.Gemm)]
        for first, second in itertools.pairwise(gemms):
            if not (_are_alike(first, second) and _gains(ctx, first) and _can_share_buffers(ctx, body, first, second)):
                continue
            if together := _brought_together(loop.body, first, second):
                names = (first.c.buffer.name, second.c.buffer.name)
                text = f"{' and '.join(names)} come from one product, which reads their left operand once"
                ctx.remark("instruction.joined_products", text, second.span, buffers=names)
                body = ir.replace_statements(body, {loop: dataclasses.replace(loop, body=together)})
                return join_products(ctx, _joined(body, first, second))
    return body


def _are_alike(first: ir.Gemm, second: ir.Gemm) -> bool:
    for one, other, memory in ((first.b, second.b, ir.SHARED), (first.c, second.c, ir.FRAGMENT)):
        for region in (one, other):
            buffer = region.buffer
            is_plain = buffer.memory == memory and len(buffer.shape) == 2 and not (buffer.layout or buffer.strides)
            if not (is_plain and region.is_whole and buffer.base is None):
                return False
        if one.buffer is other.buffer or (one.extents, one.buffer.dtype) != (other.extents, other.buffer.dtype):
            return False
    is_dense = not (first.positions or first.scalings or second.positions or second.scalings)
    form = [(gemm.a, gemm.transpose_a, gemm.transpose_b, gemm.clear) for gemm in (first, second)]
    return is_dense and form[0] == form[1] and first.a.buffer.memory == ir.SHARED


def _gains(ctx: Context, gemm: ir.Gemm) -> bool:
    """Whether one instruction would cover both results, with each group of threads taking whole rows."""
    dtypes = (gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.c.buffer.dtype)
    rows, columns, _ = gemm.sizes
    for row in ctx.chip.matrix_instructions:
        if (row.a.dtype, row.b.dtype, row.c.dtype) == dtypes:
            groups, strays = divmod(ctx.launch.threads, row.threads)
            is_wide = row.a.in_place and ir.FRAGMENT in row.c.memories and 2 * columns <= (row.max_n or 0)
            is_even = not strays and rows % (groups * row.shape[0]) == 0 and columns % row.shape[0] == 0
            return is_wide and is_even and gemm.a.buffer.dtype.bits == 16
    return False


def _can_share_buffers(ctx: Context, body: ir.Block, first: ir.Gemm, second: ir.Gemm) -> bool:
    """Whether each right operand has just one load, and each result only accesses that stay within it."""
    users, viewed = engines.users(body), dataflow.plain_buffers(body)
    for gemm in (first, second):
        tile, total = gemm.b.buffer, gemm.c.buffer
        match users[tile]:
            case [(ir.Copy(src, dst), _), _] if dst == gemm.b and src.buffer.memory == ir.GLOBAL:
                if src.buffer.dtype != tile.dtype or viewed & {tile, total}:
                    return False
            case _:
                return False
        for stmt, path in users[total]:
            is_elementwise = any(isinstance(outer, ir.Parallel) for outer in dataflow.enclosing(path))
            if stmt is gemm:
                continue
            if not (isinstance(stmt, ir.Copy | ir.Fill) or (is_elementwise and not isinstance(stmt, ir.Accumulate))):
                return False
            for region, _ in ir.own_accesses(stmt):
                is_inside = region.is_whole or (
                    is_elementwise and addressing.in_bounds(ctx, region.buffer, region.origin) is ir.TRUE
                )
                if region.buffer is total and not is_inside:
                    return False
    return True


def _brought_together(block: ir.Block, first: ir.Gemm, second: ir.Gemm) -> ir.Block | None:
    """The block with the two loads side by side, and the two gemms, if the earlier of each can wait."""
    tiles = (first.b.buffer, second.b.buffer)
    loads = [stmt for stmt in block if isinstance(stmt, ir.Copy) and stmt.dst.buffer in tiles]
    if len(loads) != 2:
        return None
    result = list(block)
    for early, late in ((first, second), loads):
        start, end = result.index(early), result.index(late)
        between = result[start + 1 : end]
        if ir.writes(between) & ir.touches([early]) or ir.touches(between) & ir.writes([early]):
            return None
        if not all(isinstance(stmt, ir.Let | ir.Copy | ir.Parallel) for stmt in between):
            return None
        result.insert(end - 1, result.pop(start))
    return tuple(result) if result.index(loads[1]) < result.index(first) else None


def _joined(body: ir.Block, first: ir.Gemm, second: ir.Gemm) -> ir.Block:
    places: _Places = {}
    for one, other, dim in (
        (first.b.buffer, second.b.buffer, int(not first.transpose_b)),
        (first.c.buffer, second.c.buffer, 1),
    ):
        rows, columns = one.dims
        shape, corner = ((2 * rows, columns), (rows, 0)) if dim == 0 else ((rows, 2 * columns), (0, columns))
        both = dataclasses.replace(one, name=f"{one.name}_{other.name}", shape=ir.as_exprs(shape))
        places |= {one: (both, (0, 0)), other: (both, corner)}
    tile, total = (ir.Region.whole(places[region.buffer][0]) for region in (first.b, first.c))
    body = ir.replace_statements(body, {first: (), second: dataclasses.replace(second, b=tile, c=total)})
    return _in_halves(_join_fills(body, {first.c, second.c}, total), places)


def _join_fills(block: ir.Block, halves: set[ir.Region], whole: ir.Region) -> ir.Block:
    """A gemm can take over the clearing only of its whole result."""
    result: list[ir.Stmt] = []
    for stmt in block:
        match result[-1:], stmt:
            case [ir.Fill(one, ir.Const() as value)], ir.Fill(other, same) if {one, other} == halves and same is value:
                result[-1] = dataclasses.replace(stmt, dst=whole)
            case _:
                result.append(ir.map_blocks(stmt, lambda nested: _join_fills(nested, halves, whole)))
    return tuple(result)


def _in_halves(body: ir.Block, places: _Places) -> ir.Block:
    def moved(region: ir.Region) -> ir.Region:
        if region.buffer not in places:
            return region
        both, corner = places[region.buffer]
        return ir.Region(
            both, tuple(index + shift for index, shift in zip(region.origin, corner, strict=True)), region.extents
        )

    def in_load(load: ir.Expr) -> ir.Expr | None:
        if not isinstance(load, ir.Load):
            return None
        element = moved(ir.Region.point(load.buffer, load.indices))
        return element.buffer[element.origin]

    def in_statement(stmt: ir.Stmt) -> ir.Stmt | None:
        match stmt:
            case ir.Store(buffer, indices):
                element = moved(ir.Region.point(buffer, indices))
                return dataclasses.replace(stmt, buffer=element.buffer, indices=element.origin)
            case ir.Copy(src, dst):
                return dataclasses.replace(stmt, src=moved(src), dst=moved(dst))
            case ir.Fill(dst):
                return dataclasses.replace(stmt, dst=moved(dst))
        return None

    return ir.rewrite(body, expr=in_load, stmt=in_statement)
