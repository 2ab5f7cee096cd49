"""The float8 types, by the name of their format."""

from tilelang_core.language.dtypes import determine_fp8_type, determine_torch_fp8_type

__all__ = ["determine_fp8_type", "determine_torch_fp8_type"]
