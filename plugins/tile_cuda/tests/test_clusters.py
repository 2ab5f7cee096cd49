"""The simulator runs a pair of blocks together, and ping-pong's barriers for real, so mistakes in either fail."""

import dataclasses
import functools

import numpy as np
import pytest

from examples.plain_kernels import attention, gemm
from tile_cuda.chip import describe
from tile_cuda.semantics import SEMANTICS
from tilelang_core import ir
from tilelang_core.errors import SimulationError
from tilelang_core.passes.driver import lower
from tilelang_core.plugin import Options
from tilelang_core.simulate import machine

HOPPER = describe("sm_90a", Options())
# Rows that straddle sectors, two tiles for each block, and enough steps to go round the ring.
PAIRED = gemm.get_tir(128, 136, 328, bm=64, bn=128, threads=128)


@functools.cache
def lowered(program):
    return lower(program, HOPPER, Options(keep_tiles=True), False)


def run(result, program, change=lambda stmt: None):
    """Returns the tensors, after simulating the kernel with each statement changed."""
    (kernel,) = result.kernels
    kernel = dataclasses.replace(kernel, body=ir.rewrite(kernel.body, stmt=change))
    rng = np.random.default_rng(0)
    tensors = {param: rng.integers(-1, 2, param.dims).astype(np.float16) for param in program.params}
    machine.run(dataclasses.replace(result, kernels=(kernel,)), HOPPER, SEMANTICS, tensors)
    return [tensor.astype(np.float32) for tensor in tensors.values()]


def changing_remote_channels(**changes):
    @functools.cache
    def changed(channel):
        return dataclasses.replace(channel, **changes) if channel.remote else channel

    def change(stmt):
        if isinstance(stmt, ir.Open):
            return dataclasses.replace(stmt, channels=tuple(map(changed, stmt.channels)))
        if isinstance(stmt, ir.Signal | ir.Await):
            return dataclasses.replace(stmt, channel=changed(stmt.channel))
        return None

    return change


def test_a_pair_is_in_the_ir_and_multiplies_rightly():
    (kernel,) = lowered(PAIRED).kernels
    channels = {stmt.channel for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Signal)}
    assert kernel.cluster == 2
    assert {(channel.arrivals, channel.remote) for channel in channels} == {(1, False), (8, True)}
    a, b, c = run(lowered(PAIRED), PAIRED)
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize(("arrivals", "fault"), [(4, "race"), (7, "race"), (9, "deadlock"), (16, "deadlock")])
def test_a_wrong_arrival_count_fails(arrivals, fault):
    with pytest.raises(SimulationError, match=fault):
        run(lowered(PAIRED), PAIRED, changing_remote_channels(arrivals=arrivals))


def test_a_slot_that_only_its_own_block_frees_is_overwritten_too_soon():
    with pytest.raises(SimulationError, match=r"race on b, .* of shared memory in block"):
        run(lowered(PAIRED), PAIRED, changing_remote_channels(arrivals=4, remote=False))


@pytest.mark.parametrize(("which", "fault"), [(0, "(uninitialised read of|race on) a_b_"), (1, "ends while|has ended")])
def test_a_missing_cluster_barrier_fails(which, fault):
    barriers = [stmt for stmt in lowered(PAIRED).kernels[0].body if isinstance(stmt, ir.ClusterBarrier)]
    with pytest.raises(SimulationError, match=fault):
        run(lowered(PAIRED), PAIRED, {barriers[which]: ()}.get)


@pytest.mark.parametrize(("mask", "fault"), [(0b01, "race|deadlock"), (0b10, "race|deadlock"), (0b111, "rank 2")])
def test_a_wrong_mask_fails(mask, fault):
    def change(stmt):
        return dataclasses.replace(stmt, multicast=mask) if isinstance(stmt, ir.Copy) and stmt.multicast else None

    passes = (("synchronise", lambda ctx, body: ir.rewrite(body, stmt=change)), *HOPPER.passes)
    with pytest.raises(SimulationError, match=fault):
        run(lower(PAIRED, HOPPER.model_copy(update={"passes": passes}), Options(keep_tiles=True), False), PAIRED)


def test_a_grid_of_half_a_cluster_fails():
    odd = dataclasses.replace(lowered(PAIRED).kernels[0], grid=ir.as_exprs([3, 1, 1]))
    with pytest.raises(SimulationError, match="whole clusters"):
        run(dataclasses.replace(lowered(PAIRED), kernels=(odd,)), PAIRED)


PING_PONG = attention.get_tir(1, 3, 192, 64, False, bm=192, bn=64, threads=384)


def is_turn(stmt):
    return isinstance(stmt, ir.Call) and stmt.operation.name in ("take_turn", "give_turn")


def test_three_warpgroups_take_turns():
    assert any(map(is_turn, ir.walk(lowered(PING_PONG).kernels[0].body)))
    q, k, v, out = run(lowered(PING_PONG), PING_PONG)
    weights = np.exp(q @ k.swapaxes(2, 3) / 8)
    np.testing.assert_allclose(out, weights / weights.sum(axis=3, keepdims=True) @ v, atol=2e-3)


@pytest.mark.parametrize(("count", "fault"), [(128, "none of them waits"), (384, "deadlock")])
def test_turns_with_a_wrong_count_fail(count, fault):
    def change(stmt):
        if not is_turn(stmt):
            return None
        definition = stmt.operation.definition.replace("256", str(count))
        return dataclasses.replace(stmt, operation=dataclasses.replace(stmt.operation, definition=definition))

    with pytest.raises(SimulationError, match=fault):
        run(lowered(PING_PONG), PING_PONG, change)


def test_turns_hang_unless_the_first_is_given():
    first = next(filter(is_turn, ir.walk(lowered(PING_PONG).kernels[0].body)))
    with pytest.raises(SimulationError, match="deadlock"):
        run(lowered(PING_PONG), PING_PONG, {first: ()}.get)
