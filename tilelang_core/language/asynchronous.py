"""Work that an author starts, and later waits for. Plugins give these their vendors' names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.language import barriers
from tilelang_core.language.buffers import Buffer, Tile, region_of, shown
from tilelang_core.language.copies import eviction
from tilelang_core.language.diagnostics import invalid
from tilelang_core.language.multicast import senders_source
from tilelang_core.language.pairing import paired
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Value, expression


def start_copy(
    src: Tile, dst: Tile, barrier: Tile | None, group: int = 0, multicast: int = 0, eviction_policy: str | None = None
) -> None:
    """Records a `Transfer`: a load that reports to `barrier`, or a store."""
    trace = current()
    trace.require_collective("An asynchronous copy")
    pairing = paired(src, dst)
    source, destination = pairing.whole
    if {source.buffer.memory, destination.buffer.memory} != {ir.GLOBAL, ir.SHARED}:
        cause = f"An asynchronous copy goes between a tensor and shared memory, and not from {src} to {dst}."
        raise invalid(cause, "Use T.copy.")
    _require_one_dtype(source, destination)
    if pairing.is_whole is not ir.TRUE or not source.shape or not ir.is_constant(source.shape):
        cause = f"An asynchronous copy moves a tile of constant shape, but {src} is {shown(region_of(src).shape)}"
        raise invalid(f"{cause} and {dst} is {shown(region_of(dst).shape)}.", "Give both one shape, or use T.copy.")
    if (source.buffer.memory == ir.GLOBAL) != (barrier is not None):
        cause = "An asynchronous load needs a barrier to report to, and a store takes none."
        raise invalid(cause, "Pass barrier= to a load, and wait for a store by its group.")
    source = senders_source(source, multicast)

    barriers.ordered_by_hand()
    channel, slot = (None, ir.ZERO) if barrier is None else barriers.barrier_slot(barrier)
    emit(explicit.Transfer(source, destination, channel, slot, group, multicast, eviction(eviction_policy)))


def _require_one_dtype(src: ir.Region, dst: ir.Region) -> None:
    if src.buffer.dtype != dst.buffer.dtype:
        cause = f"An asynchronous copy cannot convert {src.buffer.dtype} to {dst.buffer.dtype}."
        raise invalid(cause, "Give both sides one dtype, or use T.copy.")


def start_fetch(src: Value, dst: Value, count: int, valid: ir.Expr) -> None:
    """Records a `Fetch` of `count` elements. Both ends are pointers from `T.access_ptr`."""
    ends = []
    for pointer, memory in ((src, ir.GLOBAL), (dst, ir.SHARED)):
        address = expression(pointer)
        if not isinstance(address, ir.Address) or address.buffer.memory != memory or not address.indices or count < 1:
            cause = "A thread's asynchronous copy takes some elements from a tensor to shared memory."
            raise invalid(cause, 'Pass T.access_ptr(tile[...], "w", n), T.access_ptr(X[...], "r", n) and n.')
        extents = (*[ir.ONE] * (len(address.indices) - 1), ir.as_expr(count))
        ends.append(ir.Region(address.buffer, address.indices, extents))
    source, destination = ends
    _require_one_dtype(source, destination)
    barriers.ordered_by_hand()
    emit(explicit.Fetch(source, destination, valid))


@contextmanager
def fetching() -> Iterator[None]:
    """In a kernel that is ordered by hand, vector loops of the `with` block that only load a tile become `Fetch`es."""
    trace = current()
    trace.open()
    yield
    block = trace.close()
    trace.splice(ir.rewrite(block, stmt=_as_fetches) if trace.kernel().by_hand else block)


def _as_fetches(loop: ir.Stmt) -> ir.Block | None:
    if not isinstance(loop, ir.For) or loop.kind != "vectorized" or not ir.as_int(loop.extent):
        return None
    fetches: list[ir.Stmt] = []
    for store in loop.body:
        if not isinstance(store, ir.Store) or not isinstance(store.value, ir.Load):
            return None
        src, dst = _vector(loop, store.value, ir.GLOBAL), _vector(loop, store.buffer[store.indices], ir.SHARED)
        if src is None or dst is None:
            return None
        fetches.append(explicit.Fetch(src, dst, span=store.span))
    return tuple(fetches)


def _vector(loop: ir.For, element: ir.Load, memory: str) -> ir.Region | None:
    """The neighbours in a row that `element` runs through."""
    origin = ir.substitute(element.indices, {loop.var: ir.Const(0, loop.var.dtype)})
    if element.buffer.memory != memory or not origin or element.indices != (*origin[:-1], origin[-1] + loop.var):
        return None
    if any(load.buffer.storage in ir.writes(loop.body) for load in ir.loads_in(origin)):
        return None
    return ir.Region(element.buffer, origin, (*[ir.ONE] * (len(origin) - 1), loop.extent))


@contextmanager
def deferring() -> Iterator[None]:
    """The gemms of the `with` block are left for their author to wait for."""
    trace = current()
    trace.open()
    yield
    for stmt in trace.close():
        if isinstance(stmt, ir.Gemm):
            stmt = dataclasses.replace(stmt, deferred=True, may_truncate=True)
        trace.splice([stmt])


def pin_registers(registers: Buffer | Value) -> None:
    """Records `PIN_REGISTERS` for the whole of a fragment or a local buffer, which a pointer may name."""
    address = expression(registers.data if isinstance(registers, Buffer) else registers)
    if not isinstance(address, ir.Address) or address.buffer.memory not in (ir.FRAGMENT, ir.LOCAL):
        raise invalid(f"{registers} is not in registers.", "Pass a fragment or a local buffer.")
    whole = address.buffer.storage
    emit(ir.Call(explicit.PIN_REGISTERS, (ir.Address(whole, (ir.ZERO,) * len(whole.shape)),)))
