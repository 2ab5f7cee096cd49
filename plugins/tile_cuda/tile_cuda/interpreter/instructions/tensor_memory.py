"""Blackwell's `tcgen05`, in the forms that Triton's PTX has confirmed: 64 or 128 rows, or 128 in each of a pair.

A product runs when the mbarrier of a commit is needed, and a store when its warp waits for it. A load's registers
can be used at once, since the hardware tracks them, but its cells must stay as they are until the wait.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

from tile_cuda.interpreter import spaces
from tile_cuda.interpreter.decoding import Instruction, Step, Table
from tile_cuda.interpreter.formats import TYPES, Array
from tile_cuda.interpreter.instructions import matrices
from tile_cuda.interpreter.instructions.barriers import places
from tile_cuda.interpreter.instructions.system import nothing
from tile_cuda.interpreter.instructions.warpgroups import Descriptor, SharedOperand, addresses
from tile_cuda.interpreter.state import ALL_LANES, Block, Fault, TensorMemory, Transfer, Warp
from tilelang_core.errors import UnsupportedError

_ROWS = 128
_DEPTH_BYTES = 32
_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}
_OPERAND_TYPES = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::i8": {0: "u8", 1: "s8"},
    "kind::mxf8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::mxf4": {1: "e2m1"},
    "kind::mxf4nvf4": {1: "e2m1"},
}
_RESULT_TYPES = {1: "f32", 2: "s32"}
_E2M1 = np.array([sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_PRODUCTS = "tcgen05.mma"


def _field(word: int, first: int, bits: int) -> int:
    return word >> first & (1 << bits) - 1


def descriptor_of(word: int) -> Descriptor:
    if not word >> 61:
        word &= ~(7 << 49)  # The base offset only shifts a swizzle.
    if _field(word, 46, 15) != 1 or word >> 61 not in _SWIZZLES:
        raise Fault(f"the descriptor {word:#018x} is not of version 1, or has a base offset or an unknown swizzle")
    start, leading, stride = (16 * _field(word, first, 14) for first in (0, 16, 32))
    return Descriptor(start, leading, stride, _SWIZZLES[word >> 61])


def _columns(memory: TensorMemory, address: int, count: int, first_lane: int = 0) -> slice:
    lane, column = divmod(address, 2**16)
    if lane != first_lane:
        raise Fault(f"lane {lane} of tensor memory is named, where only {first_lane} can be")
    columns = slice(column, column + count)
    if memory.is_allocated[columns].sum() < count:
        raise Fault(f"columns {column} to {columns.stop} of tensor memory are not allocated")
    return columns


def _reader(memory: TensorMemory, where: tuple[slice, slice]) -> Callable[[], Array]:
    """Reads cells later. Those that a product is to write, or that change until then, are poison."""
    before = np.where(memory.products[where] > 0, np.uint32(ALL_LANES), memory.cells[where])
    return lambda: np.where(memory.cells[where] == before, before, np.uint32(ALL_LANES))


def _in_order(memory: TensorMemory, columns: slice) -> Callable[[], Array]:
    """Reads scales later. If the engine's own copy is to write them, it takes what the copies before it have left."""
    where = slice(None), columns
    return (lambda: memory.cells[where]) if memory.is_copied[columns].all() else _reader(memory, where)


def _group_size(instruction: Instruction) -> int:
    return int(instruction.take_matching("cta_group::([12])")[1])


def _group(block: Block, size: int) -> list[Block]:
    """The block, or the two of its pair, which must both be running."""
    return [spaces.peer(block, block.rank // size * size + number) for number in range(size)]


def _allocate(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    _group_size(instruction)
    space = instruction.space()
    address, count = instruction.address(instruction.operands[0], space), instruction.number(instruction.operands[1])

    def step(warp: Warp) -> None:
        taken = warp.block.tensor_memory.is_allocated
        free = [first for first in range(0, len(taken), count) if not taken[first : first + count].any()]
        if count not in (32, 64, 128, 256, 512) or not free:
            raise Fault(f"tensor memory cannot give {count} columns")
        # The last ones, so that a kernel cannot get by with taking its address for 0.
        taken[free[-1] : free[-1] + count] = True
        spaces.store(warp, space, address(warp), np.arange(1), np.array([[free[-1]]], np.uint32).view(np.uint8))

    return step


def _deallocate(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    _group_size(instruction)
    address, count = instruction.uniform(instruction.operands[0], "u32"), instruction.number(instruction.operands[1])

    def step(warp: Warp) -> None:
        memory = warp.block.tensor_memory
        columns = _columns(memory, address(warp), count)
        memory.is_allocated[columns], memory.cells[:, columns] = False, ALL_LANES

    return step


def _check_unchanged(loaded: Array, now: Array) -> None:
    if (loaded != now).any():
        raise Fault("tensor memory was written before a load from it was waited for")


def cells_of(shape: str, repeats: int) -> tuple[Array, Array]:
    """The lane and the column of each thread's registers, counted from the address."""
    per_repeat = {"32x32b": 1, "16x128b": 2, "16x256b": 4}[shape]
    thread, register = np.indices((32, repeats * per_repeat))
    if shape == "32x32b":
        return thread, register
    if shape == "16x128b":
        return thread // 4 + register % 2 * 8, register // 2 * 4 + thread % 4
    return thread // 4 + register // 2 % 2 * 8, register // 4 * 8 + thread % 4 * 2 + register % 2


def _transfer(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    shape = instruction.take_matching("32x32b|16x128b|16x256b")[0]
    lanes, columns = cells_of(shape, int(instruction.take_matching(r"x(\d+)")[1]))
    height, count = int(lanes.max()) + 1, int(columns.max()) + 1
    loads = instruction.name == "tcgen05.ld"
    registers, location = instruction.operands if loads else reversed(instruction.operands)
    address = instruction.address(location, "tensor")
    writes = instruction.writers(registers) if loads else []
    reads = [] if loads else instruction.readers(registers, "b32")

    def step(warp: Warp) -> None:
        matrices.require_all_lanes(warp)
        memory, start = warp.block.tensor_memory, int(address(warp)[0])
        first = warp.number % 4 * 32 + (start >> 16 & 32 - height)
        where = slice(first, first + height), _columns(memory, start, count, first)
        if loads:
            read = _reader(memory, where)
            loaded = read()
            for write, values in zip(writes, loaded[lanes, columns].T, strict=True):
                write(warp, values)
            warp.groups[instruction.name].open.append(lambda: _check_unchanged(loaded, read()))
            return
        if memory.products[where].any():
            raise Fault("a store to tensor memory overtakes a product that writes there")
        stored = np.empty((height, count), np.uint32)
        stored[lanes, columns] = np.stack([each(warp) for each in reads], axis=1)
        memory.cells[where], memory.is_copied[where[1]] = ALL_LANES, False
        warp.groups[instruction.name].open.append(functools.partial(np.copyto, memory.cells[where], stored))

    return step


def _wait(instruction: Instruction) -> Step:
    instruction.needs_whole_warp()
    queue = instruction.name.replace("wait::", "")

    def step(warp: Warp) -> None:
        warp.groups[queue].commit()
        warp.groups[queue].wait(0)

    return step


def _numbers(octets: Array, kind: str) -> Array:
    if kind != "e2m1":
        return matrices.numbers(octets, kind)
    return _E2M1[np.stack([octets & 15, octets >> 4], axis=-1)].reshape(len(octets), -1)


def scales_of(cells: Array, rows: int, first_byte: int, blocks: int, is_e8m0: bool) -> Array:
    """Row `r` has a word at lane `r % 32` and column `r // 32`. Each quarter of the lanes must have the same."""
    quarters = cells.reshape(4, 32, -1)
    words = np.where((quarters == quarters[0]).all(axis=0), quarters[0], np.uint32(ALL_LANES))
    octets = words.T.copy().view(np.uint8).reshape(-1, 4)[:rows, first_byte : first_byte + blocks]
    return np.where(octets == 255, np.nan, 2 ** (octets - 127.0)) if is_e8m0 else matrices.numbers(octets, "e4m3")


def lanes_of(rows: int) -> Array:
    """Where the rows of a product lie. Each quarter of the lanes starts with a quarter of them."""
    return np.arange(_ROWS).reshape(4, -1)[:, : rows // 4].ravel()


def _block_size(instruction: Instruction, depth: int) -> int:
    """How many steps along K share a scale, if any do."""
    if not instruction.take("block_scale"):
        return 0
    size, count = instruction.take_matching("block(16|32)|scale_vec::([124])X").groups()
    return int(size) if size else depth // int(count)


def _multiply(instruction: Instruction) -> Step:
    size = _group_size(instruction)
    types = _OPERAND_TYPES[instruction.take_matching("|".join(_OPERAND_TYPES))[0]]
    block_size = _block_size(instruction, 64 if "e2m1" in types.values() else 32)
    if len(instruction.operands) != (7 if block_size else 5):
        raise instruction.unknown("so many operands")
    d, a, b, form, *scales, adds = instruction.operands
    a_is_shared = not a.startswith("[")
    reads = [instruction.address(operand, "tensor") for operand in (d, a, b, form, *scales)]
    read_adds = instruction.reader(adds, "pred")

    def issue(warp: Warp, lane: int, block: Block) -> None:
        """The part whose rows `block` has."""
        memory = block.tensor_memory
        d, a, b, form, *scales = (int(read(warp)[lane]) % 2**64 for read in reads)
        adds, n = read_adds(warp)[lane], 8 * _field(form, 17, 6)
        a_type, b_type = (types.get(_field(form, first, 3), "") for first in (7, 10))
        m, d_type = 16 * _field(form, 24, 5) // size, "f32" if block_size else _RESULT_TYPES.get(_field(form, 4, 2))
        if not (a_type and b_type and d_type) or m not in (64 * size, _ROWS) or form & 0x600F:
            raise UnsupportedError(f"the PTX interpreter does not know the instruction descriptor {form:#010x}")

        first_lane = d >> 16 & 16 * (m < _ROWS)
        lanes = first_lane + lanes_of(m)

        def shared(block: Block, word: int, rows: int, transposed: int) -> Callable[[], Array]:
            if transposed and a_type in ("tf32", "e2m1"):
                raise UnsupportedError(f"the PTX interpreter does not know transposed {a_type}")
            layout = descriptor_of(word), 0, rows, _DEPTH_BYTES, bool(transposed), 2 if "f16" in a_type else 1
            return SharedOperand(block, addresses(*layout)).read

        def held(address: int, count: int) -> Callable[[], Array]:
            return _reader(memory, (slice(None), _columns(memory, address, count, first_lane)))

        left = shared(block, a, m, _field(form, 15, 1)) if a_is_shared else held(a, _DEPTH_BYTES // 4)
        halves = [shared(each, b, n // size, _field(form, 16, 1)) for each in _group(block, size)]
        counts = (-(-rows // 32) for rows in (_ROWS, n))
        factors = [_in_order(memory, _columns(memory, *each)) for each in zip(scales, counts, strict=False)]
        columns = _columns(memory, d, n, first_lane)
        memory.products[lanes, columns] += 1

        def complete() -> None:
            rows = left() if a_is_shared else left()[lanes]
            operands = [
                _numbers(rows.view(np.uint8), a_type),
                _numbers(np.concatenate([read() for read in halves]), b_type),
            ]
            for values, read, first in zip(operands, factors, (29, 4), strict=False):
                blocks, is_e8m0 = values.shape[1] // block_size, bool(_field(form, 23, 1))
                values *= scales_of(read(), len(values), _field(form, first, 2), blocks, is_e8m0).repeat(block_size, 1)
            result = memory.cells.view(TYPES[d_type])
            result[lanes, columns] = operands[0] @ operands[1].T + (result[lanes, columns] if adds else 0)
            memory.products[lanes, columns] -= 1

        # Several commits may cover one product.
        warp.groups[_PRODUCTS, lane].open.append(functools.cache(complete))

    return _in_each_block(issue, size)


def _copy(instruction: Instruction) -> Step:
    size = _group_size(instruction)
    instruction.take_matching("32x128b")
    instruction.take_matching("warpx4")
    reads = [instruction.address(operand, "tensor") for operand in instruction.operands]

    def issue(warp: Warp, lane: int, block: Block) -> None:
        memory = block.tensor_memory
        address, word = (int(read(warp)[lane]) % 2**64 for read in reads)
        rows = SharedOperand(block, addresses(descriptor_of(word), 0, 32, 16, False))
        columns = _columns(memory, address, 4)
        memory.products[:, columns] += 1
        memory.is_copied[columns] = True

        def complete() -> None:
            memory.cells[:, columns] = np.tile(rows.read().view(np.uint32), (4, 1))
            memory.products[:, columns] -= 1

        warp.groups[_PRODUCTS, lane].open.append(functools.cache(complete))

    return _in_each_block(issue, size)


def _in_each_block(issue: Callable[[Warp, int, Block], None], size: int) -> Step:
    def step(warp: Warp) -> None:
        for lane, block in itertools.product(warp.active.numbers.tolist(), _group(warp.block, size)):
            issue(warp, lane, block)

    return step


def _commit(instruction: Instruction) -> Step:
    _group_size(instruction)
    instruction.take_matching("mbarrier::arrive::one")
    read_mask = instruction.reader(instruction.operands[1], "b16") if instruction.take("multicast::cluster") else None
    locate = places(instruction, instruction.operands[0])

    def step(warp: Warp) -> None:
        for lane, block, offset in locate(warp):
            work = warp.groups[_PRODUCTS, lane].unfinished()
            mask = int(read_mask(warp)[lane]) if read_mask else 1 << block.rank
            for receiver in (spaces.peer(block, rank) for rank in range(mask.bit_length()) if mask >> rank & 1):
                block.grid.transfers.append(Transfer.arrival(spaces.mbarrier_at(receiver, offset), work))

    return step


TABLE: Table = {
    "tcgen05.alloc": _allocate,
    "tcgen05.dealloc": _deallocate,
    "tcgen05.relinquish_alloc_permit": nothing,
    **dict.fromkeys(("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"), nothing),
    **dict.fromkeys(("tcgen05.ld", "tcgen05.st"), _transfer),
    **dict.fromkeys(("tcgen05.wait::ld", "tcgen05.wait::st"), _wait),
    "tcgen05.mma": _multiply,
    "tcgen05.cp": _copy,
    "tcgen05.commit": _commit,
}
