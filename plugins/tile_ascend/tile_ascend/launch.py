"""Loads a built library, and launches its kernels on torch-npu's current stream."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from tilelang_core.errors import TargetError
from tilelang_core.plugin import ArgumentBlock, Binary, EntryPoint, Function

_MOST_BLOCKS = 65535
SET_UP = "install CANN and run `source set_env.sh` from it, which sets ASCEND_HOME_PATH; or use target='sim:ascend'"


def _npu() -> Any:
    """`torch.npu`. torch-npu is imported only now, since that fails without CANN."""
    try:
        return importlib.import_module("torch_npu").npu
    except (ImportError, OSError, RuntimeError) as error:
        fix = f"pip install './plugins/tile_ascend[npu]', and {SET_UP}"
        raise TargetError(f"launching on an NPU needs torch-npu, which did not import: {error}", fix=fix) from None


def device_name() -> str | None:
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        return None
    try:
        npu = _npu()
    except TargetError:
        return None
    return str(npu.get_device_name(npu.current_device())) if npu.is_available() else None


def load(binary: Binary, entry_points: Sequence[EntryPoint], device: int) -> list[Function]:
    npu = _npu()
    # The loader takes a path that it has seen for the same library, so the name is never used twice.
    with tempfile.TemporaryDirectory(prefix="tile-ascend-") as folder, npu.device(device):
        path = os.path.join(folder, "kernels.so")
        with open(path, "wb") as file:
            file.write(binary.code)
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise TargetError(f"the kernel's library did not load: {error}", fix=SET_UP) from None
    return [_function(npu, library, entry_point, device) for entry_point in entry_points]


def _function(npu: Any, library: ctypes.CDLL, entry_point: EntryPoint, device: int) -> Function:
    start = library[f"{entry_point.name}_launch"]
    start.argtypes = (*[ctypes.c_int] * 3, ctypes.c_void_p, ctypes.c_void_p)
    block = ArgumentBlock(entry_point.arguments)

    def launch(x: int, y: int, z: int, shared_bytes: int, *arguments: Any) -> None:
        if x * y * z > _MOST_BLOCKS:
            cause = f"{entry_point.name} has {x * y * z} blocks, and an NPU launches at most {_MOST_BLOCKS}"
            raise TargetError(cause, fix="use larger tiles, or loop over them with T.Persistent")
        block.pack(*arguments)
        with npu.device(device):
            status = start(x, y, z, npu.current_stream(device).npu_stream, block.pointers)
        if status:
            raise TargetError(f"launching {entry_point.name} failed: CANN's runtime returned {status}")

    return Function(launch)
