"""The one way to walk and rewrite IR. It follows dataclass fields, so a new statement needs no code here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from tilelang_core.ir.expr import Address, Buffer, Expr, Load, Op, Var, apply
from tilelang_core.ir.stmt import Atomic, Block, Call, For, Let, Parallel, Region, Stmt

_Node = TypeVar("_Node")
_S = TypeVar("_S", bound=Stmt)
_BLOCK_FIELDS = ("body", "then", "otherwise")
_BINDING_FIELDS = ("var", "vars", "result")
_PARTS, _PLACES, _SEQUENCES = (Expr, Buffer), (Load, Address), (tuple, list)


def _fields(stmt: Stmt) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The fields that hold nested statements, and those that hold operands."""
    cls: type = type(stmt)
    return _fields_of_class(cls)


@functools.cache
def _fields_of_class(cls: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    names = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
    operands = (name for name in names if name not in _BLOCK_FIELDS + _BINDING_FIELDS)
    return tuple(name for name in names if name in _BLOCK_FIELDS), tuple(operands)


def blocks_of(stmt: Stmt) -> tuple[Block, ...]:
    """The blocks nested directly in a statement: a loop's body, or both arms of an `If`."""
    return tuple(getattr(stmt, name) for name in _fields(stmt)[0])


def map_blocks(stmt: _S, change: Callable[[Block], Iterable[Stmt]]) -> _S:
    """The statement with `change` applied to each of its blocks. It is the same object if none changes."""
    if not (names := _fields(stmt)[0]):
        return stmt
    changes: dict[str, Any] = {name: tuple(change(getattr(stmt, name))) for name in names}
    same = all(block == getattr(stmt, name) for name, block in changes.items())
    return stmt if same else dataclasses.replace(stmt, **changes)


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, outer ones first."""
    for stmt in block:
        yield stmt
        for name in _fields(stmt)[0]:
            yield from walk(getattr(stmt, name))


def bound_by(stmt: Stmt) -> tuple[Var, ...]:
    """The variables to which the statement itself gives values."""
    match stmt:
        case Let() | For():
            return (stmt.var,)
        case Parallel():
            return stmt.vars
        case Atomic() | Call() if stmt.result is not None:
            return (stmt.result,)
    return ()


def parts(*nodes: object) -> Iterator[Expr | Buffer]:
    """Each expression and buffer in `nodes`, once. For a statement, that leaves out the statements nested in it."""
    # The compiler spends more time here than anywhere else, so the commonest kinds come first.
    seen: set[object] = set()
    stack: list[Any] = list(reversed(nodes))
    while stack:
        node = stack.pop()
        if type(node) is tuple:
            stack += node[::-1]
        elif isinstance(node, _PARTS):
            if node not in seen:
                seen.add(node)
                yield node
                if isinstance(node, Op):
                    stack += node.args[::-1]
                elif isinstance(node, _PLACES):
                    stack += (*node.indices[::-1], node.buffer)
                elif isinstance(node, Buffer):
                    stack += (node.storage.pointer, node.strides, *node.shape[::-1])
        elif isinstance(node, Stmt):
            stack += [getattr(node, name) for name in reversed(_fields(node)[1])]
        elif isinstance(node, Region):
            stack += (node.extents, node.origin, node.buffer)
        elif isinstance(node, _SEQUENCES):
            stack += reversed(node)


def vars_in(*nodes: object) -> set[Var]:
    """The variables among the `parts` of `nodes`."""
    return {part for part in parts(*nodes) if isinstance(part, Var)}


def loads_in(*nodes: object) -> list[Load]:
    """The loads among the `parts` of `nodes`."""
    return [part for part in parts(*nodes) if isinstance(part, Load)]


def buffers_in(block: Iterable[Stmt]) -> list[Buffer]:
    """The buffers that statements use, at any depth, in order of appearance."""
    return [part for part in parts(*walk(block)) if isinstance(part, Buffer)]


class _Rewriter:
    def __init__(
        self,
        on_expr: Callable[[Expr], Expr | None] | None,
        on_stmt: Callable[[Stmt], Stmt | Iterable[Stmt] | None] | None,
        replacements: Mapping[Any, Any],
    ) -> None:
        self.on_expr, self.on_stmt = on_expr, on_stmt
        self.touches_operands = bool(on_expr or replacements)
        self.replacements = replacements
        self.done: dict[Expr, Expr] = {}

    def visit(self, node: Any) -> Any:
        if isinstance(node, Expr):
            if node not in self.done:
                self.done[node] = self.replacements[node] if node in self.replacements else self.expr(node)
            return self.done[node]
        if isinstance(node, Buffer):
            return self.replacements.get(node, node)
        if isinstance(node, Region):
            return Region(self.visit(node.buffer), self.visit(node.origin), self.visit(node.extents))
        if isinstance(node, Stmt):
            (stmt,) = self.block((node,))
            return stmt
        if isinstance(node, tuple):
            return self.block(node) if node and isinstance(node[0], Stmt) else tuple(map(self.visit, node))
        if isinstance(node, list):
            return list(self.visit(tuple(node)))
        return node

    def expr(self, node: Expr) -> Expr:
        if isinstance(node, Op) and (args := self.visit(node.args)) != node.args:
            node = apply(node.op, *args, dtype=node.dtype)
        elif isinstance(node, Load):
            node = Load(self.visit(node.buffer), self.visit(node.indices))
        elif isinstance(node, Address):
            node = Address(self.visit(node.buffer), self.visit(node.indices), node.mode, node.count)
        changed = self.on_expr(node) if self.on_expr else None
        return node if changed is None else changed

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if self.touches_operands:
                operands = {name: self.visit(getattr(stmt, name)) for name in _fields(stmt)[1]}
                if any(value != getattr(stmt, name) for name, value in operands.items()):
                    stmt = dataclasses.replace(stmt, **operands)
            stmt = map_blocks(stmt, self.block)
            changed = self.on_stmt(stmt) if self.on_stmt else None
            if changed is None:
                result.append(stmt)
            else:
                result += located((changed,) if isinstance(changed, Stmt) else changed, stmt)
        return tuple(result)


def rewrite(
    node: _Node,
    *,
    expr: Callable[[Expr], Expr | None] | None = None,
    stmt: Callable[[Stmt], Stmt | Iterable[Stmt] | None] | None = None,
) -> _Node:
    """Rebuilds an expression, region, statement, or a tuple or list of them, from the leaves up.

    A rule returns `None` to keep a node. `stmt` may return any number of statements, which inherit the span of the
    one they replace. Nodes in which nothing changes keep their identity.
    """
    result: _Node = _Rewriter(expr, stmt, {}).visit(node)
    return result


def substitute(node: _Node, replacements: Mapping[Any, Any]) -> _Node:
    """Replaces uses of expressions by expressions, and of buffers by buffers."""
    result: _Node = _Rewriter(None, None, replacements).visit(node)
    return result


def replace_buffers(block: Block, replacements: Mapping[Buffer, Buffer]) -> Block:
    """Replaces buffers, in their views too."""
    if not replacements:
        return block
    everything = dict(replacements)
    for buffer in buffers_in(block):
        if buffer.base in replacements and buffer not in replacements:
            everything[buffer] = dataclasses.replace(buffer, base=replacements[buffer.storage])
    return substitute(block, everything)


def replace_statements(node: _Node, replacements: Mapping[Stmt, Stmt | Block]) -> _Node:
    """Replaces statements that have none nested in them."""
    return rewrite(node, stmt=replacements.get)


def located(block: Iterable[Stmt], like: Stmt) -> Block:
    """`block`, with the span of `like` on the statements that have none."""

    def locate(stmt: Stmt) -> Stmt:
        if stmt.span is not None or like.span is None:
            return stmt
        return map_blocks(dataclasses.replace(stmt, span=like.span), lambda nested: located(nested, like))

    return tuple(map(locate, block))


def clone(block: Block, replacements: Mapping[Any, Any] | None = None) -> Block:
    """A copy of `block` that binds fresh variables, so that both can stand in one kernel."""
    fresh = {var: Var(var.name, var.dtype) for stmt in walk(block) for var in bound_by(stmt)}

    def rebind(stmt: Stmt) -> Stmt:
        names = (name for name in _BINDING_FIELDS if getattr(stmt, name, None) is not None)
        return dataclasses.replace(stmt, **{name: substitute(getattr(stmt, name), fresh) for name in names})

    changes: dict[Any, Any] = {**fresh, **(replacements or {})}
    # A tensor that the block makes from an address names the block's variables, so the copy needs one of its own.
    for used in buffers_in(block) if fresh else ():
        for buffer in (used.storage, used):
            if buffer not in changes and not vars_in(buffer.storage, buffer).isdisjoint(fresh):
                changes[buffer] = _remade(buffer, changes)
    return _Rewriter(None, rebind, changes).block(block)


def _remade(tensor: Buffer, changes: Mapping[Any, Any]) -> Buffer:
    shape, strides, pointer, base = substitute((tensor.shape, tensor.strides, tensor.pointer, tensor.base), changes)
    return dataclasses.replace(
        tensor, shape=shape, strides=strides, pointer=pointer, base=base, cloned_from=tensor.original
    )
