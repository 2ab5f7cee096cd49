"""What a kernel can give up, cheapest first, when its buffers overflow an on-chip memory."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.passes import dataflow
from tilelang_core.passes.context import Context, Fit

_MOST_SPLITS = 3
_SPLIT_GRAIN = 16


def concessions(launch: ir.Launch) -> Iterator[Fit]:
    yield Fit()
    asked = max((stmt.stages for stmt in ir.walk(launch.body) if isinstance(stmt, ir.For)), default=0)
    multiplies = dataflow.contains(launch.body, ir.Gemm)
    for stages in range(asked, 1, -1):
        for fit in (Fit(stages), Fit(stages, chunk_output=True), Fit(stages, stage_output=False))[
            : 3 if multiplies else 1
        ]:
            if fit != Fit(asked):
                yield dataclasses.replace(fit, stages=None) if stages == asked else fit
    fit = Fit(1 if asked > 1 else None, chunk_output=True)
    yield fit
    fit = dataclasses.replace(fit, chunk_output=False, stage_output=False, producer=False)
    yield fit
    if multiplies:
        yield from (
            dataclasses.replace(fit, operands_in_registers=True, splits=count) for count in range(_MOST_SPLITS + 1)
        )
    yield dataclasses.replace(fit, spill_scratch=True)
    if multiplies:
        yield dataclasses.replace(fit, spill_scratch=True, operands_in_registers=True, splits=_MOST_SPLITS)


def describe(fit: Fit, has_lanes: bool) -> str:
    given_up = {
        f"loops have at most {fit.stages} stage{'s' * (fit.stages != 1)}": fit.stages is not None,
        f"operands are loaded and multiplied in up to {1 << fit.splits} parts": fit.splits > 0,
    }
    with_lanes = {
        "results are staged in chunks": fit.chunk_output,
        "results are stored without staging": not fit.stage_output,
        "no warps load ahead": not fit.producer,
        "left operands that never change stay in registers": fit.operands_in_registers,
        "fragments change layout, and scans run, through global memory": fit.spill_scratch,
    }
    without_lanes = {
        "loops and reductions go in narrow strips": fit.chunk_output or not fit.stage_output,
        "the cores take turns": not fit.stage_output,
        "rows are broadcast one by one, and tiles overlap as annotated": fit.spill_scratch,
    }
    given_up |= with_lanes if has_lanes else without_lanes
    return "; ".join(text for text, applies in given_up.items() if applies)


def economise(ctx: Context, body: ir.Block) -> ir.Block:
    if ctx.fit.operands_in_registers and ctx.chip.lanes:
        body = _keep_in_registers(body)
    for _ in range(ctx.fit.splits):
        body = _halve_operands(body)
    return body


def _keep_in_registers(body: ir.Block) -> ir.Block:
    """A tile that is loaded once, and then only multiplied from the left in a loop, becomes a fragment."""
    uses = Counter(access.region.buffer.storage for access in ir.accesses(body))
    loaded = {stmt.dst.buffer for stmt in body if isinstance(stmt, ir.Copy) and stmt.dst.is_whole}
    nested = (inner for stmt in body if isinstance(stmt, dataflow.Loop) for inner in ir.walk(stmt.body))
    left = Counter(stmt.a.buffer for stmt in nested if isinstance(stmt, ir.Gemm) and stmt.a.is_whole)
    kept = [
        tile for tile, count in left.items() if tile in loaded and tile.memory == ir.SHARED and uses[tile] == count + 1
    ]
    return ir.substitute(body, {tile: dataclasses.replace(tile, memory=ir.FRAGMENT) for tile in kept})


def _halve_operands(body: ir.Block) -> ir.Block:
    """Splits along K each gemm whose tiles are loaded just for it, so that the halves can take turns in memory."""
    uses = Counter(access.region.buffer.storage for access in ir.accesses(body))

    def split(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            loads: list[ir.Copy] = []
            while isinstance(stmt, ir.Gemm) and stmt.sizes[2] % (2 * _SPLIT_GRAIN) == 0 and result:
                copy = result[-1]
                if not (isinstance(copy, ir.Copy) and copy.dst in (stmt.a, stmt.b) and _is_private_load(copy, uses)):
                    break
                loads.insert(0, copy)
                result.pop()
            if isinstance(stmt, ir.Gemm) and loads:
                result += [*_half(stmt, loads, 0), *_half(stmt, loads, 1)]
            else:
                result.append(ir.map_blocks(stmt, split))
        return tuple(result)

    return split(body)


def _is_private_load(copy: ir.Copy, uses: Counter[ir.Buffer]) -> bool:
    tile = copy.dst.buffer
    is_matrix = copy.dst.is_whole and len(tile.shape) == len(copy.dst.shape) == 2
    return is_matrix and uses[tile] == 2 and (copy.src.buffer.memory, tile.memory) == (ir.GLOBAL, ir.SHARED)


def _half(gemm: ir.Gemm, loads: list[ir.Copy], part: int) -> list[ir.Stmt]:
    depth = gemm.sizes[2] // 2

    def cut(region: ir.Region, axis: int) -> ir.Region:
        origin, extents = list(region.origin), list(region.extents)
        origin[axis], extents[axis] = origin[axis] + part * depth, ir.as_expr(depth)
        return ir.Region(region.buffer, tuple(origin), tuple(extents))

    copies, operands = [], []
    for operand, axis in ((gemm.a, -2 if gemm.transpose_a else -1), (gemm.b, -1 if gemm.transpose_b else -2)):
        half = cut(operand, axis)
        if copy := next((copy for copy in loads if copy.dst == operand), None):
            half = ir.Region.whole(dataclasses.replace(operand.buffer, shape=half.extents))
            copies.append(dataclasses.replace(copy, src=cut(copy.src, copy.src.axes[axis]), dst=half))
        operands.append(half)
    return [*copies, dataclasses.replace(gemm, a=operands[0], b=operands[1], clear=ir.FALSE if part else gemm.clear)]
