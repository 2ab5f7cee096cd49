"""Keeps accumulators in the memory of an engine that does not multiply into registers.

The author's fragment and the engine's tile take turns at holding the value. It is copied only where the other side
comes to use it, and in a loop that both use it waits with the last of them:

    fill(c, 0)                          fill(c, 0)
    for k in serial(n):                 copy(c, c_held)
        scale(c)                        for k in serial(n):
        gemm(a, b, c)          ->           copy(c_held, c); scale(c); copy(c, c_held)
    copy(c, C)                              gemm(a, b, c_held)
                                        copy(c_held, c); copy(c, C)

Such an engine has a role of its own, so that it runs beside the threads. `signals.py` hands the tile to and fro.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from tilelang_core import ir
from tilelang_core.analysis import buffer_sizes, dataflow, matrix_tiling
from tilelang_core.passes.common import arrangement, producers
from tilelang_core.passes.context import Context
from tilelang_core.passes.place import memories
from tilelang_core.plugin.chip import MatrixInstruction

_ADDED_WARPS = 2
"""One loads, and one issues the products."""


def is_held(instruction: MatrixInstruction) -> bool:
    """Whether a chip with lanes keeps the instruction's accumulator outside the threads' registers."""
    return instruction.c.layout is None


class HeldTiles:
    """Decides which gemms of a body get such an instruction, and gives their accumulators tiles."""

    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        self.body = body
        self.paths = {stmt: path for stmt, path in dataflow.paths(body) if isinstance(stmt, ir.Gemm)}
        self.tiles: dict[ir.Buffer, tuple[ir.Buffer, str]] = {}
        """For each fragment: its tile, and the instruction that updates that."""
        self.taken: set[ir.Buffer] = set()
        """The tiles so far, with those of operands."""
        for tile in ir.buffers_in(body) if ctx.launch.by_hand else ():
            if tile.held_by_engine and tile.memory == ir.SHARED:
                text = f"{tile.name} is in shared memory: {ctx.chip.name} has no other that suits the kernel's uses"
                ctx.remark("conversion.kept_in_shared", text, tile.span, buffers=(tile.name,))

    def claim(self, written: ir.Gemm, gemm: ir.Gemm, instruction: MatrixInstruction) -> str | None:
        """Makes room for `gemm`, which is `written` with its inputs moved. Returns the reason if there is none."""
        ctx = self.ctx
        fragment = gemm.c.buffer
        if reason := producers.why_none(ctx, self.body, _ADDED_WARPS) or self._why_not_issued(written):
            return reason
        if fragment.memory != ir.FRAGMENT or fragment.base or len(fragment.shape) != 2 or not gemm.c.is_whole:
            return "its accumulator must be a whole fragment of two dimensions"

        memory = instruction.c.memories[0]
        fresh = ctx.temporary(f"{fragment.name}_held", fragment.shape, ir.as_dtype(instruction.c.dtype), memory)
        tile, user = self.tiles.get(fragment) or (arrangement.arrange(ctx, fresh), instruction.name)
        if user != instruction.name:
            return f"{user} updates {fragment.name} too, and the engine would not keep the two in order"
        operands = (matrix_tiling.region(gemm, side).buffer for side in matrix_tiling.sides(gemm))
        wanted = self.taken | {tile, *(operand for operand in operands if operand.memory == memory)}
        mover = memories.mover(ctx.chip, memory, ir.FRAGMENT)
        assert mover and mover.registers
        if not all(mover.registers(ctx, ir.Region.whole(each), ctx.launch.threads) for each in wanted):
            return f"{ctx.launch.threads} threads cannot share out its tiles in {memory} memory"
        if sum(ir.as_ints([buffer_sizes.slot_bytes(ctx, each) for each in wanted])) > buffer_sizes.share(ctx, memory):
            return f"{memory} memory has no room for its tiles"
        self.tiles[fragment] = tile, user
        self.taken = wanted
        return None

    def stands_for(self, gemm: ir.Gemm, written: ir.Gemm) -> ir.Gemm:
        """Notes that a gemm has taken the place of one of the body's, and returns it."""
        self.paths[gemm] = self.paths[written]
        return gemm

    def _why_not_issued(self, gemm: ir.Gemm) -> str | None:
        around = dataflow.enclosing(self.paths[gemm])
        if producers.cannot_follow(around):
            return "only some threads reach it, or it is in a loop that may end early"
        steering = (gemm.a.origin, gemm.b.origin, gemm.clear, *around)
        if dataflow.depends_on(steering, producers.unknown_values(self.ctx, self.body)):
            return "where or whether it multiplies depends on values that the kernel computes"
        return None

    def move_in(self, body: ir.Block) -> ir.Block:
        """Points the gemms that have claimed a tile to it, and adds the copies."""
        for fragment, (tile, instruction) in self.tiles.items():
            body = _Residence(self.ctx, fragment, tile, instruction).follow(body, fragment)
        code: list[ir.Stmt] = []
        for stmt, path in dataflow.paths(body) if self.tiles else ():
            if isinstance(stmt, ir.Gemm) and stmt.c.buffer in self.taken:
                code += [stmt, *dataflow.enclosing(path)]
        return ir.replace_buffers(body, producers.replayed(body, code)) if code else body


@dataclasses.dataclass
class _Residence:
    """Follows one accumulator between its fragment and its tile."""

    ctx: Context
    fragment: ir.Buffer
    tile: ir.Buffer
    instruction: str

    def places(self, block: Iterable[ir.Stmt]) -> list[ir.Buffer]:
        """Where each use wants the value, in program order."""
        found = []
        for stmt in ir.walk(block):
            if self.is_product(stmt):
                found.append(self.tile)
            elif any(region.buffer.storage is self.fragment for region, _ in ir.own_accesses(stmt)):
                found.append(self.fragment)
        return found

    def is_product(self, stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Gemm) and stmt.instruction == self.instruction and stmt.c.buffer is self.fragment

    def follow(self, block: ir.Block, home: ir.Buffer) -> ir.Block:
        """The value is at `home` before and after the block."""
        result: list[ir.Stmt] = []
        valid = {home}
        last: ir.Stmt | None = None
        after_last = 0
        for stmt in block:
            places = self.places([stmt])
            if not places:
                result.append(stmt)
                continue
            place, last = places[-1], stmt
            # Even a result that is not needed is fetched, since that is how threads wait for the engine.
            if place not in valid and (place is self.fragment or not self.overwrites(stmt)):
                # The engine gets the value as soon as it can, and the threads as late.
                at = after_last if place is self.tile and after_last else len(result)
                result[at:at] = self.bring(place, stmt)
            changes = len(set(places)) > 1 or self.fragment in ir.writes([stmt])
            valid = {place} if changes else valid | {place}
            result.append(self.placed(stmt, place, is_mixed=len(set(places)) > 1))
            after_last = len(result)
        if last and home not in valid:
            at = after_last if home is self.tile else len(result)
            result[at:at] = self.bring(home, last)
        return tuple(result)

    def placed(self, stmt: ir.Stmt, place: ir.Buffer, is_mixed: bool) -> ir.Stmt:
        if is_mixed:
            return ir.map_blocks(stmt, lambda nested: self.follow(nested, place))

        def redirect(inner: ir.Stmt) -> ir.Stmt | None:
            if isinstance(inner, ir.Gemm) and self.is_product(inner):
                return dataclasses.replace(inner, c=ir.Region.whole(self.tile))
            return None

        return ir.rewrite(stmt, stmt=redirect)

    def overwrites(self, stmt: ir.Stmt) -> bool:
        """Whether the statement gives the tile a value, which owes nothing to the old one."""
        if set(self.places([stmt])) != {self.tile}:
            return False

        def once(loop: ir.Stmt) -> ir.Stmt | None:
            surely_runs = isinstance(loop, ir.For) and self.ctx.prover.bounds(loop.extent)[0] >= 1
            return dataclasses.replace(loop, extent=ir.ONE) if isinstance(loop, ir.For) and surely_runs else None

        return dataflow.needs_old_value([ir.rewrite(stmt, stmt=once)], self.fragment) is False

    def bring(self, place: ir.Buffer, user: ir.Stmt) -> ir.Block:
        source = self.tile if place is self.fragment else self.fragment
        stops = [source, place]
        if self.tile.dtype != self.fragment.dtype:  # The chip's copies convert nothing.
            stops.insert(1, self.ctx.temporary(f"{self.fragment.name}_wide", place.shape, self.tile.dtype, ir.FRAGMENT))
        steps = itertools.pairwise(map(ir.Region.whole, stops))
        return ir.located([memories.copy(self.ctx.chip, *step) for step in steps], user)
