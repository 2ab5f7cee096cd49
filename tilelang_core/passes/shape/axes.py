"""Changes the size of a tile along an axis where the kernel cannot tell.

That is so where a counter `b` and a position `i` in a tile of `t` appear only as `b * t + i`, and on-chip tiles are
indexed by `i` alone. Nothing then shows where one tile ends and the next begins:

    kernel(grid=7):                                  kernel(grid=4):
        parallel(i < 128):                   ->          parallel(i < 200):
            Y[b * 128 + i] = y[i]                            Y[b * 200 + i] = y[i]
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.ir.facts import Facts
from tilelang_core.prover import Prover

Dimension = tuple[ir.Buffer, int]


@dataclass(frozen=True)
class Axis:
    counter: ir.Var
    """A block's index, or a loop's variable."""
    count: ir.Expr
    size: int
    dimensions: frozenset[Dimension]
    """Those of the on-chip buffers that lie along it."""
    length: ir.Expr
    """How many points matter."""
    is_clipped: bool
    """Points from `length` on have no effect, so the last tile may hang over."""

    def allows(self, size: int) -> bool:
        return self.is_clipped or self.size % size == 0 or (ir.as_int(self.length) or 1) % size == 0


class _Nest(NamedTuple):
    """A statement, as a loop over points."""

    extents: dict[ir.Var, ir.Expr]
    accesses: list[ir.Access]
    """Each of one element."""
    values: list[ir.Expr]
    summed: ir.Var | None = None


def find(prover: Prover, body: ir.Block, counter: ir.Var, count: ir.Expr, dimension: Dimension) -> Axis | None:
    """The axis that `counter` steps along, if a buffer's `dimension` lies along it and nothing shows its tiles."""
    nests = list(_nests(body))
    members = _connected(nests, dimension)
    size = ir.as_int(dimension[0].shape[dimension[1]])
    if members is None or size is None or counter.dtype != ir.INT32 or counter in ir.vars_in(ir.buffers_in(body)):
        return None
    dimensions = frozenset(each for each in members if isinstance(each, tuple))
    # A lone tile need not mention its counter.
    step = 0 if count is ir.ONE and counter not in ir.vars_in(*ir.walk(body)) else size
    is_summed = any(nest.summed in members for nest in nests)
    ends: set[ir.Expr | None] = set()
    for nest in nests:
        positions = [var for var in nest.extents if var in members]
        position = positions[0] if positions else ir.Var("unused")
        if len(positions) > 1 or (step and not _hides_tiles(nest, dimensions, counter, position, size)):
            return None
        if is_summed and nest.summed is not None and nest.summed not in members:
            return None  # This product is added once for each step, so their number shows.
        for region, writes in nest.accesses:
            if region.buffer.memory == ir.GLOBAL and writes != is_summed:
                ends.add(_end(region, counter, position, step))
            if writes and not _writes_once(nest, region, dimensions, positions):
                return None

    if not _points_keep_apart(body, nests, members, counter, step):
        return None

    covered = count * size
    end = next(iter(ends)) if len(ends) == 1 else None
    if end is not None and end.dtype == ir.INT32 and (count is ir.ceildiv(end, size) or prover.proves(end <= covered)):
        return Axis(counter, count, size, dimensions, end, is_clipped=True)
    return Axis(counter, count, size, dimensions, covered, is_clipped=False)


def resized(body: ir.Block, axis: Axis, size: int, counter: ir.Expr) -> tuple[ir.Block, dict[ir.Buffer, ir.Buffer]]:
    """The body for the tile of `size` whose number is `counter`, and what has become of each buffer that changed."""
    buffers: dict[ir.Buffer, ir.Buffer] = {}
    for buffer, dim in axis.dimensions:
        shape = (*buffer.shape[:dim], ir.as_expr(size), *buffer.shape[dim + 1 :])
        buffers[buffer] = dataclasses.replace(buffer, shape=shape)
    start = counter * size
    at_zero = {axis.counter: ir.ZERO}

    def region(old: ir.Region, along: int | None = None) -> ir.Region:
        """`along` is the position among its axes of the one that changes, for a tensor."""
        origin, extents = list(ir.substitute(old.origin, at_zero)), list(old.extents)
        for dim in range(len(origin)):
            is_tensors = old.buffer.memory == ir.GLOBAL and along is not None and dim == old.axes[along]
            if is_tensors or (old.buffer, dim) in axis.dimensions:
                extents[dim] = ir.as_expr(size)
            if is_tensors:
                origin[dim] = start + origin[dim]
        return ir.Region(buffers.get(old.buffer, old.buffer), tuple(origin), tuple(extents))

    def rule(stmt: ir.Stmt) -> ir.Stmt | None:
        match stmt:
            case ir.Copy(src, dst):
                tile = src if dst.buffer.memory == ir.GLOBAL else dst
                along = next((at for at, dim in enumerate(tile.axes) if (tile.buffer, dim) in axis.dimensions), None)
                return dataclasses.replace(stmt, src=region(src, along), dst=region(dst, along))
            case ir.Fill(dst):
                return dataclasses.replace(stmt, dst=region(dst))
            case ir.Reduce(src, dst):
                return dataclasses.replace(stmt, src=region(src), dst=region(dst))
            case ir.Gemm(a, b, c):
                return dataclasses.replace(stmt, a=region(a), b=region(b), c=region(c))
            case ir.Parallel():
                return _resized_loop(stmt, axis, size, start, buffers)
        return None

    return ir.rewrite(body, stmt=rule), buffers


def _resized_loop(
    loop: ir.Parallel, axis: Axis, size: int, start: ir.Expr, buffers: dict[ir.Buffer, ir.Buffer]
) -> ir.Stmt | None:
    elements = (region for region, _ in ir.accesses(loop.body))
    indices = (each.origin[dim] for each in elements for buffer, dim in axis.dimensions if buffer is each.buffer)
    old = next(indices, None)
    if old is None:
        return None
    new = ir.Var("i")
    point = start + new

    def placed(buffer: ir.Buffer, at: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(new if (buffer, dim) in axis.dimensions else index for dim, index in enumerate(at))

    def load(value: ir.Expr) -> ir.Expr | None:
        if isinstance(value, ir.Load) and value.buffer in buffers:
            return buffers[value.buffer][placed(value.buffer, value.indices)]
        return None

    def store(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Store | ir.Atomic) and stmt.buffer in buffers:
            return dataclasses.replace(stmt, buffer=buffers[stmt.buffer], indices=placed(stmt.buffer, stmt.indices))
        return None

    body = ir.substitute(ir.rewrite(loop.body, expr=load, stmt=store), {axis.counter: ir.ZERO, old: point})
    extents = tuple(ir.as_expr(size) if var is old else n for var, n in zip(loop.vars, loop.extents, strict=True))
    return dataclasses.replace(loop, vars=ir.substitute(loop.vars, {old: new}), extents=extents, body=body)


def _nests(block: ir.Block) -> Iterator[_Nest]:
    for stmt in block:
        if isinstance(stmt, ir.Parallel):
            values = [*stmt.extents, *(value for inner in ir.walk(stmt.body) for value in _values(inner))]
            yield _Nest(dict(zip(stmt.vars, stmt.extents, strict=True)), list(ir.accesses(stmt.body)), values)
        elif isinstance(stmt, ir.TileOp):
            yield _tile_nest(stmt)
        else:
            yield _Nest({}, list(ir.own_accesses(stmt)), _values(stmt))
            for nested in ir.blocks_of(stmt):
                yield from _nests(nested)


def _values(stmt: ir.Stmt) -> list[ir.Expr]:
    """Its expressions, apart from the indices at which it stores."""
    operands = (getattr(stmt, field.name) for field in dataclasses.fields(stmt) if field.name not in ("var", "result"))
    return [each for each in operands if isinstance(each, ir.Expr)]


def _tile_nest(stmt: ir.TileOp) -> _Nest:
    def element(region: ir.Region, at: list[ir.Var], writes: bool = False) -> ir.Access:
        return ir.Access(ir.Region.point(region.buffer, region.at(at)), writes)

    loads = [ir.Access(ir.Region.point(load.buffer, load.indices), False) for load in ir.loads_in(stmt)]
    if isinstance(stmt, ir.Gemm):
        i, j, k = (ir.Var(name) for name in "ijk")
        a, b = [k, i] if stmt.transpose_a else [i, k], [j, k] if stmt.transpose_b else [k, j]
        operands = ((stmt.a, a), (stmt.b, b), (stmt.c, [i, j]))
        # A region has no axis where its extent is 1.
        moving = [(region, [at[axis] for axis in region.axes]) for region, at in operands]
        accesses = [element(*moving[0]), element(*moving[1]), element(*moving[2], writes=True), *loads]
        return _Nest(dict(zip((i, j, k), ir.as_exprs(stmt.sizes), strict=True)), accesses, _values(stmt), summed=k)
    assert isinstance(stmt, ir.Copy | ir.Fill | ir.Reduce)
    widest = stmt.dst if isinstance(stmt, ir.Fill) else stmt.src
    extents = {ir.Var("i"): extent for extent in widest.shape}
    at = list(extents)
    sources = [] if isinstance(stmt, ir.Fill) else [element(stmt.src, at)]
    if isinstance(stmt, ir.Reduce):
        at = [var for var, dim in zip(at, stmt.src.axes, strict=True) if dim != stmt.axis]
    return _Nest(extents, [*sources, element(stmt.dst, at, writes=True), *loads], [*_values(stmt), *widest.shape])


def _connected(nests: list[_Nest], first: Dimension) -> set[Dimension | ir.Expr] | None:
    """The dimensions and positions that run together with `first`, unless one of them is ever indexed otherwise."""
    neighbours: dict[Dimension | ir.Expr, set[Dimension | ir.Expr]] = defaultdict(set)
    irregular: set[Dimension] = set()
    for nest in nests:
        for region, _ in nest.accesses:
            for dim, index in enumerate(region.origin if region.buffer.memory != ir.GLOBAL else ()):
                if isinstance(index, ir.Var) and nest.extents.get(index) is region.buffer.shape[dim]:
                    neighbours[index].add((region.buffer, dim))
                    neighbours[region.buffer, dim].add(index)
                else:
                    irregular.add((region.buffer, dim))
    found: set[Dimension | ir.Expr] = set()
    pending: list[Dimension | ir.Expr] = [first]
    while pending:
        found.add(node := pending.pop())
        pending += neighbours[node] - found
    buffers = [each[0] for each in found if isinstance(each, tuple)]
    return found if found.isdisjoint(irregular) and len(set(buffers)) == len(buffers) else None


def _hides_tiles(nest: _Nest, dimensions: frozenset[Dimension], counter: ir.Var, position: ir.Var, size: int) -> bool:
    """Whether the statement's expressions see only `counter * size + position`."""
    facts = Facts()

    def indices_hide(buffer: ir.Buffer, at: tuple[ir.Expr, ...]) -> bool:
        return all(hides(index) for dim, index in enumerate(at) if (buffer, dim) not in dimensions)

    def hides(value: ir.Expr) -> bool:
        if ir.vars_in(value).isdisjoint((counter, position)):
            return True
        if isinstance(value, ir.Load):
            return indices_hide(value.buffer, value.indices)
        terms = facts.polynomial(value) if value.dtype.is_integer else {(value,): 1}
        if terms == {(value,): 1}:
            return isinstance(value, ir.Op) and all(map(hides, value.args))
        others = (factor for term in terms if term not in ((counter,), (position,)) for factor in term)
        return terms.get((counter,), 0) == size * terms.get((position,), 0) and all(map(hides, others))

    return all(map(hides, nest.values)) and all(indices_hide(each.buffer, each.origin) for each, _ in nest.accesses)


def _writes_once(nest: _Nest, element: ir.Region, dimensions: frozenset[Dimension], positions: list[ir.Var]) -> bool:
    """Whether a write neither gathers the points of one tile, nor is repeated by each tile."""
    if element.buffer.memory == ir.GLOBAL:
        return bool(positions) and positions[0] in ir.vars_in(element.origin)
    return not positions or positions[0] is nest.summed or any(buffer is element.buffer for buffer, _ in dimensions)


def _points_keep_apart(
    body: ir.Block, nests: list[_Nest], members: set[Dimension | ir.Expr], counter: ir.Var, size: int
) -> bool:
    """Whether no two points meet in a tensor. A block orders those of its tile, but nothing orders two blocks."""
    repeated = ir.writes(stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For))
    for tensor in (each for each in ir.writes(body) if each.memory == ir.GLOBAL):
        users = [nest for nest in nests if any(each.buffer.storage is tensor for each, _ in nest.accesses)]
        if len(users) == 1 and tensor not in repeated:
            continue  # The points of one statement have no order anyway.
        owned: list[set[Dimension]] = []
        for nest in users:
            point = {(counter,): size, **{(var,): 1 for var in nest.extents if var in members}}
            for element in (each for each, _ in nest.accesses if each.buffer.storage is tensor):
                indices = enumerate(element.origin)
                owned.append({(element.buffer, dim) for dim, at in indices if Facts().polynomial(at) == point})
        if not set.intersection(*owned):
            return False
    return True


def _end(element: ir.Region, counter: ir.Var, position: ir.Var, size: int) -> ir.Expr | None:
    """The extent of the tensor's dimension whose index is just the point's number, if it has one."""
    for index, extent in zip(element.origin, element.buffer.shape, strict=True):
        if Facts().polynomial(index) == ({(counter,): size} if size else {}) | {(position,): 1}:
            return extent
    return None
