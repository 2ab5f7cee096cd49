"""Rounds two 16-bit floats to a byte of float4 by packed arithmetic, for cards that have no instruction for it."""

from __future__ import annotations

from typing import NamedTuple

from tile_cuda import ptx
from tilelang_core import ir


def _operation(half: ir.DType, kind: str, two: int, one: int, a_half: int, whole: int) -> ir.Operation:
    """The numbers are bit patterns. `whole` is the power of two from which on the type's floats are one apart.

    The code is the least of 2x, x + 2, x / 2 + 4 and 7. Adding `whole` rounds each, and leaves it in the low bits.
    """

    def both(bits: int) -> str:
        return f'"r"({bits * 0x10001:#x})'

    lines = ["unsigned size = halves & 0x7fff7fff, line;", f"unsigned code = {(whole + 7) * 0x10001:#x};"]
    for slope, start in ((two, 0), (one, 2), (a_half, 4)):
        lines += [
            f'asm("fma.rn.{kind}x2 %0, %1, %2, %3;" : "=r"(line) : "r"(size), {both(slope)}, {both(whole + start)});',
            f'asm("min.{kind}x2 %0, %0, %1;" : "+r"(code) : "r"(line));',
        ]
    lines += ["code = (code & 0x70007) | (halves >> 12 & 0x80008);", "return code | code >> 12;"]
    return ptx.operation(f"tl_{half}x2_to_e2m1", "unsigned halves", *lines, result="unsigned", pure=True)


ROUNDINGS = {
    ir.FLOAT16: _operation(ir.FLOAT16, "f16", 0x4000, 0x3C00, 0x3800, 0x6400),
    ir.BFLOAT16: _operation(ir.BFLOAT16, "bf16", 0x4000, 0x3F80, 0x3F00, 0x4300),
}
"""Each gives the two codes in its result's low byte."""


class Rounding(NamedTuple):
    """An iteration that rounds `half` into the byte `target`, at the bit `shift`."""

    half: ir.Expr
    target: ir.Load
    shift: ir.Expr


def as_rounding(body: ir.Block) -> Rounding | None:
    """Lowering has made such a store of a nibble into two statements."""
    match body:
        case (
            ir.Let(
                nibble, ir.Op("shl", (ir.Op("cast", (ir.Op("reinterpret", (ir.Op("cast", (wide,)) as code,)),)), shift))
            ),
            ir.Store(array, at, ir.Op("bitor", (ir.Op("bitand", (old, kept)), new))),
        ) if code.dtype == ir.FLOAT4_E2M1 and new is nibble and old is array[at]:
            is_widened = isinstance(wide, ir.Op) and wide.op == "cast" and wide.dtype == ir.FLOAT32
            half = wide.args[0] if isinstance(wide, ir.Op) and is_widened else wide
            keeps_other = kept is ir.apply("bitnot", ir.binary("shl", 0xF, shift))
            if (
                half.dtype in ROUNDINGS
                and keeps_other
                and array.storage not in {each.buffer.storage for each in ir.loads_in(half)}
            ):
                return Rounding(half, array[at], shift)
    return None
