"""Allocations, views and pointers."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

from tilelang_core import ir
from tilelang_core.language.buffers import Buffer, Tile, assign, region_of, shown, whole_buffer
from tilelang_core.language.diagnostics import here, invalid, require_one_of
from tilelang_core.language.dtypes import VectorType, data_type
from tilelang_core.language.parameters import Shape, TensorType, extents, stored_type, tensor_type
from tilelang_core.language.trace import current
from tilelang_core.language.values import Scalar, Value, Variable, expression, index, is_scalar
from tilelang_core.language.vector_buffers import VectorBuffer, stored_shape
from tilelang_core.language.vectors import VectorVariable

_SCOPES = {"shared": ir.SHARED, "shared.dyn": ir.SHARED, "local.fragment": ir.FRAGMENT, "local": ir.LOCAL}


def allocate(shape: Shape, dtype: object, memory: str, *, held_by_engine: bool = False) -> Buffer:
    """A new on-chip buffer, in any memory that the target names."""
    if isinstance(vector := data_type(dtype), VectorType):
        parts = allocate([*map(Value, stored_shape(extents(shape), vector))], vector.part, memory)
        return VectorBuffer(parts.node, vector)
    trace = current()
    trace.kernel()
    sizes, declared = tuple(map(trace.facts.inlined, extents(shape))), stored_type(dtype)
    if memory in (ir.FRAGMENT, ir.LOCAL) and not ir.is_constant(sizes):
        cause = f"A {memory} buffer lives in registers, so its shape {list(sizes)} must be constant."
        raise invalid(cause, "Work in tiles of a constant size, or use T.const for the size.")
    node = trace.nameable(
        ir.Buffer(memory, sizes, declared.element, memory, span=here(), held_by_engine=held_by_engine)
    )
    trace.declare(node)
    return Buffer(node, declared)


def _memory(scope: str) -> str:
    require_one_of(scope, _SCOPES, "scope")
    return _SCOPES[scope]


def alloc_shared(shape: Shape, dtype: object, scope: str = "shared.dyn") -> Buffer:
    """A tile in the block's shared memory, where every thread can reach every element.

    Its contents start unspecified. The compiler chooses its arrangement and inserts the barriers, so that each
    statement sees all of the one before. A kernel whose tiles cannot fit the chip is refused.

    Args:
        shape: Its extents.
        dtype: The type of its elements.
        scope: The name of the memory. Leave it as it is.

    Examples:
        ```python
        @tilelang.jit
        def reverse(X: T.Tensor((4,), "float32")):
            with T.Kernel(1):
                tile = T.alloc_shared((4,), "float32")
                T.copy(X, tile)
                for i in T.Parallel(4):
                    X[i] = tile[3 - i]

        reverse(x := torch.arange(4.0))
        assert x.tolist() == [3, 2, 1, 0]
        ```
    """
    return allocate(shape, dtype, _memory(scope))


def alloc_fragment(shape: Shape, dtype: object, scope: str = "local.fragment") -> Buffer:
    """One tile, spread over the registers of the block's threads.

    It becomes zero each time that control passes here. Use it in tile operations and `T.Parallel`, from which the
    compiler works out which thread holds each element.

    Args:
        shape: Its extents, which are constants and need not be powers of two.
        dtype: The type of its elements.
        scope: The name of the memory. Leave it as it is.

    Examples:
        ```python
        @tilelang.jit
        def column_sums(X: T.Tensor((5, 3), "float32"), Y: T.Tensor((3,), "float32")):
            with T.Kernel(1):
                sums = T.alloc_fragment((3,), "float32")
                for row in T.serial(5):
                    for j in T.Parallel(3):
                        sums[j] += X[row, j]
                T.copy(sums, Y)

        column_sums(torch.ones(5, 3), y := torch.empty(3))
        assert y.tolist() == [5, 5, 5]
        ```
    """
    return allocate(shape, dtype, _memory(scope))


def alloc_local(shape: Shape, dtype: object, scope: str = "local") -> Buffer:
    """An array of which every thread has its own.

    It becomes zero each time that control passes here. A copy to or from it is done whole by each thread.

    Args:
        shape: Its extents, which are constants.
        dtype: The type of its elements.
        scope: The name of the memory. Leave it as it is.

    Examples:
        ```python
        @tilelang.jit
        def pair_sums(X: T.Tensor((64,), "float32"), Y: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=32):
                thread = T.get_thread_binding()
                pair = T.alloc_local((2,), "float32")
                T.copy(X[2 * thread], pair)
                Y[thread] = pair[0] + pair[1]

        pair_sums(torch.arange(64.0), y := torch.empty(32))
        assert y[:3].tolist() == [1, 5, 9]
        ```
    """
    return allocate(shape, dtype, _memory(scope))


def alloc_var(dtype: object, *args: Any, init: Scalar | None = None, scope: str = "local.var") -> Any:
    """A mutable scalar for each thread, used by its bare name: `T.alloc_var(dtype, init)`.

    Unlike a plain name, it keeps what a run-time `if` assigns to it. What is assigned is converted to its type.

    Args:
        dtype: Its type.
        *args: The initial value may also stand here.
        init: What it becomes each time that control passes here. The default is zero.
        scope: It has no effect.

    Examples:
        ```python
        @tilelang.jit
        def last_positive(X: T.Tensor((4,), "float32"), Y: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                found = T.alloc_var("int32", init=-1)
                for i in T.serial(4):
                    if X[i] > 0:
                        found = i
                Y[0] = found

        last_positive(torch.tensor([1.0, 0, 2, -1]), y := torch.empty(1))
        assert y.item() == 2
        ```
    """
    values = [value for value in (*args, init) if value is not None and not isinstance(value, str)]
    if len(values) > 1:
        raise invalid("T.alloc_var is given two initial values.", "Write T.alloc_var(dtype, init=value).")
    variable: Variable | VectorVariable
    if isinstance(vector := data_type(dtype), VectorType):
        variable = VectorVariable(vector, [alloc_var(vector.part) for _ in range(vector.parts)])
    else:
        variable = Variable(ir.Load(allocate((), dtype, ir.LOCAL).node, ()))
    if values:
        assign(variable, values[0])
    return variable


def _global(shape: Shape, dtype: object, name: str) -> Buffer:
    trace = current()
    sizes = [Value(trace.facts.inlined(size)) for size in extents(shape)]
    buffer = tensor_type(sizes, dtype).buffer(name)
    trace.nameable(buffer.node)
    return buffer


def alloc_global(shape: Shape, dtype: object, scope: str = "global") -> Buffer:
    """A tensor that lasts for one call, to pass data between launches."""
    buffer = _global(shape, dtype, "workspace")
    current().workspaces.append(buffer.node)
    return buffer


def empty(*shape: Any, dtype: object = "float32") -> Buffer:
    """An output that each call allocates, uninitialised, and that the function must return."""
    if len(shape) > 1 and not is_scalar(shape[-1]):
        *sizes, dtype = shape
        shape = tuple(sizes)
    buffer = _global(shape[0] if len(shape) == 1 else shape, dtype, "output")
    current().outputs.append(buffer.node)
    return buffer


def reshape(src: Buffer, shape: Shape) -> Buffer:
    """The same elements in row-major order, under another shape."""
    return view(src, shape)


def view(src: Buffer, shape: Shape | None = None, dtype: object = None, strides: Shape | None = None) -> Buffer:
    """The same bytes under another shape or dtype. The number of bits must stay the same."""
    if isinstance(vector := data_type(src.dtype if dtype is None else dtype), VectorType):
        if strides is not None:
            raise invalid(f"A view of {vector} takes no strides.", "View its scalars, and index them with a T.Ramp.")
        parts = stored_shape(extents(src.shape if shape is None else shape), vector)
        return VectorBuffer(view(src, [*map(Value, parts)], vector.part).node, vector)
    trace, buffer = current(), whole_buffer(src)
    declared = src.dtype if dtype is None else stored_type(dtype)
    sizes = buffer.shape if shape is None else tuple(map(trace.facts.inlined, extents(shape)))
    steps = tensor_type([Value(size) for size in sizes], declared, strides).strides
    if steps is None and buffer.strides is not None:
        if sizes == buffer.shape and declared.bits == buffer.dtype.bits:
            steps = buffer.strides
        elif buffer.strides != dataclasses.replace(buffer, strides=None).steps:
            raise invalid(f"{buffer.name} is strided, so it has no row-major view.", "Give the view's strides.")
    before, after = ir.product((*buffer.shape, buffer.dtype.bits)), ir.product((*sizes, declared.bits))
    if strides is None and ir.as_int(trace.facts.difference(before, after)):
        cause = f"{buffer.name} is {shown(buffer.shape)} of {buffer.dtype}, not {shown(sizes)} of {declared}."
        raise invalid(cause, "Keep the total number of bits the same.")
    return TensorType(sizes, declared, steps).over(Buffer(buffer).data)


def make_tensor(ptr: Value, shape: Shape, dtype: object = "float32", strides: Shape | None = None) -> Buffer:
    """Gives a type to a `T.ptr` parameter, or to an address that was loaded from a table.

    For such a parameter, a call may pass an address as an int if scalar parameters give its whole shape. Nothing can
    then check that the memory is there. A kernel from `tilelang.load` takes only tensors.
    """
    trace, address = current(), expression(ptr)
    declared = tensor_type(shape, dtype, strides)
    if isinstance(address, ir.Address):
        return declared.over(ptr)
    node = declared.buffer("tensor").node
    if address in trace.pointers:
        node = trace.nameable(dataclasses.replace(node, base=trace.pointers[address]))
    elif isinstance(address, ir.Var) and address.dtype == ir.HANDLE and trace.params.get(address.name) is address:
        steps = node.strides and tuple(map(trace.facts.inlined, node.strides))
        node = dataclasses.replace(
            node, name=address.name, shape=tuple(map(trace.facts.inlined, node.shape)), strides=steps
        )
        trace.params[address.name] = trace.pointers[address] = node
    elif address.dtype.bits == 64 and not address.dtype.is_float:
        trace.kernel()
        pointer = trace.let(ir.apply("reinterpret", address, dtype=ir.INT64), "address")
        steps = node.strides and trace.frozen(node.strides)
        node = trace.nameable(dataclasses.replace(node, shape=trace.frozen(node.shape), strides=steps, pointer=pointer))
    else:
        fix = "Pass a T.ptr parameter or an element of a tensor of T.ptr. To retype a buffer, use T.view."
        raise invalid(f"`{ptr}` is not an address that T.make_tensor can use.", fix)
    return Buffer(node, declared.dtype)


def address_of(element: Tile) -> Value:
    """A pointer to an element, for `T.call_extern`."""
    region = region_of(element)
    return Value(ir.Address(region.buffer, region.origin))


def access_ptr(
    base: Tile, access_type: str = "r", *extents: Scalar, offset: Scalar = 0, extent: Scalar | None = None
) -> Value:
    """A pointer to an element, or to the start of a buffer or slice. `access_type` is "r", "w" or "rw"."""
    require_one_of(access_type, ("r", "w", "rw"), "access type")
    region = region_of(base)
    buffer, origin = region.buffer, region.origin
    if index(offset) is not ir.ZERO:
        origin = ir.unflatten(ir.flatten(origin, buffer.shape) + index(offset), buffer.shape)
    sizes = (extent,) if extent is not None else extents
    count = ir.as_int(index(sizes[0])) if len(sizes) == 1 else None
    return Value(ir.Address(buffer, origin, cast(ir.Mode, access_type), count))
