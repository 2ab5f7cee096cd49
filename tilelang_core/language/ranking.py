"""Finds where the elements of each line stand in order: the first, the first few, or all.

Each element gets an integer key, and the least key comes first, or of equal ones the earlier. Only positions come out
of that. Values are then gathered from the source, which keeps their bits and gives them a gradient.
"""

from __future__ import annotations

from collections.abc import Callable

from tilelang_core import ir
from tilelang_core.language import sorting_network
from tilelang_core.language.buffers import Tile
from tilelang_core.language.diagnostics import invalid
from tilelang_core.language.lines import Line, Lines
from tilelang_core.language.loops import nested
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, constant, index

_MOST_ROUNDS = 32
"""To pick more than this one by one costs about as much as to sort."""
_MOST_UNROLLED_ROUNDS = 8
_SPARE_BITS = {ir.FLOAT16: 13, ir.BFLOAT16: 16, ir.FLOAT32: 0, ir.FLOAT64: 0}
"""The low bits that are zero once a float is float32. Any narrower one has at least 20."""

_Positions = Callable[[Line, ir.Expr], ir.Expr]
"""Where the element that takes some place in a line came from."""


class _Keys:
    def __init__(self, source: Lines, descending: bool, length: Scalar | None, negated: bool = False) -> None:
        self.source, self.descending, self.negated = source, descending, negated
        self.count = None if length is None else current().frozen([index(length)])[0]
        dtype = source.dtype
        self.dtype = ir.INT64 if dtype.bits > 32 else ir.INT32
        self.last = ir.Const(self.dtype.largest, self.dtype)
        self.spare_bits = _SPARE_BITS.get(dtype, 20) if dtype.is_float else self.dtype.bits - max(dtype.bits, 8)
        self.mask = (1 << self.spare_bits) - 1
        self.hold_positions = source.length <= 1 << self.spare_bits
        """Whether a key has its position in its spare bits, so that no two are equal."""

    def at(self, line: Line, position: ir.Expr) -> ir.Expr:
        key = self._of(self.source.load(line, position))
        if self.count is not None:
            absent = int(self.dtype.largest) - max(self.mask, self.source.dtype.is_float)  # A float's is never `last`.
            key = ir.select(position < self.count, key, absent)
        return ir.binary("bitor", key, position) if self.hold_positions else key

    def _of(self, value: ir.Expr) -> ir.Expr:
        if value.dtype.is_float:
            value = ir.cast(value, ir.FLOAT64 if value.dtype.bits > 32 else ir.FLOAT32)
            key = ir.apply("ordinal", ir.apply("neg", value) if self.negated else value)
            return ir.apply("neg", key) if self.descending else key
        key = ir.cast(value, self.dtype)
        if self.spare_bits:
            key = key - (value.dtype.kind == "uint") * (1 << value.dtype.bits - 1)
        elif value.dtype.kind == "uint":
            key = ir.binary("bitxor", key, int(self.dtype.lowest))
        return (ir.apply("bitnot", key) if self.descending != self.negated else key) * (1 << self.spare_bits)


def _least(tile: Lines) -> Lines:
    least = tile.scratch("least", 1, tile.dtype, ir.FRAGMENT)
    emit(ir.Reduce(tile.region, least.region, len(tile.shape), "min"))
    return least


def _pick(keys: _Keys, count: int) -> _Positions:
    """Takes the least key of each line `count` times. The keys stay in registers."""
    source, length = keys.source, keys.source.length
    left = source.scratch("keys", length, keys.dtype, ir.FRAGMENT)
    is_unrolled = count <= _MOST_UNROLLED_ROUNDS
    picked = source.scratch("picked", count, ir.INT32, ir.FRAGMENT if is_unrolled else ir.SHARED)
    # One that is taken gets the last key. An integer may have that as its own, so its position is struck out too.
    strikes = count > 1 and not keys.hold_positions and not source.dtype.is_float
    positions = source.scratch("positions", length, ir.INT32, ir.FRAGMENT)
    for line, j in source.each(length):
        left.store(line, j, keys.at(line, j))
        if strikes:
            positions.store(line, j, j)
    for (place,) in nested([ir.as_expr(count)], "unrolled" if is_unrolled else "serial"):
        least = first = _least(left)
        if not keys.hold_positions:
            tied = source.scratch("tied", length, ir.INT32, ir.FRAGMENT)
            for line, j in source.each(length):
                is_least = ir.equal(left.load(line, j), least.load(line, 0))
                tied.store(line, j, ir.select(is_least, positions.load(line, j) if strikes else j, length))
            first = _least(tied)
        for line, _ in source.each(1):
            found = first.load(line, 0)
            picked.store(line, place, ir.binary("bitand", found, keys.mask) if keys.hold_positions else found)
        for line, j in source.each(length) if count > 1 else ():
            is_taken = ir.equal(left.load(line, j) if keys.hold_positions else j, first.load(line, 0))
            left.store(line, j, ir.select(is_taken, keys.last, left.load(line, j)))
            if strikes:
                positions.store(line, j, ir.select(is_taken, length, positions.load(line, j)))
    return picked.load


def _sort(keys: _Keys, count: int) -> _Positions:
    """Sorts keys and positions together, in one word where they fit."""

    def words(line: Line, position: ir.Expr) -> tuple[ir.Expr, ...]:
        key = keys.at(line, position)
        if keys.hold_positions:
            return (key,)
        if keys.dtype == ir.INT64:
            return key, position
        return (ir.binary("bitor", ir.cast(key, ir.INT64) * ir.Const(1 << 32, ir.INT64), position),)

    last_word = sorting_network.sort(keys.source, words, count)
    mask = (1 << (keys.source.length - 1).bit_length()) - 1
    return lambda line, place: ir.binary("bitand", ir.cast(last_word(line, place), ir.INT32), mask)


def _rank(what: str, keys: _Keys, count: int, values: Tile | None, indices: Tile | None) -> None:
    source = keys.source
    to_values, to_indices = (None if tile is None else source.result(tile, count, what) for tile in (values, indices))
    if to_indices and not (to_indices.dtype.is_integer and to_indices.dtype.largest >= source.length - 1):
        cause = f"{indices} is {to_indices.dtype}, which cannot hold positions up to {source.length - 1}."
        raise invalid(cause, "Give the indices an int32 tile.")
    positions: _Positions = lambda _, place: place  # noqa: E731
    if source.length > 1:
        positions = _pick(keys, count) if count <= min(_MOST_ROUNDS, source.length // 2) else _sort(keys, count)
    written = {each.region.buffer.storage for each in (to_values, to_indices) if each}
    if to_values and source.region.buffer.storage in written:
        source = source.scratch("unsorted", source.length, source.dtype, ir.SHARED)
        for line, j in source.each(source.length):
            source.store(line, j, keys.source.load(line, j))
    for line, place in source.each(count):
        position = current().let(positions(line, place), "position")
        if to_values:
            to_values.store(line, place, source.load(line, position))
        if to_indices:
            to_indices.store(line, place, position)


def reduce_argmax(buffer: Tile, out: Tile, dim: int = -1, *, length: Scalar | None = None) -> None:
    """The position of the largest value along `dim`, as by `torch.argmax`: the first of equal ones, or the first NaN.

    Args:
        buffer: A fragment, a shared tile, or a slice of one or of a tensor. Positions count from the slice's start.
        out: Integers, in the shape of `buffer` without `dim`.
        dim: The dimension to search. A negative one counts from the end.
        length: Only so many elements at the start of each line take part. It may be a run-time value.
    """
    _rank("T.reduce_argmax", _Keys(Lines.of(buffer, dim, "T.reduce_argmax"), True, length), 1, None, out)


def reduce_argmin(buffer: Tile, out: Tile, dim: int = -1, *, length: Scalar | None = None) -> None:
    """The position of the smallest value along `dim`: the first of equal ones, or the first NaN.

    The arguments are those of `T.reduce_argmax`.
    """
    _rank("T.reduce_argmin", _Keys(Lines.of(buffer, dim, "T.reduce_argmin"), True, length, negated=True), 1, None, out)


def topk(
    src: Tile,
    k: int,
    values: Tile | None = None,
    indices: Tile | None = None,
    dim: int = -1,
    largest: bool = True,
    *,
    length: Scalar | None = None,
) -> None:
    """The `k` largest values along `dim`, the largest first, and their positions: the start of what `T.sort` gives.

    Args:
        src: A fragment, a shared tile, or a slice of one or of a tensor. It is left as it is.
        k: A constant, from 1 up to the extent of `dim`.
        values: It has the shape of `src`, with `k` along `dim`. Leave it out if only the positions are needed.
        indices: Integers in that shape, for the positions.
        dim: The dimension to search. A negative one counts from the end.
        largest: If false, it takes the smallest, the smallest first.
        length: The elements of each line from this position on come after all others, in their own order.

    Examples:
        ```python
        @tilelang.jit
        def route(Scores: T.Tensor((2, 4), "float32"), Experts: T.Tensor((2, 2), "int64")):
            with T.Kernel(2, threads=32) as token:
                T.topk(Scores[token, :], 2, indices=Experts[token, :])

        route(torch.tensor([[1.0, 7, 3, 7], [4, 0, 5, 2]]), experts := torch.empty(2, 2, dtype=torch.int64))
        assert experts.tolist() == [[1, 3], [2, 0]]
        ```
    """
    source, count = Lines.of(src, dim, "T.topk"), constant(k, "k")
    if not 1 <= count <= source.length:
        raise invalid(
            f"{src} has {source.length} elements along dim={dim}, so k cannot be {count}.", "Check k and dim."
        )
    if values is None and indices is None:
        raise invalid("T.topk has nowhere to put its result.", "Give it `values`, `indices` or both.")
    _rank("T.topk", _Keys(source, bool(largest), length), count, values, indices)


def sort(
    src: Tile,
    values: Tile | None = None,
    indices: Tile | None = None,
    dim: int = -1,
    descending: bool = False,
    *,
    length: Scalar | None = None,
) -> None:
    """Sorts along `dim`, as `torch.sort(stable=True)` does: equal values keep their order, and NaN is the largest.

    Args:
        src: A fragment, a shared tile, or a slice of one or of a tensor. Its extents need not be powers of two.
        values: It has the shape of `src`. With neither this nor `indices`, `src` is sorted in place.
        indices: Integers in that shape, for the position that each value came from.
        dim: The dimension to sort along. A negative one counts from the end.
        descending: The largest comes first.
        length: The elements of each line from this position on stay where they are. It may be a run-time value.
    """
    source = Lines.of(src, dim, "T.sort")
    values = src if values is None and indices is None else values
    _rank("T.sort", _Keys(source, bool(descending), length), source.length, values, indices)
