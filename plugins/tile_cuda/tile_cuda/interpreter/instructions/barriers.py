"""Barriers of warps, blocks and clusters, mbarriers, and fences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tile_cuda.interpreter import spaces
from tile_cuda.interpreter.decoding import Instruction, Step, Table
from tile_cuda.interpreter.instructions.system import nothing
from tile_cuda.interpreter.state import Block, Fault, Mbarrier, Meeting, Wait, Warp

_BARRIERS_OF_A_BLOCK = 16
_MOST_ARRIVALS = 2**20 - 1


def _until_over(meetings: list[Meeting]) -> Wait:
    return Wait(lambda: all(meeting.is_over() for meeting in meetings))


def _warp_barrier(instruction: Instruction) -> Step:
    read = instruction.reader(instruction.operands[0], "b32")

    def step(warp: Warp) -> Wait | None:
        if warp.active.bits == warp.live:
            return None
        meetings = []
        for members in set(read(warp)[warp.active.numbers].tolist()):
            if members not in warp.meetings or warp.meetings[members].is_over():
                warp.meetings[members] = Meeting([warp], members=members)
            warp.meetings[members].arrive(warp)
            meetings.append(warp.meetings[members])
        return _until_over(meetings)

    return step


def _block_barrier(instruction: Instruction) -> Step:
    instruction.ignore("cta", "aligned")
    waits = instruction.take_matching("sync|arrive")[0] == "sync"
    read_number, *read_count = (instruction.uniform(operand, "u32") for operand in instruction.operands)

    def step(warp: Warp) -> Wait | None:
        block, number, needed = warp.block, read_number(warp), None
        if number >= _BARRIERS_OF_A_BLOCK:
            raise Fault(f"a block has no barrier {number}")
        if read_count:
            needed, rest = divmod(read_count[0](warp), 32)
            if rest or not needed:
                raise Fault(f"a barrier counts {32 * needed + rest} threads, which are not whole warps")
        meeting = block.meetings.get(number)
        if meeting is None or meeting.is_over():
            meeting = block.meetings[number] = Meeting(block.warps, needed)
        if (meeting.needed or len(block.warps)) != (needed or len(block.warps)):
            raise Fault(f"warps meet at barrier {number} with different counts")
        meeting.arrive(warp)
        return Wait(meeting.is_over) if waits else None

    return step


def _cluster_arrive(instruction: Instruction) -> Step:
    instruction.ignore("aligned", "release", "relaxed")

    def step(warp: Warp) -> None:
        cluster = warp.block.cluster
        if cluster.meeting.is_over():
            cluster.meeting = Meeting(cluster.warps)
        cluster.meeting.arrive(warp)
        for lane in warp.active.numbers.tolist():
            if warp.cluster_meetings.setdefault(lane, cluster.meeting) is not cluster.meeting:
                raise Fault("a thread arrives at the cluster's barrier again, and has not waited for it")

    return step


def _cluster_wait(instruction: Instruction) -> Step:
    instruction.ignore("aligned", "acquire")

    def step(warp: Warp) -> Wait:
        lanes = warp.active.numbers.tolist()
        if not all(lane in warp.cluster_meetings for lane in lanes):
            raise Fault("a thread waits for the cluster's barrier, and has not arrived at it")
        return _until_over(list({warp.cluster_meetings.pop(lane) for lane in lanes}))

    return step


def _proxy_fence(instruction: Instruction) -> Step:
    """Lenient: it publishes all that the block has stored so far, whichever thread did."""
    covers_shared = not instruction.take("global")
    instruction.ignore("shared::cta", "shared::cluster")
    return lambda warp: warp.block.unfenced.fill(False) if covers_shared else None


def places(instruction: Instruction, operand: str) -> Callable[[Warp], list[tuple[int, Block, int]]]:
    """Reads an mbarrier's address: each active lane, with the block and the offset that it names."""
    instruction.ignore_ordering()
    space = instruction.space()
    read = instruction.address(operand, space)

    def locate(warp: Warp) -> list[tuple[int, Block, int]]:
        lanes = warp.active.numbers
        addresses = read(warp)[lanes].tolist()
        found = {address: spaces.in_shared(warp.block, space, address) for address in set(addresses)}
        return [(lane, *found[address]) for lane, address in zip(lanes.tolist(), addresses, strict=True)]

    return locate


def _initialise(instruction: Instruction) -> Step:
    locate, read = places(instruction, instruction.operands[0]), instruction.reader(instruction.operands[1], "u32")

    def step(warp: Warp) -> None:
        for lane, block, offset in locate(warp):
            spaces.check_aligned(offset, 8)
            spaces.check_shared(block, offset, offset + 8)
            count = int(read(warp)[lane])
            if not 1 <= count <= _MOST_ARRIVALS:
                raise Fault(f"an mbarrier cannot expect {count} arrivals")
            block.mbarriers[offset] = Mbarrier(count, count)

    return step


def _invalidate(instruction: Instruction) -> Step:
    locate = places(instruction, instruction.operands[0])

    def step(warp: Warp) -> None:
        for _, block, offset in locate(warp):
            block.mbarriers.pop(offset, None)

    return step


def _signal(instruction: Instruction) -> Step:
    arrives = instruction.name == "mbarrier.arrive"
    expects = not arrives or instruction.take("expect_tx")
    state, address, *rest = instruction.operands if arrives else ["_", *instruction.operands]
    locate, write = places(instruction, address), instruction.writer(state)
    read = instruction.reader(rest[0] if rest else "1", "u32")

    def step(warp: Warp) -> None:
        amounts, phases = read(warp).tolist(), np.zeros(32, np.uint64)
        for lane, block, offset in locate(warp):
            barrier = spaces.mbarrier_at(block, offset)
            phases[lane] = barrier.phase
            if expects:
                barrier.update(expected_bytes=amounts[lane])
            if arrives:
                barrier.update(arrivals=1 if expects else amounts[lane])
        write(warp, phases)

    return step


def _try_wait(instruction: Instruction) -> Step:
    """It has no time limit, so it always succeeds."""
    result, address, parity = instruction.operands[:3]
    locate, write, read = places(instruction, address), instruction.writer(result), instruction.reader(parity, "u32")
    succeeded = np.ones(32, bool)

    def step(warp: Warp) -> Wait:
        parities = read(warp).tolist()
        wanted = {(spaces.mbarrier_at(block, offset), parities[lane]) for lane, block, offset in locate(warp)}
        if any(parity > 1 for _, parity in wanted):
            raise Fault("the parity of a phase must be 0 or 1")
        write(warp, succeeded)
        barriers = [barrier for barrier, _ in wanted]
        return Wait(lambda: all(barrier.phase % 2 != parity for barrier, parity in wanted), barriers)

    return step


TABLE: Table = {
    "bar.warp.sync": _warp_barrier,
    **dict.fromkeys(("bar", "barrier"), _block_barrier),
    "barrier.cluster.arrive": _cluster_arrive,
    "barrier.cluster.wait": _cluster_wait,
    "mbarrier.init": _initialise,
    "mbarrier.inval": _invalidate,
    **dict.fromkeys(("mbarrier.arrive", "mbarrier.expect_tx"), _signal),
    "mbarrier.try_wait.parity": _try_wait,
    "fence.proxy.async": _proxy_fence,
    **dict.fromkeys(("membar", "fence.sc", "fence.acq_rel", "fence.acquire", "fence.mbarrier_init"), nothing),
}
