"""Brings each block-scaled gemm into the form that one of the chip's instructions takes, or else expands it.

In that form its scales are whole tiles of bytes, one for each line and run, and float4 inputs are bytes too:

    copy(A[i :+ 128, k :+ 256], a)          copy(A_bytes[i :+ 128, k // 2 :+ 128], a)
    gemm(a, b, c, scales_a=s, ...)    ->    parallel(i, j): s_bytes[i, j] = the scale of row i and run j
                                            gemm(a, b, c, scales_a=s_bytes, ...)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.passes.common import arrangement
from tilelang_core.passes.context import Context
from tilelang_core.plugin.chip import MatrixInstruction, MatrixOperand
from tilelang_core.transforms import block_scales
from tilelang_core.transforms.block_scales import ScaledInput


def prepare_scales(ctx: Context, body: ir.Block) -> ir.Block:
    if not any(isinstance(stmt, ir.Gemm) and stmt.scalings for stmt in ir.walk(body)):
        return body
    ctx.prover.learn(body)
    views: dict[ir.Buffer, ir.Buffer] = {}

    def prepare(gemm: ir.Stmt) -> tuple[ir.Stmt, ...] | None:
        if not isinstance(gemm, ir.Gemm) or not gemm.scalings or gemm.c.buffer.held_by_engine:
            return None
        passed_over = []
        for row in ctx.chip.scaled_instructions:
            reason = next(filter(None, (_refusal(ctx, each, row) for each in block_scales.inputs_of(gemm))), None)
            if reason is None:
                return _for_instruction(ctx, gemm, row, views)
            passed_over.append(f"{row.name}: {reason}")
        _report(ctx, gemm, tuple(passed_over))
        return block_scales.expanded(gemm)

    body = ir.rewrite(body, stmt=prepare)
    for tile, view in views.items():
        body = _held_as_bytes(ctx, body, tile, view)
    return body


def expanded(ctx: Context, gemm: ir.Gemm, passed_over: tuple[str, ...]) -> tuple[ir.Parallel, ir.Parallel, ir.Gemm]:
    """For a gemm that was prepared, and that its instructions then refused."""
    _report(ctx, gemm, passed_over)
    return block_scales.expanded(gemm, lambda tile: arrangement.arrange(ctx, tile))


def _report(ctx: Context, gemm: ir.Gemm, passed_over: tuple[str, ...]) -> None:
    text = "the inputs are scaled into bfloat16 tiles, since no block-scaled instruction takes this product"
    ctx.remark("instruction.scales_expanded", text, gemm.span, passed_over=passed_over)


def _refusal(ctx: Context, given: ScaledInput, row: MatrixInstruction) -> str | None:
    assert row.scaling is not None
    values = given.values
    run = row.scaling.run * (2 if row.scaling.packed else 1)
    if given.scaling.dtype != row.scaling.dtype or given.scaling.run % run:
        return f"it takes a {row.scaling.dtype} for every {run} steps"
    depth = values.extents[-1 if given.is_k_last else -2]
    if not (ctx.prover.divides(run, given.k_start) and ctx.prover.divides(run, depth)):
        return f"k_start and the tiles' K are not known to be multiples of {run}"
    if row.scaling.packed and not (given.is_k_last and _has_whole_bytes(ctx, values)):
        return "it takes float4 from memory, with K as the last dimension and rows of whole bytes"
    return None


def _has_whole_bytes(ctx: Context, region: ir.Region) -> bool:
    buffer = region.buffer
    if buffer.dtype != ir.FLOAT4_E2M1 or buffer.memory not in (ir.GLOBAL, ir.SHARED) or buffer.steps[-1] is not ir.ONE:
        return False
    counts = (region.origin[-1], region.extents[-1], buffer.shape[-1], *buffer.steps[:-1])
    return ctx.launch.safe_value(buffer) is None and all(ctx.prover.divides(2, count) for count in counts)


def _in_bytes(ctx: Context, region: ir.Region, views: dict[ir.Buffer, ir.Buffer]) -> ir.Region:
    def halved(counts: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return (*counts[:-1], ctx.prover.simplify(counts[-1] // 2))

    buffer = region.buffer
    if buffer not in views:
        strides = buffer.strides and (*(stride // 2 for stride in buffer.strides[:-1]), ir.ONE)
        name, shape = f"{buffer.name}_bytes", halved(buffer.shape)
        views[buffer] = ir.Buffer(name, shape, ir.UINT8, buffer.memory, strides=strides, base=buffer.storage)
    return ir.Region(views[buffer], halved(region.origin), halved(region.extents))


def _for_instruction(
    ctx: Context, gemm: ir.Gemm, row: MatrixInstruction, views: dict[ir.Buffer, ir.Buffer]
) -> tuple[ir.Stmt, ...]:
    scaling = row.scaling
    assert scaling and row.scales_a and row.scales_b
    run = scaling.run * (2 if scaling.packed else 1)

    def gathered(given: ScaledInput, operand: MatrixOperand) -> tuple[ir.Parallel, ir.Region]:
        shape = given.lines, gemm.sizes[2] // run
        tile = ctx.temporary(f"{given.scales.buffer.name}_bytes", shape, ir.UINT8, operand.memories[0])

        def element(at: tuple[ir.Var, ...]) -> list[ir.Stmt]:
            octet = given.stored_scale(at[0], at[1] * run)
            if scaling.dtype == ir.FLOAT8_E4M3:
                octet = ir.binary("bitand", octet, 127)  # Hardware wants the sign's bit clear.
            return [ir.Store(tile, at, ir.cast(octet, ir.UINT8))]

        return ctx.parallel(shape, element), ir.Region.whole(tile)

    (first, scales_a), (second, scales_b) = map(gathered, block_scales.inputs_of(gemm), (row.scales_a, row.scales_b))
    a, b = (_in_bytes(ctx, each, views) if scaling.packed else each for each in (gemm.a, gemm.b))
    changed = dataclasses.replace(gemm, a=a, b=b, scales_a=scales_a, scales_b=scales_b)
    return first, second, dataclasses.replace(changed, scalings=(scaling, scaling), k_start=ir.ZERO)


def _held_as_bytes(ctx: Context, body: ir.Block, tile: ir.Buffer, view: ir.Buffer) -> ir.Block:
    """If only loads of whole bytes fill a tile, the view takes its place, and can be swizzled and loaded by engines."""
    buffers = ir.buffers_in(body)
    if tile.memory != ir.SHARED or any(each.storage is tile.storage and each not in (tile, view) for each in buffers):
        return body
    views = {tile: view}
    loads: dict[ir.Stmt, ir.Stmt] = {}
    for stmt in ir.walk(body):
        if tile not in ir.parts(stmt):
            continue
        if not isinstance(stmt, ir.Copy | explicit.Transfer) or stmt.src.buffer.memory != ir.GLOBAL:
            return body
        if tile.base or not (_has_whole_bytes(ctx, stmt.src) and _has_whole_bytes(ctx, stmt.dst)):
            return body
        loads[stmt] = dataclasses.replace(
            stmt, src=_in_bytes(ctx, stmt.src, views), dst=_in_bytes(ctx, stmt.dst, views)
        )
    own = dataclasses.replace(view, name=tile.name, base=None)
    return ir.substitute(ir.replace_statements(body, loads), {view: own})
