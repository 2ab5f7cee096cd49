"""What a plugin's launch runtime receives."""

import ctypes
import dataclasses
import struct
import threading

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core import ir
from tilelang_core.errors import ResourceError
from tilelang_core.passes.result import Guards
from tilelang_core.plugin import Argument, ArgumentBlock
from tilelang_core.runtime.formula import python


def rows_kernel():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def clear(X: T.Tensor((m, n), "float32"), Unused: T.Tensor((3,), "int8")):
        with T.Kernel(T.ceildiv(n, 8), m, threads=32) as (col, row):
            X[row, col] = 0.0

    return tilelang.compile(clear, target="recorder")


def test_the_launch_gets_grid_addresses_and_sizes(recorder):
    kernel, x = rows_kernel(), torch.ones(5, 20)
    assert recorder.loads == []
    kernel(x, None)
    kernel(x[:2], None)
    assert recorder.launches == [
        ("kernel0", 3, 5, 1, 0, x.data_ptr(), 0, 5, 20),
        ("kernel0", 3, 2, 1, 0, x.data_ptr(), 0, 2, 20),
    ]
    assert recorder.loads == [kernel.binary] == [b"\0\xffkernel0"]
    assert kernel.resources == {"kernel0": {"registers": 7}}
    assert "launch0(" in kernel.get_host_source()


def test_an_empty_grid_launches_nothing(recorder):
    kernel = rows_kernel()
    assert kernel(torch.ones(0, 8), None) == kernel(torch.ones(8, 0), None) == []
    assert recorder.launches == []


def test_a_grid_or_shared_size_beyond_the_chip_is_refused(recorder):
    recorder.change_kernel(memory_use=lambda program: {"shared": program.sizes[1] * 4})
    kernel = rows_kernel()
    with pytest.raises(ResourceError, match=r"grid of \(1, 101, 1\)"):
        kernel(torch.ones(101, 8), None)
    with pytest.raises(ResourceError, match="4100 bytes of shared memory, but recorder1 has 4096"):
        kernel(torch.ones(1, 1025), None)
    kernel(torch.ones(100, 1024), None)
    assert [launch[:5] for launch in recorder.launches] == [("kernel0", 128, 100, 1, 4096)]


def test_the_general_variant_is_built_when_a_call_first_fails_a_guard(recorder):
    def adjust(program, lowered, general):
        if general:
            return dataclasses.replace(lowered, kernels=(dataclasses.replace(lowered.kernels[0], name="general"),))
        guards = Guards(((program.params[0], 16),), (ir.equal(program.sizes[1] % 4, 0),))
        return dataclasses.replace(lowered, guards=guards)

    recorder.adjust = adjust
    kernel, flat = rows_kernel(), torch.ones(64)
    aligned, offset, ragged = flat[:8].view(2, 4), flat[1:9].view(2, 4), flat[:6].view(2, 3)
    kernel(aligned, None)
    assert len(recorder.builds) == 1
    for x in (offset, ragged, aligned):
        kernel(x, None)
    assert [launch[0] for launch in recorder.launches] == ["kernel0", "general", "general", "kernel0"]
    rows_kernel()(offset, None)
    assert len(recorder.builds) == 2


def test_a_descriptor_is_encoded_once_for_each_address_and_shape(recorder):
    recipe = {"box": (1, 8), "swizzle": 32}
    recorder.change_kernel(arguments=lambda program: (ir.Descriptor(ir.Var("map"), program.params[0], recipe),))
    kernel, x = rows_kernel(), torch.ones(4, 8)
    for view in (x, x, x[:2], x[2:], x):
        kernel(view, None)
    assert [launch[-1] for launch in recorder.launches] == [f"descriptor {number}" for number in (1, 1, 2, 3, 1)]
    assert recorder.described[2] == ({"box": [1, 8], "swizzle": 32}, "float32", x[2:].data_ptr(), (2, 8), (8, 1))


def test_an_empty_tensor_is_never_described(recorder):
    recorder.change_kernel(
        arguments=lambda program: (ir.Descriptor(ir.Var("map"), program.params[0], {}),), grid=lambda _: (ir.ONE,) * 3
    )
    rows_kernel()(torch.ones(4, 0), None)
    assert (recorder.described, len(recorder.builds)) == ([], 2)


def test_a_persistent_grid_asks_the_device(recorder):
    recorder.change_kernel(grid=lambda program: (ir.minimum(program.sizes[0], ir.RESIDENT_BLOCKS), ir.ONE, ir.ONE))
    kernel = rows_kernel()
    for rows in (4, 50):
        kernel(torch.ones(rows, 8), None)
    assert [launch[1] for launch in recorder.launches] == [4, 6]


def test_launches_go_in_order_and_share_a_workspace(recorder):
    @T.prim_func
    def twice(X: T.Tensor((8,), "float32")):
        scratch = T.alloc_global((8,), "float32")
        with T.Kernel(1):
            T.copy(X, scratch)
        with T.Kernel(2):
            T.copy(scratch, X)

    tilelang.compile(twice, target="recorder")(torch.ones(8))
    first, second = recorder.launches
    assert (first[:2], second[:2]) == (("kernel0", 1), ("kernel1", 2))
    assert first[-1] == second[-1] != 0


@pytest.mark.parametrize("formula", [["__import__", "os"], "__import__('os')", {"add": 1}, None, ["add", 1, "unknown"]])
def test_a_stored_formula_cannot_carry_code(formula):
    with pytest.raises((ValueError, KeyError)):
        python(formula, {"n_0": "n_0"})


def test_arguments_are_packed_as_c_lays_them_out():
    kinds = [
        ("scalar", "int8"),
        ("tensor", "int8"),
        ("scalar", "bfloat16"),
        ("scalar", "float32"),
        ("descriptor", "int8"),
    ]
    block = ArgumentBlock([Argument(kind=kind, dtype=dtype) for kind, dtype in kinds], descriptor_bytes=64)
    block.pack(-2, 2**40, 1.5, 0.25, b"d" * 64)
    pointers = list((ctypes.c_void_p * 5).from_address(block.pointers))
    assert [pointer - block.address for pointer in pointers] == [0, 8, 16, 20, 64]
    assert block.address % 64 == 0
    assert struct.unpack("=b7xQH2xf40x64s", ctypes.string_at(block.address, block.size)) == (
        -2,
        2**40,
        0x3FC0,
        0.25,
        b"d" * 64,
    )


def test_each_thread_packs_into_its_own_storage():
    block = ArgumentBlock([Argument(kind="scalar", dtype="int32")])
    block.pack(1)
    thread = threading.Thread(target=lambda: block.pack(2))
    thread.start()
    thread.join()
    assert ctypes.c_int32.from_address(block.address).value == 1
