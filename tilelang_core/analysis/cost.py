"""Estimates how long a kernel takes, from its work and the chip's rates. It is for comparing, not for promising.

A core's units work side by side, so a step of a loop takes as long as the busiest needs. The grid takes as long as
the core with the most blocks, or as global memory needs to move the tensors once.
"""

from __future__ import annotations

import math

from tilelang_core import ir
from tilelang_core.analysis import work as counting
from tilelang_core.analysis.work import Demand, Sizes, Work
from tilelang_core.plugin.chip import Chip, Rates

_AMONG_UNITS, _WITH_LATENCY, _WITH_MEMORY = 20, 4, 3.7
"""Times that are nearly equal do not quite overlap. The lower the number is for a kind, the more that costs."""
_HELD_STAGES = 2.25
"""One stage is being read and one freed, so only the others hide a load's latency."""
_SPLIT_LINE = 0.3
"""What a byte costs more, if its row takes more requests."""
_SPLIT_WAIT = 0.5
"""What share longer such a row takes to arrive."""
_EDGE_SHARE = 0.13
"""The busiest core gets a tile at the tensor's edge, and this share of its other tiles lies there too."""
_SPILL_PENALTY = 4
"""How much slower a kernel is for each share of its fragments that its registers cannot hold."""
_BUSY_THREADS = 256
"""With fewer on a core, its arithmetic waits for its own results."""


def seconds(program: ir.Program, chip: Chip, sizes: Sizes) -> float:
    """For a traced program on a chip with lanes. It is infinite if the program cannot fit."""
    return sum(clocks(counting.work_of(launch, chip, sizes), chip) for launch in program.launches) / chip.rates.hertz


def clocks(work: Work, chip: Chip) -> float:
    rates, lanes, shared = chip.rates, chip.lanes, chip.memory(ir.SHARED)
    assert lanes is not None and shared is not None
    fitted = counting.with_fewer_stages(work, shared.capacity)
    if fitted is None or work.threads > lanes.max_threads:
        return math.inf
    work = fitted
    wanted = work.register_words / work.threads + lanes.instruction_margin
    registers = min(wanted, lanes.registers, lanes.core_registers / work.threads)
    room = min(shared.capacity / (work.shared_bytes + 1), lanes.core_registers / (registers * work.threads))
    resident = max(1, int(min(room, lanes.core_threads / work.threads)))

    cores = rates.cores_for(work.cluster)
    each = math.ceil(work.blocks / cores)
    together = min(resident, each) or 1
    busy = min(work.blocks, cores)
    threads = work.threads * together

    def block_clocks(at_edge: bool) -> float:
        total = _serial(work.rest, threads, rates) + rates.latency / together
        for trips, demand, stages in work.loops:
            step = step_clocks(demand, threads, busy, rates, at_edge)
            latency = rates.latency * (1 + _SPLIT_WAIT * demand.split / max(demand.loaded, 1))
            waiting = latency / (max(stages - _HELD_STAGES, 1) * together)
            total += trips * (
                _longest(step, waiting, sharpness=_WITH_LATENCY) if stages * together > 1 else step + waiting
            )
        return total * (1 + _SPILL_PENALTY * (1 - registers / wanted))

    moved = work.rest.loaded + work.rest.stored + sum(n * (d.loaded + d.stored) for n, d, _ in work.loops)
    memory = min(work.tensor_bytes, moved * work.blocks) / rates.memory_bytes
    at_edges = 1 + (each - 1) * _EDGE_SHARE
    busiest = (each - at_edges) * block_clocks(at_edge=False) + at_edges * block_clocks(at_edge=True)
    return rates.launch + rates.meeting * (work.cluster > 1) + _longest(busiest, memory, sharpness=_WITH_MEMORY)


def step_clocks(demand: Demand, threads: int, busy_cores: int, rates: Rates, at_edge: bool = False) -> float:
    padding = demand.padding * at_edge
    moved = demand.loaded + demand.stored + demand.split * _SPLIT_LINE
    return _longest(
        demand.products / rates.products + _arithmetic(demand, threads, rates),
        demand.shared / rates.shared_bytes,
        rates.step + (moved - padding) / rates.core_bytes + padding / rates.padding_bytes,
        (moved - demand.multicast) * busy_cores / rates.cache_bytes,
        sharpness=_AMONG_UNITS,
    )


def _serial(demand: Demand, threads: int, rates: Rates) -> float:
    """Outside a loop, nothing overlaps."""
    moving = demand.shared / rates.shared_bytes + demand.loaded / rates.core_bytes + demand.stored / rates.store_bytes
    return demand.products / rates.products + _arithmetic(demand, threads, rates) + moving


def _arithmetic(demand: Demand, threads: int, rates: Rates) -> float:
    return demand.arithmetic / rates.arithmetic / min(1, threads / _BUSY_THREADS)


def _longest(*times: float, sharpness: float) -> float:
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
