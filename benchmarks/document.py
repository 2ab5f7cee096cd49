"""Rewrites the figures of `docs/performance.md`, and its plot, from the files that `--json` wrote.

Where several files have the same row, the last one counts. A section of which they have no row stays as it is.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks import catalogue, report
from benchmarks.contest import OURS, Result
from benchmarks.host import Cost

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def fill(page: str, name: str, lines: Iterable[str]) -> str:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`."""
    before, start, rest = page.partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise ValueError(f"the page has no part marked {name!r}")
    return before + start + "".join(f"{line}\n" for line in lines) + end + after


def speeds(results: Sequence[Result]) -> Iterator[str]:
    yield "| Work | Shape | Rival | Its rate | Our speed | Tile | Others' speeds |"
    yield "|---|---|---|--:|--:|---|---|"
    for result in results:
        cells = ["", "", "failed", "", ""]
        if result.rival and (speed := result.speed()):
            others = (f"{name} {result.speed(name):.2f}" for name in result.ms if name not in (OURS, result.rival))
            rate = f"{result.rate(result.rival):.4g} {result.unit}"
            cells = [result.rival, rate, f"**{speed:.3f}**", result.chosen[OURS], "; ".join(others)]
        yield f"| `{result.family}` | {result.shape.replace('x', '×').replace('-', ', ')} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.document", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    runs = [json.loads(path.read_text()) for path in parser.parse_args().files]
    machines = {report.title(run["machine"]) for run in runs}
    if len(machines) > 1:
        parser.error(f"the files come from different machines: {'; '.join(sorted(machines))}")
    (machine,) = machines
    rows = (Result(**{key: row[key] for key in row.keys() - {"speed"}}) for run in runs for row in run["rows"])
    latest = {f"{result.family}:{result.shape}": result for result in rows}
    costs = {cost["what"]: Cost(**cost) for run in runs for cost in run["host"]}
    groups = {
        group: [latest[work.name] for work in works if work.name in latest] for group, works in catalogue.GROUPS.items()
    }

    page = fill(PAGE.read_text(encoding="utf-8"), "machine", [f"Measured on {machine}."])
    for group, results in groups.items():
        page = fill(page, group, speeds(results)) if results else page
    if groups["table"]:
        page = fill(page, "means", (f"- {line}" for line in report.summary(groups["table"] + groups["shapes"])))
    if costs:
        page = fill(page, "host", (f"- {report.cost(cost)}" for cost in costs.values()))
    report.plot([result for results in groups.values() for result in results], machine, str(PAGE.with_suffix(".png")))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
