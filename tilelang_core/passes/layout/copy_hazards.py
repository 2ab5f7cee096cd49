"""Whether a kernel may come back to a part of a tensor while an asynchronous store to it is still under way.

Nothing waits for such a store to land, so a copy can be one only if the answer is no. The exception is a loop whose
iterations cannot be told apart, such as a block's own loop over tiles: each then waits for the stores of the last.
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.passes.context import Context

_MOST_COMPARED = 16
"""Each pair of stores to one tensor takes a proof."""


class StoreHazards:
    def __init__(self, ctx: Context, body: ir.Block) -> None:
        self.ctx = ctx
        self.paths = {stmt: path for stmt, path in dataflow.paths(body) if isinstance(stmt, ir.Copy)}
        self.body = body
        self.uses = dataflow.use_counts(body)

    def may_come_back(self, copy: ir.Copy, team: Threads) -> bool:
        if copy.adds:
            return not self._is_only_added_to(copy.dst.buffer.storage)
        if self._others_may_meet(copy):
            return True
        block, _ = self.paths[copy][-1]
        can_wait = team == self.ctx.everyone and all(other in block for other in self.stores_beside(copy))
        return not can_wait and self._iterations_may_meet(copy)

    def must_wait_for_last_iteration(self, copy: ir.Copy) -> bool:
        """Whether this asynchronous copy is the first of some stores that may meet those of an earlier iteration."""
        if copy.dst.buffer.memory != ir.GLOBAL or copy.adds or self.ctx.launch.by_hand:
            return False
        return copy is self.stores_beside(copy)[0] and any(map(self._iterations_may_meet, self.stores_beside(copy)))

    def _is_only_added_to(self, tensor: ir.Buffer) -> bool:
        """Additions may land in any order, unless a release is to vouch for them."""
        for stmt in ir.walk(self.body):
            if isinstance(stmt, ir.Atomic) and stmt.order not in ("relaxed", "acquire"):
                return False
            uses = sum(access.region.buffer.storage is tensor for access in ir.own_accesses(stmt))
            match stmt:
                case ir.Copy(dst=ir.Region(target), adds=True) | ir.Atomic("add", target, result=None, order="relaxed"):
                    uses -= 2 * (target.storage is tensor)
            if uses:
                return False
        return True

    def stores_beside(self, copy: ir.Copy) -> list[ir.Copy]:
        """All copies to the same tensor, this one included."""
        return [other for other in self.paths if other.dst.buffer is copy.dst.buffer]

    def _others_may_meet(self, copy: ir.Copy) -> bool:
        """False if all other uses of the tensor are copies to other parts of it, or never run together with this."""
        tensor = copy.dst.buffer.storage
        if self.uses[tensor] == 1:
            return False
        excluded = self._in_other_branches(copy)
        excluded_uses = dataflow.use_counts(excluded)[tensor]
        excluded_statements = set(ir.walk(excluded))
        others = [other for other in self.stores_beside(copy) if other is not copy and other not in excluded_statements]
        if 1 + len(others) + excluded_uses != self.uses[tensor] or len(others) >= _MOST_COMPARED:
            return True
        return not all(self._are_disjoint(copy.dst, other.dst) for other in others)

    def _in_other_branches(self, copy: ir.Copy) -> list[ir.Stmt]:
        """The arms that exclude this copy. Within a loop, another iteration could take the other arm."""
        path = self.paths[copy]
        found: list[ir.Stmt] = []
        for outer, (taken, _) in zip(dataflow.enclosing(path), path[1:], strict=True):
            if not isinstance(outer, ir.If):
                break
            found += outer.otherwise if taken is outer.then else outer.then
        return found

    def _iterations_may_meet(self, copy: ir.Copy) -> bool:
        """Whether a later iteration of the loops around a copy may store to the same place."""
        loops = [outer for outer in dataflow.enclosing(self.paths[copy]) if isinstance(outer, dataflow.Loop)]
        if not loops:
            return False
        # Only a place that follows from the counter of a single loop can be compared with itself.
        loop = loops[0]
        if len(loops) > 1 or not isinstance(loop, ir.For) or ir.vars_in(copy.dst) & dataflow.bound_in(loop.body):
            return True
        later = {loop.var: loop.var + 1 + self.ctx.index("gap", loop.extent)}
        later_places = (ir.substitute(other.dst, later) for other in self.stores_beside(copy))
        return not all(self._are_disjoint(copy.dst, place) for place in later_places)

    def _are_disjoint(self, one: ir.Region, other: ir.Region) -> bool:
        if ir.loads_in(one.origin, other.origin):
            return False
        proves = self.ctx.prover.proves
        for start, size, other_start, other_size in zip(
            one.origin, one.extents, other.origin, other.extents, strict=True
        ):
            if proves(start + size <= other_start) or proves(other_start + other_size <= start):
                return True
        return False
