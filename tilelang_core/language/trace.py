"""The program that is being recorded. Every operation of the language adds its statements here."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from tilelang_core import ir
from tilelang_core.errors import KernelError, ResourceError, Span
from tilelang_core.ir.facts import Facts
from tilelang_core.language import declarations, operands
from tilelang_core.language.diagnostics import here, invalid
from tilelang_core.language.moments import History, Moment

MOST_STATEMENTS = 50_000
DEEPEST_NESTING = 64
_DEEPEST_EXPRESSION, _LARGEST_EXPRESSION = 64, 1024
_Named = TypeVar("_Named", ir.Var, ir.Buffer)
_Node = TypeVar("_Node")
_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


class NotTracing(KernelError):
    """An operation of the language was called from plain Python."""


@dataclass
class OpenLaunch:
    """What is known of the `T.Kernel` being traced."""

    grid: tuple[ir.Expr, ...]
    blocks: tuple[ir.Var, ...]
    thread_shape: tuple[int, int, int]
    thread: ir.Var
    name: str | None
    span: Span | None
    prelude: list[str]
    thread_indices: tuple[ir.Expr, ...] = ()
    order: ir.BlockOrder | None = None
    min_blocks_per_core: int = 1
    dialect: str = ""
    cluster_shape: tuple[int, int, int] = (1, 1, 1)
    by_hand: bool = False
    dependent: bool = False
    channels: dict[ir.Buffer, ir.Channel] = field(default_factory=dict)
    thread_maps: dict[ir.Buffer, ir.ThreadMap] = field(default_factory=dict)
    layouts: dict[ir.Buffer, Any] = field(default_factory=dict)
    safe_values: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)
    reducers: dict[ir.Buffer, Any] = field(default_factory=dict)
    thread_reducers: list[Any] = field(default_factory=list)
    tile_updates: set[ir.Var] = field(default_factory=set)
    """The counters of the loops that stand for tile atomics from local arrays."""


class Trace:
    def __init__(self, name: str, span: Span | None) -> None:
        self.name, self.span = name, span
        self.params: dict[str, ir.Buffer | ir.Var] = {}
        self.pointers: dict[ir.Expr, ir.Buffer] = {}
        """The tensor that each `T.ptr` parameter has become."""
        self.launches: list[ir.Launch] = []
        self.launch: OpenLaunch | None = None
        self.workspaces: list[ir.Buffer] = []
        self.outputs: list[ir.Buffer] = []
        self.tfloat32: set[ir.Buffer] = set()
        """The float32 buffers that were declared as tfloat32."""
        self.pass_configs: dict[str, object] = {}
        self.compile_flags: list[str] = []
        self.ignored: dict[tuple[Span | None, str], None] = {}
        self.target: str | None = None
        self.host_conditions: list[ir.Expr] = []
        """The run-time conditions around this point, outside any kernel."""
        self.host_checks: list[ir.Stmt] = []
        """Assertions and promises made outside a kernel, for the next one to open with."""
        self.loops: list[Literal["serial", "parallel"]] = []
        self.vector_lanes: dict[int, ir.Var] = {}
        """The index of each `T.vectorized` loop, by when it began."""
        self.jumps = 0
        """How many leave the loops that are open."""
        self.history = History()
        self.zeroings: dict[ir.Stmt, ir.Buffer] = {}
        """The statements that make a buffer start afresh in each iteration, until their block shows if they must."""
        self.explicit_ifs: list[Any] = []
        self.facts = Facts()
        self.eager: Any = None
        """In eager style, what supplies `T.const` and hears of the parameters' declarations."""
        self.implicit_launch: Callable[[], None] | None = None
        """In the short form, opens the launch, which waits for the first thing that needs it."""
        self._blocks: list[list[ir.Stmt | Moment]] = []
        self._now: Moment | None = None
        self._unnamed: set[ir.Var | ir.Buffer] = set()
        self._unfoldings: dict[ir.Var, ir.Expr] = {}
        self._statements = 0
        self._measures: dict[ir.Expr, tuple[int, int]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def in_kernel(self) -> bool:
        if self.implicit_launch:
            self.implicit_launch()
        return self.launch is not None

    def kernel(self) -> OpenLaunch:
        self.in_kernel()
        if self.launch is None:
            raise invalid("This can only be done inside a kernel.", "Move it into a `with T.Kernel(...)` block.")
        return self.launch

    def emit(self, stmt: ir.Stmt) -> None:
        """Adds a new statement, which takes the user's current line unless it has one."""
        self.kernel()
        if isinstance(stmt, ir.TileOp):
            self.require_collective(f"A tile {type(stmt).__name__.lower()}")
            *before, stmt = operands.in_order(stmt)
            for each in before:
                self.emit(each)
        self._statements += 1
        if self._statements > MOST_STATEMENTS:
            raise ResourceError(
                f"The program expands to more than {MOST_STATEMENTS} statements.",
                here(),
                "Loop with `range` or T.serial, which trace their body once, rather than over a Python list.",
            )
        if stmt.span is None:
            object.__setattr__(stmt, "span", here())
        self.history.record(stmt)
        self.splice((stmt,))

    def splice(self, block: Sequence[ir.Stmt]) -> None:
        """Adds statements that were recorded in another block. Nothing is kept after a jump."""
        self._append(block)
        self.history.clock += 1

    def _append(self, items: Sequence[ir.Stmt | Moment]) -> None:
        if items and not (self._blocks[-1] and isinstance(self._blocks[-1][-1], ir.Jump)):
            self._blocks[-1] += items

    def now(self) -> Moment:
        """The point that recording has reached."""
        if self._now is None or self._now.clock != self.history.clock:
            self._now = Moment(self.history, on_host=not self._blocks)
            if self._blocks:
                self._append((self._now,))
        return self._now

    @property
    def depth(self) -> int:
        """How many blocks are open."""
        return len(self._blocks)

    def require_collective(self, what: str) -> None:
        if "parallel" in self.loops:
            raise invalid(
                f"{what} is shared among the block's threads, so it cannot be inside T.Parallel.",
                "Move it out of the loop, make the loop T.serial, or work on single elements.",
            )

    def open(self) -> None:
        if len(self._blocks) > DEEPEST_NESTING:
            cause = f"Loops and conditions nest more than {DEEPEST_NESTING} deep."
            raise ResourceError(cause, here(), "Check for endless recursion, or look the case up in a table.")
        self._blocks.append([])
        self.history.clock += 1

    def close(self) -> ir.Block:
        self.history.clock += 1
        block: list[ir.Stmt] = []
        for item in self._blocks.pop():
            block += item.statements() if isinstance(item, Moment) else (item,)
        return self._without_needless_zeroing(block) if self.zeroings else tuple(block)

    def declare(self, buffer: ir.Buffer) -> None:
        """Notes that control passes the allocation of an on-chip buffer here."""
        if self.loops and (
            buffer.memory == ir.LOCAL or (buffer.memory == ir.FRAGMENT and "parallel" not in self.loops)
        ):
            self.emit(zeroing := declarations.zeroing(buffer))
            self.zeroings[zeroing] = buffer

    def _without_needless_zeroing(self, block: list[ir.Stmt]) -> ir.Block:
        kept = []
        for position, stmt in enumerate(block):
            buffer = self.zeroings.pop(stmt, None)
            if buffer is None or declarations.shows(buffer, block[position + 1 :]):
                kept.append(stmt)
        return tuple(kept)

    def open_loop(self, kind: Literal["serial", "parallel"]) -> None:
        self.open()
        self.loops.append(kind)
        self.history.loops.append(self.history.clock)

    def close_loop(self) -> ir.Block:
        self.loops.pop()
        self.history.loops.pop()
        return self.close()

    def vector_lane(self) -> ir.Expr:
        """The index of the innermost loop if that is `T.vectorized`, or else zero."""
        return self.vector_lanes.get(self.history.loops[-1], ir.ZERO) if self.loops else ir.ZERO

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is recorded from here on, also in blocks that are left open."""
        launch, counts = self.kernel(), (self._statements, self.jumps)
        stacks: list[list[Any]] = [self._blocks, self._blocks[-1], self.loops, self.history.loops, self.workspaces]
        lengths = [len(stack) for stack in stacks]
        layouts, thread_maps = dict(launch.layouts), dict(launch.thread_maps)
        reducers = {buffer: copy.copy(reducer) for buffer, reducer in launch.reducers.items()}

        def undo() -> None:
            for stack, length in zip(stacks, lengths, strict=True):
                del stack[length:]
            self._statements, self.jumps = counts
            launch.layouts, launch.thread_maps = dict(layouts), dict(thread_maps)
            launch.reducers = {buffer: copy.copy(reducer) for buffer, reducer in reducers.items()}
            self.history.clock += 1

        return undo

    @contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        """What is recorded in the `with` block runs where `condition` holds."""
        self.open()
        yield
        body = self.close()
        if condition is ir.TRUE:
            self.splice(body)
        elif condition is not ir.FALSE:
            self.emit(ir.If(condition, body))

    def nameable(self, thing: _Named) -> _Named:
        """Lets a new variable or buffer take the first name that the user binds it to."""
        self._unnamed.add(thing)
        return thing

    def christen(self, thing: object, name: str) -> None:
        if thing in self._unnamed:
            self._unnamed.discard(thing)
            object.__setattr__(thing, "name", name)

    def result(self, dtype: ir.DType, name: str = "value") -> ir.Var:
        return self.nameable(ir.Var(name, dtype))

    def let(self, value: ir.Expr, name: str = "value") -> ir.Expr:
        """`value`, evaluated here and once. Outside a kernel there is nothing to change it, so it stays as it is."""
        if isinstance(value, ir.Var | ir.Const | ir.Address) or not self.in_kernel():
            return value
        var = self.result(value.dtype, name)
        self.emit(ir.Let(var, value))
        self.facts.define(var, value)
        if var.dtype.is_integer:
            self._unfoldings[var] = value if var in self.facts.definitions else self.history.versioned(value)
        return var

    def bind_before_use(self, var: ir.Var, value: ir.Expr) -> None:
        """Binds a variable that statements of the open block may mention already."""
        block = self._blocks[-1]
        statements = [(place, item) for place, item in enumerate(block) if isinstance(item, ir.Stmt)]
        first = next((place for place, stmt in statements if var in ir.vars_in(*ir.walk([stmt]))), len(block))
        written = ir.writes([stmt for place, stmt in statements if place >= first])
        if any(load.buffer.storage in written for load in ir.loads_in(value)):
            raise invalid(f"`{var}` is used before `{value}` has its value.", "Give the value a plain name first.")
        block.insert(first, ir.Let(var, value, span=here()))
        self.history.clock += 1

    def manageable(self, value: ir.Expr) -> ir.Expr:
        """`value`, named if it is too deep for passes that recurse, or too large to print with its repeats."""
        depth, size = self._measure(value)
        return self.let(value) if depth > _DEEPEST_EXPRESSION or size > _LARGEST_EXPRESSION else value

    def _measure(self, value: ir.Expr) -> tuple[int, int]:
        operands = value.args if isinstance(value, ir.Op) else value.indices if isinstance(value, ir.Load) else ()
        if operands and value not in self._measures:
            depths, sizes = zip(*map(self._measure, operands), strict=True)
            self._measures[value] = max(depths) + 1, sum(sizes) + 1
        return self._measures.get(value, (0, 1))

    def read_first(self, node: _Node, written: ir.Buffer, per_thread: bool = False) -> _Node:
        """The regions and expressions in `node`, safe from an operation's own stores into `written`."""
        before, node = operands.read_first(node, written, per_thread)
        for stmt in before:
            self.emit(stmt)
        return node

    def unfolded(self, values: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        """For comparing: names are replaced by their values, and each load by an unknown that equal loads share."""
        result = tuple(map(self.history.versioned, values))
        while names := {var: self._unfoldings[var] for var in ir.vars_in(result) if var in self._unfoldings}:
            result = ir.substitute(result, names)
        return result

    def frozen(self, values: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        """`values`, safe from later stores."""
        return tuple(self.let(value) if ir.loads_in(value) else value for value in values)


def tracing() -> Trace | None:
    return _current.get()


def now() -> Moment | None:
    trace = _current.get()
    return trace.now() if trace else None


def current() -> Trace:
    """The trace being recorded. Outside a kernel, asking is an error."""
    trace = _current.get()
    if trace is None:
        fix = "Call it from a function decorated with @T.prim_func or @tilelang.jit."
        raise NotTracing("This operation was called outside any kernel program.", here(), fix)
    return trace


def emit(stmt: ir.Stmt) -> None:
    """Records a statement at the user's current line."""
    current().emit(stmt)


@contextmanager
def enclosed(wrap: Callable[[ir.Block], ir.Stmt]) -> Iterator[None]:
    """Records the `with` block as the one statement that `wrap` makes of it."""
    trace = current()
    trace.kernel()
    trace.open()
    yield
    trace.emit(wrap(trace.close()))


def new_variable(dtype: ir.DType, count: int | None = None) -> ir.Var:
    """A variable for a statement to bind, named by the user. With `count`, it is known to be in `range(count)`."""
    trace = current()
    var = trace.result(dtype)
    if count is not None:
        trace.facts.count(var, ir.as_expr(count))
    return var
