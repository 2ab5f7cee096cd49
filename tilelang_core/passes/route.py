"""On a chip without lanes, gives every value a memory, and copies it along the graph of memories to where it is used.

A buffer may live in several memories at once. Going through the program, the pass keeps the set of those that hold its
current value: a read adds to the set, and a write leaves one.
"""

from __future__ import annotations

import dataclasses
from collections import deque

from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.passes import dataflow, matrix, normalise
from tilelang_core.passes.context import Context
from tilelang_core.plugin.chip import CopyInstruction

_Current = dict[ir.Buffer, list[str]]


def route(ctx: Context, body: ir.Block) -> ir.Block:
    fragments = [buffer for buffer in ir.buffers_in(body) if buffer.memory == ir.FRAGMENT]
    body = (*normalise.zero_where_read(ctx, body, fragments), *body)
    router = _Router(ctx)
    return router.block(router.add_instead_of_accumulating(body), {})


class _Router:
    def __init__(self, ctx: Context) -> None:
        self.ctx, self.chip = ctx, ctx.chip
        self.workbench = ctx.chip.elementwise_memory or ""
        self.homes: dict[tuple[ir.Buffer, str], ir.Buffer] = {}
        self.rows = {row.name: row for row in ctx.chip.matrix_instructions}

    def path(self, source: str, destination: str) -> list[CopyInstruction] | None:
        """The fewest copies that lead from one memory to another."""
        found: dict[str, list[CopyInstruction]] = {source: []}
        queue = deque([source])
        while queue:
            here = queue.popleft()
            for row in self.chip.copy_instructions:
                if row.source == here and row.destination not in found:
                    found[row.destination] = [*found[here], row]
                    queue.append(row.destination)
        return found.get(destination)

    def add_instead_of_accumulating(self, body: ir.Block) -> ir.Block:
        """Where other work changes an accumulator and nothing leads back to its memory, a gemm starts afresh."""
        changed: set[ir.Buffer] = set()
        stale: set[ir.Stmt] = set()

        def scan(block: ir.Block) -> None:
            for stmt in block:
                if isinstance(stmt, ir.Gemm):
                    stranded = self.path(self.workbench, self.rows[stmt.instruction].c.memories[0]) is None
                    if stmt.clear is not ir.TRUE and stranded and stmt.c.buffer in changed:
                        stale.add(stmt)
                    elif stmt.clear is ir.TRUE:
                        changed.discard(stmt.c.buffer)
                elif nested := [] if isinstance(stmt, ir.Parallel) else ir.blocks_of(stmt):
                    for arm in (*nested, *nested):  # twice, for what comes round a loop
                        before = set(changed)
                        scan(arm)
                        changed.update(before)
                else:
                    changed.update(ir.writes([stmt]))

        def split(gemm: ir.Stmt) -> list[ir.Stmt] | None:
            if not isinstance(gemm, ir.Gemm) or gemm not in stale:
                return None
            c = gemm.c
            fresh = ir.Region.whole(
                self.ctx.temporary(f"{c.buffer.name}_product", c.extents, c.buffer.dtype, ir.FRAGMENT)
            )
            self.ctx.remark(
                "conversion", f"{c.buffer.name} is also changed elementwise, so this product is added to it", gemm.span
            )

            def add(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
                return [
                    ir.Store(
                        c.buffer, c.at(at), ir.select(gemm.clear, 0, c.buffer[c.at(at)]) + fresh.buffer[fresh.at(at)]
                    )
                ]

            return [dataclasses.replace(gemm, c=fresh, clear=ir.TRUE), self.ctx.parallel(c.shape, add)]

        scan(body)
        return ir.rewrite(body, stmt=split)

    def home(self, buffer: ir.Buffer, memory: str) -> ir.Buffer:
        """The buffer's instance in a memory. In global memory that is this block's part of a workspace."""
        if buffer.memory == memory:
            return buffer
        if (buffer, memory) not in self.homes:
            shape = (ir.product(self.ctx.launch.grid), *buffer.shape) if memory == ir.GLOBAL else buffer.shape
            self.homes[buffer, memory] = dataclasses.replace(
                buffer, name=f"{buffer.name}_{memory}", shape=shape, memory=memory
            )
            if memory == ir.GLOBAL:
                self.ctx.workspaces.append(self.homes[buffer, memory])
        return self.homes[buffer, memory]

    def within(self, region: ir.Region, memory: str) -> ir.Region:
        home, launch = self.home(region.buffer, memory), self.ctx.launch
        if home not in self.ctx.workspaces:
            return dataclasses.replace(region, buffer=home)
        block = ir.flatten(launch.blocks[::-1], launch.grid[::-1])
        return ir.Region(home, (block, *region.origin), (ir.ONE, *region.extents))

    def copy(self, src: ir.Region, dst: ir.Region, row: CopyInstruction) -> ir.Copy:
        return ir.Copy(src, dst, row.name, engine=row.engine)

    def fetch(self, buffer: ir.Buffer, memory: str, current: _Current, user: ir.Stmt) -> list[ir.Stmt]:
        """Brings a buffer's value to a memory. One that has no value yet needs only a place."""
        holders = current.setdefault(buffer, [memory])
        routes = [path for holder in holders if (path := self.path(holder, memory)) is not None]
        if not routes:
            raise UnsupportedError(
                f"{self.chip.name} cannot move {buffer.name} from {holders[0]} to {memory}", user.span
            )
        whole, rows = ir.Region.whole(buffer), min(routes, key=len)
        holders += [row.destination for row in rows]
        return [self.copy(self.within(whole, row.source), self.within(whole, row.destination), row) for row in rows]

    def demands(self, stmt: ir.Stmt) -> dict[ir.Buffer, str]:
        """The memory in which a statement other than a copy needs each of the user's tiles."""
        if isinstance(stmt, ir.Gemm):
            row = self.rows[stmt.instruction]
            wanted = {matrix.region(stmt, side).buffer: matrix.operand(row, side).memories[0] for side in matrix.SIDES}
        else:
            wanted = dict.fromkeys(ir.buffers_in([stmt]), self.workbench)
        return {buffer: memory for buffer, memory in wanted.items() if buffer.memory in (ir.SHARED, ir.FRAGMENT)}

    def block(self, block: ir.Block, current: _Current) -> ir.Block:
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(block):
            if isinstance(stmt, ir.Copy):
                statements = self.user_copy(stmt, block[position + 1 :], current)
            elif ir.blocks_of(stmt) and not isinstance(stmt, ir.Parallel):
                statements = self.control(stmt, current)
            else:
                statements = self.operation(stmt, current)
            result += ir.located(statements, stmt)
        return tuple(result)

    def operation(self, stmt: ir.Stmt, current: _Current) -> list[ir.Stmt]:
        demands, result = self.demands(stmt), []
        for buffer, memory in demands.items():
            if not dataflow.overwrites(stmt, buffer):
                result += self.fetch(buffer, memory, current, stmt)
        current.update({buffer: [demands[buffer]] for buffer in ir.writes([stmt]) if buffer in demands})
        placed = ir.substitute(stmt, {buffer: self.home(buffer, memory) for buffer, memory in demands.items()})
        return [
            *result,
            placed if placed.engine or not demands else dataclasses.replace(placed, engine=self.chip.engine("").name),
        ]

    def user_copy(self, copy: ir.Copy, following: ir.Block, current: _Current) -> list[ir.Stmt]:
        """A load stops at the first memory on the way to its next user, and a store leaves from where the value is."""
        src, dst = copy.src.buffer, copy.dst.buffer
        if dst.memory == ir.GLOBAL:
            holders = current.setdefault(src, [self.workbench]) if src.memory != ir.GLOBAL else []
            rows = [
                row for row in self.chip.copy_instructions if row.source in holders and row.destination == ir.GLOBAL
            ]
            if rows:
                return [self.copy(self.within(copy.src, rows[0].source), copy.dst, rows[0])]
        elif src.memory == ir.GLOBAL and src.dtype == dst.dtype:
            users = (
                self.demands(stmt).get(dst) for stmt in ir.walk(following) if isinstance(stmt, ir.Parallel | ir.TileOp)
            )
            if path := self.path(ir.GLOBAL, next(filter(None, users), self.workbench)):
                earlier = [] if copy.dst.is_whole else self.fetch(dst, path[0].destination, current, copy)
                current[dst] = [path[0].destination]
                return [*earlier, self.copy(copy.src, self.within(copy.dst, path[0].destination), path[0])]
        elif src.memory != ir.GLOBAL:
            return self.operation(copy, current)
        held = ir.Region.whole(self.ctx.temporary(f"{src.name}_held", copy.src.shape, src.dtype, ir.SHARED))
        return list(self.block((ir.Copy(copy.src, held), ir.Copy(held, copy.dst)), current))

    def control(self, stmt: ir.Stmt, current: _Current) -> list[ir.Stmt]:
        """What is only read inside is fetched first. What is written there enters and leaves in one memory."""
        written, before, anchors = ir.writes([stmt]), [], {}
        for inner in (
            s for s in ir.walk([stmt]) if isinstance(s, ir.Parallel | ir.TileOp) and not isinstance(s, ir.Copy)
        ):
            for buffer, memory in self.demands(inner).items():
                if buffer in written and buffer in ir.writes([inner]):
                    anchors[buffer] = memory
                elif buffer not in written and memory == self.workbench:
                    before += self.fetch(buffer, memory, current, inner)
        for buffer in (b for b in ir.buffers_in([stmt]) if b in written and b in current):
            anchors.setdefault(buffer, current[buffer][0])
        carried = {b: memory for b, memory in anchors.items() if b in current or dataflow.needs_old_value([stmt], b)}
        for buffer, memory in carried.items():
            before += self.fetch(buffer, memory, current, stmt)
            current[buffer] = [memory]

        def arm(block: ir.Block) -> ir.Block:
            inside = {buffer: list(holders) for buffer, holders in current.items()}
            body = self.block(block, inside)
            returns = [copy for buffer, memory in carried.items() for copy in self.fetch(buffer, memory, inside, stmt)]
            left.update({buffer: holders[:1] for buffer, holders in inside.items() if buffer not in current})
            return (*body, *returns)

        left: _Current = {}
        changed = ir.map_blocks(stmt, arm)
        current.update(left)
        return [*before, changed]
