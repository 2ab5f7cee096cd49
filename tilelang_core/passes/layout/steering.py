"""Tells a producer the values that steer its loads but that only the program's threads can know.

A block that takes its next tile from a counter is the usual case. One thread passes the value through shared memory,
and the signals that follow from that hold the producer back until it is there:

                                        tile = taken[0]
    tile = taken[0]                     if thread == 0: tile_posted[0] = tile
    for k in pipelined(n):       ->     tile_told = tile               # in the program's threads
        copy(A[tile, k], a)             tile_told = tile_posted[0]     # in the producer
                                        for k in pipelined(n):
                                            copy(A[tile_told, k], a)

Nothing is told within a pipelined loop, where a producer that waited for each step would never be ahead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context


class Steering:
    """Names every value that could be told. `tell` then passes on those that turn out to matter."""

    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        self.uniformity = ctx.uniformity(body)
        self.computed = {buffer for buffer in dataflow.may_change(body) if buffer.memory != ir.LOCAL}
        self.names: set[ir.Var] = set()
        self.body = self._named(body)
        ctx.prover.learn(self.body)

    def _named(self, block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.For) and stmt.stages > 1:
                result += self._with_names(stmt, self._invariant(stmt))
            elif isinstance(stmt, ir.While) and (loads := self._tellable(stmt, stmt)):
                test = ir.If(ir.negate(stmt.condition), (ir.Jump("break"),), span=stmt.span)
                body = (*self._with_names(test, loads), *self._named(stmt.body))
                result.append(dataclasses.replace(stmt, condition=ir.TRUE, body=body))
            elif isinstance(stmt, ir.Let | ir.If | dataflow.Loop) or _sets_variable(stmt):
                *lets, header = self._with_names(ir.map_blocks(stmt, lambda _: ()), self._tellable(stmt, stmt))
                blocks = iter(ir.blocks_of(stmt))
                result += [*lets, ir.map_blocks(header, lambda _, blocks=blocks: self._named(next(blocks)))]  # type: ignore[misc]
            else:
                result.append(stmt)
        return tuple(result)

    def _tellable(self, node: object, at: ir.Stmt) -> list[ir.Load]:
        """The reads of what the kernel computes, if the whole block is `at` them and agrees on them."""
        if not self.uniformity.present(at).all():
            return []
        loads = [load for load in ir.loads_in(node) if load.buffer.storage in self.computed]
        # These are checked against their bounds, so it does no harm that they are now made whatever surrounds them.
        checked = [load for load in loads if all(each.buffer.storage.pointer is None for each in ir.loads_in(load))]
        return [load for load in checked if load.dtype.bits >= 8 and self.uniformity.agrees(at, load)]

    def _invariant(self, loop: ir.For) -> list[ir.Load]:
        """The reads in a pipelined loop that could as well be made before it."""
        changing = {*dataflow.bound_in([loop]), *dataflow.may_change(loop.body)}
        found: list[ir.Load] = []
        in_parallel = dataflow.in_parallel_loops(loop.body)
        for stmt in ir.walk([loop]):
            if isinstance(stmt, ir.Let | ir.If | ir.For | ir.Copy) and stmt not in in_parallel:
                varying = changing.union(stmt.gather) if isinstance(stmt, ir.Copy) else changing
                steady = [load for load in ir.loads_in(stmt) if not dataflow.depends_on(load, varying)]
                found += [load for load in steady if load.buffer.memory == ir.SHARED]
        return self._tellable(found, loop)

    def _with_names(self, stmt: ir.Stmt, loads: list[ir.Load]) -> list[ir.Stmt]:
        names = {load: ir.Var(load.buffer.name, load.dtype) for load in loads}
        self.names.update(names.values())
        lets = [ir.Let(name, load, span=stmt.span) for load, name in names.items()]
        return [*lets, ir.substitute(stmt, names) if names else stmt]


def _sets_variable(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Store) and stmt.buffer.memory == ir.LOCAL


def as_if_known(body: ir.Block, names: Collection[ir.Var]) -> ir.Block:
    """The body as the producer sees it, where these values come from nowhere."""

    def cut(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Let) and stmt.var in names:
            return dataclasses.replace(stmt, value=ir.Const(0, stmt.var.dtype))
        return None

    return ir.rewrite(body, stmt=cut) if names else body


def tell(ctx: Context, body: ir.Block, names: Collection[ir.Var], engine: str) -> ir.Block:
    """`engine` is one of the producer's, all of whose threads need the values."""

    def pass_on(stmt: ir.Stmt) -> ir.Block | None:
        if not isinstance(stmt, ir.Let) or stmt.var not in names:
            return None
        name, dtype = stmt.var.name, stmt.var.dtype
        text = f"the producer waits here to be told {name}, and loads nothing that depends on it any earlier"
        ctx.remark("schedule.told_to_producer", text, stmt.span, buffers=(name,))
        own = ir.Var(name, dtype)
        posted = ctx.temporary(f"{name}_posted", [1], dtype, ir.SHARED)
        told = dataclasses.replace(ctx.temporary(f"{name}_told", (), dtype, ir.LOCAL), replayed=True)
        return (
            ir.Let(own, stmt.value),
            ir.If(ir.equal(ctx.launch.thread, 0), (ir.Store(posted, (ir.ZERO,), own),)),
            ir.Store(told, (), posted[0], engine=engine),
            ir.Store(told, (), own, engine=ctx.chip.engine("").name),
            ir.Let(stmt.var, told[()]),
        )

    return ir.rewrite(body, stmt=pass_on) if names else body
