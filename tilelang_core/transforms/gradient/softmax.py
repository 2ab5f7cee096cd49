"""Takes out of the gradient's way a maximum that is only there to keep exponentials in range.

If no result changes when a maximum is shifted, as in a softmax, it gets no gradient.

A loop may keep a running maximum m, and sums s that it rescales as m grows. Suppose that shifting the new m by t scales
the new s by exp(a·t), and that shifting the old m has no effect once the old s is scaled like that. Then the loop gives
the same sums with its final maximum in the place of every m. That loop only accumulates, so its gradient needs nothing
from each iteration. It is never run: the values come from the author's loop, and only the gradient takes the new one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow, guards
from tilelang_core.transforms.gradient.build import At, Builder
from tilelang_core.transforms.gradient.flow import Alias, Carried, Flow, Loop, Node, Write
from tilelang_core.transforms.gradient.simplify import simplified
from tilelang_core.transforms.gradient.space import Space
from tilelang_core.transforms.gradient.weights import Moving, Plain, Weights, is_steady, of_gauge


def with_fixed_maxima(space: Space, nodes: Flow, wanted: tuple[ir.Buffer, ...] = ()) -> Flow:
    result: list[Node] = []
    zeros = {node.out for node in nodes if isinstance(node, Write) and node.is_dense and _is_zero(node.value)}
    empty_at: dict[ir.Buffer, set[ir.Buffer]] = {}
    maxima: dict[ir.Buffer, dict[ir.Buffer, ir.Buffer]] = {}
    for node in nodes:
        if isinstance(node, Loop) and (online := _Online.find(space, node, zeros, empty_at)):
            result += online.rewritten()
            maxima[online.peak.result] = online.shortcuts
            empty_at[online.peak.result] = {each.result for each in online.sums} if online.starts_empty else set()
        elif isinstance(node, Loop):
            body = with_fixed_maxima(space, node.body, tuple(each.next for each in node.carried))
            result.append(dataclasses.replace(node, body=body))
        else:
            result.append(node)
            if isinstance(node, Write) and node.defines and node.out.dtype.is_float and _is_maximum(node):
                maxima[node.out] = {}

    # A later maximum may be taken over an earlier one, so it must be out of the way first.
    for position, node in reversed(list(enumerate(result))):
        if isinstance(node, Write | Alias) and node.out in maxima:
            weights = Weights(space, node.out, {}).follow(tuple(result[position + 1 :]))
            if not weights.moves_a_tensor and all(is_steady(weights.of(tile)) for tile in wanted):
                value = flow.like(node.out)
                rest = flow.renamed(tuple(result[position + 1 :]), maxima[node.out])
                result[position:] = dataclasses.replace(node, out=value), Alias(node.out, value), *rest
    return tuple(result)


def _is_zero(value: ir.Expr) -> bool:
    return isinstance(value, ir.Const) and value.value == 0


def _is_maximum(node: Write) -> bool:
    return node.op in ("max", "min") or (node.is_dense and isinstance(node.value, ir.Op) and node.value.op == "max")


def _wrapped(loop: Loop, condition: ir.Expr) -> Loop:
    if condition is ir.TRUE:
        return loop
    steps = tuple(Carried(each.inner, flow.like(each.inner), each.next, flow.like(each.inner)) for each in loop.carried)
    carried = tuple(each._replace(next=step.result) for each, step in zip(loop.carried, steps, strict=True))
    branch = Loop(ir.Var("once"), condition, steps, loop.body, span=loop.span)
    return dataclasses.replace(loop, carried=carried, body=(branch,))


@dataclasses.dataclass
class _Online:
    space: Space
    loop: Loop
    condition: ir.Expr
    peak: Carried
    step: Write
    """It defines the new maximum."""
    term: ir.Expr | None
    """If set, the new maximum is the greater of the old one and this. Some authors take only the latest tile's."""
    sums: dict[Carried, Moving]
    zeros: set[ir.Buffer]
    starts_empty: bool
    shortcuts: dict[ir.Buffer, ir.Buffer] = dataclasses.field(default_factory=dict)
    """Tiles that others can stand for, if the maximum turns out to need no gradient."""

    @staticmethod
    def find(
        space: Space, loop: Loop, zeros: set[ir.Buffer], empty_at: dict[ir.Buffer, set[ir.Buffer]]
    ) -> _Online | None:
        """`empty_at` has the tiles that are zero wherever an earlier maximum is -inf."""
        if loop.is_branch:
            return None
        loop, condition = flow.unwrapped(loop)
        loop = _with_old_maxima_first(loop)
        steps = {node.out: node for node in loop.body if isinstance(node, Write)}
        for peak in loop.carried:
            step = steps.get(peak.next)
            if step is None or not step.out.dtype.is_float or not _comes_from_maximum(step, steps):
                continue
            if (found := _rescaled_sums(space, loop, peak, step)) is None:
                continue
            (sums, tests_infinity), term = found, _running_term(loop, peak, step)
            starts_empty = term is not None and {each.init for each in sums} <= zeros | empty_at.get(peak.init, set())
            if term is None and (tests_infinity or not sums or any(each.rate > 0 for each in sums.values())):
                continue
            if term is None and not _keeps_every_term(space, loop, peak, step, sums):
                continue
            is_safe = term is not None and starts_empty and guards.starts_from_nothing(loop.body, peak, term, sums)
            if is_safe or not tests_infinity:
                return _Online(space, loop, condition, peak, step, term, sums, zeros, is_safe)
        return None

    def rewritten(self) -> Flow:
        loop, peak = self.loop, self.peak
        build = Builder(self.space, loop.span)
        values = {each: flow.like(each.result) for each in loop.carried}
        highest = self.run_running(build, values, self.term) if self.term is not None else self.run_other(build, values)
        build.add(Alias(fixed := flow.like(peak.result), highest))

        carried = []
        for each in loop.carried:
            if each in self.sums:
                init = each.init if each.init in self.zeros else self.rescaled(build, each, each.init, peak.init, fixed)
                carried.append(each._replace(init=init, result=flow.like(each.result)))
            elif each is not peak:
                carried.append(each)
        self.add_loop(build, carried, _under(self.space, fixed, loop, peak, self.step))

        for each, summed in zip((each for each in loop.carried if each is not peak), carried, strict=True):
            if each in self.sums:
                value = values[each]
                value = value if highest is values[peak] else self.rescaled(build, each, value, values[peak], fixed)
                build.add(Alias(total := flow.like(each.result), value, summed.result))
                # This is how the gradient reaches the maximum, if anything depends on that.
                following = self.rescaled(build, each, total, fixed, peak.result)
                build.add(Alias(each.result, values[each], following))
                if highest is values[peak]:
                    self.shortcuts[following] = total
        return tuple(build.nodes)

    def add_loop(self, build: Builder, carried: Iterable[Carried], body: Flow) -> None:
        build.add(_wrapped(dataclasses.replace(self.loop, carried=tuple(carried), body=body), self.condition))

    def run_running(self, build: Builder, values: dict[Carried, ir.Buffer], term: ir.Expr) -> ir.Buffer:
        """Runs the author's loop, which notes in which iteration each maximum arose. That term gets its gradient."""
        loop, peak, step, at = self.loop, self.peak, self.step, self.step.indices
        never = build.define(flow.tile("peak_step", peak.inner.shape, loop.var.dtype), lambda _: ir.as_expr(-1))
        when = Carried(never, *(flow.like(never) for _ in range(3)))
        latest = ir.select(peak.inner[at] < term, loop.var, when.inner[at])
        chosen = ir.select(ir.equal(when.result[at], loop.var), term, peak.inner[at])
        noting = dataclasses.replace(step, out=when.next, value=latest)
        self.run(build, values, when, (noting,), dataclasses.replace(step, value=chosen))
        return values[peak]

    def run_other(self, build: Builder, values: dict[Carried, ir.Buffer]) -> ir.Buffer:
        """Runs the author's loop, and gives the greatest of its maxima, under which no term can overflow."""
        form, noting = self.peak.result, Builder(self.space, self.step.span)
        lowest = build.define(flow.like(form), lambda _: ir.Const(-math.inf, form.dtype))
        most = Carried(lowest, *(flow.like(form) for _ in range(3)))
        noting.define(most.next, lambda at: ir.binary("max", most.inner[at], self.peak.next[at]))
        self.run(build, values, most, tuple(noting.nodes), self.step)
        last = values[self.peak]
        return build.define(flow.like(form), lambda i: ir.select(most.result[i] > -math.inf, most.result[i], last[i]))

    def run(self, build: Builder, values: dict[Carried, ir.Buffer], note: Carried, noting: Flow, step: Write) -> None:
        """One loop gives the values. A second, with this `step`, is for the gradient of the maximum alone."""
        loop, body = self.loop, flow.without_effects(self.loop.body)
        self.add_loop(build, (*(each._replace(result=values[each]) for each in loop.carried), note), (*body, *noting))
        again = {each: each._replace(result=flow.like(each.result)) for each in loop.carried}
        self.add_loop(build, again.values(), tuple(step if node is self.step else node for node in body))
        build.add(Alias(self.peak.result, values[self.peak], again[self.peak].result))

    def rescaled(self, build: Builder, state: Carried, total: ir.Buffer, old: ir.Buffer, new: ir.Buffer) -> ir.Buffer:
        """A sum that goes with the maximum `old`, as it would be with `new`."""
        weight, dtype = self.sums[state], flow.wide(total.dtype)

        def element(at: At) -> ir.Expr:
            row = ir.Region.whole(old).at(at[axis] for axis in weight.at)
            shift = (ir.cast(new[row], dtype) - ir.cast(old[row], dtype)) * weight.rate
            shift = shift if weight.factor is None else shift * ir.cast(weight.factor, dtype)
            value, was_empty, is_empty = ir.cast(total[at], dtype), *(ir.equal(m[row], -math.inf) for m in (old, new))
            scaled = ir.select(is_empty, value, value * ir.apply("exp", shift))
            if new is self.peak.result:
                return scaled
            return ir.select(was_empty, ir.select(is_empty, value, 0), value * ir.apply("exp", shift))

        return build.define(flow.like(total), element)


def _sources(nodes: Flow, wanted: set[flow.Value]) -> set[flow.Value]:
    """What `wanted`, and the writes to tensors, depend on."""
    return flow.needs(flow.pruned(nodes, wanted), wanted)


def _comes_from_maximum(node: Write, steps: dict[ir.Buffer, Write]) -> bool:
    """Only then is it sure to say how large the terms are. The algebra would hold for any value."""
    if node.op == "max" or _is_maximum(node):
        return node.op != "min"
    sources = (steps.get(load.buffer) for load in ir.loads_in(node.value) if load.buffer.shape == node.out.shape)
    return node.is_dense and any(source is not None and _comes_from_maximum(source, steps) for source in sources)


def _with_old_maxima_first(loop: Loop) -> Loop:
    """Says `max(max(term, old), floor)`, in one step or in several, as `max(old, max(term, floor))`."""
    steps = {node.out: node for node in loop.body if isinstance(node, Write) and node.is_dense}

    def terms(value: ir.Expr, old: ir.Load) -> list[ir.Expr]:
        if isinstance(value, ir.Op) and value.op == "max":
            return [term for arg in value.args for term in terms(arg, old)]
        if isinstance(value, ir.Load) and value.buffer in steps and value.indices == old.indices:
            maker = steps[value.buffer]
            at = {own: index for own, index in zip(maker.indices, old.indices, strict=True) if own is not ir.ZERO}
            inner = terms(ir.substitute(maker.value, at), old) if maker.out.shape == old.buffer.shape else []
            return inner if old in inner else [value]
        return [value]

    changed: dict[Node, Node] = {}
    for peak in loop.carried:
        if step := steps.get(peak.next):
            found = terms(step.value, old := peak.inner[step.indices])
            if len(found) > 2 and old in found and (others := [term for term in found if term is not old]):
                greatest = functools.reduce(functools.partial(ir.binary, "max"), others)
                changed[step] = dataclasses.replace(step, value=ir.binary("max", old, greatest))
    body = tuple(changed.get(node, node) for node in loop.body)
    return dataclasses.replace(loop, body=flow.pruned(body, (each.next for each in loop.carried))) if changed else loop


def _running_term(loop: Loop, peak: Carried, step: Write) -> ir.Expr | None:
    old = peak.inner[step.indices]
    if not (step.is_dense and _is_maximum(step) and isinstance(step.value, ir.Op) and old in step.value.args):
        return None
    term = step.value.args[step.value.args[0] is old]
    return None if peak.inner in _sources(flow.without_effects(loop.body), flow.values_in(term)) else term


def _rescaled_sums(space: Space, loop: Loop, peak: Carried, step: Write) -> tuple[dict[Carried, Moving], bool] | None:
    """The states that depend on the maximum, if they follow its law and nothing else depends on it."""
    rest = tuple(node for node in loop.body if node is not step)
    pure, following = flow.without_effects(rest), {peak.inner, peak.next}
    for _ in loop.carried:
        following |= {each.inner for each in loop.carried if not following.isdisjoint(_sources(pure, {each.next}))}
    if not following.isdisjoint(_sources(rest, set())) or following & _sources(pure, set(step.uses)) - {peak.inner}:
        return None

    states = [each for each in loop.carried if each.inner in following and each is not peak]
    new = Weights(space, peak.next, {}).follow(pure)
    sums = {each: weight for each in states if isinstance(weight := new.of(each.next), Moving) and weight.scales}
    scaled = {each.inner: weight for each, weight in sums.items()}
    old = Weights(space, peak.inner, {**scaled, peak.next: Plain.STEADY}).follow(pure)
    if len(sums) < len(states) or not all(is_steady(old.of(each.next)) for each in states):
        return None
    return sums, new.tests_infinity or old.tests_infinity


def _keeps_every_term(space: Space, loop: Loop, peak: Carried, step: Write, sums: Collection[Carried]) -> bool:
    """If sums are reset or fade, the greatest maximum may be long forgotten, and later terms underflow beside it."""
    body = simplified(_under(space, flow.like(peak.inner), loop, peak, step), (each.next for each in sums))
    return all(Weights(space, each.inner, {}).follow(body).of(each.next) == of_gauge(each.inner) for each in sums)


def _under(space: Space, fixed: ir.Buffer, loop: Loop, peak: Carried, step: Write) -> Flow:
    """The loop's body, with `fixed` for the old and the new maximum, and for their copies in other memories."""
    names = {peak.inner: fixed, peak.next: fixed}
    for node in loop.body:
        is_alike = isinstance(node, Write) and node.is_dense and node.out.shape == fixed.shape
        if isinstance(node, Write) and is_alike and any(node.value is tile[node.indices] for tile in names):
            names[node.out] = fixed
    body = flow.renamed(tuple(node for node in loop.body if node is not step), names)
    cancel = functools.partial(_cancelled, space)
    return tuple(node if isinstance(node, Loop) else flow.map_operands(node, cancel) for node in body)


def _cancelled(space: Space, operands: tuple[object, ...]) -> tuple[object, ...]:
    """With one maximum for the old and the new, the factor between them is 1."""

    def fold(expr: ir.Expr) -> ir.Expr | None:
        match expr:
            case ir.Op("sub", (a, b)) if a is b and expr.dtype.is_float:
                return ir.Const(0, expr.dtype)
            case ir.Op("mul" | "div", (a, b)) if _is_zero(a) and space.is_settled(b):
                return a
            case ir.Op("mul", (a, b)) if _is_zero(b) and space.is_settled(a):
                return b
            case ir.Op("exp" | "exp2" | "exp10", (a,)) if _is_zero(a):
                return ir.Const(1, expr.dtype)
        return None

    return ir.rewrite(operands, expr=fold)
