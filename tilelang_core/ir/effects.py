"""What statements read and write. Passes ask here, and never by the name of an operation."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from tilelang_core.ir.expr import Address, Buffer, Load
from tilelang_core.ir.rewriting import blocks_of, parts, walk
from tilelang_core.ir.stmt import Access, Region, Stmt


def own_accesses(stmt: Stmt) -> Iterator[Access]:
    """The accesses of a statement, without those of the statements nested in it."""
    for part in parts(stmt):
        if isinstance(part, Load):
            yield Access(Region.point(part.buffer, part.indices), False)
        elif isinstance(part, Address):
            yield from (Access(Region.whole(part.buffer), mode == "w") for mode in part.mode)
    yield from stmt.operands()


def accesses(block: Iterable[Stmt]) -> Iterator[Access]:
    """Those of every statement, at any depth."""
    for stmt in walk(block):
        yield from own_accesses(stmt)


def reads(block: Iterable[Stmt]) -> set[Buffer]:
    """The storage that is read."""
    return set().union(*(_storage(stmt, False) for stmt in block))


def writes(block: Iterable[Stmt]) -> set[Buffer]:
    """The storage that is written."""
    return set().union(*(_storage(stmt, True) for stmt in block))


def touches(block: Iterable[Stmt]) -> set[Buffer]:
    """The storage that is read or written."""
    return set().union(*(_storage(stmt, written) for stmt in block for written in (False, True)))


@functools.lru_cache(maxsize=1 << 16)
def _storage(stmt: Stmt, written: bool) -> frozenset[Buffer]:
    """Remembered, since passes ask about the same statements once for each buffer."""
    own = frozenset(access.region.buffer.storage for access in own_accesses(stmt) if access.writes == written)
    return own.union(*(_storage(inner, written) for block in blocks_of(stmt) for inner in block))
