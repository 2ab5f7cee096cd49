"""Which architectures no card has run for us, and what to compile for if they fail on the user's."""

from __future__ import annotations

import contextlib

from tile_cuda import architectures
from tilelang_core.errors import TargetError
from tilelang_core.plugin import Fallback

_PROVEN_KIN = {"sm_100a": "sm_100", "sm_103a": "sm_100", "sm_120a": "sm_120", "sm_121a": "sm_120"}
"""Those have only `mma.sync` and `cp.async`, in the forms that Hopper has run."""


def fallback(arch: str) -> Fallback | None:
    if arch not in _PROVEN_KIN or architectures.current_card() != architectures.capability(arch):
        return None
    return Fallback(arch=_PROVEN_KIN[arch], setup=_setup())


def _setup() -> str:
    import torch
    from cuda.bindings import driver

    from tile_cuda import toolchain

    parts = [torch.cuda.get_device_name(), f"driver {driver.cuDriverGetVersion()[1]}"]
    with contextlib.suppress(TargetError):  # An exported kernel needs no NVRTC.
        parts.append(f"NVRTC {toolchain.version()}")
    return ", ".join(parts)
