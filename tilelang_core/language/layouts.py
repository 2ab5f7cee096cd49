"""The layouts that a program can ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilelang_core import ir
from tilelang_core.ir.facts import Facts
from tilelang_core.language.diagnostics import invalid
from tilelang_core.language.values import Scalar, Value, constant, index, plain

if TYPE_CHECKING:
    from tilelang_core.language.buffers import Buffer

_WIDTHS = (128, 64, 32)


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


class Layout:
    """An arrangement in memory: `forward_fn(*index)` gives the physical indices, which are flattened row-major."""

    def __init__(self, shape: Sequence[Scalar], forward_fn: Callable[..., Any]) -> None:
        self.shape = tuple(plain(index(size)) for size in _listed(shape))
        self._indices = tuple(ir.Var(f"i{axis}") for axis in range(len(self.shape)))
        self._physical = tuple(map(index, _listed(forward_fn(*map(Value, self._indices)))))

    def get_input_shape(self) -> list[Any]:
        return list(self.shape)

    def get_output_shape(self) -> list[Any]:
        facts, last = Facts(), {}
        for var, size in zip(self._indices, self.shape, strict=True):
            facts.count(var, index(size))
            last[var] = index(size) - 1
        highs = (facts.interval(each)[1] for each in self._physical)
        return [
            int(high) + 1 if high < ir.INT64.largest else plain(ir.substitute(each, last) + 1)
            for each, high in zip(self._physical, highs, strict=True)
        ]

    def map_forward_index(self, indices: Sequence[Scalar]) -> list[Any]:
        places = dict(zip(self._indices, map(index, indices), strict=True))
        return [plain(each) for each in ir.substitute(self._physical, places)]

    def expand(self, leading_shape: Scalar | Sequence[Scalar]) -> Layout:
        """The layout of a stack of such tiles, one after another."""
        leading = _listed(leading_shape)
        rank = len(leading)
        return Layout([*leading, *self.shape], lambda *at: [*at[:rank], *self.map_forward_index(at[rank:])])

    def position(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        """The offset at which an element is stored."""
        physical = self.map_forward_index([Value(each) for each in indices])
        return ir.flatten([index(each) for each in physical], [index(size) for size in self.get_output_shape()])


class SharedLayout:
    """One of the stock arrangements of a shared tile. It is only a hint, unless foreign code is given the tile."""

    def __init__(self, swizzled: bool, widths: Sequence[int] = ()) -> None:
        self.swizzled = swizzled
        self.widths = widths
        """The bytes in a row of a swizzled panel: the first of these that divides the tile's rows."""


class Fragment:
    """Which thread holds each element of a fragment, or runs each iteration of a loop.

    `forward_fn(*index)` gives `(thread, slot)`, or `forward_thread_fn(*index)` gives the thread. With `replicate`
    above 1 they get the copy's number as a last argument. Slots cannot be observed, so the compiler picks them.
    """

    def __init__(
        self,
        shape: Sequence[Scalar],
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        function = forward_fn or forward_thread_fn
        if function is None:
            raise invalid("T.Fragment is not told where elements go.", "Give forward_fn or forward_thread_fn.")
        self.shape = tuple(constant(size, "A fragment's shape") for size in _listed(shape))
        indices, replica = tuple(ir.Var(f"i{axis}") for axis in range(len(self.shape))), ir.Var("copy")
        replicas = constant(replicate, "replicate")
        arguments = (*indices, replica) if replicas > 1 else indices
        thread, *slots = _listed(function(*map(Value, arguments)))
        self._map = ir.ThreadMap(indices, replica, replicas, index(thread))
        self._slots = forward_index_fn(*map(Value, indices)) if forward_index_fn and not forward_fn else slots

    def get_input_shape(self) -> list[int]:
        return list(self.shape)

    def map_forward_thread(self, indices: Sequence[Scalar]) -> list[Any]:
        """The thread that holds an element's first copy, in a list."""
        return self._at(indices, [self._map.thread])

    def map_forward_index(self, indices: Sequence[Scalar]) -> list[Any]:
        """The slot that the layout's author gave an element, in a list."""
        slots = [index(each) for part in _listed(self._slots) for each in _listed(part)]
        if not slots:
            raise invalid("This T.Fragment gives no slots.", "Give it forward_fn or forward_index_fn.")
        return self._at(indices, slots)

    def repeat(self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:
        """This layout tiled `repeats` times along each axis, over further threads or else over the same ones.

        With `lower_dim_first`, consecutive groups of threads go along the last axis.
        """
        own, order = self._map, slice(None, None, 1 if lower_dim_first else -1)

        def thread(*point: Value) -> Value:
            tiles, within = zip(*(divmod(at, size) for at, size in zip(point, self.shape, strict=False)), strict=True)
            places = dict(zip((*own.indices, own.replica), map(index, (*within, point[-1])), strict=True))
            group = ir.flatten([index(each) for each in tiles[order]], ir.as_exprs(repeats[order]))
            return Value(ir.substitute(own.thread, places) + group * (self.get_thread_size() * repeat_on_thread))

        shape = [size * count for size, count in zip(self.shape, repeats, strict=True)]
        return Fragment(shape, forward_thread_fn=thread, replicate=own.replicas)

    def replicate(self, replicate: int) -> Fragment:
        """This layout, held again by each of `replicate` consecutive groups of threads."""
        own = self._map

        def thread(*point: Value) -> Value:
            group, copy = divmod(point[-1], own.replicas)
            places = dict(zip((*own.indices, own.replica), map(index, (*point[:-1], copy)), strict=True))
            return Value(ir.substitute(own.thread, places)) + group * self.get_thread_size()

        count = own.replicas * replicate
        return self if replicate == 1 else Fragment(self.shape, forward_thread_fn=thread, replicate=count)

    def get_thread_size(self) -> int:
        """How many threads the layout spans."""
        facts = Facts()
        for var, size in zip((*self._map.indices, self._map.replica), (*self.shape, self._map.replicas), strict=True):
            facts.count(var, ir.as_expr(size))
        return int(facts.interval(self._map.thread)[1]) + 1

    def _at(self, indices: Sequence[Scalar], formulas: Sequence[ir.Expr]) -> list[Any]:
        places = {self._map.replica: ir.ZERO, **dict(zip(self._map.indices, map(index, indices), strict=True))}
        return [plain(each) for each in ir.substitute(tuple(formulas), places)]

    def thread_map(self, extents: Sequence[ir.Expr]) -> ir.ThreadMap:
        """The map for a fragment or loop of these extents."""
        sizes = [ir.as_int(extent) or 0 for extent in extents]
        if len(sizes) != len(self.shape) or any(size > own for size, own in zip(sizes, self.shape, strict=True)):
            cause = f"The layout is for the shape {list(self.shape)}, but is applied to {list(extents)}."
            raise invalid(cause, "Give T.Fragment the shape of the fragment or loop.")
        return self._map


def make_swizzled_layout(buffer: Buffer, k_major: bool = True, allow_pad: bool = True) -> SharedLayout:
    """An arrangement of a shared tile that avoids bank conflicts."""
    is_padded = not k_major and allow_pad and ir.as_dtype(buffer.dtype).bits == 8
    return SharedLayout(True, () if is_padded else _WIDTHS)


def make_bank_swizzled_layout(*shape: object, **details: object) -> SharedLayout:
    """An arrangement of a shared tile that avoids bank conflicts. Its panels are as wide as can be."""
    return SharedLayout(True, _WIDTHS)


def make_half_bank_swizzled_layout(*shape: object, **details: object) -> SharedLayout:
    """An arrangement of a shared tile in swizzled panels of 64 bytes."""
    return SharedLayout(True, (64,))


def make_quarter_bank_swizzled_layout(*shape: object, **details: object) -> SharedLayout:
    """An arrangement of a shared tile in swizzled panels of 32 bytes."""
    return SharedLayout(True, (32,))


def make_linear_layout(buffer: Buffer) -> SharedLayout:
    """The row-major arrangement."""
    return SharedLayout(swizzled=False)


def make_fully_replicated_layout_fragment(buffer: Buffer, threads: int) -> Fragment:
    """Each of `threads` threads holds the whole fragment."""
    return Fragment(buffer.shape, forward_thread_fn=lambda *point: 0).replicate(threads)


def make_gemm_fragment_8x8() -> Fragment:
    """A warp holds 8 rows, with two neighbouring elements in each lane."""
    return Fragment((8, 8), lambda i, j: (4 * i + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """A warp holds 8 columns, with two neighbouring elements in each lane."""
    return Fragment((8, 8), lambda i, j: (4 * j + i // 2, i % 2))
