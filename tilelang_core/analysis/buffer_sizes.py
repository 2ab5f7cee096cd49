"""How many bytes on-chip buffers take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tilelang_core import ir

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context


def slot_bytes(ctx: Context, buffer: ir.Buffer) -> ir.Expr:
    """The size of one version of a buffer, padded so that the next is aligned too."""
    alignment = ctx.alignment(buffer)
    memory = ctx.chip.memory(buffer.memory)
    shape = memory.padded(buffer) if memory else buffer.shape
    elements = ir.as_expr(buffer.layout.size("address")) if buffer.layout else ir.product(shape)
    unpadded = ir.ceildiv(elements * buffer.dtype.bits, 8)
    return ir.ceildiv(unpadded, alignment) * alignment


def total_bytes(ctx: Context, buffer: ir.Buffer) -> ir.Expr:
    """The size of all its versions."""
    return slot_bytes(ctx, buffer) * buffer.versions


def share(ctx: Context, memory: str) -> int:
    """The bytes of a memory that a block can have, beside the others that its author wants on its core."""
    found = ctx.chip.memory(memory)
    return found.capacity // ctx.launch.min_blocks_per_core if found else 0


def appended(ctx: Context, allocation: ir.Allocation, buffers: Iterable[ir.Buffer]) -> ir.Allocation:
    """With each buffer put after all others in its memory."""
    addresses = dict(allocation.addresses)
    memory_use = dict(allocation.memory_use)
    for buffer in buffers:
        alignment = ctx.alignment(buffer)
        addresses[buffer] = ir.ceildiv(memory_use[buffer.memory], alignment) * alignment
        memory_use[buffer.memory] = addresses[buffer] + total_bytes(ctx, buffer)
    return ir.Allocation(addresses, allocation.packed, memory_use)
