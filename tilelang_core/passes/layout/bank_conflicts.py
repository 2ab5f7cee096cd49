"""Searches for the layout of a shared tile in which some accesses keep the banks busy for the fewest cycles.

A candidate cuts the tile into panels across its contiguous dimension, and may XOR some address bits into others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilelang_core.layout import ADDRESS, Layout, Swizzle, tables
from tilelang_core.plugin.chip import Banks

_LONGEST_SHIFT = 8
"""A swizzle's key may lie so many bits above those that it changes, which serves lines of up to 256 vectors."""
_MOST_SWIZZLED_BITS = 4
"""The banks hold no more than 16 vectors side by side, so more bits could separate nothing."""
_SHORT_PANEL = 16
"""The rows that one turn of a transposing read spans."""


class WarpAccess(NamedTuple):
    """What the first warp touches in some of its slots. It is hashable, so that searches can be remembered."""

    points: bytes
    """The int64 table [dimension, lane, slot] of the elements' coordinates."""
    lanes: int
    run: int
    """How many slots one instruction could move."""
    repeats: int
    """How many slots each one in `points` stands for."""
    writes: bool


class _Cost(NamedTuple):
    cycles: int
    instructions: int
    conflicts: int
    """The cycles that are owed to lanes that want different words of one bank."""


@functools.lru_cache(maxsize=256)
def best_layout(
    shape: tuple[int, ...],
    element_bytes: int,
    contiguous: int,
    accesses: tuple[WarpAccess, ...],
    banks: Banks,
    vector_bytes: int,
) -> Layout:
    """The cheapest layout in which neighbours along the dimension `contiguous` are adjacent."""
    widest_run = math.gcd(shape[contiguous], vector_bytes // element_bytes)
    best = None
    least = (math.inf, math.inf)
    for layout in _candidates(shape, element_bytes, contiguous, vector_bytes):
        total = cost_of(layout, element_bytes, accesses, banks)
        if (total.cycles, total.instructions) < least:
            best = layout
            least = (total.cycles, total.instructions)
            # The first candidates allow the widest accesses, so without conflicts nothing later is better.
            if not total.conflicts and layout.run(ADDRESS, contiguous) >= widest_run:
                break
    assert best is not None
    return best


def cost_of(layout: Layout, element_bytes: int, accesses: tuple[WarpAccess, ...], banks: Banks) -> _Cost:
    costs = [_cost(layout, element_bytes, access, banks) for access in accesses]
    return _Cost(*map(sum, zip(*costs, strict=True)))


def _candidates(shape: tuple[int, ...], element_bytes: int, contiguous: int, vector_bytes: int) -> Iterator[Layout]:
    """The plainest first: whole lines, then ever narrower panels, the same with swizzles, and short panels."""
    last = len(shape) - 1
    across = last - 1 if contiguous == last else last
    outer = [(shape[dim], dim, 1) for dim in reversed(range(last - 1))]
    length = shape[contiguous]
    vector = max(1, vector_bytes // element_bytes)
    half_vector = max(1, vector_bytes // 2 // element_bytes)
    widths = dict.fromkeys((length, 8 * vector, 4 * vector, 2 * vector, vector, half_vector))

    size = math.prod(shape)
    for swizzle in (None, *_swizzles(size, vector), *_swizzles(size, half_vector)):
        for width in widths:
            if length % width == 0:
                panel = [(width, contiguous, 1), (shape[across], across, 1)]
                yield Layout.memory(shape, [*panel, (length // width, contiguous, width), *outer], swizzle)

    # A swizzle's key is a run of bits. In short panels it can take in both a row's number and a panel's.
    width, height = 4 * vector, _SHORT_PANEL
    if length % width == 0 and shape[across] % height == 0:
        panel = [(width, contiguous, 1), (height, across, 1)]
        panels = [(length // width, contiguous, width), (shape[across] // height, across, height)]
        for swizzle in _swizzles(size, 2 * vector):
            yield Layout.memory(shape, [*panel, *panels, *outer], swizzle)


def _swizzles(size: int, piece: int) -> Iterator[Swizzle]:
    """Those that keep `piece` neighbours together, in a tile of `size` elements."""
    base = piece.bit_length() - 1
    for shift in range(1, _LONGEST_SHIFT + 1):
        for bits in range(1, min(shift, _MOST_SWIZZLED_BITS) + 1):
            # A tile is padded to a whole number of its swizzle's periods, so those that would grow it are left out.
            if size % (1 << bits + base + shift) == 0:
                yield Swizzle(bits, base, shift)


def _cost(layout: Layout, element_bytes: int, access: WarpAccess, banks: Banks) -> _Cost:
    addresses = _addresses(layout, access)
    width = _vector_width(addresses, access.run)
    access_bytes = width * element_bytes
    bank_count, phase_of_lane = banks.service(access_bytes, access.writes, access.lanes)

    # A wide access takes neighbouring banks, which then count as one bank of wide words.
    word_bytes = max(access_bytes, banks.width)
    wide_banks = max(1, bank_count * banks.width // word_bytes)
    words = addresses[:, ::width] * element_bytes // word_bytes

    # An instruction serves its lanes in phases. They are numbered through all instructions.
    instructions = words.shape[1]
    phases_each = max(phase_of_lane) + 1
    phase_count = instructions * phases_each
    phases = np.array(phase_of_lane)[:, None] + np.arange(instructions) * phases_each

    # Lanes that want one word get it together, so each distinct (phase, word) is a request.
    phases, words = np.divmod(np.unique(phases << 32 | words), 1 << 32)
    requests = np.bincount(phases * wide_banks + words % wide_banks, minlength=phase_count * wide_banks)
    # A phase lasts as long as its busiest bank takes.
    cycles = int(requests.reshape(-1, wide_banks).max(axis=1).sum())
    return _Cost(cycles * access.repeats, instructions * access.repeats, max(0, cycles - phase_count))


def _addresses(layout: Layout, access: WarpAccess) -> tables.Table:
    """In elements, as a table [lane, slot]."""
    points = np.frombuffer(access.points, np.int64).reshape(len(layout.shape), access.lanes, -1)
    addresses = np.broadcast_to(tables.position(layout, ADDRESS, points), points.shape[1:])
    if layout.swizzle is None:
        return addresses
    bits, base, shift = layout.swizzle
    key = (addresses >> base + shift) % (1 << bits)
    return np.asarray(addresses ^ (key << base))


def _vector_width(addresses: tables.Table, widest: int) -> int:
    """The most slots that are adjacent and aligned in memory, in all lanes."""
    slots = np.arange(addresses.shape[1])
    width = widest
    while True:
        aligned_starts = addresses[:, ::width].repeat(width, axis=1) // width * width
        if (addresses == aligned_starts + slots % width).all():
            return width
        width //= 2
