"""What took the registers, where the toolchain says that some values had to live in memory."""

from __future__ import annotations

from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.analysis import dataflow, liveness, registers
from tilelang_core.errors import Span
from tilelang_core.tools.explain.recording import RecordedLaunch

_NAMED = 4


def reasons(launch: RecordedLaunch) -> Iterator[tuple[Span | None, str]]:
    spilled = launch.figures.get("spill_bytes", 0)
    if spilled:
        yield _fullest_line(launch, spilled)
    if launch.figures.get("stack_bytes", 0):
        yield from _indexed_at_run_time(launch.kernel.body, is_only_cause=not spilled)


def _fullest_line(launch: RecordedLaunch, spilled: int) -> tuple[Span | None, str]:
    body, written = launch.before_lowering, launch.ctx.launch
    held = {each.storage for each in ir.touches(body) if each.memory in (ir.FRAGMENT, ir.LOCAL) and each.shape}
    lives = liveness.intervals(body, held, lambda each, loop, _: bool(dataflow.needs_old_value([loop], each)))
    statements = list(ir.walk(body))

    def live_at(number: float) -> list[ir.Buffer]:
        return [each for each, life in lives.items() if life.first <= number <= life.last]

    fullest = max((life.first for life in lives.values()), key=lambda at: sum(map(_words, live_at(at))), default=None)
    text = f"{spilled:,} bytes spill from a thread's {launch.figures.get('registers', 'few')} registers"
    fixes = ["use smaller tiles", "keep one of them in shared memory"]
    if written.min_blocks_per_core > 1:
        fixes.insert(0, f"ask for fewer than {written.min_blocks_per_core} blocks a core")
    if launch.figures.get("registers", 0) >= launch.ctx.lanes.registers:
        fixes.insert(0, "share them among more threads")
    if fullest is None:
        return written.span, f"{text}; unroll less, or use fewer threads, so that each has more"
    live = sorted(live_at(fullest), key=_words, reverse=True)
    takers = ", ".join(f"{each.name} {_words(each)}" for each in live[:_NAMED])
    total = sum(map(_words, live))
    return statements[int(fullest)].span, f"{text}. Tiles take {total} here ({takers}); {', or '.join(fixes)}"


def _words(buffer: ir.Buffer) -> int:
    if buffer.memory == ir.FRAGMENT:
        return registers.words([buffer])
    return (ir.as_int(ir.product(buffer.shape)) or 0) * buffer.dtype.bits // registers.WORD_BITS


def _indexed_at_run_time(body: ir.Block, is_only_cause: bool) -> Iterator[tuple[Span | None, str]]:
    """Registers have no addresses. Loops of a constant length may be unrolled, so they are blamed last."""
    loops = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For) and ir.as_int(stmt.extent) is not None]
    for known in (loops, [loop for loop in loops if loop.kind == "unrolled"]):
        constants = {loop.var for loop in known}
        found = []
        for stmt in ir.walk(body):
            if isinstance(stmt, ir.Let) and ir.vars_in(stmt.value) <= constants and not ir.loads_in(stmt.value):
                constants.add(stmt.var)
            for region, _ in ir.own_accesses(stmt):
                if region.buffer.memory == ir.LOCAL and (
                    ir.vars_in(region.origin) - constants or ir.loads_in(region.origin)
                ):
                    text = f"{region.buffer.name} is indexed at run time, so it lives in memory and not in registers"
                    found.append((stmt.span, f"{text}; index it in a T.unroll loop, or make it a shared tile"))
        if found or not is_only_cause:
            yield from found
            return
