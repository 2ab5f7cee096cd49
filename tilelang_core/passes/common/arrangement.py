"""Gives a shared tile the layout that the chip's matrix instructions read."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.passes.context import Context


def arrange(ctx: Context, buffer: ir.Buffer) -> ir.Buffer:
    """The tile, laid out as the chip's matrix instructions like it."""
    memory = ctx.chip.memory(buffer.memory)
    choose = memory.arrange if memory and memory.arrange else ctx.chip.tile_layout
    if choose and ir.is_constant(buffer.shape) and (layout := choose(buffer)):
        return dataclasses.replace(buffer, layout=layout)
    return buffer
