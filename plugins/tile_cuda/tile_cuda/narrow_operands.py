"""Feeds `mma.sync` from a right operand that lies in shared memory as bytes, with N contiguous, as a value cache does.

`ldmatrix` transposes only 16-bit elements. On bytes it gives a lane two neighbouring columns, where the product wants
one. So two products share a load: one takes the even columns of sixteen, and one the odd.
"""

from __future__ import annotations

import dataclasses
import functools

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.lowering import Context, MatrixTile
from tilelang_core.plugin import MatrixInstruction, RowMove

_SIDE = 16
_FEWEST_COLUMNS = 4 * _SIDE
"""With fewer, some of four warps would have nothing to multiply."""
_RESULTS = 4
"""What a lane holds of one product's result, and of its right operand."""
# Lanes take pairs of rows and of columns. A lane has four rows of its even column, and then of its odd one.
_LANES = [(4, 0, 2), (8, 1, 2)]
_SLOTS = [(2, 0, 1), (2, 0, 8), (2, 1, 1)]


def with_byte_columns(row: MatrixInstruction) -> MatrixInstruction:
    """The row, which adapts itself to such an operand if it multiplies 16-bit floats."""
    if row.shape != (_SIDE, _SIDE // 2, _SIDE) or row.c.dtype != ir.FLOAT32:
        return row
    # A lane's two results of each product interleave to four neighbours.
    results = Layout.registers((_SIDE, _SIDE), [(4, 1, 4), (8, 0, 1)], [(4, 1, 1), (2, 0, 8)])
    changes = {
        "shape": (_SIDE, _SIDE, _SIDE),
        "b": row.b.model_copy(update={"layout": Layout.registers((_SIDE, _SIDE), _LANES, _SLOTS)}),
        "c": row.c.model_copy(update={"layout": results}),
        "expand": functools.partial(_even_and_odd, row),
    }
    paired = row.model_copy(update=changes)

    def adapt(gemm: ir.Gemm) -> MatrixInstruction:
        is_bytes = gemm.b.buffer.memory == ir.SHARED and gemm.b.buffer.dtype.bits == 8
        return paired if is_bytes and not gemm.transpose_b and gemm.sizes[1] % _FEWEST_COLUMNS == 0 else row

    return row.model_copy(update={"adapt": adapt})


def _even_and_odd(row: MatrixInstruction, ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    assert isinstance(tile.b, ir.Address) and row.expand is not None
    total = tile.c.buffer
    result: list[ir.Stmt] = []
    for parity in range(2):
        half = ir.Buffer(f"{total.name}_half", (ir.as_expr(_RESULTS),), total.dtype, ir.LOCAL, scratch=True)
        places = [tile.c.indices[0] + 2 * slot + parity for slot in range(_RESULTS)]
        b = ir.Address(tile.b.buffer, (tile.b.indices[0] + parity * _RESULTS,), "r", _RESULTS)
        c = ir.Address(half, (ir.ZERO,), "rw", _RESULTS)
        result += [ir.Store(half, (ir.as_expr(slot),), total[place]) for slot, place in enumerate(places)]
        result += row.expand(ctx, dataclasses.replace(tile, row=row, b=b, c=c))
        result += [ir.Store(total, (place,), half[slot]) for slot, place in enumerate(places)]
    return result


def _transposing_move(squares: int) -> RowMove:
    count = 2 * squares
    text = f"ldmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16 {ptx.operands(0, count)}, [%{count}];"
    body = [f"unsigned pairs[{count}];", ptx.asm(text, ptx.registers("=r", "pairs", count), ['"r"(tl_shared(src))'])]
    for word in range(count):
        upper, picked = word // 2 * 2, ("0x6420", "0x7531")[word % 2]
        body.append(f"((unsigned*)dst)[{word}] = __byte_perm(pairs[{upper}], pairs[{upper + 1}], {picked});")
    operation = ptx.operation(f"load_byte_columns_{squares}", "void* dst, const void* src", *body, pure=True)
    layout = Layout.registers((squares * _SIDE, _SIDE), _LANES, [*_SLOTS, (squares, 0, _SIDE)])
    return RowMove(operation=operation, loads=True, bits=8, layout=layout)


ROW_MOVES = (_transposing_move(2), _transposing_move(1))
