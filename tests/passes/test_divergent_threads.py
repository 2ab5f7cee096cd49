"""Programs whose threads differ in what they hold or where they go. Each gives what `reference` does, or is refused."""

import linecache
import re

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import KernelError, ResourceError

THREADS = 128
RIGHT, REFUSED = {}, {}


def right(body):
    RIGHT[body.__name__] = T.macro(body)


def refused(cause):
    return lambda body: REFUSED.update({body.__name__: (T.macro(body), cause)})


def run(body, target):
    @T.prim_func
    def main(X: T.Tensor((8, 256), "int32"), Y: T.Tensor((8, 256), "int32")):
        with T.Kernel(1, threads=THREADS):
            body(X, Y, T.get_thread_binding())

    x = torch.randint(0, 9, (8, 256), dtype=torch.int32, generator=torch.Generator().manual_seed(1))
    y = torch.zeros_like(x)
    tilelang.compile(main, target=target)(x, y)
    return y


@right
def a_copy_after_some_threads_return(X, Y, tx):
    if X[0, tx] > 2:
        T.thread_return()
    T.copy(X[1, :], Y[1, :])
    Y[2, tx] = 1


@right
def no_copy_after_all_threads_return(X, Y, tx):
    Y[0, tx] = 1
    if X[0, tx] < 99:
        T.thread_return()
    T.copy(X[1, :], Y[1, :])


@right
def a_return_from_within_two_loops(X, Y, tx):
    for row in T.serial(3):
        for k in T.serial(2):
            if X[row, tx + k] == 0:
                T.thread_return()
            Y[row, tx] += 1
        T.fill(Y[row + 4, :], row + 1)
    Y[7, tx] = 5


@right
def a_team_within_a_condition_on_data(X, Y, tx):
    if X[0, tx] == 3:
        if tx < 32:
            T.fill(Y[0, :], 1)
        else:
            T.fill(Y[1, :], 2)
    elif X[0, tx] == 99:
        T.fill(Y[2, :], 3)
    else:
        Y[3, tx] = 4


@right
def threads_chosen_through_a_variable_or_in_stripes(X, Y, tx):
    row = T.alloc_var("int32")
    row += tx
    if row < 32:
        T.copy(X[0, :], Y[0, :])
    if tx % 2 == 0:
        for i in T.Parallel(256):
            Y[1, i] = i
    if tx < 64 and X[0, tx] > 4:
        T.fill(Y[2, :], 7)


@right
def the_winner_of_an_atomic_reduces(X, Y, tx):
    tile, sums = T.alloc_fragment((4, 256), "int32"), T.alloc_fragment(4, "int32")
    if T.atomic_add(Y[0, 0], 1, return_prev=True) == 77:
        T.copy(X[0:4, :], tile)
        T.reduce_sum(tile, sums, dim=1)
        T.copy(sums, Y[1, 0:4])


@right
def a_gemm_under_a_random_number(X, Y, tx):
    a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
    for i, j in T.Parallel(64, 32):
        a[i, j] = X[i % 8, i + j]
    T.rng_init(3)
    if T.rng_rand_float() < 0.3:
        T.gemm(a, a, c, transpose_B=True)
    T.copy(c[0:8, :], Y[:, 0:64])


@right
def loops_that_threads_leave_one_by_one(X, Y, tx):
    row = T.alloc_var("int32")
    while row < X[0, tx] % 4:
        T.copy(X[row, :], Y[row, :])
        row += 1
    for k in T.serial(tx % 3):
        T.fill(Y[4 + k, :], k + 1)
    for k in T.serial(2):
        if X[k, tx] > 6:
            continue
        if X[k, tx] == 0:
            break
        for i in T.Parallel(128):
            Y[6 + k, 128 + i] = row * 0 + k + 1
        Y[6 + k, tx] = row


@right
def a_warp_names_its_own_row(X, Y, tx):
    own = T.alloc_local(2, "int32")
    own[0], own[1] = tx, 3
    if tx >= 96:
        T.copy(X[tx // 32, :], Y[own[1], :])
    if tx < 32:
        T.fill(Y[0, :], T.warp_reduce_max(X[0, tx]))
    Y[1, tx // 32] = T.warp_reduce_sum(X[1, tx])


@right
def neighbours_in_shared_memory_under_a_condition(X, Y, tx):
    seen = T.alloc_shared(THREADS, "int32")
    T.clear(seen)
    if X[0, tx] > 2:
        seen[tx] = tx
        Y[0, tx] = seen[127 - tx]
        seen[tx] = seen[(tx + 33) % 128] + 1
    else:
        Y[1, tx] = seen[(tx + 64) % 128]
    Y[2, tx] = seen[tx]


@right
def neighbours_in_shared_memory_in_uneven_loops(X, Y, tx):
    seen, rounds = T.alloc_shared(THREADS, "int32"), T.alloc_var("int32")
    seen[tx] = tx
    for k in T.serial(X[0, tx]):
        seen[tx] += seen[(tx + 37) % 128] % 5 + k
    while seen[127 - tx] % 4 != 0:
        seen[tx] += 1
        rounds += 1
        if rounds == 3:
            break
    Y[0, tx] = seen[tx]


@right
def one_team_reads_what_the_other_writes(X, Y, tx):
    seen = T.alloc_shared(64, "int32")
    if tx < 64:
        seen[tx] = X[0, tx]
    else:
        Y[0, tx] = seen[127 - tx]


@right
def a_team_meets_after_some_of_it_return(X, Y, tx):
    seen = T.alloc_shared(64, "int32")
    if tx < 64:
        seen[tx] = 1
        if X[0, tx] > 4:
            T.thread_return()
        seen[tx] = tx
        Y[0, tx] = seen[63 - tx]


@right
def barriers_that_only_some_threads_reach(X, Y, tx):
    if tx < 64:
        Y[0, tx] = tx
        T.sync_threads()
        Y[1, tx] = Y[0, 63 - tx]
    if X[0, tx] > 4:
        Y[2, tx] = tx
        T.sync_threads()
        Y[3, tx] = Y[2, 127 - tx]


@right
def all_threads_update_one_element_of_a_tensor(X, Y, tx):
    for k in T.serial(3):
        Y[0, 0] += k + 1
    old = Y[0, 0]
    Y[0, 0] = old * 2
    Y[1, tx] = old


@right
def shares_of_a_sum_are_collected(X, Y, tx):
    total, few = T.alloc_var("int32"), T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    T.atomic_add(Y[0, 0], total)
    for i in T.Parallel(16):
        few += X[1, i]
    T.atomic_add(Y[0, 1], few)
    Y[1, tx] = total


@right
def shares_of_a_sum_over_rows_count_once(X, Y, tx):
    tile, sums, total = T.alloc_fragment((8, 256), "int32"), T.alloc_fragment(8, "int32"), T.alloc_var("int32")
    T.copy(X, tile)
    T.reduce_sum(tile, sums, dim=1)
    for i in T.Parallel(8):
        total += sums[i]
    T.atomic_add(Y[0, 0], total)


@right
def each_thread_keeps_a_column_between_loops(X, Y, tx):
    total = T.alloc_var("int32")
    for row in T.serial(8):
        for i in T.Parallel(THREADS):
            total += X[row, i]
    for i in T.Parallel(THREADS):
        Y[0, i] = total


@right
def one_thread_is_chosen_by_a_bound(X, Y, tx):
    last = X[0, 0] * 0 + 127
    if tx >= last:
        Y[0, 0] = X[0, tx] + 1
    if T.get_block_binding() * THREADS + tx < 1:
        Y[0, 1] = X[1, tx]


@right
def a_pipeline_after_some_threads_return(X, Y, tx):
    tile, sums = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
    if X[0, tx] > 4:
        T.thread_return()
    for row in T.Pipelined(8, num_stages=2):
        T.copy(X[row, :], tile)
        for i in T.Parallel(256):
            sums[i] += tile[255 - i]
    for row in T.Pipelined(X[1, tx] % 4, num_stages=2):
        T.copy(X[row, :], tile)
        T.cumsum(tile)
        T.copy(tile, Y[1 + row, :])
    T.copy(sums, Y[0, :])


@right
def shares_are_collected_warp_by_warp(X, Y, tx):
    total, of_warps = T.alloc_var("int32"), T.alloc_shared(4, "int32")
    for i in T.Parallel(256):
        total += X[0, i]
    total = T.warp_reduce_sum(total)
    if tx % 32 == 0:
        of_warps[tx // 32] = total
    if tx < 32:
        total = T.warp_reduce_sum(T.if_then_else(tx < 4, of_warps[tx % 4], 0))
        if tx == 0:
            Y[0, 0] = total


@right
def a_loop_can_tell_its_thread(X, Y, tx):
    own = X[0, tx]
    for i in T.Parallel(256):
        Y[0, i] = own
    for i, j in T.Parallel(3, 100):
        Y[1 + i, j] = tx


@right
def random_numbers_in_parallel_loops(X, Y, tx):
    T.rng_init(5)
    for i, j in T.Parallel(4, 256):
        Y[i, j] = T.rng_rand() % 1000
    for i, j in T.Parallel(3, 77):
        Y[4 + i, j] = T.rng_rand() % 1000
    for i in T.Parallel(X[0, 0] + 200):
        Y[7, i] = T.rng_rand() % 1000


@right
def vectorized_loops_with_dependences(X, Y, tx):
    own = T.alloc_local(9, "int32")
    if tx == 0:
        for j in T.vectorized(32):
            Y[0, j + 4] = Y[0, j + 3] + 1
        for j in T.vectorized(32):
            Y[1, j + 8] = Y[1, j + 4] + X[1, j]
        for j in T.vectorized(16):
            Y[2, j] = X[2, j]
            Y[3, j] = Y[2, 3] + Y[2, 15 - j]
        for j in T.vectorized(8):
            for k in T.serial(2):
                own[j + 1] += own[j] + X[k, j]
        Y[4, 0] = own[8]
        for j in T.vectorized(16):
            Y[5, X[0, 0] % 2 * 4 + 4 + j] = Y[5, j] + 1


@right
def single_writers_chosen_by_compound_conditions(X, Y, tx):
    limit = X[0, 0] + 4
    for i, j in T.Parallel(16, 16):
        if i == j and i < limit:
            Y[0, i] = X[i % 8, j]
        if not (j != 3 or X[1, i] > 7):
            Y[1, i] = j + i
        if (i + j == 15) & (X[2, i] > 2):
            Y[2, i] = j
        if j == limit % 16 and i > 2:
            Y[3, i] = j
        if (i == j and limit > 0) or (i > 99 and limit < 0):
            Y[5, i] = X[i % 8, j]
        if j > 0 or X[4, i] > 7:
            pass
        else:
            Y[4, i] = X[i % 8, j]


@right
def a_name_out_of_range_is_used_only_in_range(X, Y, tx):
    seen = T.alloc_shared(THREADS, "int32")
    seen[tx] = X[0, tx]
    following = seen[tx + 1]
    if tx < 127:
        Y[0, tx] = following


@refused("only that thread's iterations")
def all_store_their_share(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    Y[0, 0] = total


@refused("one warp's is used")
def one_stores_the_share_of_its_warp(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    of_warp = T.warp_reduce_sum(total)
    if tx == 0:
        Y[0, 0] = of_warp


@refused("only one thread's")
def one_stores_its_share(X, Y, tx):
    most = T.alloc_local(1, "int32")
    for i in T.Parallel(128):
        most[0] = T.max(most[0], X[0, i])
    doubled = most[0] * 2
    if tx == 0:
        T.atomic_add(Y[0, 0], doubled)


@refused("what others have left")
def a_later_loop_uses_the_share(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    for i in T.Parallel(256):
        Y[0, i] = total - X[0, i]


@refused("what others have left")
def a_sum_of_one_term_for_each_thread(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(THREADS):
        total += X[0, i]
    for i in T.Parallel(THREADS):
        Y[0, i] = total - X[0, i]


@refused("decides on one element")
def a_share_decides_on_a_flag(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    if total > 100:
        Y[0, 0] = 1


@refused("needs all of them")
def some_threads_meet_the_grid(X, Y, tx):
    if X[0, tx] > 0:
        T.sync_grid()


@refused("only 32 can reach")
def too_few_for_a_barrier(X, Y, tx):
    if tx < 32:
        T.sync_threads(1, 64)


@refused("what others have left")
def a_running_count_places_elements(X, Y, tx):
    count = T.alloc_var("int32")
    for i in T.Parallel(256):
        if X[0, i] > 4:
            Y[0, count] = i
            count += 1


@refused("only that thread's iterations")
def a_share_fills_a_tile(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    T.fill(Y, total)


@refused("only that thread's iterations")
def a_share_decides_on_a_copy(X, Y, tx):
    total = T.alloc_var("int32")
    for i in T.Parallel(256):
        total += X[0, i]
    if total > 100:
        T.copy(X, Y)


@refused("different values")
def all_store_to_one_element(X, Y, tx):
    if tx < X[0, 0] + 50:
        Y[0, 0] += X[1, tx]


@refused("different values")
def each_warp_stores_its_sum_to_one_element(X, Y, tx):
    seen = T.alloc_shared(1, "int32")
    seen[0] = T.warp_reduce_sum(X[0, tx])
    Y[0, tx] = seen[0]


@refused("another part of X")
def each_thread_names_another_row(X, Y, tx):
    row = T.alloc_var("int32")
    row = X[0, tx] % 8
    T.copy(X[row, :], Y[0, :])


@refused("differs between them")
def each_thread_has_another_extent(X, Y, tx):
    for i in T.Parallel(X[0, tx]):
        Y[0, i] = 1


@refused("reaches 128")
def a_name_out_of_range_is_used(X, Y, tx):
    seen = T.alloc_shared(THREADS, "int32")
    seen[tx] = X[0, tx]
    following = seen[tx + 1]
    Y[0, tx] = following


@pytest.mark.parametrize("name", RIGHT)
def test_targets_agree_with_the_reference(name):
    expected = run(RIGHT[name], "reference")
    assert expected.any()
    for target in ("cpu", "sim:sm_90a", "sim:gfx942"):
        assert torch.equal(run(RIGHT[name], target), expected), target


@pytest.mark.parametrize("target", ["reference", "cpu", "sim:sm_90a"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_meaning_for_the_block_is_refused(name, target):
    body, cause = REFUSED[name]
    with pytest.raises(KernelError, match=cause) as caught:
        run(body, target)
    assert caught.value.span.file == __file__


@pytest.mark.parametrize("target", ["cpu", "sim:sm_90a"])
def test_returning_from_a_parallel_loop_before_a_copy_is_refused(target):
    @T.macro
    def body(X, Y, tx):
        for i in T.Parallel(THREADS):
            if X[0, i] > 4:
                T.thread_return()
        T.copy(X[1, :], Y[1, :])

    with pytest.raises(KernelError, match="return from within"):
        run(body, target)


@pytest.mark.parametrize("target", ["reference", "cpu", "sim:sm_90a", "sim:ascend"])
def test_a_single_thread_has_the_whole_sum(target):
    @T.prim_func
    def main(X: T.Tensor(256, "int32"), Y: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            total = T.alloc_var("int32")
            for i in T.Parallel(256):
                total += X[i]
            Y[0] = total

    assert tilelang.compile(main, target=target, out_idx=1)(torch.ones(256, dtype=torch.int32)).item() == 256


def test_a_barrier_parts_the_reads_of_a_common_element_from_its_stores():
    """The simulator finds no races in global memory, so this looks at the text."""

    def barriers(common):
        @T.prim_func
        def main(Counts: T.Tensor(128, "int32")):
            with T.Kernel(1, threads=128):
                Counts[0 if common else T.get_thread_binding()] += 1

        return tilelang.compile(main, target="sim:sm_90a").get_kernel_source().count("__syncthreads")

    assert (barriers(True), barriers(False)) == (1, 0)


def test_overflowing_shared_memory_names_each_allocation():
    @T.prim_func
    def main(X: T.Tensor((2, 256, 256), "float32")):
        with T.Kernel(1):
            first = T.alloc_shared((256, 256), "float32")
            second = T.alloc_shared((256, 256), "float32")
            T.copy(X[0, :, :], first)
            T.copy(X[1, :, :], second)
            T.copy(first, X[1, :, :])
            T.copy(second, X[0, :, :])

    with pytest.raises(ResourceError) as caught:
        tilelang.compile(main, target="sim:sm_90a")
    lines = dict(re.findall(r"(\w+), 256×256 .* allocated at .*:(\d+)", str(caught.value)))
    assert {name: linecache.getline(__file__, int(line)).split()[0] for name, line in lines.items()} == {
        "first": "first",
        "second": "second",
    }


@pytest.mark.parametrize("target", ["reference", "cpu", "sim:sm_90a", "sim:ascend"])
def test_a_large_unused_output_is_zero(target):
    rows, saving = T.dynamic("rows"), False

    @T.prim_func
    def main(X: T.Tensor((rows, 64)), Y: T.Tensor((rows, 64)), Saved: T.Tensor((rows, 3, 64))):
        with T.Kernel(rows) as row:
            T.copy(X[row, :], Y[row, :])
            if saving:
                T.copy(X[row, :], Saved[row, 0, :])

    kernel = tilelang.compile(main, target=target, out_idx=[1, 2])
    for _ in range(3):  # torch hands out the same memory again
        saved = kernel(torch.ones(30, 64))[1]
        assert not saved.any()
        saved.fill_(1)
        del saved


@pytest.mark.parametrize("target", ["reference", "sim:sm_80"])
def test_a_flag_that_steers_a_later_loop_is_the_whole_blocks(target):
    @T.prim_func
    def main(X: T.Tensor((2, 256), "int32"), Y: T.Tensor((2, 256), "int32")):
        with T.Kernel(2, threads=64) as row:
            fine = T.alloc_var("bool", True)
            for i in T.Parallel(256):
                Y[row, i] = 0
                fine = fine and X[row, i] == 0
            for i in T.Parallel(256):
                if not fine:
                    Y[row, 255 - i] = 1

    x = torch.zeros(2, 256, dtype=torch.int32)
    x[1, 70] = 5
    assert tilelang.compile(main, out_idx=1, target=target)(x).sum(1).tolist() == [0, 256]


def test_a_copy_is_ordered_although_the_author_places_the_barriers():
    @T.prim_func
    def main(X: T.Tensor((50, 256), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            tile, sums = T.alloc_shared((50, 256), "float32"), T.alloc_fragment((256,), "float32")
            T.copy(X, tile)
            for i in T.serial(50):
                for j in T.Parallel(256):
                    sums[j] += tile[i, j]
            T.copy(sums, Y)

    by_author = {tilelang.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    x = torch.randint(9, (50, 256)).float()
    assert torch.equal(tilelang.compile(main, out_idx=1, target="sim:sm_80", pass_configs=by_author)(x), x.sum(0))
