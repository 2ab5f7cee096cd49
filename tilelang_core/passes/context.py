"""What the passes know about one launch, and the builders that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilelang_core import ir
from tilelang_core.analysis.thread_groups import Threads, team_inside
from tilelang_core.analysis.uniformity import Uniformity
from tilelang_core.errors import CompilerBug, Span
from tilelang_core.layout import Layout
from tilelang_core.plugin.chip import Chip, Cores, Lanes
from tilelang_core.plugin.options import Options
from tilelang_core.prover import Prover
from tilelang_core.report import Remark


@dataclass(frozen=True)
class Fit:
    """What has been given up to make a kernel fit its memories."""

    stages: int | None = None
    """The most stages that a loop may have."""
    splits: int = 0
    """How often K is halved, where operands are loaded and multiplied in parts."""

    # On chips with lanes:
    chunk_output: bool = False
    stage_output: bool = True
    producer: bool = True
    operands_in_registers: bool = False
    spill_scratch: bool = False

    # On chips without:
    narrow_strips: bool = False
    """Elementwise loops and reductions keep their intermediate results small."""
    skew: bool = True
    """One kind of core may run iterations ahead of another, which keeps tiles live for longer."""
    broadcast_by_rows: bool = False
    """No instruction broadcasts a value along each row, since those may reserve memory."""
    honour_aliases: bool = False
    """Tiles overlap wherever their author's addresses do, even if the program could not tell."""


@dataclass(frozen=True)
class Context:
    """What a pass is given beside the statements. Every decision about the kernel is in the IR, and none is here."""

    chip: Chip
    """What the kernel is compiled for."""
    options: Options
    """What the user asked for."""
    launch: ir.Launch
    """As the previous pass left it."""
    written: ir.Launch
    """As it was before the first pass."""
    prover: Prover
    """Answers questions about the kernel's integers."""
    aligned: Mapping[ir.Buffer, int]
    """The bytes known to divide each global tensor's address."""
    compact: frozenset[ir.Buffer]
    """The global tensors in which 32 bits can count every offset."""
    fit: Fit = Fit()
    remarks: list[Remark] = field(default_factory=list)

    _uniformity: dict[ir.Block, Uniformity] = field(default_factory=dict)

    # The hardware's own indices.
    thread: ir.Var = field(default_factory=lambda: ir.Var("thread"))
    """Unlike the launch's, it also counts added threads. Without lanes, it counts the cores of a block."""
    warp: ir.Var = field(default_factory=lambda: ir.Var("warp"))
    """The number of a thread's warp, in a form that the vendor's compiler knows to be uniform."""
    grid_size: ir.Var = field(default_factory=lambda: ir.Var("grid_size"))

    def attempt(self, fit: Fit) -> Context:
        """A fresh start, with other choices."""
        return Context(
            self.chip, self.options, self.written, self.written, self.prover, self.aligned, self.compact, fit
        )

    @property
    def lanes(self) -> Lanes:
        """`chip.lanes`, on a chip that has them."""
        if self.chip.lanes is None:
            raise CompilerBug(f"a pass for threads ran on {self.chip.name}, which has none")
        return self.chip.lanes

    @property
    def cores(self) -> Cores:
        """`chip.cores`, on a chip without lanes."""
        if self.chip.cores is None:
            raise CompilerBug(f"a pass for chips without lanes ran on {self.chip.name}")
        return self.chip.cores

    @property
    def everyone(self) -> Threads:
        return Threads(0, self.launch.threads)

    def uniformity(self, body: ir.Block) -> Uniformity:
        """Remembered, since most passes that ask leave the body as it is."""
        if body not in self._uniformity:
            self._uniformity.clear()
            self._uniformity[body] = Uniformity(self.launch, body)
        return self._uniformity[body]

    def rank(self, team: Threads) -> ir.Expr:
        """The thread's number within `team`. The remainder changes nothing, but shows the prover its range."""
        if team == self.everyone:
            return self.launch.thread
        is_added = team.first >= self.launch.threads
        return ((self.thread if is_added else self.launch.thread) - team.first) % team.size

    def lane_mask(self, first: int, count: int) -> ir.Expr:
        """A bit for each of so many lanes of a warp, from `first` on."""
        return ir.Const((1 << count) - 1 << first, ir.UINT32 if self.lanes.width <= 32 else ir.UINT64)

    def index(self, name: str, extent: ir.Expr | int) -> ir.Var:
        """A fresh variable that counts up to `extent`."""
        bound = ir.as_expr(extent)
        var = ir.Var(name, bound.dtype)
        self.prover.learn_index(var, bound)
        return var

    def repeat(self, name: str, count: int, body: Callable[[ir.Expr], Iterable[ir.Stmt]]) -> ir.Block:
        """An unrolled loop."""
        if count == 1:
            return tuple(body(ir.ZERO))
        var = self.index(name, count)
        return (ir.For(var, ir.as_expr(count), tuple(body(var)), "unrolled"),)

    def parallel(
        self,
        extents: Sequence[ir.Expr | int],
        body: Callable[[tuple[ir.Var, ...]], Iterable[ir.Stmt]],
        layout: Layout | None = None,
    ) -> ir.Parallel:
        """A loop over `extents`, to whose body one variable for each is given."""
        indices = tuple(self.index("ijkl"[min(axis, 3)], extent) for axis, extent in enumerate(extents or (1,)))
        if layout and not extents:
            layout = layout.select([None])
        return ir.Parallel(indices, ir.as_exprs(extents or (1,)), tuple(body(indices[: len(extents)])), layout=layout)

    def temporary(
        self, name: str, shape: Sequence[ir.Expr | int], dtype: ir.DType, memory: str, layout: Layout | None = None
    ) -> ir.Buffer:
        """A buffer that a pass adds for its own use."""
        return ir.Buffer(name, ir.as_exprs(shape), dtype, memory, layout=layout, scratch=True)

    def alignment(self, buffer: ir.Buffer) -> int:
        """The bytes known to divide a buffer's address."""
        if buffer.holds_signals:
            return buffer.dtype.bytes
        if memory := self.chip.memory(buffer.memory):
            layout = buffer.storage.layout
            swizzle = layout.swizzle if layout else None
            period = (1 << sum(swizzle)) * buffer.storage.dtype.bits // 8 if swizzle else 1
            return max(memory.alignment, period, buffer.storage.alignment)
        if buffer.memory == ir.LOCAL:
            return self.lanes.vector_bytes
        return self.aligned.get(buffer.storage, buffer.dtype.bytes)

    def remark(self, code: str, text: str, span: Span | None = None, **details: Any) -> None:
        """Adds to the report. `code` is a topic and a stable name, such as "schedule.panels"."""
        remark = Remark.of(code, text, span, **details)
        if remark not in self.remarks:
            self.remarks.append(remark)

    def walk(self, block: ir.Block, team: Threads | None = None) -> Iterator[tuple[ir.Stmt, Threads]]:
        """Every statement, with the threads that reach it."""
        team = team or self.everyone
        for stmt in block:
            yield stmt, team
            for nested in ir.blocks_of(stmt):
                yield from self.walk(nested, team_inside(stmt, team))

    def rewrite(
        self,
        block: ir.Block,
        rule: Callable[[ir.Stmt, Threads], Iterable[ir.Stmt] | None],
        team: Threads | None = None,
    ) -> ir.Block:
        """Like `ir.rewrite`, for a rule that needs to know the threads."""
        team = team or self.everyone
        result: list[ir.Stmt] = []
        for stmt in block:
            inner = team_inside(stmt, team)
            stmt = ir.map_blocks(stmt, lambda nested, inner=inner: self.rewrite(nested, rule, inner))  # type: ignore[misc]
            changed = rule(stmt, team)
            result += (stmt,) if changed is None else ir.located(changed, stmt)
        return tuple(result)


Pass = Callable[[Context, ir.Block], ir.Block | ir.Launch]
"""Given the launch's body, returns a new one; or the whole launch, if it decides something about that too."""
