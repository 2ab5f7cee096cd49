"""Takes the table lookups of a loop over a tile out of it, so that each thread makes one for each of its rows.

They are then all in flight together, and can start well before the loop:

    parallel(i, j):                             parallel(i): Table_row[i] = Table[i]
        k[i, j] = K[Table[i], j]        ->      parallel(i, j):
                                                    k[i, j] = K[Table_row[i], j]
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.layout import Layout
from tilelang_core.passes.context import Context

_ROW = ir.Var("row")
"""It stands for a loop's first variable, when the lookups of two loops are compared."""


def outermost_loads(*values: object) -> list[ir.Load]:
    """The loads that are in no other's indices."""
    loads = ir.loads_in(*values)
    inner = set(ir.loads_in([load.indices for load in loads]))
    return [load for load in loads if load not in inner]


def make_ahead(loop: ir.Stmt, held: set[ir.Buffer]) -> ir.Block | None:
    """Fills those of the `held` fragments that it can before a loop, and at the end of its body for the next iteration.

    Left in place, each lookup is moved down to its use by the vendor's compiler, and waits for the loads before it.
    """
    if not isinstance(loop, ir.For) or loop.over_blocks or not held & ir.writes(loop.body):
        return None
    changing = {*dataflow.bound_in(loop.body), *ir.writes(loop.body)}
    values: dict[ir.Var, ir.Expr] = {}
    moved: dict[ir.Stmt, ir.Stmt] = {}
    for stmt in ir.walk(loop.body):
        if isinstance(stmt, ir.Let):
            values[stmt.var] = ir.substitute(stmt.value, values)
        if not isinstance(stmt, ir.Parallel) or not ir.writes([stmt]) <= held:
            continue
        filling = ir.substitute(stmt, values)
        (store,) = filling.body
        assert isinstance(store, ir.Store)
        is_known = not dataflow.depends_on(store.value, changing.difference(stmt.vars))
        is_safe = is_safe_anywhere(store.value)
        if is_known and is_safe and not (loop.var in ir.vars_in(store) and dataflow.leaves_early(loop.body)):
            moved[stmt] = filling
    if not moved:
        return None
    held -= ir.writes(moved)  # They are filled in two places now.
    varying = tuple(each for each in moved.values() if loop.var in ir.vars_in(*ir.walk([each])))
    body = (*ir.replace_statements(loop.body, dict.fromkeys(moved, ())), *ir.clone(varying, {loop.var: loop.var + 1}))
    first = ir.substitute(tuple(moved.values()), {loop.var: ir.Const(0, loop.var.dtype)})
    return (*first, dataclasses.replace(loop, body=body))


def is_always_safe(load: ir.Load) -> bool:
    return load.buffer.memory == ir.GLOBAL and load.buffer.storage.pointer is None


def is_safe_anywhere(value: ir.Expr) -> bool:
    return all(load.buffer.memory == ir.LOCAL or is_always_safe(load) for load in ir.loads_in(value))


class RowLookups:
    """Gathers the lookups of some loops, between which no table changes."""

    def __init__(self, ctx: Context, changing: set[ir.Buffer]) -> None:
        self.ctx = ctx
        self.changing = changing
        self.loops: list[ir.Stmt] = []
        """Those that make the lookups."""
        self._held: dict[tuple[ir.Expr, Layout], ir.Buffer] = {}

    def take_from(self, loop: ir.Parallel) -> ir.Parallel:
        """The loop, reading from registers what it looked up by its first variable alone."""
        row, *others = loop.vars
        unknown = {*others, *dataflow.bound_in(loop.body), *self.changing}
        layout = loop.spread.select([0])
        registers: dict[ir.Expr, ir.Expr] = {}
        for load in ir.loads_in(*ir.walk(loop.body)):
            # Only a global load is safe where the loop would have skipped it.
            is_safe = is_safe_anywhere(load)
            if is_safe and load.buffer.memory == ir.GLOBAL and not dataflow.depends_on(load, unknown):
                registers[load] = self._register_for(ir.substitute(load, {row: _ROW}), layout, loop)[row]
        return dataclasses.replace(loop, body=ir.substitute(loop.body, registers))

    def _register_for(self, load: ir.Expr, layout: Layout, loop: ir.Parallel) -> ir.Buffer:
        if (load, layout) not in self._held:
            held = self.ctx.temporary("looked_up", layout.shape, load.dtype, ir.FRAGMENT, layout)
            filling = self.ctx.parallel(
                layout.shape, lambda at: [ir.Store(held, at, ir.substitute(load, {_ROW: at[0]}))], layout
            )
            self.loops += ir.located([filling], loop)
            self._held[load, layout] = held
        return self._held[load, layout]
