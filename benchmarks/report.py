"""The figures as a table and as a plot."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.contest import OURS, Result
from benchmarks.host import Cost
from benchmarks.work import Goal

HEADER = f"{'work':<52}{'rival':<22}{'its rate':>14}{'our speed':>11}  tile; the others' speeds"


def title(machine: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items()).removeprefix("device ")


def row(result: Result, verbose: bool) -> Iterator[str]:
    line = f"{result.family + ' ' + result.shape:<52}"
    if result.rival and (speed := result.speed()):
        others = (f"; {name} {result.speed(name):.3f}" for name in result.ms if name not in (OURS, result.rival))
        rate = f"{result.rate(result.rival):.4g} {result.unit}"
        line += f"{result.rival:<22}{rate:>14}{speed:>11.3f}  {result.chosen[OURS]}{''.join(others)}"
    yield line
    yield from (f"    FAILED {failure}" for failure in result.failures)
    yield from (f"    without {reason}" for reason in result.absent)
    for name, trials in result.trial_ms.items() if verbose else ():
        yield f"    {name}: " + ", ".join(f"{choice} {ms * 1e3:.1f} µs" for choice, ms in trials.items())


def cost(item: Cost) -> str:
    note = f" ({item.note})" if item.note else ""
    goal = f"; the goal of at most {item.at_most} is {_verdict(item.value <= item.at_most)}" if item.at_most else ""
    return f"{item.what}: {item.value:.2f} {item.unit}{note}{goal}"


def summary(results: Sequence[Result], goals: Mapping[str, Goal]) -> Iterator[str]:
    for family, group in itertools.groupby(results, lambda result: result.family):
        rows = list(group)
        speeds = [speed for result in rows if (speed := result.speed())]
        if (goal := goals.get(family)) is None:
            continue
        if len(speeds) < len(rows):
            yield f"{family}: a row is missing, so the goal is {_verdict(False)}"
            continue
        mean, least = statistics.geometric_mean(speeds), min(speeds)
        line = f"{family}: least {least:.3f}, goal {goal.each:.2f} {_verdict(least >= goal.each)}"
        if goal.mean:
            line += f"; geometric mean of {len(rows)} {mean:.3f}, goal {goal.mean:.2f} {_verdict(mean >= goal.mean)}"
            for name in rows[0].ms.keys() - {OURS, rows[0].rival}:
                if len(theirs := [speed for result in rows if (speed := result.speed(name))]) == len(rows):
                    line += f"; {name}'s {statistics.geometric_mean(theirs):.3f}"
        yield line


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def plot(results: Sequence[Result], heading: str, path: str) -> None:
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    figure = Figure(figsize=(10, 1.2 + 0.27 * len(results)), layout="constrained")
    axes, speeds = figure.subplots(), [result.speed() or 0.0 for result in results]
    bars = axes.barh([f"{result.family} {result.shape}" for result in results], speeds, color="#3b7ea1")
    labels = [
        f"{speed:.2f} × {result.rival}" if speed else "failed" for result, speed in zip(results, speeds, strict=True)
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlim=(0, max([1, *speeds]) * 1.3), ylim=(len(results) - 0.4, -0.6), xlabel="speed, relative to the rival")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(heading, fontsize=10)
    figure.savefig(path, dpi=150)
