"""Expands the copies that an author starts by hand, and keeps every use of a channel within its slots.

Needs an engine on each `Transfer` and `Fetch`. What an instruction needs and cannot be proven is tested when it runs:

    transfer(A[top :+ 64, left :+ 64], a, ready[0])     ->      if thread == 0:
                                                                    if left % 8 == 0:
                                                                        expect(ready[0], 8192); load_box(...)
                                                                    else:
                                                                        for i, j: a[i, j] = A[top + i, left + j]
"""

from __future__ import annotations

import math

from tilelang_core import ir
from tilelang_core.analysis import addressing
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.ir import explicit
from tilelang_core.passes.common import transfers
from tilelang_core.passes.context import Context
from tilelang_core.plugin.chip import CopyInstruction
from tilelang_core.transforms import plain_ordering


def expand_transfers(ctx: Context, body: ir.Block) -> ir.Block:
    def expand(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        match stmt:
            case explicit.Transfer():
                return ir.when(transfers.is_leader(ctx, stmt, team), _by_leader(ctx, stmt))
            case ir.Copy(src, dst) if ctx.chip.engine(stmt.engine).one_thread:
                whole = explicit.Transfer(src, dst, instruction=stmt.instruction, engine=stmt.engine)
                return ir.when(transfers.is_leader(ctx, whole, team), _by_leader(ctx, whole))
            case explicit.Fetch():
                return _fetch(ctx, stmt)
            case ir.Signal() | ir.Await() | explicit.Expect():
                return ir.when(_has_slot(ctx, stmt.channel, stmt.slot), [stmt])
        return None

    return ctx.rewrite(body, expand)


def _has_slot(ctx: Context, channel: ir.Channel, slot: ir.Expr) -> ir.Expr:
    assert channel.state is not None
    return addressing.in_bounds(ctx, channel.state, (slot,))


def _is_inside(ctx: Context, region: ir.Region) -> ir.Expr:
    last = [start + (extent - 1) for start, extent in zip(region.origin, region.extents, strict=True)]
    return ir.all_of(addressing.in_bounds(ctx, region.buffer, corner) for corner in (region.origin, last))


def _by_leader(ctx: Context, transfer: explicit.Transfer) -> ir.Block:
    instruction = next(each for each in ctx.chip.copy_instructions if each.name == transfer.instruction)
    src, dst = transfer.src, transfer.dst
    needs = [_is_inside(ctx, dst if dst.buffer.memory == ir.SHARED else src)]
    if instruction.requires:
        needs += [test for test in instruction.requires(ctx, ir.Copy(src, dst)) if not ctx.prover.proves(test)]
    if transfer.channel:
        needs.append(_has_slot(ctx, transfer.channel, transfer.slot))
    return ir.when(ir.all_of(needs), _on_engine(ctx, transfer, instruction), _by_elements(ctx, transfer))


def _on_engine(ctx: Context, transfer: explicit.Transfer, instruction: CopyInstruction) -> ir.Block:
    channel = transfer.channel
    is_paired = any(isinstance(stmt, ir.Gemm) and stmt.paired for stmt in ir.walk(ctx.launch.body))
    to_first = bool(is_paired and channel and channel.of_cluster and transfer.multicast.bit_count() < 2)

    def start(multicast: int) -> ir.Block:
        assert instruction.expand is not None
        ends = transfer.src, transfer.dst
        copy = ir.Copy(*ends, instruction.name, multicast=multicast, eviction=transfer.eviction, engine=transfer.engine)
        signal = channel and ir.Signal(channel, slot=transfer.slot, rank=ir.ZERO if to_first else None)
        return tuple(instruction.expand(ctx, copy, signal))

    if channel is None:
        return start(0)
    size = math.prod(ir.as_ints(transfer.dst.shape)) * transfer.dst.buffer.dtype.bits // 8
    expect = explicit.Expect(channel, transfer.slot, ir.as_expr(size), to_first)
    mask = transfer.multicast
    if mask.bit_count() < 2:
        return expect, *start(0)
    rank = ctx.launch.blocks[0] % ctx.launch.cluster
    is_outside = ir.equal(ir.binary("bitand", ir.binary("shr", mask, rank), 1), 0)
    is_sender = ir.equal(rank, (mask & -mask).bit_length() - 1)
    others = () if mask == (1 << ctx.launch.cluster) - 1 else ir.when(is_outside, start(0))
    return expect, *ir.when(is_sender, start(mask), others)


def _by_elements(ctx: Context, copy: explicit.Transfer | explicit.Fetch) -> ir.Block:
    """Synchronisation counted on the engine, so the fence that the thread's own stores need comes with them."""
    loops = plain_ordering.by_elements(copy)
    ctx.prover.learn(loops)
    rules = (rule for rule in ctx.chip.sync_rules if copy.engine in (rule.first, rule.then))
    in_use = {stmt.engine for stmt in ir.walk(ctx.launch.body)}
    return (*loops, *map(ir.Fence, dict.fromkeys(rule.fence for rule in rules if rule.fence and rule.then in in_use)))


def _fetch(ctx: Context, fetch: explicit.Fetch) -> ir.Block:
    instruction = ctx.chip.async_copy
    assert instruction is not None and instruction.vector is not None
    src, dst = fetch.src, fetch.dst
    (count,) = ir.as_ints(dst.extents[-1:])
    needs = [_is_inside(ctx, dst)]
    for side in (src, dst):
        position = addressing.offset(ctx, side.buffer, side.origin)
        if not ctx.prover.divides(count, position):
            needs.append(ir.equal(position % count, 0))
    if not addressing.is_whole_or_absent(ctx, src.buffer, src.origin, len(src.origin) - 1, count):
        column = src.origin[-1]
        needs += [column >= 0, column <= src.buffer.shape[-1] - count]

    valid = ir.all_of([fetch.valid, addressing.in_bounds(ctx, src.buffer, src.origin)])
    ends = ir.Address(dst.buffer, dst.origin, "w", count), ir.Address(src.buffer, src.origin, "r", count)
    call = ir.Call(instruction.vector(count * dst.buffer.dtype.bits // 8), (*ends, valid), engine=fetch.engine)
    return ir.when(ir.all_of(needs), [call], _by_elements(ctx, fetch))
