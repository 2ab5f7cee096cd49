"""Chooses the tiles, indices and values that a statement works on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tile_conformance.programs.draft import EXACT_UP_TO, LARGEST_INDEX, LARGEST_INPUT, Dice, Draft, Shape, Tile

MEMORIES = ("fragment", "shared")
WIDE = ("float32", "int32")
Axes = Sequence[tuple[str, int]]
"""The indices of a `T.Parallel` loop, with their extents."""


@dataclass(frozen=True)
class Value:
    text: str
    bound: Callable[[], int]


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def axes_of(shape: Shape) -> Axes:
    return list(zip("ij", shape, strict=False))


def parallel(axes: Axes) -> str:
    return f"for {listed([name for name, _ in axes])} in T.Parallel({listed([extent for _, extent in axes])})"


def element(tile: Tile) -> str:
    return f"{tile}[{listed('ij'[: len(tile.shape)])}]"


def wrapped(value: Value) -> Value:
    return Value(f"T.cast({value.text}, 'int32') % 7 - 3", lambda: 3)


class Operands:
    def __init__(self, draft: Draft, dice: Dice) -> None:
        self.draft, self.dice = draft, dice

    def shape(self) -> Shape:
        rank = 1 if self.dice.one_in(5) else 2
        return tuple(self.dice.pick(self.draft.sizes) for _ in range(rank))

    def scalar(self) -> str:
        """A run-time number from 0 to `LARGEST_INDEX`, the same in every thread."""
        counters = self.draft.counters
        known = [*counters[::-1] * 3, "n", "b", *self.draft.names[-2:] * 2]
        return self.dice.pick([*known * (1 + 2 * self.draft.is_tidy), f"Index[{(counters or ['b'])[-1]}]", "cursor"])

    def condition(self) -> str:
        return f"{self.scalar()} {self.dice.pick(['% 2 == 0', '> 0', '!= 1', '< 2', '== 0'])}"

    def corner(self, extent: int) -> str:
        """Where a tile starts in a tensor. It may lie partly or wholly outside."""
        scalar = self.scalar()
        if self.draft.is_tidy and not self.dice.one_in(16):
            return self.dice.pick(["0", f"{scalar} * {extent}", f"{scalar} * 16"])
        return self.dice.pick(["0", *[f"{scalar} * {extent}"] * 3, f"{scalar} * 8", "1", scalar, f"{scalar} * 8 - 8"])

    def load(self, tile: Tile) -> Tile:
        dtype = (
            self.dice.pick(self.draft.limits.dtypes)
            if self.dice.one_in(16 if self.draft.is_tidy else 6)
            else tile.dtype
        )
        corner = listed([self.corner(extent) for extent in (1, *tile.shape)[-2:]])
        self.draft.write(f"T.copy({self.draft.input(dtype)}[{corner}], {tile})")
        self.draft.grow(tile, lambda: LARGEST_INPUT)
        return tile

    def _existing(self, suits: Callable[[Tile], bool]) -> Tile | None:
        """Unread and recent tiles come first, so that statements form chains."""
        found = [tile for tile in reversed(self.draft.readable) if suits(tile)]
        return self.dice.pick([tile for tile in found if tile.is_unread][:1] * len(found) + found) if found else None

    def source(
        self, suits: Callable[[Tile], bool] = lambda tile: True, fresh: Callable[[], Tile] | None = None
    ) -> Tile:
        """A tile with values in it: usually an earlier one, or else a `fresh` one that is loaded here."""
        tile = None if self.dice.one_in(5) else self._existing(suits)
        tile = tile or self.load(fresh() if fresh else self.new(self.shape()))
        tile.is_unread = False
        return tile

    def new(self, shape: Shape, dtypes: Sequence[str] = (), memories: Sequence[str] = MEMORIES) -> Tile:
        return self.draft.allocate(shape, self.dice.pick(dtypes or self.draft.limits.dtypes), self.dice.pick(memories))

    def destination(self, shape: Shape, bound: int, *others: Tile, dtypes: Sequence[str] = ()) -> Tile:
        """A tile to overwrite, with room to spare for that bound."""
        roomy = [each for each in dtypes or self.draft.limits.dtypes if EXACT_UP_TO[each] >= 8 * bound] or WIDE
        reused = self._existing(lambda t: t.shape == shape and t.dtype in roomy and t not in others and not t.is_unread)
        return reused if reused and self.dice.one_in(2) else self.new(shape, roomy)

    def narrowed(self, tile: Tile, most: int, dtype: str) -> Tile:
        """The tile, or one made from it, of that type and with values of at most `most`."""
        if tile.dtype == dtype and tile.bound <= most:
            return tile
        memories = ("fragment", *MEMORIES)
        result, value = self.new(tile.shape, [dtype], memories), Value(element(tile), lambda: tile.bound)
        if tile.bound <= most:
            self.draft.write(f"T.copy({tile}, {result})")
        else:
            value = wrapped(value)
            with self.draft.under(parallel(axes_of(tile.shape))):
                self.draft.write(f"{element(result)} = {value.text}")
        self.draft.grow(result, value.bound)
        result.is_unread = False
        return result

    def window(self, tile: Tile, shape: Shape) -> str:
        """A slice of that shape, which lies inside the tile."""
        if shape == tile.shape:
            return tile.name
        starts = []
        for whole, part in zip(tile.shape, shape, strict=True):
            room, scalar = whole - part, self.scalar()
            starts.append(
                self.dice.pick(["0", f"{room}", f"{scalar} % 2 * {room}", f"{scalar} % {room + 1}"]) if room else "0"
            )
        return f"{tile}[{listed([f'{start} : {start} + {part}' for start, part in zip(starts, shape, strict=True)])}]"

    def index(self, extent: int, axes: Axes) -> str:
        """An index below `extent`. Most often it is a loop index that runs just as far."""
        matching = [name for name, reach in axes if reach == extent]
        if matching and not self.dice.one_in(3):
            return matching[0]
        name, reach = self.dice.pick(axes)
        options = [f"{name} // {-(-reach // extent) * factor}" for factor in (1, 2, 3)]
        options += [f"({name} + {shift}) % {extent}" for shift in (0, 1, self.scalar())]
        options += [f"{extent - 1}", f"{self.scalar()} % {extent}", f"({axes[0][0]} * 3 + {axes[-1][0]}) % {extent}"]
        if reach <= extent:
            options += [f"{extent - 1} - {name}", f"{name} + {extent - reach}", f"{name} * {extent // reach}"] * 2
        return self.dice.pick(options)

    def read(self, tile: Tile, axes: Axes, dtype: str) -> Value:
        indices: list[str] = []
        for extent in tile.shape:
            order = axes[::-1] if self.dice.one_in(3) else axes
            indices.append(self.index(extent, [axis for axis in order if axis[0] not in indices] or order))
        text = f"{tile}[{listed(indices)}]"
        return Value(text if tile.dtype == dtype else f"T.cast({text}, '{dtype}')", lambda: tile.bound)

    def plain_value(self, axes: Axes, dtype: str) -> Value:
        """One that needs no tile."""
        (first, reach), (last, across) = axes[0], axes[-1]
        tensor = f"{self.draft.input(dtype)}[{self.corner(reach)} + {first}, {self.corner(across)} + {last}]"
        text = self.dice.pick(["1", tensor, f"({first} - 2 * {last}) % 5", self.scalar()])
        return Value(f"T.cast({text}, '{dtype}')", lambda: LARGEST_INDEX)

    def value(self, sources: Sequence[Tile], axes: Axes) -> Value:
        dtype = "int32" if sources[0].dtype.startswith("int") else "float32"
        values = [self.read(tile, axes, dtype) for tile in sources]
        if self.dice.one_in(2):
            values.append(self.plain_value(axes, dtype))
        while len(values) > 1:
            values.append(self._combined(values.pop(), values.pop(), axes))
        return wrapped(values[0]) if values[0].bound() > 20000 else values[0]

    def _combined(self, left: Value, right: Value, axes: Axes) -> Value:
        choice = f"T.if_then_else({axes[0][0]} + {self.scalar()} > {axes[-1][0]} * 2, {{}}, {{}})"
        form = self.dice.pick(["({} + {})", "({} - {})", "({} * {})", "T.max({}, {})", choice])
        text = form.format(left.text, right.text)
        if form == "({} * {})":
            return Value(text, lambda: left.bound() * right.bound() + left.bound() + right.bound())
        return Value(text, lambda: left.bound() + right.bound())
