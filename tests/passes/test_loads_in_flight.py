"""What keeps memory busy in kernels that only stream their tensors."""

import re

import pytest
import torch

import tilelang
import tilelang.language as T

ROWS = T.dynamic("rows")


def simulated(program, target="sm_90a", **pass_configs):
    return tilelang.compile(program, out_idx=-1, target=f"sim:{target}", pass_configs=pass_configs)


def texts(kernel, code):
    return [remark.text for remark in kernel.report if remark.code == code]


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_guarded_loads_start_together(target):
    @T.prim_func
    def main(X: T.Tensor((ROWS, 12, 128), "float32"), Y: T.Tensor((ROWS, 128), "float32")):
        with T.Kernel(T.ceildiv(ROWS, 8), threads=128) as block:
            total = T.alloc_fragment((8, 128), "float32")
            T.clear(total)
            for k in T.serial(12):
                for i, j in T.Parallel(8, 128):
                    if block * 8 + i < ROWS:
                        total[i, j] += X[block * 8 + i, k, j] * k
            T.copy(total, Y[block * 8, 0])

    kernel, x = simulated(main, target), torch.randint(0, 9, (11, 12, 128)).float()
    assert torch.equal(kernel(x), (x * torch.arange(12)[:, None]).sum(1))
    assert texts(kernel, "schedule.batched_loads") == ["each thread starts 8 of this loop's loads at once"]


def test_loads_of_what_the_loop_stores_stay_in_order():
    @T.prim_func
    def main(X: T.Tensor((8, 32), "int32"), Y: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            for k in T.serial(7):
                if lane < 20:
                    X[k + 1, lane] = X[k, lane] + 1
            Y[lane] = X[7, lane]

    kernel = simulated(main)
    assert kernel(torch.zeros(8, 32, dtype=torch.int32)).tolist() == [7] * 20 + [0] * 12
    assert not texts(kernel, "schedule.batched_loads")


def column_sums(dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((16, 512), dtype), Y: T.Tensor(512, "float32")):
        with T.Kernel(1, threads=128):
            tile, x = T.alloc_shared((4, 512), "float32"), T.alloc_fragment((4, 512), "float32")
            total = T.alloc_fragment(512, "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k * 4, 0], tile)
                T.copy(tile, x)
                T.reduce_sum(x, total, dim=0, clear=False)
            T.copy(total, Y)

    return main


def test_stages_load_ahead_even_where_other_copies_may_not():
    kernel, x = simulated(column_sums(), **{"tl.enable_async_copy": False}), torch.randint(0, 9, (16, 512)).float()
    assert torch.equal(kernel(x), x.sum(0)) and texts(kernel, "schedule.loaded_ahead")


def test_a_widened_tile_is_read_as_it_was_loaded():
    kernel, x = simulated(column_sums("bfloat16")), torch.randint(0, 9, (16, 512)).bfloat16()
    assert torch.equal(kernel(x), x.float().sum(0))
    assert re.findall(r"const (tile\w*) =", kernel.get_kernel_source()) == ["tile_stored"]


@pytest.mark.parametrize("rows", [64, 200])
def test_a_loop_of_products_fetches_its_next_rows_within_the_tensor(rows):
    @T.prim_func
    def main(X: T.Tensor((rows, 64), "float16"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(y)
            for k in T.serial(4):
                T.copy(X[k * 64, 0], x)
                T.gemm(x, x, y, transpose_A=True)
            T.copy(y, Y)

    kernel, x = simulated(main), torch.randint(-2, 3, (rows, 64)).half()
    assert torch.equal(kernel(x), x.float().T @ x.float()) and texts(kernel, "schedule.l2_prefetch")


@pytest.mark.parametrize(
    "length, store", [(1024, r"move<16>\(&Y\[[^\]]*thread \* 8\]"), (1023, r"Y\[[^\]]* thread\] =")]
)
def test_neighbouring_threads_store_neighbouring_bytes(length, store):
    @T.prim_func
    def main(X: T.Tensor((4, 2048), "int8"), Y: T.Tensor((4, length), "float16")):
        with T.Kernel(4, threads=64) as row:
            for j in T.Parallel(length):
                Y[row, j] = X[row, j]

    kernel, x = simulated(main), torch.randint(0, 9, (4, 2048), dtype=torch.int8)
    assert torch.equal(kernel(x), x[:, :length].half()) and re.search(store, kernel.get_kernel_source())


def test_a_team_takes_the_lowest_barrier():
    @T.prim_func
    def main(X: T.Tensor(64, "float32"), Y: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=96):
            x = T.alloc_shared(64, "float32")
            if T.get_thread_binding() >= 32:
                T.copy(X, x)
                for j in T.Parallel(64):
                    Y[j] = x[63 - j]

    kernel, x = simulated(main), torch.randn(64)
    assert torch.equal(kernel(x), x.flip(0)) and '"r"(1), "r"(64)' in kernel.get_kernel_source()


@pytest.mark.parametrize("blocks, threads", [(2, [256]), (1000, [])])
def test_a_lone_busy_block_gets_more_threads(blocks, threads):
    @T.prim_func
    def main(X: T.Tensor((blocks, 2, 128, 128), "float32"), Y: T.Tensor((blocks, 128, 128), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            state = T.alloc_fragment((128, 128), "float32")
            T.clear(state)
            for k in T.serial(2):
                for i, j in T.Parallel(128, 128):
                    state[i, j] = state[i, j] * 0.5 + X[block, k, i, j]
            T.copy(state, Y[block, 0, 0])

    assert [remark.count for remark in simulated(main).report if remark.code == "fit.more_threads"] == threads


def test_promises_remove_bounds_tests_and_a_false_one_about_sizes_is_refused():
    @T.prim_func
    def main(X: T.Tensor((ROWS,), "float32"), Picks: T.Tensor((64,), "int32"), Y: T.Tensor((ROWS,), "float32")):
        with T.Kernel(T.ceildiv(ROWS, 64), threads=64) as block:
            T.assume(ROWS % 64 == 0)
            thread = T.get_thread_binding()
            pick = Picks[thread]
            T.assume(pick >= 0 and pick < ROWS)
            Y[block * 64 + thread] = X[pick]

    picks, x = torch.randperm(64).int(), torch.randn(128)
    assert torch.equal(simulated(main)(x, picks), x[picks].repeat(2))
    assert "< rows" not in tilelang.compile(main, target="sm_90a").get_kernel_source()
    with pytest.raises(ValueError, match=r"T\.assume"):
        tilelang.compile(main, target="cpu")(x[:70], picks, torch.zeros(70))


def test_a_pipeline_loads_ahead_where_barriers_are_off_but_no_thread_is_named():
    @T.prim_func
    def main(X: T.Tensor((16, 256), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((4, 256), "float32")
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k * 4, 0], tile)
                for i in T.serial(4):
                    for j in T.Parallel(256):
                        total[j] += tile[i, 255 - j]
            T.copy(total, Y)

    kernel, x = simulated(main, **{"tl.disable_thread_storage_sync": True}), torch.randint(0, 9, (16, 256)).float()
    assert torch.equal(kernel(x), x.sum(0).flip(0))
    assert texts(kernel, "schedule.loaded_ahead")


def test_a_masked_sum_needs_no_branch_and_keeps_the_sign_of_zero():
    @T.prim_func
    def main(X: T.Tensor((32,), "float16"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            total = T.alloc_var("float32", init=-0.0)
            for k in T.serial(5):
                if lane + k - 2 >= 0 and lane + k - 2 < 32:
                    total += X[lane + k - 2]
            Y[lane] = total

    x = torch.cat([torch.full((8,), -0.0), torch.arange(24.0)]).half()
    expected = torch.nn.functional.pad(x.float(), (2, 2)).unfold(0, 5, 1).sum(1)
    got = simulated(main)(x)
    assert torch.equal(got, expected) and got[:6].signbit().all()
    assert "if (" not in tilelang.compile(main, target="sm_90a").get_kernel_source()
