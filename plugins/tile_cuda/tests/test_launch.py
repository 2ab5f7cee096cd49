"""The launch runtime, through the real cuda-python, against a stand-in for the driver's library."""

import ctypes
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilelang
from examples.plain_kernels import gemm
from tests.runtime.released import kernels as released
from tilelang_core import ir
from tilelang_core.errors import TargetError
from tilelang_core.plugin import Argument, Binary, EntryPoint
from tilelang_core.plugin.discovery import registry

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded; test_device.py uses it")
if sys.platform != "linux":
    pytest.skip("the stand-in is a Linux library", allow_module_level=True)
INT = ctypes.c_int64
COOPERATIVE, DEPENDENT = 2, 6  # as cuda.h numbers these attributes


class Seen(ctypes.Structure):
    _fields_ = (
        *((name, INT) for name in ("major", "minor", "next_status")),
        ("argument_bytes", INT * 16),
        *((name, INT) for name in ("launches", "encodes", "attribute", "context", "stream")),
        *((name, INT * 3) for name in ("grid", "block")),
        *((name, INT) for name in ("shared", "shared_limit")),
        ("arguments", ctypes.c_ubyte * 128 * 16),
        ("image", ctypes.c_char * 4),
        ("name", ctypes.c_char * 64),
    )


@pytest.fixture(scope="session")
def library(tmp_path_factory, missing_tool):
    """Once it is loaded, its name makes cuda-python find it."""
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("stand_in_driver.c")
    compiler = shutil.which("cc") or missing_tool("a C compiler")
    subprocess.run([compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def seen(library, monkeypatch):
    from tile_cuda.driver import device_at

    seen = Seen.in_dll(library, "seen")
    ctypes.memset(ctypes.byref(seen), 0, ctypes.sizeof(seen))
    seen.major = 9
    device_at.cache_clear()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7000 + index, raising=False)
    yield seen
    assert library.context_depth() == 0


def function(*arguments, arch="sm_90a", device=0, **kinds):
    from tile_cuda.launch import load

    arguments = [Argument(kind=kind, dtype=dtype) for kind, dtype in arguments]
    entry_point = EntryPoint(name="main", threads=(64, 2, 3), arguments=arguments, **kinds)
    return load(Binary(code=b"\x7fELF", toolchain="test"), [entry_point], arch, device)[0]


def test_the_driver_gets_grid_stream_and_argument_bytes(seen):
    loaded = function(("tensor", "int8"), ("scalar", "int32"), ("descriptor", "int8"), ("scalar", "float16"))
    seen.argument_bytes[:4] = [8, 4, 128, 2]
    loaded.launch(5, 6, 7, 200_000, 2**47, -3, bytes(range(128)), 1.5)
    assert (seen.image, seen.name, seen.shared_limit) == (b"\x7fELF", b"main", 232448 - 1024)
    assert (seen.grid[:], seen.block[:], seen.shared, seen.stream) == ([5, 6, 7], [64, 2, 3], 200_000, 7000)
    received = [bytes(seen.arguments[at])[:size] for at, size in enumerate(seen.argument_bytes[:4])]
    assert received == [struct.pack("Q", 2**47), struct.pack("i", -3), bytes(range(128)), struct.pack("e", 1.5)]
    assert not seen.attribute


def test_a_launch_is_dependent_unless_it_is_cooperative(seen):
    function(dependent=True).launch(1, 1, 1, 0)
    assert seen.attribute == DEPENDENT
    function(dependent=True, cooperative=True).launch(1, 1, 1, 0)
    assert seen.attribute == COOPERATIVE


@pytest.mark.parametrize("current", [0, 1])
def test_a_launch_uses_its_own_device_whichever_is_current(seen, current):
    from tile_cuda.driver import device_at

    loaded = function(device=1)
    with device_at(current).current():
        loaded.launch(1, 1, 1, 0)
    assert (seen.context, seen.stream) == (101, 7001)


def test_a_thread_that_never_touched_cuda_can_launch(seen):
    loaded = function(("scalar", "int64"), cooperative=True)
    seen.argument_bytes[0] = 8
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loaded.launch, 1, 1, 1, 0, 42).result()
    assert (seen.arguments[0][0], seen.attribute) == (42, COOPERATIVE)


def test_resident_blocks_are_cores_times_occupancy(seen):
    assert [function().resident_blocks(shared) for shared in (0, 200_000)] == [132 * 5, 132]


def test_a_failed_launch_raises(seen):
    seen.next_status = 720
    with pytest.raises(TargetError, match=r"main on a grid of \(900, 1, 1\) failed with .*TOO_LARGE\n.*T\.sync_grid"):
        function(cooperative=True).launch(900, 1, 1, 0)


def test_code_for_another_card_is_refused(seen):
    with pytest.raises(TargetError, match=r"built for sm_80, which does not run on cuda:0 \(sm_90a\)"):
        function(arch="sm_80")


@pytest.mark.parametrize(
    ("dtype", "shape", "strides", "box", "want"),
    [
        # extents, pitches in bytes and box, all innermost first; then the driver's code for the element type
        (ir.FLOAT16, (100, 72), (80, 1), [128, 64], ([72, 100], [160], [64, 128], 1)),
        (ir.FLOAT32, (2, 1, 8), (8, 3, 1), [1, 1, 8], ([8, 1, 2], [32, 32], [8, 1, 1], 2)),
        (ir.FLOAT8_E4M3, (1, 5), (5, 1), [1, 16], ([5, 1], [16], [16, 1], 0)),
        (ir.FLOAT64, (9,), (1,), [4], ([9], [], [4], 4)),
        (ir.INT4, (3, 64), (64, 1), [2, 32], ([32, 3], [32], [16, 2], 0)),
    ],
)
def test_tensor_maps(seen, dtype, shape, strides, box, want):
    encoded = function().describe({"box": box, "swizzle": 128}, dtype, 4096, shape, strides)
    address, *fields, element, swizzle, promotion = struct.unpack("10Q8I16x", encoded)
    rank = len(shape)
    assert (fields[:rank], fields[5 : 4 + rank], fields[9 : 9 + rank], element) == want
    assert (address, swizzle) == (4096, 3)
    has_lone_rows = box == [1, 1, 8]
    assert promotion == (2 if 16 in want[1] or has_lone_rows else 3)  # 128 or 256 bytes


def test_a_tensor_map_that_the_driver_refuses_is_explained(seen):
    with pytest.raises(TargetError, match=r"shape \(2, 3\) and strides \(3, 1\).*INVALID_VALUE"):
        function().describe({"box": [2, 8], "swizzle": 0}, ir.FLOAT16, 4096, (2, 3), (3, 1))


def test_the_plain_gemm_reaches_the_driver_with_and_without_descriptors(seen, monkeypatch):
    plugin = registry().plugins["cuda"]
    monkeypatch.setattr(plugin, "backend", plugin.backend.model_copy(update={"device_type": "cpu"}))
    kernel = tilelang.compile(gemm.get_tir(4000, 2000, 64), target="sm_90a", pass_configs={"tl.keep_tiles": True})
    flat = torch.empty(4000 * 64 + 1, dtype=torch.float16)
    b, c = flat.new_empty(64, 2000), flat.new_empty(4000, 2000)
    for _ in range(3):
        kernel(flat[:-1].view(4000, 64), b, c)
    assert (seen.launches, seen.encodes, seen.grid[:], seen.block[0]) == (3, 3, [132, 1, 1], 384)

    seen.argument_bytes[0] = 8
    kernel(flat[1:].view(4000, 64), b, c)
    assert (seen.launches, seen.encodes) == (4, 3)
    assert bytes(seen.arguments[0])[:8] == struct.pack("Q", flat[1:].data_ptr())


@pytest.mark.parametrize("path", sorted(Path(released.__file__).parent.glob("*-sm_90a.tilelang")))
def test_released_bundles_reach_the_driver(seen, monkeypatch, path):
    plugin = registry().plugins["cuda"]
    monkeypatch.setattr(plugin, "backend", plugin.backend.model_copy(update={"device_type": "cpu"}))
    kernel, flat = tilelang.load(path), torch.empty(100 * 64 + 1, dtype=torch.float16)
    for a in (flat[:-1], flat[1:]):
        kernel(a.view(100, 64), flat.new_empty(64, 16), 0.5, torch.zeros(1, dtype=torch.int32))
    assert (seen.launches, seen.image) == (4, b"\x7fELF") and seen.encodes >= 2
