"""Printing from a kernel."""

from __future__ import annotations

import re
from typing import Any

from tile_ascend.language import operands
from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Tile

_FIELD = re.compile(r"(%[-+ #0-9.]*l*[a-zA-Z%])")


def printf(format_str: str, *args: Any) -> None:
    """Prints a line. Values that are known only at run time are printed in decimal."""
    pieces: list[Any] = _FIELD.split(format_str.removesuffix("\n"))
    fields = [position for position in range(1, len(pieces), 2) if pieces[position] != "%%"]
    if len(fields) != len(args):
        raise dialect.invalid(f"The format has {len(fields)} fields for {len(args)} values.", "Give one for each.")
    for position, value in zip(fields, args, strict=True):
        known = pieces[position].replace("p", "x") % value if isinstance(value, int | float) else str(value)
        pieces[position] = value.expr if isinstance(value, dialect.Value) else known
    dialect.emit(ir.Call(ir.operations.PRINT, tuple("%" if piece == "%%" else piece for piece in pieces)))


def dump_tensor(tensor: Tile, desc: int, dump_size: Scalar, shape_info: object = ()) -> None:
    """Prints the first `dump_size` elements, one to a line. Scalar code cannot read the Cube's memories."""
    region = dialect.region_of(tensor)
    if region.buffer.memory.startswith("L"):
        return printf(f"{desc} {region.buffer.name}: in {region.buffer.memory}, so copy it to a tensor to see it")
    position, count = ir.Var("position"), ir.minimum(dialect.index(dump_size), operands.size(region))
    line = (f"{desc} {region.buffer.name}[", position, "] = ", operands.nth(region, position))
    return dialect.emit(ir.For(position, ir.cast(count, ir.INT32), (ir.Call(ir.operations.PRINT, line),)))
