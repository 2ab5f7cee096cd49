"""The manual's ways to give a kernel another backward pass."""

import pytest
import torch

import tilelang
from examples import flash_attention, gemm_bias_gelu, plain_kernels
from tests.gradients.checks import assert_matches

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_reference(_targets_as_written, monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "reference")
    monkeypatch.setenv("TILELANG_TUNING_DIR", str(tmp_path))


def test_a_factory_gets_the_hand_written_one():
    forward = tilelang.jit(out_idx=[-2, -1], backward=flash_attention.backward)(flash_attention.forward.func)
    kernel = forward(1, 2, 1, 80, 32, True)
    inputs = [torch.randn(1, heads, 80, 32).half() for heads in (2, 1, 1)]
    assert_matches(lambda *qkv: kernel(*qkv)[0], lambda *qkv: flash_attention.reference(*qkv, True), inputs, 4e-3)
    with pytest.raises(tilelang.TileLangError, match="takes no dLogSum"):
        kernel(*(each.requires_grad_() for each in inputs))[1].sum().backward()


def test_one_that_takes_what_was_saved_is_tuned_and_shipped(monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "cpu")

    def forward(bm):
        return gemm_bias_gelu.gemm_bias_gelu(40, 32, 512, bm=bm, bn=32, bk=32, threads=128)

    @tilelang.autotune(configs=[{"bm": 16}, {"bm": 32}], warmup=0, rep=1)
    @tilelang.jit
    def backward(bm=None):
        return forward(bm).gradient().prim_func

    kernel = forward(**backward().config)
    assert kernel.saving() is not kernel
    kernel.saving().export(tmp_path / "forward")
    kernel.gradient().export(tmp_path / "backward")
    loaded = tilelang.load(tmp_path / "forward").set_backward(tilelang.load(tmp_path / "backward"))
    inputs = [torch.randn(shape).half() / 4 for shape in ((40, 512), (512, 32), (32,))]
    assert_matches(lambda *given: loaded(*given)[0], gemm_bias_gelu.reference, inputs, 4e-3)


def test_the_derived_one_is_tuned_by_itself():
    @tilelang.autotune(configs=[{"bm": 1}, {"bm": 4}], warmup=0, rep=1)
    @tilelang.jit
    def backward(M, N, bm=None):
        return plain_kernels.softmax(M, N, bm=bm).gradient().prim_func

    tuned = backward(6, 40)
    assert tuned.config in ({"bm": 1}, {"bm": 4})
    kernel = tilelang.compile(plain_kernels.softmax(6, 40, bm=2).prim_func).set_backward(tuned)
    assert_matches(kernel, lambda x: x.softmax(1), [torch.randn(6, 40).half()], 4e-3)
