import re

from tilelang_core.errors import ArgumentError, TargetError
from tilelang_core.plugin.targets import TargetLike, parse, resolve

__all__ = ["get_target_compute_version", "parse_compute_version"]


def get_target_compute_version(target: TargetLike = None) -> str:
    """Such as `"9.0"`. With no target, or one on the CPU, that of the architecture that `"cuda"` means here."""
    resolved = resolve(target or "cuda")
    resolved = parse("cuda") if resolved.kind in ("reference", "cpu") else resolved
    if not (found := re.fullmatch(r"(?:sm|compute)_(\d+)(\d)[a-z]?", resolved.arch)):
        raise TargetError(f"the target {resolved} has no CUDA compute version")
    return ".".join(found.groups())


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    if not (found := re.match(r"(\d+)\.(\d+)", compute_version)):
        raise ArgumentError(f"{compute_version!r} is not a compute version like '9.0'")
    return int(found[1]), int(found[2])
