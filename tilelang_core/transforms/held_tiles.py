"""Fits to a chip the accumulators that an author keeps outside registers, and the products into them.

Needs a traced program, in which such a tile is a shared one that is marked `held`. It moves to the memory of the chip's
matrix engine, if there is one and all of the kernel's uses suit it. Otherwise threads do each product at once:

    gemm(a, b, c, deferred)           gemm(a, b, c, deferred)               copy(c, sum); gemm(a, b, sum)
    signal(done, leaders)      ->     if thread == 0:                or     copy(sum, c); team_barrier()
                                          signal(done, after=engine)        if thread == 0: signal(done)
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from tilelang_core import ir
from tilelang_core.analysis.uniformity import Uniformity
from tilelang_core.errors import KernelError, UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.plugin.chip import Chip, MatrixInstruction

_WARP = 32


def bind(launch: ir.Launch, chip: Chip | None) -> ir.Launch:
    tiles = [buffer for buffer in ir.buffers_in(launch.body) if buffer.held_by_engine] if launch.by_hand else []
    if not tiles and not any(isinstance(stmt, ir.Signal) and stmt.leaders for stmt in ir.walk(launch.body)):
        return launch
    rows = [row for row in chip.matrix_instructions if row.c.layout is None] if chip and chip.lanes else []
    widened = _with_a_byte_for_each_float4(launch.body) if rows else launch.body
    moved = _moved(widened, tiles, chip, rows) if chip and rows else {}
    launch = dataclasses.replace(launch, body=widened) if moved else launch
    _check_pairs(launch, chip, is_native=bool(moved))
    leaders = _Leaders(launch)

    def fit(stmt: ir.Stmt) -> ir.Block | None:
        match stmt:
            case ir.Signal(leaders=run) if run:
                signal = dataclasses.replace(stmt, leaders=0, after=rows[0].engine if moved else "")
                meeting = (ir.TeamBarrier(),) if moved and leaders.may_outrun(stmt) else ()
                return *meeting, *ir.when(leaders.of(stmt, run), [signal])
            case ir.Gemm() if stmt.c.buffer in moved:
                product = dataclasses.replace(stmt, deferred=True)
                leads = leaders.of(stmt, launch.threads)
                return (product,) if stmt.deferred else (product, *_finish(rows[0].engine, leads, chip))
            case ir.Gemm(paired=False) if stmt.c.buffer.storage.held_by_engine:
                return _by_threads(stmt)
            case ir.Call(explicit.HOLD_SCALES) if moved:
                return ir.when(leaders.of(stmt, launch.threads), [dataclasses.replace(stmt, engine=rows[0].engine)])
            case ir.Call(explicit.HOLD_SCALES, (ir.Address() as cells, ir.Address() as words, ir.FALSE)):
                return _scales_by_threads(cells, words)
            case ir.Copy(src, dst) if chip and (src.buffer in moved or dst.buffer in moved):
                return _through_registers(stmt, moved, chip)
        return None

    return dataclasses.replace(launch, body=ir.substitute(ir.rewrite(launch.body, stmt=fit), moved))


def _check_pairs(launch: ir.Launch, chip: Chip | None, is_native: bool) -> None:
    products = [s for s in ir.walk(launch.body) if isinstance(s, ir.Gemm) and s.c.buffer.storage.held_by_engine]
    is_paired: dict[ir.Stmt, bool] = {gemm: gemm.paired for gemm in products}
    calls = (stmt for stmt in ir.walk(launch.body) if isinstance(stmt, ir.Call))
    is_paired |= {call: call.args[-1] is ir.TRUE for call in calls if explicit.holds_scales(call)}
    paired = next(filter(is_paired.get, is_paired), None)
    if paired is None:
        return
    if launch.cluster != 2 or not all(is_paired.values()):
        cause = "Blocks multiply in pairs only in clusters of two, and then in all products that are outside registers."
        raise KernelError(cause, paired.span, "Pass cluster_dims=2, and pair every such product and copy of scales.")
    if chip and not is_native:
        cause = f"{chip.name} cannot do this product with a pair of blocks."
        raise UnsupportedError(cause, paired.span, "Give each block all of B, or use T.gemm.")


def _with_a_byte_for_each_float4(body: ir.Block) -> ir.Block:
    """Scales that are held go with operands of one byte, so a float4 tile that is only loaded becomes a float8 one."""
    gemms = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm) and stmt.scalings and stmt.scalings[0].held]
    tiles = {side.buffer for gemm in gemms for side in (gemm.a, gemm.b) if side.buffer.dtype == ir.FLOAT4_E2M1}
    for stmt in ir.walk(body):
        is_load = isinstance(stmt, ir.Copy | explicit.Transfer) and stmt.src.buffer.dtype == ir.FLOAT4_E2M1
        for region, writes in ir.own_accesses(stmt):
            if region.buffer.base or not (stmt in gemms or (is_load and writes)):
                tiles -= {region.buffer, region.buffer.storage}
    return ir.substitute(body, {tile: dataclasses.replace(tile, dtype=ir.FLOAT8_E4M3) for tile in tiles})


def _moved(
    body: ir.Block, tiles: list[ir.Buffer], chip: Chip, rows: list[MatrixInstruction]
) -> dict[ir.Buffer, ir.Buffer]:
    """Each tile as it is in the engine's memory, or none if any cannot be there."""
    memory = chip.memory(rows[0].c.memories[0])
    assert memory and memory.arrange
    for stmt in ir.walk(body):
        used = [region for region, _ in ir.own_accesses(stmt) if region.buffer.storage.held_by_engine]
        if any(region.buffer.base or not ir.is_constant((*region.extents, *region.buffer.shape)) for region in used):
            return {}
        if isinstance(stmt, ir.Gemm) and used:
            types = (stmt.a.buffer.dtype, stmt.b.buffer.dtype, stmt.c.buffer.dtype)
            is_known = any((row.a.dtype, row.b.dtype, row.c.dtype) == types for row in rows)
            if not is_known or stmt.c not in used or stmt.b in used or stmt.a.buffer.memory != ir.SHARED:
                return {}
            if stmt.scalings and not stmt.scalings[0].held:
                return {}
        elif used and not isinstance(stmt, ir.Copy) and not explicit.holds_scales(stmt):
            return {}
    layouts = {tile: memory.arrange(tile) for tile in tiles}
    if not all(layouts.values()):
        return {}
    return {tile: dataclasses.replace(tile, memory=memory.name, layout=layouts[tile]) for tile in tiles}


class _Leaders:
    def __init__(self, launch: ir.Launch) -> None:
        self.launch = launch
        self.uniformity = Uniformity(launch, launch.body, hopeful=True)

    def may_outrun(self, signal: ir.Signal) -> bool:
        """Whether the leader could end a phase before the other warps of its team have seen the last one."""
        present = self.uniformity.present(signal)
        waits = (each for each in ir.walk(self.launch.body) if isinstance(each, ir.Await))
        by_team = (each.channel for each in waits if np.array_equal(self.uniformity.present(each), present))
        is_first = signal.rank in (None, ir.ZERO)
        return (
            is_first and present.sum() > _WARP and signal.leaders >= self.launch.threads and signal.channel in by_team
        )

    def of(self, stmt: ir.Stmt, run: int) -> ir.Expr:
        """Holds in the first thread that reaches the statement, of each aligned run of so many."""
        uniformity = self.uniformity
        present = np.flatnonzero(uniformity.present(stmt))
        runs = np.arange(self.launch.threads) // run
        numbers, firsts = np.unique(runs[present], return_index=True)
        for number in numbers:
            if not uniformity.is_one_group(uniformity.control(stmt), uniformity.present(stmt) & (runs == number)):
                cause = "One thread does this for the others, but which of them reach it is decided at run time."
                raise KernelError(cause, stmt.span, "Select the threads with constants, as in `if tx < 32:`.")
        holds: ir.Expr = ir.FALSE
        for leader in present[firsts].tolist():
            holds = ir.apply("or", holds, ir.equal(self.launch.thread, leader))
        return holds


def _by_threads(gemm: ir.Gemm) -> ir.Block:
    """The author has ordered only the thread that would issue it: before the product, and after it."""
    tile = gemm.c.buffer
    total = ir.Region.whole(ir.Buffer(f"{tile.name}_sum", gemm.c.extents[-2:], tile.dtype, ir.FRAGMENT))
    old = ir.when(ir.negate(gemm.clear), [ir.Copy(gemm.c, total)])
    product = dataclasses.replace(gemm, c=total, deferred=False)
    return ir.TeamBarrier(), *old, product, ir.Copy(total, gemm.c), ir.TeamBarrier()


def _scales_by_threads(cells: ir.Address, words: ir.Address) -> ir.Block:
    row, column = ir.Var("i"), ir.Var("j")
    *outer, first = words.indices
    word = ir.cast(words.buffer[(*outer, first + row % _WARP * 4 + column)], cells.buffer.dtype)
    store = ir.Store(cells.buffer, (row, cells.indices[1] + column), word)
    return ir.TeamBarrier(), ir.Parallel((row, column), ir.as_exprs((4 * _WARP, 4)), (store,)), ir.TeamBarrier()


def _finish(engine: str, leads: ir.Expr, chip: Chip | None) -> ir.Block:
    """The leader waits for its products on a channel of their own, and the rest of its team for the leader."""
    assert chip and chip.signals.memory
    state = ir.Buffer("product_done", (ir.ONE,), ir.UINT64, chip.signals.memory, holds_signals=True)
    channel = ir.Channel("", ir.Ring("slots", 1), "", "", 1, state=state, counts=(1,))
    phase = ir.Buffer("product_phase", (), ir.INT32, ir.LOCAL)
    waits = ir.Signal(channel, after=engine), ir.Await(channel, phase=phase[()]), ir.Store(phase, (), phase[()] ^ 1)
    return ir.Open((channel,)), *ir.when(leads, waits), ir.TeamBarrier()


def _through_registers(copy: ir.Copy, moved: dict[ir.Buffer, ir.Buffer], chip: Chip) -> ir.Block:
    """The chip's instructions move one matrix at a time, and only to registers and from them."""
    src, dst = copy.src, copy.dst
    if len(src.shape) > 2:
        points = itertools.product(*map(range, ir.as_ints(src.shape[:-2])))
        parts = (ir.Copy(_matrix(src, point), _matrix(dst, point)) for point in points)
        return tuple(stmt for part in parts for stmt in _through_registers(part, moved, chip))
    if ir.FRAGMENT not in (src.buffer.memory, dst.buffer.memory):
        dtype = (src if src.buffer in moved else dst).buffer.dtype
        passing = ir.Region.whole(ir.Buffer("passing", src.shape, dtype, ir.FRAGMENT))
        halves = ir.Copy(src, passing), ir.Copy(passing, dst)
        return tuple(stmt for half in halves for stmt in _through_registers(half, moved, chip))
    ends = tuple(moved.get(end.buffer, end.buffer).memory for end in (src, dst))
    mover = next((each for each in chip.copy_instructions if (each.source, each.destination) == ends), None)
    return (dataclasses.replace(copy, instruction=mover.name, engine=mover.engine) if mover else copy,)


def _matrix(region: ir.Region, point: tuple[int, ...]) -> ir.Region:
    """One of a stack."""
    extents = (ir.ONE if axis in region.axes[:-2] else extent for axis, extent in enumerate(region.extents))
    return ir.Region(region.buffer, region.at(ir.as_exprs([*point, 0, 0])), tuple(extents))
