"""A gemm may read an operand where its copy would, fetch ahead, and transpose in blocks. None changes a result."""

import numpy as np
import pytest

import tilelang
import tilelang.language as T
from examples.plain_kernels import gemm

TARGETS = ["cpu", "sim:avx2"]


def whole_numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("b_is_nk", [False, True])
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (3, "float16"), (14, "float32")])
def test_ragged_products_of_few_and_many_rows(rows, dtype, b_is_nk):
    m, n, k = 2 * rows - 1, 45, 35
    depth = 16 if rows > 4 else 14
    program = gemm.get_tir(m, n, k, dtype, "float32", b_is_nk, bm=rows, bn=40, bk=depth)
    kernel = tilelang.compile(program, -1, target="cpu")
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    np.testing.assert_array_equal(kernel(a, np.ascontiguousarray(b.T) if b_is_nk else b), a @ b)
    source = kernel.get_kernel_source()
    assert "@llvm.prefetch" in source and ("@multiply." in source) == (rows > 4)
    assert ("@transpose." in source) == (b_is_nk and rows > 4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("change", ["nothing", "tensor", "index", "tile"])
def test_an_operand_holds_what_was_copied(target, change):
    dtype = "float32" if change == "tile" else "float16"

    @T.prim_func
    def main(A: T.Tensor((8, 8), "float32"), B: T.Tensor((24, 8), "float32"), C: T.Tensor((8, 8), "float32")):
        with T.Kernel(1):
            first, a, b = (T.alloc_shared((8, 8), dtype) for _ in range(3))
            c = T.alloc_fragment((8, 8), "float32")
            top = T.alloc_var("int32")
            for step in T.serial(2):
                T.copy(A, first)
                T.copy(first, a)
                T.copy(B[top + step * 8, 0], b)
                if change == "tensor":
                    T.fill(B[0:8, :], 1)
                if change == "index":
                    top += 8
                if change == "tile":
                    T.clear(first)
                T.gemm(a, b, c)
            T.copy(c, C)

    a, b = whole_numbers(8, 8), whole_numbers(24, 8) + np.float32(2049)
    rounded = b.astype(dtype).astype("float32")
    want = a @ (rounded[:8] + (rounded[16:] if change == "index" else rounded[8:16]))
    np.testing.assert_array_equal(tilelang.compile(main, -1, target=target)(a, b), want)


@pytest.mark.parametrize("target", TARGETS)
def test_a_tile_is_transposed_in_blocks_bit_for_bit(target):
    @T.prim_func
    def main(X: T.Tensor((16, 24), "int32"), Y: T.Tensor((24, 16), "int32")):
        with T.Kernel(1):
            x, y = T.alloc_shared((16, 24), "int32"), T.alloc_shared((24, 16), "int32")
            T.copy(X, x)
            for i, j in T.Parallel(24, 16):
                y[i, j] = x[j, i]
            T.copy(y, Y)

    kernel = tilelang.compile(main, -1, target=target)
    x = np.arange(16 * 24, dtype="int32").reshape(16, 24) + 0x7F800000  # As floats, these are signalling NaNs.
    np.testing.assert_array_equal(kernel(x), x.T)
    assert "@transpose." in kernel.get_kernel_source()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_tile_with_more_rows_than_its_tensors_is_trimmed(rows):
    kernel = tilelang.compile(gemm.get_tir(rows, 40, 24, "float32", "float32", bn=32, bk=16), -1, target="cpu")
    a, b = whole_numbers(rows, 24), whole_numbers(24, 40)
    np.testing.assert_array_equal(kernel(a, b), a @ b)
    assert [remark.count for remark in kernel.report if remark.code == "schedule.trimmed"] == [rows]


@pytest.mark.parametrize(("b_is_nk", "change"), [(False, "schedule.split_sum"), (True, "schedule.recut")])
@pytest.mark.parametrize(("rows", "tile_rows"), [(1, 1), (3, 16)])
def test_few_rows_read_a_large_b_in_long_runs(rows, tile_rows, b_is_nk, change):
    n, k = (130, 7001) if b_is_nk else (4500, 150)

    @T.prim_func
    def main(
        A: T.Tensor((rows, k), "float32"),
        B: T.Tensor((n, k) if b_is_nk else (k, n), "float32"),
        C: T.Tensor((rows, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 64)) as col:
            a, b = (
                T.alloc_shared((tile_rows, 32), "float32"),
                T.alloc_shared((64, 32) if b_is_nk else (32, 64), "float32"),
            )
            total = T.alloc_fragment((tile_rows, 64), "float32")
            for step in T.serial(T.ceildiv(k, 32)):
                T.copy(A[0, step * 32], a)
                T.copy(B[col * 64, step * 32] if b_is_nk else B[step * 32, col * 64], b)
                T.gemm(a, b, total, transpose_B=b_is_nk)
            for i, j in T.Parallel(tile_rows, 64):
                C[i, col * 64 + j] = T.max(total[i, j], 0) + (col * 64 + j)

    kernel = tilelang.compile(main, -1, target="cpu")
    a, b = whole_numbers(rows, k), whole_numbers(k, n)
    got = kernel(a, np.ascontiguousarray(b.T) if b_is_nk else b)
    np.testing.assert_array_equal(got, np.maximum(a @ b, 0) + np.arange(n))
    assert change in {remark.code for remark in kernel.report}


def test_a_panel_of_an_odd_width_stays_in_whole_vectors():
    kernel = tilelang.compile(gemm.get_tir(6, 40, 64, "float32", "float32", bm=6, bn=40, bk=64), target="avx512")
    assert "phi <64 x float>" in kernel.get_kernel_source()
    assert b"phi <40 x float>" not in kernel.binary
