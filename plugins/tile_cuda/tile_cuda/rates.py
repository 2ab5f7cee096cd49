"""How fast the cards are, for the core's cost model. Hopper's figures are fitted to an H200; the rest are nominal."""

from __future__ import annotations

import sys

from tile_cuda import architectures
from tilelang_core.plugin import Options, Rates

_HOPPER = Rates(
    cores=132,
    hertz=1.7e9,
    products=1760,
    arithmetic=128,
    shared_bytes=161,
    core_bytes=90,
    padding_bytes=31,
    store_bytes=23,
    cache_bytes=9500,
    memory_bytes=1850,
    latency=820,
    step=45,
    meeting=1010,
    launch=6800,
    # A cluster lies within one group of 16 or 18 cores.
    cluster_shares=tuple(cores / 132 for cores in (132, 132, 117, 120, 110, 102, 105, 120)),
    are_measured=True,
)
_BLACKWELL = _HOPPER.model_copy(update={"cores": 148, "products": 4096, "memory_bytes": 4000, "are_measured": False})
_SLOWER_PATHS = ("tl.disable_wgmma", "tl.disable_tma_lower")


def of(arch: str, options: Options) -> Rates:
    rates = {"sm_90a": _HOPPER, "sm_100a": _BLACKWELL, "sm_103a": _BLACKWELL}.get(arch, Rates())
    applies = rates.are_measured and not any(options.plugin.get(key) for key in _SLOWER_PATHS)
    return rates.model_copy(update={"cores": options.cores or rates.cores, "are_measured": applies})


def unusual_cores(arch: str) -> int | None:
    # Importing torch would slow a cache hit, and opening the device would keep a forked child from using it.
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    card = architectures.current_card()
    if card is None or not architectures.runs_on(arch, card):
        return None
    cores: int = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    return None if cores == of(arch, Options()).cores else cores
