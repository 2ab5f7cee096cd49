"""The part of the IR whose meaning the transform knows. Any other statement, field or buffer is refused."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.collisions import as_atomic
from tilelang_core.errors import Span
from tilelang_core.ir import explicit, operations
from tilelang_core.transforms.gradient.flow import Underivable, is_tensor
from tilelang_core.transforms.gradient.space import Space

_FIELDS: dict[type, str] = {
    ir.Let: "var value below",
    ir.Store: "buffer indices value",
    ir.Atomic: "op buffer indices value result order",
    ir.Accumulate: "buffer indices value op",
    ir.If: "condition then otherwise",
    ir.For: "var extent body kind stages unroll",
    ir.Parallel: "vars extents body thread_map",
    ir.Copy: "src dst eviction",
    ir.Fill: "dst value",
    ir.Gemm: "a b c transpose_a transpose_b clear policy may_truncate",
    ir.Reduce: "src dst axis op clear absolute propagate_nan",
    ir.Scan: "src dst axis op reverse",
    ir.Launch: "name grid blocks thread_shape thread body order thread_maps safe_values prelude min_blocks_per_core"
    " dependent",
    ir.Buffer: "name shape dtype memory strides base wants_swizzle alignment cloned_from _registers",
}
"""A field that is not listed must be at its default, so a new one is refused until it is taught here."""
_ONLY_ORDERS = (ir.Barrier, ir.Finalize, ir.Defer, ir.Commit, ir.Wait, ir.Fence)
_SILENT_CALLS: tuple[ir.Operation, ...] = (operations.ASSUME, operations.ASSERT, operations.PRINT, operations.SYNC_WARP)
_SILENT_CALLS += (explicit.AWAIT_LAUNCH, explicit.RELEASE_LAUNCH)


def _is_known(node: ir.Stmt | ir.Launch | ir.Buffer) -> bool:
    listed: Collection[str] = ("span", *_FIELDS.get(type(node), "").split())
    others = (each for each in dataclasses.fields(node) if each.name not in listed)
    return type(node) in _FIELDS and all(getattr(node, each.name) == each.default for each in others)


def matters(stmt: ir.Stmt) -> bool:
    """Whether it can change a value. It raises if that is in an unknown way."""
    if isinstance(stmt, _ONLY_ORDERS) or (isinstance(stmt, ir.Call) and stmt.operation in _SILENT_CALLS):
        return False
    if _is_known(stmt):
        return True
    if isinstance(stmt, ir.While):
        raise Underivable("a `while` loop has no known length", stmt.span, "use T.serial with a bound, and `break`")
    if isinstance(stmt, ir.Call):
        raise Underivable(f"`{stmt.operation.name}` is a thread-level or foreign operation", stmt.span)
    raise Underivable("this is an explicit operation of the hardware", stmt.span)


def check_launch(launch: ir.Launch) -> None:
    if not _is_known(launch):
        raise Underivable("it is written for one kind of hardware", launch.span)


def check_buffer(buffer: ir.Buffer, space: Space, span: Span | None) -> None:
    storage = buffer.storage
    if storage.pointer is not None:
        raise Underivable(f"{buffer.name} is made from an address", span, "pass it as a tensor")
    if not (_is_known(buffer) and _is_known(storage)) or buffer.memory not in (
        ir.GLOBAL,
        ir.SHARED,
        ir.FRAGMENT,
        ir.LOCAL,
    ):
        raise Underivable(f"{buffer.name} is managed by explicit operations of the hardware", span)
    if not is_tensor(buffer) and (buffer.dtype != storage.dtype or buffer.strides or storage.strides):
        raise Underivable(f"{buffer.name} is a view with another type or other strides", span)
    if not all(map(space.is_host, (*buffer.shape, *(buffer.strides or ())))):
        raise Underivable(f"the shape of {buffer.name} is computed in the kernel", span)


def chosen_thread(branch: ir.If, condition: ir.Expr, launch: ir.Launch) -> ir.Expr | None:
    """Its number, in such as `if thread == 0: Y[b] = total[0]`, which only keeps the block from repeating itself."""
    if branch.otherwise or dataflow.contains(branch.then, ir.Collective):
        return None
    for test in dataflow.conjuncts(condition):
        match test:
            case ir.Op("eq", (launch.thread, ir.Const(number) as thread)) if 0 <= number < launch.threads:
                # What else it writes, only this thread has. So nothing outside may use it.
                own = {buffer for buffer in ir.writes(branch.then) if buffer.memory not in (ir.GLOBAL, ir.SHARED)}
                inside, everywhere = dataflow.use_counts(branch.then), dataflow.use_counts(launch.body)
                is_private = all(each.memory == ir.LOCAL and inside[each] == everywhere[each] for each in own)
                return thread if is_private else None
    return None


def rearranges_integers(stmt: ir.Stmt) -> bool:
    """Whether it is a loop that changes shared integers in place and sees nothing else, as the passes of a sort do."""
    if not isinstance(stmt, ir.For | ir.Parallel):
        return False
    buffers, inner = ir.buffers_in([stmt]), list(ir.walk([stmt]))
    if not all(each.memory == ir.SHARED and each.dtype.is_integer and each.shape for each in buffers):
        return False
    if any(each.base or each.strides or not _is_known(each) for each in buffers):
        return False
    in_loops = dataflow.in_parallel_loops([stmt])
    kinds = (ir.Let, ir.If, ir.For, ir.Parallel)
    if not all(isinstance(each, kinds) or (isinstance(each, ir.Store) and each in in_loops) for each in inner):
        return False
    is_closed = ir.vars_in(*inner) <= dataflow.bound_in([stmt]) and all(map(_is_known, inner))
    has_layout = any(isinstance(each, ir.Parallel) and each.thread_map for each in inner)
    return is_closed and not has_layout and not ir.reads([stmt]).isdisjoint(ir.writes([stmt]))


def passes_between_points(loop: ir.Parallel, local: ir.Buffer) -> bool:
    """Whether one point may read what another has left in a local buffer. Serial loops that fill it count."""

    def as_fill(stmt: ir.Stmt) -> ir.Block | None:
        body: ir.Block = (stmt,)
        points = {}
        while len(body) == 1 and isinstance(inner := body[0], ir.For):
            points[inner.var], body = inner.extent, inner.body
        fills = points and dataflow.overwrites(ir.Parallel(tuple(points), tuple(points.values()), body), local)
        return (ir.Fill(ir.Region.whole(local), ir.Const(0, local.dtype)),) if fills else None

    return bool(dataflow.needs_old_value(ir.rewrite(loop.body, stmt=as_fill), local))


def updates_as_sums(body: ir.Block) -> ir.Block:
    """Where a launch only ever does `Y[i] += v` to a tensor, it need not be known what `Y` held in between."""
    in_loops = dataflow.in_parallel_loops(body)
    for tensor in [each for each in ir.buffers_in(body) if is_tensor(each) and each.dtype.is_float]:
        sums: dict[ir.Stmt, ir.Stmt] = {}
        for stmt in ir.walk(body):
            if isinstance(stmt, ir.Store) and stmt.buffer is tensor and (atomic := as_atomic(stmt)):
                once = ir.Parallel((ir.Var("i"),), (ir.ONE,), (atomic,), span=stmt.span)
                sums |= {stmt: atomic if stmt in in_loops else once} if atomic.op == "add" else {}
        changed = ir.replace_statements(body, sums)
        if sums and tensor.storage not in values_read(changed):
            body, in_loops = changed, dataflow.in_parallel_loops(changed)
    return body


def values_read(body: ir.Block) -> set[ir.Buffer]:
    """The storage that is read, other than by an atomic that only updates it."""
    read: set[ir.Buffer] = set()
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Atomic) and stmt.result is None:
            read |= {load.buffer.storage for load in ir.loads_in(stmt)}
        else:
            read |= {region.buffer.storage for region, writes in ir.own_accesses(stmt) if not writes}
    return read
