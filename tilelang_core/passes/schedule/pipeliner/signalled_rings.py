"""Gives rings to the tiles that signalled engines load. Such an engine runs ahead by itself, so no statement moves.

for k in range(n), 3 stages:           for k in range(n):
    copy(A[k], a)               ->         copy(A[k], a)     # a has 3 versions
    gemm(a, b, c)                          gemm(a, b, c)
                                           advance(stage)
"""

from __future__ import annotations

from collections import defaultdict

from tilelang_core import ir
from tilelang_core.analysis import engines
from tilelang_core.passes.common import software_pipeline, versions
from tilelang_core.passes.context import Context


def announce(ctx: Context, loop: ir.For, tiles: list[ir.Buffer], ring: ir.Ring) -> None:
    names = ", ".join(tile.name for tile in tiles)
    ctx.remark("schedule.loaded_ahead", f"{names}: loaded ahead into {ring.slots} stages", loop.span, count=ring.slots)


class SignalledRings:
    """Gives each block of statements one ring for the tiles that are loaded in it. It advances as the block ends.

    A producer runs ahead into later loops, so a ring's bytes are never free for other uses. Loops that follow one
    another and load alike therefore go on round the same ring.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.made: dict[object, dict[ir.Ring, list[ir.Buffer]]] = defaultdict(dict)
        """The rings so far, each with its buffers, by their number of slots and the form of their tiles."""

    def add_to(self, loop: ir.For, tiles: list[ir.Buffer]) -> ir.For:
        """`tiles` are those that may have a version for each iteration."""
        busy = {stmt.ring for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Advance)}
        slots = software_pipeline.stages_of(self.ctx, loop)

        def visit(block: ir.Block) -> ir.Block:
            loaders = self._loaders(block, tiles)
            if loaders:
                ring, storage = self._ring_for(block, loaders, slots, busy)
                busy.add(ring)
                announce(self.ctx, loop, list(loaders), ring)
                block = (*ir.substitute(block, dict(zip(loaders, storage, strict=True))), ir.Advance(ring))
            return tuple(ir.map_blocks(stmt, visit) if isinstance(stmt, ir.If) else stmt for stmt in block)

        return ir.map_blocks(loop, visit)

    def _loaders(self, block: ir.Block, tiles: list[ir.Buffer]) -> dict[ir.Buffer, list[str]]:
        """The on-chip tiles that the block's own signalled copies fill, each with the engines of those copies."""
        loaders: dict[ir.Buffer, list[str]] = defaultdict(list)
        for stmt in block:
            if isinstance(stmt, ir.Copy) and self.ctx.chip.engine(stmt.engine).completion == "signalled":
                tile = stmt.dst.buffer
                if tile in tiles and tile.memory != ir.GLOBAL:
                    loaders[tile].append(stmt.engine)
        return loaders

    def _ring_for(
        self, block: ir.Block, loaders: dict[ir.Buffer, list[str]], slots: int, busy: set[ir.Ring]
    ) -> tuple[ir.Ring, list[ir.Buffer]]:
        """A ring that is not `busy`, and its buffer for each tile."""
        forms = tuple((tuple(names), tile.shape, tile.dtype, tile.layout) for tile, names in loaders.items())
        # Loops that share a ring share its channels, so their tiles must go on to the same agent.
        users = engines.users(block)
        uses = (stmt for tile in loaders for stmt, _ in users[tile] if stmt.engine not in loaders[tile])
        readers = frozenset(engines.agent_of(self.ctx, stmt.engine) for stmt in uses)
        alike = self.made[forms, slots, readers] if self.ctx.chip.lanes and len(readers) == 1 else {}
        for ring, storage in alike.items():
            if ring not in busy:
                return ring, storage
        ring = ir.Ring("stage", slots)
        alike[ring] = [versions.versioned(tile, ring) for tile in loaders]
        return ring, alike[ring]
