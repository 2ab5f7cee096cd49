"""Runs the passes, and keeps what each of them made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.passes.check import check
from tilelang_core.passes.context import Context
from tilelang_core.passes.pipeline import Pass, lower
from tilelang_core.plugin import Options, Target
from tilelang_core.plugin.targets import REFERENCE, plugin_of
from tilelang_core.report import Remark

Resources = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class RecordedLaunch:
    kernel: ir.Kernel
    ctx: Context
    passes: list[tuple[str, ir.Block]]
    figures: Mapping[str, int]
    """The toolchain's."""

    @property
    def tiles(self) -> dict[ir.Buffer, ir.Expr]:
        """The address of each on-chip buffer. The kernel has only their flat forms, which came later."""
        earliest = {(tile.name, tile.memory, start): tile for tile, start in reversed(self.ctx.addresses.items())}
        return {earliest[flat.name, flat.memory, start]: start for flat, start in self.kernel.addresses.items()}


@dataclass(frozen=True)
class Recording:
    program: ir.Program
    target: Target
    options: Options
    remarks: tuple[Remark, ...]
    launches: tuple[RecordedLaunch, ...]


def record(program: ir.Program, target: Target, options: Options, resources: Resources) -> Recording:
    if target == REFERENCE:
        return Recording(program, target, options, tuple(check(program, None, options)), ())
    attempts: dict[ir.Launch, tuple[Context, list[tuple[str, ir.Block]]]] = {}

    def observe(step: Pass, ctx: Context, body: ir.Block) -> None:
        if ctx.launch not in attempts or attempts[ctx.launch][0] is not ctx:
            attempts[ctx.launch] = ctx, []  # The attempt before this one did not fit.
        attempts[ctx.launch][1].append((getattr(step, "__name__", "a plugin's pass"), body))

    chip = plugin_of(target).require("tilelang_chip", target=target, options=options)
    lowered = lower(program, chip, options, general=False, observe=observe)
    launches = (
        RecordedLaunch(kernel, ctx, passes, resources.get(kernel.name, {}))
        for kernel, (ctx, passes) in zip(lowered.kernels, attempts.values(), strict=True)
    )
    return Recording(program, target, options, lowered.remarks, tuple(launches))
