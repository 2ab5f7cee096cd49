"""Loops in which a thread may be waiting for another's store."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.passes import addressing, dataflow
from tilelang_core.passes.sequential.divergence import Divergence, is_collective


def polls_global_memory(stmt: ir.Stmt) -> bool:
    """Whether it has a `while` loop that looks at a tensor atomically, or does nothing but look at one."""

    def watched(loop: ir.While) -> set[ir.Buffer]:
        atomics = (inner for inner in ir.walk(loop.body) if isinstance(inner, ir.Atomic) and inner.result is not None)
        return {atomic.buffer for atomic in atomics} if ir.writes([loop]) else ir.reads([loop])

    loops = (inner for inner in ir.walk([stmt]) if isinstance(inner, ir.While))
    return any(buffer.memory == ir.GLOBAL for loop in loops for buffer in watched(loop))


def state_of(divergence: Divergence, loop: ir.While) -> list[ir.Expr] | None:
    """The values of which a round must change one to get any further, if only the block's threads can end the loop."""
    nested, state = list(ir.walk([loop])), []
    inner = {var for stmt in nested for var in ir.bound_by(stmt)}
    for region in dict.fromkeys(region for region, writes in ir.accesses([loop]) if writes):
        buffer = region.buffer
        moves = region.shape or ir.vars_in(region) & inner or ir.loads_in(region) or buffer.memory == ir.GLOBAL
        if moves or addressing.in_bounds(divergence.ctx, buffer, region.origin) is not ir.TRUE:
            return None
        # A count of tries matters only if the loop looks at it.
        others = (stmt for stmt in nested if not (isinstance(stmt, ir.Store) and stmt.buffer is buffer))
        if buffer.memory != ir.LOCAL or any(dataflow.depends_on(stmt, {buffer.storage}) for stmt in others):
            state.append(buffer[region.origin])
    # The state is compared at the end of a round, so each sweep of the scheduler must get there.
    takes_long = any(
        is_collective(stmt)
        or (isinstance(stmt, ir.Barrier) and state)
        or (isinstance(stmt, dataflow.Loop) and not divergence.is_indivisible(stmt))
        for stmt in nested[1:]
    )
    return None if takes_long or polls_global_memory(loop) else list(state)
