"""wgmma that the kernel's own threads feed."""

import pytest
import torch

import tilelang
from examples import convolution
from examples.plain_kernels import attention

NO_TMA = {tilelang.PassConfigKey.TL_DISABLE_TMA_LOWER: True}


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_causal_attention_is_right_and_not_serialised(stages):
    program = attention.get_tir(1, 1, 320, 64, True, bn=64, stages=stages)
    simulated, built = (tilelang.compile(program, -1, target=t, pass_configs=NO_TMA) for t in ("sim:sm_90a", "sm_90a"))
    inputs = torch.randn(3, 1, 1, 320, 64).half()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs.float(), is_causal=True)
    torch.testing.assert_close(simulated(*inputs).float(), expected, rtol=2e-3, atol=2e-3)
    assert [remark for remark in built.report if remark.topic == "warning"] == []


def test_a_step_that_the_producer_gathers_has_a_fence_and_no_barrier():
    program = convolution.convolution.get_tir(2, 16, 16, 72, 256, 3)  # TMA cannot take these channels.
    source = tilelang.compile(program, target="sm_90a").get_kernel_source()
    step = source.partition("for (int step")[2].partition("wgmma.wait_group.sync.aligned 0")[0]
    assert "bar.sync" not in step and step.index("fence.proxy") < step.index("wgmma_m64")
