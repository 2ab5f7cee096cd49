"""Products of 4-bit and 8-bit floats with a scale for each short run along K: mxfp8, mxfp4 and nvfp4."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilelang_core import ir
from tilelang_core.language import barriers
from tilelang_core.language.buffers import Tile, region_of, shown
from tilelang_core.language.diagnostics import invalid, require_one_of, unsupported
from tilelang_core.language.matrices import GemmWarpPolicy, matrix, multiply
from tilelang_core.language.trace import current
from tilelang_core.language.values import Scalar, constant, index
from tilelang_core.transforms.block_scales import axes_of_scales

_NVFP4_GRANULARITY = 16
_MX_GRANULARITY = 32
_CHUNKED = "blockscaled_chunk_kmajor"
_CHUNK_ROWS = 128


class Scales(NamedTuple):
    """The scales of a product, how many steps along K share one of each, and where along K the product starts."""

    of_a: Tile
    of_b: Tile
    run_a: int
    run_b: int
    k_start: Scalar


def gemm_blockscaled(
    A: Tile,
    B: Tile,
    C: Tile,
    SFA: Tile,
    SFB: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy | int = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    *,
    k_start: Scalar,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    mbar: Tile | None = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
) -> None:
    """`T.gemm`, where each row of `A` and each column of `B` has a scale for every few steps along K.

    It takes the chip's block-scaled instructions where they fit. Otherwise both tiles are scaled into bfloat16 tiles in
    shared memory, which is exact within that type's range, and those are multiplied.

    Args:
        A: M×K, of float8 or float4.
        B: K×N, of float8 or float4.
        C: M×N.
        SFA: The scales of `A`, with a row for each of its rows; a vector stands for one column. They are
            `float8_e8m0fnu`, or for float4 operands `float8_e4m3fn`, whose sign is ignored. Or they are the bytes of
            integers, lowest first, which hold E4M3 for float4 at a granularity of 16, and otherwise E8M0. Or
            they are in a tile from `T.alloc_tmem`, as `T.tcgen05_gemm_blockscaled` takes them.
        SFB: Likewise, with a row for each column of `B`.
        transpose_A: `A` is stored as K×M.
        transpose_B: `B` is stored as N×K.
        policy: As for `T.gemm`.
        clear_accum: As for `T.gemm`.
        k_start: Where the tiles start along K. Their step `k` takes scale number `(k_start + k) // granularity`, modulo
            the number in a row. So the scales may be those of all of K, or only those of this tile.
        sf_a_granularity_k: How many steps along K share a scale of `A`.
        sf_b_granularity_k: The same for `B`.
        mbar: As for `T.gemm`.
        use_2cta: Anything but `False` is refused.
        sf_layout: `"rowmajor"`, or `"blockscaled_chunk_kmajor"` for this tile's scales as 128 rows of 32-bit words, in
            which word `w` of row `r` is stored at the flat position `128 * w + 4 * (r % 32) + r // 32`.

    Examples:
        ```python
        @tilelang.jit
        def gram(X: T.Tensor((16, 64), "float8_e4m3fn"), Scales: T.Tensor((16, 2), "uint8")):
            Y = T.empty((16, 16), "float32")
            with T.Kernel(1, threads=32):
                y = T.alloc_fragment((16, 16), "float32")
                T.gemm_blockscaled(
                    X, X, y, Scales, Scales, transpose_B=True, k_start=0, sf_a_granularity_k=32, sf_b_granularity_k=32
                )
                T.copy(y, Y)
            return Y

        one_and_two = torch.tensor([127, 128], dtype=torch.uint8).repeat(16, 1)
        assert gram(torch.ones(16, 64).to(torch.float8_e4m3fn), one_and_two).eq(32 * 1 + 32 * 4).all()
        ```
    """
    if use_2cta or (mbar is not None and not region_of(C).buffer.storage.held_by_engine):
        fix = "Leave out mbar and use_2cta, or start the product yourself and then wait for it."
        raise unsupported("T.gemm_blockscaled takes no pair of blocks, and a barrier only outside registers.", fix)
    require_one_of(sf_layout or "rowmajor", ("rowmajor", _CHUNKED), "sf_layout")
    scales = Scales(SFA, SFB, sf_a_granularity_k, sf_b_granularity_k, k_start)
    fields = gemm_fields(A, B, (transpose_A, transpose_B), scales, chunked=sf_layout == _CHUNKED)
    multiply(A, B, C, transpose_A, transpose_B, policy, clear_accum, **fields)
    if mbar is not None:
        barriers.signal_after_products(mbar)


def gemm_fields(
    A: Tile, B: Tile, transposes: tuple[bool, bool], scales: Scales, chunked: bool = False, paired: bool = False
) -> dict[str, Any]:
    """Checks a product's scales, and returns the fields of its `Gemm` that say them."""
    (start,) = current().frozen([ir.ZERO if chunked else index(scales.k_start)])
    run_a, run_b = constant(scales.run_a, "sf_a_granularity_k"), constant(scales.run_b, "sf_b_granularity_k")
    a = _scaling(A, "A", not transposes[0], scales.of_a, run_a, chunked, blocks=1)
    b = _scaling(B, "B", bool(transposes[1]), scales.of_b, run_b, chunked, blocks=1 + paired)
    if a.held != b.held:
        raise invalid(f"Only one of {scales.of_a} and {scales.of_b} is beside the accumulator.", "Put both there.")
    return {
        "scales_a": region_of(scales.of_a),
        "scales_b": region_of(scales.of_b),
        "scalings": (a, b),
        "k_start": start,
    }


def _held_scaling(factors: Tile, lines: int, granularity: int) -> ir.Scaling:
    scales, columns = region_of(factors), -(-lines // _CHUNK_ROWS) * 4
    is_words = scales.buffer.dtype.is_integer and scales.buffer.dtype.bits == 32 and len(scales.extents) == 2
    is_all_rows = is_words and scales.origin[0] is ir.ZERO and ir.as_int(scales.extents[0]) == _CHUNK_ROWS
    if not is_all_rows or (ir.as_int(scales.extents[1]) or 0) < columns:
        cause = f"{factors} is {shown(scales.extents)} of {scales.buffer.dtype}, and must scale {lines} lines."
        raise invalid(cause, f"Give it {_CHUNK_ROWS} rows of {columns} uint32.")
    if granularity < 1 or granularity % _MX_GRANULARITY:
        cause = f"The scales in {factors} cannot change every {granularity} steps."
        raise invalid(cause, f"Use a multiple of {_MX_GRANULARITY}.")
    return ir.Scaling(ir.FLOAT8_E8M0, granularity, held=True)


def _scaling(
    tile: Tile, role: str, is_k_last: bool, factors: Tile, granularity: int, chunked: bool, blocks: int
) -> ir.Scaling:
    """The scales are for the lines of so many `blocks`."""
    source, scales = matrix(tile, role), region_of(factors)
    dtype, stored = source.buffer.dtype, scales.buffer.dtype
    if not dtype.is_float or dtype.bits > 8:
        raise invalid(f"T.gemm_blockscaled takes float8 or float4, but {tile} is {dtype}.", "Use T.gemm for that.")
    has_fraction = stored == ir.FLOAT8_E4M3 or (
        stored.is_integer and (dtype.bits, granularity) == (4, _NVFP4_GRANULARITY)
    )
    if not (stored == ir.FLOAT8_E8M0 or (stored.is_integer and stored.bits >= 8) or (has_fraction and dtype.bits == 4)):
        fix = "Use float8_e8m0fnu, float8_e4m3fn for float4, or integers that hold their bytes."
        raise invalid(f"{dtype} cannot have scales of {stored}, as {factors} is.", fix)
    shape = ir.as_ints(source.extents[-2:])
    rows, depth = shape if is_k_last else shape[::-1]
    if scales.buffer.storage.held_by_engine:
        return _held_scaling(factors, rows * blocks, granularity)
    axes = axes_of_scales(scales, rows)
    per_element = stored.bits // 8
    if axes is None or granularity < 1:
        cause = f"{tile} has {rows} lines along K, with a scale for every {granularity} steps"
        raise invalid(f"{cause}, but {factors} is {shown(scales.extents)}.", "Give it a row of scales for each line.")
    in_row = ir.product(scales.extents[axis] for axis in axes[1:]) * per_element
    if (ir.as_int(in_row) or math.inf) * granularity < depth:
        cause = f"{tile} has {depth} steps along K, but a row of {factors} has {in_row} scales for {granularity} each."
        raise invalid(cause, "Give it the scales of the whole tile, or check the granularity.")
    if chunked and (rows, stored.bits) != (_CHUNK_ROWS, 32):
        raise invalid(f"{_CHUNKED} is for 128 rows of 32-bit words, and {factors} is not.", "Use rowmajor scales.")
    return ir.Scaling(ir.FLOAT8_E4M3 if has_fraction else ir.FLOAT8_E8M0, granularity, chunked=chunked)
