"""Inserts what a kernel that is ordered by hand still needs: the waits, fences and barriers within each role.

The author orders the roles, and waits for the work that they start. The rest is as in `barriers.py`, but:

- The compiler's own work is finished and fenced before anything that may tell another thread to go on.
- The author's work is ordered after what came before it, and counts as just finished at each of the author's waits.
- Roles that use channels get no barrier between them.

    gemm(a, b, c)                       gemm(a, b, c); commit
    copy(c, out)               ->       wait(0); copy(c, out)
    signal(ready)                       fence; signal(ready)
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.footprints import Footprint
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context
from tilelang_core.passes.synchronise.barriers import Ordered, Synchroniser
from tilelang_core.passes.synchronise.commit_groups import add_commits
from tilelang_core.passes.synchronise.hazards import State, merge


def synchronise_roles(ctx: Context, body: ir.Block) -> ir.Block:
    body = add_commits(ctx, _fence_after_awaits(ctx, body))
    body, _ = _RoleSynchroniser(ctx, body).block(body, {}, ctx.everyone)
    # An engine may still be reading shared memory, which goes to another block when this one ends.
    engines = dict.fromkeys(stmt.engine for stmt in ir.walk(body) if ctx.chip.engine(stmt.engine).drain)
    drain = tuple(ir.Wait(engine, 0, span=ctx.launch.span) for engine in engines)
    body = ir.rewrite(body, stmt=lambda stmt: (*ir.clone(drain), stmt) if _returns(stmt) else None)
    return (*body, *drain)


def _returns(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Jump) and stmt.kind == "return"


def _fence_after_awaits(ctx: Context, body: ir.Block) -> ir.Block:
    """A thread that signals once its copies land cannot fence them, so those who wait for it do."""
    in_use = {stmt.engine for stmt in ir.walk(body)}
    fences: dict[ir.Channel, str] = {}
    for signal in ir.walk(body):
        for rule in ctx.chip.sync_rules if isinstance(signal, ir.Signal) else ():
            if isinstance(signal, ir.Signal) and rule.first == signal.after and rule.then in in_use and rule.fence:
                fences[signal.channel] = rule.fence

    def fence(stmt: ir.Stmt) -> ir.Block | None:
        return (stmt, ir.Fence(fences[stmt.channel])) if isinstance(stmt, ir.Await) and stmt.channel in fences else None

    return ir.rewrite(body, stmt=fence)


def _may_tell_others(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call):
        return not stmt.operation.pure and stmt.operation not in (*explicit.HINTS, ir.operations.ASSUME)
    if isinstance(stmt, ir.Atomic):
        return stmt.op != "load" and (stmt.order != "relaxed" or stmt.result is not None)
    return isinstance(stmt, ir.Signal | ir.Barrier | ir.TeamBarrier | ir.ClusterBarrier)


def _is_foreign(stmt: ir.Stmt | None) -> bool:
    return isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN


def _channels_unconcerned_with_stores(ctx: Context, body: ir.Block) -> dict[ir.Stmt | None, set[ir.Channel]]:
    """A role's store of a result from a tile of its own need not hold up its signals to those who only load for it."""
    steps = [(stmt, team) for stmt, team in ctx.walk(body) if not ir.blocks_of(stmt)]
    tellers = [stmt for stmt, _ in steps if _may_tell_others(stmt)]
    if ctx.launch.cluster > 1 or any(isinstance(stmt, ir.Atomic) or _is_foreign(stmt) for stmt in tellers):
        return {}
    users: dict[ir.Buffer, set[Threads]] = defaultdict(set)
    waiters: dict[ir.Channel, set[Threads]] = defaultdict(set)
    for stmt, team in steps:
        for buffer in ir.touches([stmt]):
            users[buffer].add(team)
        if isinstance(stmt, ir.Await):
            waiters[stmt.channel].add(team)

    def meet(some: Iterable[Threads], others: Iterable[Threads]) -> bool:
        return any(one.first < other.end and other.first < one.end for one in some for other in others)

    found: dict[ir.Stmt | None, set[ir.Channel]] = {}
    read = ir.reads(body)
    for store, role in steps:
        if isinstance(store, ir.Copy) and store.dst.buffer.memory == ir.GLOBAL and store.dst.buffer.storage not in read:
            tile, tensor = store.src.buffer.storage, store.dst.buffer.storage
            sharers = {team for each in users if ctx.launch.allocation.overlap(each, tile) for team in users[each]}
            if sharers == {role}:
                found[store] = {channel for channel, teams in waiters.items() if not meet(teams, users[tensor])}
    return found


def _splits_team(stmt: ir.Stmt) -> bool:
    return any(isinstance(inner, ir.Team) for block in ir.blocks_of(stmt) for inner in block)


def _only_team(stmt: ir.Stmt) -> Threads | None:
    """The threads of a branch that has nothing for any others."""
    match stmt:
        case ir.If(_, (ir.Team(first, count),), ()) if not ir.loads_in(stmt.condition):
            return Threads(first, count)
    return None


class _RoleSynchroniser(Synchroniser):
    def __init__(self, ctx: Context, body: ir.Block) -> None:
        super().__init__(ctx, body)
        self.started = [(stmt, team) for stmt, team in ctx.walk(body) if explicit.is_awaited_by_author(stmt)]
        self.paths = dict(dataflow.paths(body))
        self.unconcerned = _channels_unconcerned_with_stores(ctx, body)
        self.left_by_roles: State = {}
        """What earlier roles left open, at a branch into roles."""

    def accesses(self, stmt: ir.Stmt, team: Threads) -> list[Footprint]:
        found = super().accesses(stmt, team)
        if isinstance(stmt, ir.Copy):
            return [each for each in found if each.buffer.memory != ir.LOCAL]  # Its corner is read as it starts.
        # The registers of the author's products are the author's to wait for.
        return [each for each in found if not each.is_private] if explicit.is_awaited_by_author(stmt) else found

    def statement(self, stmt: ir.Stmt, state: State, team: Threads) -> Ordered:
        hazards = self.hazards
        if explicit.is_awaited_by_author(stmt):
            steps, state = self.order(self.accesses(stmt, team), state)
            return (*steps, stmt), state
        match stmt:
            case ir.Fence():
                steps = tuple(hazards.waits(dict.fromkeys(self.unfinished_writers(state), 0), state))
                return (*steps, stmt), hazards.after([*steps, stmt], state)
            case ir.Wait():
                return (stmt,), merge(hazards.after([stmt], state), self.awaited(stmt, team))
            case ir.Parallel() | ir.Step() if any(map(explicit.is_awaited_by_author, ir.walk(stmt.body))):
                return self.loop_of_fetches(stmt, state, team)
        steps = ()
        if any(map(_may_tell_others, ir.walk([stmt]) if isinstance(stmt, ir.Parallel) else [stmt])):
            steps, state = self.finish_before(stmt, state)
        if isinstance(stmt, ir.Signal):
            return (*steps, stmt), state
        if isinstance(stmt, ir.ClusterBarrier):
            return (*steps, stmt), hazards.after([ir.Barrier()] if stmt.arrives and stmt.waits else [], state)
        statements, state = super().statement(stmt, state, team)
        return (*steps, *statements), state

    def finish_before(self, stmt: ir.Stmt, state: State) -> Ordered:
        """Finishes the work of which `stmt` may tell others."""
        tellers = list(filter(_may_tell_others, ir.walk([stmt])))

        def is_told(work: ir.Stmt | None) -> bool:
            if _is_foreign(work):  # Between two calls of foreign code, the fences are the author's to place.
                return not all(map(_is_foreign, tellers))
            unconcerned = self.unconcerned.get(work, ())
            return not all(isinstance(each, ir.Signal) and each.channel in unconcerned for each in tellers)

        steps, _ = self.hazards.finish({access: progress for access, progress in state.items() if is_told(access.stmt)})
        return steps, self.hazards.after(steps, state)

    def loop_of_fetches(self, loop: ir.Stmt, state: State, team: Threads) -> Ordered:
        accesses = self.accesses(loop, team)
        steps, state = self.order(accesses, state)
        stored = ir.writes(stmt for stmt in ir.walk([loop]) if isinstance(stmt, ir.Store | ir.Atomic))
        at_once = [each for each in accesses if not each.writes or each.buffer.storage in stored]
        return (*steps, loop), self.hazards.record(at_once, state)

    def unfinished_writers(self, state: State) -> list[str]:
        """The engines of the compiler's own copies into shared memory, which an author's fence must follow."""
        unfinished = (access for access, progress in state.items() if not progress.finished)
        return [access.engine for access in unfinished if access.writes and access.buffer.memory == ir.SHARED]

    def awaited(self, wait: ir.Wait, team: Threads) -> State:
        """The author's work that a wait may have finished. Other threads do not know that yet."""
        done: State = {}
        for stmt, threads in self.started:
            if stmt.engine == wait.queue and threads.first < team.end and team.first < threads.end:
                for access in self.accesses(stmt, threads):
                    if access.buffer.memory == ir.SHARED or wait.until_stored:
                        done[access] = self.hazards.just_finished(access)
        return done

    def control(self, stmt: ir.If | ir.For | ir.While, state: State, team: Threads) -> Ordered:
        splits_team = _splits_team(stmt)
        if not (splits_team or self.diverges(stmt)):
            return super().control(stmt, state, team)
        # One thread may go on to speak for all, and each can finish only its own work.
        steps: ir.Block = ()
        if any(map(_may_tell_others, ir.walk([stmt]))):
            steps, state = self.finish_before(stmt, state)
        of_roles: State = {}
        if splits_team and explicit.shakes_hands([stmt]):
            of_roles = {access: progress for access, progress in state.items() if access.role}
            state = {access: progress for access, progress in state.items() if not access.role}
            # Once roles wait for one another, a barrier for all of them may never be reached.
            meeting, state = self.order(self.all_accesses(self.roles_after(stmt), team), state)
            steps += meeting
        elif role := _only_team(stmt):
            # Other roles may be at work, or yet to start, so what this one left open is for it alone to order.
            of_roles = {access: progress for access, progress in state.items() if access.role == role}
            state = {access: progress for access, progress in state.items() if access not in of_roles}
        outer, self.left_by_roles = self.left_by_roles, of_roles
        statements, state = super().control(stmt, state, team)
        self.left_by_roles = outer
        return (*steps, *statements), merge(state, of_roles)

    def branch(self, branch: ir.If, entry: State, team: Threads, diverges: bool) -> Ordered:
        """An arm that waits for the other is a role, even where its threads are not one range."""
        then, otherwise = ir.blocks_of(branch)
        are_roles = explicit.waits_for(then, otherwise) or explicit.waits_for(otherwise, then)
        return super().branch(branch, entry, team, diverges and not are_roles)

    def roles_after(self, branch: ir.Stmt) -> list[ir.Stmt]:
        """The branch, and the later ones of its block that order themselves."""
        block, position = self.paths[branch][-1] if branch in self.paths else ((branch,), 0)
        return [stmt for stmt in block[position:] if isinstance(stmt, ir.If) and explicit.shakes_hands([stmt])]

    def team(self, stmt: ir.Team, state: State, outer: Threads) -> Ordered:
        """A role that is entered again takes up what it left open."""
        team = Threads(stmt.first, stmt.count)
        entry: State = {}
        for access, progress in self.left_by_roles.items():
            if access.role and access.role.first < team.end and team.first < access.role.end:
                entry[dataclasses.replace(access, role=None)] = progress
        body, left = self.block(stmt.body, entry, team)
        steps, _ = self.hazards.finish(left)
        if self.ends_kernel(stmt):
            # No thread will come back to what has been stored, so it need only have left shared memory.
            steps = tuple(dataclasses.replace(s, until_stored=False) if isinstance(s, ir.Wait) else s for s in steps)

        role = team if explicit.shakes_hands([stmt]) else None
        done: State = {}
        for access in self.all_accesses([stmt], outer):
            if access.is_private or (access.stmt and explicit.is_awaited_by_author(access.stmt) and access not in left):
                continue
            progress = self.hazards.just_finished(access)._replace(fenced=True)
            done[dataclasses.replace(access, role=role)] = progress
        return (dataclasses.replace(stmt, body=(*body, *steps)),), merge(state, done)

    def ends_kernel(self, role: ir.Team) -> bool:
        path = self.paths.get(role)
        if path is None or any(isinstance(outer, dataflow.Loop) for outer in dataflow.enclosing(path)):
            return False
        return all(position == len(block) - 1 for block, position in path)

    def arms_conflict(self, branch: ir.If, team: Threads) -> bool:
        return not explicit.shakes_hands([branch]) and super().arms_conflict(branch, team)

    def diverges(self, stmt: ir.If | ir.For | ir.While) -> bool:
        is_per_thread = dataflow.contains([stmt], ir.Parallel) and not self.uniformity.agrees(stmt, stmt)
        return is_per_thread or super().diverges(stmt)
