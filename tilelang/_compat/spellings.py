"""TVM's spellings of things that the language has under other names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilelang_core import ir
from tilelang_core.language import memory, scalars, threads
from tilelang_core.language.buffers import Buffer
from tilelang_core.language.diagnostics import invalid, require_one_of, unsupported, user_facing
from tilelang_core.language.dtypes import DataType, data_type, element_type
from tilelang_core.language.extensions import plugin_name
from tilelang_core.language.parameters import Ref, Shape, TensorType
from tilelang_core.language.trace import tracing
from tilelang_core.language.values import Scalar, Value, constant, converted, expression, index


class _OfNames(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Value) and isinstance(instance._expr, ir.Var)


class Var(Ref, metaclass=_OfNames):
    """A size that each call reads from its tensors, like `T.dynamic`, or a name for `T.Let` to bind.

    As the annotation of a macro's parameter, it means `T.Ref`.
    """

    @user_facing
    def __new__(cls, name: str, dtype: object = "int32") -> Any:
        return Value(ir.Var(name, element_type(dtype)))


def Let(var: Value, value: Scalar, body: Scalar = 0) -> Value:
    """`body`, in which the `T.Var` `var` stands for `value`. So it does in the rest of the block."""
    bound, trace = expression(var), tracing()
    if not isinstance(bound, ir.Var):
        raise invalid(f"`{var}` is not a T.Var, so it cannot be bound.", "Give the value a plain name instead.")
    given = converted(value, bound.dtype)
    if trace is None or not trace.in_kernel():
        return Value(ir.substitute(expression(body), {bound: given}))
    result = expression(body)
    trace.bind_before_use(bound, given)
    return Value(result)


def align_up(x: Any, y: Any) -> Any:
    """The least multiple of `y` that is at least `x`."""
    return scalars.ceildiv(x, y) * y


def alloc_buffer(shape: Shape, dtype: object = "float32", *, scope: str = "global") -> Buffer:
    """`T.alloc_global`, or the on-chip allocation that `scope` names."""
    if scope == "global":
        return memory.alloc_global(shape, dtype)
    return memory.alloc_local(shape, dtype, "local" if scope == "local.var" else scope)


def buffer_store(buffer: Buffer, value: Scalar, indices: Sequence[Scalar] | Scalar) -> None:
    """`buffer[indices] = value`."""
    buffer[tuple(indices) if isinstance(indices, Sequence) else indices] = value


def type_annotation(dtype: object) -> DataType:
    """The first argument of `T.tvm_access_ptr`."""
    return data_type(dtype)


def tvm_access_ptr(ptype: object, data: Value, offset: Scalar, extent: Scalar, rw_mask: int) -> Value:
    """`T.access_ptr`, at `offset` elements of `ptype` from a buffer's `data`. In `rw_mask`, 1 reads and 2 writes."""
    address, declared = expression(data), data_type(ptype)
    if not isinstance(address, ir.Address):
        raise invalid(f"`{data}` is not the start of a buffer.", "Pass `X.data`.")
    mode = {1: "r", 2: "w"}.get(constant(rw_mask, "rw_mask"), "rw")
    bits = ir.product((*address.buffer.shape, address.buffer.dtype.bits))
    flat = TensorType((index(Value(bits) // declared.bits),), declared).over(data)
    return memory.access_ptr(flat, mode, offset=offset, extent=extent)


def tvm_storage_sync(storage_scope: str) -> None:
    """`T.sync_threads` for `"shared"`, `T.sync_warp` for `"warp"`, and `T.sync_grid` for `"global"`."""
    meetings: dict[str, Callable[[], None]] = {"warp": threads.sync_warp, "global": threads.sync_grid}
    require_one_of(storage_scope, ("shared", "shared.dyn", *meetings), "scope")
    meetings.get(storage_scope, threads.sync_threads)()


def _keeping_nan(choose: Callable[[Scalar, Scalar], Value]) -> Callable[[Scalar, Scalar], Value]:
    def chosen(a: Scalar, b: Scalar) -> Value:
        return scalars.if_then_else(a != a, a, scalars.if_then_else(b != b, b, choose(a, b)))

    return chosen


_INTRINSICS = {"tl.max_nan": _keeping_nan(scalars.maximum), "tl.min_nan": _keeping_nan(scalars.minimum)}


def call_intrin(dtype: object, func_name: str, *args: Any) -> Any:
    """An intrinsic that has no name in `T`: `"tl.max_nan"` and `"tl.min_nan"`, which keep a NaN, or a plugin's."""
    if func_name not in _INTRINSICS and (offered := plugin_name(f"call_intrin.{func_name}")):
        return offered(*args)
    if func_name not in _INTRINSICS:
        cause = f"`{func_name}` is an intrinsic of TVM's IR, and programs are not TVM IR."
        raise unsupported(cause, "Use the function of T that does it, or T.call_extern.")
    return _INTRINSICS[func_name](*args).astype(dtype)
