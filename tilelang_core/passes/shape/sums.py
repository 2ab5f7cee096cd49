"""Finds the one loop in which a launch sums its products, if its iterations could run in any order and anywhere."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.errors import Span
from tilelang_core.passes.shape import axes
from tilelang_core.passes.shape.axes import Axis
from tilelang_core.prover import Prover
from tilelang_core.transforms import widen_block

_KNOWN = (ir.Let, ir.If, ir.For, ir.Parallel, ir.Copy, ir.Fill, ir.Gemm, ir.Reduce, ir.Store, ir.Atomic)
_SUM_TYPES = (ir.FLOAT32, ir.INT32, ir.FLOAT64)
"""Narrower sums round at each step, and their author may count on the order."""


@dataclass(frozen=True)
class Sum:
    launch: ir.Launch
    loop: ir.For
    path: dataflow.Path
    """The loop stands only in branches, and nothing follows those."""
    totals: tuple[ir.Buffer, ...]
    """Fragments of one shape, which start at zero, and to which each iteration only adds."""

    @property
    def gemms(self) -> list[ir.Gemm]:
        return [stmt for stmt in ir.walk(self.loop.body) if isinstance(stmt, ir.Gemm)]

    @property
    def after(self) -> ir.Block:
        block, position = self.path[-1]
        return block[position + 1 :]

    @property
    def only_multiplies(self) -> bool:
        """Whether the loop does nothing but load whole tiles as they are, and multiply them alike."""
        loads = [stmt for stmt in self.loop.body if isinstance(stmt, ir.Copy)]
        forms = {(each.sizes, each.transpose_a, each.transpose_b, each.a.buffer.dtype) for each in self.gemms}
        operands = {region.buffer for gemm in self.gemms for region in (gemm.a, gemm.b)}
        return (
            all(isinstance(stmt, ir.Let | ir.Copy | ir.Gemm) for stmt in self.loop.body)
            and len(forms) == 1
            and all(gemm.c.buffer in self.totals for gemm in self.gemms)
            and operands == {load.dst.buffer for load in loads}
            and all((load.src.buffer.memory, load.dst.buffer.memory) == (ir.GLOBAL, ir.SHARED) for load in loads)
            and all(load.src.buffer.dtype == load.dst.buffer.dtype for load in loads)
        )

    def with_tail(self, *statements: ir.Stmt) -> ir.Block:
        """The launch's body, with these in place of the loop and all that follows it."""
        result = statements
        for depth, (block, position) in reversed(list(enumerate(self.path))):
            if depth < len(self.path) - 1:
                result = (dataclasses.replace(block[position], then=result),)  # type: ignore[call-arg]
            result = (*block[:position], *result)
        return result

    def grid_axis(self, prover: Prover, dim: int) -> Axis | None:
        """The axis of the grid along which that dimension of the totals may be recut."""
        return grid_axis(prover, self.launch, (self.totals[0], dim))

    def depth_axis(self, prover: Prover) -> Axis | None:
        gemm = self.gemms[0]
        along = (gemm.a.buffer, 0 if gemm.transpose_a else 1)
        return axes.find(prover, self.loop.body, self.loop.var, self.loop.extent, along)


class Obstacle(NamedTuple):
    """Why a launch has no such loop, and what would give it one."""

    span: Span | None
    text: str


def grid_axis(prover: Prover, launch: ir.Launch, dimension: axes.Dimension) -> Axis | None:
    used = ir.vars_in(*ir.walk(launch.body))
    for block, count in zip(launch.blocks, launch.grid, strict=True):
        axis = axes.find(prover, launch.body, block, count, dimension) if block in used else None
        if axis:
            return axis
    return None


def find(prover: Prover, launch: ir.Launch) -> Sum | None:
    """Needs a normalised body."""
    found = examine(prover, launch)
    return found if isinstance(found, Sum) else None


def examine(prover: Prover, launch: ir.Launch) -> Sum | Obstacle:
    if not _is_plain(launch):
        uses = (stmt.span for stmt in ir.walk(launch.body) if launch.thread in ir.vars_in(stmt))
        text = "the kernel sees its threads or its tiles' memory; use only whole tiles, T.Parallel and tile operations"
        return Obstacle(next(uses, None), text)
    located = [(stmt, path) for stmt, path in dataflow.paths(launch.body) if isinstance(stmt, ir.For)]
    loops = [(loop, path) for loop, path in located if dataflow.contains(loop.body, ir.Gemm)]
    if len(loops) != 1:
        return Obstacle(None, "its gemms must stand in one loop, with no other round it")
    loop, path = loops[0]
    for block, position in path[:-1]:
        branch = block[position]
        if not isinstance(branch, ir.If) or branch.otherwise or block[position + 1 :]:
            return Obstacle(branch.span, "the loop stands in a branch that has an `else`, or that other work follows")
    before = tuple(stmt for block, position in path for stmt in block[:position])
    after = path[-1][0][path[-1][1] + 1 :]
    if loop.var.dtype != ir.INT32 or dataflow.contains((*before, *after), ir.Gemm):
        return Obstacle(loop.span, "the loop must count in int32, and hold all of the kernel's gemms")
    if dataflow.depends_on(loop.extent, ir.writes(loop.body)):
        # A part works out its first step from the extent, in each iteration.
        return Obstacle(loop.span, "the loop changes what its extent is read from")

    # Other blocks will repeat what comes first, so it must change no tensor, nor see one that is changed.
    tensors_written = {buffer for buffer in ir.writes(launch.body) if buffer.memory == ir.GLOBAL}
    early = [stmt for stmt in (*before, loop) if tensors_written & ir.touches([stmt])]
    early += [branch for branch in dataflow.enclosing(path) if dataflow.depends_on(branch, tensors_written)]
    if early:
        return Obstacle(early[0].span, "this uses a tensor that the kernel writes; do that after the loop")

    totals = []
    for buffer in (each for each in ir.buffers_in(loop.body) if each in ir.writes(loop.body)):
        if is_only_added_to(prover, loop, buffer) and (_is_zero_after(before, buffer) or _clears(loop, buffer)):
            totals.append(buffer)
        elif dataflow.is_live_after(path, buffer) or not _starts_afresh(before, loop, buffer):
            return Obstacle(loop.span, _why_carried(prover, loop, buffer))
    if len({total.shape for total in totals}) != 1:
        return Obstacle(loop.span, "the loop's sums must all have one shape")
    return Sum(launch, loop, path, tuple(totals))


def _why_carried(prover: Prover, loop: ir.For, buffer: ir.Buffer) -> str:
    if is_only_added_to(prover, loop, buffer):
        return f"{buffer.name} does not start at zero; clear it, and add its first value after the loop"
    is_result = any(isinstance(stmt, ir.Gemm) and stmt.c.buffer is buffer for stmt in ir.walk(loop.body))
    if is_result and buffer.dtype not in _SUM_TYPES:
        return f"{buffer.name} is {buffer.dtype}, which rounds at each step; sum in 32 bits"
    return f"each step needs {buffer.name} from the one before; split the loop in the grid yourself"


def _is_plain(launch: ir.Launch) -> bool:
    """Whether it holds only what is understood here, and nothing that shows its threads or its memory's layout."""
    if launch.cluster > 1 or launch.dialect or launch.safe_values or widen_block.sees_threads(launch):
        return False
    in_loops = dataflow.in_parallel_loops(launch.body)
    for stmt in ir.walk(launch.body):
        if not isinstance(stmt, _KNOWN) or (isinstance(stmt, ir.Atomic) and stmt.order != "relaxed"):
            return False
        if isinstance(stmt, ir.Store) and stmt not in in_loops and stmt.buffer.memory != ir.LOCAL:
            return False
        if isinstance(stmt, ir.Gemm) and not _is_plain_gemm(stmt):
            return False
    buffers = ir.buffers_in(launch.body)
    if any(buffer.pointer is not None or buffer.safe_value is not None for buffer in buffers):
        return False
    on_chip = [buffer for buffer in buffers if buffer.memory != ir.GLOBAL]
    is_fixed = all(ir.is_constant(each.shape) and not each.strides and not each.layout for each in on_chip)
    return is_fixed and dataflow.plain_buffers(launch.body).isdisjoint(on_chip)


def _is_plain_gemm(gemm: ir.Gemm) -> bool:
    """Three whole matrices, and no positions or scales."""
    regions = {region for region, _ in gemm.operands()}
    is_whole = all(region.is_whole and len(region.extents) == 2 for region in regions)
    return is_whole and regions == {gemm.a, gemm.b, gemm.c} and not gemm.deferred


def is_only_added_to(prover: Prover, loop: ir.For, buffer: ir.Buffer) -> bool:
    if buffer.memory != ir.FRAGMENT or len(buffer.shape) != 2 or buffer.dtype not in _SUM_TYPES:
        return False
    for stmt in ir.walk(loop.body):
        if all(region.buffer is not buffer for region, _ in ir.own_accesses(stmt)):
            continue
        match stmt:
            case ir.Gemm(a, b, c, clear=clear) if c.buffer is buffer and buffer not in (a.buffer, b.buffer):
                if clear is not ir.FALSE and not (_clears(loop, buffer) and prover.bounds(loop.extent)[0] > 0):
                    return False
            case ir.Store(target, at, ir.Op("add", terms)) if target is buffer and buffer[at] in terms:
                rest = list(terms)
                rest.remove(buffer[at])
                if any(load.buffer is buffer for load in ir.loads_in(rest, at)):
                    return False
            case _:
                return False
    return True


def _clears(loop: ir.For, buffer: ir.Buffer) -> bool:
    """Whether the loop's first use is a gemm that overwrites it in the first iteration, and no other gemm clears it."""
    clearing = [
        s for s in ir.walk(loop.body) if isinstance(s, ir.Gemm) and s.c.buffer is buffer and s.clear is not ir.FALSE
    ]
    first = next(stmt for stmt in loop.body if buffer in ir.touches([stmt]))
    return clearing == [first] and clearing[0].clear is ir.equal(loop.var, 0)


def _is_zero_after(block: ir.Block, buffer: ir.Buffer) -> bool:
    """For a fragment, given that it is zero before."""
    last = next((stmt for stmt in reversed(block) if buffer in ir.writes([stmt])), None)
    return last is None or (isinstance(last, ir.Fill) and last.dst.is_whole and last.value is ir.Const(0, buffer.dtype))


def _starts_afresh(before: ir.Block, loop: ir.For, buffer: ir.Buffer) -> bool:
    """Whether no iteration can tell what the earlier ones did to it."""
    if not dataflow.needs_old_value(loop.body, buffer):
        return True
    return buffer.memory == ir.FRAGMENT and _is_zero_after(before, buffer) and _is_zero_after(loop.body, buffer)
