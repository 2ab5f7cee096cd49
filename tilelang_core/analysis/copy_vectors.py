"""How threads share a copy whose instruction moves a vector each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.analysis import addressing
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import Layout
from tilelang_core.layout.spread import spread
from tilelang_core.plugin.chip import CopyInstruction

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context


def vector_layout(
    ctx: Context, copy: ir.Copy, instruction: CopyInstruction, team: Threads
) -> tuple[Layout, int] | None:
    """The layout of the vectors and their length, if every vector is aligned and never cut short by an edge."""
    tensor = copy.src.buffer
    shape = ir.as_ints(copy.dst.shape)
    columns = shape[-1]
    at = [ctx.index("i", extent) for extent in shape]
    length = min(
        addressing.vector_width(ctx, tensor, copy.source_at(at), at[-1], columns),
        addressing.vector_width(ctx, copy.dst.buffer, copy.dst.at(at), at[-1], columns),
    )
    # A gather of single elements may run across the tensor's rows, and then its own loop coalesces better.
    shortest = 2 if copy.gather and len(shape) > 1 else 1
    while length >= shortest and length * tensor.dtype.bits // 8 in instruction.vector_bytes:
        start = copy.source_at([*at[:-1], ctx.index("run", columns // length) * length])
        axis = -1 if copy.gather else copy.src.axes[-1]
        if addressing.is_whole_or_absent(ctx, tensor, start, axis, length):
            return spread((*shape[:-1], columns // length), team.size, ctx.lanes.width), length
        length //= 2
    return None
