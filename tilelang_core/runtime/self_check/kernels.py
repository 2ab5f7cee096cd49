"""The kernels of the self-check, with inputs and results from the host. Sizes are ragged, and go round every ring."""

# A kernel's annotations are tensors, which mypy takes for types.
# mypy: disable-error-code="no-untyped-def, valid-type, index"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilelang_core.language.block_scales import gemm_blockscaled
from tilelang_core.language.copies import clear, copy, fill
from tilelang_core.language.functions import prim_func
from tilelang_core.language.kernel import Kernel
from tilelang_core.language.loops import Parallel, Pipelined
from tilelang_core.language.maths import exp
from tilelang_core.language.matrices import GemmWarpPolicy, gemm
from tilelang_core.language.memory import alloc_fragment, alloc_shared
from tilelang_core.language.parameters import Tensor
from tilelang_core.language.reductions import reduce_max, reduce_sum
from tilelang_core.language.scalars import ceildiv
from tilelang_core.runtime.tensors import torch_dtype

_FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
"""By code."""


class Case(NamedTuple):
    program: Any
    """Its last parameter is its result."""
    inputs: list[torch.Tensor]
    expected: torch.Tensor
    tolerance: float = 0


def _product(dtype: str, bn: int, flips_b: bool, rows: int, bm: int = 128) -> Case:
    bk, result = 128 // torch_dtype(dtype).itemsize, "int32" if dtype == "int8" else "float32"
    m, n, k = rows, 5 * bn - 16, 9 * bk - 16
    b_shape, b_tile = ((n, k), (bn, bk)) if flips_b else ((k, n), (bk, bn))
    left, right, product = Tensor((m, k), dtype), Tensor(b_shape, dtype), Tensor((m, n), result)

    @prim_func
    def main(A: left, B: right, C: product):
        with Kernel(ceildiv(n, bn), ceildiv(m, bm), threads=256) as (col, row):
            a, b, c = alloc_shared((bm, bk), dtype), alloc_shared(b_tile, dtype), alloc_fragment((bm, bn), result)
            clear(c)
            for step in Pipelined(ceildiv(k, bk), num_stages=3):
                copy(A[row * bm, step * bk], a)
                copy(B[col * bn, step * bk] if flips_b else B[step * bk, col * bn], b)
                gemm(a, b, c, transpose_B=flips_b)
            copy(c, C[row * bm, col * bn])

    a, b = (torch.randint(-2, 3, shape).float() for shape in ((m, k), b_shape))
    return Case(main, [each.to(torch_dtype(dtype)) for each in (a, b)], a @ (b.T if flips_b else b))


def _scaled_product(dtype: str, run: int, rows: int) -> Case:
    m, n, k, bk = rows, 240, 640, 128
    left, right, product = Tensor((m, k), dtype), Tensor((n, k), dtype), Tensor((m, n), "float32")
    of_left, of_right = Tensor((m, k // run), "uint8"), Tensor((n, k // run), "uint8")

    @prim_func
    def main(A: left, SA: of_left, B: right, SB: of_right, C: product):
        with Kernel(ceildiv(n, 128), ceildiv(m, 128), threads=256) as (col, row):
            a, sa = alloc_shared((128, bk), dtype), alloc_shared((128, bk // run), "uint8")
            b, sb = alloc_shared((128, bk), dtype), alloc_shared((128, bk // run), "uint8")
            c = alloc_fragment((128, 128), "float32")
            clear(c)
            for step in Pipelined(k // bk, num_stages=2):
                copy(A[row * 128, step * bk], a)
                copy(B[col * 128, step * bk], b)
                copy(SA[row * 128, step * (bk // run)], sa)
                copy(SB[col * 128, step * (bk // run)], sb)
                gemm_blockscaled(
                    a, b, c, sa, sb, False, True, k_start=0, sf_a_granularity_k=run, sf_b_granularity_k=run
                )
            copy(c, C[row * 128, col * 128])

    def operand(lines: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        codes, powers = torch.randint(16, (lines, k)), torch.randint(-1, 2, (lines, k // run))
        pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        stored = pairs.view(torch_dtype(dtype)) if dtype.startswith("float4") else _FLOAT4[codes].to(torch_dtype(dtype))
        scales = (7 + powers) * 8 if run == 16 else 127 + powers  # As E4M3, or as E8M0.
        return stored, scales.to(torch.uint8), _FLOAT4[codes] * (2.0**powers).repeat_interleave(run, 1)

    (*first, a), (*second, b) = operand(m), operand(n)
    return Case(main, [*first, *second], a @ b.T)


def _attention(rows: int) -> Case:
    dim, keys, by_rows = 64, 640, GemmWarpPolicy.FullRow
    queries, others = Tensor((rows, dim), "float16"), Tensor((keys, dim), "float16")

    @prim_func
    def main(Q: queries, K: others, V: others, Out: queries):
        with Kernel(ceildiv(rows, 128), threads=256) as row:
            q, k, v = (alloc_shared((128, dim), "float16") for _ in "qkv")
            score, weight = alloc_fragment((128, 128), "float32"), alloc_fragment((128, 128), "float16")
            peak, decay, total = (alloc_fragment((128,), "float32") for _ in range(3))
            out = alloc_fragment((128, dim), "float32")
            copy(Q[row * 128, 0], q)
            clear(out)
            clear(total)
            fill(peak, float("-inf"))
            for step in Pipelined(keys // 128, num_stages=2):
                copy(K[step * 128, 0], k)
                gemm(q, k, score, transpose_B=True, clear_accum=True, policy=by_rows)
                copy(peak, decay)
                reduce_max(score, peak, dim=1, clear=False)
                for i in Parallel(128):
                    decay[i] = exp(decay[i] - peak[i])
                    total[i] *= decay[i]
                for i, j in Parallel(128, 128):
                    score[i, j] = exp(score[i, j] - peak[i])
                reduce_sum(score, total, dim=1, clear=False)
                for i, j in Parallel(128, dim):
                    out[i, j] *= decay[i]
                copy(score, weight)
                copy(V[step * 128, 0], v)
                gemm(weight, v, out, policy=by_rows)
            for i, j in Parallel(128, dim):
                out[i, j] /= total[i]
            copy(out, Out[row * 128, 0])

    q, k, v = (torch.randn(lines, dim).half() for lines in (rows, keys, keys))
    return Case(main, [q, k, v], (q.float() @ k.float().T).softmax(1) @ v.float(), tolerance=0.02)


CASES: dict[str, Callable[[int], Case]] = {
    "a float16 gemm": functools.partial(_product, "float16", 256, False),
    "a bfloat16 gemm": functools.partial(_product, "bfloat16", 128, True),
    "a gemm of flat tiles": functools.partial(_product, "float16", 384, True, bm=64),
    "a float8 gemm": functools.partial(_product, "float8_e4m3fn", 128, True),
    "a float8 gemm with B as K×N": functools.partial(_product, "float8_e4m3fn", 128, False),
    "an int8 gemm": functools.partial(_product, "int8", 128, True),
    "attention": _attention,
    "an mxfp8 gemm": functools.partial(_scaled_product, "float8_e4m3fn", 32),
    "an mxfp4 gemm": functools.partial(_scaled_product, "float4_e2m1fn", 32),
    "an nvfp4 gemm": functools.partial(_scaled_product, "float4_e2m1fn", 16),
}
"""Each takes the number of rows."""
