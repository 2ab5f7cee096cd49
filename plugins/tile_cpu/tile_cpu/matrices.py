"""The matrix table: for each type, a kernel that keeps a block of the result in vector registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile_cpu.architectures import Architecture
from tile_cpu.expressions import type_of
from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.lowering import Context, MatrixTile
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

_STEPS_PER_FETCH = 8
_LINE_BYTES = 64


def instructions(architecture: Architecture) -> tuple[MatrixInstruction, ...]:
    def row(dtype: ir.DType) -> MatrixInstruction:
        m, n = architecture.result_rows, architecture.result_row_bytes // dtype.bytes
        operand = MatrixOperand(dtype=dtype, memories=(ir.SHARED,), in_place=True)
        result = MatrixOperand(dtype=dtype, memories=(ir.FRAGMENT,), layout=Layout.replicated((m, n), 1))
        return MatrixInstruction(
            name=f"fma.{m}x{n}.{dtype}", shape=(m, n, 1), a=operand, b=operand, c=result, overwrites=True, expand=_call
        )

    return tuple(map(row, (ir.FLOAT32, ir.INT32, ir.FLOAT64, ir.INT64)))


def _call(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    assert isinstance(tile.a, ir.Region) and isinstance(tile.b, ir.Region)
    order = -1 if tile.gemm.transpose_a else 1
    (m, k), a_steps = (ir.as_ints(values[-2:])[::order] for values in (tile.a.extents, tile.a.buffer.steps))
    c_step, dtype = ir.as_ints(tile.c.buffer.steps)[-2], tile.c.buffer.dtype
    runs = [(run.count or 1) * run.buffer.dtype.bits // 8 for run in tile.ahead]
    name = f"multiply.{dtype}.{m}x{tile.n}x{k}.{a_steps[0]}.{a_steps[1]}.{c_step}{''.join(f'_{run}' for run in runs)}"
    operation = ir.Operation(name, definition=_definition(name, dtype, m, tile.n, k, a_steps, c_step, runs))
    ahead = (ir.Address(run.buffer, run.indices, "r") for run in tile.ahead)
    a, b = (ir.Address(region.buffer, region.origin, "r") for region in (tile.a, tile.b))
    return [ir.Call(operation, (a, b, tile.c, tile.accumulate, *ahead))]


def _fetching(runs: Sequence[int], rounds: int) -> str:
    """One round's share of each run. Many prefetches at once would fill the queues that the loads need too."""
    lines = [f"  %round = udiv i64 %k, {_STEPS_PER_FETCH}"]
    for number, size in enumerate(runs):
        share = math.ceil(size / rounds)
        for offset in range(0, share, _LINE_BYTES):
            line = f"%line{number}.{offset}"
            lines.append(f"  {line} = getelementptr [{share} x i8], ptr %run{number}, i64 %round, i64 {offset}")
            lines.append(f"  call void @llvm.prefetch.p0(ptr {line}, i32 0, i32 2, i32 1)")
    return "\n".join(lines)


def _picks(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _definition(
    name: str, dtype: ir.DType, m: int, n: int, k: int, a_steps: tuple[int, ...], c_step: int, runs: Sequence[int]
) -> str:
    """`b` is a dense K×N panel. A row of the result is one value, which LLVM splits into registers.

    `runs` has the bytes of each run to fetch.
    """
    element, aligned = type_of(dtype), f"align {dtype.bytes}"
    # LLVM carries a value round a loop element by element, unless its length is a power of two.
    lanes = 1 << (n - 1).bit_length()
    row, stored = f"<{lanes} x {element}>", f"<{n} x {element}>"
    padding = f"{stored} zeroinitializer, {_picks([min(lane, n) for lane in range(lanes)])}"
    multiply, add = ("fmul contract", "fadd contract") if dtype.is_float else ("mul", "add")

    def each_row(text: str) -> str:
        return "\n".join(text.format(r=r, in_a=r * a_steps[0], in_c=r * c_step) for r in range(m))

    load = f"""\
  %c{{r}} = getelementptr {element}, ptr %c, i64 {{in_c}}
  %stored{{r}} = load {stored}, ptr %c{{r}}, {aligned}
  %old{{r}} = shufflevector {stored} %stored{{r}}, {padding}
  %start{{r}} = select i1 %accumulate, {row} %old{{r}}, {row} zeroinitializer"""
    carry = f"  %sum{{r}} = phi {row} [%start{{r}}, %entry], [%new{{r}}, %work]"
    update = f"""\
  %a{{r}} = getelementptr {element}, ptr %a_column, i64 {{in_a}}
  %scalar{{r}} = load <1 x {element}>, ptr %a{{r}}, {aligned}
  %spread{{r}} = shufflevector <1 x {element}> %scalar{{r}}, <1 x {element}> poison, <{lanes} x i32> zeroinitializer
  %product{{r}} = {multiply} {row} %spread{{r}}, %b_row
  %new{{r}} = {add} {row} %sum{{r}}, %product{{r}}"""
    store = f"""\
  %result{{r}} = shufflevector {row} %new{{r}}, {row} poison, {_picks(range(n))}
  store {stored} %result{{r}}, ptr %c{{r}}, {aligned}"""
    ahead = "".join(f", ptr %run{number}" for number in range(len(runs)))
    return f"""\
define void @{name}(ptr %a, ptr %b, ptr %c, i1 %accumulate{ahead}) {{
entry:
{each_row(load)}
  br label %step
step:
  %k = phi i64 [0, %entry], [%next, %work]
{each_row(carry)}
  %phase = urem i64 %k, {_STEPS_PER_FETCH}
  %fetches = icmp eq i64 %phase, 0
  br i1 %fetches, label %fetch, label %work
fetch:
{_fetching(runs, math.ceil(k / _STEPS_PER_FETCH))}
  br label %work
work:
  %a_column = getelementptr [{a_steps[1]} x {element}], ptr %a, i64 %k
  %b_address = getelementptr [{n} x {element}], ptr %b, i64 %k
  %b_stored = load {stored}, ptr %b_address, {aligned}
  %b_row = shufflevector {stored} %b_stored, {padding}
{each_row(update)}
  %next = add nsw i64 %k, 1
  %more = icmp slt i64 %next, {k}
  br i1 %more, label %step, label %done
done:
{each_row(store)}
  ret void
}}"""
