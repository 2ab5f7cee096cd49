"""Keeps apart the part of an index that unrolling makes a constant, so that it goes into the instruction.

Beside a swizzle, NVRTC merges it with the thread's part by bitwise OR. Each access then has an address of its own, and
the addresses of a whole fragment are computed ahead of the main loop, and spilled:

    tile[(row + slot * 8) * 64 + (a ^ b)]      ->      tl_from(tile, row * 64 + (a ^ b))[slot * 8 * 64]
"""

from __future__ import annotations

from collections.abc import Set

from tilelang_core import ir
from tilelang_core.lowering import Context

_VECTOR_BYTES = 16

FROM = """
template <class T> TL_FUNCTION T* tl_from(T* tile, int index) {
  int bytes = index * sizeof(T);
  asm("" : "+r"(bytes));
  return (T*)((char*)tile + bytes);
}"""


def unrolled_counters(body: ir.Block) -> set[ir.Var]:
    return {stmt.var for stmt in ir.walk(body) if isinstance(stmt, ir.For) and stmt.kind == "unrolled"}


def short_counters(body: ir.Block) -> set[ir.Var]:
    """The counters of serial loops that may sweep one vector."""
    loops = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For) and stmt.kind == "serial")
    return {loop.var for loop in loops if 1 < (ir.as_int(loop.extent) or 0) <= _VECTOR_BYTES}


def of_run(index: ir.Expr, counters: Set[ir.Var]) -> tuple[ir.Expr, ir.Expr] | None:
    """The start of a run of neighbours, and the counter that sweeps it. NVRTC joins accesses from one pointer."""
    last = index
    while isinstance(last, ir.Op) and last.op == "add":
        last = last.args[1]
    if not isinstance(last, ir.Var) or last not in counters:
        return None
    start, step = _split(index, {last})
    return (start, step) if ir.vars_in(start) and last not in ir.vars_in(start) else None


def of_swizzled(index: ir.Expr, dtype: ir.DType, counters: Set[ir.Var]) -> tuple[ir.Expr, ir.Expr] | None:
    """The thread's part of an index and the constant part, if it is swizzled and has both."""
    varying, fixed = _split(index, counters)
    is_swizzled = any(isinstance(part, ir.Op) and part.op == "bitxor" for part in ir.parts(varying))
    if not is_swizzled or not (used := ir.vars_in(fixed)):
        return None
    # NVRTC joins the accesses to neighbours only if it sees how they are aligned.
    steps = (ir.substitute(fixed, {each: ir.Const(int(each is var), each.dtype) for each in used}) for var in used)
    start = ir.as_int(ir.substitute(fixed, {each: ir.Const(0, each.dtype) for each in used})) or 0
    has_neighbours = any(0 < ((ir.as_int(step) or 0) - start) * dtype.bytes < _VECTOR_BYTES for step in steps)
    return None if has_neighbours else (varying, fixed)


def compare_with_constants(ctx: Context, body: ir.Block) -> ir.Block:
    """Does the same for a mask's test. All slots then compare one register, and those of a diagonal share the answer.

    select(column + slot < row, ...)      ->      select(slot < row - column, ...)
    """
    counters = unrolled_counters(body)

    def separate(test: ir.Expr) -> ir.Expr:
        match test:
            case ir.Op("and" | "or" | "not" as op, operands):
                return ir.apply(op, *map(separate, operands))
            case ir.Op("lt" | "le" as op, (left, right)) if left.dtype == ir.INT32:
                (a, b), (c, d) = _split(left, counters), _split(right, counters)
                fixed, varying = b - d, c - a
                is_exact = not any(map(ctx.prover.may_wrap, (left, right, fixed, varying)))
                if is_exact and ir.vars_in(fixed) and counters.isdisjoint(ir.vars_in(varying)):
                    return ir.binary(op, fixed, varying)
        return test

    def mask(value: ir.Expr) -> ir.Expr | None:
        match value:
            case ir.Op("select", (test, *arms)) if value.dtype.is_float:
                return ir.select(separate(test), *arms)
        return None

    return ir.rewrite(body, expr=mask)


def _split(index: ir.Expr, counters: Set[ir.Var]) -> tuple[ir.Expr, ir.Expr]:
    """Two terms whose sum is `index`. The second depends on `counters` alone."""
    zero = ir.Const(0, index.dtype)
    if ir.vars_in(index) <= counters and not ir.loads_in(index):
        return zero, index
    match index:
        case ir.Op("add" | "sub" as op, (left, right)) if index.dtype == ir.INT32:
            (a, b), (c, d) = _split(left, counters), _split(right, counters)
            return ir.binary(op, a, c), ir.binary(op, b, d)
        case ir.Op("mul", (factor, ir.Const() as scale)) if index.dtype == ir.INT32:
            varying, fixed = _split(factor, counters)
            return varying * scale, fixed * scale
    return index, zero
