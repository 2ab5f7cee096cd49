"""The cuts that a sum of constant sizes allows on a chip, and the time that each would take."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from tilelang_core import ir
from tilelang_core.analysis import cost
from tilelang_core.analysis.work import Demand, Loop, Work, instructions_for, product_demand, splits_lines, work_of
from tilelang_core.passes.context import Context
from tilelang_core.passes.shape.axes import Axis
from tilelang_core.passes.shape.cuts import Cut
from tilelang_core.passes.shape.sums import Sum
from tilelang_core.passes.shape.tail import Tail
from tilelang_core.plugin.chip import Chip, MatrixInstruction

MOST_PARTS = 16
_PARTS = (2, 3, 4, 6, 8, 12, MOST_PARTS)
_FEWEST_STEPS = 4
"""For each part of a sum."""
_MANY_STAGES = 5
_MOST_STAGES = 12
_DEEPEST_RING_BYTES = 2048
"""Of each operand's row. With more under way, loads only hold one another up."""
_ROW_BYTES = 128
"""Along a tensor's rows, a tile is a multiple of this. Shorter pieces take more requests, and more copies."""
_DEPTH_BYTES = (128, 256)
_IN_STEP = 1.015
"""What it costs two blocks to wait for each other at every step."""
_FILLING = 0.45
"""What a byte that a copy engine writes costs shared memory, beside one that a product reads."""
_ASKED_AGAIN, _MOST_ASKERS = 0.24, 6
"""What a byte from global memory costs more, for each doubling of the blocks that ask for it at once, up to so many."""
_SECOND_LAUNCH, _RELAUNCH = 1.85, 5.2
"""In meetings: until a launch that has started early can go on, and until one that had no room starts."""
_MORE_LAUNCHES = 1.02
"""A head and a tail take longer to compile and to launch, so they must be clearly better."""
_STAGING_BYTES = 32768
"""What a result needs on its way out, if it goes in chunks."""


def total_bytes(found: Sum) -> int:
    return sum(math.prod(total.dims) * total.dtype.bytes for total in found.totals)


def meeting_clocks(chip: Chip, tile_bytes: float, in_cluster: bool) -> float:
    """From the end of a part's loop until its share of the whole sum is in registers, beside a cluster's barriers."""
    rates = chip.rates
    stored_and_loaded = tile_bytes / rates.store_bytes + 1.5 * tile_bytes / rates.core_bytes
    # A second launch also costs the host, so it must be clearly better.
    return rates.latency + _SECOND_LAUNCH * rates.meeting * (not in_cluster) + stored_and_loaded


def relaunch_clocks(chip: Chip) -> float:
    """From the end of one launch until the next one's blocks start."""
    return _RELAUNCH * chip.rates.meeting


class Candidates:
    def __init__(self, ctx: Context, found: Sum) -> None:
        self.ctx, self.chip, self.found = ctx, ctx.chip, found
        self.written = Cut.as_written(found)
        self.work = work_of(found.launch, ctx.chip, {})
        self.instruction = self._recut_instruction()
        self.axes: list[Axis | None] = [None] * 3
        """Those along which rows, columns and depth may change."""
        if self.instruction:
            self.axes = [found.grid_axis(ctx.prover, 0), found.grid_axis(ctx.prover, 1), found.depth_axis(ctx.prover)]
        self.axes = [axis if axis and isinstance(axis.length, ir.Const) else None for axis in self.axes]
        shared = ctx.chip.memory(ir.SHARED)
        assert shared is not None
        self.capacity = shared.capacity // found.launch.min_blocks_per_core - ctx.chip.ring_spare_bytes

        gemms = found.gemms
        self.dtype = gemms[0].a.buffer.dtype
        self.operands = len({gemm.a.buffer for gemm in gemms}), len({gemm.b.buffer for gemm in gemms})
        """How many tiles lie along the rows, and along the columns."""
        self.along_rows = gemms[0].transpose_a, not gemms[0].transpose_b
        """Whether the tile's rows, and its columns, run along the rows of their tensor."""
        sources = {load.dst.buffer: load.src for load in found.loop.body if isinstance(load, ir.Copy)}
        regions = [sources[side.buffer] for side in (gemms[0].a, gemms[0].b) if self.instruction]
        self.pitches = [ctx.prover.divisor(each.buffer.steps[each.axes[0]]) for each in regions]
        in_loop = ir.touches(found.loop.body)
        others = [each for each in ir.touches(found.launch.body) - in_loop if each.memory == ir.SHARED]
        self.other_bytes = sum(math.prod(each.dims) * each.dtype.bits // 8 for each in others)

    def _recut_instruction(self) -> MatrixInstruction | None:
        """The best instruction, if the loop only feeds it with tiles that a producer loads."""
        ctx, found = self.ctx, self.found
        if not found.only_multiplies or not (ctx.options.specialize and ctx.options.async_copy) or not self.work.loops:
            return None
        for load in found.loop.body:
            if isinstance(load, ir.Copy) and not _has_aligned_rows(ctx, load.src):
                return None
        best = next(iter(instructions_for(ctx.chip, found.gemms[0].a.buffer.dtype)), None)
        same_types = all(gemm.a.buffer.dtype == gemm.b.buffer.dtype for gemm in found.gemms)
        return best if best and best.transposes and same_types else None

    def all(self) -> Iterator[Cut]:
        yield self.deepened(self.written)
        if not self.work.loops:
            return
        for cut in self._tiles() if self.instruction else [self.written]:
            yield self.deepened(cut)
            for dim, axis in enumerate(self.axes[:2]):
                if axis and self._may_pair(cut, dim, axis):
                    yield self.deepened(dataclasses.replace(cut, paired=dim))
            cores = self.chip.rates.cores
            if self._blocks(cut) <= cores:
                yield from self._splits(cut, 2 * cores)
            else:
                yield from self._splits(dataclasses.replace(cut, tail=Tail.of(self._grid(cut), cores)), cores)

    def _splits(self, cut: Cut, most_blocks: int) -> Iterator[Cut]:
        for parts in _PARTS:
            if 0 < self._shared_tiles(cut) * parts <= most_blocks and _FEWEST_STEPS * parts <= self._steps(cut):
                yield self.deepened(dataclasses.replace(cut, parts=parts))
                if parts <= len(self.chip.rates.cluster_shares):
                    yield self.deepened(dataclasses.replace(cut, parts=parts, in_cluster=True))

    def _grid(self, cut: Cut) -> tuple[ir.Expr, ...]:
        grid = dict(zip(self.found.launch.blocks, self.found.launch.grid, strict=True))
        for dim, (size, old) in enumerate(((cut.rows, self.written.rows), (cut.columns, self.written.columns))):
            if size != old and (axis := self.axes[dim]):
                grid[axis.counter] = ir.as_expr(self._count(dim, size))
        return tuple(grid.values())

    def _shared_tiles(self, cut: Cut) -> int:
        if cut.tail.first is ir.ZERO:
            return self._blocks(cut)
        return math.prod(ir.as_ints(cut.tail.grid(self._grid(cut))))

    def _may_pair(self, cut: Cut, dim: int, axis: Axis) -> bool:
        count = self._count(dim, (cut.rows, cut.columns)[dim])
        launch = self.found.launch
        is_plane = axis.counter in launch.blocks[:2] and all(self.axes[:2]) and len(self.found.path) == 1
        across = self._count(1 - dim, (cut.columns, cut.rows)[dim]) if is_plane else 0
        return self.chip.multicast_pays is not None and min(count, across) > 1 and (axis.is_clipped or count % 2 == 0)

    def _tiles(self) -> Iterator[Cut]:
        assert self.instruction is not None
        m, n, _ = self.instruction.shape
        lanes = self.ctx.lanes
        # A side is finer where it runs across a tensor's rows than along them.
        grains = [_ROW_BYTES // self.dtype.bytes if along else n for along in self.along_rows]
        words = self.work.register_words / (self.written.rows * self.written.columns)
        depths = [each for each in (size // self.dtype.bytes for size in _DEPTH_BYTES) if self._allows(2, each)]
        for swapped, units, repeats in itertools.product((False, True), (1, 2, 3), (1, 2)):
            height, threads = m * units * repeats, units * self.instruction.threads
            # A producer keeps few registers, but threads come by whole units.
            room = min(lanes.registers, lanes.core_registers // (threads + threads // 16)) - lanes.producer_margin + 24
            grain = grains[not swapped]
            for width in range(grain, (self.instruction.max_n or n) + 1, grain):
                rows, columns = (width, height) if swapped else (height, width)
                if self._allows(0, rows) and self._allows(1, columns) and words * rows * columns / threads <= room:
                    for depth in depths or [self.written.depth]:
                        cut = Cut(rows, columns, depth, threads, 0, swapped)
                        # Longer steps pay only where there is room for many.
                        fewest = self.chip.ring_stages[0] if depth == min(depths, default=depth) else _MANY_STAGES
                        if self._stages_that_fit(cut) >= fewest:
                            yield cut

    def _allows(self, dim: int, size: int) -> bool:
        axis = self.axes[dim]
        is_written = size == (self.written.rows, self.written.columns, self.written.depth)[dim]
        return is_written or (axis is not None and axis.allows(size))

    def _count(self, dim: int, size: int) -> int:
        axis = self.axes[dim]
        assert axis is not None
        return math.ceil((ir.as_int(axis.length) or 0) / size)

    def _blocks(self, cut: Cut) -> int:
        blocks = self.work.blocks
        for dim, size in enumerate((cut.rows, cut.columns)):
            if axis := self.axes[dim]:
                count = self._count(dim, size)
                blocks = blocks // max(ir.as_int(axis.count) or 1, 1) * (count + count % 2 * (dim == cut.paired))
        return blocks

    def _overhang(self, cut: Cut, dim: int) -> int:
        """The lines by which the last tile hangs over."""
        axis, size = self.axes[dim], (cut.rows, cut.columns)[dim]
        if axis is None:
            return 0
        is_spare = dim == cut.paired and self._count(dim, size) % 2
        return size if is_spare else -(ir.as_int(axis.length) or 0) % size

    def _steps(self, cut: Cut) -> float:
        return self._count(2, cut.depth) if self.axes[2] else self.work.loops[-1].trips

    def _stage_bytes(self, cut: Cut) -> int:
        return (cut.rows * self.operands[0] + cut.columns * self.operands[1]) * cut.depth * self.dtype.bytes

    def _share(self, cut: Cut) -> float:
        return cut.rows * cut.columns / (self.written.rows * self.written.columns)

    def _stages_that_fit(self, cut: Cut) -> int:
        is_staged_apart = cut.tail.first is not ir.ZERO or (cut.parts == 1 and not self._is_one_round(cut))
        staging = min(self.work.rest.stored * self._share(cut), _STAGING_BYTES) * is_staged_apart
        others = self.other_bytes * max(self._share(cut), 1)
        return int((self.capacity - staging - others) // self._stage_bytes(cut))

    def _is_one_round(self, cut: Cut) -> bool:
        return len(self.found.path) == 1 and self._shared_tiles(cut) * cut.parts <= self.chip.rates.cores

    def deepened(self, cut: Cut) -> Cut:
        """With as many stages as can be of use."""
        if not self.instruction:
            return cut
        stages = min(
            self._stages_that_fit(cut),
            _MOST_STAGES,
            _DEEPEST_RING_BYTES // (cut.depth * self.dtype.bytes),
            math.ceil(self._steps(cut) / (cut.parts if cut.tail.first is ir.ZERO else 1)) + 1,
        )
        return dataclasses.replace(cut, stages=max(stages, 2), one_round=self._is_one_round(cut))

    def clocks(self, cut: Cut) -> float:
        work = self._recut_work(cut) if self.instruction else self.work
        if cut.parts == 1:
            return cost.clocks(work, self.chip) * (1 if cut.paired is None else _IN_STEP)
        if cut.tail.first is ir.ZERO:
            return self._split_clocks(work, cut)
        tiles = self._shared_tiles(cut)
        share = tiles / work.blocks
        head = dataclasses.replace(work, blocks=work.blocks - tiles)
        tail = dataclasses.replace(work, blocks=tiles, tensor_bytes=int(work.tensor_bytes * share))
        between = relaunch_clocks(self.chip) - self.chip.rates.launch
        return (cost.clocks(head, self.chip) + between + self._split_clocks(tail, cut)) * _MORE_LAUNCHES

    def _split_clocks(self, work: Work, cut: Cut) -> float:
        *others, loop = work.loops
        part = dataclasses.replace(
            work,
            blocks=work.blocks * cut.parts,
            loops=(*others, loop._replace(trips=math.ceil(loop.trips / cut.parts))),
            rest=work.rest * (1 / cut.parts),
            cluster=cut.parts if cut.in_cluster else 1,
        )
        meeting = meeting_clocks(self.chip, total_bytes(self.found) * self._share(cut), cut.in_cluster)
        return cost.clocks(part, self.chip) + meeting * math.ceil(part.blocks / self.chip.rates.cores_for(part.cluster))

    def _asked_again(self, cut: Cut) -> float:
        """What it costs that several blocks wait for the same lines of an operand, in bytes from global memory."""
        rows, columns, _ = self.axes
        if rows is None or columns is None:
            return 0
        counts = self._count(0, cut.rows), self._count(1, cut.columns)
        line = self._steps(cut) * cut.depth * self.dtype.bytes
        total = 0.0
        for dim, axis in enumerate((rows, columns)):
            askers = math.ceil(counts[1 - dim] / (2 if cut.paired == 1 - dim else 1))
            total += (ir.as_int(axis.length) or 0) * self.operands[dim] * line * math.log2(min(askers, _MOST_ASKERS))
        return total * _ASKED_AGAIN

    def _recut_work(self, cut: Cut) -> Work:
        sizes = (cut.columns, cut.rows, cut.depth) if cut.swapped else (cut.rows, cut.columns, cut.depth)
        loaded = self._stage_bytes(cut)
        common = 0 if cut.paired is None else (cut.columns * self.operands[1], cut.rows * self.operands[0])[cut.paired]
        step = product_demand(self.chip, self.dtype, sizes, cut.threads, a_shared=True) * len(self.found.gemms)
        line = cut.depth * self.dtype.bytes
        padding = sum(self._overhang(cut, dim) * self.operands[dim] for dim in range(2)) * line
        split = 0
        for dim, size in enumerate((cut.rows, cut.columns)):
            row = size if self.along_rows[dim] else cut.depth
            split += size * self.operands[dim] * line * splits_lines(self.dtype, row, self.pitches[dim])
        step += Demand(
            shared=loaded * _FILLING, loaded=loaded, multicast=common * line / 2, padding=padding, split=split
        )
        return dataclasses.replace(
            self.work,
            blocks=self._blocks(cut),
            threads=cut.threads,
            loops=(Loop(self._steps(cut), step, cut.stages),),
            rest=self.work.rest * self._share(cut),
            shared_bytes=loaded * cut.stages,
            tensor_bytes=self.work.tensor_bytes + int(self._asked_again(cut)),
            register_words=int(self.work.register_words * self._share(cut)),
            cluster=1 if cut.paired is None else 2,
        )


def _has_aligned_rows(ctx: Context, region: ir.Region) -> bool:
    tensor = region.buffer
    vector = ctx.lanes.vector_bytes * 8 // tensor.dtype.bits
    starts = (*tensor.steps[:-1], region.origin[-1])
    is_along_rows = tensor.steps[-1] is ir.ONE and region.axes[-1] == len(tensor.shape) - 1
    return is_along_rows and all(ctx.prover.divides(vector, each) for each in starts)
