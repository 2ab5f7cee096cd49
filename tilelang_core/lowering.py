"""What the functions in a `Chip` are handed. Part of the plugin API."""

from tilelang_core.analysis.addressing import lane_outside
from tilelang_core.analysis.first_lanes import taken_by_first_lanes
from tilelang_core.analysis.matrix_tiling import MatrixTile, Side, Tiling, partial_sum_registers
from tilelang_core.analysis.registers import fragment_registers
from tilelang_core.passes.context import Context

__all__ = [
    "Context",
    "MatrixTile",
    "Side",
    "Tiling",
    "fragment_registers",
    "lane_outside",
    "partial_sum_registers",
    "taken_by_first_lanes",
]
