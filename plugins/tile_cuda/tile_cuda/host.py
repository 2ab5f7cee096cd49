"""The `host:` targets: NVRTC turns the source into PTX, and our interpreter runs that."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile_cuda import interpreter, tensor_map, toolchain
from tilelang_core import ir
from tilelang_core.plugin import Options
from tilelang_core.simulate.host import HostLaunch
from tilelang_core.simulate.semantics import TensorMap

_ADDED = {ir.FLOAT32: "f32", ir.FLOAT16: "f16", ir.BFLOAT16: "bf16"}


def load(arch: str, source: str, kernels: Sequence[ir.Kernel], options: Options) -> Callable[[HostLaunch], None]:
    text = toolchain.ptx_of(source, arch, options)
    programs = {kernel.name: interpreter.Program(text, kernel.name) for kernel in kernels}

    def run(launch: HostLaunch) -> None:
        program, threads = programs[launch.kernel.name], launch.kernel.thread_shape
        arguments = [each if isinstance(each, bytes) else _encode(each) for each in launch.arguments]
        interpreter.run(program, launch.grid, threads, launch.shared_bytes, arguments, launch.tensors, launch.follow)

    return run


def _encode(described: TensorMap) -> bytes:
    """From the same figures that the driver would get."""
    elements, dtype = described.elements, described.buffer.dtype
    strides = tuple(stride // elements.itemsize for stride in elements.strides)
    extents, pitches, box = tensor_map.geometry(described.recipe, dtype, elements.shape, strides)
    swizzle = described.recipe["swizzle"]
    kind = _ADDED[dtype] if described.recipe.get("adds") else "bits"
    given = described.recipe.get("window", {})
    window = [number for name in ("lower", "upper", "strides") for number in reversed(given.get(name, (0, 0)))]
    address = elements.ctypes.data
    return interpreter.TensorMap(address, dtype.bytes, extents, pitches, box, swizzle, kind, window).encode()
