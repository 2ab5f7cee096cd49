"""Times TileLang's kernels beside their rivals, on the device that is present.

Each row is the best of at most five tile choices, and every result is checked before it is timed. `timing.py` has
the method. The exit status is 1 if anything of ours fails or is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import catalogue, host, report
from benchmarks.contest import Result, describe
from benchmarks.work import Tile
from tilelang.utils.target import determine_target
from tilelang_core.plugin.targets import FORCE_VARIABLE, device_type_of
from tilelang_core.runtime import isolation

MOST_COMPILERS = 16


def selections() -> dict[str, list[str]]:
    """What each name after `--only` stands for."""
    names = {group: [work.name for work in works] for group, works in catalogue.GROUPS.items()}
    names["table"] += host.PARTS
    for work in catalogue.WORKS.values():
        names.setdefault(work.family, []).append(work.name)
    return names | {name: [name] for name in (*host.PARTS, *catalogue.WORKS)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = selections()
    families = ", ".join(name for name in names if ":" not in name)
    only = f"{families}; or one row, such as {next(iter(catalogue.WORKS))}"
    parser.add_argument("--only", nargs="+", choices=names, default=catalogue.GROUPS, metavar="NAME", help=only)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    parser.add_argument("--plot", metavar="FILE", help="draw the speeds; needs matplotlib")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for one row")
    parser.add_argument("--verbose", "-v", action="store_true", help="show each tile's time")
    options = parser.parse_args()
    options.only = {name for selection in options.only for name in names[selection]}
    return options


def isolated(worker: isolation.Worker, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in the worker's process, which is replaced after any failure: a fault spoils its device for good."""
    try:
        return worker.run(functools.partial, function, *arguments, timeout=timeout)
    except Exception:
        worker.close()
        raise


def in_a_compiler(function: Callable[..., Any], *arguments: Any) -> Any:
    with isolation.borrowed("compile") as worker:
        return isolated(worker, isolation.PATIENCE_SECONDS, function, *arguments)


def precompile(names: list[str], call: Callable[..., Any], device: str) -> dict[str, Future[Tile]]:
    """Fills the disk cache, and gives the first choices. A failure shows when its row is measured."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILERS)) as compilers:
        for name in names:
            for choice in range(len(catalogue.WORKS[name].tiles)):
                compilers.submit(in_a_compiler, catalogue.fill_cache, name, choice)
        ranked = (name for name in names if catalogue.WORKS[name].ranked)
        firsts = {name: compilers.submit(in_a_compiler, catalogue.first_choice, name) for name in ranked}
        for name in names:
            with contextlib.suppress(Exception):
                call(catalogue.warm_rivals, name, device)
    return firsts


def main() -> int:
    options, started = parse_options(), time.perf_counter()
    target = determine_target("auto", return_object=True)
    os.environ[FORCE_VARIABLE], device = str(target), device_type_of(target)
    if not torch.get_device_module(device).is_available():
        sys.exit(f"The target is {target}, but torch sees no {device} device.")
    # Otherwise torch.compile starts a pool of processes, whose imports would disturb the timing.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    names = [name for name in catalogue.WORKS if name in options.only]
    results: list[Result] = []
    costs: list[host.Cost] = []
    failures: list[str] = []

    with isolation.borrowed("benchmark") as worker:
        call = functools.partial(isolated, worker, options.timeout)
        machine = {**call(catalogue.machine, device), "target": str(target)}
        title = report.title(machine)
        print(title, flush=True)

        def show(*lines: str) -> None:
            """Saves too, so that an interrupted run loses nothing."""
            print(*lines, sep="\n", flush=True)
            if options.json:
                rows = [{**dataclasses.asdict(result), "speed": result.speed()} for result in results]
                figures = {"machine": machine, "rows": rows, "host": list(map(dataclasses.asdict, costs))}
                options.json.write_text(json.dumps({**figures, "host_failures": failures}, indent=1) + "\n")

        for part in (part for part in host.PARTS if part in options.only):
            try:
                measured = call(host.PARTS[part], device)
            except Exception as error:
                failures.append(f"{part}: {describe(error)}")
                show(f"FAILED {failures[-1]}")
            else:
                costs += measured
                show(*map(report.cost, measured))
        firsts = precompile(names, call, device)
        if names:
            show(f"compiled in {time.perf_counter() - started:.0f} s", "", report.HEADER)
        for name in names:
            try:
                first = firsts[name].result() if name in firsts else None
                results.append(call(catalogue.measure, name, device, options.rounds, first))
            except Exception as error:
                results.append(dataclasses.replace(Result.of(catalogue.WORKS[name]), failures=[describe(error)]))
            show(*report.row(results[-1], options.verbose))
        show("", *report.summary(results))

    if options.plot and results:
        report.plot(results, title, options.plot)
    print(f"finished in {time.perf_counter() - started:.0f} s")
    return int(bool(failures) or any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
