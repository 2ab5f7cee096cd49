"""Turns what the probes wrote into slices of time, and finds who ended each wait."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilelang_core.passes.lower.probes import DETAIL_BITS, TRAILER, Probe, Probes

WAITS = ("wait", "await", "barrier")
_WRAP = 2**32


@dataclass(eq=False)
class Track:
    """One warp."""

    launch: int
    block: int
    warp: int
    is_cut: bool
    """It had more events than there was room for."""
    slices: list[Slice] = field(default_factory=list)

    @property
    def kernel(self) -> str:
        return self.slices[0].probe.kernel.name

    @property
    def role(self) -> str:
        return self.slices[0].probe.kernel.roles[self.warp]


@dataclass(eq=False)
class Slice:
    """Times are in nanoseconds from the start of the first recorded block."""

    track: Track
    probe: Probe
    detail: int
    """A channel's slot, or a barrier's number."""
    start: float
    end: float
    ended_by: Slice | None = None
    """For a wait: the signal, or the last arrival, of a warp in the same block."""

    @property
    def line(self) -> str:
        span = self.probe.span
        return f"{span.line}: {span.text}" if span else "start"

    @property
    def action(self) -> str:
        if self.probe.kind == "work":
            return ""
        return f"{'waits for' if self.probe.kind in WAITS else 'signals'} {self.probe.cause}"


def tracks_of(records: Any, probes: Probes) -> list[Track]:
    """`records` has a row of words for each launch, block and warp."""
    ran = records[..., 0] != 0
    if not ran.any():
        return []
    first_ticks, first_time, last_ticks, last_time = np.moveaxis(records[..., -TRAILER:].astype(np.int64), -1, 0)
    ended = ran & (last_time != 0)
    # The slow clock may move in steps of a microsecond, so the rate is taken over all warps.
    elapsed = (last_time - first_time)[ended].sum()
    per_tick = elapsed / ((last_ticks - first_ticks) % _WRAP)[ended].sum() if elapsed else 1.0
    origin = first_time[ran].min()

    tracks = []
    for launch, position in np.argwhere(ran.any(axis=-1)).tolist():
        warps = np.flatnonzero(ran[launch, position]).tolist()
        earliest = launch, position, min(warps, key=lambda warp: first_time[launch, position, warp])
        block = []
        for warp in warps:
            row = records[launch, position, warp, :-TRAILER]
            events = row[row != 0]
            track = Track(launch, probes.blocks[position], warp, is_cut=len(events) == len(row))
            ticks = (events >> np.uint64(32)).astype(np.int64)
            if not track.is_cut and ended[launch, position, warp]:
                ticks = np.append(ticks, last_ticks[launch, position, warp])
            steps = np.diff(ticks, prepend=first_ticks[earliest]) % _WRAP
            steps[0] = (steps[0] + _WRAP // 2) % _WRAP - _WRAP // 2  # It may have begun before the one taken as first.
            times = (first_time[earliest] - origin + np.cumsum(steps) * per_tick).tolist()
            for event, (start, end) in zip(events.tolist(), itertools.pairwise(times), strict=False):
                number, detail = divmod(event % _WRAP, 1 << DETAIL_BITS)
                track.slices.append(Slice(track, probes.found[number - 1], detail, start, end))
            block.append(track)
        _link_signals(block)
        _link_barriers(block)
        tracks += [track for track in block if track.slices]
    return tracks


def _of_kinds(track: Track, *kinds: str) -> Iterator[Slice]:
    return (each for each in track.slices if each.probe.kind in kinds)


def _known_until(block: list[Track]) -> float:
    """After this, the warp that ended a wait may not have been recorded."""
    return min((track.slices[-1].end for track in block if track.is_cut), default=float("inf"))


def _link_signals(block: list[Track]) -> None:
    """A slot is not signalled for its next phase while a warp still waits for this one. So the latest signal did it."""
    signals: dict[Hashable, list[Slice]] = collections.defaultdict(list)
    for signal in sorted((each for track in block for each in _of_kinds(track, "signal")), key=_start):
        signals[signal.probe.channel, signal.detail].append(signal)
    until = _known_until(block)
    for track in block:
        for wait in _of_kinds(track, "await"):
            candidates = signals[wait.probe.channel, wait.detail]
            if wait.end <= until and (count := bisect.bisect_left(candidates, wait.end, key=_start)):
                wait.ended_by = candidates[count - 1]


def _link_barriers(block: list[Track]) -> None:
    """Warps meet at their n-th uses of a barrier, and the last to come lets the others go."""
    meetings: dict[Hashable, list[Slice]] = collections.defaultdict(list)
    for track in block:
        uses = collections.Counter[int]()
        for each in _of_kinds(track, "barrier", "arrive"):
            meetings[each.detail, uses[each.detail]].append(each)
            uses[each.detail] += 1
    until = _known_until(block)
    for meeting in meetings.values():
        for wait in meeting:
            last = max((each for each in meeting if each.start <= wait.end), key=_start)
            if wait.probe.kind == "barrier" and last is not wait and wait.end <= until:
                wait.ended_by = last


def _start(each: Slice) -> float:
    return each.start
