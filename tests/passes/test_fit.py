"""A kernel that overflows on-chip memory gives things up, says which, and is refused only when nothing is left."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import attention, gemm
from tilelang_core.errors import ResourceError


def given_up(kernel):
    return {remark.code: remark.count for remark in kernel.report if remark.topic == "fit"}


@pytest.mark.parametrize(
    ("arch", "stages", "expected"),
    [
        ("sm_90a", 3, {}),
        ("sm_90a", 4, {"fit.chunked_output": None}),
        ("sm_90a", 9, {"fit.fewer_stages": 4}),
        ("sm_86", 3, {"fit.fewer_stages": 2}),
    ],
)
def test_a_gemm_keeps_as_many_stages_as_fit(arch, stages, expected):
    kernel = tilelang.compile(
        gemm.get_tir(128, 256, 640, stages=stages), -1, target=f"sim:{arch}", pass_configs={"tl.keep_tiles": True}
    )
    assert expected.items() <= given_up(kernel).items() and bool(expected) == bool(given_up(kernel))
    a, b = torch.randint(-1, 2, (128, 640)).float(), torch.randint(-1, 2, (640, 256)).float()
    assert torch.equal(kernel(a.half(), b.half()).float(), a @ b)


@pytest.mark.parametrize("arch", ["sm_86", "sm_75"])
def test_attention_at_head_256_fits_small_memories(arch):
    kernel = tilelang.compile(attention.get_tir(1, 1, 150, 256, True), out_idx=-1, target=f"sim:{arch}")
    assert "fit.operands_in_registers" in given_up(kernel)
    q, k, v = torch.randn(3, 1, 1, 150, 256).half()
    wanted = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(kernel(q, k, v).float(), wanted, rtol=0, atol=5e-3)


def test_operands_too_large_for_one_stage_are_split():
    program = gemm.get_tir(128, 128, 512, bm=128, bn=128, bk=256)
    kernel = tilelang.compile(program, out_idx=-1, target="sim:sm_86")
    assert given_up(kernel)["fit.split_operands"] == 2
    a, b = torch.randint(-1, 2, (128, 512)).float(), torch.randint(-1, 2, (512, 128)).float()
    assert torch.equal(kernel(a.half(), b.half()).float(), a @ b)


def transpose(side):
    @T.prim_func
    def main(X: T.Tensor((side, side), "float32"), Y: T.Tensor((side, side), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((side, side), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(side, side):
                Y[i, j] = tile[j, i]

    return main


def test_a_refusal_lists_the_buffers_and_names_a_tile_that_fits():
    with pytest.raises(ResourceError) as caught:
        tilelang.compile(transpose(512), target="sim:sm_80")
    assert "tile, 512×512 float32, 1 stage: 1048576 bytes" in str(caught.value)
    assert "tile 128×128" in caught.value.fix
    tilelang.compile(transpose(128), target="sim:sm_80")
