"""Computes on 16-bit floats, rounds to them and widens float8, two neighbours at a time, as the instructions do.

It runs on lowered code. Singly, half of each instruction idles, the halves need packing, and a rounding to bfloat16
takes a unit that is four times slower. The bits are the same either way.

    for e in unrolled(8):                       for p in unrolled(4):
        y[e] = x[e] * bfloat16(s[e])    ->          y_words[p] = mul_x2(x_words[p], to_x2(s[2 * p], s[2 * p + 1]))
"""

from __future__ import annotations

import math

import numpy as np

from tile_cuda import architectures, float4, pairs, ptx
from tilelang_core import ir
from tilelang_core.layout import tables
from tilelang_core.lowering import Context

SINCE = 80
"""The first compute capability that rounds two floats at once."""
_MOST_POINTS = 4096


def _widening(kind: str) -> ir.Operation:
    body = ("unsigned bits;", f'asm("cvt.rn.f16x2.{kind}x2 %0, %1;" : "=r"(bits) : "h"(codes));', "return bits;")
    return ptx.operation(f"tl_from_{kind}x2", "unsigned short codes", *body, result="unsigned", pure=True)


_ROUNDINGS = {half: pairs.to_halves(half) for half in (ir.FLOAT16, ir.BFLOAT16)}
_WIDENINGS = {ir.FLOAT8_E4M3: _widening("e4m3"), ir.FLOAT8_E5M2: _widening("e5m2")}


def compute_in_pairs(ctx: Context, body: ir.Block) -> ir.Block:
    def paired(loop: ir.Stmt) -> ir.Block | None:
        if not isinstance(loop, ir.For) or loop.kind != "unrolled" or (ir.as_int(loop.extent) or 1) % 2:
            return None
        if not all(isinstance(stmt, ir.Let | ir.Store) for stmt in loop.body):
            return None
        if any(map(_is_float8_conversion, loop.body)):
            return None  # `pairs.py` has an instruction for it
        both = _Pairs(ctx, loop, widens=architectures.capability_of(ctx.chip.name) >= pairs.SINCE)
        if (rounding := float4.as_rounding(loop.body)) and both.fills_bytes(rounding):
            return ctx.repeat("pair", ir.as_ints([loop.extent])[0] // 2, lambda pair: both.two_codes(rounding, pair))
        if not (both.codes or any(map(both.is_packed, loop.body))) or not both.are_independent():
            return None
        return ctx.repeat("pair", ir.as_ints([loop.extent])[0] // 2, both.two_iterations)

    return ir.rewrite(body, stmt=paired)


def _is_float8_conversion(stmt: ir.Stmt) -> bool:
    match stmt:
        case ir.Store(_, _, ir.Op("cast", (ir.Op("cast", (source,)),))) if source.dtype in _WIDENINGS:
            return True
        case ir.Store(buffer, _, ir.Op("cast")):
            return buffer.dtype in _WIDENINGS
    return False


class _Pairs:
    def __init__(self, ctx: Context, loop: ir.For, widens: bool) -> None:
        self.ctx, self.loop = ctx, loop
        self.written = ir.writes(loop.body)
        self.result: list[ir.Stmt] = []
        casts = (part for part in ir.parts(*loop.body) if isinstance(part, ir.Op) and part.op == "cast")
        self.codes = {cast: cast.args[0] for cast in casts if widens and self.widens_codes(cast)}
        """Each widening of float8 that can take two at once, with its operand."""

    def widens_codes(self, cast: ir.Op) -> bool:
        (code,) = cast.args
        is_float8 = cast.dtype == ir.FLOAT32 and code.dtype in _WIDENINGS
        return (
            is_float8 and isinstance(code, ir.Load) and code.buffer.storage not in self.written and self.is_pair(code)
        )

    def is_pair(self, element: ir.Load) -> bool:
        """Whether an even iteration and the next one take the two halves of a word of a thread's own array."""
        if element.buffer.storage.memory != ir.LOCAL or len(element.indices) != 1:
            return False
        return (ir.as_int(element.buffer.size) or 1) % 2 == 0 and self.counts_pairs(element.indices[0])

    def fills_bytes(self, rounding: float4.Rounding) -> bool:
        """Whether an even iteration and the next one take the two nibbles of a byte."""
        if rounding.target.buffer.memory != ir.LOCAL or len(rounding.target.indices) != 1:
            return False
        shift = rounding.shift
        bit = shift.args[0] if isinstance(shift, ir.Op) and shift.op == "cast" else shift
        return self.counts_pairs(rounding.target.indices[0] * 2 + ir.cast(bit, ir.INT32) // 4)

    def counts_pairs(self, index: ir.Expr) -> bool:
        """Whether it is even in each even iteration, and one more in the next."""
        others = list(ir.vars_in(index) - {self.loop.var})
        extents = [ir.as_int(self.ctx.prover.extents.get(var, ir.ZERO)) or 0 for var in others]
        shape = (*extents, *ir.as_ints([self.loop.extent]))
        if not 0 < math.prod(shape) <= _MOST_POINTS:
            return False
        found = tables.evaluate_all([index], dict(zip([*others, self.loop.var], np.indices(shape), strict=True)), shape)
        return found is not None and bool(((found[0][..., ::2] % 2 == 0) & (np.diff(found[0])[..., ::2] == 1)).all())

    def are_independent(self) -> bool:
        """Whether each statement may run for both iterations before the next does."""
        places: dict[ir.Buffer, ir.Load] = {}
        for region, _ in ir.accesses(self.loop.body):
            if (storage := region.buffer.storage) in self.written:
                element = region.buffer[region.origin]
                if places.setdefault(storage, element) is not element:
                    return False
        return all(map(self.is_pair, places.values()))

    def is_packed(self, stmt: ir.Stmt) -> bool:
        if not isinstance(stmt, ir.Store) or stmt.buffer.dtype not in _ROUNDINGS:
            return False
        # One half that is filled or copied singly makes the compiler take every word of its array apart.
        value = stmt.value
        is_plain = isinstance(value, ir.Const) or (isinstance(value, ir.Load) and self.is_pair(value))
        return (is_plain or _has_instruction(value)) and self.is_pair(stmt.buffer[stmt.indices])

    def lanes_of(self, pair: ir.Expr) -> list[dict[ir.Expr, ir.Expr]]:
        var = self.loop.var
        return [{var: ir.cast(pair * 2 + half, var.dtype)} for half in (0, 1)]

    def two_codes(self, rounding: float4.Rounding, pair: ir.Expr) -> list[ir.Stmt]:
        lanes = self.lanes_of(pair)
        codes = self.call(float4.ROUNDINGS[rounding.half.dtype], self.packed(rounding.half, lanes))
        at = ir.substitute(rounding.target.indices, lanes[0])
        return [*self.result, ir.Store(rounding.target.buffer, at, ir.cast(codes, ir.UINT8))]

    def two_iterations(self, pair: ir.Expr) -> list[ir.Stmt]:
        lanes = self.lanes_of(pair)
        for cast, code in self.codes.items():
            assert isinstance(code, ir.Load)
            both = self.call(_WIDENINGS[code.dtype], self.word(code, lanes))
            for half, lane in enumerate(lanes):
                bits = ir.cast(ir.binary("shr", both, 16 * half), ir.UINT16)
                lane[cast] = ir.cast(ir.apply("reinterpret", bits, dtype=ir.FLOAT16), ir.FLOAT32)
        for stmt in self.loop.body:
            if isinstance(stmt, ir.Store) and self.is_packed(stmt):
                target = self.word(stmt.buffer[stmt.indices], lanes)
                self.result.append(
                    ir.Store(target.buffer, target.indices, self.packed(stmt.value, lanes), span=stmt.span)
                )
            elif isinstance(stmt, ir.Let):
                for lane in lanes:
                    name = ir.Var(stmt.var.name, stmt.var.dtype)
                    self.result.append(ir.Let(name, ir.substitute(stmt.value, lane), span=stmt.span))
                    lane[stmt.var] = name
            else:
                self.result += (ir.substitute(ir.clone((stmt,)), lane)[0] for lane in lanes)
        self.ctx.prover.learn(self.result)
        return self.result

    def word(self, element: ir.Load, lanes: list[dict[ir.Expr, ir.Expr]]) -> ir.Load:
        array = element.buffer
        dtype = ir.UINT32 if array.dtype.bits == 16 else ir.UINT16
        words = ir.Buffer(array.name, (array.size // 2,), dtype, ir.LOCAL, base=array.storage)
        return words[ir.binary("shr", ir.substitute(element.indices[0], lanes[0]), 1)]

    def packed(self, value: ir.Expr, lanes: list[dict[ir.Expr, ir.Expr]]) -> ir.Expr:
        """A word with the value in both iterations."""
        if isinstance(value, ir.Load) and self.is_pair(value):
            return self.word(value, lanes)
        if (exact := _exact_in_halves(value)) is not None:
            return self.exactly(exact, value.dtype, lanes)
        if isinstance(value, ir.Op) and _has_instruction(value):
            if value.op != "cast":
                return ir.apply(f"{value.op}_{value.dtype}x2", *(self.packed(arg, lanes) for arg in value.args))
            return self.call(_ROUNDINGS[value.dtype], *(ir.substitute(value.args[0], lane) for lane in lanes))
        low, high = (ir.apply("reinterpret", ir.substitute(value, lane), dtype=ir.UINT16) for lane in lanes)
        return ir.binary("bitor", ir.cast(low, ir.UINT32), ir.binary("shl", ir.cast(high, ir.UINT32), 16))

    def exactly(self, wide: ir.Op, half: ir.DType, lanes: list[dict[ir.Expr, ir.Expr]]) -> ir.Expr:
        """A word with a float32 value that only picks among halves, and so needs no rounding."""
        if wide.op == "cast":
            return self.packed(wide.args[0], lanes)
        words = [self.exactly(arg, half, lanes) for arg in wide.args if isinstance(arg, ir.Op)]
        return (
            ir.binary("bitand", words[0], 0x7FFF7FFF) if wide.op == "abs" else ir.apply(f"{wide.op}_{half}x2", *words)
        )

    def call(self, operation: ir.Operation, *arguments: ir.Expr) -> ir.Var:
        both = ir.Var("both", ir.UINT32)
        self.result.append(ir.Call(operation, arguments, both))
        return both


def _exact_in_halves(value: ir.Expr) -> ir.Op | None:
    """The maximum or minimum that `value` rounds, if it is of widened halves or their magnitudes."""

    def picks(wide: ir.Expr) -> bool:
        if not isinstance(wide, ir.Op) or wide.dtype != ir.FLOAT32:
            return False
        if wide.op == "cast":
            return wide.args[0].dtype == value.dtype
        return wide.op in ("min", "max", "abs") and all(map(picks, wide.args))

    match value:
        case ir.Op("cast", (ir.Op("min" | "max") as wide,)) if value.dtype in _ROUNDINGS and picks(wide):
            return wide
    return None


def _has_instruction(value: ir.Expr) -> bool:
    """Lowered code has arithmetic on a 16-bit float only where the chip does."""
    if not isinstance(value, ir.Op) or value.dtype not in _ROUNDINGS:
        return False
    return value.op in ("add", "sub", "mul") or (value.op == "cast" and value.args[0].dtype == ir.FLOAT32)
