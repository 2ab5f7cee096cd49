"""What a user can ask of the compiler."""

from __future__ import annotations

from pydantic import Field

from tilelang_core.plugin.chip import Model


class Options(Model):
    fast_math: bool = False
    exact_float32: bool = False
    """Never multiply float32 matrices with less precision."""
    barriers: bool = True
    """Synchronise the user's own accesses to shared memory."""
    vectorize: bool = True
    specialize: bool = True
    """Add producer warps where the chip has them."""
    async_copy: bool = True
    reuse_memory: bool = True
    check_races: bool = True
    flags: tuple[str, ...] = ()
    """For the vendor's compiler."""
    plugin: dict[str, bool | int | str] = Field(default_factory=dict)
    """The `pass_configs` that the core does not know, by their string values."""
