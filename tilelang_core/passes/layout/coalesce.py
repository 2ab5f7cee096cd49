"""Chooses the layout of a loop or fragment that nothing constrains, so that accesses are wide and coalesced."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import addressing
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, THREAD, Layout
from tilelang_core.layout.spread import spread
from tilelang_core.passes.context import Context

_GLOBAL_WEIGHT = 8
"""How much more a scattered access costs in global memory than in shared."""
_MOST_UNSHARED_SLOTS = 64
"""The registers that a thread may spend on holding a dimension whole, which saves a conversion."""
_ACCESSES_IN_A_RUN = 2
"""A thread's run may span so many accesses of the widest type. Longer runs would stop neighbours coalescing."""


class _Use(NamedTuple):
    """An access to global or shared memory."""

    loop: ir.Parallel
    buffer: ir.Buffer
    indices: tuple[ir.Expr, ...]
    writes: bool


def loop_layout(
    ctx: Context, loops: Sequence[ir.Parallel], team: Threads, unshared: Collection[int] = (), transposed: bool = False
) -> Layout:
    """One layout for loops of equal extents. A thread holds all of each dimension in `unshared`, if registers allow.

    `transposed` says that their fragments will be read across their rows.
    """
    extents = ir.as_ints(loops[0].extents)
    uses: list[_Use] = []
    for loop in loops:
        # Where a row's alignment depends on its number, the prover must see that `row + i` is `row`.
        fixed = {var: ir.Const(0, var.dtype) for var, extent in zip(loop.vars, extents, strict=True) if extent == 1}
        for region, writes in ir.accesses(loop.body):
            if region.buffer.memory in (ir.GLOBAL, ir.SHARED) and region.origin:
                uses.append(_Use(loop, region.buffer, ir.substitute(region.origin, fixed), writes))
    fastest = _fastest_dim(uses, extents, unshared)
    layout = spread_layout(ctx, extents, team, unshared, _run_length(ctx, uses, fastest, extents[fastest]), fastest)
    across = None if unshared else _crossing_dim(uses, fastest, transposed)
    return layout if across is None else _in_patches(ctx, layout, fastest, across)


def _crossing_dim(uses: list[_Use], fastest: int, transposed: bool) -> int | None:
    """The dimension along which a shared tile is contiguous, if the loop's runs cross its rows."""
    for loop, buffer, indices, _ in uses:
        along = [dim for dim, var in enumerate(loop.vars) if var in ir.vars_in(indices[-1])]
        if buffer.memory == ir.SHARED and along and fastest not in along and loop.vars[fastest] in ir.vars_in(indices):
            return along[-1]
    return fastest - 1 if transposed and fastest else None


def _in_patches(ctx: Context, layout: Layout, fastest: int, across: int) -> Layout:
    """Gives a warp a patch: as many rows as the banks hold vectors, and the neighbours within each of those.

    A swizzle can then give each row a vector's banks to itself, while the runs still fill whole lines.
    """
    memory = ctx.chip.memory(ir.SHARED)
    if not (memory and memory.banks) or not layout.is_exact or layout.copies > 1:
        return layout
    rows = memory.banks.count * memory.banks.width // ctx.lanes.vector_bytes
    run = layout.run(SLOT, fastest)
    columns = ctx.lanes.width // rows
    patch = {fastest: run * rows, across: columns}
    if not columns or layout.threads % ctx.lanes.width or any(layout.shape[dim] % size for dim, size in patch.items()):
        return layout
    counts = tuple(extent // patch.get(dim, 1) for dim, extent in enumerate(layout.shape))
    patches = spread(counts, layout.threads // ctx.lanes.width, 1, 1, fastest)

    def in_elements(axis: str) -> list[tuple[int, int | None, int]]:
        return [(n, dim, stride * (1 if dim is None else patch.get(dim, 1))) for n, dim, stride in patches.spec(axis)]

    threads = [(rows, fastest, run), (columns, across, 1), *in_elements(THREAD)]
    result = Layout.registers(layout.shape, threads, [(run, fastest, 1), *in_elements(SLOT)])
    return result if result.is_exact and result.slots == layout.slots else layout


def spread_layout(
    ctx: Context, shape: tuple[int, ...], team: Threads, unshared: Collection[int], run: int = 1, fastest: int = -1
) -> Layout:
    """Deals runs along the dimension `fastest` to neighbouring threads."""
    shared_shape = tuple(1 if dim in unshared else extent for dim, extent in enumerate(shape))
    dealt = spread(shared_shape, team.size, ctx.lanes.width, run, fastest)
    whole_dims = [(shape[dim], dim, 1) for dim in sorted(unshared, reverse=True)]
    # Runs along the last dimension come first, so that they can still be moved as vectors.
    slots = [*whole_dims, *dealt.spec(SLOT)] if len(shape) - 1 in unshared else [*dealt.spec(SLOT), *whole_dims]
    preferred = Layout.registers(shape, dealt.spec(THREAD), slots)

    plain = spread(shape, team.size, ctx.lanes.width, run, fastest)
    is_affordable = preferred.slots <= max(plain.slots, _MOST_UNSHARED_SLOTS)
    return preferred if preferred.is_valid and is_affordable else plain


def _fastest_dim(uses: list[_Use], extents: tuple[int, ...], unshared: Collection[int]) -> int:
    """The loop dimension along which the most traffic is contiguous. The later one wins a tie."""

    def traffic(use: _Use) -> int:
        used = ir.vars_in(use.indices)
        elements = math.prod(extent for var, extent in zip(use.loop.vars, extents, strict=True) if var in used)
        return elements * (_GLOBAL_WEIGHT if use.buffer.memory == ir.GLOBAL else 1)

    def contiguous_traffic(dim: int) -> int:
        return sum(traffic(use) for use in uses if use.loop.vars[dim] in ir.vars_in(use.indices[-1]))

    moving = [dim for dim, extent in enumerate(extents) if extent > 1] or [0]
    candidates = [dim for dim in moving if dim not in unshared] or moving
    return max(candidates, key=lambda dim: (contiguous_traffic(dim), dim))


def _run_length(ctx: Context, uses: list[_Use], dim: int, extent: int) -> int:
    """How many neighbours along a loop dimension each thread should take."""
    widths: list[int] = []
    limits: list[int] = []
    of_tensors: list[int] = []
    for use in uses:
        var = use.loop.vars[dim]
        full_width = ctx.lanes.vector_bytes * 8 // use.buffer.dtype.bits
        width = addressing.vector_width(ctx, use.buffer, use.indices, var, extent)
        # Accesses that interleave, as `X[2 * j]` and `X[2 * j + 1]` do, are moved together.
        interleaved = len({other.indices for other in uses if other.loop is use.loop and other.buffer is use.buffer})
        if width == 1 and interleaved in (2, 4) and ctx.prover.slope(use.indices[-1], var) == interleaved:
            width = full_width // interleaved
        if width > 1:
            widths.append(width)
            limits.append(_ACCESSES_IN_A_RUN * full_width)
        step = 1 if width > 1 else ctx.prover.slope(use.indices[-1], var)
        if use.buffer.memory == ir.GLOBAL and step:
            of_tensors.append(width)
            # A cache joins the parts of a sector that several loads take, but each store goes out by itself.
            limits += [width] if use.writes and step == 1 else []
    # Where no tensor moves as vectors, single elements coalesce only in neighbouring threads.
    return min(max(widths), *limits) if widths and max(of_tensors, default=2) > 1 else 1
