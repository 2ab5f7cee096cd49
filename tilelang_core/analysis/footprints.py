"""What a statement touches, in the detail that tells whether two statements need synchronising.

Two questions are asked of a pair of footprints. `conflict`: may they touch the same bytes, one of them writing? That
compares addresses, ring slots and index ranges. `between_threads`: may two different threads be involved? For an
on-chip tile, that compares tables of the thread that touches each element. A global tensor is too large for those, so
there it compares the loops' layouts and indices.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow, ownership
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.ir import explicit
from tilelang_core.layout import Layout, tables

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context

_NOBODY = -1
_SEVERAL = -2
"""In a table of owners, these stand in place of a thread's number."""
_SHIFTING = object()
"""The pattern of an access that may come back to an element with another thread, in a later iteration of a loop."""
_POSITION = ir.Buffer("position", (ir.ONE,), ir.INT32, ir.LOCAL)
"""Its elements stand for a loop's variables, when the accesses of two loops are compared."""
_PRIVATE = (ir.LOCAL, ir.FRAGMENT)


@dataclass(frozen=True, slots=True)
class Footprint:
    """One access of a statement to one buffer."""

    buffer: ir.Buffer
    writes: bool
    engine: str
    box: tuple[tuple[float, float], ...] = ()
    """The least and greatest index along each dimension, where known."""
    ahead: int = 0
    """Which slot of its ring, counted from the current one."""
    atomic: str = ""
    """The kind of atomic update. Those of one kind may come in any order."""
    owners: bytes | None = None
    """For each element, the one thread that touches it, `_NOBODY` or `_SEVERAL`."""
    pattern: object = None
    """Equal for two accesses, without `owners`, in which each element is touched by one and the same thread."""
    accumulates: bool = False
    """It is a gemm's use of its accumulator."""
    stmt: ir.Stmt | None = field(default=None, compare=False)
    role: Threads | None = None
    """The team that made it, if that orders itself with the others."""

    @property
    def is_private(self) -> bool:
        """Whether it is to a thread's own registers."""
        return self.buffer.memory in _PRIVATE


class Footprints:
    """Finds and compares the footprints of one body's statements."""

    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        self._body = body
        self._watched = _watched(body)
        self._known: dict[ir.Stmt, list[Footprint]] = {}
        self._owners_meet: dict[tuple[bytes, bytes], bool] = {}

    def of(self, stmt: ir.Stmt, team: Threads) -> list[Footprint]:
        """Those of a statement: with all that is nested in it if it is one collective step, else without."""
        if stmt not in self._known:
            self._known[stmt] = list(dict.fromkeys(self._find(stmt, team)))
        return self._known[stmt]

    def _find(self, stmt: ir.Stmt, team: Threads) -> Iterator[Footprint]:
        engine = self.ctx.chip.engine(stmt.engine).name
        for inner in ir.walk([stmt]) if isinstance(stmt, ir.Parallel | ir.Step) else [stmt]:
            for region, writes in ir.own_accesses(inner):
                buffer = region.buffer
                if buffer.storage not in self._watched or buffer.storage.holds_signals:
                    continue
                if buffer.memory in _PRIVATE:
                    accumulates = isinstance(stmt, ir.Gemm) and buffer is stmt.c.buffer
                    yield Footprint(buffer.storage, writes, engine, accumulates=accumulates, stmt=stmt)
                    continue
                # `ahead` tells a ring's versions apart, so they all count as the one buffer.
                view = buffer.storage if buffer.ring else buffer
                if held := _moved_layout(stmt):
                    yield Footprint(view, writes, engine, ahead=buffer.ahead, pattern=(held, team), stmt=stmt)
                elif buffer.memory != ir.GLOBAL:
                    owners = self._owners(stmt, team, region)
                    yield Footprint(view, writes, engine, self._box(region), buffer.ahead, owners=owners, stmt=stmt)
                elif self._is_ordered_in_global_memory(stmt, writes):
                    box = self._box(region)
                    pattern = self._pattern(stmt, team, region)
                    if buffer.strides not in (None, buffer.storage.strides):
                        # With strides of its own, a view may have one element under several indices.
                        box = ()
                        pattern = _SHIFTING
                    atomic = _commuting_update(inner, buffer)
                    yield Footprint(view, writes, engine, box, buffer.ahead, atomic, pattern=pattern, stmt=stmt)

    def _is_ordered_in_global_memory(self, stmt: ir.Stmt, writes: bool) -> bool:
        """The language orders a thread's own accesses to global memory no further than the hardware does."""
        if isinstance(stmt, ir.Copy | explicit.Transfer) and (not writes or self.ctx.launch.by_hand):
            return True
        return self.ctx.chip.lanes is None or isinstance(stmt, ir.Parallel)

    def _box(self, region: ir.Region) -> tuple[tuple[float, float], ...]:
        bounds = self.ctx.prover.bounds
        sides = zip(region.origin, region.extents, strict=True)
        return tuple((bounds(start)[0], bounds(start + extent - 1)[1]) for start, extent in sides)

    def _pattern(self, stmt: ir.Stmt, team: Threads, region: ir.Region) -> object:
        """See `Footprint.pattern`. `None` is equal to no other."""
        if not isinstance(stmt, ir.Parallel):
            return None
        if any(self._shifts(stmt, index) for index in region.origin):
            return _SHIFTING
        if stmt.spread.copies > 1 or ir.loads_in(region.origin):
            return None
        positions = {var: _POSITION[dim] for dim, var in enumerate(stmt.vars)}
        return stmt.spread, team, ir.substitute(region.origin, positions)

    @functools.cached_property
    def _changing(self) -> set[ir.Var]:
        """The variables that the author's loops bind anew in each iteration. A loop over blocks is not the author's."""
        in_parallel = set(ir.walk(stmt for stmt in ir.walk(self._body) if isinstance(stmt, ir.Parallel)))
        found: set[ir.Var] = set()
        for stmt in ir.walk(self._body):
            is_over_blocks = isinstance(stmt, ir.For) and stmt.over_blocks
            if isinstance(stmt, dataflow.Loop) and stmt not in in_parallel and not is_over_blocks:
                found |= _bound_in(stmt)
        return found

    def _shifts(self, loop: ir.Parallel, index: ir.Expr) -> bool:
        """Whether two iterations of the loops around `loop` may give `index` one value at different points."""
        prover = self.ctx.prover
        own = ir.vars_in(index) & _bound_in(loop)
        outer = (ir.vars_in(index) & self._changing) - own
        if not own or self._changing.isdisjoint(loop.vars):
            return False
        if ir.loads_in(index) or not own <= prover.extents.keys():
            return True
        # The index is `start + offset`. Iterations keep apart if `start` moves by more than the offsets span.
        start = _at_zero(index, own)
        first_start = _at_zero(start, outer)
        offset = prover.simplify(index - start)
        low, high = prover.bounds(offset)
        step = prover.divisor(prover.simplify(start - first_start))
        return bool(ir.vars_in(offset) & outer) or 0 < step <= high - low

    def _owners(self, stmt: ir.Stmt, team: Threads, region: ir.Region) -> bytes | None:
        """See `Footprint.owners`. `None` if they are not known."""
        ctx = self.ctx
        buffer = region.buffer
        if ctx.chip.lanes is None or region.shape or not buffer.shape or not ir.is_constant(buffer.shape):
            return None
        if isinstance(stmt, ir.Parallel):
            # A loop with one store may become an instruction in which lanes move one another's elements.
            is_move = len(stmt.body) == 1 and _may_move_rows(stmt.body[0], buffer.storage)
            if is_move and ctx.chip.row_moves and buffer.storage.layout:
                return None
            loop_vars = stmt.vars
            layout = stmt.spread
        else:
            loop_vars = ()
            layout = Layout.replicated((), team.size)
        points = ownership.tabulate(ctx, loop_vars, layout, team, region.origin)
        if points is None or buffer.dtype.bits < 8:  # neighbours that share a byte conflict too
            return None
        active = tables.inside(points, buffer.dims) & tables.inside(tables.coordinates(layout)[..., None], layout.shape)
        threads = np.broadcast_to(team.first + np.arange(team.size)[:, None, None], active.shape)[active]
        elements = np.ravel_multi_index([point[active] for point in points], buffer.dims)
        owners = np.full(math.prod(buffer.dims), _NOBODY, np.int16)
        owners[elements] = threads
        # Where two threads have one element, the later has overwritten the earlier.
        owners[elements[owners[elements] != threads]] = _SEVERAL
        return owners.tobytes()

    def conflict(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether the two may touch the same bytes, one of them writing."""
        if not (earlier.writes or later.writes) or (earlier.atomic and earlier.atomic == later.atomic):
            return False
        one = earlier.buffer
        other = later.buffer
        if one.storage is not other.storage:
            return self.ctx.launch.allocation.overlap(one.storage, other.storage)
        if one.storage.ring and (earlier.ahead - later.ahead) % one.storage.ring.slots:
            return False
        if one is not other:
            return True  # the indices of two views cannot be compared
        sides = zip(earlier.box, later.box, strict=False)
        return all(low <= other_high and other_low <= high for (low, high), (other_low, other_high) in sides)

    def between_threads(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether a conflict may involve two threads."""
        if earlier.buffer is not later.buffer:
            return True
        if earlier.buffer.memory == ir.GLOBAL:
            if earlier.pattern is _SHIFTING or later.pattern is _SHIFTING:
                return True
            # Otherwise a loop that only stores does not come back to its elements with other threads.
            if earlier.stmt is later.stmt and earlier.writes and later.writes:
                return False
            return earlier.pattern is None or earlier.pattern != later.pattern
        if earlier.owners is None or later.owners is None:
            return earlier.pattern is None or earlier.pattern != later.pattern
        key = (earlier.owners, later.owners)
        if key not in self._owners_meet:
            first, second = (np.frombuffer(owners, np.int16) for owners in key)
            in_both = (first != _NOBODY) & (second != _NOBODY)
            self._owners_meet[key] = bool((in_both & ((first != second) | (first == _SEVERAL))).any())
        return self._owners_meet[key]


def _watched(body: ir.Block) -> set[ir.Buffer]:
    """The buffers that can have hazards: those that are written, and of registers only those that an engine uses."""
    by_engines = ir.touches(stmt for stmt in ir.walk(body) if stmt.engine and not ir.blocks_of(stmt))
    written = {buffer for buffer in ir.writes(body) if buffer.memory not in _PRIVATE or buffer in by_engines}
    return written | {buffer for buffer in by_engines if buffer.memory == ir.FRAGMENT}


def _moved_layout(stmt: ir.Stmt) -> Layout | None:
    """That of the fragment, if the statement copies all of a tile to one or from one."""
    if not isinstance(stmt, ir.Copy) or not (stmt.src.is_whole and stmt.dst.is_whole):
        return None
    return next((end.buffer.layout for end in (stmt.src, stmt.dst) if end.buffer.memory == ir.FRAGMENT), None)


def _commuting_update(stmt: ir.Stmt, buffer: ir.Buffer) -> str:
    """See `Footprint.atomic`. The order does show in a store, and in an update whose result is used."""
    if isinstance(stmt, ir.Atomic) and stmt.buffer is buffer and stmt.result is None and stmt.op != "store":
        return stmt.op
    return ""


def _may_move_rows(stmt: ir.Stmt, tile: ir.Buffer) -> bool:
    return isinstance(stmt, ir.Store) and (stmt.buffer.memory == ir.FRAGMENT or tile not in ir.reads([stmt]))


def _bound_in(loop: ir.Stmt) -> set[ir.Var]:
    return {var for stmt in ir.walk([loop]) for var in ir.bound_by(stmt)}


def _at_zero(index: ir.Expr, variables: set[ir.Var]) -> ir.Expr:
    return ir.substitute(index, {var: ir.Const(0, var.dtype) for var in variables})
