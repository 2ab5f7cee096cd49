"""Statements that make a compiler's shortcuts wrong: aliases, per-thread accesses, and bodies of several steps."""

from __future__ import annotations

import math

from tile_conformance.programs.draft import LARGEST_INDEX, LARGEST_INPUT
from tile_conformance.programs.operands import WIDE, Operands, axes_of, element, listed, parallel
from tile_conformance.programs.statements import Statement


def several_stores(ops: Operands) -> None:
    """One loop body that names, overwrites and rereads its elements, so that no access can be moved."""
    draft, dice = ops.draft, ops.dice
    first = ops.source(lambda tile: tile.dtype in WIDE and tile.bound < 20000, lambda: ops.new(ops.shape(), WIDE))
    second = ops.load(ops.new(first.shape, [first.dtype]))
    axes, x, y = axes_of(first.shape), element(first), element(second)
    extra, last = ops.plain_value(axes, first.dtype).text, axes[-1][0]
    test = dice.pick([f"{last} < {ops.scalar()} * 5", f"{last} >= {ops.scalar()} * 8", f"{y} > 0", ops.condition()])
    options = [
        f"{x} = {y} + 1",
        f"{y} = {x} - held",
        f"{x}, {y} = {y}, {x}",
        f"if {test}: {x} = {extra}",
        f"if {test}: {y} += {x}",
        f"{y} = T.if_then_else({test}, {extra}, {x})",
        f"for r in T.serial({ops.scalar()} % 2 + 1): {x} += r",
    ]
    with draft.under(parallel(axes)):
        draft.write(f"held = {dice.pick([x, y])}")
        for _ in range(dice.pick([2, 3, 1])):
            draft.write(dice.pick(options))
        draft.write(f"{y} -= held")
    draft.grow(second, lambda: 9 * (first.bound + LARGEST_INDEX))
    draft.grow(first, lambda: second.bound)


def in_pairs(ops: Operands) -> None:
    """An iteration rewrites two neighbours, perhaps from one another, with a value that two iterations share."""
    draft, dice = ops.draft, ops.dice
    tile = ops.source(lambda tile: min(tile.shape[1:], default=0) > 1, lambda: ops.new(draft.sizes[:2]))
    even, odd = f"{tile}[i, 2 * j]", f"{tile}[i, 2 * j + 1]"
    shared = f"{draft.input(tile.dtype)}[i, {ops.corner(tile.shape[1])} + j // 2]"
    with draft.under(parallel(axes_of((tile.shape[0], tile.shape[1] // 2)))):
        draft.write(f"held = {even}")
        draft.write(f"{even} = {odd}")
        draft.write(f"{odd} = {dice.pick(['held', 'held', even])} - {shared}")
    draft.grow(tile, lambda: tile.bound + LARGEST_INPUT)


def by_each_thread(ops: Operands) -> None:
    """Threads write and read shared memory themselves, with no barrier of the author's."""
    draft, dice = ops.draft, ops.dice
    if draft.is_split or not draft.limits.has_lanes:
        return
    tile = ops.source(lambda tile: tile.memory == "shared", lambda: ops.new(ops.shape(), memories=["shared"]))
    if tile.memory != "shared":
        return
    count, rounds = math.prod(tile.shape), -(-math.prod(tile.shape) // draft.threads)

    def at(position: str) -> str:
        return (
            f"{tile}[{position}]"
            if len(tile.shape) == 1
            else f"{tile}[({position}) // {tile.shape[1]}, ({position}) % {tile.shape[1]}]"
        )

    own, most = f"r * {draft.threads} + tx", min(count, draft.threads)
    form = dice.pick(["one", "strided", "mirror", "vector"])
    if form == "one":
        draft.write(f"if tx == {dice.pick([0, draft.threads - 1])}: {at(str(count // 2))} = {ops.scalar()}")
    elif form == "strided":
        with draft.under(f"for r in T.serial({rounds})"):
            draft.write(f"if {own} < {count}: {at(own)} = -{at(own)}")
    elif form == "vector":
        with draft.under(f"if tx < {min(count // 4, draft.threads)}"):
            draft.write(f"for r in T.vectorized(4): {at('tx * 4 + r')} = r - {ops.scalar()}")
    else:
        draft.write(f"mirrored = {at(f'{most - 1} - tx % {most}')}")
        draft.write(f"if tx < {most}: {at('tx')} = mirrored")
    draft.grow(tile, lambda: LARGEST_INDEX)


def through_a_view(ops: Operands) -> None:
    tile, dice = ops.source(), ops.dice
    count = math.prod(tile.shape)
    rows = dice.pick([each for each in (1, 2, 3, 4, 8, tile.shape[-1]) if count % each == 0])
    shape = (count,) if rows == 1 else (rows, count // rows)
    view = f"T.reshape({tile}, {shape})"
    if dice.one_in(2):
        corner = listed([ops.corner(extent) for extent in (1, *shape)[-2:]])
        ops.draft.write(f"T.copy({ops.draft.input(tile.dtype)}[{corner}], {view})")
        ops.draft.grow(tile, lambda: 3)
    elif count <= 256 or rows > 1:
        result = ops.new(shape, [tile.dtype])
        ops.draft.write(f"T.copy({view}, {result})")
        ops.draft.grow(result, lambda: tile.bound)


def through_global_memory(ops: Operands) -> None:
    """The author's barriers make it valid to read back what the block stored."""
    draft = ops.draft
    if not draft.is_split:
        tile = ops.source()
        out, result = draft.output((draft.blocks, *tile.shape), tile.dtype), ops.new(tile.shape, [tile.dtype])
        corner = f"{out}[b, {listed(['0'] * len(tile.shape))}]"
        for line in (
            f"T.copy({tile}, {corner})",
            "T.sync_threads()",
            f"T.copy({corner}, {result})",
            "T.sync_threads()",
        ):
            draft.write(line)
        draft.grow(result, lambda: tile.bound)


def with_a_reducer(ops: Operands) -> None:
    draft, dice = ops.draft, ops.dice
    source = ops.source()
    source, axes = ops.narrowed(source, 40, source.dtype), axes_of(source.shape)
    result = ops.new((dice.pick([*source.shape, 1]),), WIDE, ["fragment"])
    reducer = f"r{result}"
    draft.write(f"{reducer} = T.alloc_reducer({result.shape}, '{result.dtype}', op='{dice.pick(['sum', 'max'])}')")
    draft.write(f"T.reducer_init({reducer}, 1)")
    with draft.under(parallel(axes)):
        draft.write(f"T.reducer_update({reducer}[{ops.index(result.shape[0], axes)}], {element(source)})")
    draft.write(f"T.finalize_reducer({reducer}, {result})")
    draft.grow(result, lambda: 1 + math.prod(source.shape) * source.bound)


def name_a_scalar(ops: Operands) -> None:
    name = f"v{len(ops.draft.lines)}"
    ops.draft.write(f"{name} = ({ops.scalar()} + {ops.dice.pick(['0', ops.scalar()])}) % {LARGEST_INDEX + 1}")
    ops.draft.names.append(name)


KINDS: list[Statement] = [
    *(several_stores, by_each_thread) * 2,
    *(in_pairs, through_a_view, through_global_memory, with_a_reducer, name_a_scalar),
]
