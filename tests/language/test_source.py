"""Source text as people really have it."""

import linecache
import runpy
import subprocess
import sys

import pytest

from tilelang_core.errors import KernelError

KERNEL = '''\
import tilelang.language as T

def build(长度, float):
    @T.prim_func
    def main(
        输出: T.Tensor((长度,), float),
):
        """A docstring
at the margin."""
        with T.Kernel(1):  # 一个块
# a comment at the margin
            for register in T.Parallel(3):
                输出[register] = (register +
    1
    )
    return main
'''


@pytest.mark.parametrize(
    "data",
    [
        KERNEL.encode(),
        KERNEL.replace("\n", "\r\n").encode("utf-8-sig"),
        KERNEL.replace("    ", "\t").encode(),
        f"# coding: gbk\n{KERNEL}".encode("gbk"),
        f"from __future__ import annotations\n{KERNEL}".encode(),
    ],
    ids=["plain", "crlf and bom", "tabs", "gbk", "postponed"],
)
def test_files(tmp_path, run, data):
    path = tmp_path / "my kernels.py"
    path.write_bytes(data)
    assert run(runpy.run_path(str(path))["build"](3, "int32")).tolist() == [1, 2, 3]


def test_postponed_annotations_in_an_eager_body(tmp_path):
    path = tmp_path / "eager.py"
    path.write_text(
        "from __future__ import annotations\n"
        "import tilelang, tilelang.language as T\n"
        "def build(n):\n"
        "    @tilelang.jit\n"
        "    def main(Y):\n"
        "        Y: T.Tensor((n,), 'int32')\n"
        "        with T.Kernel(1):\n"
        "            T.clear(Y)\n"
        "    return main\n"
    )
    assert runpy.run_path(str(path))["build"](5).get_tir().params[0].dims == (5,)


def test_lines_are_right_throughout_a_long_kernel(tmp_path):
    path = tmp_path / "long.py"
    opening = "import tilelang.language as T\n@T.prim_func\ndef main(Y: T.Tensor(500)):\n  with T.Kernel(1):\n"
    path.write_text(opening + "".join(f"    Y[{i}] = 1\n" for i in range(500)))
    body = runpy.run_path(str(path))["main"].launches[0].body
    assert [stmt.span.line for stmt in body] == list(range(5, 505))


def test_a_notebook_cell(monkeypatch, run):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(KERNEL), None, KERNEL.splitlines(True), "<cell 1>"))
    exec(compile(KERNEL, "<cell 1>", "exec"), scope := {})
    assert run(scope["build"](3, "int32")).tolist() == [1, 2, 3]


def test_missing_source_is_explained():
    exec(compile(KERNEL, "<nowhere>", "exec"), scope := {})
    with pytest.raises(KernelError, match="source text of main is unavailable"):
        scope["build"](3, "int32")


def test_tracing_imports_no_heavy_library(tmp_path):
    path = tmp_path / "light.py"
    check = "\nbuild(3, 'int32')\nimport sys\nprint(sorted({'torch', 'tvm', 'numpy', 'pydantic'} & set(sys.modules)))"
    path.write_text(KERNEL + check, encoding="utf-8")
    assert subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout == "[]\n"
