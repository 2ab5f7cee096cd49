"""Encodes the 128-byte descriptors through which TMA reaches a tensor."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver

from tile_cuda import tiles
from tile_cuda.driver import Device, failure
from tile_cuda.multicast import SECTOR_BYTES
from tilelang_core import ir

BYTES = 128
# Copies move bits and fill with zeros, so only an element's size matters.
_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_ADDED = {ir.FLOAT32: "FLOAT32", ir.FLOAT16: "FLOAT16", ir.BFLOAT16: "BFLOAT16"}
"""A recipe with `adds` needs the true type."""
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
_STRIDE_UNIT = 16


def geometry(
    recipe: Mapping[str, Any], dtype: ir.DType, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[list[int], list[int], list[int]]:
    """The recipe has `box`, an extent for each dimension, outermost first, and `swizzle`, in bytes. One for the
    im2col mode also has a `window`, whose corners and strides are each a height and a width.

    Returns the extents, the pitches and the box as the driver lists them: innermost first, with no innermost pitch.
    """
    per_element = max(1, 8 // dtype.bits)
    extents = [shape[-1] // per_element, *reversed(shape[:-1])]
    box = [recipe["box"][-1] // per_element, *reversed(recipe["box"][:-1])]
    pitches, reach = [], extents[0] * dtype.bytes
    for extent, stride in zip(extents[1:], reversed(strides[:-1]), strict=True):
        # The stride of an extent of 1 is never used, but must still be one that the driver accepts.
        pitches.append(stride * dtype.bits // 8 if extent > 1 else reach + -reach % _STRIDE_UNIT)
        reach = pitches[-1] * extent
    return extents, pitches, box


def encode(
    device: Device,
    recipe: Mapping[str, Any],
    dtype: ir.DType,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> bytes:
    extents, pitches, box = geometry(recipe, dtype, shape, strides)
    # Rows that straddle sectors make the L2 cache the limit, and fetching wider then costs a GEMM a sixth of its speed.
    promotion = "128B" if any(place % SECTOR_BYTES for place in (address, *pitches)) else "256B"
    if tiles.has_lone_rows(extents[0] * dtype.bytes, box[1:]) and not recipe.get("with_neighbours"):
        promotion = "128B"
    element = _ADDED[dtype] if recipe.get("adds") else _ELEMENTS[dtype.bytes]
    encoder, steps = driver.cuTensorMapEncodeTiled, [1] * len(box)
    figures: tuple[Any, ...] = ([driver.cuuint32_t(extent) for extent in box],)
    if window := recipe.get("window"):
        encoder, steps = driver.cuTensorMapEncodeIm2col, [1, *window["strides"][::-1], 1]
        figures = (window["lower"][::-1], window["upper"][::-1], *box[:2])
    with device.current():
        status, encoded = encoder(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(extents),
            address,
            [driver.cuuint64_t(extent) for extent in extents],
            [driver.cuuint64_t(pitch) for pitch in pitches or [0]],  # The driver refuses a null array.
            *figures,
            [driver.cuuint32_t(step) for step in steps],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[recipe['swizzle']]}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    if status:
        raise failure(f"describing a {dtype} tensor of shape {shape} and strides {strides} as {dict(recipe)}", status)
    return ctypes.string_at(encoded.getPtr(), BYTES)
