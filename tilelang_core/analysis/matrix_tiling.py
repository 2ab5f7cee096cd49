"""How a matrix instruction, repeated by a team's threads, covers a gemm."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from tilelang_core import ir
from tilelang_core.analysis import registers
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, THREAD, Layout
from tilelang_core.plugin.chip import MatrixInstruction, MatrixOperand

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context

Side = Literal["a", "b", "c", "positions", "scales_a", "scales_b"]
"""Names an operand of a gemm."""
SIDES: tuple[Side, ...] = ("a", "b", "c")
INPUTS: tuple[Side, ...] = ("a", "b")
SCALES: tuple[Side, ...] = ("scales_a", "scales_b")
_PARTIAL_SUM_REGISTERS = 64
"""They must fit beside a result of 128 registers. With fewer, instructions are too narrow to run at full speed."""


@dataclass(frozen=True)
class Tiling:
    """The threads form a grid of units, each of which repeats the instruction down and across the result.

    A unit is the threads that one instruction needs. Units interleave down the rows, but each has one run
    of columns, so that wide instructions can cover it.
    """

    row: MatrixInstruction
    gemm: ir.Gemm
    units: tuple[int, int]
    """Down and across."""

    @property
    def repeats(self) -> tuple[int, int]:
        """How often each unit repeats the instruction, down and across."""
        rows, columns, _ = self.gemm.sizes
        m, n, _ = self.row.shape
        return math.ceil(rows / (m * self.units[0])), math.ceil(columns / (n * self.units[1]))

    @property
    def steps(self) -> int:
        """The instructions along K."""
        return math.ceil(self.gemm.sizes[2] / self.row.shape[2])

    @property
    def width(self) -> int:
        """The columns that one instruction covers."""
        n = self.row.shape[1]
        across = self.repeats[1]
        most_at_once = (self.row.max_n or n) // n
        return n * max(count for count in range(1, most_at_once + 1) if across % count == 0)

    @property
    def is_exact(self) -> bool:
        """Whether the instructions cover the gemm without padding."""
        down, across = self.repeats
        m, n, k = self.row.shape
        return self.gemm.sizes == (down * self.units[0] * m, across * self.units[1] * n, self.steps * k)

    def is_transposed(self, side: Side) -> bool:
        """Whether the gemm reads this operand transposed."""
        return {"a": self.gemm.transpose_a, "b": self.gemm.transpose_b}.get(side, False)

    def depth(self, side: Side) -> int:
        """How many of an input's elements along K one instruction takes."""
        if side in SCALES:
            assert self.row.scaling is not None
            return self.row.shape[2] // self.row.scaling.run
        if side == "positions":
            layout = operand(self.row, side).layout
            assert layout is not None
            return layout.shape[1]
        return self.row.shape[2] // (2 if side == "a" and self.row.positions else 1)

    def layout(self, side: Side, steps: int | None = None) -> Layout:
        """The registers of an operand as it is stored, transposed or not, for so many steps along K."""
        rows, columns, _ = self.gemm.sizes
        m, n, _ = self.row.shape
        k = self.depth(side)
        like = "a" if side in ("positions", "scales_a") else side
        units_down, units_across = self.units
        down, across = self.repeats
        steps = steps or self.steps
        base = operand(self.row, side).layout
        assert base is not None
        # Digits are (extent, dimension, stride). Units side by side hold replicas of A, and those in a column of B.
        units: list[tuple[int, int | None, int]] = [
            (units_across, None if like == "a" else 1, n * across),
            (units_down, None if side == "b" else 0, m),
        ]
        if side == "scales_b":
            units = [(units_across, 0, n * across), (units_down, None, 0)]
        shape, repeats = {
            "scales_b": ((columns, steps * k), [(steps, 1, k), (across, 0, n)]),
            "a": ((rows, steps * k), [(steps, 1, k), (down, 0, m * units_down)]),
            "b": ((steps * k, columns), [(across, 1, n), (steps, 0, k)]),
            "c": ((rows, columns), [(across, 1, n), (down, 0, m * units_down)]),
        }[like]
        layout = Layout.registers(shape, [*base.spec(THREAD), *units], [*base.spec(SLOT), *repeats])
        return layout.select([1, 0]) if self.is_transposed(side) else layout


@dataclass(frozen=True)
class MatrixTile:
    """One instruction. An operand is the address of its first register, or its part of a buffer in memory."""

    row: MatrixInstruction
    gemm: ir.Gemm
    n: int
    """The columns that it covers, which exceed the instruction's N only up to its `max_n`."""
    a: ir.Address | ir.Region
    b: ir.Address | ir.Region
    c: ir.Address
    """Its first register, or its first element if the instruction keeps it in a memory."""
    accumulate: ir.Expr
    """False where the old `c` is to be ignored; always true unless the instruction `overwrites`."""
    positions: ir.Address | None = None
    """For a sparse instruction."""
    scales: tuple[ir.Address | ir.Region, ...] = ()
    """For a block-scaled instruction: those of A and of B."""
    ahead: tuple[ir.Address, ...] = ()
    """On a sequential chip: runs of `count` elements, which it should fetch into the cache while it works."""


def operand(instruction: MatrixInstruction, side: Side) -> MatrixOperand:
    found: MatrixOperand = getattr(instruction, side)
    return found


def region(gemm: ir.Gemm, side: Side) -> ir.Region:
    found: ir.Region = getattr(gemm, side)
    return found


def sides(gemm: ir.Gemm) -> tuple[Side, ...]:
    """All its operands, with the accumulator last."""
    if gemm.scalings:
        return (*SCALES, *SIDES)
    return ("positions", *SIDES) if gemm.positions else SIDES


def with_region(gemm: ir.Gemm, side: Side, changed: ir.Region) -> ir.Gemm:
    changes: dict[str, Any] = {side: changed}
    return replace(gemm, **changes)


def is_in_place(instruction: MatrixInstruction, gemm: ir.Gemm, side: Side) -> bool:
    """Whether the instruction itself reads this operand from memory."""
    wanted = operand(instruction, side)
    return wanted.layout is None or (wanted.in_place and region(gemm, side).buffer.memory != ir.FRAGMENT)


def sums_in_parts(ctx: Context, instruction: MatrixInstruction, gemm: ir.Gemm) -> bool:
    """Whether threads must add up the gemm from partial sums, because the instruction's running sum loses bits."""
    waived = ctx.options.fast_float8_accumulation and ir.as_dtype(instruction.a.dtype).bits == 8
    if instruction.longest_sum is None or waived or gemm.deferred:
        return False
    return gemm.clear is not ir.TRUE or gemm.sizes[2] > instruction.longest_sum


def partial_sum_registers(ctx: Context, gemm: ir.Gemm, team: Threads) -> int:
    """How many registers a placed gemm takes for its partial sums."""
    tiling = tiling_of(ctx, gemm, team)
    instruction = tiling.row
    if instruction.c.layout is None or not sums_in_parts(ctx, instruction, gemm):
        return 0
    return instruction.c.layout.slots * tiling.width // instruction.shape[1]


def _within_registers(ctx: Context, instruction: MatrixInstruction, gemm: ir.Gemm) -> MatrixInstruction:
    """A fragment can spill, but the part of it that one instruction takes must fit a thread's share of the core."""
    if instruction.max_n is None or instruction.c.layout is None:
        return instruction
    words = instruction.c.layout.slots * ir.as_dtype(instruction.c.dtype).bits / 32
    room = registers.room_for_instruction(ctx, instruction.threads)
    if sums_in_parts(ctx, instruction, gemm):
        room = min(room, _PARTIAL_SUM_REGISTERS)
    most = max(1, int(room / words)) * instruction.shape[1]
    return instruction if most >= instruction.max_n else instruction.model_copy(update={"max_n": most})


def tile(ctx: Context, gemm: ir.Gemm, instruction: MatrixInstruction, threads: int) -> Tiling:
    """The grid of units that leaves each the least work."""
    if instruction.adapt:
        instruction = instruction.adapt(gemm)
    instruction = _within_registers(ctx, instruction, gemm)
    units = 1 if ctx.chip.engine(instruction.engine).one_thread else threads // instruction.threads
    # Units side by side would each need a replica of A's registers, and would narrow a wide instruction.
    by_rows = gemm.policy == "rows" or gemm.a.buffer.memory == ir.FRAGMENT or instruction.max_n is not None

    def cost(tiling: Tiling) -> tuple[int, ...]:
        down, across = tiling.repeats
        units_down, units_across = tiling.units
        if gemm.policy == "columns":
            tie_break = units_down
        elif by_rows:
            tie_break = units_across
        else:
            tie_break = down * instruction.shape[0] + across * instruction.shape[1]  # The operands that a unit loads.
        return down * across, tie_break, units_across

    grids = [(down, units // down) for down in range(1, units + 1) if units % down == 0]
    return min((Tiling(instruction, gemm, grid) for grid in grids), key=cost)


def tiling_of(ctx: Context, gemm: ir.Gemm, team: Threads) -> Tiling:
    """The tiling of a gemm that has been placed."""
    return tile(ctx, gemm, instruction_of(ctx, gemm), team.size)


def instruction_of(ctx: Context, gemm: ir.Gemm) -> MatrixInstruction:
    """The instruction of a gemm that has been given one."""
    chip = ctx.chip
    instructions = (
        *chip.matrix_instructions,
        *chip.sparse_instructions,
        *chip.scaled_instructions,
        *scalar_instructions(),
    )
    return next(each for each in instructions if each.name == gemm.instruction)


@functools.cache
def scalar_instructions() -> tuple[MatrixInstruction, ...]:
    """The last resort of every chip with lanes: one multiply-add in one thread."""

    def multiply_add(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
        assert isinstance(tile.a, ir.Address) and isinstance(tile.b, ir.Address)
        a, b, c = (address.buffer[address.indices] for address in (tile.a, tile.b, tile.c))
        return [ir.Store(c.buffer, c.indices, c + a * b)]

    def scalar(dtype: str) -> MatrixInstruction:
        element = Layout.replicated((1, 1), 1)
        source = MatrixOperand(dtype=dtype, memories=(ir.SHARED,), layout=element)
        result = MatrixOperand(dtype=dtype, memories=(ir.FRAGMENT,), layout=element)
        return MatrixInstruction(
            name=f"fma.{dtype}", shape=(1, 1, 1), a=source, b=source, c=result, expand=multiply_add
        )

    return tuple(scalar(dtype) for dtype in (ir.FLOAT32, ir.INT32, ir.FLOAT64, ir.INT64))
