"""The layouts that `T.annotate_layout` takes."""

from enum import Enum

from tilelang_core.language.layouts import (
    Fragment,
    Layout,
    make_fully_replicated_layout_fragment,
    make_gemm_fragment_8x8,
    make_gemm_fragment_8x8_transposed,
    make_half_bank_swizzled_layout,
    make_linear_layout,
    make_quarter_bank_swizzled_layout,
    make_swizzled_layout,
)
from tilelang_core.language.layouts import make_bank_swizzled_layout as _bank_swizzled

make_full_bank_swizzled_layout = make_wgmma_swizzled_layout = _bank_swizzled


class SwizzleMode(Enum):
    """The width of a swizzle, with the codes by which descriptors give it."""

    NONE = 0
    SWIZZLE_32B = 1
    SWIZZLE_64B = 2
    SWIZZLE_128B = 3

    @staticmethod
    def from_ordinal(ordinal: int) -> "SwizzleMode":
        return SwizzleMode(ordinal)

    def is_none(self) -> bool:
        return self is SwizzleMode.NONE

    def swizzle_byte_size(self) -> int:
        return (1, 32, 64, 128)[self.value]

    def swizzle_atom_size(self) -> int:
        return (1, 2, 4, 8)[self.value]

    def smem_alignment(self) -> int:
        return (128, 256, 512, 1024)[self.value]

    def wgmma_layout_type(self) -> int:
        return (0, 3, 2, 1)[self.value]

    def tcgen05_layout_type(self) -> int:
        return (0, 6, 4, 2)[self.value]


__all__ = [
    "Fragment",
    "Layout",
    "SwizzleMode",
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_wgmma_swizzled_layout",
]
