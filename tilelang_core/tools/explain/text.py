"""The report as plain text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilelang_core.tools.explain import usage
from tilelang_core.tools.explain.notes import Account
from tilelang_core.tools.explain.recording import RecordedLaunch


def report(account: Account) -> str:
    sections = [account.title, *_files(account), *map(launch, account.recording.launches)]
    return "\n\n".join(filter(None, [*sections, "\n".join(account.footnotes)]))


def _files(account: Account) -> Iterator[str]:
    for file, spans in itertools.groupby(account.lines, lambda span: span.file):
        lines = [file]
        for span in spans:
            lines.append(f"{span.line:>5}  {span.text}")
            for note in account.lines[span]:
                lines.append(f"{'':9}{note.topic:<13}{note.text}")
                lines += [f"{'':24}not {reason}" for reason in note.passed_over]
        yield "\n".join(lines)


def launch(recorded: RecordedLaunch) -> str:
    figures = list(usage.figures(recorded))
    width = max(len(name) for name, _ in figures) + 2
    tiles = {f"{memory.name} memory": usage.allocations(recorded, memory.name) for memory in recorded.ctx.chip.memories}
    lines = [recorded.kernel.name]
    for name, value in figures:
        lines.append(f"  {name:<{width}}{value}")
        lines += [f"    {'':<{width}}{tile.label}, {tile.extent}" for tile in tiles.get(name, ())]
    return "\n".join(lines)
