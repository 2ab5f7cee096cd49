"""How the layout of a `Parallel` loop and that of a fragment it touches determine one another.

Where the indices are just the loop's variables, the answer follows from the layouts' digits. Otherwise the indices
are evaluated for every thread and slot, and the answer is read from those tables.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.layout import SLOT, THREAD, Layout, tables

if TYPE_CHECKING:
    from tilelang_core.passes.context import Context

_LARGEST_TABLE = 1 << 22
"""More entries would slow compilation noticeably. Such an access is taken to be remote."""
_MOST_SLOTS = 32
"""Holding more of a fragment than a thread needs is worth so many registers."""


class Touch(NamedTuple):
    """An access to a fragment in a loop."""

    fragment: ir.Buffer
    indices: tuple[ir.Expr, ...]
    writes: bool = False
    accumulates: bool = False


def touches(loop: ir.Parallel) -> list[Touch]:
    """The loop's distinct accesses to fragments."""
    found: list[Touch] = []
    for stmt in ir.walk(loop.body):
        if isinstance(stmt, ir.Store):
            found.append(Touch(stmt.buffer, stmt.indices, writes=True))
        elif isinstance(stmt, ir.Accumulate):
            found.append(Touch(stmt.buffer, stmt.indices, accumulates=True))
        found += [Touch(load.buffer, load.indices) for load in ir.loads_in(stmt)]
    return [touch for touch in dict.fromkeys(found) if touch.fragment.memory == ir.FRAGMENT]


def is_replicated(layout: Layout) -> bool:
    """Whether every thread holds every element."""
    return layout.copies == layout.threads


def tabulate(
    ctx: Context, loop_vars: tuple[ir.Var, ...], layout: Layout, team: Threads, indices: tuple[ir.Expr, ...]
) -> list[tables.Table] | None:
    """The indices as tables over [thread, slot, values of the serial loops], if they depend on nothing else."""
    known = dict(zip(loop_vars, tables.coordinates(layout)[..., None], strict=False))
    known[ctx.launch.thread] = team.first + np.arange(layout.threads)[:, None, None]
    serial = [part for part in ir.parts(indices) if isinstance(part, ir.Var) and part not in known]
    counts = [ctx.prover.bounds(var)[1] + 1 if var in ctx.prover.extents else math.inf for var in serial]
    if math.prod(counts) * layout.threads * layout.slots > _LARGEST_TABLE:
        return None
    values = _all_points(tuple(map(int, counts)))
    known.update(zip(serial, values, strict=True))
    return tables.evaluate_all(indices, known, (layout.threads, layout.slots, values.shape[1]))


def _all_points(shape: tuple[int, ...]) -> tables.Table:
    """Indexed [dimension, point], with the points in row-major order."""
    return np.indices(shape).reshape(len(shape), math.prod(shape))


def _plain_dims(loop: ir.Parallel, touch: Touch) -> list[int | None] | None:
    """The loop dimension that runs along each of the fragment's, when the indices are just the loop's variables."""
    return _dims_along(loop, touch.indices, touch.fragment.shape)


def _dims_along(loop: ir.Parallel, indices: tuple[ir.Expr, ...], shape: tuple[ir.Expr, ...]) -> list[int | None] | None:
    dims: list[int | None] = []
    for index, extent in zip(indices, shape, strict=True):
        dim = loop.vars.index(index) if index in loop.vars else None
        if dim is not None and loop.extents[dim] is extent:
            if dim in dims:
                return None
            dims.append(dim)
        elif extent is ir.ONE:
            dims.append(None)
        else:
            return None
    return dims


def fragment_layout(ctx: Context, loop: ir.Parallel, layout: Layout, team: Threads, touch: Touch) -> Layout | None:
    """Given the loop's layout, the fragment's in which each thread holds just what its iterations touch."""
    dims = _plain_dims(loop, touch)
    if dims is not None:
        return layout.select(dims)
    points = tabulate(ctx, loop.vars, layout, team, touch.indices)
    if not points:
        return None
    table = np.stack(points).reshape(len(points), layout.threads, -1)
    found = tables.fit(touch.fragment.dims, tables.distinct_slots(table))
    if found is None:
        return _with_whole_rows(loop, layout, touch)
    # The order of the slots is free, and in row-major order they can move as vectors.
    slots = sorted(found.spec(SLOT), key=lambda digit: (-(digit[1] or 0), digit[2]))
    return Layout.registers(found.shape, found.spec(THREAD), slots)


def _with_whole_rows(loop: ir.Parallel, layout: Layout, touch: Touch) -> Layout | None:
    """For `f[i, k]` under `for i, j`, where `k` takes only some values: each thread holds all of its rows."""
    *rows, column = touch.indices
    dims = _dims_along(loop, tuple(rows), touch.fragment.shape[:-1])
    if not rows or dims is None or touch.writes or touch.accumulates or not ir.vars_in(column).isdisjoint(loop.vars):
        return None
    held, length = layout.select(dims), touch.fragment.dims[-1]
    if held.slots * length > _MOST_SLOTS:
        return None
    return Layout.registers(touch.fragment.dims, held.spec(THREAD), [(length, len(rows), 1), *held.spec(SLOT)])


def loop_layout(ctx: Context, loop: ir.Parallel, touch: Touch, held: Layout) -> Layout | None:
    """Given the fragment's layout, the loop's that runs each iteration where its element is.

    There is one only if iterations touch different elements.
    """
    extents = ir.as_ints(loop.extents)
    dims = _plain_dims(loop, touch)
    if dims is not None:
        if any(dim not in dims and extent > 1 for dim, extent in enumerate(extents)):
            return None
        return held.select([dims.index(dim) if dim in dims else None for dim in range(len(extents))])
    if math.prod(extents) > math.prod(held.shape):
        return None

    # The element that each iteration touches, with serial loops at their starts.
    iterations = _all_points(extents)
    count = iterations.shape[1]
    serial = {var: 0 for var in ir.vars_in(touch.indices) if var in ctx.prover.extents}
    elements = tables.evaluate_all(touch.indices, {**serial, **dict(zip(loop.vars, iterations, strict=True))}, (count,))
    if elements is None or not tables.inside(elements, held.shape).all():
        return None

    # Turned round: the iteration that touches each slot of each thread, or -1.
    iteration_of_element = np.full(held.covered, -1)
    iteration_of_element[tuple(elements)] = np.arange(count)
    iteration_of_slot = iteration_of_element[tuple(tables.coordinates(held))]
    # A slot must be touched in all threads or in none.
    touched = iteration_of_slot[:, (iteration_of_slot >= 0).any(axis=0)]
    return tables.fit(extents, iterations[:, touched]) if (touched >= 0).all() else None


def is_local(ctx: Context, loop: ir.Parallel, layout: Layout, team: Threads, touch: Touch, held: Layout) -> bool:
    """Whether every iteration finds its element in its own thread, in a slot that is the same for all threads."""
    if touch.writes and layout.copies != held.copies and not _every_holder_writes(loop, layout, held, touch):
        return False
    if is_replicated(held):
        return True
    dims = _plain_dims(loop, touch)
    if dims is not None and layout.select(dims).on(THREAD) == held.on(THREAD):
        return True

    points = tabulate(ctx, loop.vars, layout, team, touch.indices)
    if points is None or ctx.launch.thread in ir.vars_in(touch.indices):
        return False
    happens = tables.inside(tables.coordinates(layout)[..., None], layout.shape) & tables.inside(points, held.shape)
    in_own_thread = tables.is_held(held, points, np.arange(held.threads)[:, None, None])
    # All threads will use the slot that the first one does.
    slots = np.broadcast_to(tables.position(held, SLOT, points), happens.shape)
    in_common_slot = (slots == slots[:1]) & tables.inside([point[:1] for point in points], held.covered)
    return bool(((in_own_thread & in_common_slot) | ~happens).all())


def _every_holder_writes(loop: ir.Parallel, layout: Layout, held: Layout, touch: Touch) -> bool:
    """As in `f[i] = x` under `for i, j`. The iterations of one `i` would race unless they stored the same."""
    dims = _plain_dims(loop, touch)
    if dims is None or layout.select(dims) != held or not layout.is_exact or dataflow.leaves_early(loop.body):
        return False
    omitted = [var for dim, var in enumerate(loop.vars) if dim not in dims]
    varying = dataflow.tainted(loop.body, [*omitted, *ir.writes(loop.body)], results=True)
    stores = [stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Store) and stmt.buffer is touch.fragment]
    return all(store in loop.body and not dataflow.depends_on(store.value, varying) for store in stores)


def user_layout(mapping: ir.ThreadMap, shape: tuple[int, ...], team: Threads) -> Layout | None:
    """The digits that give each element to the thread that the author's function names, if there are any."""
    replicas = _all_points((*shape, mapping.replicas))
    found = tables.evaluate(mapping.thread, dict(zip((*mapping.indices, mapping.replica), replicas, strict=True)))
    if found is None:
        return None
    threads = np.broadcast_to(found, replicas.shape[1:])
    # The author may count threads in the block or in the team.
    if threads.min() >= team.first:
        threads = threads - team.first
    if threads.min() < 0:
        return None
    elements_per_thread = np.bincount(threads)
    holders = len(elements_per_thread)
    if team.size % holders or (elements_per_thread != elements_per_thread[0]).any():
        return None

    by_thread = replicas[:-1, np.argsort(threads, kind="stable")].reshape(len(shape), holders, -1)
    layout = tables.fit(shape, by_thread)
    if layout is None:
        return None
    # The rest of the team is put beyond the end of the first dimension, where it is masked.
    idle = (team.size // holders, 0, shape[0])
    return Layout.registers(shape, [*layout.spec(THREAD), idle], layout.spec(SLOT))


def replicas_would_disagree(loop: ir.Parallel) -> bool:
    """Whether threads that all ran one iteration could get different results from it."""
    statements = list(ir.walk(loop.body))
    stored = {buffer for buffer in ir.writes(loop.body) if buffer.memory in (ir.GLOBAL, ir.SHARED)}
    if any(load.buffer.storage in stored for load in ir.loads_in(statements)):
        return True
    with_results = (stmt for stmt in statements if isinstance(stmt, ir.Atomic | ir.Call) and stmt.result is not None)
    return any(isinstance(stmt, ir.Atomic) or not stmt.operation.pure for stmt in with_results)
