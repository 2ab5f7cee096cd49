"""Loads and stores whose index is a vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilelang_core import ir
from tilelang_core.language.dtypes import VectorType, vector_of
from tilelang_core.language.loops import nested
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, index
from tilelang_core.language.vectors import Vector, as_vector, lanes_of

if TYPE_CHECKING:
    from tilelang_core.language.buffers import Buffer

_WIDE = (ir.GLOBAL, ir.SHARED)
"""The memories whose accesses gain by being wide."""


class LoadedRun(Vector):
    """Neighbours that a ramp has loaded. As the target of a wide atomic, they stand for their place."""

    __slots__ = ("first",)

    def __init__(self, vector: Vector, first: Value) -> None:
        super().__init__(vector.dtype, vector.parts)
        self.first = first


def keys_of(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple | list) else [key]


def has_vector(key: Any) -> bool:
    return any(isinstance(part, Vector) for part in keys_of(key))


def _places(buffer: Buffer, key: Any) -> list[tuple[Any, ...]]:
    """Each lane's indices."""
    keys = keys_of(key)
    count = next(part.dtype.lanes for part in keys if isinstance(part, Vector))
    columns = [lanes_of(part, count) for part in keys]
    for axis, (part, size) in enumerate(zip(keys, buffer.node.shape, strict=False)):
        if isinstance(part, Vector):
            columns[axis] = [_from_the_end(lane, size) for lane in columns[axis]]
    return list(zip(*columns, strict=True))


def _from_the_end(lane: Value, size: ir.Expr) -> Value:
    """A lane that is known to be negative at times then counts from the end, where a scalar index would be outside."""
    position = index(lane)
    lowest, _ = current().facts.interval(position)
    return Value(ir.select(position < 0, position + size, position)) if ir.INT32.lowest / 2 < lowest < 0 else lane


def _is_run(places: Sequence[tuple[Any, ...]]) -> bool:
    """Whether the lanes are neighbours along the last axis."""
    facts = current().facts
    return all(
        [ir.as_int(facts.difference(index(own), index(first))) for own, first in zip(place, places[0], strict=True)]
        == [0] * (len(place) - 1) + [lane]
        for lane, place in enumerate(places)
    )


def _words(buffer: Buffer, places: Sequence[tuple[Any, ...]]) -> list[ir.Load] | None:
    """The words of a thread's own array that hold these lanes, if each holds two that need no unpacking."""
    node, facts = buffer.node, current().facts
    if node.memory != ir.LOCAL or not vector_of(node.dtype, len(places)).is_packed or not _is_run(places):
        return None
    first = buffer[places[0]].element
    low, high = facts.interval(first.indices[-1])
    is_even = all(step % 2 == 0 for step in facts.polynomial(first.indices[-1]).values())
    if node.strides or node.dims[-1] % 2 or not is_even or low < 0 or high + len(places) > node.dims[-1]:
        return None
    words = ir.Buffer(node.name, (*node.shape[:-1], node.shape[-1] // 2), ir.UINT32, ir.LOCAL, base=node.storage)
    *outer, start = current().frozen(first.indices)
    return [words[(*outer, start // 2 + word)] for word in range(len(places) // 2)]


def load(buffer: Buffer, key: Any) -> Vector:
    places = _places(buffer, key)
    if buffer.node.memory in _WIDE and _is_run(places):
        return LoadedRun(load_run(buffer, places[0], len(places)), buffer[places[0]])
    if words := _words(buffer, places):
        return Vector(vector_of(buffer.node.dtype, len(places)), map(Value, words))
    return Vector.of(buffer[place] for place in places)


def store(buffer: Buffer, key: Any, value: Any) -> None:
    places = _places(buffer, key)
    if buffer.node.memory in _WIDE and _is_run(places):
        store_run(buffer, places[0], len(places), value)
    elif words := _words(buffer, places):
        for word, part in zip(words, as_vector(value, vector_of(buffer.node.dtype, len(places))).stored, strict=True):
            emit(ir.Store(word.buffer, word.indices, part.expr))
    else:
        for place, lane in zip(places, lanes_of(value, len(places)), strict=True):
            buffer[place] = lane


def _registers(dtype: VectorType) -> tuple[ir.Buffer, ir.Buffer]:
    """A thread's array of a vector's lanes, and the same bytes as its parts."""
    lanes = ir.Buffer("lanes", ir.as_exprs([dtype.lanes]), dtype.scalar.element, ir.LOCAL)
    if not dtype.is_packed:
        return lanes, lanes
    return lanes, ir.Buffer("pairs", ir.as_exprs([dtype.parts]), dtype.part, ir.LOCAL, base=lanes)


def load_run(buffer: Buffer, first: Sequence[Any], count: int) -> Vector:
    """Neighbours along the last axis. The compiler widens the loop as far as their alignment allows."""
    dtype = vector_of(buffer.node.dtype, count)
    lanes, parts = _registers(dtype)
    for (lane,) in nested(lanes.shape, "vectorized"):
        emit(ir.Store(lanes, (lane,), buffer[(*first[:-1], first[-1] + Value(lane))].expr))
    return Vector(dtype, (Value(parts[position]) for position in range(dtype.parts)))


def store_run(buffer: Buffer, first: Sequence[Any], count: int, value: Scalar | Vector) -> None:
    dtype = vector_of(buffer.node.dtype, count)
    lanes, parts = _registers(dtype)
    for position, part in enumerate(as_vector(value, dtype).stored):
        emit(ir.Store(parts, ir.as_exprs([position]), part.expr))
    for (lane,) in nested(lanes.shape, "vectorized"):
        buffer[(*first[:-1], first[-1] + Value(lane))] = Value(lanes[lane])
