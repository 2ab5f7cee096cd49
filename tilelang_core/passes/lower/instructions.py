"""Expands each gemm and copy into the instructions of its table row."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.passes import addressing, copies, dataflow, matrix
from tilelang_core.passes.context import Context, Threads

_LONGEST_UNROLLED_STEPS = 16


def expand_instructions(ctx: Context, body: ir.Block) -> ir.Block:
    signals = {
        stmt: next(
            (s for s in path[-1][0][path[-1][1] :] if isinstance(s, ir.Signal) and stmt.dst.buffer in s.buffers), None
        )
        for stmt, path in dataflow.paths(body)
        if isinstance(stmt, ir.Copy)
    }

    def expand(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        if isinstance(stmt, ir.Gemm):
            return _Product(ctx, stmt, team).expand()
        return _copy(ctx, stmt, team, signals[stmt]) if isinstance(stmt, ir.Copy) else None

    return ctx.rewrite(body, expand)


def _copy(ctx: Context, copy: ir.Copy, team: Threads, signal: ir.Signal | None) -> ir.Block:
    row = next(row for row in ctx.chip.copy_instructions if row.name == copy.instruction)
    if row.expand:
        statements = tuple(row.expand(ctx, copy, signal))
        alone = ctx.chip.engine(row.engine).one_thread and team.size > 1
        rank = ctx.rank(team) % ctx.lanes.width if copy.src.buffer in ctx.per_warp else ctx.rank(team)
        return ir.when(ir.equal(rank, 0) if alone else ir.TRUE, statements)

    plan = copies.vector_layout(ctx, copy, row, team)
    assert plan is not None and row.vector is not None
    (layout, count), src, dst = plan, copy.src, copy.dst
    operation = row.vector(count * src.buffer.dtype.bits // 8)

    def issue(run: tuple[ir.Var, ...]) -> list[ir.Stmt]:
        at = (*run[:-1], run[-1] * count)
        source = copy.source_at(at)
        ends = ir.Address(dst.buffer, dst.at(at), "w", count), ir.Address(src.buffer, source, "r", count)
        return [ir.Call(operation, (*ends, addressing.in_bounds(ctx, src.buffer, source)), engine=copy.engine)]

    loop = ctx.parallel(layout.shape, issue)
    ctx.loop_layouts[loop.vars] = layout
    return (loop,)


class _Product:
    def __init__(self, ctx: Context, gemm: ir.Gemm, team: Threads) -> None:
        self.ctx, self.gemm, self.team = ctx, gemm, team
        self.tiling = matrix.tiling_of(ctx, gemm, team)
        self.row = self.tiling.row
        self.loaded: dict[matrix.Side, ir.Buffer] = {}
        for side in matrix.SIDES[:2]:
            source = matrix.region(gemm, side).buffer
            if source.memory != ir.FRAGMENT and not matrix.is_in_place(self.row, gemm, side):
                layout, dtype = self.tiling.layout(side, steps=1), ir.as_dtype(matrix.operand(self.row, side).dtype)
                self.loaded[side] = ctx.temporary(f"{source.name}_operand", layout.shape, dtype, ir.FRAGMENT)
                ctx.layouts[self.loaded[side]] = layout

    def expand(self) -> ir.Block:
        ctx, gemm, row = self.ctx, self.gemm, self.row
        result: list[ir.Stmt] = []
        if not row.overwrites:
            c = ctx.registers(gemm.c.buffer)
            result += ir.when(
                gemm.clear, ctx.repeat("slot", c.dims[0], lambda s: [ir.Store(c, (s,), ir.Const(0, c.dtype))])
            )
        if row.prologue:
            held = [
                ctx.registers(side.buffer) for side in (gemm.c, gemm.a, gemm.b) if side.buffer.memory == ir.FRAGMENT
            ]
            result += row.prologue(ctx, [ir.Address(own, (ir.ZERO,), "rw", own.dims[0]) for own in held])
        steps = ctx.repeat("k", self.tiling.steps, self.step)
        if len(self.loaded) == 2 and self.tiling.steps > _LONGEST_UNROLLED_STEPS and isinstance(steps[0], ir.For):
            steps = (dataclasses.replace(steps[0], kind="serial"),)
        return (*result, *steps)

    def step(self, k: ir.Expr) -> ir.Block:
        ctx, (down, across) = self.ctx, self.tiling.repeats
        span = self.tiling.width // self.row.shape[1]
        products = ctx.repeat(
            "m", down, lambda m: ctx.repeat("n", across // span, lambda n: self.instruction(m, n * span, k))
        )
        return (*(self.load(side, k) for side in self.loaded), *products)

    def along(self, side: matrix.Side, outer: ir.Expr, depth: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """A position along M or N and one along K, in the order in which the operand is stored."""
        return (outer, depth) if (side == "a") != self.tiling.is_transposed(side) else (depth, outer)

    def load(self, side: matrix.Side, k: ir.Expr) -> ir.Parallel:
        """Reads one step of an operand into registers. Past the end of K it reads zeros."""
        own, source = self.loaded[side], matrix.region(self.gemm, side)
        start, depth = self.along(side, ir.ZERO, k * self.row.shape[2]), self.gemm.sizes[2]

        def element(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
            offsets = [begin + index for begin, index in zip(start, at, strict=True)]
            value = ir.cast(source.buffer[_shifted(source, offsets)], own.dtype)
            inside = self.along(side, *offsets)[1] < depth if depth % self.row.shape[2] else ir.TRUE
            return [ir.Store(own, at, ir.select(inside, value, 0))]

        loop = self.ctx.parallel(own.shape, element)
        self.ctx.loop_layouts[loop.vars] = self.ctx.layouts[own]
        return loop

    def instruction(self, m: ir.Expr, n: ir.Expr, k: ir.Expr) -> ir.Block:
        row, tiling = self.row, self.tiling
        (tall, wide), (_, across), (rows, columns, depth) = tiling.units, tiling.repeats, row.shape
        lanes = self.ctx.lanes.width
        unit = (self.ctx.warp - self.team.first // lanes) // max(1, row.threads // lanes)

        def operand(
            side: matrix.Side, outer: ir.Expr, size: int, block: ir.Expr, own_block: ir.Expr
        ) -> ir.Address | ir.Region:
            source = matrix.region(self.gemm, side)
            if side in self.loaded or source.buffer.memory == ir.FRAGMENT:
                whole = side not in self.loaded
                return self.registers(side, self.loaded.get(side, source.buffer), block if whole else own_block, "r")
            extents = (*source.extents[:-2], *self.along(side, ir.as_expr(size), ir.as_expr(depth)))
            return ir.Region(source.buffer, _shifted(source, self.along(side, outer, k * depth)), extents)

        a = operand("a", (m * tall + unit // wide % tall) * rows, rows, m * tiling.steps + k, m)
        b = operand("b", (unit % wide * across + n) * columns, tiling.width, k * across + n, n)
        c = self.registers("c", self.gemm.c.buffer, m * across + n, "rw", tiling.width // columns)
        accumulate = ir.apply("or", k > 0, ir.negate(self.gemm.clear)) if row.overwrites else ir.TRUE
        assert row.expand is not None
        return tuple(row.expand(self.ctx, matrix.MatrixTile(row, self.gemm, tiling.width, a, b, c, accumulate)))

    def registers(
        self, side: matrix.Side, fragment: ir.Buffer, block: ir.Expr, mode: ir.Mode, count: int = 1
    ) -> ir.Address:
        layout = matrix.operand(self.row, side).layout
        assert isinstance(layout, Layout)
        return ir.Address(self.ctx.registers(fragment), (block * layout.slots,), mode, layout.slots * count)


def _shifted(region: ir.Region, offsets: tuple[ir.Expr, ...] | list[ir.Expr]) -> tuple[ir.Expr, ...]:
    return (*region.origin[:-2], *(start + offset for start, offset in zip(region.origin[-2:], offsets, strict=True)))
