"""Our descriptors and layouts equal those that NVIDIA's CuTe computes on the host."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import nvidia
import pytest
import torch

import tilelang
import tilelang.language as T
from tile_cuda import scaled_mma, tcgen05, tcgen05_scaled, tensor_memory, tiles
from tile_cuda.interpreter.instructions import tensor_memory as interpreted_tcgen05
from tile_cuda.interpreter.instructions.warpgroups import Descriptor
from tilelang_core import ir
from tilelang_core.layout import ADDRESS, tables

pytestmark = pytest.mark.slow
SHAPES = [("K", 32, 128), ("K", 32, 96), ("K", 32, 48), ("MN", 128, 32), ("MN", 96, 32), ("MN", 48, 32)]
"""B's major dimension, N and K. Each has several panels, with swizzles of 128, 64 and 32 bytes."""
HALVES = [(*shape, "float16") for shape in SHAPES]
TILES = [*HALVES, ("MN", 256, 64, "float8_e4m3fn"), ("MN", 192, 64, "float8_e4m3fn")]
DECODERS = {"sm_90a": (64, Descriptor, "decode"), "sm_100a": (128, interpreted_tcgen05, "descriptor_of")}


@pytest.fixture(scope="module")
def cute(tmp_path_factory, missing_tool):
    cutlass = Path(importlib.util.find_spec("tvm").origin).parent / "3rdparty" / "cutlass" / "include"
    cuda = [path.parent for folder in nvidia.__path__ for path in Path(folder).glob("*/include/cuda_runtime_api.h")]
    if not (cutlass.is_dir() and cuda and shutil.which("g++")):
        missing_tool("g++, and the headers of CUDA and CUTLASS")
    source, program = Path(__file__).with_name("cute_figures.cpp"), tmp_path_factory.mktemp("cute") / "figures"
    includes = [f"-I{folder}" for folder in (cutlass, cuda[0], cuda[0] / "cccl")]
    subprocess.run(["g++", "-std=c++17", "-w", *includes, source, "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    return {name: figures for line in lines if line.startswith("{") for name, figures in json.loads(line).items()}


def addresses(layout):
    plain = tables.position(layout, ADDRESS, tuple(np.indices(layout.shape)))
    bits, base, shift = layout.swizzle or (0, 0, 0)
    return plain ^ plain >> shift & (2**bits - 1) << base


@pytest.mark.parametrize("major, n, k, dtype", TILES)
def test_a_tile_in_shared_memory(cute, major, n, k, dtype):
    ours = addresses(
        tiles.swizzled(ir.Buffer("b", ir.as_exprs((n, k) if major == "K" else (k, n)), ir.as_dtype(dtype), ir.SHARED))
    )
    assert (ours if major == "K" else ours.T).ravel().tolist() == cute[f"tile {major} {n} {k} {dtype}"]


@pytest.mark.parametrize(
    "arch, major, n, k, dtype", [*(("sm_90a", *tile) for tile in HALVES), *(("sm_100a", *tile) for tile in TILES)]
)
def test_the_descriptors_that_our_ptx_computes(cute, monkeypatch, arch, major, n, k, dtype):
    m, owner, decoder = DECODERS[arch]
    shape = (n, k) if major == "K" else (k, n)

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor(shape, dtype), C: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((m, k), dtype), T.alloc_shared(shape, dtype)
            c = T.alloc_fragment((m, n), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=major == "K", clear_accum=True)
            T.copy(c, C)

    words, real = [], getattr(owner, decoder)
    monkeypatch.setattr(owner, decoder, lambda word: words.append(word) or real(word))
    ones = (torch.ones(each).to(getattr(torch, dtype)) for each in ((m, k), shape))
    tilelang.compile(main, out_idx=-1, target=f"host:{arch}")(*ones)
    of_b = list(dict.fromkeys(words))[1::2]
    start = real(of_b[0]).start // 16
    assert [hex(word - start) for word in of_b] == [hex(word) for word in cute[f"{arch} {major} {n} {k} {dtype}"]]


def test_instruction_descriptors(cute):
    forms = [(128, 256, True, True), (64, 48, False, True), (128, 16, True, False), (256, 96, True, True)]
    theirs = {tuple(name.split()[1:]): words for name, words in cute.items() if name.startswith("instruction")}
    ours = {
        types: [tcgen05.instruction_descriptor(m, n, *types, *majors) for m, n, *majors in forms] for types in theirs
    }
    assert len(ours) == 6 and ours == theirs


def test_block_scaled_instruction_descriptors(cute):
    theirs = {tuple(name.split()[1:]): words for name, words in cute.items() if name.startswith("scaled")}
    describe = tcgen05_scaled.instruction_descriptor
    ours = {
        types: [describe(128, 48, *types, True, True), describe(256, 256, *types, True, "uint8" in types)]
        for types in theirs
    }
    assert len(ours) == 3 and ours == theirs


@pytest.mark.parametrize("lines", [128, 256])
def test_scales_in_tensor_memory(cute, lines):
    """CuTe counts bytes, so it has two more bits below the column."""
    column, within = np.divmod(addresses(tensor_memory.scale_layout(lines, 8)), tensor_memory.COLUMN_BYTES)
    assert ((within // 4 << 16 | column) << 2 | within % 4).ravel().tolist() == cute[f"scales {lines}"]


def cells(rows, columns, element_bytes):
    """Each element's address in tensor memory, as the hardware counts them."""
    byte = addresses(tensor_memory.tile_layout(rows, columns, element_bytes)) * element_bytes
    column, within = np.divmod(byte, tensor_memory.COLUMN_BYTES)
    return within // 4 << 16 | column


@pytest.mark.parametrize("m", [128, 64])
def test_an_accumulator_in_tensor_memory(cute, m):
    assert cells(m, 32, 4).ravel().tolist() == cute[f"accumulator {m}"]


@pytest.mark.parametrize("shape, element_bytes", [("16x256b.x2", 4), ("16x128b.x2", 2)])
def test_the_registers_of_a_move_of_tensor_memory(cute, shape, element_bytes):
    rows, columns = tables.coordinates(tensor_memory.register_layout(64, 16, 128))
    of_first_warp = cells(64, 16, element_bytes)[rows, columns][:32, :: 4 // element_bytes]
    assert of_first_warp.ravel().tolist() == cute[shape]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("side", ["a", "b", "scales_a", "scales_b"])
def test_the_registers_of_a_block_scaled_mma(cute, name, side):
    """CuTe lists every step of K that a register stands for, in a matrix whose lines along K come first."""
    row = next(each for each in scaled_mma.instructions() if each.name.endswith(name))
    layout = row.b.layout.select([1, 0]) if side == "b" else getattr(row, side).layout
    lines, places = tables.coordinates(layout)
    steps = (32 if name == "mxfp8" else 64) // layout.shape[1]
    ours = lines[..., None] + layout.shape[0] * (places[..., None] * steps + np.arange(steps))
    assert ours.ravel().tolist() == cute[f"{name} {side}"]
