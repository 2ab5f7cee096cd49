"""Where each block reads its own stretch of a large tensor, has it fetch a later block's stretch into L2.

Needs a grid of one dimension, and copies that have become `Parallel` loops. Leaves one request for each such tensor:

                                        if thread == 0 and block + 768 < rows:
    parallel j in 4096:          ->         fetch_to_l2(&X[block + 768, 0], 8192)
        x[j] = X[block, j]              parallel j in 4096:
                                            x[j] = X[block, j]
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.lowering import Context

_AHEAD_BYTES = 6 << 20
"""Much less leaves memory idle while blocks compute. Much more is evicted before it is used."""
_FEWEST_LEADS = 4
"""The first blocks are fetched for by none, so the grid must be several times as long as the lead."""
_UNIT_BYTES = 16
"""The instruction's address and size are multiples of this."""
_STRETCH_BYTES = range(2048, 65536 + 1, _UNIT_BYTES)
"""The sizes of stretch that get one request each."""
FETCH = ptx.operation(
    "fetch_to_l2",
    "const void* start, int bytes",
    ptx.asm("cp.async.bulk.prefetch.L2.global [%0], %1;", (), ['"l"(start)', '"r"(bytes)']),
)


class _Stretch(NamedTuple):
    """Adjacent elements that a block surely reads, and from whose end the next block reads on."""

    first: tuple[ir.Expr, ...]
    last: tuple[ir.Expr, ...]
    bytes: int


def fetch_ahead(ctx: Context, body: ir.Block) -> ir.Block:
    launch = ctx.launch
    if launch.cluster > 1:
        return body  # There it costs more than it saves.
    if launch.grid[1:] != (ir.ONE, ir.ONE) or any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(body)):
        return body
    stretches = _stretches(ctx, body)
    if not stretches:
        return body
    lead = _AHEAD_BYTES // sum(stretch.bytes for stretch in stretches.values())
    if ctx.prover.bounds(launch.grid[0])[1] < _FEWEST_LEADS * lead:
        return body
    text = f"each block fetches into L2 what the block {lead} later will read"
    ctx.remark("schedule.l2_prefetch", text, launch.span)

    later = {launch.blocks[0]: launch.blocks[0] + lead}
    fetches: list[ir.Stmt] = []
    for tensor, stretch in stretches.items():
        last = ir.substitute(stretch.last, later)
        is_inside = ir.all_of(index < extent for index, extent in zip(last, tensor.shape, strict=True))
        start = ir.Address(tensor, ir.substitute(stretch.first, later), "r", 0)
        fetch = ir.Call(FETCH, (start, ir.as_expr(stretch.bytes)), span=launch.span)
        fetches.append(ir.If(is_inside, (fetch,), span=launch.span))
    return (ir.If(ir.equal(launch.thread, 0), tuple(fetches), span=launch.span), *body)


def _stretches(ctx: Context, body: ir.Block) -> dict[ir.Buffer, _Stretch]:
    """For the tensors that the kernel only reads. A loop under a condition does not count."""
    written = ir.writes(body)
    stretches: dict[ir.Buffer, _Stretch] = {}
    for loop in body:
        if not isinstance(loop, ir.Parallel):
            continue
        for load in ir.loads_in(*loop.body):
            if load.buffer.storage not in written and (stretch := _stretch(ctx, loop, load)):
                stretches[load.buffer] = stretch
    return stretches


def _stretch(ctx: Context, loop: ir.Parallel, load: ir.Load) -> _Stretch | None:
    tensor = load.buffer
    block = ctx.launch.blocks[0]
    count = math.prod(ir.as_ints(loop.extents))
    size = count * load.dtype.bits // 8
    if tensor.memory != ir.GLOBAL or tensor.strides or ctx.alignment(tensor) % _UNIT_BYTES:
        return None
    if size not in _STRETCH_BYTES or ir.loads_in(load.indices) or not ir.vars_in(load.indices) <= {block, *loop.vars}:
        return None
    position = block * count + ir.flatten(loop.vars, loop.extents)
    if not ctx.prover.proves(ir.equal(ir.flatten(load.indices, tensor.shape), position)):
        return None
    first_point = {var: ir.Const(0, var.dtype) for var in loop.vars}
    last_point = {var: extent - 1 for var, extent in zip(loop.vars, loop.extents, strict=True)}
    return _Stretch(ir.substitute(load.indices, first_point), ir.substitute(load.indices, last_point), size)
