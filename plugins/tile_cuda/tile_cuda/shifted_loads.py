"""Loads eight neighbouring halves that may start anywhere as the two vectors round them, and shifts them into place.

It runs on lowered code. A norm's weights are such a run when its rows have an odd length. Loaded singly, each of the
eight would go through all the cache lines that the warp's vectors do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.lowering import Context

_RUN = 8
_VECTOR_BYTES = 16


def load_shifted(ctx: Context, body: ir.Block) -> ir.Block:
    written = ir.writes(ctx.written.body)
    # Products need their registers.
    if not ctx.options.vectorize or any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(ctx.written.body)):
        return body

    def widened(loop: ir.Stmt) -> list[ir.Stmt] | None:
        if not isinstance(loop, ir.For) or loop.kind != "unrolled" or ir.as_int(loop.extent) != _RUN:
            return None
        values = [stmt.value for stmt in loop.body if isinstance(stmt, ir.Let | ir.Store)]
        if len(values) < len(loop.body):
            return None
        before: list[ir.Stmt] = []
        held: dict[ir.Expr, ir.Expr] = {}
        for load in dict.fromkeys(load for value in values for load in _certain_loads(value)):
            if load.buffer.storage not in written and _is_run(ctx, load, loop):
                run = ctx.temporary(f"{load.buffer.name}_run", [_RUN], load.dtype, ir.LOCAL)
                before += _loaded(ctx, load.buffer, ir.substitute(load.indices[0], {loop.var: ir.ZERO}), run)
                held[load] = run[loop.var]
        ctx.prover.learn(before)
        return [*before, ir.substitute(loop, held)] if held else None

    return ir.rewrite(body, stmt=widened)


def _certain_loads(value: ir.Expr) -> Iterator[ir.Load]:
    if isinstance(value, ir.Load):
        yield value
    elif isinstance(value, ir.Op):
        for arg in dict.fromkeys(value.args[:1] if value.op in ("select", "and", "or") else value.args):
            yield from _certain_loads(arg)


def _is_run(ctx: Context, load: ir.Load, loop: ir.For) -> bool:
    tensor = load.buffer.storage
    if tensor.memory != ir.GLOBAL or tensor.strides or tensor.pointer is not None or tensor not in ctx.compact:
        return False
    if load.dtype.bits != 16 or tensor.dtype.bits != 16 or ctx.alignment(tensor) % _VECTOR_BYTES:
        return False
    (index,) = load.indices
    named = {stmt.var for stmt in loop.body if isinstance(stmt, ir.Let)}
    if index.dtype != ir.INT32 or loop.var.dtype != ir.INT32 or ir.loads_in(index) or named & ir.vars_in(index):
        return False
    return ctx.prover.slope(index, loop.var) == 1


def _loaded(ctx: Context, tensor: ir.Buffer, start: ir.Expr, run: ir.Buffer) -> list[ir.Stmt]:
    both = ctx.temporary(f"{tensor.name}_around", [2 * _RUN], tensor.dtype, ir.LOCAL)
    offset = ir.binary("bitand", start, _RUN - 1)
    first = ir.binary("bitand", start, -_RUN)
    size = ir.cast(tensor.storage.size, ir.INT32)
    is_inside = ir.TRUE if ctx.prover.proves(start + 2 * _RUN <= size) else first + 2 * _RUN <= size

    def vector(at: int) -> ir.Stmt:
        source = ir.Address(tensor, (first + at,), "r", _RUN)
        return ir.Move(ir.Address(both, (ir.as_expr(at),), "w", _RUN), source)

    result = [vector(0), *ir.when(is_inside, [vector(_RUN)])]
    words: list[ir.Expr] = [_words(both)[at] for at in range(_RUN)]
    for step in (2, 1):
        stays = ir.equal(ir.binary("bitand", offset, 2 * step), 0)
        chosen = [ir.select(stays, words[at], words[at + step]) for at in range(len(words) - step)]
        names = [ir.Var("word", ir.UINT32) for _ in chosen]
        result += map(ir.Let, names, chosen)
        words = list(names)
    shift = ir.cast(ir.binary("bitand", offset, 1) * 16, ir.UINT64)
    for at in range(_RUN // 2):
        low, high = (ir.cast(word, ir.UINT64) for word in words[at : at + 2])
        pair = ir.binary("shr", ir.binary("bitor", ir.binary("shl", high, 32), low), shift)
        result.append(ir.Store(_words(run), (ir.as_expr(at),), ir.cast(pair, ir.UINT32)))
    # The tensor may end within the second vector.
    singly = ctx.repeat("e", _RUN, lambda e: [ir.Store(run, (e,), tensor[start + e])])
    return [*result, *ir.when(ir.negate(is_inside), singly)]


def _words(array: ir.Buffer) -> ir.Buffer:
    return dataclasses.replace(array, shape=(array.size // 2,), dtype=ir.UINT32, base=array)
