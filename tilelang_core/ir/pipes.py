"""The statements of chips without lanes, whose cores feed whole tiles to pipes that run side by side.

A lowered kernel for such a chip is one `Team` for each kind of core. It holds these statements, `Copy`, `Gemm`, `Fence`
(a pipe waits for its own earlier work) and scalar code. Its on-chip buffers are padded views, and nothing is clipped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from tilelang_core.ir.expr import ONE, Buffer, Expr
from tilelang_core.ir.stmt import Access, Copy, Region, Stmt

Form = Literal["tiles", "scalar", "rows", "columns"]
"""What an instruction's last operand is: a tile like the others, a scalar, or one element for each row or column."""
_S = TypeVar("_S", bound=Stmt)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Apply(Stmt):
    """One vector instruction, on tiles of at most two dimensions whose rows are contiguous and aligned.

    `op` is an operator of `ARITY`, or `copy`. `select_lt` and its like take `(chosen, otherwise, left, right)`.
    For `reduce_add` and its like, `form` describes `dst`. The instruction may overwrite `scratch`.
    """

    op: str
    dst: Region
    args: tuple[Region | Expr, ...]
    form: Form = "tiles"
    scratch: Region | None = None

    def operands(self) -> Iterable[Access]:
        reads = (Access(arg, False) for arg in self.args if isinstance(arg, Region))
        return *reads, *(Access(region, True) for region in (self.dst, self.scratch) if region)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Transfer(Copy):
    """A copy that does more on its way. With `transpose`, the regions' shapes are each other's reverse."""

    transpose: bool = False
    relu: bool = False
    add: bool = False
    """It adds to global memory, atomically."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Pad(Stmt):
    """Zeroes the whole matrix that `dst` starts, with its padding, outside its first `rows` and `columns`."""

    dst: Region
    rows: Expr
    columns: Expr

    def operands(self) -> Iterable[Access]:
        return (Access(self.dst, True),)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class SetEvent(Stmt):
    """Sets a one-bit event, once the earlier work of the pipe `engine` is done."""

    receiver: str
    id: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WaitEvent(Stmt):
    """Holds the later work of the pipe `engine` until the event is set, and clears it."""

    sender: str
    id: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Drain(Stmt):
    """The core of `engine` waits for all of its pipes."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Post(Stmt):
    """Raises a counter on other cores, once the earlier work of the pipe `engine` is done and its peers post too.

    It goes from the block's cores of this kind to those of the `other` kind, to themselves (`kin`), or from and to
    the cores of this kind in the whole `grid`.
    """

    id: Expr
    to: Literal["other", "kin", "grid"] = "other"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Take(Stmt):
    """The core of `engine` issues nothing until its counter is above zero, and lowers it."""

    id: Expr


Flag = SetEvent | WaitEvent | Drain | Post | Take


def column_axis(buffer: Buffer) -> int:
    """The dimension along which vector instructions and copies run: the last that has more than one element."""
    return max((axis for axis, extent in enumerate(buffer.shape) if extent is not ONE), default=len(buffer.shape) - 1)


def map_operands(stmt: _S, change: Callable[[Any], Any]) -> _S:
    """Changes each region and each expression that is an operand of `stmt`."""

    def visit(value: object) -> object:
        if isinstance(value, Region | Expr):
            return change(value)
        return tuple(map(visit, value)) if isinstance(value, tuple) else value

    fields: dict[str, Any] = {field.name: visit(getattr(stmt, field.name)) for field in dataclasses.fields(stmt)}
    return dataclasses.replace(stmt, **fields)
