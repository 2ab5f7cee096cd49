"""Whole programs: their parameters and launches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

from tilelang_core.errors import Span
from tilelang_core.ir.expr import TRUE, Buffer, Expr, Var
from tilelang_core.ir.stmt import Block, ThreadMap


@dataclass(frozen=True, slots=True)
class BlockOrder:
    """Blocks run in panels of `panel` grid rows (or columns), so that neighbours in time share operands."""

    panel: int
    along: Literal["row", "column"] = "row"
    pairs: bool = False
    """Neighbours across a panel run as a cluster where they can, and load once what they have in common."""


@dataclass(frozen=True, slots=True)
class Allocation:
    """Where a launch's on-chip buffers lie. Its keys are each buffer's `storage`."""

    addresses: Mapping[Buffer, Expr] = field(default_factory=dict)
    """In bytes, from the start of the buffer's memory."""
    packed: Mapping[Buffer, tuple[int, int]] = field(default_factory=dict)
    """Where each buffer that may share bytes with another starts and ends."""
    memory_use: Mapping[str, Expr] = field(default_factory=dict)
    """The bytes taken of each memory."""

    def overlap(self, one: Buffer, other: Buffer) -> bool:
        """Whether two buffers have bytes in common."""
        if one is other or one.memory != other.memory or one not in self.packed or other not in self.packed:
            return one is other
        (low, high), (other_low, other_high) = self.packed[one], self.packed[other]
        return low < other_high and other_low < high


class Role(NamedTuple):
    """A range of a block's threads that runs a program of its own."""

    name: str
    first: int
    size: int


@dataclass(frozen=True, slots=True, eq=False)
class Launch:
    """One `T.Kernel`. `grid` and `blocks` have three entries; `thread` numbers the threads flatly, x fastest.

    Scheduling may replace `grid` and `blocks` by the hardware's, and bind the program's own indices in the body.
    """

    name: str
    grid: tuple[Expr, ...]
    blocks: tuple[Var, ...]
    thread_shape: tuple[int, int, int]
    thread: Var
    body: Block
    order: BlockOrder | None = None
    thread_maps: tuple[tuple[Buffer, ThreadMap], ...] = ()
    safe_values: tuple[tuple[Buffer, Expr], ...] = ()
    prelude: str = ""
    min_blocks_per_core: int = 1
    dialect: str = ""
    """The backend whose own form of `T.Kernel` this is, and which alone can compile it."""
    span: Span | None = None

    _: KW_ONLY
    by_hand: bool = False
    """Its author orders its roles and asynchronous work, so passes add no threads and load nothing ahead."""
    dependent: bool = False
    """It may start before the launch ahead of it has ended, if it waits for that before it touches memory."""
    cluster: int = 1
    """So many consecutive blocks along x run at once, and can reach one another's on-chip memory."""

    # The passes decide the rest.
    runs: Expr = TRUE
    """A condition on the call's sizes. Unless it holds, nothing is launched."""
    derived: tuple[tuple[Var, Expr], ...] = ()
    """Integers that the launcher works out in this order from the call's sizes, and that serve as sizes too."""
    one_round: bool = False
    """Its tiles were chosen for all blocks to run at once, so nothing is gained by making them persistent."""
    roles: tuple[Role, ...] = ()
    """Empty unless threads were added. The first is the program's own `threads`."""
    contended: frozenset[Buffer] = frozenset()
    """Tensors of which several threads store one element, so that barriers must order their own accesses too."""
    allocation: Allocation = Allocation()
    """Where its on-chip buffers lie, from the stage `synchronise` on."""

    @property
    def threads(self) -> int:
        """How many threads the program asked for in a block."""
        return math.prod(self.thread_shape)

    def safe_value(self, tensor: Buffer) -> Expr | None:
        """What the author wants reads outside the tensor to give."""
        return dict(self.safe_values).get(tensor.original, tensor.safe_value)

    @property
    def added_threads(self) -> int:
        """How many the compiler has added to those."""
        return sum(role.size for role in self.roles[1:])


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    name: str
    params: tuple[Buffer | Var, ...]
    launches: tuple[Launch, ...]
    sizes: tuple[Var, ...] = ()
    """Dynamic sizes. A call solves for them from the shapes and strides of its tensors; none is negative."""
    outputs: tuple[Buffer, ...] = ()
    """The parameters that the program itself asks to have allocated and returned, in order."""
    workspaces: tuple[Buffer, ...] = ()
    """Global buffers that last for one call."""
    mentioned: tuple[Buffer, ...] = ()
    """The parameters that the program's text uses, if only under a false compile-time condition."""
    pass_configs: tuple[tuple[str, object], ...] = ()
    """Options set in the program's own text. The caller's take precedence."""
    compile_flags: tuple[str, ...] = ()
    span: Span | None = None
    target: str | None = None
    """What a plugin's dialect was written for. It is compiled for that, unless the caller names a target."""
    pointers: tuple[Buffer, ...] = ()
    """The parameters that were declared as pointers, for which a call may pass an address."""
    ignored: tuple[tuple[Span | None, str], ...] = ()
    """The hints in its text that have no effect, in words for `explain`."""

    @property
    def buffer_map(self) -> dict[Buffer | Var, Buffer]:
        """The tensor behind each parameter that is one. Libraries inspect programs under this name."""
        return {param: param for param in self.params if isinstance(param, Buffer)}

    def __deepcopy__(self, memo: object) -> Program:
        return self  # Nothing in it can change.

    def script(self) -> str:
        """The program as text."""
        return repr(self)

    def show(self) -> None:
        print(self)

    def __repr__(self) -> str:
        from tilelang_core.ir import printer

        return printer.show(self)
