"""The accesses that are still open at one point of a program, and what it takes to order a new one after them.

An access is *open* until it is ordered before everything that follows. It gets there in up to three steps: its engine
*finishes* it (`Commit` and `Wait`), a `Fence` shows it to other engines, and a barrier *publishes* it to other threads.
`barriers.py` carries this state through the program's control flow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import engines
from tilelang_core.analysis.footprints import Footprint, Footprints
from tilelang_core.ir import explicit
from tilelang_core.passes.context import Context

_UNCOMMITTED = -1
"""The age of an access whose group is not yet closed."""
_FINISHED = 1 << 30
"""The age of an access that its engine is done with. It is above any count of groups."""


class Progress(NamedTuple):
    """How far an open access has come."""

    age: int
    """The groups committed since its own, while its engine may still be at it."""
    fenced: bool
    published: bool

    @property
    def finished(self) -> bool:
        return self.age == _FINISHED

    def meet(self, other: Progress) -> Progress:
        """What is sure, if either may hold."""
        return Progress(min(self.age, other.age), self.fenced and other.fenced, self.published and other.published)


State = dict[Footprint, Progress]
"""The open accesses. A state is never changed in place."""


def merge(one: State, other: State) -> State:
    """The state where two paths join."""
    merged = dict(one)
    for access, progress in other.items():
        merged[access] = progress.meet(one.get(access, progress))
    return merged


def busy_engines(state: State) -> list[str]:
    """Those that may still be at work."""
    return list(dict.fromkeys(access.engine for access, progress in state.items() if not progress.finished))


class Hazards:
    """A method that orders something returns the statements to insert, and the state after them."""

    def __init__(self, ctx: Context, body: ir.Block, footprints: Footprints) -> None:
        self.ctx = ctx
        self.chip = ctx.chip
        self.main = engines.main_agent(ctx)
        self.footprints = footprints
        self.uniformity = ctx.uniformity(body)
        self._uses: set[tuple[ir.Buffer, str]] = set()
        """Each buffer with each engine that touches it, anywhere in the kernel."""
        for stmt in ir.walk(body):
            for access in ir.own_accesses(stmt):
                self._uses.add((access.region.buffer.storage, self.chip.engine(stmt.engine).name))
        self._reloaded = ir.writes(stmt for stmt in ir.walk(body) if isinstance(stmt, explicit.Transfer))
        self._fences: dict[tuple[ir.Buffer, str], str | None] = {}

    # How the state changes.

    def record(self, accesses: Iterable[Footprint], state: State) -> State:
        """The state once `accesses` have been issued."""
        fresh = {}
        for access in accesses:
            if self.chip.engine(access.engine).completion == "counted":
                fresh[access] = Progress(_UNCOMMITTED, fenced=not self._fence_after(access), published=False)
            elif not access.is_private:
                fresh[access] = self.just_finished(access)
        return {**state, **fresh} if fresh else state

    def just_finished(self, access: Footprint) -> Progress:
        return Progress(_FINISHED, fenced=not self._fence_after(access), published=False)

    def after(self, steps: Iterable[ir.Stmt], state: State) -> State:
        """The state once some synchronising statements have run."""
        for step in steps:
            result: State = {}
            for access, before in state.items():
                progress = self._progress_after(step, access, before)
                if progress is None:
                    continue
                if isinstance(step, ir.Advance) and access.buffer.storage.ring is step.ring:
                    # Slots are counted from the current one, which has moved on.
                    access = dataclasses.replace(access, ahead=(access.ahead - 1) % step.ring.slots)
                result[access] = progress.meet(result.get(access, progress))
            state = result
        return state

    def _progress_after(self, step: ir.Stmt, access: Footprint, progress: Progress) -> Progress | None:
        """`None` if the step closes the access."""
        match step:
            case ir.Commit(queue) if access.engine == queue and not progress.finished:
                return progress._replace(age=progress.age + 1)
            case ir.Wait(queue, pending) if access.engine == queue and progress.age >= pending:
                # No other thread sees a thread's registers.
                return None if access.buffer.memory == ir.FRAGMENT else progress._replace(age=_FINISHED)
            case ir.Fence(name) if progress.finished and not progress.fenced and self._fence_after(access) == name:
                return progress._replace(fenced=True)
            case ir.TeamBarrier(within_warps=True) if not access.buffer.per_warp:
                return progress
            case ir.Barrier() | ir.TeamBarrier() if progress.finished:
                if self.chip.engine(access.engine).completion == "signalled":
                    return progress  # only a signal hands its work on
                return None if progress.fenced else progress._replace(published=True)
            case ir.Drained(ring) if access.buffer.storage.ring is ring and access.writes and not progress.finished:
                return None
        return progress

    def _fence_after(self, access: Footprint) -> str | None:
        """The fence that some other use of the same bytes would need after this access."""
        storage = access.buffer.storage
        # An author's signal can overtake the thread's loads, and the engine that it sets off would overwrite them.
        is_exposed = access.writes or (access.engine == self.main and storage in self._reloaded)
        if self.chip.lanes and not (is_exposed and access.buffer.memory == ir.SHARED):
            return None
        if (storage, access.engine) not in self._fences:
            names = []
            for buffer, engine in self._uses:
                if self.ctx.launch.allocation.overlap(buffer, storage):
                    rule = self.chip.rule(access.engine, engine)
                    if rule and rule.fence:
                        names.append(rule.fence)
            self._fences[storage, access.engine] = min(names, default=None)
        return self._fences[storage, access.engine]

    # What must be inserted.

    def order(
        self, accesses: Sequence[Footprint], state: State, *, diverged: bool = False, signaller: str = ""
    ) -> tuple[ir.Block, State]:
        """The waits, fences and barrier that must come before `accesses`.

        With `diverged`, only some of a team's threads are here. With a `signaller`, the accesses are those that
        another agent will make once that one has signalled.
        """
        may_stay: dict[str, int] = {}  # for each engine to wait for, how many groups may stay unfinished
        fences: dict[str, str] = {}  # with the agent that runs each
        racing: list[tuple[Footprint, Footprint]] = []
        for earlier, progress in state.items():
            holder = engines.agent_of(self.ctx, earlier.engine)
            for later in accesses:
                if holder != (signaller or engines.agent_of(self.ctx, later.engine)):
                    continue  # signals order the accesses of two agents
                if not self.footprints.conflict(earlier, later):
                    continue
                if not progress.finished and not self._stay_in_order(earlier, later):
                    may_stay[earlier.engine] = min(progress.age, may_stay.get(earlier.engine, progress.age))
                fence = self._fence_between(earlier, later)
                if fence and not progress.fenced:
                    fences[fence] = holder
                # A barrier that came before the fence does not count.
                is_unseen = bool(fence) or not progress.published
                if is_unseen and holder == self.main and not signaller and self._need_barrier(earlier, later):
                    racing.append((earlier, later))
        if diverged:
            racing = [pair for pair in racing if not self.keep_apart(*pair)]

        steps = self.waits(may_stay, state)
        for name, holder in fences.items():
            steps.append(ir.Fence(name, engine="" if holder == self.main else holder))
        if racing:
            within_warps = all(one.buffer is other.buffer and one.buffer.per_warp for one, other in racing)
            steps.append(ir.TeamBarrier(within_warps))
        return tuple(steps), self.after(steps, state)

    def _stay_in_order(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether the hardware orders two updates of an accumulator by itself.

        A product that is about to be overwritten is waited for. A vendor's compiler takes its registers to be free.
        """
        if isinstance(later.stmt, ir.Gemm) and later.stmt.clear is ir.TRUE:
            return False
        rule = self.chip.rule(earlier.engine, later.engine)
        return earlier.accumulates and later.accumulates and rule is not None and rule.in_order

    def _fence_between(self, earlier: Footprint, later: Footprint) -> str | None:
        if earlier.is_private or (self.chip.lanes and not earlier.writes):
            return None
        if (memory := self.chip.memory(earlier.buffer.memory)) and memory.arrange:
            return None  # the instructions that reach it bring their own
        rule = self.chip.rule(earlier.engine, later.engine)
        return rule.fence if rule else None

    def _need_barrier(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether two conflicting accesses of the main agent may come from different threads."""
        if self.chip.lanes is None or earlier.is_private:
            return False
        is_authors = not self.ctx.options.barriers and not (earlier.buffer.scratch or earlier.buffer.storage.demoted)
        if earlier.engine != self.main or later.engine != self.main:
            return not (is_authors and self.ctx.launch.by_hand)  # an engine may do any thread's part
        if is_authors and not (self._is_dealt_by_compiler(earlier) or self._is_dealt_by_compiler(later)):
            return False  # the author has asked to order their own buffers
        return self.footprints.between_threads(earlier, later)

    def _is_dealt_by_compiler(self, access: Footprint) -> bool:
        """Whether the author of a plain kernel can only have guessed which threads make it."""
        stmt, launch = access.stmt, self.ctx.launch
        if launch.by_hand or not isinstance(stmt, ir.Collective) or (isinstance(stmt, ir.Parallel) and stmt.thread_map):
            return False
        return not (launch.thread_maps and any(buffer.memory == ir.FRAGMENT for buffer in ir.touches([stmt])))

    def keep_apart(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether, where only some threads run, two accesses need no barrier although their threads are not known."""
        one = earlier.stmt
        other = later.stmt
        buffer = earlier.buffer
        if one is None or other is None or buffer is not later.buffer:
            return False
        if isinstance(one, ir.Atomic) and isinstance(other, ir.Atomic) and one.op == other.op:
            return one is other or one.op not in ("exchange", "cas")
        if one is other and earlier.writes and later.writes and buffer not in ir.reads([one]):
            return True
        if earlier.owners is not None and later.owners is not None:
            return False
        # If two threads did have the same element, they would already race within the statement that stores it.
        accesses = [*ir.own_accesses(one), *ir.own_accesses(other)]
        places = {region.origin for region, _ in accesses if region.buffer is buffer}
        return len(places) == 1 and not self.uniformity.can_meet(other, self.uniformity.value(other, *places))

    def waits(self, may_stay: Mapping[str, int], state: State) -> list[ir.Stmt]:
        """Waits until each engine has only so many of its newest groups unfinished."""
        steps: list[ir.Stmt] = []
        for engine, count in may_stay.items():
            if count == _UNCOMMITTED:
                commit = ir.Commit(engine)
                steps.append(commit)
                state = self.after([commit], state)
                count = 0
            settled = _settled_registers(engine, count, state)
            steps.append(ir.Wait(engine, count, settled, until_stored=_stores_to_tensor(engine, state)))
        return steps

    def finish(self, state: State) -> tuple[ir.Block, State]:
        """Completes and fences all open accesses."""
        steps = self.waits(dict.fromkeys(busy_engines(state), 0), state)
        fences = [self._fence_after(access) for access, progress in state.items() if not progress.fenced]
        steps += [ir.Fence(name) for name in dict.fromkeys(fences) if name]
        return tuple(steps), self.after(steps, state)


def _settled_registers(engine: str, may_stay: int, state: State) -> tuple[ir.Address, ...]:
    """The registers that are the threads' own again after a wait."""
    fragments = []
    for access, progress in state.items():
        ends_now = access.engine == engine and not progress.finished and progress.age >= may_stay
        if ends_now and access.buffer.memory == ir.FRAGMENT and access.buffer not in fragments:
            fragments.append(access.buffer)
    return tuple(ir.Address(each.registers, (ir.ZERO,), "rw", each.held.slots) for each in fragments)


def _stores_to_tensor(engine: str, state: State) -> bool:
    """Whether the engine has a store open that others may come back to. Only kernels ordered by hand follow those."""
    return any(access.engine == engine and access.writes and access.buffer.memory == ir.GLOBAL for access in state)
