"""Gives the copies that an author starts by hand their engines, or else leaves them to the threads.

Needs teams, and the layouts of shared tiles. Leaves each `Transfer` and `Fetch` with an engine, if one can do it. A
copy by threads is finished sooner than any wait can tell, so the author's waits stay as they are:

    transfer(A[...], a, ready[0])     ->      transfer(A[...], a, ready[0], instruction='...', engine='...')
    transfer(B[...], b, ready[0])             copy(B[...], b); team_barrier()     # B is not aligned
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import addressing
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.ir import explicit
from tilelang_core.passes.common import transfers
from tilelang_core.passes.context import Context
from tilelang_core.transforms import plain_ordering


def select_transfers(ctx: Context, body: ir.Block) -> ir.Block:
    def select(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        if isinstance(stmt, explicit.Transfer):
            return _transfer(ctx, stmt, team)
        return _fetch(ctx, stmt) if isinstance(stmt, explicit.Fetch) else None

    return ctx.rewrite(body, select)


def _transfer(ctx: Context, transfer: explicit.Transfer, team: Threads) -> ir.Block:
    src, dst = transfer.src.buffer, transfer.dst.buffer
    passed_over: list[str] = []
    for instruction in ctx.chip.copy_instructions:
        if (instruction.source, instruction.destination) != (src.memory, dst.memory) or not instruction.expand:
            continue
        if instruction.adds or instruction.gathers:
            continue
        if ctx.launch.safe_value(src) is not None:
            reason: str | None = "it pads with zeros only"
        else:
            copy = ir.Copy(transfer.src, transfer.dst, multicast=transfer.multicast)
            reason = instruction.refuses(ctx, copy) if instruction.refuses else None
        if reason is None:
            _report(ctx, transfer, instruction.name, passed_over)
            return (dataclasses.replace(transfer, instruction=instruction.name, engine=instruction.engine),)
        passed_over.append(f"{instruction.name}: {reason}")
    _report(ctx, transfer, "loads and stores", passed_over)
    return transfers.by_threads(ctx, transfer, team)


def _fetch(ctx: Context, fetch: explicit.Fetch) -> ir.Block:
    instruction = ctx.chip.async_copy
    assert instruction is not None
    (count,) = ir.as_ints(fetch.dst.extents[-1:])
    size = count * fetch.dst.buffer.dtype.bits // 8
    reason = None
    if size not in instruction.vector_bytes:
        reason = f"it cannot copy {size} bytes"
    elif any(ctx.alignment(side.buffer) % size or not _is_adjacent(ctx, side) for side in (fetch.src, fetch.dst)):
        reason = f"the elements are not known to be {size} adjacent, aligned bytes"
    elif ctx.launch.safe_value(fetch.src.buffer) is not None:
        reason = "it pads with zeros only"
    if reason:
        _report(ctx, fetch, "loads and stores", [f"{instruction.name}: {reason}"])
        return plain_ordering.by_elements(fetch)
    _report(ctx, fetch, instruction.name, [])
    return (dataclasses.replace(fetch, engine=instruction.engine),)


def _is_adjacent(ctx: Context, vector: ir.Region) -> bool:
    if layout := addressing.arrangement(ctx, vector.buffer):
        return layout.run("address", len(vector.origin) - 1) % ir.as_ints(vector.extents)[-1] == 0
    return vector.buffer.steps[-1] is ir.ONE


def _report(ctx: Context, copy: explicit.Transfer | explicit.Fetch, name: str, passed_over: list[str]) -> None:
    ends = (copy.src.buffer.name, copy.dst.buffer.name)
    text = f"the copy from {ends[0]} to {ends[1]} uses {name}"
    ctx.remark("instruction.copy", text, copy.span, instruction=name, passed_over=tuple(passed_over), buffers=ends)
