"""A program built by method calls on whole tiles, with no function to trace."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilelang_core import ir
from tilelang_core.ir.facts import Facts
from tilelang_core.language import atomics, copies, loops, matrices, memory
from tilelang_core.language.buffers import Buffer, Slice, assign, region_of, shown, store
from tilelang_core.language.diagnostics import here, invalid, user_facing
from tilelang_core.language.kernel import Launcher
from tilelang_core.language.parameters import Shape, declare, tensor_type
from tilelang_core.language.program import finished
from tilelang_core.language.trace import Trace
from tilelang_core.language.values import Scalar, Value, constant, index, operate


class Indices:
    """The integers `start`, `start + step`, and so on: `count` of them. Scalars can be added and multiplied in."""

    def __init__(self, start: Any, count: int, step: Any = 1) -> None:
        self.start, self.count, self.step = start, count, step

    def __add__(self, offset: Scalar) -> Indices:
        return Indices(self.start + offset, self.count, self.step)

    def __sub__(self, offset: Scalar) -> Indices:
        return Indices(self.start - offset, self.count, self.step)

    def __mul__(self, factor: Scalar) -> Indices:
        return Indices(self.start * factor, self.count, self.step * factor)

    __radd__, __rmul__ = __add__, __mul__


def _elementwise(op: str, swapped: bool = False) -> Callable[[Tile, Tile | Scalar], Tile]:
    @user_facing
    def method(self: Tile, other: Tile | Scalar) -> Tile:
        with self.program._recording():
            shape, result = self.node.shape, None
            if isinstance(other, Tile) and other.node.shape != shape:
                raise invalid(f"The tiles are {shown(shape)} and {shown(other.node.shape)}.", "Give them one shape.")
            for point in loops.each_point(shape):
                a, b = (Value(ir.Load(each.node, point)) if isinstance(each, Tile) else each for each in (self, other))
                value = operate(op, b, a) if swapped else operate(op, a, b)
                result = self.program._tile(shape, value.dtype, ir.FRAGMENT)
                store(result.node, point, value)
            assert result is not None
            return result

    return method


class Tile(Buffer):
    """A block's tile of values. Arithmetic on tiles and scalars is elementwise."""

    def __init__(self, program: Program, node: ir.Buffer) -> None:
        super().__init__(node)
        self.program = program

    @user_facing
    def store(self, tile: Tile) -> None:
        """Overwrites this tile with another."""
        with self.program._recording():
            copies.copy(tile, self)

    def __iadd__(self, other: Tile | Scalar) -> Tile:
        self.store(self + other)
        return self

    __add__, __radd__ = _elementwise("add"), _elementwise("add", True)
    __sub__, __rsub__ = _elementwise("sub"), _elementwise("sub", True)
    __mul__, __rmul__ = _elementwise("mul"), _elementwise("mul", True)
    __truediv__, __rtruediv__ = _elementwise("div"), _elementwise("div", True)


class Program:
    """One launch over `grid`, for `tilelang.compile`. `block` is the tile shape; tensors are parameters, in order."""

    @user_facing
    def __init__(self, grid: Shape, block: Shape | None = None, *, threads: int = 128, name: str = "program") -> None:
        self.grid, self.block = grid, block
        self._trace = Trace(name, here())
        self._built: ir.Program | None = None
        with self._trace.active():
            self._launcher = Launcher(grid if isinstance(grid, Sequence) else [grid], threads)
            self._launcher.__enter__()

    def _recording(self) -> Any:
        if self._built:
            raise invalid("This program has been compiled, and cannot be added to.", "Start a new tilelang.Program.")
        return self._trace.active()

    def _tile(self, shape: Sequence[ir.Expr], dtype: object, where: str) -> Tile:
        return Tile(self, memory.allocate([Value(size) for size in shape], dtype, where).node)

    @user_facing
    def tensor(self, name: str, shape: Shape, dtype: object = "float32") -> Any:
        """Adds a tensor parameter."""
        with self._recording():
            if name in self._trace.params:
                raise invalid(f"The program already has a tensor named {name}.", "Choose another name.")
            return declare(name, tensor_type(shape, dtype))

    @user_facing
    def pid(self, axis: int) -> Value:
        """The block's index along an axis of the grid."""
        if not 0 <= axis < self._launcher.rank:
            raise invalid(f"The grid has no axis {axis}.", f"Use an axis below {self._launcher.rank}.")
        return Value(self._launcher.launch.blocks[axis])

    @user_facing
    def alloc_shared(self, shape: Shape, dtype: object = "float32") -> Tile:
        """A tile in shared memory."""
        with self._recording():
            return Tile(self, memory.alloc_shared(shape, dtype).node)

    def _select(self, tensor: Buffer, indices: Sequence[Indices | Scalar]) -> tuple[list[ir.Expr], Callable[..., Any]]:
        """The shape that `indices` pick out, and the tensor's element for each of its points."""

        def element(point: Sequence[ir.Expr]) -> Any:
            offsets = map(Value, point)
            return tensor[
                [each.start + next(offsets) * each.step if isinstance(each, Indices) else each for each in indices]
            ]

        return [index(each.count) for each in indices if isinstance(each, Indices)], element

    def _box(self, tensor: Buffer, indices: Sequence[Indices | Scalar]) -> Slice | None:
        """The same elements as a slice, if they are consecutive."""
        if any(isinstance(each, Indices) and index(each.step) is not ir.ONE for each in indices):
            return None
        origin = tuple(index(each.start if isinstance(each, Indices) else each) for each in indices)
        extents = tuple(index(each.count if isinstance(each, Indices) else 1) for each in indices)
        region_of(tensor[[0] * len(indices)])  # checks the rank
        return Slice(ir.Region(tensor.node, origin, extents))

    @user_facing
    def load(self, tensor: Buffer, indices: Sequence[Indices | Scalar]) -> Tile:
        """The tile at one index vector or scalar for each dimension. What is outside the tensor reads as 0."""
        with self._recording():
            shape, element = self._select(tensor, indices)
            tile = self._tile(shape, tensor.dtype, ir.SHARED if len(shape) == 2 else ir.FRAGMENT)
            self._trace.christen(tile.node, f"{tensor.name}_tile")
            if box := self._box(tensor, indices):
                copies.copy(box, tile)
            else:
                for point in loops.each_point(shape):
                    store(tile.node, point, element(point))
            return tile

    def _write(self, tensor: Buffer, indices: Sequence[Indices | Scalar], value: Tile | Scalar, write: Any) -> None:
        with self._recording():
            shape, element = self._select(tensor, indices)
            if isinstance(value, Tile) and list(value.node.shape) != shape:
                cause = f"The indices pick {shown(shape)} elements, but the tile is {shown(value.node.shape)}."
                raise invalid(cause, "Give each index vector the tile's extent.")
            for point in loops.each_point(shape):
                write(element(point), Value(ir.Load(value.node, point)) if isinstance(value, Tile) else value)

    @user_facing
    def store(self, tensor: Buffer, indices: Sequence[Indices | Scalar], value: Tile | Scalar) -> None:
        """Writes a tile. What is outside the tensor is skipped."""
        self._write(tensor, indices, value, assign)

    @user_facing
    def atomic_add(self, tensor: Buffer, indices: Sequence[Indices | Scalar], value: Tile | Scalar) -> None:
        """Adds a tile atomically. What is outside the tensor is skipped."""
        self._write(tensor, indices, value, atomics.atomic_add)

    def sync(self) -> None:
        """Waits for all the block's threads."""
        with self._recording():
            self._trace.emit(ir.Barrier())

    @user_facing
    def build(self) -> ir.Program:
        """The finished program."""
        if self._built is None:
            with self._recording():
                self._launcher.__exit__(None)
                self._built = finished(self._trace, list(self._trace.params), None)
        return self._built


def arange(start: Scalar, stop: Scalar | None = None) -> Indices:
    """The index vector from `start` up to `stop`. Its length must be constant."""
    first, last = (0, start) if stop is None else (start, stop)
    return Indices(first, constant(Value(Facts().difference(index(last), index(first))), "The length of arange"))


def range(start: Scalar, stop: Scalar | None = None, step: Scalar = 1) -> Iterator[Any]:
    """Python's `range`, for building a program: the body is recorded once for each value."""
    first, last = (0, start) if stop is None else (start, stop)
    return iter(builtins.range(*(constant(each, "A bound of tilelang.range") for each in (first, last, step))))


@user_facing
def dot(a: Tile, b: Tile) -> Tile:
    """The matrix product, in float32 (or float64, or int32 for integers)."""
    with a.program._recording():
        element = a.node.dtype
        dtype = ir.INT32 if not element.is_float else ir.FLOAT64 if element.bits == 64 else ir.FLOAT32
        product = a.program._tile((*a.node.shape[:1], *b.node.shape[-1:]), dtype, ir.FRAGMENT)
        matrices.gemm(a, b, product, clear_accum=True)
        return product
