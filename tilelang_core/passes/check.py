"""Refuses the mistakes that only show in a whole launch. Whatever cannot be proven wrong is let through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.errors import KernelError, ResourceError, UnsupportedError
from tilelang_core.ir import operations
from tilelang_core.ir.facts import Facts
from tilelang_core.passes.check_races import check_races
from tilelang_core.report import Remark

if TYPE_CHECKING:
    from tilelang_core.plugin.chip import Chip
    from tilelang_core.plugin.options import Options

MOST_ELEMENTS_PER_THREAD = 16384
_OPTIONAL_OPERATIONS = {each for each in vars(operations).values() if isinstance(each, ir.Operation)} - {
    *operations.HINTS
}


def check(program: ir.Program, chip: Chip | None, options: Options) -> list[Remark]:
    """Raises for an invalid program, and returns warnings. Without a chip, only the language's own rules apply."""
    warnings = list(_check_outputs(program))
    for launch in program.launches:
        if chip is not None:
            _check_chip(launch, chip)
        if chip.lanes if chip else not launch.dialect:
            _check_sizes(launch)
        warnings += _Overruns(launch).block(launch.body)
        for stmt in ir.walk(launch.body):
            if isinstance(stmt, ir.Parallel) and options.check_races:
                check_races(stmt)
            if isinstance(stmt, ir.Parallel) and not stmt.thread_map and not launch.thread_maps:
                _check_locals(stmt)
    return warnings


def _check_outputs(program: ir.Program) -> Iterator[Remark]:
    body = [stmt for launch in program.launches for stmt in launch.body]
    written = ir.writes(body)
    for output in program.outputs:
        if output in written:
            continue
        cause, span = f"The output {output.name} is never written, so it holds garbage.", output.span or program.span
        # Libraries keep one signature for all settings, some of which leave an output unused.
        if output not in program.mentioned or output in ir.reads(body) or written.isdisjoint(program.outputs):
            raise KernelError(cause, span, "Store the result in it, or check out_idx.")
        yield Remark("warning", cause, span)


def _check_chip(launch: ir.Launch, chip: Chip) -> None:
    if chip.lanes is not None:
        if launch.threads > chip.lanes.max_threads:
            cause = f"The kernel has {launch.threads} threads, but a block of {chip.name} has {chip.lanes.max_threads}."
            raise ResourceError(cause, launch.span, "Lower `threads`; T.Parallel shares any tile among fewer.")
        for axis, extent, most in zip("xyz", launch.grid, chip.lanes.max_grid, strict=True):
            if (ir.as_int(extent) or 0) > most:
                cause = f"The grid has {extent} blocks along {axis}, but {chip.name} allows {most}."
                raise ResourceError(cause, launch.span, "Make the longest extent the first, or use larger tiles.")
    for stmt in ir.walk(launch.body):
        for part in ir.parts(stmt):
            if part.dtype not in chip.dtypes and part.dtype != ir.HANDLE:
                alike = sorted(name for name in chip.dtypes if ir.as_dtype(name).kind == part.dtype.kind)
                alike = [name for name in alike if name.startswith(part.dtype[: len("float8_e4m3")])] or alike
                raise UnsupportedError(f"{chip.name} has no {part.dtype}.", stmt.span, f"Use {' or '.join(alike)}.")
        optional = isinstance(stmt, ir.Call) and stmt.operation in _OPTIONAL_OPERATIONS
        if isinstance(stmt, ir.Call) and optional and stmt.operation.name not in chip.operations:
            cause = f"{chip.name} does not have the thread-level operation `{stmt.operation.name}`."
            raise UnsupportedError(cause, stmt.span, "Say it with tile operations and T.Parallel, or change target.")


def _check_sizes(launch: ir.Launch) -> None:
    for buffer in ir.buffers_in(launch.body):
        holders = {ir.FRAGMENT: launch.threads, ir.LOCAL: 1}.get(buffer.memory)
        if holders and (each := math.ceil(math.prod(buffer.dims) / holders)) > MOST_ELEMENTS_PER_THREAD:
            cause = f"{buffer.name} gives each thread {each} elements, and the limit is {MOST_ELEMENTS_PER_THREAD}."
            raise ResourceError(cause, buffer.span, "Loop over smaller tiles, or use more threads.")


def _check_locals(loop: ir.Parallel) -> None:
    for stmt in ir.walk(loop.body):
        for region, writes in ir.own_accesses(stmt):
            if writes and region.buffer.memory == ir.LOCAL and ir.vars_in(region.origin) & set(loop.vars):
                raise KernelError(
                    f"Each thread has its own {region.buffer.name}, and runs only some iterations of T.Parallel, "
                    "so the rest of its elements would not be written.",
                    stmt.span,
                    "Allocate it with T.alloc_fragment, or make the loop T.serial.",
                )


def _certain_loads(roots: list[ir.Expr]) -> Iterator[ir.Load]:
    """The loads that are evaluated whatever the data."""
    seen: set[ir.Expr] = set()
    while roots:
        expr = roots.pop()
        if expr in seen:
            continue
        seen.add(expr)
        if isinstance(expr, ir.Load):
            yield expr
            roots += expr.indices
        elif isinstance(expr, ir.Op):
            roots += expr.args[:1] if expr.op in ("select", "and", "or") else expr.args


class _Overruns:
    """Follows the statements that are sure to run, for indices that are sure to leave an on-chip buffer."""

    def __init__(self, launch: ir.Launch) -> None:
        self.facts = Facts()
        self.exhaustive: set[ir.Expr] = set()
        """Variables that take every value of their range, whatever the others do."""
        for var, extent in zip(
            (launch.thread, *launch.blocks), (ir.as_expr(launch.threads), *launch.grid), strict=True
        ):
            self.count(var, extent)

    def count(self, var: ir.Var, extent: ir.Expr) -> None:
        self.facts.count(var, extent)
        if isinstance(extent, ir.Const):
            self.exhaustive.add(var)

    def block(self, block: ir.Block) -> Iterator[Remark]:
        for stmt in block:
            if any(isinstance(each, ir.Jump) for each in ir.walk((stmt,))):
                return
            yield from self.statement(stmt)
            if isinstance(stmt, ir.Let):
                self.facts.define(stmt.var, stmt.value)
            elif isinstance(stmt, ir.For | ir.Parallel):
                extents = (stmt.extent,) if isinstance(stmt, ir.For) else stmt.extents
                for var, extent in zip(ir.bound_by(stmt), extents, strict=True):
                    self.count(var, extent)
                if ir.ZERO not in extents:
                    yield from self.block(stmt.body)

    def statement(self, stmt: ir.Stmt) -> Iterator[Remark]:
        roots = [each for name in ("value", "condition") if isinstance(each := getattr(stmt, name, None), ir.Expr)]
        regions = [ir.Region.point(load.buffer, load.indices) for load in _certain_loads(roots)]
        if not isinstance(stmt, ir.Copy):  # a copy is clipped to both buffers
            regions += (access.region for access in stmt.operands())
        for cause in filter(None, map(self.overrun, regions)):
            if not isinstance(stmt, ir.Let):
                raise KernelError(cause, stmt.span, "Make the buffer larger, shorten the loop, or guard the access.")
            # The name may only be used where the index is in range.
            yield Remark("warning", f"{cause} What is read there is garbage.", stmt.span)

    def overrun(self, region: ir.Region) -> str | None:
        buffer = region.buffer
        if buffer.memory == ir.GLOBAL:
            return None
        for axis, (start, extent, size) in enumerate(zip(region.origin, region.extents, buffer.shape, strict=True)):
            count, limit, terms = ir.as_int(extent), ir.as_int(size), self.facts.polynomial(start)
            if not count or limit is None or any(len(term) > 1 or not self.exhaustive >= {*term} for term in terms):
                continue
            low, high = self.facts.span(terms)
            if low < 0 or high + count > limit:
                reached = int(low if low < 0 else high + count - 1)
                return f"Index {axis} of {buffer.name} reaches {reached}, but its shape is {list(buffer.shape)}."
        return None
