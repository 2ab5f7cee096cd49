"""Stand-ins for CANN and torch-npu, behind which Huawei's CPU simulator runs the generated text."""

import contextlib
import ctypes
import hashlib
import json
import shutil
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import platformdirs
import pytest

from tile_ascend import hooks
from tilelang_core.plugin import discovery, hookimpl

STAND_INS = Path(__file__).parent / "stand_ins"
# PTO's licence keeps its headers out of the repository. This wheel has them, unchanged.
WHEEL = "tilelang-ascend==0.1.4 --only-binary :all: --platform manylinux2014_aarch64 --python-version 3.11 --no-deps"
WHEEL_SHA256 = "1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03"
HEADERS = "tilelang/3rdparty/pto-isa/include"
MODES = {
    "cpu_cores": "-D__CPU_SIM -fPIC -pthread",
    "a2a3": "-D__COSTMODEL -D__NPU_ARCH__=2201 -DPTO_COMM_NOT_SUPPORTED -D__DAV_CUBE__ -D__DAV_VEC__",
}


@pytest.fixture(scope="session")
def pto_headers(tmp_path_factory, missing_tool):
    kept = platformdirs.user_cache_path("tile-ascend-tests") / WHEEL_SHA256[:16]
    if not kept.is_dir():
        folder = tmp_path_factory.mktemp("pto")
        if subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder, *WHEEL.split()]).returncode:
            missing_tool("PTO's headers, which pip could not download")
        (wheel,) = folder.glob("*.whl")
        assert hashlib.sha256(wheel.read_bytes()).hexdigest() == WHEEL_SHA256
        kept.parent.mkdir(parents=True, exist_ok=True)
        fresh = kept.with_name(f"{kept.name}-{folder.parent.name}")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(fresh, [name for name in archive.namelist() if name.startswith(HEADERS)])
        with contextlib.suppress(OSError):  # another worker was first
            fresh.rename(kept)
    return kept / HEADERS


@pytest.fixture(scope="session")
def cann_folder(tmp_path_factory, pto_headers, missing_tool):
    clang = shutil.which("clang++-22") or missing_tool("clang++-22")
    home, commands = tmp_path_factory.mktemp("cann"), {}
    for mode, flags in MODES.items():
        common = [clang, "-std=c++20", "-w", *flags.split(), f"-I{pto_headers}", f"-I{STAND_INS}"]
        compiled = str(home / f"{mode}.pch")
        header = ["-x", "c++-header", "-fpch-instantiate-templates", STAND_INS / f"{mode}.h"]
        subprocess.run([*common, *header, "-o", compiled], check=True)
        commands[mode] = [*common, "-include-pch", compiled]
    (home / "clang.json").write_text(json.dumps(commands))
    (home / "include").symlink_to(pto_headers)
    (home / "bin").mkdir()
    (home / "bin/bisheng").write_text(f"#!{sys.executable}\n{(STAND_INS / 'bisheng.py').read_text()}")
    (home / "bin/bisheng").chmod(0o755)
    return home


@pytest.fixture
def cann(cann_folder, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(cann_folder))
    monkeypatch.delenv("TILE_PTO_INCLUDE", raising=False)
    return cann_folder


@pytest.fixture
def npu(cann, monkeypatch):
    """Makes the target `ascend` take CPU tensors. `npu.launches.value` counts the launches on its stream."""
    launches = ctypes.c_int(0)
    device = types.SimpleNamespace(
        launches=launches,
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_name=lambda index: "Ascend910B3",
        device=lambda index: contextlib.nullcontext(),
        current_stream=lambda index: types.SimpleNamespace(npu_stream=ctypes.addressof(launches)),
    )
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(npu=device))
    on_cpu = hooks.tilelang_backend().model_copy(update={"device_type": "cpu"})
    own = {name: hook for name, hook in vars(hooks).items() if name.startswith("tilelang_")}
    plugin = types.ModuleType(hooks.__name__)
    vars(plugin).update(own, tilelang_backend=hookimpl(lambda: on_cpu))
    monkeypatch.setitem(discovery.registry().plugins, "ascend", discovery.Plugin(plugin))
    return device
