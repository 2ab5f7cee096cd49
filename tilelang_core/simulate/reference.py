"""The interpreter of tile IR, which defines the language.

Threads run in lockstep, so each statement sees all of the one before: the barriers that a compiler inserts are implied.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis.barriers import lone_barriers
from tilelang_core.analysis.collisions import make_atomic
from tilelang_core.analysis.indices import widen_indices
from tilelang_core.analysis.owners import run_length
from tilelang_core.analysis.uniformity import Uniformity
from tilelang_core.errors import SimulationError, UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.ir.ranges import Ranges
from tilelang_core.simulate import host_memory, numerics, thread_operations, tile_operations
from tilelang_core.simulate.code import Code
from tilelang_core.simulate.elements import Arrays, ElementPointer, Elements
from tilelang_core.simulate.handshakes import Handshakes
from tilelang_core.simulate.host_memory import Arguments
from tilelang_core.simulate.interpreter import Interpreter
from tilelang_core.simulate.lanes import Lanes
from tilelang_core.simulate.numerics import Value
from tilelang_core.simulate.scheduler import Grid, Task, together

_WARP_SIZE = 32
_IS_FIRST_REPLICA = ir.Var("is_first_copy", ir.BOOL)


def run(program: ir.Program, arguments: Arguments) -> None:
    """Runs the program on the arrays in `arguments`, in place."""
    tensors, scalars = host_memory.tensors_of(arguments), host_memory.scalars_of(arguments)
    for launch in program.launches:
        widened = widen_indices(launch, (), Ranges())
        _run_launch(dataclasses.replace(widened, body=make_atomic(widened.body)), tensors, scalars)


def _run_launch(launch: ir.Launch, tensors: dict[ir.Buffer, Value], scalars: dict[ir.Var, Value]) -> None:
    if any(isinstance(stmt, ir.Barrier) for stmt in ir.walk(launch.body)):
        # Such a barrier is for the threads that reach it, which lockstep already orders.
        lone = lone_barriers(Uniformity(launch, launch.body), launch.body)
        launch = dataclasses.replace(launch, body=ir.replace_statements(launch.body, dict.fromkeys(lone, ())))
    code = Code(launch.body, [*scalars, *launch.blocks, launch.thread])
    loops = {stmt: _plan(stmt, launch) for stmt in ir.walk(launch.body) if isinstance(stmt, ir.Parallel)}
    host = _Block(launch, code, loops, Grid(()), (), tensors, Handshakes(1))
    with np.errstate(all="ignore"):
        grid = Grid([int(extent) for extent in host.evaluate_all(launch.grid, Lanes(np.arange(1), scalars))])
    threads = np.arange(launch.threads, dtype=np.int32)

    if grid.extents[0] % launch.cluster:
        cause = f"{launch.name} has {grid.extents[0]} blocks along x"
        raise SimulationError(f"{cause}, which do not make whole clusters of {launch.cluster}", launch.span)

    def run_block(block: _Block) -> Task:
        index = block.index
        blocks = {var: numerics.scalar(value, var.dtype) for var, value in zip(launch.blocks, index, strict=True)}
        lanes = Lanes(threads, {**scalars, **blocks, launch.thread: threads, _IS_FIRST_REPLICA: np.True_})
        yield from block.run(launch.body, lanes)
        block.returned[:] = True

    def start(first: tuple[int, ...]) -> Task:
        cluster = Handshakes(launch.cluster)
        indices = [(first[0] + rank, *first[1:]) for rank in range(launch.cluster)]
        blocks = [_Block(launch, code, loops, grid, index, tensors, cluster) for index in indices]
        return together([run_block(block) for block in blocks])

    grid.run(start, launch.cluster)


class _Loop(NamedTuple):
    """How the points of a `Parallel` go to threads."""

    thread_map: ir.ThreadMap | None
    mapped: tuple[ir.Expr, ...]
    """The indices of `thread_map`, in terms of the loop's."""
    in_turns: bool
    """The body changes a thread's own state, so each thread must take its points one at a time."""


def _plan(loop: ir.Parallel, launch: ir.Launch) -> _Loop:
    stateful = (*thread_operations.RANDOM, *ir.operations.WARP_WIDE)
    maps = dict(launch.thread_maps)
    # An element of a fragment that is laid out by hand is its thread's own too, and may gather many iterations.
    updated = maps.keys() & ir.reads(loop.body)
    in_turns = any(buffer.memory == ir.LOCAL or buffer in updated for buffer in ir.writes(loop.body)) or any(
        isinstance(stmt, ir.Call) and stmt.operation in stateful for stmt in ir.walk(loop.body)
    )
    if loop.thread_map is not None:
        return _Loop(loop.thread_map, loop.vars, in_turns)
    for region, _ in ir.accesses(loop.body):
        if region.buffer in maps and ir.vars_in(region.origin) == set(loop.vars) and not ir.loads_in(region.origin):
            return _Loop(maps[region.buffer], region.origin, in_turns)
    return _Loop(None, (), in_turns)


class _Block(Interpreter):
    def __init__(
        self,
        launch: ir.Launch,
        code: Code,
        loops: dict[ir.Parallel, _Loop],
        grid: Grid,
        index: tuple[int, ...],
        tensors: dict[ir.Buffer, Value],
        cluster: Handshakes,
    ) -> None:
        super().__init__(code, grid, index, launch.threads, _WARP_SIZE)
        self.launch, self.loops = launch, loops
        self.cluster = cluster
        cluster.join(self)
        self.arrays = Arrays(self, tensors, dict(launch.safe_values))
        self.handlers |= {
            ir.Parallel: self._parallel,
            ir.Copy: self._copy,
            ir.Fill: self._fill,
            ir.Gemm: self._gemm,
            ir.Reduce: self._reduce,
            ir.Scan: self._scan,
            ir.Atomic: self._update,
            ir.Accumulate: self._update,
            ir.Finalize: lambda stmt, lanes: None,  # contributions go straight to the one copy
            ir.Signal: functools.partial(cluster.signal, self),
            ir.Await: functools.partial(cluster.wait, self),
            ir.ClusterBarrier: functools.partial(cluster.cluster_barrier, self),
            explicit.Transfer: self._transfer,
            explicit.Fetch: self._fetch,
        }
        # Here a copy is finished at once, and seen by all.
        marks = (ir.Defer, ir.Commit, ir.Wait, ir.Fence, ir.Open, ir.TeamBarrier, explicit.Expect)
        self.handlers |= dict.fromkeys(marks, lambda stmt, lanes: None)

    def load(self, buffer: ir.Buffer, indices: list[Value], lanes: Lanes) -> Value:
        return self.arrays.at(buffer, indices, lanes).read()

    def store(self, buffer: ir.Buffer, indices: list[Value], value: Value, lanes: Lanes) -> None:
        self.changes += buffer.memory != ir.LOCAL
        self.arrays.at(buffer, indices, lanes).write(value)

    def address(self, buffer: ir.Buffer, indices: list[Value], lanes: Lanes) -> Value:
        return self.arrays.address(buffer, indices, lanes)

    def local_bytes(self, storage: ir.Buffer) -> Value:
        return self.arrays.octets(storage)

    def call_target(self, call: ir.Call, lanes: Lanes) -> Value:
        def argument(arg: ir.Expr | str) -> object:
            if isinstance(arg, ir.Address):
                return ElementPointer(self.arrays, arg.buffer, self.evaluate_all(arg.indices, lanes), lanes)
            return arg if isinstance(arg, str) else lanes.each(self.evaluate(arg, lanes))

        if call.operation.simulate is None:
            cause = f"the operation {call.operation.name} has no meaning on `reference`"
            raise UnsupportedError(cause, call.span, "run the kernel under `sim:`, as the chip that has it")
        self.changes += 1
        return call.operation.simulate(*map(argument, call.args))

    def threads_meet(self, threads: Value) -> None:
        """Lockstep already orders them."""

    def warps_meet(self, lanes: Lanes, partners: Value) -> None:
        """Lockstep already orders them."""

    def lanes_of_shuffle(self, width: int) -> int:
        return max(width, self.warp_size)

    def require_present(self, absent: Value) -> None:
        """The width of a warp belongs to the target, so only its simulator can tell."""

    def arrive(self, stmt: ir.Call, lanes: Lanes) -> None:
        numbers, counts = (lanes.each(self.evaluate(arg, lanes)) for arg in stmt.args if isinstance(arg, ir.Expr))
        for number in np.unique(numbers):
            arriving = numbers == number
            self._arrive_at(int(number), int(counts[arriving][0]), lanes.threads[arriving], None)

    def store_in_block(self, address: ir.Address, rank: int, values: Value, lanes: Lanes) -> None:
        self.cluster.require_rank(self, rank)
        other = self.cluster.blocks[rank]
        assert isinstance(other, _Block)
        other.store(address.buffer, self.evaluate_all(address.indices, lanes), values, lanes)

    def _call(self, stmt: ir.Call, lanes: Lanes) -> Task | None:
        if not explicit.holds_scales(stmt):
            return super()._call(stmt, lanes)
        # Only those of a pair are left.
        cells, words, _ = stmt.args
        assert isinstance(cells, ir.Address) and isinstance(words, ir.Address)
        source = ir.Region(words.buffer, words.indices, ir.as_exprs((*[1] * (len(words.indices) - 1), 128)))
        for block in self._pair():
            values = np.tile(block._region(source, lanes).read().reshape(32, 4), (4, 1))
            block._write(ir.Region(cells.buffer, cells.indices, ir.as_exprs(values.shape)), values, lanes)
        return None

    def _pair(self) -> list[_Block]:
        return [each for each in self.cluster.blocks if isinstance(each, _Block)]

    def _transfer(self, stmt: explicit.Transfer, lanes: Lanes) -> None:
        groups = lanes.threads // (stmt.group or self.thread_count)
        for leader in np.unique(groups, return_index=True)[1]:
            self._copy(ir.Copy(stmt.src, stmt.dst), lanes.where(slice(leader, leader + 1)))

    def _fetch(self, stmt: explicit.Fetch, lanes: Lanes) -> None:
        src, dst = (self.evaluate_all(region.origin, lanes) for region in (stmt.src, stmt.dst))
        valid = self.evaluate(stmt.valid, lanes)
        for offset in range(*ir.as_ints(stmt.dst.extents[-1:])):
            values = self.load(stmt.src.buffer, [*src[:-1], src[-1] + offset], lanes)
            self.store(
                stmt.dst.buffer, [*dst[:-1], dst[-1] + offset], np.where(valid, values, values.dtype.type(0)), lanes
            )

    def _parallel(self, stmt: ir.Parallel, lanes: Lanes) -> Task:
        extents = [max(int(self.uniform(extent, lanes)), 0) for extent in stmt.extents]
        count, (thread_map, mapped, in_turns) = math.prod(extents), self.loops[stmt]
        if not count:
            return
        points = np.indices(extents).reshape(len(extents), count)

        def spawn(numbers: Value, owners: Value) -> Lanes:
            spawned = lanes.spawn(owners % len(lanes))
            for var, coordinates in zip(stmt.vars, points, strict=True):
                spawned.values[var] = coordinates[numbers].astype(numerics.numpy_type(var.dtype))
            return spawned

        numbers = np.arange(count)
        owners = numbers[None] // run_length(self.launch, stmt, len(lanes))
        if thread_map is not None:
            probe = spawn(numbers, numbers)
            probe.values |= zip(thread_map.indices, self.evaluate_all(mapped, probe), strict=True)
            replicas = []
            for replica in range(thread_map.replicas if in_turns else 1):
                probe.values[thread_map.replica] = np.int32(replica)
                replicas.append(probe.each(self.evaluate(thread_map.thread, probe)))
            owners = np.stack(replicas)
        for turn in numerics.turns(owners[0] % len(lanes)) if in_turns else [numbers]:
            spawned = spawn(np.tile(turn, len(owners)), owners[:, turn].ravel())
            spawned.values[_IS_FIRST_REPLICA] = np.arange(len(spawned)) < len(turn)
            yield from self.run(stmt.body, spawned)

    def _update(self, stmt: ir.Atomic | ir.Accumulate, lanes: Lanes) -> None:
        indices = [lanes.each(index) for index in self.evaluate_all(stmt.indices, lanes)]
        values, elements = lanes.each(self.evaluate(stmt.value, lanes)), self.arrays.at(stmt.buffer, indices, lanes)
        inside = np.ones(len(lanes), bool) if elements.inside is None else elements.inside
        chosen = inside & lanes[_IS_FIRST_REPLICA]
        found = np.zeros(len(lanes), values.dtype)
        if chosen.any():
            positions = np.broadcast_to(elements.positions, int(inside.sum()))[chosen[inside]]
            elements = Elements(elements.octets, elements.dtype, positions)
            old = elements.read()
            awaited = stmt.expected if isinstance(stmt, ir.Atomic) else None
            expected = None if awaited is None else lanes.each(self.evaluate(awaited, lanes))[chosen]
            found[chosen], new = numerics.combine_in_turn(
                stmt.op, elements.dtype, old, positions, values[chosen], expected
            )
            if new.tobytes() != old.tobytes():
                elements.write(new)
                self.changes += 1
                self.grid.progress += 1
        if isinstance(stmt, ir.Atomic) and stmt.result is not None:
            lanes.values[stmt.result] = found

    def _region(self, region: ir.Region, lanes: Lanes) -> Elements:
        self.changes += 1
        starts, extents = ([int(self.uniform(e, lanes)) for e in exprs] for exprs in (region.origin, region.extents))
        indices = np.ix_(*(np.arange(start, start + extent) for start, extent in zip(starts, extents, strict=True)))
        if region.buffer.memory == ir.GLOBAL:
            for expr in (*region.buffer.shape, *(region.buffer.strides or ()), region.buffer.storage.pointer):
                if expr is not None:
                    self.uniform(expr, lanes)
            lanes = lanes.first()
        return self.arrays.at(region.buffer, list(indices), lanes)

    def _write(self, region: ir.Region, values: Value, lanes: Lanes) -> None:
        extents = [max(int(self.uniform(extent, lanes)), 0) for extent in region.extents]
        values = numerics.convert(values, region.buffer.dtype)
        self._region(region, lanes).write(values.reshape(extents) if values.ndim else values)

    def _copy(self, stmt: ir.Copy, lanes: Lanes) -> None:
        self._write(stmt.dst, self._region(stmt.src, lanes).read(), lanes)

    def _fill(self, stmt: ir.Fill, lanes: Lanes) -> None:
        self._write(stmt.dst, self.uniform(stmt.value, lanes), lanes)

    def _gemm(self, stmt: ir.Gemm, lanes: Lanes) -> None:
        def matrix(block: _Block, region: ir.Region, transposed: bool = False) -> Value:
            values = block._region(region, lanes).read()
            values = values.reshape(values.shape[-2:])
            return values.T if transposed else values

        blocks = self._pair() if stmt.paired else [self]
        whole_b = np.hstack([matrix(block, stmt.b, stmt.transpose_b) for block in blocks])
        for block in blocks:
            a, b = matrix(block, stmt.a, stmt.transpose_a), whole_b
            if stmt.scalings and stmt.scales_a and stmt.scales_b:  # Only those of a pair are left.
                steps = self.uniform(stmt.k_start, lanes) + np.arange(len(b))
                a = tile_operations.scaled(a, matrix(block, stmt.scales_a), steps // stmt.scalings[0].run)
                b = tile_operations.scaled(b.T, matrix(block, stmt.scales_b), steps // stmt.scalings[1].run).T
            if stmt.positions:
                a = tile_operations.expand_sparse(a, matrix(block, stmt.positions), self.fail)
            old = None if self.uniform(stmt.clear, lanes) else matrix(block, stmt.c)
            block._write(stmt.c, tile_operations.multiply_add(a, b, old, stmt.c.buffer.dtype), lanes)

    def _reduce(self, stmt: ir.Reduce, lanes: Lanes) -> None:
        old = None if stmt.clear else self._region(stmt.dst, lanes).read()
        self._write(stmt.dst, tile_operations.reduce(stmt, self._region(stmt.src, lanes).read(), old), lanes)

    def _scan(self, stmt: ir.Scan, lanes: Lanes) -> None:
        self._write(stmt.dst, tile_operations.scan(stmt, self._region(stmt.src, lanes).read()), lanes)
