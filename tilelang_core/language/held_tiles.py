"""Accumulators that an author keeps outside registers. Plugins give these operations their vendors' names."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.language import barriers
from tilelang_core.language.asynchronous import deferring
from tilelang_core.language.block_scales import Scales, gemm_fields
from tilelang_core.language.buffers import Buffer, Tile, region_of
from tilelang_core.language.clusters import block_rank_in_cluster
from tilelang_core.language.diagnostics import here, invalid
from tilelang_core.language.matrices import multiply
from tilelang_core.language.memory import allocate
from tilelang_core.language.parameters import Shape
from tilelang_core.language.trace import current
from tilelang_core.language.values import Scalar, index, truth

_WORDS, _COLUMNS = 128, 4
"""Of one copy of scales."""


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
    scales: Scales | None = None,
) -> None:
    """Starts a product into such a tile. If `paired`, each block has half of `B`, and only the first starts it."""
    trace = current()
    fields = gemm_fields(A, B, transposes, scales, paired=paired) if scales else {}
    trace.open()
    with deferring():
        multiply(A, B, C, *transposes, 0, clear, paired=paired, **fields)
    if barrier is not None:
        arrive_after_products(barrier, paired=paired)
    _issue(trace.close(), paired)


def hold_scales(words: Tile, tile: Tile, column: Scalar, paired: bool) -> None:
    """Starts to copy each 128 words of a shared vector, as 32 rows of 4, into the next 4 columns of such a tile.

    Every 32 of the tile's 128 rows get them. The copy runs in order with the products of the thread that starts it.
    """
    source, target = region_of(words), region_of(tile)
    count = ir.as_int(source.extents[-1]) if len(source.shape) == 1 else None
    if source.buffer.memory != ir.SHARED or source.buffer.held_by_engine or not _is_words(source) or not count:
        raise invalid(f"{words} is not a row of 32-bit integers in shared memory.", "Keep four scales in each uint32.")
    if count % _WORDS:
        raise invalid(f"{words} has {count} words.", f"Give it a multiple of {_WORDS}.")
    if not target.buffer.held_by_engine or not _is_words(target) or target.buffer.dims[:-1] != (_WORDS,):
        raise invalid(f"{tile} cannot hold scales.", f"Allocate {_WORDS} rows of uint32 beside the accumulator.")
    first, columns = target.origin[1] + index(column), target.buffer.dims[1]
    if not 0 <= (ir.as_int(first) or 0) <= columns - count // _WORDS * _COLUMNS:
        cause = f"{tile} has {columns} columns, too few for {count} words from column {first} on."
        raise invalid(cause, f"Give it {_COLUMNS} for each {_WORDS} words.")
    *outer, start = source.origin
    calls = []
    for number in range(count // _WORDS):
        cells = ir.Address(target.buffer, (ir.ZERO, first + number * _COLUMNS), "w", 0)
        run = ir.Address(source.buffer, (*outer, start + number * _WORDS), "r", _WORDS)
        calls.append(ir.Call(explicit.HOLD_SCALES, (cells, run, ir.TRUE if paired else ir.FALSE)))
    _issue(tuple(calls), paired)


def _is_words(region: ir.Region) -> bool:
    return region.buffer.dtype.is_integer and region.buffer.dtype.bits == 32


def _issue(work: ir.Block, paired: bool) -> None:
    """Of a pair, only the first block does."""
    issues = truth(block_rank_in_cluster() == 0) if paired else ir.TRUE
    current().splice(list(ir.located(ir.when(issues, work), ir.Barrier(span=here()))))


def arrive_after_products(barrier: Tile, run: int = 0, paired: bool = False) -> None:
    """One of each `run` threads, or of all, arrives once its products are done. If `paired`, it does in both blocks."""
    for rank in (ir.ZERO, ir.ONE) if paired else (None,):
        barriers.signal_after_products(barrier, run, rank)
