"""Volta's products and the RTX 50 series' copies, in the simulator and as PTX in the interpreter."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples import plain_kernels
from tile_conformance.programs import by_hand
from tilelang_core.errors import ArgumentError


def product(dtype, total, flip_a, flip_b, m=48, n=32, k=64):
    a_shape, b_shape = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n)

    @T.prim_func
    def main(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((m, n), total)):
        with T.Kernel(1, threads=64):
            a, b, c = T.alloc_shared(a_shape, dtype), T.alloc_shared(b_shape, dtype), T.alloc_fragment((m, n), total)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, flip_a, flip_b, clear_accum=True)
            T.copy(c, C)

    return main


def instruction_of_right_product(target, dtype, total, flip_a, flip_b, pass_configs=None):
    kernel = tilelang.compile(product(dtype, total, flip_a, flip_b), -1, target=target, pass_configs=pass_configs)
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, each.shape, generator=generator).float() for each in kernel.params[:2])
    result = kernel(a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype)))
    assert result.float().equal((a.T if flip_a else a) @ (b.T if flip_b else b))
    return next(remark.instruction for remark in kernel.report if remark.code == "instruction.gemm")


# NVRTC 13 has dropped Volta, whose instruction later architectures still have.
@pytest.mark.parametrize("target, pass_configs", [("sim:sm_70", {}), ("host:sm_75", {"tl.lower_as": "sm_70"})])
@pytest.mark.parametrize("total, flipped", [("float32", False), ("float16", True)])
def test_volta_multiplies_with_its_tensor_cores(target, pass_configs, total, flipped):
    assert "m8n8k4" in instruction_of_right_product(target, "float16", total, flipped, flipped, pass_configs)


@pytest.mark.parametrize("target", ["sim:sm_120a", "host:sm_121a"])
def test_plain_float8_takes_the_scaled_instruction(target):
    assert instruction_of_right_product(target, "float8_e5m2", "float32", False, True).endswith("unit_scales")


def test_tma_on_geforce_writes_only_to_its_own_block():
    plain = plain_kernels.gemm.get_tir(512, 512, 512, bm=128, bn=128, bk=32)
    source = tilelang.compile(plain, target="sim:sm_120a").get_kernel_source()
    assert "tensor.2d.shared::cta.global" in source and "shared::cluster" not in source
    paired = tilelang.compile(by_hand.KERNELS["paired"](72, 136, 328), target="sim:sm_120a")
    assert "multicast" not in paired.get_kernel_source()


def test_lowering_as_an_unknown_architecture_is_refused():
    with pytest.raises(ArgumentError, match="sm_120a"):
        instruction_of_right_product("sim:sm_80", "float16", "float32", False, False, {"tl.lower_as": "sm_12"})


def test_an_atomic_on_the_last_half_stays_inside_its_tensor():
    @T.prim_func
    def main(X: T.Tensor((4, 3), "float16"), Top: T.Tensor((3,), "float16")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(4, 3):
                T.atomic_max(Top[j], X[i, j])

    x, top = torch.arange(12).reshape(4, 3).half(), torch.zeros(3).half()
    tilelang.compile(main, target="host:sm_80")(x, top)
    assert top.tolist() == [9, 10, 11]
