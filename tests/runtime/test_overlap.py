"""Which overlapping arguments get a variant, which need none, and which are refused. Conformance checks the values."""

import numpy
import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import gemm
from tilelang_core.errors import ArgumentError
from tilelang_core.runtime import overlap

N, PITCH = T.dynamic("n, pitch")


@T.prim_func
def double(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")):
    with T.Kernel(T.ceildiv(N, 64), threads=32) as b:
        for i in T.Parallel(64):
            Y[b * 64 + i] = X[b * 64 + i] * 2


@T.prim_func
def double_rows(X: T.StridedTensor((N, 4), (PITCH, 1)), Y: T.StridedTensor((N, 4), (PITCH, 1))):
    with T.Kernel(N, threads=32) as row:
        for j in T.Parallel(4):
            Y[row, j] = X[row, j] * 2


@T.prim_func
def running(X: T.Tensor((8, 32), "float32"), Y: T.Tensor((8, 32), "float32")):
    with T.Kernel(1, threads=32):
        row = T.alloc_shared((32,), "float32")
        for k in T.Pipelined(8, num_stages=3):
            T.copy(X[k, :], row)
            for j in T.Parallel(32):
                Y[k, j] = row[j] + 1


@T.prim_func
def transpose(X: T.Tensor((100, 100), "float32"), Y: T.Tensor((100, 100), "float32")):
    with T.Kernel(4, 4, threads=32) as (p, q):
        tile = T.alloc_shared((32, 32), "float32")
        T.copy(X[p * 32, q * 32], tile)
        for i, j in T.Parallel(32, 32):
            Y[q * 32 + i, p * 32 + j] = tile[j, i]


@T.prim_func
def smooth(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32"), reach: T.int32):
    with T.Kernel(T.ceildiv(N, 64), threads=32) as b:
        tile = T.alloc_fragment((64,), "float32")
        for i in T.Parallel(64):
            tile[i] = X[b * 64 + i] + X[b * 64 + i + reach]
        T.copy(tile, Y[b * 64])


@pytest.fixture
def merged(monkeypatch):
    """The kernels that are compiled for overlap."""
    made, compile_merged = [], overlap._compile_merged
    monkeypatch.setattr(overlap, "_compile_merged", lambda *given: made.append(compile_merged(*given)) or made[-1])
    return made


def test_one_variant_serves_every_size_in_place(merged):
    kernel = tilelang.compile(double, target="cpu")
    for length in (64, 200, 1000):
        x = torch.arange(length * 1.0)
        kernel(x, x)
        assert x.equal(torch.arange(length) * 2.0) and x._version > 0
    assert len(merged) == 1


def test_neighbours_and_interleaved_columns_need_no_variant(merged):
    x = torch.ones(6, 8)
    tilelang.compile(double, target="cpu")(x.view(-1)[:24], x.view(-1)[24:])
    tilelang.compile(double_rows, target="cpu")(x[:, :4], x[:, 4:])
    assert x.tolist() == [[1] * 4 + [2] * 4] * 3 + [[2] * 4 + [4] * 4] * 3
    assert not merged


@pytest.mark.parametrize("wrap", [torch.from_numpy, numpy.asarray])
def test_overlap_is_seen_after_a_plain_call_and_across_storages(merged, wrap):
    kernel, memory = tilelang.compile(running, target="sim:sm_90a"), numpy.zeros((9, 32), "float32")
    kernel(torch.zeros(8, 32), torch.zeros(8, 32))
    kernel(wrap(memory[:8]), wrap(memory[1:]))
    assert memory[:, 5].tolist() == list(range(9))
    source = merged[0].get_kernel_source()
    assert source.count("float* ") == 1 and "cp.async" not in source


@pytest.mark.parametrize(
    ("program", "views", "message"),
    [
        (double, lambda t: (t[:40], t[1:41]), "one iteration of a parallel loop writes what another reads"),
        (double, lambda t: (t[64:1064], t[:1000]), "Y overlaps X, so one block writes what another reads"),
        (double, lambda t: (t[:50_000], t[49_999:99_999]), "one block"),
        (transpose, lambda t: (t[:10_000].view(100, 100),) * 2, r"(?s)one block.*T\.copy\(X.*pass X\.clone"),
        (smooth, lambda t: (t, t, 1), "one block"),
        (smooth, lambda t: (t, t, -1), "one block"),
        (double_rows, lambda t: (t[:4].expand(3, 4), t[8:12].expand(3, 4)), "Y overlaps itself"),
    ],
)
def test_a_race_that_the_overlap_causes_is_refused(program, views, message):
    memory = torch.ones(100_000)
    with pytest.raises(ArgumentError, match=message):
        tilelang.compile(program, target="reference")(*views(memory))
    assert memory.eq(1).all()


def test_a_product_cannot_be_stored_over_its_operand():
    program = gemm.get_tir(128, 128, 128, bm=64, bn=64, threads=128)
    a, b = torch.ones(2, 128, 128).half()
    with pytest.raises(ArgumentError, match="one block writes what another reads"):
        tilelang.compile(program, target="reference")(a, b, a)


def test_whether_there_is_a_race_depends_on_the_call():
    kernel, x = tilelang.compile(smooth, target="reference"), torch.ones(256)
    kernel(x, x, 0)
    kernel(x[:64], x[:64], 1)
    assert x.tolist() == [4] * 63 + [2] * 193
    with pytest.raises(ArgumentError, match="one block"):
        kernel(x, x, 1)
    tilelang.compile(smooth, target="reference", pass_configs={"tl.disable_data_race_check": True})(x, x, 1)


def test_atomics_add_up_through_a_stride_of_0():
    @T.prim_func
    def count(Y: T.StridedTensor((N, 4), (PITCH, 1))):
        with T.Kernel(N, threads=32) as row:
            for j in T.Parallel(4):
                T.atomic_add(Y[row, j], 1.0)

    total = torch.zeros(4)
    tilelang.compile(count, target="cpu")(total.expand(50, 4))
    assert total.tolist() == [50] * 4


def test_padding_outputs_and_later_launches_survive_the_merge():
    @T.prim_func
    def main(X: T.Tensor((6,), "int32"), Y: T.Tensor((4,), "int32"), Z: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=1):
            T.annotate_safe_value({X: -1})
            for i in T.serial(8):
                Y[i] = 9
                Z[i] = X[i]
        with T.Kernel(1, threads=1):
            Z[0] = X[2] + 1

    t = torch.arange(8, dtype=torch.int32)
    assert tilelang.compile(main, -1, target="cpu")(t[1:7], t[:4]).tolist() == [10, 2, 3, 4, 5, 6, -1, -1]
    assert t.tolist() == [9, 9, 9, 9, 4, 5, 6, 7]


def exported(program, folder):
    tilelang.compile(program, target="cpu").export(folder / "kernel")
    tilelang.load(folder / "kernel").export(folder / "again")
    return tilelang.load(folder / "again")


def test_a_bundle_works_in_place_if_it_reads_before_it_writes(tmp_path):
    kernel, x = exported(double_rows, tmp_path), torch.ones(3, 8)
    kernel(x[:, :4], x[:, 4:])
    assert x[:, 4:].eq(2).all()
    for want in (4, 8):
        kernel(x[:, 4:], x[:, 4:])
        assert x[:, 4:].eq(want).all() and x[:, :4].eq(1).all()
    with pytest.raises(ArgumentError, match="Y overlaps itself, and an exported kernel has no variant"):
        kernel(x[:1, :4].expand(3, 4), x[:1, 4:].expand(3, 4))


@T.prim_func
def reads_again(X: T.Tensor((1,), "float32"), Y: T.Tensor((1,), "float32")):
    with T.Kernel(1, threads=1):
        Y[0] = X[0] + 1
        Y[0] = X[0] + 1


@pytest.mark.parametrize(
    ("program", "views"), [(running, lambda t: (t[:8], t[1:])), (reads_again, lambda t: (t[0, :1], t[0, :1]))]
)
def test_a_bundle_refuses_overlap_that_it_could_notice(tmp_path, program, views):
    x = torch.zeros(9, 32)
    with pytest.raises(ArgumentError, match="X overlaps Y, and an exported kernel has no variant"):
        exported(program, tmp_path)(*views(x))
    assert not x.any()


def test_torch_compile_keeps_overlapping_arguments_together():
    kernel = tilelang.compile(running, target="cpu")

    def count(x):
        x = x * 1
        kernel(x[:8], x[1:])
        return x[:, 0]

    assert torch.compile(count, backend="aot_eager", fullgraph=True)(torch.zeros(9, 32)).tolist() == list(range(9))
