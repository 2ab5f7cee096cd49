"""Refuses the uses of values that differ between threads which have no meaning for the block as a whole."""

from __future__ import annotations

import functools

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.barriers import is_for_block
from tilelang_core.analysis.owners import points
from tilelang_core.analysis.partitions import ALIKE, COMMON, SHARES, Partition
from tilelang_core.analysis.polls import has_critical_sections
from tilelang_core.analysis.uniformity import WARP, Uniformity, operands_of
from tilelang_core.errors import KernelError
from tilelang_core.ir import explicit
from tilelang_core.passes.check.races import is_filter, is_own_element

_COMBINE = "Use T.reduce_sum or its like, T.alloc_reducer or T.atomic_add, or make the loop T.serial."
_Effect = ir.Store | ir.Atomic | ir.Accumulate


def check_threads(launch: ir.Launch, races: bool) -> None:
    checker = _Checker(launch, Uniformity(launch, launch.body, hopeful=True))
    for stmt, path in dataflow.paths(launch.body):
        outer = dataflow.enclosing(path)
        if loop := next((each for each in outer if isinstance(each, ir.Parallel)), None):
            if races:
                checker.in_parallel(stmt, loop)
                checker.place_in_parallel(stmt, loop)
        elif isinstance(stmt, ir.Barrier | ir.Call):
            checker.barrier(stmt)
        elif isinstance(stmt, ir.Collective):
            checker.collective(stmt)
        elif races and isinstance(stmt, _Effect) and stmt.buffer.memory != ir.LOCAL:
            checker.lone_share(stmt)
            if isinstance(stmt, ir.Store):
                checker.store(stmt, path)


def _changes(stmt: ir.Stmt) -> set[ir.Buffer]:
    return set() if ir.blocks_of(stmt) else ir.writes([stmt])


def _updates(producer: tuple[ir.Parallel, ir.Buffer]) -> bool:
    """Whether the loop computes the variable from its old value."""
    loop, variable = producer
    stores = (stmt for stmt in ir.walk(loop.body) if variable in _changes(stmt))
    return variable in dataflow.locals_behind(loop.body, [stmt.value for stmt in stores if isinstance(stmt, ir.Store)])


class _Checker:
    def __init__(self, launch: ir.Launch, uniformity: Uniformity) -> None:
        self.launch, self.uniformity, self.partitions = launch, uniformity, uniformity.partitions
        self.statements = list(ir.walk(launch.body))

    @functools.cached_property
    def shuffled(self) -> set[ir.Var | ir.Buffer]:
        """What the lanes of a warp may have made equal, in more ways than the analysis can follow."""
        swaps = (s for s in self.statements if isinstance(s, ir.Call) and s.operation == ir.operations.SHUFFLE_XOR)
        return dataflow.tainted(self.launch.body, [var for swap in swaps for var in ir.bound_by(swap)])

    @functools.cached_property
    def scanned(self) -> set[ir.Var | ir.Buffer]:
        """What follows from a warp's prefix sums, which cross a threshold in one lane only."""
        shifts = (ir.operations.SHUFFLE_UP, ir.operations.SHUFFLE_DOWN)
        calls = (s for s in self.statements if isinstance(s, ir.Call) and s.operation in shifts)
        return dataflow.tainted(self.launch.body, [var for call in calls for var in ir.bound_by(call)])

    def differs(self, stmt: ir.Stmt, value: object, *among: Partition) -> bool:
        """Whether two threads at `stmt` that are together in `among` have different values."""
        if (partition := self.uniformity.value(stmt, value)) in (COMMON, ALIKE):
            return False
        if dataflow.depends_on(value, self.shuffled):
            among += (self.partitions.of(self.partitions.numbers % WARP),)
        present = self.uniformity.present(stmt)
        groups, finer = (self.partitions.refine(*among, *extra) for extra in ((), (partition,)))
        return len(set(self.partitions.labels(groups)[present])) < len(set(self.partitions.labels(finer)[present]))

    def producers(self, stmt: ir.Stmt) -> dict[ir.Parallel, ir.Buffer]:
        """The loops that leave the variables on which `stmt` depends, each with one of those."""
        behind = dataflow.locals_behind(self.launch.body, [stmt])
        loops = (each for each in self.statements if isinstance(each, ir.Parallel))
        return {loop: min(own, key=lambda b: b.name) for loop in loops if (own := behind & ir.writes([loop]))}

    def share(self, stmt: ir.Stmt, use: str) -> KernelError:
        name = next((buffer.name for buffer in self.producers(stmt).values()), "variable")
        cause = f"Each thread has its own {name}, which sees only that thread's iterations of T.Parallel, but {use}."
        return KernelError(cause, stmt.span, _COMBINE)

    def collective(self, stmt: ir.Stmt) -> None:
        for operand in operands_of(stmt):
            if not self.differs(stmt, operand):
                continue
            if self.uniformity.value(stmt, operand) == SHARES:
                raise self.share(stmt, "all threads share this operation")
            if isinstance(operand, ir.Region):
                cause = f"the threads share this operation, but each names another part of {operand.buffer.name}"
                fix = "name the whole tile, or let each thread work on its own elements in a T.serial loop"
                raise KernelError(cause, stmt.span, fix)
            cause = f"The threads share this operation, but `{operand}` differs between them."
            raise KernelError(cause, stmt.span, "Give all threads one value, or use a T.serial loop in each.")
        steered_by_share = self.uniformity.control(stmt) == SHARES
        if steered_by_share and not self.shuffled and not self.uniformity.is_own_share(stmt):
            raise self.share(stmt, "it decides whether they share this operation")

    def store(self, store: ir.Store, path: dataflow.Path) -> None:
        uniformity = self.uniformity
        place = uniformity.value(store, store.indices, store.buffer)
        if uniformity.control(store) == SHARES and uniformity.can_meet(store, place) and not self.shuffled:
            forks = (fork for fork in dataflow.enclosing(path) if uniformity.value(fork, fork) == SHARES)
            if fork := next((fork for fork in forks if any(map(_updates, self.producers(fork).items()))), None):
                raise self.share(fork, f"it decides on one element of {store.buffer.name}")
        control = COMMON if self.has_many_writers(store, path) else uniformity.control(store)
        if not self.differs(store, store.value, place, control) or has_critical_sections(uniformity, self.launch.body):
            return
        if uniformity.value(store, store.value) == SHARES:
            raise self.share(store, f"they all store it to one element of {store.buffer.name}")
        raise KernelError(
            f"Several threads store different values to `{store.buffer[store.indices]}`, so all but one are lost.",
            store.span,
            "Index it by the thread, choose one with `if T.get_thread_binding() == 0:`, or combine the values with "
            "T.atomic_add or a reduction.",
        )

    def has_many_writers(self, store: ir.Store, path: dataflow.Path) -> bool:
        """Whether the run-time conditions are of kinds that do not single out a writer.

        Those are one bound, like `i < n`, and for an update of the element also one filter, like `X[i] > 0`.
        """
        uniformity = self.uniformity
        tests: list[tuple[ir.Expr, bool]] = []
        for depth, (block, position) in enumerate(path):
            earlier = ir.walk(stmt for stmt in block[:position] if dataflow.leaves_early((stmt,)))
            for fork in (*earlier, block[position]):
                if isinstance(fork, dataflow.Loop) and not uniformity.agrees(fork, fork):
                    return False
                if isinstance(fork, ir.If):
                    holds = fork is block[position] and path[depth + 1][0] is fork.then
                    terms = (term for term in dataflow.conjuncts(fork.condition) if uniformity.table(term) is None)
                    tests += ((term, holds) for term in terms if not uniformity.agrees(fork, term))
        others = [
            term if holds else ir.negate(term) for term, holds in tests if not uniformity.is_upper_bound(term, holds)
        ]
        if len(others) != 1:
            return len(tests) == 1
        if uniformity.present(store).sum() <= WARP and dataflow.depends_on(others[0], self.scanned):
            return False
        updates = store.buffer[store.indices] in ir.loads_in((store.value, *others))
        return updates and is_filter(others[0], lambda value: not uniformity.agrees(store, value))

    def lone_share(self, stmt: _Effect) -> None:
        """One thread stores its share as if it were the whole, and nothing collects the others."""
        uniformity = self.uniformity
        if uniformity.present(stmt).sum() != 1 or not (self.holds_share(stmt) or uniformity.control(stmt) == SHARES):
            return
        lost = {buffer for loop, buffer in self.producers(stmt).items() if points(loop) > 1}
        within_warp = all(
            uniformity.present(loop).sum() <= WARP or points(loop) <= WARP for loop in self.producers(stmt)
        )
        for other in self.statements:
            is_effect = isinstance(other, _Effect) and other.buffer.memory != ir.LOCAL
            is_call = isinstance(other, ir.Call) and (within_warp or other.operation not in ir.operations.SHUFFLES)
            if (is_effect or is_call) and uniformity.present(other).sum() > 1 and self.holds_share(other):
                lost -= set(self.producers(other).values())
        if lost:
            raise self.share(stmt, "only one thread's or one warp's is used here")

    def adds_once(self, producer: tuple[ir.Parallel, ir.Buffer]) -> bool:
        loop, variable = producer
        own = set(ir.walk([loop]))
        stores = [(s, path) for s, path in dataflow.paths(self.launch.body) if variable in _changes(s)]
        repeats = any(isinstance(outer, dataflow.Loop) for _, path in stores for outer in dataflow.enclosing(path))
        is_fresh = all(self.uniformity.agrees(stmt, stmt) for stmt, _ in stores if stmt not in own)
        return _updates(producer) and is_fresh and not repeats and sum(stmt in own for stmt, _ in stores) == 1

    def barrier(self, stmt: ir.Stmt) -> None:
        uniformity, everyone = self.uniformity, np.ones(self.launch.threads, bool)
        meets_grid = isinstance(stmt, ir.Call) and stmt.operation == ir.operations.SYNC_GRID
        if meets_grid and not uniformity.is_reached_together(stmt, everyone):
            cause = "Only some of the block's threads may reach T.sync_grid, which needs all of them."
            raise KernelError(cause, stmt.span, "Move it out of the condition, and ahead of any T.thread_return.")
        if not isinstance(stmt, ir.Barrier) or stmt.count is None or is_for_block(stmt, self.launch.threads):
            return
        if self.launch.by_hand and dataflow.calls_foreign_code(self.launch.body):
            return  # That may arrive too.
        barriers = (other for other in self.statements if isinstance(other, ir.Barrier))
        number = ir.as_int(ir.ZERO if stmt.id is None else stmt.id)
        alike = (b for b in barriers if b.id is None or number is None or ir.as_int(b.id) in (number, None))
        arrivals = (s for s in self.statements if isinstance(s, ir.Call) and s.operation == explicit.ARRIVE)
        reached = np.count_nonzero(np.any([uniformity.present(other) for other in (*alike, *arrivals)], axis=0))
        if uniformity.present(stmt).any() and reached < (ir.as_int(stmt.count) or 0):
            cause = f"This barrier waits for {stmt.count} threads, but only {reached} can reach it."
            raise KernelError(cause, stmt.span, "Give it the number of threads that meet there.")

    def holds_share(self, stmt: ir.Stmt) -> bool:
        """Whether its operands may be a thread's share of a loop, or a warp's."""
        partition = self.uniformity.value(stmt, stmt)
        return partition == SHARES or (partition not in (COMMON, ALIKE) and dataflow.depends_on(stmt, self.shuffled))

    def in_parallel(self, stmt: ir.Stmt, loop: ir.Parallel) -> None:
        """An iteration may use what an earlier loop left only if each thread has one, which is then its own."""
        changes = ir.writes([stmt]) if isinstance(stmt, _Effect | ir.If) else set()
        if all(buffer.memory == ir.LOCAL for buffer in changes) or self.uniformity.value(stmt, stmt) != SHARES:
            return
        if loop.thread_map or self.launch.thread_maps or dataflow.depends_on(stmt, self.shuffled):
            return
        threads, count = np.count_nonzero(self.uniformity.present(loop)), points(loop)
        producers = self.producers(stmt)
        most = max(map(points, producers), default=0)
        passes_on = count <= threads and most <= threads and (count > 1 or most == 1)
        # A thread that adds just one term to a fresh variable was meant to add to the other threads' too.
        if len(producers) == 1 and most > 1 and all(map(self.adds_once, producers.items())):
            passes_on = False
        collects = count == threads and not (isinstance(stmt, ir.Store) and stmt.buffer.memory == ir.GLOBAL)
        if not (passes_on or collects):
            raise self.share(stmt, "this iteration uses what others have left in it")

    def place_in_parallel(self, stmt: ir.Stmt, loop: ir.Parallel) -> None:
        """`Y[warp, j] = ...` reads as if each warp ran the whole loop, but each writes only its share of its row."""
        if not isinstance(stmt, ir.Store) or stmt.buffer.memory == ir.LOCAL:
            return
        if loop.thread_map or self.launch.thread_maps or points(loop) == 1:
            return
        uniformity = self.uniformity
        if uniformity.value(stmt, stmt.indices) == SHARES or not self.differs(stmt, stmt.indices):
            return
        if not is_own_element(loop, stmt.buffer[stmt.indices]):
            return
        # With one iteration for each thread, the two indices can stand for each other. A ticket is no such index.
        atomics = {each for each in self.statements if isinstance(each, ir.Atomic)} - set(ir.walk(loop.body))
        tickets = [var for atomic in atomics for var in ir.bound_by(atomic)]
        has_ticket = dataflow.depends_on(stmt.indices, dataflow.tainted(self.launch.body, tickets))
        if points(loop) == np.count_nonzero(uniformity.present(loop)) and not has_ticket:
            return
        raise KernelError(
            f"The threads share this T.Parallel loop, but each names another part of {stmt.buffer.name}, "
            "and writes only some of it.",
            stmt.span,
            "Index it by the loop alone, give all threads one value, or use a T.serial loop in each.",
        )
