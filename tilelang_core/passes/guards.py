"""Chooses what the specialised variant of a program assumes about its arguments."""

from __future__ import annotations

import math

from tilelang_core import ir
from tilelang_core.passes.result import Guards
from tilelang_core.plugin.chip import Chip
from tilelang_core.prover import Prover

_OFFSET_LIMIT = 2**31 - 2**20  # leaves room for a tile that hangs over the end


def assume(program: ir.Program, chip: Chip, general: bool) -> tuple[Prover, Guards, frozenset[ir.Buffer]]:
    """A prover that knows the assumptions, their tests, and the tensors whose offsets fit 32 bits."""
    used = {buffer.storage for launch in program.launches for buffer in ir.buffers_in(launch.body)}
    tensors = [param for param in program.params if isinstance(param, ir.Buffer) and param in used]
    width = chip.lanes.vector_bytes if chip.lanes and not general else 0
    multiples = _row_multiples(tensors, set(program.sizes), width) if width else {}
    shapes = ir.vars_in([tensor.shape for tensor in tensors])
    positive = [] if general else [size for size in program.sizes if size in shapes]

    prover = Prover()
    for size in program.sizes:
        prover.learn_value(size, int(size in positive), multiple=multiples.get(size, 1))
    conditions = [size > 0 for size in positive] + [ir.equal(size % n, 0) for size, n in multiples.items()]

    compact = set()
    for tensor in (*tensors, *program.workspaces):
        spans = (ir.cast(n - 1, ir.INT64) * step for n, step in zip(tensor.shape, _wide_steps(tensor), strict=True))
        fits = ir.total(spans) < _OFFSET_LIMIT
        if fits is ir.TRUE or not (general or fits is ir.FALSE or ir.vars_in(fits) - set(program.sizes)):
            compact.add(tensor)
            conditions += [] if fits is ir.TRUE else [fits]
    aligned = tuple((tensor, width) for tensor in tensors if width)
    return prover, Guards(aligned, tuple(dict.fromkeys(conditions))), frozenset(compact)


def _wide_steps(tensor: ir.Buffer) -> list[ir.Expr]:
    shape = [ir.cast(extent, ir.INT64) for extent in tensor.shape]
    return list(tensor.strides or (ir.product(shape[axis + 1 :]) for axis in range(len(shape))))


def _row_multiples(tensors: list[ir.Buffer], sizes: set[ir.Var], width: int) -> dict[ir.Var, int]:
    """What must divide dynamic sizes for every row of every tensor to start on `width` bytes."""
    multiples: dict[ir.Var, int] = {}
    for tensor in tensors:
        elements = max(1, width * 8 // tensor.dtype.bits)
        pitches = tensor.strides[:-1] if tensor.strides else tensor.shape[1:][-1:]
        for pitch in pitches:
            if isinstance(pitch, ir.Var) and pitch in sizes:
                multiples[pitch] = math.lcm(multiples.get(pitch, 1), elements)
    return multiples
