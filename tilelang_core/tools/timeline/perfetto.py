"""Tracks in the Trace Event Format: a process for each block, a thread for each warp, and a flow for each wait."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tilelang_core.tools.timeline.slices import Slice, Track

Event = dict[str, Any]


def trace_of(tracks: Sequence[Track]) -> dict[str, Any]:
    return {"displayTimeUnit": "ns", "traceEvents": list(_events(tracks))}


def _events(tracks: Sequence[Track]) -> Iterator[Event]:
    blocks = {(track.launch, track.block): track.kernel for track in tracks}
    processes = {block: number for number, block in enumerate(blocks, 1)}
    # Perfetto takes a thread with its process's number for the main one, and the two count in one space.
    places = {
        track: {"pid": processes[track.launch, track.block], "tid": number}
        for number, track in enumerate(tracks, len(blocks) + 1)
    }
    earliest = min(track.slices[0].start for track in tracks)

    def at(nanoseconds: float) -> int:
        return round(nanoseconds - earliest)

    for (launch, block), kernel in blocks.items():
        name = f"{kernel}, block {block}"
        yield {"ph": "M", "name": "process_name", "pid": processes[launch, block], "args": {"name": name}}
    flows = itertools.count(1)
    for track, place in places.items():
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{track.role}, warp {track.warp}"}}
        for each in track.slices:
            times = {"ts": at(each.start) / 1000, "dur": (at(each.end) - at(each.start)) / 1000}
            name = each.action or each.line
            yield {"ph": "X", "name": name, "cat": each.probe.kind, **place, **times, "args": _details(each)}
        # The arrow points to where the warp goes on.
        for wait, following in itertools.pairwise(track.slices):
            if cause := wait.ended_by:
                flow = {"name": wait.probe.cause, "cat": "wait", "id": next(flows)}
                yield {"ph": "s", **flow, **places[cause.track], "ts": at(cause.start) / 1000}
                yield {"ph": "f", "bp": "e", **flow, **place, "ts": at(following.start) / 1000}


def _details(each: Slice) -> Event:
    span = each.probe.span
    details: Event = {"line": str(span), "source": span.text} if span else {}
    if each.probe.channel:
        details["slot"] = each.detail
    if cause := each.ended_by:
        details["ended by"] = f"{cause.track.role}, warp {cause.track.warp}, at {cause.line}"
    return details
