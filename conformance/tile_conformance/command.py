"""The `tile-conformance` command."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from tile_conformance.settings import VARIABLE, Settings
from tile_conformance.subject import Subject
from tilelang_core.errors import TileLangError
from tilelang_core.plugin.targets import FORCE_VARIABLE
from tilelang_core.runtime.self_check.verdicts import SKIP_VARIABLE

CASES = Path(__file__).with_name("cases")


def _pass_config(text: str) -> tuple[str, int | str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, but got {text!r}")
    return key, int(value) if value.isdecimal() else {"true": 1, "false": 0}.get(value.lower(), value)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a count, but got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tile-conformance",
        description="Checks a TileLang target. Other arguments go to pytest, such as -k gemm, -m base or -n 8.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--target", required=True, help="any installed target, 'reference', or 'sim:' and a target")
    add("--build-only", action="store_true", help="compile each case, and run none: it needs no device")
    add("--full", action="store_true", help="add the slower cases")
    add("--json", type=Path, metavar="FILE", help="write each case's outcome here")
    add("--pass-config", type=_pass_config, action="append", default=[], metavar="KEY=VALUE", help="for every kernel")
    add("--programs", type=_count, metavar="N", help="how many random programs (default 20, or 200 with --full)")
    add("--expressions", type=_count, metavar="N", help="how many random expressions (default 50, or 2000 with --full)")
    add("--seed", type=_count, default=0, metavar="S", help="of the random programs and expressions")
    add("--seconds", type=_count, metavar="N", help="start nothing new after so long, and report what ran")
    add("--no-shrink", action="store_true", help="report a failing random program as it was drawn")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given, for_pytest = parser.parse_known_args(arguments)
    if given.json and not given.json.parent.is_dir():
        parser.error(f"--json: there is no folder {given.json.parent}")
    os.environ.pop(FORCE_VARIABLE, None)
    os.environ[SKIP_VARIABLE] = "1"  # The target that is named is checked, never its fallback.
    with tempfile.TemporaryDirectory(prefix="tile-conformance-") as scratch:
        settings = Settings(
            target=given.target,
            build_only=given.build_only,
            full=given.full,
            pass_configs=dict(given.pass_config),
            programs=(200 if given.full else 20) if given.programs is None else given.programs,
            expressions=(2000 if given.full else 50) if given.expressions is None else given.expressions,
            seed=given.seed,
            shrink=not given.no_shrink,
            deadline=None if given.seconds is None else time.time() + given.seconds,
            json_file=given.json and given.json.resolve(),
        )
        try:
            Subject(settings).require_device()
        except TileLangError as error:
            print(f"tile-conformance: {error}", file=sys.stderr)
            return int(pytest.ExitCode.USAGE_ERROR)
        # Workers inherit the environment. The user's own kernel cache is neither read nor filled.
        os.environ |= {VARIABLE: settings.model_dump_json(), "TILELANG_CACHE_DIR": str(Path(scratch, "kernels"))}
        fixed = ["-c", str(CASES / "pytest.ini"), f"--rootdir={CASES}", f"--confcutdir={CASES}", str(CASES)]
        return int(pytest.main([*fixed, "-p", "tile_conformance.plugin", *for_pytest]))
