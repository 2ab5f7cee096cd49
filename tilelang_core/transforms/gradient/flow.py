"""A launch as a flow of tiles that are each defined once and never change.

A tile is an on-chip `ir.Buffer` with at least one dimension. Expressions load from tiles, and from tensors as they were
before the launch. A `Write` to a tensor defines nothing, and is the only node with an effect.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tilelang_core import ir
from tilelang_core.errors import Span, UnsupportedError

Value = ir.Buffer | ir.Var
Points = Mapping[ir.Var, ir.Expr]
"""Index variables, with their extents."""
Update = ir.Combiner | Literal["set"]
_NO_OPERANDS = ("out", "vars", "span", "statements", "result")


class Underivable(UnsupportedError):
    """The derivative is not known for certain."""


@dataclass(frozen=True, eq=False)
class Node:
    span: Span | None = field(default=None, kw_only=True)

    @property
    def defines(self) -> tuple[ir.Buffer, ...]:
        out: ir.Buffer = vars(self)["out"]
        return () if is_tensor(out) else (out,)

    @functools.cached_property
    def uses(self) -> frozenset[Value]:
        """The tiles, tensors and variables that it needs from outside itself."""
        return frozenset(self._uses())

    def _uses(self) -> set[Value]:
        return values_in(*operands_of(self))


Flow = tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Write(Node):
    """`out` is `old`, but with `value` set at or combined into `indices`, at each point where `guard` holds.

    Without `old`, it starts from the identity of `op`. No two points set one element of a tile.
    """

    out: ir.Buffer
    indices: tuple[ir.Expr, ...]
    value: ir.Expr
    vars: tuple[ir.Var, ...]
    extents: tuple[ir.Expr, ...]
    op: Update = "set"
    guard: ir.Expr = ir.TRUE
    old: ir.Buffer | None = None

    @property
    def points(self) -> dict[ir.Var, ir.Expr]:
        return dict(zip(self.vars, self.extents, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether it sets every element of a tile, each at the point of the same indices."""
        is_plain = self.op == "set" and self.guard is ir.TRUE and not is_tensor(self.out)
        return is_plain and sweeps(self.indices, self.out.shape, self.points)

    def _uses(self) -> set[Value]:
        return super()._uses() - set(self.vars)


@dataclass(frozen=True, eq=False)
class Product(Node):
    """`out = old + a @ b`. The regions lie inside their tiles."""

    out: ir.Buffer
    a: ir.Region
    b: ir.Region
    transpose_a: bool = False
    transpose_b: bool = False
    old: ir.Buffer | None = None
    policy: Literal["square", "rows", "columns"] = "square"
    may_truncate: bool = False


@dataclass(frozen=True, eq=False)
class Scan(Node):
    out: ir.Buffer
    src: ir.Buffer
    axis: int
    op: ir.Combiner
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Verbatim(Node):
    """The author's own statements, which only rearrange integers. `out` is what they leave in the buffer `result`."""

    out: ir.Buffer
    olds: tuple[ir.Buffer, ...]
    """What the buffers hold before, in order of appearance."""
    statements: ir.Block
    result: ir.Buffer


@dataclass(frozen=True, eq=False)
class Alias(Node):
    """`out` is `value`, but its gradient goes to `standing_for`, or nowhere."""

    out: ir.Buffer
    value: ir.Buffer
    standing_for: ir.Buffer | None = None


@dataclass(frozen=True, eq=False)
class Unknown(Node):
    """A tile that cannot be followed. That is an obstacle only if something needs it."""

    out: ir.Buffer
    cause: str
    fix: str


class Carried(NamedTuple):
    """`inner` is `init` in the first iteration, and then the `next` of the one before. `result` is the last `next`."""

    init: ir.Buffer
    inner: ir.Buffer
    next: ir.Buffer
    result: ir.Buffer


@dataclass(frozen=True, eq=False)
class Loop(Node):
    """If `extent` is a condition, it is a branch: it runs once or not at all.

    `var` runs from `start` up to `extent`. Only a loop that has been arranged starts anywhere but at 0.

    Loops may share `var` and the tiles that their bodies define, since those are visible only inside.
    """

    var: ir.Var
    extent: ir.Expr
    carried: tuple[Carried, ...]
    body: Flow
    stages: int = 0
    unrolled: bool = False
    backwards: bool = False
    start: ir.Expr = ir.ZERO
    part: ir.Var | None = None
    """If set, the blocks along this axis share out a longer loop, and this is one block's part."""

    @property
    def is_branch(self) -> bool:
        return self.extent.dtype == ir.BOOL

    @property
    def defines(self) -> tuple[ir.Buffer, ...]:
        return tuple(each.result for each in self.carried)

    @functools.cached_property
    def inner_uses(self) -> set[Value]:
        """What an iteration needs."""
        return needs(self.body, (each.next for each in self.carried))

    def _uses(self) -> set[Value]:
        own = {self.var, *(each.inner for each in self.carried)}
        return (self.inner_uses - own) | values_in(self.start, self.extent) | {each.init for each in self.carried}


class Site(NamedTuple):
    """A write to a tensor, and the loops around it."""

    write: Write
    loops: tuple[Loop, ...]


def _operands(node: Node) -> list[str]:
    return [each.name for each in dataclasses.fields(node) if each.name not in _NO_OPERANDS]


def is_tensor(buffer: ir.Buffer) -> bool:
    return buffer.memory == ir.GLOBAL


def tile(name: str, shape: Iterable[ir.Expr], dtype: ir.DType, memory: str = ir.FRAGMENT) -> ir.Buffer:
    return ir.Buffer(name, tuple(shape) or (ir.ONE,), dtype, memory)


def like(buffer: ir.Buffer) -> ir.Buffer:
    return dataclasses.replace(buffer)


def wide(dtype: ir.DType) -> ir.DType:
    """The type of gradients and of sums."""
    return ir.FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def identity(op: Update, dtype: ir.DType) -> ir.Const:
    lowest, largest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.largest)
    return ir.Const({"max": lowest, "min": largest, "bitand": -1}.get(op, 0), dtype)


def sweeps(indices: tuple[ir.Expr, ...], shape: tuple[ir.Expr, ...], points: Points) -> bool:
    """Whether each dimension has a variable to itself, which runs all through it, and none is left over."""
    unused: dict[Any, ir.Expr] = dict(points)
    for index, size in zip(indices, shape, strict=True):
        if not (size is ir.ONE and index is ir.ZERO) and unused.pop(index, None) is not size:
            return False
    return not unused


def values_in(*nodes: object) -> set[Value]:
    return {
        part.storage if isinstance(part, ir.Buffer) else part
        for part in ir.parts(*nodes)
        if isinstance(part, ir.Buffer | ir.Var)
    }


def needs(flow: Flow, wanted: Iterable[Value] = ()) -> set[Value]:
    """What must exist before `flow`, for it to run and `wanted` to exist after it."""
    live = set(wanted)
    for node in reversed(flow):
        live.difference_update(node.defines)
        live |= node.uses
    return live


def walk(flow: Flow) -> Iterator[Node]:
    for node in flow:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def defined_once(flow: Flow) -> Iterator[ir.Buffer]:
    """The tiles that no iteration defines anew."""
    for node in flow:
        yield from node.defines
        if isinstance(node, Loop) and node.is_branch:
            yield from defined_once(node.body)


def operands_of(node: Node) -> list[object]:
    """Without the nodes nested in it."""
    if isinstance(node, Loop):
        return [node.start, node.extent, *(tile for each in node.carried for tile in (each.init, each.next))]
    return [getattr(node, name) for name in _operands(node)]


def tiles_in(loop: Loop) -> list[ir.Buffer]:
    """Those that it uses at any depth, in order of appearance."""
    parts = ir.parts([operands_of(node) for node in walk((loop,))])
    return [part for part in parts if isinstance(part, ir.Buffer) and not is_tensor(part)]


def sites(flow: Flow, loops: tuple[Loop, ...] = ()) -> Iterator[Site]:
    for node in flow:
        if isinstance(node, Loop):
            yield from sites(node.body, (*loops, node))
        elif isinstance(node, Write) and is_tensor(node.out):
            yield Site(node, loops)


def tapes_in(flow: Flow) -> set[ir.Buffer]:
    """The tensors that a reverse sweep sets. Unlike tiles they change, so their reads must stay where they are."""
    return {site.write.out for site in sites(flow) if site.write.op == "set"}


def map_effects(flow: Flow, change: Callable[[Write], Iterable[Node]]) -> Flow:
    """Replaces each write to a tensor."""
    result: list[Node] = []
    for node in flow:
        if isinstance(node, Loop):
            result.append(dataclasses.replace(node, body=map_effects(node.body, change)))
        else:
            result += change(node) if isinstance(node, Write) and is_tensor(node.out) else (node,)
    return tuple(result)


def unwrapped(loop: Loop) -> tuple[Loop, ir.Expr]:
    """A loop whose whole body is under one condition, as the loop of that body and the condition."""
    match loop.body:
        case (Loop(is_branch=True) as branch,):
            steps = {(each.init, each.result): each.next for each in branch.carried}
            inners = {each.inner for each in loop.carried}
            if steps.keys() == {(each.inner, each.next) for each in loop.carried} and inners.isdisjoint(
                values_in(branch.extent)
            ):
                carried = tuple(each._replace(next=steps[each.inner, each.next]) for each in loop.carried)
                return dataclasses.replace(loop, carried=carried, body=branch.body), branch.extent
    return loop, ir.TRUE


def without_effects(flow: Flow) -> Flow:
    return map_effects(flow, lambda _: ())


def work_for(flow: Flow, writes: Collection[Write]) -> Flow:
    """Only these of its writes to tensors, and what they need."""
    return pruned(map_effects(flow, lambda write: [write] * (write in writes)))


def map_operands(node: Node, change: Callable[[Any], Any]) -> Node:
    """Applies `change` to the tuple of the operands of a node that is no loop."""
    names = _operands(node)
    before = tuple(getattr(node, name) for name in names)
    after = change(before)
    return node if after == before else dataclasses.replace(node, **dict(zip(names, after, strict=True)))


def renamed(flow: Flow, names: Mapping[Any, Any]) -> Flow:
    """Replaces the uses of tiles, variables and expressions, at any depth."""

    def rename(node: Node) -> Node:
        if not isinstance(node, Loop):
            return map_operands(node, lambda operands: ir.substitute(operands, names))
        carried = tuple(
            each._replace(init=names.get(each.init, each.init), next=names.get(each.next, each.next))
            for each in node.carried
        )
        start, extent = ir.substitute((node.start, node.extent), names)
        return dataclasses.replace(node, start=start, extent=extent, carried=carried, body=renamed(node.body, names))

    return tuple(map(rename, flow))


def with_tiles(node: Node, names: Mapping[Any, Any]) -> Node:
    """Renames what a node that is no loop uses, and what it defines."""
    (node,) = renamed((node,), names)
    out = vars(node)["out"]
    return dataclasses.replace(node, **{"out": names.get(out, out)})


def pruned(flow: Flow, wanted: Iterable[Value] = ()) -> Flow:
    """Without what neither `wanted` nor a write to a tensor depends on."""
    live, kept = set(wanted), list[Node]()
    for node in reversed(flow):
        if isinstance(node, Loop):
            node = _pruned_loop(node, live)
            if not node.carried and not node.body:
                continue
        elif node.defines and live.isdisjoint(node.defines):
            continue
        live.difference_update(node.defines)
        live |= node.uses
        kept.append(node)
    return tuple(reversed(kept))


def _pruned_loop(loop: Loop, live: set[Value]) -> Loop:
    used: set[Value] = set()
    while True:
        # A branch has no second iteration to hand its `next` to.
        feeds = [each for each in loop.carried if each.result in live or (each.inner in used and not loop.is_branch)]
        body = pruned(loop.body, (each.next for each in feeds))
        before, used = used, needs(body, (each.next for each in feeds))
        if all((each.inner in used) == (each.inner in before) for each in loop.carried):
            break
    kept = (each for each in loop.carried if each in feeds or each.inner in used)
    carried = tuple(each if each in feeds else each._replace(next=each.inner) for each in kept)
    return dataclasses.replace(loop, carried=carried, body=body)
