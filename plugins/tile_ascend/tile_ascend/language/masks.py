"""`T.tile.compare` and `T.tile.select`, whose masks have one bit for each element."""

from __future__ import annotations

import dataclasses
from typing import Any

from tile_ascend.language import kernel, operands
from tile_ascend.language.operands import At, Reader
from tilelang_core import dialect, ir
from tilelang_core.dialect import Tile

_COMPARISONS = {"EQ": "eq", "NE": "ne", "LT": "lt", "LE": "le", "GT": "lt", "GE": "le"}
_MODES = ("VSEL_TENSOR_TENSOR_MODE", "VSEL_TENSOR_SCALAR_MODE", "VSEL_CMPMASK_SPR")
_REPEAT_BYTES = 256


def _words(mask: Tile) -> ir.Region:
    """A mask's bits, as unsigned integers."""
    region = dialect.region_of(mask)
    buffer, word = region.buffer, ir.as_dtype(f"uint{region.buffer.dtype.bytes * 8}")
    view = buffer if buffer.dtype == word else dataclasses.replace(buffer, dtype=word, base=buffer.storage)
    return dataclasses.replace(region, buffer=view)


def _emit_twins(mask: Tile, on_bits: ir.Stmt, on_flags: ir.Stmt) -> None:
    dialect.emit(on_bits)
    twins = kernel.Twins(dialect.region_of(mask).buffer.storage, on_bits, ir.located([on_flags], on_bits)[0])
    kernel.launcher().twins.append(twins)


def compare(dst: Tile, src0: Tile, src1: Any, mode: str) -> None:
    """Writes one bit for each element, in row-major order."""
    if mode not in _COMPARISONS:
        raise dialect.invalid(f"There is no comparison {mode!r}.", f"Use one of {', '.join(_COMPARISONS)}.")
    mask, words, left = dialect.region_of(dst), _words(dst), dialect.region_of(src0)
    shape, dtype, width = left.shape, left.buffer.dtype, words.buffer.dtype.bits
    readers = [operands.reader(side, shape, dtype) for side in (src0, src1)][:: -1 if mode[0] == "G" else 1]

    def holds(at: At) -> ir.Expr:
        return ir.apply(_COMPARISONS[mode], *(read(at) for read in readers))

    def pack(at: At) -> ir.Stmt:
        word, positions = operands.nth(words, at[0]), [at[0] * width + bit for bit in range(width)]
        tests = (ir.apply("and", p < ir.product(shape), holds(ir.unflatten(p, shape))) for p in positions)
        value = ir.total(ir.select(test, ir.Const(1 << bit, word.dtype), 0) for bit, test in enumerate(tests))
        return ir.Store(word.buffer, word.indices, ir.cast(value, word.dtype))

    packing, flags = operands.loop([ir.ceildiv(ir.product(shape), width)], pack), kernel.launcher().flags
    own = flags.setdefault(mask.buffer, ir.Buffer(f"{mask.buffer.name}_flags", shape, ir.FLOAT16, "UB"))
    if mask.is_whole and own.shape == shape and ir.is_constant(shape):
        _emit_twins(dst, packing, operands.each_element(ir.Region.whole(own), holds))
    else:
        dialect.emit(packing)


def select(dst: Tile, selMask: Tile, src0: Tile, src1: Any, selMode: str = _MODES[0]) -> None:
    """Takes `src0` where the mask's bit is set, and else `src1`, which may be a scalar.

    With `VSEL_CMPMASK_SPR`, a mask that is too short for `dst` serves each 256 bytes of it anew.
    """
    if selMode not in _MODES:
        raise dialect.invalid(f"There is no mode {selMode!r}.", f"Use one of {', '.join(_MODES)}.")
    region, mask, words = dialect.region_of(dst), dialect.region_of(selMask), _words(selMask)
    chosen, otherwise = (operands.reader(side, region.shape, region.buffer.dtype) for side in (src0, src1))
    own, width = kernel.launcher().flags.get(mask.buffer), words.buffer.dtype.bits
    known = own.size if own and mask.is_whole else operands.size(words) * width
    repeats = selMode == _MODES[2] and (ir.as_int(operands.size(region) - known) or 0) > 0

    def by(test: Reader) -> ir.Stmt:
        return operands.each_element(
            region, lambda at: ir.select(ir.binary("ne", test(at), 0), chosen(at), otherwise(at))
        )

    def bit(at: At) -> ir.Expr:
        position = ir.flatten(at, region.shape)
        position = position % (_REPEAT_BYTES // region.buffer.dtype.bytes) if repeats else position
        word = operands.nth(words, position // width)
        return ir.binary("bitand", ir.apply("shr", word, ir.cast(position % width, word.dtype)), 1)

    if own and mask.is_whole and own.size is operands.size(region):
        _emit_twins(selMask, by(bit), by(lambda at: operands.paired(ir.Region.whole(own), region.shape, at)))
    else:
        dialect.emit(by(bit))
