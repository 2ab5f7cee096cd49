"""The layout of a tile on which no instruction makes demands."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from tilelang_core.layout.algebra import Layout

_COALESCED_ELEMENTS = 16


@functools.lru_cache(maxsize=1024)
def spread(shape: tuple[int, ...], threads: int, lanes: int, vector: int = 1, fastest: int = -1) -> Layout:
    """Gives each thread runs of up to `vector` elements along `fastest`, and neighbouring runs to its neighbours."""
    if not shape:
        return Layout.replicated(shape, threads)
    fastest %= len(shape)
    dims = [fastest, *(dim for dim in reversed(range(len(shape))) if dim != fastest)]
    while vector > 1 and (shape[fastest] % vector or 2 * math.prod(shape) <= threads * vector):
        vector //= 2
    units = [vector, *[1] * (len(dims) - 1)]
    runs = [shape[dim] // unit for dim, unit in zip(dims, units, strict=True)]

    def repeats(split: tuple[int, ...]) -> list[int]:
        return [-(-count // share) for count, share in zip(runs, split, strict=True)]

    def cost(split: tuple[int, ...]) -> tuple[float, ...]:
        across = split[0]
        scattered = across * vector < min(shape[fastest], _COALESCED_ELEMENTS)
        # Rows are usually reduced, which takes shuffles alone when a row's threads are an aligned part of one warp.
        irregular = lanes % across != 0 and across % lanes != 0
        return (
            math.prod(repeats(split)) * (1 + 3 * scattered),
            math.prod(split),
            irregular,
            abs(math.log(across / lanes)),
        )

    split = min(_splits(threads, runs), key=cost)
    thread_digits = [*zip(split, dims, units, strict=True), (threads // math.prod(split), None, 0)]
    strides = [share * unit for share, unit in zip(split, units, strict=True)]
    return Layout.registers(
        shape, thread_digits, [(vector, fastest, 1), *zip(repeats(split), dims, strides, strict=True)]
    )


def _splits(threads: int, runs: list[int]) -> Iterator[tuple[int, ...]]:
    """The ways to give each dimension a factor of `threads`, and none more than it can use."""
    if not runs:
        yield ()
        return
    for share in range(1, threads + 1):
        if threads % share == 0:
            yield from ((share, *rest) for rest in _splits(threads // share, runs[1:]))
            if runs[0] == 1 or share >= 2 * runs[0]:
                return
