"""The plain kernels and the examples, as they are written and in float64."""

import pytest
import torch
import torch.nn.functional as F

import tilelang
from examples import (
    convolution,
    flash_attention,
    gemm_bias_gelu,
    gemm_block_scaled,
    gemm_grouped,
    gemm_int4,
    gemm_small_m,
    gemm_split_k,
    mla_decoding,
    plain_kernels,
    rms_norm,
    split_kv_decoding,
)
from tests.gradients.checks import assert_matches, in_float64, saved_elements
from tilelang_core import ir

SMALL = {"bm": 64, "bn": 32, "threads": 128}
OFFSETS = torch.tensor([0, 70, 70, 73, 100], dtype=torch.int32)
CODES = torch.arange(40 * 256).view(40, 256).mul(7).remainder(13).to(torch.uint8)


def attend(q, k, v, causal=False):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def attend_with_logarithms(q, k, v):
    scores = (q @ k.mT / 32**0.5).masked_fill(torch.ones(80, 80).triu(1).bool(), -torch.inf)
    return attend(q, k, v, True), scores.logsumexp(3) * flash_attention.LOG2_E


def block_scaled(a, b, scale_a, scale_b):
    return a * scale_a.T.repeat_interleave(128, 1)[:, :200] @ (b * scale_b.repeat_interleave(128, 1)[:, :200]).T


def grouped(x, w, offsets):
    return torch.cat([rows @ each.T for rows, each in zip(x.split(offsets.diff().tolist()), w, strict=True)])


def added(kernel):
    return lambda a, b, c: (kernel(a, b, c), c)[1]


# The factory's call, torch's code, and the arguments that are not random.
CASES = {
    "gemm": (lambda: plain_kernels.gemm(100, 72, 80, bk=32, **SMALL), torch.mm),
    "gemm_nk": (lambda: plain_kernels.gemm(100, 72, 80, b_is_nk=True, bk=32, **SMALL), F.linear),
    "attention": (lambda: plain_kernels.attention(1, 2, 80, 32, False, **SMALL), attend),
    "causal": (lambda: plain_kernels.attention(1, 2, 80, 32, True, **SMALL), lambda *qkv: attend(*qkv, True)),
    "add_layer_norm": (
        lambda: plain_kernels.add_layer_norm(5, 200, bm=2),
        lambda x, residual, gain, bias: F.layer_norm(x + residual, (200,), gain, bias),
    ),
    "softmax": (lambda: plain_kernels.softmax(5, 200, bm=2), lambda x: x.softmax(1)),
    "add_into": (lambda: plain_kernels.add_into(1500), lambda a, b, c: a + b),
    "rms_norm": (lambda: rms_norm.rms_norm(5, 200), rms_norm.reference),
    "gemm_bias_gelu": (
        lambda: gemm_bias_gelu.gemm_bias_gelu(100, 72, 80, bk=32, **SMALL),
        lambda a, b, bias: F.gelu(a @ b + bias, approximate="tanh"),
    ),
    "flash_attention": (lambda: flash_attention.forward(1, 2, 1, 80, 32, True, **SMALL), attend_with_logarithms),
    "convolution": (
        lambda: convolution.convolution(2, 7, 6, 8, 24, 3, 2, 1, bk=32, **SMALL),
        lambda image, filters: convolution.reference(image, filters, 2, 1),
    ),
    "gemm_block_scaled": (lambda: gemm_block_scaled.gemm_block_scaled(70, 40, 200, bm=64, threads=128), block_scaled),
    "gemm_grouped": (lambda: gemm_grouped.gemm_grouped(4, 100, 40, 48, bk=32, **SMALL), grouped, OFFSETS),
    "gemm_int4": (
        lambda: gemm_int4.gemm_int4(13, 40, 256),
        lambda x, packed, scales: x @ gemm_int4.dequantise(CODES, scales).T,
        gemm_int4.pack(CODES),
    ),
    "gemm_small_m": (lambda: gemm_small_m.gemm_small_m(13, 72, 80, bk=64), F.linear),
    "gemm_split_k": (lambda: gemm_split_k.gemm_split_k(70, 40, 150, splits=3, bk=32, **SMALL), torch.mm),
    "mla_decoding": (
        lambda: mla_decoding.mla_decoding(1, 40, 70, 64, 16, **SMALL),
        lambda q, cache: mla_decoding.reference(q, cache, 64),
    ),
    "split_kv_decoding": (
        lambda: split_kv_decoding.split_kv_decoding(1, 4, 2, 150, 32, splits=3, **SMALL),
        lambda q, k, v: attend(q.unflatten(1, (2, 2)), k, v).flatten(1, 2),
    ),
}
QUICK = ("add_layer_norm", "gemm_bias_gelu", "flash_attention", "convolution", "gemm_grouped", "split_kv_decoding")
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("cpu", "sim:sm_90a")]


@pytest.fixture(autouse=True)
def _made_for_reference(_targets_as_written, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "reference")
    torch.manual_seed(0)


def check(name, kernel, tolerance):
    _, reference, *given = CASES[name]
    params = [param for param in kernel.prim_func.params if param not in kernel.prim_func.outputs]
    inputs = [
        torch.randn(each.dims).to(getattr(torch, each.dtype)) if each.dtype.is_float else given.pop() for each in params
    ]
    assert_matches(added(kernel) if name == "add_into" else kernel, reference, inputs, tolerance)


@pytest.mark.parametrize("target", ["reference", *SLOW])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_in_float64(name, target):
    # The kernels' constants were rounded to float32.
    kernel = in_float64(CASES[name][0](), target)
    check(name, kernel, 1e-6)
    assert saved_elements(kernel) == 0


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:sm_90a"])
@pytest.mark.parametrize("name", CASES)
def test_as_written(name, target):
    program = CASES[name][0]().prim_func
    coarsest = min((param.dtype for param in program.params if param.dtype.is_float), key=lambda each: each.bits)
    check(
        name,
        tilelang.compile(program, target=target),
        {"float16": 4e-3, "bfloat16": 2e-2}.get(coarsest, 0.1 if coarsest.bits == 8 else 1e-6),
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sim:gfx942", "sim:ascend"])
@pytest.mark.parametrize("name", ["softmax", "rms_norm", "add_layer_norm", "gemm", "gemm_bias_gelu", "causal"])
def test_on_other_chips(name, target):
    check(name, tilelang.compile(CASES[name][0]().prim_func, target=target), 4e-3)


@pytest.mark.parametrize("name", [pytest.param("gemm_bias_gelu", marks=pytest.mark.slow), "causal"])
def test_products_stay_on_the_matrix_unit_in_pipelined_loops(name):
    kernel = tilelang.compile(CASES[name][0]().prim_func, target="sim:sm_90a")
    check(name, kernel, 4e-3)
    derived = kernel.gradient()
    instructions = [remark.instruction for remark in derived.report if remark.code == "instruction.gemm"]
    assert instructions and all("mma" in instruction for instruction in instructions)
    statements = list(ir.walk(stmt for launch in derived.prim_func.launches for stmt in launch.body))
    assert sum(isinstance(stmt, ir.Gemm) for stmt in statements) == {"gemm_bias_gelu": 3, "causal": 9}[name]
    assert all(stmt.stages > 1 for stmt in statements if isinstance(stmt, ir.For))
