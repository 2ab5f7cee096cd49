"""Splits the program into one for each role, and makes its rings and barriers concrete.

Needs a synchronised body, in which the roles' statements still stand together in program order. Leaves a branch for
each role, a slot and a phase variable for each ring, and a hardware barrier for each `TeamBarrier`:

    for k in serial(n):                     if thread == 0: open(free, ready)
        await(free)    on the loader        barrier()
        copy(A, a)     on the loader        if warp < 4:
        signal(ready)  on the loader   ->       for k in serial(n):
        await(ready)                                await(ready, slot, phase); gemm(a, b, c); signal(free, slot)
        gemm(a, b, c)                       else if thread == 128:
        signal(free)                            for k in serial(n):
        advance(ring)                               await(free, slot, phase ^ 1); copy(A, a); signal(ready, slot)
"""

from __future__ import annotations

import dataclasses

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines, thread_groups
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.errors import UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.layout import tables
from tilelang_core.passes.common import projection
from tilelang_core.passes.context import Context
from tilelang_core.plugin.chip import Producer


def split_roles(ctx: Context, body: ir.Block) -> ir.Block | ir.Launch:
    producer = ctx.chip.producer
    used = {ctx.chip.engine(stmt.engine).role for stmt in ir.walk(body)}
    _, *others = dict.fromkeys(engine.role for engine in ctx.chip.engines)
    if producer and not ctx.launch.by_hand and (added_roles := [role for role in others if role in used]):
        return _with_producer(ctx, body, producer, added_roles)
    ctx.prover.learn_index(ctx.warp, ir.as_expr(-(-ctx.launch.threads // ctx.lanes.width)))
    return (*_open_channels(ctx, body, ctx.launch.thread), *_concrete(ctx, body, ctx.everyone))


def _with_producer(ctx: Context, body: ir.Block, producer: Producer, added_roles: list[str]) -> ir.Launch:
    """Adds the producer's threads after the program's own. Each role has a warp of them, or else all the copiers."""
    main = ctx.chip.engine("").role
    threads = ctx.launch.threads
    added, producer_opening, main_opening = producer.plan(ctx, body)
    sizes = dict.fromkeys(added_roles, ctx.lanes.width)
    if any(engines.is_run_by_copiers(ctx, stmt.engine) for stmt in ir.walk(body)):
        sizes[producer.role] = producer.copiers
    added = max(added, sum(sizes.values()))
    roles = (ir.Role(main, 0, threads), ir.Role(producer.role, threads, added))
    ctx = dataclasses.replace(ctx, launch=dataclasses.replace(ctx.launch, roles=roles))
    ctx.prover.learn_index(ctx.thread, ir.as_expr(threads + added))
    ctx.prover.learn_index(ctx.warp, ir.as_expr((threads + added) // ctx.lanes.width))
    text = f"{added} more threads load ahead of the kernel's {threads}"
    ctx.remark("schedule.producer", text, ctx.launch.span, count=added)

    work = _concrete(ctx, _fence_copiers(ctx, project(ctx, body, main), body), ctx.everyone)
    loads: ir.Block = ()
    first = threads
    for role, size in sizes.items():
        # All programs have the loops and named values, and a variable may be bound only once.
        program = ir.clone(_fence_copiers(ctx, project(ctx, body, role), body))
        if any(isinstance(stmt, ir.Gemm) and stmt.paired for stmt in ir.walk(program)):
            program = ir.when(ir.equal(ctx.launch.blocks[0] % ctx.launch.cluster, 0), program)
        loads += _loading(ctx, program, Threads(first, size), is_alone=size == added)
        first += size
    loads += tuple(dataclasses.replace(stmt) for stmt in body if isinstance(stmt, ir.ClusterBarrier))
    split = ir.If(
        ctx.warp < threads // ctx.lanes.width,
        (ir.Team(0, threads, (*main_opening, *work), main),),
        (ir.Team(threads, added, (*producer_opening, *loads), producer.role),),
    )
    whole: ir.Block = (split,)
    if any(isinstance(stmt, ir.Signal) and stmt.channel.remote for stmt in ir.walk(body)):
        # A block may signal another only once that has opened its channels, and only until it has ended.
        whole = (ir.ClusterBarrier(), split, ir.ClusterBarrier())
    whole = tuple(dataclasses.replace(stmt, span=ctx.launch.span) for stmt in whole)
    return dataclasses.replace(ctx.launch, body=(*_open_channels(ctx, body, ctx.thread), *whole))


def _loading(ctx: Context, loads: ir.Block, team: Threads, is_alone: bool) -> ir.Block:
    """An added role's program. Unless its threads copy together, the first runs it alone."""
    shared = dict.fromkeys(stmt.engine for stmt in ir.walk(loads) if engines.is_run_by_copiers(ctx, stmt.engine))
    if not shared:
        alone = _concrete(ctx, loads, Threads(team.first, 1))
        return (ir.If(ir.equal(ctx.thread, team.first), (ir.Team(team.first, 1, alone),)),)

    def by_first_thread(stmt: ir.Stmt) -> ir.Block | None:
        if isinstance(stmt, ir.Await | ir.Signal) and ctx.chip.engine(stmt.engine).one_thread:
            return ir.when(ir.equal(ctx.rank(team), 0), [stmt])
        return None

    # A thread stays until its copies have landed and arrived.
    closing = [step for engine in shared for step in (ir.Commit(engine), ir.Wait(engine, 0))]
    program = (*ir.rewrite(_concrete(ctx, loads, team), stmt=by_first_thread), *closing)
    return program if is_alone else (ir.If(ctx.warp < team.end // ctx.lanes.width, (ir.Team(*team, program),)),)


def _fence_copiers(ctx: Context, work: ir.Block, body: ir.Block) -> ir.Block:
    """Copiers do not wait for their copies, so those who do pass the fences that other engines need after them."""
    users = engines.users(body)

    def fence(wait: ir.Stmt) -> ir.Block | None:
        if not isinstance(wait, ir.Await) or not engines.is_run_by_copiers(ctx, wait.channel.sender):
            return None
        readers = [stmt.engine for tile in wait.buffers for stmt, _ in users.get(tile.storage, ())]
        rules = [ctx.chip.rule(wait.channel.sender, reader) for reader in readers]
        return (wait, *map(ir.Fence, dict.fromkeys(rule.fence for rule in rules if rule and rule.fence)))

    return ir.rewrite(work, stmt=fence)


def _open_channels(ctx: Context, body: ir.Block, thread: ir.Var) -> ir.Block:
    """Channels in memory are initialised by one thread, for which the whole block then waits."""
    declared = [channel for stmt in ir.walk(body) if isinstance(stmt, ir.Open) for channel in stmt.channels]
    awaited = [stmt.channel for stmt in ir.walk(body) if isinstance(stmt, ir.Await)]
    signalled = [stmt.channel for stmt in ir.walk(body) if isinstance(stmt, ir.Signal)]
    channels = tuple(channel for channel in dict.fromkeys([*declared, *awaited, *signalled]) if channel.state)
    if not channels:
        return ()
    span = ctx.launch.span
    barrier = ir.ClusterBarrier(span=span) if _must_open_together(ctx, channels) else ir.Barrier(span=span)
    return ir.If(ir.equal(thread, 0), (ir.Open(channels),), span=span), barrier


def _must_open_together(ctx: Context, channels: tuple[ir.Channel, ...]) -> bool:
    """Whether another block of an author's cluster may signal them. Foreign code that does has its author's barrier."""
    if ctx.written.cluster == 1 or not ctx.launch.by_hand:
        return False
    if any(channel.of_cluster for channel in channels) or not dataflow.contains(ctx.written.body, ir.ClusterBarrier):
        return True
    for stmt in ir.walk(ctx.written.body):
        match stmt:
            case ir.Signal(rank=ir.Expr()) | ir.Gemm(paired=True):
                return True
            case ir.Call(explicit.STORE_IN_BLOCK | explicit.SEND_TO_BLOCK):
                return True
            case explicit.Transfer() | ir.Copy() if stmt.multicast:
                return True
    return False


def project(ctx: Context, block: ir.Block, role: str) -> ir.Block:
    """The statements of `role`, with the control flow around them, every named value and the replayed variables."""
    return projection.project(block, lambda stmt: _is_for_every_role(stmt) or ctx.chip.engine(stmt.engine).role == role)


def _is_for_every_role(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Store):
        return stmt.buffer.storage.replayed and not stmt.engine
    if isinstance(stmt, ir.Advance):
        return not stmt.engine
    return isinstance(stmt, ir.Let | ir.Jump)


def _concrete(ctx: Context, body: ir.Block, team: Threads) -> ir.Block:
    """One role's program, in the hardware's own barriers and without the marks that only synchronisation reads."""
    barriers = _Barriers(ctx, body)
    each_warp_issues = any(buffer.per_warp for buffer in ir.buffers_in(body))

    def make_concrete(stmt: ir.Stmt, team: Threads) -> ir.Block | None:
        match stmt:
            case ir.Need() | ir.Drained() | ir.Open():
                return ()
            case ir.TeamBarrier(within_warps=True):
                return (ir.Call(ir.operations.SYNC_WARP, (ctx.lane_mask(0, ctx.lanes.width),)),)
            case ir.TeamBarrier():
                return barriers.among(team, stmt)
            case ir.Barrier(id=None):
                return barriers.among(ctx.everyone, stmt)
            case ir.Barrier(id=number, count=None) if ctx.launch.added_threads:
                # The author means the program's threads, and not the added ones.
                return (ir.Barrier(number, ir.as_expr(ctx.launch.threads)),)
            case ir.Commit(queue) | ir.Wait(queue) if ctx.chip.engine(queue).one_thread and not ctx.launch.by_hand:
                rank = ctx.rank(team) % ctx.lanes.width if each_warp_issues else ctx.rank(team)
                return ir.when(ir.equal(rank, 0), [stmt])
            case ir.If(condition) if ctx.launch.by_hand and _chooses_warps(ctx, condition):
                # The vendor's compiler keeps a role's addresses in uniform registers only if it sees whole warps.
                by_warp = ir.substitute(condition, {ctx.launch.thread: ctx.warp * ctx.lanes.width})
                return (dataclasses.replace(stmt, condition=ctx.prover.simplify(by_warp)),)
        return None

    return turn_rings(ctx, ctx.rewrite(body, make_concrete, team))


def _chooses_warps(ctx: Context, condition: ir.Expr) -> bool:
    """Whether the thread's index alone decides it, alike for all lanes of each warp."""
    launch, width = ctx.launch, ctx.lanes.width
    if ir.vars_in(condition) != {launch.thread} or launch.threads % width:
        return False
    holds = tables.evaluate(condition, {launch.thread: np.arange(launch.threads).reshape(-1, width)})
    return holds is not None and bool((holds == holds[:, :1]).all())


def turn_rings(ctx: Context, body: ir.Block) -> ir.Block:
    """Turns each `Advance` into arithmetic, and has the signals for buffers name their slot and phase."""
    phases: dict[ir.Ring, ir.Load] = {}
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Advance):
            ring = stmt.ring
            phases[ring] = ir.Buffer(f"{ring.name}_phase", (), ir.INT32, ir.LOCAL)[()]
            if ring.slots > 1:
                ctx.prover.learn_range(ring.slot, 0, ring.slots - 1)

    def count_slots(stmt: ir.Stmt) -> ir.Stmt | ir.Block | None:
        match stmt:
            case ir.Advance(ring):
                return _advance(ring, phases[ring])
            case ir.Await(channel, buffers=(first, *_)):
                parity = _parity(channel, first, phases[channel.ring])
                slot = slot_of(first) if first.ring is channel.ring else ir.ZERO
                return dataclasses.replace(stmt, slot=slot, phase=parity)
            case ir.Signal(channel, buffers=(first, *_)) if first.ring is channel.ring:
                return dataclasses.replace(stmt, slot=slot_of(first))
        return None

    return ir.rewrite(body, stmt=count_slots)


def _advance(ring: ir.Ring, phase: ir.Load) -> ir.Block:
    slot = ring.slot
    wraps = ir.equal(slot, ring.slots - 1)
    flip = ir.Store(phase.buffer, (), ir.select(wraps, phase ^ 1, phase))
    if not isinstance(slot, ir.Load):
        return (flip,)  # The ring has one slot.
    return flip, ir.Store(slot.buffer, (), ir.select(wraps, 0, slot + 1))


def _parity(channel: ir.Channel, buffer: ir.Buffer, phase: ir.Load) -> ir.Expr:
    """Of the phase that hands over this version of a buffer. A primed channel runs one phase behind its ring."""
    behind = -buffer.ahead if buffer.ring is channel.ring else 0
    is_of_last_lap = ir.cast(channel.ring.slot < behind, ir.INT32) if behind else ir.ZERO
    return phase ^ int(channel.primed) ^ is_of_last_lap


def slot_of(buffer: ir.Buffer) -> ir.Expr:
    """The slot of its ring that a buffer means now."""
    ring = buffer.ring
    if ring is None:
        return ir.ZERO
    ahead = buffer.ahead % ring.slots
    if not ahead:
        return ring.slot
    wraps_at = ring.slots - ahead
    return ir.select(ring.slot < wraps_at, ring.slot + ahead, ring.slot - wraps_at)


class _Barriers:
    """Numbers the teams' barriers, avoiding those that the author uses."""

    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        taken: list[tuple[float, float]] = []
        for stmt in ir.walk(body):
            match stmt:
                case ir.Barrier(ir.Expr() as number) | ir.Call(explicit.ARRIVE, (ir.Expr() as number, _)):
                    taken.append(ctx.prover.bounds(number))
        self.free = [n for n in range(1, ctx.lanes.barriers) if not any(low <= n <= high for low, high in taken)]
        # A block takes all of a core's barriers up to its highest, so that is low, unless foreign code may use it.
        self.free.sort(reverse=not dataflow.calls_foreign_code(body))
        self.numbers: dict[Threads, int] = {}

    def among(self, team: Threads, stmt: ir.Stmt) -> ir.Block:
        """The cheapest way for these threads to wait for one another."""
        width = self.ctx.lanes.width
        last = team.first + team.size - 1
        if team.size == 1:
            return ()
        if team == self.ctx.everyone:
            # Barrier 0 is the whole block's, and producers are past their only use of it.
            return (ir.Barrier(ir.ZERO, ir.as_expr(team.size)) if self.ctx.launch.added_threads else ir.Barrier(),)
        if team.first // width == last // width and self.ctx.chip.has(ir.operations.SYNC_WARP):
            return (ir.Call(ir.operations.SYNC_WARP, (self.ctx.lane_mask(team.first % width, team.size),)),)
        if not thread_groups.has_barrier(self.ctx, team) or not (team in self.numbers or self.free):
            raise UnsupportedError(
                f"threads {team.first} to {last} must wait for one another here, "
                f"and {self.ctx.chip.name} has no barrier for them",
                stmt.span,
                f"select whole warps of {width} threads, or move this statement out of the condition",
            )
        if team not in self.numbers:
            self.numbers[team] = self.free.pop()
        return (ir.Barrier(ir.as_expr(self.numbers[team]), ir.as_expr(team.size)),)
