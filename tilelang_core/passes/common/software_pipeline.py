"""Software pipelining: each part of a loop's body runs some iterations ahead of the loop, or behind it.

A policy divides the body into parts, puts them in order and gives each a lag. In *round* r of the new loop, a part
with lag l does the work of iteration r - l. This module checks that no dependence is broken, and builds the code.
With the load one round ahead (lag -1) and the store one behind (lag 1):

    for k in range(n):            if n > 0:
        load(k)                       load(0)                        # prologue
        work(k)                       work(0); if 1 < n: load(1)
        store(k)          ->          for k in range(n - 1):         # steady loop
                                          store(k)
                                          work(k + 1)
                                          if k + 2 < n: load(k + 2)
                                      store(n - 1)                   # epilogue

A ring that the loop advances gives each iteration its own slot, so a part's accesses are pointed to the slot of its
iteration. Dependences through such a buffer reach only as far as the iteration that has the slot next.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.errors import CompilerBug
from tilelang_core.passes.common import versions
from tilelang_core.passes.context import Context


class Part(NamedTuple):
    statements: Sequence[ir.Stmt]
    """Some of the body's own statements, or marks that the policy adds, such as `Need` and `Advance`."""
    lag: int = 0
    """By how many iterations it is behind the loop. A part that runs ahead has a negative lag."""
    always: Sequence[ir.Stmt] = ()
    """What follows a part that runs ahead, even where its iteration is past the end."""
    repeats_last: bool = False
    """Past the end, a part that runs ahead does the last iteration again, so that the loop has no branch for it."""


class Pipeline(NamedTuple):
    loop: ir.For
    parts: Sequence[Part]
    """In the order in which a round runs them. An `Advance` has lag 0, and comes after all uses of its ring."""
    names: Sequence[ir.Let] = ()
    """Named values of the body, which each part with a lag computes again for its own iteration."""
    predicated: bool = False
    """In place of a prologue and an epilogue, the loop has more rounds and each part tests whether it runs.

    Every statement then stands only once, and a lag may be above 1. The loop must advance no ring.
    """


def stages_of(ctx: Context, loop: ir.For) -> int:
    """The stages that a loop asks for, or fewer where memory is short."""
    return min(loop.stages, ctx.fit.stages or loop.stages)


def violation(ctx: Context, pipeline: Pipeline) -> str | None:
    """Why the pipeline would not do what its loop does, or `None` if it would."""
    placed = {stmt for part in pipeline.parts for stmt in part.statements}
    if not placed.issuperset(pipeline.loop.body):
        return "a statement is in no part"
    if dataflow.leaves_early(pipeline.loop.body):
        return "an iteration can end early"
    if pipeline.predicated and _advanced_rings(pipeline):
        return "a predicated loop cannot advance a ring"
    if not pipeline.predicated and any(part.lag > 1 for part in pipeline.parts):
        return "only a predicated loop can have a lag above 1"
    if _copies_the_body(pipeline) and _writes_own_tensor(pipeline.loop):
        return "it writes a tensor that it makes"
    return _value_out_of_reach(pipeline) or _reordered_access(ctx, pipeline)


def build(ctx: Context, pipeline: Pipeline) -> ir.Block:
    """The statements that replace the loop. A policy that is not sure of its lags asks `violation` first."""
    loop = pipeline.loop
    if problem := violation(ctx, pipeline):
        raise CompilerBug(f"a loop was pipelined although {problem}", loop.span)
    opening: ir.Block = ()
    count = loop.extent
    if ir.loads_in(count):
        # The extent is evaluated once, and the body may change what it reads.
        count = ir.Var("trips", count.dtype)
        opening = (ir.Let(count, loop.extent),)
        ctx.prover.learn(opening)
    builder = _Builder(ctx, pipeline, count)
    return (*opening, *(builder.predicated() if pipeline.predicated else builder.peeled()))


def _advanced_rings(pipeline: Pipeline) -> set[ir.Ring]:
    """Those that move on in each iteration. The rings of outer loops stand still."""
    return {stmt.ring for part in pipeline.parts for stmt in part.statements if isinstance(stmt, ir.Advance)}


def _copies_the_body(pipeline: Pipeline) -> bool:
    return pipeline.predicated or any(part.lag > 0 for part in pipeline.parts)


def _writes_own_tensor(loop: ir.For) -> bool:
    """Each copy of the body would make another, and no barrier would order the accesses of two."""
    return not ir.vars_in(*ir.writes(loop.body)).isdisjoint(dataflow.bound_in(loop.body))


def _value_out_of_reach(pipeline: Pipeline) -> str | None:
    """A variable holds the value of one iteration, so only statements that stay together can share it."""
    written = ir.writes(pipeline.loop.body)
    for let in pipeline.names:
        if ir.reads([let]) & written:
            return f"{let.var.name} depends on what the loop writes"

    staying: list[ir.Stmt] = []
    scopes: list[Sequence[ir.Stmt]] = [staying]
    for part in pipeline.parts:
        if part.lag == 0 and not pipeline.predicated:
            staying += part.statements
        else:
            scopes.append((*pipeline.names, *part.statements))
    in_body = {var for stmt in pipeline.loop.body for var in ir.bound_by(stmt)}
    for scope in scopes:
        unbound = set(in_body)
        for stmt in ir.walk(scope):
            if missing := ir.vars_in(stmt) & unbound:
                return f"{min(var.name for var in missing)} is used apart from where it is computed"
            unbound.difference_update(ir.bound_by(stmt))
    return None


def _reordered_access(ctx: Context, pipeline: Pipeline) -> str | None:
    """Two statements that conflict must keep their order within an iteration, and from one iteration to the next."""
    # When a statement does iteration 0: the round, then the position within that round.
    times: dict[ir.Stmt, tuple[int, int]] = {}
    for part in pipeline.parts:
        for stmt in part.statements:
            times[stmt] = (part.lag, len(times))
    rings = _advanced_rings(pipeline)

    for first, second in itertools.combinations(pipeline.loop.body, 2):
        lag, position = times[first]
        if times[first] < times[second] < (lag + 1, position):
            continue  # in order, whatever they touch
        for one, other in _conflicts(ctx, first, second):
            if times[second] < times[first]:
                return f"two accesses to {one.name} in one iteration change places"
            reused_after = one.versions if one is other and one.ring in rings else 1
            if (lag + reused_after, position) < times[second]:
                return f"a later iteration reaches {one.name} before an earlier one is done with it"
    return None


def _conflicts(ctx: Context, first: ir.Stmt, second: ir.Stmt) -> list[tuple[ir.Buffer, ir.Buffer]]:
    """The pairs of buffers through which two statements touch the same bytes, at least one of them writing."""
    pairs = [
        *itertools.product(ir.writes([first]), ir.touches([second])),
        *itertools.product(ir.reads([first]), ir.writes([second])),
    ]
    return [pair for pair in pairs if ctx.launch.allocation.overlap(*pair)]


class _Builder:
    def __init__(self, ctx: Context, pipeline: Pipeline, count: ir.Expr) -> None:
        self.ctx = ctx
        self.loop = pipeline.loop
        self.parts = pipeline.parts
        self.names = pipeline.names
        self.rings = _advanced_rings(pipeline)
        self.count = count
        """The number of iterations."""
        self.zero = ir.Const(0, self.loop.var.dtype)

    def peeled(self) -> ir.Block:
        """A prologue, the steady loop and an epilogue."""
        behind = [part for part in self.parts if part.lag > 0]
        if not behind:
            steady = self.new_loop(self.loop.var, self.count, self.round(self.parts, self.loop.var))
            return (*self.early_rounds(), steady)

        # Round 0 has nothing yet for the parts that are behind, and they need one round more at the end.
        step = self.ctx.index(self.loop.var.name, self.count - 1)
        steady = self.new_loop(step, self.count - 1, self.round(self.parts, step, offset=1))
        others = [part for part in self.parts if part.lag <= 0]
        prologue = [*self.early_rounds(), *self.round(others, self.zero)]
        epilogue = self.round(behind, self.count)
        runs = ir.TRUE if self.ctx.prover.bounds(self.count)[0] > 0 else self.count > 0
        return ir.when(runs, [*prologue, steady, *epilogue])

    def early_rounds(self) -> list[ir.Stmt]:
        """The rounds before round 0, in which only the parts that are ahead run, and the rings stand still."""
        runs: list[tuple[int, Part]] = []
        for number in range(min(part.lag for part in self.parts), 0):
            runs += [(number - part.lag, part) for part in self.parts if part.lag <= number]
        result: list[ir.Stmt] = []
        # Neighbours that work on one iteration share its guard and its named values.
        for iteration, neighbours in itertools.groupby(runs, key=lambda run: run[0]):
            parts = [part for _, part in neighbours]
            result += self.shifted(parts, self.zero + iteration, slot=iteration)
        return result

    def round(self, parts: Sequence[Part], start: ir.Expr, offset: int = 0) -> list[ir.Stmt]:
        """What `parts` do in round `start + offset`."""
        # The parts without a lag are copied together, since they share their variables.
        staying = tuple(stmt for part in parts if part.lag == 0 for stmt in part.statements)
        if start is not self.loop.var:
            staying = ir.clone(staying, {self.loop.var: _plus(start, offset)})
        remaining = iter(staying)
        result: list[ir.Stmt] = []
        for part in parts:
            if part.lag == 0:
                result += itertools.islice(remaining, len(part.statements))
            elif part.repeats_last:
                ahead = self.ctx.index("ahead", self.count)
                iteration = ir.minimum(_plus(start, offset - part.lag), self.count - 1)
                result += (ir.Let(ahead, iteration, below=self.count), *self.shifted([part], ahead, slot=-part.lag))
            else:
                result += self.shifted([part], _plus(start, offset - part.lag), slot=-part.lag)
        return result

    def shifted(self, parts: Sequence[Part], iteration: ir.Expr, slot: int) -> ir.Block:
        """The work of `parts` for an iteration whose tiles are `slot` places past each ring's current one."""
        always = tuple(dataclasses.replace(stmt) for part in parts for stmt in part.always)
        if parts[0].lag < 0 and self.ctx.prover.proves(iteration >= self.count):
            return always
        statements = (*self.names, *(stmt for part in parts for stmt in part.statements))
        replacements: dict[ir.Var | ir.Buffer, ir.Expr | ir.Buffer] = {self.loop.var: iteration}
        for buffer in ir.buffers_in(statements):
            if buffer.ring in self.rings:
                replacements[buffer] = versions.version(buffer.storage, buffer.ahead + slot)
        work = ir.clone(statements, replacements)
        if parts[0].lag < 0 and not self.ctx.prover.proves(iteration < self.count):
            work = ir.when(iteration < self.count, work)
        return (*work, *always)

    def predicated(self) -> ir.Block:
        """One loop for all rounds."""
        least = min(part.lag for part in self.parts)
        rounds = self.count + (max(part.lag for part in self.parts) - least)
        number = self.ctx.index("turn", rounds)
        body: list[ir.Stmt] = []
        for part in self.parts:
            iteration = number - (part.lag - least)
            var = ir.Var(self.loop.var.name, self.loop.var.dtype)
            # The limits change nothing, but show the prover the range.
            naming = ir.Let(var, ir.minimum(ir.binary("max", iteration, 0), self.count - 1))
            tests = [test for test in (iteration >= 0, iteration < self.count) if not self.ctx.prover.proves(test)]
            work = ir.clone((*self.names, *part.statements), {self.loop.var: var})
            body += [ir.If(ir.all_of(tests), (naming, *work)), *part.always]
        return (self.new_loop(number, rounds, body),)

    def new_loop(self, var: ir.Var, extent: ir.Expr, body: Sequence[ir.Stmt]) -> ir.For:
        return dataclasses.replace(self.loop, var=var, extent=extent, body=ir.located(body, self.loop))


def _plus(start: ir.Expr, offset: int) -> ir.Expr:
    return start + offset if offset >= 0 else start - abs(offset)
