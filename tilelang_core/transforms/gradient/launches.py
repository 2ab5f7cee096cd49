"""The launches that take the gradients of what one launch wrote to those of what it read."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from tilelang_core import ir
from tilelang_core.transforms.gradient import activity, flow, owners, saving, whole_tensors
from tilelang_core.transforms.gradient.arrange import grids
from tilelang_core.transforms.gradient.arrange.indexing import regular
from tilelang_core.transforms.gradient.arrange.piece import Piece
from tilelang_core.transforms.gradient.arrange.pieces import arranged
from tilelang_core.transforms.gradient.emit import emit
from tilelang_core.transforms.gradient.flow import Flow, Loop, Node, Site, Value, Write
from tilelang_core.transforms.gradient.lift import lift
from tilelang_core.transforms.gradient.reverse import Task, reverse
from tilelang_core.transforms.gradient.simplify import simplified
from tilelang_core.transforms.gradient.softmax import with_fixed_maxima
from tilelang_core.transforms.gradient.space import Space
from tilelang_core.transforms.gradient.whole_tensors import seen_as


@dataclasses.dataclass
class Backward:
    program: ir.Program
    launch: ir.Launch
    active: Collection[Value]
    """The tensors and scalars that have a use for a gradient, as they are before the launch."""
    gradients: dict[ir.Buffer, ir.Buffer]
    """Those of the tensors after the launch, which `launches` replaces by those before it. A missing one is zero."""
    scalars: Mapping[ir.Expr, ir.Buffer]
    final: Collection[ir.Buffer]
    """The tensors to whose gradients no earlier launch adds, so that those need not stay wide."""
    deterministic: bool
    saved: Sequence[saving.Saved] = ()
    rearranges: bool = True

    def sweep(self) -> Flow:
        """The reverse sweep, with what it needs of the forward work."""
        self.space = space = Space(self.program, self.launch)
        written = ir.writes(self.launch.body)
        self.seeds = seeds = {tensor: gradient for tensor, gradient in self.gradients.items() if tensor in written}
        nodes = flow.map_effects(lift(space, self.launch), lambda write: [write] * (write.out.storage in seeds))
        self.forward = nodes = regular(space, simplified(nodes))
        activity.refuse_hidden_paths(nodes, activity.active_in(nodes, self.active), self.launch.thread)
        space.settled.update(flow.defined_once(nodes))
        nodes = simplified(with_fixed_maxima(space, nodes))
        active = activity.active_in(nodes, self.active)
        self.owning = owning = owners.Owners(space, nodes, active)

        def seed(write: Write) -> tuple[ir.Expr, ir.Expr]:
            return seen_as(seeds[write.out.storage], write.out)[write.indices], owning.counts(write)

        return _tidy(reverse(nodes, Task(space, active, activity.wild_in(nodes), seed, self.scalars)))

    def launches(self) -> list[ir.Launch]:
        turned = self.sweep()
        space, owning, span = self.space, self.owning, self.launch.span
        whole = Piece(saving.restored(space, turned, self.saved), space.blocks, self.launch.threads)
        pieces = arranged(space, whole, self.forward, self.deterministic) if self.rearranges else [whole]

        result = [each for table in owning.workspaces() for each in whole_tensors.clear(table, span)]
        result += [self.emitted(dataclasses.replace(whole, nodes=each), ()) for each in owning.flows()]
        sites: dict[ir.Buffer, list[tuple[Space, Site]]] = {each: [] for each in self.seeds if each in self.active}
        for piece in pieces:
            for site in _sums(piece):
                sites.setdefault(site.write.out.storage, []).append((space.with_blocks(piece.blocks), site))
        for tensor in self.seeds:
            if tensor in owning.replaced or tensor not in self.active:
                del self.gradients[tensor]

        stored: set[ir.Buffer] = set()
        for tensor, own in sites.items():
            if own and tensor not in self.gradients and owners.are_exclusive(own):
                stored.add(tensor)
                self.gradients[tensor] = out = self.new_gradient(tensor, is_narrow=tensor in self.final)
                result += [] if owners.is_complete(*own[0]) else whole_tensors.clear(out, span)
            elif own or (tensor in owning.tables and tensor in self.gradients):
                result += self.start_sum(tensor, owning.tables.get(tensor))
        for number, piece in enumerate(pieces):
            result += self.launches_of(piece, stored, set().union(*(flow.needs(p.nodes) for p in pieces[number + 1 :])))
        return result

    def launches_of(self, piece: Piece, stored: set[ir.Buffer], passed: set[Value]) -> Iterator[ir.Launch]:
        """One for each set of axes that a block must go along by itself. `passed` is what later pieces read."""
        groups: dict[tuple[ir.Var, ...], set[ir.Buffer]] = {(): set()}
        for tensor in dict.fromkeys(site.write.out.storage for site in _sums(piece)):
            own = [site for site in _sums(piece) if site.write.out.storage is tensor]
            is_ordered = self.deterministic and tensor not in stored
            groups.setdefault(self.shared_axes(piece, own) if is_ordered else (), set()).add(tensor)
        for axes, group in groups.items():
            nodes = self.resolved(piece.nodes, group, stored, () if axes else passed)
            if any(flow.sites(nodes)):
                yield self.emitted(dataclasses.replace(piece, nodes=nodes), axes)

    def new_gradient(self, tensor: ir.Buffer, is_narrow: bool = False) -> ir.Buffer:
        return whole_tensors.dense(f"d{tensor.name}", tensor, tensor.dtype if is_narrow else flow.wide(tensor.dtype))

    def start_sum(self, tensor: ir.Buffer, table: ir.Buffer | None) -> list[ir.Launch]:
        """It starts from the gradient of the elements that the launch leaves alone, or only adds to."""
        later, span = self.gradients.get(tensor), self.launch.span
        self.gradients[tensor] = out = self.new_gradient(tensor)
        if later is None:
            return whole_tensors.clear(out, span)
        if table is None:
            return whole_tensors.copy(later, out, span)
        return whole_tensors.assign(out, lambda d, writer: ir.select(writer > 0, 0, d), later, table, span=span)

    def shared_axes(self, piece: Piece, sites: list[Site]) -> tuple[ir.Var, ...]:
        """The axes of the grid along which blocks may add to one element."""
        (first, *others), view = sites, sites[0].write.out
        # Where blocks share out a loop, one of its iterations belongs to one block.
        turns = {loop.part: loop.var for loop in first.loops if all(loop in site.loops for site in others)}
        blocks = [turns.get(var, var) for var in piece.blocks]
        apart: set[ir.Var] = set()
        if (view.base is None or view.strides is None) and all(site.write.out is view for site in others):
            apart = self.space.determined_by_all([site.write.indices for site in sites], blocks)
            if not others:
                outer = [*blocks, *(loop.var for loop in first.loops if not loop.is_branch)]
                apart |= self.space.determined(first.write.indices, first.write.vars, outer)
        return tuple(var for var in piece.blocks if turns.get(var, var) not in apart)

    def resolved(self, nodes: Flow, tensors: set[ir.Buffer], stored: set[ir.Buffer], passed: Collection[Value]) -> Flow:
        """Sends what is added to `tensors` to their gradients, and drops what is added to others."""

        def resolve(write: Write) -> Iterator[Node]:
            tensor = write.out.storage
            if write.op != "add":
                yield write
            elif tensor in tensors:
                out = seen_as(self.gradients[tensor], write.out)
                op: flow.Update = "set" if tensor in stored else "add"
                yield dataclasses.replace(write, out=out, value=ir.cast(write.value, out.dtype), op=op)

        nodes = flow.map_effects(nodes, lambda write: [write] * (write.op != "add" or write.out.storage in tensors))
        return flow.map_effects(_tidy(nodes, passed), resolve)

    def emitted(self, piece: Piece, serial: tuple[ir.Var, ...]) -> ir.Launch:
        """One block goes along the axes in `serial`, so that its sums have one order."""
        launch, nodes = self.launch, simplified(piece.nodes, final=True)
        for var in serial:
            nodes = (Loop(var, piece.blocks[var], (), nodes, span=launch.span),)
        axes = {var: extent for var, extent in piece.blocks.items() if var not in serial}
        grid, blocks, values = grids.laid_out(self.space, axes, launch)
        body, threads = emit(self.space, nodes, values, self.deterministic), (piece.threads, 1, 1)
        order = launch.order if grid == launch.grid else None
        return ir.Launch(launch.name, grid, blocks, threads, ir.Var("thread"), body, order, span=launch.span)


def _sums(piece: Piece) -> list[Site]:
    return [site for site in flow.sites(piece.nodes) if site.write.op == "add"]


def _tidy(nodes: Flow, passed: Collection[Value] = ()) -> Flow:
    """Also drops the tapes that nothing reads, here or in a later launch."""
    while True:
        nodes = simplified(nodes, final=True)
        read = flow.needs(nodes, passed)
        unread = {site.write for site in flow.sites(nodes) if site.write.op == "set" and site.write.out not in read}
        if not unread:
            return nodes
        nodes = flow.map_effects(nodes, lambda write, unread=unread: [write] * (write not in unread))  # type: ignore[misc]
