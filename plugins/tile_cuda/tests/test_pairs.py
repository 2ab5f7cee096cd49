"""Blocks that share loads."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import gemm
from tile_cuda.chip import describe
from tilelang_core import ir
from tilelang_core.passes.driver import lower
from tilelang_core.plugin import Options

TILE = {"bm": 64, "bn": 128, "threads": 128}


def shared_loads(kernel):
    return [name for remark in kernel.report if remark.code == "schedule.pairs" for name in remark.buffers]


def shifted_product(shift, steps):
    @T.prim_func
    def main(
        A: T.Tensor((256, 520), "float16"), B: T.Tensor((520, 136), "float16"), C: T.Tensor((256, 136), "float32")
    ):
        with T.Kernel(3, 4, threads=128) as (col, row):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.use_swizzle(2)
            T.clear(total)
            start = T.alloc_var("int32", init=shift(row))
            for k in T.Pipelined(steps(row), num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[start + k * 64, col * 64], b)
                T.gemm(a, b, total)
            T.copy(total, C[row * 64, col * 64])

    return main


@pytest.mark.parametrize(
    ("program", "shared"),
    [
        (gemm.get_tir(256, 264, 512, **TILE), ["b"]),
        (gemm.get_tir(256, 256, 520, b_is_nk=True, **TILE), ["b"]),
        (gemm.get_tir(256, 256, 512, **TILE), []),  # rows on sectors
        (gemm.get_tir(192, 264, 512, **TILE), []),  # a row of tiles has no partner
        (gemm.get_tir(T.dynamic("m"), 264, 512, **TILE), []),
        (shifted_product(lambda row: 8, lambda row: 4), ["b"]),
        (shifted_product(lambda row: row, lambda row: 4), []),
        (shifted_product(lambda row: 8, lambda row: row + 1), []),
    ],
)
def test_only_blocks_that_load_alike_are_paired(program, shared):
    kernel = tilelang.compile(program, target="sm_90a", pass_configs={"tl.keep_tiles": True})
    assert shared_loads(kernel) == shared
    source = kernel.get_kernel_source()
    assert {word in source for word in ("__cluster_dims__", "multicast", "mapa")} == {bool(shared)}


@pytest.mark.parametrize("b_is_nk", [False, True])
@pytest.mark.parametrize("target", ["sim:sm_90a", *["cuda"] * torch.cuda.is_available()])
def test_pairs_multiply_rightly(target, b_is_nk):
    m, n, k, device = (5000, 3000, 1000, "cuda") if target == "cuda" else (250, 264, 200, "cpu")
    kernel = tilelang.compile(
        gemm.get_tir(m, n, k, b_is_nk=b_is_nk), -1, target=target, pass_configs={"tl.keep_tiles": True}
    )
    a, b = torch.randint(-1, 2, (m, k), device=device).half(), torch.randint(-1, 2, (k, n), device=device).half()
    assert shared_loads(kernel) or kernel.target.arch != "sm_90a"
    assert torch.equal(kernel(a, b.T.contiguous() if b_is_nk else b).float(), a.float() @ b.float())


@pytest.mark.parametrize("viewed", [False, True])
def test_a_table_at_an_address_steers_each_blocks_own_loads(viewed):
    @T.prim_func
    def main(B: T.Tensor((256, 136), "float16"), Tables: T.Tensor((2,), T.ptr), C: T.Tensor((2, 64, 128), "float32")):
        with T.Kernel(2, 2, threads=128) as (col, row):
            b, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.use_swizzle(2)
            table = T.make_tensor(Tables[row], (4,), "int32")
            start = T.view(table, (2, 2))[0, 1] if viewed else table[1]
            for k in T.Pipelined(2, num_stages=2):
                T.copy(B[start + k * 64, col * 64], b)
                T.gemm(b, b, total, clear_accum=k == 0)
            T.copy(total, C[row, 0, col * 64])

    b, tables = torch.randint(-2, 3, (256, 136)).half(), torch.tensor([[0, 3, 0, 0], [0, 70, 0, 0]]).int()
    addresses = torch.tensor([table.data_ptr() for table in tables])
    simulated, reference = (tilelang.compile(main, -1, target=target) for target in ("sim:sm_90a", "reference"))
    assert torch.equal(simulated(b, addresses), reference(b, addresses)) and not shared_loads(simulated)


@pytest.mark.parametrize(("resident", "blocks"), [(1, 2), (7, 6), (8, 8), (131, 12)])
def test_the_grid_is_whole_pairs_on_any_device(resident, blocks):
    program = shifted_product(lambda row: 8, lambda row: 4)
    (kernel,) = lower(program, describe("sm_90a", Options()), Options(keep_tiles=True), False).kernels
    assert kernel.cluster == 2
    assert ir.as_int(ir.substitute(kernel.grid[0], {ir.RESIDENT_BLOCKS: ir.Const(resident)})) == blocks
