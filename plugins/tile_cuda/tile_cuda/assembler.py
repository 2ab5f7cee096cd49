"""Has the driver turn PTX into a card's machine code."""

from __future__ import annotations

import ctypes
from typing import Any

from cuda.bindings import driver

from tile_cuda import clamps
from tile_cuda.driver import Device, call, failure


def machine_code(device: Device, ptx: bytes) -> bytes:
    """The driver's ptxas has the faults of its CUDA version, so what it makes of PTX is checked as NVRTC's is."""
    code = _assembled(ptx, {})
    major, minor = device.capability
    version = divmod(call(driver.cuDriverGetVersion) // 10, 100)
    if clamps.is_faulty(code, major * 10 + minor, version, ptx.decode):
        return _assembled(ptx, {driver.CUjit_option.CU_JIT_OPTIMIZATION_LEVEL: 0})
    return code


def _assembled(ptx: bytes, options: dict[Any, int]) -> bytes:
    linker = call(driver.cuLinkCreate, len(options), list(options), list(options.values()))
    try:
        call(driver.cuLinkAddData, linker, driver.CUjitInputType.CU_JIT_INPUT_PTX, ptx, len(ptx), b"kernel", 0, [], [])
        status, address, size = driver.cuLinkComplete(linker)
        if status:
            raise failure("cuLinkComplete", status)
        return ctypes.string_at(address, size)
    finally:
        driver.cuLinkDestroy(linker)
