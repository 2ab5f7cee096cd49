"""Keeps ptxas from knowing the sign of what is shifted right by a little.

Before CUDA 13.4 it takes `(x | 0x80000000) >> n` to be positive for n from 1 to 3, and decides comparisons by that.
Such shifts become `checked_shr`, whose operand the printer passes through an identity that ptxas keeps.
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.lowering import Context

HIDDEN_SIGN = """
// ptxas before 13.4 loses the sign in a short right shift, where it knows that sign. It keeps this identity.
TL_FUNCTION int tl_shift_right(int value, unsigned count) {
  asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(value));
  return value >> (count < 31 ? count : 31);
}"""

_FIRST_SAFE_COUNT = 4


def hide_signs(ctx: Context, body: ir.Block) -> ir.Block:
    def hide(value: ir.Expr) -> ir.Expr | None:
        if not isinstance(value, ir.Op) or value.op != "shr" or not may_know_sign(value):
            return None
        shifted, count = value.args
        if ctx.prover.bounds(shifted)[0] >= 0 or ctx.prover.bounds(count)[0] >= _FIRST_SAFE_COUNT:
            return None
        return None if ctx.prover.divides(_FIRST_SAFE_COUNT, count) else ir.Op("checked_shr", value.args, value.dtype)

    return ir.rewrite(body, expr=hide)


def may_know_sign(shift: ir.Op) -> bool:
    """ptxas knows nothing of a value that comes straight from memory."""
    shifted = shift.args[0]
    is_from_memory = isinstance(shifted, ir.Load) and shifted.buffer.memory != ir.LOCAL
    return shift.dtype == ir.INT32 and not is_from_memory
