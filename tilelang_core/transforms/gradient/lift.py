"""Turns a traced launch into a flow, and refuses what it cannot follow.

Names are inlined, and each write to an on-chip buffer makes a new tile. The body of a `Parallel` is executed
symbolically, to a list of stores in terms of the tiles before it. A serial loop in that body moves outside it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.collisions import make_atomic
from tilelang_core.errors import Span
from tilelang_core.transforms import block_scales
from tilelang_core.transforms.gradient import flow, hazards, subset
from tilelang_core.transforms.gradient.build import At, Builder, both, either, without_repeats
from tilelang_core.transforms.gradient.flow import Carried, Flow, Loop, Points, Underivable, Update, is_tensor
from tilelang_core.transforms.gradient.jumps import without_jumps
from tilelang_core.transforms.gradient.refills import with_clears
from tilelang_core.transforms.gradient.space import Space, State

_MOST_UNROLLED = 4
_LARGEST_INLINED = 48
_SHARES = "Use T.reduce_sum or T.alloc_reducer, or allocate the variable in the loop."


@dataclass(frozen=True)
class _Store:
    """One that the current points make, and that is not yet in the flow."""

    place: ir.Load
    value: ir.Expr
    op: Update
    guard: ir.Expr
    span: Span | None


def lift(space: Space, launch: ir.Launch) -> Flow:
    subset.check_launch(launch)
    body = without_jumps(subset.updates_as_sums(make_atomic(block_scales.expand_all(launch.body))))
    body = with_clears(body)
    lifter = _Lifter(space, launch, body, {})
    lifter.run(body)
    if boxes := hazards.boxes(space, lifter.reads, lifter.writes):
        # Another tensor's box may hide an index that showed this one to be safe, so it is checked again.
        lifter = _Lifter(space, launch, body, boxes)
        lifter.run(body)
        if hazards.boxes(space, lifter.reads, lifter.writes):
            raise Underivable("it reads back what it has written to its tensors", launch.span)
    return tuple(lifter.build.nodes)


class _Lifter:
    def __init__(self, space: Space, launch: ir.Launch, body: ir.Block, boxes: dict[ir.Buffer, hazards.Box]) -> None:
        self.space, self.launch, self.boxes = space, launch, boxes
        self.build = Builder(space, launch.span)
        self.names: dict[ir.Expr, ir.Expr] = {
            var: ir.Const(0, var.dtype) for var in launch.blocks if var not in space.blocks
        }
        if launch.threads == 1:
            self.names[launch.thread] = ir.ZERO
        self.threads = launch.threads
        """How many run a statement outside `Parallel`."""
        self.current: dict[ir.Buffer, ir.Buffer] = {}
        """The tile that each on-chip buffer now holds."""
        held = (tile for box in boxes.values() for tile in (box.values, box.is_written))
        for buffer in dict.fromkeys(each.storage for each in (*ir.buffers_in(body), *held) if not is_tensor(each)):
            is_array = buffer.memory == ir.LOCAL and buffer.size is not ir.ONE
            form = flow.tile(buffer.name, buffer.shape, buffer.dtype, ir.FRAGMENT if is_array else buffer.memory)
            self.current[buffer] = self.build.zeros(dataclasses.replace(form, span=buffer.span))

        self.points: Points | None = None
        """Those of the `Parallel` that is being followed."""
        self.private: set[ir.Buffer] = set()
        """The local buffers that it writes. Their tiles have an element for each point."""
        self.guard: ir.Expr = ir.TRUE
        self.pending: list[_Store] = []

        self.written = ir.writes(body)
        self.around: tuple[ir.Expr, ...] = ()
        self.moment = 0
        self.reads: list[hazards.Touch] = []
        self.writes: list[hazards.Touch] = []

    def refusal(self, cause: str, fix: str | None = None) -> Underivable:
        return Underivable(cause, self.build.span, fix)

    def run(self, body: ir.Block) -> None:
        boxes, self.boxes = self.boxes, {}
        for tensor, box in boxes.items():
            at, points = self.space.over(box.values.shape)
            self.store(box.values, at, self.load(tensor, box.outside(at)), "set")
            self.flush(points)
        self.boxes = boxes
        self.block(body)
        self.boxes = {}
        for tensor, box in boxes.items():
            at, points = self.space.over(box.values.shape)
            self.guard = self.load(box.is_written, at) > 0
            self.store(tensor, box.outside(at), self.load(box.values, at), "set")
            self.flush(points)

    def block(self, block: ir.Block) -> None:
        for is_verbatim, run in itertools.groupby(block, self.needs_no_following):
            if is_verbatim:
                self.verbatim(tuple(run))
                continue
            for stmt in run:
                self.build.span = stmt.span or self.build.span
                if subset.matters(stmt):
                    self.statement(stmt)

    def needs_no_following(self, stmt: ir.Stmt) -> bool:
        return self.points is None and subset.rearranges_integers(stmt)

    def verbatim(self, block: ir.Block) -> None:
        """Integers have no gradient, and each of a sort's scattered stores would need a tile and a table of writers."""
        olds = tuple(self.current[buffer] for buffer in ir.buffers_in(block))
        for buffer in self.changed(block):
            self.current[buffer] = out = flow.like(self.current[buffer])
            self.build.add(flow.Verbatim(out, olds, block, buffer, span=block[0].span))

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let():
                self.name(stmt.var, self.value(stmt.value))
            case ir.Store():
                self.element(stmt.buffer, stmt.indices, stmt.value, "set")
            case ir.Atomic(op) if op != "load" and op != "exchange" and op != "cas" and stmt.result is None:
                self.element(stmt.buffer, stmt.indices, stmt.value, "set" if op == "store" else op)
            case ir.Accumulate():
                self.element(stmt.buffer, stmt.indices, stmt.value, stmt.op)
            case ir.If():
                self.branch(stmt)
            case ir.For():
                self.loop(stmt)
            case ir.Parallel():
                self.parallel(stmt)
            case ir.Copy(src, dst):
                self.write(dst, lambda at: self.load(src.buffer, self.at(src, at)))
            case ir.Fill(dst, value):
                self.write(dst, lambda _: self.value(value))
            case ir.Gemm():
                self.gemm(stmt)
            case ir.Reduce():
                self.reduce(stmt)
            case ir.Scan():
                self.scan(stmt)
            case _:
                raise self.refusal("the result of an atomic depends on the order in which threads run")

    # Values

    def value(self, expr: ir.Expr) -> ir.Expr:
        # `ir.rewrite` would offer an operand a second time, where an operator folds to it.
        @functools.cache
        def follow(part: ir.Expr) -> ir.Expr:
            if isinstance(part, ir.Address):
                raise self.refusal(f"it takes an address in {part.buffer.name}")
            if isinstance(part, ir.Load):
                return self.load(part.buffer, tuple(map(follow, part.indices)))
            if isinstance(part, ir.Op):
                return _narrow_sum(ir.apply(part.op, *map(follow, part.args), dtype=part.dtype))
            return self.names.get(part, part)

        return follow(expr)

    def values(self, exprs: Iterable[ir.Expr]) -> At:
        return tuple(map(self.value, exprs))

    def at(self, region: ir.Region, offsets: At) -> At:
        return dataclasses.replace(region, origin=self.values(region.origin)).at(offsets)

    def name(self, var: ir.Var, value: ir.Expr) -> None:
        is_work = isinstance(value, ir.Op) and value.dtype.is_float and bool(ir.loads_in(value))
        if self.points is None and (is_work or len(list(ir.parts(value))) > _LARGEST_INLINED):
            value = self.build.define(flow.tile(var.name, (), value.dtype, ir.LOCAL), lambda _: value)[0]
        self.names[var] = value

    def place(self, buffer: ir.Buffer, indices: At) -> tuple[ir.Load, ir.Expr]:
        """An element of a tensor or of an on-chip buffer's storage, and when an on-chip one exists."""
        subset.check_buffer(buffer, self.space, self.build.span)
        if is_tensor(buffer):
            return buffer[indices], ir.TRUE
        inside, storage = self.space.inside(indices, buffer.shape), buffer.storage
        if buffer.shape != storage.shape:
            indices = ir.unflatten(ir.flatten(indices, buffer.shape), storage.shape)
        if storage in self.private:
            indices = (*(self.points or ()), *indices)
        return ir.Load(storage, indices or (ir.ZERO,)), inside

    def load(self, buffer: ir.Buffer, indices: At) -> ir.Expr:
        if box := self.boxes.get(buffer):
            return self.load(box.values, box.within(self.space, indices))
        place, inside = self.place(buffer, indices)
        outside: ir.Expr = ir.Const(0, buffer.dtype)
        value: ir.Expr = place
        if not is_tensor(buffer):
            value = self.current[place.buffer][place.indices]
        elif (safe := self.launch.safe_value(buffer)) is not None:
            inside, outside = self.space.inside(indices, buffer.shape), self.value(safe)

        for store in self.pending:
            if store.place.buffer.storage is not buffer.storage:
                continue
            if store.op != "set" or store.place.buffer is not place.buffer:
                raise self.refusal(f"one loop both updates and reads {buffer.name}", "split the loop in two")
            holds = set(dataflow.conjuncts(store.guard)) <= {*dataflow.conjuncts(both(self.guard, inside)), ir.TRUE}
            hits = both(ir.TRUE if holds else store.guard, self.same(store.place, place))
            if is_tensor(buffer):
                hits = both(hits, self.space.inside(indices, buffer.shape))
            value = ir.select(hits, store.value, value)
        if is_tensor(buffer) and buffer.storage in self.written:
            self.reads.append(hazards.Touch(place, self.moment, self.around, self.build.span))
        return ir.select(inside, value, outside)

    def same(self, one: ir.Load, other: ir.Load) -> ir.Expr:
        pairs = zip(one.indices, other.indices, strict=True)
        return ir.all_of(ir.equal(self.space.facts.difference(a, b), 0) for a, b in pairs if a is not b)

    # Stores

    def element(self, buffer: ir.Buffer, indices: At, value: ir.Expr, op: Update) -> None:
        self.store(buffer, self.values(indices), self.value(value), op)
        if self.points is None:
            # Outside `Parallel`, each thread does an atomic for itself.
            self.flush({} if op == "set" else self.space.over([ir.as_expr(self.threads)])[1])

    def store(self, buffer: ir.Buffer, indices: At, value: ir.Expr, op: Update) -> None:
        if box := self.boxes.get(buffer):
            outside, self.guard = self.guard, both(self.guard, self.space.inside(indices, buffer.shape))
            self.store(box.values, at := box.within(self.space, indices), value, op)
            self.store(box.is_written, at, ir.ONE, op)
            self.guard = outside
            return
        place, inside = self.place(buffer, indices)
        store = _Store(place, ir.cast(value, buffer.dtype), op, both(self.guard, inside), self.build.span)
        for earlier in reversed(self.pending):
            if earlier.place is place and earlier.op == op == "set":
                self.pending.remove(earlier)
                guard = either(earlier.guard, store.guard)
                value = store.value if guard is store.guard else ir.select(store.guard, store.value, earlier.value)
                store = dataclasses.replace(store, value=value, guard=guard)
                break
            is_apart = earlier.place.buffer is place.buffer and self.same(earlier.place, place) is ir.FALSE
            if earlier.place.buffer.storage is buffer.storage and not is_apart:
                break
        self.pending.append(store)

    def flush(self, points: Points) -> None:
        # Simple values go first, so that those which contain them can load them. Each buffer keeps its order.
        sizes: dict[ir.Buffer, int] = {}
        for store in self.pending:
            sizes.setdefault(store.place.buffer.storage, len(list(ir.parts(store.value))))
        kept: dict[ir.Expr, ir.Expr] = {}
        span = self.build.span
        for store in sorted(self.pending, key=lambda store: sizes[store.place.buffer.storage]):
            self.build.span = store.span
            buffer, at = store.place.buffer, store.place.indices
            value = ir.substitute(store.value, kept)
            if is_tensor(buffer):
                self.writes.append(hazards.Touch(store.place, self.moment, self.around, store.span, store.op != "set"))
                own = without_repeats(points, (at, value, store.guard)) if store.op == "set" else points
                self.build.effect(buffer, at, value, own, store.op, store.guard)
                continue
            old = self.current[buffer]
            new = self.current[buffer] = self.build.update(old, old, at, value, points, store.op, store.guard)
            is_plain = store.op == "set" and store.guard is ir.TRUE and flow.sweeps(at, new.shape, points)
            if is_plain and isinstance(value, ir.Op) and value.dtype.is_float and buffer not in self.private:
                kept[store.value] = new[at]
        self.pending, self.moment, self.build.span = [], self.moment + 1, span

    def write(self, region: ir.Region, value_at: Callable[[At], ir.Expr]) -> None:
        offsets, points = self.space.over(self.values(region.shape))
        self.store(region.buffer, self.at(region, offsets), value_at(offsets), "set")
        self.flush(points)

    # Control flow

    def parallel(self, loop: ir.Parallel) -> None:
        at, points = self.space.over(self.values(loop.extents))
        self.names.update((var, ir.cast(index, var.dtype)) for var, index in zip(loop.vars, at, strict=True))
        self.private = {buffer for buffer in ir.writes(loop.body) if buffer.memory == ir.LOCAL}
        forms = {buffer: self.current[buffer] for buffer in ir.buffers_in(loop.body) if buffer in self.private}
        for buffer in forms:
            self.current[buffer] = each = flow.tile(buffer.name, (*points.values(), *buffer.shape), buffer.dtype)
            if subset.passes_between_points(loop, buffer):
                self.build.add(flow.Unknown(each, f"{buffer.name} passes between iterations of T.Parallel", _SHARES))
            else:
                self.build.zeros(each)
        self.points = points
        self.block(loop.body)
        self.flush(points)
        self.points, self.private, self.build.span = None, set(), loop.span
        for buffer, form in forms.items():
            self.current[buffer] = left = flow.like(form)
            self.build.add(flow.Unknown(left, f"{buffer.name} holds only one thread's share of T.Parallel", _SHARES))

    def branch(self, stmt: ir.If) -> None:
        condition = self.value(stmt.condition)
        if self.points is None and (thread := subset.chosen_thread(stmt, condition, self.launch)) is not None:
            threads, names, chosen = self.threads, self.names, {self.launch.thread: thread}
            self.threads, self.names = 1, chosen | {var: ir.substitute(value, chosen) for var, value in names.items()}
            self.branch(stmt)
            self.threads, self.names = threads, names
            return
        if isinstance(condition, ir.Const):
            self.block(stmt.then if condition.value else stmt.otherwise)
            return
        arms = [(test, arm) for test, arm in ((condition, stmt.then), (ir.negate(condition), stmt.otherwise)) if arm]
        if self.points is not None:
            for test, arm in arms:
                self.guarded(test, arm)
            return
        for buffer in self.changed([stmt]):
            if dataflow.needs_old_value([stmt], buffer) is False:
                self.current[buffer] = self.build.zeros(flow.like(self.current[buffer]))
        for test, arm in arms:
            self.nested(Loop(ir.Var("once"), test, (), (), span=stmt.span), arm, ir.TRUE)

    def guarded(self, test: ir.Expr, block: ir.Block) -> None:
        outside, self.guard = self.guard, both(self.guard, test)
        self.block(block)
        self.guard = outside

    def loop(self, loop: ir.For) -> None:
        extent = own = _narrow_length(self.space, self.value(loop.extent))
        count = ir.as_int(extent)
        if count is not None and count <= (1 if self.points is None else _MOST_UNROLLED):
            for step in range(count):
                self.names[loop.var] = ir.Const(step, loop.var.dtype)
                self.block(loop.body)
            return
        if self.points is not None:
            self.flush(self.points)
            if not ir.vars_in(own).isdisjoint(self.points):
                longest = flow.tile("longest", (), own.dtype)
                extent = self.build.update(longest, None, (ir.ZERO,), own, self.points, "max", self.guard)[0]
                self.space.bounds[extent] = own
        var = self.space.count(
            ir.Var(loop.var.name, loop.var.dtype if own.dtype == loop.extent.dtype else own.dtype), extent
        )
        self.names[loop.var] = ir.cast(var, loop.var.dtype)
        head = Loop(var, extent, (), (), loop.stages, loop.kind == "unrolled" and self.points is None, span=loop.span)
        inner = self.nested(head, loop.body, ir.TRUE if extent is own else var < own)
        outermost = [each.var if isinstance(each, ir.For) else None for each in self.launch.body]
        if loop.var in outermost and not self.around:
            # Until a reducer is finalised, each thread holds only its own share.
            shares = {each.buffer.storage for each in ir.walk(self.launch.body) if isinstance(each, ir.Accumulate)}
            for buffer in (inner.keys() & ir.writes(loop.body)) - shares:
                if buffer.memory != ir.LOCAL:
                    self.space.states[inner[buffer]] = State(outermost.index(loop.var), buffer)

    def changed(self, block: Iterable[ir.Stmt]) -> list[ir.Buffer]:
        written = ir.writes(block)
        for box in [box for tensor, box in self.boxes.items() if tensor.storage in written]:
            written |= {box.values, box.is_written}
        return [buffer for buffer in self.current if buffer in written]

    def nested(self, head: Loop, body: ir.Block, test: ir.Expr) -> dict[ir.Buffer, ir.Buffer]:
        """Gives the tile that each changing buffer holds at the start of an iteration."""
        outside, before, around = self.build, dict(self.current), self.around
        inner = {buffer: flow.like(before[buffer]) for buffer in self.changed(body)}
        self.build = Builder(self.space, head.span)
        self.current.update(inner)
        self.around = (*around, head.extent if head.is_branch else head.var)
        self.guarded(test, body)
        self.flush(self.points or {})
        carried = {key: Carried(before[key], tile, self.current[key], flow.like(tile)) for key, tile in inner.items()}
        outside.add(dataclasses.replace(head, carried=tuple(carried.values()), body=tuple(self.build.nodes)))
        self.build, self.around = outside, around
        self.current = before | {buffer: each.result for buffer, each in carried.items()}
        return inner

    # Tile operations

    def read(self, region: ir.Region, shape: At, dtype: ir.DType, memory: str = ir.FRAGMENT) -> ir.Buffer:
        """A region as a tile of its own, whose shape may have more extents of 1."""
        out = flow.tile(region.buffer.name, self.values(shape), dtype, memory)
        return self.build.define(out, lambda at: self.load(region.buffer, self.at(region, _moving(at))))

    def operand(self, region: ir.Region) -> ir.Region:
        buffer, origin = region.buffer, self.values(region.origin)
        last = tuple(start + (extent - 1) for start, extent in zip(origin, region.extents, strict=True))
        is_inside = all(self.space.inside(corner, buffer.shape) is ir.TRUE for corner in (origin, last))
        if buffer in self.current and is_inside:
            return ir.Region(self.current[buffer], origin, region.extents)
        return ir.Region.whole(self.read(region, region.extents[-2:], buffer.dtype, ir.SHARED))

    def gemm(self, stmt: ir.Gemm) -> None:
        a, b, clear = self.operand(stmt.a), self.operand(stmt.b), self.value(stmt.clear)
        held = self.read(stmt.c, stmt.c.extents[-2:], stmt.c.buffer.dtype)
        old = self.build.define(flow.like(held), lambda at: ir.select(clear, ir.Const(0, held.dtype), held[at]))
        out = flow.like(held)
        self.build.add(flow.Product(out, a, b, stmt.transpose_a, stmt.transpose_b, old, stmt.policy, stmt.may_truncate))
        self.write(stmt.c, lambda offsets: out[ir.Region.whole(out).at(offsets)])

    def reduce(self, stmt: ir.Reduce) -> None:
        src, dst = stmt.src, stmt.dst
        dtype = flow.wide(dst.buffer.dtype)
        offsets, points = self.space.over(self.values(src.shape))
        term = ir.cast(ir.cast(self.load(src.buffer, self.at(src, offsets)), dst.buffer.dtype), dtype)
        kept = tuple(offset for offset, axis in zip(offsets, src.axes, strict=True) if axis != stmt.axis)
        form = flow.tile(dst.buffer.name, self.values(dst.shape), dtype)
        term = ir.apply("abs", term) if stmt.absolute else term
        total = self.build.update(form, None, kept or (ir.ZERO,), term, points, stmt.op)

        def result(at: At) -> ir.Expr:
            value: ir.Expr = total[at or (ir.ZERO,)]
            if stmt.absolute and stmt.op == "max" and not ir.is_constant(src.shape):
                value = ir.binary("max", value, 0)
            if stmt.clear:
                return value
            return ir.apply(stmt.op, ir.cast(self.load(dst.buffer, self.at(dst, at)), dtype), value)

        self.write(dst, result)

    def scan(self, stmt: ir.Scan) -> None:
        src, dtype = stmt.src, stmt.dst.buffer.dtype
        narrow = self.read(src, src.shape, dtype)
        out = self.build.define(flow.tile(narrow.name, narrow.shape, flow.wide(dtype)), narrow.__getitem__)
        if stmt.axis in src.axes:
            terms, out = out, flow.like(out)
            self.build.add(flow.Scan(out, terms, src.axes.index(stmt.axis), stmt.op, stmt.reverse))
        self.write(stmt.dst, lambda at: out[at or (ir.ZERO,)])


def _widened(expr: ir.Expr) -> ir.Expr | None:
    """The int32 that an int64 is."""
    if isinstance(expr, ir.Const) and expr.dtype == ir.INT64 and 0 <= expr.value <= ir.INT32.largest:
        return ir.Const(expr.value, ir.INT32)
    is_cast = isinstance(expr, ir.Op) and (expr.op, expr.dtype, expr.args[0].dtype) == ("cast", ir.INT64, ir.INT32)
    return expr.args[0] if isinstance(expr, ir.Op) and is_cast else None


def _narrow_length(space: Space, extent: ir.Expr) -> ir.Expr:
    """A loop between two run-time bounds is traced in int64, which would hide how its index steps through tensors."""
    if isinstance(extent, ir.Op) and extent.op == "sub":
        stop, start = map(_widened, extent.args)
        if stop is not None and start is not None:
            is_plain = not ir.loads_in(extent) and space.facts.interval(start)[0] >= 0
            return (stop if is_plain else ir.binary("max", stop, start)) - start
    return extent


def _narrow_sum(expr: ir.Expr) -> ir.Expr:
    match expr:
        case ir.Op("cast", (ir.Op("add", terms),)) if expr.dtype == ir.INT32:
            one, other = map(_widened, terms)
            return expr if one is None or other is None else one + other
    return expr


def _moving(at: At) -> At:
    return tuple(index for index in at if index is not ir.ZERO)
