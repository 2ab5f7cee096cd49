"""What a plugin needs to add names to `T`. Part of the plugin API; see "Adding to the language" in the manual.

The functions that a plugin offers run while a kernel is traced. They read their arguments with `region_of` and its
like, and record IR with `emit`. They can also call the language's own operations, and store elements of a `Buffer`.
"""

from tilelang_core.language.asynchronous import deferring, pin_registers, start_copy, start_fetch
from tilelang_core.language.barriers import barrier_slot
from tilelang_core.language.block_scales import Scales
from tilelang_core.language.buffers import Buffer, Slice, Tile, region_of
from tilelang_core.language.copies import copy, fill
from tilelang_core.language.diagnostics import hide_frames, invalid, unsupported
from tilelang_core.language.held_tiles import allocate_held, arrive_after_products, hold_scales, start_product
from tilelang_core.language.kernel import Launcher
from tilelang_core.language.loops import Parallel, Pipelined
from tilelang_core.language.matrices import gemm
from tilelang_core.language.memory import allocate, view
from tilelang_core.language.pairing import matched_regions
from tilelang_core.language.reductions import reduce
from tilelang_core.language.trace import current, emit, enclosed, new_variable
from tilelang_core.language.values import Scalar, Value, constant, converted, index, truth

__all__ = [
    "Buffer",
    "Launcher",
    "Parallel",
    "Pipelined",
    "Scalar",
    "Scales",
    "Slice",
    "Tile",
    "Value",
    "allocate",
    "allocate_held",
    "arrive_after_products",
    "barrier_slot",
    "constant",
    "converted",
    "copy",
    "current",
    "deferring",
    "emit",
    "enclosed",
    "fill",
    "gemm",
    "hide_frames",
    "hold_scales",
    "index",
    "invalid",
    "matched_regions",
    "new_variable",
    "pin_registers",
    "reduce",
    "region_of",
    "start_copy",
    "start_fetch",
    "start_product",
    "truth",
    "unsupported",
    "view",
]
