"""Which instruction each copy can take, and what speaks against the better ones."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import copy_vectors, dataflow, engines, occupancy
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.passes.common import gather_loops, producers, tile_loops
from tilelang_core.passes.common.software_pipeline import stages_of
from tilelang_core.passes.context import Context
from tilelang_core.passes.layout import steering
from tilelang_core.passes.layout.copy_hazards import StoreHazards
from tilelang_core.plugin.chip import CopyInstruction
from tilelang_core.transforms.widen_block import sees_threads


class Choice(NamedTuple):
    instruction: CopyInstruction | None
    """`None` leaves the copy to the threads' loads and stores."""
    passed_over: tuple[str, ...]
    """The better instructions, each with the reason against it."""


def _is_left_while_in_use(loop: dataflow.Loop, tile: ir.Buffer) -> bool:
    uses = [position for position, stmt in enumerate(loop.body) if tile in ir.touches([stmt])]
    return any(uses[0] <= position <= uses[-1] for position in dataflow.exits(loop.body))


class Chooser:
    """Finds the first instruction of the table against which nothing speaks."""

    def __init__(self, ctx: Context, body: ir.Block, told: Collection[ir.Var] = ()) -> None:
        """A producer could be `told` some values that it cannot compute."""
        self.ctx = ctx
        self.body = body
        self.paths = {stmt: path for stmt, path in dataflow.paths(body) if isinstance(stmt, ir.Copy)}
        self.written = ir.writes(body)
        self.hazards = StoreHazards(ctx, body)
        self.seen_by_producer = steering.as_if_known(body, told)
        self.unknown_to_producer = producers.unknown_values(ctx, self.seen_by_producer)
        self.lacks_values = False
        """Whether a copy was kept from the producer for want of them."""

    def choose_all(self, no_producer: str | None) -> dict[ir.Copy, Choice]:
        """`no_producer` is the reason why the kernel cannot have one, if there is such a reason."""
        choices: dict[ir.Copy, Choice] = {}
        for stmt, team in self.ctx.walk(self.body):
            if isinstance(stmt, ir.Copy) and not stmt.instruction:
                choices[stmt] = self.choose(stmt, team, no_producer)
        # The wait between iterations orders only an engine's stores with one another.
        for first in filter(self.hazards.must_wait_for_last_iteration, list(choices)):
            stores = self.hazards.stores_beside(first)
            if not all(choices[store].instruction for store in stores):
                for store in stores:
                    if instruction := choices[store].instruction:
                        choices[store] = Choice(None, (f"{instruction.name}: threads make a store that it may meet",))
        return choices

    def choose(self, copy: ir.Copy, team: Threads, no_producer: str | None) -> Choice:
        passed_over: list[str] = []
        for instruction in self.candidates(copy):
            if engines.is_run_by_copiers(self.ctx, instruction.engine) and not self.is_worth_copiers(copy):
                continue
            if self.needs_producer(instruction):
                # One signal announces all parts of a tile, so they must all take the instruction.
                against = (
                    self.why_not_in_producer(part) or self.refusal(part, instruction, team) for part in self.parts(copy)
                )
                reason = no_producer or next(filter(None, against), None)
            else:
                reason = self.refusal(copy, instruction, team)
            if not reason:
                return Choice(instruction, tuple(passed_over))
            passed_over.append(f"{instruction.name}: {reason}")
        return Choice(None, tuple(passed_over))

    def parts(self, copy: ir.Copy) -> list[ir.Copy]:
        """Those that fill a tile together with the copy, which is among them."""
        if not copy.part:
            return [copy]
        block, _ = self.paths[copy][-1]
        alike = [
            each for each in block if isinstance(each, ir.Copy) and each.part and each.dst.buffer is copy.dst.buffer
        ]
        first = alike.index(copy) - (copy.part - 1)
        end = next((at for at in range(first + 1, len(alike)) if alike[at].part == 1), len(alike))
        return alike[first:end]

    def candidates(self, copy: ir.Copy) -> list[CopyInstruction]:
        kind = (copy.src.buffer.memory, copy.dst.buffer.memory, copy.adds)
        rows = (each for each in self.ctx.chip.copy_instructions if (each.source, each.destination, each.adds) == kind)
        return [each for each in rows if not each.gathers or (copy.gather and each.gathers(self.ctx, copy))]

    def needs_producer(self, instruction: CopyInstruction) -> bool:
        return engines.is_produced(self.ctx, instruction.engine)

    def is_worth_copiers(self, copy: ir.Copy) -> bool:
        """Threads that wait for their own products can as well issue their loads. Others would stall an engine."""
        ctx = self.ctx
        loops = [outer for outer in dataflow.enclosing(self.paths[copy]) if isinstance(outer, dataflow.Loop)]
        if not loops or not isinstance(loops[-1], ir.For) or stages_of(ctx, loops[-1]) < 2:
            return False
        gemms = (stmt for stmt in ir.walk(loops[-1].body) if isinstance(stmt, ir.Gemm))
        return any(engines.completion_of(ctx, gemm) != "immediate" for gemm in gemms)

    def producer_code(self, choices: dict[ir.Copy, Choice]) -> list[ir.Stmt]:
        """The copies that a producer would issue, and the loops and branches around them."""
        code: list[ir.Stmt] = []
        for copy, (instruction, _) in choices.items():
            if instruction and self.needs_producer(instruction):
                code += [copy, *self.control_of(copy)]
        return code

    def control_of(self, copy: ir.Copy) -> list[ir.Stmt]:
        """The loops and branches around a copy, and those around the jumps that may skip it."""
        around = dataflow.enclosing(self.paths[copy])
        for loop in [outer for outer in around if isinstance(outer, dataflow.Loop)]:
            exits = (loop.body[position] for position in dataflow.exits(loop.body))
            around += [stmt for stmt in ir.walk(exits) if ir.blocks_of(stmt) and dataflow.leaves_early((stmt,))]
        return around

    def is_pipelined(self, copy: ir.Copy) -> bool:
        """A loop's stages ask for asynchronous loads, whatever the options say of other copies."""
        loops = (stmt for stmt in ir.walk(self.body) if isinstance(stmt, ir.For) and stmt.stages > 1)
        return copy.src.buffer.memory == ir.GLOBAL and copy.dst.buffer.storage in ir.writes(loops)

    def is_better_in_registers(self, copy: ir.Copy, team: Threads) -> bool:
        """Whether it is a small load that `early_loads.py` can start an iteration ahead."""
        loops = [outer for outer in dataflow.enclosing(self.paths.get(copy, ())) if isinstance(outer, ir.For)]
        if not loops or any(loop.stages > 1 for loop in loops) or not occupancy.loads_early(self.ctx):
            return False
        size = self.ctx.prover.bounds(ir.product(copy.dst.extents))[1] * copy.dst.buffer.dtype.bytes
        return size <= team.size * self.ctx.lanes.vector_bytes

    def is_ours_to_order(self, copy: ir.Copy, instruction: CopyInstruction) -> bool:
        """An author who has turned barriers off, but never names a thread, leaves a pipeline's waits to us."""
        is_by_threads = instruction.vector is not None and not self.needs_producer(instruction)
        return is_by_threads and self.is_pipelined(copy) and not sees_threads(self.ctx.written)

    def refusal(self, copy: ir.Copy, instruction: CopyInstruction, team: Threads) -> str | None:
        """Why the instruction cannot do this copy, whoever issues it."""
        ctx = self.ctx
        src = copy.src.buffer
        dst = copy.dst.buffer
        by_hand = ctx.launch.by_hand
        # Such a kernel finishes its stores before it can tell anyone of them, and tests its slices when it runs.
        is_store_by_hand = by_hand and dst.memory == ir.GLOBAL and instruction.expand is not None
        may_order = ctx.options.barriers or is_store_by_hand or self.is_ours_to_order(copy, instruction)
        if not (ctx.options.async_copy or self.is_pipelined(copy)) or not may_order:
            return "the options forbid asynchronous copies"
        if instruction.vector and self.is_better_in_registers(copy, team):
            return "its loop has no stages, and registers can hold it from the iteration before"
        if src.dtype != dst.dtype:
            return "it cannot convert; give the tile the tensor's type"
        if not ir.is_constant(copy.dst.shape) or not copy.dst.shape:
            return "the tile has no constant shape"
        if is_store_by_hand:
            return instruction.refuses(ctx, copy) if instruction.refuses else None
        at = [ctx.index("i", extent) for extent in copy.dst.shape]
        if any(tile_loops.on_chip_bounds(ctx, side, at) is not ir.TRUE for side in (copy.src, copy.dst)):
            return "the slice is not known to lie within its buffer"
        if any(buffer.storage is src.storage.original for buffer, _ in ctx.launch.safe_values):
            return "it pads with zeros only"
        if src.memory == ir.GLOBAL and src.storage in self.written:
            return f"the kernel also writes {src.name}; write to another tensor, or in a launch of its own"
        if dst.memory == ir.GLOBAL and self.hazards.may_come_back(copy, team):
            return f"the kernel may come back to this part of {dst.name} too soon; store each part in one place"
        if instruction.vector and copy_vectors.vector_layout(ctx, copy, instruction, team) is None:
            return f"the rows are not known to be aligned to, and a multiple of, {min(instruction.vector_bytes)} bytes"
        if copy.gather and not (instruction.vector or instruction.gathers):
            runs = gather_loops.as_runs(ctx, copy)
            if runs is None or not self.needs_producer(instruction):
                return "its rows are not known to come in at most 16 aligned runs of neighbours, with no mask"
            if runs.are_short and self.is_worth_copiers(copy):
                return "its runs of rows are so short that copying vectors is faster"
            copy = runs.box
        return instruction.refuses(ctx, copy) if instruction.refuses else None

    def why_not_in_producer(self, copy: ir.Copy) -> str | None:
        """Why a producer, which knows only what follows from the arguments, cannot issue the copy."""
        tile = copy.dst.buffer
        around = dataflow.enclosing(self.paths[copy])
        if not (copy.dst.is_whole or copy.part) or tile.base is not None:
            return "it fills only part of a buffer; copy the rest beside it, or give the part a tile of its own"
        if copy.src.buffer.storage in self.written:
            return None  # `refusal` says so.
        if dataflow.depends_on((copy.src, *self.control_of(copy)), self.unknown_to_producer):
            self.lacks_values = True
            return "where or whether it reads is computed in its loop, or by each thread; read that from a tensor"
        for outer in around:
            if isinstance(outer, ir.Team):
                return "only some of the threads reach it; take it out of the condition on them"
            if isinstance(outer, dataflow.Loop) and _is_left_while_in_use(outer, tile):
                return f"a loop may be left between two uses of {tile.name}; leave it before the copy"
        block, position = self.paths[self.parts(copy)[-1]][-1]
        user = next((stmt for stmt in block[position + 1 :] if tile in ir.touches([stmt])), None)
        if user is None or not dataflow.needs_old_value([user], tile):
            return f"nothing in its own branch reads {tile.name}; copy it there, or from one tensor in both arms"
        return None
