"""Vouches for the interpreter with PTX that we did not write, and that many cards have run: Triton's."""

import dataclasses
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tile_cuda import interpreter
from tile_cuda.interpreter.instructions import tensor_memory
from tile_cuda.interpreter.instructions.warpgroups import Descriptor

pytestmark = pytest.mark.slow

TRITON = "triton==3.9.0"
PRODUCTS = ["pointers:80", "pointers:90", "tma:90", "pointers:100", "tma:100", "roles:100"]
ATTENTIONS = ["attention:90", "attention:100"]
SCALED = ["mxfp8:100", "nvfp4:100", "mxfp4:100", "mxfp8:120", "nvfp4:120"]
TYPES = ["int8:100", "float8_e5m2:100", "float32:100"]
STRIPS = [f"strips_{form}:100" for form in ("128_64_held", "128_64_shared", "64_64_held", "64_128_shared")]
TRANSPOSED = ["transposed_int8:100", "transposed_float8_e5m2:100"]
COPIED = ["copied_scales:100", "paired_scales:100"]
ALL = [*PRODUCTS, *ATTENTIONS, *SCALED, *TYPES, *TRANSPOSED, *COPIED, *STRIPS, "pairs:100"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Triton stays out of our environment, where torch would find it."""
    folder, site = tmp_path_factory.mktemp("triton"), Path(__file__).parents[3] / "build" / TRITON.replace("==", "-")
    if not (site / "triton").exists():
        options = ["-q", "--no-deps", "--no-compile", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, TRITON], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site), "TRITON_CACHE_DIR": str(folder / "cache")}
    script, output = Path(__file__).with_name("triton_kernels.py"), folder / "kernels.json"
    subprocess.run([sys.executable, script, output, *ALL], env=environment, check=True)
    return json.loads(output.read_text())


def launch(kernel, blocks, tensors, numbers):
    """As in Triton, a tensor map is followed by its shape and strides, and scratch pointers come last."""
    maps, arguments = list(kernel["maps"] or []), []
    for tensor in tensors:
        if maps:
            facts = maps.pop(0)
            box, swizzle = facts["block_size"][::-1], (0, 32, 64, 128)[facts["swizzle"]]
            figures = tensor.ctypes.data, tensor.itemsize, tensor.shape[::-1], tensor.strides[:1], box, swizzle
            arguments += [interpreter.TensorMap(*figures).encode(), *(struct.pack("i", n) for n in tensor.shape)]
            arguments += [struct.pack("q", stride // tensor.itemsize) for stride in tensor.strides]
        else:
            arguments.append(struct.pack("Q", tensor.ctypes.data))
    arguments += [*(struct.pack("i", number) for number in numbers), bytes(8), bytes(8)]
    program = interpreter.Program(kernel["ptx"], kernel["name"])
    threads = (*program.directives["reqntid"], 1, 1)
    memory = [tensor.reshape(-1).view(np.uint8) for tensor in tensors]
    interpreter.run(program, (blocks, 1, 1), threads, kernel["shared_bytes"], arguments, memory)


def product_is_right(built, name):
    m, n, k = 200, 112, 336
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    c = np.full((m, n), np.nan, np.float16)
    launch(built[name], 2, [a, b, c], [m, n, k] if name.startswith("pointers") else [k])
    return np.array_equal(c, a.astype(float) @ b.astype(float))


def scaled_product_is_right(built, name):
    random, k, n = np.random.default_rng(0), 512, 256 if name.startswith("mxfp4") else 128
    if name.startswith("mxfp8"):
        values = random.integers(-4, 5, (2, 128, k)).astype(ml_dtypes.float8_e4m3fn)
        stored, scales = values.view(np.uint8), random.choice([0.5, 1, 2], (2, 128, k // 32))
        stored_scales = scales.astype(ml_dtypes.float8_e8m0fnu)
    else:
        codes = random.integers(0, 16, (2, n, k), np.uint8)
        values, stored = codes.view(ml_dtypes.float4_e2m1fn), codes[..., ::2] | codes[..., 1::2] << 4
        scales = random.choice([0.5, 1, 1.5], (2, n, k // 16))
        stored_scales = scales.astype(ml_dtypes.float8_e4m3fn)
    if name.startswith("mxfp4"):
        scales = random.choice([0.5, 1, 2], (2, n, k // 32))
        stored_scales = scales.astype(ml_dtypes.float8_e8m0fnu)
    c = np.full((128, n), np.nan, np.float32)
    launch(built[name], 1, [*stored, *stored_scales, c], [k])
    a, b = values.astype(float) * scales.repeat(k // scales.shape[-1], -1)
    return np.array_equal(c, a[:128] @ b.T)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(built, name):
    assert product_is_right(built, name)


@pytest.mark.parametrize("name", SCALED)
def test_products_with_block_scales(built, name):
    assert scaled_product_is_right(built, name)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(built, name):
    q, k, v = np.random.default_rng(0).normal(size=(3, 150, 64)).astype(np.float16)
    out = np.full_like(q, np.nan)
    launch(built[name], 2, [q, k, v, out], [150])
    powers = np.exp(q.astype(float) @ k.astype(float).T / 8)
    np.testing.assert_allclose(out, powers / powers.sum(1, keepdims=True) @ v.astype(float), atol=2e-3)


@pytest.mark.parametrize("field", ["leading", "stride"])
@pytest.mark.parametrize(
    "name, owner, function", [("tma:90", Descriptor, "decode"), ("tma:100", tensor_memory, "descriptor_of")]
)
def test_a_misread_descriptor_gives_a_wrong_result(built, monkeypatch, name, owner, function, field):
    real = getattr(owner, function)

    def misread(word):
        return dataclasses.replace(real(word), **{field: getattr(real(word), field) // 2})

    monkeypatch.setattr(owner, function, misread)
    assert not product_is_right(built, name)


def test_an_ignored_choice_of_scale_gives_a_wrong_result(built, monkeypatch):
    real = tensor_memory.scales_of
    monkeypatch.setattr(tensor_memory, "scales_of", lambda cells, rows, first, *rest: real(cells, rows, 0, *rest))
    assert not scaled_product_is_right(built, "mxfp8:100")


def test_a_store_to_tensor_memory_that_is_not_waited_for_gives_a_wrong_result(built):
    kernel = built["mxfp8:100"]
    text = kernel["ptx"].replace("tcgen05.wait::st.sync.aligned;", "")
    assert not scaled_product_is_right({"mxfp8": {**kernel, "ptx": text}}, "mxfp8")


@pytest.mark.parametrize("name", TYPES)
def test_other_types(built, name):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 128, 64))
    dtype = np.dtype(name.split(":")[0])
    c = np.full((128, 128), -1, np.int32 if dtype == np.int8 else np.float32)
    launch(built[name], 1, [a.astype(dtype), b.astype(dtype), c], [])
    assert np.array_equal(c, a @ b.T)


@pytest.mark.parametrize("name", TRANSPOSED)
def test_bytes_with_k_as_their_first_dimension(built, monkeypatch, name):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 128))
    dtype = np.dtype(name.removeprefix("transposed_").split(":")[0])
    c = np.full((128, 128), -1, np.int32 if dtype == np.int8 else np.float32)
    launch(built[name], 1, [a.astype(dtype), b.astype(dtype), c], [])
    assert np.array_equal(c, a.T @ b)

    # They are not transposed by Triton's threads: taken in twos, they are wrong.
    monkeypatch.setattr(
        tensor_memory, "addresses", lambda *how, real=tensor_memory.addresses: real(*how[:-1], 2) % 2**14
    )
    launch(built[name], 1, [a.astype(dtype), b.astype(dtype), c], [])
    assert not np.array_equal(c, a.T @ b)


@pytest.mark.parametrize("name", COPIED)
def test_scales_that_the_engine_copies(built, monkeypatch, name):
    random, m = np.random.default_rng(0), 256 if name.startswith("paired") else 128
    a, b = (random.integers(-4, 5, (lines, 128)) for lines in (m, 256))
    of_a, of_b = (random.choice([0.5, 1, 2], (lines, 4)) for lines in (m, 256))

    def is_right():
        c = np.full((m, 256), np.nan, np.float32)
        operands = (each.astype(ml_dtypes.float8_e4m3fn, order="C") for each in (a, b.T))
        scales = (each.astype(ml_dtypes.float8_e8m0fnu) for each in (of_a, of_b))
        launch(built[name], m // 128, [*operands, *scales, c], [])
        return np.array_equal(c, (a * of_a.repeat(32, 1)) @ (b * of_b.repeat(32, 1)).T)

    def misread(word, real=tensor_memory.descriptor_of):
        read = real(word)
        return read if read.swizzle else dataclasses.replace(read, stride=read.stride // 2)

    assert is_right()
    monkeypatch.setattr(tensor_memory, "descriptor_of", misread)
    assert not is_right()


def sum_in_strips_is_right(built, name):
    m, n = map(int, name.split("_")[1:3])
    a, b, c = (np.random.default_rng(0).integers(-4, 5, shape) for shape in ((m, 64), (64, n), (m, n)))
    total = c.astype(np.float32)
    launch(built[name], 1, [a.astype(np.float16), b.astype(np.float16), total], [])
    return np.array_equal(total, c + a @ b)


@pytest.mark.parametrize("name", STRIPS)
def test_moves_of_16_lanes_and_products_of_64_rows(built, name):
    assert sum_in_strips_is_right(built, name)


def test_misplaced_rows_give_a_wrong_result(built, monkeypatch):
    monkeypatch.setattr(tensor_memory, "lanes_of", np.arange)
    assert not sum_in_strips_is_right(built, "strips_64_64_held:100")


def paired_product_is_right(built):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in ((256, 200), (200, 128)))
    c = np.full((256, 128), np.nan, np.float32)
    launch(built["pairs:100"], 2, [a, b, c], [200])
    return np.array_equal(c, a.astype(float) @ b.astype(float))


def test_a_pair_of_blocks(built, monkeypatch):
    assert paired_product_is_right(built)
    real = tensor_memory._group
    monkeypatch.setattr(tensor_memory, "_group", lambda block, size: real(block, size)[::-1])
    assert not paired_product_is_right(built)
