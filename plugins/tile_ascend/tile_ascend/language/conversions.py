"""`T.tile.cast`, which rounds and saturates as the Vector cores do."""

from __future__ import annotations

from tile_ascend.chip import ROUNDINGS
from tile_ascend.language import kernel, operands
from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Tile
from tilelang_core.ir import pipes

_MODES = {"CAST_NONE": "round_even", **{f"CAST_{mode}": rounding for rounding, mode in ROUNDINGS.items()}}


def set_deq_scale(scale: Scalar) -> None:
    """Later casts from int32 to float16 multiply by `scale`."""
    launcher = kernel.launcher()
    launcher.scale = launcher.scale or ir.Buffer("deq_scale", (), ir.FLOAT16, ir.LOCAL)
    dialect.emit(ir.Store(launcher.scale, (), dialect.converted(scale, ir.FLOAT16)))


def cast(dst: Tile, src: Tile, mode: str = "CAST_NONE", count: Scalar | None = None) -> None:
    """Converts the first `count` elements. A float that keeps its type is rounded to a whole number."""
    if mode not in _MODES:
        raise dialect.invalid(f"There is no mode {mode!r}.", f"Use one of {', '.join(_MODES)}.")
    source, dtype = (dialect.region_of(tile).buffer.dtype for tile in (src, dst))
    rounding, scale = _MODES[mode], kernel.launcher().scale
    if rounding == "odd" and (source, dtype) != (ir.FLOAT32, ir.FLOAT16):
        raise dialect.invalid(f"{mode} is only for float32 to float16.", "Use CAST_RINT.")

    def convert(value: ir.Expr) -> ir.Expr:
        if not source.is_float and not dtype.is_float:
            value = ir.binary("max", value, dtype.lowest) if dtype.lowest > source.lowest else value
            return ir.binary("min", value, dtype.largest) if dtype.largest < source.largest else value
        if source == dtype:
            return value if mode == "CAST_NONE" else ir.apply(rounding, value)
        if scale and (source, dtype) == (ir.INT32, ir.FLOAT16):
            return ir.cast(value, ir.FLOAT32) * ir.cast(scale[()], ir.FLOAT32)
        if dtype.is_float and dtype.bits > source.bits:
            return value
        # Whatever else fits float16 or bfloat16 exactly fits float32.
        narrow = dtype.is_float and (source.bits < 32 or dtype == ir.FLOAT16)
        return pipes.rounded_cast(ir.cast(value, ir.FLOAT32) if narrow else value, dtype, rounding)

    operands.compute(dst, convert, dialect.Slice(dialect.region_of(src)), count=count, convert=False)
