import io
import os
import sys

import pytest

import tilelang

SCALE = """
    def program(N, dtype="float32", factor=2):
        @T.prim_func
        def main(X: T.Tensor((N,), dtype), Y: T.Tensor((N,), dtype)):
            with T.Kernel(T.ceildiv(N, 128), threads=128) as tile:
                for i in T.Parallel(128):
                    Y[tile * 128 + i] = X[tile * 128 + i] * factor
        return main
"""
GEMM = """
    @tilelang.jit(out_idx=-1, target="hip")
    def gemm(M, dtype="float16"):
        @T.prim_func
        def main(A: T.Tensor((M, 32), dtype), B: T.Tensor((32, 64), dtype), C: T.Tensor((M, 64), "float32")):
            with T.Kernel(M // 64, threads=128) as row:
                a, b = T.alloc_shared((64, 32), dtype), T.alloc_shared((32, 64), dtype)
                c = T.alloc_fragment((64, 64), "float32")
                T.copy(A[row * 64, 0], a)
                T.copy(B, b)
                T.gemm(a, b, c)
                T.copy(c, C[row * 64, 0])
        return main
"""


def test_it_writes_source_code_and_bundle_and_prints_figures(cli, write, tmp_path):
    write(GEMM + SCALE)
    outcome = cli("tilelang-compile k.py --target=sm_90a --kernel gemm --arg M=256 --arg dtype=bfloat16 -o new/out")
    kernel = tilelang.load(tmp_path / "new/out/gemm.sm_90a.tilelang")
    assert (tmp_path / "new/out/gemm.sm_90a.cu").read_text() == kernel.get_kernel_source()
    assert (tmp_path / "new/out/gemm.sm_90a.cubin").read_bytes() == kernel.binary
    assert kernel.out_idx == [2] and (kernel.params[0].shape, kernel.params[0].dtype) == ([256, 32], "bfloat16")
    text = " ".join(outcome.out.split())
    assert f"registers {kernel.resources['main_kernel']['registers']} " in text
    assert "a: 64×32 bfloat16, 4,096 bytes" in text and "2 × wgmma_m64n64k16_f32_bf16_bf16" in text
    assert "TILELANG_FORCE_TARGET" not in os.environ


@pytest.mark.parametrize("option", ["--disable-wgmma=True", "--pass-config tl.disable_wgmma=true"])
def test_a_plugins_option_changes_the_code(cli, write, tmp_path, option):
    write(GEMM)
    assert cli(f"tilelang compile {option} k.py -t sm_90a --arg M=64").code == 0
    source = (tmp_path / "gemm.sm_90a.cu").read_text()
    assert "mma.sync" in source and "wgmma" not in source


def test_a_missing_size_is_asked_for_as_an_option(cli, write):
    write(EAGER)
    assert "`--arg N=...`" in cli("tilelang explain k.py -t reference").err


def test_help_lists_the_plugins_options(cli):
    assert "Multiply with mma.sync." in cli("tilelang-compile --help").out


EAGER = """
    @tilelang.jit
    def twice(X, block: int = 32):
        N = T.const("N")
        X: T.Tensor((N,), "float32")
        Y = T.empty((N,), "float32")
        with T.Kernel(T.ceildiv(N, block)) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = X[tile * block + i] * 2
        return Y
"""
TUNED = SCALE.replace(
    "    def program(N,", "    @tilelang.autotune(configs=[{'N': 96}])\n    @tilelang.jit\n    def program(N,"
)


@pytest.mark.parametrize(
    "text, words, name",
    [
        (SCALE, "--arg N=96 --arg dtype=T.float32", "program"),
        (SCALE + "    made = program(96)", "", "made"),
        (SCALE + "    made = program(8)", "--arg N=96", "program"),
        (SCALE + "    made = tilelang.compile(program(96), target='reference')", "", "made"),
        (SCALE + "    if __name__ == '__main__':\n        raise SystemExit(3)", "--arg N=96", "program"),
        ("from sibling import program as imported", "-k imported --arg N=96", "imported"),
        (EAGER, "--arg N=96", "twice"),
        (EAGER, "--arg X=float32[96]", "twice"),
        (TUNED, "--arg N=96", "program"),
    ],
    ids=["factory", "program", "its factory", "kernel", "script", "imported", "eager", "tensor", "tuned"],
)
def test_each_way_to_define_a_kernel(cli, write, tmp_path, text, words, name):
    write(SCALE, "sibling.py")
    write(text)
    outcome = cli(f"tilelang-compile k.py -t sm_80 {words}")
    assert outcome.code == 0, outcome.err
    assert tilelang.load(tmp_path / f"{name}.sm_80.tilelang").params[0].shape == [96]


@pytest.mark.parametrize(
    "text, words, message",
    [
        ("", "", "k.py defines no kernel"),
        (GEMM + SCALE, "", "several kernels: gemm, program"),
        (SCALE, "-k progam", "did you mean program?"),
        (SCALE, "-k T", "T is not a kernel"),
        (GEMM, "", "add --arg M=..."),
        (GEMM, "--arg m=64", "gemm has no parameter m"),
        (GEMM, "--arg M", "takes NAME=VALUE"),
        (GEMM, "--arg M=64 --arg M=128", "gives M twice"),
        (GEMM, "--arg M=4,096", "M=4,096 cannot be read"),
        (SCALE + "    made = program(8)", "-k made --arg N=8", "takes no --arg"),
        (TUNED, "", "add, say, --arg N=96"),
        (GEMM, "--arg M=64 --disable-wgmma=flase", "must be one of true, false"),
        (GEMM, "--arg M=64 --disable-wgmma=true -t reference", "reference has no option --disable-wgmma"),
        (GEMM, "--arg M=64 -t sim:sm_80", "no machine code"),
        (GEMM, "--arg M=64 -t sm_81", "no architecture 'sm_81'"),
        (SCALE, "--arg N=8 -o k.py/out", "Not a directory"),
        ("def broken(:", "", "k.py:3"),
        ("import no_such_module", "", "k.py:3"),
        ("raise SystemExit(0)", "", "importing k.py failed with SystemExit"),
        (SCALE + "    tilelang.compile(program(8))()", "", 'under `if __name__ == "__main__":`'),
    ],
    ids=lambda value: value[-24:] if "\n" not in value else "",
)
def test_a_mistake_gets_a_message_and_writes_nothing(cli, write, tmp_path, text, words, message):
    write(text)
    outcome = cli(f"tilelang-compile k.py -t sm_80 {words}")
    assert outcome.code == 1 and message in outcome.err
    assert [file.name for file in tmp_path.iterdir()] == ["k.py"]


@pytest.mark.parametrize("encoding, newline, code", [("utf-8-sig", "\r\n", 0), ("utf-16", "\n", 1)])
def test_files_as_windows_saves_them(cli, write, encoding, newline, code):
    file = write(SCALE)
    file.write_bytes(file.read_text().replace("\n", newline).encode(encoding))
    outcome = cli("tilelang-compile k.py -t sm_80 --arg N=96")
    assert outcome.code == code and ("save it as UTF-8" in outcome.err) == bool(code)


def test_a_terminal_that_has_only_ascii(cli, write, monkeypatch):
    write(GEMM)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert cli("tilelang-compile k.py -t sm_80 --arg M=64 -o café").code == 0
    assert b"a: 64x32 float16" in written.getvalue() and b"caf?" in written.getvalue()
