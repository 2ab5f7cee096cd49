"""Calls to the CUDA driver, with failures as exceptions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver

from tilelang_core.errors import TargetError

_OLD_DRIVER = "update the driver, or install the NVRTC of its CUDA version"
_FIXES = {
    "CUDA_ERROR_INVALID_IMAGE": _OLD_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _OLD_DRIVER,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _OLD_DRIVER,
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "with T.sync_grid, launch no more blocks than the card runs at once",
    **dict.fromkeys(
        ("CUDA_ERROR_ILLEGAL_ADDRESS", "CUDA_ERROR_LAUNCH_FAILED", "CUDA_ERROR_ASSERT"),
        "an earlier kernel failed; run again with CUDA_LAUNCH_BLOCKING=1 to find which",
    ),
}


def failure(action: str, status: Any) -> TargetError:
    return TargetError(f"{action} failed with {status.name}", fix=_FIXES.get(status.name))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The call's result, without its status."""
    status, *results = function(*arguments)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


class Device:
    """A card and its primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        try:
            call(driver.cuInit, 0)
        except RuntimeError as error:
            raise TargetError(f"the CUDA driver did not load: {error}", fix="install NVIDIA's driver") from None
        self.index = index
        self._handle = call(driver.cuDeviceGet, index)
        self.context = call(driver.cuDevicePrimaryCtxRetain, self._handle)
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.cores = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, attribute, self._handle))

    def is_current(self) -> bool:
        return int(call(driver.cuCtxGetCurrent) or 0) == int(self.context)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's device, and then puts back whatever was."""
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)


device_at = functools.cache(Device)
