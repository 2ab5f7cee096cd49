"""A bitonic sort in shared memory. Between two barriers, a thread does three of its stages on 8 elements in registers.

Level `l` merges runs of 2**l elements, upwards and downwards in turn, by comparing across bits l - 1 down to 0 of the
position. A stage that is done again changes nothing, so a level's last pass may overlap the one before. All passes are
then one loop body, whatever the length.

If only the first few are wanted, runs grow only until they hold so many. From then on, each level keeps the lesser half
of every pair of runs, and so has half the work of the one before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilelang_core import ir
from tilelang_core.language.lines import Line, Lines
from tilelang_core.language.loops import nested
from tilelang_core.language.trace import current

Words = tuple[ir.Expr, ...]
"""Integers that are compared in turn."""

_BITS = 3
_GROUP = 1 << _BITS


def _stages(*flips: int) -> list[tuple[int, int]]:
    return [(low, low ^ flip) for flip in flips for low in range(_GROUP) if low < low ^ flip]


_SORT, _MERGE = _stages(1, 3, 1, 7, 2, 1), _stages(4, 2, 1)


def _swizzled(position: ir.Expr) -> ir.Expr:
    """Keeps neighbouring threads in different banks, whichever three bits they hold. It distributes over XOR."""
    return position ^ ir.binary("bitand", ir.binary("shr", position, _BITS), 31)


def _precedes(a: Words, b: Words) -> ir.Expr:
    if len(a) == 1:
        return a[0] < b[0]
    return ir.select(ir.equal(a[0], b[0]), _precedes(a[1:], b[1:]), a[0] < b[0])


def _ordered(items: list[Words], pairs: Sequence[tuple[int, int]]) -> list[Words]:
    let = current().let
    for low, high in pairs:
        a, b = items[low], items[high]
        swaps = let(_precedes(b, a), "swaps")
        items[low] = tuple(let(ir.select(swaps, y, x), "low") for x, y in zip(a, b, strict=True))
        items[high] = tuple(let(ir.select(swaps, x, y), "high") for x, y in zip(a, b, strict=True))
    return items


def sort(source: Lines, words: Callable[[Line, ir.Expr], Words], count: int) -> Callable[[Line, ir.Expr], ir.Expr]:
    """Puts each line's least `count` of `words` in rising order. The function that it returns reads a last word."""
    let = current().let
    levels = max(_BITS, (source.length - 1).bit_length())
    size = 1 << levels
    tiles: list[Lines] = []
    for line, j in source.each(source.length):
        for word in words(line, j):
            tiles.append(source.scratch("sorted", size, word.dtype, ir.SHARED))
            tiles[-1].store(line, _swizzled(j), word)
    for line, j in source.each(size - source.length) if size > source.length else ():
        for tile in tiles:
            tile.store(line, _swizzled(j + source.length), ir.Const(tile.dtype.largest, tile.dtype))

    kept = max(_BITS, (count - 1).bit_length())

    def spread(position: ir.Expr, dropped: ir.Expr) -> ir.Expr:
        """Runs stay where they are while those between them are dropped."""
        if dropped is ir.ZERO:
            return position
        run = ir.binary("shl", ir.binary("shr", position, kept), dropped + kept)
        return ir.binary("bitor", run, ir.binary("bitand", position, (1 << kept) - 1))

    def one_pass(level: ir.Expr, shift: ir.Expr, pairs: Sequence[tuple[int, int]], dropped: ir.Expr = ir.ZERO) -> None:
        offsets = [let(_swizzled(ir.binary("shl", member, shift)), "offset") for member in range(_GROUP)]
        for line, group in source.each(ir.binary("shr", size // _GROUP, dropped)):
            above = let(ir.binary("shl", ir.binary("shr", group, shift), shift), "above")
            first = let(above * _GROUP + (group ^ above), "first")
            # A run that goes downwards is one whose members are taken in reverse.
            is_down = ir.binary("bitand", ir.binary("shr", first, level), 1)
            start = let(_swizzled(spread(first, dropped)) ^ (is_down * offsets[-1]), "start")
            exchange(line, [start ^ offset for offset in offsets], pairs)

    def exchange(line: Line, positions: list[ir.Expr], pairs: Sequence[tuple[int, int]]) -> None:
        places = [let(ir.binary("bitand", position, size - 1), "place") for position in positions]
        items = [tuple(let(tile.load(line, place), "word") for tile in tiles) for place in places]
        for place, item in zip(places, _ordered(items, pairs), strict=True):
            for tile, word in zip(tiles, item, strict=True):
                tile.store(line, place, word)

    def merge(level: ir.Expr, dropped: ir.Expr = ir.ZERO) -> None:
        for (done,) in nested([ir.ceildiv(level, _BITS)], "serial"):
            one_pass(level, let(ir.binary("max", level - (done + 1) * _BITS, 0), "shift"), _MERGE, dropped)

    one_pass(ir.as_expr(_BITS), ir.ZERO, _SORT)
    for (step,) in nested([ir.as_expr(kept - _BITS)], "serial") if kept > _BITS else ():
        merge(step + _BITS + 1)
    for (step,) in nested([ir.as_expr(levels - kept)], "serial") if levels > kept else ():
        for line, j in source.each(ir.binary("shr", size // 2, step)):
            own = let(spread(j, step + 1), "own")
            exchange(line, [_swizzled(own), _swizzled(own + ir.binary("shl", 1 << kept, step))], [(0, 1)])
        merge(ir.as_expr(kept), step + 1)
    return lambda line, place: tiles[-1].load(line, _swizzled(place))
