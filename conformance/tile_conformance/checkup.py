"""The `tile-checkup` command: checks a device, times it, and writes one file about both."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tile_conformance import speed
from tile_conformance.results import Results
from tile_conformance.settings import Settings
from tile_conformance.subject import Subject
from tilelang_core.errors import TargetError, TileLangError
from tilelang_core.plugin import Target, targets
from tilelang_core.runtime import devices
from tilelang_core.runtime.files import write_whole
from tilelang_core.runtime.self_check import verdicts
from tilelang_core.tools.survey import facts_of

_PACKAGES = ("tile-", "tilelang", "torch", "apache-tvm")


class Report(BaseModel):
    format: Literal[1] = 1
    target: str
    evidence: str
    machine: dict[str, str]
    self_check: verdicts.Verdict | None = None
    """Only where the plugin has fallbacks."""
    conformance: Results | None = None
    timings: list[speed.Timing] = []
    is_complete: bool = False

    @property
    def has_passed(self) -> bool:
        """A fault of torch's own operation is not ours."""
        conforms = self.conformance is not None and not self.conformance.counts()["failed"]
        conforms = conforms and not (self.self_check and self.self_check.failure)
        return self.is_complete and conforms and not any(each.error for each in self.timings if each.tiles)

    def save(self, file: Path) -> None:
        """Tracebacks name files, and so the user."""
        text, home = self.model_dump_json(indent=1), Path.home()
        write_whole(file, (text.replace(f"{home}/", "~/") if home.name else text).encode() + b"\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tile-checkup",
        description="Runs the conformance suite on this machine's device, times four kernels against torch, and writes "
        "a report. It sends nothing. Other arguments go to tile-conformance, such as --full or -n 4.",
        allow_abbrev=False,
    )
    parser.add_argument("--target", default="auto", help="by default, the best device present")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="by default, checkup-TARGET-TIME.json")
    parser.add_argument("--size", type=int, metavar="N", help="a matrix's side (default 4096, or 1024 on a CPU)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given, for_suite = parser.parse_known_args(arguments)
    if given.size is not None and given.size < 2:
        parser.error("--size: a side is at least 2")
    if taken := [word for word in for_suite if word.partition("=")[0] in ("--json", "--build-only")]:
        parser.error(f"{taken[0]} is only for tile-conformance")
    try:
        subject = _subject(given.target)
        file = given.output or Path(f"checkup-{subject.target}-{time.strftime('%Y%m%d-%H%M%S')}.json")
        report = Report(target=str(subject.target), evidence=subject.evidence, machine=dict(_machine(subject.target)))
        report.save(file)
    except (TileLangError, OSError) as error:
        print(f"tile-checkup: {error}", file=sys.stderr)
        return 2
    try:
        _fill(report, subject.target, for_suite, given.size, file)
    except KeyboardInterrupt:
        print("Interrupted.")
    verdict = "All passed" if report.has_passed else "Some checks failed or did not run"
    print(f"{verdict}. Please attach {file} to an issue in TileLang's repository.")
    return int(not report.has_passed)


def _subject(target: str) -> Subject:
    subject = Subject(Settings(target=target))
    if subject.is_modelled:
        cause = "this machine has no device that a plugin knows" if target == "auto" else f"{target} is no device"
        raise TargetError(cause, fix="see `tilelang targets`; tile-conformance checks simulated targets")
    try:
        subject.require_device()
    except TargetError:  # Its advice is for tile-conformance.
        fix = "`tilelang targets` says what is missing; without a device, use tile-conformance"
        raise TargetError(f"this machine has no device for {subject.target}", fix=fix) from None
    return subject


def _machine(target: Target) -> Iterator[tuple[str, str]]:
    plugin = targets.plugin_of(target)
    yield from ((fact.subject, fact.text) for fact in facts_of(plugin))
    yield "torch's device", devices.model_of(devices.require(plugin.backend.device_type))
    yield from (("system", platform.platform()), ("python", platform.python_version()))
    versions = {(each.name or "").lower(): each.version for each in metadata.distributions()}
    yield from sorted((name, version) for name, version in versions.items() if name.startswith(_PACKAGES))


def _fill(report: Report, target: Target, for_suite: list[str], size: int | None, file: Path) -> None:
    """Saves after each step, so that the file holds what was found even if a kernel takes the machine down."""
    if targets.plugin_of(target).implements("tilelang_fallback"):
        report.self_check = verdicts.check_again(target)
        report.save(file)
        print(f"The self-check: {report.self_check.failure or 'passed'}", flush=True)
    with tempfile.TemporaryDirectory(prefix="tile-checkup-") as scratch:
        results = Path(scratch, "results.json")
        command = [sys.executable, "-m", "tile_conformance", "--target", str(target), "--json", str(results)]
        status = subprocess.run([*command, "-q", *for_suite], check=False).returncode
        if results.exists():
            report.conformance = Results.model_validate_json(results.read_bytes())
        report.save(file)
        if status not in (0, 1):  # The suite did not run to its end.
            return
        # An emulator's speed says nothing of the chip's.
        if report.evidence == "hardware":
            os.environ["TILELANG_CACHE_DIR"] = str(Path(scratch, "kernels"))
            os.environ[verdicts.SKIP_VARIABLE] = "1"
            for timing in speed.timings(target, size):
                report.timings.append(timing)
                report.save(file)
                print(_line(timing), flush=True)
    report.is_complete = True
    report.save(file)


def _line(timing: speed.Timing) -> str:
    who = " ".join(f"{key}={value}" for key, value in timing.tiles.items()) if timing.tiles else "torch"
    outcome = timing.error.partition("\n")[0] or f"{timing.milliseconds:9.3f} ms"
    return f"{timing.kernel:16}{who:44}{outcome}"


if __name__ == "__main__":
    sys.exit(main())
