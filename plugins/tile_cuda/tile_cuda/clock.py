"""The clocks of a timeline: each core's count of cycles, and the card's nanoseconds."""

from __future__ import annotations

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.plugin import Clock


def _reader(register: str, bits: int, kind: str, constraint: str) -> ir.Operation:
    read = ptx.asm(f"mov.u{bits} %0, %%{register};", [f'"={constraint}"(now)'])
    return ptx.operation(f"tl_read_{register}", "", f"{kind} now;", read, "return now;", result=kind)


CLOCK = Clock(
    ticks=_reader("clock", 32, "unsigned", "r"),
    nanoseconds=_reader("globaltimer", 64, "unsigned long long", "l"),
    waits=frozenset({"take_turn"}),
)
