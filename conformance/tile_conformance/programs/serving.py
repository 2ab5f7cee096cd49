"""Statements as in serving kernels: products of tiles that come by pages, in parts or narrow, and scattered results."""

from __future__ import annotations

import contextlib

from tile_conformance.programs.draft import LARGEST_INDEX, LARGEST_INPUT, Tile
from tile_conformance.programs.operands import Operands, axes_of, element, parallel
from tile_conformance.programs.statements import Statement

_ENTRIES = LARGEST_INDEX + 1
"""Of the tensor `Index`."""


def _fill(ops: Operands, tile: Tile) -> None:
    draft, dice = ops.draft, ops.dice
    rows, columns = tile.shape
    is_narrow = "int8" in draft.limits.dtypes and dice.one_in(4)
    tensor, step, left = draft.input("int8" if is_narrow else tile.dtype), ops.scalar(), ops.corner(columns)
    page = dice.pick([size for size in (16, 8, 1, 4, rows) if rows % size == 0])
    form = dice.pick(["elements", "elements", "masked", "pages", "halves", "whole", "either"])
    if form == "whole" or rows < 2:
        draft.write(f"T.copy({tensor}[{ops.corner(rows)}, {left}], {tile})")
    elif form == "halves":
        for part in (f": {rows // 2}", f"{rows // 2} :"):
            draft.write(f"T.copy({tensor}[{ops.corner(rows)}, {left}], {tile}[{part}, :])")
    elif form == "pages":
        with draft.under(f"for page in T.serial({rows // page})"):
            top = f"Index[({step} + page) % {_ENTRIES}] * {page}"
            source = f"{tensor}[{top} : {top} + {page}, {left} : {left} + {columns}]"
            draft.write(f"T.copy({source}, {tile}[page * {page} : (page + 1) * {page}, :])")
    else:
        value = f"{tensor}[Index[({step} + i // {page}) % {_ENTRIES}] * {page} + i % {page}, {left} + j]"
        if form in ("masked", "either"):
            value = f"T.if_then_else(i < {ops.scalar()} * {rows // 3 + 1}, {value}, 0)"
        if form == "either":
            draft.write(f"if {ops.condition()}: T.copy({tensor}[{ops.corner(rows)}, {left}], {tile})")
        with (
            draft.under("else") if form == "either" else contextlib.nullcontext(),
            draft.under(parallel(axes_of(tile.shape))),
        ):
            draft.write(f"{element(tile)} = {value}")
    draft.grow(tile, lambda: LARGEST_INPUT)


def _send(ops: Operands, total: Tile) -> None:
    """Each row goes to a place of its own, or is added to a tile that all blocks share."""
    draft, dice = ops.draft, ops.dice
    rows, columns = total.shape
    dtype = dice.pick(["float16", "float32"])
    form = dice.pick(["scatter", "scatter", "scattered sum", "sum"])
    if form == "sum":
        out = draft.output((rows + 8 * LARGEST_INDEX, columns), "float32", "Sum")
        top = f"{ops.scalar()} * 8"
        draft.write(f"T.atomic_add({out}[{top} : {top} + {rows}, :], {total})")
        draft.grow(out, lambda: out.bound + draft.blocks * total.bound)
        return
    with draft.under(parallel(axes_of(total.shape))):
        row = f"(i + Index[b]) % {rows}"
        if form == "scattered sum":
            out = draft.output(total.shape, "float32", "Sum")
            draft.write(f"T.atomic_add({out}[{row}, j], {element(total)})")
            draft.grow(out, lambda: out.bound + draft.blocks * total.bound)
        else:
            out = draft.output((draft.blocks, rows, columns), dtype if total.bound < 1024 else "float32")
            draft.write(f"if Index[i % {_ENTRIES}] != {ops.scalar()}: {out}[b, {row}, j] = {element(total)}")
            draft.grow(out, lambda: total.bound)


def gathered_product(ops: Operands) -> None:
    draft, dice = ops.draft, ops.dice
    m, n, k = draft.sizes[0], dice.pick(draft.sizes), dice.pick(draft.sizes)
    flip = dice.one_in(2)
    a, b = (ops.new(shape, ["float16"], ["shared"]) for shape in ((m, k), (n, k) if flip else (k, n)))
    total, before = ops.new((m, n), ["float32"], ["fragment"]), list(draft.readable)
    counter, trips = f"step{len(draft.lines)}", dice.pick(["4", "3", "n", ops.scalar()])
    draft.write(f"T.clear({total})")
    draft.counters.append(counter)
    with draft.under(f"for {counter} in T.Pipelined({trips}, num_stages={dice.pick([2, 3])})", LARGEST_INDEX):
        if dice.one_in(4):
            draft.write(f"if {ops.condition()}: {dice.pick(['continue', 'break'])}")
        _fill(ops, a)
        _fill(ops, b)
        draft.write(f"T.gemm({a}, {b}, {total}, transpose_B={flip})")
        draft.grow(total, lambda: total.bound + k * LARGEST_INPUT**2)
    draft.counters.pop()
    draft.readable = [*before, total]
    if dice.one_in(2):
        _send(ops, total)
        total.is_unread = False


KINDS: list[Statement] = [gathered_product] * 4
