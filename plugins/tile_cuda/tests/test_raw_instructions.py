"""Instructions that an author calls one by one give what the PTX manual says, and other chips refuse them."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.layout import SwizzleMode
from tilelang_core.errors import KernelError, SimulationError, UnsupportedError

FLOAT16, SWIZZLE = 6, SwizzleMode.SWIZZLE_128B
TARGETS = ["sim:sm_90a", "host:sm_90a"]
if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
    TARGETS.append("sm_90a")


def small(*shape):
    return torch.randint(-2, 3, shape).half()


def run(program, target, *tensors):
    *inputs, result = (tensor.to("cuda" if target == "sm_90a" else "cpu") for tensor in tensors)
    tilelang.compile(program, target=target)(*inputs, result)
    return result.cpu()


@T.prim_func
def warp_product(A: T.Tensor((16, 16), "float16"), B: T.Tensor((8, 16), "float16"), C: T.Tensor((16, 8), "float32")):
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        tile = T.alloc_shared((16, 16), "float16")
        a, b, c = T.alloc_local((8,), "float16"), T.alloc_local((8,), "float16"), T.alloc_local((4,), "float32")
        T.copy(A, tile)
        T.ptx_ldmatrix(False, 4, T.access_ptr(tile[lane % 16, lane // 16 * 8], "r"), T.access_ptr(a[0], "w"))
        for i in T.unroll(4):
            b[4 + i] = B[lane // 4, lane % 4 * 2 + i % 2 + i // 2 * 8]
        T.ptx_mma("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", a.data, 0, b.data, 4, c.data, 0, False)
        for i in T.unroll(4):
            C[lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2] = c[i]


@pytest.mark.parametrize("target", [*TARGETS, "sim:sm_80"])
def test_one_product_of_a_warp(target):
    a, b = small(16, 16), small(8, 16)
    assert torch.equal(run(warp_product, target, a, b, torch.empty(16, 8)), a.float() @ b.float().T)


def described(tensor, rows):
    return T.create_tma_descriptor(FLOAT16, 2, tensor.data, 64, rows, 2, 128, 64, 64, 1, 1, 0, SWIZZLE.value, 2, 0)


def two_products(waits=True):
    """C = -(A Bᵀ) B, through one flat buffer that a small one must not push off its pattern."""
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((rows, 64), "float16")):
        with T.Kernel(T.ceildiv(rows, 64), threads=128) as block:
            thread = T.get_thread_binding()
            larger = T.alloc_shared((3 * 4096 + 64,), "float16")
            tiles = T.alloc_shared((3 * 4096,), "float16")
            ready = T.alloc_barrier(1)
            first, second = T.alloc_local((32,), "float32"), T.alloc_local((32,), "float32")
            halves = T.alloc_local((32,), "float16")
            larger[thread] = 1
            if T.shuffle_elect(128):
                T.mbarrier_arrive_expect_tx(ready, 2 * 8192)
                T.tma_load(described(A, rows), ready[0], T.access_ptr(tiles[0], "w"), 0, block * 64, 1)
                T.tma_load(described(B, 64), ready[0], T.access_ptr(tiles[4096], "w"), 0, 0, 0)
            T.barrier_wait(ready, 0)

            a, b = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
            T.initialize_wgmma_descriptor(a, T.access_ptr(tiles[0], "r"), SWIZZLE.wgmma_layout_type(), 1, 64)
            T.initialize_wgmma_descriptor(b, T.access_ptr(tiles[0], "r"), SWIZZLE.wgmma_layout_type(), 1, 64)
            T.increase_descriptor_offset(b, 8192)
            types = "fp16", "fp16", "fp32"
            T.warpgroup_arrive()
            for k in T.unroll(4):
                operands = a.data, k * 2, b.data, k * 2, first.data, 0
                T.ptx_wgmma_ss("float32", "m64n64k16", True, True, *types, *operands, k > 0, False, True)
            T.warpgroup_commit_batch()
            if waits:
                T.wait_wgmma(0)
            for i in T.unroll(32):
                halves[i] = first[i] * larger[thread]
            T.warpgroup_fence_operand(halves)
            T.warpgroup_arrive()
            for k in T.unroll(4):
                operands = halves.data, k * 8, b.data, k * 128, second.data, 0
                T.ptx_wgmma_rs("float32", "m64n64k16", False, *types, *operands, k > 0, 1, 1)
            T.warpgroup_commit_batch()
            T.wait_wgmma(0)

            for i in T.unroll(32):
                halves[i] = second[i]
            row = thread // 32 * 16 + thread % 16
            for i in T.unroll(4):
                start = T.access_ptr(tiles[8192 + row * 64 + ((i * 2 + thread % 32 // 16) ^ row % 8) * 8], "w")
                pairs = [(halves[i * 8 + j], halves[i * 8 + j + 1]) for j in (0, 2, 4, 6)]
                words = [T.call_intrin("uint32", "tl.pack_b16", *pair) for pair in pairs]
                T.call_intrin("handle", "tl.ptx_stmatrix", 0, 4, start, *words, "m8n8")
            T.fence_proxy_async()
            T.sync_threads()
            if thread == 0:
                box = T.access_ptr(tiles[8192], "r")
                T.call_intrin("handle", "tl.tma_store", described(C, rows), box, 0, block * 64, 0, 0)
                T.tma_store_arrive()
                T.tma_store_wait()

    return main


@pytest.mark.parametrize("target", TARGETS)
def test_descriptors_feed_products_of_a_warpgroup(target):
    a, b = small(72, 64), small(64, 64)
    expected = -(a.float() @ b.float().T) @ b.float()
    assert torch.equal(run(two_products(), target, a, b, torch.empty(72, 64).half()), expected.half())


def test_a_missing_wait_is_caught():
    with pytest.raises(SimulationError, match="first"):
        run(two_products(waits=False), "sim:sm_90a", small(64, 64), small(64, 64), torch.empty(64, 64).half())


@pytest.mark.parametrize(
    ("program", "target", "row"),
    [
        (warp_product, "sim:sm_75", "mma.m16n8k16"),
        (warp_product, "cpu", "ldmatrix"),
        (two_products(), "sim:sm_80", "tma"),
    ],
)
def test_a_chip_without_the_instruction_names_it(program, target, row):
    with pytest.raises(UnsupportedError, match=f"does not have the instruction {row}"):
        tilelang.compile(program, target=target)


def test_registers_past_an_array_are_refused():
    with pytest.raises(KernelError, match="takes 8 elements of"):

        @T.prim_func
        def main(X: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=32):
                x, c = T.alloc_local((4,), "float16"), T.alloc_local((4,), "float32")
                T.ptx_mma("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", x.data, 0, x.data, 0, c.data, 0)


@pytest.mark.parametrize(("pitch", "cause"), [(129, "cannot step by"), (256, "passes the end of X")])
def test_a_descriptor_that_does_not_fit_its_tensor_is_refused(pitch, cause):
    with pytest.raises(KernelError, match=cause):

        @T.prim_func
        def main(X: T.Tensor((64, 64), "float16")):
            with T.Kernel(1):
                T.create_tma_descriptor(FLOAT16, 2, X.data, 64, 64, 2, pitch, 64, 64, 1, 1, 0, 0, 0, 0)


def test_a_header_of_the_reference_is_named_before_anything_is_lowered(tmp_path):
    (header := tmp_path / "helper.h").write_text("#pragma once\n#include <tl_templates/cuda/common.h>\n")
    with pytest.raises(UnsupportedError, match=r"common\.h is one of the reference(?s:.*)helper\.h includes it"):
        tilelang.compile(warp_product, target="sim:sm_90a", compile_flags=["-include", str(header)])


def test_the_thread_that_starts_copies_is_elected():
    source = tilelang.compile(two_products(), target="sim:sm_90a").get_kernel_source()
    assert source.count("= elect_one()") == 3  # To open the barrier, to load, and to store.
