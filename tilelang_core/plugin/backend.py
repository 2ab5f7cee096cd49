"""What a plugin tells the host side: its names, what its toolchain built, and how to launch that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, PositiveInt, model_validator

from tilelang_core import ir
from tilelang_core.plugin.chip import Model


class CommandOption(Model):
    """An option of `tilelang-compile` and `tilelang explain`: `--<name>=<choice>` sets a pass config."""

    name: str = Field(pattern=r"^[a-z][a-z0-9-]*$")
    """The option, without its dashes."""
    pass_config: str
    """The key that it sets, which is among `Backend.pass_configs`."""
    choices: tuple[bool | int | str, ...] = Field(default=(True, False), min_length=1)
    """The values that it takes."""
    help: str
    """What `--help` says of it."""


class Backend(Model):
    """A family of chips, under the names that users write in `target=`."""

    contract: PositiveInt
    """The `CONTRACT_VERSION` that the plugin was written for. Write the number: the name follows the core."""
    kind: str = Field(pattern=r"^[a-z][a-z0-9_]*$")
    """The family's own name, such as `"mychip"`."""
    aliases: tuple[str, ...] = ()
    """Other names for it."""
    architectures: tuple[str, ...] = Field(min_length=1)
    """Its chips. Each name is also a target by itself."""
    architecture_aliases: dict[str, str] = Field(default_factory=dict)
    """Other names for those, each with the one that it stands for."""
    default_architecture: str
    """What to compile for when no architecture is named and no device is present."""
    device_type: str
    """The `torch.device.type` of its tensors."""
    priority: int = 10
    """`"auto"` takes the highest whose hardware is present. A backend for the host's processor has 0."""
    takes_tensors: bool = False
    """`Function.launch` gets torch tensors instead of their addresses."""
    steady_events: bool = True
    """torch's events on its device are good enough to time kernels with. Otherwise the host's clock does that."""
    pass_configs: tuple[str, ...] = ()
    """The keys that it reads from `Options.plugin`, so that a misspelt one can be reported."""
    command_options: tuple[CommandOption, ...] = ()
    """Those of its `pass_configs` that the command line offers."""
    source_suffix: str = ".txt"
    """Of the source files that `tilelang-compile` writes."""
    binary_suffix: str = ".bin"
    """Of the binaries that it writes."""

    @model_validator(mode="after")
    def _architectures_resolve(self) -> Backend:
        for name in (self.default_architecture, *self.architecture_aliases.values()):
            if name not in self.architectures:
                raise ValueError(f"{name!r} is not among the architectures of {self.kind}: {list(self.architectures)}")
        return self

    def architecture(self, name: str) -> str | None:
        """The canonical form of an architecture's name, if it is one of this backend's."""
        return name if name in self.architectures else self.architecture_aliases.get(name)


class Target(Model):
    """What a kernel is compiled for. `kind` is a backend's, or `"reference"`, which has no architecture."""

    kind: str
    """A `Backend.kind`."""
    arch: str = ""
    """One of that backend's `architectures`, never an alias."""
    simulated: bool = False
    """The kernel runs in the simulator, as with `"sim:mychip"`."""
    hosted: bool = False
    """With `simulated`: the emitted source runs on this machine, in place of the simulator."""

    @property
    def prefix(self) -> str:
        if self.hosted:
            return "host:"
        return "sim:" if self.simulated else ""

    def __str__(self) -> str:
        return self.prefix + (self.arch or self.kind)


class Device(Model):
    """What runs a target's kernels on this machine."""

    name: str
    """Its model, or the emulator's name."""
    emulated: bool
    """It is a program that stands in for the chip. Then `"auto"` passes over it, and no report calls it hardware."""
    cores: PositiveInt | None = None
    """How many blocks it runs side by side. `get_num_sms` gives this where torch cannot tell."""


class Fallback(Model):
    """What to compile for if a target fails its self-check on this machine's device."""

    arch: str
    """An architecture that the device also runs, and whose instructions hardware has proven."""
    setup: str
    """The device's model, and the versions of its driver and toolchain. A verdict holds for as long as these do."""


class Binary(Model):
    """What a toolchain made of one source text."""

    code: bytes = Field(repr=False)
    """What `tilelang_load` needs. The cache and exported kernels store it as it is."""
    toolchain: str
    """Its name and version."""
    resources: dict[str, dict[str, int]] = Field(default_factory=dict)
    """Figures for each kernel, by name. Use the keys `registers` and `spill_bytes` where they apply."""
    warnings: tuple[str, ...] = ()
    """What the toolchain said, to be passed on to the user."""
    cacheable: bool = True
    """False if it depends on something besides source and options, such as the user's own header files."""


class Argument(Model):
    """One argument of an entry point."""

    kind: Literal["tensor", "scalar", "descriptor"]
    """`Function.launch` says in what form each kind is passed."""
    dtype: str
    """Of the scalar, or of the tensor's elements."""
    float_atomics: bool = False
    """The kernel updates floats of this tensor atomically, which some chips can do only in their own memory."""


class EntryPoint(Model):
    """One kernel in a binary."""

    name: str
    """That of its function in the source, which is `ir.Kernel.name`."""
    threads: tuple[PositiveInt, PositiveInt, PositiveInt]
    """The extents of a block, with any threads that the compiler has added."""
    arguments: tuple[Argument, ...]
    """In the order of the function's parameters."""
    cooperative: bool = False
    """All its blocks must be resident at once."""
    dependent: bool = False
    """It may be started before the launch ahead of it has ended, since it waits for that itself."""
    cluster: PositiveInt = 1
    """So many consecutive blocks along x run at once."""


Describe = Callable[[Mapping[str, Any], ir.DType, int, tuple[int, ...], tuple[int, ...]], Any]


@dataclass(frozen=True, slots=True)
class Function:
    """An entry point, loaded on one device."""

    launch: Callable[..., None]
    """`(x, y, z, shared_bytes, *arguments)` queues a grid on the device's current stream, from any thread.

    Everything has been checked, and the grid is not empty. A tensor comes as its address (0 if absent), a scalar as
    a number that fits its type, a descriptor as `describe` made it. This runs at every call: keep it short.
    """
    resident_blocks: Callable[[int], int] | None = None
    """Given the shared bytes, how many blocks the device runs at once. Needed if grids use `ir.RESIDENT_BLOCKS`."""
    describe: Describe | None = None
    """`(recipe, dtype, address, shape, strides)` encodes an `ir.Descriptor`. The core remembers the results."""
