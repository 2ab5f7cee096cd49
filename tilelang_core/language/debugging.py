"""Printing, assertions and promises."""

from __future__ import annotations

from typing import Any

from tilelang_core import ir
from tilelang_core.ir import operations
from tilelang_core.language.buffers import Buffer, Slice, region_of
from tilelang_core.language.diagnostics import here
from tilelang_core.language.loops import nested
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, truth


def _state(operation: ir.Operation, condition: Scalar, *details: str) -> None:
    trace, test = current(), truth(condition)
    if test is ir.TRUE:
        return
    if trace.launch is None:
        test = ir.apply("or", ir.negate(ir.all_of(trace.host_conditions)), test)
        trace.host_checks.append(ir.Call(operation, (test, *details), span=here()))
    else:
        emit(ir.Call(operation, (test, *details)))


def assume(cond: Scalar) -> None:
    """Promises that `cond` holds, so that the compiler may drop bounds tests in the rest of the block.

    A promise about an index is trusted. One about shapes, outside any branch, is tested, and a call that breaks it
    is refused. A call that breaks any other `size % n == 0` is slower.
    """
    _state(operations.ASSUME, cond)


def device_assert(condition: Scalar, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel with `msg` where `condition` is false."""
    _state(operations.ASSERT, condition, msg)


def print_value(obj: Any = None, msg: Any = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar or a buffer with a label: `T.print(value, msg="label")` or `T.print("label", value)`.

    Every thread prints a scalar or a local buffer. One thread prints any other buffer, an element to a line.
    """
    if isinstance(obj, str):
        obj, msg = (None, f"{obj} {msg}".rstrip()) if isinstance(msg, str) else (msg, obj)
    label = f"{msg} " if msg else ""
    if not isinstance(obj, Buffer | Slice):
        parts = (label, obj.expr) if isinstance(obj, Value) else (str(msg) if obj is None else f"{label}{obj}",)
        emit(ir.Call(operations.PRINT, tuple(part for part in parts if part != "")))
        return
    trace, region = current(), region_of(obj)
    launch, name = trace.kernel(), region.buffer.name
    if region.buffer.memory == ir.FRAGMENT:
        staged = ir.Buffer(f"{name}_printed", region.buffer.shape, region.buffer.dtype, ir.SHARED)
        emit(ir.Copy(region, region := ir.Region(staged, region.origin, region.extents)))
    printer = ir.equal(launch.thread, warp_group_id * 128 + warp_id * 32)
    with trace.when(ir.TRUE if region.buffer.memory == ir.LOCAL else printer):
        for offsets in nested(region.shape, "serial"):
            indices = region.at(offsets)
            listed = [part for each in indices for part in (", ", each)][1:]
            emit(ir.Call(operations.PRINT, (f"{label}{name}[", *listed, "] = ", ir.Load(region.buffer, indices))))
