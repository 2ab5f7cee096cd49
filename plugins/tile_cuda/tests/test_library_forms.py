"""Ways of writing that published Hopper kernels use get the code that their authors count on."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang import layout
from tilelang_core.errors import UnsupportedError


def test_a_producers_vector_loads_run_ahead_with_no_way_round():
    @T.prim_func
    def main(X: T.Tensor((16, 64), "float16"), Y: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared((16, 64), "float16"), T.alloc_barrier(128)
            tx = T.get_thread_binding()
            if tx >= 128:
                row, left = (tx - 128) // 8, tx % 8 * 8
                with T.attr("default", "async_scope", 1):
                    for v in T.vectorized(8):
                        tile[row, left + v] = X[15 - row, left + v]
                T.cp_async_barrier_noinc(full)
            else:
                T.barrier_wait(full, 0)
                T.copy(tile, Y)

    kernel, x = tilelang.compile(main, out_idx=1, target="host:sm_90a"), torch.randn(16, 64).half()
    assert torch.equal(kernel(x), x.flip(0))
    producer = kernel.get_kernel_source().partition("__global__")[2].partition("tl_arrive_after_copies")[0]
    assert "cp_async_16(" in producer and "else" not in producer


@pytest.mark.parametrize("target", ["sim:sm_90a", "host:sm_90a"])
def test_a_load_takes_its_eviction_policy(target):
    @T.prim_func
    def main(X: T.Tensor((8, 64), "float16"), Y: T.Tensor((8, 64), "float16")):
        with T.Kernel(1, threads=32):
            tile, full = T.alloc_shared((8, 64), "float16"), T.alloc_barrier(32)
            T.tma_copy(X, tile, barrier=full, eviction_policy="evict_first")
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(tile, Y)

    kernel, x = tilelang.compile(main, out_idx=1, target=target), torch.randn(8, 64).half()
    assert torch.equal(kernel(x), x)
    assert "tma_load_2d_evict_first(" in kernel.get_kernel_source()


@pytest.mark.parametrize(
    ("swizzle", "width"),
    [
        (layout.make_swizzled_layout, 64),
        (layout.make_half_bank_swizzled_layout, 32),
        (layout.make_quarter_bank_swizzled_layout, 16),
    ],
)
def test_foreign_code_tma_and_products_agree_on_a_stock_swizzle(swizzle, width):
    source = """TL_DEVICE void dump(half_t* to, half_t* tile) {
      for (int i = threadIdx.x; i < 4096; i += 128) to[i] = tile[i];
    }"""

    @T.prim_func
    def main(
        A: T.Tensor((64, 16), "float16"),
        B: T.Tensor((2, 16, 128), "float16"),
        C: T.Tensor((64, 128), "float32"),
        Raw: T.Tensor((4096,), "float16"),
    ):
        with T.Kernel(1, threads=128, prelude=source):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((2, 16, 128), "float16")
            c, full = T.alloc_fragment((64, 128), "float32"), T.alloc_barrier(128)
            T.annotate_layout({b: swizzle(b)})
            T.tma_copy(A, a, barrier=full)
            T.tma_copy(B, b, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.gemm(a, b[1, :, :], c)
            T.copy(c, C)
            T.call_extern("handle", "dump", T.address_of(Raw[0]), T.access_ptr(b[0, 0, 0], "r"))

    a, b = torch.randint(-3, 4, (64, 16)).half(), torch.randint(-99, 99, (2, 16, 128)).half()
    kernel = tilelang.compile(main, out_idx=[2, 3], target="host:sm_90a")
    c, raw = kernel(a, b)
    assert torch.equal(c, a.float() @ b[1].float())
    at = torch.arange(4096)
    panels = b.reshape(2, 16, -1, width).transpose(1, 2).flatten()
    assert torch.equal(raw[at ^ (at // 64 % (width // 8) * 8)], panels)
    used = {remark.instruction for remark in kernel.report}
    assert {"tma.load", "wgmma.k16.f32.f16.f16"} <= used and "loads and stores" not in used


def test_a_tile_that_no_stock_swizzle_fits_is_refused():
    with pytest.raises(UnsupportedError, match="would be visible"):

        @T.prim_func
        def main():
            with T.Kernel(1):
                tile = T.alloc_shared((8, 24), "float16")
                T.annotate_layout({tile: layout.make_swizzled_layout(tile)})
                T.call_extern("handle", "use", T.address_of(tile[0, 0]))


@pytest.mark.slow
def test_foreign_code_that_uses_cutlass_gets_its_types(monkeypatch):
    monkeypatch.setenv("CUTLASS_PATH", str(Path(importlib.util.find_spec("tvm").origin).parent / "3rdparty/cutlass"))

    @T.prim_func
    def main(X: T.Tensor((1,), "float16")):
        with T.Kernel(1, threads=1, prelude="TL_DEVICE cutlass::half_t twice(cutlass::half_t x) { return x + x; }"):
            X[0] = T.call_extern("float16", "twice", X[0])

    assert tilelang.compile(main, target="sm_90a").binary


def test_a_layout_expands_to_a_stack():
    stack = T.Layout((4, 8), lambda i, j: (j, i)).expand(3)
    assert (stack.get_output_shape(), stack.map_forward_index([2, 1, 5])) == ([3, 8, 4], [2, 5, 1])


def test_a_tile_that_threads_index_themselves_gets_the_swizzle_asked_for():
    @T.prim_func
    def main(X: T.Tensor((32, 64), "float16"), Y: T.Tensor((32,), "float16")):
        with T.Kernel(1, threads=32):
            tile, row = T.alloc_shared((32, 64), "float16"), T.get_thread_binding()
            T.annotate_layout({tile: layout.make_swizzled_layout(tile)})
            T.copy(X, tile)
            Y[row] = tile[row, 9]

    kernel, x = tilelang.compile(main, out_idx=1, target="sim:sm_90a"), torch.randn(32, 64).half()
    assert torch.equal(kernel(x), x[:, 9])
    assert "^" in next(line for line in kernel.get_kernel_source().splitlines() if " Y[" in line)


def test_a_role_frees_its_inputs_while_its_last_result_is_still_being_stored():
    @T.prim_func
    def main(X: T.Tensor((4, 8, 64), "float32"), Y: T.Tensor((4, 8, 64), "float32")):
        with T.Kernel(1, threads=256):
            given, result = T.alloc_shared((8, 64), "float32"), T.alloc_shared((8, 64), "float32")
            held, full, empty = T.alloc_fragment((8, 64), "float32"), T.alloc_barrier(128), T.alloc_barrier(128)
            for k in T.serial(4):
                with T.ws(0):
                    T.barrier_wait(empty, k + 1)
                    T.tma_copy(X[k, :, :], given, barrier=full)
                    T.barrier_arrive(full)
                with T.ws(1):
                    T.barrier_wait(full, k)
                    T.copy(given, held)
                    T.barrier_arrive(empty)
                    T.copy(held, result)
                    T.sync_threads(1, 128)
                    T.copy(result, Y[k, :, :])

    kernel, x = tilelang.compile(main, out_idx=1, target="sim:sm_90a"), torch.randn(4, 8, 64)
    assert torch.equal(kernel(x), x)
    order = re.findall(r"^ +(?:asm.*(bulk\.wait_group\S*)|(tl_arrive)\(&empty)", kernel.get_kernel_source(), re.M)
    assert ["".join(each) for each in order[:3]] == ["tl_arrive", "bulk.wait_group", "bulk.wait_group.read"]


def test_foreign_arithmetic_beside_a_wait_leaves_the_loop_pipelined():
    source = "TL_DEVICE float twice(float x) { return 2 * x; }"

    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), B: T.Tensor((256, 16), "float16"), C: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=128, prelude=source):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 16), "float16")
            c = T.alloc_fragment((64, 16), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=3):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.wgmma_gemm(a, b, c)
                T.wait_wgmma(0)
            for i, j in T.Parallel(64, 16):
                C[i, j] = T.call_extern("float32", "twice", c[i, j])

    kernel = tilelang.compile(main, out_idx=2, target="host:sm_90a")
    a, b = torch.randn(64, 256).half(), torch.randn(256, 16).half()
    torch.testing.assert_close(kernel(a, b), 2 * a.float() @ b.float(), atol=1e-3, rtol=1e-3)
    assert any(remark.code == "schedule.loaded_ahead" for remark in kernel.report)


def test_a_short_serial_sweep_of_a_tile_starts_from_one_pointer():
    @T.prim_func
    def main(X: T.Tensor((4, 256), "bfloat16"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((256,), "bfloat16"), T.alloc_var("float32", init=0)
            tx = T.get_thread_binding()
            for row in T.Pipelined(4, num_stages=2):
                T.copy(X[row, :], tile)
                for k in T.serial(8):
                    total += tile[tx * 8 + k].astype("float32")
            Y[tx] = total

    kernel, x = tilelang.compile(main, out_idx=1, target="host:sm_90a"), torch.randn(4, 256).bfloat16()
    torch.testing.assert_close(kernel(x), x.float().view(4, 32, 8).sum((0, 2)))
    assert re.search(r"\(tile \+ \(.*\)\)\[k\]", kernel.get_kernel_source())


def simulated(program):
    return tilelang.compile(program, target="sim:sm_90a")


def test_a_loop_no_longer_than_its_stages_loads_everything_first():
    @T.prim_func
    def main(X: T.Tensor((3, 512), "float32"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            row, total = T.alloc_shared((512,), "float32"), T.alloc_fragment((512,), "float32")
            for k in T.Pipelined(3, num_stages=4):
                T.copy(X[k, :], row)
                for i in T.Parallel(512):
                    total[i] += row[511 - i] * (k + 1)
            T.copy(total, Y)

    kernel = simulated(main)
    kernel(x := torch.randint(0, 9, (3, 512)).float(), y := torch.empty(512))
    assert torch.equal(y, (torch.arange(1.0, 4) @ x).flip(0))
    before, _, after = kernel.get_kernel_source().partition("__global__")[2].partition("wait_group")
    assert before.count("cp_async_16(") == 3 and "cp_async_16" not in after


def test_several_guarded_stores_stay_vectors():
    @T.prim_func
    def main(X: T.Tensor((16, 16), "float16"), Span: T.Tensor((2,), "int32"), Y: T.Tensor((40, 32), "float16")):
        with T.Kernel(1, threads=32):
            first, end = Span[0], Span[1]
            for i, j in T.Parallel(16, 16):
                if first + i < end:
                    Y[first + i, j] = X[i, j]
                    Y[first + i, 16 + j] = 0
                if first + 16 + i < end:
                    Y[first + 16 + i, j] = -X[i, j]

    kernel = simulated(main)
    x, y, expected = torch.randn(16, 16).half(), torch.ones(40, 32).half(), torch.ones(40, 32).half()
    kernel(x, torch.tensor([3, 25], dtype=torch.int32), y)
    expected[3:19, :16], expected[3:19, 16:], expected[19:25, :16] = x, 0, -x[:6]
    assert torch.equal(y, expected)
    assert kernel.get_kernel_source().count("tl_move<16>(&Y[") == 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_extremes_of_halves_go_in_pairs_and_ignore_nan(dtype):
    @T.prim_func
    def main(X: T.Tensor((3, 256), dtype), Y: T.Tensor((256,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                Y[i] = T.min(T.max(X[0, i], X[1, i]), X[2, i])

    x = torch.randn(3, 256).to(getattr(torch, dtype))
    x[torch.rand(3, 256) < 0.3] = float("nan")
    kernel = tilelang.compile(main, target="host:sm_90a")
    kernel(x, y := torch.empty_like(x[0]))
    torch.testing.assert_close(y, x[0].fmax(x[1]).fmin(x[2]), rtol=0, atol=0, equal_nan=True)
    assert f"min_{dtype}x2" in kernel.get_kernel_source()


def test_a_mask_compares_each_slot_with_a_constant():
    @T.prim_func
    def main(X: T.Tensor((128, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            scores = T.alloc_fragment((64, 64), "float32")
            T.copy(X[block * 64, 0], scores)
            for i, j in T.Parallel(64, 64):
                scores[i, j] = T.if_then_else(j + 9 <= block * 64 + i, scores[i, j], 0)
            T.copy(scores, X[block * 64, 0])

    kernel = simulated(main)
    kernel(x := torch.ones(128, 64))
    assert torch.equal(x, torch.ones(128, 64).tril(-9))
    (test,) = re.findall(r"\] = (.*) <= (.*) \? ", kernel.get_kernel_source())
    assert "thread" not in test[0] and "slot" not in test[1]


@pytest.mark.parametrize("for_elements", [True, False])
def test_only_foreign_functions_of_elements_allow_a_producer(for_elements):
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            scale = 1 if for_elements else T.call_extern("float32", "erff", c[0, 0])
            for i, j in T.Parallel(64, 64):
                C[i, j] = T.call_extern("float32", "erff", c[i, j]) * scale

    assert any(remark.code == "schedule.producer" for remark in simulated(main).report) == for_elements


def test_a_kernel_lists_its_ptx_and_machine_code(capsys, tmp_path):
    @T.prim_func
    def main(X: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            T.fill(X, 1)

    kernel = tilelang.compile(main, target="sm_80")
    kernel.show_ptx()
    assert "st.global" in capsys.readouterr().out
    kernel.export_sass(path := tmp_path / "new" / "kernel.sass")
    assert "STG.E" in path.read_text()
    assert not hasattr(tilelang.compile(main, target="reference"), "show_ptx")


def test_tiles_that_threads_read_are_freed_after_one_fence():
    @T.prim_func
    def main(A: T.Tensor((64, 384), "float16"), S: T.Tensor((6, 64), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, scales = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64,), "float32")
            scale, c = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64, 64), "float32")
            scaled = T.alloc_fragment((64, 64), "float16")
            for k in T.Pipelined(6, num_stages=4):
                T.copy(S[k, :], scales)
                T.copy(A[0, k * 64], a)
                T.copy(scales, scale)
                for i, j in T.Parallel(64, 64):
                    scaled[i, j] = a[i, j] * scale[i]
                T.gemm(scaled, a, c, transpose_B=True)
            T.copy(c, C)

    kernel = simulated(main)
    a, s = torch.randint(-2, 3, (64, 384)).half(), torch.randint(-2, 3, (6, 64)).float()
    kernel(a, s, c := torch.empty(64, 64))
    assert torch.equal(c, (a * s.T.repeat_interleave(64, 1)) @ a.float().T)
    loop = kernel.get_kernel_source().partition("for (int k = 0; k < 6")[2].partition("stage = ")[0]
    assert (loop.count("tl_arrive("), loop.count("fence.proxy.async")) == (2, 1)
