"""What a user can ask of the compiler."""

from __future__ import annotations

from pydantic import Field

from tilelang_core.plugin.chip import Model


class Options(Model):
    """The user's `pass_configs` and `compile_flags`, as the passes and hooks get them."""

    fast_math: bool = False
    """Division and transcendental functions may be approximate."""
    exact_float32: bool = False
    """Multiply float32 matrices in float32 arithmetic, whatever else is asked."""
    truncate_float32: bool = False
    """float32 matrices may be multiplied with fewer bits, as torch's matmul precision allows."""
    fast_float8_accumulation: bool = False
    """Leave the whole sum of a float8 gemm to the matrix instruction, even if that loses bits."""
    barriers: bool = True
    """Synchronise the user's own accesses to shared memory."""
    vectorize: bool = True
    """Neighbouring accesses may become one wide access."""
    specialize: bool = True
    """Add producer warps where the chip has them."""
    async_copy: bool = True
    """Copies outside pipelined loops may use the chip's asynchronous engines too."""
    reuse_memory: bool = True
    """On-chip buffers that are not needed at the same time may share bytes."""
    check_races: bool = True
    """A race that the compiler can prove is refused."""
    keep_tiles: bool = False
    """Each block keeps the tile that its author gave it, and all of its sum."""
    cores: int | None = None
    """Those of the device, where the plugin has said that its chip's table does not describe it."""
    flags: tuple[str, ...] = ()
    """For the vendor's compiler."""
    plugin: dict[str, bool | int | str] = Field(default_factory=dict)
    """The `pass_configs` that the core does not know, by their string values."""
