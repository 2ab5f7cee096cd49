"""What NVRTC makes of the plain kernels on each architecture. None of this needs a device."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import nvidia
import pytest
import torch

import tilelang
import tilelang.language as T
from examples import plain_kernels
from examples.gemm_microscaled import gemm_microscaled

pytestmark = pytest.mark.filterwarnings("error::tilelang_core.errors.TileLangWarning")  # serialised wgmma is one

SMALL = {"bm": 128, "bn": 128, "bk": 32, "threads": 256}


@pytest.fixture(scope="module")
def build(missing_tool, tmp_path_factory):
    """Compiles a program, checks that it keeps to its registers, and counts its machine instructions."""
    tools = [tool for folder in nvidia.__path__ for tool in Path(folder).glob("*/bin/nvdisasm")]
    cubin = tmp_path_factory.mktemp("cubins") / "kernel.cubin"

    def run(program, arch, **options):
        if not tools:
            missing_tool("nvidia-cuda-nvdisasm")
        kernel = tilelang.compile(program, target=arch, **options)
        assert all(figures["spill_bytes"] == figures["stack_bytes"] == 0 for figures in kernel.resources.values())
        cubin.write_bytes(kernel.binary)
        listing = subprocess.run([tools[0], "-c", cubin], capture_output=True, text=True, check=True).stdout
        words = re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]*)", listing)
        return kernel, Counter(name for word in words for name in {word.removesuffix(".SYS"), word.split(".")[0]})

    return run


def decisions(kernel):
    return {remark.code: remark.count for remark in kernel.report}


def passes_over_wgmma(kernel):
    return any(entry.startswith("wgmma") for remark in kernel.report for entry in remark.passed_over)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_warp_wide_path(build, arch):
    _, counts = build(plain_kernels.gemm.get_tir(4000, 4000, 4000, **SMALL), arch)
    assert counts["HMMA"] and counts["LDSM"] and not counts["FFMA"]
    assert bool(counts["LDGSTS"]) == (arch != "sm_75")
    assert counts["STG"] == counts["STG.E.128"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_120a", "sm_121a"])
@pytest.mark.parametrize(
    ("program", "instruction"),
    [
        (lambda: plain_kernels.gemm.get_tir(4000, 4000, 4000), "HMMA"),
        (lambda: plain_kernels.attention.get_tir(1, 16, 4096, 128, True, bn=32), "HMMA"),
        (lambda: plain_kernels.attention.get_tir(1, 16, 4096, 64, False), "HMMA"),
        (lambda: gemm_microscaled.get_tir(4096, 4096, 4096, bk=128), "QMMA"),
        (lambda: gemm_microscaled.get_tir(4096, 4096, 4096, "float4_e2m1fn", 16, bk=256), "OMMA"),
    ],
    ids=["gemm", "wide attention", "attention", "mxfp8", "nvfp4"],
)
def test_geforce_path(build, program, instruction, arch):
    _, counts = build(program(), arch, pass_configs=plain_kernels.FAST_MATH)
    assert counts[instruction] and counts["LDSM"] and counts["UTMALDG"]
    assert not counts["CALL.ABS.NOINC"]  # What TMA to `shared::cluster` becomes.


@pytest.mark.parametrize(
    "sizes", [(4096, 4096, 4096), (4000, 4000, 4000), tuple(map(T.dynamic, "mnk"))], ids=["even", "ragged", "dynamic"]
)
def test_hopper_path(build, sizes):
    kernel, counts = build(plain_kernels.gemm.get_tir(*sizes, stages=4), "sm_90a", pass_configs={"tl.keep_tiles": True})
    assert counts["HGMMA"] == 4 and counts["UTMALDG"] and counts["UTMASTG"] and counts["STSM"]
    assert counts["USETMAXREG"] == 2
    assert not (counts["LDG"] or counts["STG"] or counts["HMMA"])
    assert {"fit.chunked_output", "schedule.persistent"} <= decisions(kernel).keys()
    assert (decisions(kernel)["schedule.loaded_ahead"], decisions(kernel)["schedule.panels"]) == (4, 10)


@pytest.mark.parametrize(
    ("dtype", "result", "arch", "instruction"),
    [
        ("bfloat16", "float32", "sm_90a", "HGMMA"),
        ("float32", "float32", "sm_90a", "HMMA"),
        ("tfloat32", "float32", "sm_90a", "HGMMA"),
        ("float8_e4m3fn", "float32", "sm_90a", "QGMMA"),
        ("float8_e5m2", "float16", "sm_90a", "QGMMA"),
        ("int8", "int32", "sm_90a", "IGMMA"),
        ("float64", "float64", "sm_90a", "DMMA"),
        ("float8_e4m3fn", "float32", "sm_89", "QMMA"),
        ("float8_e5m2", "float32", "sm_80", "HMMA"),
        ("int8", "int32", "sm_75", "IMMA"),
        ("bfloat16", "float32", "sm_75", "FFMA"),
    ],
)
def test_each_type_takes_its_instruction(build, dtype, result, arch, instruction):
    assert build(product(dtype, result, k_major=True), arch)[1][instruction]


@pytest.mark.parametrize("arch", ["sm_100a", pytest.param("sm_103a", marks=pytest.mark.slow)])
def test_blackwell_path(build, arch):
    kernel, counts = build(plain_kernels.gemm.get_tir(*map(T.dynamic, "mnk")), arch)
    assert counts["UTCHMMA"] == 4 and counts["UTCBAR"] == 2 and counts["LDTM"] and counts["UTMALDG"]
    assert not (counts["LDG"] or counts["STG"] or counts["HMMA"] or counts["STTM"])
    assert counts["ELECT"] <= 4, "ptxas loops over the lanes that issue"
    assert {"schedule.two_accumulators", "schedule.persistent"} <= decisions(kernel).keys()


@pytest.mark.slow
@pytest.mark.parametrize("by_hand, instruction", [(False, "mma"), (True, "tcgen05")])
def test_blackwell_with_few_registers(by_hand, instruction):
    """A move of tensor memory cannot spill, and ptxas would give up."""

    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            T.annotate_min_blocks_per_sm(12)
            a = T.alloc_shared((64, 64), "float16")
            c = (T.alloc_tmem if by_hand else T.alloc_fragment)((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    kernel = tilelang.compile(main, target="sm_100a")
    assert kernel.binary and any((remark.instruction or "").startswith(instruction) for remark in kernel.report)


@pytest.mark.slow
def test_blackwell_pairs(build):
    kernel, counts = build(plain_kernels.gemm.get_tir(4096, 4096, 4096), "sm_100a")
    assert counts["UTCHMMA"] == counts["UTCHMMA.2CTA"] == 4 and counts["UTMALDG"] == counts["UTMALDG.2D.2CTA"] == 3
    assert decisions(kernel)["schedule.paired_products"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize(
    "dtype, run, instruction",
    [("float8_e4m3fn", 32, "UTCQMMA"), ("float4_e2m1fn", 32, "UTCOMMA"), ("float4_e2m1fn", 16, "UTCOMMA")],
)
def test_blackwell_block_scales(build, dtype, run, instruction, arch):
    _, counts = build(gemm_microscaled.get_tir(4096, 4096, 4096, dtype, run, bk=256), arch)
    assert counts[instruction] and counts["STTM"] and not (counts["HMMA"] or counts["UTCHMMA"])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_blackwell_attention(build, arch):
    program = plain_kernels.attention.get_tir(4, 16, 4000, 128, True)
    _, counts = build(program, arch, pass_configs=plain_kernels.FAST_MATH)
    assert counts["UTCHMMA"] and counts["LDTM"] and counts["STTM"] and counts["VOTE"]
    assert not (counts["HMMA"] or counts["LDSM"] or counts["LDG"])


def test_a_narrow_operand_that_is_not_k_major_is_reported(build):
    kernel, counts = build(product("int8", "int32", k_major=False), "sm_90a")
    assert counts["IMMA"] and not counts["IGMMA"]
    assert passes_over_wgmma(kernel)


def test_an_epilogue_that_stores_by_hand_keeps_the_fast_path(build):
    kernel, counts = build(product("float16", "float32", k_major=False), "sm_90a")
    assert counts["UTMASTG"] and not counts["STG"]
    assert "schedule.panels" in decisions(kernel)


def test_options_turn_the_hopper_instructions_off(build):
    options = {"tl.disable_wgmma": True, "tl.disable_tma_lower": True}
    kernel, counts = build(plain_kernels.gemm.get_tir(4096, 4096, 4096), "sm_90a", pass_configs=options)
    assert counts["HMMA"] and counts["LDGSTS"] and not (counts["HGMMA"] or counts["UTMALDG"] or counts["UTMASTG"])
    assert passes_over_wgmma(kernel)


def test_a_loop_that_may_not_run_keeps_wgmma_asynchronous_without_a_producer(build):
    program = plain_kernels.gemm.get_tir(4096, 4096, T.dynamic("k") - 64, **SMALL)
    assert build(program, "sm_90a", pass_configs={"tl.disable_warp_specialized": True})[1]["HGMMA"] == 2


@pytest.mark.parametrize(("dim", "tile"), [(128, {}), (64, {"bm": 192, "threads": 384})])
def test_attention_overlaps_its_products(build, dim, tile):
    program = plain_kernels.attention.get_tir(4, 16, 4096, dim, True, **tile)
    kernel, counts = build(program, "sm_90a", pass_configs=plain_kernels.FAST_MATH)
    assert counts["HGMMA"] and not (counts["LDS"] or counts["STS"])
    assert {"schedule.overlap", "schedule.mask_at_boundary", "schedule.longest_first"} <= decisions(kernel).keys()


@pytest.mark.parametrize("kernel", [plain_kernels.softmax, plain_kernels.add_layer_norm])
def test_row_kernels_move_sixteen_bytes_at_a_time(build, kernel):
    _, counts = build(kernel.get_tir(32768, 4096), "sm_80")
    assert counts["LDG"] == counts["LDG.E.128.CONSTANT"] > 0
    assert counts["STG"] == counts["STG.E.128"] > 0


@pytest.mark.parametrize(("rows", "fetches"), [(32768, True), (64, False)])
def test_only_large_streams_are_fetched_ahead(build, rows, fetches):
    assert bool(build(plain_kernels.softmax.get_tir(rows, 4096), "sm_90a")[1]["UBLKPF"]) == fetches


def product(dtype, result, k_major):
    b_shape, b_tile = ((512, 256), (64, 32)) if k_major else ((256, 512), (32, 64))

    @T.prim_func
    def main(A: T.Tensor((512, 256), dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((512, 512), result)):
        with T.Kernel(8, 8, threads=128) as (x, y):
            a, b = T.alloc_shared((64, 32), dtype), T.alloc_shared(b_tile, dtype)
            c = T.alloc_fragment((64, 64), result)
            for step in T.Pipelined(8, num_stages=2):
                T.copy(A[y * 64, step * 32], a)
                T.copy(B[x * 64, step * 32] if k_major else B[step * 32, x * 64], b)
                T.gemm(a, b, c, transpose_B=k_major)
            for i, j in T.Parallel(64, 64):
                C[y * 64 + i, x * 64 + j] = T.max(c[i, j], 0)

    return main


@pytest.mark.parametrize(("bm", "bn", "threads"), [(192, 256, 384), (320, 128, 640)])
@pytest.mark.usefixtures("recwarn")  # ptxas may say that it is short of registers
def test_wide_products_build_where_threads_have_few_registers(bm, bn, threads):
    program = plain_kernels.gemm.get_tir(bm, bn, 128, bm=bm, bn=bn, stages=2, threads=threads)
    built = tilelang.compile(program, target="sm_90a")
    assert "wgmma" in built.get_kernel_source()
    a, b = torch.randint(-2, 3, (bm, 128)).half(), torch.randint(-2, 3, (128, bn)).half()
    assert torch.equal(tilelang.compile(program, -1, target="sim:sm_90a")(a, b), a @ b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_vectors_take_wide_accesses_and_packed_instructions(build, dtype):
    @T.prim_func
    def main(X: T.Tensor((2, 1024), dtype), Y: T.Tensor((1024,), dtype)):
        with T.Kernel(1, threads=128):
            first = T.get_thread_binding() * 8
            x, y = T.reinterpret(T.ldg128(X[0, first]), f"{dtype}x8"), X[1, T.Ramp(first, 1, 8)]
            Y[T.Ramp(first, 1, 8)] = T.max(T.fma(x, y, x), y)

    _, counts = build(main, "sm_90a")
    assert (counts["LDG"], counts["STG"], counts["HFMA2"], counts["HMNMX2"], counts["PRMT"]) == (2, 1, 4, 4, 0)
