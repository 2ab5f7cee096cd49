"""What the threads that the compiler adds to a block can do: they know only what follows from the arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context


def why_none(ctx: Context, body: ir.Block, warps: int = 1) -> str | None:
    """Why the block cannot get so many more warps, if it cannot."""
    launch = ctx.launch
    statements = list(ir.walk(body))
    if launch.by_hand or (launch.cluster > 1 and not _loads_before_meeting(body)):
        return "its author counts on the block's threads"
    if not ctx.options.specialize:
        return "the options forbid producer warps"
    if not ctx.fit.producer:
        return "its buffers would not fit"
    if not dataflow.contains(body, ir.Gemm):
        return "the kernel multiplies no matrices"
    if launch.threads + warps * ctx.lanes.width > ctx.lanes.max_threads:
        return "the block has no room for a producer warp"
    if launch.thread_shape[0] != launch.threads or launch.threads % ctx.lanes.width:
        return "the threads are not one row of whole warps"
    if any(isinstance(stmt, ir.Jump) and stmt.kind == "return" for stmt in statements):
        return "threads return early; put the work under an `if`"
    sees_whole_block = (ir.operations.EXTERN, ir.operations.SYNC_GRID)
    # A function that one iteration of `Parallel` calls cannot meet the other threads.
    for_elements = set(ir.walk(stmt for stmt in statements if isinstance(stmt, ir.Parallel)))
    calls = (stmt for stmt in statements if isinstance(stmt, ir.Call) and stmt not in for_elements)
    if any(call.operation in sees_whole_block for call in calls):
        return "the kernel counts on the block's size"
    return None


def unknown_values(ctx: Context, body: ir.Block) -> set[ir.Var | ir.Buffer]:
    """The variables and buffers whose values they cannot work out for themselves."""
    computed = [buffer for buffer in ir.writes(body) if buffer.memory != ir.LOCAL]
    # A tensor at a computed address is bound to the main threads' own variables.
    at_addresses = [buffer for buffer in ir.touches(body) if buffer.pointer is not None]
    return dataflow.tainted(body, [ctx.launch.thread, *computed, *at_addresses], results=True)


def cannot_follow(around: Iterable[ir.Stmt]) -> bool:
    """Whether these enclosing statements select some threads, or are loops that may end early."""
    return any(
        isinstance(outer, ir.Team) or (isinstance(outer, dataflow.Loop) and dataflow.leaves_early(outer.body))
        for outer in around
    )


def replayed(body: ir.Block, code: Iterable[ir.Stmt]) -> dict[ir.Buffer, ir.Buffer]:
    """Replacements for the variables that steer their `code`, which they then compute for themselves."""
    return {variable: dataclasses.replace(variable, replayed=True) for variable in dataflow.locals_behind(body, code)}


def _loads_before_meeting(body: ir.Block) -> bool:
    """Whether a producer can do all its work first, and then go through the cluster's barriers with the others."""
    meetings = [at for at, stmt in enumerate(body) if dataflow.contains([stmt], ir.ClusterBarrier)]
    if not all(isinstance(body[at], ir.ClusterBarrier) for at in meetings):
        return False
    later = ir.walk(body[meetings[0] :] if meetings else ())
    fills_tile = (isinstance(stmt, ir.Copy) and stmt.dst.buffer.memory != ir.GLOBAL for stmt in later)
    return not any(fills_tile) and not dataflow.contains(body[meetings[0] :] if meetings else (), ir.Gemm)
