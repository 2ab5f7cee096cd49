"""The reverse sweep: a flow is done again, and then each node hands its gradient to its operands, last node first.

A loop's body is done again in each iteration of the reversed loop. If that needs what the loop carried, as a
recurrence does and a sum does not, the first run saves it to a workspace.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow, rules
from tilelang_core.transforms.gradient.build import At, Builder, both, is_exact
from tilelang_core.transforms.gradient.flow import (
    Alias,
    Carried,
    Flow,
    Loop,
    Node,
    Points,
    Product,
    Scan,
    Underivable,
    Value,
    Write,
    is_tensor,
)
from tilelang_core.transforms.gradient.simplify import simplified
from tilelang_core.transforms.gradient.space import Space


@dataclass(frozen=True)
class Task:
    space: Space
    active: set[Value]
    wild: set[Value]
    seed: Callable[[Write], tuple[ir.Expr, ir.Expr]]
    """For a write to a tensor: the gradient of what it writes, and the condition under which that counts."""
    scalars: Mapping[ir.Expr, ir.Buffer]
    """For each active scalar parameter, a tensor of one element that stands for it."""


def reverse(nodes: Flow, task: Task) -> Flow:
    """In the result, a write that adds to a tensor stands for adding to its gradient. One that sets is a tape's."""
    return _Sweep(task).run(nodes)


def _gradient_tile(tile: ir.Buffer) -> ir.Buffer:
    return flow.tile(f"d_{tile.name}", tile.shape, flow.wide(tile.dtype))


class _Sweep:
    def __init__(self, task: Task) -> None:
        self.task, self.space, self.active = task, task.space, task.active
        self.build = Builder(task.space)
        self.gradients: dict[ir.Buffer, ir.Buffer] = {}
        """What each tile has received so far."""
        self.taping: dict[Node, Loop] = {}
        self.makers: dict[ir.Buffer, Write] = {}

    def run(self, nodes: Flow) -> Flow:
        self.makers = {node.out: node for node in nodes if isinstance(node, Write) and node.is_dense}
        for node in reversed(nodes):
            self.build.span = node.span
            if isinstance(node, Loop):
                self.loop(node)
            elif isinstance(node, Write) and is_tensor(node.out):
                self.pull_back(node, *self.task.seed(node))
            elif (gradient := self.gradients.get(node.defines[0])) is not None:
                self.node(node, gradient)
        again = (each for node in nodes for each in self.again(node))
        return (*again, *self.build.nodes)

    def again(self, node: Node) -> Flow:
        return (self.taping[node],) if node in self.taping else flow.without_effects((node,))

    def node(self, node: Node, gradient: ir.Buffer) -> None:
        match node:
            case Write():
                self.write(node, gradient)
            case Product():
                self.product(node, gradient)
            case Scan():
                self.scan(node, gradient)
            case Alias():
                self.add_all(node.standing_for, gradient)

    # Handing gradients on

    def add_all(self, tile: ir.Buffer | None, gradient: ir.Buffer) -> None:
        if tile is not None and tile in self.active:
            at, points = self.space.over(tile.shape)
            self.add(tile[at], gradient[at], points)

    def add(self, source: ir.Expr, gradient: ir.Expr, points: Points) -> None:
        element = source if isinstance(source, ir.Load) else self.task.scalars[source][0]
        buffer, at = element.buffer, element.indices
        gradient = ir.cast(gradient, flow.wide(buffer.dtype))
        if is_tensor(buffer):
            summed = self.build.summed_first(f"d_{buffer.name}", at, gradient, points, "add", ir.TRUE)
            self.build.effect(buffer, at, *(summed or (gradient, points)), "add", ir.TRUE)
        else:
            old = self.gradients.get(buffer)
            self.gradients[buffer] = self.build.update(_gradient_tile(buffer), old, at, gradient, points, "add")

    def pull_back(self, node: Write, seed: ir.Expr, counts: ir.Expr = ir.TRUE) -> None:
        leaves = rules.pull_back(node.value, seed, both(node.guard, counts), self.active, node.span)
        if node.is_dense and isinstance(node.value, ir.Op) and node.value.op in rules.FROM_RESULT:
            leaves = {leaf: ir.substitute(d, {node.value: node.out[node.indices]}) for leaf, d in leaves.items()}
        # The terms of a sum have one gradient, which is computed once.
        counts_of = Counter(leaves.values())
        repeated = (each for each, count in counts_of.items() if count > 1 and not is_exact(each))
        kept = {
            each: self.build.gathered("d_sum", each, node.points) for each in repeated if ir.is_constant(node.extents)
        }
        for source, gradient in leaves.items():
            self.add(source, kept.get(gradient, gradient), node.points)

    # Nodes

    def write(self, node: Write, gradient: ir.Buffer) -> None:
        at = node.indices
        if node.op in ("max", "min"):
            self.extremum(node, gradient)
            return
        self.pull_back(node, gradient[at])
        if node.op == "set" and node.old in self.active:
            zero = ir.Const(0, gradient.dtype)
            self.build.add(dataclasses.replace(node, out=(left := flow.like(gradient)), value=zero, old=gradient))
            gradient = left
        self.add_all(node.old, gradient)

    def extremum(self, node: Write, gradient: ir.Buffer) -> None:
        """The terms that tie share the gradient."""
        if not is_exact(node.value):
            cause = f"the terms of this {node.op} are too many to keep"
            raise Underivable(cause, node.span, "reduce a tile of constant shape")
        at, one = node.indices, ir.Const(1, gradient.dtype)
        wins = ir.equal(node.value, node.out[at])
        form = flow.tile("ties", gradient.shape, gradient.dtype)
        ties = self.build.update(form, None, at, ir.select(both(node.guard, wins), one, 0), node.points, "add")
        shares = self.build.define(flow.like(gradient), lambda i: ir.binary("div", gradient[i], ties[i]))
        self.pull_back(node, shares[at], wins)

    def scan(self, node: Scan, gradient: ir.Buffer) -> None:
        if node.op == "add":
            self.build.add(Scan(summed := flow.like(gradient), gradient, node.axis, "add", not node.reverse))
            self.add_all(node.src, summed)
            return

        def turned(position: ir.Expr) -> ir.Expr:
            return node.src.shape[node.axis] - 1 - position if node.reverse else position

        def record(at: At) -> ir.Expr:
            return ir.select(ir.equal(node.src[at], node.out[at]), turned(at[node.axis]), 0)

        # Each result is the latest element that equalled the running extremum.
        records = self.build.define(flow.tile("records", node.src.shape, ir.INT32), record)
        self.build.add(Scan(latest := flow.like(records), records, node.axis, "max", node.reverse))
        at, points = self.space.over(node.src.shape)
        self.add(node.src[(*at[: node.axis], turned(latest[at]), *at[node.axis + 1 :])], gradient[at], points)

    def product(self, node: Product, gradient: ir.Buffer) -> None:
        self.add_all(node.old, gradient)
        # The matrix unit takes gradients in the operands' type, as torch's does. Eight bits are too few for one.
        types = {ir.BFLOAT16 if each.buffer.dtype.bits < 16 else each.buffer.dtype for each in (node.a, node.b)}
        is_alike = len(types) == 1 and all(each.buffer.dtype.is_float for each in (node.a, node.b))
        dtype = types.pop() if is_alike else gradient.dtype
        memory = ir.SHARED if node.b.buffer in self.active or node.transpose_a else ir.FRAGMENT
        narrow = self.build.define(flow.tile(gradient.name, gradient.shape, dtype, memory), gradient.__getitem__)
        d_c = ir.Region.whole(narrow)

        if node.a.buffer in self.active:
            b = self.factor(node.b, dtype)
            if node.transpose_a:
                self.multiply(node, node.a, b, d_c, node.transpose_b, True)
            else:
                self.multiply(node, node.a, d_c, b, False, not node.transpose_b)
        if node.b.buffer in self.active:
            a = self.factor(node.a, dtype)
            if node.transpose_b:
                self.multiply(node, node.b, d_c, a, True, node.transpose_a)
            else:
                self.multiply(node, node.b, a, d_c, not node.transpose_a, False)

    def factor(self, region: ir.Region, dtype: ir.DType) -> ir.Region:
        """A row of padding may hold NaNs, which its gradient of zero would not keep out of a product."""
        tile = region.buffer
        if tile not in self.task.wild and tile.dtype == dtype:
            return region

        def element(at: At) -> ir.Expr:
            value = self.before_narrowing(tile, dtype)[_in_matrix(region, at)]
            is_finite = ir.apply("abs", ir.cast(value, flow.wide(value.dtype))) <= tile.dtype.largest
            return ir.select(is_finite, value, 0) if tile in self.task.wild and tile.dtype.is_float else value

        return ir.Region.whole(self.build.define(flow.tile(tile.name, region.extents[-2:], dtype, ir.SHARED), element))

    def before_narrowing(self, tile: ir.Buffer, dtype: ir.DType) -> ir.Buffer:
        """The wide tile that was only cast to give this one, if it is to be cast to the same type again."""
        maker = self.makers.get(tile)
        loads = ir.loads_in(maker.value) if maker and tile.dtype == dtype else []
        if maker and len(loads) == 1 and maker.value is ir.cast(loads[0], dtype) and loads[0].indices == maker.indices:
            source = loads[0].buffer
            return source if source.dtype == flow.wide(dtype) and source.memory == ir.FRAGMENT else tile
        return tile

    def multiply(
        self, node: Product, operand: ir.Region, a: ir.Region, b: ir.Region, flip_a: bool, flip_b: bool
    ) -> None:
        tile = operand.buffer
        dtype = ir.FLOAT64 if ir.FLOAT64 in (tile.dtype, a.buffer.dtype) else ir.FLOAT32
        out = flow.tile(f"d_{tile.name}", operand.extents[-2:], dtype)
        is_direct = operand.is_whole and (out.shape, dtype) == (tile.shape, flow.wide(tile.dtype))
        old = self.gradients.get(tile) if is_direct else None
        policy = node.policy if operand is node.a and not node.transpose_a else "square"
        self.build.add(Product(out, a, b, flip_a, flip_b, old, policy, node.may_truncate))
        if is_direct:
            self.gradients[tile] = out
        else:
            at, points = self.space.over(out.shape)
            self.add(tile[_in_matrix(operand, at)], out[at], points)

    # Loops

    def so_far(self, tile: ir.Buffer) -> ir.Buffer:
        return self.gradients.get(tile) or self.build.zeros(_gradient_tile(tile))

    def loop(self, loop: Loop) -> None:
        states = [each for each in loop.carried if each.result in self.gradients]
        if not states and not any(flow.sites(loop.body)):
            return
        # Renaming makes new nodes, and `owners.py` knows each store by its identity.
        if loop.is_branch and not any(flow.sites(loop.body)):
            # The gradient of a sum then passes through it unchanged, as it does through a loop.
            names = {each.init: each.inner for each in states if each.init in self.active}
            loop = dataclasses.replace(loop, body=flow.renamed(loop.body, names))
        visible = {each for each in loop.inner_uses & self.active if isinstance(each, ir.Buffer)}
        visible -= {each.inner for each in loop.carried}
        # In order of appearance, so that the same program always gives the same text.
        outer = [each for each in flow.tiles_in(loop) if each in visible]
        while True:
            inside = _Sweep(self.task)
            inside.build.span = loop.span
            sums = {tile: _gradient_tile(tile) for tile in outer}
            inside.gradients.update(sums)
            arriving = {each: _gradient_tile(each.inner) for each in states}
            for each, gradient in arriving.items():
                inside.add_all(each.next, gradient)
            body = inside.run(loop.body)
            reached = [each for each in loop.carried if each in states or each.inner in inside.gradients]
            if loop.is_branch or len(reached) == len(states):
                break
            states = reached

        inside.build.nodes = []
        back: dict[ir.Buffer, Carried] = {}
        for tile, inner in sums.items():
            back[tile] = Carried(self.so_far(tile), inner, inside.so_far(tile), flow.like(inner))
        for each in reached:
            inner = arriving.get(each) or _gradient_tile(each.inner)
            back[each.inner] = Carried(self.so_far(each.result), inner, inside.so_far(each.inner), flow.like(inner))
        turned = dataclasses.replace(
            loop, carried=tuple(back.values()), body=(*body, *inside.build.nodes), backwards=True
        )
        self.build.nodes += self.with_states(loop, turned, {back[each.inner].result for each in reached})
        self.gradients.update({tile: back[tile].result for tile in outer if back[tile].next is not back[tile].inner})
        for each in reached:
            self.add_all(each.init, back[each.inner].result)

    def with_states(self, loop: Loop, turned: Loop, chained: set[ir.Buffer]) -> Flow:
        """Gives each iteration of `turned` what `loop` carried into that iteration, where it needs it.

        `chained` are the results that are gradients of states. The others are sums, whose order is free.
        """
        if loop.is_branch:
            return flow.renamed((turned,), {each.inner: each.init for each in loop.carried})
        plain = simplified((turned,), turned.defines, final=True)
        used = flow.needs(plain)
        if all(chained.isdisjoint(node.defines) for node in plain if isinstance(node, Loop)):
            turned = dataclasses.replace(turned, backwards=False)
        states = [each for each in loop.carried if each.inner in used]
        restore, save = Builder(self.space, loop.span), Builder(self.space, loop.span)
        if states and (most := self.space.most(loop.extent)) is not None:
            for each in states:
                self.tape(each.inner, loop.var, most, save, restore)
            self.taping[loop] = dataclasses.replace(loop, body=(*save.nodes, *flow.without_effects(loop.body)))
        elif states:
            self.run_up_to(loop, restore)
        return (dataclasses.replace(turned, body=(*restore.nodes, *turned.body)),)

    def tape(self, state: ir.Buffer, step: ir.Var, most: ir.Expr, save: Builder, restore: Builder) -> None:
        blocks = self.space.blocks
        grid = [ir.binary("max", extent, 0) for extent in blocks.values()]
        dtype = ir.INT32 if state.dtype == ir.BOOL or state.dtype.bits < 8 else state.dtype
        dtype = ir.FLOAT32 if state.dtype.is_float and state.dtype.bits < 8 else dtype
        tape = ir.Buffer(f"{state.name}_saved", (ir.product(grid), most, *state.shape), dtype, ir.GLOBAL)
        where = (ir.flatten(list(blocks), grid), step)
        at, points = self.space.over(state.shape)
        save.effect(tape, (*where, *at), ir.cast(state[at], dtype), points, "set", ir.TRUE)
        # Only collective accesses to a tensor are ordered, so a variable comes back by way of a fragment.
        memory = ir.FRAGMENT if state.memory == ir.LOCAL else state.memory
        loaded = restore.define(flow.tile(state.name, state.shape, dtype, memory), lambda at: tape[(*where, *at)])
        restore.define(state, loaded.__getitem__)

    def run_up_to(self, loop: Loop, restore: Builder) -> None:
        """Data decides the loop's length, so no workspace can be sized. Each iteration starts again from the first."""
        var = self.space.count(ir.Var(loop.var.name, loop.var.dtype), loop.var)
        fresh = {each.inner: flow.like(each.inner) for each in loop.carried}
        carried = [
            Carried(each.init, fresh[each.inner], fresh.get(each.next, each.next), each.inner) for each in loop.carried
        ]
        body = flow.renamed(flow.without_effects(loop.body), {loop.var: var, **fresh})
        restore.add(dataclasses.replace(loop, var=var, extent=loop.var, carried=tuple(carried), body=body))


def _in_matrix(region: ir.Region, at: At) -> At:
    return (*region.origin[:-2], *(start + offset for start, offset in zip(region.origin[-2:], at, strict=True)))
