"""Writes the package that a vendor starts from."""

from __future__ import annotations

import re
import string
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from tilelang_core.errors import ArgumentError
from tilelang_core.plugin import CONTRACT_VERSION, backends
from tilelang_core.plugin.targets import install_hints

_TEMPLATE = Path(__file__).with_name("plugin_template")
_RESERVED = ("auto", "reference", "sim", "conformance", "tl")


def kind_for(name: str) -> str:
    """The target's name: `My-Chip` and `tile-my-chip` both give `my_chip`."""
    kind = name.lower().replace("-", "_").removeprefix("tile_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", kind):
        fix = "start with a letter, and use only letters, digits and single hyphens, as in my-chip2"
        raise ArgumentError(f"{name!r} cannot name a plugin", fix=fix)
    installed = (each for backend in backends() for each in (backend.kind, *backend.aliases, *backend.architectures))
    if kind in (*_RESERVED, *installed, *(each for hint in install_hints() for each in hint["kinds"])):
        raise ArgumentError(f"the name {kind!r} is taken", fix="choose another")
    return kind


def write_plugin(kind: str, parent: Path) -> Path:
    """Returns the new folder, which appears whole or not at all."""
    folder = parent / f"tile-{kind.replace('_', '-')}"
    if folder.exists():
        raise ArgumentError(f"{folder} exists already", fix="choose another name, or another folder with --output")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = Path(scratch, folder.name)
        for path, text in _files(kind, folder.name):
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8")
        draft.rename(folder)
    return folder


def _files(kind: str, distribution: str) -> Iterator[tuple[Path, str]]:
    words = {
        "kind": kind,
        "distribution": distribution,
        "contract": CONTRACT_VERSION,
        "core_version": metadata.version("tilelang-core"),
    }
    for source, destination in ((_TEMPLATE, Path()), (_TEMPLATE / "package", Path(f"tile_{kind}"))):
        for template in source.glob("*.txt"):
            yield destination / template.stem, string.Template(template.read_text(encoding="utf-8")).substitute(words)
