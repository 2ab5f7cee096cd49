"""What became of each line: the passes' own remarks, and what the lowered program shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.errors import Span
from tilelang_core.ir import pipes
from tilelang_core.plugin import Chip
from tilelang_core.report import Remark
from tilelang_core.tools.explain import conflicts, idle, narrow, spills, unheeded
from tilelang_core.tools.explain.recording import RecordedLaunch, Recording

_TOPICS = (
    "warning",
    "ignored",
    "fit",
    "registers",
    "instruction",
    "vectors",
    "conversion",
    "schedule",
    "sync",
    "banks",
)


class Note(NamedTuple):
    topic: str
    text: str
    passed_over: tuple[str, ...] = ()


@dataclass(frozen=True)
class Account:
    recording: Recording
    lines: dict[Span, list[Note]]
    """In order, the kernel's own file first. A macro's line stands once, whoever calls it."""
    footnotes: list[str]

    @property
    def title(self) -> str:
        return f"{self.recording.program.name} for {self.recording.target}"


def account_of(recording: Recording, of_toolchain: Iterable[Remark]) -> Account:
    home = recording.program.span or Span("<program>", 0)
    remarks = (*recording.remarks, *of_toolchain)
    found = [(remark.span, Note(remark.topic, remark.text, remark.passed_over)) for remark in remarks]
    found += [(span, Note("ignored", text)) for span, text in unheeded.requests(recording)]
    footnotes = (
        [] if recording.launches else [f"{recording.target} interprets the program as written, and has no chip."]
    )
    for launch in recording.launches:
        banks = conflicts.count(recording, launch)
        own = [*_widths(launch), *_vector_loops(launch), *_coordination(launch)]
        if launch.has_threads:
            own += [(span, Note("registers", text)) for span, text in spills.reasons(launch)]
            own += [(span, Note("schedule", text)) for span, text in idle.reasons(launch)]
        own += [(span, Note("banks", f"conflicts cost {turns} extra turns")) for span, turns in banks.turns.items()]
        found += [(span or launch.ctx.launch.span, note) for span, note in own]
        footnotes += [banks.method] * bool(banks.method)
    footnotes += unheeded.guards(recording)
    lines: dict[Span, dict[Note, None]] = defaultdict(dict)
    for span, note in sorted(found, key=lambda entry: _rank(entry[1].topic)):
        lines[Span(span.file, span.line) if span else home][note] = None
    order = sorted(lines, key=lambda span: (span.file != home.file, span.file, span.line))
    return Account(recording, {span: list(lines[span]) for span in order}, footnotes)


def _rank(topic: str) -> int:
    return _TOPICS.index(topic) if topic in _TOPICS else len(_TOPICS)


def _widths(launch: RecordedLaunch) -> Iterator[tuple[Span | None, Note]]:
    sizes: dict[tuple[Span | None, str, str], set[float]] = defaultdict(set)
    chip = launch.ctx.chip
    for stmt in ir.walk(launch.kernel.body) if launch.has_threads else ():
        for verb, buffer, bits in _accesses(stmt, chip):
            if buffer.memory != ir.LOCAL:
                sizes[stmt.span, verb, buffer.storage.name].add(bits / 8)
    alike: dict[tuple[Span | None, str, str], list[str]] = defaultdict(list)
    for (span, verb, name), found in sizes.items():
        widths = " or ".join(f"{size:g}" for size in sorted(found, reverse=True))
        alike[span, verb, f"{widths} {'byte' if found == {1} else 'bytes'}"].append(name)
    for (span, verb, widths), names in alike.items():
        yield span, Note("vectors", f"a thread {verb} {', '.join(names)} {widths} at a time")
    widest = {(span, name): max(found) for (span, _, name), found in sizes.items()}
    for span, text in narrow.reasons(launch, widest) if widest else ():
        yield span, Note("vectors", text)


def _vector_loops(launch: RecordedLaunch) -> Iterator[tuple[Span | None, Note]]:
    """Where one thread runs the block, the toolchain chooses the width."""
    for stmt in ir.walk(launch.kernel.body):
        if isinstance(stmt, ir.For) and stmt.kind == "vectorized" and not launch.has_threads:
            rows = f"rows of {count}" if (count := ir.as_int(stmt.extent)) else "rows"
            yield stmt.span, Note("vectors", f"{rows} are left to the toolchain to vectorise")


def _accesses(stmt: ir.Stmt, chip: Chip) -> Iterator[tuple[str, ir.Buffer, int]]:
    """Those that a thread makes by itself, with their bits. Warp-wide and bulk instructions have remarks."""
    yield from (("reads", load.buffer, load.dtype.bits) for load in ir.loads_in(stmt))
    match stmt:
        case ir.Store(buffer):
            yield "writes", buffer, buffer.dtype.bits
        case ir.Atomic(_, buffer):
            yield "atomically accesses", buffer, buffer.dtype.bits
        case ir.Move(dst, src):
            bits = (dst.count or 1) * dst.buffer.dtype.bits
            yield from (("reads", src.buffer, bits), ("writes", dst.buffer, bits))
        case ir.Call(operation, (ir.Address(dst), ir.Address(src), _)):
            for instruction in chip.copy_instructions:
                for size in instruction.vector_bytes:
                    if instruction.vector and instruction.vector(size) == operation:
                        yield from (("reads", src, 8 * size), ("writes", dst, 8 * size))


def _coordination(launch: RecordedLaunch) -> Iterable[tuple[Span | None, Note]]:
    """The synchronisation and lane exchanges that the author did not write."""

    def is_explicit(stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Barrier | ir.Call)

    written = {(stmt.span, type(stmt)) for stmt in ir.walk(launch.ctx.written.body) if is_explicit(stmt)}
    added = (stmt for stmt in ir.walk(launch.kernel.body) if (stmt.span, type(stmt)) not in written)
    return [(stmt.span, note) for stmt in added if (note := _describe(stmt))]


def _describe(stmt: ir.Stmt) -> Note | None:
    match stmt:
        case ir.Barrier(_, count):
            return Note("sync", "a barrier for " + ("the block" if count is None else f"{ir.show(count)} threads"))
        case ir.ClusterBarrier():
            return Note("sync", "a barrier for the blocks of the cluster")
        case ir.Wait(queue, 0):
            return Note("sync", f"waits for {queue} to finish")
        case ir.Wait(queue, pending):
            return Note("sync", f"waits for {queue}, but leaves {pending} group{'s' * (pending > 1)} in flight")
        case ir.Fence(name):
            return Note("sync", f"the fence {name}")
        case ir.Await(channel) | ir.Signal(channel) if channel.counts:
            return Note("sync", f"{'waits for' if isinstance(stmt, ir.Await) else 'arrives at'} {channel.label}")
        case ir.Await(channel):
            return Note("sync", f"waits for {channel.name}, from {channel.sender}")
        case ir.Signal(channel):
            return Note("sync", f"signals {channel.name} to {channel.receiver}")
        case pipes.WaitEvent(sender):
            return Note("sync", f"{stmt.engine} waits for an event from {sender}")
        case pipes.Drain():
            return Note("sync", "the core waits for all of its pipes")
        case pipes.Post():
            return Note("sync", f"{stmt.engine} signals other cores")
        case pipes.Take():
            return Note("sync", "the core waits for a signal from other cores")
        case ir.Call(ir.operations.SYNC_WARP):
            return Note("sync", "a barrier for the warp")
        case ir.Call(operation) if operation in ir.operations.SHUFFLES:
            return Note("instruction", f"lanes exchange values with {operation.name}")
    return None
