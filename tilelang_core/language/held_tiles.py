"""Accumulators that an author keeps outside registers. Plugins give these operations their vendors' names."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.language import barriers
from tilelang_core.language.asynchronous import deferring
from tilelang_core.language.buffers import Buffer, Tile
from tilelang_core.language.clusters import block_rank_in_cluster
from tilelang_core.language.diagnostics import here
from tilelang_core.language.matrices import multiply
from tilelang_core.language.memory import allocate
from tilelang_core.language.parameters import Shape
from tilelang_core.language.trace import current
from tilelang_core.language.values import Scalar, truth


def allocate_held(shape: Shape, dtype: object) -> Buffer:
    """A tile for the memory of the chip's matrix engine. Where there is none, it is in shared memory."""
    barriers.ordered_by_hand()
    return allocate(shape, dtype, ir.SHARED, held_by_engine=True)


def start_product(
    A: Tile,
    B: Tile,
    C: Tile,
    transposes: tuple[bool, bool],
    clear: Scalar,
    barrier: Tile | None,
    paired: bool,
) -> None:
    """Starts a product into such a tile. If `paired`, each block has half of `B`, and only the first starts it."""
    trace = current()
    trace.open()
    with deferring():
        multiply(A, B, C, *transposes, 0, clear, paired=paired)
    if barrier is not None:
        arrive_after_products(barrier, paired=paired)
    issues = truth(block_rank_in_cluster() == 0) if paired else ir.TRUE
    trace.splice(list(ir.located(ir.when(issues, trace.close()), ir.Barrier(span=here()))))


def arrive_after_products(barrier: Tile, run: int = 0, paired: bool = False) -> None:
    """One of each `run` threads, or of all, arrives once its products are done. If `paired`, it does in both blocks."""
    for rank in (ir.ZERO, ir.ONE) if paired else (None,):
        barriers.signal_after_products(barrier, run, rank)
