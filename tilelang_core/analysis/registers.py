"""Estimates of the registers that a thread has and needs.

Only the vendor's compiler knows the true count. We count the 32-bit words that fragments take, and add a margin for
addresses, indices and temporaries. Each decision has its own margin in `Lanes`, since a wrong guess costs each
differently.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tilelang_core import ir
from tilelang_core.analysis import dataflow, liveness
from tilelang_core.plugin.chip import Lanes

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context

WORD_BITS = 32
_ALLOCATION_UNIT = 8
"""A thread is given its registers so many at a time."""
_CONSUMERS_PART = 15 / 16
"""What a producer leaves of a core's registers: it keeps about 32 for each of 128 threads, out of 65,536."""


def words(fragments: Iterable[ir.Buffer]) -> int:
    """The registers that each thread gives to fragments that have their layouts."""
    return sum(fragment.held.slots * fragment.dtype.bits for fragment in fragments) // WORD_BITS


def _fragments_in(block: Iterable[ir.Stmt]) -> set[ir.Buffer]:
    return {buffer for buffer in ir.touches(block) if buffer.memory == ir.FRAGMENT}


def _gemm_fragments(block: Iterable[ir.Stmt]) -> set[ir.Buffer]:
    return _fragments_in(stmt for stmt in block if isinstance(stmt, ir.Gemm))


def peak_words(body: ir.Block) -> int:
    """The most that all threads together hold in fragments at once. It needs no layouts, and so counts no replicas."""

    def is_carried(fragment: ir.Buffer, loop: dataflow.Loop, path: dataflow.Path) -> bool:
        return bool(dataflow.needs_old_value([loop], fragment))

    def size(fragment: ir.Buffer) -> int:
        return math.prod(fragment.dims) * fragment.dtype.bits // WORD_BITS

    return liveness.peak(liveness.intervals(body, _fragments_in(body), is_carried), size)


def peak_array_words(body: ir.Block, copies: Callable[[ir.Buffer], int] = lambda _: 1) -> int:
    """The most that one thread holds at once in the arrays of flat code, if it had so many `copies` of each."""

    def is_carried(array: ir.Buffer, loop: dataflow.Loop, path: dataflow.Path) -> bool:
        if loop not in inside:
            inside[loop] = dataflow.use_counts([loop])
        return isinstance(loop, ir.For) and loop.kind == "serial" and inside[loop][array] < uses[array]

    def size(array: ir.Buffer) -> int:
        return copies(array) * math.ceil(math.prod(array.dims) * array.dtype.bits / WORD_BITS)

    uses = dataflow.use_counts(body)
    inside: dict[ir.Stmt, Counter[ir.Buffer]] = {}
    arrays = {buffer for buffer in uses if buffer.memory == ir.LOCAL and ir.is_constant(buffer.shape)}
    return liveness.peak(liveness.intervals(body, arrays, is_carried), size)


def surely_spill(lanes: Lanes, total_words: int, threads: int) -> bool:
    """Whether fragments of that many words overflow the registers, even if they are spread evenly."""
    return total_words / threads > lanes.registers - lanes.spill_margin


def can_overlap_gemms(ctx: Context, loop: ir.For) -> bool:
    """Whether the operands of all the loop's own gemms can be live at once."""
    lanes = ctx.lanes
    share = int(lanes.core_registers * _CONSUMERS_PART) // ctx.launch.threads
    return words(_gemm_fragments(loop.body)) + lanes.overlap_margin <= min(lanes.registers, share)


def room_for_instruction(ctx: Context, unit_threads: int) -> int:
    """What is left for the result of one matrix instruction, which `unit_threads` threads run together."""
    has_producer = ctx.chip.producer is not None and not ctx.launch.by_hand
    return instruction_room(ctx.lanes, ctx.launch.threads, unit_threads, has_producer, ctx.launch.min_blocks_per_core)


def instruction_room(lanes: Lanes, threads: int, unit_threads: int, has_producer: bool, blocks: int = 1) -> int:
    """The same for any block, of which `blocks` share a core."""
    units = math.ceil(threads / unit_threads) + has_producer
    share = lanes.core_registers // (units * unit_threads * blocks)
    return share // _ALLOCATION_UNIT * _ALLOCATION_UNIT - lanes.instruction_margin


def room_for_prefetches(ctx: Context, loop: ir.For) -> int:
    """What is left, beside the operands of the loop's gemms, for tiles on their way to shared memory."""
    lanes = ctx.lanes
    share = min(lanes.registers, lanes.core_registers // ctx.launch.threads)
    operands = sum(words([fragment]) for fragment in _gemm_fragments(ir.walk(loop.body)))
    return share - lanes.prefetch_margin - operands


def fragment_registers(ctx: Context, body: ir.Block) -> int:
    """How many registers a thread wants if all fragments are live at once, with `Lanes.producer_margin` to spare."""
    return words(_fragments_in(body)) + ctx.lanes.producer_margin
