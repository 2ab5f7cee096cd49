"""The passes that each kind of chip gets, in order, with the reasons for that order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.ir import stages
from tilelang_core.passes.check.barriers import fit_barriers
from tilelang_core.passes.common import lockstep, scaled_products, sparse_products, spin_loops
from tilelang_core.passes.common import transfers as common_transfers
from tilelang_core.passes.context import Pass
from tilelang_core.passes.laneless import (
    aliases,
    authors_flags,
    cleared,
    cores,
    data_indices,
    edges,
    flags,
    meeting,
    nibbles,
    ordering,
    paired,
    prepare,
    products,
    route,
    row_loops,
    rows,
    skew,
    surplus,
)
from tilelang_core.passes.laneless import vectorise as tile_instructions
from tilelang_core.passes.layout import (
    convert,
    defer_sums,
    early_lookups,
    epilogue,
    infer,
    masks,
    reduce,
    select_copies,
    select_transfers,
    spill,
    swizzle,
)
from tilelang_core.passes.lower import (
    batch_loads,
    dead_code,
    defer_moves,
    early_loads,
    flatten,
    hidden_vectors,
    instructions,
    loops,
    producer_loads,
    rescaling,
    roles,
    scalars,
    transfers,
    vectorise,
    wide_indices,
)
from tilelang_core.passes.place import (
    cut_loops,
    demote_fragments,
    fit_warps,
    foreign_registers,
    forward_tiles,
    gathers,
    join_loads,
    join_products,
    loop_owners,
    narrow_loads,
    narrow_operands,
    parts,
    promote_operands,
    select_mma,
    short_pipelines,
    split_k,
    teams,
    tile_ops_to_loops,
    wide_results,
)
from tilelang_core.passes.place.canonicalise import collisions, dependences, exits, normalise, updates, variables, views
from tilelang_core.passes.place.wide_rows import plan as wide_rows
from tilelang_core.passes.schedule import grid, held_rings, split_teams, stage_count
from tilelang_core.passes.schedule.pipeliner import async_loads, register_loads
from tilelang_core.passes.sequential import gemms, overhang, thread_operations, threads
from tilelang_core.passes.sequential import loops as loop_nests
from tilelang_core.passes.synchronise import (
    allocate,
    barriers,
    by_hand,
    issue_ahead,
    late_frees,
    overlap,
    products_by_hand,
    remote_signals,
    repeated_fences,
    signals,
)
from tilelang_core.plugin.chip import Chip


class Strategy(NamedTuple):
    passes: Mapping[stages.Stage, Sequence[Pass]]
    waived: tuple[stages.Rule, ...] = ()
    """The rules of the stages' contracts that do not apply to such a chip."""


WITH_LANES = Strategy(
    {
        "place": [
            scaled_products.prepare_scales,
            collisions.make_atomic,
            exits.as_branches,
            variables.forward_variables,
            normalise.normalise,
            spin_loops.make_visible,
            dependences.keep_order,
            views.undo_reshapes,
            short_pipelines.drop_stages,
            gathers.separate_loads,
            join_loads.join_loads,
            cut_loops.cut_loops,
            promote_operands.promote_operands,
            split_k.split_k,
            # It adds barriers, which the next two passes make all threads reach.
            fit_warps.fit_warps,
            # From here on, each statement has a known range of threads.
            teams.find_teams,
            lockstep.gather_for_collectives,
            loop_owners.fix_owners,
            # A gemm's instruction depends on where its operands are.
            demote_fragments.demote_fragments,
            updates.read_before_writing,
            join_products.join_products,
            select_mma.select_mma,
            wide_results.share_left_operands,
            # A gemm takes over the fill of its accumulator, so fills become loops only now.
            tile_ops_to_loops.to_loops,
            gathers.look_through_indices,
            wide_rows.cut_rows,
            narrow_loads.load_unconverted,
            forward_tiles.forward_tiles,
            narrow_operands.convert_in_registers,
            parts.number_parts,
        ],
        "layout": [
            fit_barriers,
            infer.lay_out,
            convert.convert_layouts,
            convert.lower_conversions,
            spill.spill_scratch,
            epilogue.stage_output,
            # A copy engine may not know the arrangement, so this comes before one is chosen.
            swizzle.arrange_crossed_tiles,
            # Which copies remain for the chip's engines is known only once results have been staged.
            select_copies.select_copies,
            # A swizzle is chosen against the layouts of all loops that touch the tile.
            swizzle.arrange_tiles,
            # It moves the statements that the next pass expands.
            defer_sums.defer_sums,
            reduce.all_reduce,
            masks.skip_masks,
            early_lookups.look_up_early,
        ],
        "schedule": [
            stage_count.deepen_loops,
            async_loads.schedule,
            register_loads.prefetch,
            # A persistent grid pays only if a producer's rings can run on into the next block.
            grid.map_blocks,
            held_rings.alternate,
            split_teams.split_teams,
        ],
        "synchronise": [
            # Reused bytes are hazards, so addresses come first.
            allocate.allocate,
            signals.hand_over,
            remote_signals.signal_across_cluster,
            # It moves a product together with its signals, and relies on waits being placed late.
            overlap.overlap_products,
            issue_ahead.issue_ahead,
            late_frees.free_together,
            barriers.synchronise,
            repeated_fences.drop_repeated,
            # A new barrier may stand where only some threads run.
            lockstep.gather_for_barriers,
            spin_loops.refuse_endless,
        ],
        "lower": [
            rescaling.skip_unit_factors,
            roles.split_roles,
            producer_loads.spell_out,
            # An instruction's operands are loaded by `Parallel` loops, so these are distributed afterwards.
            instructions.expand_instructions,
            loops.distribute_loops,
            # Vectors are found while indices still have their dimensions.
            hidden_vectors.expose_vectors,
            vectorise.vectorise,
            flatten.flatten,
            defer_moves.defer_moves,
            batch_loads.batch_loads,
            early_loads.load_early,
            wide_indices.hoist_choices,
            scalars.legalise,
            dead_code.remove_dead_code,
        ],
    }
)
"""Threads run side by side, and each holds a part of every fragment."""


def _replaced(passes: Sequence[Pass], changes: Mapping[Pass, Sequence[Pass]]) -> list[Pass]:
    return [new for old in passes for new in changes.get(old, [old])]


BY_HAND = Strategy(
    {
        "place": _replaced(
            WITH_LANES.passes["place"],
            {teams.find_teams: [teams.find_teams, common_transfers.choose_leaders, foreign_registers.pass_registers]},
        ),
        "layout": _replaced(
            WITH_LANES.passes["layout"],
            {select_copies.select_copies: [select_transfers.select_transfers, select_copies.select_copies]},
        ),
        "schedule": [grid.map_blocks],
        "synchronise": [
            products_by_hand.settle_products,
            allocate.allocate,
            by_hand.synchronise_roles,
            lockstep.gather_for_barriers,
            spin_loops.refuse_endless,
        ],
        "lower": _replaced(
            WITH_LANES.passes["lower"], {roles.split_roles: [roles.split_roles, transfers.expand_transfers]}
        ),
    }
)
"""As `WITH_LANES`, for a launch whose author has written its roles and pipelines."""

WITHOUT_LANES = Strategy(
    {
        "place": [
            scaled_products.prepare_scales,
            sparse_products.expand_all,
            normalise.normalise,
            dependences.keep_order,
            nibbles.as_bytes,
            split_k.split_k,
            # A gemm takes over the clearing of its accumulator where it can.
            cleared.find_clearing,
            select_mma.select_mma,
            cleared.clear_by_products,
            products.multiply_elementwise,
            prepare.prepare,
            # It counts the author's copies, so it comes before any is split.
            paired.pair_handovers,
            data_indices.guard_data_indices,
            route.route,
            aliases.tie_aliases,
            products.stage_operands,
            # Rows are joined and shared among cores while the work is still loops over elements.
            tile_instructions.to_loops,
            row_loops.join_rows,
            rows.share_rows,
            skew.skew_loops,
            tile_instructions.vectorise,
        ],
        "layout": [],
        # Rings go to copies that fill a whole tile, so copies are cut at a tensor's edge afterwards.
        "schedule": [async_loads.schedule, edges.guard_edges, meeting.share_steering],
        "synchronise": [authors_flags.settle_events, ordering.pack, ordering.hand_over, barriers.synchronise],
        "lower": [
            surplus.take_surplus_flags,
            flags.number_flags,
            # These two use flags that are left over.
            authors_flags.cover_earlier_copies,
            meeting.meet_between_blocks,
            cores.split_cores,
            scalars.legalise,
        ],
    },
    waived=(stages.threads_have_their_elements, stages.tile_operations_are_loops, stages.code_is_flat_and_per_thread),
)
"""Instructions work on whole tiles, which travel along a graph of memories."""

SEQUENTIAL = Strategy(
    {
        "place": [
            scaled_products.prepare_scales,
            sparse_products.expand_all,
            # Blocks run side by side here too.
            collisions.make_atomic,
            normalise.normalise,
            overhang.trim_tiles,
            spin_loops.make_visible,
            teams.find_teams,
            common_transfers.choose_leaders,
            common_transfers.leave_to_threads,
            lockstep.gather_for_collectives,
            spin_loops.refuse_endless,
            thread_operations.expand_operations,
        ],
        "layout": [fit_barriers],
        "schedule": [
            # From here on there is one thread, and tile operations are plain loop nests.
            threads.serialise_threads,
            loop_nests.zero_fragments,
            gemms.block_gemms,
            loop_nests.nest_loops,
            loop_nests.split_rows,
        ],
        "synchronise": [loop_nests.allocate_apart],
        # Flattening adds the bounds tests that the next pass takes out of a loop.
        "lower": [flatten.flatten, loop_nests.skip_edge_tests, scalars.legalise, dead_code.remove_dead_code],
    },
    waived=(
        stages.threads_have_their_elements,
        stages.tile_operations_are_loops,
        stages.gemms_have_instructions,
        stages.copies_have_instructions,
    ),
)
"""A block is one hardware thread, which does the work of the program's threads one after another."""


def strategy_of(chip: Chip, launch: ir.Launch) -> Strategy:
    if chip.lanes is None:
        return WITHOUT_LANES
    if chip.lanes.sequential:
        return SEQUENTIAL
    return BY_HAND if launch.by_hand else WITH_LANES
