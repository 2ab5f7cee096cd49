"""The rules that IR keeps between passes. Breaking one is the compiler's fault, never the user's."""

from __future__ import annotations

from collections.abc import Iterable

from tilelang_core.errors import CompilerBug
from tilelang_core.ir.dtypes import BOOL
from tilelang_core.ir.expr import ARITY, LOCAL, Address, Load, Op, Var
from tilelang_core.ir.program import Program
from tilelang_core.ir.rewriting import blocks_of, bound_by, parts
from tilelang_core.ir.stmt import (
    Accumulate,
    Atomic,
    Block,
    Collective,
    Copy,
    Fill,
    If,
    Let,
    Parallel,
    Stmt,
    Store,
    TileOp,
    While,
)


def verify(program: Program) -> None:
    scalars = [*program.sizes, *(param for param in program.params if isinstance(param, Var))]
    for launch in program.launches:
        verify_block(launch.body, [*scalars, *dict(launch.derived), *launch.blocks, launch.thread])


def verify_block(block: Block, visible: Iterable[Var]) -> None:
    """Checks scopes, types and ranks."""
    scope = set(visible)
    bound = set(scope)

    def check(block: Block, in_parallel: bool) -> None:
        introduced: list[Var] = []
        for stmt in block:
            if problem := _problem(stmt, scope, in_parallel):
                raise CompilerBug(f"{problem} in `{repr(stmt).splitlines()[0]}`", stmt.span)
            fresh = bound_by(stmt)
            if bound.intersection(fresh):
                names = ", ".join(var.name for var in fresh if var in bound)
                raise CompilerBug(f"{names} is bound twice: a statement that is repeated needs `ir.clone`", stmt.span)
            bound.update(fresh)
            scope.update(fresh)
            for nested in blocks_of(stmt):
                check(nested, in_parallel or isinstance(stmt, Parallel))
            if blocks_of(stmt):
                scope.difference_update(fresh)
            else:
                introduced += fresh
        scope.difference_update(introduced)

    check(block, False)


def _problem(stmt: Stmt, scope: set[Var], in_parallel: bool) -> str | None:
    if isinstance(stmt, Collective) and in_parallel:
        return "a collective statement is out of place"
    for part in parts(stmt):
        if isinstance(part, Var) and part not in scope:
            return f"{part.name} is used outside its scope"
        if isinstance(part, Load | Address) and len(part.indices) != len(part.buffer.shape):
            return f"{part.buffer.name} has the wrong number of indices"
        if isinstance(part, Op):
            operands = part.args[part.op == "select" :]
            if len(part.args) != ARITY.get(part.op) or len({operand.dtype for operand in operands}) != 1:
                return f"{part.op} has ill-typed operands"
    for region, _ in stmt.operands():
        if not len(region.origin) == len(region.extents) == len(region.buffer.shape):
            return f"{region.buffer.name} has the wrong number of indices"
        if isinstance(stmt, TileOp) and region.buffer.memory == LOCAL:
            return f"the local buffer {region.buffer.name} is a tile operand"
    match stmt:
        case Let() if stmt.var.dtype != stmt.value.dtype:
            return "the value has the wrong type"
        case Store() | Atomic() | Accumulate() if stmt.buffer.dtype != stmt.value.dtype:
            return "the value has the wrong type"
        case Fill() if stmt.dst.buffer.dtype != stmt.value.dtype:
            return "the value has the wrong type"
        case If() | While() if stmt.condition.dtype != BOOL:
            return "the condition is not a bool"
        case Copy() if stmt.src.shape != stmt.dst.shape and not getattr(stmt, "transpose", False):
            return "the regions differ in shape"
    return None
