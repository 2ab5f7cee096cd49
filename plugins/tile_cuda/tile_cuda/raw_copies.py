"""TMA's instructions in `T`, one for one, through descriptors that the author specifies.

Traced IR names the tensor in each call, so that passes see what it reads and writes. `bind_descriptors` then leaves
the calls that `tma.py` makes:

    map = describe_tensor(&X, swizzle, 64, 64)
    load_box(&X, &tile, map, &ready, x, y)          ->      tma_load_2d(&tile, X_map, &ready, x, y)
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

from tile_cuda import tiles, tma
from tile_cuda.raw_products import pointer
from tilelang_core import dialect, ir
from tilelang_core.dialect import Buffer, Scalar, Tile, Value, constant, converted, emit, invalid, unsupported
from tilelang_core.errors import UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.lowering import Context

# The driver's enumerations.
_ELEMENTS = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_SWIZZLES = (0, 32, 64, 128)
_EVICTIONS = ("", "first", "last")

_DESCRIBE = ir.Operation("describe_tensor", row=tma.LOAD.name)
_LOAD = ir.Operation("load_box", row=tma.LOAD.name)
_STORE = ir.Operation("store_box", row=tma.STORE.name)

_tensors: weakref.WeakKeyDictionary[ir.Expr, ir.Buffer] = weakref.WeakKeyDictionary()
"""The view that each traced descriptor gives of its tensor."""


def _choice(value: Scalar, choices: Sequence[Any], what: str) -> Any:
    number = constant(value, what)
    if number not in range(len(choices)):
        raise unsupported(f"{what} {number} is not supported.", f"Pass a number from 0 to {len(choices) - 1}.")
    return choices[number]


def _start(view: ir.Buffer, mode: ir.Mode) -> ir.Address:
    return ir.Address(view, (ir.ZERO,) * len(view.shape), mode)


def _reach(tensor: ir.Buffer) -> int | None:
    """The bits from its first element to the end of its last, if that is constant."""
    if not ir.is_constant((*tensor.shape, *tensor.steps)):
        return None
    axes = zip(tensor.dims, ir.as_ints(tensor.steps), strict=True)
    return (1 + sum((extent - 1) * step for extent, step in axes)) * tensor.dtype.bits


def create_tma_descriptor(data_type: int, rank: int, address: Value, *fields: Scalar) -> Value:
    """A descriptor of a parameter for `T.tma_load`, from the arguments of `cuTensorMapEncodeTiled`.

    `fields` are the extents, the strides in bytes, the box and the element strides, each with the fastest dimension
    first, and then the interleave, the swizzle, the L2 promotion and the fill. Element strides must be 1, and the
    interleave and the fill 0.
    """
    count = constant(rank, "The rank")
    if not 1 <= count <= 5 or len(fields) != 4 * count + 4:
        raise invalid(f"A descriptor of rank {count} cannot have {len(fields)} fields.", "Give 4 * rank + 4.")
    shape, pitches, sides, steps = (fields[count * part : count * (part + 1)][::-1] for part in range(4))
    interleave, swizzle, _, fill = fields[-4:]
    if [constant(each, "A descriptor's mode") for each in (*steps, interleave, fill)] != [*[1] * count, 0, 0]:
        raise unsupported("A descriptor cannot skip elements, interleave, or fill with NaN.", "Use T.copy.")
    dtype = ir.as_dtype(_choice(data_type, _ELEMENTS, "The data type"))
    span = _choice(swizzle, _SWIZZLES, "The swizzle")
    box = [constant(side, "A side of the box") for side in sides]
    row_bytes = box[-1] * dtype.bytes
    if not all(1 <= side <= 256 for side in box) or row_bytes % 16 or row_bytes != (span or row_bytes):
        cause = f"TMA cannot move a box of {box} {dtype}."
        raise invalid(cause, "Keep its sides within 256, and its rows whole 16 bytes and as wide as their swizzle.")

    tensor = pointer(address, ir.GLOBAL, "A descriptor")
    if any((ir.as_int(dialect.index(pitch)) or 0) % 16 for pitch in pitches[:-1]):
        raise invalid(f"TMA cannot step by {list(pitches[:-1])} bytes.", "Pad the rows to whole 16 bytes.")
    strides: list[Scalar] = [*(Value(dialect.index(pitch) // dtype.bytes) for pitch in pitches[:-1]), 1]
    view = dialect.view(Buffer(tensor.buffer), shape, dtype, strides).node
    if tensor.indices != _start(tensor.buffer, "r").indices or not tma.is_known_at_launch(view):
        cause = "A descriptor is made before the kernel starts, so only from a parameter and its sizes."
        raise invalid(cause, "Pass X.data, and put what varies into the coordinates of T.tma_load.")
    if (_reach(view) or 0) > (_reach(view.storage) or math.inf):
        raise invalid(f"The descriptor passes the end of {view.name}.", "Check its extents, and its strides in bytes.")
    descriptor = ir.Var(f"{view.name}_map", ir.HANDLE)
    emit(ir.Call(_DESCRIBE, (_start(view, "r"), *ir.as_exprs([span, *box])), descriptor))
    _tensors[descriptor] = view
    return Value(descriptor)


def _box(descriptor: Value, tile: Value, corner: Sequence[Scalar], loads: bool) -> tuple[ir.Expr, ...]:
    """The tensor, the box in shared memory, the descriptor and the coordinates."""
    if not isinstance(descriptor, Value) or (view := _tensors.get(descriptor.expr)) is None:
        raise invalid(f"{descriptor} is not a descriptor.", "Make one with T.create_tma_descriptor, or use T.tma_copy.")
    if len(corner) != len(view.shape):
        cause = f"The descriptor of {view.name} takes {len(view.shape)} coordinates, and is given {len(corner)}."
        raise invalid(cause, "Give one for each dimension, and then the eviction policy.")
    start = pointer(tile, ir.SHARED, "A box")
    ends = _start(view, "r" if loads else "w"), ir.Address(start.buffer, start.indices, "w" if loads else "r")
    return *ends, descriptor.expr, *(converted(each, ir.INT32) for each in corner)


def tma_load(descriptor: Value, mbarrier: Tile, smem_addr: Value, *coordinates_and_eviction: Scalar) -> None:
    """Each thread that runs this starts to load one box, at coordinates with the fastest first.

    The last argument is 0, or 1 or 2 to evict first or last. Announce the bytes with `T.mbarrier_expect_tx`.
    """
    operands = _box(descriptor, smem_addr, coordinates_and_eviction[:-1], loads=True)
    channel, slot = dialect.barrier_slot(mbarrier)
    assert channel.state is not None
    eviction = _choice(coordinates_and_eviction[-1], _EVICTIONS, "The eviction policy")
    emit(ir.Call(_LOAD, (eviction, ir.Address(channel.state, (slot,), "rw", 1), *operands), engine=tma.LOAD_ENGINE))


def _tma_store(descriptor: Value, smem_addr: Value, *rest: Scalar) -> None:
    """After the coordinates come whether it adds, and the eviction policy."""
    operands = _box(descriptor, smem_addr, rest[:-2], loads=False)
    if constant(rest[-2], "Whether a store adds"):
        raise unsupported("tl.tma_store cannot add.", "Use T.atomic_add on the tile.")
    emit(ir.Call(_STORE, operands, engine=tma.STORE_ENGINE))


def align_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    """An author who swizzles a plain buffer through descriptors counts the pattern from its start."""
    pointed = ir.touches(stmt for stmt in ir.walk(body) if explicit.is_raw(stmt) and stmt.engine)
    plain = (each for each in pointed if each.memory == ir.SHARED and not each.holds_signals)
    period = tiles.SWIZZLED_ROWS * max(_SWIZZLES)
    return ir.replace_buffers(body, {each: dataclasses.replace(each, alignment=period) for each in plain})


def bind_descriptors(ctx: Context, body: ir.Block) -> ir.Block:
    bound: dict[ir.Expr | str, ir.Var] = {}

    def bind(call: ir.Stmt) -> ir.Block | None:
        if not isinstance(call, ir.Call):
            return None
        match call.args:
            case (ir.Address(view), *sizes) if call.operation == _DESCRIBE and call.result is not None:
                span, *box = ir.as_ints([size for size in sizes if isinstance(size, ir.Expr)])
                bound[call.result] = ir.describe(view, {"box": box, "swizzle": span})
                return ()
            case (str(eviction), barrier, ir.Address(view), tile, descriptor, *corner) if call.operation == _LOAD:
                operation = tma.load_of_box(ctx, len(corner), eviction)
                operands = (tile, bound[descriptor], barrier, *corner)
            case (ir.Address(view), tile, descriptor, *corner) if call.operation == _STORE:
                operation, operands = tma.store_of_box(len(corner), False), (tile, bound[descriptor], *corner)
            case _ if not bound.keys().isdisjoint(call.args):
                fix = "Start the copy with T.tma_load or T.tma_copy."
                raise UnsupportedError("Foreign code cannot be given a descriptor.", call.span, fix)
            case _:
                return None
        return *tma.after_threads(ctx, view), ir.Call(operation, operands, engine=call.engine)

    return ir.rewrite(body, stmt=bind)


NAMES: dict[str, Any] = {
    "call_intrin.tl.tma_store": _tma_store,
    "create_tma_descriptor": create_tma_descriptor,
    "tma_load": tma_load,
}
