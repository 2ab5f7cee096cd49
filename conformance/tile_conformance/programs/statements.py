"""Each kind of statement that a random program can have."""

from __future__ import annotations

import math
from collections.abc import Callable

from tile_conformance.programs.draft import LARGEST_INDEX, Tile
from tile_conformance.programs.operands import WIDE, Operands, axes_of, element, listed, parallel


def store(ops: Operands, tile: Tile) -> None:
    """Each store has a tensor to itself, since nothing orders global memory."""
    draft, dice = ops.draft, ops.dice
    shape = tuple(max(1, extent + dice.pick([0, 0, 0, 8, -8, 1, -1])) for extent in tile.shape)
    # Later rounds of a loop store elsewhere, or over the same place.
    lead = ["b", *draft.counters[-1:] * (not dice.one_in(3))]
    extents = (draft.blocks, LARGEST_INDEX + 1)[: len(lead)]
    out = draft.output((*extents, *shape), "float32" if dice.one_in(4) else tile.dtype)
    if dice.one_in(4):
        with draft.under(parallel(axes_of(tile.shape))):
            draft.write(f"{out}[{listed([*lead, *'ij'[: len(shape)]])}] = {element(tile)}")
    else:
        corner = [dice.pick(["0"] * 6 + [ops.scalar(), f"{ops.scalar()} * 8"]) for _ in shape]
        # Two rounds of a loop must not store to overlapping places.
        draft.write(f"T.copy({tile}, {out}[{listed(lead + (['0'] * len(shape) if draft.counters else corner))}])")
    tile.is_unread = False


def emit(ops: Operands) -> None:
    store(ops, ops.source())


def reload(ops: Operands) -> None:
    ops.load(ops.destination(ops.dice.pick([ops.shape(), *(tile.shape for tile in ops.draft.readable)]), 3))


def copy(ops: Operands) -> None:
    source = ops.source()
    result = ops.destination(source.shape, source.bound, source)
    ops.draft.write(f"T.copy({source}, {result})")
    ops.draft.grow(result, lambda: source.bound)


def copy_slice(ops: Operands) -> None:
    source = ops.source()
    result = ops.source(
        lambda tile: tile is not source and (len(tile.shape), tile.dtype) == (len(source.shape), source.dtype),
        lambda: ops.new(tuple(ops.dice.pick(ops.draft.sizes) for _ in source.shape), [source.dtype]),
    )
    most = map(min, source.shape, result.shape)
    shape = tuple(ops.dice.pick([extent, extent, -(-extent // 2), min(extent, 3), 1]) for extent in most)
    ops.draft.write(f"T.copy({ops.window(source, shape)}, {ops.window(result, shape)})")
    ops.draft.grow(result, lambda: source.bound)


def fill(ops: Operands) -> None:
    tile = ops.source()
    shape = tuple(ops.dice.pick([extent, -(-extent // 2), 1]) for extent in tile.shape)
    ops.draft.write(f"T.fill({ops.window(tile, shape)}, {ops.dice.pick(['0', '2', ops.scalar()])})")
    ops.draft.grow(tile, lambda: 4)


def elementwise(ops: Operands) -> None:
    draft, dice = ops.draft, ops.dice
    sources = [ops.source() for _ in range(dice.pick([1, 2, 2, 3]))]
    shape = dice.pick([sources[0].shape] * 3 + [sources[0].shape[::-1], ops.shape()])
    axes = axes_of(shape)
    value = ops.value(sources, axes)
    result = ops.destination(shape[::-1] if (flips := dice.one_in(5)) else shape, value.bound(), *sources)
    indices = [f"{extent - 1} - {name}" if dice.one_in(8) else name for name, extent in axes]
    with draft.under(parallel(axes)):
        draft.write(f"{result}[{listed(indices[::-1] if flips else indices)}] = {value.text}")
    draft.grow(result, value.bound)


def update(ops: Operands) -> None:
    """In place, perhaps under a condition, in a serial loop, or over a run-time extent."""
    draft, dice = ops.draft, ops.dice
    result = ops.source(lambda tile: tile.dtype in WIDE, lambda: ops.new(ops.shape(), WIDE))
    axes, other = axes_of(result.shape), ops.source(lambda tile: tile is not result)
    header = parallel(axes)
    if dice.one_in(5):
        header = header.replace(f"({result.shape[0]}", f"(T.min({result.shape[0]}, {ops.scalar()} * 5)")
    inner = dice.pick(
        ["", "", f"if {element(result)} > 0", f"if (i + {ops.scalar()}) % 3 == 0", "for r in T.serial(3)"]
    )
    value = ops.value([other], [*axes, ("r", 3)] if inner.startswith("for") else axes)
    line = f"{element(result)} {dice.pick(['+=', '-='])} {value.text}"
    with draft.under(header):
        draft.write(f"{inner}: {line}" if inner else line)
    draft.grow(result, lambda: result.bound + 3 * value.bound())


def reduce(ops: Operands) -> None:
    draft, dice = ops.draft, ops.dice
    source, name = ops.source(), dice.pick(["sum", "max", "sum", "min", "absmax"])
    dim = dice.pick(range(len(source.shape))[::-1])
    source = ops.narrowed(source, 20000, source.dtype)
    shape = source.shape[:dim] + (1,) * (dice.one_in(6) or len(source.shape) == 1) + source.shape[dim + 1 :]
    count = source.shape[dim] if name == "sum" else 1
    if name != "absmax" and dice.one_in(3):
        result = ops.source(
            lambda t: t.shape == shape and t.dtype in WIDE and t is not source, lambda: ops.new(shape, WIDE)
        )
        draft.write(f"T.reduce_{name}({source}, {result}, dim={dim}, clear=False)")
        draft.grow(result, lambda: result.bound + count * source.bound)
    else:
        result = ops.destination(shape, count * source.bound, source)
        draft.write(f"T.reduce_{name}({source}, {result}, dim={dim})")
        draft.grow(result, lambda: count * source.bound)
    if len(source.shape) == 2 and dice.one_in(2):
        centred = ops.destination(source.shape, source.bound + result.bound, result, dtypes=WIDE)
        indices = [name if axis != dim else "0" for axis, name in enumerate("ij") if axis != dim or len(shape) == 2]
        with draft.under(parallel(axes_of(source.shape))):
            draft.write(f"{element(centred)} = T.cast({element(source)}, 'float32') - {result}[{listed(indices)}]")
        draft.grow(centred, lambda: source.bound + result.bound)


def scan(ops: Operands) -> None:
    source = ops.narrowed(ops.source(), 300, ops.dice.pick(WIDE))
    result = source if ops.dice.one_in(3) else ops.destination(source.shape, 0, source, dtypes=[source.dtype])
    name, dim = ops.dice.pick(["cumsum", "cummax"]), ops.dice.pick(range(len(source.shape)))
    ops.draft.write(f"T.{name}({source}, {result}, dim={dim}, reverse={ops.dice.one_in(2)})")
    ops.draft.grow(result, lambda: source.bound * (source.shape[dim] if name == "cumsum" else 1))


def gemm(ops: Operands) -> None:
    product(ops, None)


def product(ops: Operands, left_tile: Tile | None) -> Tile:
    draft, dice = ops.draft, ops.dice
    dtype = dice.pick(
        ["float16"] * (24 if draft.is_tidy else 6) + [each for each in draft.limits.dtypes if each != "int32"]
    )
    flip_a, flip_b, total = dice.one_in(4) and not left_tile, dice.one_in(2), "int32" if dtype == "int8" else "float32"

    def operand(rows: int, columns: int, flip: bool) -> Tile:
        return ops.new((columns, rows) if flip else (rows, columns), [dtype], ["shared"] * 5 + ["fragment"])

    chains = dice.one_in(2)
    a = left_tile or ops.source(
        lambda tile: (
            len(tile.shape) == 2
            and (chains or tile.dtype == dtype)
            and (not draft.is_tidy or tile.shape[flip_a] == draft.sizes[0])
        ),
        lambda: operand(draft.sizes[0], dice.pick(draft.sizes), flip_a),
    )
    a.is_unread = False
    a = ops.narrowed(a, 40, dtype)
    m, k = a.shape[::-1] if flip_a else a.shape
    b = ops.source(
        lambda tile: len(tile.shape) == 2 and tile.shape[flip_b] == k and tile.dtype == dtype and not dice.one_in(2),
        lambda: operand(k, dice.pick(draft.sizes), flip_b),
    )
    b = ops.narrowed(b, 40, dtype)
    n = b.shape[not flip_b]
    if a.memory == b.memory == "shared" and dice.one_in(4):
        k = -(-k // 2)

    def suits(tile: Tile) -> bool:
        return (tile.shape, tile.dtype, tile.memory) == ((m, n), total, "fragment") and tile not in (a, b)

    # A new fragment starts at zero, so it needs no clearing.
    c = dice.pick([*filter(suits, draft.readable), None]) or ops.new((m, n), [total], ["fragment"])
    if dice.one_in(4):
        draft.write(f"T.clear({c})")
    keywords = ["transpose_A=True"] * flip_a + ["transpose_B=True"] * flip_b
    keywords += dice.pick([[], [], ["clear_accum=True"], [f"clear_accum={ops.condition()}"]])
    keywords += dice.pick([[], [], ["policy=T.GemmWarpPolicy.FullRow"], ["policy=T.GemmWarpPolicy.FullCol"]])
    left, right = ops.window(a, (k, m) if flip_a else (m, k)), ops.window(b, (n, k) if flip_b else (k, n))
    draft.write(f"T.gemm({listed([left, right, c, *keywords])})")
    draft.grow(c, lambda: c.bound + k * a.bound * b.bound)
    return c


def atomic(ops: Operands) -> None:
    draft, dice = ops.draft, ops.dice
    tile = ops.source()
    source, dtype = ops.narrowed(tile, 40, tile.dtype), dice.pick(WIDE)
    form = dice.pick(["tile", "global bins", "shared bins"])
    bins = ops.new(ops.shape()[:1], [dtype], ["shared"]) if form == "shared bins" else None
    if bins and bins.memory == "shared":
        ops.load(bins)
    else:
        bins = draft.output(source.shape if form == "tile" else ops.shape()[:1], dtype, "Sum")
    if form == "tile":
        draft.write(f"T.atomic_add({bins}[{listed([dice.pick(['0', ops.scalar()]) for _ in bins.shape])}], {source})")
    else:
        with draft.under(parallel(axes := axes_of(source.shape))):
            draft.write(f"T.atomic_add({bins}[{ops.index(bins.shape[0], axes)}], {element(source)})")
    count = draft.blocks * (1 if form == "tile" else math.prod(source.shape))
    draft.grow(bins, lambda: bins.bound + count * source.bound)


def move_cursor(ops: Operands) -> None:
    """Every thread keeps the same value, so a range of threads leaves it alone."""
    if not ops.draft.is_split:
        tile = ops.source(lambda tile: tile.memory == "shared" or math.prod(tile.shape) <= 32, lambda: ops.new((1,)))
        loaded = f"T.cast({tile}[{listed([extent // 2 for extent in tile.shape])}], 'int32') % 5"
        ops.draft.write(f"cursor = {ops.dice.pick(['(cursor + 1) % 5', 'Index[cursor]', loaded])}")


def leave_round(ops: Operands) -> None:
    if ops.draft.counters and not ops.draft.is_split:
        ops.draft.write(f"if {ops.condition()}: {ops.dice.pick(['continue', 'break'])}")


Statement = Callable[[Operands], None]
KINDS: list[Statement] = [
    *(emit, copy, reload, fill, copy_slice, scan, atomic, move_cursor, leave_round),
    *(elementwise, update, reduce, gemm) * 2,
    gemm,
]
