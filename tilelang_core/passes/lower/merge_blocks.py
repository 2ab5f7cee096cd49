"""Lets each block do the work of several, where neighbours in the grid mostly load the same data.

Such a kernel is bound by its caches: each row of a batch reads all of the weights. It needs code that is fully lowered.
A statement that depends on the block's index is repeated for each of the merged blocks, on variables and tiles of its
own. All else runs once, and vendors' compilers join the equal loads of neighbouring statements:

    kernel(grid=n, blocks=(row,)):              kernel(grid=ceildiv(n, 2), blocks=(block,)):
                                                    row, row' = 2 * block, min(2 * block + 1, n - 1)
        for k in serial(32):            ->          for k in serial(32):
            sum += X[row, k] * W[k]                     sum += X[row, k] * W[k]
                                                        sum' += X[row', k] * W[k]

Each of the program's blocks does the same operations in the same order as before. Where only a call knows whether the
grid still fills the chip, both forms are kept, and each call runs one.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow, registers
from tilelang_core.ir import explicit, operations
from tilelang_core.passes.context import Context

FACTORS = (4, 2)
MOSTLY_SHARED = 2.0
"""Where neighbours have so many times more bytes in common than of their own, merging is worth many registers."""
PARTLY_SHARED = 0.5
"""From here on it is worth a few, as for a norm's weights, but not a second kernel for small calls."""
_FEW_REGISTERS = 96
_BLOCKS_ON_A_CORE = 3
"""So many must be left, to hide one another's waits."""
_LEAST_BYTES = 8192
"""Fewer stay in the core's own cache, and cost little."""
_UNKNOWN_TURNS = 16
"""What a loop counts for, if only a call knows its length."""
_MOST_STATEMENTS = 400
"""Longer kernels would take too long to compile."""
_MARGIN = 24
"""The registers that a thread needs beside its arrays."""
_PLAIN = ir.Let | ir.Store | ir.Move | ir.If | ir.For | ir.Team | ir.Barrier | ir.Commit | ir.Wait
_HARMLESS = (operations.SYNC_WARP, operations.ASSERT, operations.ASSUME, explicit.AWAIT_LAUNCH, explicit.RELEASE_LAUNCH)

_Own = set[ir.Var | ir.Buffer]
"""What may differ between two neighbouring blocks."""


class _Choice(NamedTuple):
    axis: int
    factor: int
    own: _Own


def merge_blocks(ctx: Context) -> list[Context]:
    """The launch itself, or those that take its place."""
    choice = _choose(ctx) if _may_merge(ctx) else None
    if choice is None:
        return [ctx]
    launch = ctx.launch
    applies = _applies(ctx, choice)
    merged = _merged(ctx, choice)
    text = f"each block does the work of {choice.factor}, and loads once what they have in common"
    if applies is ir.TRUE:
        ctx.remark("schedule.merged_blocks", text, launch.span, count=choice.factor)
        return [dataclasses.replace(ctx, launch=merged)]
    ctx.remark("schedule.merged_blocks", f"in calls with many blocks, {text}", launch.span, count=choice.factor)
    plain = dataclasses.replace(launch, runs=ir.all_of([launch.runs, ir.negate(applies)]))
    merged = dataclasses.replace(merged, runs=ir.all_of([launch.runs, applies]))
    return [dataclasses.replace(ctx, launch=plain), dataclasses.replace(ctx, launch=merged, remarks=[])]


def _may_merge(ctx: Context) -> bool:
    launch = ctx.launch
    if not ctx.chip.merges_blocks or ctx.options.keep_tiles or launch.by_hand or launch.roles or launch.cluster > 1:
        return False
    statements = list(ir.walk(launch.body))
    if len(statements) > _MOST_STATEMENTS or dataflow.contains(ctx.written.body, ir.Gemm):
        return False
    if any(buffer.storage.pointer is not None for buffer in ir.buffers_in(launch.body)):
        return False
    is_constant = ir.is_constant(launch.allocation.memory_use.values())
    return is_constant and ctx.grid_size not in ir.vars_in(*statements) and all(map(_is_plain, statements))


def _is_plain(stmt: ir.Stmt) -> bool:
    """Whether all that it does is in its operands, and it waits for no other block."""
    if isinstance(stmt, ir.Atomic):
        return stmt.order == "relaxed" and stmt.result is None
    if isinstance(stmt, ir.Call):
        on_memory = bool(stmt.operation.definition) and any(isinstance(arg, ir.Address) for arg in stmt.args)
        return stmt.operation.pure or stmt.operation in _HARMLESS or on_memory
    return isinstance(stmt, _PLAIN)


def _choose(ctx: Context) -> _Choice | None:
    """The axis and factor that leave the least to load."""
    found: list[tuple[float, _Choice]] = []
    for axis, extent in enumerate(ctx.launch.grid):
        if extent is ir.ONE:
            continue
        own = _own_values(ctx.launch.body, ctx.launch.blocks[axis])
        shared, private = _traffic(ctx.launch.body, own)
        if shared < PARTLY_SHARED * private or shared * ctx.launch.threads < _LEAST_BYTES:
            continue
        if any(_meets(stmt) for stmt in ir.walk(ctx.launch.body) if dataflow.depends_on(stmt, own)):
            continue
        is_mostly = shared >= MOSTLY_SHARED * private
        for factor in FACTORS if is_mostly else FACTORS[-1:]:
            choice = _Choice(axis, factor, own)
            applies = _applies(ctx, choice)
            is_wanted = applies is not ir.FALSE if is_mostly else applies is ir.TRUE
            if is_wanted and _fits(ctx, choice, ctx.lanes.registers if is_mostly else _FEW_REGISTERS):
                found.append((shared / choice.factor + private, choice))
    return min(found, key=lambda each: each[0])[1] if found else None


def _meets(stmt: ir.Stmt) -> bool:
    """Whether threads wait for one another in it. If it were repeated, their partners elsewhere might not be."""
    waits = (inner for inner in ir.walk([stmt]) if isinstance(inner, ir.Barrier | ir.Call))
    return any(isinstance(inner, ir.Barrier) or inner.operation == operations.SYNC_WARP for inner in waits)


def _own_values(body: ir.Block, block: ir.Var) -> _Own:
    own: _Own = {block, *(buffer for buffer in ir.writes(body) if buffer.memory == ir.GLOBAL)}
    count = 0
    while count != len(own):
        count = len(own)
        for stmt in _repeated(body, own):
            own |= dataflow.bound_in([stmt]) | ir.writes([stmt])
    return own


def _repeated(block: ir.Block, own: _Own) -> Iterator[ir.Stmt]:
    """The statements that each merged block runs for itself, with all that is nested in them."""
    for stmt in block:
        if dataflow.depends_on(stmt, own):
            yield stmt
        else:
            for nested in ir.blocks_of(stmt):
                yield from _repeated(nested, own)


def _traffic(block: ir.Block, own: _Own, is_repeated: bool = False) -> tuple[int, int]:
    """The bytes of global memory that a thread would load once for all merged blocks, and the rest of its accesses."""
    shared = private = 0
    for stmt in block:
        places = [part for part in ir.parts(stmt) if isinstance(part, ir.Load | ir.Address)]
        if isinstance(stmt, ir.Store | ir.Atomic):
            places.append(stmt.buffer[stmt.indices])
        for place in (each for each in places if each.buffer.memory == ir.GLOBAL):
            size = place.buffer.dtype.bytes * ((place.count or 0) if isinstance(place, ir.Address) else 1)
            # A copy into a tile that is a block's own is made for each of them.
            is_copy = isinstance(stmt, ir.Call) and dataflow.depends_on(stmt, own)
            if is_repeated or is_copy or dataflow.depends_on(place, own):
                private += size
            else:
                shared += size
        turns = (ir.as_int(stmt.extent) or _UNKNOWN_TURNS) if isinstance(stmt, ir.For) else 1
        arms = [_traffic(nested, own, is_repeated or dataflow.depends_on(stmt, own)) for nested in ir.blocks_of(stmt)]
        shared += turns * max((arm[0] for arm in arms), default=0)
        private += turns * max((arm[1] for arm in arms), default=0)
    return shared, private


def _fits(ctx: Context, choice: _Choice, most_registers: int) -> bool:
    launch, lanes = ctx.launch, ctx.lanes
    # Two blocks must still share a core, so that one loads while the other waits.
    blocks = max(launch.min_blocks_per_core, 2)
    words = registers.peak_array_words(launch.body, lambda array: choice.factor if array in choice.own else 1)
    if words + _MARGIN > min(most_registers, lanes.core_registers // (launch.threads * blocks)):
        return False
    sizes = _memory_sizes(ctx)
    return all(choice.factor * blocks * sizes.get(each.name, 0) <= each.capacity for each in ctx.chip.memories)


def _memory_sizes(ctx: Context) -> dict[str, int]:
    """What a block takes of each memory, rounded up so that the next block's tiles are aligned like its own."""
    allocation = ctx.launch.allocation
    unit = max(map(ctx.alignment, allocation.addresses), default=1)
    return {name: math.ceil(ir.as_ints([size])[0] / unit) * unit for name, size in allocation.memory_use.items()}


def _applies(ctx: Context, choice: _Choice) -> ir.Expr:
    """The condition on a call's sizes under which blocks are merged."""
    grid = ctx.launch.grid
    extent = grid[choice.axis]
    blocks = ir.product([ir.cast(each, ir.INT64) for each in grid])
    conditions = [blocks >= choice.factor * _BLOCKS_ON_A_CORE * ctx.chip.rates.cores, extent >= choice.factor]
    if not _can_run_twice(ctx.launch.body):
        conditions.append(ir.equal(extent % choice.factor, 0))
    return ir.all_of(conditions)


def _can_run_twice(body: ir.Block) -> bool:
    """Whether a block only stores the same values again, so that the last one can stand in for those past the end."""
    adds = any(isinstance(stmt, ir.Move) and stmt.adds for stmt in ir.walk(body))
    return not adds and all(buffer.memory != ir.GLOBAL for buffer in ir.reads(body) & ir.writes(body))


def _merged(ctx: Context, choice: _Choice) -> ir.Launch:
    launch = ctx.launch
    axis, factor, own = choice
    index, extent = launch.blocks[axis], launch.grid[axis]
    count = (extent - 1) // factor + 1
    block = ctx.index("block", count)
    sizes = _memory_sizes(ctx)
    addresses = dict(launch.allocation.addresses)
    names: list[ir.Stmt] = []
    copies: list[dict[Any, Any]] = []
    for number in range(factor):
        renamed = _renamed(launch.body, own) if number else {}
        renamed[index] = ir.Var(index.name, index.dtype)
        position = block * factor + number
        position = position if ctx.prover.divides(factor, extent) or not number else ir.minimum(position, extent - 1)
        names.append(ir.Let(renamed[index], position, below=extent, span=launch.span))
        for tile in (each for each in renamed if each in launch.allocation.addresses):
            addresses[renamed[tile]] = addresses[tile] + number * sizes[tile.memory]
        copies.append(renamed)
    body = (*names, *_interleaved(launch.body, own, copies))
    _pass_on_ranges(ctx, copies)
    ctx.prover.learn(body)
    memory_use = {name: ir.as_expr(factor * size) for name, size in sizes.items()}
    return dataclasses.replace(
        launch,
        grid=(*launch.grid[:axis], count, *launch.grid[axis + 1 :]),
        blocks=(*launch.blocks[:axis], block, *launch.blocks[axis + 1 :]),
        body=body,
        allocation=dataclasses.replace(launch.allocation, addresses=addresses, memory_use=memory_use),
    )


def _renamed(body: ir.Block, own: _Own) -> dict[Any, Any]:
    """New variables, arrays and tiles in place of a block's own."""
    renamed: dict[Any, Any] = {var: ir.Var(var.name, var.dtype) for var in own if isinstance(var, ir.Var)}
    for buffer in ir.buffers_in(body):
        if buffer.memory == ir.GLOBAL or buffer.storage not in own:
            continue
        storage = renamed.setdefault(buffer.storage, dataclasses.replace(buffer.storage))
        if buffer.base:
            renamed[buffer] = dataclasses.replace(buffer, base=storage)
    return renamed


def _pass_on_ranges(ctx: Context, copies: list[dict[Any, Any]]) -> None:
    """Lowered arithmetic hides what the prover once knew of a variable."""
    for renamed in copies:
        for old, new in renamed.items():
            if isinstance(old, ir.Var) and old.dtype.is_integer:
                ctx.prover.learn_range(new, *ctx.prover.ranges.of(old))


def _interleaved(block: ir.Block, own: _Own, copies: list[dict[Any, Any]]) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if dataflow.depends_on(stmt, own):
            result += (_copy_of(stmt, renamed) for renamed in copies)
        else:
            result.append(ir.map_blocks(stmt, lambda nested: _interleaved(nested, own, copies)))
    return tuple(result)


def _copy_of(stmt: ir.Stmt, renamed: dict[Any, Any]) -> ir.Stmt:
    def rebind(inner: ir.Stmt) -> ir.Stmt:
        fields = (name for name in ("var", "result") if getattr(inner, name, None) in renamed)
        return dataclasses.replace(inner, **{name: renamed[getattr(inner, name)] for name in fields})

    return ir.rewrite(ir.substitute(stmt, renamed), stmt=rebind)
