"""How every benchmark here measures.

Cards run against their power limit, so a kernel's time depends on its neighbours. Rivals therefore take turns in
shuffled rounds, with the L2 cache flushed before each call, and figures are compared only within one run.
"""

from __future__ import annotations

import operator
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from tilelang.profiler import do_bench

Runner = Callable[[], object]


class Pair(NamedTuple):
    """Medians over the rounds."""

    ratio: float
    ours: float
    theirs: float


def _samples(runners: Mapping[str, Runner], rounds: int, measure: Callable[[Runner], float]) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name in random.sample(list(runners), len(runners)):
            samples[name].append(measure(runners[name]))
    return samples


def shuffled_rounds(runners: Mapping[str, Runner], rounds: int, measure: Callable[[Runner], float]) -> dict[str, float]:
    """Each runner's median over the rounds."""
    return {name: statistics.median(values) for name, values in _samples(runners, rounds, measure).items()}


def paired_rounds(ours: Runner, theirs: Runner, rounds: int, measure: Callable[[Runner], float]) -> Pair:
    """A shared host changes its speed from moment to moment, so only times from one round are compared."""
    mine, others = _samples({"ours": ours, "theirs": theirs}, rounds, measure).values()
    return Pair(statistics.median(map(operator.truediv, mine, others)), *map(statistics.median, (mine, others)))


def device_ms(runners: Mapping[str, Runner], device: str, rounds: int = 11, budget_ms: float = 30) -> dict[str, float]:
    def measure(runner: Runner) -> float:
        return float(do_bench(runner, warmup=budget_ms / 4, rep=budget_ms, return_mode="median", device=device))

    return shuffled_rounds(runners, rounds, measure)


def fastest(runners: Mapping[str, Runner], device: str) -> tuple[str, dict[str, float]]:
    """Picks by short rounds of its own, so that a lucky draw does not flatter the figure that is reported."""
    times = device_ms(runners, device, rounds=3, budget_ms=12)
    return min(times, key=times.__getitem__), times


def host_us(ours: Runner, theirs: Runner, device: str, rounds: int = 301, calls: int = 100) -> Pair:
    """Host time for a call. The batches are too short to fill the device's queue."""

    def measure(runner: Runner) -> float:
        torch.get_device_module(device).synchronize()
        runner()
        started = time.perf_counter()
        for _ in range(calls):
            runner()
        return (time.perf_counter() - started) / calls * 1e6

    return paired_rounds(ours, theirs, rounds, measure)


def require_close(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 2e-3) -> None:
    """No element may be off by more than `tolerance` times the largest; NaN always fails."""
    error, scale = float((actual.float() - expected).abs().max()), float(expected.abs().max())
    if not error <= tolerance * scale:
        wrong = int((~((actual.float() - expected).abs() <= tolerance * scale)).sum())
        raise AssertionError(f"{name} is wrong in {wrong} of {expected.numel()} elements, by up to {error:.4g}")
