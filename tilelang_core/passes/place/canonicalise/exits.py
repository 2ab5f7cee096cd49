"""Says an early `continue` or `return` as a branch, under which loads can still run ahead.

for k in pipelined(n):                  for k in pipelined(n):
    if Mask[k] == 0: continue    ->         if Mask[k] != 0:
    copy(A[k], a)                               copy(A[k], a)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context

_DEEPEST = 8
"""Each exit nests all that follows it one level deeper."""


def as_branches(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.launch.by_hand or not dataflow.contains(body, ir.Jump):
        return body
    uniformity = ctx.uniformity(body)

    def visit(block: ir.Block, kind: str | None, depth: int = 0) -> ir.Block:
        """`kind` is the jump that leads to where this block ends anyway."""
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(block):
            rest = block[position + 1 :]
            match stmt:
                case ir.If(condition, (*before, ir.Jump(jump)), ()) if jump == kind and depth < _DEEPEST:
                    if dataflow.contains(rest, ir.Copy | ir.Gemm) and uniformity.agrees(stmt, condition):
                        arms = visit(tuple(before), None), visit(rest, kind, depth + 1)
                        return (*result, _branch(stmt, *arms))
            if isinstance(stmt, dataflow.Loop):
                stmt = ir.map_blocks(stmt, lambda nested: visit(nested, "continue"))
            elif isinstance(stmt, ir.If):
                stmt = dataclasses.replace(
                    stmt, then=visit(stmt.then, None if rest else kind), otherwise=visit(stmt.otherwise, None)
                )
            result.append(stmt)
        return tuple(result)

    return visit(body, "return")


def _branch(like: ir.If, then: ir.Block, otherwise: ir.Block) -> ir.If:
    if then:
        return dataclasses.replace(like, then=then, otherwise=otherwise)
    return dataclasses.replace(like, condition=ir.negate(like.condition), then=otherwise)
