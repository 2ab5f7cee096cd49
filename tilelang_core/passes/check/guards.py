"""Chooses what the specialised variant of a program assumes about its arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Set

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.indices import last_offset
from tilelang_core.ir.ranges import DIVISIONS
from tilelang_core.passes.result import Guards
from tilelang_core.plugin.chip import Chip
from tilelang_core.prover import Prover

_OFFSET_LIMIT = 2**31 - 2**20  # leaves room for a tile that hangs over the end
_TESTED = frozenset({"add", "sub", "mul", "min", "max", "lt", "le", "eq", "ne", "and", "or", "not"})


def assume(program: ir.Program, chip: Chip, general: bool) -> tuple[Prover, Guards, frozenset[ir.Buffer]]:
    """A prover that knows the assumptions, their tests, and the tensors whose offsets fit 32 bits."""
    buffers = [buffer for launch in program.launches for buffer in ir.buffers_in(launch.body)]
    used = {buffer.storage for buffer in buffers}
    tensors = [param for param in program.params if isinstance(param, ir.Buffer) and param in used]
    width = chip.lanes.vector_bytes if chip.lanes and not general else 0
    views = [buffer for buffer in buffers if buffer.base in tensors and buffer.strides]
    tables = _tables(program) if width else set()
    in_vectors = [tensor for tensor in (*tensors, *views) if tensor.storage not in tables]
    multiples = _row_multiples(in_vectors, set(program.sizes), width) if width else {}
    for size, multiple in () if general else _promised_multiples(program):
        multiples[size] = math.lcm(multiples.get(size, 1), multiple)
    shapes = ir.vars_in([tensor.shape for tensor in (*tensors, *views)])
    positive = [] if general else [size for size in program.sizes if size in shapes]
    conditions = [size > 0 for size in positive] + [ir.equal(size % n, 0) for size, n in multiples.items()]

    compact = set()
    limits: dict[ir.Var, int] = {}
    for tensor in (*tensors, *program.workspaces):
        fits = last_offset(tensor) < _OFFSET_LIMIT
        if fits is ir.TRUE or not (general or fits is ir.FALSE or ir.vars_in(fits) - set(program.sizes)):
            compact.add(tensor)
            conditions += [] if fits is ir.TRUE else [fits]
            for size, limit in _implied_limits(tensor, positive).items():
                limits[size] = min(limit, limits.get(size, limit))
    conditions += [size <= _OFFSET_LIMIT for size in positive if size not in limits and size.dtype == ir.INT32]

    prover = Prover()
    for size in program.sizes:
        low, multiple = int(size in positive), multiples.get(size, 1)
        prover.learn_value(size, low, multiple=multiple)
        if size in positive and (size in limits or size.dtype == ir.INT32):
            prover.learn_range(size, low, limits.get(size, _OFFSET_LIMIT), multiple)
    if not general:
        conditions += _sizes_do_not_wrap(program, prover)
    conditions += _promises(program, shapes & set(program.sizes))
    aligned = tuple((tensor, width) for tensor in tensors if width and tensor not in tables)
    return prover, Guards(aligned, tuple(dict.fromkeys(conditions))), frozenset(compact)


def _tables(program: ir.Program) -> set[ir.Buffer]:
    """The indices that a kernel of products reads singly. A page table of odd width should cost it nothing."""
    body = tuple(stmt for launch in program.launches for stmt in launch.body)
    if not dataflow.contains(body, ir.Gemm):
        return set()
    statements = list(ir.walk(body))
    tables = {load.buffer.storage for load in ir.loads_in(*statements) if load.dtype in (ir.INT32, ir.INT64)}
    tables -= {*ir.writes(body), *(region.buffer.storage for stmt in statements for region, _ in stmt.operands())}
    tables -= {part.buffer.storage for part in ir.parts(*statements) if isinstance(part, ir.Address)}
    for loop in statements:
        if isinstance(loop, ir.Parallel | ir.For) and not dataflow.contains(loop.body, ir.Gemm | ir.Copy):
            along = dataflow.tainted(loop.body, ir.bound_by(loop)[-1:])
            loads = (load for load in ir.loads_in(*ir.walk(loop.body)) if load.buffer.storage in tables)
            tables -= {load.buffer.storage for load in loads if dataflow.depends_on(load.indices[-1:], along)}
    return tables


def _promised_multiples(program: ir.Program) -> Iterator[tuple[ir.Var, int]]:
    """Those of `T.assume(size % n == 0)`. A call that breaks the promise takes the general variant."""
    for stmt in ir.walk(stmt for launch in program.launches for stmt in launch.body):
        if isinstance(stmt, ir.Call) and stmt.operation == ir.operations.ASSUME and isinstance(stmt.args[0], ir.Expr):
            for term in dataflow.conjuncts(stmt.args[0]):
                match term:
                    case ir.Op("eq", (ir.Op("floormod", (ir.Var() as size, ir.Const(multiple))), ir.Const(0))):
                        if size in program.sizes and multiple > 1:
                            yield size, int(multiple)


def _promises(program: ir.Program, sizes: Set[ir.Expr]) -> Iterator[ir.Expr]:
    """What the author assumes of sizes before any branch. Even the general variant tests it, if a block would run."""
    for launch in program.launches:
        is_empty = ir.negate(ir.all_of(extent > 0 for extent in launch.grid))
        named: dict[ir.Var, ir.Expr] = {}
        for stmt in itertools.takewhile(lambda stmt: not dataflow.contains([stmt], ir.Jump), launch.body):
            match stmt:
                case ir.Let(var, value) if ir.vars_in(value) <= {*sizes, *named}:
                    named[var] = ir.substitute(value, named)
                case ir.Call(ir.operations.ASSUME, (ir.Expr() as promise,)):
                    for term in dataflow.conjuncts(ir.substitute(promise, named)):
                        test = ir.apply("or", term, is_empty)
                        if all(_is_arithmetic_on(part, sizes) for part in ir.parts(test)):
                            yield test


def _is_arithmetic_on(part: object, sizes: Set[ir.Expr]) -> bool:
    if isinstance(part, ir.Op) and part.op in DIVISIONS:
        return bool(ir.as_int(part.args[1]))  # Unlike a kernel, the host cannot divide by zero.
    if isinstance(part, ir.Op):
        return part.op in _TESTED or (part.op == "cast" and part.dtype in (ir.INT32, ir.INT64))
    return part in sizes or (isinstance(part, ir.Const) and not part.dtype.is_float)


def _implied_limits(tensor: ir.Buffer, positive: list[ir.Var]) -> dict[ir.Var, int]:
    """How large each size in the shape of a compact tensor can be."""
    sizes = [extent for extent in tensor.shape if isinstance(extent, ir.Var) and extent in positive]
    others = [ir.as_int(extent) or 0 for extent in tensor.shape if extent not in sizes]
    if tensor.strides or 0 in others:
        return {}
    return dict.fromkeys(sizes, max(_OFFSET_LIMIT // math.prod(others), 1))


def _sizes_do_not_wrap(program: ir.Program, prover: Prover) -> list[ir.Expr]:
    """Has the launch test the sums and products of sizes in shapes and grids, where ranges cannot vouch for them."""
    tests: list[ir.Expr] = []

    def vouch(value: ir.Expr) -> None:
        is_arithmetic = isinstance(value, ir.Op) and value.op in ("add", "mul") and value.dtype == ir.INT32
        if is_arithmetic and isinstance(value, ir.Op) and ir.vars_in(value) <= set(program.sizes):
            operands = [prover.ranges.of(arg) for arg in value.args]
            if prover.ranges.wraps(value) and not ir.loads_in(value) and all(each.low >= 0 for each in operands):
                tests.append(value <= _OFFSET_LIMIT)
                prover.learn_range(value, 0, _OFFSET_LIMIT)

    for launch in program.launches:
        tensors = (buffer for buffer in ir.buffers_in(launch.body) if buffer.memory == ir.GLOBAL)
        ir.rewrite((launch.grid, *(tensor.shape for tensor in tensors)), expr=vouch)
    return tests


def _row_multiples(tensors: list[ir.Buffer], sizes: set[ir.Var], width: int) -> dict[ir.Var, int]:
    """What must divide dynamic sizes for every row of every tensor to start on `width` bytes."""
    multiples: dict[ir.Var, int] = {}
    for tensor in tensors:
        elements = max(1, width * 8 // tensor.dtype.bits)
        pitches = tensor.strides[:-1] if tensor.strides else tensor.shape[1:][-1:]
        for pitch in pitches:
            if isinstance(pitch, ir.Var) and pitch in sizes:
                multiples[pitch] = math.lcm(multiples.get(pitch, 1), elements)
    return multiples
