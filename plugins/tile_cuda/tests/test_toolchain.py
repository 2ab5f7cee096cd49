import sys

import pytest

from tile_cuda import architectures
from tilelang_core.errors import ArgumentError, CompilerBug, TargetError
from tilelang_core.plugin import Options

if sys.platform == "darwin":
    pytest.skip("NVRTC is not made for macOS", allow_module_level=True)

from tile_cuda import toolchain

DIVIDE = 'extern "C" __global__ void divide(float* x) { x[0] /= x[1]; }'


@pytest.mark.parametrize("arch", architectures.NAMES)
def test_each_architecture_builds_or_says_what_it_needs(arch):
    if arch.endswith("_70") and toolchain.version() >= (13, 0):
        with pytest.raises(TargetError, match="_70 needs NVRTC 12"):
            toolchain.build(DIVIDE, arch, Options())
    else:
        start = b"//" if arch.startswith("compute") else b"\x7fELF"
        assert toolchain.build(DIVIDE, arch, Options()).code.startswith(start)


@pytest.mark.parametrize(
    ("card", "arch"),
    [
        ((7, 2), "sm_70"),
        ((8, 6), "sm_86"),
        ((8, 8), "sm_87"),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_103a"),
        ((10, 7), "sm_100"),
        ((11, 0), "sm_110"),
        ((12, 1), "sm_121a"),
        ((13, 0), "compute_90"),
        ((6, 1), "sm_61"),
    ],
)
def test_a_card_gets_the_newest_code_that_it_runs(card, arch):
    assert architectures.best_for(card) == arch


def test_resources_are_reported_for_each_kernel():
    crowded = """extern "C" __global__ void crowded(volatile float* x) {
        float held[64];
        for (int i = 0; i < 64; ++i) held[i] = x[i];
        for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    resources = toolchain.build(DIVIDE + crowded, "sm_80", Options(flags=("-maxrregcount", "32"))).resources
    assert resources["crowded"]["registers"] == 32 and resources["crowded"]["spill_bytes"] > 0
    assert resources["divide"]["registers"] > 0 and resources["divide"]["spill_bytes"] == 0


def test_fast_math_changes_the_code_however_it_is_asked_for():
    precise, by_option, by_flag = (
        len(toolchain.build(DIVIDE, "sm_80", options).code)
        for options in (Options(), Options(fast_math=True), Options(flags=("--use_fast_math",)))
    )
    assert precise > by_option == by_flag


def test_nvcc_flags_are_translated_and_hints_dropped():
    words = "-O3 -DA=1 -D B -U__X__ --expt-relaxed-constexpr -Xcompiler -fPIC -Xptxas -v,--warn-on-spills -fmad=false"
    assert toolchain.translate([*words.split(), "-gencode", "arch=compute_90", "-lineinfo", "--strange"]) == (
        [
            *("--define-macro=A=1", "--define-macro=B", "--undefine-macro=__X__"),
            *("--ptxas-options=--warn-on-spills", "--fmad=false", "--generate-line-info"),
        ],
        ["--strange"],
    )
    (warning,) = toolchain.build(DIVIDE, "sm_80", Options(flags=("--strange",))).warnings
    assert "--strange" in warning


def test_headers_are_found_and_the_users_own_keep_a_kernel_out_of_the_cache(tmp_path):
    source = (
        '#include <cuda_bf16.h>\nextern "C" __global__ void one(__nv_bfloat16* x) { x[0] = __float2bfloat16(ONE); }'
    )
    assert toolchain.build(source, "sm_80", Options(flags=("-DONE=1.f",))).cacheable
    header = tmp_path / "with space.h"
    header.write_text("#define ONE 1.f")
    assert not toolchain.build(source, "sm_80", Options(flags=("-include", str(header)))).cacheable


@pytest.mark.parametrize(
    ("source", "flags", "error", "message"),
    [
        ("nonsense", (), CompilerBug, "kernel.cu"),
        ("#include <absent.h>", (), TargetError, "a header is missing"),
        (DIVIDE, ("--ftz=perhaps",), ArgumentError, "refused a flag"),
        (DIVIDE, ("-Xptxas", "--perhaps"), ArgumentError, "refused a flag"),
    ],
)
def test_failures_say_whose_they_are(source, flags, error, message):
    with pytest.raises(error, match=message):
        toolchain.build(source, "sm_80", Options(flags=flags))
