"""What statements read and write. Passes ask here, and never by the name of an operation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilelang_core.ir.expr import Address, Buffer, Load
from tilelang_core.ir.rewrite import parts, walk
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
    for stmt in walk(block):
        yield from own_accesses(stmt)


def reads(block: Iterable[Stmt]) -> set[Buffer]:
    """The storage that is read."""
    return {access.region.buffer.storage for access in accesses(block) if not access.writes}


def writes(block: Iterable[Stmt]) -> set[Buffer]:
    """The storage that is written."""
    return {access.region.buffer.storage for access in accesses(block) if access.writes}


def touches(block: Iterable[Stmt]) -> set[Buffer]:
    return {access.region.buffer.storage for access in accesses(block)}
