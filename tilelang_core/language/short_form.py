"""The short form: a function with no `T.Kernel`, whose grid is the smallest that covers what it writes."""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.errors import KernelError
from tilelang_core.language.kernel import Launcher
from tilelang_core.language.trace import Trace
from tilelang_core.language.values import Value


class ImplicitLaunch:
    """Opens a launch when the body first needs one, unless a macro has brought its own."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        # The grid is unknown until the end; meanwhile it must not look small.
        self.launcher = Launcher([int(ir.INT32.largest)] * 3)
        self.launcher.launch.span = trace.span
        self.names = {block.name: Value(block) for block in self.launcher.launch.blocks}
        trace.implicit_launch = self.launcher.__enter__

    def close(self) -> None:
        if self.trace.launch is not self.launcher.launch:
            return
        self.launcher.__exit__(None)
        launch = self.trace.launches.pop()
        grid = tuple(self._extent(launch, block) for block in launch.blocks)
        self.trace.launches.append(dataclasses.replace(launch, grid=grid))

    def _extent(self, launch: ir.Launch, block: ir.Var) -> ir.Expr:
        if block not in ir.vars_in(*ir.walk(launch.body)):
            return ir.ONE
        counts = [
            count
            for region, writes in ir.accesses(launch.body)
            if writes and region.buffer.memory == ir.GLOBAL
            for start, extent, size in zip(region.origin, region.extents, region.buffer.shape, strict=True)
            if (count := self._covering(launch, block, start + extent, size)) is not None
        ]
        if not counts:
            raise KernelError(
                f"The number of blocks along `{block.name}` cannot be derived, "
                f"since no tensor is written at an index like `{block.name} * tile + i`.",
                launch.span,
                "Put the body in `with T.Kernel(blocks_x, blocks_y) as (bx, by):`.",
            )
        result = counts[0]
        for count in dict.fromkeys(counts[1:]):
            result = result if count is result else ir.binary("max", result, count)
        return result

    def _narrowed(self, launch: ir.Launch, block: ir.Var) -> set[ir.Var]:
        """The variables that a condition limits in every block alike, so that a block may write less than its span."""
        inlined = self.trace.facts.inlined
        conditions = [inlined(stmt.condition) for stmt in ir.walk(launch.body) if isinstance(stmt, ir.If)]
        tests = (part for part in ir.parts(*conditions) if isinstance(part, ir.Op) and part.op in ir.COMPARISONS)
        return {var for test in tests if block not in (found := ir.vars_in(test)) for var in found}

    def _covering(self, launch: ir.Launch, block: ir.Var, end: ir.Expr, size: ir.Expr) -> ir.Expr | None:
        """How many blocks it takes for `end`, the index after the last that one writes, to reach `size`."""
        facts = self.trace.facts
        rest = dict(facts.polynomial(end))
        step = rest.pop((block,), 0)
        others = ir.vars_in([facts.inlined(factor) for term in rest for factor in term])
        nearest, reach = facts.span(rest)
        if others & self._narrowed(launch, block):
            reach = min(reach, nearest + step - 1)
        if step <= 0 or others & set(launch.blocks) or math.isinf(reach):
            return None
        return ir.binary("max", ir.ceildiv(size - int(reach), step), 0) + 1
