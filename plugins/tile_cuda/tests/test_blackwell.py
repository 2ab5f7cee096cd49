"""`tcgen05` from plain source, in the simulator and in the PTX interpreter. No card has run any of it."""

import functools

import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from examples import plain_kernels
from examples.gemm_microscaled import gemm_microscaled
from plugins.tile_cuda.tests.blackwell_kernels import WAYS, plain, product, steered_by_data

SIMULATOR, INTERPRETER = "sim:sm_100a", "host:sm_100a"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TARGETS = pytest.mark.parametrize("target", [SIMULATOR, slow(INTERPRETER)])


def instructions(kernel):
    return {remark.instruction.split(".")[0] for remark in kernel.report if remark.code == "instruction.gemm"}


def codes(kernel):
    return {remark.code for remark in kernel.report}


def check(program, target, instruction="tcgen05", **options):
    """Small integers make every sum exact."""
    kernel = tilelang.compile(program, out_idx=-1, target=target, **options)
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, param.dims, generator=generator) for param in program.params[:2])
    dtype = getattr(torch, str(program.params[0].dtype))
    assert torch.equal(kernel(a.to(dtype), b.to(dtype)).double(), a.double() @ b.double().T)
    assert instructions(kernel) == {instruction}
    return kernel


@TARGETS
@pytest.mark.parametrize("way", [way if way in ("rescaled", "in_branches") else slow(way) for way in WAYS])
def test_each_way_to_use_an_accumulator(way, target):
    check(product(WAYS[way]), target)


@pytest.mark.slow
@TARGETS
@pytest.mark.parametrize("way", WAYS)
def test_the_same_without_tma(way, target):
    check(product(WAYS[way]), target, pass_configs={"tl.disable_tma_lower": True})


@pytest.mark.slow
@TARGETS
def test_threads_lend_the_tiles_that_they_load_ahead(target):
    """There is no room for copiers."""
    program = product(plain, k=160, bn=112, threads=896)
    kernel = check(program, target, pass_configs={"tl.disable_tma_lower": True})
    assert "cp.async" in {remark.instruction for remark in kernel.report} and "schedule.loaded_ahead" in codes(kernel)


@TARGETS
@pytest.mark.parametrize(
    "bm, bn, threads",
    [
        (64, 48, 128),
        slow(64, 64, 256),
        slow(192, 32, 384),
        slow(256, 32, 128),
        slow(128, 272, 256),
        slow(128, 96, 768),
        slow(64, 512, 256),
        slow(64, 384, 384),
    ],
)
@pytest.mark.parametrize("way", [slow("written_by_threads"), "from_registers"])
def test_shapes_of_tiles_and_blocks(way, bm, bn, threads, target):
    check(product(WAYS[way], k=160, bm=bm, bn=bn, bk=96 if threads == 768 else 32, threads=threads), target)


@pytest.mark.slow
@TARGETS
@pytest.mark.parametrize("dtype, result", [("float8_e4m3fn", "float32"), ("bfloat16", "float32"), ("int8", "int32")])
def test_types(dtype, result, target):
    check(product(plain, dtype=dtype, result=result), target)


@pytest.mark.slow
@TARGETS
@pytest.mark.parametrize(
    "way, bm, bn", [("plain", 128, 64), ("rescaled", 128, 64), ("in_branches", 64, 64), ("from_registers", 64, 384)]
)
def test_a_narrow_accumulator_is_summed_in_float32(way, bm, bn, target):
    check(product(WAYS[way], bm=bm, bn=bn, result="float16"), target)


@pytest.mark.slow
@TARGETS
@pytest.mark.parametrize("dtype, result, m, bn", [("float8_e5m2", "float32", 256, 64), ("int8", "int32", 80, 96)])
def test_bytes_with_k_as_their_first_dimension(dtype, result, m, bn, target):
    @T.prim_func
    def main(A: T.Tensor((208, m), dtype), B: T.Tensor((208, 112), dtype), C: T.Tensor((m, 112), result)):
        with T.Kernel(T.ceildiv(112, bn), T.ceildiv(m, 128), threads=128) as (col, row):
            a, b = T.alloc_shared((64, 128), dtype), T.alloc_shared((64, bn), dtype)
            c = T.alloc_fragment((128, bn), result)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[step * 64, row * 128], a)
                T.copy(B[step * 64, col * bn], b)
                T.gemm(a, b, c, transpose_A=True)
            T.copy(c, C[row * 128, col * bn])

    kernel = tilelang.compile(main, out_idx=-1, target=target)
    a, b = (torch.randint(-2, 3, (208, lines)) for lines in (m, 112))
    assert torch.equal(kernel(a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype))).long(), a.T @ b)
    assert instructions(kernel) == {"tcgen05"}


@pytest.mark.slow
@TARGETS
def test_float32_needs_consent(target):
    check(product(plain, k=64, dtype="float32"), target, pass_configs=plain_kernels.FAST_MATH)
    check(product(plain, k=64, dtype="float32"), SIMULATOR, "mma")


@pytest.mark.parametrize(
    "program, target, reason",
    [
        (product(steered_by_data, k=64), SIMULATOR, "depends on values that the kernel computes"),
        slow(product(plain, k=64, bm=32), SIMULATOR, "does not divide evenly"),
        slow(product(plain, k=64, threads=64), SIMULATOR, "64 threads cannot share out"),
        slow(product(plain, k=64, bm=256, bn=272, threads=512), SIMULATOR, "no room"),
    ],
)
def test_what_it_cannot_take_keeps_mma_sync(program, target, reason):
    kernel = check(program, target, "mma")
    assert any(reason in entry for remark in kernel.report for entry in remark.passed_over)


@pytest.mark.slow
def test_chips_without_the_instruction():
    check(product(plain, k=64, dtype="int8", result="int32"), "sim:sm_103a", "mma")
    check(product(plain, k=64), "sim:sm_100", "mma")
    check(product(plain, k=64), SIMULATOR, "mma", pass_configs={"tl.disable_wgmma": True})


@pytest.mark.parametrize("target", [slow(SIMULATOR), INTERPRETER])
def test_the_plain_gemm_at_ragged_sizes(target):
    kernel = tilelang.compile(plain_kernels.gemm.get_tir(300, 264, 328), out_idx=-1, target=target)
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((300, 328), (328, 264)))
    assert torch.equal(kernel(a, b).float(), a.float() @ b.float())
    assert {"schedule.persistent", "schedule.two_accumulators"} <= codes(kernel)


@pytest.mark.parametrize("target", [slow(SIMULATOR), INTERPRETER])
@pytest.mark.parametrize("causal, bm, threads", [(True, 128, 256), slow(False, 64, 128), slow(True, 128, 128)])
def test_attention(causal, bm, threads, target):
    program = plain_kernels.attention.get_tir(1, 1, 300, 64, causal, bm=bm, bn=64, threads=threads)
    kernel = tilelang.compile(program, out_idx=-1, target=target, pass_configs=plain_kernels.FAST_MATH)
    inputs = torch.randn(3, 1, 1, 300, 64, generator=torch.Generator().manual_seed(0)).half()
    inputs[1, ..., 128:256, :] /= 4  # So in some steps no row has a new maximum.
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs.float(), is_causal=causal)
    torch.testing.assert_close(kernel(*inputs).float(), expected, atol=2e-3, rtol=2e-3)
    assert {"schedule.overlap", "schedule.rescaling"} <= codes(kernel)


@TARGETS
@pytest.mark.parametrize("b_is_nk, bm, bn", [slow(False, 128, 256), (True, 128, 96), slow(False, 256, 64)])
def test_blocks_in_pairs(b_is_nk, bm, bn, target):
    m, n, k = 4 * bm - 56, bn + 8, 328
    program = plain_kernels.gemm.get_tir(m, n, k, b_is_nk=b_is_nk, bm=bm, bn=bn, stages=2)
    kernel = tilelang.compile(program, out_idx=-1, target=target)
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((m, k), (k, n)))
    assert torch.equal(kernel(a, b.T.contiguous() if b_is_nk else b).float(), a.float() @ b.float())
    assert "schedule.paired_products" in codes(kernel)


@TARGETS
@pytest.mark.parametrize(
    "dtype, run, bm, bn, bk, threads",
    [
        slow("float8_e4m3fn", 32, 128, 128, 64, 256),
        slow("float4_e2m1fn", 16, 128, 256, 128, 256),
        ("float4_e2m1fn", 32, 128, 48, 256, 128),
        slow("float8_e5m2", 32, 256, 64, 256, 128),
        slow("float4_e2m1fn", 32, 128, 192, 64, 256),
    ],
)
def test_block_scales(dtype, run, bm, bn, bk, threads, target):
    random, k = np.random.default_rng(0), 2 * bk + 64

    def operand(rows):
        """The values that it stands for, its bytes and those of its scales."""
        elements = random.integers(-4, 5, (rows, k)).astype(dtype)
        scales = random.choice([0.5, 1, 1.5] if run == 16 else [0.5, 1, 4], (rows, k // run))
        octets = elements.view(np.uint8)
        if dtype.startswith("float4"):
            octets = octets[:, 0::2] | octets[:, 1::2] << 4
        stored = torch.from_numpy(octets).view(getattr(torch, dtype.replace("e2m1fn", "e2m1fn_x2")))
        exponents = scales.astype("float8_e4m3fn" if run == 16 else "float8_e8m0fnu").view(np.uint8)
        return elements.astype(float) * scales.repeat(run, axis=1), stored, torch.from_numpy(exponents)

    (a, *left), (b, *right) = operand(bm + 24), operand(bn + 8)
    program = gemm_microscaled.get_tir(len(a), len(b), k, dtype, run, bm, bn, bk, threads)
    kernel = tilelang.compile(program, out_idx=-1, target=target)
    assert np.array_equal(kernel(*left, *right).numpy(), a @ b.T)
    assert instructions(kernel) == {"tcgen05"} and "instruction.scales_expanded" not in codes(kernel)
