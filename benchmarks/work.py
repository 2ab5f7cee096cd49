"""What a row of the benchmark consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import tilelang
from benchmarks.timing import Runner
from tilelang.jit import JITImpl

Tile = Mapping[str, int]
MOST_TILES = 5


@dataclass(frozen=True)
class Problem:
    """Tensors, the right answer for them, and the others who compute it."""

    inputs: Sequence[torch.Tensor]
    expected: torch.Tensor | Sequence[torch.Tensor]
    rivals: Mapping[str, Runner]
    """The fastest that works sets the pace. Each is checked on the outputs that it returns: a copy, on none."""
    peers: Mapping[str, Mapping[str, Runner]] = field(default_factory=dict)
    """Shown beside us, each by the best of its own choices."""


@dataclass(frozen=True)
class Work:
    family: str
    shape: str
    factory: JITImpl
    arguments: tuple[Any, ...]
    tiles: Sequence[Tile]
    problem: Callable[[str], Problem]
    """Given a device."""
    amount: float
    """Operations or bytes, as `unit` says."""
    unit: str = "TFLOP/s"
    tolerance: float = 2e-3
    pass_configs: Mapping[Any, Any] | None = None
    """If given, these replace the factory's own."""
    ranked: bool = False
    """The row also shows the tile that the autotuner takes without timing any."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.tiles) <= MOST_TILES:
            raise ValueError(f"{self.name} must have 1 to {MOST_TILES} tile choices, but has {len(self.tiles)}")

    @property
    def name(self) -> str:
        return f"{self.family}:{self.shape}"

    def kernel(self, tile: Tile) -> tilelang.JITKernel:
        if self.pass_configs is None:
            return self.factory.compile(*self.arguments, **tile)
        program = self.factory.get_tir(*self.arguments, **tile)
        return tilelang.compile(program, self.factory.out_idx, pass_configs=self.pass_configs)

    def first_choice(self) -> Tile:
        tuned = tilelang.autotune(configs=self.tiles, search="first")(self.factory)
        tile: Tile = tuned.compile(*self.arguments).get_tuner_result()["config"]
        return tile


def tiles(keywords: str, *choices: Sequence[int]) -> list[Tile]:
    return [dict(zip(keywords.split(), choice, strict=True)) for choice in choices]


def by(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def randn(device: str, *shapes: Sequence[int]) -> list[torch.Tensor]:
    return [torch.randn(tuple(shape), device=device, dtype=torch.float16) for shape in shapes]
