"""What the shared passes need to know of each NVIDIA architecture."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tile_cuda import (
    architectures,
    blackwell,
    budgets,
    clock,
    cp_async,
    headers,
    im2col,
    joint_sums,
    l2_prefetch,
    loop_prefetch,
    mma,
    multicast,
    narrow_operands,
    offsets,
    packed_arithmetic,
    pairs,
    ping_pong,
    producer,
    ptx,
    rates,
    raw_copies,
    scaled_mma,
    shifted_loads,
    shifts,
    tiles,
    tma,
    volta,
    warp_reductions,
    wgmma,
)
from tile_cuda.architectures import capability_of
from tilelang_core import ir
from tilelang_core.errors import ArgumentError
from tilelang_core.ir import explicit
from tilelang_core.plugin import Banks, Chip, Engine, Lanes, Memory, Options, Pass, Producer, Signals, SyncRule


class _Core(NamedTuple):
    shared_kib: int
    """The most that one block can have."""
    threads: int
    cluster: int = 1
    """The most blocks in one."""


_CORES = {
    70: _Core(shared_kib=96, threads=2048),
    75: _Core(shared_kib=64, threads=1024),
    80: _Core(shared_kib=163, threads=2048),
    86: _Core(shared_kib=99, threads=1536),
    87: _Core(shared_kib=163, threads=1536),
    89: _Core(shared_kib=99, threads=1536),
    90: _Core(shared_kib=227, threads=2048, cluster=16),
    **dict.fromkeys((100, 103), _Core(shared_kib=227, threads=2048, cluster=16)),
    110: _Core(shared_kib=227, threads=1536, cluster=8),
    **dict.fromkeys((120, 121), _Core(shared_kib=99, threads=1536, cluster=8)),
}
"""By compute capability."""
_VOLTA = 70
_AMPERE = 80
_HOPPER = 90

_THREADS = "threads"
_ENGINES = (
    Engine(name=_THREADS),
    Engine(name=cp_async.ENGINE, completion="counted"),
    Engine(name=wgmma.ENGINE, completion="counted"),
    Engine(name=tma.LOAD_ENGINE, completion="signalled", role=producer.ROLE, one_thread=True),
    Engine(name=cp_async.PRODUCER_ENGINE, completion="signalled", role=producer.ROLE),
    # A store still reads shared memory, which is given to another block when this one ends.
    Engine(name=tma.STORE_ENGINE, completion="counted", one_thread=True, drain=True),
)

_PASSES: tuple[Pass, ...] = (("lower", cp_async.predicate_loads), ("lower", offsets.compare_with_constants))
_HOPPER_PASSES: tuple[Pass, ...] = (
    ("synchronise", ping_pong.take_turns),
    ("layout", l2_prefetch.fetch_ahead),
    ("lower", loop_prefetch.fetch_next_iteration),
    ("lower", wgmma.share_fences),
    ("lower", shifted_loads.load_shifted),
)
_TMA_PASSES: tuple[Pass, ...] = (
    ("place", raw_copies.align_tiles),
    ("synchronise", raw_copies.bind_descriptors),
    ("lower", budgets.set_budgets),
    ("lower", tma.prefetch_descriptors),
    ("lower", producer.elect_issuer),
    ("lower", producer.elect_leaders),
)


def describe(arch: str, options: Options) -> Chip:
    """With `tl.lower_as`, one card runs what the passes make for another, as far as it has the instructions."""
    like = options.plugin.get("tl.lower_as", arch)
    if like not in architectures.NAMES:
        raise ArgumentError(f"tl.lower_as is {like!r}", fix=f"use one of {', '.join(architectures.NAMES)}")
    headers.refuse_those_of_reference(options.flags)
    chip = _describe(str(like), has_block_scales=like == arch)
    starts_early = arch == "sm_90a" and not options.plugin.get("tl.disable_dependent_launch")
    return chip.model_copy(update={"rates": rates.of(str(like), options), "starts_early": starts_early})


@functools.cache
def _describe(arch: str, has_block_scales: bool) -> Chip:
    capability = capability_of(arch)
    hopper, has_tma = arch == "sm_90a", architectures.has_own_features(arch)
    matrix_instructions = volta.instructions() if capability == _VOLTA else mma.instructions(capability)
    sparse_instructions = mma.sparse_instructions(capability)
    copy_instructions = [cp_async.INSTRUCTION] if capability >= _AMPERE else []
    if hopper:
        matrix_instructions = [*wgmma.instructions(), *matrix_instructions]
        sparse_instructions = [*wgmma.sparse_instructions(), *sparse_instructions]
    scaled_instructions = []
    if has_tma and architectures.is_geforce(arch) and has_block_scales:
        scaled_instructions = scaled_mma.instructions()
        matrix_instructions = [scaled_mma.at_full_rate(row) for row in matrix_instructions]
    row_moves = mma.row_moves(capability)
    if capability >= _AMPERE:
        matrix_instructions = [narrow_operands.with_byte_columns(row) for row in matrix_instructions]
        row_moves += narrow_operands.ROW_MOVES
    if has_tma:
        patches = [im2col.INSTRUCTION] if hopper else []
        copy_instructions = [*patches, tma.LOAD, tma.STORE, tma.ADD, cp_async.IN_PRODUCER, *copy_instructions]
    shared = Memory(
        name=ir.SHARED,
        capacity=_core(arch).shared_kib * 1024,
        alignment=tma.BOX_ALIGNMENT if has_tma else 16,
        banks=Banks(),
    )
    chip = Chip(
        name=arch,
        lanes=_lanes(capability, _core(arch)),
        memories=(shared,),
        engines=_ENGINES,
        matrix_instructions=tuple(matrix_instructions),
        sparse_instructions=tuple(sparse_instructions),
        scaled_instructions=tuple(scaled_instructions),
        copy_instructions=tuple(copy_instructions),
        row_moves=tuple(row_moves),
        sync_rules=_sync_rules(),
        signals=Signals(memory=ir.SHARED, counts_bytes=True) if capability >= _HOPPER else Signals(),
        producer=Producer(role=producer.ROLE, plan=producer.plan) if has_tma else None,
        multicast_pays=multicast.pays if hopper else None,
        tile_layout=tiles.swizzled,
        operations=_operations(arch),
        clock=clock.CLOCK,
        merges_blocks=hopper,
        passes=_passes(arch),
    )
    return blackwell.with_tensor_memory(chip, capability) if arch in blackwell.ARCHITECTURES else chip


def _core(arch: str) -> _Core:
    """PTX must fit every later card."""
    if not architectures.is_ptx(arch):
        return _CORES[capability_of(arch)]
    later = (core for capability, core in _CORES.items() if capability >= capability_of(arch))
    return _Core(*map(min, zip(*later, strict=True)))


def _operations(arch: str) -> frozenset[str]:
    found = [value for value in vars(ir.operations).values() if isinstance(value, ir.Operation)]
    found.append(explicit.ARRIVE)
    if capability_of(arch) >= _HOPPER:
        found += explicit.STORE_IN_BLOCK, explicit.SEND_TO_BLOCK, explicit.AWAIT_LAUNCH, explicit.RELEASE_LAUNCH
    if architectures.has_own_features(arch):
        found.append(explicit.REGISTER_BUDGET)
    if arch == "sm_90a":
        found.append(explicit.PIN_REGISTERS)
    return frozenset(operation.name for operation in found)


def _passes(arch: str) -> tuple[Pass, ...]:
    capability = capability_of(arch)
    passes = (*_PASSES, *_HOPPER_PASSES) if arch == "sm_90a" else _PASSES
    if architectures.has_own_features(arch):
        passes = (*passes, *_TMA_PASSES)
    if capability >= warp_reductions.SINCE:
        passes = (*passes, ("lower", warp_reductions.reduce_at_once))
    passes = (*passes, ("lower", joint_sums.sum_jointly))
    if capability >= packed_arithmetic.SINCE:
        passes = (*passes, ("lower", packed_arithmetic.compute_in_pairs))
    if capability >= pairs.SINCE:
        passes = (*passes, ("lower", pairs.convert_in_pairs))
    return (*passes, ("lower", shifts.hide_signs))


def _lanes(capability: int, core: _Core) -> Lanes:
    narrow_arithmetic = [ir.FLOAT16]
    wide_additions = [(ir.FLOAT16, 2)]
    if capability >= _HOPPER:
        narrow_arithmetic = [ir.FLOAT16, ir.BFLOAT16]
        wide_additions = [(ir.FLOAT32, 4), (ir.FLOAT16, 8), (ir.BFLOAT16, 8)]
    return Lanes(
        width=ptx.WARP,
        progress="threads",
        core_threads=core.threads,
        barriers=16,
        narrow_arithmetic=frozenset(narrow_arithmetic),
        wide_additions=tuple(wide_additions),
        max_grid=(2**31 - 1, 65535, 65535),
        max_cluster=core.cluster,
    )


def _sync_rules() -> tuple[SyncRule, ...]:
    rules = []
    # wgmma and TMA reach shared memory through the asynchronous proxy, and threads through the generic one.
    for generic in (_THREADS, cp_async.ENGINE):
        for asynchronous in (wgmma.ENGINE, tma.LOAD_ENGINE, tma.STORE_ENGINE):
            rules.append(SyncRule(first=generic, then=asynchronous, fence="async_proxy"))
    # Copiers hand some tiles on to TMA.
    rules.append(SyncRule(first=_THREADS, then=cp_async.PRODUCER_ENGINE, fence="async_proxy"))
    rules.append(SyncRule(first=cp_async.PRODUCER_ENGINE, then=wgmma.ENGINE, fence="async_proxy"))
    rules.append(SyncRule(first=cp_async.PRODUCER_ENGINE, then=tma.STORE_ENGINE, fence="async_proxy"))
    rules.append(SyncRule(first=wgmma.ENGINE, then=wgmma.ENGINE, in_order=True))
    return tuple(rules)
