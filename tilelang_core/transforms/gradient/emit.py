"""Turns a flow back into IR. A tile takes over the buffer of one that it updates, if nothing needs that any more."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilelang_core import ir
from tilelang_core.errors import CompilerBug
from tilelang_core.transforms.gradient import flow
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Product, Scan, Underivable, Value, Write, is_tensor
from tilelang_core.transforms.gradient.space import Space

_LARGEST_REPEATED = 12
"""An index with so few parts stays whole, where the passes look for it."""


def emit(space: Space, nodes: Flow, variables: Mapping[ir.Var, ir.Expr], in_order: bool) -> ir.Block:
    """With `in_order`, sums of floats need no atomics: the caller has seen to it that blocks never meet."""
    return tuple(_Scope(space, in_order, dict(variables.items()), {}, set()).block(nodes, ()))


@dataclasses.dataclass
class _Scope:
    space: Space
    in_order: bool
    homes: dict[Any, Any]
    """The buffer of each tile, and the value of each variable."""
    constants: dict[ir.Buffer, ir.Expr]
    own: set[ir.Buffer]
    """The tiles that may be overwritten here. Those from outside a loop are needed by its next iteration."""
    live: set[Value] = dataclasses.field(default_factory=set)
    """What is needed after the current node."""

    def block(self, nodes: Flow, wanted: Iterable[Value]) -> list[ir.Stmt]:
        after = [set(wanted)]
        for node in reversed(nodes[1:]):
            after.append(flow.needs((node,), after[-1]))
        result: list[ir.Stmt] = []
        for node in nodes:
            self.live = after.pop()
            result += ir.located(self.node(node), ir.Stmt(span=node.span))
            self.own.update(node.defines)
        return result

    def node(self, node: Node) -> Iterator[ir.Stmt]:
        match node:
            case Write():
                yield from self.write(node)
            case Product():
                a, b = ir.substitute((node.a, node.b), self.homes)
                yield from self.start(node.out, node.old, {node.a.buffer, node.b.buffer})
                c, clear = ir.Region.whole(self.homes[node.out]), ir.Const(node.old is None, ir.BOOL)
                flips = node.transpose_a, node.transpose_b
                yield ir.Gemm(a, b, c, *flips, clear, node.policy, may_truncate=node.may_truncate)
            case Scan():
                src, dst = map(ir.Region.whole, (self.homes[node.src], self.allocate(node.out)))
                yield ir.Scan(src, dst, node.axis, node.op, node.reverse)
            case flow.Verbatim():
                yield from self.verbatim(node)
            case Loop():
                yield from self.loop(node)
            case _:
                raise CompilerBug(f"a {type(node).__name__} is left in a derived program", node.span)

    def verbatim(self, node: flow.Verbatim) -> Iterator[ir.Stmt]:
        homes: dict[ir.Buffer, ir.Buffer] = {}
        for buffer, old in zip(ir.buffers_in(node.statements), node.olds, strict=True):
            tile = node.out if buffer is node.result else flow.like(buffer)
            yield from self.start(tile, old, [old] * (node.olds.count(old) > 1))
            homes[buffer] = self.homes[tile]
        yield from ir.clone(node.statements, homes)

    def allocate(self, tile: ir.Buffer) -> ir.Buffer:
        if tile.memory != ir.SHARED and not ir.is_constant(tile.shape):
            raise Underivable(f"{tile.name} has a run-time size", tile.span, "work in tiles of a constant size")
        self.homes[tile] = home = flow.like(tile)
        return home

    def can_take(self, old: ir.Buffer, out: ir.Buffer) -> bool:
        is_alike = (old.shape, old.dtype, old.memory) == (out.shape, out.dtype, out.memory)
        return is_alike and old in self.own and old not in self.live

    def start(self, out: ir.Buffer, old: ir.Buffer | None, read: Iterable[object]) -> Iterator[ir.Stmt]:
        """Gives `out` a buffer that holds `old`."""
        if old is not None and self.can_take(old, out) and old not in read:
            self.own.remove(old)
            self.homes[out] = self.homes[old]
            return
        home = self.allocate(out)
        if old is not None:
            yield _fill(home, self.constants[old]) if old in self.constants else _copy(self.homes[old], home)

    def write(self, node: Write) -> Iterator[ir.Stmt]:
        out, read = node.out, flow.values_in(node.indices, node.value, node.guard, node.extents)
        if node.is_dense:
            loads = ir.loads_in(node.value)
            elsewhere = {load.buffer for load in loads if load.indices != node.indices}
            spent = (load.buffer for load in loads if load.buffer not in elsewhere and self.can_take(load.buffer, out))
            yield from self.start(out, next(spent, None), ())
            if isinstance(node.value, ir.Const):
                self.constants[out] = node.value
        elif not is_tensor(out):
            yield from self.start(out, node.old, read)
            if node.old is None:
                yield _fill(self.homes[out], flow.identity(node.op, out.dtype))
        yield from self.update(node)

    def update(self, node: Write) -> Iterator[ir.Stmt]:
        out, points = self.homes.get(node.out, node.out), node.points
        if whole := self.as_tile_operation(node, out):
            yield whole
            return
        fresh = {var: ir.Var(var.name, var.dtype) for var in points}
        operands = (node.indices, node.value, node.guard, node.extents)
        at, value, guard, extents = ir.substitute(operands, {**self.homes, **fresh})
        apart = set(points) if node.op == "set" else self.space.determined(node.indices, points, (), node.guard)
        serial: list[ir.Var] = []
        stmt: ir.Stmt
        if node.op == "set":
            stmt = ir.Store(out, at, value)
        elif out.memory == ir.FRAGMENT and apart != set(points):
            stmt = ir.Accumulate(out, at, value, node.op)
        elif (self.in_order and out.dtype.is_float) or (apart == set(points) and not is_tensor(out)):
            stmt, serial = ir.Store(out, at, ir.apply(node.op, out[at], value)), [v for v in points if v not in apart]
        else:
            stmt = ir.Atomic(node.op, out, at, value)

        body = ir.when(guard, _with_names(stmt))
        spans = dict(zip(points, extents, strict=True))
        for var in reversed(serial):
            body = (ir.For(fresh[var], spans.pop(var), body),)
        if out.memory == ir.LOCAL:
            yield from body
        else:
            variables = tuple(map(fresh.__getitem__, spans)) or (ir.Var("i"),)
            yield ir.Parallel(variables, tuple(spans.values()) or (ir.ONE,), body)
        if isinstance(stmt, ir.Accumulate):
            yield ir.Finalize(out, stmt.op)

    def as_tile_operation(self, node: Write, out: ir.Buffer) -> ir.Stmt | None:
        if node.guard is not ir.TRUE or out.memory == ir.LOCAL or not ir.is_constant(node.extents):
            return None
        used = ir.vars_in(node.indices)
        kept = {var: extent for var, extent in node.points.items() if var in used}
        dst = self.region(out, node.indices, kept)
        if dst is None or (node.op == "set" and len(kept) < len(node.vars)):
            return None
        if node.op == "set" and isinstance(node.value, ir.Const):
            return ir.Fill(dst, node.value)
        element = node.value.args[0] if isinstance(node.value, ir.Op) and node.value.op == "cast" else node.value
        if not isinstance(element, ir.Load) or element.buffer.memory == ir.LOCAL:
            return None
        src = self.region(self.homes.get(element.buffer, element.buffer), element.indices, node.points)
        if src is None or src.buffer.storage is out.storage:
            return None
        if node.op == "set":
            return ir.Copy(src, dst)
        dropped = [axis for axis, var in zip(src.axes, node.vars, strict=True) if var not in kept]
        is_reduction = len(dropped) == 1 and out.memory == ir.FRAGMENT and not is_tensor(src.buffer)
        return ir.Reduce(src, dst, dropped[0], node.op, clear=False) if is_reduction else None

    def region(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], points: flow.Points) -> ir.Region | None:
        """The box that the indices run through, if they take the points' variables in order and in steps of 1."""
        waiting, origin, extents = list(points), [], []
        for index in indices:
            moving = [var for var in points if var in ir.vars_in(index)]
            start = ir.substitute(index, {var: ir.Const(0, var.dtype) for var in moving})
            if moving and (
                moving != waiting[:1] or ir.as_int(self.space.facts.difference(index, start + moving[0])) != 0
            ):
                return None
            origin.append(start)
            extents.append(points[waiting.pop(0)] if moving else ir.ONE)
        return None if waiting else ir.Region(buffer, ir.substitute(tuple(origin), self.homes), tuple(extents))

    def loop(self, loop: Loop) -> Iterator[ir.Stmt]:
        start, extent = ir.substitute((loop.start, loop.extent), self.homes)
        if loop.backwards and not loop.is_branch and ir.loads_in(extent):
            yield ir.Let(length := ir.Var("count", extent.dtype), extent)
            extent = length
        inits = [each.init for each in loop.carried]
        if loop.is_branch:
            names = {each.init: each.inner for each in loop.carried}
            carried = tuple(each._replace(next=names.get(each.next, each.next)) for each in loop.carried)
            loop = dataclasses.replace(loop, carried=carried, body=flow.renamed(loop.body, names))
        # A buffer can be taken over only once the other states have had their copies of it.
        for position, each in enumerate(loop.carried):
            yield from self.start(each.inner, each.init, {*loop.inner_uses, *inits[position + 1 :]})
        states = [self.homes[each.inner] for each in loop.carried]

        var = ir.Var(loop.var.name, loop.var.dtype)
        homes = {**self.homes, loop.var: ir.cast(extent - 1 - var, var.dtype) if loop.backwards else start + var}
        inside = _Scope(self.space, self.in_order, homes, dict(self.constants), {each.inner for each in loop.carried})
        body = inside.block(loop.body, (each.next for each in loop.carried))
        moves = [(homes[each.next], state) for each, state in zip(loop.carried, states, strict=True)]
        body += _moved_at_once([(source, state) for source, state in moves if source is not state])
        self.homes.update(zip(loop.defines, states, strict=True))
        if loop.is_branch:
            yield from ir.when(extent, body)
        else:
            count = self.space.facts.difference(extent, start)
            yield ir.For(var, count, tuple(body), "unrolled" if loop.unrolled else "serial", loop.stages)


def _fill(buffer: ir.Buffer, value: ir.Expr) -> ir.Stmt:
    if buffer.memory == ir.LOCAL:
        return ir.Store(buffer, (ir.ZERO,), value)
    return ir.Fill(ir.Region.whole(buffer), value)


def _copy(src: ir.Buffer, dst: ir.Buffer) -> ir.Stmt:
    if ir.LOCAL in (src.memory, dst.memory):
        return _fill(dst, src[(0,) * len(src.shape)])
    return ir.Copy(ir.Region.whole(src), ir.Region.whole(dst))


def _moved_at_once(moves: list[tuple[ir.Buffer, ir.Buffer]]) -> list[ir.Stmt]:
    overwritten = {dst for _, dst in moves}
    held = {src: flow.like(src) for src, _ in moves if src in overwritten}
    return [*(_copy(src, copy) for src, copy in held.items()), *(_copy(held.get(src, src), dst) for src, dst in moves)]


def _with_names(stmt: ir.Stmt) -> ir.Block:
    """Names the parts that are used twice. Printed as a tree, a chain of those would double at each link."""
    parts = [part for part in ir.parts(stmt) if isinstance(part, ir.Op | ir.Load)]
    uses = Counter(arg for part in parts for arg in (part.args if isinstance(part, ir.Op) else part.indices))
    shared = {
        part
        for part in parts
        if isinstance(part, ir.Op) and uses[part] > 1
        if not part.dtype.is_integer or len(list(ir.parts(part))) > _LARGEST_REPEATED
    }
    lets: list[ir.Stmt] = []
    names: dict[ir.Expr, ir.Expr] = {}

    def name(part: ir.Expr) -> None:
        for operand in part.args if isinstance(part, ir.Op) else part.indices if isinstance(part, ir.Load) else ():
            if operand not in seen:
                seen.add(operand)
                name(operand)
        if part in shared:
            lets.append(ir.Let(var := ir.Var("t", part.dtype), ir.substitute(part, names)))
            names[part] = var

    seen: set[ir.Expr] = set()
    for part in parts:
        if part not in seen:
            seen.add(part)
            name(part)
    return (*lets, ir.substitute(stmt, names))
