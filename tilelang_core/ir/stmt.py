"""The statements of tile IR, as the tracer writes them.

`Parallel` and the tile operations are collective: they happen once, shared among the threads that reach them.
Every thread runs every other statement.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tilelang_core.errors import CompilerBug, Span
from tilelang_core.ir.expr import FALSE, ONE, ZERO, Buffer, Expr, Var, as_int
from tilelang_core.ir.scaling import Scaling

if TYPE_CHECKING:
    from tilelang_core.layout import Layout


@dataclass(frozen=True, slots=True)
class Region:
    """A box of elements, with one origin and one extent for each dimension of the buffer."""

    buffer: Buffer
    origin: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        """All of a buffer."""
        return Region(buffer, (ZERO,) * len(buffer.shape), buffer.shape)

    @staticmethod
    def point(buffer: Buffer, indices: tuple[Expr, ...]) -> Region:
        """One element."""
        return Region(buffer, indices, (ONE,) * len(indices))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer."""
        return self.extents == self.buffer.shape and all(as_int(start) == 0 for start in self.origin)

    @property
    def axes(self) -> tuple[int, ...]:
        """The dimensions whose extent is not the constant 1."""
        return tuple(axis for axis, extent in enumerate(self.extents) if as_int(extent) != 1)

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The extents along `axes`."""
        return tuple(self.extents[axis] for axis in self.axes)

    def at(self, offsets: Iterable[Expr]) -> tuple[Expr, ...]:
        """The buffer's indices, given one offset for each of `axes`."""
        along = dict(zip(self.axes, offsets, strict=True))
        return tuple(start + along[axis] if axis in along else start for axis, start in enumerate(self.origin))


class Access(NamedTuple):
    region: Region
    writes: bool


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Stmt:
    """A statement. All are immutable dataclasses, which `dataclasses.replace` copies and `match` takes apart."""

    span: Span | None = field(default=None, kw_only=True)
    """The user's line that it came from."""
    engine: str = field(default="", kw_only=True)
    """What executes it. Empty means whatever runs the program's own control flow."""

    def operands(self) -> Iterable[Access]:
        """What it reads and writes, beyond the loads and addresses in its expressions and nested statements."""
        return ()

    def __repr__(self) -> str:
        from tilelang_core.ir.printer import show

        return show(self)


Block = tuple[Stmt, ...]
"""Statements, in the order in which they run."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Let(Stmt):
    """Evaluates `value` once. `var` is visible to the end of the enclosing block."""

    var: Var
    value: Expr
    below: Expr | None = field(default=None, kw_only=True)
    """If set, the value is an index from 0 up to this, which depends on nothing but the program's parameters."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Store(Stmt):
    """Until lowering, a store outside a global tensor's shape is skipped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def operands(self) -> Iterable[Access]:
        return (Access(Region.point(self.buffer, self.indices), True),)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class If(Stmt):
    """Runs one of two blocks. `when` builds one, and folds a constant condition."""

    condition: Expr
    then: Block
    otherwise: Block = ()


def when(condition: Expr, then: Iterable[Stmt], otherwise: Iterable[Stmt] = ()) -> Block:
    """An `If`, or just one of its arms when the condition is constant."""
    if (known := as_int(condition)) is not None:
        return tuple(then if known else otherwise)
    return (If(condition, tuple(then), tuple(otherwise)),)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class For(Stmt):
    """Counts `var` from 0 up to `extent`, which is evaluated once. Other starts and steps are a `Let` in the body.

    `kind` and `stages` never change the result.
    """

    var: Var
    extent: Expr
    body: Block
    kind: Literal["serial", "unrolled", "vectorized"] = "serial"
    stages: int = 0
    unroll: int = 0
    """If set, the vendor's compiler is asked to unroll a serial loop so many times."""
    over_blocks: bool = field(default=False, kw_only=True)
    """Each iteration is another of the program's blocks, so none depends on another."""
    is_entered: bool = field(default=False, kw_only=True)
    """In a kernel: its extent is positive, for reasons that the vendor's compiler may not see."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class While(Stmt):
    """Runs `body` for as long as `condition` holds before it."""

    condition: Expr
    body: Block


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Jump(Stmt):
    """Leaves the innermost loop, its iteration, or the kernel (for the calling thread)."""

    kind: Literal["break", "continue", "return"]


@dataclass(frozen=True, slots=True, eq=False)
class ThreadMap:
    """A user's layout: copy number `replica` of the point `indices` goes to `thread`."""

    indices: tuple[Var, ...]
    replica: Var
    replicas: int
    thread: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Parallel(Stmt):
    """Runs `body` once for each point, in no order. The body holds no collective statement."""

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    thread_map: ThreadMap | None = None
    layout: Layout | None = field(default=None, kw_only=True)
    """Which thread runs each point, once that is decided."""

    @property
    def spread(self) -> Layout:
        """The layout of a loop that has been given one."""
        if self.layout is None:
            raise CompilerBug("a parallel loop has no layout", self.span)
        return self.layout


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Copy(Stmt):
    """Copies and converts. The regions have equal `shape`, and neither is of a local buffer."""

    src: Region
    dst: Region
    instruction: str = ""
    """The name of its `CopyInstruction`, once one is chosen."""
    gather: tuple[Var, ...] = ()
    """Only with an `instruction`: `src` is then the one element that goes to this point of `dst`."""
    multicast: int = 0
    """If set, a mask of ranks in the cluster. Those blocks all run this copy, and share out the work of filling
    `dst` in every one of them."""
    eviction: str = field(default="", kw_only=True)
    """A hint: the lines that it reads should be the `"first"` or the `"last"` to leave the cache."""
    part: int = field(default=0, kw_only=True)
    """If set, its number, from 1, among neighbouring copies that together fill all of their tile."""
    adds: bool = field(default=False, kw_only=True)
    """It is a relaxed atomic addition to each element of a tensor. Only the layout stage makes these."""

    def operands(self) -> Iterable[Access]:
        old = (Access(self.dst, False),) if self.adds else ()
        return Access(self.src, False), *old, Access(self.dst, True)

    def source_at(self, offsets: Sequence[Expr]) -> tuple[Expr, ...]:
        """The indices of the element that goes to this point of `dst`."""
        from tilelang_core.ir.rewriting import substitute

        if not self.gather:
            return self.src.at(offsets)
        return substitute(self.src.origin, dict(zip(self.gather, offsets, strict=True)))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Fill(Stmt):
    """Sets every element of `dst` to `value`."""

    dst: Region
    value: Expr

    def operands(self) -> Iterable[Access]:
        return (Access(self.dst, True),)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Gemm(Stmt):
    """`c += a @ b`, or `c = a @ b` where `clear` holds. The matrices are the last two dimensions of each region."""

    a: Region
    b: Region
    c: Region
    transpose_a: bool = False
    transpose_b: bool = False
    clear: Expr = FALSE
    policy: Literal["square", "rows", "columns"] = "square"
    instruction: str = ""
    """The name of its `MatrixInstruction`, once one is chosen."""
    may_truncate: bool = False
    """An operand was declared as tfloat32, so the low bits of float32 need not count."""
    positions: Region | None = None
    """If set, `a` holds only half of each row, and this whole fragment says which half. See `ir.sparsity`."""
    deferred: bool = field(default=False, kw_only=True)
    """It may go on until the author's own `Wait`, and sums as its instruction does."""
    a_is_kept: bool = False
    """The compiler keeps `a` in registers in place of shared memory, so it can be loaded in any layout."""
    scales_a: Region | None = None
    """If set, each run of `a` along K is multiplied by its scale here, as `scalings` says."""
    scales_b: Region | None = None
    """Likewise, with a row for each column of `b`."""
    scalings: tuple[Scaling, Scaling] | None = None
    """For `a` and for `b`."""
    k_start: Expr = ZERO
    """Step `k` takes scale number `(k_start + k) // run`, modulo the number in a row."""
    paired: bool = False
    """Both blocks of a cluster have half of the columns of `b`, in order. The first issues the products of both."""

    def operands(self) -> Iterable[Access]:
        old = () if as_int(self.clear) == 1 else (Access(self.c, False),)
        others = (Access(each, False) for each in (self.positions, self.scales_a, self.scales_b) if each)
        return Access(self.a, False), Access(self.b, False), *others, *old, Access(self.c, True)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        m, n, k = (as_int(e) or 0 for e in (*self.c.extents[-2:], self.a.extents[-2 if self.transpose_a else -1]))
        return m, n, 2 * k if self.positions else k


Combiner = Literal["add", "max", "min", "bitand", "bitor", "bitxor"]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Reduce(Stmt):
    """Combines `src` along its buffer's dimension `axis`, in the type of `dst`. Neither is of a local buffer.

    The `shape` of `dst` is that of `src` without the axis. Unless `clear`, the old `dst` counts once.
    """

    src: Region
    dst: Region
    axis: int
    op: Combiner
    clear: bool = True
    absolute: bool = False
    propagate_nan: bool = False

    def operands(self) -> Iterable[Access]:
        return Access(self.src, False), *(() if self.clear else (Access(self.dst, False),)), Access(self.dst, True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Scan(Stmt):
    """An inclusive scan along dimension `axis` of the buffer of `src`. The regions have equal `shape`."""

    src: Region
    dst: Region
    axis: int
    op: Combiner
    reverse: bool = False

    def operands(self) -> Iterable[Access]:
        return Access(self.src, False), Access(self.dst, True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Accumulate(Stmt):
    """Contributes to an element of a fragment, which other iterations of a `Parallel` may do too.

    The fragment starts from a fill that `op` may repeat harmlessly, and can be read again after `Finalize`.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    op: Combiner

    def operands(self) -> Iterable[Access]:
        element = Region.point(self.buffer, self.indices)
        return Access(element, False), Access(element, True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Finalize(Stmt):
    buffer: Buffer
    op: Combiner

    def operands(self) -> Iterable[Access]:
        return Access(Region.whole(self.buffer), False), Access(Region.whole(self.buffer), True)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Atomic(Stmt):
    """Updates a global or shared element and binds `result` to its old value. A `load` ignores `value`."""

    op: Combiner | Literal["load", "store", "exchange", "cas"]
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    result: Var | None = None
    order: Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"] = "relaxed"
    expected: Expr | None = None
    """A `cas` stores `value` only over these bits. Its element has 32 or 64. It and `exchange` have a `result`."""

    def operands(self) -> Iterable[Access]:
        element = Region.point(self.buffer, self.indices)
        return Access(element, False), Access(element, self.op != "load")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Barrier(Stmt):
    """Threads wait for one another: the whole block, or `count` of them at the barrier numbered `id`."""

    id: Expr | None = None
    count: Expr | None = None


@dataclass(frozen=True, slots=True)
class Operation:
    """Something that a `Call` does. Its effects on memory are those of the `Address` arguments."""

    name: str
    """What `Chip.operations` and `Semantics.means` know it by, and the function that `definition` defines."""
    pure: bool = False
    """It may be dropped when nothing reads its result or what it writes."""
    definition: str = field(default="", compare=False)
    """Target source that defines a function of this name; it is printed once, ahead of the kernel."""
    simulate: Callable[..., Any] | None = field(default=None, compare=False)
    """What it means, for the interpreters."""
    row: str = ""
    """Set where an author calls an instruction directly: the row of a chip's tables that a target must have."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Call(Stmt):
    """Does an `Operation`, and binds `result` to what it gives."""

    operation: Operation
    args: tuple[Expr | str, ...] = ()
    result: Var | None = None


TileOp = Copy | Fill | Gemm | Reduce | Scan | Finalize
Collective = TileOp | Parallel
"""The statements that happen once, shared among the threads that reach them: `Parallel` and tile operations."""
