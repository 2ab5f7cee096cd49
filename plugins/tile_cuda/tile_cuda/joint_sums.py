"""Sums several registers over a warp together, with less than half of the shuffles. The bits stay the same.

It runs on lowered code. In each step of a butterfly, two lanes work out the same sums. Here each takes half of them,
until a lane has one left, and the totals are then handed round. Eight sums take 17 shuffles in place of 40.
"""

from __future__ import annotations

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.lowering import Context

_GROUPS = (16, 8, 4)
"""So many sums go together. With fewer, the selections cost what the shuffles save."""
_FEWEST_STEPS = 4
_ALL_LANES = 2**ptx.WARP - 1


def sum_jointly(ctx: Context, body: ir.Block) -> ir.Block:
    def joined(loop: ir.Stmt) -> list[ir.Stmt] | None:
        if not isinstance(loop, ir.For) or loop.kind != "unrolled" or (ir.as_int(loop.extent) or 0) < _GROUPS[-1]:
            return None
        found = _butterfly(loop)
        if found is None:
            return None
        element, distances = found
        left = [
            ir.substitute(element, {loop.var: ir.Const(at, loop.var.dtype)}) for at in range(*ir.as_ints([loop.extent]))
        ]
        sums = [each for each in left if isinstance(each, ir.Load)]
        result: list[ir.Stmt] = []
        while sums:
            count = next((each for each in _GROUPS if each <= len(sums)), 1)
            result += _together(ctx, sums[:count], distances)
            sums = sums[count:]
        return result

    returns = any(isinstance(stmt, ir.Jump) and stmt.kind == "return" for stmt in ir.walk(body))
    return body if returns or ctx.launch.threads % ptx.WARP or ctx.launch.roles else ir.rewrite(body, stmt=joined)


def _butterfly(loop: ir.For) -> tuple[ir.Load, list[int]] | None:
    """The register that an iteration sums over lanes, and the distances in their order, if it does nothing else."""
    last = loop.body[-1] if loop.body else None
    if not isinstance(last, ir.Store) or last.buffer.memory != ir.LOCAL or last.buffer.dtype != ir.FLOAT32:
        return None
    if len(last.indices) != 1 or not _counts_up(last.indices[0], loop.var):
        return None
    element = last.buffer[last.indices]
    # What stands for the sum so far, and for the other lane's.
    own: set[ir.Expr] = {element}
    other: ir.Expr | None = None
    distances: list[int] = []
    for stmt in loop.body:
        if isinstance(stmt, ir.Call) and stmt.operation == ir.operations.SHUFFLE_XOR and other is None:
            distance, width, mask = (ir.as_int(arg) if isinstance(arg, ir.Expr) else None for arg in stmt.args[1:])
            is_new = distance is not None and distance in (1, 2, 4, 8, 16) and distance not in distances
            if stmt.args[0] not in own or not is_new or (width, mask) != (ptx.WARP, _ALL_LANES) or stmt.result is None:
                return None
            distances.append(distance or 0)
            other = stmt.result
            continue
        if not isinstance(stmt, ir.Let | ir.Store):
            return None
        if isinstance(stmt, ir.Store) and stmt.buffer[stmt.indices] is not element:
            return None
        target = stmt.var if isinstance(stmt, ir.Let) else element
        if stmt.value in own:
            own.add(target)
        elif other is not None and any(stmt.value is each + other for each in own):
            own, other = {target}, None
        else:
            return None
    return (element, distances) if other is None and len(distances) >= _FEWEST_STEPS else None


def _counts_up(index: ir.Expr, var: ir.Var) -> bool:
    """Whether each iteration has a register of its own."""
    if isinstance(index, ir.Op) and index.op == "add":
        rest = [arg for arg in index.args if arg is not var]
        return len(rest) == 1 and var not in ir.vars_in(rest) and not ir.loads_in(rest)
    return index is var


def _together(ctx: Context, registers: list[ir.Load], distances: list[int]) -> list[ir.Stmt]:
    lane = ctx.launch.thread
    result: list[ir.Stmt] = []

    def shuffled(operation: ir.Operation, value: ir.Expr, where: ir.Expr | int) -> ir.Var:
        other = ir.Var("other", value.dtype)
        arguments = (value, ir.as_expr(where), ir.as_expr(ptx.WARP), ctx.lane_mask(0, ptx.WARP))
        result.append(ir.Call(operation, arguments, other))
        return other

    def added(kept: ir.Expr, sent: ir.Expr, distance: int) -> ir.Var:
        total = ir.Var("total", kept.dtype)
        result.append(ir.Let(total, kept + shuffled(ir.operations.SHUFFLE_XOR, sent, distance)))
        return total

    sums: list[ir.Expr] = list(registers)
    halvings = distances[: len(registers).bit_length() - 1]
    for distance in halvings:
        is_lower = ir.equal(ir.binary("bitand", lane, distance), 0)
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [added(ir.select(is_lower, a, b), ir.select(is_lower, b, a), distance) for a, b in pairs]
    (total,) = sums
    for distance in distances[len(halvings) :]:
        total = added(total, total, distance)

    group = ir.binary("bitand", lane, ptx.WARP - 1 - sum(distances)) if sum(distances) < ptx.WARP - 1 else ir.ZERO
    for number, register in enumerate(registers):
        holder = sum(distance for bit, distance in enumerate(halvings) if number >> bit & 1)
        value = shuffled(ir.operations.SHUFFLE, total, group + holder) if halvings else total
        result.append(ir.Store(register.buffer, register.indices, value))
    return result
