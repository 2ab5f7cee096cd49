"""Statements whose accesses must stay where they are: behind a guard, a barrier, an atomic or an earlier store."""

from __future__ import annotations

import math

from tile_conformance.programs.draft import LARGEST_INDEX, LARGEST_INPUT
from tile_conformance.programs.operands import WIDE, Operands, axes_of, element, listed, parallel
from tile_conformance.programs.statements import Statement


def guarded_loads(ops: Operands) -> None:
    """One load under several conditions, or one that is inside its tile only where its guard holds."""
    draft, dice = ops.draft, ops.dice
    result = ops.source(lambda tile: tile.dtype in WIDE, lambda: ops.new(ops.shape(), WIDE))
    axes, y = axes_of(result.shape), element(result)
    (first, _), (last, across) = axes[0], axes[-1]
    if dice.one_in(3):
        source, shift = ops.load(ops.new(result.shape, [result.dtype])), dice.pick([4, 1, 8, -4, -1])
        x, guard = f"{element(source)[:-1]} + {shift}]", f"0 <= {last} + {shift} < {across}"
        arms = [f"if {guard}"]
        source.is_unread = False
    else:
        x = f"{draft.input(result.dtype)}[{first}, {dice.pick(['0', ops.corner(across)])} + {last}]"
        guard = dice.pick([ops.condition(), ops.condition(), "n == 0", f"{first} < {ops.scalar()} * 4"])
        arms = [f"if {guard}", dice.pick(["else", "else", f"if {ops.condition()}"])]
    uses = [f"{y} += {x}", f"for r in T.serial(2): {y} -= {x}"]
    with draft.under(parallel(axes)):
        if not dice.one_in(3):
            draft.write(f"{y} += 1")
        for arm, use in zip(arms, dice.pick([uses, uses, uses[::-1], [f"{y} = {x}", uses[0]]]), strict=False):
            with draft.under(arm):
                draft.write(use)
    draft.grow(result, lambda: result.bound + 1 + 4 * LARGEST_INPUT)


def across_a_barrier(ops: Operands) -> None:
    """Threads swap rows through a tensor, in a loop that a compiler would like to widen."""
    draft, dice = ops.draft, ops.dice
    if draft.is_split or not draft.limits.has_lanes:
        return
    board, out = (draft.output((draft.blocks, draft.threads, 4), "float32") for _ in range(2))
    steps = [
        f"{board}[b, tx, r] = {draft.input('float32')}[tx, {ops.corner(4)} + r]",
        "T.sync_threads()",
        f"{out}[b, tx, r] = {board}[b, {draft.threads - 1} - tx, r]",
    ]
    cut = dice.pick([1, 2, 3])
    for part in filter(None, (steps[:cut], steps[cut:])):
        with draft.under("for r in T.vectorized(4)"):
            for line in part:
                draft.write(line)
    draft.write("T.sync_threads()")


def mixed_atomics(ops: Operands) -> None:
    """Updates that do not commute, each by other threads than the last. An iteration may read its own back."""
    draft, dice = ops.draft, ops.dice
    if draft.is_split or not draft.limits.has_lanes:
        return
    source = ops.narrowed(ops.source(), 40, dice.pick(WIDE))
    target, lead = ops.load(ops.new(source.shape, [source.dtype], ["shared"])), []
    if target.memory != "shared" or dice.one_in(2):
        target, lead = draft.output((draft.blocks, *source.shape), source.dtype, "Sum"), ["b"]
    axes, seen = axes_of(source.shape), ops.new(source.shape, [source.dtype])
    for remaining in reversed(range(dice.pick([2, 3]))):
        at = f"{target}[{listed(lead + [dice.pick([name, f'{extent - 1} - {name}']) for name, extent in axes])}]"
        with draft.under(parallel(axes)):
            draft.write(f"T.atomic_{dice.pick(['add', 'max', 'min'])}({at}, {element(source)})")
            draft.grow(target, lambda: target.bound + source.bound)
            if not remaining and dice.one_in(2):
                draft.write(f"{element(seen)} = {at}")
                draft.grow(seen, lambda: target.bound)


def overlapping_stores(ops: Operands) -> None:
    """Each round of a loop stores over part of what the last one stored."""
    draft, dice = ops.draft, ops.dice
    if draft.is_split:
        return
    tile = ops.narrowed(ops.source(), 40, dice.pick(WIDE))
    hops = [dice.pick([0, math.ceil(extent / 2), 8, 1]) for extent in tile.shape]
    extents = [extent + 2 * hop for extent, hop in zip(tile.shape, hops, strict=True)]
    out, axes = draft.output((draft.blocks, *extents), tile.dtype, "Sum"), axes_of(tile.shape)
    corner = [f"{dice.pick(['r', 'r', '(2 - r)', 'Index[r] % 3'])} * {hop}" for hop in hops]
    with draft.under(f"for r in {dice.pick(['T.serial(3)', 'T.Pipelined(3, num_stages=2)'])}", 3):
        if dice.one_in(2):
            draft.write(f"T.copy({tile}, {out}[b, {listed(corner)}])")
        else:
            at = listed([f"{start} + {name}" for start, (name, _) in zip(corner, axes, strict=True)])
            with draft.under(parallel(axes)):
                draft.write(f"{out}[b, {at}] {dice.pick(['=', '+='])} {element(tile)} + r")
        draft.grow(out, lambda: out.bound + tile.bound + 2)


def gather_by_written_rows(ops: Operands) -> None:
    """The kernel itself writes the indices of a gather, so the gather cannot run ahead of that."""
    draft, dice = ops.draft, ops.dice
    tile = ops.new((dice.pick(draft.sizes), dice.pick(draft.sizes)), memories=["shared"])
    count, row = tile.shape[0], f"(i * 3 + {ops.scalar()}) % {tile.shape[0] + LARGEST_INDEX} - 1"
    is_global = dice.one_in(2) and not draft.is_split
    rows = f"{draft.output((draft.blocks, count), 'int32')}[b, " if is_global else f"{ops.new((count,), ['int32'])}["
    draft.write(f"for i in T.Parallel({count}): {rows}{dice.pick(['i', f'{count - 1} - i'])}] = {row}")
    with draft.under(parallel(axes_of(tile.shape))):
        draft.write(f"{element(tile)} = {draft.input(tile.dtype)}[{rows}i], {ops.corner(tile.shape[1])} + j]")
    draft.grow(tile, lambda: LARGEST_INPUT)


KINDS: list[Statement] = [guarded_loads, across_a_barrier, mixed_atomics, overlapping_stores, gather_by_written_rows]
