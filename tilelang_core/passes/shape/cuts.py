"""One way to cut a sum's work among blocks, and the launches that it gives."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.passes.shape import recut, split
from tilelang_core.passes.shape.sums import Sum
from tilelang_core.passes.shape.tail import WHOLE_GRID, Tail
from tilelang_core.prover import Prover


@dataclass(frozen=True)
class Cut:
    rows: int
    columns: int
    depth: int
    threads: int
    stages: int
    swapped: bool = False
    """The gemms compute the transpose."""
    paired: int | None = None
    """If set, blocks that are neighbours along this dimension of the tile run in pairs, and share their loads."""
    parts: int = 1
    """How many blocks share each tile's sum."""
    in_cluster: bool = False
    """They meet in a cluster, and not in a second launch."""
    one_round: bool = False
    """All blocks run at once, so the result may be staged where the operands were."""
    tail: Tail = WHOLE_GRID
    """Only these blocks' sums are shared."""

    @staticmethod
    def as_written(found: Sum) -> Cut:
        rows, columns = found.totals[0].dims
        return Cut(rows, columns, found.gemms[0].sizes[2], found.launch.threads, found.loop.stages)


def prepared(prover: Prover, found: Sum, cut: Cut | None = None) -> Sum:
    """With the cut's threads and stages, and with the totals cleared ahead of the loop rather than by a gemm."""
    cut = cut or Cut.as_written(found)
    adding: dict[ir.Stmt, ir.Stmt] = {
        gemm: dataclasses.replace(gemm, clear=ir.FALSE) for gemm in found.gemms if gemm.c.buffer in found.totals
    }
    loop = dataclasses.replace(ir.replace_statements(found.loop, adding), stages=cut.stages)
    fills = ir.located([ir.Fill(ir.Region.whole(total), ir.Const(0, total.dtype)) for total in found.totals], loop)
    body = recut.without_dead_writes(found.with_tail(*fills, loop, *found.after))
    return recut.again(prover, dataclasses.replace(found.launch, body=body, thread_shape=(cut.threads, 1, 1)))


def launches(prover: Prover, found: Sum, cut: Cut) -> list[ir.Launch]:
    written = Cut.as_written(found)
    found = prepared(prover, found, cut)

    if cut.depth != written.depth and (axis := found.depth_axis(prover)):
        found = recut.again(prover, recut.along_depth(found, axis, cut.depth))
    order = None
    for dim, (size, old) in enumerate(((cut.rows, written.rows), (cut.columns, written.columns))):
        if (size != old or dim == cut.paired) and (axis := found.grid_axis(prover, dim)):
            if dim == cut.paired:
                order = ir.BlockOrder(8, "row" if axis.counter is found.launch.blocks[1] else "column", pairs=True)
            found = recut.again(prover, recut.along_grid(found.launch, axis, size, 2 if dim == cut.paired else 1))

    found = dataclasses.replace(found, launch=dataclasses.replace(found.launch, order=order or found.launch.order))
    rest: list[ir.Launch] = []
    if cut.parts == 1:
        meeting = ir.located([ir.Barrier()], found.loop) if cut.one_round else ()
        first = dataclasses.replace(found.launch, body=found.with_tail(found.loop, *meeting, *found.after))
    elif cut.in_cluster:
        first = split.in_cluster(prover, found, cut.parts, cut.tail)
    else:
        first, *rest = split.in_two_launches(prover, found, ir.as_expr(cut.parts), cut.tail)
    summing = [dataclasses.replace(first, one_round=cut.one_round)]
    if cut.tail.first is not ir.ZERO:
        summing.insert(0, cut.tail.head_of(found.launch))
    summing = [recut.swapped(launch) if cut.swapped else launch for launch in summing]
    return [recut.renewed(prover, launch) for launch in (*summing, *rest)]
