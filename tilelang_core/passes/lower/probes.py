"""Adds probes to finished kernels, with which one thread of each warp notes when it comes to each line and each wait.

It runs after every other pass, so the kernel that is timed has the schedule of the one that is not.

    await(ready, slot)                  probe(1, slot); await(ready, slot)
    multiply(...); commit       ->      probe(2); multiply(...); commit
    wait('matrix', 0)                   probe(3); wait('matrix', 0)

Each recorded warp has a row of 64-bit words in a tensor. An event is one word: the core's clock in the upper half, then
the probe's number, and a slot or barrier in the last byte. The row ends with both clocks at the warp's start and end.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Literal, NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.errors import Span, UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.passes.result import Lowered
from tilelang_core.plugin.chip import Chip

TRAILER = 4
"""The words after a row's events: ticks and nanoseconds at the start, and then at the end."""
DETAIL_BITS = 8
_NO_SLOT = (1 << DETAIL_BITS) - 1
_BRIEF = ir.Let | ir.Commit | ir.Fence | ir.Jump
"""These take too little time to be worth a probe."""


class Subject(NamedTuple):
    """A kernel that has probes."""

    name: str
    roles: tuple[str, ...]
    """The role of each of its warps."""


class Probe(NamedTuple):
    """What a warp does from here to its next probe."""

    kernel: Subject
    kind: Literal["work", "wait", "await", "signal", "barrier", "arrive"]
    span: Span | None
    cause: str = ""
    """What it waits for or signals, in words."""
    channel: ir.Channel | None = None


class Probes:
    """Instruments each variant of a program that has `records` as one more parameter."""

    def __init__(self, program: ir.Program, chip: Chip, launches: int, blocks: range, events: int) -> None:
        """It records up to so many `events` of each warp, in `blocks` of each of the first `launches`."""
        if chip.clock is None or chip.lanes is None:
            fix = "take it on a target that has one, or time the whole kernel with its profiler"
            raise UnsupportedError(f"a timeline needs a clock that kernels can read, and {chip.name} has none", fix=fix)
        self.blocks, self._width = blocks, chip.lanes.width
        self.shape = launches, len(blocks), chip.lanes.max_threads // self._width, events + TRAILER
        """Of the records: launches, blocks, warps and words."""
        self.records = ir.Buffer("timeline", ir.as_exprs([math.prod(self.shape)]), ir.UINT64, ir.GLOBAL)
        self.found: list[Probe] = []
        """In the order of their numbers, which start at 1."""
        self._waits = chip.clock.waits | {ir.operations.SYNC_GRID.name}
        # In the simulator, time is the order in which probes are passed.
        steps = itertools.count(1)
        self._ticks = dataclasses.replace(chip.clock.ticks, simulate=steps.__next__)
        self._nanoseconds = dataclasses.replace(chip.clock.nanoseconds, simulate=steps.__next__)
        self._cursor, self._end = ir.Buffer("probe_at", (), ir.INT32, ir.LOCAL), ir.Var("probe_end")
        self._authors_control = {
            stmt.span
            for launch in program.launches
            for stmt in ir.walk(launch.body)
            if isinstance(stmt, ir.For | ir.While | ir.If) and dataflow.contains((stmt,), ir.Collective)
        }

    def instrument(self, lowered: Lowered) -> Lowered:
        launches = self.shape[0]
        kernels = [self._kernel(kernel, number) for number, kernel in enumerate(lowered.kernels[:launches])]
        return dataclasses.replace(lowered, kernels=(*kernels, *lowered.kernels[launches:]))

    def _kernel(self, kernel: ir.Kernel, number: int) -> ir.Kernel:
        subject = Subject(kernel.name, self._roles(kernel))
        # A dependent kernel must open with a wait for the launch ahead, which may be clearing the records.
        if kernel.dependent and not _calls(kernel.body[0], {explicit.AWAIT_LAUNCH.name}):
            kernel = dataclasses.replace(kernel, body=(ir.Call(explicit.AWAIT_LAUNCH), *kernel.body))
        first = int(kernel.dependent)
        body = self._block(kernel.body[first:], subject)
        body = ir.rewrite(body, stmt=lambda stmt: (*self._stamp(2), stmt) if _returns(stmt) else None)
        start = self._probe(Probe(subject, "work", None))
        body = (*kernel.body[:first], *self._opening(kernel, number), *self._stamp(0), *start, *body, *self._stamp(2))
        sizes = sorted(ir.vars_in(kernel.grid[1]).difference(kernel.arguments), key=lambda size: size.name)
        return dataclasses.replace(kernel, body=body, arguments=(*kernel.arguments, *sizes, self.records))

    def _opening(self, kernel: ir.Kernel, number: int) -> ir.Block:
        """Finds the thread's row. For all but the first lanes of the recorded blocks, it is empty."""
        _, blocks, warps, words = self.shape
        x, y, z = (ir.cast(index, ir.INT32) for index in kernel.blocks)
        distance = x + kernel.grid_size * (y + ir.cast(kernel.grid[1], ir.INT32) * z) - self.blocks.start
        position = ir.apply("truncdiv", distance, ir.as_expr(self.blocks.step))
        is_chosen = ir.all_of([distance >= 0, ir.equal(position * self.blocks.step, distance), position < blocks])
        records = ir.all_of([is_chosen, ir.equal(kernel.thread, kernel.warp * self._width)])
        row = ((number * blocks + position) * warps + kernel.warp) * words
        events = words - TRAILER
        end = ir.Let(self._end, ir.select(records, row + events, 0))
        return end, ir.Store(self._cursor, (), ir.select(self._end > 0, self._end - events, 0))

    def _stamp(self, place: int) -> ir.Block:
        """Writes both clocks to the trailer."""
        ticks, nanoseconds = ir.Var("ticks", ir.UINT32), ir.Var("nanoseconds", ir.UINT64)
        stamp = (
            ir.Call(self._nanoseconds, (), nanoseconds),
            ir.Call(self._ticks, (), ticks),
            ir.Store(self.records, (self._end + place,), ir.cast(ticks, ir.UINT64)),
            ir.Store(self.records, (self._end + (place + 1),), nanoseconds),
        )
        return ir.when(self._end > 0, stamp)

    def _probe(self, probe: Probe, detail: ir.Expr = ir.ZERO) -> ir.Block:
        self.found.append(probe)
        ticks, cursor = ir.Var("ticks", ir.UINT32), self._cursor[()]
        code = ir.cast(ir.cast(detail, ir.UINT8), ir.UINT64) + (len(self.found) << DETAIL_BITS)
        note = (
            ir.Call(self._ticks, (), ticks),
            ir.Store(self.records, (cursor,), ir.cast(ticks, ir.UINT64) * 2**32 + code),
            ir.Store(self._cursor, (), cursor + 1),
        )
        return ir.when(cursor < self._end, note)

    def _block(self, block: ir.Block, kernel: Subject) -> ir.Block:
        result: list[ir.Stmt] = []
        working_on: Span | None = None
        for stmt in block:
            if found := self._ordering(stmt, kernel):
                result += self._probe(*found)
                working_on = None
            elif self._is_entered(stmt, kernel):
                stmt = ir.map_blocks(stmt, lambda nested: self._block(nested, kernel))
                working_on = None
            elif stmt.span not in (None, working_on) and not _is_brief(stmt):
                result += self._probe(Probe(kernel, "work", stmt.span))
                working_on = stmt.span
            result.append(stmt)
        return tuple(result)

    def _is_entered(self, stmt: ir.Stmt, kernel: Subject) -> bool:
        """A loop over one thread's elements is a single piece of work, unless it waits."""
        if not ir.blocks_of(stmt):
            return False
        if isinstance(stmt, ir.Team) or stmt.span in self._authors_control:
            return True
        if isinstance(stmt, ir.If) and len({inner.span for inner in ir.walk(stmt.then) if inner.engine}) > 1:
            return True  # One thread starts the copies of several lines.
        return any(isinstance(inner, ir.Team) or self._ordering(inner, kernel) for inner in ir.walk((stmt,)))

    def _ordering(self, stmt: ir.Stmt, kernel: Subject) -> tuple[Probe, ir.Expr] | None:
        """The probe for a statement that waits, or ends the waits of others, with its slot or barrier."""
        match stmt:
            case ir.Await(channel, slot):
                return Probe(kernel, "await", stmt.span, channel.label, channel), slot
            case ir.Signal(channel, when=when, slot=slot):
                return Probe(kernel, "signal", stmt.span, channel.label, channel), ir.select(when, slot, _NO_SLOT)
            case ir.Wait(queue):
                return Probe(kernel, "wait", stmt.span, queue), ir.ZERO
            case ir.Barrier(number):
                return Probe(kernel, "barrier", stmt.span, "a barrier"), ir.ZERO if number is None else number
            case ir.Call(explicit.ARRIVE, (ir.Expr() as number, _)):
                return Probe(kernel, "arrive", stmt.span, "a barrier"), number
            case ir.ClusterBarrier(waits=True):
                return Probe(kernel, "wait", stmt.span, "the cluster"), ir.ZERO
            case ir.Call(operation) if operation.name in self._waits:
                return Probe(kernel, "wait", stmt.span, operation.name), ir.ZERO
        return None

    def _roles(self, kernel: ir.Kernel) -> tuple[str, ...]:
        """A warp's is that of the outermost team round it which has a name, or which an author orders with others."""
        teams = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Team)]
        roles = [team for team in teams if team.role] or [team for team in teams if _shakes_hands(team)]

        def role_of(thread: int) -> str:
            for team in roles:
                if thread <= team.first < thread + self._width or team.first <= thread < team.first + team.count:
                    return team.role or f"threads {team.first} to {team.first + team.count - 1}"
            return "threads"

        return tuple(map(role_of, range(0, math.prod(kernel.thread_shape), self._width)))


def _shakes_hands(team: ir.Team) -> bool:
    return dataflow.contains(team.body, ir.Await | ir.Barrier)


def _calls(stmt: ir.Stmt, names: set[str]) -> bool:
    return isinstance(stmt, ir.Call) and stmt.operation.name in names


def _returns(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Jump) and stmt.kind == "return"


def _is_brief(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Store):
        return not stmt.buffer.shape and stmt.buffer.memory == ir.LOCAL
    if isinstance(stmt, ir.Call) and stmt.result is not None and not stmt.args:
        return True  # It only asks the hardware something, such as which lane is elected.
    return isinstance(stmt, _BRIEF) or _calls(stmt, {ir.operations.SYNC_WARP.name, ir.operations.ASSUME.name})
