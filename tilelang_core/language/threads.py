"""What threads do one by one: indices, barriers, shuffles, random numbers and foreign calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilelang_core import ir
from tilelang_core.ir import operations
from tilelang_core.language.asynchronous import fetching
from tilelang_core.language.buffers import Buffer, Slice, element_of, store
from tilelang_core.language.diagnostics import invalid, require_one_of, unsupported
from tilelang_core.language.dtypes import element_type
from tilelang_core.language.loops import nested
from tilelang_core.language.memory import address_of
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, constant, converted, expression, index, operate, truth

_WARP = 32
ALL_LANES = 0xFFFFFFFF


def _axis(dim: int) -> int:
    if dim not in (0, 1, 2):
        raise invalid(f"There is no axis {dim}.", "Use 0, 1 or 2 for x, y or z.")
    return dim


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index along an axis of its block."""
    return Value(current().kernel().thread_indices[_axis(dim)])


def get_thread_bindings() -> list[Value]:
    """The thread's indices along x, y and z."""
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    """The number of threads along an axis of the block."""
    return current().kernel().thread_shape[_axis(dim)]


def get_block_binding(dim: int = 0) -> Value:
    """The block's index along an axis of the grid."""
    return Value(current().kernel().blocks[_axis(dim)])


def get_lane_idx(warp_size: Scalar | None = None) -> Value:
    """The thread's position in its warp of 32, or of `warp_size`."""
    return Value(current().kernel().thread) % (_WARP if warp_size is None else warp_size)


def get_warp_idx(warp_size: Scalar | None = None) -> Value:
    """The number of the thread's warp of 32, or of `warp_size`."""
    return Value(current().kernel().thread) // (_WARP if warp_size is None else warp_size)


def sync_threads(barrier_id: Scalar | None = None, arrive_count: Scalar | None = None) -> None:
    """Waits for the whole block, or for `arrive_count` threads at the barrier numbered `barrier_id`."""
    emit(ir.Barrier(*(None if each is None else index(each) for each in (barrier_id, arrive_count))))


def lane_mask(mask: Scalar | None) -> ir.Expr:
    wide = mask is not None and (mask > ALL_LANES if isinstance(mask, int) else expression(mask).dtype.bits > 32)
    return converted(ALL_LANES if mask is None else mask, ir.UINT64 if wide else ir.UINT32)


def sync_warp(mask: Scalar | None = None) -> None:
    """Waits for the lanes of the warp that are in `mask`."""
    emit(ir.Call(operations.SYNC_WARP, (lane_mask(mask),)))


def sync_grid() -> None:
    """Waits for every block of the grid. All of them must fit on the device at once."""
    emit(ir.Call(operations.SYNC_GRID))


def thread_return() -> None:
    """Ends the calling thread."""
    emit(ir.Jump("return"))


def thread_call(operation: ir.Operation, dtype: ir.DType, *args: ir.Expr | str) -> Value:
    result = current().result(dtype)
    emit(ir.Call(operation, args, result))
    return Value(result)


def _shuffle(operation: ir.Operation, value: Scalar, lane: Scalar, width: Scalar, mask: Scalar) -> Value:
    lanes = ir.as_int(index(width))
    if lanes is not None and lanes not in (1, 2, 4, 8, 16, 32, 64):
        raise invalid(f"A shuffle's width cannot be {lanes}.", "Use a power of two. The mask is the last argument.")
    expr = expression(value)
    return thread_call(
        operation, expr.dtype, expr, converted(lane, ir.INT32), converted(width, ir.INT32), lane_mask(mask)
    )


def shfl_sync(value: Scalar, srcLane: Scalar, width: Scalar = _WARP, mask: Scalar = ALL_LANES) -> Value:
    """The `value` of lane `srcLane` of this group of `width` lanes."""
    return _shuffle(operations.SHUFFLE, value, srcLane, width, mask)


def shfl_xor(value: Scalar, delta: Scalar, width: Scalar = _WARP, mask: Scalar = ALL_LANES) -> Value:
    """The `value` of the lane whose number is this one's xor `delta`."""
    return _shuffle(operations.SHUFFLE_XOR, value, delta, width, mask)


def shfl_down(value: Scalar, delta: Scalar, width: Scalar = _WARP, mask: Scalar = ALL_LANES) -> Value:
    """The `value` of the lane `delta` higher, or this lane's own if that is outside its group."""
    return _shuffle(operations.SHUFFLE_DOWN, value, delta, width, mask)


def shfl_up(value: Scalar, delta: Scalar, width: Scalar = _WARP, mask: Scalar = ALL_LANES) -> Value:
    """The `value` of the lane `delta` lower, or this lane's own if that is outside its group."""
    return _shuffle(operations.SHUFFLE_UP, value, delta, width, mask)


def _mask_first(name: str, shuffle: Callable[..., Value]) -> Callable[..., Value]:
    def function(mask: Scalar, value: Scalar, lane: Scalar, width: Scalar = _WARP, warp_size: Scalar = _WARP) -> Value:
        return shuffle(value, lane, width, mask)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`T.{shuffle.__name__}`, with the mask first."
    return function


tvm_warp_shuffle = _mask_first("tvm_warp_shuffle", shfl_sync)
tvm_warp_shuffle_up = _mask_first("tvm_warp_shuffle_up", shfl_up)
tvm_warp_shuffle_down = _mask_first("tvm_warp_shuffle_down", shfl_down)
tvm_warp_shuffle_xor = _mask_first("tvm_warp_shuffle_xor", shfl_xor)


def _butterfly(value: Scalar, combine: Callable[[Value, Value], Scalar], lanes: int = _WARP, apart: int = 1) -> Value:
    trace = current()
    total = Value(trace.let(expression(value)))
    while lanes := lanes // 2:
        total = Value(trace.let(converted(combine(total, shfl_xor(total, lanes * apart)), total.expr.dtype)))
    return total


def warp_reduce_sum(value: Scalar) -> Value:
    """The sum over the warp's 32 lanes, in every lane."""
    return _butterfly(value, lambda a, b: a + b)


def warp_reduce_max(value: Scalar) -> Value:
    """The maximum over the warp's 32 lanes, in every lane."""
    return _butterfly(value, lambda a, b: operate("max", a, b))


def warp_reduce_min(value: Scalar) -> Value:
    """The minimum over the warp's 32 lanes, in every lane."""
    return _butterfly(value, lambda a, b: operate("min", a, b))


def warp_reduce_bitand(value: Scalar) -> Value:
    """The bits that are set in all of the warp's 32 lanes, in every lane."""
    return _butterfly(value, lambda a, b: a & b)


def warp_reduce_bitor(value: Scalar) -> Value:
    """The bits that are set in any of the warp's 32 lanes, in every lane."""
    return _butterfly(value, lambda a, b: a | b)


@dataclass(frozen=True)
class comm_reducer:
    """A commutative function of two values, and a list holding its identity, for `T.tvm_thread_allreduce`."""

    combiner: Callable[[Value, Value], Scalar]
    identity: Sequence[Scalar]


@contextmanager
def attr(node: object, attr_key: str, value: object) -> Iterator[None]:
    """`with T.attr(reducer, "reduce_scope", ...)` chooses the reducer of `T.tvm_thread_allreduce`.

    The key "async_scope" lets the vector loads of a kernel that is ordered by hand run ahead, as by `T.ptx_cp_async`.
    """
    if attr_key == "async_scope":
        with fetching():
            yield
        return
    if attr_key != "reduce_scope" or not isinstance(node, comm_reducer):
        raise unsupported(f"T.attr with the key {attr_key!r} is not supported yet.", "Leave it out.")
    reducers = current().kernel().thread_reducers
    reducers.append(node)
    yield
    reducers.pop()


def tvm_thread_allreduce(
    count: Scalar, value: Scalar, active: Scalar, out: Value, *axes: Value, dtype: str = ""
) -> None:
    """Combines `value` over the threads that differ only in the thread indices `axes`, into each one's `out`."""
    trace = current()
    launch = trace.kernel()
    if not launch.thread_reducers or constant(count, "The number of values") != 1:
        fix = 'Reduce one value, inside `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`.'
        raise invalid("T.tvm_thread_allreduce has no reducer for its values.", fix)
    reducer, result, own = launch.thread_reducers[-1], element_of(out), launch.thread_indices
    named = {expression(axis) for axis in axes}
    if not named <= set(own):
        raise invalid("T.tvm_thread_allreduce reduces over thread indices.", "Pass T.get_thread_binding(axis).")
    reduced = [axis for axis in range(3) if own[axis] in named]
    sizes, element = launch.thread_shape, result.dtype
    mine = ir.select(truth(active), converted(value, element), converted(reducer.identity[0], element))
    # Whole warps combine by shuffles first, so that only one value for each group of lanes goes through memory.
    partial, groups = Value(mine), [1, 1, 1]
    for axis in reduced if math.prod(sizes) % _WARP == 0 else ():
        if _WARP % (apart := math.prod(sizes[:axis])) == 0:
            groups[axis] = math.gcd(sizes[axis], _WARP // apart)
            partial = _butterfly(partial, reducer.combiner, groups[axis], apart)
    shape = ir.as_exprs(size // group for size, group in zip(sizes, groups, strict=True))
    place = tuple(position // group for position, group in zip(own, groups, strict=True))
    reduced = [axis for axis in reduced if shape[axis] is not ir.ONE]
    if not reduced:
        store(result.buffer, result.indices, partial)
        return
    scratch, total = ir.Buffer("partials", shape, element, ir.SHARED), ir.Buffer("total", (), element, ir.LOCAL)
    sync_threads()
    with trace.when(ir.all_of(ir.equal(position % group, 0) for position, group in zip(own, groups, strict=True))):
        store(scratch, place, partial)
    sync_threads()
    store(total, (), reducer.identity[0])
    for offsets in nested([shape[axis] for axis in reduced], "unrolled"):
        along = dict(zip(reduced, offsets, strict=True))
        other = ir.Load(scratch, tuple(along.get(axis, place[axis]) for axis in range(3)))
        store(total, (), reducer.combiner(Value(ir.Load(total, ())), Value(other)))
    store(result.buffer, result.indices, Value(ir.Load(total, ())))


def call_extern(*args: Any, dtype: object = None) -> Any:
    """Calls a function of the target's language: `T.call_extern(dtype, name, *arguments)`, or with `dtype=` last.

    The result type is "handle" for none. `T.import_source` supplies definitions.
    """
    if dtype is None and len(args) > 1:
        dtype, args = args[0], args[1:]
    if not args or not isinstance(args[0], str):
        raise invalid("T.call_extern is given no function name.", 'Write T.call_extern("float32", "name", x).')
    operands = [address_of(arg) if isinstance(arg, Buffer | Slice) else arg for arg in args]
    arguments = tuple(arg if isinstance(arg, str) else expression(arg) for arg in operands)
    if dtype in (None, "", "void") or element_type(dtype) == ir.HANDLE:
        return emit(ir.Call(operations.EXTERN, arguments))
    return thread_call(operations.EXTERN, element_type(dtype), *arguments)


def rng_init(
    seed: Scalar, seq: Scalar | None = None, off: Scalar = 0, generator: str = "curandStatePhilox4_32_10_t"
) -> None:
    """Starts this thread's random stream. `seq` defaults to the thread's number along x in the whole grid."""
    if "Philox4_32_10" not in generator:
        raise unsupported(f"The generator {generator} is not supported yet.", "Leave it out, to use Philox.")
    if seq is None:
        seq = get_block_binding().astype("int64") * get_thread_extent() + get_thread_binding()
    emit(ir.Call(operations.RANDOM_SEED, tuple(converted(each, ir.UINT64) for each in (seed, seq, off))))


def rng_rand() -> Value:
    """The next uint32 of this thread's random stream."""
    return thread_call(operations.RANDOM_BITS, ir.UINT32)


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """The next float of 32 or 64 bits: "uniform" in (0, 1], or standard "normal"."""
    require_one_of(dist, ("uniform", "normal"), "distribution")
    operation = operations.RANDOM_UNIFORM if dist == "uniform" else operations.RANDOM_NORMAL
    if bit not in (32, 64):
        raise invalid(f"There are no random floats of {bit} bits.", "Use 32 or 64.")
    return thread_call(operation, element_type(f"float{bit}"))
