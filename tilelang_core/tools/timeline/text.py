"""Each role's time, by the lines of the source."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from tilelang_core.tools.timeline.slices import WAITS, Slice, Track

_LEAST_SHARE = 0.005


def summary(tracks: Sequence[Track], is_simulated: bool) -> str:
    roles: dict[tuple[int, str], list[Track]] = collections.defaultdict(list)
    for track in tracks:
        roles[track.launch, track.role].append(track)
    parts = ["\n".join(_role(own, is_simulated)) for own in roles.values()]
    if is_simulated:
        parts.append("The simulator has no time: its steps only show the order of events.")
    if any(track.is_cut for track in tracks):
        parts.append("Some warps had more events than were recorded. To see the rest, raise `events`.")
    return "\n\n".join(parts)


def _role(tracks: Sequence[Track], is_simulated: bool) -> Iterator[str]:
    # A producer's other warps only hand over their registers, and wait for the end.
    most = max(len(track.slices) for track in tracks)
    busy = [track for track in tracks if 4 * len(track.slices) > most]
    rows: dict[tuple[int, str, str], list[Slice]] = collections.defaultdict(list)
    for track in busy:
        for each in track.slices:
            span = each.probe.span
            rows[span.line if span else 0, each.line, each.action].append(each)
    total = sum(map(_duration, rows.values())) or 1
    length = f"{total / len(busy):.0f} steps" if is_simulated else f"{total / len(busy) / 1000:.2f} µs"
    waiting = sum(_duration(row) for row in rows.values() if row[0].probe.kind in WAITS)
    yield f"{tracks[0].kernel}, {tracks[0].role}: {length} a warp, of which it waits {waiting / total:.0%}"
    shown = None
    for (_, line, action), row in sorted(rows.items()):
        if (share := _duration(row) / total) >= _LEAST_SHARE:
            if line != shown:
                yield f"  {(shown := line)}"
            yield f"    {share:6.1%}  {action or 'works'}{_causes(row)}"


def _duration(row: Sequence[Slice]) -> float:
    return sum(each.end - each.start for each in row)


def _causes(row: Sequence[Slice]) -> str:
    """Who ended most of this waiting."""
    waited = collections.defaultdict[str, float](float)
    for wait in row:
        if cause := wait.ended_by:
            where = f" at line {cause.probe.span.line}" if cause.probe.span else ""
            waited[f", ended by {cause.track.role}{where}"] += wait.end - wait.start
    return max(waited, key=waited.__getitem__, default="")
