"""Every row by name, which is how other processes are told of it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform

import torch

from benchmarks import contest, kernels, models, plain, ranking, rows, training
from benchmarks.work import Tile

GROUPS = {
    "table": plain.WORKS,
    "others": plain.OTHERS,
    "shapes": plain.SHAPES,
    "examples": kernels.WORKS,
    "models": models.WORKS,
    "training": training.WORKS,
    "ranking": ranking.WORKS,
    "rows": rows.WORKS,
}
WORKS = {work.name: work for works in GROUPS.values() for work in works}


def fill_cache(name: str, choice: int) -> None:
    WORKS[name].kernel(WORKS[name].tiles[choice])


def first_choice(name: str) -> Tile:
    return WORKS[name].first_choice()


def warm_rivals(name: str, device: str) -> None:
    contest.warm_rivals(WORKS[name], device)


def measure(name: str, device: str, rounds: int, first: Tile | None) -> contest.Result:
    return contest.contest(WORKS[name], device, rounds, first)


def machine(device: str) -> dict[str, str]:
    facts = {"device": torch.cuda.get_device_name() if device == "cuda" else platform.machine()}
    facts["torch"] = str(torch.__version__)
    if device == "cuda":
        facts |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}  # type: ignore[no-untyped-call]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        facts["Triton"] = importlib.metadata.version("triton")
    return facts
