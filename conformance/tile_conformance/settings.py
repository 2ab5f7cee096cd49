"""What the command was asked to do."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

VARIABLE = "TILE_CONFORMANCE_SETTINGS"
"""Carries the settings to pytest and its workers."""


class Settings(BaseModel, frozen=True):
    target: str
    build_only: bool = False
    full: bool = False
    pass_configs: dict[str, int | str] = {}
    programs: int = 0
    seed: int = 0
    shrink: bool = True
    json_file: Path | None = None
    scratch: Path = Path()
