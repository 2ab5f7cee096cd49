"""Finds the dimension along which a kernel's long rows can be cut, and rewrites loops for a part of it.

A *wide* loop has a variable that runs along the row, and a wide tile is indexed by just that variable. So whatever the
kernel does to one column, it does without the others, and columns meet only in sums.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.common import tile_loops
from tilelang_core.passes.context import Context


class Entangled(Exception):
    """The columns cannot be parted. Its text says why, at the statement."""

    def __init__(self, reason: str, stmt: ir.Stmt) -> None:
        super().__init__(reason)
        self.span = stmt.span


@dataclass(frozen=True)
class Rows:
    """A body whose columns can be parted. All its wide tiles are fragments."""

    body: ir.Block
    length: int
    tiles: frozenset[ir.Buffer]

    def axis(self, extents: tuple[ir.Expr, ...]) -> int | None:
        return _axis(extents, self.length)

    def column(self, stmt: ir.Stmt) -> ir.Var | None:
        """The variable that runs along the row, if this is a wide loop."""
        if not isinstance(stmt, ir.Parallel) or (axis := self.axis(stmt.extents)) is None:
            return None
        return stmt.vars[axis]

    @property
    def loops(self) -> list[ir.Parallel]:
        return [stmt for stmt in ir.walk(self.body) if isinstance(stmt, ir.Parallel) and self.column(stmt) is not None]

    @property
    def sums(self) -> set[ir.Buffer]:
        """The fragments to which many columns contribute."""
        return {stmt.buffer for stmt in ir.walk(self.loops) if isinstance(stmt, ir.Accumulate)} - self.tiles

    def is_effect(self, stmt: ir.Stmt) -> bool:
        """Whether a statement of a wide loop changes more than wide tiles."""
        return isinstance(stmt, ir.Store | ir.Accumulate | ir.Atomic) and stmt.buffer not in self.tiles


def _axis(extents: tuple[ir.Expr, ...], length: int) -> int | None:
    return next((axis for axis in reversed(range(len(extents))) if ir.as_int(extents[axis]) == length), None)


def longest_row(body: ir.Block) -> int:
    fragments = (buffer for buffer in ir.touches(body) if buffer.memory == ir.FRAGMENT)
    return max((extent for fragment in fragments for extent in fragment.dims), default=0)


def rows_of(ctx: Context, body: ir.Block, length: int) -> Rows:
    def as_loop(stmt: ir.Stmt) -> ir.Stmt | None:
        is_wide = isinstance(stmt, ir.Copy) and _axis(stmt.dst.shape, length) is not None
        if is_wide and isinstance(stmt, ir.Copy) and ir.is_constant(stmt.dst.shape):
            return tile_loops.copy_loop(ctx, stmt.src, stmt.dst)
        return None

    body = ir.rewrite(body, stmt=as_loop)
    on_chip = [buffer for buffer in ir.touches(body) if buffer.memory in (ir.SHARED, ir.FRAGMENT)]
    tiles = {tile: tile for tile in on_chip if _axis(tile.shape, length) is not None and ir.is_constant(tile.shape)}
    tiles |= {tile: dataclasses.replace(tile, memory=ir.FRAGMENT) for tile in tiles if tile.memory == ir.SHARED}
    rows = Rows(ir.replace_buffers(body, tiles), length, frozenset(tiles.values()))
    _check_statements(rows)
    _check_tensors(rows)
    return rows


def _check_statements(rows: Rows) -> None:
    sums = rows.sums
    for stmt, path in dataflow.paths(rows.body):
        column = next((var for var in map(rows.column, dataflow.enclosing(path)) if var is not None), None)
        if isinstance(stmt, ir.Jump | ir.While) or (isinstance(stmt, ir.Atomic) and stmt.result is not None):
            raise Entangled("it has a jump, a while loop or an atomic with a result", stmt)
        if isinstance(stmt, ir.For) and stmt.stages > 1 and not rows.tiles.isdisjoint(ir.touches(stmt.body)):
            raise Entangled("whole rows are loaded ahead", stmt)
        if isinstance(stmt, ir.Accumulate) and stmt.buffer in sums and column is None:
            raise Entangled(f"{stmt.buffer.name} is summed both along the row and apart from it", stmt)
        if isinstance(stmt, ir.Finalize):
            continue
        for region, writes in ir.own_accesses(stmt):
            buffer = region.buffer
            indexed = [axis for axis, index in enumerate(region.origin) if column in ir.vars_in(index)]
            if buffer.storage in rows.tiles:
                axis = rows.axis(buffer.shape)
                if buffer.base or buffer.strides or indexed != [axis] or region.origin[indexed[0]] is not column:
                    raise Entangled(f"{buffer.name} is not indexed by the loop's own column", stmt)
            elif column is not None and buffer.memory != ir.GLOBAL:
                is_overwritten = writes and not isinstance(stmt, ir.Accumulate)
                if indexed or is_overwritten:
                    raise Entangled(f"columns meet in {buffer.name}", stmt)


def _check_tensors(rows: Rows) -> None:
    """No barrier orders the parts, so one element that is stored and used again must stay in one of them."""
    written = dataflow.may_change(rows.body)
    uses: dict[object, list[tuple[ir.Stmt, object]]] = defaultdict(list)
    # Iterations of a serial loop may give one element to different columns.
    repeated = set(ir.walk(rows.loops)) & set(ir.walk(stmt for stmt in ir.walk(rows.body) if isinstance(stmt, ir.For)))
    for stmt, path in dataflow.paths(rows.body):
        loop = next((outer for outer in dataflow.enclosing(path) if isinstance(outer, ir.Parallel)), None)
        for region, _ in ir.own_accesses(stmt):
            tensor = region.buffer.storage
            if tensor.memory == ir.GLOBAL and tensor in written:
                key = tensor if tensor.pointer is None else "at an address"
                uses[key].append((stmt, _place(rows, loop, region, path)))
    for found in uses.values():
        stmt, place = found[0]
        only_adds = all(
            isinstance(each, ir.Atomic) and each.op == "add" and each.order == "relaxed" for each, _ in found
        )
        is_one_place = all(other == place for _, other in found) and place is not None
        is_one_store = len(found) == 1 and isinstance(stmt, ir.Store | ir.Copy) and stmt not in repeated
        if not (only_adds or is_one_place or is_one_store):
            raise Entangled("the kernel stores to a tensor that it also uses elsewhere", stmt)


def _place(rows: Rows, loop: ir.Parallel | None, region: ir.Region, path: dataflow.Path) -> object:
    """Equal for accesses that give each column the same elements of its own. `None` if that is not known."""
    column = rows.column(loop) if loop else None
    if loop is None or column is None or ir.loads_in(region.origin) or region.buffer.strides:
        return None
    repeated = [outer for outer in dataflow.enclosing(path) if isinstance(outer, ir.For)]
    last = region.origin[-1] if region.origin else ir.ZERO
    varying = dataflow.bound_in([*repeated, loop])
    start = ir.substitute(last, {column: ir.Const(0, column.dtype)})
    if last is not start + column or not varying.isdisjoint(ir.vars_in(start)):
        return None
    return region.buffer, start


class Part:
    """Some of the columns, with tiles of their own."""

    def __init__(
        self, ctx: Context, rows: Rows, name: str, width: int, column: Callable[[ir.Expr], ir.Expr], is_ragged: bool
    ) -> None:
        """`column` gives the place in the row of each of `width`. If `is_ragged`, some may lie beyond its end."""
        self.ctx, self.rows, self.width, self.column, self.is_ragged = ctx, rows, width, column, is_ragged
        self.tiles = {
            tile: dataclasses.replace(tile, name=tile.name + name, shape=self.cut(tile.shape)) for tile in rows.tiles
        }

    def cut(self, extents: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        along = self.rows.axis(extents)
        return tuple(ir.as_expr(self.width) if axis == along else extent for axis, extent in enumerate(extents))

    def loop(self, whole: ir.Parallel) -> ir.Parallel:
        old = self.rows.column(whole)
        assert old is not None
        along = whole.vars.index(old)

        def body(at: tuple[ir.Var, ...]) -> ir.Block:
            column = self.column(at[along])

            def own(tile: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Load:
                return self.tiles[tile][[at[along] if index is old else index for index in indices]]

            def load(value: ir.Expr) -> ir.Expr | None:
                is_wide = isinstance(value, ir.Load) and value.buffer in self.tiles
                return own(value.buffer, value.indices) if is_wide and isinstance(value, ir.Load) else None

            def store(stmt: ir.Stmt) -> ir.Stmt | ir.Block | None:
                if isinstance(stmt, ir.Store | ir.Accumulate) and stmt.buffer in self.tiles:
                    target = own(stmt.buffer, stmt.indices)
                    return dataclasses.replace(stmt, buffer=target.buffer, indices=target.indices)
                return None

            point = {var: ir.cast(new, var.dtype) for var, new in zip(whole.vars, at, strict=True)}
            moved = ir.clone(ir.rewrite(whole.body, expr=load, stmt=store), point | {old: ir.cast(column, old.dtype)})
            return ir.when(column < self.rows.length if self.needs_mask(whole) else ir.TRUE, moved)

        return dataclasses.replace(self.ctx.parallel(self.cut(whole.extents), body), span=whole.span)

    def needs_mask(self, loop: ir.Parallel) -> bool:
        """What a tile holds beyond the row's end is never used, and loads that are not under a branch start sooner."""
        at_addresses = any(buffer.pointer is not None for buffer in ir.touches(loop.body))
        acts = any(self.rows.is_effect(stmt) or isinstance(stmt, ir.Call | ir.For) for stmt in ir.walk(loop.body))
        return self.is_ragged and (acts or at_addresses)
