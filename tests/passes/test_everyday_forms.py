"""Ways in which published kernels are written, which must be right and keep their fast paths."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import gemm
from tilelang_core.errors import KernelError

ROWS = T.Tensor((512, 64), "float16")
RESULT = T.Tensor((64, 64), "float32")
KEEP = {"tl.keep_tiles": True}


def whole_numbers(*shape):
    torch.manual_seed(0)
    return torch.randint(-2, 3, shape).half()


def simulated(program, target="sm_90a"):
    return tilelang.compile(program, out_idx=-1, target=f"sim:{target}")


def reported(kernel, code, field="count"):
    return [getattr(remark, field) for remark in kernel.report if remark.code == code]


@pytest.mark.parametrize("form", ["assigned", "searched", "stepped", "while"])
def test_positions_kept_in_variables_are_still_loaded_ahead(form):
    @T.prim_func
    def main(A: ROWS, Starts: T.Tensor(4, "int32"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2) as block:
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            start, rounds = T.alloc_var("int32"), T.alloc_local(1, "int32")

            @T.macro
            def multiply(start: T.Ref):
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(A[start + (0 if form == "stepped" else k * 64), 0], a)
                    T.gemm(a, a, total, transpose_B=True)
                    if form == "stepped":
                        start += 64

            if form == "searched":
                for group in range(4):
                    start = Starts[group]
                    if group == block:
                        break
            else:
                start = Starts[block]
            if form == "while":
                while rounds[0] < 3:
                    T.clear(total)
                    multiply(start)
                    rounds[0] += 1
            else:
                multiply(start)
            T.copy(total, C[block, 0, 0])

    kernel, a, starts = simulated(main), whole_numbers(512, 64), torch.tensor([8, 200, 0, 0], dtype=torch.int32)
    tiles = torch.stack([a[start : start + 128] for start in (8, 200)]).float().view(2, 2, 64, 64)
    assert torch.equal(kernel(a, starts), (tiles @ tiles.mT).sum(1))
    assert "tma.load" in [remark.instruction for remark in kernel.report] and 2 in reported(
        kernel, "schedule.loaded_ahead"
    )


def test_a_count_that_threads_end_at_different_times_is_their_own():
    @T.prim_func
    def main(Y: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            tx, count, seen = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_shared(64, "int32")
            for step in range(4):
                if tx % 4 == step:
                    break
                count += 1
            seen[tx] = tx
            if count > 1:
                Y[tx] = seen[63 - tx]
            else:
                Y[tx] = -1

    assert simulated(main)().tolist() == [63 - n if n % 4 > 1 else -1 for n in range(64)]


@pytest.mark.parametrize("form", ["two tiles", "rows in a fragment", "reshaped"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_gathers_are_loaded_ahead(form, target):
    @T.prim_func
    def main(A: ROWS, Index: T.Tensor(256, "int32"), C: RESULT):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total, rows = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment(64, "int32")
            for k in T.Pipelined(4, num_stages=2):
                if form == "two tiles":
                    for i, j in T.Parallel(64, 64):
                        row = Index[k * 64 + i]
                        a[i, j] = A[row, j]
                        b[i, j] = A[k * 64 + i, j]
                else:
                    T.copy(Index[k * 64], rows)
                    for i, j in T.Parallel(64, 64):
                        a[i, j] = A[rows[i], j] if rows[i] >= 0 else 0
                    if form == "reshaped":
                        T.copy(T.reshape(A, (128, 4, 64))[k * 16, 0, 0], T.reshape(b, (16, 4, 64)))
                    else:
                        T.copy(A[k * 64, 0], b)
                T.gemm(a, b, total, transpose_A=True)
            T.copy(total, C)

    kernel, a = simulated(main, target), whole_numbers(512, 64)
    index = torch.randint(-1, 512, (256,), dtype=torch.int32)
    assert torch.equal(kernel(a, index), (a[index] * (index >= 0)[:, None]).float().T @ a[:256].float())
    assert not reported(kernel, "schedule.not_loaded_ahead") and 2 in reported(kernel, "schedule.loaded_ahead")
    assert any(name.startswith("wgmma") for name in reported(kernel, "instruction.gemm", "instruction")) == (
        target == "sm_90a"
    )


def test_a_load_that_stays_put_is_reported():
    @T.prim_func
    def main(A: T.Tensor((512, 64), "float32"), C: RESULT):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[k * 64, 0], a)
                T.gemm(a, a, total)
            T.copy(total, C)

    assert ("a",) in reported(simulated(main), "schedule.not_loaded_ahead", "buffers")


@pytest.mark.parametrize(("dtype", "columns"), [("float32", 64), ("float32", 62), ("float16", 64), ("bfloat16", 60)])
def test_neighbouring_atomic_additions_are_one_instruction(dtype, columns):
    @T.prim_func
    def main(A: ROWS, Sum: T.Tensor((60, columns), dtype)):
        with T.Kernel(8) as part:
            a = T.alloc_fragment((64, 64), dtype)
            T.copy(A[part * 64, 0], a)
            T.atomic_add(Sum[0, 0], a)

    a, total = whole_numbers(512, 64), torch.ones(60, columns, dtype=getattr(torch, dtype))
    tilelang.compile(main, target="sim:sm_90a")(a, total)
    assert torch.equal(total.float(), a.float().view(8, 64, 64).sum(0)[:60, :columns] + 1)
    assert "red.global.add" in tilelang.compile(main, target="sm_90a").get_kernel_source()


def test_fragments_that_would_spill_get_more_threads():
    kernel = tilelang.compile(gemm.get_tir(128, 256, 64, threads=128), -1, target="sim:sm_90a", pass_configs=KEEP)
    a, b = whole_numbers(128, 64), whole_numbers(64, 256)
    assert torch.equal(kernel(a, b), a @ b)
    assert reported(kernel, "fit.more_threads") == [256]
    assert not reported(simulated(gemm.get_tir(128, 256, 64, bn=128, threads=128)), "fit.more_threads")


def test_a_block_that_counts_its_threads_keeps_them():
    @T.prim_func
    def main(X: T.Tensor((128, 256), "float32"), Count: T.Tensor(1, "int32")):
        with T.Kernel(1):
            x = T.alloc_fragment((128, 256), "float32")
            T.copy(X, x)
            T.atomic_add(Count[0], 1)
            T.copy(x, X)

    tilelang.compile(main, target="sim:sm_90a")(torch.ones(128, 256), count := torch.zeros(1, dtype=torch.int32))
    assert count.item() == 128


def test_scaling_and_staging_tiles_has_no_bank_conflicts():
    @T.prim_func
    def main(A: ROWS, Gain: T.Tensor(64, "float32"), C: T.Tensor((2, 64, 64), "float16")):
        with T.Kernel(1):
            a, staged = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total, gain = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment(64, "float32")
            T.copy(A[0, 0], a)
            for i, j in T.Parallel(64, 64):
                a[i, j] *= Gain[i]
            T.gemm(a, a, total)
            for i, j in T.Parallel(64, 64):
                gain[i] = Gain[i]
                staged[i, j] = total[i, j] + gain[i]
            T.copy(a, C[0, 0, 0])
            T.copy(staged, C[1, 0, 0])

    kernel, a, gain = simulated(main), whole_numbers(512, 64), whole_numbers(64).float()
    scaled = a[:64].float() * gain[:, None]
    assert torch.equal(kernel(a, gain), torch.stack([scaled, scaled @ scaled + gain[:, None]]).half())
    assert not any(kernel.simulation.bank_conflicts.values()) and not reported(kernel, "conversion.through_shared")


@pytest.mark.parametrize("target", ["reference", "cpu", "sim:sm_90a"])
def test_a_fragment_as_each_threads_own_array(target):
    @T.prim_func
    def main(X: T.Tensor((128, 4), "float16"), Y: T.Tensor(128, "float32")):
        with T.Kernel(1):
            tx, row, total = T.get_thread_binding(), T.alloc_fragment(4, "float16"), T.alloc_fragment(1, "float32")
            T.fill(total, 1)
            T.copy(X[tx, 0], row)
            for k in range(4):
                total[0] += row[k]
            Y[tx] = total[0]

    x = whole_numbers(128, 4)
    assert torch.equal(tilelang.compile(main, out_idx=-1, target=target)(x), x.float().sum(1) + 1)


def test_a_copy_cannot_differ_from_thread_to_thread():
    @T.prim_func
    def main(X: T.Tensor((4, 64), "float32"), Y: T.Tensor((4, 64), "float32")):
        with T.Kernel(1):
            T.copy(X[T.get_warp_idx(), :], Y[T.get_warp_idx(), :])

    with pytest.raises(KernelError, match="each names another part of X"):
        simulated(main)


@pytest.mark.parametrize("threads", [(4, 32), (32, 4), (3, 32)])
def test_a_sum_along_the_second_thread_axis(threads):
    @T.prim_func
    def main(X: T.Tensor(threads, "float16"), Y: T.Tensor(threads, "float16")):
        with T.Kernel(1, threads=threads):
            x, y, total = T.get_thread_binding(0), T.get_thread_binding(1), T.alloc_local(1, "float16")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [T.float16(0)]), "reduce_scope", 0):
                T.tvm_thread_allreduce(1, X[x, y], True, total[0], y)
            Y[x, y] = total[0]

    kernel, x = simulated(main), whole_numbers(*threads)
    assert torch.equal(kernel(x), x.sum(1, keepdim=True).expand(threads))
    assert ("shfl_xor" in kernel.get_kernel_source()) == (threads[0] == 4)


def test_a_fragment_that_a_loop_only_reads_is_exchanged_once():
    @T.prim_func
    def main(A: ROWS, C: RESULT):
        with T.Kernel(1):
            a, product = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(A[0, 0], a)
            T.gemm(a, a, product)
            for k in range(64):
                for i, j in T.Parallel(64, 64):
                    total[i, j] += product[i, k] * product[k, j]
            T.copy(total, C)

    kernel, a = simulated(main), whole_numbers(512, 64)
    assert torch.equal(kernel(a), torch.linalg.matrix_power(a[:64].float(), 4))
    assert "syncthreads" not in kernel.get_kernel_source().partition("k < 64")[2].partition("tl_move")[0]


def test_a_write_to_a_smaller_view_keeps_the_rest_alive():
    @T.prim_func
    def main(X: T.Tensor(1024, "float32"), Y: T.Tensor((2, 1024), "float32")):
        with T.Kernel(1):
            kept, other = T.alloc_shared(1024, "float32"), T.alloc_shared(1024, "float32")
            T.copy(X, kept)
            for _ in range(2):
                T.clear(T.Tensor(512, "float32", kept.data))
                T.copy(kept, Y[0, :])
                T.fill(other, 9)
                T.copy(other, Y[1, :])

    assert simulated(main)(torch.ones(1024))[0].tolist() == [0] * 512 + [1] * 512


def test_halves_of_a_tile_have_a_constant_size():
    @T.prim_func
    def main(X: ROWS, Y: T.Tensor((2, 32), "float16")):
        with T.Kernel(2) as v:
            x, y = T.alloc_shared((64, 64), "float16"), T.alloc_shared(32, "float16")
            T.copy(X[0, 0], x)
            T.reduce_sum(x[v * 64 // 2 : (v + 1) * 64 // 2, :], y, dim=1)
            T.copy(y, Y[v, :])

    x = whole_numbers(512, 64)
    assert torch.equal(simulated(main)(x).flatten(), x[:64].sum(1))
