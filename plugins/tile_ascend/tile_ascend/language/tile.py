"""`T.tile`: elementwise operations on UB tiles, destination first. Each is a `T.Parallel` loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tile_ascend.language import kernel
from tilelang_core import dialect, ir
from tilelang_core.dialect import Scalar, Tile

_At = Sequence[ir.Expr]
_ROUNDINGS = {"RINT": "round_even", "FLOOR": "floor", "CEIL": "ceil", "ROUND": "round_away", "TRUNC": "trunc"}
_COMPARISONS = {"EQ": "eq", "NE": "ne", "LT": "lt", "LE": "le", "GT": "lt", "GE": "le"}


def _loop(shape: _At, body: Callable[[_At], ir.Stmt]) -> ir.Parallel:
    at = tuple(ir.Var("ijkl"[axis % 4], extent.dtype) for axis, extent in enumerate(shape or (ir.ONE,)))
    return ir.Parallel(at, tuple(shape) or (ir.ONE,), (body(at[: len(shape)]),))


def each_element(dst: ir.Region, value: Callable[[_At], ir.Expr]) -> ir.Parallel:
    dialect.current().require_collective("An operation on a whole tile")
    return _loop(dst.shape, lambda at: ir.Store(dst.buffer, dst.at(at), ir.cast(value(at), dst.buffer.dtype)))


def _reader(operand: Any, shape: _At, dtype: ir.DType | None = None) -> Callable[[_At], ir.Expr]:
    """How to get an operand's element for each point of `shape`. Tiles of other shapes pair up in row-major order."""
    if not isinstance(operand, dialect.Buffer | dialect.Slice):
        scalar = dialect.current().let(dialect.converted(operand, dtype or ir.FLOAT32))
        return lambda at: scalar
    region = dialect.region_of(operand)
    if not region.shape and shape:
        return _reader(dialect.Value(region.buffer[region.origin]), shape, dtype or region.buffer.dtype)
    have, want = (ir.as_int(ir.product(sizes)) for sizes in (region.shape, shape))
    if have is not None and want is not None and have < want:
        raise dialect.invalid(f"{operand} has {have} elements, but {want} are needed.", "Use T.tile.broadcast first.")

    def read(at: _At) -> ir.Expr:
        alike = len(region.shape) == len(shape) and region.shape[1:] == tuple(shape[1:])
        element = region.buffer[region.at(at if alike else ir.unflatten(ir.flatten(at, shape), region.shape))]
        return ir.cast(element, dtype or element.dtype)

    return read


def _compute(dst: Tile, function: Callable[..., ir.Expr], *operands: Any) -> None:
    region = dialect.region_of(dst)
    readers = [_reader(operand, region.shape, region.buffer.dtype) for operand in operands]
    dialect.emit(each_element(region, lambda at: function(*(read(at) for read in readers))))


def _unary(function: Callable[[ir.Expr], ir.Expr]) -> Callable[[Tile, Tile], None]:
    return lambda dst, src: _compute(dst, function, src)


def _binary(op: str) -> Callable[[Tile, Tile, Any], None]:
    def operator(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        if op.startswith(("bit", "sh")) and a.dtype.is_float:
            raise dialect.invalid(f"Bitwise operations need integers, not {a.dtype}.", "Cast the tile first.")
        return ir.apply("truncdiv" if op == "div" and not a.dtype.is_float else op, a, b)

    return lambda dst, src0, src1: _compute(dst, operator, src0, src1)


def _real(op: str, x: ir.Expr) -> ir.Expr:
    return ir.apply(op, x if x.dtype.is_float else ir.cast(x, ir.FLOAT32))


def _over_one_plus_exp(numerator: ir.Expr | int, x: ir.Expr) -> ir.Expr:
    return ir.binary("div", numerator, _real("exp", x * -1) + 1)


add, sub, mul, div, max, min = map(_binary, ("add", "sub", "mul", "div", "max", "min"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitand", "bitor", "bitxor"))
bitwise_lshift, bitwise_rshift, pow = map(_binary, ("shl", "shr", "pow"))
exp, ln, sqrt, rsqrt, sin, cos, round = (
    _unary(functools.partial(_real, op)) for op in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "round_even")
)
abs, bitwise_not = (_unary(functools.partial(ir.apply, op)) for op in ("abs", "bitnot"))
relu = _unary(lambda x: ir.binary("max", x, 0))
reciprocal = _unary(lambda x: ir.binary("div", 1, x))
sigmoid = _unary(lambda x: _over_one_plus_exp(1, x))
silu = _unary(lambda x: _over_one_plus_exp(x, x))


def fill(buffer: Tile, value: Scalar) -> None:
    dialect.fill(buffer, value)


def axpy(dst: Tile, src: Tile, scalar: Scalar) -> None:
    """`dst += src * scalar`."""
    _compute(dst, lambda old, x, factor: old + x * factor, dst, src, scalar)


def mul_add_dst(dst: Tile, src0: Tile, src1: Tile) -> None:
    """`dst += src0 * src1`."""
    _compute(dst, lambda old, a, b: old + a * b, dst, src0, src1)


def createvecindex(dst: Tile, first: Scalar) -> None:
    """Counts up from `first`, in row-major order."""
    region = dialect.region_of(dst)
    start = _reader(first, region.shape, region.buffer.dtype)
    dialect.emit(
        each_element(region, lambda at: ir.cast(ir.flatten(at, region.shape), region.buffer.dtype) + start(at))
    )


def cast(dst: Tile, src: Tile, mode: str = "CAST_NONE", count: Scalar | None = None) -> None:
    """Converts the first `count` elements. To integers, `mode` says how to round; between floats, it is to nearest."""
    region, source = dialect.region_of(dst), dialect.region_of(src)
    rounding, dtype = mode.removeprefix("CAST_"), region.buffer.dtype
    if rounding not in (*_ROUNDINGS, "NONE", "ODD"):
        raise dialect.invalid(f"There is no mode {mode!r}.", f"Use CAST_NONE or CAST_{', CAST_'.join(_ROUNDINGS)}.")
    to_whole = source.buffer.dtype.is_float and (not dtype.is_float or dtype == source.buffer.dtype)
    narrows = dtype.is_float and dtype != source.buffer.dtype and dtype.bits <= source.buffer.dtype.bits
    if narrows and rounding not in ("NONE", "RINT", "ROUND"):
        raise dialect.unsupported(f"{mode} into {dtype} is not supported yet.", "Use CAST_RINT.")
    limit = ir.product(region.shape) if count is None else dialect.index(count)
    if len(region.axes) == 1:
        region = dataclasses.replace(region, extents=tuple(ir.minimum(extent, limit) for extent in region.extents))
    read, whole = _reader(src, region.shape), len(region.axes) <= 1 or limit is ir.product(region.shape)

    def element(at: _At) -> ir.Expr:
        value = read(at)
        if to_whole and (rounding in _ROUNDINGS or not dtype.is_float):
            value = ir.apply(_ROUNDINGS.get(rounding, "round_even"), value)
        counted = ir.TRUE if whole else ir.flatten(at, region.shape) < limit
        return ir.select(counted, ir.cast(value, dtype), region.buffer[region.at(at)])

    dialect.emit(each_element(region, element))


def broadcast(dst: Tile, src: Tile, axis: int | None = None) -> None:
    """Repeats a column along each row (`axis` 1), or a row down each column (0). By default the shapes tell."""
    region, source = dialect.region_of(dst), dialect.region_of(src)
    if len(region.shape) != 2 or len(source.shape) != 1:
        return _compute(dst, lambda x: x, src)
    is_column = source.extents[-1] is ir.ONE or source.shape[0] is not region.shape[1]
    kept = 1 - (int(is_column) if axis is None else axis % 2)
    if source.shape[0] is not region.shape[kept]:
        raise dialect.invalid(f"{src} does not broadcast to {dst}.", "Give it one element for each row or column.")
    return dialect.emit(each_element(region, lambda at: source.buffer[source.at([at[kept]])]))


def gather(dst: Tile, src: Tile, offsets: Tile, base: Scalar = 0) -> None:
    """Takes the elements of `src` that lie `base + offsets` bytes from its start."""
    region, source = dialect.region_of(dst), dialect.region_of(src)
    offset, start = _reader(offsets, region.shape, ir.INT32), _reader(base, region.shape, ir.INT32)

    def element(at: _At) -> ir.Expr:
        return source.buffer[
            source.at(ir.unflatten((offset(at) + start(at)) // source.buffer.dtype.bytes, source.shape))
        ]

    dialect.emit(each_element(region, element))


def _bit(mask: ir.Region, position: ir.Expr) -> tuple[ir.Load, ir.Expr]:
    """The word of a mask that holds a bit, and the bit's place in it."""
    bits = mask.buffer.dtype.bits
    return mask.buffer[mask.at(ir.unflatten(position // bits, mask.shape))], ir.cast(position % bits, mask.buffer.dtype)


def _emit_twins(mask: ir.Region, on_bits: ir.Stmt, on_flags: ir.Stmt) -> None:
    dialect.emit(on_bits)
    kernel.launcher().twins.append((mask.buffer.storage, on_bits, ir.located([on_flags], on_bits)[0]))


def compare(mask: Tile, src0: Tile, src1: Any, mode: str) -> None:
    """Writes one bit for each element, in row-major order."""
    if mode not in _COMPARISONS:
        raise dialect.invalid(f"There is no comparison {mode!r}.", f"Use one of {', '.join(_COMPARISONS)}.")
    bits, left = dialect.region_of(mask), dialect.region_of(src0)
    shape, dtype, width = left.shape, left.buffer.dtype, bits.buffer.dtype.bits
    readers = [_reader(side, shape, dtype) for side in (src0, src1)][:: -1 if mode[0] == "G" else 1]

    def holds(at: _At) -> ir.Expr:
        return ir.apply(_COMPARISONS[mode], *(read(at) for read in readers))

    def pack(at: _At) -> ir.Stmt:
        word, _ = _bit(bits, at[0] * width)
        positions = [at[0] * width + bit for bit in range(width)]
        tests = (ir.apply("and", p < ir.product(shape), holds(ir.unflatten(p, shape))) for p in positions)
        value = ir.total(ir.select(test, ir.Const(1 << bit, word.dtype), 0) for bit, test in enumerate(tests))
        return ir.Store(word.buffer, word.indices, ir.cast(value, word.dtype))

    packing, flags = _loop([ir.ceildiv(ir.product(shape), width)], pack), kernel.launcher().flags
    own = flags.setdefault(bits.buffer, ir.Buffer(f"{bits.buffer.name}_flags", shape, ir.FLOAT16, "UB"))
    if bits.is_whole and own.shape == shape and ir.is_constant(shape):
        _emit_twins(bits, packing, each_element(ir.Region.whole(own), holds))
    else:
        dialect.emit(packing)


def select(dst: Tile, mask: Tile, src0: Tile, src1: Any, mode: str = "VSEL_TENSOR_TENSOR_MODE") -> None:
    """Takes `src0` where the mask's bit is set, and else `src1`, which may be a scalar."""
    region, bits = dialect.region_of(dst), dialect.region_of(mask)
    chosen, otherwise = (_reader(side, region.shape, region.buffer.dtype) for side in (src0, src1))

    def by(test: Callable[[_At], ir.Expr]) -> ir.Stmt:
        return each_element(region, lambda at: ir.select(ir.binary("ne", test(at), 0), chosen(at), otherwise(at)))

    on_bits = by(lambda at: ir.binary("bitand", ir.apply("shr", *_bit(bits, ir.flatten(at, region.shape))), 1))
    own = kernel.launcher().flags.get(bits.buffer)
    if own and bits.is_whole and own.shape == region.shape:
        _emit_twins(bits, on_bits, by(lambda at: own[at]))
    else:
        dialect.emit(on_bits)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    raise dialect.unsupported(f"T.tile.{name} is not supported yet.", "Write it as a T.Parallel loop.")
