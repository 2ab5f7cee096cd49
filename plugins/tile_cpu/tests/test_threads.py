"""Thread-level programs whose threads part ways and wait for one another, against the reference interpreter."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import KernelError, UnsupportedError

THREADS = 64
PROGRAMS = {}


def program(body):
    """`body(X, Y, tx)` reads and writes rows of one integer for each thread."""

    @T.prim_func
    def main(X: T.Tensor((8, THREADS), "int32"), Y: T.Tensor((8, THREADS), "int32")):
        with T.Kernel(1, threads=THREADS):
            body(X, Y, T.get_thread_binding())

    return main


def case(body):
    PROGRAMS[body.__name__] = T.macro(body)


def run(body, target):
    x = torch.randint(0, 9, (8, THREADS), dtype=torch.int32, generator=torch.Generator().manual_seed(1))
    y = torch.zeros_like(x)
    tilelang.compile(program(body), target=target)(x, y)
    return y


@case
def all_read_before_any_writes(X, Y, tx):
    ring = T.alloc_shared((THREADS,), "int32")
    ring[tx] = X[0, tx]
    for step in T.serial(3):
        ring[tx] = ring[(tx + THREADS - 1) % THREADS] + step
        ring[0] += 1
    Y[0, tx] = ring[tx]
    Y[1, tx // 32] += 1


@case
def a_producer_feeds_a_consumer(X, Y, tx):
    slot = T.alloc_shared((32,), "int32")
    if tx >= 32:
        for row in T.serial(8):
            slot[tx - 32] = X[row, tx]
            T.sync_threads(1, 64)
            T.sync_threads(2, 64)
    else:
        for row in T.serial(8):
            T.sync_threads(1, 64)
            Y[row, tx] = slot[31 - tx]
            T.sync_threads(2, 64)


@case
def roles_in_separate_branches_then_a_tile(X, Y, tx):
    slot = T.alloc_shared((THREADS,), "int32")
    if tx < 32:
        for row in T.serial(4):
            T.sync_threads(1, 64)
            Y[row, tx] = slot[tx + 32]
            T.sync_threads(2, 64)
        slot[tx] = tx
    if tx >= 32:
        for row in T.serial(4):
            slot[tx] = X[row, tx]
            T.sync_threads(1, 64)
            T.sync_threads(2, 64)
    for i in T.Parallel(THREADS):
        Y[7, i] += slot[THREADS - 1 - i] + 1


@case
def a_thread_polls_for_a_later_one(X, Y, tx):
    flag = T.alloc_shared((2,), "int32")
    T.clear(flag)
    if tx == 0:
        while T.atomic_load(flag[0]) == 0:
            pass
        Y[0, 0] = flag[1]
    if tx == 40:
        flag[1] = X[0, 0] + 5
        T.atomic_store(flag[0], 1)


@case
def a_thread_polls_a_tensor_for_a_later_one(X, Y, tx):
    seen = T.alloc_shared((1,), "int32")
    for row in T.serial(2):
        if tx == 0:
            while T.atomic_load(Y[row, 0]) == 0:
                pass
        if tx == 40:
            T.atomic_store(Y[row, 0], 1)
    if tx == 0:
        while T.atomic_add(Y[2, 0], 1, return_prev=True) < 20:
            seen[0] = Y[2, 0]
    Y[3, tx] = seen[0]


@case
def a_thread_polls_with_plain_loads(X, Y, tx):
    if tx == 0:
        while Y[0, 0] == 0:
            pass
    if tx == 40:
        Y[0, 0] = 3


@case
def a_poll_keeps_what_it_saw(X, Y, tx):
    flag, seen = T.alloc_shared((1,), "int32"), T.alloc_var("int32")
    T.clear(flag)
    if tx == 0:
        while seen == 0:
            seen = T.atomic_load(flag[0])
    if tx == 40:
        T.atomic_store(flag[0], 7)
    Y[0, tx] = seen


@case
def a_tree_in_a_branch(X, Y, tx):
    sums = T.alloc_shared((THREADS,), "int32")
    sums[tx] = X[0, tx]
    if tx >= 48:
        T.thread_return()
    if X[1, tx] > 1:
        for level in T.serial(5):
            if tx < 16 >> level:
                sums[tx] += sums[tx + (16 >> level)]
            elif sums[tx - 1] > 4:
                sums[tx] = T.atomic_add(Y[1, tx], X[2, tx], return_prev=True) + level
    else:
        Y[2, tx] = sums[47 - tx]
    Y[0, tx] = sums[tx]


@case
def threads_leave_a_loop_one_by_one(X, Y, tx):
    count, seen = T.alloc_var("int32"), T.alloc_shared((THREADS,), "int32")
    for row in T.serial(8):
        if X[row, tx] == 3:
            break
        count += 1
    seen[tx] = count
    for row in T.serial(X[1, tx] % 4 + 1):
        if X[row, tx] % 2 == 0:
            continue
        Y[row, tx] = seen[(tx + row) % THREADS]


@case
def an_else_comes_after_its_if(X, Y, tx):
    seen = T.alloc_shared((THREADS,), "int32")
    T.clear(seen)
    if tx % 2 == 0:
        for row in T.serial(tx % 5):
            seen[tx] = seen[(tx + 2) % THREADS] + X[row, tx]
    else:
        Y[0, tx] = seen[tx - 1]


@case
def returned_threads_miss_no_barrier(X, Y, tx):
    seen = T.alloc_shared((THREADS,), "int32")
    value = X[0, tx] * 2
    seen[tx] = value
    if tx >= 40:
        T.thread_return()
    T.sync_threads()
    Y[0, tx] = seen[THREADS - 1 - tx] + value


@case
def warps_shuffle_for_different_times(X, Y, tx):
    total = T.alloc_var("int32")
    for row in T.serial(tx // 32 * 3 + 2):
        total += T.warp_reduce_sum(X[row, tx]) + T.any_sync(X[row, tx] + tx % 32 > 37)
    Y[0, tx] = total


@case
def parallel_loops_use_threads_own_values(X, Y, tx):
    own = T.alloc_local((2,), "int32")
    own[1] = tx
    for row in T.serial(8):
        for i in T.Parallel(THREADS):
            own[0] += X[row, i]
    for i in T.Parallel(THREADS):
        Y[0, i] = T.shfl_xor(own[0], 1) + own[1]
    halves = T.view(own, (4,), "int16")
    Y[1, tx] = halves[0] + halves[2]


@case
def copies_of_a_point_store_once(X, Y, tx):
    own = T.alloc_var("int32")
    twice = T.Fragment((32,), forward_thread_fn=lambda i, copy: i + 32 * copy, replicate=2)
    for i in T.Parallel(32, loop_layout=twice):
        own += X[0, i]
        T.atomic_add(Y[0, i], 1)
    Y[1, tx] = own


@pytest.mark.parametrize("name", PROGRAMS)
def test_cpu_agrees_with_the_reference(name):
    expected = run(PROGRAMS[name], "reference")
    assert expected.any()
    assert torch.equal(run(PROGRAMS[name], "cpu"), expected)


def test_a_branch_that_nobody_waits_in_needs_no_scheduler():
    def is_scheduled(name):
        return "for ever" in tilelang.compile(program(PROGRAMS[name]), target="cpu").get_kernel_source()

    assert is_scheduled("a_producer_feeds_a_consumer")
    assert not is_scheduled("a_tree_in_a_branch")


@pytest.mark.parametrize("memory", ["shared", "global"])
def test_threads_take_a_lock_and_count_their_tries(memory):
    @T.macro
    def body(X, Y, tx):
        shared, tries = T.alloc_shared((1, 1), "int32"), T.alloc_var("int32")
        lock = shared if memory == "shared" else Y
        T.clear(shared)
        while T.atomic_max(lock[0, 0], 1, return_prev=True) == 1:
            tries += 1
        Y[1, 0] += 1
        Y[2, tx] = tries >= 0
        T.atomic_store(lock[0, 0], 0)

    assert run(body, "cpu")[1, 0] == THREADS


def test_a_deadlock_is_an_error():
    @T.macro
    def body(X, Y, tx):
        if tx < 32:
            T.sync_threads(1, 64)
        else:
            T.sync_threads(2, 64)
        Y[0, tx] = 1

    with pytest.raises(KernelError, match="wait for one another for ever"):
        run(body, "cpu")


def test_foreign_code_is_refused():
    @T.macro
    def body(X, Y, tx):
        Y[0, tx] = T.call_extern("int32", "__clz", X[0, tx])

    with pytest.raises(UnsupportedError, match="extern"):
        run(body, "cpu")
