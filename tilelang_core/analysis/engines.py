"""Which engine runs a statement, and for which agent.

An *agent* is what holds a buffer at a time: a signalled engine, or all other engines together. Signals order the
accesses of two agents; waits, fences and barriers order those of one.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.analysis import dataflow

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context


def main_agent(ctx: Context) -> str:
    """The agent of the program's own threads. It has the name of the chip's first engine."""
    return ctx.chip.engine("").name


def agent_of(ctx: Context, engine: str) -> str:
    found = ctx.chip.engine(engine)
    return found.name if found.completion == "signalled" and not ctx.launch.by_hand else main_agent(ctx)


def completion_of(ctx: Context, stmt: ir.Stmt) -> str:
    """How one learns that the statement is done: see `Engine.completion`."""
    return ctx.chip.engine(stmt.engine).completion


def is_produced(ctx: Context, engine: str) -> bool:
    """Whether another role than the program's own threads issues the engine's work."""
    return ctx.chip.engine(engine).role != ctx.chip.engine("").role


def is_run_by_copiers(ctx: Context, engine: str) -> bool:
    """Whether all of a producer's threads share the engine's work, and each signals for itself."""
    return ctx.chip.producer is not None and is_produced(ctx, engine) and not ctx.chip.engine(engine).one_thread


def loads_asynchronously(ctx: Context) -> bool:
    """Whether the chip has an instruction that copies from global memory without the threads' registers."""
    return any(instruction.source == ir.GLOBAL for instruction in ctx.chip.copy_instructions)


def users(block: ir.Block) -> dict[ir.Buffer, list[tuple[ir.Stmt, dataflow.Path]]]:
    """The statements that access each buffer's storage, in program order, each with the path to it."""
    found: dict[ir.Buffer, list[tuple[ir.Stmt, dataflow.Path]]] = defaultdict(list)
    for stmt, path in dataflow.paths(block):
        for buffer in dict.fromkeys(access.region.buffer.storage for access in ir.own_accesses(stmt)):
            found[buffer].append((stmt, path))
    return dict(found)
