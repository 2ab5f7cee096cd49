"""Accumulators that an author keeps outside registers. Plugins give these operations their vendors' names."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.language import barriers
from tilelang_core.language.buffers import Buffer, Tile
from tilelang_core.language.memory import allocate
from tilelang_core.language.parameters import Shape
from tilelang_core.language.trace import current, emit


def allocate_held(shape: Shape, dtype: object) -> Buffer:
    """A tile for the memory of the chip's matrix engine. Where there is none, it is in shared memory."""
    barriers.ordered_by_hand()
    return allocate(shape, dtype, ir.SHARED, held_by_engine=True)


def arrive_after_products(barrier: Tile, run: int = 0) -> None:
    """One thread arrives once its products into such tiles are done: one of each `run` threads, or else of all."""
    channel, slot = barriers.barrier_slot(barrier)
    x, y, z = current().kernel().thread_shape
    emit(ir.Signal(channel, slot=slot, leaders=run or x * y * z))
