"""The architectures that the plugin builds for, and which of them a card runs."""

from __future__ import annotations

NAMES = ("sm_70", "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90a", "sm_100", "sm_120")
ALIASES = {
    "sm_72": "sm_70",
    "sm_90": "sm_90a",
    **dict.fromkeys(("sm_100a", "sm_100f", "sm_103", "sm_103a"), "sm_100"),
    **dict.fromkeys(("sm_120a", "sm_120f", "sm_121", "sm_121a"), "sm_120"),
}


def capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch.removeprefix("sm_").rstrip("af")), 10)


def runs_on(arch: str, card: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its major version, unless it uses one card's own features."""
    built = capability(arch)
    return built == card if arch.endswith("a") else built[0] == card[0] and built <= card


def best_for(card: tuple[int, int]) -> str:
    """A card that nothing here runs on gets its own name, which the core then reports as unknown."""
    return max((arch for arch in NAMES if runs_on(arch, card)), key=capability, default="sm_{}{}".format(*card))


def detect() -> str | None:
    import torch

    # ROCm builds of torch answer to the name "cuda" too.
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    return best_for(torch.cuda.get_device_capability())
