"""GEMM and attention under the simulator: they are right, and break without any one of their synchronisations."""

import numpy as np
import pytest

import tilelang.language as T
from tile_cuda.chip import describe
from tile_cuda.semantics import SEMANTICS
from tilelang_core import ir
from tilelang_core.passes.driver import lower
from tilelang_core.plugin import Options
from tilelang_core.simulate import machine, mutation


def gemm(m, n, k, tile=128, depth=64):
    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, tile), T.ceildiv(m, tile), threads=2 * tile) as (col, row):
            a = T.alloc_shared((tile, depth), "float16")
            b = T.alloc_shared((depth, tile), "float16")
            staged = T.alloc_shared((tile, tile), "float16")
            total = T.alloc_fragment((tile, tile), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=3):
                T.copy(A[row * tile, step * depth], a)
                T.copy(B[step * depth, col * tile], b)
                T.gemm(a, b, total)
            T.copy(total, staged)
            T.copy(staged, C[row * tile, col * tile])

    return main, lambda a, b: a @ b


def attention(heads, tokens, dim, tile=128):
    tensor = T.Tensor((heads, tokens, dim), "float16")
    rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(Q: tensor, K: tensor, V: tensor, Out: tensor):
        with T.Kernel(tokens // tile, heads, threads=2 * tile) as (block, head):
            q = T.alloc_shared((tile, dim), "float16")
            k = T.alloc_shared((tile, dim), "float16")
            v = T.alloc_shared((tile, dim), "float16")
            staged = T.alloc_shared((tile, dim), "float16")
            score = T.alloc_fragment((tile, tile), "float32")
            weight = T.alloc_fragment((tile, tile), "float16")
            out = T.alloc_fragment((tile, dim), "float32")
            peak = T.alloc_fragment((tile,), "float32")
            decay = T.alloc_fragment((tile,), "float32")
            total = T.alloc_fragment((tile,), "float32")
            T.copy(Q[head, block * tile, 0], q)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(tokens // tile, num_stages=2):
                T.copy(K[head, step * tile, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True, policy=rows)
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(tile):
                    decay[i] = T.exp(decay[i] - peak[i])
                    total[i] *= decay[i]
                for i, j in T.Parallel(tile, tile):
                    score[i, j] = T.exp(score[i, j] - peak[i])
                T.reduce_sum(score, total, dim=1, clear=False)
                for i, j in T.Parallel(tile, dim):
                    out[i, j] *= decay[i]
                T.copy(score, weight)
                T.copy(V[head, step * tile, 0], v)
                T.gemm(weight, v, out, policy=rows)
            for i, j in T.Parallel(tile, dim):
                out[i, j] /= total[i]
            T.copy(out, staged)
            T.copy(staged, Out[head, block * tile, 0])

    def expected(q, k, v):
        weights = np.exp(q @ k.swapaxes(1, 2))
        return weights / weights.sum(axis=2, keepdims=True) @ v

    return main, expected


def simulation(program, arch):
    chip = describe(arch, Options())
    lowered, rng = lower(program, chip, Options(keep_tiles=True), False), np.random.default_rng(0)
    arguments = {param: rng.uniform(-1, 1, param.dims).astype(np.float16) for param in program.params}
    return lowered, chip, SEMANTICS, arguments


ARCHITECTURES = pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])


@ARCHITECTURES
@pytest.mark.parametrize(("kernel", "sizes"), [(gemm, (256, 256, 256)), (attention, (1, 256, 128))])
def test_results(kernel, sizes, arch):
    program, expected = kernel(*sizes)
    *lowering, arguments = simulation(program, arch)
    findings = machine.run(*lowering, arguments)
    *inputs, output = (values.astype(np.float64) for values in arguments.values())
    np.testing.assert_allclose(output, expected(*inputs), rtol=2e-3, atol=2e-3)
    assert not findings.bank_conflicts


# Enough steps to go round every ring, and enough tiles for a resident block to run several.
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", pytest.param("sm_120a", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kernel", "sizes"), [(gemm, (192, 128, 448, 64)), (attention, (1, 320, 64, 64))])
def test_every_synchronisation_is_needed(kernel, sizes, arch):
    mutants = list(mutation.mutate(*simulation(kernel(*sizes)[0], arch), operations=["wgmma_fence"]))
    assert len(mutants) >= 4
    survivors = [f"{mutant.deleted} at {mutant.deleted.span.text}" for mutant in mutants if mutant.error is None]
    assert not survivors


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(320, 128, 256, 64), (256, 384, 192, 128, 32)], ids=["alone", "paired"])
def test_every_synchronisation_of_a_gemm_in_tensor_memory_is_needed(sizes):
    mutants = list(mutation.mutate(*simulation(gemm(*sizes)[0], "sm_100a")))
    assert {type(mutant.deleted) for mutant in mutants} >= {ir.Await, ir.Signal, ir.Wait, ir.Fence, ir.Barrier}
    assert not [mutant.deleted for mutant in mutants if mutant.error is None]


@pytest.mark.slow
def test_every_synchronisation_of_attention_in_tensor_memory_is_needed():
    mutants = list(mutation.mutate(*simulation(attention(1, 320, 64, 64)[0], "sm_100a")))
    assert len(mutants) > 50
    assert not [mutant.deleted for mutant in mutants if mutant.error is None]
