"""Loads machine code on a card, and launches it on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from tile_cuda import architectures, assembler, tensor_map
from tile_cuda.driver import Device, call, device_at, failure
from tilelang_core.errors import TargetError
from tilelang_core.plugin import Argument, ArgumentBlock, Binary, EntryPoint, Function

_LARGEST_PORTABLE_CLUSTER = 8
_FIRST_TO_CAPTURE_DEPENDENCE = 12030
"""Earlier drivers cannot put a dependent launch into a graph."""
_CONFIGURATION = [Argument(kind="scalar", dtype=dtype) for dtype in (*["uint32"] * 7, "handle", "handle", "uint32")]
"""The fields of a `CUlaunchConfig`: grid, block, shared bytes, stream, attributes and their number."""


def load(binary: Binary, entry_points: Sequence[EntryPoint], arch: str, index: int) -> list[Function]:
    device = device_at(index)
    if not architectures.runs_on(arch, device.capability):
        card = architectures.best_for(device.capability)
        raise TargetError(
            f"the kernel was built for {arch}, which does not run on cuda:{index} ({card})",
            fix=f"compile with target={card!r}",
        )
    with device.current():
        code = assembler.machine_code(device, binary.code) if architectures.is_ptx(arch) else binary.code
        # A module is never unloaded: a CUDA graph may launch its kernels long after we have dropped them.
        module = call(driver.cuModuleLoadData, code)
        return [_function(device, module, entry_point) for entry_point in entry_points]


def _function(device: Device, module: Any, entry_point: EntryPoint) -> Function:
    handle = call(driver.cuModuleGetFunction, module, entry_point.name.encode())
    attributes = driver.CUfunction_attribute
    static_bytes = call(driver.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
    allowed = device.shared_bytes - static_bytes
    call(driver.cuFuncSetAttribute, handle, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, allowed)
    if entry_point.cluster > _LARGEST_PORTABLE_CLUSTER:
        call(driver.cuFuncSetAttribute, handle, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    width, height, depth = entry_point.threads

    def resident_blocks(shared_bytes: int) -> int:
        with device.current():
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            # A kernel that does not fit at all must reach the launch, which then says so.
            return device.cores * max(1, int(call(occupancy, handle, width * height * depth, shared_bytes)))

    return Function(
        _launcher(device, handle, entry_point), resident_blocks, functools.partial(tensor_map.encode, device)
    )


class _Request(threading.local):
    """What the driver reads during a launch. Other threads run meanwhile, so each has its own."""

    def __init__(self, entry_point: EntryPoint) -> None:
        # The configuration lies ahead of the arguments, so that one call fills in both.
        self._block = block = ArgumentBlock((*_CONFIGURATION, *entry_point.arguments), tensor_map.BYTES)
        pointers = block.pointers + len(_CONFIGURATION) * ctypes.sizeof(ctypes.c_void_p)
        self.parts = block.pack, driver.CUlaunchConfig(block.address), pointers


_LAUNCH = """\
def launch(x, y, z, shared_bytes, {arguments}):
    pack, configuration, pointers = request.parts
    pack(x, y, z, {block}, shared_bytes, current_stream({index}), {attribute}, {count}, {arguments})
    (status,) = start(configuration, handle, pointers, 0)
    if status:
        try_again(status, (x, y, z))
"""
"""With its arguments written out, it takes half the time that `*arguments` would."""


def _launcher(device: Device, handle: Any, entry_point: EntryPoint) -> Callable[..., None]:
    request = _Request(entry_point)

    def try_again(status: Any, grid: tuple[int, int, int]) -> None:
        # The driver refuses a function of another context. That is rare, and asking first would cost every call.
        if not device.is_current():
            _, configuration, pointers = request.parts
            with device.current():
                (status,) = driver.cuLaunchKernelEx(configuration, handle, pointers, 0)
        if status:
            raise failure(f"launching {entry_point.name} on a grid of {grid}", status)

    attribute, count = _attribute_of(entry_point)
    arguments = ", ".join(f"argument{position}" for position in range(len(entry_point.arguments)))
    block = ", ".join(map(str, entry_point.threads))
    source = _LAUNCH.format(arguments=arguments, block=block, index=device.index, attribute=attribute, count=count)
    names: dict[str, Any] = {"request": request, "handle": handle, "start": driver.cuLaunchKernelEx}
    # The public way builds a `Stream` object, which takes several microseconds.
    names |= {"current_stream": torch._C._cuda_getCurrentRawStream, "try_again": try_again}
    exec(compile(source, f"{__file__} for {entry_point.name}", "exec"), names)
    launch: Callable[..., None] = names["launch"]
    return launch


def _attribute_of(entry_point: EntryPoint) -> tuple[int, int]:
    """The address of the launch's attributes, and their number. A cluster's size is in the machine code."""
    if entry_point.cooperative:  # Its blocks must all fit at once, so it does not start early.
        return _switched_on("COOPERATIVE", "cooperative").getPtr(), 1
    if entry_point.dependent and call(driver.cuDriverGetVersion) >= _FIRST_TO_CAPTURE_DEPENDENCE:
        return _switched_on("PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed").getPtr(), 1
    return 0, 0


@functools.cache
def _switched_on(name: str, field: str) -> Any:
    """The cache keeps it alive for the launches that point to it."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    setattr(attribute.value, field, 1)
    return attribute
