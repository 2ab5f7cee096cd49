"""The few TVM names that kernels use, as spellings of our own. This is not TVM."""

import sys

from tilelang.tvm import tirx
from tilelang_core.language.dtypes import DataType

ir = tir = sys.modules[f"{__name__}.ir"] = sys.modules[f"{__name__}.tir"] = tirx

__all__ = ["DataType", "ir", "tir", "tirx"]
