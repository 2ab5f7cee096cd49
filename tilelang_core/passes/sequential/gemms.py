"""Covers each gemm with a matrix instruction that keeps a block of the result in registers for the whole of K.

B is packed one panel of columns at a time, which stays in the nearest cache while every strip of A passes by:

    gemm(a, b, c)      ->      for panel in serial(N // width):
                                   for k, j in parallel(K, width): packed[k, j] = b[k, panel * width + j]
                                   for strip in serial(M // height):
                                       multiply(a[strip * height :, :], packed, &c[strip * height, panel * width])

An A or C that the instruction cannot use where it is goes through a tile of the instruction's type. A product of a few
rows uses each element of B about once, so it reads B as it lies, without the instruction. Either way, the tiles of the
loop's next iteration are fetched into the cache meanwhile, a little during each piece of work.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from tilelang_core import ir
from tilelang_core.analysis import addressing
from tilelang_core.analysis.matrix_tiling import MatrixTile
from tilelang_core.errors import UnsupportedError
from tilelang_core.passes.context import Context
from tilelang_core.passes.sequential.operands import Feeds, feeds_of
from tilelang_core.plugin.chip import MatrixInstruction

FEW_ROWS = 4
STREAMS = 8
"""The rows of B that a product of a few rows reads side by side. That keeps more loads under way."""
_MOST_AHEAD = 256 << 10
"""Of a larger tile, a product of a few rows would push what it has fetched out of the cache before using it."""
_MOST_RUNS = 8
"""An instruction keeps the address of each in a register."""
_LINE_BYTES = 64

_Element = Callable[[ir.Expr, ir.Expr], ir.Expr]
"""B's, for a depth and a column."""


def block_gemms(ctx: Context, body: ir.Block) -> ir.Block:
    replacements: dict[ir.Stmt, ir.Block] = {}
    for gemm, feeds in feeds_of(body).items():
        assert isinstance(gemm, ir.Gemm)
        instruction = _instruction_for(ctx, gemm)
        feeds = _worth_skipping(gemm, feeds, ir.as_dtype(instruction.c.dtype))
        replacements[gemm] = tuple(_expand(ctx, gemm, instruction, feeds))
        replacements |= dict.fromkeys(filter(None, (feeds.a, feeds.b)), ())
    return ir.replace_statements(body, replacements)


def _is_usable(region: ir.Region, dtype: ir.DType) -> bool:
    buffer = region.buffer
    return buffer.dtype == dtype and buffer.memory != ir.GLOBAL and ir.is_constant(buffer.steps)


def _worth_skipping(gemm: ir.Gemm, feeds: Feeds, dtype: ir.DType) -> Feeds:
    a, b = feeds.a, feeds.b
    if a and not (_is_usable(a.src, dtype) and a.dst.buffer.dtype == dtype and a.src.extents == a.dst.extents):
        a = None
    if gemm.transpose_b and gemm.sizes[0] > FEW_ROWS:
        b = None  # A tile is transposed in blocks, which a tensor's edge would cut.
    ahead = sum(math.prod(ir.as_ints(region.shape)) * region.buffer.dtype.bytes for region in feeds.upcoming)
    return Feeds(a, b, () if gemm.sizes[0] <= FEW_ROWS and ahead > _MOST_AHEAD else feeds.upcoming)


def _expand(ctx: Context, gemm: ir.Gemm, instruction: MatrixInstruction, feeds: Feeds) -> list[ir.Stmt]:
    dtype = ir.as_dtype(instruction.c.dtype)

    def tile_for(region: ir.Region) -> ir.Region:
        return ir.Region.whole(ctx.temporary(f"{region.buffer.name}_wide", region.extents[-2:], dtype, ir.SHARED))

    def element_of_b(depth: ir.Expr, column: ir.Expr) -> ir.Expr:
        at = (_part(gemm.b, column, depth) if gemm.transpose_b else _part(gemm.b, depth, column)).origin
        value: ir.Expr = gemm.b.buffer[at]
        if copy := feeds.b:
            value = copy.src.buffer[copy.src.at(at[axis] for axis in copy.dst.axes)]
        return ir.cast(ir.cast(value, gemm.b.buffer.dtype), dtype)

    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    a = feeds.a.src if feeds.a else gemm.a
    if not _is_usable(a, dtype):
        a = tile_for(a)
        before.append(ir.Copy(gemm.a, a))
    c = gemm.c
    overlaps_input = c.buffer.storage in (gemm.a.buffer.storage, gemm.b.buffer.storage)
    if not _is_usable(c, dtype) or c.buffer.steps[-1] is not ir.ONE or overlaps_input:
        c = tile_for(c)
        before += ir.when(ir.negate(gemm.clear), [ir.Copy(gemm.c, c)])
        after.append(ir.Copy(c, gemm.c))
    accumulate = ir.Var("accumulate", ir.BOOL)
    product = _Product(ctx, dataclasses.replace(gemm, a=a, c=c), element_of_b, accumulate, feeds.upcoming)
    if gemm.sizes[0] > FEW_ROWS:
        ctx.remark("instruction.gemm", f"gemm uses {instruction.name}", gemm.span, instruction=instruction.name)
        work = product.in_panels(instruction)
    else:
        ctx.remark("instruction.few_rows", "gemm has few rows, so it reads B as it lies", gemm.span)
        work = product.by_columns() if gemm.transpose_b else product.by_rows()
    return [ir.Let(accumulate, ir.negate(gemm.clear)), *before, *work, *after]


def _instruction_for(ctx: Context, gemm: ir.Gemm) -> MatrixInstruction:
    """The first that is wide enough. Integers wrap alike at any greater width."""
    a, b, c = (region.buffer.dtype for region in (gemm.a, gemm.b, gemm.c))
    is_float = a.is_float or b.is_float or c.is_float
    for instruction in ctx.chip.matrix_instructions:
        dtype = ir.as_dtype(instruction.c.dtype)
        if dtype.is_float == is_float and dtype.bits >= max(a.bits, b.bits, c.bits):
            return instruction
    raise UnsupportedError(f"{ctx.chip.name} cannot multiply {a} × {b} into {c}", gemm.span)


@dataclasses.dataclass(frozen=True)
class _Product:
    """A gemm whose A and C have the type in which it multiplies."""

    ctx: Context
    gemm: ir.Gemm
    b: _Element
    accumulate: ir.Expr
    upcoming: tuple[ir.Region, ...]

    def a(self, row: ir.Expr, depth: ir.Expr) -> ir.Expr:
        a = self.gemm.a
        return a.buffer[(_part(a, depth, row) if self.gemm.transpose_a else _part(a, row, depth)).origin]

    def c(self, row: ir.Expr, column: ir.Expr) -> ir.Load:
        return self.gemm.c.buffer[_part(self.gemm.c, row, column).origin]

    def in_panels(self, instruction: MatrixInstruction) -> ir.Block:
        ctx, gemm = self.ctx, self.gemm
        m, n, k = gemm.sizes
        most_rows, most_columns, _ = instruction.shape
        strips, panels = math.ceil(m / most_rows), math.ceil(n / most_columns)

        def panel(number: ir.Expr, width: int) -> ir.Block:
            left = number * most_columns
            packed = ctx.temporary("panel", (k, width), gemm.c.buffer.dtype, ir.SHARED)

            def strip(within: ir.Expr, height: int) -> ir.Block:
                assert instruction.expand is not None
                a, top = gemm.a, within * most_rows
                rows = _part(a, ir.ZERO, top, (k, height)) if gemm.transpose_a else _part(a, top, ir.ZERO, (height, k))
                result = ir.Address(gemm.c.buffer, self.c(top, left).indices)
                tile = MatrixTile(instruction, gemm, width, rows, ir.Region.whole(packed), result, self.accumulate)
                piece = number * strips + within, panels * strips
                if runs := self.runs_ahead(*piece):
                    return tuple(instruction.expand(ctx, dataclasses.replace(tile, ahead=runs)))
                return *self.prefetches(*piece), *instruction.expand(ctx, tile)

            pack = ctx.parallel((k, width), lambda at: [ir.Store(packed, at, self.b(at[0], left + at[1]))])
            return pack, *_in_steps(ctx, "strip", m, most_rows, strip)

        return _in_steps(ctx, "panel", n, most_columns, panel)

    def by_rows(self) -> ir.Block:
        """Adds multiples of B's rows to the result's."""
        m, n, k = self.gemm.sizes

        def add_rows(number: ir.Expr, count: int) -> ir.Block:
            def add(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
                old = self.c(*at)
                total: ir.Expr = old
                for depth in (number * STREAMS + step for step in range(count)):
                    total = total + self.a(at[0], depth) * self.b(depth, at[1])
                return [ir.Store(old.buffer, old.indices, total)]

            return *self.prefetches(number, math.ceil(k / STREAMS)), self.ctx.parallel((m, n), add)

        return *self.clearing(), *_in_steps(self.ctx, "step", k, STREAMS, add_rows)

    def by_columns(self) -> ir.Block:
        """B is transposed, so each element of the result is a sum along a row of it."""
        m, n, k = self.gemm.sizes

        def sum_columns(number: ir.Expr, count: int) -> ir.Block:
            def add(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
                columns = [number * STREAMS + step for step in range(count)]
                terms = {self.c(at[0], column): self.a(*at) * self.b(at[1], column) for column in columns}
                return [ir.Accumulate(total.buffer, total.indices, term, "add") for total, term in terms.items()]

            return *self.prefetches(number, math.ceil(n / STREAMS)), self.ctx.parallel((m, k), add)

        return *self.clearing(), *_in_steps(self.ctx, "columns", n, STREAMS, sum_columns)

    def clearing(self) -> ir.Block:
        return ir.when(ir.negate(self.accumulate), [ir.Fill(self.gemm.c, ir.Const(0, self.gemm.c.buffer.dtype))])

    def runs_ahead(self, piece: ir.Expr, pieces: int) -> tuple[ir.Address, ...]:
        """The same share as `prefetches`, if it is of so few rows that an instruction can spread it over its steps."""
        runs: list[ir.Address] = []
        for region in self.upcoming:
            *outer, length = ir.as_ints(region.shape)
            share = math.ceil(math.prod(outer) / pieces)
            if len(runs) + share > _MOST_RUNS:
                return ()
            for row in range(share):
                number = ir.minimum(piece * share + row, math.prod(outer) - 1)
                at = region.at((*(ir.unflatten(number, ir.as_exprs(outer)) if outer else ()), ir.ZERO))
                # Beyond an edge, it fetches again what is there already.
                inside = (ir.minimum(index, extent - 1) for index, extent in zip(at, region.buffer.shape, strict=True))
                runs.append(ir.Address(region.buffer, tuple(inside), "r", length))
        return tuple(runs)

    def prefetches(self, piece: ir.Expr, pieces: int) -> ir.Block:
        """This piece's share of the rows that the next iteration reads."""
        ctx, operation = self.ctx, self.ctx.lanes.prefetch
        if operation is None:
            return ()
        result: list[ir.Stmt] = []
        for region in self.upcoming:
            *outer, length = ir.as_ints(region.shape)
            rows, per_line = math.prod(outer), _LINE_BYTES * 8 // region.buffer.dtype.bits
            share, lines = math.ceil(rows / pieces), math.ceil(length / per_line)
            within, line = ctx.index("row", share), ctx.index("line", lines)
            row = piece * share + within
            row_at = ir.unflatten(row, ir.as_exprs(outer)) if outer else ()
            address = ir.Address(region.buffer, region.at((*row_at, line * per_line)), "r")
            exists = addressing.in_bounds(ctx, region.buffer, address.indices)
            whole_row = ir.For(line, ir.as_expr(lines), ir.when(exists, [ir.Call(operation, (address,))]))
            result.append(ir.For(within, ir.as_expr(share), ir.when(row < rows, [whole_row])))
        return tuple(result)


def _part(matrix: ir.Region, row: ir.Expr, column: ir.Expr, extents: tuple[int, int] = (1, 1)) -> ir.Region:
    *outer, top, left = matrix.origin
    return ir.Region(matrix.buffer, (*outer, top + row, left + column), (*matrix.extents[:-2], *ir.as_exprs(extents)))


def _in_steps(ctx: Context, name: str, total: int, step: int, body: Callable[[ir.Expr, int], ir.Block]) -> ir.Block:
    """`body(number, length)` for each whole step, and for the rest."""
    count, rest = divmod(total, step)
    var = ctx.index(name, count)
    steps: list[ir.Stmt] = []
    if count:
        steps.append(ir.For(var, ir.as_expr(count), body(var, step)))
    if rest:
        steps += body(ir.as_expr(count), rest)
    return tuple(steps)
