"""Shares a sum's iterations among several blocks, whose partial sums meet in a workspace.

    for k in range(n):                  for k in this part of range(n):
        gemm(a, b, total)       ->          gemm(a, b, total)
    finish(total)                       partial[part] = total
                                        all parts meet
                                        total = partial[0] + partial[1] + ...
                                        finish(total)

They meet at a cluster's barrier, or else the rest is a launch of its own. The parts are added in a fixed order, so
each run gives the same bits. Where the kernel cannot tell, the finishing is cut into smaller tiles and shared too.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.passes.shape import axes, recut, sums
from tilelang_core.passes.shape.sums import Sum
from tilelang_core.passes.shape.tail import Tail
from tilelang_core.prover import Prover

_FINISHED_AT_ONCE = 1024
"""Elements for each block of a finishing launch, which is all latency: one vector for each of 256 threads."""
_FINISHING_THREADS = 256


@dataclasses.dataclass(frozen=True)
class _Partials:
    """The workspaces, in which each tile lies where it does in the tail's part of the result."""

    found: Sum
    workspaces: dict[ir.Buffer, ir.Buffer]
    leading: tuple[ir.Expr, ...]
    corner: tuple[ir.Expr, ...]

    @staticmethod
    def of(prover: Prover, found: Sum, parts: ir.Expr, tail: Tail) -> _Partials:
        launch, tile = found.launch, found.totals[0].shape
        grid = zip(launch.blocks, tail.grid(launch.grid), strict=True)
        counts = {block: count for block, count in grid if count is not ir.ONE}
        skipped = {block: tail.first if dim == tail.dim else ir.ZERO for dim, block in enumerate(launch.blocks)}
        corner: list[ir.Expr] = [ir.ZERO, ir.ZERO]
        lengths = list(tile)
        for dim in range(2):
            if axis := found.grid_axis(prover, dim):
                counts.pop(axis.counter, None)
                start = skipped[axis.counter] * axis.size
                corner[dim] = axis.counter * axis.size - start
                lengths[dim] = axis.length - ir.minimum(start, axis.length) if start is not ir.ZERO else axis.length
        shape = (parts, *counts.values(), lengths[0], ir.ceildiv(lengths[1], 4) * 4)  # Rows start on a vector.
        workspaces = {
            total: ir.Buffer(f"{total.name}_parts", shape, total.dtype, ir.GLOBAL, workspace=True)
            for total in found.totals
        }
        return _Partials(found, workspaces, tuple(block - skipped[block] for block in counts), tuple(corner))

    def each_element(self, body: Callable[[ir.Load, Callable[[ir.Expr], ir.Load]], ir.Block]) -> ir.Block:
        """`body` gets an element of a total, and a function that gives that of a part."""
        loops = []
        for total, workspace in self.workspaces.items():
            i, j = ir.Var("i"), ir.Var("j")
            at = (*self.leading, self.corner[0] + i, self.corner[1] + j)
            in_part = functools.partial(_in_part, workspace, at)
            loops.append(ir.Parallel((i, j), total.shape, body(total[i, j], in_part)))
        return ir.located(loops, self.found.loop)

    def summing(self, part: ir.Expr, parts: ir.Expr) -> ir.Block:
        """The launch's body up to the stores of one part."""
        loop = self.found.loop
        steps = ir.binary("max", loop.extent, 0)
        each, longer = steps // parts, steps % parts
        count = each if longer is ir.ZERO else each + ir.cast(part < longer, ir.INT32)
        var = ir.Var(loop.var.name)
        body = ir.substitute(loop.body, {loop.var: part * each + ir.minimum(part, longer) + var})
        stores = self.each_element(lambda own, of: (ir.Store(of(part).buffer, of(part).indices, own),))
        return self.found.with_tail(dataclasses.replace(loop, var=var, extent=count, body=body), *stores)

    def finishing(self, parts: ir.Expr) -> ir.Launch:
        def add_up(own: ir.Load, of: Callable[[ir.Expr], ir.Load]) -> ir.Block:
            if isinstance(parts, ir.Const):
                terms: list[ir.Expr] = [of(ir.as_expr(part)) for part in range(int(parts.value))]
                return (ir.Store(own.buffer, own.indices, functools.reduce(operator.add, terms)),)
            part = ir.Var("part")
            adding = ir.For(part, parts - 1, (ir.Store(own.buffer, own.indices, own + of(part + 1)),))
            return ir.Store(own.buffer, own.indices, of(ir.ZERO)), adding

        body = self.found.with_tail(*self.each_element(add_up), *self.found.after)
        return dataclasses.replace(self.found.launch, body=recut.without_dead_writes(body), order=None)


def _in_part(workspace: ir.Buffer, at: tuple[ir.Expr, ...], part: ir.Expr) -> ir.Load:
    return workspace[(part, *at)]


def in_cluster(prover: Prover, found: Sum, parts: int, tail: Tail) -> ir.Launch:
    launch, count = found.launch, ir.as_expr(parts)
    partials = _Partials.of(prover, found, count, tail)
    block = ir.Var(launch.blocks[0].name)
    part = block % parts
    finishing = partials.finishing(count)
    # The finishing has buffers of its own, whose layouts owe nothing to the gemms'.
    own = {each: dataclasses.replace(each) for each in ir.buffers_in(finishing.body) if each.memory != ir.GLOBAL}
    finishing = dataclasses.replace(finishing, body=ir.clone(finishing.body, own))
    rest, sharing = finishing.body, 1
    for dim in range(2):
        axis = sums.grid_axis(prover, finishing, (own[found.totals[0]], dim))
        if axis and (shares := _shares(axis.size, parts)) > sharing:
            rest, _ = axes.resized(finishing.body, axis, axis.size // shares, axis.counter * shares + part)
            sharing = shares
    rest = rest if sharing == parts else (ir.If(part < sharing, rest),)
    body = (*partials.summing(part, count), *ir.located((ir.ClusterBarrier(), *rest), found.loop))
    launch = tail.only(dataclasses.replace(launch, body=recut.without_dead_writes(body)))
    return dataclasses.replace(
        launch,
        grid=(launch.grid[0] * parts, *launch.grid[1:]),
        blocks=(block, *launch.blocks[1:]),
        body=ir.substitute(launch.body, {launch.blocks[0]: block // parts}),
        cluster=parts,
        order=None,
    )


def _shares(size: int, parts: int) -> int:
    """Into how many equal pieces, of more than one line, to cut a tile."""
    return max(shares for shares in range(1, parts + 1) if size % shares == 0 and size > shares)


def in_two_launches(
    prover: Prover, found: Sum, parts: ir.Expr, tail: Tail, runs: ir.Expr = ir.TRUE
) -> tuple[ir.Launch, ir.Launch]:
    """The workspaces are empty unless `runs` holds."""
    partials = _Partials.of(prover, found, ir.select(runs, parts, 0), tail)
    # Parts vary slowest, so that the blocks which run together load the same steps.
    last = ir.Var(found.launch.blocks[2].name)
    part, own_index = ir.unflatten(last, (parts, tail.grid(found.launch.grid)[2]))
    launch = tail.only(dataclasses.replace(found.launch, body=recut.without_dead_writes(partials.summing(part, parts))))
    body = ir.substitute(launch.body, {launch.blocks[2]: own_index})
    summing = dataclasses.replace(
        launch,
        grid=(*launch.grid[:2], launch.grid[2] * parts),
        blocks=(*launch.blocks[:2], last),
        body=(ir.Call(explicit.RELEASE_LAUNCH, span=launch.span), *body),
    )
    return summing, _in_small_tiles(prover, partials.finishing(parts), found.totals[0], tail)


def _in_small_tiles(prover: Prover, launch: ir.Launch, total: ir.Buffer, tail: Tail) -> ir.Launch:
    rows, columns = total.dims
    if axis := sums.grid_axis(prover, launch, (total, 0)):
        fitting = (size for size in range(2, rows + 1) if rows % size == 0 and size * columns <= _FINISHED_AT_ONCE)
        size = max(fitting, default=rows)
        if axis.counter is launch.blocks[tail.dim]:
            tail = Tail(tail.dim, tail.first * (rows // size))
        launch = recut.along_grid(launch, axis, size)
    return dataclasses.replace(tail.only(launch), thread_shape=(_FINISHING_THREADS, 1, 1), dependent=True)
