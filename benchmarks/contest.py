"""Checks and times one row: our best tile, the rivals and the peers, in the same shuffled rounds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from benchmarks import timing
from benchmarks.rivals import prepared
from benchmarks.timing import Runner
from benchmarks.work import Problem, Tile, Work

OURS = "TileLang"
FIRST = "first choice"


@dataclass
class Result:
    family: str
    shape: str
    amount: float
    unit: str
    rival: str | None = None
    ms: dict[str, float] = field(default_factory=dict)
    """Of all who computed the right answer."""
    chosen: dict[str, str] = field(default_factory=dict)
    trial_ms: dict[str, dict[str, float]] = field(default_factory=dict)
    """The short rounds by which each one's tile was chosen."""
    failures: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """Why a rival or a peer, or one of its choices, took no part."""

    @classmethod
    def of(cls, work: Work) -> Result:
        return cls(work.family, work.shape, work.amount, work.unit)

    def speed(self, name: str = OURS) -> float | None:
        """Relative to the rival's."""
        return self.ms[self.rival] / self.ms[name] if self.rival and name in self.ms else None

    def rate(self, name: str) -> float:
        return self.amount / self.ms[name] * 1e-9


def contest(work: Work, device: str, rounds: int, first: Tile | None = None) -> Result:
    """`first` is the autotuner's first choice among the tiles, if the row is to show that too."""
    result, problem = Result.of(work), work.problem(device)

    def ours(tile: Tile) -> Runner:
        return prepared(lambda: functools.partial(work.kernel(tile), *problem.inputs))

    tiles = {_label(tile): tile for tile in work.tiles}
    entrants = {OURS: {label: ours(tile) for label, tile in tiles.items()}, **_others(problem)}
    finalists = {}
    for name, choices in entrants.items():
        right = {}
        for choice, runner in choices.items():
            try:
                _check(runner, problem, work.tolerance, name == OURS)
                right[choice] = runner
            except Exception as error:
                # After a fault on the device this raises too, and the process is replaced.
                torch.get_device_module(device).synchronize()
                (result.failures if name == OURS else result.absent).append(f"{name} {choice}: {describe(error)}")
        if len(right) > 1:
            result.chosen[name], result.trial_ms[name] = timing.fastest(right, device)
        elif right:
            (result.chosen[name],) = right
        if right:
            finalists[name] = right[result.chosen[name]]
        if name == OURS and first and _label(first) in right:
            result.chosen[FIRST] = _label(first)
            # The compiler often makes one kernel of several tiles, and that need not be timed twice.
            if work.kernel(first).kernel_source != work.kernel(tiles[result.chosen[OURS]]).kernel_source:
                finalists[FIRST] = right[_label(first)]
    result.ms = timing.device_ms(finalists, device, rounds)
    if FIRST in result.chosen:
        result.ms.setdefault(FIRST, result.ms[OURS])
    result.rival = min(problem.rivals.keys() & result.ms.keys(), key=result.ms.__getitem__, default=None)
    if result.rival is None:
        result.failures.append("no rival ran")
    return result


def warm_rivals(work: Work, device: str) -> None:
    """Lets the others compile while we do. A failure shows again, with its message, in the contest."""
    for choices in _others(work.problem(device)).values():
        for runner in choices.values():
            with contextlib.suppress(Exception):
                runner()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _label(tile: Tile) -> str:
    return "/".join(map(str, tile.values()))


def _others(problem: Problem) -> dict[str, Mapping[str, Runner]]:
    return {**{name: {"": runner} for name, runner in problem.rivals.items()}, **problem.peers}


def _check(runner: Runner, problem: Problem, tolerance: float, is_ours: bool) -> None:
    # The mode that gives NaNs also chooses other gradients than those that are timed, so both are checked.
    for mode in [_empty_tensors_hold_nan] * is_ours + [contextlib.nullcontext]:
        with mode():
            outputs = runner()
        for number, (actual, expected) in enumerate(zip(_listed(outputs), _listed(problem.expected), strict=is_ours)):
            # Some rivals round more often than we do, and would otherwise be lost.
            timing.require_close(f"output {number}", actual, expected, tolerance if is_ours else 4 * tolerance)


def _listed(tensors: object) -> list[torch.Tensor]:
    listed = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    return [tensor.detach() for tensor in listed if isinstance(tensor, torch.Tensor)]


@contextlib.contextmanager
def _empty_tensors_hold_nan() -> Iterator[None]:
    """Otherwise a kernel that writes nothing could inherit the right answer from the allocator."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
