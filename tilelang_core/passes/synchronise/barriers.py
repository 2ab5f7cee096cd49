"""Inserts the waits, fences and barriers that order one agent's accesses.

It needs addresses, since buffers that share bytes conflict, and signals, which order the accesses of different agents.
It follows the control flow, carrying along the accesses that are still open (`hazards.py`), and inserts each step as
late as possible, just before the first access that conflicts:

    copy(A, a)                    copy(A, a); commit
    fill(c, 0)           ->       fill(c, 0)
    gemm(a, b, c)                 wait(0); barrier
                                  gemm(a, b, c)

Where only some threads would reach a barrier, `lockstep.py` then brings the others along.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from tilelang_core import ir
from tilelang_core.analysis import dataflow, engines
from tilelang_core.analysis.footprints import Footprint, Footprints
from tilelang_core.analysis.polls import find_polls
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.passes.context import Context
from tilelang_core.passes.synchronise.commit_groups import add_commits
from tilelang_core.passes.synchronise.hazards import Hazards, State, busy_engines, merge

Ordered = tuple[ir.Block, State]
"""Some statements with their synchronisation, and the state after them."""


def synchronise(ctx: Context, body: ir.Block) -> ir.Block:
    body = add_commits(ctx, body)
    body, state = Synchroniser(ctx, body).block(body, {}, ctx.everyone)
    to_drain = [name for name in busy_engines(state) if ctx.chip.engine(name).drain]
    return (*body, *(ir.Wait(name, 0, span=ctx.launch.span) for name in to_drain))


class Synchroniser:
    """Each method for a statement takes the state before it and the threads that reach it."""

    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        self.main = engines.main_agent(ctx)
        self.footprints = Footprints(ctx, body)
        self.hazards = Hazards(ctx, body, self.footprints)
        self.uniformity = ctx.uniformity(body)
        self.read_by_threads = read_by_threads(body)
        self.diverged = False
        """Whether the current statement is under a branch or loop on which the team's threads disagree."""
        self.jumps: list[State] = []
        """The state at each jump out of the current loop's body."""
        self.iterated: dict[object, Ordered] = {}

    # What statements touch.

    def accesses(self, stmt: ir.Stmt, team: Threads) -> list[Footprint]:
        """A statement's footprints, with a thread's own accesses to the tensors that are ordered as tiles are."""
        found = self.footprints.of(stmt, team)
        contended = self.ctx.launch.contended
        if not contended or isinstance(stmt, ir.Collective | ir.Step):
            return found
        engine = self.ctx.chip.engine(stmt.engine).name
        own = dict.fromkeys((region.buffer.storage, writes) for region, writes in ir.own_accesses(stmt))
        ordered = [(buffer, writes) for buffer, writes in own if buffer.original in contended]
        return found + [Footprint(buffer, writes, engine, stmt=stmt) for buffer, writes in ordered]

    def all_accesses(self, block: Iterable[ir.Stmt], team: Threads) -> list[Footprint]:
        """Those of a block, at any depth."""
        found: list[Footprint] = []
        counted: set[ir.Stmt] = set()
        for stmt, threads in self.ctx.walk(tuple(block), team):
            if stmt in counted:
                continue
            found += self.accesses(stmt, threads)
            if isinstance(stmt, ir.Parallel | ir.Step):
                counted.update(ir.walk(stmt.body))
        return found

    def fragment_accesses(self, block: Iterable[ir.Stmt], team: Threads) -> list[Footprint]:
        return [access for access in self.all_accesses(block, team) if access.buffer.memory == ir.FRAGMENT]

    def order(self, accesses: Sequence[Footprint], state: State) -> Ordered:
        return self.hazards.order(accesses, state, diverged=self.diverged)

    # Straight-line code.

    def block(self, block: Iterable[ir.Stmt], state: State, team: Threads) -> Ordered:
        """A signal that frees a buffer is held back until its reader has been waited for anyway, or must be."""
        result: list[ir.Stmt] = []
        held: list[ir.Signal] = []
        for stmt in block:
            if isinstance(stmt, ir.Signal) and stmt.channel.primed:
                held.append(stmt)
                signals, state = self.release(held, state, may_wait=False)
                result += signals
                continue
            if held and not isinstance(stmt, ir.Commit):
                # The statement's own waits come first, since they may be all that the signals need.
                steps, state = self.order(self.fragment_accesses([stmt], team), state)
                is_last_chance = dataflow.contains([stmt], ir.Advance | ir.Jump | ir.While | ir.Barrier)
                signals, state = self.release(held, state, may_wait=is_last_chance)
                result += [*ir.located(steps, stmt), *signals]
            statements, state = self.statement(stmt, state, team)
            result += ir.located(statements, stmt)
        signals, state = self.release(held, state, may_wait=True)
        return (*result, *signals), state

    def release(self, held: list[ir.Signal], state: State, may_wait: bool) -> Ordered:
        """Sends the signals that need no wait, or all if `may_wait`, and takes them out of `held`."""
        result: list[ir.Stmt] = []
        for signal in list(held):
            statements, state_if_sent = self.signal(signal, state)
            if may_wait or not dataflow.contains(statements, ir.Wait):
                result += ir.located(statements, signal)
                held.remove(signal)
                state = state_if_sent
        return tuple(result), state

    def statement(self, stmt: ir.Stmt, state: State, team: Threads) -> Ordered:
        hazards = self.hazards
        match stmt:
            case ir.Barrier() if team != self.ctx.everyone or stmt.id is not None:
                # The author may be handing data to other threads, whose uses this pass does not follow.
                steps, state = hazards.finish(state)
                if stmt.count is None or ir.as_int(stmt.count) == team.size:
                    state = hazards.after([stmt], state)
                return (*steps, stmt), state
            case ir.Advance() if engines.agent_of(self.ctx, stmt.engine) != self.main:
                return (stmt,), state  # another role counts its own way round the ring
            case ir.Commit() | ir.Barrier() | ir.TeamBarrier() | ir.Advance() | ir.Drained() | ir.Await():
                return (stmt,), hazards.after([stmt], state)
            case ir.Call(ir.operations.SYNC_GRID) if team == self.ctx.everyone:
                return (stmt,), hazards.after([ir.Barrier()], state)
            case ir.ClusterBarrier(arrives=True, waits=True, publishes=True) if team == self.ctx.everyone:
                return (stmt,), hazards.after([ir.Barrier()], state)
            case ir.Signal():
                return self.signal(stmt, state)
            case ir.Jump(kind):
                steps, state = hazards.finish(state) if kind == "return" else ((), state)
                self.jumps.append(state)
                return (*steps, stmt), state
            case ir.Team():
                return self.team(stmt, state, team)
            case ir.If() | ir.For() | ir.While():
                return self.control(stmt, state, team)
        accesses = self.accesses(stmt, team)
        steps, state = self.order(accesses, state)
        if not isinstance(stmt, ir.Need):
            state = hazards.record(accesses, state)
        return (*steps, stmt), state

    def signal(self, signal: ir.Signal, state: State) -> Ordered:
        """Each warp signals for itself, so its work must be finished and fenced, but needs no barrier."""
        channel = signal.channel
        # The receiver may do anything with the buffers, so they count as written by it.
        given = [Footprint(buffer.storage, True, channel.receiver, ahead=buffer.ahead) for buffer in signal.buffers]
        steps, state = self.hazards.order(given, state, signaller=channel.sender)

        # A signal can overtake loads that are still under way, and the receiver would overwrite what they read.
        is_read = channel.sender == self.main and any(access.buffer in self.read_by_threads for access in given)
        if is_read and self.ctx.chip.lanes and not dataflow.contains(steps, ir.Fence):
            rule = self.ctx.chip.rule(self.main, channel.receiver)
            if rule and rule.fence:
                steps = (*steps, ir.Fence(rule.fence))

        still_open = {}
        for access, progress in state.items():
            if not any(self.footprints.conflict(access, each) for each in given):
                still_open[access] = progress
        return (*steps, signal), still_open

    def team(self, stmt: ir.Team, state: State, outer: Threads) -> Ordered:
        """A team starts with nothing open (see `control`), and finishes its work before it rejoins the others."""
        body, left = self.block(stmt.body, {}, Threads(stmt.first, stmt.count))
        steps, _ = self.hazards.finish(left)
        shared = [access for access in self.all_accesses([stmt], outer) if not access.is_private]
        done = {access: self.hazards.just_finished(access) for access in shared}
        return (dataclasses.replace(stmt, body=(*body, *steps)),), merge(state, done)

    # Branches and loops.

    def control(self, stmt: ir.If | ir.For | ir.While, state: State, team: Threads) -> Ordered:
        splits_team = any(isinstance(inner, ir.Team) for block in ir.blocks_of(stmt) for inner in block)
        if isinstance(stmt, ir.If) and splits_team and self.arms_conflict(stmt, team):
            return self.block(_arm_by_arm(stmt), state, team)
        diverges = not splits_team and self.diverges(stmt)

        own = self.accesses(stmt, team)
        if splits_team or diverges:
            # The threads part here, so this is the last place where they can all meet.
            steps, state = self.order(self.all_accesses([stmt], team), state)
        elif isinstance(stmt, ir.If):
            steps, state = self.order([*own, *self.fragment_accesses([stmt], team)], state)
        else:
            steps, state = self.order(own, state)
        state = self.hazards.record(own, state)

        was_diverged = self.diverged
        self.diverged = was_diverged or diverges
        if isinstance(stmt, ir.If):
            result, state = self.branch(stmt, state, team, diverges)
        else:
            result, state = self.loop(stmt, state, team)
        self.diverged = was_diverged
        return (*steps, *result), state

    def diverges(self, stmt: ir.If | ir.For | ir.While) -> bool:
        """Whether the team's threads may take different ways through it."""
        if dataflow.contains([stmt], ir.Collective | ir.Step | ir.Barrier | ir.TeamBarrier):
            return False  # earlier passes have seen to it that all threads reach these
        deciders: list[ir.Stmt] = [stmt]
        if not isinstance(stmt, ir.If):
            for inner in ir.walk(stmt.body):
                if ir.blocks_of(inner) and dataflow.leaves_early((inner,)):
                    deciders.append(inner)
        return not all(self.uniformity.agrees(each, each) for each in deciders)

    def arms_conflict(self, branch: ir.If, team: Threads) -> bool:
        """Whether the teams of the two arms share bytes, and the author has done nothing to order them."""
        for stmt in ir.walk([branch]):
            if isinstance(stmt, ir.Barrier) or (isinstance(stmt, ir.While) and find_polls((stmt,))):
                return False
        if not self.ctx.options.barriers:
            return False
        for one, other in itertools.product(*(self.all_accesses(arm, team) for arm in ir.blocks_of(branch))):
            if not one.buffer.memory == other.buffer.memory == ir.SHARED or not self.footprints.conflict(one, other):
                continue
            if self.footprints.between_threads(one, other) and not self.hazards.keep_apart(one, other):
                return True
        return False

    def branch(self, branch: ir.If, entry: State, team: Threads, diverges: bool) -> Ordered:
        then, after_then = self.block(branch.then, entry, team)
        # If it diverges, other threads take the `else` meanwhile, and it comes second.
        before_else = merge(entry, after_then) if diverges else entry
        otherwise, after_else = self.block(branch.otherwise, before_else, team)
        then, after_then = self.settle(then, entry, after_then)
        otherwise, after_else = self.settle(otherwise, entry, after_else)
        return (dataclasses.replace(branch, then=then, otherwise=otherwise),), merge(after_then, after_else)

    def settle(self, body: ir.Block, entry: State, state: State) -> Ordered:
        """Ends what `body` began on registers. Where paths join, compilers copy registers, which must be at rest."""
        if not body:
            return body, state
        begun = [access.engine for access in state if access.buffer.memory == ir.FRAGMENT and access not in entry]
        steps = ir.located(self.hazards.waits(dict.fromkeys(begun, 0), state), body[-1])
        return (*body, *steps), self.hazards.after(steps, state)

    def loop(self, loop: ir.For | ir.While, entry: State, team: Threads) -> Ordered:
        """What only the first iteration would need goes before the loop."""
        body, left = self.iterate(loop, entry, team)
        steps: ir.Block = ()
        if entry and _sync_count(body) > _sync_count(self.iterate(loop, {}, team)[0]):
            # The loads into a ring are meant to be still under way.
            accesses = [access for access in self.all_accesses(loop.body, team) if not access.buffer.storage.ring]
            steps, entry = self.order(accesses, entry)
            entry = self.hazards.record(self.accesses(loop, team), entry)
            body, left = self.iterate(loop, entry, team)
        result: ir.Block = (dataclasses.replace(loop, body=body),)
        if isinstance(loop, ir.For) and self.ctx.prover.bounds(loop.extent)[0] > 0:
            return (*steps, *result), left

        # The loop may not run at all, so two paths join behind it.
        result, left = self.settle(result, entry, left)
        if len(result) > 1 and isinstance(loop, ir.For):
            result = ir.when(loop.extent > 0, result)
        return (*steps, *result), merge(entry, left)

    def iterate(self, loop: ir.For | ir.While, entry: State, team: Threads) -> Ordered:
        """`fixed_point`, remembered, since each enclosing loop comes here several times."""
        key = (loop, self.diverged, *((access, access.stmt, progress) for access, progress in entry.items()))
        if key not in self.iterated:
            self.iterated[key] = self.fixed_point(loop, entry, team)
        return self.iterated[key]

    def fixed_point(self, loop: ir.For | ir.While, entry: State, team: Threads) -> Ordered:
        """The loop's body, synchronised for all that is open on entry and all that an iteration leaves open."""
        outer_jumps = self.jumps
        while True:
            self.jumps = []
            body, left = self.block(loop.body, entry, team)
            steps, left = self.end_of_iteration(loop, left, team)
            for state in self.jumps:
                left = merge(left, state)
            merged = merge(entry, left)
            if merged == entry:
                self.jumps = outer_jumps
                return (*body, *ir.located(steps, loop)), left
            entry = merged

    def end_of_iteration(self, loop: ir.For | ir.While, state: State, team: Threads) -> Ordered:
        if isinstance(loop, ir.While):
            condition = self.accesses(loop, team)  # it is read again
            steps, state = self.order(condition, state)
            return steps, self.hazards.record(condition, state)
        is_unsignalled = self.ctx.chip.lanes and not (self.ctx.launch.by_hand or dataflow.contains(loop.body, ir.Await))
        if ir.as_int(loop.extent) is None and (is_unsignalled or dataflow.contains(loop.body, ir.Need)):
            # Compilers copy registers that threads update round such a loop, so those must be at rest by its end.
            by_threads = [access for access in self.fragment_accesses(loop.body, team) if access.engine == self.main]
            return self.order(by_threads, state)
        return (), state


def read_by_threads(body: ir.Block) -> set[ir.Buffer]:
    """The buffers that threads load from themselves, rather than have an engine read."""
    statements = list(ir.walk(body))
    instructions = [stmt for stmt in statements if isinstance(stmt, ir.Gemm | ir.Call) and not stmt.engine]
    return {load.buffer.storage for load in ir.loads_in(*statements)} | ir.reads(instructions)


def _arm_by_arm(branch: ir.If) -> ir.Block:
    """Two branches in a row, so that a barrier can go between them."""
    result: list[ir.Stmt] = []
    holds = branch.condition
    if ir.loads_in(holds):  # the first arm may change what it reads
        holds = ir.Var("holds", ir.BOOL)
        result.append(ir.Let(holds, branch.condition))
    result += [ir.If(holds, branch.then), ir.If(ir.negate(holds), branch.otherwise)]
    return ir.located(result, branch)


def _sync_count(block: ir.Block) -> int:
    return sum(isinstance(stmt, ir.TeamBarrier | ir.Wait | ir.Fence) for stmt in ir.walk(block))
