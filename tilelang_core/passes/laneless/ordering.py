"""How the shared allocation and hand-over apply where every pipe is an agent."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from tilelang_core import ir
from tilelang_core.ir import pipes
from tilelang_core.passes import allocate
from tilelang_core.passes import hand_over as shared
from tilelang_core.passes.context import Context


def _engines(ctx: Context, body: ir.Block) -> dict[ir.Buffer, set[str]]:
    users: dict[ir.Buffer, set[str]] = defaultdict(set)
    for stmt in ir.walk(body):
        for region, _ in ir.own_accesses(stmt):
            users[region.buffer.storage].add(ctx.chip.engine(stmt.engine).name)
    return users


def pack(ctx: Context, body: ir.Block) -> ir.Block:
    """Pipes that share bytes must take turns, so they only do in a memory that would otherwise overflow."""
    rings = set(ctx.versions)
    ctx.pinned = rings | {buffer for buffer, users in _engines(ctx, body).items() if users != {ctx.cores.engine}}
    allocate.allocate(ctx, body)
    full = {m.name for m in ctx.chip.memories if ctx.prover.bounds(ctx.memory_use[m.name])[0] > m.capacity}
    if full:
        ctx.pinned = rings | {buffer for buffer in ctx.pinned if buffer.memory not in full}
        allocate.allocate(ctx, body)
    return body


def hand_over(ctx: Context, body: ir.Block) -> ir.Block:
    """An author who writes signals between cores orders the tensors that they share, and more could deadlock.

    Each kind of core then has a stand-in for the tensor, so that only its own pipes are ordered.
    """
    if not any(isinstance(stmt, pipes.Post | pipes.Take) for stmt in ir.walk(body)):
        return shared.hand_over(ctx, body)
    main = ctx.chip.engine("").role
    tensors = [b for b in ir.buffers_in(body) if b.memory == ir.GLOBAL and b not in ctx.workspaces]
    stand_ins = {tensor: dataclasses.replace(tensor, base=None) for tensor in tensors}
    body = ir.rewrite(
        body, stmt=lambda stmt: None if ctx.chip.engine(stmt.engine).role == main else ir.substitute(stmt, stand_ins)
    )
    return ir.substitute(shared.hand_over(ctx, body), {stand_in: tensor for tensor, stand_in in stand_ins.items()})
