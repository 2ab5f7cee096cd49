"""What a traced launch asks of a core, counted from its statements. `cost.py` turns that into time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import dataflow, registers
from tilelang_core.plugin.chip import Chip, MatrixInstruction

Sizes = Mapping[str, int]
"""Dynamic sizes and integer arguments, by name."""

_UNKNOWN_SIZE = 4096
_UNKNOWN_TRIPS = 16
"""Of a loop whose length comes from data."""
_LESSER_INSTRUCTION = 0.55
"""The speed of a matrix instruction that is not the chip's first for its type."""
_REDUCTION_OPERATIONS = 2
_LINE_BYTES = 128


@dataclass(frozen=True)
class Demand:
    """Of one block, for some statements."""

    products: float = 0
    """Multiply-adds, each weighted by its time beside one of 16 bits on the best instruction."""
    arithmetic: float = 0
    """The threads' own operations."""
    shared: float = 0
    """Bytes that go into shared memory or come out of it."""
    loaded: float = 0
    """Bytes from global memory."""
    multicast: float = 0
    """Those of them that another block fetches."""
    padding: float = 0
    """Those of them that lie outside the tensor, in the block where most do."""
    split: float = 0
    """Those of them in rows that are shorter than a cache line or lie across two, and so take more requests."""
    stored: float = 0
    """Bytes to global memory."""

    def __add__(self, other: Demand) -> Demand:
        return Demand(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> Demand:
        return Demand(*(each * times for each in vars(self).values()))


class Loop(NamedTuple):
    trips: float
    each: Demand
    stages: int


@dataclass(frozen=True)
class Work:
    blocks: int
    threads: int
    loops: tuple[Loop, ...]
    """Those of a block that load from global memory."""
    rest: Demand
    shared_bytes: int
    """What a block holds, with all stages."""
    register_words: int
    """What its fragments hold."""
    tensor_bytes: float
    """The size of the tensors that the launch touches."""
    cluster: int = 1


def work_of(launch: ir.Launch, chip: Chip, sizes: Sizes) -> Work:
    counter = _Counter(launch, chip, sizes)
    rest = counter.block(launch.body, 1)
    buffers = dict.fromkeys(buffer.storage for buffer in ir.buffers_in(launch.body))
    tiles = {tile: counter.bytes(tile) for tile in buffers if tile.memory == ir.SHARED}
    rings: dict[ir.Buffer, float] = {}
    for loop in ir.walk(launch.body):
        if isinstance(loop, ir.For) and loop.stages and any(each.memory == ir.GLOBAL for each in ir.reads(loop.body)):
            rings |= {tile: tiles[tile] * loop.stages for tile in ir.writes(loop.body) & tiles.keys()}
    # A tile that only stages a result is cut up, or left out, where memory is short.
    needed = [rings.get(tile, size) for tile, size in tiles.items() if _is_read_in_loop(launch, tile) or not rings]
    return Work(
        blocks=math.prod(counter.value(extent) for extent in launch.grid),
        threads=launch.threads,
        loops=tuple(counter.loops),
        rest=rest,
        shared_bytes=int(sum(needed)),
        register_words=registers.peak_words(launch.body),
        tensor_bytes=sum(counter.bytes(tensor) for tensor in buffers if tensor.memory == ir.GLOBAL),
        cluster=launch.cluster,
    )


def _is_read_in_loop(launch: ir.Launch, tile: ir.Buffer) -> bool:
    return any(isinstance(stmt, dataflow.Loop) and tile in ir.reads(stmt.body) for stmt in ir.walk(launch.body))


def instructions_for(chip: Chip, dtype: ir.DType) -> list[MatrixInstruction]:
    return [each for each in chip.matrix_instructions if each.a.dtype == dtype and each.c.dtype != ir.FLOAT16]


def product_demand(chip: Chip, dtype: ir.DType, sizes: tuple[int, int, int], threads: int, a_shared: bool) -> Demand:
    """Of a gemm of these M, N and K."""
    assert chip.lanes is not None
    rows, columns, depth = sizes
    for rank, instruction in enumerate(instructions_for(chip, dtype)):
        m, n, _ = instruction.shape
        units = threads // instruction.threads
        grids = [(down, units // down) for down in range(units, 0, -1) if units % down == 0]
        exact = [(down, across) for down, across in grids if rows % (m * down) == 0 and columns % (n * across) == 0]
        if not exact:
            continue
        if instruction.max_n:  # It reads both operands itself, each time.
            room = 2 * registers.instruction_room(chip.lanes, threads, instruction.threads, chip.producer is not None)
            fitting = range(n, min(instruction.max_n, room) + 1, n)
            height, width = m, max((each for each in fitting if columns // exact[0][1] % each == 0), default=n)
        else:
            height, width = min(((rows // down, columns // across) for down, across in exact), key=sum)
        products = rows * columns * depth
        weight = dtype.bits / 16 * (3 if instruction.splits else 1) / (_LESSER_INSTRUCTION if rank else 1)
        return Demand(products * weight, shared=products * (a_shared / width + 1 / height) * dtype.bits / 8)
    return Demand(arithmetic=rows * columns * depth)


class _Counter:
    def __init__(self, launch: ir.Launch, chip: Chip, sizes: Sizes) -> None:
        self.launch, self.chip, self.sizes = launch, chip, sizes
        self.values: dict[ir.Var, int] = {}
        """A typical value of each index, and of each name that follows from those."""
        self.loops: list[Loop] = []
        self.bound = dataflow.bound_in(launch.body)
        for block, extent in zip(launch.blocks, launch.grid, strict=True):
            self.values[block] = self.value(extent) // 2

    def known(self, value: ir.Expr) -> int | None:
        given = {}
        for var in ir.vars_in(value):
            if var in self.values or var not in self.bound:
                given[var] = ir.Const(self.values.get(var, self.sizes.get(var.name, _UNKNOWN_SIZE)), var.dtype)
        return ir.as_int(ir.substitute(value, given)) if value.dtype.is_integer else None

    def value(self, value: ir.Expr, otherwise: int = _UNKNOWN_TRIPS) -> int:
        known = self.known(value)
        return otherwise if known is None else max(known, 0)

    def points(self, extents: tuple[ir.Expr, ...]) -> int:
        return math.prod(map(self.value, extents))

    def bytes(self, buffer: ir.Buffer) -> float:
        return self.points(buffer.shape) * buffer.dtype.bits / 8

    def block(self, block: ir.Block, repeats: float) -> Demand:
        """Of one run of the block, apart from its loading loops, which are noted for all `repeats`."""
        return sum((self.statement(stmt, repeats) for stmt in block), Demand())

    def statement(self, stmt: ir.Stmt, repeats: float) -> Demand:
        match stmt:
            case ir.Let(var, value) if (known := self.known(value)) is not None:
                self.values[var] = known
            case ir.If(_, then, otherwise):
                share = 0.5 if otherwise else 1
                return self.block((*then, *otherwise), repeats * share) * share
            case ir.For() | ir.While():
                return self.loop(stmt, repeats)
            case ir.Parallel(_, extents, body):
                return self.points_of(stmt, body, self.points(extents))
            case ir.Gemm(a):
                in_memory = a.buffer.memory != ir.FRAGMENT
                return product_demand(self.chip, a.buffer.dtype, stmt.sizes, self.launch.threads, in_memory)
            case ir.Reduce(src) | ir.Scan(src):
                return Demand(arithmetic=_REDUCTION_OPERATIONS * self.points(src.extents))
            case ir.Copy() | ir.Fill():
                moves = (_moving(region.buffer, self.points(region.extents), w) for region, w in stmt.operands())
                in_registers = any(region.buffer.memory == ir.FRAGMENT for region, _ in stmt.operands())
                awkward = self.awkward_bytes(stmt.src) if isinstance(stmt, ir.Copy) else Demand()
                return sum(moves, awkward + Demand(arithmetic=self.points(stmt.dst.extents) * in_registers / 2))
            case ir.Store() | ir.Atomic():
                return self.points_of(None, (stmt,), self.launch.threads)
        return Demand()

    def awkward_bytes(self, source: ir.Region) -> Demand:
        """The last block's tile may hang over its tensor along the axes that no loop walks."""
        tensor = source.buffer
        if tensor.memory != ir.GLOBAL or tensor.pointer is not None or len(source.axes) < 2:
            return Demand()
        inside = 1.0
        for axis in source.axes:
            extent, length = self.value(source.extents[axis]), self.value(source.buffer.shape[axis])
            if extent and ir.vars_in(source.origin[axis]).isdisjoint(self.bound):
                inside *= 1 - -length % extent / extent
        size = self.points(source.extents) * tensor.dtype.bits / 8
        lengths = (self.value(source.shape[-1]), self.value(tensor.steps[source.axes[-2]]))
        return Demand(padding=(1 - inside) * size, split=size * splits_lines(tensor.dtype, *lengths))

    def loop(self, loop: ir.For | ir.While, repeats: float) -> Demand:
        trips = self.value(loop.extent) if isinstance(loop, ir.For) else _UNKNOWN_TRIPS
        if isinstance(loop, ir.For):
            self.values[loop.var] = trips // 2
        each = self.block(loop.body, repeats * trips)
        if not each.loaded or not isinstance(loop, ir.For) or loop.kind != "serial":
            return each * trips
        self.loops.append(Loop(repeats * trips, each, max(loop.stages, 1)))
        return Demand()

    def points_of(self, loop: ir.Parallel | None, body: ir.Block, count: int) -> Demand:
        """An element that several points use is moved once."""
        operations = [part for part in ir.parts(*ir.walk(body)) if isinstance(part, ir.Op) and ir.loads_in(part)]
        total = Demand(arithmetic=count * len(operations))
        extents = dict(zip(loop.vars, loop.extents, strict=True)) if loop else {}
        for region, writes in dict.fromkeys(ir.accesses(body)):
            used = ir.vars_in(region.origin)
            is_direct = loop is not None and used.isdisjoint(dataflow.bound_in(body))
            distinct = self.points(tuple(n for var, n in extents.items() if var in used)) if is_direct else count
            total += _moving(region.buffer, distinct, writes)
        return total


def splits_lines(dtype: ir.DType, row: int, pitch: int) -> bool:
    """For rows of so many elements, which lie so far apart."""
    return any(length * dtype.bits // 8 % _LINE_BYTES for length in (row, pitch))


def _moving(buffer: ir.Buffer, elements: float, writes: bool) -> Demand:
    size = elements * buffer.dtype.bits / 8
    if buffer.memory == ir.GLOBAL:
        return Demand(stored=size) if writes else Demand(loaded=size)
    return Demand(shared=size * (buffer.memory == ir.SHARED))


def with_fewer_stages(work: Work, capacity: int) -> Work | None:
    """As the compiler would make it fit, or `None` if nothing does."""
    while work.shared_bytes > capacity:
        deep = [loop for loop in work.loops if loop.stages > 1]
        if not deep:
            return None
        loops = tuple(loop._replace(stages=max(loop.stages - 1, 1)) for loop in work.loops)
        freed = int(sum(loop.each.loaded for loop in deep))
        work = dataclasses.replace(work, loops=loops, shared_bytes=work.shared_bytes - freed)
    return work
