"""Gives a block more threads where its fragments would surely spill, and the program cannot tell how many it has.

It takes a traced launch and changes only `thread_shape`. A 256×256 float32 accumulator would take 512 registers from
each of 128 threads, so the thread count is doubled for as long as that helps. It is also doubled where each core gets
one block or two, whose few warps could not hide one another's waits.
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import occupancy, registers
from tilelang_core.ir import explicit
from tilelang_core.plugin.chip import Chip

_SCHEDULERS = 4
"""A core issues for so many warps at once. With no more than that, every wait leaves a scheduler idle."""
_BUSY_WORDS = 128
"""With so many registers of fragments in each thread, there is work for twice the threads."""
_HARMLESS_CALLS = (ir.operations.ASSUME, ir.operations.ASSERT, explicit.RELEASE_LAUNCH)
"""They do the same however many threads run them."""


def widened(launch: ir.Launch, chip: Chip) -> ir.Launch:
    """The launch itself, if it keeps its threads."""
    lanes = chip.lanes
    if lanes is None or lanes.sequential or sees_threads(launch):
        return launch
    # Beyond this, threads only divide the same registers more finely.
    most = min(lanes.max_threads, lanes.core_registers // (lanes.registers * launch.min_blocks_per_core))
    if 2 * launch.threads > most:
        return launch
    words = registers.peak_words(launch.body)
    threads = launch.threads
    while 2 * threads <= most and registers.surely_spill(lanes, words, threads):
        threads *= 2
    if threads == launch.threads and (_leaves_cores_waiting(launch, chip, words) or _gathers_slowly(launch, chip)):
        threads *= 2
    if threads == launch.threads:
        return launch
    return dataclasses.replace(launch, thread_shape=(threads, 1, 1))


def _leaves_cores_waiting(launch: ir.Launch, chip: Chip, words: int) -> bool:
    """Whether a lone block on each core goes through much work on fragments, with nothing loaded ahead."""
    assert chip.lanes is not None
    is_lone = ir.is_constant(launch.grid) and math.prod(ir.as_ints(launch.grid)) <= chip.rates.cores
    if not is_lone or launch.threads != _SCHEDULERS * chip.lanes.width or words < _BUSY_WORDS * launch.threads:
        return False
    statements = list(ir.walk(launch.body))
    loops = [stmt for stmt in statements if isinstance(stmt, ir.For)]
    if any(loop.stages > 1 for loop in loops) or not any(isinstance(stmt, ir.Parallel) for stmt in ir.walk(loops)):
        return False
    # Warps that shared the rows of a left operand in registers would have to exchange it.
    kept = (stmt for stmt in statements if isinstance(stmt, ir.Gemm) and stmt.a.buffer.memory == ir.FRAGMENT)
    return all(gemm.sizes[0] >= launch.threads for gemm in kept)


def _gathers_slowly(launch: ir.Launch, chip: Chip) -> bool:
    """Whether the few warps on a core each load many elements one by one, with nothing loaded ahead."""
    assert chip.lanes is not None
    if launch.threads != _SCHEDULERS * chip.lanes.width or not occupancy.owns_its_cores(launch, chip, most_blocks=2):
        return False
    statements = list(ir.walk(launch.body))
    if any(isinstance(stmt, ir.For) and stmt.stages > 1 and stmt.extent is not ir.ONE for stmt in statements):
        return False
    kept = (stmt for stmt in statements if isinstance(stmt, ir.Gemm) and stmt.a.buffer.memory == ir.FRAGMENT)
    loops = (stmt for stmt in statements if isinstance(stmt, ir.Parallel) and ir.is_constant(stmt.extents))
    return not any(kept) and any(
        math.prod(ir.as_ints(loop.extents)) >= _BUSY_WORDS * launch.threads
        and any(load.buffer.memory == ir.GLOBAL for load in ir.loads_in(*ir.walk(loop.body)))
        for loop in loops
    )


def sees_threads(launch: ir.Launch) -> bool:
    """Whether the program's result may depend on how many threads run it."""
    statements = list(ir.walk(launch.body))
    if launch.by_hand or launch.thread_maps or launch.thread in ir.vars_in(*statements):
        return True
    in_parallel = set(ir.walk(stmt for stmt in statements if isinstance(stmt, ir.Parallel)))
    # What a thread keeps from a parallel loop depends on which points were its share.
    if any(buffer.memory == ir.LOCAL for buffer in ir.writes(in_parallel)):
        return True
    for stmt in statements:
        match stmt:
            case ir.Call() if stmt.operation not in _HARMLESS_CALLS:
                return True
            case ir.Atomic() | ir.Accumulate() if stmt not in in_parallel:  # once for each thread
                return True
            case ir.Barrier() if stmt.count is not None:
                return True
            case ir.Defer():  # copies are shared out by thread
                return True
            case ir.Parallel() if stmt.thread_map is not None:
                return True
    return False
