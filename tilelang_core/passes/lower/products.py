"""Expands a gemm into its matrix instruction, repeated as its `Tiling` says.

A *step* is as much of K as one instruction takes. An input that is in memory, where the instruction cannot read it,
is loaded into registers one step at a time:

    gemm(a, b, c)      ->      for k in unrolled(steps):
                                   for i, j in parallel(M, depth): a_operand[i, j] = a[i, k * depth + j]
                                   for m in unrolled(down), n in unrolled(across):
                                       multiply(&c[m, n], &a_operand[m], b[k * depth :, this warp's columns])
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from tilelang_core import ir
from tilelang_core.analysis import matrix_tiling
from tilelang_core.analysis.matrix_tiling import INPUTS, MatrixTile, Side
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import Layout
from tilelang_core.passes.context import Context

_MOST_UNROLLED_STEPS = 16
"""More would grow the code for little gain. Steps that index a fragment's registers are unrolled all the same."""


def expand(ctx: Context, gemm: ir.Gemm, team: Threads) -> ir.Block:
    return _Product(ctx, gemm, team).expand()


class _Product:
    def __init__(self, ctx: Context, gemm: ir.Gemm, team: Threads) -> None:
        self.ctx = ctx
        self.gemm = gemm
        self.team = team
        self.tiling = matrix_tiling.tiling_of(ctx, gemm, team)
        self.instruction = self.tiling.row
        self.depth = self.instruction.shape[2]
        self.blocks_per_call = self.tiling.width // self.instruction.shape[1]
        """How many times its least N the instruction covers."""
        self.loaded: dict[Side, ir.Buffer] = {}
        """The fragments that hold one step of the inputs that go through registers."""
        for side in INPUTS:
            source = matrix_tiling.region(gemm, side).buffer
            if source.memory != ir.FRAGMENT and not matrix_tiling.is_in_place(self.instruction, gemm, side):
                layout = self.tiling.layout(side, steps=1)
                dtype = ir.as_dtype(matrix_tiling.operand(self.instruction, side).dtype)
                self.loaded[side] = ctx.temporary(f"{source.name}_operand", layout.shape, dtype, ir.FRAGMENT, layout)

    def expand(self) -> ir.Block:
        if self.gemm.c.buffer.memory != ir.FRAGMENT:
            return self.ctx.repeat("k", self.tiling.steps, self.step)
        total = self.gemm.c.buffer.registers
        in_parts = matrix_tiling.sums_in_parts(self.ctx, self.instruction, self.gemm)
        opening: list[ir.Stmt] = []
        if in_parts or not self.instruction.overwrites:
            opening += ir.when(self.gemm.clear, (*self.wait_for(total), *self.zero(total)))
        if in_parts:
            steps = self.sum_in_parts()
        else:
            opening += self.prologue(total)
            steps = self.ctx.repeat("k", self.tiling.steps, self.step)
        can_roll = len(self.loaded) == len(INPUTS)
        if can_roll and self.tiling.steps > _MOST_UNROLLED_STEPS and isinstance(steps[0], ir.For):
            steps = (dataclasses.replace(steps[0], kind="serial"), *steps[1:])
        return (*opening, *steps)

    def zero(self, registers: ir.Buffer) -> ir.Block:
        nothing = ir.Const(0, registers.dtype)
        return self.ctx.repeat("slot", registers.dims[0], lambda slot: [ir.Store(registers, (slot,), nothing)])

    def prologue(self, result: ir.Buffer) -> ir.Block:
        if not self.instruction.prologue:
            return ()
        operands = (matrix_tiling.region(self.gemm, side).buffer for side in matrix_tiling.sides(self.gemm)[:-1])
        inputs = [operand.registers for operand in operands if operand.memory == ir.FRAGMENT]
        return tuple(self.instruction.prologue(self.ctx, [_all_of(registers) for registers in (result, *inputs)]))

    def wait_for(self, registers: ir.Buffer) -> ir.Block:
        """Waits until an asynchronous instruction has left the registers to the threads."""
        engine = self.ctx.chip.engine(self.instruction.engine)
        if engine.completion != "counted":
            return ()
        return ir.Commit(engine.name), ir.Wait(engine.name, 0, (_all_of(registers),))

    def each_tile(self, body: Callable[[ir.Expr, ir.Expr], ir.Block]) -> ir.Block:
        """Repeats `body(m, n)` for each part of the result that one instruction covers."""
        down, across = self.tiling.repeats

        def along_row(m: ir.Expr) -> ir.Block:
            return self.ctx.repeat("n", across // self.blocks_per_call, lambda n: body(m, n * self.blocks_per_call))

        return self.ctx.repeat("m", down, along_row)

    def step(self, k: ir.Expr) -> ir.Block:
        accumulate = ir.apply("or", k > 0, ir.negate(self.gemm.clear)) if self.instruction.overwrites else ir.TRUE
        products = self.each_tile(lambda m, n: self.multiply(m, n, k, self.result(m, n), accumulate))
        return (*self.load_inputs(k), *products)

    def sum_in_parts(self) -> ir.Block:
        """Sums a few steps at a time from zero, and has threads add each such sum to the result."""
        ctx = self.ctx
        instruction = self.instruction
        assert instruction.longest_sum is not None
        total = self.gemm.c.buffer.registers
        slots = matrix_tiling.partial_sum_registers(ctx, self.gemm, self.team)
        partial = ctx.temporary(f"{total.name}_part", [slots], ir.as_dtype(instruction.c.dtype), ir.LOCAL)
        # Operands that go through registers are there for one step only.
        steps_per_part = 1 if self.loaded else max(1, instruction.longest_sum // self.depth)

        def part(first_step: ir.Expr, steps: int) -> ir.Block:
            loads = self.load_inputs(first_step)
            return (*loads, *self.each_tile(lambda m, n: self.add_part(partial, m, n, first_step, steps)))

        whole_parts, last_steps = divmod(self.tiling.steps, steps_per_part)
        parts: ir.Block = ()
        if whole_parts:
            parts += ctx.repeat("part", whole_parts, lambda number: part(number * steps_per_part, steps_per_part))
        if last_steps:
            parts += part(ir.as_expr(whole_parts * steps_per_part), last_steps)
        return parts

    def add_part(self, partial: ir.Buffer, m: ir.Expr, n: ir.Expr, first_step: ir.Expr, steps: int) -> ir.Block:
        """Sums some steps of one tile in `partial`, and adds that to the result."""
        total = self.gemm.c.buffer.registers
        overwrites = self.instruction.overwrites

        def multiply(k: ir.Expr) -> ir.Block:
            return self.multiply(m, n, first_step + k, _all_of(partial), k > 0 if overwrites else ir.TRUE)

        def add(slot: ir.Expr) -> list[ir.Stmt]:
            position = self.result(m, n).indices[0] + slot
            return [ir.Store(total, (position,), total[position] + partial[slot])]

        start = () if overwrites else self.zero(partial)
        products = (*self.prologue(partial), *self.ctx.repeat("k", steps, multiply), *self.wait_for(partial))
        return (*start, *products, *self.ctx.repeat("slot", partial.dims[0], add))

    def as_stored(self, side: Side, outer: ir.Expr, along_k: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """A position along M or N and one along K, in the order in which the operand is stored, or back again."""
        is_k_last = (side != "b") != self.tiling.is_transposed(side)
        return (outer, along_k) if is_k_last else (along_k, outer)

    def load_inputs(self, k: ir.Expr) -> list[ir.Parallel]:
        return [self.load(side, k) for side in self.loaded]

    def load(self, side: Side, k: ir.Expr) -> ir.Parallel:
        """Reads one step of an operand into registers. Past the end of K it reads zeros."""
        fragment = self.loaded[side]
        source = matrix_tiling.region(self.gemm, side)
        start = self.as_stored(side, ir.ZERO, k * self.tiling.depth(side))
        _, _, length = self.gemm.sizes

        def element(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
            offsets = [first + index for first, index in zip(start, at, strict=True)]
            value = ir.cast(source.buffer[_shifted(source, offsets)], fragment.dtype)
            if length % self.depth:
                _, along_k = self.as_stored(side, *offsets)
                value = ir.select(along_k < length, value, 0)
            return [ir.Store(fragment, at, value)]

        return self.ctx.parallel(fragment.shape, element, fragment.held)

    def result(self, m: ir.Expr, n: ir.Expr) -> ir.Address:
        if self.gemm.c.buffer.memory != ir.FRAGMENT:
            rows, columns, _ = self.instruction.shape
            return ir.Address(self.gemm.c.buffer, _shifted(self.gemm.c, (m * rows, n * columns)), "rw", 0)
        _, across = self.tiling.repeats
        return self.registers("c", self.gemm.c.buffer, m * across + n, "rw", self.blocks_per_call)

    def multiply(self, m: ir.Expr, n: ir.Expr, k: ir.Expr, c: ir.Address, accumulate: ir.Expr) -> ir.Block:
        """One instruction: step `k` of the repeat (`m`, `n`) of the *unit*, the threads that run it together."""
        instruction = self.instruction
        tiling = self.tiling
        units_down, units_across = tiling.units
        _, across = tiling.repeats
        rows, columns, _ = instruction.shape
        lanes = self.ctx.lanes.width
        unit = (self.ctx.warp - self.team.first // lanes) // max(1, instruction.threads // lanes)

        def operand(side: Side, repeat: ir.Expr, block: ir.Expr, first: ir.Expr, size: int) -> ir.Address | ir.Region:
            """It is a `repeat` of one loaded step, a `block` of a fragment, or `size` rows or columns in memory."""
            source = matrix_tiling.region(self.gemm, side)
            if side in self.loaded:
                return self.registers(side, self.loaded[side], repeat, "r")
            if source.buffer.memory == ir.FRAGMENT:
                return self.registers(side, source.buffer, block, "r")
            depth = tiling.depth(side)
            extents = (*source.extents[:-2], *self.as_stored(side, ir.as_expr(size), ir.as_expr(depth)))
            return ir.Region(source.buffer, _shifted(source, self.as_stored(side, first, k * depth)), extents)

        top = (m * units_down + unit // units_across % units_down) * rows
        a = operand("a", m, m * tiling.steps + k, top, rows)
        left = (unit % units_across * across + n) * columns
        b = operand("b", n, k * across + n, left, tiling.width)
        positions = None
        if self.gemm.positions:
            positions = self.registers("positions", self.gemm.positions.buffer, m * tiling.steps + k, "r")
        scales: tuple[ir.Address | ir.Region, ...] = ()
        if self.gemm.scalings:
            of_a = operand("scales_a", m, m * tiling.steps + k, top, rows)
            scales = of_a, operand("scales_b", n, n * tiling.steps + k, left, tiling.width)
        assert instruction.expand is not None
        tile = MatrixTile(instruction, self.gemm, tiling.width, a, b, c, accumulate, positions, scales)
        return tuple(instruction.expand(self.ctx, tile))

    def registers(self, side: Side, fragment: ir.Buffer, block: ir.Expr, mode: ir.Mode, count: int = 1) -> ir.Address:
        """A fragment's registers are blocks in the instruction's layout. These are `count` of them, from `block` on."""
        layout = matrix_tiling.operand(self.instruction, side).layout
        assert isinstance(layout, Layout)
        return ir.Address(fragment.registers, (block * layout.slots,), mode, layout.slots * count)


def _all_of(registers: ir.Buffer) -> ir.Address:
    return ir.Address(registers, (ir.ZERO,), "rw", registers.dims[0])


def _shifted(region: ir.Region, offsets: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    *outer, top, left = region.origin
    return (*outer, top + offsets[0], left + offsets[1])
