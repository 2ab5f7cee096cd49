"""Gives each on-chip buffer its address, letting those whose lives do not overlap share bytes.

It needs buffers that have their layouts and rings. It changes no statement, and leaves `Launch.allocation`:

    copy(A, a); copy(B, b)          a at 0, b at 8192
    gemm(a, b, c)             ->
    copy(c, out)                    out at 0, since a is dead by then

`barriers.py` then orders the uses of buffers that share bytes, and the driver asks `overflow` whether all fits.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping

from tilelang_core import ir
from tilelang_core.analysis import buffer_sizes, dataflow, engines, liveness
from tilelang_core.analysis.liveness import Interval
from tilelang_core.errors import ResourceError
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context

_WORTH_REUSING = 512
"""Reusing bytes can cost a barrier, so buffers up to this size keep their own."""
_FOREVER = Interval(0, math.inf)


def allocate(ctx: Context, body: ir.Block) -> ir.Launch:
    if ctx.chip.free_tiles and not engines.loads_asynchronously(ctx):
        # Tiles that threads load ahead have no ring to keep them apart, and sharing would cost each step two barriers.
        roomy = packed(ctx, body, whole_pipelines=True)
        if all(ctx.prover.proves(roomy.memory_use[each.name] <= each.room_for(body)) for each in ctx.chip.memories):
            return dataclasses.replace(ctx.launch, body=body, allocation=roomy)
    return dataclasses.replace(ctx.launch, body=body, allocation=packed(ctx, body))


def packed(
    ctx: Context, body: ir.Block, pinned: Collection[ir.Buffer] = (), whole_pipelines: bool = False
) -> ir.Allocation:
    """The `pinned` buffers share their bytes with no other. With `whole_pipelines`, nor do a pipelined loop's tiles."""
    lives = _lives(ctx, body, pinned, whole_pipelines)
    allocation = ir.Allocation()
    for memory in ctx.chip.memories:
        sizes: dict[ir.Buffer, int] = {}
        dynamic: list[ir.Buffer] = []
        for buffer in lives:
            if buffer.memory != memory.name:
                continue
            size = ir.as_int(buffer_sizes.total_bytes(ctx, buffer))
            if size is None:
                dynamic.append(buffer)
            else:
                sizes[buffer] = size
        ranges = _first_fit(ctx, sizes, lives)
        addresses = {buffer: ir.Const(start) for buffer, (start, _) in ranges.items()}
        used = max((end for _, end in ranges.values()), default=0)
        allocation = ir.Allocation(
            {**allocation.addresses, **addresses},
            {**allocation.packed, **ranges},
            {**allocation.memory_use, memory.name: ir.Const(used)},
        )
        # Those whose size only a call knows come last, so that the others have constant addresses.
        allocation = buffer_sizes.appended(ctx, allocation, dynamic)
    return allocation


def _first_fit(
    ctx: Context, sizes: Mapping[ir.Buffer, int], lives: Mapping[ir.Buffer, Interval]
) -> dict[ir.Buffer, tuple[int, int]]:
    """Where each buffer starts and ends: at the lowest address that is free for all of its life."""
    ranges: dict[ir.Buffer, tuple[int, int]] = {}
    # The hardest to place come first, and the rest fill the gaps.
    for buffer in sorted(sizes, key=lambda buffer: (-ctx.alignment(buffer), -sizes[buffer])):
        alignment = ctx.alignment(buffer)
        taken = sorted(ranges[other] for other in ranges if lives[other].overlaps(lives[buffer]))
        start = 0
        for low, high in taken:
            if start + sizes[buffer] > low:
                start = max(start, (high + alignment - 1) // alignment * alignment)
        ranges[buffer] = (start, start + sizes[buffer])
    return ranges


def _lives(
    ctx: Context, body: ir.Block, pinned: Collection[ir.Buffer], whole_pipelines: bool
) -> dict[ir.Buffer, Interval]:
    """When each on-chip buffer needs its bytes."""

    def spans(buffer: ir.Buffer, loop: dataflow.Loop, path: dataflow.Path) -> bool:
        is_pipelined = isinstance(loop, ir.For) and loop.stages > 1
        return (whole_pipelines and is_pipelined and not buffer.scratch) or _spans_iterations(buffer, loop, path)

    on_chip = {buffer for buffer in ir.touches(body) if ctx.chip.memory(buffer.memory)}
    lives = liveness.intervals(body, on_chip, spans)
    unordered = _used_out_of_order(ctx, body) if ctx.chip.lanes else set()
    # Other blocks of an author's cluster may reach a buffer at any time.
    may_reuse = ctx.options.reuse_memory and ctx.options.barriers and ctx.written.cluster == 1
    sent = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Call) and stmt.operation == explicit.STORE_IN_BLOCK)
    unordered |= ir.writes(sent)
    sides = _on_one_side(ctx, body) if may_reuse and ctx.launch.one_round else {}
    for buffer in lives:
        size = ir.as_int(buffer_sizes.total_bytes(ctx, buffer))
        is_worth_reusing = may_reuse and size is not None and size > _WORTH_REUSING
        if not is_worth_reusing or buffer in pinned or buffer in unordered or buffer.per_warp or buffer.holds_signals:
            lives[buffer] = sides.get(buffer, _FOREVER) if is_worth_reusing and buffer not in pinned else _FOREVER
    return lives


def _on_one_side(ctx: Context, body: ir.Block) -> dict[ir.Buffer, Interval]:
    """Once all threads have passed a barrier that no loop repeats, what was loaded for them has landed and been read.

    So the tiles that only a producer fills before it can share bytes with those that threads use after it.
    """
    split = next((at for at, stmt in enumerate(body) if isinstance(stmt, ir.Barrier) and stmt.id is None), None)
    if split is None:
        return {}
    before, after = body[:split], body[split:]
    if any(engines.completion_of(ctx, stmt) == "signalled" for stmt in ir.walk(after)):
        return {}
    moment = len(list(ir.walk(before)))
    loaded = ir.writes(stmt for stmt in ir.walk(before) if engines.completion_of(ctx, stmt) == "signalled")
    early = dict.fromkeys(loaded - ir.touches(after), Interval(0, moment))
    return early | dict.fromkeys(ir.touches(after) - ir.touches(before), Interval(moment + 1, math.inf))


def _used_out_of_order(ctx: Context, body: ir.Block) -> set[ir.Buffer]:
    """Engines that run ahead, and teams that run side by side, do not keep to program order."""
    found: set[ir.Buffer] = set()
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Team):
            found |= ir.touches(stmt.body)
        elif ctx.launch.by_hand and isinstance(stmt, ir.If) and explicit.shakes_hands([stmt]):
            found |= set() if ctx.uniformity(body).agrees(stmt, stmt) else ir.touches([stmt])
        elif engines.completion_of(ctx, stmt) == "signalled" or explicit.is_awaited_by_author(stmt):
            found.update(access.region.buffer.storage for access in ir.own_accesses(stmt))
    return found


def _spans_iterations(buffer: ir.Buffer, loop: dataflow.Loop, path: dataflow.Path) -> bool:
    if buffer.scratch:
        # It is written and read within one block, so only a loop that just reads it can need it twice.
        return buffer not in ir.writes(loop.body)
    return bool(buffer.ring) or bool(dataflow.needs_old_value([loop], buffer)) or dataflow.is_live_after(path, buffer)


def sharing_bytes(ctx: Context) -> list[list[ir.Buffer]]:
    """The groups of buffers that overlap, directly or by way of one another. All sizes must be constant."""
    addresses = ctx.launch.allocation.addresses
    groups: list[list[ir.Buffer]] = []
    for memory in ctx.chip.memories:
        starts = {buffer: ir.as_ints([addresses[buffer]])[0] for buffer in addresses if buffer.memory == memory.name}
        end = 0
        for buffer in sorted(starts, key=starts.__getitem__):
            if starts[buffer] >= end:
                groups.append([])
            groups[-1].append(buffer)
            (size,) = ir.as_ints([buffer_sizes.total_bytes(ctx, buffer)])
            end = max(end, starts[buffer] + size)
    return [group for group in groups if len(group) > 1]


def overflow(ctx: Context) -> ResourceError | None:
    """The error for the first memory that is too full."""
    allocation = ctx.launch.allocation
    for memory in ctx.chip.memories:
        needed = ctx.prover.bounds(allocation.memory_use[memory.name])[0]
        room = memory.room_for(ctx.launch.body)
        if needed <= room:
            continue
        buffers = [each for each in allocation.addresses if each.memory == memory.name and ir.is_constant(each.shape)]
        lines = [f"the kernel needs {needed} bytes of {memory.name} memory, but {ctx.chip.name} has {room}"]
        lines += [_describe(ctx, buffer) for buffer in buffers]
        return ResourceError("\n  ".join(lines), ctx.launch.span, _smaller_tiles(buffers, needed, room))
    return None


def _describe(ctx: Context, buffer: ir.Buffer) -> str:
    stages = "1 stage" if buffer.versions == 1 else f"{buffer.versions} stages"
    origin = f"allocated at {buffer.span}" if buffer.span else "the compiler's own"
    size = buffer_sizes.total_bytes(ctx, buffer)
    return f"{buffer.name}, {_spell(buffer.dims)} {buffer.dtype}, {stages}: {size} bytes, {origin}"


def _spell(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "1"


def _smaller_tiles(buffers: list[ir.Buffer], needed: float, room: int) -> str:
    """Halves the longest extents until the buffers, packed as well as now, would fit."""
    shapes = {buffer: buffer.dims for buffer in buffers}

    def bits() -> int:
        return sum(math.prod(shape) * buffer.dtype.bits for buffer, shape in shapes.items())

    limit = bits() * room / needed
    while bits() > limit:
        longest = max(max(shape, default=1) for shape in shapes.values())
        if longest <= 1:
            break
        for buffer, shape in shapes.items():
            shapes[buffer] = tuple(extent // 2 if extent == longest else extent for extent in shape)
    changed = [f"{buffer.name} {_spell(shape)}" for buffer, shape in shapes.items() if shape != buffer.dims]
    return f"use smaller tiles; these would fit: {', '.join(changed)}"
