"""The architectures that the plugin builds for."""

from __future__ import annotations

from typing import NamedTuple

from tilelang_core import ir

FNUZ, OCP = (ir.FLOAT8_E4M3FNUZ, ir.FLOAT8_E5M2FNUZ), (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2)


class Architecture(NamedTuple):
    wave: int
    lds_kib: int
    oldest_hip: tuple[int, int]
    """The first HIP whose compiler has all that we emit for it."""
    float8s: tuple[ir.DType, ...] = ()
    """The encodings that its instructions read."""
    chiplets: int = 1


ARCHITECTURES = {
    "gfx90a": Architecture(64, 64, (5, 6)),
    "gfx942": Architecture(64, 64, (6, 0), FNUZ, chiplets=8),
    "gfx950": Architecture(64, 160, (7, 0), OCP, chiplets=8),
    "gfx1100": Architecture(32, 64, (5, 7)),
    "gfx1201": Architecture(32, 64, (6, 4), OCP),
}


def of_card(index: int | None = None) -> str | None:
    """The architecture of one of torch's devices, without features such as `:xnack-`."""
    import torch

    if torch.version.hip is None or not torch.cuda.is_available():
        return None
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]
