"""The plugin's own `pass_configs`."""

from __future__ import annotations

from tilelang_core.errors import ArgumentError
from tilelang_core.plugin import CommandOption, Options

USE_MFMA = CommandOption(
    name="use-mfma", pass_config="hip.use_mfma", help="Multiply matrices with MFMA or WMMA, and not with scalar FMA."
)
MFMA_SIZE = CommandOption(
    name="mfma-size", pass_config="hip.mfma_size", choices=(16, 32), help="Prefer 16×16 or 32×32 MFMA."
)
OPT_LEVEL = CommandOption(
    name="opt-level", pass_config="hip.opt_level", choices=(3, 2, 1, 0), help="How hard AMD's compiler optimises."
)
ALL = (USE_MFMA, MFMA_SIZE, OPT_LEVEL)


def read(options: Options, setting: CommandOption) -> int:
    """The first choice is the default."""
    value = options.plugin.get(setting.pass_config, setting.choices[0])
    if value not in setting.choices:
        fix = f"use {' or '.join(map(str, setting.choices))}"
        raise ArgumentError(f"{setting.pass_config} cannot be {value!r}", fix=fix)
    return int(value)
