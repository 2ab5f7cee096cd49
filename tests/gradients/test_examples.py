"""The plain kernels and the examples, as they are written and in float64."""

import ast
from pathlib import Path

import pytest
import torch

import tilelang
from tests.gradients.checks import assert_matches, in_float64, saved_elements
from tests.gradients.example_cases import CASES, WITHOUT_GRADIENT, kernel_of
from tilelang_core import ir

CAUSAL, BIAS_GELU = "plain_kernels.attention:causal", "gemm_bias_gelu.gemm_bias_gelu"
NORM = "plain_kernels.add_layer_norm"
QUICK = (
    *(NORM, BIAS_GELU, "flash_attention.forward", "convolution.convolution", "gemm_grouped.gemm_grouped"),
    "split_kv_decoding.split_kv_decoding",
)
RECURRENCES = ("mixture_of_experts.route",)
"""These must save the states of a loop."""
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("cpu", "sim:sm_90a")]


@pytest.fixture(autouse=True)
def _made_for_reference(_targets_as_written, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "reference")
    torch.manual_seed(0)


def test_every_kernel_of_the_examples_is_checked_or_has_a_reason():
    kernels = {
        f"{path.stem}.{node.name}"
        for path in (Path(__file__).parents[2] / "examples").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list)
    }
    checked = {name.partition(":")[0] for name in CASES}
    assert kernels == checked | WITHOUT_GRADIENT.keys()
    assert checked.isdisjoint(WITHOUT_GRADIENT)


def check(name, kernel, tolerance):
    case, program = CASES[name], kernel.prim_func
    given = iter(case.given)

    def made_up(param):
        shape = [case.sizes[size.name] if isinstance(size, ir.Var) else ir.as_int(size) for size in param.shape]
        return torch.randn(shape).to(getattr(torch, param.dtype))

    inputs = [
        made_up(each) if each.dtype.is_float else next(given) for each in program.params if each not in program.outputs
    ]
    call = kernel if program.outputs else lambda *tensors: (kernel(*tensors), tensors[-1])[1]
    assert_matches(call, case.reference, inputs, tolerance)


@pytest.mark.parametrize("target", ["reference", *SLOW])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_in_float64(name, target):
    # The kernels' constants were rounded to float32.
    kernel = in_float64(kernel_of(name), target)
    check(name, kernel, 1e-6)
    assert name in RECURRENCES or saved_elements(kernel) == 0


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sim:sm_90a"])
@pytest.mark.parametrize("name", CASES)
def test_as_written(name, target):
    program = kernel_of(name).prim_func
    floats = (param.dtype for param in program.params if param.dtype.is_float)
    coarsest = min(floats, key=lambda each: each.bits)
    check(
        name,
        tilelang.compile(program, target=target),
        {"float16": 4e-3, "bfloat16": 2e-2}.get(coarsest, 0.1 if coarsest.bits == 8 else 1e-6),
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sim:gfx942", "sim:ascend"])
@pytest.mark.parametrize(
    "name", ["plain_kernels.softmax", "rms_norm.rms_norm", NORM, "plain_kernels.gemm", BIAS_GELU, CAUSAL]
)
def test_on_other_chips(name, target):
    check(name, tilelang.compile(kernel_of(name).prim_func, target=target), 4e-3)


@pytest.mark.parametrize("name", [pytest.param(BIAS_GELU, marks=pytest.mark.slow), CAUSAL])
def test_products_stay_on_the_matrix_unit_in_pipelined_loops(name):
    kernel = tilelang.compile(kernel_of(name).prim_func, target="sim:sm_90a")
    check(name, kernel, 4e-3)
    derived = kernel.gradient(standalone=True)
    instructions = [remark.instruction for remark in derived.report if remark.code == "instruction.gemm"]
    assert instructions and all("mma" in instruction for instruction in instructions)
    statements = list(ir.walk(stmt for launch in derived.prim_func.launches for stmt in launch.body))
    assert sum(isinstance(stmt, ir.Gemm) for stmt in statements) == {BIAS_GELU: 3, CAUSAL: 9}[name]
    assert all(stmt.stages > 1 for stmt in statements if isinstance(stmt, ir.For))
