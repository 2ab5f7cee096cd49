"""Runs each core of a block as a coroutine, and stops at the first fault."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from tilelang_core import ir
from tilelang_core.errors import CompilerBug, SimulationError, Span
from tilelang_core.ir import pipes
from tilelang_core.passes.result import Lowered
from tilelang_core.plugin.chip import Chip
from tilelang_core.simulate import host_memory, numerics, tile_operations
from tilelang_core.simulate.findings import Findings
from tilelang_core.simulate.host_memory import Arguments
from tilelang_core.simulate.interpreter import Code, Interpreter
from tilelang_core.simulate.laneless import work
from tilelang_core.simulate.laneless.flags import Counter, Event, Events
from tilelang_core.simulate.laneless.order import Clock, History, Pipe, Touch, join
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.scheduler import Grid, Task, together

_GARBAGE = 0xFF
"""Unwritten bytes. As floats they are NaN, and so show in the result."""


@dataclass
class PipeFindings(Findings):
    early_sets: set[Span | None] = field(default_factory=set)
    """The lines at which an event is set again while nothing but timing says that its last wait is over."""

    def __str__(self) -> str:
        lines = (f"{span or 'no line'}: an event may be set before its last wait is over" for span in self.early_sets)
        return "\n".join(sorted(lines)) or "no findings"


def run(lowered: Lowered, chip: Chip, arguments: Arguments) -> PipeFindings:
    """Runs the kernels on the arrays in `arguments`, in place."""
    findings = PipeFindings()
    for kernel in lowered.kernels:
        launch = _Launch(kernel, chip, arguments, findings)
        launch.grid.run(launch.block)
    return findings


class _Launch:
    def __init__(self, kernel: ir.Kernel, chip: Chip, arguments: Arguments, findings: PipeFindings) -> None:
        assert chip.cores
        self.kernel, self.chip, self.cores, self.findings = kernel, chip, chip.cores, findings
        self.tensors, self.scalars = host_memory.tensors_of(arguments), host_memory.scalars_of(arguments)
        self.code = Code(kernel.body, [*self.scalars, *kernel.blocks, kernel.thread])
        host: Any = None
        with np.errstate(all="ignore"):
            self.grid = Grid(
                [int(self.code.evaluators[e](host, Lanes(np.arange(1), self.scalars))) for e in kernel.grid]
            )
        self.teams = [stmt for stmt in kernel.body if isinstance(stmt, ir.Team)]
        self.counters: dict[object, Counter] = {}
        self.rises: dict[tuple[str, int], list[Clock]] = defaultdict(list)
        """Of the counters that join the whole grid, by role and number."""

    def block(self, index: tuple[int, ...]) -> Task:
        histories: dict[object, History] = defaultdict(History)
        cores: list[_Core] = []
        cores += (_Core(self, index, team, rank, cores, histories) for team in self.teams for rank in range(team.count))
        yield from together([core.run_program() for core in cores])
        for core in cores:
            core.require_no_counts()


class _Core(Interpreter):
    def __init__(
        self,
        launch: _Launch,
        index: tuple[int, ...],
        team: ir.Team,
        rank: int,
        cores: list[_Core],
        histories: dict[object, History],
    ) -> None:
        super().__init__(launch.code, launch.grid, index, 1, 1)
        self.launch, self.chip, self.team, self.rank = launch, launch.chip, team, rank
        self.cores, self.histories = cores, histories
        self.label = f"{team.role} core {rank}" if team.count > 1 else f"{team.role} core"
        engines = [engine.name for engine in self.chip.engines if engine.role == team.role]
        self.pipes = {name: Pipe(f"{name} of {self.label}") for name in engines}
        self.scalar = self.pipes[engines[0]]
        """The pipe that runs the program. Whatever it has waited for, later work on every pipe comes after."""
        self.events: Events = defaultdict(Event)
        self.counts: dict[int, deque[Clock]] = defaultdict(deque)
        self.counters: dict[object, Counter] = {}
        self.taken: dict[int, int] = defaultdict(int)
        self.octets: dict[object, Value] = {}
        self.arrays: dict[ir.Buffer, Value] = {}
        self.elements: dict[tuple[ir.Buffer, bool], list[Any]] = {}
        """The stretch of each buffer that scalar code has read or written since it last signalled."""
        self.handlers |= {
            ir.Copy: self._copy,
            ir.Gemm: self._gemm,
            ir.Fence: self._fence,
            pipes.Transfer: self._copy,
            pipes.Apply: self._apply,
            pipes.Pad: self._pad,
            pipes.SetEvent: self._set,
            pipes.WaitEvent: self._wait,
            pipes.Post: self._post,
            pipes.Take: self._take,
            pipes.Drain: self._drain,
        }

    def run_program(self) -> Task:
        kernel = self.launch.kernel
        blocks = {var: numerics.scalar(at, var.dtype) for var, at in zip(kernel.blocks, self.index, strict=True)}
        self.lanes = Lanes(np.full(1, self.rank), {**self.launch.scalars, **blocks, kernel.thread: np.int32(self.rank)})
        yield from self.run(self.team.body, self.lanes)
        for (sender, receiver, number), event in self.events.items():
            if event.setter:
                self.stmt = event.setter
                self.fail(f"event {number} from {sender.name} to {receiver.name} is still set when the kernel ends")

    def require_no_counts(self) -> None:
        if any(self.counts.values()) or not all(counter.is_balanced for counter in self.counters.values()):
            cause = f"a flag between cores is set more often than {self.label} waits for it, in block {self.index}"
            raise SimulationError(cause, self.team.span, "wait once, on every core, for each time that it is set")

    def number(self, value: ir.Expr) -> int:
        return int(self.evaluate(value, self.lanes))

    def pipe(self, engine: str) -> Pipe:
        """The pipe that is given the running statement."""
        if engine not in self.pipes:
            self.fail(f"the {self.team.role} core has no pipe {engine}")
        self._record_elements()
        join(self.pipes[engine].knows, self.scalar.knows)
        return self.pipes[engine]

    # Memory

    def array(self, buffer: ir.Buffer) -> Value:
        if buffer not in self.arrays:
            shape, steps = ([self.number(each) for each in side] for side in (buffer.shape, buffer.steps))
            size, memory, start = buffer.dtype.bytes, self.chip.memory(buffer.memory), 0
            reach = (sum((n - 1) * step for n, step in zip(shape, steps, strict=True)) + 1) * size
            if memory:
                start = self.number(self.launch.kernel.addresses[buffer.storage])
                if start % memory.alignment or start + reach > memory.capacity:
                    self.fail(f"{buffer.name} is misaligned or out of bounds, at byte {start} of {memory.name}")
                if memory.name not in self.octets:
                    self.octets[memory.name] = np.full(memory.capacity, _GARBAGE, np.uint8)
                octets = self.octets[memory.name]
            elif buffer.memory == ir.LOCAL:
                octets = self.local_bytes(buffer.storage)
            elif buffer.storage in self.launch.tensors:
                octets = self.launch.tensors[buffer.storage]
            else:
                self.fail(f"{buffer.name} is used, but no tensor was passed for it")
            strides = [step * size for step in steps] if math.prod(shape) else None
            self.arrays[buffer] = np.ndarray(shape, numerics.numpy_type(buffer.dtype), octets, start, strides)
        return self.arrays[buffer]

    def local_bytes(self, storage: ir.Buffer) -> Value:
        if storage not in self.octets:
            self.octets[storage] = np.zeros(math.prod(storage.dims) * storage.dtype.bytes, np.uint8)
        return self.octets[storage]

    def view(self, region: ir.Region) -> Value:
        array, box = self.array(region.buffer), []
        for start, extent, size in zip(region.origin, region.extents, array.shape, strict=True):
            first, count = self.number(start), self.number(extent)
            if count < 1 or not 0 <= first <= size - count:
                self.fail(f"{region} is empty or out of bounds: it takes {count} elements from {first} of {size}")
            box.append(slice(first, first + count))
        elements = array[(*box, ...)]
        if region.buffer.memory == self.chip.elementwise_memory:
            memory = self.chip.memory(region.buffer.memory)
            offset = host_memory.address_of(elements) - host_memory.address_of(self.octets[region.buffer.memory])
            *pitches, step = [elements.strides[axis] for axis in region.axes] or [elements.itemsize]
            if memory and (step != elements.itemsize or any(n % memory.alignment for n in (offset, *pitches))):
                self.fail(f"the rows of {region} are not contiguous and aligned to {memory.alignment} bytes")
        return elements

    def history(self, buffer: ir.Buffer) -> History:
        return self.histories[buffer.storage if buffer.memory == ir.GLOBAL else (self, buffer.memory)]

    def touch(self, pipe: Pipe, buffer: ir.Buffer, elements: Value, writes: bool, new: Value = None) -> None:
        """With `new`, what is written: another core may write just the same, and adding commutes."""
        history = self.history(buffer)
        for rival in history.rivals(pipe, writes, elements, in_order=pipe is self.scalar):
            if rival.pipe is pipe and rival.time == pipe.time:
                continue
            adds = all(isinstance(stmt, pipes.Transfer) and stmt.add for stmt in (rival.stmt, self.stmt))
            elsewhere = rival.writes and new is not None and rival.pipe not in self.pipes.values()
            if not (adds or (elsewhere and new.tobytes() == elements.tobytes())):
                one, other = ("writes" if each else "reads" for each in (writes, rival.writes))
                cause = f"race: {pipe.name} {one} {buffer.name}, but has not waited for {rival.pipe.name}"
                self.fail(f"{cause}, which {other} the same bytes at {rival.stmt.span or 'no line'}")
        if pipe is not self.scalar:
            history.record(Touch(pipe, pipe.time, writes, elements, self.stmt))

    def _element(self, buffer: ir.Buffer, indices: list[Value], writes: bool) -> Value:
        array, at = self.array(buffer), [int(index) for index in indices]
        if not all(0 <= index < size for index, size in zip(at, array.shape, strict=True)):
            self.fail(f"{buffer.name}{at} is out of bounds: its shape is {list(array.shape)}")
        element = array[(*at, ...)]
        if buffer.memory != ir.LOCAL:
            self.touch(self.scalar, buffer, element, writes)
            stretch = self.elements.setdefault((buffer, writes), [at, at, self.stmt])
            stretch[:2] = list(map(min, stretch[0], at)), list(map(max, stretch[1], at))
        return element

    def _record_elements(self) -> None:
        self.scalar.time += bool(self.elements)
        for (buffer, writes), (low, high, stmt) in self.elements.items():
            box = self.array(buffer)[(*(slice(first, last + 1) for first, last in zip(low, high, strict=True)), ...)]
            self.history(buffer).record(Touch(self.scalar, self.scalar.time, writes, box, stmt))
        self.elements.clear()

    def load(self, buffer: ir.Buffer, indices: list[Value], lanes: Lanes) -> Value:
        return self._element(buffer, indices, False)[()]

    def store(self, buffer: ir.Buffer, indices: list[Value], value: Value, lanes: Lanes) -> None:
        if buffer.memory == ir.GLOBAL:
            self.fail(f"scalar code writes {buffer.name}, through a cache that other cores and pipes do not see")
        self.changes += buffer.memory != ir.LOCAL
        self._element(buffer, indices, True)[()] = value

    # Work

    def begin(self, stmt: ir.Stmt) -> Pipe:
        pipe = self.pipe(stmt.engine)
        pipe.time += 1
        self.changes += 1
        return pipe

    def read(self, pipe: Pipe, region: ir.Region) -> Value:
        elements = self.view(region)
        self.touch(pipe, region.buffer, elements, False)
        return elements

    def write(self, pipe: Pipe, region: ir.Region, elements: Value, new: Value) -> None:
        self.touch(pipe, region.buffer, elements, True, new)
        elements[...] = new

    def _copy(self, stmt: ir.Copy, lanes: Lanes) -> None:
        pipe, dst = self.begin(stmt), self.view(stmt.dst)
        new = work.transfer(stmt, self.read(pipe, stmt.src), dst)
        memory = self.chip.memory(stmt.dst.buffer.memory)
        if memory and memory.name == self.chip.elementwise_memory:  # a load ends each row with zeros, to the alignment
            rows = work.as_matrix(dst, stmt.dst)
            shape = (len(rows), rows.shape[1] + -rows.shape[1] % (memory.alignment // dst.itemsize))
            padded = np.lib.stride_tricks.as_strided(rows, shape, (rows.strides[0], dst.itemsize))
            self.write(pipe, stmt.dst, padded, np.zeros((), dst.dtype))
        self.write(pipe, stmt.dst, dst, new)

    def _pad(self, stmt: pipes.Pad, lanes: Lanes) -> None:
        pipe = self.begin(stmt)
        matrix = self.array(stmt.dst.buffer)[tuple(map(self.number, stmt.dst.origin[:-2]))]
        for part in (matrix[self.number(stmt.rows) :], matrix[:, self.number(stmt.columns) :]):
            self.write(pipe, stmt.dst, part, np.zeros((), matrix.dtype))

    def _gemm(self, stmt: ir.Gemm, lanes: Lanes) -> None:
        pipe, c = self.begin(stmt), self.view(stmt.c)
        a, b = (self.read(pipe, side) for side in (stmt.a, stmt.b))
        old = None if self.evaluate(stmt.clear, lanes) else c
        self.write(pipe, stmt.c, c, tile_operations.multiply_add(a, b, old, stmt.c.buffer.dtype))

    def _apply(self, stmt: pipes.Apply, lanes: Lanes) -> None:
        pipe, dst = self.begin(stmt), self.view(stmt.dst)
        args = [
            work.as_matrix(self.read(pipe, arg), arg) if isinstance(arg, ir.Region) else self.evaluate(arg, lanes)
            for arg in stmt.args
        ]
        if stmt.scratch:
            self.write(pipe, stmt.scratch, self.view(stmt.scratch), np.uint8(_GARBAGE))
        rows = work.as_matrix(dst, stmt.dst)
        self.write(pipe, stmt.dst, dst, np.broadcast_to(work.apply(stmt, args), rows.shape).reshape(dst.shape))

    # Flags

    def _fence(self, stmt: ir.Fence, lanes: Lanes) -> None:
        pipe = self.pipe(stmt.engine)
        pipe.knows = pipe.done()

    def _drain(self, stmt: pipes.Drain, lanes: Lanes) -> None:
        self._record_elements()
        for pipe in self.pipes.values():
            join(self.scalar.knows, pipe.done())

    def _event(self, sender: Pipe, receiver: Pipe, value: ir.Expr) -> tuple[Event, str]:
        number = self.number(value)
        if sender is receiver or not 0 <= number < self.launch.cores.event_count:
            self.fail(f"there is no event {number} from {sender.name} to {receiver.name}")
        return self.events[sender, receiver, number], f"event {number} from {sender.name} to {receiver.name}"

    def _set(self, stmt: pipes.SetEvent, lanes: Lanes) -> None:
        sender, receiver = self.pipe(stmt.engine), self.pipe(stmt.receiver)
        event, name = self._event(sender, receiver, stmt.id)
        if event.setter:
            self.fail(f"{name} holds one bit, and is set again with no wait since {event.setter.span or 'no line'}")
        if receiver is not self.scalar and sender.knows.get(receiver, 0) < event.cleared:
            self.launch.findings.early_sets.add(stmt.span)
        event.setter, event.clock = stmt, sender.done()

    def _wait(self, stmt: pipes.WaitEvent, lanes: Lanes) -> None:
        receiver = self.pipe(stmt.engine)
        event, name = self._event(self.pipe(stmt.sender), receiver, stmt.id)
        if not event.setter:
            self.fail(f"deadlock: {name} is waited for, but has not been set")
        join(receiver.knows, event.clock)
        receiver.time += 1
        event.setter, event.cleared = None, receiver.time

    def _post(self, stmt: pipes.Post, lanes: Lanes) -> None:
        pipe, number, launch = self.pipe(stmt.engine), self.number(stmt.id), self.launch
        if pipe is self.scalar or not 0 <= number < launch.cores.counter_count:
            self.fail(f"{pipe.name} cannot set flag {number} of other cores")
        self.grid.progress += 1
        everywhere, kin = stmt.to == "grid", [core for core in self.cores if core.team is self.team]
        counters, senders = (launch.counters, math.prod(self.grid.extents)) if everywhere else (kin[0].counters, 1)
        counter = counters.setdefault((self.team.role, number, stmt.to), Counter(senders * len(kin)))
        if (known := counter.post(self, pipe.done())) is None:
            return
        if everywhere:
            launch.rises[self.team.role, number].append(known)
            return
        for core in kin if stmt.to == "kin" else (core for core in self.cores if core not in kin):
            core.counts[number].append(known)
            if len(core.counts[number]) > launch.cores.counter_limit:
                self.fail(f"flag {number} of {core.label} overflows: it is set too often before it is waited for")

    def _take(self, stmt: pipes.Take, lanes: Lanes) -> Iterator[Any]:
        number = self.number(stmt.id)
        own, rises = self.counts[number], self.launch.rises[self.team.role, number]
        while not own and len(rises) == self.taken[number]:
            yield self.stall(stmt, lanes, f"the {self.label} waits for flag {number}, which too few cores set")
        self.taken[number] += not own
        join(self.scalar.knows, own.popleft() if own else rises[self.taken[number] - 1])
        self.grid.progress += 1

    def _needs_lanes(self, *_: object) -> NoReturn:
        raise CompilerBug(f"{self.chip.name} cannot run this statement", self.stmt.span)

    address = call_target = threads_meet = warps_meet = require_present = _needs_lanes  # type: ignore[assignment]
