"""Refuses the mistakes that only show in a whole launch. Whatever cannot be proven wrong is let through."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.errors import KernelError, ResourceError, UnsupportedError
from tilelang_core.ir import operations
from tilelang_core.ir.facts import Facts
from tilelang_core.passes.check.races import check_races
from tilelang_core.passes.check.threads import check_threads
from tilelang_core.passes.common.transfers import require_leaders
from tilelang_core.transforms import block_scales, held_tiles
from tilelang_core.transforms.zero_outputs import zero_unused_outputs

if TYPE_CHECKING:
    from tilelang_core.plugin.chip import Chip
    from tilelang_core.plugin.options import Options

MOST_ELEMENTS_PER_THREAD = 16384
_OPTIONAL_OPERATIONS = {each for each in vars(operations).values() if isinstance(each, ir.Operation)} - {
    *operations.HINTS
}


def check(program: ir.Program, chip: Chip | None, options: Options) -> ir.Program:
    """Raises for an invalid program. Without a chip, only the language's own rules apply.

    In the result, an output that the program leaves unused is zeroed, and without a chip no gemm has block scales.
    """
    program = zero_unused_outputs(program)
    for launch in program.launches:
        if chip is not None:
            _check_chip(launch, chip)
        if chip.lanes if chip else not launch.dialect:
            _check_sizes(launch)
        _Overruns(launch).block(launch.body)
        for stmt in ir.walk(launch.body):
            if isinstance(stmt, ir.Parallel) and options.check_races:
                check_races(stmt)
            if isinstance(stmt, ir.Parallel) and not stmt.thread_map and not launch.thread_maps:
                _check_locals(stmt)
        if not launch.dialect and launch.threads > 1:
            check_threads(launch, options.check_races)
            require_leaders(launch)
    if chip is None:
        bound = (held_tiles.bind(each, None) for each in program.launches)
        launches = (dataclasses.replace(each, body=block_scales.expand_all(each.body)) for each in bound)
        return dataclasses.replace(program, launches=tuple(launches))
    return program


def _check_chip(launch: ir.Launch, chip: Chip) -> None:
    if chip.lanes is not None:
        if launch.threads > chip.lanes.max_threads:
            cause = f"The kernel has {launch.threads} threads, but a block of {chip.name} has {chip.lanes.max_threads}."
            raise ResourceError(cause, launch.span, "Lower `threads`; T.Parallel shares any tile among fewer.")
        for axis, extent, most in zip("xyz", launch.grid, chip.lanes.max_grid, strict=True):
            if (ir.as_int(extent) or 0) > most:
                cause = f"The grid has {extent} blocks along {axis}, but {chip.name} allows {most}."
                raise ResourceError(cause, launch.span, "Make the longest extent the first, or use larger tiles.")
    needed = _OPTIONAL_OPERATIONS - {*operations.WARP_WIDE} if chip.lanes else _OPTIONAL_OPERATIONS
    for stmt in ir.walk(launch.body):
        for part in ir.parts(stmt):
            if part.dtype not in chip.dtypes and part.dtype != ir.HANDLE:
                alike = sorted(name for name in chip.dtypes if ir.as_dtype(name).kind == part.dtype.kind)
                alike = [name for name in alike if name.startswith(part.dtype[: len("float8_e4m3")])] or alike
                raise UnsupportedError(f"{chip.name} has no {part.dtype}.", stmt.span, f"Use {' or '.join(alike)}.")
        if isinstance(stmt, ir.Call) and stmt.operation in needed and not chip.has(stmt.operation):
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


def _certain_parts(roots: list[ir.Expr]) -> Iterator[ir.Expr]:
    """The expressions that are evaluated whatever the data."""
    seen: set[ir.Expr] = set()
    while roots:
        expr = roots.pop()
        if expr in seen:
            continue
        seen.add(expr)
        yield expr
        if isinstance(expr, ir.Load):
            roots += expr.indices
        elif isinstance(expr, ir.Op):
            roots += expr.args[:1] if expr.op in ("select", "and", "or") else expr.args


class _Overruns:
    """Follows the statements that are sure to run, for indices that are sure to leave an on-chip buffer."""

    def __init__(self, launch: ir.Launch) -> None:
        self.facts = Facts()
        self.doubts: dict[ir.Expr, KernelError] = {}
        """Names that are sure to be out of range at times. They may be used only under a condition."""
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

    def block(self, block: ir.Block) -> None:
        for stmt in block:
            if any(isinstance(each, ir.Jump) for each in ir.walk((stmt,))):
                return
            self.statement(stmt)
            if isinstance(stmt, ir.Let):
                self.facts.define(stmt.var, stmt.value)
            elif isinstance(stmt, ir.For | ir.Parallel):
                extents = (stmt.extent,) if isinstance(stmt, ir.For) else stmt.extents
                for var, extent in zip(ir.bound_by(stmt), extents, strict=True):
                    self.count(var, extent)
                if ir.ZERO not in extents:
                    self.block(stmt.body)

    def statement(self, stmt: ir.Stmt) -> None:
        roots = [each for name in ("value", "condition") if isinstance(each := getattr(stmt, name, None), ir.Expr)]
        evaluated = list(_certain_parts([*roots, *getattr(stmt, "indices", ())]))
        regions = [ir.Region.point(load.buffer, load.indices) for load in evaluated if isinstance(load, ir.Load)]
        if not isinstance(stmt, ir.Copy):  # a copy is clipped to both buffers
            regions += (access.region for access in stmt.operands())
        fix = "Make the buffer larger, shorten the loop, or guard the access."
        errors = [KernelError(cause, stmt.span, fix) for cause in filter(None, map(self.overrun, regions))]
        errors += (self.doubts[part] for part in evaluated if part in self.doubts)
        if errors and isinstance(stmt, ir.Let):
            self.doubts[stmt.var] = errors[0]
        elif errors:
            raise errors[0]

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
