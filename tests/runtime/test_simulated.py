import torch

import tilelang
from examples.plain_kernels import add_into


def test_a_simulated_kernel_picks_its_variant_as_a_device_would():
    kernel = tilelang.compile(add_into.get_tir(1024), target="sim:sm_80")
    a, c = torch.arange(1028.0), torch.zeros(1028)
    kernel(a[:1024], a[:1024], c[:1024])
    assert c[:1024].equal(2 * a[:1024]) and kernel.simulation is not None
    assert kernel._general is None
    kernel(a[1:1025], a[2:1026], c[3:1027])
    assert c[3:1027].equal(a[1:1025] + a[2:1026]) and c[-1] == 0
    assert kernel._general is not None
    assert "__global__" in kernel.get_kernel_source()
