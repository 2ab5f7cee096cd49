"""The inputs that a program has finished reading before it writes to any memory of its caller's.

If one of those overlaps a written tensor, no read can see a write, except in a race. So a copy of it will do as well.
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.analysis import dataflow


def read_before_any_write(program: ir.Program) -> list[ir.Buffer]:
    body = tuple(stmt for launch in program.launches for stmt in launch.body)
    has_numbered_barriers = any(isinstance(stmt, ir.Barrier) and stmt.id is not None for stmt in ir.walk(body))
    if dataflow.may_wait(body) or has_numbered_barriers or any(launch.by_hand for launch in program.launches):
        return []  # The order of its text is not the order in which it runs.
    fresh = {*program.outputs, *program.workspaces}

    def writes_outside(block: ir.Block) -> bool:
        return any(buffer.memory == ir.GLOBAL and buffer not in fresh for buffer in ir.writes(block))

    unfit = set(ir.writes(body))
    has_written = False
    for stmt in ir.walk(body):
        if has_written:
            unfit.update(access.region.buffer.storage for access in ir.own_accesses(stmt))
        # A single statement reads before it writes, but a loop reads again afterwards.
        if isinstance(stmt, dataflow.Loop) or not ir.blocks_of(stmt):
            has_written = has_written or writes_outside((stmt,))
    return [param for param in program.params if isinstance(param, ir.Buffer) and param not in unfit]
