"""Tensor maps, with the rules of the driver's `cuTensorMapEncodeTiled` and 128 bytes of our own design."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tile_cuda.interpreter.formats import Array
from tile_cuda.interpreter.state import Fault
from tilelang_core.errors import SimulationError

BYTES = 128
_MOST_DIMENSIONS = 5
_MARK = b"TMAP"
_FORMAT = struct.Struct("<4s4BQ5Q5Q5H6h10x")
KINDS = ("bits", "f32", "f16", "bf16")
"""What a map can say of its elements. Only an addition needs more than their size."""


def swizzled(addresses: Array, width: int) -> Array:
    """Where bytes of shared memory lie, when rows of `width` bytes are swizzled. A width of 0 moves nothing."""
    moved: Array = addresses ^ (addresses >> 7 & max(0, width // 16 - 1)) << 4
    return moved


@dataclass(frozen=True, slots=True)
class TensorMap:
    """Dimensions are listed innermost first."""

    address: int
    element_bytes: int
    extents: Sequence[int]
    pitches: Sequence[int]
    """In bytes, for all dimensions but the first."""
    box: Sequence[int]
    swizzle: int
    kind: str = "bits"
    window: Sequence[int] = (0,) * 6
    """For the im2col mode: the lower corner, the upper one and the strides, each a width and then a height."""

    def encode(self) -> bytes:
        for rule in self._broken_rules():
            raise SimulationError(f"the driver would refuse {self}: {rule}")
        lists = (self.extents, self.pitches, self.box)
        numbers = [number for each in lists for number in (*each, *[0] * _MOST_DIMENSIONS)[:_MOST_DIMENSIONS]]
        header = (len(self.extents), self.element_bytes, self.swizzle, KINDS.index(self.kind))
        return _FORMAT.pack(_MARK, *header, self.address, *numbers, *self.window)

    @classmethod
    def decode(cls, encoded: bytes) -> TensorMap:
        mark, rank, element_bytes, swizzle, kind, address, *numbers = _FORMAT.unpack(encoded)
        if mark != _MARK:
            raise Fault("there is no tensor map at that address")
        lists = numbers[:rank], numbers[5 : 4 + rank], numbers[10 : 10 + rank]
        return cls(address, element_bytes, *lists, swizzle, KINDS[kind], numbers[15:])

    def _broken_rules(self) -> Iterator[str]:
        row = self.box[0] * self.element_bytes
        if len(self.extents) > _MOST_DIMENSIONS:
            yield f"it has more than {_MOST_DIMENSIONS} dimensions"
        if any(number % 16 for number in (self.address, row, *self.pitches)):
            yield "the address, the pitches and a box's row must be multiples of 16 bytes"
        if not all(0 < extent <= 2**32 for extent in self.extents) or not all(0 <= p < 2**40 for p in self.pitches):
            yield "an extent or a pitch is out of range"
        if not all(0 < side <= 256 for side in self.box):
            yield "a box's sides must be from 1 to 256"
        if self.swizzle and row > self.swizzle:
            yield "a box's row is wider than the swizzle"
        if not all(-128 <= corner < 128 for corner in self.window[:4]) or max(self.window[4:]) > 8:
            yield "a window's corners must be from -128 to 127, and its strides at most 8"

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    @property
    def reach(self) -> int:
        """The bytes from the tensor's first element to the end of its last."""
        outer = zip(self.extents[1:], self.pitches, strict=True)
        return self.extents[0] * self.element_bytes + sum((extent - 1) * pitch for extent, pitch in outer)

    def in_shared(self, start: int) -> Array:
        """The address of each of a box's bytes. A row takes the swizzle's whole width."""
        row = self.box[0] * self.element_bytes
        rows = np.arange(self.box_bytes // row)[:, None]
        return swizzled(start + rows * max(row, self.swizzle) + np.arange(row), self.swizzle).ravel()

    def in_tensor(self, corner: Sequence[int], shifts: Sequence[int] = ()) -> tuple[Array, Array]:
        """Which of a box's bytes lie in the tensor, and the offsets of those. The im2col mode has `shifts`."""
        size = self.element_bytes
        if len(corner) != len(self.extents):
            raise Fault(f"{len(corner)} coordinates are given for a tensor map of {len(self.extents)} dimensions")
        if corner[0] * size % 16:
            raise Fault(f"a box starts {corner[0] * size} bytes into a row, which is not a multiple of 16")
        offsets = corner[0] * size + np.arange(self.box[0] * size)
        inside = (offsets >= 0) & (offsets < self.extents[0] * size)
        if bool(shifts) != any(self.window):
            raise Fault("the tensor map was encoded for the other mode")
        if shifts:
            pixels = self._walk(*corner[1:]) + np.array([*shifts, 0])
            inside = (((pixels >= 0) & (pixels < self.extents[1:])).all(1)[:, None] & inside).ravel()
            return inside, ((pixels @ self.pitches)[:, None] + offsets).ravel()[inside]
        for start, side, extent, pitch in zip(corner[1:], self.box[1:], self.extents[1:], self.pitches, strict=True):
            indices = start + np.arange(side)[:, None]
            offsets = (indices * pitch + offsets).ravel()
            inside = ((indices >= 0) & (indices < extent) & inside).ravel()
        return inside, offsets[inside]

    def _walk(self, x: int, y: int, item: int) -> Array:
        """The pixels of a box in the im2col mode."""
        left, top, right, bottom, across, down = self.window
        right, bottom = right + self.extents[1], bottom + self.extents[2]
        if not (left <= x < right and top <= y < bottom):
            raise Fault(f"the pixel {x}, {y} is outside the tensor map's window")
        pixels = []
        for _ in range(self.box[1]):
            pixels.append((x, y, item))
            x += across
            if x >= right:
                x, y = left, y + down
            if y >= bottom:
                y, item = top, item + 1
        return np.array(pixels)
