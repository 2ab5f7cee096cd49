"""Our own PTX in the interpreter: it gives the right results, and wrong ones once a fault is planted."""

import dataclasses
import functools
import re

import pytest
import torch

import tilelang
from examples import plain_kernels
from tile_conformance.programs import by_hand
from tile_cuda import toolchain
from tile_cuda.interpreter import TensorMap
from tile_cuda.interpreter.instructions.warpgroups import Descriptor
from tilelang_core.errors import SimulationError
from tilelang_core.plugin import Options

M, N, K = 72, 136, 328
PROGRAMS = {
    "plain": lambda: plain_kernels.gemm.get_tir(M, N, K, bm=64, bn=128, bk=32, stages=2, threads=128),
    **{name: functools.partial(kernel, M, N, K) for name, kernel in by_hand.KERNELS.items()},
}


@functools.cache
def ptx_of(source, arch, real=toolchain.ptx_of):
    return real(source, arch, Options())


@functools.cache
def compiled(name, arch, pattern=None, replacement=""):
    def edited(source, arch, options):
        text, count = re.subn(pattern or "$^", replacement, ptx_of(source, arch))
        assert count or not pattern, "there is nothing to plant the fault in"
        return text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "ptx_of", edited)
        return tilelang.compile(PROGRAMS[name](), -1, target=f"host:{arch}", pass_configs={"tl.keep_tiles": True})


def is_right(name, arch, *edit):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, (rows, K), generator=generator).half() for rows in (M, N))
    got = compiled(name, arch, *edit)(a, b.T.contiguous() if name == "plain" else b)
    return torch.equal(got.float(), a.float() @ b.float().T)


@pytest.mark.parametrize("name, arch", [("plain", "sm_80"), *((name, "sm_90a") for name in PROGRAMS)])
def test_products_at_ragged_sizes(name, arch):
    assert is_right(name, arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_attention(arch):
    program = plain_kernels.attention.get_tir(1, 1, 150, 64, True, bm=64, bn=64, threads=128)
    kernel = tilelang.compile(program, out_idx=-1, target=f"host:{arch}", pass_configs=plain_kernels.FAST_MATH)
    inputs = torch.randn(3, 1, 1, 150, 64, generator=torch.Generator().manual_seed(0)).half()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs.float(), is_causal=True)
    torch.testing.assert_close(kernel(*inputs).float(), expected, atol=3e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "misread",
    [
        lambda read: dataclasses.replace(read, leading=read.stride, stride=read.leading),
        lambda read: dataclasses.replace(read, leading=read.leading // 2),
        lambda read: dataclasses.replace(read, stride=read.stride // 2),
        lambda read: dataclasses.replace(read, swizzle=read.swizzle // 2),
        lambda read: dataclasses.replace(read, start=read.start // 128 * 128),
    ],
    ids=["swapped offsets", "leading offset", "stride offset", "swizzle", "step along K"],
)
def test_a_misread_matrix_descriptor_gives_a_wrong_result(monkeypatch, misread):
    monkeypatch.setattr(Descriptor, "decode", lambda word, real=Descriptor.decode: misread(real(word)))
    assert not is_right("plain", "sm_90a")


def test_a_tensor_map_without_its_swizzle_gives_a_wrong_result(monkeypatch):
    monkeypatch.setattr(
        TensorMap, "decode", lambda data, real=TensorMap.decode: dataclasses.replace(real(data), swizzle=0)
    )
    assert not is_right("plain", "sm_90a")


@pytest.mark.parametrize(
    "name, arch, pattern, replacement",
    [
        ("plain", "sm_80", r"cp\.async\.wait_group \d+", "cp.async.wait_group 2"),
        ("plain", "sm_80", r"bar\.sync\s+0;", ""),
        ("ring", "sm_90a", r"wait_group\.sync\.aligned 0", "wait_group.sync.aligned 1"),
        ("ring", "sm_90a", r"wait_group\.sync\.aligned 1", "wait_group.sync.aligned 2"),
        ("ring", "sm_90a", r"fence\.proxy\.async[\w.:]*;", ""),
        ("gathering", "sm_90a", r"cp\.async\.mbarrier\.arrive\.noinc\S*", "mbarrier.arrive.shared.b64 _,"),
    ],
)
def test_work_that_is_not_waited_for_gives_a_wrong_result(name, arch, pattern, replacement):
    assert not is_right(name, arch, pattern, replacement)


@pytest.mark.parametrize(
    "name, pattern, message",
    [
        ("ring", r"mbarrier\.arrive\.shared[^;]*;", r"hangs:\n.*mbarrier.try_wait"),
        ("ring", r"cp\.async\.bulk\.wait_group[^;]*;", "exits while its bulk store"),
        ("paired", r"barrier\.cluster\.\w+;", "has initialised no mbarrier"),
    ],
)
def test_a_broken_protocol_is_named(name, pattern, message):
    with pytest.raises(SimulationError, match=message):
        is_right(name, "sm_90a", pattern)
