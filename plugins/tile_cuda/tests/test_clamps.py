"""No binary has the fused clamp that ptxas gets wrong. The conformance suite checks the values on a card."""

import pytest

from tile_cuda import clamps, shifts, toolchain
from tilelang_core.plugin import Options

pytestmark = pytest.mark.skipif(not clamps.may_be_fused(90, toolchain.version()), reason="this ptxas is not affected")


def is_faulty(code):
    return clamps.is_faulty(code, 90, toolchain.version(), lambda: "")


def kernel(clamp):
    return f"""#define TL_FUNCTION __device__ __forceinline__
{clamps.EXTREMES}
extern "C" __global__ void k(const int* X, int* Rows, int* Differs) {{
  int x = X[threadIdx.x], y = X[threadIdx.x + 128], least = y < x ? y : x, rows = {clamp};
  Rows[threadIdx.x] = rows;
  if (rows != x) Differs[threadIdx.x] = 1;
}}"""


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100"])
@pytest.mark.parametrize(
    ("clamp", "is_optimised"), [("tl_greatest(tl_least(y, x), 0)", True), ("least > 0 ? least : 0", False)]
)
def test_a_fused_comparison_is_built_again(arch, clamp, is_optimised):
    source = kernel(clamp)
    unchecked, _ = toolchain._compile(source, [f"--gpu-architecture={arch}"])
    assert is_faulty(unchecked)
    binary = toolchain.build(source, arch, Options())
    assert not is_faulty(binary.code)
    assert bool(binary.warnings) != is_optimised


@pytest.mark.parametrize(("shift", "is_lost"), [("x >> 1", True), ("tl_shift_right(x, 1)", False)])
def test_a_known_sign_survives_a_short_shift(shift, is_lost):
    """Where ptxas loses the sign, it drops the store, and so the load with it."""

    def code(body):
        source = f"""#define TL_FUNCTION __device__ __forceinline__
        {shifts.HIDDEN_SIGN}
        extern "C" __global__ void k(int* X) {{ int x = X[threadIdx.x] | 0x80000000; {body} }}"""
        return list(clamps.code_sections(toolchain.build(source, "sm_90a", Options()).code))

    assert (code(f"if (x <= {shift}) X[0] = 1;") == code("")) == is_lost


def test_geforce_fuses_no_comparison_and_is_built_once():
    binary = toolchain.build(kernel("least > 0 ? least : 0"), "sm_120a", Options())
    assert not clamps.is_suspect(binary.code, 120, toolchain.version()) and not binary.warnings


def test_no_clamp_of_16_bits_is_left_for_another_maximum_to_share():
    source = f"""#define TL_FUNCTION __device__ __forceinline__
    {clamps.EXTREMES}
    extern "C" __global__ void k(const short* X, short* Y) {{
      Y[threadIdx.x] = tl_greatest<short>(tl_greatest(X[threadIdx.x], X[threadIdx.x + 64]), 0);
    }}"""
    assert is_faulty(toolchain._compile(source, ["--gpu-architecture=sm_90a"])[0])
    binary = toolchain.build(source, "sm_90a", Options())
    assert not is_faulty(binary.code) and not binary.warnings


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100"])
@pytest.mark.parametrize(
    ("greatest", "is_optimised"), [("tl_greatest(tl_greatest(a, b), c)", True), ("max(max(a, b), c)", False)]
)
def test_a_maximum_of_three_keeps_its_negation(arch, greatest, is_optimised):
    """Where ptxas loses the negation, both signs give the same code."""

    def source(sign):
        return f"""#define TL_FUNCTION __device__ __forceinline__
        {clamps.EXTREMES}
        extern "C" __global__ void k(int* X) {{ int a = X[0], b = {sign}X[1], c = X[2]; X[3] = {greatest}; }}"""

    def instructions(code):
        return list(clamps.code_sections(code))

    unchecked = [toolchain._compile(source(sign), [f"--gpu-architecture={arch}"])[0] for sign in "+-"]
    assert instructions(unchecked[0]) == instructions(unchecked[1])
    plain, negated = (toolchain.build(source(sign), arch, Options()) for sign in "+-")
    assert instructions(negated.code) not in (instructions(plain.code), instructions(unchecked[0]))
    assert not plain.warnings and bool(negated.warnings) != is_optimised
