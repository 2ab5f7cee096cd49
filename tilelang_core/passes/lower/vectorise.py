"""Widens the memory accesses of vectorized loops: loads move ahead of the loop and stores behind it.

Needs indices that still have their dimensions, and leaves no vectorized loop. A *lane* here is one iteration.

    for e in vectorized(4):                 move(&X_part[0], &X[i], 4)
        Y[i + e] = X[i + e] * 2     ->      for e in unrolled(4): Y_part[e] = X_part[e] * 2
                                            move(&Y[i], &Y_part[0], 4)

A branch or a serial loop that all lanes take alike goes outside.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.analysis import addressing, dataflow
from tilelang_core.passes.context import Context

MOST_LANES = 64
"""Each widened access holds a value for every lane in registers, so longer loops go in parts."""
MEMORIES = (ir.GLOBAL, ir.SHARED)
"""Those whose accesses gain by being wide."""
_MOST_UNROLLED = 4 * MOST_LANES
"""The parts of a longer loop are not worth their code."""

_Conditions = tuple[ir.Expr, ...]


def vectorise(ctx: Context, body: ir.Block) -> ir.Block:
    def rule(loop: ir.Stmt) -> ir.Block | None:
        return _vectorised(ctx, loop) if isinstance(loop, ir.For) and loop.kind == "vectorized" else None

    return ir.rewrite(body, stmt=rule)


def _vectorised(ctx: Context, loop: ir.For) -> ir.Block:
    length = ir.as_int(loop.extent)
    if length is None:
        return (dataclasses.replace(loop, kind="serial"),)
    if dataflow.leaves_early(loop.body) or any(map(_orders_memory, ir.walk(loop.body))):
        return (dataclasses.replace(loop, kind="unrolled"),)
    if length <= MOST_LANES:
        return _Lanes(ctx, loop.var, length).block(loop.body)
    lanes = math.gcd(length, MOST_LANES)
    part = ctx.index(loop.var.name, length // lanes)
    lane = ctx.index("e", lanes)
    inner = _Lanes(ctx, lane, lanes).block(ir.substitute(loop.body, {loop.var: part * lanes + lane}))
    return (ir.For(part, ir.as_expr(length // lanes), inner, "unrolled" if length <= _MOST_UNROLLED else "serial"),)


def _orders_memory(stmt: ir.Stmt) -> bool:
    """Whether other threads count on accesses staying on their side of it."""
    is_warp_barrier = isinstance(stmt, ir.Call) and stmt.operation == ir.operations.SYNC_WARP
    is_ordered_atomic = isinstance(stmt, ir.Atomic) and stmt.order != "relaxed"
    return is_warp_barrier or is_ordered_atomic or isinstance(stmt, ir.Barrier | ir.Ordering)


def common_to_lanes(body: ir.Block, lane: ir.Var) -> list[ir.Buffer]:
    """The buffers in which one lane may see what another has left. A sum that one statement adds to does not count."""
    users: Counter[ir.Buffer] = Counter()
    for stmt in ir.walk(body):
        users.update({region.buffer.storage for region, _ in ir.own_accesses(stmt)})
    common: list[ir.Buffer] = []
    for region, writes in ir.accesses(body):
        storage = region.buffer.storage
        if writes and lane not in ir.vars_in(region.origin) and (storage.memory == ir.LOCAL or users[storage] > 1):
            common.append(region.buffer)
    return list(dict.fromkeys(common))


class _Lanes:
    """Makes the code that runs statements for all lanes of one loop."""

    def __init__(self, ctx: Context, lane: ir.Var, length: int) -> None:
        self.ctx = ctx
        self.lane = lane
        self.length = length

    def at(self, value: ir.Expr, lane: int) -> ir.Expr:
        return ir.substitute(value, {self.lane: ir.Const(lane, self.lane.dtype)})

    def one_by_one(self, body: ir.Block) -> ir.Block:
        loop = ir.clone((ir.For(self.lane, ir.as_expr(self.length), body, "unrolled"),)) if body else ()
        self.ctx.prover.learn(loop)
        return loop

    def block(self, body: ir.Block) -> ir.Block:
        varying = dataflow.tainted(body, [self.lane, *ir.writes(body)], results=True)
        hoisted = tuple(stmt for stmt in body if isinstance(stmt, ir.Let) and stmt.var not in varying)
        body = tuple(stmt for stmt in body if stmt not in hoisted)
        match body:
            case (ir.If() as branch,) if not dataflow.depends_on(branch, varying - {self.lane}):
                return (*hoisted, *self.branch(branch))
            case (ir.For() as loop,) if not dataflow.depends_on(loop, varying):
                if not common_to_lanes(body, self.lane) and not dataflow.leaves_early(loop.body):
                    return (*hoisted, dataclasses.replace(loop, body=self.block(loop.body)))
            case _ if self.can_take_turns(body):
                return (*hoisted, *(step for stmt in body for step in self.block((stmt,))))
        return (*hoisted, *self.straight(body))

    def can_take_turns(self, body: ir.Block) -> bool:
        """Whether the body is several guarded stores of whole vectors, each of which may go first for all lanes."""
        if len(body) < 2 or not any(isinstance(stmt, ir.If) for stmt in body) or ir.writes(body) & ir.reads(body):
            return False
        stores = [stmt for stmt in ir.walk(body) if not isinstance(stmt, ir.If)]
        # Aligned vectors of one buffer can meet only in the same lane.
        return all(
            isinstance(stmt, ir.Store)
            and stmt.buffer.memory in MEMORIES
            and stmt.buffer.base is None
            and self.width(stmt.buffer[stmt.indices]) == self.length
            for stmt in stores
        )

    def branch(self, branch: ir.If) -> ir.Block:
        """Tests once whether the condition holds in all lanes. If not, it may still hold in some."""
        prover = self.ctx.prover
        in_all_lanes: list[ir.Expr] = []
        is_all_or_none = True
        for term in dataflow.conjuncts(branch.condition):
            if self.lane not in ir.vars_in(term):
                in_all_lanes.append(term)
                continue
            slope = self.slope(term)
            if slope is None:
                return self.straight((branch,))
            assert isinstance(term, ir.Op)
            # The comparison changes its answer between vectors if the room that the first lane has is whole ones.
            left, right = term.args
            room = self.at(right - left, 0) + int(term.op == "le") - int(slope < 0)
            changes_between_vectors = slope == 0 or (abs(slope) == 1 and prover.divides(self.length, room))
            neither_wraps = [prover.unbroken(side, {self.lane: ir.as_expr(self.length)}) for side in term.args]
            if not changes_between_vectors or ir.all_of(neither_wraps) is not ir.TRUE:
                is_all_or_none = False
            tightest_lane = self.length - 1 if slope > 0 else 0
            in_all_lanes += (*neither_wraps, self.at(term, tightest_lane))
        otherwise = self.block(branch.otherwise) if is_all_or_none else self.one_by_one((branch,))
        return ir.located(ir.when(ir.all_of(in_all_lanes), self.block(branch.then), otherwise), branch)

    def slope(self, test: ir.Expr) -> int | None:
        """For `<` or `<=` of indices: how much the left side gains on the right in each lane, if that is constant."""
        if not isinstance(test, ir.Op) or test.op not in ("lt", "le"):
            return None
        left, right = test.args
        return self.ctx.prover.gain(left, right, self.lane) if left.dtype in (ir.INT32, ir.INT64) else None

    def straight(self, body: ir.Block) -> ir.Block:
        return _Widening(self, body).widened()

    def width(self, element: ir.Load) -> int:
        """How many lanes' elements one access can take."""
        return addressing.vector_width(self.ctx, element.buffer, element.indices, self.lane, self.length)

    def moves(self, dst: ir.Load, src: ir.Load, width: int, adds: bool = False) -> ir.Block:
        def move(part: ir.Expr) -> list[ir.Stmt]:
            first_lane = {self.lane: ir.cast(part * width, self.lane.dtype)}
            dst_indices, src_indices = ir.substitute((dst.indices, src.indices), first_lane)
            target = ir.Address(dst.buffer, dst_indices, "rw" if adds else "w", width)
            return [ir.Move(target, ir.Address(src.buffer, src_indices, "r", width), adds)]

        return self.ctx.repeat("part", self.length // width, move)

    def register_for(self, element: ir.Load) -> ir.Load:
        return self.ctx.temporary(f"{element.buffer.name}_part", [self.length], element.dtype, ir.LOCAL)[self.lane]


class _Widening:
    """Takes the accesses that can be wide out of a body that the lanes then run one by one."""

    def __init__(self, lanes: _Lanes, body: ir.Block) -> None:
        self.ctx = lanes.ctx
        self.lanes = lanes
        self.body = body
        self.made_inside: set[ir.Var | ir.Buffer] = {*dataflow.bound_in(body), *ir.writes(body)}
        self.before: list[ir.Stmt] = []
        self.after: list[ir.Stmt] = []
        self.stored: list[tuple[ir.Load, int]] = []
        """Each element whose store was moved behind, with the width of that."""
        self.loaded: dict[tuple[ir.Load, ir.Expr], ir.Load] = {}
        """The register of each load that was moved ahead, by the condition under which it was."""

    def widened(self) -> ir.Block:
        copy = self.as_plain_copy()
        if copy is not None:
            return copy
        loaded = [self.load_ahead(position) for position in range(len(self.body))]
        statements: list[ir.Stmt] = []
        # From the end, since a store can follow the later ones out of the loop.
        for stmt, registers in zip(reversed(self.body), reversed(loaded), strict=True):
            stmt = ir.substitute(stmt, registers)
            if isinstance(stmt, ir.Store | ir.Atomic) and set(registers.values()).isdisjoint(ir.loads_in(stmt.indices)):
                stmt = self.store_behind(stmt, statements)
            statements.insert(0, stmt)
        return (*self.before, *self.lanes.one_by_one(tuple(statements)), *self.after)

    def is_known_outside(self, element: ir.Load) -> bool:
        address = (element.indices, element.buffer.storage.pointer, element.buffer.shape)
        return not dataflow.depends_on(address, self.made_inside)

    def as_plain_copy(self) -> ir.Block | None:
        """A body that only copies needs no registers in between."""
        match self.body:
            case (ir.Store(buffer, indices, ir.Load() as src) as store,) if buffer.storage is not src.buffer.storage:
                dst = buffer[indices]
                uses_memory = buffer.memory in MEMORIES or src.buffer.memory in MEMORIES
                pads_with_zero = self.ctx.launch.safe_value(src.buffer) is None
                if uses_memory and pads_with_zero and self.is_known_outside(dst) and self.is_known_outside(src):
                    width = self.lanes.width(dst)
                    if width == self.lanes.width(src) > 1:
                        return ir.located(self.lanes.moves(dst, src, width), store)
        return None

    def load_ahead(self, position: int) -> dict[ir.Load, ir.Load]:
        """Moves what it can of one statement's loads ahead of the loop, and returns their registers."""
        stmt = self.body[position]
        # A store reads all that it needs before it writes.
        overwritten = ir.writes(self.body[: position if isinstance(stmt, ir.Store) else position + 1])
        uses: dict[ir.Load, set[_Conditions]] = {}
        for load, conditions in _guarded_loads(stmt, ()):
            uses.setdefault(load, set()).add(conditions)
        # Uses in loops and calls are replaced too, but their conditions are not followed.
        others = [inner for inner in ir.walk([stmt]) if not isinstance(inner, ir.Let | ir.Store | ir.Atomic | ir.If)]
        unfollowed = set(ir.loads_in(*ir.walk(others)))

        registers: dict[ir.Load, ir.Load] = {}
        for load, ways in uses.items():
            if load.buffer.memory not in MEMORIES or load.buffer.storage in overwritten:
                continue
            if not self.is_known_outside(load):
                continue
            condition = self.condition_for(load, ways, load in unfollowed)
            if condition is None:
                continue
            width = self.lanes.width(load)
            if width == 1:
                continue
            if (load, condition) not in self.loaded:
                register = self.lanes.register_for(load)
                self.loaded[load, condition] = register
                self.before += ir.located(ir.when(condition, self.lanes.moves(register, load, width)), stmt)
            registers[load] = self.loaded[load, condition]
        return registers

    def condition_for(self, load: ir.Load, ways: set[_Conditions], has_other_uses: bool) -> ir.Expr | None:
        """When to make a load ahead of the loop: just when the program would if that is known there, or always."""
        conditions = min(ways, key=len)
        covers_all_uses = not conditions or (len(ways) == 1 and not has_other_uses)
        if covers_all_uses and not dataflow.depends_on(conditions, self.made_inside | {self.lanes.lane}):
            return ir.all_of(conditions)
        return ir.TRUE if self.is_harmless(load) else None

    def is_harmless(self, load: ir.Load) -> bool:
        """Whether the load may be made even where the program would skip it."""
        if ir.loads_in(load.indices):
            return False
        if load.buffer.memory == ir.GLOBAL:
            return load.buffer.storage.pointer is None
        return addressing.in_bounds(self.ctx, load.buffer, load.indices) is ir.TRUE

    def store_behind(self, stmt: ir.Store | ir.Atomic, later: list[ir.Stmt]) -> ir.Stmt:
        """Moves the store behind the loop if it can, and returns what stays in its place."""
        dst = stmt.buffer[stmt.indices]
        is_last_use = stmt.buffer.storage not in ir.touches(later) and self.keeps_order(dst)
        if stmt.buffer.memory not in MEMORIES or not is_last_use or not self.is_known_outside(dst):
            return stmt
        width = min(self.lanes.width(dst), self.widest_update(stmt))
        if width <= 1:
            return stmt
        register = self.lanes.register_for(dst)
        self.after[:0] = ir.located(self.lanes.moves(dst, register, width, adds=isinstance(stmt, ir.Atomic)), stmt)
        self.stored.append((dst, width))
        return ir.Store(register.buffer, register.indices, stmt.value, span=stmt.span)

    def keeps_order(self, dst: ir.Load) -> bool:
        """Whether the later stores to this buffer can meet this one only in the same lane."""
        length = self.lanes.length
        others = [(other, width) for other, width in self.stored if other.buffer.storage is dst.buffer.storage]
        are_whole = all(other.buffer is dst.buffer and width == length for other, width in others)
        return not others or (are_whole and self.lanes.width(dst) == length)

    def widest_update(self, stmt: ir.Store | ir.Atomic) -> int:
        if isinstance(stmt, ir.Store):
            return self.lanes.length
        only_adds = stmt.op == "add" and stmt.result is None and stmt.buffer.memory == ir.GLOBAL
        return dict(self.ctx.lanes.wide_additions).get(stmt.buffer.dtype, 1) if only_adds else 1


def _guarded_loads(node: ir.Stmt | ir.Expr, under: _Conditions) -> Iterator[tuple[ir.Load, _Conditions]]:
    """Each load, with the conditions under which it is made."""
    match node:
        case ir.Load(_, indices):
            yield node, under
            for index in indices:
                yield from _guarded_loads(index, under)
        case ir.Op("select" | "and" | "or" as op, (condition, *arms)):
            yield from _guarded_loads(condition, under)
            for position, arm in enumerate(arms):
                is_otherwise = position == 1 or op == "or"
                yield from _guarded_loads(arm, (*under, ir.negate(condition) if is_otherwise else condition))
        case ir.Op(_, args):
            for arg in dict.fromkeys(args):
                yield from _guarded_loads(arg, under)
        case ir.Let(_, value):
            yield from _guarded_loads(value, under)
        case ir.Store(_, indices, value) | ir.Atomic(_, _, indices, value):
            for operand in (*indices, value):
                yield from _guarded_loads(operand, under)
        case ir.If(condition, then, otherwise):
            yield from _guarded_loads(condition, under)
            for block, holds in ((then, condition), (otherwise, ir.negate(condition))):
                for stmt in block:
                    yield from _guarded_loads(stmt, (*under, holds))
