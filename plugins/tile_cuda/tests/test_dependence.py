"""Ordinary launches may start early, and then touch no memory before the launch ahead has ended."""

import pytest
import torch

import tilelang
from examples.plain_kernels import add_into
from tile_cuda import dependence, toolchain
from tilelang_core.plugin import Options

WAIT = f'asm volatile("{dependence.WAIT}" ::: "memory");'


def kernel(body):
    return f'extern "C" __global__ void k(const int* __restrict__ X, int* __restrict__ Y) {{ {body} }}'


def test_a_load_ahead_of_the_wait_is_seen():
    def code(body):
        return toolchain._compile(kernel(body), ["--gpu-architecture=sm_90a"])[0]

    assert dependence.may_load_early(code(f"int x = *(volatile const int*)X; {WAIT} Y[0] = x;"))
    assert not dependence.may_load_early(code(f"{WAIT} Y[0] = X[0];"))


def test_without_restrict_no_load_counts_as_constant():
    source = kernel(f"{WAIT} Y[0] = X[0];")
    assert "ld.global.nc" in toolchain.ptx_of(source, "sm_90a", Options())
    assert b"ld.global.nc" not in toolchain.build(source, "compute_90", Options()).code


@pytest.mark.parametrize(
    ("target", "configs", "is_dependent"),
    [("sm_90a", {}, True), ("sm_90a", {"tl.disable_dependent_launch": True}, False), ("sm_80", {}, False)],
)
def test_which_launches_start_early(target, configs, is_dependent):
    compiled = tilelang.compile(add_into.get_tir(4096), target=target, pass_configs=configs)
    (launch,) = compiled._variant.plan.launches
    assert launch.entry_point.dependent == (dependence.WAIT in compiled.get_kernel_source()) == is_dependent
    assert "__restrict__" in compiled.get_kernel_source()
    assert not dependence.may_load_early(compiled._variant.binary.code)


@pytest.mark.skipif(not (torch.version.cuda and torch.cuda.is_available()), reason="needs an NVIDIA GPU")
def test_a_chain_sees_each_result():
    add = add_into(1 << 20)
    x, y, one = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda"), torch.ones(1 << 20).cuda()

    def chain():
        for _ in range(200):
            add(x, one, y)
            add(y, one, x)
            x.copy_(x.flip(0))

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    graph.replay()
    assert x.unique().tolist() == [800]
