"""Recuts a product of a few rows, so that each block reads B in long runs.

Such a product waits for memory, and a processor fetches ahead only along a run. If B is N×K, a tile takes whole rows
of it. If it is K×N, a tile is made wider, and as many blocks as that saves share its sum:

    16 blocks, each for 256 columns and all of K       ->      16 blocks, each for 4096 columns and a 16th of K
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context
from tilelang_core.passes.sequential import gemms, overhang
from tilelang_core.passes.shape import recut, split, sums
from tilelang_core.passes.shape.sums import Sum
from tilelang_core.passes.shape.tail import WHOLE_GRID

_LEAST_BYTES = 2 << 20
"""A smaller tensor may stay in a core's own cache."""
_RUN = 4096
"""The elements of a run. A few rows as long still fit the nearest caches."""
_BLOCKS = 16
"""With fewer, cores stay idle. Each one more costs a partial sum."""
_KEEPING = "TL_KEEP_TILES keeps them as written"


def may_recut(ctx: Context) -> bool:
    """A quick test, which spares other kernels the search."""
    body = ctx.launch.body
    tensors = [buffer for buffer in ir.reads(body) if buffer.memory == ir.GLOBAL]
    is_large = any((ir.as_int(tensor.size) or 0) * tensor.dtype.bytes >= _LEAST_BYTES for tensor in tensors)
    return is_large and not ctx.options.keep_tiles and dataflow.contains(body, ir.Gemm) and {*tensors} <= ctx.compact


def recut_launch(ctx: Context) -> list[ir.Launch]:
    """The launches that take the place of a normalised one, or none if it stays."""
    found = sums.find(ctx.prover, dataclasses.replace(ctx.launch, body=overhang.trim_tiles(ctx, ctx.launch.body)))
    if not found or not found.only_multiplies or found.gemms[0].sizes[0] > gemms.FEW_ROWS:
        return []
    launches = _deepened(ctx, found) if found.gemms[0].transpose_b else _widened(ctx, found)
    return [recut.renewed(ctx.prover, launch) for launch in launches]


def _deepened(ctx: Context, found: Sum) -> list[ir.Launch]:
    axis = found.depth_axis(ctx.prover)
    length = ir.as_int(axis.length) if axis else None
    if not axis or not length:
        return []
    depth = math.ceil(length / max(1, round(length / _RUN)))
    if depth <= axis.size or not axis.allows(depth):
        return []
    ctx.remark("schedule.recut", f"tiles are {depth} deep, so that B is read in long runs; {_KEEPING}", found.loop.span)
    found = recut.again(ctx.prover, recut.along_depth(found, axis, depth))
    columns = found.grid_axis(ctx.prover, 1)
    count = ir.as_int(columns.count) if columns else None
    if columns and count:
        # Nothing is shared between columns, so narrow tiles cost nothing.
        width = columns.size // math.ceil(_BLOCKS / count)
        if gemms.STREAMS <= width < columns.size and columns.allows(width):
            return [recut.along_grid(found.launch, columns, width)]
    return [found.launch]


def _widened(ctx: Context, found: Sum) -> list[ir.Launch]:
    axis, steps = found.grid_axis(ctx.prover, 1), ir.as_int(found.loop.extent)
    count = ir.as_int(axis.count) if axis else None
    if not axis or not count or not steps:
        return []
    most = min(_RUN // axis.size, steps, count)
    parts = math.ceil(count / math.ceil(count / most)) if most else 1
    width = axis.size * parts
    if parts < 2 or not axis.allows(width):
        return []
    wide = recut.again(ctx.prover, recut.along_grid(found.launch, axis, width))
    parts = max(parts, _BLOCKS // math.ceil(count / parts))
    if steps < parts:
        depth = wide.depth_axis(ctx.prover)
        size = depth.size // math.ceil(parts / steps) if depth else 0
        if depth and size >= gemms.STREAMS and depth.allows(size):
            wide = recut.again(ctx.prover, recut.along_depth(wide, depth, size))
        else:
            parts = steps
    text = f"tiles are {width} wide, so that B is read in long runs, and {parts} blocks share each one's sum"
    ctx.remark("schedule.split_sum", f"{text}; {_KEEPING}", found.loop.span, count=parts)
    summing, finishing = split.in_two_launches(ctx.prover, wide, ir.as_expr(parts), WHOLE_GRID)
    body = tuple(
        stmt for stmt in summing.body if not (isinstance(stmt, ir.Call) and stmt.operation == explicit.RELEASE_LAUNCH)
    )
    return [dataclasses.replace(summing, body=body), finishing]
