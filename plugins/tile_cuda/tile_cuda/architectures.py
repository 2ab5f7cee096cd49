"""The architectures that the plugin builds for, and which of them a card runs.

As in nvcc, `sm_120` is machine code for a major version, `sm_120a` uses one card's own features, and `compute_90` is
PTX, which the driver of any later card turns into machine code.
"""

from __future__ import annotations

_MACHINE_CODE = (
    *("sm_70", "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90a"),
    *("sm_100", "sm_100a", "sm_103a", "sm_110", "sm_120", "sm_120a", "sm_121a"),
)
_PTX = ("compute_70", "compute_75", "compute_80", "compute_89", "compute_90")
NAMES = (*_MACHINE_CODE, *_PTX)
ALIASES = {
    "sm_72": "sm_70",
    "sm_90": "sm_90a",
    **dict.fromkeys(("sm_100f", "sm_103"), "sm_100"),
    **dict.fromkeys(("sm_110a", "sm_110f"), "sm_110"),
    **dict.fromkeys(("sm_120f", "sm_121"), "sm_120"),
}


def capability_of(arch: str) -> int:
    """As one number: 90 for `sm_90a`."""
    return int(arch.partition("_")[2].rstrip("af"))


def capability(arch: str) -> tuple[int, int]:
    return divmod(capability_of(arch), 10)


def is_ptx(arch: str) -> bool:
    return arch.startswith("compute_")


def has_own_features(arch: str) -> bool:
    """These get TMA, a producer and `setmaxnreg`, and their own tensor cores."""
    return arch.endswith("a")


def is_geforce(arch: str) -> bool:
    """The RTX 50 series and its kin, whose TMA reaches only the block's own memory."""
    return capability(arch)[0] == 12


def runs_on(arch: str, card: tuple[int, int]) -> bool:
    built = capability(arch)
    if has_own_features(arch):
        return built == card
    return built <= card and (is_ptx(arch) or built[0] == card[0])


def best_for(card: tuple[int, int]) -> str:
    """A card that nothing here runs on gets its own name, which the core then reports as unknown."""

    def merit(arch: str) -> tuple[bool, int, bool]:
        return not is_ptx(arch), capability_of(arch), has_own_features(arch)

    return max((arch for arch in NAMES if runs_on(arch, card)), key=merit, default="sm_{}{}".format(*card))


def current_card() -> tuple[int, int] | None:
    import torch

    # ROCm builds of torch answer to the name "cuda" too.
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability()


def detect() -> str | None:
    card = current_card()
    return best_for(card) if card else None
