"""Counts bank conflicts."""

from __future__ import annotations

import functools

import numpy as np

from tilelang_core.plugin.chip import Banks
from tilelang_core.simulate.numerics import Value


def conflicts(banks: Banks, warp_size: int, threads: Value, addresses: Value, size: int, writes: bool) -> int:
    """How many extra turns the warps need, when each thread accesses `size` bytes at its address."""
    accesses = np.array([threads, addresses], np.int32).tobytes()
    return _conflicts(banks, size, writes, warp_size, accesses)


@functools.lru_cache(maxsize=2048)
def _conflicts(banks: Banks, size: int, writes: bool, warp_size: int, accesses: bytes) -> int:
    threads, addresses = np.frombuffer(accesses, np.int32).reshape(2, -1).astype(np.int64)
    count, turn_of_lane = banks.service(size, writes, warp_size)
    word_bytes = max(size, banks.width)
    words_per_turn = max(count * banks.width // word_bytes, 1)
    turns = threads // warp_size * warp_size + np.array(turn_of_lane)[threads % warp_size]
    # Lanes that want one word get it together.
    turns, words = np.divmod(np.unique(turns << 32 | addresses // word_bytes), 1 << 32)
    load = np.bincount(turns * words_per_turn + words % words_per_turn, minlength=(turns[-1] + 1) * words_per_turn)
    return int(np.maximum(load.reshape(-1, words_per_turn).max(axis=1) - 1, 0).sum())
