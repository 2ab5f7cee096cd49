"""From synchronised tile operations to the code of one thread."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower import dead_code, flatten, instructions, loops, roles, scalars, vectorise


def lower_to_threads(ctx: Context, body: ir.Block) -> ir.Block:
    for step in (
        roles.split_roles,
        instructions.expand_instructions,
        loops.distribute_loops,
        vectorise.vectorise,
        flatten.flatten,
        scalars.legalise,
        dead_code.remove_dead_code,
    ):
        ctx.prover.learn(body)
        body = step(ctx, body)
    return body
