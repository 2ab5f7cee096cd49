"""Turns what Hypothesis draws into the source of a program.

Each step is a few bytes, which mean something whatever came before, so shrinking can drop any step.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from hypothesis import strategies as st

from tile_conformance.programs import hazards, orderings, ragged, serving, statements
from tile_conformance.programs.draft import INPUTS, LARGEST_INDEX, Dice, Draft, Limits
from tile_conformance.programs.operands import Operands, listed

_STEPS, _DEEPEST = 12, 2
_KINDS = (*statements.KINDS, *hazards.KINDS, *orderings.KINDS, *ragged.KINDS, *serving.KINDS)
_GRIDS = ((1,), (1,), (2,), (1,), (3,), (3,), (2, 2), (1, 2, 2))
_ROUND_SIZES = ((64,) * 7 + (128,), (32, 16, 16, 64), (32, 16, 32))
_AWKWARD_SIZES = ((8, 1, 7, 48, 100, 64), (16, 3, 24, 40, 20, 64), (4, 1, 7, 32, 48, 12))


def sources(limits: Limits) -> st.SearchStrategy[str]:
    octets = st.binary(min_size=48, max_size=48)
    steps = st.lists(st.none() | octets, min_size=_STEPS, max_size=_STEPS)
    return st.builds(lambda head, body: _source(limits, Dice(head), [*filter(None, body)]), octets, steps).filter(bool)


def _source(limits: Limits, dice: Dice, steps: list[bytes]) -> str:
    """Empty where the steps give no program, or one whose sums might be rounded."""
    is_round = dice.pick([False, True, True])
    sizes = tuple(map(dice.pick, _ROUND_SIZES if is_round else _AWKWARD_SIZES))
    counts = (128, 128, 256, 128, 64, 384) if is_round else (128, 32, 96, 64, 256, 384, 40)
    # Enough threads that a tile fits their registers.
    threads = dice.pick([count for count in counts if max(sizes) ** 2 <= 128 * count and count <= limits.threads])
    grid = dice.pick(_GRIDS)
    draft = Draft(limits, sizes, threads, math.prod(grid), is_tidy=is_round and not dice.one_in(4))
    _block(draft, steps, 0)
    _store_unread(draft, dice)
    if not draft.outputs or not draft.is_exact or len(draft.outputs) > 20:
        return ""
    extents = [
        dice.pick([5, 2, 3]) * max(sizes) + dice.pick([0, 16] if draft.is_tidy else [0, 8, -1, 2]) for _ in range(2)
    ]
    offset = int(dice.one_in(5) and not draft.is_tidy)
    return _text(draft, grid, extents, is_dynamic=dice.one_in(4), offset=offset)


def _store_unread(draft: Draft, dice: Dice, memories: Sequence[str] = ("shared", "fragment")) -> None:
    for tile in draft.readable:
        if tile.is_unread and tile.memory in memories:
            statements.store(Operands(draft, dice), tile)


def _block(draft: Draft, steps: list[bytes], depth: int) -> None:
    while steps:
        ops = Operands(draft, Dice(steps[0]))
        kind = ops.dice.pick([*_KINDS, *[None] * (22 if draft.is_tidy else 11)])
        if kind:
            kind(ops)
            steps = steps[1:]
            continue
        end = 1 + ops.dice.pick([1, 2, 3, 4]) * (depth < _DEEPEST)
        nested, steps = steps[1:end], steps[end:]
        if nested:
            forms = [*[_loop] * 3, _branch, _split, _while, _interrupted, *[_products] * (4 if draft.is_tidy else 1)]
            ops.dice.pick(forms)(ops, nested, depth + 1)


@contextlib.contextmanager
def _maybe(ops: Operands, header: str, trips: int = 1) -> Iterator[None]:
    """A block that may not run. Fragments start at zero, but what it first writes to shared memory is lost."""
    draft, before = ops.draft, list(ops.draft.readable)
    with draft.under(header, trips):
        yield
        lost = [tile for tile in draft.readable if tile.memory == "shared" and tile not in before]
        for tile in lost:
            if tile.is_unread:
                statements.store(ops, tile)
    draft.readable = [tile for tile in draft.readable if tile not in lost]


@contextlib.contextmanager
def _counting(ops: Operands, depth: int) -> Iterator[None]:
    counter, trips = f"k{depth}", ops.dice.pick(["2", "4", "3", "1", "5", "0", "b", *["n"] * 2, *[ops.scalar()] * 3])
    stages = ops.dice.pick([0, 2, 3, 2, 1, 4])
    bounds = f"{ops.scalar()}, {trips}" if ops.dice.one_in(5) else trips
    header = f"T.Pipelined({bounds}, num_stages={stages})" if stages else f"T.serial({bounds})"
    ops.draft.counters.append(counter)
    with _maybe(ops, f"for {counter} in {header}", max(1, int(trips)) if trips.isdigit() else LARGEST_INDEX):
        yield
    ops.draft.counters.pop()


def _loop(ops: Operands, steps: list[bytes], depth: int) -> None:
    with _counting(ops, depth):
        _block(ops.draft, steps, depth)


def _products(ops: Operands, steps: list[bytes], depth: int) -> None:
    """The loop that compilers work hardest on: a product, other work, and perhaps a second product of the first."""
    draft, before = ops.draft, list(ops.draft.readable)
    with _counting(ops, depth):
        first = statements.product(Operands(draft, Dice(steps[0])), None)
        _block(draft, steps[1:-1], depth)
        if steps[1:]:
            statements.product(Operands(draft, Dice(steps[-1])), first)
        # Storing what the loop only used would keep it from being fetched ahead.
        for tile in draft.readable:
            tile.is_unread &= tile.memory != "shared" or tile in before


def _interrupted(ops: Operands, steps: list[bytes], depth: int) -> None:
    """A tile outlives a loop only because a jump skips the statement that would overwrite it."""
    draft, dice = ops.draft, ops.dice
    if draft.is_split:
        return _block(draft, steps, depth)
    kept = ops.load(ops.new(ops.shape(), memories=["shared", "shared", "fragment"]))
    with _maybe(ops, f"for round{depth} in T.serial(3)", 3):
        with _maybe(ops, f"if {dice.pick([f'round{depth} < 3 + b', 'True', ops.condition()])}"):
            with _counting(ops, depth):
                statements.store(ops, ops.load(kept))
                _block(draft, steps, depth)
            draft.write(f"if round{depth} == {dice.pick([2, 1])}: {dice.pick(['break', 'continue'])}")
        draft.write(f"T.clear({kept})")
    kept.is_unread = True
    return None


def _while(ops: Operands, steps: list[bytes], depth: int) -> None:
    draft, left = ops.draft, f"left{len(ops.draft.lines)}"
    if draft.is_split and draft.threads % 64:
        return _loop(ops, steps, depth)  # Threads that are not whole warps have no barrier in a loop of their own.
    draft.write(f"{left} = T.alloc_var('int32', {ops.scalar()})")
    with _maybe(ops, f"while {left} > 0", LARGEST_INDEX):
        draft.write(f"{left} -= 1")
        draft.write(f"k{depth} = {left} % {LARGEST_INDEX + 1}")
        draft.counters.append(f"k{depth}")
        _block(draft, steps, depth)
    draft.counters.pop()
    return None


def _branch(ops: Operands, steps: list[bytes], depth: int) -> None:
    cut = ops.dice.pick([len(steps), math.ceil(len(steps) / 2)])
    for header, arm in ((f"if {ops.condition()}", steps[:cut]), ("else", steps[cut:])):
        if arm:
            with _maybe(ops, header):
                _block(ops.draft, arm, depth)


def _split(ops: Operands, steps: list[bytes], depth: int) -> None:
    """Two ranges of threads work at once, so only one of them uses earlier tiles. Each has its own fragments."""
    draft = ops.draft
    if draft.is_split or not draft.limits.has_lanes or max(draft.sizes) ** 2 > 64 * draft.threads:
        return _block(draft, steps, depth)
    cut, before = ops.dice.pick([len(steps), math.ceil(len(steps) / 2)]), draft.readable
    boundary = ops.dice.pick([count for count in (draft.threads // 2, 32, 128) if count < draft.threads])
    header, visible = f"if tx {ops.dice.pick(['<', '>='])} {boundary}", [t for t in before if t.memory == "shared"]
    draft.is_split = True
    for line, arm, tiles in ((header, steps[:cut], visible), ("else", steps[cut:], [])):
        if arm:
            draft.readable = tiles
            with draft.under(line):
                _block(draft, arm, depth)
                _store_unread(draft, ops.dice, ["fragment"])
            before += [tile for tile in draft.readable if tile.memory == "shared" and tile not in before]
    draft.is_split, draft.readable = False, before
    return None


def _text(draft: Draft, grid: tuple[int, ...], extents: list[int], is_dynamic: bool, offset: int) -> str:
    body, shape = "\n".join(draft.lines), "(rows, columns)" if is_dynamic else f"({listed(extents)})"
    used = [(name, dtype) for dtype, name in INPUTS.items() if f"{name}[" in body]
    params = [f"{name}: T.Tensor({shape}, '{dtype}')" for name, dtype in used]
    params += [f"Index: T.Tensor(({LARGEST_INDEX + 1},), 'int32')"] * ("Index[" in body)
    params += [f"{out}: T.Tensor({out.shape}, '{out.dtype}')" for out in draft.outputs]
    blocks = ["b"] if len(grid) == 1 else ["bx", "by", "bz"][: len(grid)]
    number = " + ".join(f"{block} * {math.prod(grid[:axis])}" for axis, block in enumerate(blocks))
    opening = [f"b = {number}", "T.use_swizzle(2)"][: len(grid) - 1]
    opening += [f"{tile} = T.alloc_{tile.memory}({tile.shape}, '{tile.dtype}')" for tile in draft.tiles]
    opening += ["cursor = T.alloc_var('int32', 1)"] * ("cursor" in body)
    opening += ["tx = T.get_thread_binding()"] * ("tx" in body)
    lines = [
        "import tilelang.language as T\n",
        f"INPUT_SHAPE, OFFSET = ({listed(extents)}), {offset}",
        *["rows, columns = T.dynamic('rows, columns')"] * is_dynamic,
        "\n\n@T.prim_func\ndef main(",
        *(f"    {param}," for param in (*params, "n: T.int32")),
        "):",
        f"    with T.Kernel({listed(grid)}, threads={draft.threads}) as ({listed(blocks)}):",
        *(f"        {line}" for line in (*opening, *draft.lines)),
    ]
    return "\n".join(lines) + "\n"
