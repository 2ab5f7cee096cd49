from typing import Any

from tilelang_core.language.missing import offered
from tilelang_core.plugin.targets import TargetLike, resolve

__all__ = ["determine_target"]


def determine_target(target: TargetLike = "auto", return_object: bool = False) -> Any:
    """The kind of target that `target` stands for on this machine, or with `return_object` the whole target."""
    resolved = resolve(target)
    if return_object:
        return resolved
    return resolved.prefix + resolved.kind if target in (None, "auto") else target


def __getattr__(name: str) -> Any:
    return offered("target", name)
