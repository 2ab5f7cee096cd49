"""Orders the accesses of different agents, with channels.

It needs rings and addresses. Each buffer is held by one agent at a time (see `analysis/engines.py`). Wherever the
program passes from one agent's use to another's, the first signals and the second waits:

    for k in range(n):                 for k in range(n):
        copy(A[k], a)   # loader           await(a_free); copy(A[k], a); signal(a_ready)
        gemm(a, b, c)   # threads  ->      await(a_ready); gemm(a, b, c); signal(a_free)
        advance(stage)                     advance(stage)

A channel that hands a buffer back for the next iteration is *primed*: its first wait passes by itself. Every other
wait comes after its signal in program order, so no order of execution can deadlock.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import buffer_sizes, dataflow, engines, matrix_tiling
from tilelang_core.passes.common import versions
from tilelang_core.passes.context import Context
from tilelang_core.passes.synchronise import allocate

Resource = tuple[ir.Buffer, ...]
"""Buffers that pass from agent to agent together, on the same channels."""
_Uses = list[tuple[ir.Stmt, dataflow.Path]]

_SLOTS_TO_FREE_LATE = 3
"""Two are then held at once, and a third must be there to load into."""


class _Stretch(NamedTuple):
    """The statements of a block for which one agent holds the resource without a break."""

    agent: str
    positions: list[int]
    """They may lie just outside the block, for the agent that holds the resource before and after it."""


def hand_over(
    ctx: Context, body: ir.Block, leave_alone: Container[ir.Buffer] = (), only_within_roles: Container[ir.Buffer] = ()
) -> ir.Launch:
    """The author orders all uses of the buffers to `leave_alone`, and those by different roles of the others named."""
    allocation = ctx.launch.allocation
    for resource, role in _resources(ctx, body, leave_alone, only_within_roles):
        passing = _Passing(ctx, resource, role)
        body = passing.lend(body) if passing.is_lent(body) else passing.descend(body, in_loop=False)
        allocation = buffer_sizes.appended(ctx, allocation, passing.states)
    return dataclasses.replace(ctx.launch, body=body, allocation=allocation)


def _resources(
    ctx: Context, body: ir.Block, leave_alone: Container[ir.Buffer], only_within_roles: Container[ir.Buffer]
) -> list[tuple[Resource, str | None]]:
    """The buffers that several agents use, each with the role within which it is passed, if only one.

    Those filled side by side for the same users travel together.
    """
    users = engines.users(body)

    def is_contested(uses: _Uses) -> bool:
        return len({engines.agent_of(ctx, stmt.engine) for stmt, _ in uses}) > 1

    # With lanes, a buffer that a signalled engine uses has its bytes to itself.
    sharing = [] if ctx.chip.lanes else allocate.sharing_bytes(ctx)
    shares_bytes = {buffer for group in sharing for buffer in group}
    groups: dict[tuple[object, str | None], list[ir.Buffer]] = defaultdict(list)
    for buffer, all_uses in users.items():
        if buffer.replayed or buffer in shares_bytes or buffer in leave_alone:
            continue
        by_role: dict[str | None, _Uses] = defaultdict(list)
        for stmt, path in all_uses:
            by_role[ctx.chip.engine(stmt.engine).role if buffer in only_within_roles else None].append((stmt, path))
        for role, uses in by_role.items():
            if is_contested(uses) and buffer in ir.writes(stmt for stmt, _ in uses):
                groups[_journey(buffer, uses), role].append(buffer)

    resources = [(tuple(group), role) for (_, role), group in groups.items()]
    for group in sharing:
        if is_contested([use for buffer in group for use in users[buffer]]):
            resources.append((tuple(group), None))
    return resources


def _journey(buffer: ir.Buffer, uses: _Uses) -> object:
    """Equal for buffers that one engine copies into in one block, and that the same statements then use."""
    (first, first_path), *later = uses
    if not isinstance(first, ir.Copy):
        return buffer
    if first.src.buffer.memory == ir.FRAGMENT:
        # An operand that threads put beside an accumulator goes with that, unless the two take turns differently.
        reader, _ = later[-1]
        if not isinstance(reader, ir.Gemm) or len(later) > 1:
            return buffer
        return reader.c.buffer if reader.c.buffer.ring is buffer.ring else (reader, buffer.ring)
    stops: list[object] = []
    for stmt, path in later:
        # Another load into a ring's buffer is a statement of its own for each buffer, so its block stands for it.
        is_reload = buffer.ring is not None and stmt.engine == first.engine
        stops.append(_block_identity(path) if is_reload else stmt)
    return (first.engine, _block_identity(first_path), buffer.ring, *stops)


def _block_identity(path: dataflow.Path) -> int:
    block, _ = path[-1]
    return id(block)


class _Passing:
    """Adds the signals and waits of one resource."""

    def __init__(self, ctx: Context, resource: Resource, role: str | None) -> None:
        self.ctx = ctx
        self.resource = resource
        self.role = role
        """If given, the uses of other roles are passed over."""
        self.name = "_".join(buffer.name for buffer in resource)
        self.shared_ring = resource[0].ring if ctx.chip.lanes else None
        """The resource's ring, if several loops may go round it one after another."""
        self.shared_channels: dict[int, ir.Channel] = {}
        """Those of `shared_ring`, by the number of the hand-over. Each block that advances it uses the same."""
        self.states: list[ir.Buffer] = []
        """The memory of the channels that were made."""

    def is_used_by(self, stmt: ir.Stmt) -> bool:
        """By the statement itself, apart from those nested in it."""
        if self.role not in (None, self.ctx.chip.engine(stmt.engine).role):
            return False
        return any(access.region.buffer.storage in self.resource for access in ir.own_accesses(stmt))

    def is_in(self, block: Iterable[ir.Stmt]) -> bool:
        if self.role is not None:
            return any(map(self.is_used_by, ir.walk(block)))
        return not ir.touches(block).isdisjoint(self.resource)

    def agents(self, stmt: ir.Stmt) -> list[str]:
        """The agent of each use in the statement, at any depth, in program order."""
        if not self.is_in([stmt]):
            return []
        return [engines.agent_of(self.ctx, inner.engine) for inner in ir.walk([stmt]) if self.is_used_by(inner)]

    def is_lent(self, body: ir.Block) -> bool:
        """Whether the threads themselves load ahead into the ring, and so are busy with several slots at once."""
        writers = (stmt for stmt in ir.walk(body) if not ir.blocks_of(stmt) and self.resource[0] in ir.writes([stmt]))
        first = next(writers, None)
        return bool(self.shared_ring and first and engines.completion_of(self.ctx, first) == "counted")

    def lend(self, block: ir.Block) -> ir.Block:
        """The threads keep the ring, and hand over its current slot for just as long as another agent uses it."""
        main = engines.main_agent(self.ctx)
        result: list[ir.Stmt] = []
        for stmt in block:
            agents = set(self.agents(stmt))
            if agents <= {main}:
                result.append(stmt)
            else:
                result += [ir.map_blocks(stmt, self.lend)] if main in agents else self.pass_along((stmt,), home=main)
        return tuple(result)

    def descend(self, block: ir.Block, in_loop: bool) -> ir.Block:
        """Goes down to the blocks along which the resource is passed, and adds the signals there."""
        if self.is_passed_along(block):
            return self.pass_along(block, in_loop=in_loop)
        result: list[ir.Stmt] = []
        for stmt in block:
            if self.is_in([stmt]):
                result += self.free_late(self.descend_into(stmt, in_loop or isinstance(stmt, dataflow.Loop)))
            else:
                result.append(stmt)
        return tuple(result)

    def descend_into(self, stmt: ir.Stmt, in_loop: bool) -> ir.Stmt:
        return ir.map_blocks(stmt, lambda block: self.descend(block, in_loop) if self.is_in(block) else block)

    def is_passed_along(self, block: ir.Block) -> bool:
        """Whether the block advances the shared ring or, without one, is the smallest that holds all uses."""
        if self.shared_ring:
            return any(isinstance(stmt, ir.Advance) and stmt.ring is self.shared_ring for stmt in block)
        first, *others = (stmt for stmt in block if self.is_in([stmt]))
        arms = [arm for arm in ir.blocks_of(first) if self.is_in(arm)]
        return bool(others) or len(arms) != 1 or self.is_used_by(first)

    def pass_along(self, block: ir.Block, in_loop: bool = False, home: str | None = None) -> ir.Block:
        """Hands the resource from each stretch of `block` to the next.

        With `in_loop`, the last hands it back to the first. With a `home`, that agent holds it before and after.
        """
        holders = self.holders(block)
        if not holders:
            return block
        statements = list(block)
        for position, agent in holders.items():
            if len(set(self.agents(block[position]))) > 1:
                statements[position] = ir.map_blocks(block[position], functools.partial(self.pass_along, home=agent))
        if home:
            holders = {min(holders) - 1: home, **holders, max(holders) + 1: home}
        stretches = [_Stretch(agent, list(run)) for agent, run in itertools.groupby(holders, key=holders.__getitem__)]
        handovers = list(itertools.pairwise(stretches))
        if in_loop and stretches[0].agent != stretches[-1].agent:
            handovers.append((stretches[-1], stretches[0]))

        # A resource without a ring gets one of a single slot, which only counts its channels' phases.
        # So do the hand-overs within one step of a shared ring.
        is_within_step = bool(home and self.shared_ring)
        given_ring = None if is_within_step else self.resource[0].ring
        ring = given_ring or ir.Ring(self.name, 1)
        channels = self.shared_channels if self.shared_ring and given_ring else {}
        before: dict[int, ir.Block] = defaultdict(tuple)
        after: dict[int, ir.Block] = defaultdict(tuple)
        for number, (sender, receiver) in enumerate(handovers):
            if receiver is not stretches[0] and self.comes_straight_back(block, sender, receiver):
                continue
            if number not in channels:
                channels[number] = self.new_channel(ring, sender.agent, receiver.agent, primed=receiver is stretches[0])
            signal = ir.Signal(channels[number], self.resource, self.bytes_sent(block, sender), engine=sender.agent)
            if engines.is_run_by_copiers(self.ctx, sender.agent):
                signal = dataclasses.replace(signal, bytes=0, after=sender.agent)
            wait = ir.Await(channels[number], buffers=self.resource, engine=receiver.agent)
            last_use = sender.positions[-1]
            first_use = receiver.positions[0]
            after[last_use] += ir.located([signal], block[max(last_use, 0)])
            before[first_use] += ir.located([wait], block[min(first_use, len(block) - 1)])

        if not given_ring:
            # A jump that follows the last use must not skip it.
            end = next((at for at in dataflow.exits(block) if at > max(holders) - bool(home)), len(block))
            before[end] += (ir.Advance(ring),)

        result = list(after[-1])
        for position, stmt in enumerate(statements):
            result += [*before[position], stmt, *after[position]]
        result += before[len(block)]
        return tuple(result)

    def holders(self, block: ir.Block) -> dict[int, str]:
        """By the position of each statement that uses the resource: who holds it as that begins and ends."""
        holders: dict[int, str] = {}
        previous: int | None = None
        for position, stmt in enumerate(block):
            agents = self.agents(stmt)
            if not agents:
                continue
            holders[position] = agents[0]
            # A result stays with the engine that makes it until it is needed, so that nobody waits for it sooner.
            if self.ctx.chip.lanes and self.is_product(stmt, agents[-1]):
                holders[position] = agents[-1]
            # A copy that reports its bytes needs its signal beside it, and not in a loop or branch that follows.
            if self.ctx.chip.signals.counts_bytes and previous is not None and len(set(agents)) > 1:
                continues_copy = isinstance(block[previous], ir.Copy) and holders[previous] == agents[0]
                if continues_copy and agents[0] != engines.main_agent(self.ctx):
                    holders[position] = engines.main_agent(self.ctx)
            previous = position
        return holders

    def comes_straight_back(self, block: ir.Block, sender: _Stretch, receiver: _Stretch) -> bool:
        """Whether the threads would hand it to a loop that surely runs, and that first hands it back to them."""
        position, ctx = receiver.positions[0], self.ctx
        loop = block[position] if position < len(block) else None
        if not isinstance(loop, ir.For) or sender.agent != engines.main_agent(ctx) or self.resource[0].ring:
            return False
        surely_runs = ctx.prover.bounds(loop.extent)[0] >= 1 and not dataflow.exits(loop.body)
        return surely_runs and next(iter(self.holders(loop.body).values()), None) == sender.agent

    def is_product(self, stmt: ir.Stmt, agent: str) -> bool:
        """Whether the agent accumulates into the resource anywhere in the statement."""
        gemms = (inner for inner in ir.walk([stmt]) if isinstance(inner, ir.Gemm) and inner.engine == agent)
        return any(gemm.c.buffer.storage in self.resource for gemm in gemms)

    def new_channel(self, ring: ir.Ring, sender: str, receiver: str, primed: bool) -> ir.Channel:
        chip = self.ctx.chip
        name = f"{self.name}_{'free' if primed else 'ready'}"
        arrivals = 1
        if chip.producer and engines.is_run_by_copiers(self.ctx, sender):
            arrivals = chip.producer.copiers
        elif chip.lanes is not None and not chip.engine(sender).one_thread:
            arrivals = self.ctx.launch.threads // chip.lanes.width  # each warp signals for itself
        state = None
        if chip.signals.memory:
            state = ir.Buffer(name, ir.as_exprs([ring.slots]), ir.UINT64, chip.signals.memory)
            self.states.append(state)
        return ir.Channel(name, ring, sender, receiver, arrivals, primed, state)

    def bytes_sent(self, block: ir.Block, stretch: _Stretch) -> int:
        """What the stretch's copies deliver, on a chip whose channels count that."""
        if not self.ctx.chip.signals.counts_bytes:
            return 0
        total = 0
        for position, stmt in enumerate(block):
            if position not in stretch.positions or not self.is_used_by(stmt):
                continue
            if isinstance(stmt, ir.Copy) and stmt.engine == stretch.agent:
                (elements,) = ir.as_ints([ir.product(stmt.dst.extents)])
                total += elements * stmt.dst.buffer.dtype.bits // 8
        return total

    def free_late(self, loop: ir.Stmt) -> ir.Block:
        """Frees a slot one iteration late, where waiting for its asynchronous reader would leave that engine idle.

        Each iteration but the first then frees the previous slot, and one more signal follows the loop.
        """
        if not isinstance(loop, ir.For) or self.resource[0].versions < _SLOTS_TO_FREE_LATE or ir.loads_in(loop.extent):
            return (loop,)
        if dataflow.leaves_early(loop.body):
            return (loop,)
        for reader, signal in itertools.pairwise(loop.body):
            if not isinstance(signal, ir.Signal) or signal.buffers != self.resource or not signal.channel.primed:
                continue
            if not _runs_into_next_iteration(self.ctx, loop, reader):
                continue
            previous = tuple(versions.version(buffer, -1) for buffer in self.resource)
            late = dataclasses.replace(signal, buffers=previous, when=loop.var > 0)
            last = dataclasses.replace(late, when=ir.TRUE)
            runs = ir.TRUE if self.ctx.prover.bounds(loop.extent)[0] > 0 else loop.extent > 0
            return ir.located(ir.when(runs, (ir.replace_statements(loop, {signal: late}), last)), loop)
        return (loop,)


def _runs_into_next_iteration(ctx: Context, loop: ir.For, stmt: ir.Stmt) -> bool:
    """Whether an engine may still be at work on the statement when threads have finished its iteration."""
    if engines.completion_of(ctx, stmt) != "counted":
        return False
    if isinstance(stmt, ir.Gemm) and matrix_tiling.sums_in_parts(ctx, matrix_tiling.instruction_of(ctx, stmt), stmt):
        return False  # threads wait for each part, to add it up
    fragments = {buffer for buffer in ir.touches([stmt]) if buffer.memory == ir.FRAGMENT}
    return fragments.isdisjoint(ir.touches(other for other in loop.body if other is not stmt))
