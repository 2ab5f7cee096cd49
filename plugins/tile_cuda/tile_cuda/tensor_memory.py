"""Blackwell's tensor memory: 128 lanes by 512 columns of 32-bit cells, which hold the accumulators of `tcgen05`.

The core sees it as bytes, column after column. Threads reach it only by copies of 16 lanes at a time, which leave a
fragment in the layout of `mma.sync`. Warp w reaches the 32 lanes from 32 * (w % 4).

    copy(c_held, c)      ->      tcgen05_ld_16x256b_x8(&c[0], tensor_base, &c_held[this warp's row, 0]); ...
                                 wait; fence
"""

from __future__ import annotations

import functools
import math

from tile_cuda import producer, ptx
from tile_cuda.ptx import WARP, WARPGROUP
from tilelang_core import ir
from tilelang_core.layout import ADDRESS, SLOT, Layout
from tilelang_core.lowering import Context
from tilelang_core.plugin import CopyInstruction, Memory

NAME = "tensor"
LOAD_ENGINE = "tcgen05_ld"
STORE_ENGINE = "tcgen05_st"
FENCE = "before_thread_sync"
"""What threads pass between their accesses and a signal. Its counterpart is printed after each `Await`."""

LANES = 128
COLUMNS = 512
_CELL_BYTES = 4
COLUMN_BYTES = LANES * _CELL_BYTES
_STRIP = 16
"""The lanes that one instruction moves."""
_STEP = 8
"""The elements of a row that each repeat of it moves."""
_MOST_WORDS = 32
"""The registers of one move. They cannot spill."""
_BESIDE_MOVE = 20
"""The further registers that ptxas then insists on."""

BASE = ir.Var("tensor_base", ir.UINT32)
"""The address of the block's first column, which `columns.allocate` binds."""
CELL = ptx.function(
    "tl_cell",
    "unsigned byte",
    [f"return byte % {COLUMN_BYTES} / {_CELL_BYTES} << 16 | byte / {COLUMN_BYTES};"],
    "unsigned",
)
"""The hardware's address of a byte, counted from `BASE`."""


def rows_at_once(rows: int) -> int:
    """The M of the instructions that cover so many rows."""
    return LANES if rows % LANES == 0 else LANES // 2


def is_folded(tile: ir.Buffer) -> bool:
    """Whether an accumulator of 64 rows is so wide that its right half goes to the lanes which those leave free."""
    rows, columns = tile.dims[-2:]
    is_wide = (tile.dtype.bits == 32 or tile.memory == ir.FRAGMENT) and columns in (384, 512)
    return is_wide and rows_at_once(rows) < LANES and not tile.held_by_engine


def tile_layout(rows: int, columns: int, element_bytes: int, folded: bool = False) -> Layout:
    """A row has a lane, and narrow elements share a cell. Instructions of 64 rows use half of each warp's lanes."""
    m = rows_at_once(rows)
    packed = _CELL_BYTES // element_bytes
    width = columns // 2 if folded else columns
    lanes = [(m // 4, 0, 1), (LANES // m, 1 if folded else None, width), (4, 0, m // 4)]
    return Layout.memory((rows, columns), [(packed, 1, 1), *lanes, (width // packed, 1, packed), (rows // m, 0, m)])


def register_layout(rows: int, columns: int, threads: int) -> Layout | None:
    """How threads hold a tile that they copy. Warpgroups take different rows if they can, so that warps reduce them."""
    m = rows_at_once(rows)
    groups, stray_threads = divmod(threads, WARPGROUP)
    if stray_threads:
        return None
    tiles, strips = rows // m, m // 4 // _STRIP
    by_tile = math.gcd(groups, tiles)
    by_strip = math.gcd(groups // by_tile, strips)
    across = groups // by_tile // by_strip
    if columns % (across * _STEP):
        return None
    width = columns // across
    warps = [(4, 0, m // 4), (by_strip, 0, _STRIP), (by_tile, 0, m), (across, 1, width)]
    repeats = [(width // _STEP, 1, _STEP), (strips // by_strip, 0, _STRIP), (tiles // by_tile, 0, m * by_tile)]
    return Layout.registers((rows, columns), [(4, 1, 2), (8, 0, 1), *warps], [(2, 1, 1), (2, 0, 8), *repeats])


def _scale_digits(lines: int, count: int) -> list[tuple[int, int | None, int]]:
    """Those beyond a lane's: line r is in column r // 32, and each further four scales take the next few columns."""
    return [(-(-lines // LANES) * LANES // WARP, 0, WARP), (-(-count // _CELL_BYTES), 1, _CELL_BYTES)]


def scale_layout(lines: int, count: int) -> Layout:
    """A cell has four scales of a line, whose lane is its number modulo 32. Each quarter of the lanes has them all."""
    lanes = [(_CELL_BYTES, 1, 1), (WARP, 0, 1), (LANES // WARP, None, 0)]
    return Layout.memory((lines, count), [*lanes, *_scale_digits(lines, count)])


def _holds_scales(tile: ir.Buffer) -> bool:
    return tile.dtype == ir.UINT8 and not tile.held_by_engine


def _arrange(tile: ir.Buffer) -> Layout | None:
    """The matrices of a stack follow one another."""
    if len(tile.shape) < 2:
        return None
    *stack, rows, columns = tile.dims
    if _holds_scales(tile):
        return scale_layout(rows, columns)
    step = _CELL_BYTES if tile.dtype in (ir.UINT32, ir.INT32) else _STEP  # An author's scales come in fours.
    if rows % rows_at_once(rows) or columns % step or tile.dtype.bits not in (16, 32):
        return None
    matrix = tile_layout(rows, columns, tile.dtype.bytes, is_folded(tile)).spec(ADDRESS)
    inner = [(extent, None if dim is None else dim + len(stack), stride) for extent, dim, stride in matrix]
    return Layout.memory(tile.dims, [*inner, *((stack[dim], dim, 1) for dim in reversed(range(len(stack))))])


def is_whole_tiles(ctx: Context, part: ir.Region, columns: int) -> bool:
    """Whether a slice takes its lanes as a tile of its own shape would, and starts at a multiple of `columns`."""
    (rows,) = ir.as_ints(part.extents[-2:-1])
    m = rows_at_once(part.buffer.dims[-2])
    starts_well = ctx.prover.divides(m, part.origin[-2]) and ctx.prover.divides(columns, part.origin[-1])
    return rows % m == 0 and rows_at_once(rows) == m and starts_well


def _registers(ctx: Context, part: ir.Region, threads: int) -> Layout | None:
    if _holds_scales(part.buffer):
        slots = [(_CELL_BYTES, 1, 1), *_scale_digits(*part.buffer.dims)]
        return Layout.registers(part.buffer.dims, [(WARP, 0, 1), (threads // WARP, None, 0)], slots)
    if not part.buffer.layout or part.shape != part.extents[-2:] or not is_whole_tiles(ctx, part, _STEP):
        return None
    rows, columns = ir.as_ints(part.shape)
    return register_layout(rows, columns, threads)


@functools.cache
def _move(loads: bool, dtype: ir.DType, repeats: int) -> ir.Operation:
    shape, words = f"16x{_STEP * dtype.bits}b", repeats * _STEP * _STRIP // WARP * dtype.bits // 32
    if dtype == ir.UINT8:
        shape, words = "32x32b", repeats
    word, constraint = ("float", "f") if dtype == ir.FLOAT32 else ("unsigned", "r")
    opcode = f"tcgen05.{'ld' if loads else 'st'}.sync.aligned.{shape}.x{repeats}.b32"
    address = '"r"(base + cell)'
    if loads:
        text = f"{opcode} {ptx.operands(0, words)}, [%{words}];"
        body = ptx.asm(text, ptx.registers(f"={constraint}", "words", words), [address])
    else:
        text = f"{opcode} [%0], {ptx.operands(1, words)};"
        body = ptx.asm(text, (), [address, *ptx.registers(constraint, "words", words)])
    name = f"tcgen05_{'ld' if loads else 'st'}_{shape}_x{repeats}_{dtype}"
    parameters = "void* registers, unsigned base, unsigned cell"
    return ptx.operation(name, parameters, f"{word}* words = ({word}*)registers;", body)


def _expand(ctx: Context, copy: ir.Copy, signal: ir.Signal | None) -> ir.Block:
    loads = copy.src.buffer.memory == NAME
    engine = LOAD_ENGINE if loads else STORE_ENGINE
    registers = copy.dst.buffer.registers if loads else None
    loaded = (ir.Address(registers, (ir.ZERO,), "rw", registers.dims[0]),) if registers else ()
    finish = ir.Commit(engine), ir.Wait(engine, 0, may_settle=loaded), ir.Fence(FENCE)
    if _holds_scales(copy.dst.buffer):
        return ir.when(ctx.warp < LANES // WARP, (*_store_scales(ctx, copy), *finish))
    return (*_in_strips(ctx, copy, loads, engine), *finish)


def _words_at_once(ctx: Context) -> int:
    threads = -(-(ctx.launch.threads + ctx.launch.added_threads) // WARPGROUP) * WARPGROUP
    room = max(producer.registers_at_launch(ctx, threads) - _BESIDE_MOVE, _STEP * _STRIP // WARP)
    return min(1 << room.bit_length() - 1, _MOST_WORDS)


def _store_scales(ctx: Context, copy: ir.Copy) -> ir.Block:
    """Each of four warps fills its own quarter of the lanes."""
    fragment, tile = copy.src.buffer, copy.dst.buffer
    cells = fragment.held.slots // _CELL_BYTES
    repeats = math.gcd(cells, _words_at_once(ctx))
    quarter = BASE + ir.cast(ctx.warp * (WARP << 16), ir.UINT32)
    first = ir.Address(tile, (ir.ZERO, ir.ZERO), "w", 0)

    def store(number: ir.Expr) -> list[ir.Stmt]:
        registers = ir.Address(fragment.registers, (number * repeats * _CELL_BYTES,), "r", repeats * _CELL_BYTES)
        base = quarter + ir.cast(number * repeats, ir.UINT32)
        return [ir.Call(_move(False, ir.UINT8, repeats), (registers, base, first), engine=STORE_ENGINE)]

    return ctx.repeat("part", cells // repeats, store)


def _in_strips(ctx: Context, copy: ir.Copy, loads: bool, engine: str) -> ir.Block:
    tile, fragment = (copy.src, copy.dst.buffer) if loads else (copy.dst, copy.src.buffer)
    layout = fragment.held
    slots_per_repeat = _STEP * _STRIP // WARP
    first_lane = ctx.warp % (layout.threads // WARP) * WARP
    across = next((each.extent for each in layout.on(SLOT) if (each.dim, each.stride) == (1, _STEP)), 1)
    repeats = math.gcd(
        across, _words_at_once(ctx) // slots_per_repeat
    )  # So no move crosses the middle of a folded tile.
    slots = repeats * slots_per_repeat

    def move(number: ir.Expr) -> list[ir.Stmt]:
        corner = [ctx.prover.simplify(each) for each in layout.coordinates(first_lane, number * slots)]
        registers = ir.Address(fragment.registers, (number * slots,), "w" if loads else "r", slots)
        cell = ir.Address(tile.buffer, tile.at(corner), "r" if loads else "w", 0)
        return [ir.Call(_move(loads, fragment.dtype, repeats), (registers, BASE, cell), engine=engine)]

    return ctx.repeat("part", layout.slots // slots, move)


MEMORY = Memory(name=NAME, capacity=COLUMNS * COLUMN_BYTES, alignment=16 * COLUMN_BYTES, arrange=_arrange)
LOAD = CopyInstruction(
    name="tcgen05.ld",
    source=NAME,
    destination=ir.FRAGMENT,
    engine="",
    registers=_registers,
    threads=WARPGROUP,
    expand=_expand,
)
STORE = LOAD.model_copy(update={"name": "tcgen05.st", "source": ir.FRAGMENT, "destination": NAME})
