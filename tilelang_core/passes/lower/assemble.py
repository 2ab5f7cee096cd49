"""Makes a lowered launch into the kernel that printers and the simulator take.

Needs flat, per-thread code. The kernel gets as arguments only what its body uses, and as threads those of all roles.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

from tilelang_core import ir
from tilelang_core.ir import explicit, pipes
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower import overflow


def kernel_of(ctx: Context, program: ir.Program, number: int) -> ir.Kernel:
    """`number` is the launch's position in the program."""
    launch = ctx.launch
    # Simplifying would undo this, so it comes after even the plugin's passes.
    body = _with_thread_bound(ctx, overflow.define_overflow(ctx, _with_entered_loops(ctx, launch.body)))
    cooperative = any(_is_grid_barrier(stmt) for stmt in ir.walk(body))
    wanted = launch.dependent or (ctx.chip.starts_early and not any(map(may_load_unseen, ir.walk(body))))
    dependent = wanted and explicit.AWAIT_LAUNCH.name in ctx.chip.operations and not cooperative
    if dependent and not _author_awaits_launch(ctx, program):
        body = (ir.Call(explicit.AWAIT_LAUNCH, span=launch.span), *body)
    used = _used(launch, body)
    values = _values(program, launch, used)
    descriptors = ir.descriptors_in(body)
    described = dict.fromkeys(descriptor.tensor.storage for descriptor in descriptors)
    written = ir.writes(ctx.written.body)
    thread = ctx.thread if launch.roles or ctx.thread in used else launch.thread

    scalars = [value for value in values if isinstance(value, ir.Var)]
    visible = [*scalars, *(each.var for each in descriptors), *launch.blocks, ctx.grid_size, thread, ctx.warp]
    ir.verify_block(body, visible)
    return ir.Kernel(
        name=_name(launch, number if len(program.launches) > 1 else None),
        arguments=(*values, *descriptors),
        grid=(ir.select(launch.runs, launch.grid[0], 0), *launch.grid[1:]),
        blocks=launch.blocks,
        grid_size=ctx.grid_size,
        thread_shape=(launch.threads + launch.added_threads, 1, 1) if launch.roles else launch.thread_shape,
        thread=thread,
        warp=ctx.warp,
        body=body,
        addresses={buffer: address for buffer, address in launch.allocation.addresses.items() if buffer in used},
        memory_use=launch.allocation.memory_use,
        cooperative=cooperative,
        min_blocks_per_core=launch.min_blocks_per_core,
        prelude=launch.prelude,
        cluster=launch.cluster,
        dependent=dependent,
        stored_by_engines=tuple(tensor for tensor in described if tensor in written),
        derived=launch.derived,
    )


def _values(program: ir.Program, launch: ir.Launch, used: Collection[ir.Expr | ir.Buffer]) -> list[ir.Buffer | ir.Var]:
    """The tensors and scalars that the launcher must pass, with the workspaces that passes have added."""
    added = [each for each in used if isinstance(each, ir.Buffer) and each.workspace and each.base is None]
    sizes = (*program.sizes, *dict(launch.derived))
    return [each for each in (*program.params, *program.workspaces, *added, *sizes) if each in used]


def _with_entered_loops(ctx: Context, body: ir.Block) -> ir.Block:
    def mark(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.For) or isinstance(stmt.extent, ir.Const) or ir.loads_in(stmt.extent):
            return None
        return dataclasses.replace(stmt, is_entered=ctx.prover.bounds(stmt.extent)[0] > 0)

    return ir.rewrite(body, stmt=mark)


def _with_thread_bound(ctx: Context, body: ir.Block) -> ir.Block:
    """Where threads were added, the program's thread index is the hardware's in the first role alone."""
    launch = ctx.launch
    if not launch.roles or launch.thread not in ir.vars_in(*ir.walk(body)):
        return body

    def bind(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Team) and stmt.role == launch.roles[0].name:
            return dataclasses.replace(stmt, body=(ir.Let(launch.thread, ctx.thread, span=stmt.span), *stmt.body))
        return None

    return ir.rewrite(body, stmt=bind)


def _used(launch: ir.Launch, body: ir.Block) -> dict[ir.Expr | ir.Buffer, None]:
    """Every expression and buffer that the kernel needs, in order of appearance."""
    # No statement names a channel's state or a descriptor's tensor as an operand.
    states: list[ir.Buffer | None] = []
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Open):
            states += [channel.state for channel in stmt.channels]
    tensors = [descriptor.tensor.storage for descriptor in ir.descriptors_in(body) if descriptor.tensor.workspace]
    parts = list(ir.parts(*ir.walk(body), *launch.allocation.addresses.values(), *states, *tensors))
    return dict.fromkeys([*parts, *(part.storage for part in parts if isinstance(part, ir.Buffer))])


def _name(launch: ir.Launch, number: int | None) -> str:
    """An identifier in any target's language. The suffix keeps it apart from `main` and from keywords."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", launch.name).strip("_0123456789") or "tile"
    if not name.endswith("_kernel"):
        name += "_kernel"
    return name if number is None else f"{name}_{number}"


def _is_grid_barrier(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, pipes.Post):
        return stmt.to == "grid"
    return isinstance(stmt, ir.Call) and stmt.operation == ir.operations.SYNC_GRID


def may_load_unseen(stmt: ir.Stmt) -> bool:
    """Foreign code that gets an address may load from it as a constant, which no wait for a launch holds back."""
    if not isinstance(stmt, ir.Call) or stmt.operation != ir.operations.EXTERN:
        return False
    return any(isinstance(arg, ir.Expr) and arg.dtype.bits == 64 and not arg.dtype.is_float for arg in stmt.args)


def _author_awaits_launch(ctx: Context, program: ir.Program) -> bool:
    """An author's waits are enough, unless there are launches or workspaces that the author may not know of."""
    waits = any(
        isinstance(stmt, ir.Call) and stmt.operation == explicit.AWAIT_LAUNCH for stmt in ir.walk(ctx.launch.body)
    )
    return waits and len(program.launches) == 1 and not program.workspaces and not ctx.fit.spill_scratch
