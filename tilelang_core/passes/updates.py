"""Finds the stores outside `Parallel` loops with which threads would overwrite what others have yet to read."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.passes import dataflow
from tilelang_core.passes.context import Context


def read_before_writing(ctx: Context, body: ir.Block) -> ir.Block:
    """In shared memory such a store becomes two statements, so that a barrier can go between them."""
    varying = dataflow.tainted(body, [ctx.launch.thread], results=True)

    def is_reached_by_all(outer: ir.Stmt) -> bool:
        selects_a_team = any(
            isinstance(stmt, ir.Team) and stmt.count > 1 for arm in ir.blocks_of(outer) for stmt in arm
        )
        return not isinstance(outer, ir.Parallel) and (selects_a_team or not dataflow.depends_on(outer, varying))

    halves: dict[ir.Stmt, ir.Block] = {}
    for store, path in dataflow.paths(body if ctx.launch.threads > 1 else ()):
        if not isinstance(store, ir.Store) or not all(map(is_reached_by_all, dataflow.enclosing(path))):
            continue
        loads = [load for load in ir.loads_in(store.value) if load.buffer.storage is store.buffer.storage]
        element, is_common = store.buffer[store.indices], not dataflow.depends_on(store.indices, varying)
        if store.buffer.memory == ir.SHARED and any(is_common or load is not element for load in loads):
            value = ir.Var(f"new_{store.buffer.name}", store.value.dtype)
            halves[store] = ir.Let(value, store.value), dataclasses.replace(store, value=value)
        elif store.buffer.memory == ir.GLOBAL and is_common and element in loads:
            text = (
                f"every thread updates this element of {store.buffer.name}, so they race; "
                "put it under `if T.get_thread_binding() == 0:`, or in `for _ in T.Parallel(1):`"
            )
            ctx.remark("warning", text, store.span)
    return ir.replace_statements(body, halves)
