"""Most builds of torch bring NVRTC 12. Only that has Volta, and 12.8 is the first to have Blackwell."""

import ctypes
import re
import subprocess
import sys

import pytest

import tilelang
from examples import plain_kernels
from tilelang_core.runtime.self_check.kernels import CASES

pytestmark = pytest.mark.slow
NVRTC = "nvidia-cuda-nvrtc-cu12==12.8.93"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Returns ptxas's log."""
    site = tmp_path_factory.mktemp("nvrtc")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, NVRTC], check=True)
    ctypes.CDLL(next(site.rglob("libnvrtc-builtins.so.*")), ctypes.RTLD_GLOBAL)
    nvrtc = ctypes.CDLL(next(site.rglob("libnvrtc.so.12")))

    def run(program, arch):
        source = tilelang.compile(program, target=f"sim:{arch}").get_kernel_source()
        handle, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(handle), source.encode(), b"kernel.cu", 0, None, None)
        status = nvrtc.nvrtcCompileProgram(handle, 2, (ctypes.c_char_p * 2)(f"-arch={arch}".encode(), b"-Xptxas=-v"))
        nvrtc.nvrtcGetProgramLog(handle, log)
        assert status == 0, log.value.decode()
        return log.value.decode()

    return run


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
@pytest.mark.parametrize("name", CASES)
def test_the_self_check_builds(build, name, arch):
    assert "registers" in build(CASES[name](512).program, arch)


def test_a_gemm_for_volta_keeps_to_its_registers(build):
    log = build(plain_kernels.gemm.get_tir(4000, 4000, 4000, bm=128, bn=128, bk=32, threads=256), "sm_70")
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"]
