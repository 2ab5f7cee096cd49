"""Allocates a block's columns of tensor memory, which the hardware deals out at run time, and gives them back.

if warp == 0: tcgen05_alloc_256(&word)
barrier(); tensor_base = word
...
signal(done)
if warp == 0: await(done); tcgen05_dealloc_256(tensor_base)
"""

from __future__ import annotations

import dataclasses
import functools

from tile_cuda import ptx, tcgen05
from tile_cuda.tensor_memory import BASE, COLUMN_BYTES, COLUMNS, LANES, NAME, rows_at_once
from tilelang_core import ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.lowering import Context

ENGINE = "tcgen05_dealloc"
"""Like a product, it follows other threads' moves only if they have passed a fence."""
_FEWEST_COLUMNS = 32
"""Of an allocation, which is a power of two."""
_CORE_SHARED_BYTES = 228 * 1024
_STATE_BYTES = 16
"""In shared memory: a barrier, and the word in which an allocation leaves its address."""
_UPPER_LANES = 16 * COLUMN_BYTES // LANES
"""In bytes, from the first lane of a quarter."""


def share_lanes(ctx: Context, body: ir.Block) -> ir.Block | ir.Launch:
    """Where columns are short, tiles that take half of each warp's lanes share theirs two by two."""
    allocation = ctx.launch.allocation
    if ctx.prover.proves(allocation.memory_use[NAME] <= COLUMNS * COLUMN_BYTES):
        return body
    sizes = {tile: end - start for tile, (start, end) in allocation.packed.items() if tile.memory == NAME}
    # An A in tensor memory must be in the same lanes as its result.
    gemms = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm) and stmt.a.buffer.memory == NAME]
    tied = ir.touches(gemms)
    halves = [tile for tile in sizes if rows_at_once(tile.dims[-2]) < LANES]

    addresses = dict(allocation.addresses)
    ends = [0, 0]  # Of the lower lanes, and of the upper.
    for tile in sorted(sizes, key=lambda tile: (tile in halves, tile not in tied, -sizes[tile])):
        side = int(tile in halves and tile not in tied and ends[1] < ends[0])
        addresses[tile] = ir.as_expr(ends[side] + side * _UPPER_LANES)
        ends[side] += sizes[tile]
        if tile not in halves:
            ends[1] = ends[0]
    packed = {tile: span for tile, span in allocation.packed.items() if tile not in sizes}
    memory_use = {**allocation.memory_use, NAME: ir.as_expr(max(ends))}
    return dataclasses.replace(ctx.launch, allocation=ir.Allocation(addresses, packed, memory_use))


@functools.cache
def _allocation(columns: int, blocks: int) -> tuple[ir.Operation, ir.Operation]:
    """The operations that take so many columns, and give them back."""
    take = f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [%0], {columns};"
    no_more = f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;"
    give = f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 %0, {columns};"
    taking = ptx.asm(take, (), ['"r"(tl_shared(base))']), ptx.asm(no_more)
    paired = "_paired" * (blocks > 1)
    return (
        ptx.operation(f"tcgen05_alloc_{columns}{paired}", "unsigned* base", *taking),
        ptx.operation(f"tcgen05_dealloc_{columns}{paired}", "unsigned base", ptx.asm(give, (), ['"r"(base)'])),
    )


def reserved_bytes(body: ir.Block) -> int:
    """Of shared memory, with room to align them."""
    return 2 * _STATE_BYTES if any(buffer.memory == NAME for buffer in ir.touches(body)) else 0


def allocate(ctx: Context, body: ir.Block) -> ir.Block | ir.Launch:
    """It runs on lowered code. The last barrier is in memory, since an author may be using every numbered one."""
    launch = ctx.launch
    (used,) = ir.as_ints([launch.allocation.memory_use[NAME]])
    if not used:
        return body
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Jump) and stmt.kind == "return":
            raise UnsupportedError("a block with tensor memory cannot return early", stmt.span, "use an `if` instead")
    columns = max(_FEWEST_COLUMNS, 1 << (used // COLUMN_BYTES - 1).bit_length())
    is_paired = tcgen05.is_paired(body)
    taking, giving = _allocation(columns, 2 if is_paired else 1)
    word = ir.Buffer("tensor_base_word", (ir.ONE,), ir.UINT32, ir.SHARED)
    state = ir.Buffer("tensor_done", (ir.ONE,), ir.UINT64, ir.SHARED, holds_signals=True)
    done = ir.Channel("", ir.Ring("slots", 1), "", "", launch.threads, state=state, counts=(launch.threads,))
    is_first_warp = ir.equal(ctx.warp, 0)
    take = ir.If(is_first_warp, (ir.Call(taking, (ir.Address(word, (ir.ZERO,), "w", 1),)),))
    give = ir.Call(giving, (BASE,), engine=ENGINE)
    thread = ctx.thread if launch.roles else launch.thread
    opening: ir.Block = take, ir.If(ir.equal(thread, 0), (ir.Open((done,)),))
    # The program's own threads have waited for every product.
    closing = ir.Signal(done), ir.If(is_first_warp, (ir.Await(done), give))

    def close(stmt: ir.Stmt) -> ir.Stmt | None:
        is_main = isinstance(stmt, ir.Team) and stmt.role == launch.roles[0].name
        return ir.map_blocks(stmt, lambda program: (*program, *closing)) if is_main else None

    opens = [at for at, stmt in enumerate(body) if any(isinstance(inner, ir.Open) for inner in ir.walk([stmt]))]
    start, rest = (
        (body[: opens[0] + 2], body[opens[0] + 2 :])
        if opens
        else ((ir.ClusterBarrier() if is_paired else ir.Barrier(),), body)
    )
    if is_paired:
        # Both blocks must have started, and later both must be done. Added roles end with such a barrier already.
        meeting = () if launch.roles else (ir.ClusterBarrier(),)
        opening, rest = (ir.ClusterBarrier(), take), (*rest, *meeting, ir.If(is_first_warp, (give,)))
    else:
        rest = ir.rewrite(rest, stmt=close) if launch.roles else (*rest, *closing)
    body = ir.located((*opening, *start, ir.Let(BASE, word[0]), *rest), ir.Barrier(span=launch.span))
    return dataclasses.replace(launch, body=body, allocation=_with_state(launch.allocation, state, word, columns))


def _with_state(allocation: ir.Allocation, state: ir.Buffer, word: ir.Buffer, columns: int) -> ir.Allocation:
    """It also pads shared memory, so that no more blocks share a core than can have their columns.

    Another would wait in `tcgen05.alloc`, and hang a block that waits for it.
    """
    address = ir.ceildiv(allocation.memory_use[ir.SHARED], _STATE_BYTES) * _STATE_BYTES
    used = ir.binary("max", address + _STATE_BYTES, _CORE_SHARED_BYTES // (COLUMNS // columns + 1))
    addresses = {**allocation.addresses, state: address, word: address + state.dtype.bytes}
    return ir.Allocation(addresses, allocation.packed, {**allocation.memory_use, ir.SHARED: used})
