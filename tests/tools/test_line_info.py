import re
import runpy
import subprocess
import sys
from importlib import metadata

import pytest

import tilelang

HELPER = """
@T.macro
def bend(Y, i):
    Y[i] = T.sqrt(Y[i])
"""
KERNEL = """
from bender import bend

@T.prim_func
def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        i = T.get_thread_binding()
        T.atomic_add(X[0], Y[i])
        bend(Y, i)
"""


@pytest.fixture
def build(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    write(HELPER, "bender.py")

    def build(name, blank_lines=0):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        program = runpy.run_path(str(write("\n" * blank_lines + KERNEL, name)))["main"]
        return tilelang.compile(program, target="sm_80")

    yield build
    del sys.modules["bender"]


def place_of(instruction, kernel, folder, missing_tool):
    """The outermost file and line that NVIDIA's disassembler gives for it."""
    tools = [file for each in metadata.distributions(name="nvidia-cuda-nvdisasm") for file in each.files]
    tool = next((file.locate() for file in tools if file.name == "nvdisasm"), None) or missing_tool("nvdisasm")
    (folder / "k.cubin").write_bytes(kernel.binary)
    text = subprocess.check_output([tool, "--print-code", "--print-line-info-inline", folder / "k.cubin"], text=True)
    file, line = re.findall(r'File "(.*)", line (\d+)\n', re.split(instruction, text)[0])[-1]
    return file, int(line)


def test_instructions_point_at_their_python_lines(build, tmp_path, missing_tool):
    kernel = build("a folder/k.py")
    assert place_of(r" RED\.| ATOMG\.", kernel, tmp_path, missing_tool) == (str(tmp_path / "a folder/k.py"), 10)
    assert place_of(r" MUFU\.", kernel, tmp_path, missing_tool) == (str(tmp_path / "bender.py"), 6)
    source = kernel.get_kernel_source()
    assert re.search(r"// Python line 10\n.*atomicAdd.*// Python line 6 of bender.py\n.*sqrt", source, re.DOTALL)
    assert "#line" not in source and str(tmp_path) not in source


def test_the_cache_serves_another_folder_but_not_other_lines(build, tmp_path, missing_tool):
    assert not build("here/k.py").from_cache and build("there/k.py").from_cache
    assert place_of(r" RED\.| ATOMG\.", build("here/k.py", blank_lines=3), tmp_path, missing_tool)[1] == 13
