"""Parts a grid into the blocks that fill whole rounds of the chip's cores, and the few that are left.

Those few would leave most cores idle for a round, so their sums are split. With 6 cores, 7 by 2 tiles run as:

    0 0 0 1 1 1 | t        0, 1: the head's two rounds, in which a block sums a whole tile
    0 0 0 1 1 1 | t        t: the tail, in which three blocks share each tile
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from tilelang_core import ir

MOST_ROUNDS = 12
"""After more, an idle round costs too little."""


@dataclass(frozen=True)
class Tail:
    dim: int = 0
    """The dimension of the grid that is cut."""
    first: ir.Expr = ir.ZERO
    """The blocks before this one belong to the head."""

    @staticmethod
    def of(grid: tuple[ir.Expr, ...], cores: int) -> Tail:
        # Along the longest dimension, the cut comes nearest to the end of a round.
        dim = max(reversed(range(len(grid))), key=lambda dim: ir.as_int(grid[dim]) or math.inf)
        # The limits keep products from overflowing. A grid that reaches one has a tail of more tiles than cores.
        line = ir.product([_between(extent, 1, cores + 1) for extent in (*grid[:dim], *grid[dim + 1 :])])
        rounds = ir.minimum(_between(grid[dim], 0, MOST_ROUNDS * cores) * ir.minimum(line, cores) // cores, MOST_ROUNDS)
        return Tail(dim, rounds * cores // line)

    def grid(self, whole: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(extent - self.first if dim == self.dim else extent for dim, extent in enumerate(whole))

    def head_of(self, launch: ir.Launch) -> ir.Launch:
        grid = (ir.minimum(extent, self.first) if dim == self.dim else extent for dim, extent in enumerate(launch.grid))
        return dataclasses.replace(launch, grid=tuple(grid))

    def only(self, launch: ir.Launch) -> ir.Launch:
        """The launch without the head's blocks."""
        if self.first is ir.ZERO:
            return launch
        own = launch.blocks[self.dim]
        block = ir.Var(own.name)
        return dataclasses.replace(
            launch,
            grid=self.grid(launch.grid),
            blocks=tuple(block if each is own else each for each in launch.blocks),
            body=(ir.Let(own, block + self.first, below=launch.grid[self.dim]), *launch.body),
            order=None,
        )


WHOLE_GRID = Tail()


def _between(value: ir.Expr, least: int, most: int) -> ir.Expr:
    return ir.minimum(ir.binary("max", value, least), most)
