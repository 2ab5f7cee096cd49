"""Gives each gemm the best matrix instruction that can do it, and its operands in the form that this one needs.

Needs teams, and each fragment's final memory. Leaves every gemm with an instruction, and the shared tiles around it
in the layout that the chip's instructions read. Here the instruction takes B from shared memory only:

    fill(c, 0)                      copy(b, b_moved)
    for k in serial(n):       ->    for k in serial(n):
        gemm(a, b, c)                   gemm(a, b_moved, c, clear=k == 0, instruction='...')
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow, matrix_tiling
from tilelang_core.analysis.matrix_tiling import INPUTS, SIDES, Side
from tilelang_core.analysis.thread_groups import Threads
from tilelang_core.errors import UnsupportedError
from tilelang_core.ir import explicit, sparsity
from tilelang_core.passes.common import arrangement, hoisting, scaled_products, sparse_products
from tilelang_core.passes.context import Context
from tilelang_core.passes.place import accumulators, memories
from tilelang_core.plugin.chip import MatrixInstruction


def select_mma(ctx: Context, body: ir.Block) -> ir.Block:
    body = _arrange_tiles(ctx, body)
    held = accumulators.HeldTiles(ctx, body)
    body = ctx.rewrite(body, lambda stmt, team: _select(ctx, stmt, team, held) if isinstance(stmt, ir.Gemm) else None)
    if ctx.chip.lanes:
        body = hoisting.hoist_invariant(ctx, body, _moves_operand_out_of_registers)
    return held.move_in(_fold_clearing(ctx, body))


def _arrange_tiles(ctx: Context, body: ir.Block) -> ir.Block:
    gemms = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm)]
    operands = [region.buffer for gemm in gemms for region in (gemm.a, gemm.b)]
    row_major = dataflow.plain_buffers(body)
    arranged: dict[ir.Buffer, ir.Buffer] = {}
    asked = [buffer for buffer in ir.buffers_in(body) if buffer.wants_swizzle]
    for buffer in (*operands, *asked, *_accessed_across_rows(body, multiplies=bool(gemms))):
        if buffer.memory == ir.SHARED and buffer.storage not in row_major:
            tile = arrangement.arrange(ctx, buffer)
            if tile is not buffer:
                arranged[buffer] = tile
    return ir.replace_buffers(body, arranged)


def _accessed_across_rows(body: ir.Block, multiplies: bool) -> list[ir.Buffer]:
    """The tiles of which neighbouring threads may take different rows, as those of a product's result do.

    Where the author indexes a tile thread by thread, its banks are theirs to plan.
    """
    loop_around = {
        inner: stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Parallel) for inner in ir.walk(stmt.body)
    }
    found: list[ir.Buffer] = []
    by_hand: set[ir.Buffer] = set()
    for stmt in ir.walk(body):
        loop = loop_around.get(stmt)
        for region, _ in ir.own_accesses(stmt):
            if loop is None and not isinstance(stmt, ir.TileOp | explicit.Transfer | explicit.Fetch):
                by_hand.add(region.buffer)
            elif multiplies or (loop and loop.vars[-1] in ir.vars_in(region.origin[:-1])):
                found.append(region.buffer)
    return [buffer for buffer in dict.fromkeys(found) if buffer not in by_hand and len(buffer.shape) > 1]


def _select(ctx: Context, gemm: ir.Gemm, team: Threads, held: accumulators.HeldTiles) -> list[ir.Stmt]:
    passed_over: list[str] = []
    for instruction in _candidates(ctx, gemm):
        name = instruction.name
        copies, moved = _move_inputs(ctx, gemm, instruction)
        reason = _refusal(ctx, moved, instruction, team)
        if not reason and ctx.chip.lanes and accumulators.is_held(instruction) and not gemm.c.buffer.held_by_engine:
            reason = held.claim(gemm, moved, instruction)
        if reason:
            passed_over.append(f"{name}: {reason}")
            continue
        ctx.remark("instruction.gemm", f"gemm uses {name}", gemm.span, instruction=name, passed_over=tuple(passed_over))
        return [*copies, dataclasses.replace(moved, instruction=name, engine=instruction.engine)]
    if gemm.positions:
        expansion, dense = sparse_products.expanded(ctx, gemm, tuple(passed_over))
        return [expansion, *_select(ctx, held.stands_for(dense, gemm), team, held)]
    if gemm.scalings and not gemm.c.buffer.held_by_engine:
        *expansions, plain = scaled_products.expanded(ctx, gemm, tuple(passed_over))
        assert isinstance(plain, ir.Gemm)
        return [*expansions, *_select(ctx, held.stands_for(plain, gemm), team, held)]
    types = f"{gemm.a.buffer.dtype} × {gemm.b.buffer.dtype} into {gemm.c.buffer.dtype}"
    raise UnsupportedError("\n  ".join([f"{ctx.chip.name} cannot multiply {types}", *passed_over]), gemm.span)


def _candidates(ctx: Context, gemm: ir.Gemm) -> list[MatrixInstruction]:
    """The instructions that compute at least as precisely as asked, those of exactly the gemm's types first."""
    asked = {side: matrix_tiling.region(gemm, side).buffer.dtype for side in SIDES}

    def suffices(instruction: MatrixInstruction) -> bool:
        return all(_represents(_dtype(instruction, side), asked[side]) for side in SIDES)

    def widening(instruction: MatrixInstruction) -> tuple[bool, bool]:
        widens_inputs = any(_dtype(instruction, side) != asked[side] for side in INPUTS)
        # A result that stays with the engine is converted only where threads use it.
        is_held = ctx.chip.lanes and accumulators.is_held(instruction) and not gemm.c.buffer.held_by_engine
        return widens_inputs, _dtype(instruction, "c") != asked["c"] and not is_held

    if gemm.c.buffer.held_by_engine:
        table = ctx.chip.scaled_instructions if gemm.scalings else ctx.chip.matrix_instructions
        return [each for each in table if accumulators.is_held(each) and not any(widening(each)) and not gemm.positions]
    if gemm.scalings:
        alike = (each for each in ctx.chip.scaled_instructions if each.scaling == gemm.scalings[0])
        return sorted(filter(suffices, alike), key=widening)
    if gemm.positions:
        size = sparsity.group_size(asked["a"])
        alike = (each for each in ctx.chip.sparse_instructions if sparsity.group_size(_dtype(each, "a")) == size)
        return sorted(filter(suffices, alike), key=widening)
    candidates = sorted(filter(suffices, ctx.chip.matrix_instructions), key=widening)
    if ctx.chip.lanes:
        candidates += filter(suffices, matrix_tiling.scalar_instructions())
    return candidates


def _dtype(instruction: MatrixInstruction, side: Side) -> ir.DType:
    return ir.as_dtype(matrix_tiling.operand(instruction, side).dtype)


def _represents(wide: ir.DType, narrow: ir.DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    in_range = wide.lowest <= narrow.lowest and narrow.largest <= wide.largest
    return wide == narrow or (wide.is_float == narrow.is_float and wide.bits > narrow.bits and in_range)


def _move_inputs(ctx: Context, gemm: ir.Gemm, instruction: MatrixInstruction) -> tuple[list[ir.Stmt], ir.Gemm]:
    """Copies that bring A and B to memories that the instruction reads, and the gemm on their results."""
    copies: list[ir.Stmt] = []
    if not ctx.chip.lanes:
        return copies, gemm  # Routing does it, once tiles have their memories.
    if instruction.adapt:
        instruction = instruction.adapt(gemm)
    for side in (*INPUTS, *(matrix_tiling.SCALES if gemm.scalings else ())):
        source = matrix_tiling.region(gemm, side)
        for memory in memories.stops(ctx.chip, source.buffer.memory, matrix_tiling.operand(instruction, side)):
            tile = ctx.temporary(f"{source.buffer.name}_moved", source.extents[-2:], source.buffer.dtype, memory)
            moved = ir.Region.whole(arrangement.arrange(ctx, tile))
            copies.append(memories.copy(ctx.chip, source, moved))
            gemm = matrix_tiling.with_region(gemm, side, moved)
            source = moved
    return copies, gemm


def _moves_operand_out_of_registers(stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.Copy) or not stmt.dst.buffer.scratch:
        return False
    return stmt.src.buffer.memory == ir.FRAGMENT and ir.is_constant(stmt.src.origin)


def _refusal(ctx: Context, gemm: ir.Gemm, instruction: MatrixInstruction, team: Threads) -> str | None:
    """Why the instruction cannot do this gemm, if it cannot."""
    options = ctx.options
    if gemm.a.buffer.dtype == ir.FLOAT32:
        if options.exact_float32 and (instruction.truncates or instruction.splits):
            return "the options ask for float32 arithmetic"
        if instruction.truncates and not (gemm.may_truncate or options.truncate_float32 or options.fast_math):
            consent = "tfloat32 operands, fast math or a lower matmul precision in torch"
            return f"it drops bits of float32, which takes {consent}"
    if ctx.chip.lanes:
        if team.first % instruction.threads or team.size % instruction.threads:
            return f"it needs whole, aligned groups of {instruction.threads} threads"
        # What the instruction itself reads from memory can be neither padded nor converted on the way.
        in_place = [side for side in SIDES if matrix_tiling.is_in_place(instruction, gemm, side)]
        if in_place or gemm.positions:
            tiling = matrix_tiling.tile(ctx, gemm, instruction, team.size)
            if not _covers(tiling, in_place):
                sizes, shape = ("×".join(map(str, each)) for each in (gemm.sizes, tiling.row.shape))
                return f"{sizes} does not divide evenly into its {shape} among {team.size} threads"
        for side in in_place:
            if side in INPUTS and matrix_tiling.region(gemm, side).buffer.dtype != _dtype(instruction, side):
                return f"it would read {side.upper()} from memory as {_dtype(instruction, side)}"
    if instruction.refuses is None:
        return None
    return instruction.refuses(ctx, matrix_tiling.tile(ctx, gemm, instruction, max(team.size, instruction.threads)))


def _covers(tiling: matrix_tiling.Tiling, in_place: list[Side]) -> bool:
    """Registers can be padded along N, but a sparse instruction needs true positions for all of its M and K."""
    rows, _, depth = tiling.gemm.sizes
    m, _, k = tiling.row.shape
    return tiling.is_exact if in_place else rows % (m * tiling.units[0]) == 0 and depth % k == 0


def _fold_clearing(ctx: Context, block: ir.Block) -> ir.Block:
    """Lets a gemm, or its first iteration in a loop, overwrite its accumulator in place of an earlier fill."""
    result: list[ir.Stmt] = []
    for stmt in block:
        stmt = ir.map_blocks(stmt, lambda nested: _fold_clearing(ctx, nested))
        for gemm, clearing in _clearing_forms(ctx, stmt).items():
            fill = _pending_zeroing(result, gemm.c)
            # The gemm's own read and write must be the only uses.
            if fill and dataflow.use_counts([stmt])[gemm.c.buffer.storage] == 2:
                result.remove(fill)
                stmt = ir.replace_statements(stmt, {gemm: clearing})
        result.append(stmt)
    return tuple(result)


def _clearing_forms(ctx: Context, stmt: ir.Stmt) -> dict[ir.Gemm, ir.Gemm]:
    """The gemms that surely run when `stmt` does and that can overwrite, each with the form that does so at first."""
    certain: ir.Block = (stmt,)
    is_first: ir.Expr = ir.TRUE
    if isinstance(stmt, ir.For) and ctx.prover.bounds(stmt.extent)[0] >= 1 and not dataflow.leaves_early(stmt.body):
        certain = stmt.body
        is_first = ir.equal(stmt.var, 0)
    forms: dict[ir.Gemm, ir.Gemm] = {}
    for gemm in certain:
        if isinstance(gemm, ir.Gemm) and gemm.clear is ir.FALSE:
            instruction = matrix_tiling.instruction_of(ctx, gemm)
            clearing = dataclasses.replace(gemm, clear=is_first)
            if instruction.overwrites and not matrix_tiling.sums_in_parts(ctx, instruction, clearing):
                forms[gemm] = clearing
    return forms


def _pending_zeroing(before: list[ir.Stmt], accumulator: ir.Region) -> ir.Fill | None:
    """The last statement to touch the accumulator, if that fills it with zeros and no jump follows."""
    storage = accumulator.buffer.storage
    for stmt in reversed(before):
        if storage in ir.touches([stmt]):
            if isinstance(stmt, ir.Fill) and stmt.dst == accumulator and stmt.value is ir.Const(0, storage.dtype):
                return stmt
            return None
        if dataflow.contains([stmt], ir.Jump):
            return None
    return None
