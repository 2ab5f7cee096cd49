"""Lays a command line's options over those that a kernel's file sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilelang_core.errors import ArgumentError
from tilelang_core.plugin import CommandOption, Options, Target
from tilelang_core.plugin.targets import REFERENCE, plugin_of
from tilelang_core.runtime.configs import options_of


def spellings(option: CommandOption) -> dict[str, bool | int | str]:
    return {str(choice).lower(): choice for choice in option.choices}


def pass_configs_for(target: Target, chosen: Mapping[str, str]) -> dict[str, Any]:
    """What the plugin's own options stand for."""
    offered = () if target == REFERENCE else plugin_of(target).backend.command_options
    configs = {}
    for name, text in chosen.items():
        option = next((option for option in offered if option.name == name), None)
        if option is None:
            fix = f"its own options are: {', '.join(f'--{option.name}' for option in offered) or 'none'}"
            raise ArgumentError(f"{target} has no option --{name}", fix=fix)
        if text.lower() not in spellings(option):
            raise ArgumentError(f"--{name} is {text!r}, but must be one of {', '.join(spellings(option))}")
        configs[option.pass_config] = spellings(option)[text.lower()]
    return configs


def overlaid(options: Options, target: Target, configs: Mapping[str, Any], flags: Sequence[str]) -> Options:
    known = () if target == REFERENCE else plugin_of(target).backend.pass_configs
    given = options_of(configs.items(), [flags], known)
    changes = {field: getattr(given, field) for field in given.model_fields_set}
    changes |= {"flags": options.flags + given.flags, "plugin": dict(sorted((options.plugin | given.plugin).items()))}
    return options.model_copy(update=changes)
