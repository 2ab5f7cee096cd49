"""Lets a warp leave an accumulator in the engine's memory, where it would only multiply its part by one.

Attention does that in each step in which no row of the warp has a new maximum. The pass needs the signals in place,
since all warps still hand the tile back:

    copy(o_held, o)                         parallel(i, j): changes |= decay[i] != 1
    parallel(i, j):                         if vote_any(changes):
        o[i, j] *= decay[i]        ->           copy(o_held, o)
    copy(o, o_held)                             parallel(i, j): o[i, j] *= decay[i]
                                                copy(o, o_held)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.context import Context


def skip_unit_factors(ctx: Context, body: ir.Block) -> ir.Block:
    if not ctx.chip.has(ir.operations.VOTE_ANY):
        return body
    changes: dict[ir.Stmt, ir.Block] = {}
    for load, path in dataflow.paths(body):
        if not isinstance(load, ir.Copy) or load.dst.buffer.memory != ir.FRAGMENT:
            continue
        block, position = path[-1]
        match block[position + 1 : position + 3]:
            case (ir.Parallel() as loop, ir.Copy(src, dst) as store) if (src, dst) == (load.dst, load.src):
                factor = _factor(loop, src.buffer)
                if factor is not None and not dataflow.is_live_after((*path[:-1], (block, position + 2)), src.buffer):
                    changes |= {load: (), store: (), loop: _guarded(ctx, loop, factor, (load, loop, store))}
                    text = f"warps rescale {src.buffer.name} only where a factor is not 1"
                    ctx.remark("schedule.rescaling", text, loop.span, buffers=(src.buffer.name,))
    return ir.replace_statements(body, dict(changes)) if changes else body


def _factor(loop: ir.Parallel, fragment: ir.Buffer) -> ir.Expr | None:
    """What the loop multiplies or divides each element by, if it does no more, and has that in registers."""
    own = fragment[loop.vars]
    match loop.body:
        case (ir.Store(buffer, indices, ir.Op("mul" | "div" as op, (left, right))),) if buffer[indices] is own:
            factor = right if left is own else left if right is own and op == "mul" else None
            read = [load.buffer for load in ir.loads_in(factor)]
            in_registers = all(each.memory in (ir.FRAGMENT, ir.LOCAL) and each is not fragment for each in read)
            return factor if in_registers and loop.layout == fragment.layout else None
    return None


def _guarded(ctx: Context, loop: ir.Parallel, factor: ir.Expr, work: ir.Block) -> ir.Block:
    changes = ctx.temporary("changes", (), ir.BOOL, ir.LOCAL)
    note = ir.Store(changes, (), ir.apply("or", changes[()], ir.negate(ir.equal(factor, 1))))
    test = ir.clone((dataclasses.replace(loop, body=(note,)),))
    ctx.prover.learn(test)
    in_warp = ir.Var("rescales", ir.BOOL)
    vote = ir.Call(ir.operations.VOTE_ANY, (changes[()], ctx.lane_mask(0, ctx.lanes.width)), in_warp)
    return ir.Store(changes, (), ir.FALSE), *test, vote, ir.If(in_warp, work)
