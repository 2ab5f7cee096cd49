"""What a program asks for and does not get, and the calls that get a slower variant than the one explained."""

from __future__ import annotations

from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.errors import Span
from tilelang_core.plugin.targets import plugin_of
from tilelang_core.tools.explain.recording import RecordedLaunch, Recording

_LARGE = 2**30


def requests(recording: Recording) -> Iterator[tuple[Span | None, str]]:
    if not recording.launches:
        return
    yield from recording.program.ignored
    known = plugin_of(recording.target).backend.pass_configs
    for key in recording.options.plugin:
        if key not in known:
            yield None, f"the pass config {key!r} has no effect on {recording.target}"
    for launch in recording.launches:
        yield from _of_launch(launch)


def _of_launch(launch: RecordedLaunch) -> Iterator[tuple[Span | None, str]]:
    ctx, written = launch.ctx, launch.ctx.written
    codes = {remark.code for remark in ctx.remarks}
    if written.order and "schedule.panels" not in codes:
        if ir.ONE in written.grid[:2]:
            why = "the grid has no two dimensions to make panels of"
        elif "schedule.longest_first" in codes:
            why = "the longest blocks start first instead"
        else:
            why = "the blocks keep the hardware's order here"
        yield written.span, f"T.use_swizzle has no effect: {why}"
    if written.by_hand:
        why = "nothing is loaded ahead in a kernel that is ordered by hand; keep a ring of tiles yourself"
    elif ctx.chip.lanes and ctx.lanes.sequential:
        why = f"{ctx.chip.name} runs a block's work in order"
    else:
        return
    for loop in ir.walk(written.body):
        if isinstance(loop, ir.For) and loop.stages > 1:
            yield loop.span, f"`num_stages` has no effect: {why}"


def guards(recording: Recording) -> list[str]:
    """A footnote, if some calls get the general variant."""
    aligned = recording.guards.aligned
    needs = list(dict.fromkeys(map(_in_words, recording.guards.conditions)))
    if aligned:
        needs.insert(0, f"tensors start on a multiple of {max(size for _, size in aligned)} bytes")
    if not needs:
        return []
    return [
        f"This holds for calls in which {', and '.join(needs)}. Others get a slower variant, which assumes nothing."
    ]


def _in_words(condition: ir.Expr) -> str:
    is_limit = any(isinstance(part, ir.Const) and part.value > _LARGE for part in ir.parts(condition))
    return "offsets fit 32 bits" if is_limit else ir.show(condition)
