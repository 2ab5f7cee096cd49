"""What the shared passes need to know of a processor."""

from __future__ import annotations

import dataclasses
import functools

from tile_cpu import matrices, transposes
from tile_cpu.architectures import ARCHITECTURES
from tile_cpu.runtime import PAUSE, PREFETCH
from tilelang_core import ir
from tilelang_core.lowering import Context
from tilelang_core.plugin import Chip, Engine, Lanes, Memory


@functools.cache
def describe(arch: str) -> Chip:
    operations = {value for value in vars(ir.operations).values() if isinstance(value, ir.Operation)}
    return Chip(
        name=arch,
        # No access needs its address aligned, so every call takes the same variant.
        lanes=Lanes(width=32, sequential=True, prefetch=PREFETCH, progress="threads", barriers=16, vector_bytes=1),
        memories=(Memory(name=ir.SHARED, capacity=64 << 20, alignment=64),),
        engines=(Engine(name="core"),),
        matrix_instructions=matrices.instructions(ARCHITECTURES[arch]),
        dtypes=frozenset(ir.DTYPES),
        operations=frozenset(operation.name for operation in operations - {ir.operations.EXTERN}),
        passes=(("place", _pause_when_polling), ("schedule", transposes.in_blocks)),
    )


def _pause_when_polling(ctx: Context, body: ir.Block) -> ir.Block:
    """A loop that looks at what other blocks write must let them run."""

    def pause(loop: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(loop, ir.While):
            return None
        atomics = (stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Atomic) and stmt.result is not None)
        watched = {atomic.buffer for atomic in atomics} if ir.writes([loop]) else ir.reads([loop])
        polls = any(buffer.memory == ir.GLOBAL for buffer in watched)
        return dataclasses.replace(loop, body=(ir.Call(PAUSE), *loop.body)) if polls else None

    return ir.rewrite(body, stmt=pause)
