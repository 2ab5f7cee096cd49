"""Converts narrow floats two at a time, as the instructions do. Singly, half idles and the results need packing.

It runs on lowered code:

    for e in unrolled(8):               for pair in unrolled(4):
        codes[e] = float8(x[e])   ->        codes_as_uint16[pair] = tl_to_e4m3x2(x[2 * pair], x[2 * pair + 1])
"""

from __future__ import annotations

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.lowering import Context

SINCE = 89
"""The first compute capability with all of the instructions."""


def _operation(kind: str) -> ir.Operation:
    convert = f'asm("cvt.rn.satfinite.{kind}x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));'
    body = ("unsigned short bits;", convert, "return bits;")
    return ptx.operation(f"tl_to_{kind}x2", "float low, float high", *body, result="unsigned short", pure=True)


def to_halves(dtype: ir.DType) -> ir.Operation:
    kind = "f16" if dtype == ir.FLOAT16 else "bf16"
    convert = f'asm("cvt.rn.{kind}x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));'
    body = ("unsigned bits;", convert, "return bits;")
    return ptx.operation(f"tl_to_{dtype}x2", "float low, float high", *body, result="unsigned", pure=True)


def _widening(narrow: ir.DType, wide: ir.DType) -> ir.Operation:
    """Only float16 has an instruction. It holds every float8, and so does bfloat16."""
    steps = f"cvt.rn.f16x2.{_KINDS[narrow]}x2 %0, %1;"
    if wide == ir.BFLOAT16:
        steps = (
            f"{{.reg .b16 a, b; .reg .f32 x, y; {steps} mov.b32 {{a, b}}, %0; "
            "cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 %0, y, x;}"
        )
    convert = f'asm("{steps}"\n    : "=r"(bits) : "h"(codes));'
    body = ("unsigned bits;", convert, "return bits;")
    return ptx.operation(
        f"tl_{_KINDS[narrow]}x2_to_{wide}", "unsigned short codes", *body, result="unsigned", pure=True
    )


_KINDS = {ir.FLOAT8_E4M3: "e4m3", ir.FLOAT8_E5M2: "e5m2"}
_OPERATIONS = {(ir.FLOAT32, narrow): _operation(kind) for narrow, kind in _KINDS.items()}
_OPERATIONS |= {(narrow, wide): _widening(narrow, wide) for narrow in _KINDS for wide in (ir.FLOAT16, ir.BFLOAT16)}
_OPERATIONS |= {(ir.FLOAT32, half): to_halves(half) for half in (ir.FLOAT16, ir.BFLOAT16)}
"""By the types from and to which they convert."""


def convert_in_pairs(ctx: Context, body: ir.Block) -> ir.Block:
    def paired(loop: ir.Stmt) -> ir.Block | None:
        if not isinstance(loop, ir.For) or loop.kind != "unrolled" or (ir.as_int(loop.extent) or 1) % 2:
            return None
        if not all(isinstance(stmt, ir.Let | ir.Store) for stmt in loop.body):
            return None
        found = [position for position in range(len(loop.body)) if _fills_pairs(ctx, loop, position)]
        if not found:
            return None
        return ctx.repeat("pair", ir.as_ints([loop.extent])[0] // 2, lambda pair: _two_iterations(loop, found, pair))

    return ir.rewrite(body, stmt=paired)


def _unconverted(stmt: ir.Stmt) -> ir.Expr | None:
    """What a statement converts to or from a narrow float, and stores in a thread's own array."""
    match stmt:
        case ir.Store(buffer, (_,), ir.Op("cast", (source,))) if buffer.storage.memory == ir.LOCAL:
            is_widened = isinstance(source, ir.Op) and source.op == "cast" and source.dtype == ir.FLOAT32
            if is_widened and isinstance(source, ir.Op) and (source.args[0].dtype, buffer.dtype) in _OPERATIONS:
                return source.args[0]
            return source if (source.dtype, buffer.dtype) in _OPERATIONS else None
    return None


def _fills_pairs(ctx: Context, loop: ir.For, position: int) -> bool:
    """Whether a statement converts into neighbours from an even index on, which nothing else in the loop touches."""
    store = loop.body[position]
    if not isinstance(store, ir.Store) or (source := _unconverted(store)) is None:
        return False
    others = (*loop.body[:position], *loop.body[position + 1 :])
    used = {part.storage for part in ir.parts(source, *others) if isinstance(part, ir.Buffer)}
    start = ctx.prover.simplify(store.indices[0] - loop.var)
    varying = {loop.var, *(stmt.var for stmt in loop.body if isinstance(stmt, ir.Let))}
    is_fixed = not ir.loads_in(start) and varying.isdisjoint(ir.vars_in(start))
    return store.buffer.storage not in used and is_fixed and ctx.prover.divides(2, start)


def _two_iterations(loop: ir.For, positions: list[int], pair: ir.Expr) -> list[ir.Stmt]:
    result: list[ir.Stmt] = []
    lows: dict[int, ir.Var] = {}
    for half in (0, 1):
        iteration = ir.clone(ir.substitute(loop.body, {loop.var: ir.cast(pair * 2 + half, loop.var.dtype)}))
        for position, stmt in enumerate(iteration):
            if position not in positions:
                result.append(stmt)
                continue
            assert isinstance(stmt, ir.Store)
            # An index that has become a constant may have folded the conversion away.
            source = _unconverted(stmt)
            if source is None:
                original = _unconverted(loop.body[position])
                assert original is not None
                source = ir.cast(stmt.value, original.dtype)
            if half == 0:
                lows[position] = ir.Var("low", source.dtype)
                result.append(ir.Let(lows[position], source, span=stmt.span))
                continue
            codes = stmt.buffer
            both = ir.Var("both", ir.UINT16 if codes.dtype.bits == 8 else ir.UINT32)
            pairs = ir.Buffer(codes.name, (codes.size // 2,), both.dtype, ir.LOCAL, base=codes.storage)
            operation = _OPERATIONS[source.dtype, codes.dtype]
            args = (
                (_two_codes(loop, position, pair, lows[position], source),)
                if source.dtype in _KINDS
                else (lows[position], source)
            )
            result.append(ir.Call(operation, args, both, span=stmt.span))
            result.append(ir.Store(pairs, (ir.binary("shr", stmt.indices[0], 1),), both, span=stmt.span))
    return result


def _two_codes(loop: ir.For, position: int, pair: ir.Expr, low: ir.Expr, high: ir.Expr) -> ir.Expr:
    """Two float8 as 16 bits. Neighbours in an array are read as one, or the compiler takes them apart first."""
    match _unconverted(loop.body[position]):
        case ir.Load(array, (index,)) if index is loop.var and array.memory == ir.LOCAL and array.base is None:
            if array not in ir.writes(loop.body) and array.dims[0] % 2 == 0:
                return ir.Buffer(array.name, (array.size // 2,), ir.UINT16, ir.LOCAL, base=array)[pair]
    first, second = (ir.cast(ir.apply("reinterpret", code, dtype=ir.UINT8), ir.UINT32) for code in (low, high))
    return ir.cast(first + second * 256, ir.UINT16)
