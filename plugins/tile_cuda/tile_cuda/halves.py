"""Widens a bfloat16 straight from the word that holds it and its neighbour.

That takes one instruction for either half. Read as an element of 16 bits, the upper half takes two.
"""

from __future__ import annotations

from tile_cuda import ptx
from tilelang_core import ir

WIDEN = ptx.function(
    "tl_widen_at",
    "const void* array, int index",
    [
        "unsigned word = ((const unsigned*)array)[index >> 1];",
        "return __uint_as_float(index & 1 ? word & 0xffff0000u : word << 16);",
    ],
    "float",
)


def arrays_of_words(body: ir.Block) -> set[ir.Buffer]:
    """A thread's bfloat16 arrays that are only ever written a word or more at a time."""
    singly: set[ir.Buffer] = set()
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Store) and stmt.buffer.dtype.bits < 32:
            singly.add(stmt.buffer.storage)
    arrays = (each for each in ir.buffers_in(body) if each.memory == ir.LOCAL and each.dtype == ir.BFLOAT16)
    return {each for each in arrays if each.base is None and each.shape and each.dims[0] % 2 == 0} - singly
