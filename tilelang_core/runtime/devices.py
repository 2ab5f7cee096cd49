"""Questions about the accelerator that torch sees."""

from __future__ import annotations

import torch

from tilelang_core.runtime.tensors import current_device

_WITHOUT_ACCELERATOR = 4


def get_current_device() -> torch.device:
    """The current accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return current_device(accelerator.type if accelerator else "cpu")


def core_count(device_id: int = 0) -> int:
    """The accelerator's multiprocessors. Where torch cannot tell, a few, so that persistent kernels still run."""
    module = torch.get_device_module(get_current_device())
    properties = module.get_device_properties(device_id) if hasattr(module, "get_device_properties") else None
    return int(getattr(properties, "multi_processor_count", _WITHOUT_ACCELERATOR))
