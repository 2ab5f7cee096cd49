"""The plugin's answers to the core. Each imports what it needs, so that discovery loads no vendor library."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tile_cuda import architectures, first_contact, rates
from tilelang_core import ir
from tilelang_core.plugin import (
    Backend,
    Binary,
    Chip,
    CommandOption,
    EntryPoint,
    Fallback,
    Function,
    Options,
    Target,
    hookimpl,
)

if TYPE_CHECKING:
    from tilelang_core.simulate.host import Emulator
    from tilelang_core.simulate.semantics import Semantics


@hookimpl
def tilelang_backend() -> Backend:
    return Backend(
        contract=2,
        kind="cuda",
        architectures=architectures.NAMES,
        architecture_aliases=architectures.ALIASES,
        default_architecture="sm_90a",
        device_type="cuda",
        pass_configs=(
            "tl.disable_wgmma",
            "tl.disable_tma_lower",
            "tl.ptxas_register_usage_level",
            "tl.lower_as",
            "tl.disable_dependent_launch",
        ),
        command_options=(
            CommandOption(name="disable-wgmma", pass_config="tl.disable_wgmma", help="Multiply with mma.sync."),
            CommandOption(name="disable-tma", pass_config="tl.disable_tma_lower", help="Copy without TMA."),
        ),
        source_suffix=".cu",
        binary_suffix=".cubin",
    )


@hookimpl
def tilelang_language() -> Mapping[str, Any]:
    from tile_cuda.language import NAMES

    return NAMES


@hookimpl
def tilelang_detect() -> str | None:
    return architectures.detect()


@hookimpl
def tilelang_fallback(target: Target) -> Fallback | None:
    return first_contact.fallback(target.arch)


@hookimpl
def tilelang_cores(target: Target) -> int | None:
    return None if target.simulated else rates.unusual_cores(target.arch)


@hookimpl
def tilelang_chip(target: Target, options: Options) -> Chip:
    from tile_cuda.chip import describe

    return describe(target.arch, options)


@hookimpl
def tilelang_semantics() -> Semantics:
    from tile_cuda.semantics import SEMANTICS

    return SEMANTICS


@hookimpl
def tilelang_emit(kernels: Sequence[ir.Kernel], target: Target, options: Options) -> str:
    from tile_cuda.printer import emit

    return emit(kernels, target.arch, options)


@hookimpl
def tilelang_host(target: Target) -> Emulator:
    from tile_cuda.host import load
    from tilelang_core.simulate.host import Emulator

    return Emulator(functools.partial(load, target.arch))


@hookimpl
def tilelang_build(source: str, target: Target, options: Options) -> Binary:
    from tile_cuda.toolchain import build

    return build(source, target.arch, options)


@hookimpl
def tilelang_runs_on(target: Target, arch: str) -> bool:
    # The name of PTX does not say which card gets it.
    card = architectures.current_card() if architectures.is_ptx(arch) else None
    return architectures.runs_on(target.arch, card or architectures.capability(arch))


@hookimpl
def tilelang_load(binary: Binary, entry_points: Sequence[EntryPoint], target: Target, device: int) -> list[Function]:
    from tile_cuda.launch import load

    return load(binary, entry_points, target.arch, device)
