"""Atomic updates of global and shared memory."""

from __future__ import annotations

from typing import Any, Literal

from tilelang_core import ir
from tilelang_core.language.buffers import Buffer, Slice, Tile, element_of, region_of, store
from tilelang_core.language.diagnostics import invalid, require_one_of, unsupported
from tilelang_core.language.loops import Hints, each_point
from tilelang_core.language.overlaps import safe_pieces
from tilelang_core.language.pairing import paired
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, converted
from tilelang_core.language.vector_access import LoadedRun
from tilelang_core.language.vectors import lanes_of

_Op = ir.Combiner | Literal["load", "store", "exchange", "cas"]
_ORDERS: dict[str, Any] = {name: name for name in ("relaxed", "acquire", "release", "acq_rel", "seq_cst")}
_ORDERS["consume"] = "acquire"


def _element(
    op: _Op, place: ir.Load, value: object, order: str | None, returns: bool = False, expected: ir.Expr | None = None
) -> Any:
    buffer = place.buffer
    if buffer.memory in (ir.FRAGMENT, ir.LOCAL):
        fix = "Update a tensor or a shared tile. To sum into a fragment, use T.alloc_reducer."
        raise invalid(f"{buffer.name} is in registers, which have no atomic operations.", fix)
    if op.startswith("bit") and not buffer.dtype.is_integer:
        raise invalid(f"A bitwise atomic needs integers, but {buffer.name} is {buffer.dtype}.", "Use an integer type.")
    if op in ("exchange", "cas") and buffer.dtype.bits < 32:
        cause = f"T.atomic_exch and T.atomic_cas need elements of 32 or 64 bits, but {buffer.name} is {buffer.dtype}."
        raise unsupported(cause, "Use a wider type, or T.view it as uint32.")
    require_one_of(order or "relaxed", _ORDERS, "memory order")
    result = current().result(buffer.dtype, "old") if returns else None
    given = converted(value, buffer.dtype)
    emit(ir.Atomic(op, buffer, place.indices, given, result, _ORDERS[order or "relaxed"], expected=expected))
    return None if result is None else Value(result)


def _update(op: _Op, dst: Tile, value: Tile | Scalar, order: str | None, returns: bool) -> Any:
    if not isinstance(dst, Buffer | Slice) and not isinstance(value, Buffer | Slice):
        return _element(op, element_of(dst), value, order, returns)
    if returns:
        raise invalid("An atomic update of a whole tile has no one old value.", "Update single elements in a loop.")
    trace, target = current(), region_of(dst)
    # An element of a tensor or tile is the origin of a region, as in a copy; a variable is only a number.
    if isinstance(value, Buffer | Slice) or (isinstance(value, Value) and _is_origin(value, target)):
        for source, target in paired(value, dst).cases():
            _update_region(op, source, target, order)
        return None
    per_thread = not target.axes and "parallel" in trace.loops
    target, scalar = trace.read_first((target, converted(value, target.buffer.dtype)), target.buffer, per_thread)
    for offsets in each_point(target.shape, per_thread):
        _element(op, ir.Load(target.buffer, target.at(offsets)), Value(scalar), order)
    return None


def _update_region(op: _Op, source: ir.Region, target: ir.Region, order: str | None) -> None:
    per_thread = source.buffer.memory == ir.LOCAL or (not target.axes and "parallel" in current().loops)
    for src, dst in safe_pieces(source, target, per_thread):
        for offsets in each_point(dst.shape, per_thread):
            if per_thread and "parallel" not in current().loops:
                current().kernel().tile_updates.update(ir.vars_in(offsets))
            _element(op, ir.Load(dst.buffer, dst.at(offsets)), Value(ir.Load(src.buffer, src.at(offsets))), order)


def _is_origin(value: Value, target: ir.Region) -> bool:
    if not value.is_element:
        return False
    buffer = element_of(value).buffer
    return len(buffer.shape) >= len(target.shape) and buffer.size is not ir.ONE


def atomic_add(
    dst: Tile,
    value: Tile | Scalar,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Hints = None,
) -> Any:
    """Adds to one element, or elementwise to a tile, without losing what other threads add.

    An update outside a tensor is skipped. Outside `T.Parallel`, every thread does an update of one element, while a
    tile is updated once, unless it comes from a local array and that or `dst` depends on the thread. Floats are
    added in no fixed order, so the last bits may differ from run to run.

    Args:
        dst: An element, a slice or all of a tensor or shared tile.
        value: A scalar, or a tile that is paired with `dst` as by `T.copy`. It is converted to the type of `dst`.
        memory_order: `"relaxed"`, which is the default, `"acquire"`, `"release"`, `"acq_rel"` or `"seq_cst"`.
        return_prev: Gives the old value. It is refused for a tile.
        use_tma: It has no effect.
        annotations: Hints, which have no effect.

    Examples:
        ```python
        @tilelang.jit
        def histogram(Bins: T.Tensor((5,), "int32"), Counts: T.Tensor((3,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(5):
                    T.atomic_add(Counts[Bins[i]], 1)

        histogram(torch.tensor([2, 0, 2, 9, 2], dtype=torch.int32), counts := torch.zeros(3))
        assert counts.tolist() == [1, 0, 3]
        ```
    """
    return _update("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Tile,
    value: Tile | Scalar,
    memory_order: str | None = None,
    return_prev: bool = False,
    annotations: Hints = None,
) -> Any:
    """Raises one element, or each of a tile, to at least `value`."""
    return _update("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Tile,
    value: Tile | Scalar,
    memory_order: str | None = None,
    return_prev: bool = False,
    annotations: Hints = None,
) -> Any:
    """Lowers one element, or each of a tile, to at most `value`."""
    return _update("min", dst, value, memory_order, return_prev)


def atomic_and(dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Clears, in one integer or each of a tile, the bits that `value` lacks."""
    return _update("bitand", dst, value, memory_order, return_prev)


def atomic_or(dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Sets, in one integer or each of a tile, the bits that `value` has."""
    return _update("bitor", dst, value, memory_order, return_prev)


def atomic_xor(dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Flips, in one integer or each of a tile, the bits that `value` has."""
    return _update("bitxor", dst, value, memory_order, return_prev)


def atomic_exch(dst: Value, value: Scalar, memory_order: str | None = None) -> Any:
    """Stores `value` into one element of 32 or 64 bits, and gives what that held."""
    return _element("exchange", element_of(dst), value, memory_order, returns=True)


def atomic_cas(dst: Value, expected: Scalar, value: Scalar, memory_order: str | None = None) -> Any:
    """Stores `value` into one element of 32 or 64 bits if that holds `expected`, and gives what it held either way.

    Floats are compared as bits, so -0 differs from 0. Outside a tensor it does nothing, and gives 0. Outside
    `T.Parallel`, every thread does it. A lock is taken with `memory_order="acquire"`, and freed with `"release"`.
    """
    place = element_of(dst)
    awaited = current().let(converted(expected, place.dtype), "expected")
    return _element("cas", place, value, memory_order, returns=True, expected=awaited)


def _add_run(dst: Tile, value: Tile, count: int, returns: bool) -> Slice | None:
    length = ir.as_expr(count)
    if isinstance(dst, LoadedRun):
        dst = dst.first
    if isinstance(value, LoadedRun):  # Memory may have changed since it was loaded.
        addends = ir.Buffer("addends", (length,), value.dtype.scalar.element, ir.LOCAL)
        for position, lane in enumerate(lanes_of(value, count)):
            store(addends, ir.as_exprs([position]), lane)
        value = Slice(ir.Region.whole(addends))
    source, target = (
        ir.Region(each.buffer, each.origin, (*[ir.ONE] * (len(each.origin) - 1), length))
        for each in (region_of(value), region_of(dst))
    )
    source, target = current().read_first((source, target), target.buffer, per_thread=True)
    olds = ir.Buffer("olds", (length,), target.buffer.dtype, ir.LOCAL)
    for src, run in safe_pieces(source, target, per_thread=True):
        for at in each_point((length,), per_thread=True):
            old = _element("add", run.buffer[run.at(at)], Value(src.buffer[src.at(at)]), None, returns)
            if returns:
                store(olds, at, old)
    return Slice(ir.Region.whole(olds)) if returns else None


def atomic_addx2(dst: Tile, value: Tile, return_prev: bool = False) -> Slice | None:
    """Adds the two elements from `value` on to the two from `dst` on. `return_prev` gives a slice of the old ones."""
    return _add_run(dst, value, 2, return_prev)


def atomic_addx4(dst: Tile, value: Tile, return_prev: bool = False) -> Slice | None:
    """Adds the four elements from `value` on to the four from `dst` on. `return_prev` gives a slice of the old ones."""
    return _add_run(dst, value, 4, return_prev)


def _first(tile: Tile) -> ir.Load:
    region = region_of(tile)
    return ir.Load(region.buffer, region.origin)


def atomic_load(src: Tile, memory_order: str = "seq_cst") -> Any:
    """Reads one element atomically."""
    return _element("load", _first(src), 0, memory_order, returns=True)


def atomic_store(dst: Tile, src: Scalar, memory_order: str = "seq_cst") -> None:
    """Writes one element atomically."""
    _element("store", _first(dst), src, memory_order)
