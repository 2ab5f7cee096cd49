"""Run-time loops. Iterating over one traces its body once."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from tilelang_core import ir
from tilelang_core.errors import KernelError
from tilelang_core.language.counting import loop_bound, range_length, range_value
from tilelang_core.language.diagnostics import here, invalid, is_ours, require_one_of, unsupported
from tilelang_core.language.extensions import extensible
from tilelang_core.language.layouts import Fragment
from tilelang_core.language.meetings import split_at_barriers
from tilelang_core.language.trace import current
from tilelang_core.language.values import Scalar, Value, constant, index

Kind = Literal["serial", "unrolled", "vectorized"]
Hints = dict[str, Any] | None
MOST_UNROLLED = 4096


@dataclasses.dataclass
class Loop:
    """The object of a run-time `for`."""

    steps: Callable[[], Iterator[Any]]
    always_runs: bool
    kind: Literal["serial", "parallel", "threads"] = "serial"

    def __iter__(self) -> Iterator[Any]:
        """For a function that is not rewritten."""
        caller = sys._getframe(1)
        if is_ours(caller.f_code.co_filename) or not current().in_kernel():
            return self.steps()
        # Imported late, since buffers are made of loops, and what a helper can reach includes buffers.
        from tilelang_core.language import plain_helpers

        return plain_helpers.checked_steps(caller, self.steps())

    def __enter__(self) -> Any:
        """`with T.serial(n) as i:`, in a function that is not rewritten."""
        from tilelang_core.language import plain_helpers

        current().kernel()
        self._scope, self._running = plain_helpers.PlainScope(sys._getframe(1)), self.steps()
        return next(self._running)

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            next(self._running, None)
            self._scope.check("loop")


class ThreadIndex(Loop, Value):
    """A `T.thread_binding` over a whole axis, which is also that index itself."""

    __hash__, __repr__, __eq__ = Value.__hash__, Value.__repr__, Value.__eq__  # type: ignore[assignment]

    def __init__(self, position: ir.Expr, steps: Callable[[], Iterator[Any]]) -> None:
        Loop.__init__(self, steps, always_runs=True, kind="threads")
        Value.__init__(self, position)


def _positive(*extents: ir.Expr) -> bool:
    return all((ir.as_int(extent) or 0) > 0 for extent in extents)


def _indices(values: Sequence[ir.Expr]) -> Any:
    return Value(values[0]) if len(values) == 1 else tuple(map(Value, values))


def _counted(extent: ir.Expr, kind: Kind = "serial", stages: int = 0) -> Iterator[ir.Var]:
    trace, span = current(), here()
    trace.kernel()
    var = trace.result(extent.dtype, "i")
    trace.facts.count(var, extent)
    trace.open_loop("serial")
    if kind == "vectorized":
        trace.vector_lanes[trace.history.loops[-1]] = var
    yield var
    body = trace.close_loop()
    if kind == "unrolled" and (ir.as_int(extent) or 1) * _unrolled_size(body) > MOST_UNROLLED:
        kind = "serial"
    trace.emit(ir.For(var, extent, body, kind, stages, span=span))


def _unrolled_size(block: ir.Block) -> int:
    """The statements that the vendor's compiler will see."""

    def copies(stmt: ir.Stmt) -> int:
        return ir.as_int(stmt.extent) or 1 if isinstance(stmt, ir.For) and stmt.kind == "unrolled" else 1

    return sum(copies(stmt) * max(sum(map(_unrolled_size, ir.blocks_of(stmt))), 1) for stmt in block)


def nested(extents: Sequence[ir.Expr], innermost: Kind) -> Iterator[tuple[ir.Expr, ...]]:
    if not extents:
        yield ()
        return
    for first in _counted(extents[0], innermost if len(extents) == 1 else "serial"):
        for rest in nested(extents[1:], innermost):
            yield first, *rest


def _parallel(extents: Sequence[ir.Expr], layout: Fragment | None = None) -> Iterator[tuple[ir.Expr, ...]]:
    trace, span = current(), here()
    trace.kernel()
    sizes = tuple(ir.cast(extent, ir.INT32) for extent in extents)
    variables = tuple(trace.result(ir.INT32, "i") for _ in sizes)
    for var, size in zip(variables, sizes, strict=True):
        trace.facts.count(var, size)
    thread_map = layout.thread_map(sizes) if layout else None
    trace.open_loop("parallel")
    yield variables
    loop = _merged(ir.Parallel(variables, sizes, trace.close_loop(), thread_map, span=span))
    for stmt in (loop,) if "parallel" in trace.loops else split_at_barriers(loop):
        trace.emit(stmt)


def _merged(outer: ir.Parallel) -> ir.Parallel:
    """A parallel loop and the one nested in it, as one."""
    inner = next((stmt for stmt in ir.walk(outer.body) if isinstance(stmt, ir.Parallel)), None)
    if inner is None:
        return outer
    lets = outer.body[:-1]
    bound = {*outer.vars, *(var for stmt in lets for var in ir.bound_by(stmt))}
    if (
        outer.body[-1] is not inner
        or not all(isinstance(stmt, ir.Let) for stmt in lets)
        or ir.reads(lets) & ir.writes(inner.body)
        or bound & ir.vars_in(inner.extents)
    ):
        fix = "Write one T.Parallel over all the indices, or make the inner loop T.serial."
        raise KernelError("A T.Parallel loop can only be nested directly in another, as a rectangle.", inner.span, fix)
    variables, extents = outer.vars + inner.vars, outer.extents + inner.extents
    return dataclasses.replace(outer, vars=variables, extents=extents, body=lets + inner.body, thread_map=None)


def each_point(
    shape: Sequence[ir.Expr], per_thread: bool = False, layout: Fragment | None = None
) -> Iterator[tuple[ir.Expr, ...]]:
    """Traces the caller's loop body for every point of `shape`, shared among the threads or done by each."""
    if per_thread:
        return nested(shape, "vectorized")
    current().require_collective("An operation on a whole tile")
    return _parallel(shape, layout) if shape else (() for _ in _parallel((ir.ONE,)))


def _range(start: Scalar, stop: Scalar | None, step: Scalar | None, kind: Kind, stages: int = 0) -> Loop:
    trace = current()
    first, last = (ir.ZERO, loop_bound(start)) if stop is None else (loop_bound(start), loop_bound(stop))
    stride = ir.ONE if step is None else loop_bound(step)
    if stride is ir.ZERO:
        raise invalid("A loop's step cannot be 0.", "Give a positive or negative step.")
    first, stride = trace.frozen((first, stride))
    extent = range_length(first, last, stride, trace.facts)
    if (ir.as_int(extent) or 0) < 0:
        extent = ir.ZERO

    def steps() -> Iterator[Any]:
        if not trace.in_kernel():
            if not ir.is_constant((first, extent, stride)):
                fix = "Give the loop constant bounds, or call the kernel from a Python loop."
                raise unsupported("A run-time loop around T.Kernel is not supported.", fix)
            origin, count, distance = ir.as_ints((first, extent, stride))
            yield from range(origin, origin + count * distance, distance)
            return
        for var in _counted(trips.expr, kind, stages):
            yield Value(trace.let(range_value(first, last, stride, var)))

    trips = Value(extent)
    return Loop(steps, _positive(extent))


def serial(start: Scalar, stop: Scalar | None = None, step: Scalar | None = None, *, annotations: Hints = None) -> Loop:
    """Like `range`, run by every thread.

    The bounds may be run-time values, and are evaluated once. An empty range runs nothing.

    Args:
        start: The number of iterations, or with `stop` the first index.
        stop: The index at which it ends, which is not reached.
        step: It may be negative, but not 0. The default is 1.
        annotations: `{"num_stages": n}` makes it a `T.Pipelined` loop. Other hints have no effect.

    Examples:
        ```python
        @tilelang.jit
        def digits(Y: T.Tensor((1,), "float32"), first: T.int32):
            with T.Kernel(1):
                number = T.alloc_var("int32")
                for i in T.serial(first, 0, -2):
                    number = number * 10 + i
                Y[0] = number

        digits(y := torch.empty(1), 5)
        assert y.item() == 531
        ```
    """
    stages = constant((annotations or {}).get("num_stages", 0), "num_stages")
    return _range(start, stop, step, "serial", max(stages, 0))


def unroll(
    start: Scalar,
    stop: Scalar | None = None,
    step: Scalar | None = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Hints = None,
) -> Loop:
    """`T.serial`, with a hint to unroll it. The index is still a run-time value."""
    return _range(start, stop, step, "serial" if unroll_factor else "unrolled")


def vectorized(start: Scalar, stop: Scalar | None = None, *, annotations: Hints = None) -> Loop:
    """A per-thread loop whose iterations are independent, so that they can use wide accesses."""
    return _range(start, stop, None, "vectorized")


@extensible
def Pipelined(
    start: Scalar,
    stop: Scalar | None = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: object = None,
    group: object = None,
    annotations: Hints = None,
) -> Loop:
    """`T.serial`, where the loads of up to `num_stages` iterations may be under way at once.

    It never changes the result, also when there are fewer iterations than stages. Each stage takes another version of
    the tiles that are loaded; if those do not fit, the compiler uses fewer, and says so in `kernel.report`.

    Args:
        start: The number of iterations, or with `stop` the first index. It may be a run-time value.
        stop: The index at which it ends.
        num_stages: A constant. 0 asks for no pipelining.
        order: Part of a manual schedule, which has no effect.
        stage: Without `num_stages`, its largest entry gives the depth. The rest has no effect.
        sync: It has no effect.
        group: It has no effect.
        annotations: Hints, which have no effect.

    Examples:
        ```python
        @tilelang.jit
        def add_rows(X: T.Tensor((8, 64), "float32"), Y: T.Tensor((64,), "float32")):
            with T.Kernel(1):
                row = T.alloc_shared((64,), "float32")
                total = T.alloc_fragment((64,), "float32")
                for k in T.Pipelined(8, num_stages=2):
                    T.copy(X[k, :], row)
                    for j in T.Parallel(64):
                        total[j] += row[j]
                T.copy(total, Y)

        add_rows(torch.ones(8, 64), y := torch.empty(64))
        assert y.eq(8).all()
        ```
    """
    stages = constant(num_stages, "num_stages")
    if stages < 0:
        raise invalid(f"num_stages cannot be {stages}.", "Use 0 for no pipelining, or a positive depth.")
    return _range(start, stop, None, "serial", stages or (max(stage) + 1 if stage else 0))


def grid(*extents: Scalar) -> Loop:
    """One serial loop over every point; the last index runs fastest."""
    trace = current()
    sizes = trace.frozen([index(extent) for extent in extents])

    def steps() -> Iterator[Any]:
        trace.kernel()
        trace.open()
        yield from map(_indices, nested(sizes, "serial"))
        trace.splice(_with_whole_breaks(trace.close(), len(sizes)))

    return Loop(steps, _positive(*sizes))


def _with_whole_breaks(nest: ir.Block, depth: int) -> ir.Block:
    """A nest of `depth` loops, in which a `break` from the innermost leaves them all."""
    done = ir.Buffer("done", (), ir.BOOL, ir.LOCAL)

    def marked(block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in block:
            if isinstance(stmt, ir.Jump) and stmt.kind == "break":
                yield ir.Store(done, (), ir.TRUE, span=stmt.span)
            yield stmt if isinstance(stmt, ir.For | ir.While) else ir.map_blocks(stmt, marked)

    def leaving(loop: ir.Stmt, levels: int) -> ir.Stmt:
        if levels == 1:
            return ir.map_blocks(loop, marked)
        leave = ir.If(done[()], (ir.Jump("break"),))
        return ir.map_blocks(loop, lambda body: (leaving(body[0], levels - 1), leave))

    if depth < 2 or done not in ir.writes([loop := leaving(nest[0], depth)]):
        return nest
    return ir.located((ir.Store(done, (), ir.FALSE), loop), loop)


@extensible
def Parallel(
    *extents: Scalar,
    coalesced_width: int | None = None,
    loop_layout: Fragment | None = None,
    prefer_async: bool | None = None,
    annotations: Hints = None,
) -> Loop:
    """Runs the body once for each point, in no order, shared among the block's threads.

    No iteration may write what another reads or writes, except by an atomic or into a reducer. A race that the compiler
    can prove is refused. The body cannot hold a tile operation on a whole tile.

    `total[i] += x[i, j]` on a fragment is a reduction, if nothing else in the loop uses `total`. So are the updates by
    `-`, `T.max`, `T.min`, `&`, `|` and `^`. Narrow floats are combined in float32, and rounded once.

    Args:
        *extents: One for each index. They need not be multiples of the number of threads.
        coalesced_width: A hint.
        loop_layout: Which thread runs each point. By default the compiler works it out.
        prefer_async: A hint.
        annotations: More hints.

    Examples:
        ```python
        @tilelang.jit
        def outer(X: T.Tensor((3,), "float32"), Y: T.Tensor((3, 3), "float32")):
            with T.Kernel(1):
                for i, j in T.Parallel(3, 3):
                    Y[i, j] = X[i] * X[j]

        outer(x := torch.arange(3.0), y := torch.empty(3, 3))
        assert torch.equal(y, torch.outer(x, x))
        ```
    """
    if not extents:
        raise invalid("T.Parallel needs at least one extent.", "Write T.Parallel(rows, columns).")
    sizes = [Value(index(extent)) for extent in extents]

    def steps() -> Iterator[Any]:
        return map(_indices, _parallel([size.expr for size in sizes], loop_layout))

    return Loop(steps, _positive(*(size.expr for size in sizes)), "parallel")


def parallel(start: Scalar, stop: Scalar | None = None, *, annotations: Hints = None) -> Loop:
    """A one-dimensional `T.Parallel` from `start` up to `stop`."""
    if stop is None:
        return Parallel(start)
    trace = current()
    first, last = trace.frozen([loop_bound(start), loop_bound(stop)])
    extent = Value(range_length(first, last, ir.ONE, trace.facts))

    def steps() -> Iterator[Value]:
        for (offset,) in _parallel([extent.expr]):
            yield Value(trace.let(range_value(first, last, ir.ONE, offset)))

    return Loop(steps, _positive(extent.expr), "parallel")


def thread_binding(
    start: Scalar, stop: Scalar | None = None, thread: str | None = None, *, annotations: Hints = None
) -> Loop:
    """No iteration: the loop's variable is the index that `thread` names, such as `"threadIdx.x"`.

    Over a whole axis it needs no loop: `tx = T.thread_binding(128, "threadIdx.x")`.
    """
    if isinstance(stop, str):
        stop, thread = None, stop
    trace = current()
    launch = trace.kernel()
    names = [f"{level}Idx.{axis}" for level in ("thread", "block") for axis in "xyz"]
    require_one_of(thread, names, "thread axis")
    axis = names.index(str(thread))
    position, size = (
        (*launch.thread_indices, *launch.blocks)[axis],
        (*ir.as_exprs(launch.thread_shape), *launch.grid)[axis],
    )
    first, last = (ir.ZERO, index(start)) if stop is None else (index(start), index(stop))
    extent = trace.facts.difference(last, first)
    if (ir.as_int(extent - size) or 0) > 0:
        raise invalid(f"The loop has {extent} iterations, but {thread} has {size}.", "Set `threads` to match.")

    def steps() -> Iterator[Value]:
        with trace.when(ir.TRUE if extent is size else position < extent):
            yield Value(first + position)

    return ThreadIndex(first + position, steps) if extent is size else Loop(steps, always_runs=False, kind="threads")


def Persistent(
    domain: Sequence[Scalar],
    wave_size: Scalar,
    index: Scalar,
    group_size: Scalar = 8,
    num_stages: int = 0,
    annotations: Hints = None,
) -> Loop:
    """Shares the tiles of `domain` among `wave_size` blocks, of which this is number `index`.

    Tiles are visited in strips, `group_size` wide along the last axis.
    """
    return _persistent([*domain], wave_size, index, group_size, num_stages)


def _persistent(domain: list[Scalar], wave_size: Scalar, block: Scalar, group_size: Scalar, stages: int) -> Loop:
    trace = current()
    *outer, last, blocks, first, group = trace.frozen([index(each) for each in (*domain, wave_size, block, group_size)])
    width = ir.binary("max", ir.minimum(group, last), 1)
    digits = (ir.ceildiv(last, width), *outer, width)
    count = ir.product(digits)

    def steps() -> Iterator[Any]:
        for wave in _counted(ir.ceildiv(count - first, blocks), "serial", stages):
            trace.christen(wave, "wave")
            position = trace.let(wave * blocks + first, "position")
            strip, *others, offset = ir.unflatten(position, digits)
            point = [trace.let(each) for each in (*others, strip * width + offset if outer else position)]
            with trace.when(ir.TRUE if ir.as_int(last % width) == 0 else point[-1] < last):
                yield _indices(point)

    return Loop(steps, _positive(count - first))


def jump(kind: Literal["break", "continue"]) -> None:
    trace = current()
    if not trace.loops or (kind == "break" and trace.loops[-1] == "parallel"):
        where = "T.Parallel, whose iterations have no order" if trace.loops else "no run-time loop"
        raise invalid(f"`{kind}` is in {where}.", "Put the rest of the body under an `if`.")
    trace.emit(ir.Jump(kind))
    trace.jumps += 1


def loop_break() -> None:
    """Leaves the innermost run-time loop, like `break`."""
    jump("break")
