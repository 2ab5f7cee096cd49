"""The machine code for each architecture uses its vectors where the time goes."""

import re

import numpy as np
import pytest

import tilelang
import tilelang.language as T
from tile_cpu import toolchain

REGISTERS = {"x86_64": "xmm", "avx2": "ymm", "avx512": "zmm"}


def assembly(program, arch):
    return toolchain.optimised(tilelang.compile(program, target=arch).get_kernel_source(), arch).inspect_source("asm")


def count(code, arch, x86, arm):
    """Of the instructions on whole vectors of float32."""
    pattern = rf"\t{arm}\tv\d+\.4s" if arch == "aarch64" else rf"\tv?(?:{x86})\t.*%{REGISTERS[arch]}"
    return len(re.findall(pattern, code))


@pytest.mark.parametrize(("arch", "accumulators"), [("x86_64", 12), ("avx2", 12), ("avx512", 24), ("aarch64", 24)])
def test_a_gemm_keeps_its_block_in_registers(arch, accumulators):
    @T.prim_func
    def main(A: T.Tensor((48, 64), "float32"), B: T.Tensor((64, 64), "float32"), C: T.Tensor((48, 64), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((48, 64), "float32"), T.alloc_shared((64, 64), "float32")
            c = T.alloc_fragment((48, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c)
            T.copy(c, C)

    blocks = re.split(r"^\.?LBB\w+:", assembly(main, arch), flags=re.MULTILINE)
    inner = max(blocks, key=lambda block: count(block, arch, r"mulps|fmadd\d+ps", "fmla"))
    assert count(inner, arch, r"mulps|fmadd\d+ps", "fmla") >= accumulators
    assert not re.search(r"(16|32|64)-byte (Folded )?Spill", re.split(r"\t(?:j\w+|b\.\w+|cbn?z)\t", inner)[0])


@pytest.mark.parametrize("arch", [*REGISTERS, "aarch64"])
def test_a_ragged_softmax_is_vectorised(arch):
    length = T.dynamic("length")

    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(T.ceildiv(length, 512)) as tile:
            x = T.alloc_fragment((512,), "float32")
            peak, total = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[tile * 512], x)
            T.reduce_max(x, peak)
            for i in T.Parallel(512):
                x[i] = T.exp(x[i] - peak[0])
            T.reduce_sum(x, total)
            for i in T.Parallel(512):
                Y[tile * 512 + i] = x[i] / total[0]

    code = assembly(main, arch)
    for x86, arm in (("maxps", "fmaxnm"), ("pslld", "shl"), ("addps", "fadd"), ("divps", "fdiv")):
        assert count(code, arch, x86, arm), x86
    assert not re.search(r"\t(callq?|bl)\t.*exp", code)


@pytest.mark.parametrize("target", ["sim:avx512", "sim:aarch64", *toolchain.host_architectures()])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_blocks_that_do_not_divide_the_tile(target, dtype):
    m, n, k = 13, 37, 5

    @T.prim_func
    def main(A: T.Tensor((k, m), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), dtype)):
        with T.Kernel(1):
            a, b = T.alloc_shared((k, m), dtype), T.alloc_shared((n, k), dtype)
            c, peak = T.alloc_fragment((m, n), dtype), T.alloc_fragment((m,), dtype)
            T.copy(A, a)
            T.copy(B, b)
            for step in T.serial(3):
                T.gemm(a, b, c, transpose_A=True, transpose_B=True, clear_accum=step == 1)
            T.reduce_max(c, peak, dim=1)
            for i, j in T.Parallel(m, n):
                C[i, j] = c[i, j] - peak[i]

    a, b = (np.random.default_rng(size).integers(-3, 4, size).astype(dtype) for size in ((k, m), (n, k)))
    product = 2 * a.T @ b.T
    result = tilelang.compile(main, out_idx=2, target=target)(a, b)
    np.testing.assert_array_equal(result, product - product.max(1, keepdims=True))


@pytest.mark.parametrize("place", [lambda i: (i // 2, i % 2), lambda i: (i % 32, i // 32)])
def test_unpacking_is_vectorised(place):
    @T.prim_func
    def main(Packed: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                word, digit = place(i)
                Y[i] = T.float32(Packed[word] >> digit * 4 & 15) * 0.3

    packed, (words, digits) = np.arange(256, dtype=np.int32) * 7919311, place(np.arange(256))
    result = tilelang.compile(main, out_idx=1, target="cpu")(packed)
    np.testing.assert_allclose(result, (packed[words] >> digits * 4 & 15) * 0.3, 1e-6)
    code = assembly(main, "avx2")
    assert count(code, "avx2", "mulps", "") and not re.search("mulss|gather|pinsrd", code)


def test_threads_in_two_dimensions_and_their_own_rows_are_vectorised():
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float32"), Y: T.Tensor((64, 64), "float32"), Z: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=(16, 4)):
            column, row = T.get_thread_binding(0), T.get_thread_binding(1)
            for step in T.serial(4):
                Y[row, step * 16 + column] = X[row, step * 16 + column] * 0.3
        with T.Kernel(1, threads=64):
            for step in T.serial(64):
                Z[T.get_thread_binding(), step] = X[T.get_thread_binding(), step] * 0.3

    x, y, z = np.arange(3 * 4096, dtype=np.float32).reshape(3, 64, 64)
    tilelang.compile(main, target="cpu")(x, y, z)
    np.testing.assert_array_equal(np.vstack([y[:4], z]), np.vstack([x[:4], x]) * np.float32(0.3))
    _, *kernels = re.split(r"^main_kernel_\d:", assembly(main, "avx2"), flags=re.MULTILINE)
    assert [bool(count(code, "avx2", "mulps", "")) and "insertps" not in code for code in kernels] == [True, True]


@pytest.mark.parametrize("target", toolchain.host_architectures())
def test_indices_that_wrap_round(target):
    @T.prim_func
    def main(X: T.Tensor((64, 16), "float32"), Y: T.Tensor((64, 64), "float32"), shift: T.int32):
        with T.Kernel(1):
            x, y = T.alloc_fragment((64, 16), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(64, 64):
                y[i, j] = x[i, j % 16] + x[j // 2, (j + shift) % 16] + T.truncmod(j - shift, 4)
            T.copy(y, Y)

    x, (i, j) = np.arange(1024, dtype=np.float32).reshape(64, 16), np.indices((64, 64))
    expected = x[i, j % 16] + x[j // 2, (j + 7) % 16] + np.fmod(j - 7, 4)
    np.testing.assert_array_equal(tilelang.compile(main, out_idx=1, target=target)(x, 7), expected)
