"""Runs the passes, and keeps what each of them made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.passes.check.limits import check
from tilelang_core.passes.context import Context, Pass
from tilelang_core.passes.driver import lower
from tilelang_core.passes.result import Guards
from tilelang_core.passes.strategies import strategy_of
from tilelang_core.plugin import Options, Target
from tilelang_core.plugin.targets import REFERENCE, plugin_of
from tilelang_core.report import Remark

Resources = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class RecordedLaunch:
    kernel: ir.Kernel
    ctx: Context
    passes: list[tuple[str, ir.Block]]
    before_lowering: ir.Block
    """The body while it still has its fragments and parallel loops, with their layouts."""
    figures: Mapping[str, int]
    """The toolchain's."""

    @property
    def has_threads(self) -> bool:
        """Whether the chip itself runs the block's threads side by side."""
        return self.ctx.chip.lanes is not None and not self.ctx.lanes.sequential

    @property
    def tiles(self) -> dict[ir.Buffer, ir.Expr]:
        """The address of each on-chip buffer. The kernel has only their flat forms, which came later."""
        addresses = list(self.ctx.launch.allocation.addresses.items())
        earliest = {(tile.name, tile.memory, start): tile for tile, start in reversed(addresses)}
        return {
            earliest.get((flat.name, flat.memory, start), flat): start for flat, start in self.kernel.addresses.items()
        }


@dataclass(frozen=True)
class Recording:
    program: ir.Program
    target: Target
    options: Options
    remarks: tuple[Remark, ...]
    launches: tuple[RecordedLaunch, ...]
    guards: Guards


def record(program: ir.Program, target: Target, options: Options, resources: Resources) -> Recording:
    if target == REFERENCE:
        return Recording(check(program, None, options), target, options, (), (), Guards())
    # Each attempt to fit a launch has variables of its own, and the kernel gets those of the one that did.
    attempts: dict[ir.Var, tuple[Context, list[tuple[str, ir.Block]]]] = {}

    before_lowering: dict[ir.Var, ir.Block] = {}

    def observe(step: Pass, ctx: Context) -> None:
        _, passes = attempts.get(ctx.grid_size, (ctx, []))
        attempts[ctx.grid_size] = ctx, passes
        if step is strategy_of(ctx.chip, ctx.launch).passes["lower"][0]:
            before_lowering[ctx.grid_size] = passes[-1][1]
        passes.append((getattr(step, "__name__", "a plugin's pass"), ctx.launch.body))

    chip = plugin_of(target).require("tilelang_chip", target=target, options=options)
    lowered = lower(program, chip, options, general=False, observe=observe)
    launches = (
        RecordedLaunch(
            kernel, *attempts[kernel.grid_size], before_lowering[kernel.grid_size], resources.get(kernel.name, {})
        )
        for kernel in lowered.kernels
    )
    return Recording(program, target, options, lowered.remarks, tuple(launches), lowered.guards)
