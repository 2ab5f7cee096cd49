"""Calls: NumPy arrays, threads, blocks that wait, failures and printing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from tile_cpu import launch, toolchain
from tile_cpu.architectures import ARCHITECTURES
from tilelang_core.errors import ArgumentError, KernelError, ResourceError, TargetError


@tilelang.jit(target="cpu")
def row_sums(X):
    rows, columns, step = T.const("rows columns step")
    X: T.StridedTensor((rows, columns), (step, 1), "float32")
    Y = T.empty((rows,), "float32")
    with T.Kernel(rows) as row:
        x, total = T.alloc_fragment((columns,), "float32"), T.alloc_fragment((1,), "float32")
        T.copy(X[row, :], x)
        T.reduce_sum(x, total)
        Y[row] = total[0]
    return Y


@tilelang.jit(target="cpu")
def doubled(X):
    for i in T.Parallel(4):
        X[bx * 4 + i] *= 2  # noqa: F821


@tilelang.jit(target="cpu")
def meeting(Count, Seen):
    """Each block looks for a bounded time at how many have begun."""
    blocks = T.const("blocks")
    Count: T.Tensor((1,), "int32")
    Seen: T.Tensor((blocks,), "int32")
    with T.Kernel(blocks, threads=1) as block:
        T.atomic_add(Count[0], 1)
        for _ in T.serial(1 << 28):
            Seen[block] = T.atomic_load(Count[0])
            if Seen[block] >= 2:
                break


@pytest.fixture
def torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_arrays_give_arrays():
    x = np.arange(40, dtype=np.float32).reshape(4, 10)[:, :7]
    x.flags.writeable = False
    result = row_sums(x)
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, x.sum(1))
    with pytest.raises(ArgumentError, match=r"X must be torch\.float32"):
        row_sums(x.astype(np.float64))


def test_arrays_are_written_in_place_unless_they_cannot_be():
    x = np.arange(8, dtype=np.int16)
    doubled(x)
    assert x.tolist() == list(range(0, 16, 2))
    x.flags.writeable = False
    with pytest.raises(ArgumentError, match="X is read-only"):
        doubled(x)


@pytest.mark.parametrize(("threads", "first_sees"), [(1, 1), (2, 2)])
def test_blocks_run_on_as_many_threads_as_torch(torch_threads, threads, first_sees):
    torch_threads(threads)
    seen = torch.zeros(2, dtype=torch.int32)
    meeting(torch.zeros(1, dtype=torch.int32), seen)
    assert seen.tolist() == [first_sees, 2]


def test_python_runs_beside_a_kernel():
    count, seen = np.zeros(1, np.int32), np.zeros(1, np.int32)
    caller = threading.Thread(target=meeting.compile(count, seen), args=(count, seen))
    caller.start()
    while caller.is_alive() and not seen[0]:
        pass
    count[0] = 7
    caller.join()
    assert seen[0] == 7


@pytest.mark.parametrize("has_openmp", [True, False])
def test_concurrent_calls_keep_their_tiles_apart(torch_threads, monkeypatch, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(launch, "_fork_and_join", lambda: launch._on_new_threads)
    torch_threads(3)
    inputs = [torch.randint(0, 9, (200, 300 + has_openmp)).float() for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        for x, result in zip(inputs, pool.map(row_sums, inputs), strict=True):
            assert torch.equal(result, x.sum(1))


def test_a_block_may_wait_for_a_later_one_and_stops_if_that_fails(torch_threads):
    @tilelang.jit(target="cpu")
    def chain(Links: T.Tensor((9,), "int32"), failing: T.int32):
        with T.Kernel(8, threads=32) as block:
            T.device_assert(block != failing, "100% broken")
            while T.atomic_load(Links[block + 1]) == 0:
                pass
            if T.get_thread_binding() == 0:
                T.atomic_store(Links[block], Links[block + 1] + 1)

    torch_threads(1)
    links = torch.tensor([0] * 8 + [1], dtype=torch.int32)
    with pytest.raises(KernelError, match=r"an assertion fails: .*100% broken"):
        chain(links.clone(), 5)
    chain(links, -1)
    assert links.tolist() == list(range(9, 0, -1))


def test_a_grid_too_large_to_meet_is_refused():
    @tilelang.jit(target="cpu")
    def meet(blocks: T.int32):
        with T.Kernel(blocks):
            T.sync_grid()

    meet(5)
    with pytest.raises(ResourceError, match="2000 blocks that meet"):
        meet(2000)


def test_printing_matches_the_reference(capfd):
    @T.prim_func
    def main(X: T.Tensor((2,), "float16")):
        with T.Kernel(1, threads=2):
            T.print(X[T.get_thread_binding()], msg='50% "é"')

    printed = []
    for target in ("reference", "cpu"):
        tilelang.compile(main, target=target)(torch.tensor([1.5, -2]).half())
        printed.append(capfd.readouterr().out)
    assert "1.5" in printed[0]
    assert printed[1] == printed[0]


def test_code_for_another_processor_builds_but_does_not_load():
    @T.prim_func
    def main(X: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            X[0] = 1

    foreign = next(name for name in ARCHITECTURES if name not in toolchain.host_architectures())
    kernel = tilelang.compile(main, target=foreign)
    with pytest.raises(TargetError, match=f"cannot run {foreign} code"):
        kernel(torch.zeros(1, dtype=torch.int32))


def test_an_export_for_the_least_processor_runs_on_this_one(tmp_path):
    @T.prim_func
    def main(X: T.Tensor((3,), "float16")):
        with T.Kernel(3) as i:
            X[i] = T.exp2(X[i])

    tilelang.compile(main, target=toolchain.host_architectures()[-1]).export(tmp_path / "powers")
    x = torch.tensor([0, 1, 5]).half()
    tilelang.load(tmp_path / "powers")(x)
    assert x.tolist() == [1, 2, 32]
