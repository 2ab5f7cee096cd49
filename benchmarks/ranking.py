"""The rows for `T.topk` and `T.sort`, beside the loops that an author would otherwise write, and torch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from benchmarks import ranking_kernels as kernels
from benchmarks.rivals import prepared
from benchmarks.timing import Runner
from benchmarks.work import Problem, Tile, Work, by, tiles
from tilelang.jit import JITImpl


def _row(
    family: str,
    pair: tuple[JITImpl, JITImpl],
    sizes: tuple[int, ...],
    choices: list[Tile],
    exact: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> Work:
    ours, by_hand = pair

    def problem(device: str) -> Problem:
        # No two are equal, so that all agree on the positions.
        scores = torch.rand(sizes[:2], device=device).argsort(1).float()

        def loop(tile: Tile) -> Runner:
            return prepared(lambda: functools.partial(by_hand(*sizes, **tile), scores))

        loops = {f"a loop, {'/'.join(map(str, tile.values()))}": loop(tile) for tile in choices}
        return Problem(
            [scores], [each.float() for each in exact(scores)], loops, {"torch": {"": lambda: exact(scores)}}
        )

    return Work(family, by(*sizes), ours, sizes, choices, problem, 4 * sizes[0] * sizes[1], "TB/s", 0)


def topk(family: str, m: int, n: int, k: int, choices: list[Tile]) -> Work:
    return _row(family, (kernels.topk, kernels.topk_by_hand), (m, n, k), choices, lambda scores: scores.topk(k))


def sort(m: int, n: int, choices: list[Tile]) -> Work:
    return _row("sort", (kernels.sort, kernels.sort_by_hand), (m, n), choices, lambda x: x.sort(descending=True))


WORKS = [
    topk("routing", 32768, 256, 8, tiles("bm threads", (4, 128), (16, 128))),
    topk("sampling", 1024, 4096, 50, tiles("bm threads", (1, 128), (1, 256))),
    sort(1024, 4096, tiles("bm threads", (1, 256), (1, 512))),
]
