"""The contract between the core and a plugin.

A plugin is a module of functions marked `@hookimpl`, named in its distribution's metadata:

    [project.entry-points."tilelang.targets"]
    mychip = "tile_mychip.hooks"

The module is imported whenever any kernel is compiled, so it must not import a vendor's library, or the rest of
the plugin, until a hook needs it. A plugin is asked only about its own targets. An implementation lists just the
arguments that it uses. When something fails in a way that the user can mend, raise `TargetError` with the fix.

A kernel meets the hooks in the order in which they stand here. After a cache hit it meets only `tilelang_load`.
Only `tilelang_backend` and `tilelang_chip` are always needed; without another, just its own job is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from tilelang_core import ir
    from tilelang_core.plugin.backend import Backend, Binary, Device, EntryPoint, Fallback, Function, Target
    from tilelang_core.plugin.chip import Chip
    from tilelang_core.plugin.options import Options
    from tilelang_core.simulate.host import Emulator, Host
    from tilelang_core.simulate.semantics import Semantics

CONTRACT_VERSION = 2
"""Rises when the contract changes. A core refuses a plugin that was written for a later one."""

PROJECT = "tilelang"
ENTRY_POINT_GROUP = "tilelang.targets"

hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator that marks a plugin's implementation of a hook."""
_hookspec = pluggy.HookspecMarker(PROJECT)(firstresult=True)


@_hookspec
def tilelang_backend() -> Backend:
    """Names the plugin's targets. It is called once, at discovery."""
    raise NotImplementedError


@_hookspec
def tilelang_language() -> Mapping[str, Any]:
    """Extra names for `T`. It is asked only when a program uses a name that the core lacks.

    A key such as `"Kernel.is_mine"` claims a keyword of a core operation: calls that pass it go to the value.
    `"call_intrin.name"` is an intrinsic for `T.call_intrin`. `"listing.kind.x"` gives the kernels of the backend `kind`
    the methods `show_x` and `export_x`: it makes text of their source, binary, target and options.
    """
    raise NotImplementedError


@_hookspec
def tilelang_detect() -> str | None:
    """The architecture of the current device, or `None` if the machine has none of this kind."""
    raise NotImplementedError


@_hookspec
def tilelang_device(target: Target) -> Device | None:
    """Says whether hardware or an emulator runs the target here. It is asked only once a device has been detected.

    Without an answer, a device of torch's own is taken for hardware, and so is the host's processor. Nothing is assumed
    of any other backend that takes CPU tensors: `"auto"` passes over it.
    """
    raise NotImplementedError


@_hookspec
def tilelang_cores(target: Target) -> int | None:
    """Answer if the current device runs the target, and has another number of cores than `Chip.rates` says.

    The number becomes `Options.cores`. It is asked at every compilation of a gemm, and must not open a device.
    """
    raise NotImplementedError


@_hookspec
def tilelang_fallback(target: Target) -> Fallback | None:
    """Answer if the current device runs the target, and no hardware has yet proven its instructions.

    A few kernels are then checked in a child, once for each setup. If one fails, kernels take the fallback, and the
    user is told. It is asked at every compilation.
    """
    raise NotImplementedError


@_hookspec
def tilelang_chip(target: Target, options: Options) -> Chip:
    """Describes the architecture to the shared passes. It must not need the device."""
    raise NotImplementedError


@_hookspec
def tilelang_semantics(target: Target) -> Semantics | None:
    """Tells the simulator what the chip's own instructions do, for `"sim:"` targets."""
    raise NotImplementedError


@_hookspec
def tilelang_emit(kernels: Sequence[ir.Kernel], target: Target, options: Options) -> str:
    """Prints one source text, with a function for each kernel that has its name and takes its arguments in order."""
    raise NotImplementedError


@_hookspec
def tilelang_host(target: Target) -> Host | Emulator | None:
    """Says how to build the emitted source as plain C++, or how else to run it on the CPU, for `"host:"` targets."""
    raise NotImplementedError


@_hookspec
def tilelang_build(source: str, target: Target, options: Options) -> Binary:
    """Runs the toolchain. It must not need the device, and may be called from several threads at once.

    If the source is refused, raise `CompilerBug`: the core blames the user instead when some of the text is theirs.
    """
    raise NotImplementedError


@_hookspec
def tilelang_runs_on(target: Target, arch: str) -> bool:
    """Whether code built for `target` runs on a device of another architecture. Without this hook, none does.

    It is asked when an exported kernel is opened.
    """
    raise NotImplementedError


@_hookspec
def tilelang_load(binary: Binary, entry_points: Sequence[EntryPoint], target: Target, device: int) -> list[Function]:
    """Loads a binary on the device of that torch index, and returns a function for each entry point.

    It is called once for each device, at the first call with tensors there. The binary may come from another
    machine, so this must not need the toolchain. Exported kernels last: a later release of the plugin must still
    load the binaries, and encode the descriptor recipes, of every earlier one.
    """
    raise NotImplementedError
