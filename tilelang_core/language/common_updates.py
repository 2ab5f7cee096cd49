"""Does a tile atomic from a local array once, where all threads have the same array and name the same tile.

Such an array stands for a tile of the block. Where threads differ, each still adds its own.

    for i in vectorized(4): atomic_add(Y[i], own[i])      ->      parallel(i): atomic_add(Y[i], own[i])
"""

from __future__ import annotations

import dataclasses
from collections.abc import Set

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.uniformity import Uniformity


def done_once(launch: ir.Launch, counters: Set[ir.Var]) -> ir.Launch:
    """`counters` are those of the loops that such atomics were traced as."""
    uniformity = Uniformity(launch, launch.body)
    # A thread's share of a count is its own, even at the sizes where all shares are equal.
    own = dataflow.tainted(launch.body, [launch.thread])
    changes: dict[ir.Stmt, ir.Stmt] = {}
    inner: set[ir.Stmt] = set()
    for loop in ir.walk(launch.body):
        if not isinstance(loop, ir.For) or loop.var not in counters or loop in inner:
            continue
        inner.update(ir.walk(loop.body))
        nest = [stmt for stmt in ir.walk([loop]) if isinstance(stmt, ir.For)]
        work = nest[-1].body
        present = uniformity.present(loop)
        is_common = all(
            uniformity.agrees(stmt, stmt) and not dataflow.depends_on(stmt, own) for stmt in ir.walk([loop])
        )
        if is_common and present.all() and uniformity.is_reached_together(loop, present):
            indices, extents = zip(*((each.var, each.extent) for each in nest), strict=True)
            changes[loop] = ir.Parallel(indices, extents, work, span=loop.span)
    return dataclasses.replace(launch, body=ir.rewrite(launch.body, stmt=changes.get))
