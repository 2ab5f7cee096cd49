"""Asynchronous copies: `cp.async` and TMA. A load's destination is poison from its issue until it completes."""

from __future__ import annotations

import numpy as np

from tile_cuda.interpreter import spaces, tensor_maps
from tile_cuda.interpreter.decoding import Instruction, Step, Table
from tile_cuda.interpreter.formats import TYPES, Array, flushed
from tile_cuda.interpreter.instructions.barriers import places
from tile_cuda.interpreter.state import POISON, Block, Fault, Groups, Mbarrier, Transfer, Warp, lanes_of
from tile_cuda.interpreter.tensor_maps import TensorMap

_COPIES, _STORE_READS, _STORE_WRITES = "cp.async", "reads of bulk stores", "writes of bulk stores"
_BOX_ALIGNMENT = 128


def _groups(warp: Warp, queue: str) -> list[Groups]:
    """Each thread has groups of its own."""
    return [warp.groups[queue, lane] for lane in warp.active.numbers.tolist()]


def _copy(instruction: Instruction) -> Step:
    instruction.ignore_ordering()
    instruction.take_matching("shared|shared::cta")
    instruction.take_matching("global")
    target, source, size_operand, *rest = instruction.operands
    size = instruction.number(size_operand)
    read_target, read_source = instruction.address(target, "shared"), instruction.address(source, "global")
    if rest and rest[0] in instruction.symbols and instruction.symbols[rest[0]].bits == 1:
        raise instruction.unknown("a predicate for the size")
    read_length = instruction.reader(rest[0] if rest else size_operand, "u32")

    def step(warp: Warp) -> None:
        lanes, block = warp.active.numbers, warp.block
        ((_, _, offsets),) = spaces.locate(warp, "shared", read_target(warp), lanes, size)
        block.shared[offsets] = POISON
        block.unfenced[offsets] = False
        sources, lengths = read_source(warp)[lanes].tolist(), read_length(warp)[lanes].tolist()
        for groups, start, address, length in zip(
            _groups(warp, _COPIES), offsets[:, 0].tolist(), sources, lengths, strict=True
        ):
            if length > size:
                raise Fault(f"a copy of {size} bytes has a source of {length}")
            if length:
                spaces.check_aligned(address, size)
            data = spaces.global_bytes(block.grid, address, length) if length else block.shared[:0]
            groups.open.append(_Landing(block.shared[start : start + size], data))

    return step


class _Landing:
    """One thread's copy, filled up with zeros. Both a wait and an mbarrier may ask for it."""

    def __init__(self, target: Array, source: Array) -> None:
        self._target, self._source, self._is_done = target, source, False

    def __call__(self) -> None:
        if not self._is_done:
            self._target[: len(self._source)] = self._source
            self._target[len(self._source) :] = 0
            self._is_done = True


def _arrive_after_copies(instruction: Instruction) -> Step:
    is_counted = instruction.take("noinc")
    locate = places(instruction, instruction.operands[0])

    def step(warp: Warp) -> None:
        for lane, block, offset in locate(warp):
            barrier = spaces.mbarrier_at(block, offset)
            if not is_counted:
                barrier.pending += 1
            block.grid.transfers.append(Transfer.arrival(barrier, warp.groups[_COPIES, lane].unfinished()))

    return step


def _commit(instruction: Instruction) -> Step:
    queues = (_STORE_READS, _STORE_WRITES) if "bulk" in instruction.name else (_COPIES,)

    def step(warp: Warp) -> None:
        for queue in queues:
            for groups in _groups(warp, queue):
                groups.commit()

    return step


def _wait(instruction: Instruction) -> Step:
    queues: tuple[str, ...] = (_COPIES,)
    if "bulk" in instruction.name:
        queues = (_STORE_READS,) if instruction.take("read") else (_STORE_READS, _STORE_WRITES)
    commits = instruction.name.endswith("wait_all")
    pending = 0 if commits else instruction.number(instruction.operands[0])

    def step(warp: Warp) -> None:
        for queue in queues:
            for groups in _groups(warp, queue):
                if commits:
                    groups.commit()
                groups.wait(pending)

    return step


def leave(warp: Warp, lanes: int) -> None:
    """Those lanes have exited."""
    for lane in lanes_of(lanes).numbers.tolist():
        if (_STORE_WRITES, lane) in warp.groups:
            if warp.groups[_STORE_READS, lane].unfinished():
                raise Fault("a thread exits while its bulk store may still be reading shared memory")
            warp.block.grid.last_stores += warp.groups[_STORE_WRITES, lane].unfinished()


class _Box:
    """One thread's box of a tensor."""

    def __init__(self, block: Block, address: int, corner: list[int], start: int, shifts: list[int]) -> None:
        spaces.check_aligned(address, 64)
        spaces.check_aligned(start, _BOX_ALIGNMENT)
        tensor_map = TensorMap.decode(spaces.global_bytes(block.grid, address, tensor_maps.BYTES).tobytes())
        self.tensor = spaces.global_bytes(block.grid, tensor_map.address, tensor_map.reach)
        self.kind = tensor_map.kind
        self.inside, self.in_tensor = tensor_map.in_tensor(corner, shifts)
        self.in_shared = tensor_map.in_shared(start)
        spaces.check_shared(block, int(self.in_shared.min()), int(self.in_shared.max()) + 1)

    def load(self, block: Block, barrier: Mbarrier) -> None:
        block.shared[self.in_shared] = POISON
        block.unfenced[self.in_shared] = False

        def complete() -> None:
            if block.has_exited:
                raise Fault(f"block {block.index} has exited, and TMA still writes its shared memory")
            block.shared[self.in_shared] = 0
            block.shared[self.in_shared[self.inside]] = self.tensor[self.in_tensor]
            barrier.update(expected_bytes=-len(self.in_shared))

        block.grid.transfers.append(Transfer(barrier, complete))

    def store(self, warp: Warp, lane: int, adds: bool) -> None:
        """It may read at any time before it is waited for, so a byte that changes until then is poison."""
        offsets = self.in_shared[self.inside]
        data = spaces.seen_by_engines(warp.block, offsets)

        def read() -> None:
            data[data != warp.block.shared[offsets]] = POISON

        def write() -> None:
            self.tensor[self.in_tensor] = self._added(data) if adds else data

        warp.groups[_STORE_READS, lane].open.append(read)
        warp.groups[_STORE_WRITES, lane].open.append(write)

    def _added(self, data: Array) -> Array:
        if self.kind == "bits":
            raise Fault("TMA adds by a tensor map that gives no type of float")
        old, values = (each.view(TYPES[self.kind]) for each in (self.tensor[self.in_tensor], data))
        total: Array = flushed(flushed(old) + flushed(values)) if self.kind == "f32" else old + values
        return total.view(np.uint8)


def _tensor_copy(instruction: Instruction) -> Step:
    instruction.take_matching("[1-5]d")
    instruction.ignore("tile", "L2::cache_hint")
    is_paired = instruction.take("cta_group::2")
    target_space, source_space = instruction.space(), instruction.space()
    loads = source_space == "global"
    adds = instruction.name.startswith("cp.reduce") and bool(instruction.take_matching("add"))
    instruction.take_matching("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    target, source, *rest = instruction.operands
    space, tile, region = (target_space, target, source) if loads else (source_space, source, target)
    tensor_map, corner = instruction.elements(region)
    read_map, read_corner = instruction.address(tensor_map, "generic"), instruction.readers(corner, "s32")
    read_tile = instruction.address(tile, space)
    read_barrier = instruction.address(rest[0], space) if loads else None
    read_mask = instruction.reader(rest[1], "b16") if instruction.take("multicast::cluster") else None
    read_shifts = instruction.readers(rest[1], "u16") if instruction.take("im2col") else []

    def issue(warp: Warp, lane: int) -> None:
        block, start = spaces.in_shared(warp.block, space, int(read_tile(warp)[lane]))
        coordinates = [int(read(warp)[lane]) for read in read_corner]
        shifts = [int(read(warp)[lane]) for read in read_shifts]
        box = _Box(block, int(read_map(warp)[lane]), coordinates, start, shifts)
        if read_barrier is None:
            if min(coordinates) < 0:
                raise Fault(f"TMA cannot store at the negative coordinates {coordinates}")
            box.store(warp, lane, adds)
            return
        owner, offset = spaces.in_shared(warp.block, space, int(read_barrier(warp)[lane]))
        if is_paired and not read_mask and owner.rank // 2 == block.rank // 2:
            box.load(block, spaces.mbarrier_at(owner, offset))
            return
        if owner is not block:
            raise Fault("a TMA load and its mbarrier are in different blocks")
        ranks = lanes_of(int(read_mask(warp)[lane])).numbers if read_mask else np.array([block.rank])
        for receiver in (spaces.peer(warp.block, rank) for rank in ranks.tolist()):
            box.load(receiver, spaces.mbarrier_at(receiver, offset))

    def step(warp: Warp) -> None:
        for lane in warp.active.numbers.tolist():
            issue(warp, lane)

    return step


def _store_and_report(instruction: Instruction) -> Step:
    """`st.async`. The bytes are poison until they land, which the mbarrier of their block is then told."""
    instruction.ignore("weak")
    instruction.take_matching("mbarrier::complete_tx::bytes")
    space = instruction.space()
    target, value, counter = instruction.operands
    read_target, read_counter = instruction.address(target, space), instruction.address(counter, space)
    reads = instruction.readers(value, instruction.type)

    def issue(warp: Warp, lane: int, data: Array) -> None:
        block, start = spaces.in_shared(warp.block, space, int(read_target(warp)[lane]))
        owner, offset = spaces.in_shared(warp.block, space, int(read_counter(warp)[lane]))
        if owner is not block:
            raise Fault("an asynchronous store and its mbarrier are in different blocks")
        barrier = spaces.mbarrier_at(owner, offset)
        block.shared[start : start + len(data)] = POISON

        def complete() -> None:
            if block.has_exited:
                raise Fault(f"block {block.index} has exited, and another still writes its shared memory")
            block.shared[start : start + len(data)] = data
            barrier.update(expected_bytes=-len(data))

        block.grid.transfers.append(Transfer(barrier, complete))

    def step(warp: Warp) -> None:
        for lane in warp.active.numbers.tolist():
            issue(warp, lane, np.concatenate([read(warp)[[lane]].view(np.uint8) for read in reads]))

    return step


TABLE: Table = {
    "st.async": _store_and_report,
    **dict.fromkeys(("cp.async.ca", "cp.async.cg"), _copy),
    "cp.async.mbarrier.arrive": _arrive_after_copies,
    **dict.fromkeys(("cp.async.commit_group", "cp.async.bulk.commit_group"), _commit),
    **dict.fromkeys(("cp.async.wait_group", "cp.async.wait_all", "cp.async.bulk.wait_group"), _wait),
    **dict.fromkeys(("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"), _tensor_copy),
}
